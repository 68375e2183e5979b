"""An export's plan: the pieces that it cuts its sources into, and the place of its stages' scratch files."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import msgspec

from tokcore import storage
from tokcore.core.stage import Scratch, Value
from tokcore.dataset.versions import PinnedFolder
from tokcore.export.options import ExportOptions
from tokcore.export.sources import Shape, SourceDataset
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.shards.files import DTYPES
from tokcore.shards.folder import WORK, Folder, Shard, own_path

HOME = f"{WORK}/export"
_PART_BYTES, _MOST_PIECES = 1 << 20, 4096
_RECORD_BYTES = 64  # What a record weighs beside its ids.
_FILES_A_PIECE = 16

Task = tuple[str, int]  # A split, and the number of one of its pieces, buckets or runs of shards.


class Limits(msgspec.Struct, frozen=True):
    """How the work is cut up. No value here changes what is written."""

    piece_bytes: int = 16 << 20
    most_pieces: int = 256  # Of a split. Past that they grow instead, which bounds the files and the reads of a sort.
    memory_bytes: int = 16 << 20  # Of the rows that one worker sorts at once.
    prefetch_bytes: int = 256 << 10  # Smaller parts of a bucket are fetched side by side.

    def for_size(self, size: int) -> "Limits":
        """Every piece sends a part to every bucket, so they may be more only as far as those parts stay large."""
        pieces = min(math.isqrt(size // _PART_BYTES), _MOST_PIECES)
        if pieces <= self.most_pieces:
            return self
        return msgspec.structs.replace(self, most_pieces=pieces, memory_bytes=max(self.memory_bytes, pieces << 16))


LIMITS, UNGUARDED = Limits(), ShrinkGuard()


class ShardSlice(msgspec.Struct, frozen=True):
    """The records of a source's shard from `start` to just before `stop`."""

    root: str
    format: str
    dtype: str
    prefix: str  # Keeps the names of different datasets' input files apart.
    shard: Shard
    start: int
    stop: int
    dataset: int  # Its number among the sources.
    first: int  # The number of the shard's first record, in that dataset's split.
    version: int | None = None  # Of that dataset.

    @property
    def folder(self) -> Folder:
        return PinnedFolder(self.root, version=self.version)


class Piece(msgspec.Struct, frozen=True):
    """Consecutive documents of one split."""

    first: int  # The first one's number in the split.
    spans: list[ShardSlice]

    def __len__(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def by_dataset(self) -> Iterator[tuple[int, slice, int]]:
        """For each source: its number, the piece's rows that it has, and the first one's number in its own split."""
        start = 0
        for dataset, group in groupby(self.spans, lambda span: span.dataset):
            spans = list(group)
            stop = start + sum(span.stop - span.start for span in spans)
            yield dataset, slice(start, stop), spans[0].first + spans[0].start
            start = stop


PIECES = Scratch("piece", Piece)
SIZES = Scratch("sizes", dict[str, list[int]])


class ExportPlan(msgspec.Struct, frozen=True, dict=True):
    """All that the graph holds of an export."""

    key: str  # In the names of its working files. Another attempt at the same work has the same one.
    root: str
    fingerprint: str
    options: ExportOptions
    shape: Shape
    dtype: str  # Of the output.
    pieces: dict[str, int]  # By split. A split has as many buckets as pieces.
    limits: Limits
    sources: list[str]
    skips_staging: bool = False
    shrink: ShrinkGuard = UNGUARDED

    @cached_property
    def sizes(self) -> dict[str, list[int]]:
        """By split, the documents in each piece."""
        return SIZES.load(self)

    @property
    def temporary_folder(self) -> str | None:
        """Where a file with no name goes: on the output's disk, if that is local."""
        home = self.folder.at(WORK)
        return home if os.path.isdir(home) else None

    @property
    def folder(self) -> Folder:
        return Folder(self.root, self.skips_staging)

    @property
    def token_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize * self.shape.width

    @property
    def is_small(self) -> bool:
        """Whether each split is a single piece, so that several workers would have next to nothing to share."""
        return all(count == 1 for count in self.pieces.values())

    @property
    def files_to_commit(self) -> int:
        """Roughly. The shards are not counted yet, but they and the scratch files grow with the pieces."""
        return _FILES_A_PIECE * sum(self.pieces.values())

    def tasks(self, only: str | None = None) -> list[Task]:
        """One for each piece, or for each piece of one split."""
        splits = self.pieces if only is None else [only]
        return [(split, number) for split in splits for number in range(self.pieces[split])]

    def piece(self, split: str, number: int) -> Piece:
        return PIECES.load(self, split, number)

    def path(self, name: str) -> str:
        """Of a scratch file, within the output folder."""
        return own_path(f"{HOME}/{name}", self.key) + ".tmp"

    def write_scratch(self, name: str, data: bytes) -> None:
        self.folder.write(self.path(name), data)

    def read_scratch(self, name: str) -> bytes:
        return storage.read_bytes(self.folder.at(self.path(name)))

    def load_each(self, scratch: Scratch[Value], tasks: Sequence[Task]) -> Iterator[Value]:
        """In order. On an object store, several at a time."""
        return storage.for_each(self.root, lambda task: scratch.load(self, *task), tasks)


def name_prefix(number: int, sources: Sequence[SourceDataset]) -> str:
    return f"{number}/" if len(sources) > 1 else ""


def cut_pieces(sources: Sequence[SourceDataset], shape: Shape, limits: Limits) -> dict[str, list[Piece]]:
    splits: dict[str, list[ShardSlice]] = {}
    for number, (folder, manifest, _) in enumerate(sources):
        prefix, firsts = name_prefix(number, sources), Counter[str]()
        for shard in manifest.shards:
            where = 0, shard.records, number, firsts[shard.split]
            splits.setdefault(shard.split, []).append(
                ShardSlice(folder.root, manifest.format, manifest.dtype, prefix, shard, *where, folder.version)
            )
            firsts[shard.split] += shard.records
    return {split: _pieces(spans, shape, limits) for split, spans in splits.items()}


def _pieces(shards: list[ShardSlice], shape: Shape, limits: Limits) -> list[Piece]:
    def weight(shard: Shard) -> int:
        tokens = shard.records * shape.padded_to if shape.padded_to else shard.tokens
        return tokens * shape.width * 4 + shard.records * _RECORD_BYTES

    size = max(limits.piece_bytes, -(-sum(weight(each.shard) for each in shards) // limits.most_pieces))
    pieces: dict[int, Piece] = {}
    before = documents = 0
    for whole in shards:
        records, total, start = whole.stop, weight(whole.shard), 0
        while start < records:  # Takes a shard's records to weigh the same, so that planning opens no shard.
            number = (before + total * start // records) // size
            stop = min(records, -(-((number + 1) * size - before) * records // total))
            piece = pieces.setdefault(number, Piece(documents + start, []))
            piece.spans.append(msgspec.structs.replace(whole, start=start, stop=stop))
            start = stop
        before, documents = before + total, documents + records
    return list(pieces.values())
