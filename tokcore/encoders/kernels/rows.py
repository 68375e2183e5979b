"""The stages pass each other `Ragged` rows of UTF-8 bytes or of ids. These are their common tools for such rows."""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.jit import bits_between, inlined, kernel, load64, lowest_bit, store64
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.utf8 import character_at

UNSEEN = 0
MET_UNSEEN = -1  # What a kernel returns, in place of a count, as soon as it meets an unseen code point.
_GROUP = 32  # Code points that are learnt together, since a text that has one will soon have its neighbours.


class WordBounds(NamedTuple):
    """Each word starts where the one before it ends. None is empty."""

    text: ndarray
    edges: ndarray  # uint32. Word w is text[edges[w] : edges[w + 1]].
    firsts: ndarray  # Row r has the words from firsts[r] up to firsts[r + 1].

    def to_ragged(self) -> Ragged:
        return Ragged(self.text, self.edges.astype(np.int64))

    def joined(self, ids: Ragged) -> Ragged:
        """Each row's ids, from those of the words."""
        return Ragged(ids.values, ids.offsets[self.firsts])


class CharacterTable:
    """A byte of facts for each code point, learnt from the reference when the code point is first met.

    Threads may share it: an entry changes once, from UNSEEN to a value that depends on its code point alone.
    """

    def __init__(self, learn: Callable[[list[str]], ndarray]) -> None:
        self._learn = learn
        self.kinds = np.zeros(sys.maxunicode + 1, np.uint8)
        self._fill(np.arange(128))

    def run(self, text: ndarray, attempt: Callable[[], int]) -> int:
        """Calls `attempt`, a kernel that reads the table. If that meets an unseen character, learns and tries again."""
        if (count := attempt()) == MET_UNSEEN:
            groups = np.zeros(len(self.kinds) // _GROUP, bool)
            _mark_unseen(text, self.kinds, groups)
            self._fill((np.flatnonzero(groups)[:, None] * _GROUP + np.arange(_GROUP)).reshape(-1))
            count = attempt()
        return count

    def _fill(self, codes: ndarray) -> None:
        if len(codes):
            self.kinds[codes] = self._learn([chr(code) for code in codes.tolist()])


@kernel
def _mark_unseen(text: ndarray, kinds: ndarray, groups: ndarray) -> None:
    at = 0
    while at < len(text):
        if text[at] < 0x80:
            at += lowest_bit(bits_between(load64(text, at), 0x80, 0xFF))
            continue
        code, size = character_at(text, at)
        if kinds[code] == UNSEEN:
            groups[code // _GROUP] = True
        at += size


def from_strings(strings: list[str]) -> Ragged:
    return Ragged.from_bytes(pa.array(strings, pa.large_string()))


def to_arrow(texts: Ragged) -> pa.Array:
    return texts.to_bytes().view(pa.large_string())


def strings_at(texts: Ragged, rows: list[int]) -> list[str]:
    return [texts.values[texts.offsets[row] : texts.offsets[row + 1]].tobytes().decode() for row in rows]


def in_windows(
    offsets: ndarray, windows: Iterable[tuple[int, int]], work: Callable[[int, int, ndarray], Ragged]
) -> Ragged:
    """Does `work` on each window in turn, and joins what it gives for the parts of each row.

    It gets a window's start and stop, and the `offsets` of the rows' parts from that start.
    """
    joined, lengths = bytearray(), np.zeros(len(offsets) - 1, np.int64)
    for start, stop in windows:
        first, last = np.searchsorted(offsets, start, "right") - 1, np.searchsorted(offsets, stop)
        done = work(start, stop, offsets[first : last + 1].clip(start, stop) - start)
        lengths[first:last] += done.lengths
        joined += done.values.data  # It grows in place. Joining at the end would hold the whole twice.
    return Ragged(np.frombuffer(joined, done.values.dtype), offsets_of(lengths))


def encode_with(words: Ragged, encode: Callable[..., None], *settings: object) -> Ragged:
    """`encode` is a model's kernel, which writes at most one id for each byte, and the end of each word's ids."""
    ids, places = np.empty(len(words.values), np.int32), np.zeros(len(words) + 1, np.int64)
    encode(words.values, words.offsets, *settings, ids, places)
    return Ragged(ids[: places[-1]], places)


def splice(rows: Ragged, starts: ndarray, stops: ndarray, firsts: ndarray, patches: Ragged, chosen: ndarray) -> Ragged:
    """Replaces each `rows.values[starts[i]:stops[i]]` by the row `chosen[i]` of `patches`.

    The spans are in order, and row r has those from `firsts[r]` up to `firsts[r + 1]`.
    """
    growth = offsets_of(patches.lengths[chosen] - (stops - starts))
    values = np.empty(len(rows.values) + growth[-1] + 64, rows.values.dtype)
    source, patch = rows.values.view(np.uint8), patches.values.astype(values.dtype, copy=False).view(np.uint8)
    _splice(source, starts, stops, patch, patches.offsets, chosen, values.itemsize, values.view(np.uint8))
    return Ragged(values[:-64], rows.offsets + growth[firsts])


@kernel
def _splice(
    source: ndarray,
    starts: ndarray,
    stops: ndarray,
    patches: ndarray,
    offsets: ndarray,
    chosen: ndarray,
    width: int,
    out: ndarray,
) -> None:
    at = size = 0
    for span in range(len(starts)):
        size = _append(source, at, starts[span] * width, out, size)
        size = _append(patches, offsets[chosen[span]] * width, offsets[chosen[span] + 1] * width, out, size)
        at = stops[span] * width
    _append(source, at, len(source), out, size)


@inlined
def _append(source: ndarray, start: int, stop: int, out: ndarray, size: int) -> int:
    for step in range(0, stop - start, 64):
        store64(out, size + step, load64(source, start + step))
    return size + stop - start
