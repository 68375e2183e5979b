"""An export's plan: the pieces that it cuts its sources into, and the place of its stages' scratch files."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby

import msgspec
import numpy as np

from tokcore import storage
from tokcore.core.errors import StorageError, size
from tokcore.core.options import json_digest
from tokcore.core.ragged import offsets_of
from tokcore.core.stage import Scratch, Value
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.versions import PinnedFolder
from tokcore.export.options import ExportOptions
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.run.splits import TRAIN
from tokcore.shards.files import DTYPES
from tokcore.shards.folder import PRIVATE, WORK, Folder, Shard, StoredFile, own_path

HOME = f"{WORK}/export"
KEPT = f"{PRIVATE}/kept"  # See `facts`.
_PART_BYTES, _USUAL_PIECES, _MOST_PIECES = 1 << 20, 64, 4096
_EARLIER_BYTES = 384  # What an append handles of an earlier document: its digest and its band keys.
_RECORD_BYTES = 64  # What a record weighs beside its ids.
_FILES_A_PIECE = 16

TaskKey = tuple[str, int]  # A split, and the number of one of its pieces, buckets or runs of shards.


class Limits(msgspec.Struct, frozen=True):
    """How the work is cut up. No value here changes what is written."""

    piece_bytes: int = 16 << 20
    most_pieces: int = 256  # Of a split. Past that they grow instead, which bounds the files and the reads of a sort.
    memory_bytes: int = 16 << 20  # Of the rows that one worker sorts at once.
    prefetch_bytes: int = 256 << 10  # Smaller parts of a bucket are fetched side by side.

    def for_size(self, size: int) -> "Limits":
        """Every piece sends a part to every bucket. So that the parts grow no faster than the size, pieces grow too."""
        pieces = min(math.isqrt(size // _PART_BYTES), _MOST_PIECES)
        if pieces <= self.most_pieces:
            return msgspec.structs.replace(self, piece_bytes=max(self.piece_bytes, size // max(pieces, _USUAL_PIECES)))
        return msgspec.structs.replace(self, most_pieces=pieces, memory_bytes=max(self.memory_bytes, pieces << 16))


LIMITS, UNGUARDED = Limits(), ShrinkGuard()


class ShardSlice(msgspec.Struct, frozen=True):
    """The records of a source's shard from `start` to just before `stop`."""

    folder: PinnedFolder
    format: str
    dtype: str
    prefix: str  # Keeps the names of different datasets' input files apart.
    shard: Shard
    start: int
    stop: int
    dataset: int  # Its number among the sources.
    first: int  # The number of the shard's first record, in that dataset's split.
    kept: tuple[StoredFile, ...] = ()  # The published export's facts about the shard.
    is_known: bool = False  # In an append: whether the published export took this very shard.
    drops: tuple[DropList, ...] = ()  # If so, its lists of what it dropped from it.

    @property
    def records(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> "ShardSlice":
        return msgspec.structs.replace(self, start=start, stop=stop)


def key_of(shard: Shard) -> str:
    """It changes with any of the shard's files, and with the lines that its records have."""
    return json_digest(([file.sha256 for file in shard.files], shard.path, shard.line_offset))[:24]


class Piece(msgspec.Struct, frozen=True):
    """Consecutive documents of one split. In an append, those of its earlier shards come before all the others."""

    first: int  # The first one's number in the split.
    spans: list[ShardSlice]

    def __len__(self) -> int:
        return sum(span.records for span in self.spans)

    def by_span(self) -> Iterator[tuple[ShardSlice, slice]]:
        """Each span, with the piece's rows that it has."""
        start = 0
        for span in self.spans:
            yield span, slice(start, start + span.records)
            start += span.records

    def by_dataset(self) -> Iterator[tuple[int, slice, int]]:
        """For each source: its number, the piece's rows that it has, and the first one's number in its own split."""
        for dataset, group in groupby(self.by_span(), lambda each: each[0].dataset):
            spans, rows = zip(*group, strict=True)
            yield dataset, slice(rows[0].start, rows[-1].stop), spans[0].first + spans[0].start

    def own_shards(self) -> list[ShardSlice]:
        """Those whose first record it has, whole. Each shard is thus one piece's to look after."""
        return [span.between(0, span.shard.records) for span in self.spans if span.start == 0]


PIECES = Scratch("piece", Piece)
SIZES = Scratch("sizes", dict[str, list[int]])


class Appending(msgspec.Struct, frozen=True):
    """What the graph holds of the published export, in an append."""

    pieces: dict[str, int]  # By split, those of earlier documents. Their numbers follow those of the new ones.
    first_shards: dict[str, int]  # By split, the number in the name of the first new shard.
    seeks_documents: bool  # Whether a source has replaced a shard that the published export took.
    renumbers: bool  # Whether any earlier document may have another number in its source now.
    least_shard_tokens: int


class ExportPlan(msgspec.Struct, frozen=True, dict=True):
    """All that the graph holds of an export."""

    key: str  # In the names of its working files. Another attempt at the same work has the same one.
    root: str
    fingerprint: str
    options: ExportOptions
    shape: Shape
    dtype: str  # Of the output.
    pieces: dict[str, int]  # By split, and in an append only the new ones. A split has as many buckets as pieces.
    limits: Limits
    sources: list[str]
    skips_staging: bool = False
    shrink: ShrinkGuard = UNGUARDED
    code: str = ""  # A hash of the stages' code.
    documents: int = 0  # In all the sources.
    appending: Appending | None = None

    @cached_property
    def sizes(self) -> dict[str, list[int]]:
        """By split, the documents in each piece."""
        return SIZES.load(self)

    @cached_property
    def ranking(self) -> "Ranking":
        return Ranking(self)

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
        earlier = self.appending.pieces.values() if self.appending else ()
        return all(count <= 1 for count in (*self.pieces.values(), *earlier))

    @property
    def files_to_commit(self) -> int:
        """Roughly. The shards are not counted yet, but they and the scratch files grow with the pieces."""
        return _FILES_A_PIECE * len(self.all_tasks())

    def tasks(self, only: str | None = None) -> list[TaskKey]:
        """One for each piece, or for each piece of one split."""
        splits = self.pieces if only is None else [only]
        return [(split, number) for split in splits for number in range(self.pieces[split])]

    def all_tasks(self) -> list[TaskKey]:
        """In an append, the pieces of earlier documents too."""
        earlier = self.appending.pieces if self.appending else {}
        return [(split, n) for split, count in self.pieces.items() for n in range(count + earlier.get(split, 0))]

    def earlier_tasks(self) -> list[TaskKey]:
        return [task for task in self.all_tasks() if self.is_earlier(*task)]

    def is_earlier(self, split: str, number: int) -> bool:
        return number >= self.pieces[split]

    def require_room(self, needed: int, what: object) -> None:
        """`what` says what the bytes are for. A bucket has no limit to ask for."""
        if storage.is_remote(home := self.root):
            return
        while not os.path.isdir(home):
            home = os.path.dirname(home)
        if needed > (free := shutil.disk_usage(home).free):
            raise StorageError(
                f"The export needs {what}, and the disk of {self.root} has {size(free)} free. Nothing was published. "
                f"Free {size(needed - free)} there, or give an --output on a larger disk or in a bucket."
            )

    def piece(self, split: str, number: int) -> Piece:
        return PIECES.load(self, split, number)

    def path(self, name: str) -> str:
        """Of a scratch file, within the output folder."""
        return own_path(f"{HOME}/{name}", self.key) + ".tmp"

    def location(self, name: str) -> str:
        """The whole path or URL of a scratch file."""
        return self.folder.at(self.path(name))

    def write_scratch(self, name: str, data: bytes) -> None:
        self.folder.write(self.path(name), data)

    def read_scratch(self, name: str) -> bytes:
        return storage.read_bytes(self.location(name))

    def load_each(self, scratch: Scratch[Value], tasks: Sequence[TaskKey]) -> Iterator[Value]:
        """In order. On an object store, several at a time."""
        return storage.for_each(self.root, lambda task: scratch.load(self, *task), tasks)


class Ranking:
    """Numbers the documents of all splits as one series, their ranks, and the pieces as another, their places.

    The lower rank wins. So in an append the earlier documents come first, and otherwise those that are held out.
    """

    def __init__(self, plan: ExportPlan) -> None:
        self.tasks = sorted(plan.all_tasks(), key=lambda task: (not plan.is_earlier(*task), task[0] == TRAIN))
        self.places = {task: place for place, task in enumerate(self.tasks)}
        self.firsts = offsets_of(np.array([plan.sizes[split][number] for split, number in self.tasks]))
        self.first_new = int(self.firsts[len(plan.earlier_tasks())])

    def places_of(self, ranks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.firsts, ranks, side="right") - 1

    def are_in(self, split: str, ranks: np.ndarray) -> np.ndarray:
        return np.array([own == split for own, _ in self.tasks])[self.places_of(ranks)]


def name_prefix(number: int, sources: Sequence[SourceDataset]) -> str:
    return f"{number}/" if len(sources) > 1 and not sources[number].is_unnumbered else ""


def source_shards(sources: Sequence[SourceDataset], kept: Mapping[str, tuple[StoredFile, ...]]) -> list[ShardSlice]:
    """`kept` has the published export's facts, by the key of their shard."""
    shards = []
    for number, source in enumerate(sources):
        manifest, firsts = source.manifest, Counter[str]()
        folder = PinnedFolder(source.folder.root, version=source.folder.version)
        of_source = folder, manifest.format, manifest.dtype, name_prefix(number, sources)
        for shard in manifest.shards:
            facts = kept.get(key_of(shard), ()) if kept else ()
            shards.append(ShardSlice(*of_source, shard, 0, shard.records, number, firsts[shard.split], facts))
            firsts[shard.split] += shard.records
    return shards


def weight_of(shard: Shard, shape: Shape) -> int:
    tokens = shard.records * shape.padded_to if shape.padded_to else shard.tokens
    return tokens * (shape.width * 4 if shape.schema.sequences else 1) + shard.records * _RECORD_BYTES


def cut_pieces(
    new: Sequence[ShardSlice], earlier: Sequence[ShardSlice], split: str, shape: Shape, limits: Limits
) -> tuple[list[Piece], list[Piece]]:
    """Those of a split's new shards, and those of its earlier ones, whose tokens are seldom read."""
    new, earlier = ([span for span in spans if span.shard.split == split] for spans in (new, earlier))
    light = [each.records * _EARLIER_BYTES + weight_of(each.shard, shape) // 32 for each in earlier]
    weights = [weight_of(each.shard, shape) for each in new]
    return _pieces(new, weights, limits, sum(each.records for each in earlier)), _pieces(earlier, light, limits, 0)


def _pieces(shards: Sequence[ShardSlice], weights: Sequence[int], limits: Limits, documents: int) -> list[Piece]:
    """Cuts whole shards into pieces of equal weight. The first piece has `documents` before it in its split."""
    size = max(limits.piece_bytes, -(-sum(weights) // limits.most_pieces))
    pieces: dict[int, Piece] = {}
    before = 0
    for whole, total in zip(shards, weights, strict=True):
        records, start = whole.stop, 0
        while start < records:  # Takes a shard's records to weigh the same, so that planning opens no shard.
            number = (before + total * start // records) // size
            stop = min(records, -(-((number + 1) * size - before) * records // total))
            piece = pieces.setdefault(number, Piece(documents + start, []))
            piece.spans.append(whole.between(start, stop))
            start = stop
        before, documents = before + total, documents + records
    return list(pieces.values())
