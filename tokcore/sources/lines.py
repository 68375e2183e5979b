"""Cuts a stream of bytes into whole lines. A line ends at LF, CRLF or CR, and at nothing else."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.counts import Reject, reject
from tokcore.ragged import cut_bytes

_LINE_END = re.compile(rb"\r\n?|\n")
_SCAN_BYTES = 1 << 16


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


def line_start(file: BinaryIO, offset: int, limit: int) -> int:
    """The first position at or after `offset` where a line begins, or `limit` if that comes first."""
    if offset == 0:
        return 0
    position = offset - 1
    while position < limit:
        file.seek(position)
        window = file.read(_SCAN_BYTES + 1)  # One more, to see the LF of a CRLF that lies across the edge.
        match = _LINE_END.search(window)
        if match and match.start() < _SCAN_BYTES:
            return min(position + match.end(), limit)
        position += _SCAN_BYTES
    return limit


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


def split_lines(chunks: Iterable[bytes], max_bytes: int) -> Iterator[Lines | Reject]:
    """A line over `max_bytes` comes as a reject, and is never held whole."""
    number, held_bytes = 1, 0
    held: list[bytes] = []
    for chunk in with_lf(chunks):
        cut = chunk.rfind(b"\n") + 1
        if not cut:
            held = [*held, chunk] if held_bytes <= max_bytes else [b"".join(part[:120] for part in held)[:120]]
            held_bytes += len(chunk)
            continue
        start = 0
        if held_bytes + (first_end := chunk.index(b"\n")) > max_bytes:
            yield _too_long(number, b"".join(part[:120] for part in [*held, chunk[:first_end]]), max_bytes)
            number, held, start = number + 1, [], first_end + 1
        if start < cut:
            data = b"".join([*held, memoryview(chunk)[start:cut]])
            lines = Lines(data, np.flatnonzero(np.frombuffer(data, np.uint8) == 10), number)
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
            data = lines.data[starts[done] : lines.ends[row - 1] + 1]
            yield Lines(data, lines.ends[done:row] - starts[done], lines.first + done)
        if row < len(starts):
            yield _too_long(lines.first + row, lines.data[starts[row] : lines.ends[row]], max_bytes)
        done = row + 1


def _too_long(number: int, head: bytes, max_bytes: int) -> Reject:
    return reject(number, "too_large", f"the record is over {max_bytes:,} bytes. Raise --max-record-bytes.", head)
