"""Cuts a stream of bytes into whole lines. A line ends at LF, CRLF or CR, and at nothing else."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.core.blocks import BLOCK_BYTES
from tokcore.core.counts import Reject, reject
from tokcore.core.ragged import cut_bytes, find_byte
from tokcore.sources.streams import InputStream

_LINE_END = re.compile(rb"\r\n?|\n")
_SCAN_BYTES = 1 << 16
_OVERLAP_BYTES = 128  # To see the whole of a match that lies across a window's edge.


class Lines(NamedTuple):
    """Whole lines, each ending in LF."""

    data: bytes
    ends: np.ndarray  # Where each LF is.
    first: int  # The number of the first line, from 1.

    @property
    def starts(self) -> np.ndarray:
        return np.concatenate([[0], self.ends[:-1] + 1])

    @property
    def numbers(self) -> np.ndarray:
        return np.arange(self.first, self.first + len(self.ends))

    def to_arrow(self) -> pa.Array:
        """Binary values, without their line ends."""
        return cut_bytes(self.data, self.starts, self.ends)

    def part(self, start: int, stop: int) -> "Lines":
        ends, offset = self.ends[start:stop], self.ends[start - 1] + 1 if start else 0
        return Lines(self.data[offset : ends[-1] + 1], ends - offset, self.first + start)

    def line(self, row: int) -> bytes:
        return self.data[self.ends[row - 1] + 1 if row else 0 : self.ends[row]]


def line_start(source: InputStream, offset: int, limit: int, after: re.Pattern[bytes] = _LINE_END) -> int:
    """The first position at or after `offset` where a line begins, or `limit` if that comes first."""
    if offset == 0:
        return 0
    for position in range(offset - 1, limit, _SCAN_BYTES):
        match = after.search(source.read_at(position, _SCAN_BYTES + _OVERLAP_BYTES))
        if match and match.start() < _SCAN_BYTES:
            return min(position + match.end(), limit)
    return limit


def count_lines(source: InputStream, start: int, end: int) -> int:
    return sum(chunk.count(b"\n") for chunk in with_lf(source.between(start, end, BLOCK_BYTES)))


def with_lf(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes with LF for every line end, and with one after the last line."""
    after_cr, last = False, b"\n"
    for chunk in filter(None, chunks):
        skip, after_cr = after_cr and chunk.startswith(b"\n"), chunk.endswith(b"\r")
        chunk = chunk[1:] if skip else chunk
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if chunk:
            last = chunk[-1:]
            yield chunk
    if last != b"\n":
        yield b"\n"


def split_lines(chunks: Iterable[bytes], max_bytes: int, number: int = 1) -> Iterator[Lines | Reject]:
    """A line over `max_bytes` comes as a reject, and is never held whole."""
    held_bytes = 0
    held: list[bytes] = []
    for chunk in with_lf(chunks):
        cut = chunk.rfind(b"\n") + 1
        if not cut:
            held = [*held, chunk] if held_bytes <= max_bytes else [b"".join(part[:120] for part in held)[:120]]
            held_bytes += len(chunk)
            continue
        start = 0
        if held_bytes + (first_end := chunk.index(b"\n")) > max_bytes:
            yield too_large(number, b"".join(part[:120] for part in [*held, chunk[:first_end]]), max_bytes)
            number, held, start = number + 1, [], first_end + 1
        if start < cut:
            data = b"".join([*held, memoryview(chunk)[start:cut]])
            lines = Lines(data, find_byte(data, ord("\n")), number)
            held, number = [], number + len(lines.ends)
            yield from _within_limit(lines, max_bytes)
        held, held_bytes = [chunk[cut:]], len(chunk) - cut


def _within_limit(lines: Lines, max_bytes: int) -> Iterator[Lines | Reject]:
    if len(lines.data) <= max_bytes:
        yield lines
        return
    starts, done = lines.starts, 0
    for row in [*np.flatnonzero(lines.ends - starts > max_bytes).tolist(), len(starts)]:
        if done < row:
            yield lines.part(done, row)
        if row < len(starts):
            yield too_large(lines.first + row, lines.line(row), max_bytes)
        done = row + 1


def too_large(number: int, head: bytes, max_bytes: int) -> Reject:
    return reject(number, "too_large", f"the record is over {max_bytes:,} bytes. Raise --max-record-bytes.", head)
