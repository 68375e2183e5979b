"""An export's documents, read from its sources.

They are Arrow batches whose ids are one binary value a row, which Arrow can move with a single copy. In a dataset
without tokens, the UTF-8 bytes of each record's content stand in for its ids.
"""

import contextlib
import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LENGTH, LINE, SOURCE
from tokcore.core.errors import DatasetError
from tokcore.core.ragged import Ragged, even_runs, leading_ones, offsets_of
from tokcore.core.schema import stored_type, unpadded_tokens
from tokcore.export.plan import Piece, ShardSlice
from tokcore.export.shape import Shape
from tokcore.export.sources import unreadable
from tokcore.shards import shard_format
from tokcore.shards.files import DTYPES, narrowed
from tokcore.shards.reader import Contents, ShardReader

NUMBER = "_tokcore_number"  # A document's place in its split, as the sources have it.
COPY_SHIFT = 44  # A further copy of a document has that number, and its epoch above this many bits.
BATCH_IDS = 1 << 19
_GAP_BYTES = 1 << 20  # Of a shard. Reading less than this costs less than going round it.
# Documents count this many times less for a batch's size if their tokens are not read, or are read and left out.
_LIGHTER, _LIGHTER_UNWANTED = 64, 8
_RECORD_IDS = 32  # What a record counts for beside its ids, so that a batch of short ones stays small too.


def ids_of(documents: pa.RecordBatch, shape: Shape) -> Ragged:
    raw = Ragged.from_bytes(documents[shape.main.name])
    dtype = DTYPES[shape.dtype]
    values = raw.values.view(dtype)
    return Ragged(
        values if shape.width == 1 else values.reshape(-1, shape.width), raw.offsets // (dtype.itemsize * shape.width)
    )


def sizes_of(documents: pa.RecordBatch, shape: Shape) -> np.ndarray:
    """Their tokens as they are stored, with any padding."""
    lengths = documents[LENGTH].to_numpy().astype(np.int64)
    return np.full_like(lengths, shape.padded_to) if shape.padded_to else lengths


def tokens_in(documents: pa.RecordBatch) -> int:
    return pc.sum(documents[LENGTH], min_count=0).as_py()


def token_values(documents: pa.RecordBatch, name: str, shape: Shape) -> Ragged:
    """Any per-token column."""
    return ids_of(documents, shape) if name == shape.main.name else Ragged.from_arrow(documents[name])


def with_column(records: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    return records.set_column(records.schema.get_field_index(name), name, column)


def batch_edges(sizes: np.ndarray, shape: Shape) -> Iterator[tuple[int, int]]:
    return even_runs(sizes * shape.width + _RECORD_IDS, BATCH_IDS)


def read_piece(
    piece: Piece, shape: Shape, columns: Sequence[str], wanted: np.ndarray | None = None
) -> Iterator[pa.RecordBatch]:
    """Batches with `columns`, their lengths and their numbers. `wanted` says for each document whether to give it."""
    wanted = np.ones(len(piece), bool) if wanted is None else wanted
    for span, own in piece.by_span():
        with reader_of_span(span, shape) as reader:
            for rows, documents in _read_span(reader, span, shape, [LENGTH, *columns], wanted[own]):
                yield documents.append_column(NUMBER, pa.array(piece.first + own.start + rows))


def read_rows(piece: Piece, shape: Shape, columns: Sequence[str], rows: np.ndarray) -> Iterator[pa.RecordBatch]:
    """`read_piece` for some of its rows, which ascend. It passes over the long stretches between them."""
    for span, own in piece.by_span():
        inside = rows[slice(*np.searchsorted(rows, [own.start, own.stop]))]
        gap = max(1, _GAP_BYTES * span.shard.records // max(span.shard.bytes, 1))
        for near in filter(len, np.split(inside, np.flatnonzero(np.diff(inside) > gap) + 1)):
            first, wanted = int(near[0]), np.bincount(near - near[0]) > 0
            start = span.start + first - own.start
            part = Piece(piece.first + first, [span.between(start, start + len(wanted))])
            yield from read_piece(part, shape, columns, wanted)


@contextlib.contextmanager
def reader_of_span(span: ShardSlice, shape: Shape) -> Iterator[ShardReader]:
    """It explains any error that comes of reading the shard."""
    contents = Contents(shape.source_schemas[span.dataset], span.dtype, shape.width)
    try:
        yield shard_format(span.format).reader(span.folder, span.shard, contents)
    except (DatasetError, FileNotFoundError, pa.ArrowInvalid) as error:
        raise unreadable(span.folder, span.shard, str(error) if isinstance(error, DatasetError) else None) from error


def check_shard(span: ShardSlice) -> None:
    """Reads all its files, and compares their hashes with the source's manifest."""
    for file in span.shard.files:
        if fault := span.folder.fault_of(file):
            raise unreadable(
                span.folder,
                span.shard,
                f"{span.folder.locate(file.path)} is damaged: {fault}. Nothing was exported. "
                "Delete that file and run the job that made it again, which rebuilds it.",
            )


def origin_columns(shape: Shape) -> list[str]:
    """A dataset of a user's own strings has none."""
    return [name for name in (SOURCE, LINE) if name in shape.columns]


def names_of(documents: pa.RecordBatch, piece: Piece, split: str) -> pa.Array:
    """For evidence, such as "a.jsonl, line 7 (train record 6 of web)". `tokcore inspect --record` takes that number."""
    rows = documents[NUMBER].to_numpy() - piece.first
    starts = offsets_of(np.array([span.records for span in piece.spans]))
    which = np.searchsorted(starts, rows, side="right") - 1
    shifts = np.array([span.first + span.start for span in piece.spans]) - starts[:-1]
    titles = pa.array([posixpath.basename(span.folder.root) for span in piece.spans])
    record = f"{split} record ", pa.array(rows + shifts[which]).cast(pa.string()), " of ", titles.take(which)
    if SOURCE not in documents.schema.names:
        return pc.binary_join_element_wise(*record, "")
    files, is_numbered = documents[SOURCE], np.array([bool(span.prefix) for span in piece.spans])[which]
    if is_numbered.any():
        files = pc.if_else(is_numbered, pc.replace_substring_regex(files, r"^\d+/", ""), files)
    return pc.binary_join_element_wise(files, ", line ", documents[LINE].cast(pa.string()), " (", *record, ")", "")


def _read_span(
    reader: ShardReader, span: ShardSlice, shape: Shape, names: list[str], wanted: np.ndarray
) -> Iterator[tuple[np.ndarray, pa.RecordBatch]]:
    """Each batch comes with its rows in the span."""
    source = shape.source_schemas[span.dataset]
    sizes = sizes_of(reader.read(span.start, span.stop, [LENGTH]), shape)
    fitting = shape.fittings[span.dataset] if shape.fittings else None
    needed = [*names, *fitting.needs(source.main, sizes)] if fitting else names
    # The further sequences that lose their padding.
    unpadded = [each for each in source.further if each.attention_mask and each.attention_mask not in shape.columns]
    needed = [*needed, *(each.attention_mask for each in unpadded if each.attention_mask and each.among(names))]
    needed = [*needed, *source.content_columns] if shape.main.name in names else needed
    is_light = {*shape.main.names, *source.token_columns}.isdisjoint(needed)
    weights = sizes // _LIGHTER if is_light else np.where(wanted, sizes, sizes // _LIGHTER_UNWANTED)
    for start, stop in batch_edges(weights, shape):
        if not len(rows := np.flatnonzero(wanted[start:stop])):
            continue
        found = _only(reader.read(span.start + start, span.start + stop, needed), rows, shape.main.name)
        found = fitting.applied_to(source.main, found, names) if fitting else found
        columns = {name: _tokens(found, name, shape) if name in shape.main.names else found[name] for name in names}
        for each in unpadded:
            columns |= {name: unpadded_tokens(found, each, name).to_arrow() for name in each.among(names)}
        columns |= {name: found[name].cast(stored_type(kind)) for name, kind in shape.widened.items() if name in names}
        if SOURCE in columns:
            columns[SOURCE] = pc.binary_join_element_wise(span.prefix, found[SOURCE].cast(pa.string()), "")
        yield start + rows, pa.record_batch(columns)


def _only(records: pa.RecordBatch, rows: np.ndarray, ids_name: str) -> pa.RecordBatch:
    """Arrow would take the ids one by one."""
    if len(rows) == len(records):
        return records
    columns = {name: records[name].take(rows) for name in records.schema.names if name != ids_name}
    if ids_name in records.schema.names:
        ids = Ragged.from_arrow(records[ids_name])
        columns[ids_name] = ids.take(rows).to_arrow()
    return pa.record_batch(columns)


def _tokens(found: pa.RecordBatch, name: str, shape: Shape) -> pa.Array:
    """A per-token column, with the padding that the export is to have."""
    if not shape.schema.sequences:
        return shape.schema.content_of(found).cast(pa.large_binary())
    lengths, sizes = found[LENGTH].to_numpy(), sizes_of(found, shape)
    if name == shape.main.loss_mask and name not in found.schema.names:
        return leading_ones(lengths, sizes).to_arrow()  # By position, so that an EOS is learnt where it also pads.
    values = Ragged.from_arrow(found[name]).head(sizes)
    return narrowed(values, shape.dtype).to_bytes() if name == shape.main.name else values.to_arrow()


def cut(documents: pa.RecordBatch, points: np.ndarray, shape: Shape) -> pa.RecordBatch:
    """Cuts documents, none of them empty, at `points`, which count tokens from the start of the first."""
    ids = ids_of(documents, shape)
    offsets = np.union1d(ids.offsets, points[(points > 0) & (points < ids.offsets[-1])])
    if len(offsets) == len(ids.offsets):
        return documents
    parents = np.searchsorted(ids.offsets, offsets[:-1], side="right") - 1
    made = {LENGTH: pa.array(np.diff(offsets), pa.int32())}
    for name in shape.main.among(documents.schema.names):
        parts = Ragged(token_values(documents, name, shape).values, offsets)
        made[name] = parts.to_bytes() if name == shape.main.name else parts.to_arrow()
    return pa.record_batch(
        {name: made[name] if name in made else documents[name].take(parents) for name in documents.schema.names}
    )
