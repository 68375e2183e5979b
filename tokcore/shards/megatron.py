"""The format `bin`: bare little-endian ids in a .bin file, with Megatron-LM's index beside it."""

import re
import shlex
import struct
from collections.abc import Callable, Collection, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LENGTH, MASK
from tokcore.core.errors import DatasetError
from tokcore.core.ragged import Ragged, leading_ones, offsets_of
from tokcore.core.schema import Schema, Shown
from tokcore.shards.files import DTYPES, ShardFile
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.format import Advice, ShardFormat, Written
from tokcore.shards.reader import Contents, RandomAccess, ShardReader
from tokcore.shards.writer import ShardWriter

# The index is a header, and then the records' lengths, their first bytes and their numbers.
_DTYPE_CODES = {"int32": 4, "uint16": 8}
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_SMALL_BYTES = 1 << 20
# Each shard's size, then its prefix. Given several prefixes with no weights, Megatron-LM stops after one epoch.
_WEIGHTED = "wc -c {}/*.bin | sed -n 's/[.]bin$//p'"


def _header(dtype: str, count: int) -> bytes:
    return _HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], count, count + 1)


class _Index:
    """Says where records lie. Their first bytes alone tell that, so a remote index is asked for one range."""

    def __init__(self, file: ShardFile, dtype: str, id_bytes: int, in_bulk: bool) -> None:
        self._file, self._dtype, self._id_bytes, self._in_bulk = file, dtype, id_bytes, in_bulk
        self._count = count = (file.size - _HEADER.size - 8) // 20
        self._pointers_at = _HEADER.size + 4 * count
        whole = file.mapped is not None or (in_bulk and file.size <= _SMALL_BYTES)
        front = file.read(0, file.size if whole else min(file.size, _HEADER.size))
        if count < 0 or bytes(front[: _HEADER.size]) != _header(dtype, count):
            raise DatasetError(f"{file.path} is no whole Megatron index of {dtype} ids.")
        self._whole = front if whole else None
        self._held = 0, np.frombuffer(front, "<i8", count, self._pointers_at) if whole else np.zeros(0, np.int64)

    def _pointers(self, start: int, stop: int) -> np.ndarray:
        first, held = self._held
        if first <= start and stop <= first + len(held):
            return held[start - first : stop - first]
        found = self._file.read(self._pointers_at + 8 * start, self._pointers_at + 8 * stop).view("<i8")
        if self._in_bulk:  # Export asks for the lengths of many records, and then for those records bit by bit.
            self._held = start, found
        return found

    def edges(self, start: int, stop: int) -> np.ndarray:
        """The byte at which each of these records begins, and that at which the last one ends."""
        if stop < self._count:
            return self._pointers(start, stop + 1)
        return np.concatenate((self._pointers(start, self._count), [self._id_bytes]))

    def describes(self, records: int) -> bool:
        whole, count = self._file.read(0, self._file.size) if self._whole is None else self._whole, self._count
        sizes = np.frombuffer(whole, "<i4", count, _HEADER.size)
        self._held = 0, np.frombuffer(whole, "<i8", count, self._pointers_at)
        numbers = np.frombuffer(whole, "<i8", count + 1, self._pointers_at + 8 * count)
        return (
            np.array_equal(numbers, np.arange(records + 1))
            and bool((sizes >= 0).all())
            and np.array_equal(self.edges(0, count), offsets_of(sizes) * DTYPES[self._dtype].itemsize)
        )


class MegatronWriter(ShardWriter):
    suffixes = (".bin", ".idx")

    def __init__(self, folder: Folder, schema: Schema, dtype: str) -> None:
        super().__init__(folder, schema, dtype)
        self._sizes: list[np.ndarray] = []

    def add(self, records: pa.RecordBatch) -> None:
        ids, others = self.ids_and_others(records)
        self.draft(".bin").write(np.ascontiguousarray(ids.values).reshape(-1).data)
        self._sizes.append(ids.lengths * int(np.prod(ids.values.shape[1:])))
        # The index has the lengths of unpadded records, and a padded record's mask follows from its length.
        self.write_sidecar(others.drop_columns(self.schema.main.attention_mask or LENGTH))

    def complete(self) -> None:
        """Each record is one sequence, and one document."""
        index, sizes = self.draft(".idx"), np.concatenate(self._sizes)
        if sizes.max(initial=0) >= 2**31:
            raise DatasetError("A record has more ids than Megatron's index can hold. Shorten it with --max-length.")
        index.write(_header(self.dtype, len(sizes)))
        index.write(sizes.astype("<i4").data)
        index.write((offsets_of(sizes)[:-1] * DTYPES[self.dtype].itemsize).astype("<i8", copy=False).data)
        index.write(np.arange(len(sizes) + 1, dtype="<i8").data)

    def finish(self, split: str, stem: str, identity: str = "") -> Shard:
        """Manifests list the .idx file under a key of its own."""
        shard = super().finish(split, stem, identity)
        return msgspec.structs.replace(shard, index=shard.beside[0], beside=())


class MegatronReader(ShardReader):
    has_id_file = True

    def __init__(self, folder: Folder, shard: Shard, contents: Contents, access: RandomAccess | None = None) -> None:
        super().__init__(folder, shard, contents, access)
        self._index = _Index(self.file(".idx"), contents.dtype, shard.bytes, in_bulk=not access)

    @property
    def types(self) -> dict[str, pa.DataType]:
        found = super().types
        return dict.fromkeys([IDS, MASK if LENGTH in found else LENGTH], pa.null()) | found

    def shown(self) -> dict[str, Shown]:
        shown = super().shown()
        return shown | {MASK: Shown("mask_of_length", LENGTH, IDS)} if MASK in shown else shown

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        found = super().fetch(start, stop, [*names, LENGTH] if MASK in names else names)
        edges = self._index.edges(start, stop)
        offsets = (edges - edges[0]) // self.id_file.token_bytes
        found.setdefault(LENGTH, pa.array(np.diff(offsets).astype(np.int32)))
        if IDS in names:
            found[IDS] = Ragged(self.id_file.read(int(edges[0]), int(edges[-1])), offsets).to_arrow()
        if MASK in names:
            found[MASK] = leading_ones(found[LENGTH].to_numpy(), np.diff(offsets)).to_arrow()
        return found

    def ids_of(self, row: int) -> np.ndarray:
        return self.id_file.read(*self._index.edges(row, row + 1).tolist())

    def fetch_ids(self, start: int, stop: int) -> Callable[[int], np.ndarray]:
        edges = self._index.edges(start, stop)
        first, last = int(edges[0]), int(edges[-1])
        return self.id_file.fetch(first, last, lambda row: edges[row - start : row - start + 2].tolist())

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
