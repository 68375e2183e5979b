"""Runs a step: sets it up once a process, applies it to blocks, and holds it to the ledger and to its `adds`.

What a step masks in a record's text is taken out of the record's other strings too. Those are its pair or target, its
label and fields at any depth, and a conversation's names and tools.
"""

import json
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.columns import (
    ASIDES,
    LINE,
    SOURCE,
    TEXT,
    is_reserved,
    is_step_field,
    is_within,
    step_field,
    text_columns,
)
from tokcore.core.counts import Counts
from tokcore.core.errors import StepError
from tokcore.core.ragged import offsets_of
from tokcore.core.runtime import PerProcess
from tokcore.core.schema import stored_type
from tokcore.shards.trainer_columns import as_values
from tokcore.sources.values import as_json, strings_in, with_strings
from tokcore.steps.added_fields import declaration_of, inferred_type
from tokcore.steps.step import Apply, BuiltInStep, Step, field_column, place_of
from tokcore.steps.user_code import checkpoint

# A step that masks changes only what it looks for, so it leaves this as it is. One that cuts or translates does not.
_PROSE = (
    "The quick brown fox jumps over the lazy dog, and then (at 5 or so) it sleeps. Why? "
    'It is a well-known fact: "rest is good" for 2/3 of them; that\'s all!'
)
_AT_ONCE = 1024


class RunnableStep:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._apply = PerProcess(partial(_set_up, step))

    def __call__(self, block: Block, check: Callable[[], None] = lambda: None) -> Block:
        outside = checkpoint.set(check)
        try:
            result = self._with_declared_fields(block, self._applied(replace(block, step=self.step.name)))
            if self._may_mask(result):
                result = self._masked(block, result, _other_strings(result))
        finally:
            checkpoint.reset(outside)
        if self.step.name in result.trail.changed and not isinstance(self.step, BuiltInStep):
            result = replace(result, counts=result.counts + Counts(rewriters=(self.step.name,)))
        return replace(result, step=block.step)

    def _may_mask(self, result: Block) -> bool:
        """A filter never gets the other strings, since it may be costly, fail on them or send them to a server."""
        if self.step.reach is None:
            return self.step.may_rewrite or self.step.name in result.trail.changed
        return self.step.reach == "all"

    def _applied(self, block: Block) -> Block:
        result = self._apply.get()(block)
        is_same_block = (result.unit, result.position) == (block.unit, block.position)
        if _accounted_for(result) != _accounted_for(block) or not is_same_block:
            raise StepError(
                f"The step {self.step.use} added or removed records uncounted. "
                "Change a block only with its methods keep and with_texts."
            )
        return result

    def try_out(self, block: Block) -> tuple[int, dict[str, list[Any]]]:
        """How many records the step keeps, and their values for each field that it adds."""
        result = self._applied(replace(block, step=self.step.name))
        return len(result.records), {name: as_values(result.records[name]) for name in _added(block, result)}

    def _with_declared_fields(self, before: Block, after: Block) -> Block:
        """The schema was settled before any work, so every block must get just the declared fields and types."""
        step, records, added = self.step, after.records, _added(before, after)
        if undeclared := [name for name in added if name not in step.adds and records]:
            raise _undeclared(step, after, undeclared)
        if not added and not step.adds:
            return after
        result = replace(after, records=records.drop_columns(added))
        for name, kind in step.adds.items():
            if name not in added and records and isinstance(step, BuiltInStep):
                raise StepError(f"The step {step.use} did not add its field {name!r}. Add it to every block.")
            values = records[name] if name in added else pa.nulls(len(records), stored_type(kind))
            result = result.with_field(name, field_column(step, after, name, values, kind))
        return result

    def masking(self, block: Block, names: Sequence[str]) -> Block:
        """Takes what the step has masked in the block's texts out of the fields `names`, which were added since."""
        if not self._may_mask(block):
            return block
        # As the step got it, but for any input field that one of its own has replaced.
        given = block.records.drop_columns(list(self.step.adds))
        for name in self.step.fields:
            if any(is_within(name, each) for each in self.step.adds):
                given = given.append_column(step_field(name), pa.nulls(len(given), pa.string()))
        return self._masked(replace(block, records=given), block, names)

    def _masked(self, before: Block, after: Block, names: Sequence[str]) -> Block:
        """`after` is what the step has made of `before`. This applies the step to its columns `names` too."""
        records = after.records
        if not names or not records:
            return after
        mask = _Mask(self.step, self._applied, before, after)
        for name in names:
            records = records.set_column(records.schema.get_field_index(name), name, mask.column(records[name]))
        return after.with_changes(records, mask.changed, self.step.name) if mask.changed.any() else after


class LateMask(Step):
    """Stands after a step that adds strings, which it may have taken from input fields that no mask has reached."""

    use = name = "late_mask"

    def __init__(self, masker: Step, names: Sequence[str]) -> None:
        self._masker, self._names = masker, names

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return partial(RunnableStep(self._masker).masking, names=self._names)


def with_late_masks(steps: Sequence[Step]) -> Iterator[Step]:
    for place, step in enumerate(steps):
        yield step
        names = [name for name, kind in step.adds.items() if kind not in ("int", "float", "bool")]
        if names and not isinstance(step, BuiltInStep):
            yield from (LateMask(each, names) for each in steps[:place] if each.reach != "text")


def _added(before: Block, after: Block) -> list[str]:
    old = before.records.schema.names
    return [name for name in after.records.schema.names if name not in old and not is_reserved(name)]


def _undeclared(step: Step, block: Block, names: Sequence[str]) -> StepError:
    if isinstance(step, BuiltInStep):
        return StepError(f"The step {step.use} added the field {names[0]!r} without declaring it. List it in `adds`.")
    found = {name: inferred_type(as_values(block.records[name])) for name in names}
    row = max(pc.index(block.records[names[0]].is_valid(), True).as_py(), 0)
    why = "it did not add to the first records" if step.settling else "is not in its option adds"
    return StepError(
        f"{place_of(block, row)}: the step {step.use} added the field {names[0]!r}, which {why}, so the dataset has no "
        f"column for it. Give the step {declaration_of({**step.adds, **found})}, and --overwrite if a dataset is there."
    )


def _accounted_for(block: Block) -> int:
    return len(block.records) + block.counts.total_dropped + block.counts.total_rejected


def _set_up(step: Step) -> Apply:
    files = {name: file for name, file in step.files.items() if not file.is_private}  # Those it reads itself.
    if not any(storage.is_remote(file.path) for file in files.values()):
        return step.set_up({name: file.path for name, file in files.items()})
    scratch = tempfile.TemporaryDirectory(prefix="tokcore-")
    weakref.finalize(step, scratch.cleanup)
    return step.set_up({name: file.on_disk(scratch.name) for name, file in files.items()})


def _other_strings(block: Block) -> list[str]:
    """The columns, apart from the text, that may quote a record."""
    texts = {ASIDES, *text_columns()} - {TEXT}
    names = [name for name in block.records.schema.names if name in texts or not is_reserved(name)]
    return [name for name in names if name not in block.history.codes]


class _Mask:
    """Gives a step the other strings of the records that it has kept, each as if it were its record's text."""

    def __init__(self, step: Step, apply: Apply, before: Block, after: Block) -> None:
        self._step, self._apply, self._after = step, apply, after
        given, kept = (block.trail.following(block.records).rows for block in (before, after))
        # The kept records, as the step got them.
        self._given = before.records if len(given) == len(kept) else before.records.take(np.searchsorted(given, kept))
        self._unmasked = self._given[TEXT]
        self._trials: dict[int, bool] = {}  # By the copies of the prose.
        self.changed = np.zeros(len(after.records), bool)

    def column(self, values: pa.Array) -> pa.Array:
        rows = np.arange(len(values))
        masked = self._within(values, rows)
        if values.type != pa.string():
            return masked
        # A kept copy of the text follows it, whatever the step does.
        is_copy = pc.and_(pc.equal(values, self._unmasked), pc.not_equal(values, self._after.texts)).fill_null(False)
        copies = self._where_hidden(values, pc.if_else(is_copy, self._after.texts, values), rows)
        return pc.if_else(is_copy, copies, masked)

    def _within(self, values: pa.Array, rows: np.ndarray) -> pa.Array:
        """`rows` has the record of each value."""
        kind, nulls = values.type, values.is_null()
        if pa.types.is_list(kind):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            items = self._within(values.flatten(), np.repeat(rows, lengths))
            return pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), items, kind, mask=nulls)
        if pa.types.is_struct(kind):
            parts = [self._within(each, rows) for each in values.flatten()]
            return pa.StructArray.from_arrays(parts, fields=list(kind), mask=nulls)
        if isinstance(kind, pa.JsonType):
            return self._within_json(values, rows)
        return self._strings(values, rows) if kind == pa.string() else values

    def _within_json(self, values: pa.Array, rows: np.ndarray) -> pa.Array:
        parsed = [json.loads(each or "null") for each in values.to_pylist()]
        found = list(map(strings_in, parsed))
        masked = iter(self._within(pa.array(found, pa.list_(pa.string())), rows).flatten().to_pylist())
        changed = (with_strings(value, lambda _: next(masked)) for value in parsed)
        return pa.array([None if value is None else as_json(value) for value in changed], values.type)

    def _strings(self, texts: pa.Array, rows: np.ndarray) -> pa.Array:
        is_filled = pc.greater(pc.binary_length(texts), 0).fill_null(False)
        if not is_filled.true_count or not self._spares_prose(pc.max(pc.binary_length(texts)).as_py()):
            return texts
        filled, rows = texts.filter(is_filled), rows[np.asarray(is_filled)]
        results = self._results(filled, rows)
        if results.null_count:
            results = pc.replace_with_mask(results, results.is_null(), self._after_their_text(filled, rows, results))
        return pc.replace_with_mask(texts, is_filled, self._where_hidden(filled, results, rows))

    def _after_their_text(self, texts: pa.Array, rows: np.ndarray, results: pa.Array) -> pa.Array:
        """For the strings that the step drops, as too short perhaps: it gets each again after its record's text."""
        dropped = np.asarray(results.is_null())
        texts, rows = texts.filter(dropped), rows[dropped]
        joined = self._results(pc.binary_join_element_wise(self._unmasked.take(rows), texts, "\n"), rows).to_pylist()
        starts = (f"{each}\n" for each in self._after.texts.take(rows).to_pylist())
        found = zip(texts.to_pylist(), joined, starts, strict=True)
        return pa.array([new[len(start) :] if new and new.startswith(start) else old for old, new, start in found])

    def _where_hidden(self, old: pa.Array, new: pa.Array, rows: np.ndarray) -> pa.Array:
        """Takes a new string only if part of the old is gone. A prefix or another case is meant for the text alone."""
        differs = pc.not_equal(old, new).fill_null(False).to_numpy(zero_copy_only=False).copy()
        if self._step.reach != "all":
            pairs = zip(old.filter(differs).to_pylist(), new.filter(differs).to_pylist(), strict=True)
            differs[differs] = [not _survives(*pair) for pair in pairs]
        self.changed[rows[differs]] = True
        return pc.if_else(differs, new, old)

    def _spares_prose(self, longest: int) -> bool:
        """Whether the step masks rather than rewrites, as a trial on prose of about that many bytes shows."""
        if self._step.reach == "all":
            return True
        copies = 1 << (longest // len(_PROSE)).bit_length()  # A step that only cuts long texts must show it.
        if copies not in self._trials:
            prose = " ".join([_PROSE] * copies)
            try:
                result = self._results(pa.array([prose]), np.zeros(1, np.int64))[0].as_py()
            except StepError:
                result = ""
            self._trials[copies] = result is None or _survives(prose, result)
        return self._trials[copies]

    def _results(self, texts: pa.Array, rows: np.ndarray) -> pa.Array:
        """What the step makes of each string as the text of its record. Null where it drops one."""
        records, parts = self._given, []
        if isinstance(self._step, BuiltInStep):
            records, size = records.select([SOURCE, LINE]), len(texts)
        else:  # A user's step may look at the record's fields, and each string needs a copy of those.
            own = [name for name in records.schema.names if is_step_field(name) or not is_reserved(name)]
            records, size = records.select([SOURCE, LINE, *own]), _AT_ONCE
        for start in range(0, len(texts), size):
            given = records.take(rows[start : start + size]).append_column(TEXT, texts[start : start + size])
            result = self._apply(Block(given, Counts(), unit=self._after.unit, step=self._step.name))
            places = np.full(len(given), -1)
            places[result.trail.rows] = np.arange(len(result.records))
            parts.append(result.texts.take(pa.array(places, mask=places < 0)))
        return pa.concat_arrays(parts)


def _survives(text: str, result: str) -> bool:
    """Whether all of `text` is still in `result`, apart from case and spacing."""
    return "".join(text.casefold().split()) in "".join(result.casefold().split())
