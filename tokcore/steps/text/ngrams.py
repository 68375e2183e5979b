"""Measures how much of a text its repeated runs of words take up.

Hashes only find candidates, whose bytes are then compared, so no result depends on them. Their base is random, so that
no text can be written to collide and slow the search.
"""

import secrets

import numpy as np
from numpy import ndarray as Array

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import offsets_of
from tokcore.steps.text.spans import Spans

_BITS = 31
_PRIME = 2**_BITS - 1
_SLOTS_A_WORD = 8  # A sparse table seldom makes a search go on, which the processor could not foresee.
_MOST_SPARE_SLOTS = 1 << 20
_HEAPS = 256
_STRETCH = 32  # So many bytes are added up before the sum is reduced.


class NGrams:
    """It is quickest to ask for n in rising order, since the hashes for one n are made from those for the last."""

    def __init__(self, words: Spans) -> None:
        self._offsets, self._base = words.offsets, 2 + secrets.randbelow(_PRIME - 2)
        # Word i is data[edges[i]:edges[i + 1]], so an n-gram without its spaces is one stretch of bytes.
        self._edges = offsets_of(words.ends - words.starts)
        self._data = np.empty(self._edges[-1], np.uint8)
        self._hashes, self._shifts = np.empty((2, len(words.starts)), np.uint32)
        powers = np.array([pow(self._base, n, _PRIME) for n in range(_STRETCH + 1)], np.int64)
        _pack(words.texts.data, words.starts, self._edges, powers, self._data, self._hashes, self._shifts)
        counts = words.counts
        wanted = np.minimum(_SLOTS_A_WORD * counts, 3 * counts // 2 + _MOST_SPARE_SLOTS)
        self._masks = (1 << np.frexp(wanted)[1].astype(np.int64)) - 1  # Each text uses a power of two of the slots.
        self._n, self._spaced, self._grams = 0, True, self._hashes

    def commonest(self, n: int, harmless: Array) -> Array:
        """For each text, its commonest n-gram's characters, with spaces, times its count. The first seen wins ties.

        It may be 0 where it is sure to be less than `harmless`.
        """
        found, counts = np.zeros(len(self._masks), np.int64), np.zeros(len(self._hashes), np.int32)
        heaps = np.empty(_HEAPS, np.int64)
        _commonest(self._search(n, spaced=True), self._offsets, self._masks, n, harmless, heaps, counts, found)
        return found

    def repeated(self, n: int) -> Array:
        """For each text, the characters, without spaces, of n-grams that came before. None counts twice."""
        found = np.zeros(len(self._masks), np.int64)
        _repeated(self._search(n, spaced=False), self._offsets, self._masks, n, found)
        return found

    def _search(self, n: int, spaced: bool) -> tuple[Array, ...]:
        """A slot of the table holds the number of an n-gram's first word. That of an earlier text counts as empty."""
        if not 0 < self._n <= n or spaced != self._spaced:
            self._n, self._spaced, self._grams = 1, spaced, self._hashes.copy()
        for last in range(self._n, n):
            # A shift by the next word's length gives the hash of the bare bytes. One more tells "a bc" from "ab c".
            _extend(self._grams, self._hashes[last:], self._shifts[last:], self._base if spaced else 1)
        self._n = n
        return self._data, self._edges, self._grams, np.full(self._masks.max(initial=0) + 1, -1, np.int32)


@inlined
def _reduced(number: int) -> np.uint32:
    """The remainder by the prime, of a number below its square."""
    folded = np.uint32((u(number) & u(_PRIME)) + (u(number) >> u(_BITS)))
    return min(folded, np.uint32(folded - np.uint32(_PRIME)))  # The difference wraps around if it would be negative.


@kernel
def _pack(text: Array, starts: Array, edges: Array, powers: Array, data: Array, hashes: Array, shifts: Array) -> None:
    """A word's hash is its bytes read as the digits of a number. Its shift is the base to the power of its size."""
    for word in range(len(starts)):
        value, shift, at, apart = np.uint32(0), np.uint32(1), edges[word], starts[word] - edges[word]
        while at < edges[word + 1]:
            left = min(edges[word + 1] - at, _STRETCH)
            total, shift = 0, _reduced(shift * powers[u(left)])
            value = _reduced(value * powers[u(left)])
            while left:
                data[u(at)] = byte = text[u(at + apart)]
                at, left = at + 1, left - 1
                total += (byte + 1) * powers[u(left)]
            value = _reduced(total + value)
        hashes[word], shifts[word] = value, shift


@kernel
def _extend(grams: Array, hashes: Array, shifts: Array, gap: int) -> None:
    for at in range(len(hashes)):
        gram = grams[u(at)] if gap == 1 else _reduced(u(grams[u(at)]) * u(np.uint32(gap)))
        grams[u(at)] = _reduced(u(gram) * u(shifts[u(at)]) + u(hashes[u(at)]))


@inlined
def _are_equal(data: Array, edges: Array, one: int, other: int, n: int, first_edge: int) -> bool:
    """Whether the n-grams that start at two words have the same bytes, and the same edges from `first_edge` on."""
    apart = edges[u(other)] - edges[u(one)]
    while first_edge <= n and edges[u(other + first_edge)] - edges[u(one + first_edge)] == apart:
        first_edge += 1
    at, end = edges[u(one)], edges[u(one + n)]
    while first_edge > n and at < end and data[u(at)] == data[u(at + apart)]:
        at += 1
    return at == end


@inlined
def _first_like(search: tuple[Array, ...], first: int, mask: int, word: int, n: int, first_edge: int) -> int:
    """Where the table has seen the n-gram that starts at `word`. If it has not, it remembers it."""
    data, edges, grams, table = search
    slot = grams[u(word)] & mask
    while table[u(slot)] >= first:
        seen = table[u(slot)]
        if grams[u(seen)] == grams[u(word)] and _are_equal(data, edges, seen, word, n, first_edge):
            return seen
        slot = (slot + 1) & mask
    table[u(slot)] = word
    return word


@inlined
def _characters(search: tuple[Array, ...], word: int, n: int) -> int:
    data, edges, count = search[0], search[1], 0
    at = edges[word]
    while at < edges[word + n]:
        count, at = count + (data[u(at)] & 0xC0 != 0x80), at + 1
    return count


@inlined
def _largest_heap(search: tuple[Array, ...], first: int, end: int, n: int, heaps: Array) -> int:
    """Heaps up the n-grams' sizes by their hashes. Equal ones meet, so none takes up more than the largest heap."""
    edges, grams, largest = search[1], search[2], 0
    for heap in range(_HEAPS):
        heaps[heap] = 0
    for word in range(first, end - n + 1):
        heaps[grams[u(word)] & _HEAPS - 1] += edges[u(word + n)] - edges[u(word)] + n - 1
    for heap in range(_HEAPS):
        largest = max(largest, heaps[heap])
    return largest


@kernel
def _commonest(
    search: tuple[Array, ...],
    offsets: Array,
    masks: Array,
    n: int,
    harmless: Array,
    heaps: Array,
    counts: Array,
    found: Array,
) -> None:
    for row in range(len(found)):
        first, end, mask = offsets[row], offsets[row + 1], masks[row]
        if _largest_heap(search, first, end, n, heaps) < harmless[row]:
            continue
        best, most = first, 0
        for word in range(first, end - n + 1):
            seen = _first_like(search, first, mask, word, n, np.int64(1))
            counts[u(seen)] = count = counts[u(seen)] + 1
            if count > most or (count == most and seen < best):
                best, most = seen, count
        if most:
            found[row] = most * (_characters(search, best, n) + n - 1)


@kernel
def _repeated(search: tuple[Array, ...], offsets: Array, masks: Array, n: int, found: Array) -> None:
    for row in range(len(found)):
        first, end, mask = offsets[row], offsets[row + 1], masks[row]
        word = first
        while word + n <= end:
            if _first_like(search, first, mask, word, n, n) == word:
                word += 1
            else:
                found[row] += _characters(search, word, n)
                word += n
