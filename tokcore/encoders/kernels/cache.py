"""Remembers the ids of recent words, in a fixed amount of memory.

A slot is four 64-bit numbers, and two slots share a bucket, the more recently used one first.

    a short word with up to five ids     its bytes and its length | the ids in three bytes each, and their count
    a short word with more ids           its bytes and its length | a place in the ring, the count, and _IN_RING
    a long word                          its hash and its length  | the same. In the ring, its bytes follow its ids.

The ring is written round and round. Places only grow, so a place tells whether it has been overwritten.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, load8, load64, prefetch, store8, store64, store_five, u
from tokcore.core.ragged import Ragged
from tokcore.encoders import long_texts
from tokcore.encoders.kernels.rows import WordBounds, in_windows, splice
from tokcore.encoders.kernels.tally import distinct, first_eight

ID_BITS = 24
_SHORT, _LONGEST = 15, 255  # Bytes in a word.
_INLINE = 5  # Ids in a slot.
_TOP_BYTE, _IN_RING = u(56), u(0xFF << 56)
_SLOT, _BUCKET = 4, 8
_GROUP = 64  # Words whose buckets are fetched from memory together.
_AHEAD = 8  # Words, likewise, when storing.
_MIXER, _OTHER_MIXER = u(0x9E3779B97F4A7C15), u(0xD6E8FEB86659FD93)
# For each length, the bits of a word's first and second eight bytes that are its own.
_MASKS = np.array([[255] * size + [0] * (16 - size) for size in range(_SHORT + 1)], np.uint8).view(np.uint64)
_FIRST_MASKS, _SECOND_MASKS = _MASKS.T.copy()
_MISSED = -1
_MOST_GROWTH = 4  # A span that the normalizer makes longer than this many times is not cached.


class WordCache:
    """For one thread at a time. It takes `2 ** bits` times 96 bytes."""

    def __init__(self, bits: int, most_ids_a_byte: int = 1) -> None:
        memory = np.zeros((_BUCKET << bits) + _BUCKET, np.uint64)
        skipped = -memory.ctypes.data % 64 // 8  # So that a bucket is one line of the processor's cache.
        self._slots = memory[skipped : skipped + (_BUCKET << bits)]
        self._ring = np.zeros(8 << bits, np.int32)
        self._head, self._growth = 0, most_ids_a_byte

    def encode(self, words: WordBounds, compute: Callable[[Ragged], Ragged]) -> Ragged:
        """The ids of each row. `compute` gives those of the words that are not remembered, as a row for each."""
        text, edges, firsts = words
        if len(text) <= long_texts.HUGE_TEXT:
            return self._encode(words, compute)

        def window(start: int, stop: int, own_firsts: ndarray) -> Ragged:
            own = WordBounds(text[edges[start] : edges[stop]], edges[start : stop + 1] - edges[start], own_firsts)
            return self._encode(own, compute)

        cuts = np.searchsorted(edges, np.arange(0, len(text), long_texts.WINDOW_BYTES, dtype=edges.dtype)).tolist()
        return in_windows(firsts, pairwise(sorted({*cuts, len(edges) - 1})), window)

    def _encode(self, words: WordBounds, compute: Callable[[Ragged], Ragged]) -> Ragged:
        text, edges, firsts = words
        ids = np.empty(len(text) * self._growth + 16, np.int32)
        places, missed = np.empty(len(firsts), np.int64), np.empty((2, len(edges)), np.int64)
        keys = np.empty(3 * _GROUP, np.uint64)
        count = _look_up(text, edges, firsts, self._slots, self._ring, self._head, keys, ids, places, *missed)
        known, (numbers, gaps) = Ragged(ids[: places[-1]], places), missed[:, :count]
        if not count:
            return Ragged(known.values.copy(), known.offsets)
        new, chosen = distinct(text, edges[numbers], edges[numbers + 1])
        found = compute(new)
        self._head = _store(
            new.values, new.offsets, found.values, found.offsets, self._growth, self._slots, self._ring, self._head
        )
        return splice(known, gaps, gaps, np.searchsorted(numbers, firsts), found, chosen)


class Caches(NamedTuple):
    """Those of one thread."""

    words: WordCache
    spans: WordCache  # For the normalizer.

    @classmethod
    def of_size(cls, bits: int) -> "Caches":
        return cls(WordCache(bits), WordCache(bits - 3, _MOST_GROWTH))


@inlined
def _key(text: ndarray, start: int, size: int) -> tuple[int, int]:
    if size <= _SHORT and start + 16 <= len(text):
        first, second = load8(text, start) & _FIRST_MASKS[u(size)], load8(text, start + 8) & _SECOND_MASKS[u(size)]
    elif size <= _SHORT:
        first, second = first_eight(text, start, size), first_eight(text, start + 8, max(size - 8, 0))
    elif size <= _LONGEST:
        first, second = load8(text, start) * _MIXER, load8(text, start + size - 8) >> u(8)
        first ^= first >> u(29) ^ load8(text, start + 8)
        for at in range(start + 16, start + size - 7, 8):
            first *= _MIXER
            first ^= first >> u(29) ^ load8(text, at)
    else:
        return u(1), u(0)  # No slot has this key.
    return first, second | u(size) << _TOP_BYTE


@inlined
def _bucket(slots: ndarray, first: int, second: int) -> int:
    return (first * _MIXER + (first >> u(32) ^ second ^ second >> u(32)) * _OTHER_MIXER) >> u(39) & u(
        len(slots) - _BUCKET
    )


@kernel
def _look_up(
    text: ndarray,
    edges: ndarray,
    firsts: ndarray,
    slots: ndarray,
    ring: ndarray,
    head: int,
    keys: ndarray,
    ids: ndarray,
    places: ndarray,
    missed: ndarray,
    gaps: ndarray,
) -> int:
    """Writes the ids of the known words and each row's place among them, and the other words' numbers and places."""
    size = misses = row = 0
    words = len(edges) - 1
    for group in range(0, words, _GROUP):
        members = min(_GROUP, words - group)
        for member in range(members):
            start = np.int64(edges[u(group + member)])
            first, second = _key(text, start, edges[u(group + member + 1)] - start)
            slot = _bucket(slots, first, second)
            prefetch(slots, slot)
            keys[u(member)], keys[u(member + _GROUP)], keys[u(member + 2 * _GROUP)] = first, second, slot
        member = 0
        while member < members:
            while firsts[u(row)] == group + member:
                places[u(row)], row = size, row + 1
            stop = min(members, firsts[u(row)] - group)
            member, size = _copy_plain(slots, keys, member, stop, ids, size)
            if member == stop:
                continue
            word, count = group + member, np.int64(_MISSED)
            first, second, slot = keys[u(member)], keys[u(member + _GROUP)], keys[u(member + 2 * _GROUP)]
            if not _holds(slots, slot, first, second) and _promote(slots, slot, first, second):
                continue
            if _holds(slots, slot, first, second):
                place, count = np.int64(slots[slot + u(2)]), np.int64(slots[slot + u(3)] ^ _IN_RING)
                start, end = np.int64(edges[u(word)]), np.int64(edges[u(word + 1)])
                count = _read_ring(ring, head, place, count, text, start, end, ids, size)
            missed[u(misses)], gaps[u(misses)] = word, size
            member, misses, size = member + 1, misses + (count == _MISSED), size + max(count, 0)
    for later in range(row, len(firsts)):
        places[later] = size
    return misses


@inlined
def _copy_plain(slots: ndarray, keys: ndarray, member: int, stop: int, ids: ndarray, size: int) -> tuple[int, int]:
    """Goes on for as long as a bucket's first slot has the word and its ids."""
    while member < stop:
        slot = keys[u(member + 2 * _GROUP)]
        high = slots[slot + u(3)]
        if not _holds(slots, slot, keys[u(member)], keys[u(member + _GROUP)]) or high >= _IN_RING:
            break
        store_five(ids, size, slots[slot + u(2)], high)
        member, size = member + 1, size + np.int64(high >> _TOP_BYTE)  # type: ignore[assignment]
    return member, size


@inlined
def _holds(slots: ndarray, slot: int, first: int, second: int) -> bool:
    return (slots[slot] ^ first) | (slots[slot + u(1)] ^ second) == u(0)


@inlined
def _promote(slots: ndarray, slot: int, first: int, second: int) -> bool:
    """Swaps a bucket's slots if the second has the key."""
    if not _holds(slots, slot + u(_SLOT), first, second):
        return False
    for step in range(_SLOT):
        at = slot + u(step)
        slots[at], slots[at + u(_SLOT)] = slots[at + u(_SLOT)], slots[at]
    return True


@inlined
def _read_ring(
    ring: ndarray, head: int, place: int, count: int, text: ndarray, start: int, stop: int, ids: ndarray, size: int
) -> int:
    if head - place > len(ring):
        return _MISSED
    place &= len(ring) - 1
    if stop - start > _SHORT:
        for step in range((stop - start + 7) // 8):
            if load8(ring, place + count + 2 * step) != load8(text, min(start + 8 * step, stop - 8)):
                return _MISSED
    for step in range(0, count, 16):
        store64(ids, size + step, load64(ring, place + step))
    return count


@kernel
def _store(
    text: ndarray,
    offsets: ndarray,
    ids: ndarray,
    places: ndarray,
    growth: int,
    slots: ndarray,
    ring: ndarray,
    head: int,
) -> int:
    for word in range(len(offsets) - 1):
        start, stop, place = offsets[word], offsets[word + 1], places[word]
        size, count = stop - start, places[word + 1] - place
        later = word + _AHEAD
        if later < len(offsets) - 1:
            first, second = _key(text, offsets[later], offsets[later + 1] - offsets[later])
            prefetch(slots, _bucket(slots, first, second))
        eights = (size + 7) // 8 if size > _SHORT else 0
        room = count + 2 * eights
        if size > _LONGEST or count > size * growth or room > len(ring):
            continue
        first, second = _key(text, start, size)
        slot = _bucket(slots, first, second)
        if not _holds(slots, slot, first, second):
            for step in range(_SLOT):
                slots[slot + u(_SLOT + step)] = slots[slot + u(step)]
        if size <= _SHORT and count <= _INLINE:
            low = high = u(0)
            for step in range(count - 1, -1, -1):
                low, high = low << u(ID_BITS) | u(ids[u(place + step)]), high << u(ID_BITS) | low >> u(64 - ID_BITS)
            high |= u(count) << _TOP_BYTE
        else:
            if (head & len(ring) - 1) + room > len(ring):
                head += len(ring) - (head & len(ring) - 1)
            low, high, at = u(head), u(count) | _IN_RING, head & len(ring) - 1
            for step in range(count):
                ring[u(at + step)] = ids[u(place + step)]
            for step in range(eights):
                store8(ring, at + count + 2 * step, load8(text, min(start + 8 * step, stop - 8)))
            head += room
        slots[slot], slots[slot + u(1)], slots[slot + u(2)], slots[slot + u(3)] = first, second, low, high
    return head
