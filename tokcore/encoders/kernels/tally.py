"""Finds equal words, and adds up their counts, several times as fast as Arrow's grouping."""

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, load8, prefetch, store8, u
from tokcore.core.ragged import Ragged

_GROUP = 64  # Words whose slots are fetched from memory together.
_MIXER = u(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)  # For so many of eight bytes.
_ROW_BITS = u(32)  # A slot has the upper half of a word's hash, and its row plus 1.
_FULL = -1


def distinct(text: ndarray, starts: ndarray, stops: ndarray, expected: int | None = None) -> tuple[Ragged, ndarray]:
    """Each different `text[start:stop]` once, and for each of the words its row among those.

    A good guess of their number keeps the table in the processor's cache.
    """
    out, offsets = np.empty(len(text) + 8, np.uint8), np.empty(len(starts) + 1, np.int64)
    rows, hashes = np.empty(len(starts), np.int64), np.empty(_GROUP, np.uint64)
    size, count, offsets[0] = 4 << (3 * (expected or len(starts)) // 8).bit_length(), _FULL, 0
    while count == _FULL:
        count = _number(text, starts, stops, np.zeros(size, np.uint64), hashes, out, offsets, rows)
        size *= 4
    return Ragged(out[: offsets[count]], offsets[: count + 1]), rows


def tally(words: Ragged, counts: ndarray) -> tuple[Ragged, ndarray]:
    """Each distinct word once, and the sum of its counts."""
    found, rows = distinct(words.values, words.offsets[:-1], words.offsets[1:])
    np.add.at(sums := np.zeros(len(found), np.int64), rows, counts)
    return Ragged(found.values.copy(), found.offsets.copy()), sums


@inlined
def first_eight(text: ndarray, at: int, left: int) -> int:
    """The eight bytes from `at` on as one number, or only the first `left` of them."""
    if at + 8 <= len(text):
        return load8(text, at) & _MASKS[u(min(left, 8))]
    eight = u(0)
    for step in range(left):
        eight |= u(text[at + step]) << u(8 * step)
    return eight


@kernel
def _number(
    text: ndarray,
    starts: ndarray,
    stops: ndarray,
    slots: ndarray,
    hashes: ndarray,
    out: ndarray,
    offsets: ndarray,
    rows: ndarray,
) -> int:
    count, mask = 0, u(len(slots) - 1)
    for group in range(0, len(starts), _GROUP):
        last = min(group + _GROUP, len(starts))
        for word in range(group, last):
            start, stop = np.int64(starts[u(word)]), np.int64(stops[u(word)])
            mixed = u(stop - start)
            for at in range(start, stop, 8):
                mixed = (mixed ^ first_eight(text, at, stop - at)) * _MIXER
                mixed ^= mixed >> u(32)
            hashes[u(word - group)] = mixed
            prefetch(slots, mixed & mask)
        for word in range(group, last):
            start, size = np.int64(starts[u(word)]), np.int64(stops[u(word)] - starts[u(word)])
            slot, tag = hashes[u(word - group)] & mask, hashes[u(word - group)] >> _ROW_BITS
            row = count
            while slots[slot]:
                if slots[slot] >> _ROW_BITS == tag:
                    found = np.int64(slots[slot] ^ tag << _ROW_BITS) - 1
                    if _are_equal(text, start, size, out, offsets[u(found)], offsets[u(found + 1)]):
                        row = int(found)
                        break
                slot = (slot + u(1)) & mask
            if row == count:
                if 4 * count >= 3 * len(slots):
                    return _FULL
                for step in range(0, size, 8):
                    store8(out, offsets[u(row)] + step, first_eight(text, start + step, size - step))
                count += 1
                slots[slot], offsets[u(count)] = tag << _ROW_BITS | u(count), offsets[u(row)] + size
            rows[u(word)] = row
    return count


@inlined
def _are_equal(text: ndarray, start: int, size: int, out: ndarray, other: int, end: int) -> bool:
    if end - other != size:
        return False
    differences = u(0)
    for step in range(0, size, 8):
        differences |= first_eight(text, start + step, size - step) ^ first_eight(out, other + step, size - step)
    return differences == u(0)
