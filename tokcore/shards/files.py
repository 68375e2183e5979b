"""A shard's files: ranges of their bytes, bare ids, and the Parquet tables that hold records or a sidecar."""

import abc
import contextlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokcore import storage
from tokcore.core.columns import LINE, SOURCE
from tokcore.core.errors import DatasetError, StorageError
from tokcore.core.ragged import Ragged
from tokcore.shards.cache import BlockCache
from tokcore.shards.folder import Folder, Result, StoredFile, require_file

# Of ids in a file, and of the bytes that stand in for them in a dataset of text.
DTYPES: dict[str, np.dtype] = {"int32": np.dtype("<i4"), "uint16": np.dtype("<u2"), "uint8": np.dtype("u1")}
_ROW_GROUP_BYTES = 2 << 20  # Small, since reading one record decodes its whole group.
_TAIL_BYTES = 4096  # Most footers fit in this. Arrow itself would fetch 64 KiB.
_CURE = "Run the job again to repair the dataset."


def damaged(path: str) -> DatasetError:
    return DatasetError(f"{path} is damaged. Check the dataset with tokcore verify.")


class ShardFile:
    """Memory-mapped if it is local, and fetched by ranges if not. Safe for several threads, and across a fork."""

    def __init__(self, folder: Folder, stored: StoredFile, cache: BlockCache | None, check_first: bool) -> None:
        """Without `check_first`, a missing file is noticed when it is read, which saves a request."""
        self.path, self.size, self._cache = folder.at(stored.path), stored.bytes, cache
        self._folder, self._name = folder, stored.path
        self._moved_to: str | None = None  # Where it was last fetched, if that was elsewhere.
        self.mapped = None if storage.is_remote(self.path) else self._reach(self._map)
        self._local = None if self.mapped is None else np.frombuffer(self.mapped, np.uint8)
        version = self._reach(self._checked_version) if check_first and self.mapped is None else None
        self._name_in_cache = f"{self.path} {stored.sha256} {version}"

    def _reach(self, read: Callable[[str], Result]) -> Result:
        try:
            return self._folder.reach(self._name, read)
        except FileNotFoundError:
            raise DatasetError(f"{self.path} is missing. {_CURE}") from None

    def _checked_version(self, place: str) -> str:
        if (found := require_file(place)).size != self.size:
            raise DatasetError(f"{place} has {found.size:,} bytes, not {self.size:,}. {_CURE}")
        return found.version

    def _map(self, place: str) -> pa.Buffer:
        """Unlike Python's own maps this holds no descriptor, however long a record is kept."""
        self._checked_version(place)
        with pa.memory_map(place) as file:
            return file.read_buffer()

    def open(self) -> BinaryIO:
        """For reading a remote file in large blocks."""
        return self._folder.open(self._name)

    def open_exact(self) -> pa.BufferReader | storage.RangedFile:
        """For Arrow. Each read fetches just its own bytes."""
        if self.mapped is not None:
            return pa.BufferReader(self.mapped)
        with storage.reading_ahead(0):
            return storage.RangedFile(lambda begin, end: (bytes(self.read(begin, end)), None), self.size, range(0))

    def read(self, begin: int, end: int) -> np.ndarray:
        if not 0 <= begin <= end <= self.size:
            raise damaged(self.path)
        if self._local is not None:
            return self._local[begin:end]
        if self._cache and begin < end:
            return np.frombuffer(self._cache.read(self._name_in_cache, self.size, begin, end, self._fetch), np.uint8)
        return np.frombuffer(self._fetch(begin, end), np.uint8)

    def _fetch(self, begin: int, end: int) -> bytes:
        fetch = partial(self._fetch_from, begin, end)
        if self._moved_to:
            with contextlib.suppress(FileNotFoundError, StorageError):
                return fetch(self._moved_to)
        return self._reach(fetch)

    def _fetch_from(self, begin: int, end: int, place: str) -> bytes:
        try:
            data = storage.read_bytes(place, begin, end)
        except StorageError:
            self._checked_version(place)  # It says more, if the file is cut short.
            raise
        if len(data) != end - begin:
            self._checked_version(place)
            raise StorageError(f"Asked for {end - begin:,} bytes of {place}, the store sent {len(data):,}.")
        self._moved_to = None if place == self.path else place
        return data


def narrowed(ids: Ragged, dtype: str) -> Ragged:
    if dtype == "uint16" and (highest := ids.values.max(initial=0)) > 0xFFFF:
        raise DatasetError(f"Id {highest} does not fit --dtype uint16. Use --dtype int32.")
    return Ragged(ids.values.astype(DTYPES[dtype], copy=False), ids.offsets)


class IdFile:
    """A shard's ids, from one byte to another. With several ids a token, each token is a row."""

    def __init__(self, file: ShardFile, dtype: str, width: int) -> None:
        self._file, self._dtype, self._width = file, DTYPES[dtype], width
        self.token_bytes = self._dtype.itemsize * width

    def read(self, begin: int, end: int) -> np.ndarray:
        values = np.frombuffer(self._file.read(begin, end), self._dtype)
        return values if self._width == 1 else values.reshape(-1, self._width)

    def fetch(self, first: int, last: int, bytes_of: Callable[[int], Sequence[int]]) -> Callable[[int], np.ndarray]:
        """Fetches the bytes from `first` to `last` now, and later gives the ids of each row that lies in them."""
        held, size = self.read(first, last), self.token_bytes

        def ids_of(row: int) -> np.ndarray:
            begin, end = bytes_of(row)
            values = held[(begin - first) // size : (end - first) // size].copy()  # A view would keep them all.
            values.setflags(write=False)
            return values

        return ids_of


class TableWriter:
    def __init__(self, draft: storage.Draft, schema: pa.Schema, texts: Collection[str] = ()) -> None:
        """`texts` are columns that would gain nothing from a dictionary or from statistics."""
        names = [name for name in schema.names if name not in texts]
        self._writer = pq.ParquetWriter(
            pa.PythonFile(draft, mode="w"),
            schema,
            compression="zstd",
            compression_level=1,
            write_batch_size=1 << 16,
            use_dictionary=[name for name in names if name != LINE],
            write_statistics=[
                name for name in names if not pa.types.is_nested(schema.field(name).type) and name != SOURCE
            ],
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
        """Closes the writer, which would otherwise try to finish a deleted file when it is collected."""
        with contextlib.suppress(Exception):
            self._writer.close()
        self._writer.is_open = False


class RowGroups(abc.ABC):
    """A file with a row for each of a shard's records, in groups that can be read alone."""

    def __init__(self, file: ShardFile, starts: list[int], types: dict[str, pa.DataType], footer_bytes: int) -> None:
        """`starts` has each group's first row, and then the number of rows."""
        self._source, self.path = file, file.path
        self.starts, self.types, self.footer_bytes = starts, types, footer_bytes
        self._last: tuple[tuple[int, tuple[str, ...]], pa.Table] | None = None

    @abc.abstractmethod
    def _read_group(self, index: int, columns: list[str]) -> pa.Table:
        """Fetches no more than it needs. Safe for several threads."""

    @abc.abstractmethod
    def _read_in_bulk(self, index: int, columns: list[str]) -> pa.Table:
        """For one thread, which will probably go on to the next group."""

    def __len__(self) -> int:
        return self.starts[-1]

    def rows(self, start: int, stop: int, columns: list[str]) -> dict[str, pa.Array]:
        """Keeps the last row group for the next call, and so is for one thread at a time."""
        if not columns:
            return {}
        first, last = (bisect_right(self.starts, row) - 1 for row in (start, stop - 1))
        table = pa.concat_tables(self._kept_group(index, columns) for index in range(first, last + 1))
        return _arrays_of(table.slice(start - self.starts[first], stop - start), columns)

    def _kept_group(self, index: int, columns: list[str]) -> pa.Table:
        key, last = (index, tuple(columns)), self._last
        if last is None or last[0] != key:
            last = self._last = key, self._read_in_bulk(index, columns)
        return last[1]

    def group(self, index: int, columns: list[str]) -> dict[str, pa.Array]:
        """Safe for several threads."""
        return _arrays_of(self._read_group(index, columns), columns)


class TableReader(RowGroups):
    """A Parquet file."""

    def __init__(self, file: ShardFile, in_bulk: bool) -> None:
        """`rows` needs `in_bulk`, with which a remote file is fetched in large blocks."""
        if file.mapped is not None:
            self._file = pq.ParquetFile(pa.BufferReader(file.mapped))
        else:
            self._file = pq.ParquetFile(file.open() if in_bulk else pa.BufferReader(_footer(file)))
        self._metadata = metadata = self._file.metadata
        starts = [0, *accumulate(metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))]
        types = {each.name: each.type for each in self._file.schema_arrow}
        super().__init__(file, starts, types, metadata.serialized_size)

    def _read_in_bulk(self, index: int, columns: list[str]) -> pa.Table:
        return self._file.read_row_group(index, columns, use_threads=False)

    def _read_group(self, index: int, columns: list[str]) -> pa.Table:
        file = pq.ParquetFile(self._source.open_exact(), metadata=self._metadata, pre_buffer=False)
        return file.read_row_group(index, columns, use_threads=False)


def _footer(file: ShardFile) -> bytes:
    """A Parquet file ends in its footer, the footer's length in four bytes, and four more."""
    tail = bytes(file.read(max(0, file.size - _TAIL_BYTES), file.size))
    begin = file.size - 8 - int.from_bytes(tail[-8:-4], "little")
    return bytes(file.read(begin, file.size - len(tail))) + tail if begin < file.size - len(tail) else tail


def _arrays_of(table: pa.Table, names: list[str]) -> dict[str, pa.Array]:
    columns = {name: table[name] for name in names}
    return {name: each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for name, each in columns.items()}
