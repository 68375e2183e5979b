"""Cuts the sources into pieces, and names the files that the stages leave for each other."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

import msgspec
import pyarrow as pa

from tokcore import storage
from tokcore.export.options import ExportOptions
from tokcore.export.sources import Shape, SourceDataset
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.shards.files import DTYPES
from tokcore.shards.folder import WORK, Folder, Shard, own_path

HOME = f"{WORK}/export"
_PART_BYTES, _MOST_PIECES = 1 << 20, 4096
_RECORD_BYTES = 64  # What a record weighs beside its ids.

Note = TypeVar("Note")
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
    root: str
    format: str
    dtype: str
    prefix: str  # Keeps the names of different datasets' input files apart.
    shard: Shard
    start: int
    stop: int
    dataset: int  # Its number among the sources.
    first: int  # The number of the shard's first record, in that dataset's split.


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


class ExportPlan(msgspec.Struct, frozen=True, dict=True):
    """All that the graph holds of an export."""

    run: str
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
        return self.load(dict[str, list[int]], "sizes")

    @property
    def scratch(self) -> str | None:
        """Where a file with no name goes: on the output's disk, if that is local."""
        home = self.folder.at(WORK)
        return home if os.path.isdir(home) else None

    @property
    def folder(self) -> Folder:
        return Folder(self.root, self.skips_staging)

    @property
    def token_bytes(self) -> int:
        return DTYPES[self.dtype].itemsize * self.shape.width

    def tasks(self) -> list[Task]:
        return [(split, number) for split, count in self.pieces.items() for number in range(count)]

    def path(self, kind: str, split: str = "all", number: int = 0) -> str:
        return own_path(f"{HOME}/{kind}-{split}-{number}", self.key) + ".tmp"

    def save(self, note: Any, kind: str, split: str = "all", number: int = 0) -> None:
        self.folder.write(self.path(kind, split, number), msgspec.msgpack.encode(note))

    def load(self, of: type[Note], kind: str, split: str = "all", number: int = 0) -> Note:
        return msgspec.msgpack.decode(storage.read_bytes(self.folder.at(self.path(kind, split, number))), type=of)

    def save_table(self, rows: pa.RecordBatch, kind: str, split: str, number: int) -> None:
        self.folder.write(self.path(kind, split, number), encode_rows(rows).to_pybytes())

    def load_table(self, kind: str, split: str, number: int) -> pa.RecordBatch:
        return decode_rows(storage.read_bytes(self.folder.at(self.path(kind, split, number))))

    def piece(self, split: str, number: int) -> Piece:
        return self.load(Piece, "piece", split, number)

    def load_each(self, of: type[Note], kind: str, split: str, count: int) -> Iterator[Note]:
        return self.for_each(lambda task: self.load(of, kind, *task), [(split, number) for number in range(count)])

    def for_each(self, function: Callable[[Task], Note], tasks: Sequence[Task]) -> Iterator[Note]:
        """In order. On an object store, several at a time."""
        return storage.for_each(self.root, function, tasks)


def encode_rows(rows: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_batch(rows)
    return sink.getvalue()


def decode_rows(data: bytes | memoryview) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()


def name_prefix(number: int, sources: Sequence[SourceDataset]) -> str:
    return f"{number}/" if len(sources) > 1 else ""


def cut_pieces(sources: Sequence[SourceDataset], shape: Shape, limits: Limits) -> dict[str, list[Piece]]:
    splits: dict[str, list[ShardSlice]] = {}
    for number, (folder, manifest, _) in enumerate(sources):
        prefix, firsts = name_prefix(number, sources), Counter[str]()
        for shard in manifest.shards:
            where = 0, shard.records, number, firsts[shard.split]
            splits.setdefault(shard.split, []).append(
                ShardSlice(folder.root, manifest.format, manifest.dtype, prefix, shard, *where)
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
