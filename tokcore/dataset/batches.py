"""A trainer's batches: the shape of their records, and the collator that keeps packed documents apart."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.columns import (
    IDS,
    LABEL,
    LABELS,
    MASK,
    NO_LOSS,
    POSITION_IDS,
    SEQ_LENGTHS,
    TYPE_IDS,
    ids_name,
    mask_name,
)
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, places_in_rows
from tokcore.core.schema import Schema
from tokcore.shards.trainer_columns import as_values

Record = Mapping[str, Any]
_RECURRENT_LAYERS = ("conv", "mamba", "linear_attention", "hybrid", "hybrid_sliding", "recurrent")
_SIDES = ("chosen", "rejected", "completion")
_UNPACK = "Export without --pack, and give tokcore.Collator(model, packed=False)."


def columns_of_arrow(records: pa.RecordBatch, schema: Schema, rows_are_padded: bool) -> dict[str, Any]:
    """`records` have the columns that trainers see."""
    padded = rows_are_padded or MASK in records.schema.names
    return {
        name: as_values(records[name])
        if each.kind == "value"
        else _as_arrays(records[name], padded and bool(each.tokens))
        for name, each in schema.for_trainers.items()
    }


def columns_of_records(records: list[dict[str, Any]], rows_are_padded: bool) -> dict[str, Any]:
    """The same as `columns_of_arrow`, for records that were read one by one."""
    columns: dict[str, Any] = {name: [record[name] for record in records] for name in records[0]}
    if rows_are_padded or MASK in columns:
        for name, values in columns.items():
            if name != SEQ_LENGTHS and isinstance(values[0], np.ndarray):
                columns[name] = np.stack(values)
                columns[name].setflags(write=False)
    return columns


def _as_arrays(lists: pa.Array, padded: bool) -> np.ndarray | list[np.ndarray]:
    """One array with a row a record, or else an array for each record."""
    rows = Ragged.from_arrow(lists)
    if padded:
        return rows.values.reshape(len(rows), -1, *rows.values.shape[1:])
    return np.split(rows.values, rows.offsets[1:-1])


def ready_to_stack(records: list[dict[str, Any]], schema: Schema, pad_id: int) -> list[dict[str, Any]]:
    """Makes the arrays int64, as models want them.

    Records with labels, parts or several sequences are also padded to the batch's longest, and get attention masks.
    """
    shown, paddings = schema.for_trainers, schema.paddings(pad_id)
    pads = schema.has_labels or bool(schema.further or schema.parts)
    has_positions = schema.is_packed and schema.has_labels
    arrays = [name for name, each in shown.items() if each.kind != "value"]
    masks = schema.missing_masks() if pads and not has_positions else {}
    for record in records:
        record.update({name: record[name].astype(np.int64) for name in arrays})
        record.update({mask: np.ones_like(record[name]) for mask, name in masks.items()})
        if schema.label and isinstance(record[LABEL], list):  # PyTorch's collation would transpose lists.
            record[LABEL] = np.array(record[LABEL], np.float32)
    for name in [*arrays, *masks] if pads else [SEQ_LENGTHS] if schema.is_packed else []:
        rows = _stacked(name, [record[name] for record in records], paddings.get(name, 0))
        for record, row in zip(records, rows, strict=True):
            record[name] = row
    if has_positions:
        for record in records:
            record[IDS] = record[IDS].view(_PackedIds)
    return records


def model_inputs(records: list[dict[str, Any]], schema: Schema, pad_id: int) -> "ModelInputs":
    """One batch, of records from `ready_to_stack`. Tokens and numeric labels are arrays, and other fields are lists."""
    if schema.is_packed:
        return ModelInputs(_packed_inputs(records, pad_id))
    shown, paddings = schema.for_trainers, schema.paddings(pad_id)
    columns: dict[str, Any] = {name: [record[name] for record in records] for name in shown}
    for mask, name in schema.missing_masks().items():
        masks = [record[mask] if mask in record else np.ones(len(record[name])) for record in records]
        columns[mask] = _stacked(mask, masks, 0)
    for name, each in shown.items():
        if each.kind != "value":
            columns[name] = _stacked(name, columns[name], paddings.get(name, 0))
    if records and schema.label and schema.label.type != "string":
        columns[LABEL] = _classes(columns[LABEL])
    return ModelInputs(columns)


def _packed_inputs(records: Sequence[Record], pad_id: int) -> dict[str, Any]:
    ids = _stacked(IDS, [np.asarray(record[IDS]) for record in records], pad_id)
    positions, labels = np.empty_like(ids), np.full_like(ids, NO_LOSS)
    for row, record in enumerate(records):
        places = _positions(record)
        positions[row] = np.append(places, np.arange(ids.shape[1] - len(places)))  # Padding is one more document.
        labels[row, : len(places)] = _labels(record)[: len(places)]  # TRL makes labels of the padding too.
    labels[positions == 0] = NO_LOSS  # Or it would be learnt from the end of the document before.
    # transformers finds the documents by their positions only if it has neither an attention mask nor a cache.
    return {IDS: ids, LABELS: labels, POSITION_IDS: positions, "use_cache": False}


def _joined_parts(records: Sequence[Record], pad_id: int) -> dict[str, np.ndarray]:
    """As TRL's collators lay them out: a row for each prompt with its first side, then one for each with its second."""

    def ids_of(record: Record, part: str) -> np.ndarray:
        ids = np.asarray(record[ids_name(part)], np.int64)
        return ids[: np.sum(record[mask_name(part)])] if mask_name(part) in record else ids

    if ids_name("prompt") not in records[0]:
        raise UsageError("The trainer has taken prompt_ids off these records. Give it remove_unused_columns=False.")
    prompts, sides = [ids_of(each, "prompt") for each in records], [s for s in _SIDES if ids_name(s) in records[0]]
    if not sides:  # A model goes on from the right, so the padding goes on the left.
        rows = {IDS: [each[::-1] for each in prompts], MASK: list(map(np.ones_like, prompts))}
        return {name: _stacked(name, each, pad_id if name == IDS else 0)[:, ::-1].copy() for name, each in rows.items()}
    pairs = [(prompt, ids_of(record, side)) for side in sides for prompt, record in zip(prompts, records, strict=True)]
    rows = {
        IDS: list(map(np.concatenate, pairs)),
        MASK: [np.ones(len(prompt) + len(side)) for prompt, side in pairs],
        "completion_mask": [np.repeat([0, 1], [len(prompt), len(side)]) for prompt, side in pairs],
    }
    columns = {name: _stacked(name, each, pad_id if name == IDS else 0) for name, each in rows.items()}
    return columns | {LABEL: np.array([each[LABEL] for each in records])} if sides == ["completion"] else columns


def filler_like(record: Record, schema: Schema, pad_id: int) -> dict[str, Any]:
    """What a rank gets when no record is left for it: one pad token with no loss, in the shape of `record`."""
    paddings, is_padded = schema.paddings(pad_id), bool(schema.main.padded_to)
    masks = {*schema.missing_masks(), *(each.attention_mask for each in schema.sequences)}
    filler: dict[str, Any] = dict.fromkeys(record)
    for name, values in record.items():
        if isinstance(values, np.ndarray):
            length = max(len(values), 1) if is_padded and name != SEQ_LENGTHS else 1
            filler[name] = np.full((length, *values.shape[1:]), paddings.get(name, 0), np.int64)
            if name in masks or name == SEQ_LENGTHS:
                filler[name][0] = 1  # Attention to nothing at all gives NaN in some models.
    return filler | ({LABEL: NO_LOSS} if schema.label else {})


def _stacked(name: str, rows: Sequence[np.ndarray], padding: int) -> np.ndarray:
    """One column of a batch as int64, with its rows padded on the right to the longest."""
    longest = max(map(len, rows))
    batch = np.full((len(rows), longest, *rows[0].shape[1:]), padding, np.int64)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
        if name == POSITION_IDS:  # The padding is one more document.
            padded[len(row) :] = np.arange(longest - len(row))
    return batch


class _PackedIds(np.ndarray):
    """The ids of a packed row, which refuse the collators of transformers that would silently join its documents.

    Those that pad add an attention mask, and the one that flattens replaces the positions. Each begins by asking for
    the ids as a list. The default collator, which leaves a row as it is, does not.
    """

    def tolist(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("transformers."):
            raise UsageError(
                "These rows are packed, and this collator of transformers would let their documents attend to each "
                "other. Give data_collator=tokcore.Collator(model)."
            )
        return super().tolist()


class ModelInputs(dict[str, Any]):
    """A model's keyword arguments. Some are no tensors."""

    def to(self, *arguments: Any, **options: Any) -> "ModelInputs":
        """As `Tensor.to`, for each tensor."""
        return ModelInputs({name: v.to(*arguments, **options) if hasattr(v, "to") else v for name, v in self.items()})


class Collator:
    """A `data_collator` for transformers and TRL, and a `collate_fn` for a DataLoader. It needs torch.

    It pads records to the batch's longest, and leaves out kept fields, so that `model(**batch)` works. The documents
    of a packed row do not see each other. A causal model that cannot keep them apart is refused, unless `packed=False`
    says that no row is packed. The collator keeps no reference to the model.

    Each side of a pair is joined to its prompt, and `completion_mask` marks it. The chosen sides' rows come first.

    >>> Trainer(model, arguments, data_collator=Collator(model), train_dataset=open_dataset("packed"))
    """

    def __init__(self, model: Any = None, *, packed: bool = True) -> None:
        if model is None and packed:
            raise UsageError("Give the model, as in tokcore.Collator(model), or packed=False if no row is packed.")
        model = _unwrapped(model)
        config = getattr(model, "config", None)
        self._pad_id = max(getattr(_text_config(model), "pad_token_id", None) or 0, 0)
        generates = hasattr(model, "can_generate") and model.can_generate()
        self._is_causal = generates and not getattr(config, "is_encoder_decoder", False)
        self._expects_packed = packed and self._is_causal
        self._takes_more = self._is_causal and "kwargs" in inspect.signature(model.forward).parameters
        if self._expects_packed and (fault := self._why_not_apart(model)):
            raise UsageError(f"{type(model).__name__} cannot keep packed documents apart: {fault}. {_UNPACK}")

    def __call__(self, records: Sequence[Record]) -> ModelInputs:
        if IDS not in records[0] and any(ids_name(part) in records[0] for part in ("prompt", *_SIDES)):
            return _as_tensors(_joined_parts(records, self._pad_id))
        is_packed = any(SEQ_LENGTHS in record or POSITION_IDS in record for record in records)
        if is_packed and not self._expects_packed:
            raise UsageError(
                "These rows are packed. Give tokcore.Collator a causal language model of transformers, and leave "
                "out packed=False; or export without --pack."
            )
        if self._expects_packed and not is_packed and any(LABELS not in record for record in records):
            raise UsageError(
                "These records have no labels, and do not say whether they are packed. For packed rows, export with "
                "--labels or give Trainer remove_unused_columns=False. For others, give the collator packed=False."
            )
        columns = self._packed(records) if is_packed else self._padded(records)
        if self._takes_more and (columns[LABELS] == NO_LOSS).all():
            columns["num_items_in_batch"] = 1  # Or the loss of a loader's filler would be a mean of nothing, and NaN.
        return _as_tensors(columns)

    def _padded(self, records: Sequence[Record]) -> dict[str, Any]:
        rows = {
            IDS: [np.asarray(record[IDS]) for record in records],
            MASK: [np.asarray(record[MASK]) if MASK in record else np.ones(len(record[IDS])) for record in records],
        }
        if TYPE_IDS in records[0]:
            rows[TYPE_IDS] = [np.asarray(record[TYPE_IDS]) for record in records]
        if self._is_causal:
            rows[LABELS] = list(map(_labels, records))
        elif LABELS in records[0] and LABEL not in records[0]:
            rows[LABELS] = [np.asarray(record[LABELS]) for record in records]
        paddings = {IDS: self._pad_id, LABELS: NO_LOSS}
        columns = {name: _stacked(name, each, paddings.get(name, 0)) for name, each in rows.items()}
        if LABEL in records[0] and not self._is_causal:
            columns[LABELS] = _classes([record[LABEL] for record in records])
        return columns

    def _packed(self, records: Sequence[Record]) -> dict[str, Any]:
        columns = _packed_inputs(records, self._pad_id)
        return columns | (_boundaries(columns[POSITION_IDS]) if self._takes_more else {})

    def _why_not_apart(self, model: Any) -> str | None:
        config = _text_config(model)
        if POSITION_IDS not in inspect.signature(model.forward).parameters:
            return "it takes no position_ids"
        if any(hasattr(each, "create_position_ids_from_input_ids") for each in model.modules()):
            return "its positions do not start at 0"  # RoBERTa and its kin.
        layers = set(getattr(config, "layer_types", None) or ())
        if getattr(model, "_is_stateful", False) or layers.intersection(_RECURRENT_LAYERS):
            return "it has recurrent or convolutional layers, which carry one document into the next"
        probe = self([{IDS: np.arange(1, 9), SEQ_LENGTHS: [4, 4]}])
        return "in a trial, one document changed the logits of the next" if _leaks(model, probe, 4) else None


def _as_tensors(columns: Mapping[str, Any]) -> ModelInputs:
    from_numpy = import_module("torch").from_numpy
    return ModelInputs({name: from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in columns.items()})


def _unwrapped(model: Any) -> Any:
    """Out of PEFT's, DDP's and torch.compile's wrappers."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return _unwrapped(model.get_base_model())
    inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
    return model if inner is None else _unwrapped(inner)


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _labels(record: Record) -> np.ndarray:
    """A causal model's. A record that has none is learnt whole, but for its padding."""
    labels = np.asarray(record[LABELS if LABELS in record else IDS], np.int64)
    return np.where(record[MASK], labels, NO_LOSS) if MASK in record else labels


def _classes(labels: Sequence[Any]) -> np.ndarray:
    found = np.asarray(labels)
    if found.dtype.kind not in "biuf":
        raise UsageError(f"A model takes classes as numbers, not as {labels[0]!r}. Tokenize with --label-names.")
    return found.astype(np.float32 if found.dtype.kind == "f" else np.int64)


def _positions(record: Record) -> np.ndarray:
    """From 0 in each document. They may end before the row's padding does."""
    if SEQ_LENGTHS in record:
        return places_in_rows(np.asarray(record[SEQ_LENGTHS], np.int64))
    return np.asarray(record[POSITION_IDS]) if POSITION_IDS in record else np.arange(len(record[IDS]))


def _boundaries(positions: np.ndarray) -> dict[str, Any]:
    """For FlashAttention, which reads them from the positions only in a batch of one row."""
    edges = np.append(np.flatnonzero(positions.reshape(-1) == 0), positions.size).astype(np.int32)
    longest = int(np.diff(edges).max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}


def _leaks(model: Any, batch: ModelInputs, first: int) -> bool:
    """Whether the later logits depend on the `first` tokens. If they do not, their gradient is exactly 0."""
    torch, inputs = import_module("torch"), []

    def watch(_module: Any, _arguments: Any, embeddings: Any) -> Any:
        inputs.append(embeddings.detach().requires_grad_())
        return inputs[-1].clone()

    modes = {module: module.training for module in model.modules()}
    del batch[LABELS]
    try:
        with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            logits = model.eval()(**batch.to(model.device)).logits
            (gradient,) = torch.autograd.grad(logits[0, first:].float().square().sum(), inputs[0])
        return bool(gradient.reshape(batch[IDS].numel(), -1)[:first].nan_to_num().any())
    except Exception:  # It cannot run where it is now: it is sharded, or waits for a GPU. Its layers have passed.
        return False
    finally:
        for module, is_training in modes.items():
            module.training = is_training
