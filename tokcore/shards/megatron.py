"""The format `bin`: bare little-endian ids in a .bin file, with Megatron-LM's index beside it."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LENGTH, MASK
from tokcore.core.errors import DatasetError
from tokcore.core.ragged import Ragged, leading_ones
from tokcore.shards.entry import Shard
from tokcore.shards.folder import Folder
from tokcore.shards.for_trainers import sources_for_trainers
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.ids import IdFile
from tokcore.shards.megatron_index import MegatronIndex, write_index
from tokcore.shards.reader import RandomAccess, ShardReader
from tokcore.shards.writer import INDEX, MAIN, SIDECAR, ShardWriter

# Each shard's size, then its prefix. Given several prefixes with no weights, Megatron-LM stops after one epoch.
_WEIGHTED = "wc -c {}/*.bin | sed -n 's/[.]bin$//p'"


class MegatronWriter(ShardWriter):
    def __init__(self, folder: Folder, dtype: str) -> None:
        super().__init__(folder, dtype)
        self._sizes: list[np.ndarray] = []

    def add(self, ids: Ragged, others: pa.RecordBatch) -> None:
        self.draft(MAIN).write(np.ascontiguousarray(ids.values).reshape(-1).data)
        self._sizes.append(ids.lengths * int(np.prod(ids.values.shape[1:])))
        # The index has the lengths of unpadded records, and a padded record's mask follows from `_length`.
        self.write_table(SIDECAR, others.drop_columns(MASK if MASK in others.schema.names else LENGTH))

    def complete(self) -> None:
        write_index(self.draft(INDEX), np.concatenate(self._sizes), self.dtype)


class MegatronReader(ShardReader):
    def __init__(
        self, folder: Folder, shard: Shard, dtype: str, width: int, access: RandomAccess | None = None
    ) -> None:
        super().__init__(folder, shard, dtype, width, access)
        if shard.index is None:
            raise DatasetError(f"{folder.at(shard.path)} has no Megatron index.")
        self._index = MegatronIndex(self.files[shard.index.path], dtype, shard.bytes, in_bulk=not access)
        self._ids = IdFile(self.files[shard.path], dtype, width)

    @cached_property
    def columns(self) -> list[str]:
        return [IDS, MASK if LENGTH in self.in_tables else LENGTH, *self.in_tables]

    @cached_property
    def sources(self) -> dict[str, str]:
        return {name: LENGTH if name == MASK else each for name, each in sources_for_trainers(self.columns).items()}

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        found = super().fetch(start, stop, [*names, LENGTH] if MASK in names else names)
        edges = self._index.edges(start, stop)
        offsets = (edges - edges[0]) // self._ids.token_bytes
        found.setdefault(LENGTH, pa.array(np.diff(offsets).astype(np.int32)))
        if IDS in names:
            found[IDS] = Ragged(self._ids.read(int(edges[0]), int(edges[-1])), offsets).to_arrow()
        if MASK in names:
            found[MASK] = leading_ones(found[LENGTH].to_numpy(), np.diff(offsets)).to_arrow()
        return found

    def own_columns(self) -> list[str]:
        return []

    def ids_of(self, row: int) -> np.ndarray:
        return self._ids.read(*self._index.edges(row, row + 1).tolist())

    def fetch_ids(self, start: int, stop: int) -> Callable[[int], np.ndarray]:
        edges = self._index.edges(start, stop)
        read = self._ids.fetch(int(edges[0]), int(edges[-1]))
        return lambda row: read(*edges[row - start : row - start + 2].tolist())

    def faults(self) -> Iterator[str]:
        if self._index.describes(self.shard.records):
            yield from super().faults()
        else:
            yield "its index does not describe it"


def _advice(written: Written) -> Advice:
    # Megatron-LM would train on padding, knows no labels, and puts nothing between documents. The shell would split a
    # path at its spaces, and cannot list a bucket.
    is_listable = not re.search(r"[\s*?\[]|://|^-", written.shown_root)
    if not (written.is_stream_of_documents and is_listable and "train" in written.splits):
        return written.for_pytorch()
    splits = {"train": "train", "valid": written.validation}
    if "test" in written.splits and written.validation != "test":
        splits["test"] = "test"
    folders = {flag: shlex.quote(f"{written.shown_root}/{name}") for flag, name in splits.items() if name}
    flags = [f"--{flag}-data-path $({_WEIGHTED.format(path)})" for flag, path in folders.items()]
    # Or else it writes its indices among the shards.
    return [*written.for_pytorch(), ("Megatron", " ".join([*flags, "--data-cache-path megatron-cache"]))]


FORMAT = ShardFormat(MegatronWriter, MegatronReader, _advice)
