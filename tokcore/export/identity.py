"""A document's identity: its file, its line, and a hash of all that its source stores of it.

An export that can be appended to keeps these, to tell old documents from new ones in a shard that was written again.
The hash must notice a change, not withstand an attack, so it is one that NumPy computes for a whole batch at once.
"""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LINE, SOURCE
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.export.documents import check_shard, reader_of_span
from tokcore.export.facts import Fact, facts_in
from tokcore.export.keys import BASE, random_keys
from tokcore.export.plan import Piece, ShardSlice
from tokcore.export.shape import Shape
from tokcore.export.task import Task

# Its columns are a hash of the file's name, the line, and a hash of the content. They are a stored format: with other
# hashes, and so another version here, published exports could not follow a shard that is written again.
IDENTITY = Fact("identity", 3, depends_on=1, is_of_shard_alone=True)
_VALUES_AT_ONCE = 1 << 16
_BATCH_BYTES = 4 << 20


def check_piece(task: Task, *, can_grow: bool) -> None:
    """Checks the sources' shards against their hashes, and notes their documents' identities if the export can grow.

    Damage that got into an export would verify as whole, so a shard whose tokens may be written is always checked.
    """
    shards = task.piece.own_shards()
    for span in shards:
        if not span.is_known:
            check_shard(span)
        task.tick(0 if can_grow else span.shard.tokens)
    if can_grow:
        whole = Piece(0, shards)
        for _ in facts_in(task, IDENTITY, whole, np.arange(len(whole)), partial(_identities, task.shape)):
            pass


def _identities(shape: Shape, span: ShardSlice, places: np.ndarray) -> Iterator[np.ndarray]:
    """`places` are consecutive, since the identities of a block are kept together or not at all."""
    with reader_of_span(span, shape) as reader:
        masks = {each.attention_mask for each in reader.schema.sequences[:1]}  # It follows from the length.
        names = sorted(set(reader.columns) - masks)
        size = max(span.shard.bytes, 4 * span.shard.tokens, 1)
        step, end = max(1, _BATCH_BYTES * span.shard.records // size), int(places[-1]) + 1
        for start in range(int(places[0]), end, step):
            records = reader.read(start, min(start + step, end), names)
            found = np.zeros((len(records), 4), np.uint64)
            found[:, 0] = np.arange(start, start + len(records))
            for name in names:
                if name == SOURCE:
                    found[:, 1] = hashes_of_names(records[name])
                elif name == LINE:
                    found[:, 2] = records[name].to_numpy()
                else:
                    found[:, 3] = mixed(found[:, 3], _hashes(records[name]))
            yield found


def hashes_of_names(names: pa.Array) -> np.ndarray:
    coded = pc.dictionary_encode(names)
    return _hashes(coded.dictionary)[coded.indices.to_numpy()]


def mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return random_keys(random_keys(first, 0) + second.astype(np.uint64), 0)


def _hashes(values: pa.Array) -> np.ndarray:
    """A number for each value of any type that a record can hold. A whole number stands for itself."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _hashes(values.dictionary_decode())
    if pa.types.is_struct(kind) or pa.types.is_null(kind):
        hashes = np.zeros(len(values), np.uint64)
        for child in values.flatten() if kind.num_fields else ():
            hashes = mixed(hashes, _hashes(child))
    elif pa.types.is_nested(kind):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        hashes = _polynomials(Ragged(_hashes(values.flatten()), offsets_of(lengths)))
    elif pa.types.is_floating(kind):
        hashes = values.cast(pa.float64()).fill_null(0).to_numpy().view(np.uint64)
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        hashes = (values.fill_null(pa.scalar(0).cast(kind)) if values.null_count else values).to_numpy(False)
    else:
        hashes = _polynomials(Ragged.from_bytes(values.cast(pa.large_binary()).fill_null(b"")))
    if values.null_count:
        return np.where(values.is_null().to_numpy(False), np.uint64(BASE), hashes.astype(np.uint64))
    return hashes


def _polynomials(rows: Ragged) -> np.ndarray:
    """A polynomial in `BASE` for each row. Its powers count through the batch, and are then divided out."""
    sums, offsets = np.zeros(len(rows), np.uint64), rows.offsets
    filled = np.flatnonzero(rows.lengths)
    starts = offsets[filled]
    for at in range(int(offsets[0]), int(offsets[-1]), _VALUES_AT_ONCE):
        values = rows.values[at : min(at + _VALUES_AT_ONCE, int(offsets[-1]))]
        terms = np.multiply(values, _powers()[: len(values)], dtype=np.uint64, casting="unsafe")
        these = slice(np.searchsorted(starts, at, side="right") - 1, np.searchsorted(starts, at + len(values)))
        parts = np.add.reduceat(terms, np.maximum(starts[these] - at, 0))
        sums[filled[these]] += parts * np.uint64(pow(BASE, at, 2**64))
    return mixed(sums * np.power(np.uint64(pow(BASE, -1, 2**64)), offsets[:-1].astype(np.uint64)), rows.lengths)


@cache
def _powers() -> np.ndarray:
    return np.power(np.uint64(BASE), np.arange(_VALUES_AT_ONCE, dtype=np.uint64))
