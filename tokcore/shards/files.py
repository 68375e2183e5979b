"""One file of a shard, by ranges of bytes: memory-mapped if it is local, and fetched if not."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.errors import DatasetError, StorageError
from tokcore.core.ragged import Ragged
from tokcore.shards.cache import BlockCache
from tokcore.shards.folder import Folder, StoredFile, is_own_path

DTYPES: dict[str, np.dtype] = {"int32": np.dtype("<i4"), "uint16": np.dtype("<u2")}  # Of ids in a file.
_CURE = "If a run has replaced the dataset, open it again; if not, run the job again to repair it."


def _map(path: str) -> pa.Buffer:
    """A local file's bytes. Unlike Python's own maps this holds no descriptor, however long a record is kept."""
    with pa.memory_map(path) as file:
        return file.read_buffer()


def damaged(path: str) -> DatasetError:
    return DatasetError(f"{path} is damaged. Check the dataset with tokcore verify.")


class ShardFile:
    """Safe for several threads, and across a fork."""

    def __init__(self, folder: Folder, stored: StoredFile, cache: BlockCache | None, check_first: bool) -> None:
        """Without `check_first`, a missing file is noticed when it is read, which saves a request."""
        self.path, self.size, self._cache = folder.at(stored.path), stored.bytes, cache
        # Most names hash their content. An object with a fixed name can be replaced between two reads.
        self._can_change = storage.is_remote(self.path) and not is_own_path(stored.path)
        self._version = self._checked_version() if check_first or self._can_change else None
        self._name_in_cache = f"{self.path} {stored.sha256} {self._version}"
        self.mapped = None if storage.is_remote(self.path) else _map(self.path)
        self._local = None if self.mapped is None else np.frombuffer(self.mapped, np.uint8)

    def _checked_version(self) -> str:
        found = storage.stat(self.path)
        if found is None or found.size != self.size:
            fault = f"has {found.size:,} bytes, not {self.size:,}" if found else "is missing"
            raise DatasetError(f"{self.path} {fault}. {_CURE}")
        return found.version

    def read(self, begin: int, end: int) -> np.ndarray:
        if not 0 <= begin <= end <= self.size:
            raise damaged(self.path)
        if self._local is not None:
            return self._local[begin:end]
        if self._cache and begin < end:
            return np.frombuffer(self._cache.read(self._name_in_cache, self.size, begin, end, self._fetch), np.uint8)
        return np.frombuffer(self._fetch(begin, end), np.uint8)

    def _fetch(self, begin: int, end: int) -> bytes:
        try:
            data = storage.read_bytes(self.path, begin, end)
        except (FileNotFoundError, StorageError):
            self._checked_version()  # It says more, if the file is gone or cut short.
            raise
        if len(data) != end - begin:
            self._checked_version()
            raise StorageError(f"Asked for {end - begin:,} bytes of {self.path}, the store sent {len(data):,}.")
        if self._can_change and self._checked_version() != self._version:
            raise DatasetError(f"{self.path} has been replaced since it was opened. Open it again.")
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

    def fetch(self, first: int, last: int) -> Callable[[int, int], np.ndarray]:
        """A `read` for the bytes from `first` to `last`, which are fetched now."""
        held, size = self.read(first, last), self.token_bytes

        def read(begin: int, end: int) -> np.ndarray:
            values = held[(begin - first) // size : (end - first) // size].copy()  # A view would keep them all.
            values.setflags(write=False)
            return values

        return read
