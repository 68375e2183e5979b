"""Writes and reads the Parquet files that hold a shard's records or its sidecar."""

import contextlib
import io
import json
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokcore import storage
from tokcore.core.columns import IDS, LABELS, LENGTH, LINE, MASK, NO_LOSS, POSITION_IDS, SOURCE, TRAINED, column
from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.shards.cache import Kept
from tokcore.shards.files import ShardFile, damaged

_ROW_GROUP_BYTES = 2 << 20  # Small, since reading one record decodes its whole group.
_TAIL_BYTES = 4096  # Most footers fit in this. Arrow itself would fetch 64 KiB.


class TableWriter:
    def __init__(self, draft: storage.Draft, schema: pa.Schema) -> None:
        names = schema.names
        self._writer = pq.ParquetWriter(
            pa.PythonFile(draft, mode="w"),
            schema,
            compression="zstd",
            compression_level=1,
            write_batch_size=1 << 16,
            use_dictionary=[name for name in names if name not in (IDS, LINE)],
            write_statistics=[f.name for f in schema if not pa.types.is_nested(f.type) and f.name != SOURCE],
            column_encoding={LINE: "DELTA_BINARY_PACKED"} if LINE in names else None,
        )
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0

    def write(self, records: pa.RecordBatch) -> None:
        self._waiting.append(records)
        self._waiting_bytes += records.nbytes
        if self._waiting_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def abandon(self) -> None:
        """Or else the writer would try to finish a deleted file when it is collected."""
        with contextlib.suppress(Exception):
            self._writer.close()
        self._writer.is_open = False


class TableReader:
    def __init__(self, file: ShardFile, in_bulk: bool) -> None:
        """`rows` needs `in_bulk`, with which a remote file is fetched in large blocks."""
        self._source, self.path = file, file.path
        if file.mapped is not None:
            self._file = pq.ParquetFile(pa.BufferReader(file.mapped))
        else:
            self._file = pq.ParquetFile(storage.open_read(file.path) if in_bulk else pa.BufferReader(_footer(file)))
        self._metadata = metadata = self._file.metadata
        self.starts = [0, *accumulate(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))]
        self.names: list[str] = self._file.schema_arrow.names
        self.footer_bytes: int = metadata.serialized_size
        self._last: tuple[tuple[int, tuple[str, ...]], pa.Table] | None = None

    def __len__(self) -> int:
        return self.starts[-1]

    def rows(self, start: int, stop: int, columns: list[str]) -> dict[str, pa.Array]:
        """Keeps the last row group for the next call, and so is for one thread at a time."""
        if not columns:
            return {}
        first, last = (bisect_right(self.starts, row) - 1 for row in (start, stop - 1))
        table = pa.concat_tables(self._kept_group(index, columns) for index in range(first, last + 1))
        table = table.slice(start - self.starts[first], stop - start)
        return {name: _whole(table[name]) for name in columns}

    def _kept_group(self, index: int, columns: list[str]) -> pa.Table:
        key, last = (index, tuple(columns)), self._last
        if last is None or last[0] != key:
            last = self._last = key, self._file.read_row_group(index, columns, use_threads=False)
        return last[1]

    def group(self, index: int, columns: list[str]) -> dict[str, pa.Array]:
        """Fetches no other columns than these. Safe for several threads."""
        mapped = self._source.mapped
        source = _Seekable(self._source) if mapped is None else pa.BufferReader(mapped)
        file = pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False)
        table = file.read_row_group(index, columns, use_threads=False)
        return {name: _whole(table[name]) for name in columns}


def _footer(file: ShardFile) -> bytes:
    """A Parquet file ends in its footer, the footer's length in four bytes, and four more."""
    tail = bytes(file.read(max(0, file.size - _TAIL_BYTES), file.size))
    begin = file.size - 8 - int.from_bytes(tail[-8:-4], "little")
    return bytes(file.read(begin, file.size - len(tail))) + tail if begin < file.size - len(tail) else tail


class _Seekable(io.RawIOBase):
    """A remote file as Arrow wants it. Each read fetches exactly its own bytes."""

    def __init__(self, file: ShardFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        begin, self._at = self._at, self._file.size if size < 0 else min(self._at + size, self._file.size)
        return bytes(self._file.read(begin, self._at))


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


# A Parquet file's row groups, decoded once into a small form from which one record takes microseconds.
#
# This gives for one record what `for_trainers` gives for many. Arrow is left out of it, since each call into Arrow
# costs more than the whole read.

Getter = Callable[[int, Any], Any]  # From a row of the group and that record's ids, to one value.
_GROUP_BYTES = 4096  # For the Python objects.
_INT32, _NO_LOSS = np.dtype(np.int32), np.array(NO_LOSS, np.int32)
_SHORT = 256


class DecodedTable:
    def __init__(self, table: TableReader, sources: Mapping[str, str], kept: Kept) -> None:
        """`sources` has each column that is wanted, and the stored column that it is made from."""
        self._table, self._sources, self._kept = table, sources, kept
        self._starts, self._path = table.starts, table.path

    def at(self, row: int) -> tuple[dict[str, Getter], int]:
        """A getter for each column, and the row to give them."""
        group = bisect_right(self._starts, row) - 1
        key = self._path, group
        return self._kept.get(key) or self._kept.load(key, lambda: self._decode(group)), row - self._starts[group]

    def _decode(self, group: int) -> tuple[dict[str, Getter], int]:
        try:
            stored = self._table.group(group, list(dict.fromkeys(self._sources.values())))
        except (pa.ArrowException, OSError, IndexError) as error:
            raise damaged(self._path) from error
        made = {name: _getter(name, source, stored[source]) for name, source in self._sources.items()}
        return {name: get for name, (get, _) in made.items()}, _GROUP_BYTES + sum(size for _, size in made.values())


def _getter(name: str, source: str, values: pa.Array) -> tuple[Getter, int]:
    """It comes with the bytes that it holds."""
    if (name, source) == (MASK, LENGTH):
        return _masks(values)
    if (name, source) == (LABELS, TRAINED):
        return _labels(Ragged.from_arrow(values))
    if not column(source).is_array:
        return _plain_values(values)
    rows = Ragged.from_arrow(values)
    if name == POSITION_IDS:
        return _positions(rows)
    return _ids(rows) if name == IDS else _per_token(rows) if column(source).per_token else _lists(rows)


def _small(numbers: np.ndarray) -> np.ndarray:
    """A copy in the narrowest type that holds them."""
    low, high = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    kinds = (np.uint8, np.uint16, np.int32, np.int64)
    return numbers.astype(next((k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), numbers.dtype))


def _read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(False)  # type: ignore[call-arg]  # By keyword it takes three times as long.
    return array


def _plain_values(values: pa.Array) -> tuple[Getter, int]:
    if pa.types.is_integer(values.type) and not values.null_count:
        numbers = _small(values.to_numpy()).data  # A memoryview gives Python's own ints, and soonest.
        return lambda row, _: numbers[row], numbers.nbytes
    if isinstance(values.type, pa.JsonType):
        return lambda row, _: as_values(values.slice(row, 1))[0], values.get_total_buffer_size()
    return lambda row, _: values[row].as_py(), values.get_total_buffer_size()


def as_values(field: pa.Array) -> list[Any]:
    """Arrow gives a column of the type JSON as text."""
    found = field.to_pylist()
    return [each and json.loads(each) for each in found] if isinstance(field.type, pa.JsonType) else found


def _ids(rows: Ragged) -> tuple[Getter, int]:
    values, edges = rows.values, rows.offsets.data
    # A copy, so that a record that is kept does not keep its whole group.
    return lambda row, _: _read_only(values[edges[row] : edges[row + 1]].copy()), values.nbytes + edges.nbytes


def _lists(rows: Ragged) -> tuple[Getter, int]:
    values, edges, dtype = _small(rows.values), _small(rows.offsets).data, rows.values.dtype
    return lambda row, _: _read_only(values[edges[row] : edges[row + 1]].astype(dtype)), values.nbytes + edges.nbytes


def _per_token(rows: Ragged) -> tuple[Getter, int]:
    """Masks and token types have long runs of one value, and are kept as those."""
    begins = np.ones(len(rows.values) + 1, bool)
    np.not_equal(rows.values[1:], rows.values[:-1], out=begins[1:-1])
    begins[rows.offsets] = True
    starts = np.flatnonzero(begins)
    values, lengths = rows.values[starts[:-1]], _small(np.diff(starts))
    edges = _small(np.searchsorted(starts, rows.offsets)).data

    def get(row: int, _: Any) -> np.ndarray:
        runs = slice(edges[row], edges[row + 1])
        return _read_only(values[runs].repeat(lengths[runs]))

    return get, values.nbytes + lengths.nbytes + edges.nbytes


@lru_cache(16)
def _ones_then_zeros(size: int) -> np.ndarray:
    return np.repeat(np.array([1, 0], np.int8), size)


def _masks(stored: pa.Array) -> tuple[Getter, int]:
    lengths = _small(stored.to_numpy()).data

    def get(row: int, ids: np.ndarray) -> np.ndarray:
        size = len(ids)
        padding = size - lengths[row]
        return _read_only(_ones_then_zeros(size)[padding : padding + size].copy())

    return get, lengths.nbytes


def _labels(runs: Ragged) -> tuple[Getter, int]:
    """Labels are the ids, less the gaps with no loss. Packing leaves a gap of one token for each document."""
    before = offsets_of(runs.values)
    starts = before[:-1] - np.repeat(before[runs.offsets[:-1]], runs.lengths)
    is_gap = places_in_rows(runs.lengths) % 2 == 0
    is_single, is_wide = is_gap & (runs.values == 1), is_gap & (runs.values > 1)
    singles = starts[is_single]  # As int64, which NumPy indexes with several times as fast.
    begins, ends = (_small(each[is_wide]).data for each in (starts, starts + runs.values))
    single_edges, wide_edges = (_small(offsets_of(each)[runs.offsets]).data for each in (is_single, is_wide))

    def get(row: int, ids: np.ndarray) -> np.ndarray:
        labels = ids.astype(_INT32)
        labels[singles[single_edges[row] : single_edges[row + 1]]] = _NO_LOSS
        for gap in range(wide_edges[row], wide_edges[row + 1]):
            labels[begins[gap] : ends[gap]] = _NO_LOSS
        return _read_only(labels)

    return get, sum(each.nbytes for each in (singles, begins, ends, single_edges, wide_edges))


class _Counts(dict[int, bytes | memoryview]):
    """The int32 numbers below each length. Short ones are ready-made, since a row can have hundreds of documents."""

    def __init__(self) -> None:
        self._longest = np.arange(_SHORT, dtype=_INT32).data
        self.update({length: self._longest[:length].tobytes() for length in range(_SHORT)})

    def __missing__(self, length: int) -> memoryview:
        if length > len(longest := self._longest):
            longest = self._longest = np.arange(2 * length, dtype=_INT32).data
        return longest[:length]


_COUNTS = _Counts()


def _positions(documents: Ragged) -> tuple[Getter, int]:
    """They are joined from pieces of bytes, which is quicker than any arithmetic."""
    lengths, edges = _small(documents.values).data, _small(documents.offsets).data

    def get(row: int, ids: np.ndarray) -> np.ndarray:
        # With the two empty pieces, `itemgetter` gives a tuple however few documents there are.
        positions = b"".join(itemgetter(0, 0, *lengths[edges[row] : edges[row + 1]].tolist())(_COUNTS))
        if padding := len(ids) - len(positions) // _INT32.itemsize:
            positions += _COUNTS[padding]
        return np.frombuffer(positions, _INT32)

    return get, lengths.nbytes + edges.nbytes
