"""Joins the sample's pieces into blocks as large as a run's, so that steps see, and take, what they would there."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import BLOCK_BYTES, Block
from tokcore.core.columns import LINE
from tokcore.core.counts import Counts, Reject
from tokcore.core.trail import texts_as_read
from tokcore.core.units import Unit
from tokcore.run.dropping import dropped_rows
from tokcore.tools.preview.sampling import Piece

EXAMPLES = 3  # Of each reason.
_ALIKE = 1.05  # Pieces are joined if their weights differ by less than this factor.


class Example(msgspec.Struct, frozen=True):
    source: str
    line: int | None  # None in the middle of a file, where the lines before have not been counted.
    near_byte: int | None
    reason: str
    text: str | None  # Its beginning. None where a step may mask or exclude it.
    detail: str | None = None  # What is wrong with a rejected record.


def example_in(piece: Piece, path: str, line: int, reason: str, text: str | None, detail: str | None = None) -> Example:
    assert piece.block.unit
    known_line, near_byte = (line, None) if piece.has_lines else (None, piece.block.unit.start)
    return Example(path, known_line, near_byte, reason, text, detail)


class Batch:
    """In `block`, a record's line is its row, which leads back to its piece."""

    def __init__(self, pieces: list[Piece]) -> None:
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
                    yield self._example(int(row), reason)

    def rejected(self, reject: Reject) -> Example:
        return self._example(reject.line, reject.reason, reject.detail)

    def _example(self, row: int, reason: str, detail: str | None = None) -> Example:
        index = bisect_right(self._starts, row) - 1
        piece, row = self.pieces[index], row - self._starts[index]
        text = texts_as_read(piece.block.records)[row].as_py() or ""
        return example_in(piece, *piece.block.origin(row), reason, text, detail)


def batches_of(pieces: Iterable[Piece]) -> Iterator[Batch]:
    alike: dict[int, list[Piece]] = defaultdict(list)
    for piece in pieces:
        if len(piece.block.records):
            alike[round(math.log(piece.weight, _ALIKE))] += _cut(piece)
    for group in alike.values():
        start = size = 0
        for stop, piece in enumerate(group, 1):
            size += piece.block.records.nbytes
            if size >= BLOCK_BYTES or stop == len(group):
                yield Batch(group[start:stop])
                start, size = stop, 0


def _cut(piece: Piece) -> Iterator[Piece]:
    records = piece.block.records
    step = max(1, len(records) * BLOCK_BYTES // records.nbytes)
    for start in range(0, len(records), step):
        yield piece._replace(block=Block(records.slice(start, step), Counts(), unit=piece.block.unit))
