"""Adds up the counts of equal words, several times as fast as Arrow's grouping."""

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, load8, prefetch, store8, u
from tokcore.core.ragged import Ragged

_GROUP = 64  # Words whose slots are fetched from memory together.
_MIXER = u(0x9E3779B97F4A7C15)
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)  # For so many of eight bytes.
_ROW_BITS = u(32)  # A slot has the upper half of a word's hash, and its row plus 1.


def tally(words: Ragged, counts: ndarray) -> tuple[Ragged, ndarray]:
    """Each distinct word once, and the sum of its counts."""
    text = np.concatenate([words.values, np.zeros(8, np.uint8)])  # Words are read and written eight bytes at a time.
    out, offsets, sums = np.empty_like(text), np.zeros(len(words) + 1, np.int64), np.zeros(len(words), np.int64)
    slots, hashes = np.zeros(1 << (3 * len(words) // 2).bit_length(), np.uint64), np.empty(_GROUP, np.uint64)
    rows = _add(text, words.offsets.astype(np.int64), counts.astype(np.int64), slots, hashes, out, offsets, sums)
    return Ragged(out[: offsets[rows]].copy(), offsets[: rows + 1].copy()), sums[:rows].copy()


@inlined
def _eight(text: ndarray, at: int, left: int) -> int:
    return load8(text, at) & _MASKS[u(min(left, 8))]


@kernel
def _add(
    text: ndarray,
    edges: ndarray,
    counts: ndarray,
    slots: ndarray,
    hashes: ndarray,
    out: ndarray,
    offsets: ndarray,
    sums: ndarray,
) -> int:
    rows, mask = 0, u(len(slots) - 1)
    for group in range(0, len(counts), _GROUP):
        stop = min(group + _GROUP, len(counts))
        for word in range(group, stop):
            start, end = edges[u(word)], edges[u(word + 1)]
            mixed = u(end - start)
            for at in range(start, end, 8):
                mixed = (mixed ^ _eight(text, at, end - at)) * _MIXER
                mixed ^= mixed >> u(32)
            hashes[u(word - group)] = mixed
            prefetch(slots, mixed & mask)
        for word in range(group, stop):
            start, size = edges[u(word)], edges[u(word + 1)] - edges[u(word)]
            slot, tag = hashes[u(word - group)] & mask, hashes[u(word - group)] >> _ROW_BITS
            row = rows
            while slots[slot]:
                if slots[slot] >> _ROW_BITS == tag:
                    found = np.int64(slots[slot] ^ tag << _ROW_BITS) - 1
                    if _are_equal(text, start, size, out, offsets[u(found)], offsets[u(found + 1)]):
                        row = int(found)
                        break
                slot = (slot + u(1)) & mask
            if row == rows:
                for step in range(0, size, 8):
                    store8(out, offsets[u(row)] + step, load8(text, start + step))
                rows += 1
                slots[slot], offsets[u(rows)] = tag << _ROW_BITS | u(rows), offsets[u(row)] + size
            sums[u(row)] += counts[u(word)]
    return rows


@inlined
def _are_equal(text: ndarray, start: int, size: int, out: ndarray, other: int, end: int) -> bool:
    if end - other != size:
        return False
    differences = u(0)
    for step in range(0, size, 8):
        differences |= _eight(text, start + step, size - step) ^ _eight(out, other + step, size - step)
    return differences == u(0)
