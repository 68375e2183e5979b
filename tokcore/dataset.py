"""Random access to a finished dataset."""

import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa

from tokcore import storage
from tokcore.blocks import IDS, INNER_COLUMNS, MASK, SEQ_LENGTHS, TYPE_IDS
from tokcore.errors import DatasetError, UsageError
from tokcore.manifest import Manifest, read_manifest
from tokcore.ragged import Ragged
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader

_OPEN_SHARDS = 128  # Each holds up to three file descriptors.
_ARRAY_COLUMNS = (IDS, MASK, TYPE_IDS, SEQ_LENGTHS)


def open_dataset(path: str | os.PathLike[str], split: str = "train") -> "Dataset":
    """Opens one split of the dataset in the folder or URL `path`.

    >>> open_dataset("out")[0]
    {'input_ids': array([15496,   995, 50256], dtype=int32)}
    """
    folder = Folder(storage.absolute(path))
    return Dataset(folder, read_manifest(folder), split)


class Dataset:
    """The records of one split, in order. Get one from `open_dataset`.

    A record is a dict: `input_ids` as a read-only NumPy array, then whichever of `attention_mask`,
    `token_type_ids`, `seq_lengths`, `label` and kept fields the dataset has.
    """

    def __init__(self, folder: Folder, manifest: Manifest, split: str) -> None:
        splits = manifest.splits
        if split not in splits:
            raise UsageError(f"{folder.root} has no split {split!r}. It has {', '.join(splits)}.")
        self._folder, self._split, self._shards = folder, split, splits[split]
        self._dtype, self._width = manifest.dtype, manifest.width
        self._starts = [0, *accumulate(shard.records for shard in self._shards)]
        self._forget_readers()

    def _forget_readers(self) -> None:
        self._readers: dict[int, ShardReader] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __repr__(self) -> str:
        return f"<tokcore dataset {self._folder.root}, split {self._split}, {len(self):,} records>"

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"Record {number} is out of range: there are {len(self):,}.")
        number %= len(self)
        shard = bisect_right(self._starts, number) - 1
        row = number - self._starts[shard]
        if self._process != os.getpid():  # A forked worker must not share file positions or a held lock.
            self._forget_readers()
        with self._lock:
            reader = self._reader(shard)
            columns = [name for name in reader.columns if name not in INNER_COLUMNS]
            if reader.indexed and columns == [IDS]:
                return {IDS: reader.indexed.values(row, row + 1)}
            return _as_record(reader.read(row, row + 1, columns))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def _reader(self, shard: int) -> ShardReader:
        reader = self._readers.pop(shard, None)
        try:
            reader = reader or ShardReader(self._folder, self._shards[shard], self._dtype, self._width)
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise DatasetError(
                f"{self._shards[shard].path} is damaged. Check the dataset with tokcore verify."
            ) from error
        self._readers[shard] = reader
        if len(self._readers) > _OPEN_SHARDS:
            del self._readers[next(iter(self._readers))]
        return reader


def _as_record(records: pa.RecordBatch) -> dict[str, Any]:
    return {
        name: Ragged.from_arrow(column).values if name in _ARRAY_COLUMNS else column[0].as_py()
        for name, column in zip(records.schema.names, records.columns, strict=True)
    }
