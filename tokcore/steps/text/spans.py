"""A block's texts as one run of bytes, and their lines and words as spans of it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokcore.core.compiling import kernel, u
from tokcore.core.ragged import Ragged, cut_bytes, marks_before, offsets_of
from tokcore.steps.text.characters import SPACE, kinds_of


class Texts:
    """Text i is `data[offsets[i]:offsets[i + 1]]`, and `kinds` has an entry for each byte."""

    def __init__(self, strings: pa.Array) -> None:
        text = Ragged.from_bytes(strings)
        self.data, self.offsets = text.values.view(), text.offsets
        self.data.flags.writeable = False  # Or numba would compile each kernel once more for writable arrays.
        self._wide_starts = np.flatnonzero(self.data >= 0xC0)  # Where the characters of several bytes are.
        self.kinds = kinds_of(self.data, self._wide_starts)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def characters_before(self, positions: np.ndarray) -> np.ndarray:
        return positions - self._trailing_bytes[np.searchsorted(self._wide_starts, positions)]

    @cached_property
    def _trailing_bytes(self) -> np.ndarray:
        first = self.data[self._wide_starts]
        return offsets_of(1 + (first >= 0xE0) + (first >= 0xF0))

    @cached_property
    def newlines(self) -> np.ndarray:
        return np.flatnonzero(self.data == ord("\n"))

    def count(self, part: str) -> np.ndarray:
        """As `str.count` does. Where the first byte is rare, this is several times quicker than Arrow's."""
        sought, counts = np.frombuffer(part.encode(), np.uint8), np.zeros(len(self), np.int64)
        _count(self.data, self.offsets, sought, np.flatnonzero(self.data == sought[0]), counts)
        return counts

    @property
    def whole(self) -> "Spans":
        """Not cached: that would be a reference cycle, which keeps the block in memory."""
        return Spans(self, self.offsets[:-1], self.offsets[1:], np.arange(len(self) + 1))


@dataclass(frozen=True)
class Spans:
    """Parts of texts, in order. Those of text i are the spans from `offsets[i]` up to `offsets[i + 1]`."""

    texts: Texts
    starts: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """For each text."""
        return np.diff(self.offsets)

    @property
    def rows(self) -> np.ndarray:
        """The text of each span."""
        return np.repeat(np.arange(len(self.texts)), self.counts)

    @cached_property
    def lengths(self) -> np.ndarray:
        """In characters."""
        return self.texts.characters_before(self.ends) - self.texts.characters_before(self.starts)

    @property
    def strings(self) -> pa.Array:
        return cut_bytes(self.texts.data, self.starts, self.ends).view(pa.large_string())

    def sums(self, values: np.ndarray | pa.Array) -> np.ndarray:
        """For each text, the sum of its spans' values."""
        values = np.asarray(values)
        return np.diff(marks_before(values, self.offsets) if values.dtype == bool else offsets_of(values)[self.offsets])

    def start_with(self, *parts: str) -> np.ndarray:
        return np.any([self._have(part.encode(), self.starts) for part in parts], axis=0)

    def end_with(self, *parts: str) -> np.ndarray:
        return np.any([self._have(part.encode(), self.ends - len(part.encode())) for part in parts], axis=0)

    def _have(self, part: bytes, at: np.ndarray) -> np.ndarray:
        found = np.zeros(len(at), bool)
        suspects = np.flatnonzero(self.ends - self.starts >= len(part))
        for place, byte in enumerate(part):
            suspects = suspects[self.texts.data[at[suspects] + place] == byte]
        found[suspects] = True
        return found

    def count_unspaced(self, enough: np.ndarray | int) -> np.ndarray:
        """`len(span.split())` of each span, or `enough` if that is less."""
        counts = np.full(len(self.starts), enough, np.int64)
        _count_unspaced(self.texts.kinds, self.starts, self.ends, counts)
        return counts

    def where(self, wanted: np.ndarray) -> "Spans":
        return Spans(self.texts, self.starts[wanted], self.ends[wanted], marks_before(wanted, self.offsets))

    def stripped(self) -> "Spans":
        starts, ends = self.starts.copy(), self.ends.copy()
        _strip(self.texts.kinds, starts, ends)
        return replace(self, starts=starts, ends=ends)


def share(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """A share of nothing is NaN, which is neither above nor below any limit."""
    return parts / np.where(wholes == 0, np.nan, wholes)


@kernel
def _count_unspaced(kinds: np.ndarray, starts: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> None:
    for span in range(len(starts)):
        at, count, was_space = starts[span], 0, True
        while at < ends[span] and count < counts[span]:
            is_space = kinds[u(at)] & SPACE != 0
            at, count, was_space = at + 1, count + (was_space & (not is_space)), is_space
        counts[span] = count


@kernel
def _strip(kinds: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
    for span in range(len(starts)):
        while starts[span] < ends[span] and kinds[starts[span]] & SPACE:
            starts[span] += 1
        while starts[span] < ends[span] and kinds[ends[span] - 1] & SPACE:
            ends[span] -= 1


@kernel
def _count(
    data: np.ndarray, offsets: np.ndarray, sought: np.ndarray, candidates: np.ndarray, counts: np.ndarray
) -> None:
    row, free_from = 0, 0
    for start in candidates:
        while offsets[row + 1] <= start:
            row += 1
        same = 0
        while same < len(sought) and start + same < offsets[row + 1] and data[start + same] == sought[same]:
            same += 1
        if same == len(sought) and start >= free_from:
            counts[row] += 1
            free_from = start + same
