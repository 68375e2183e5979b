"""What a dataset keeps about the ids that an `exclude` step looks at, so that a later list can be judged without input.

Each unit has a Parquet file with a row for every value that was not listed, and `EXCLUSIONS` has the lists of the
latest run. Both hold hashes, and never an id.
"""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokcore.core.errors import DatasetError, cause_of
from tokcore.dataset.drop_lists import ParquetDraft
from tokcore.dataset.manifest import read_if_intact
from tokcore.shards.folder import PRIVATE, VERSIONS, Folder, StoredFile

# It is beside the manifest, so that a rollback to a version with a shorter list leaves it as it is.
EXCLUSIONS = f"{PRIVATE}/exclusions"
CHECKED_OUT_FROM = f"{VERSIONS}/origin"  # In a checkout: the path of the dataset whose lists count for it.
# `step` counts the job's `exclude` steps from 0, and `line` counts from the unit's start.
SEEN = pa.schema({"step": pa.int32(), "source": pa.string(), "line": pa.int64(), "id": pa.uint64()})
_SPELLING_BYTES = 2


def id_hashes(field: str, keys: Iterable[str], loose: Iterable[str]) -> np.ndarray:
    """The first 48 bits stand for an id's `loose` form, and so are equal for ids that nearly match."""
    salt, size = hashlib.sha256(field.encode()).digest()[:16], 8 - _SPELLING_BYTES
    hashes = b"".join(
        hashlib.blake2b((form or key).encode(), digest_size=size, salt=salt).digest()
        + zlib.crc32(key.encode()).to_bytes(4)[:_SPELLING_BYTES]
        for key, form in zip(keys, loose, strict=True)
    )
    return np.frombuffer(hashes, ">u8").astype(np.uint64)


class IdList(msgspec.Struct, frozen=True):
    """The list of one `exclude` step."""

    field: str
    sha256: str  # Of its file.
    hashes: bytes  # Of its distinct ids, sorted, as little-endian uint64.
    has_domain: bool

    @property
    def listed(self) -> int:
        return len(self.hashes) // 8

    def holds(self, ids: np.ndarray, or_nearly: bool = False) -> np.ndarray:
        """A mask of those `ids` that are listed."""
        listed = np.frombuffer(self.hashes, "<u8")
        if not len(listed):
            return np.zeros(len(ids), bool)
        ignored = np.uint64(256**_SPELLING_BYTES - 1 if or_nearly else 0)
        nearest = listed[np.minimum(listed.searchsorted(ids & ~ignored), len(listed) - 1)]
        return (nearest | ignored) == (ids | ignored)


def encode_lists(lists: Sequence[IdList]) -> bytes:
    return msgspec.msgpack.encode(lists) if lists else b""


def decode_lists(data: bytes) -> list[IdList]:
    return msgspec.msgpack.decode(data, type=list[IdList]) if data else []


def read_lists(folder: Folder) -> list[IdList]:
    try:
        return decode_lists(folder.read_if_there(EXCLUSIONS))
    except ValueError as error:
        raise DatasetError(
            f"{folder.at(EXCLUSIONS)} is damaged: {cause_of(error)}. Delete that file and run the job again."
        ) from error


def draft_of_seen(folder: Folder) -> ParquetDraft:
    return ParquetDraft(
        folder, SEEN, use_dictionary=["step", "source"], column_encoding={"line": "DELTA_BINARY_PACKED"}
    )


def read_seen(folder: Folder, file: StoredFile, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Raises a DatasetError if the file is lost or damaged, since a changed bit could hide a listed id."""
    if (data := read_if_intact(folder, file.path, file.sha256)) is None:
        raise DatasetError(f"{folder.at(file.path)} is damaged or gone. Delete that file and run the job again.")
    return pq.ParquetFile(pa.BufferReader(data)).iter_batches(columns=columns, use_threads=False)
