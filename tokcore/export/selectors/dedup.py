"""Drops from train what a held-out split has too. --dedup also drops what repeats an earlier document of its split.

Only the SHA-256 digests and the origins of documents and prompts travel between tasks, each to its digest's bucket.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import IDS, LABEL, LENGTH, TRAINED
from tokcore.core.ragged import Ragged, runs_of
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.export.documents import NUMBER, ids_of, names_of, origin_columns, read_piece, tokens_in
from tokcore.export.exchange import KEY, Exchange, by_key
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan, Piece, Task
from tokcore.export.selectors.selector import Selector, can_leak, prepared
from tokcore.export.sources import Shape, SourceDataset
from tokcore.run.splits import TRAIN

_HELD_OUT_REASON = "held_out"
_DIGEST, _REST, _PIECE, _DATASET = "_digest", "_rest", "_piece", "_dataset"
_ORIGIN, _TWIN, _KIND = "_origin", "_twin", "_kind"
_ELSEWHERE = -1  # In place of a piece's number, for a held-out document among train's digests.
_HELD_OUT_IDS, _HELD_OUT_PROMPT, _DUPLICATE = range(3)  # Of several kinds of repeat, the first is the evidence.

# The exchanges. The first two go to the bucket of each digest, and the third back to the piece of each document.
_DIGESTS = Scratch("digests", pa.RecordBatch)
_PROMPTS = Scratch("prompts", pa.RecordBatch)
_REPEATS = Scratch("repeats", pa.RecordBatch)


def _held_out_tasks(plan: ExportPlan) -> list[Task]:
    return [task for task in plan.tasks() if task[0] != TRAIN]


def _exchange(plan: ExportPlan, files: Scratch[pa.RecordBatch], split: str) -> Exchange:
    """The held-out pieces write into train's exchange too, and come first there."""
    return Exchange(plan, files, split, len(_held_out_tasks(plan)) if split == TRAIN else 0)


def _split_by_prompt(plan: ExportPlan) -> list[int]:
    return prepared(plan, _HELD_OUT_REASON, list[int]) if can_leak(plan.pieces) else []


def digest_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Sends the digests of a piece to its own split's buckets, and those of a held-out piece to train's as well."""

    def send(files: Scratch[pa.RecordBatch], to: str, rows: Iterator[pa.RecordBatch]) -> None:
        exchange = _exchange(plan, files, to)
        writer = exchange.more_writers + number if to == split else _held_out_tasks(plan).index((split, number))
        exchange.write(writer, rows, partial(by_key, exchange.count))

    def quietly(_: int) -> None:
        tick(0)

    if split == TRAIN or plan.options.dedup:
        send(_DIGESTS, split, _digests(plan, split, number, number, tick))
    if split != TRAIN and TRAIN in plan.pieces:
        send(_DIGESTS, TRAIN, _digests(plan, split, number, _ELSEWHERE, quietly if plan.options.dedup else tick))
    if _split_by_prompt(plan):
        send(_PROMPTS, TRAIN, _prompt_digests(plan, split, number, quietly))


def _keyed(digests: pa.Array, documents: pa.RecordBatch, piece: int, origins: pa.Array | None) -> dict[str, Any]:
    return {
        KEY: np.frombuffer(digests.buffers()[1], "<u8")[::4],
        _DIGEST: digests,
        NUMBER: documents[NUMBER],
        _PIECE: np.full(len(documents), piece, np.int16),
        _ORIGIN: pa.nulls(len(documents), pa.string()) if origins is None else origins,
    }


def _digests(plan: ExportPlan, split: str, number: int, piece: int, tick: Tick) -> Iterator[pa.RecordBatch]:
    others = []  # A duplicate must agree in these columns too. To leak, equal ids are enough.
    if plan.options.dedup:
        others = [name for name in plan.shape.columns if name in plan.shape.schema.token_columns]
        if plan.shape.has_label:
            others.append(LABEL)
    own, can_be_twins = plan.piece(split, number), plan.options.dedup or split != TRAIN
    for documents in read_piece(own, plan.shape, [IDS, *others, *(origin_columns(plan.shape) if can_be_twins else ())]):
        of_ids = _sha256(_joined(documents[LENGTH].cast(pa.string()), documents[IDS]))
        columns = _keyed(of_ids, documents, piece, names_of(documents, own, split) if can_be_twins else None)
        if others:
            columns[_REST] = _sha256(_joined(of_ids, *(_as_bytes(documents, name) for name in others)))
        yield pa.record_batch(columns)
        tick(tokens_in(documents))


def _prompt_digests(plan: ExportPlan, split: str, number: int, tick: Tick) -> Iterator[pa.RecordBatch]:
    """A prompt is what comes before the first trained token. A record that starts with one has none."""
    own, is_held_out = plan.piece(split, number), split != TRAIN
    for documents in read_piece(own, plan.shape, [IDS, TRAINED, *(origin_columns(plan.shape) if is_held_out else ())]):
        lengths, datasets = documents[LENGTH].to_numpy(), _datasets_of(documents, own)
        runs = runs_of(Ragged.from_arrow(documents[TRAINED]).head(lengths))
        sizes = np.where(runs.lengths > 1, runs.values[runs.offsets[:-1]], 0)
        digests = _sha256(ids_of(documents, plan.shape).head(sizes).to_bytes())
        if is_held_out:
            columns = _keyed(digests, documents, _ELSEWHERE, names_of(documents, own, split))
            sizes *= np.isin(datasets, _split_by_prompt(plan))
        else:
            columns = _keyed(digests, documents, number, None)
        yield pa.record_batch(columns | {_DATASET: datasets}).filter(sizes > 0)
        tick(0)


def _datasets_of(documents: pa.RecordBatch, piece: Piece) -> np.ndarray:
    numbers, starts = zip(*((dataset, rows.start) for dataset, rows, _ in piece.by_dataset()), strict=True)
    return np.array(numbers, np.int32)[np.searchsorted(starts, documents[NUMBER].to_numpy() - piece.first, "right") - 1]


def _as_bytes(documents: pa.RecordBatch, name: str) -> pa.Array:
    values = documents[name]
    if name != LABEL:
        return Ragged.from_arrow(values).to_bytes()
    is_plain = pa.types.is_integer(values.type) and not values.null_count
    return values.cast(pa.string()) if is_plain else pa.array(map(repr, values.to_pylist()), pa.large_string())


def _joined(*parts: pa.Array) -> pa.Array:
    """Equal lengths of ids mean equal lengths of every per-token column, so no part can run into the next."""
    binary = pa.large_binary()
    return pc.binary_join_element_wise(*(part.cast(binary) for part in parts), pa.scalar(b":", binary))


def _sha256(contents: pa.Array) -> pa.Array:
    # Arrow has no cryptographic hash, and a weaker one would let different documents pass as equal.
    data = b"".join([hashlib.sha256(each).digest() for each in contents.to_pylist()])
    return pa.Array.from_buffers(pa.binary(32), len(contents), [None, pa.py_buffer(data)])


def find_repeats(plan: ExportPlan, split: str, bucket: int, tick: Tick) -> None:
    """Finds the repeats in a bucket of digests, and sends each back to its piece."""

    def repeats() -> Iterator[pa.RecordBatch]:
        if split == TRAIN or plan.options.dedup:
            yield from _repeated_ids(plan, _exchange(plan, _DIGESTS, split), bucket, tick)
        if split == TRAIN and _split_by_prompt(plan):
            yield from _repeated_prompts(_exchange(plan, _PROMPTS, split), bucket, tick)

    Exchange(plan, _REPEATS, split).write(bucket, repeats(), lambda rows: rows[_PIECE].to_numpy())


def _repeats(rows: pa.RecordBatch, twins: pa.Array, kind: int) -> pa.RecordBatch:
    """Those of the rows that have a twin."""
    found = rows.select([NUMBER, _PIECE]).append_column(_TWIN, twins).filter(twins.is_valid())
    return found.append_column(_KIND, pa.array(np.full(len(found), kind, np.int8)))


def _held_out_and_own(rows: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    is_elsewhere = rows[_PIECE].to_numpy() == _ELSEWHERE
    return rows.filter(is_elsewhere), rows.filter(~is_elsewhere)


def _repeated_ids(plan: ExportPlan, exchange: Exchange, bucket: int, tick: Tick) -> Iterator[pa.RecordBatch]:
    for batches in exchange.key_ranges(bucket):
        seen, held_out = _Firsts(), _Firsts()
        for elsewhere, rows in map(_held_out_and_own, exchange.coalesced(batches)):
            held_out.add(elsewhere[_DIGEST], elsewhere[_ORIGIN])
            yield _repeats(rows, held_out.origins.take(pc.index_in(rows[_DIGEST], held_out.digests)), _HELD_OUT_IDS)
            if plan.options.dedup:
                is_repeat, in_seen = seen.add(rows[_REST if _REST in rows.schema.names else _DIGEST], rows[_ORIGIN])
                yield _repeats(rows.filter(is_repeat), seen.origins.take(in_seen[is_repeat]), _DUPLICATE)
            tick(0)


def _repeated_prompts(exchange: Exchange, bucket: int, tick: Tick) -> Iterator[pa.RecordBatch]:
    """A prompt is not held out if its own source trains on it too.

    Otherwise all conversations that open with the assistant's greeting would go: their prompt is just the system's.
    """
    for batches, again in zip(exchange.key_ranges(bucket), exchange.key_ranges(bucket), strict=True):
        held_out, owners, is_trained = _Firsts(), np.zeros(0, np.int32), np.zeros(0, bool)
        for elsewhere, rows in map(_held_out_and_own, exchange.coalesced(batches)):
            is_repeat, _ = held_out.add(elsewhere[_DIGEST], elsewhere[_ORIGIN])
            owners = np.append(owners, elsewhere[_DATASET].to_numpy()[~is_repeat])
            is_trained = np.pad(is_trained, (0, len(owners) - len(is_trained)))
            found = pc.index_in(rows[_DIGEST], held_out.digests)
            places, datasets = found.drop_null().to_numpy(), rows[_DATASET].filter(found.is_valid()).to_numpy()
            is_trained[places[owners[places] == datasets]] = True
            tick(0)
        digests, origins = held_out.digests.filter(~is_trained), held_out.origins.filter(~is_trained)
        for _, rows in map(_held_out_and_own, exchange.coalesced(again)):
            yield _repeats(rows, origins.take(pc.index_in(rows[_DIGEST], digests)), _HELD_OUT_PROMPT)
            tick(0)


class _Firsts:
    """Each distinct digest so far, with the origin of the first document that had it."""

    def __init__(self) -> None:
        self.digests, self.origins = pa.array([], pa.binary(32)), pa.array([], pa.string())

    def add(self, digests: pa.Array, origins: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Gives whether each was seen before, and its place among the distinct ones."""
        # Codes are given out in order, so a digest is new where its code is the highest so far.
        coded, known = pa.concat_arrays([self.digests, digests]).dictionary_encode(), len(self.digests)
        codes = coded.indices.to_numpy()[known:]
        is_repeat = codes <= np.maximum.accumulate(np.concatenate([[known - 1], codes]))[:-1]
        self.digests, self.origins = coded.dictionary, pa.concat_arrays([self.origins, origins.filter(~is_repeat)])
        return is_repeat, codes


STAGES = [Stage("Digest", digest_piece, reads_tokens=True), Stage("FindRepeats", find_repeats)]


def _all_but_repeats(plan: ExportPlan, split: str, number: int, *, of_held_out: bool) -> np.ndarray:
    """False for each of a piece's documents that repeats a held-out one, or else an earlier one of its split."""
    piece = plan.piece(split, number)
    wanted = np.ones(len(piece), bool)
    for rows in Exchange(plan, _REPEATS, split).read(number):
        chosen = (rows[_KIND].to_numpy() != _DUPLICATE) == of_held_out
        wanted[rows[NUMBER].to_numpy()[chosen] - piece.first] = False
    return wanted


def _kept_twins(plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    """Names the document that each of these rows of a piece repeats."""
    repeats = pa.concat_batches(list(Exchange(plan, _REPEATS, split).read(number))).sort_by(_KIND)
    repeats = repeats.take(pc.index_in(pa.array(rows + plan.piece(split, number).first), repeats[NUMBER]))
    verbs = pc.if_else(pc.equal(repeats[_KIND], _HELD_OUT_PROMPT), "has the prompt of", "repeats")
    return pc.binary_join_element_wise(verbs, repeats[_TWIN], " ")


def _sources_split_by_prompt(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> list[int]:
    """The sources whose held-out prompts the others must not train on: those that were split by their prompts."""
    if sum(each.has_loss_mask for each in sources) < 2:
        return []
    return [n for n, each in enumerate(sources) if each.has_loss_mask and not each.manifest.settings.split_by]


# Even one source can leak, since truncation, a step or the tokenizer can make two texts equal.
HELD_OUT = Selector(
    _HELD_OUT_REASON,
    lambda options: True,
    partial(_all_but_repeats, of_held_out=True),
    STAGES,
    _kept_twins,
    prepare=_sources_split_by_prompt,
    needs_held_out=True,
)
DUPLICATE = Selector(
    "duplicate", lambda options: options.dedup, partial(_all_but_repeats, of_held_out=False), STAGES, _kept_twins
)
