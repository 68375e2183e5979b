"""Reads a sample from all over the input, with a run's own readers. The same input always gives the same sample."""

import contextlib
import math
import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import BLOCK_BYTES, Block, texts_as_read
from tokcore.core.columns import LINE
from tokcore.core.counts import Counts, Reject
from tokcore.core.units import InputFile, Unit
from tokcore.run.splits import kept_split
from tokcore.run.writer import dropped_rows
from tokcore.sources.batch import Unreadable
from tokcore.sources.detection import format_of, may_split
from tokcore.sources.format import OpenFile
from tokcore.sources.reader import Reading, read_unit
from tokcore.sources.stored import StoredInput
from tokcore.sources.streams import HEAD_BYTES

SPOTS = 256  # Places in the input that the sample comes from.
_STREAMS = 64  # Fewer, for files that can only be read from their start, since each must be read further.
_SMALL_FILES_AT_A_SPOT = 16
_SLOWNESS = {"bz2": 8, "xz": 3}  # Of decompressing, against gzip.
_REACH = 16  # Where there is no seeking, this many bytes are read for each that is sampled.
_WIDENINGS = 2  # How often a sample grows, once it has any record, if most of its windows are empty.
_GROUPS_A_FILE = 64  # The footer is parsed again for each.
_FEWEST_MARKS = 3  # Fetches of a compressed file, from which its size when unpacked is estimated.
_SMALLEST_BLOCK = 1 << 16
_REJECTS_KEPT = 3
EXAMPLES = 3  # Of each reason.
_ALIKE = 1.05  # Pieces are joined if their weights differ by less than this factor.


class Example(msgspec.Struct, frozen=True):
    source: str
    line: int | None  # None in the middle of a file, where the lines before have not been counted.
    near_byte: int | None
    reason: str
    text: str | None  # Its beginning. None where a step may mask or exclude it.
    detail: str | None = None  # What is wrong with a rejected record.


class Excerpt(NamedTuple):
    """A piece of the sample, from one place in the input."""

    block: Block
    weight: float  # How many records of the input each of its records stands for.
    has_lines: bool = True  # Whether its line numbers are those of the file.
    # Where chance decided how much a piece got: the bytes of input that it is to stand for, and that it does.
    meant: float = 0
    got: float = 0
    paths: Mapping[str, str] = {}  # By name, the first files of the datasets among the inputs.

    def example(self, path: str, line: int, reason: str, text: str, detail: str | None) -> Example:
        assert self.block.unit
        known_line, near_byte = (line, None) if self.has_lines else (None, self.block.unit.start)
        return Example(self.paths.get(path, path), known_line, near_byte, reason, text, detail)


class Sample(NamedTuple):
    pieces: list[Excerpt]
    unreached: float  # The share of the input that lies further into a file than the sample could get.

    @property
    def is_whole(self) -> bool:
        return all(each.weight == 1 and not each.meant for each in self.pieces)


# Chooses which files to sample. A file's chance goes by its size, and the choices lie all over the input.


def _slowness_of(file: InputFile) -> int:
    return _SLOWNESS.get(file.name.lower().rpartition(".")[2], 1)


def _choose(units: Sequence[Unit], count: int, rng: random.Random) -> Iterator[tuple[Unit, float]]:
    """At most `count` units, in their order. Each has a weight: it stands for so many times its own bytes."""
    sizes = [max(unit.size, 1) for unit in units]
    weights: dict[int, float] = {}
    left = sum(sizes)
    # A unit that has a whole share of the bytes is certain, and stands for itself alone.
    for index in sorted(range(len(units)), key=sizes.__getitem__, reverse=True):
        if sizes[index] * count < left:
            break
        weights[index], left, count = 1.0, left - sizes[index], count - 1
    others = [index for index in range(len(units)) if index not in weights]
    ends = list(accumulate(sizes[index] for index in others))
    for number in range(count if others else 0):
        index = others[bisect_right(ends, (left * number + rng.randrange(left)) // count)]
        weights[index] = weights.get(index, 0) + left / count / sizes[index]
    return ((units[index], weight) for index, weight in sorted(weights.items()))


def _choose_files(files: Sequence[InputFile], spot_bytes: int) -> list[tuple[Unit, float]]:
    by_count: dict[int, list[Unit]] = defaultdict(list)
    for unit in _grouped(files, spot_bytes):
        is_cheap = len(unit.files) > 1 or unit.files[0].shard or may_split(unit.files[0].name)
        by_count[SPOTS if is_cheap else _STREAMS // _slowness_of(unit.files[0])].append(unit)
    total, rng = sum(file.size for file in files), random.Random(0)
    chosen: list[tuple[Unit, float]] = []
    for count, units in by_count.items():
        if total <= SPOTS * spot_bytes and len(units) <= SPOTS:
            chosen += [(unit, 1.0) for unit in units]
        else:
            share = sum(unit.size for unit in units) / max(total, 1)
            chosen += _choose(units, max(1, math.ceil(count * share)), rng)
    return chosen


def _grouped(files: Sequence[InputFile], spot_bytes: int) -> Iterator[Unit]:
    """Small files are taken several at a time."""
    group: list[InputFile] = []
    for file in files:
        if file.size >= spot_bytes or file.shard:
            yield Unit((file,))
            continue
        group.append(file)
        if len(group) == _SMALL_FILES_AT_A_SPOT or sum(each.size for each in group) >= spot_bytes:
            yield Unit(tuple(group))
            group = []
    if group:
        yield Unit(tuple(group))


# Samples what can only be read from its start: a compressed file, a CSV file, or one row group of Parquet.


class _Draw:
    """Each record gets a random key, and those with the lowest keys stay, up to the quota."""

    def __init__(self, quota: int, seed: int) -> None:
        self._quota, self._rng = quota, np.random.default_rng(seed)
        self._batches: list[pa.RecordBatch] = []
        self._keys: list[np.ndarray] = []
        self.chance = 1.0
        self.seen = self.held = 0  # Bytes.

    def add(self, records: pa.RecordBatch) -> None:
        keys, sizes = self._rng.random(len(records)), _sizes(records)
        wanted = keys < self.chance
        self._batches.append(records.filter(wanted))
        self._keys.append(keys[wanted])
        self.seen, self.held = self.seen + int(sizes.sum()), self.held + int(sizes[wanted].sum())
        if self.held > 2 * self._quota:
            self.trimmed()

    def trimmed(self) -> pa.RecordBatch:
        records, keys = pa.concat_batches(self._batches), np.concatenate(self._keys)
        order = np.argsort(keys)
        first_left_out = np.searchsorted(np.cumsum(_sizes(records)[order]), self._quota) + 1
        if first_left_out < len(keys):
            self.chance = float(keys[order[first_left_out]])
            records, keys = records.filter(keys < self.chance), keys[keys < self.chance]
        self._batches, self._keys, self.held = [records], [keys], int(_sizes(records).sum())
        return records


def _sizes(records: pa.RecordBatch) -> np.ndarray:
    return pc.binary_length(texts_as_read(records)).fill_null(0).to_numpy().astype(np.int64) + 1


def _scan(unit: Unit, reading: Reading, draw: _Draw, reach: int, rows: int | None) -> tuple[Block, float]:
    """Offers about `reach` bytes of records to the draw. `rows` is how many the unit has, if that is known.

    It gives a block without records that counts what was lost or repaired on the way, and the share that was read.
    """
    faults, reached = Counts(), 1.0
    rejects: list[Reject] = []
    # The place in the file and the bytes of records so far, each time that the reader has used up what it fetched.
    marks: list[tuple[int, int]] = []
    position = content = 0
    blocks: Any = read_unit(unit, reading, min(max(reach // 16, _SMALLEST_BLOCK), BLOCK_BYTES))
    with closing(blocks):
        for block in blocks:
            if block.input_bytes and position:
                marks.append((position, content))
            if content >= reach and not block.position.is_last and len(unit.files) == 1:
                if rows:
                    reached = faults.read / rows
                    break
                if block.input_bytes and len(marks) >= _FEWEST_MARKS and content > marks[0][1]:
                    # A decompressor holds some bytes back. Between two marks, that cancels out.
                    content_a_byte = (content - marks[0][1]) / (position - marks[0][0])
                    reached = min(content / (content_a_byte * unit.size), 1)
                    break
            position += block.input_bytes
            content += block.records.nbytes + 256 * len(block.rejects)
            faults += block.counts
            rejects += block.rejects[: _REJECTS_KEPT - len(rejects)]
            draw.add(block.records)
    return Block(block.records.slice(0, 0), faults, rejects, unit), reached


# Takes the sample.


class _Spot(NamedTuple):
    unit: Unit
    weight: float
    rows: int | None = None  # For a row group.

    @property
    def is_window(self) -> bool:
        """Whether it is a part of a file of lines. A part of a dataset's shard has its records' true lines."""
        return self.unit.end is not None and self.rows is None and not self.unit.files[0].shard


def take_sample(files: Sequence[InputFile], reading: Reading, size: int) -> Sample:
    """`size` is in bytes. It grows where records are so long that few would begin in the sample."""
    widenings = 0
    while True:
        sample = _Sampler(files, reading, size * 4**widenings).sample()
        windows = [each for each in sample.pieces if each.meant]
        filled = sum(bool(each.block.counts.read or len(each.block.records)) for each in windows)
        if 4 * filled >= len(windows) or (filled and widenings >= _WIDENINGS):
            return sample
        widenings += 1


class _Sampler:
    def __init__(self, files: Sequence[InputFile], reading: Reading, size: int) -> None:
        self._files, self._reading, self._size = files, reading, size
        self._total = max(sum(file.size for file in files), 1)
        self._spot_bytes = size // SPOTS

    def sample(self) -> Sample:
        store, chosen = self._files[0].path, _choose_files(self._files, self._spot_bytes)
        spots = [spot for inside in storage.for_each(store, self._spots_in, enumerate(chosen)) for spot in inside]
        read = list(storage.for_each(store, self._read, enumerate(spots)))
        pieces = [piece for found, _ in read for piece in found]
        # Windows and draws get more or fewer bytes than they are meant to. Scaling them together takes that luck out.
        scale = sum(each.meant for each in pieces) / (sum(each.got for each in pieces) or 1)
        pieces = [each._replace(weight=each.weight * scale) if each.meant else each for each in pieces]
        return Sample(pieces, sum(unreached for _, unreached in read) / self._total)

    def _quota(self, unit: Unit, weight: float) -> int:
        return max(math.ceil(self._size * weight * unit.size / self._total), self._spot_bytes)

    @contextlib.contextmanager
    def _opened(self, file: InputFile, span: range) -> Iterator[OpenFile]:
        with storage.reading_ahead(2 * HEAD_BYTES), StoredInput(file, span).open() as source:
            reading = self._reading
            yield OpenFile(source, file.name, span, reading.options, reading.fields(), HEAD_BYTES)

    def _spots_in(self, numbered: tuple[int, tuple[Unit, float]]) -> list[_Spot]:
        number, (unit, weight) = numbered
        file, quota, rng = unit.files[0], self._quota(unit, weight), random.Random(number)
        whole, count = [_Spot(unit, weight)], -(-quota // self._spot_bytes)
        if len(unit.files) > 1 or quota >= file.size:
            return whole
        if file.shard:  # Any of its bytes stand for some records.
            return list(_windows(file, weight, min(count, _GROUPS_A_FILE), quota, rng))
        # A file that cannot be read says why when it is scanned.
        with contextlib.suppress(Unreadable, FileNotFoundError), self._opened(file, range(file.size)) as opened:
            format = format_of(opened)
            if format and format.row_groups:
                return list(_row_groups(file, format.row_groups(opened), weight, count, rng)) or whole
            if format and format.splits(opened):
                return list(_windows(file, weight, count, quota, rng))
        return whole

    def _read(self, numbered: tuple[int, _Spot]) -> tuple[list[Excerpt], float]:
        """Also gives the bytes of input that were out of reach."""
        number, spot = numbered
        unit, weight, rows = spot
        meant, quota = weight * unit.size, self._quota(unit, weight)
        if spot.is_window:
            with self._opened(unit.files[0], unit.span_of(unit.files[0])) as opened:
                got, blocks = weight * len(opened.own_lines()), list(read_unit(unit, self._reading))
            luck = meant / len(blocks), got / len(blocks)
            return [Excerpt(block, weight, not unit.start, *luck) for block in blocks], 0
        # Extracting a text from HTML is too slow to throw it away.
        reach = quota if self._reading.options.extractor else quota * _REACH // _slowness_of(unit.files[0])
        draw = _Draw(quota, number)
        with storage.reading_ahead(max(quota, HEAD_BYTES) * 4):
            faults, reached = _scan(unit, self._reading, draw, reach, rows)
        drawn, weight = Block(draw.trimmed(), Counts(), unit=unit), weight / reached
        luck = (meant, meant * (draw.held / draw.seen) / draw.chance) if draw.chance < 1 else (0, 0)
        pieces = [Excerpt(drawn, weight / draw.chance, True, *luck), Excerpt(faults, weight)]
        is_one_of_many_groups = rows and unit.size * _REACH < unit.files[0].size
        return pieces, 0 if is_one_of_many_groups else meant * (1 - reached)


def _windows(file: InputFile, weight: float, count: int, size: int, rng: random.Random) -> Iterator[_Spot]:
    """One at a random place in each of `count` equal parts. Together they have `size` bytes."""
    width = size // count
    for first, last in pairwise(file.size * number // count for number in range(count + 1)):
        # A window that passes its part's end goes on at the start, so that every record has the same chance.
        start = rng.randrange(first, last)
        overhang = max(start + width - last, 0)
        for span in filter(None, (range(first, first + overhang), range(start, start + width - overhang))):
            yield _Spot(Unit((file,), span.start, span.stop), weight * (last - first) / width)


def _row_groups(
    file: InputFile, rows_at: dict[int, int], weight: float, count: int, rng: random.Random
) -> Iterator[_Spot]:
    groups = [Unit((file,), start, end) for start, end in pairwise([*rows_at, file.size])]
    for group, times in _choose(groups, min(count, _GROUPS_A_FILE), rng):
        yield _Spot(group, weight * times, rows=rows_at[group.start])


# Joins the sample's pieces into blocks as large as a run's, so that steps see, and take, what they would there.


class SampleBatch:
    """In `block`, a record's line is its row, which leads back to its piece."""

    def __init__(self, pieces: list[Excerpt]) -> None:
        self.pieces = pieces
        parts = [each.block.records for each in pieces]
        self._starts = [0, *accumulate(map(len, parts))]
        self.weight = float(np.average([each.weight for each in pieces], weights=[each.nbytes for each in parts]))
        records = pa.concat_batches(parts)
        records = records.set_column(records.schema.get_field_index(LINE), LINE, pa.array(np.arange(len(records))))
        files = dict.fromkeys(file for each in pieces if each.block.unit for file in each.block.unit.files)
        self.block = Block(records, Counts(read=len(records)), unit=Unit(tuple(files)))

    def drops_in(self, result: Block) -> Iterator[Example]:
        if result.trail.dropped:
            rows, reasons, _ = dropped_rows(result.trail)
            for reason in reasons.unique().to_pylist():
                for row in rows[reasons.to_numpy(zero_copy_only=False) == reason][:EXAMPLES]:
                    yield self.example(int(row), reason)

    def example(self, row: int, reason: str, detail: str | None = None) -> Example:
        index = bisect_right(self._starts, row) - 1
        piece, row = self.pieces[index], row - self._starts[index]
        text = texts_as_read(piece.block.records)[row].as_py() or ""
        return piece.example(*piece.block.origin(row), reason, text, detail)


def batches_of(pieces: Iterable[Excerpt]) -> Iterator[SampleBatch]:
    alike: dict[tuple[int, str | None], list[Excerpt]] = defaultdict(list)
    for piece in pieces:
        if len(piece.block.records):
            alike[round(math.log(piece.weight, _ALIKE)), kept_split(piece.block)] += _cut(piece)
    for group in alike.values():
        start = size = 0
        for stop, piece in enumerate(group, 1):
            size += piece.block.records.nbytes
            if size >= BLOCK_BYTES or stop == len(group):
                yield SampleBatch(group[start:stop])
                start, size = stop, 0


def _cut(piece: Excerpt) -> Iterator[Excerpt]:
    records = piece.block.records
    step = max(1, len(records) * BLOCK_BYTES // records.nbytes)
    for start in range(0, len(records), step):
        yield piece._replace(block=Block(records.slice(start, step), Counts(), unit=piece.block.unit))
