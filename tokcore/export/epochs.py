"""The orders that an export puts documents in: random ones, and that of epochs.

Each follows from a seed and a document's number alone, so that any worker can compute any part of it.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokcore.core.ragged import offsets_of

COPY_SHIFT = 44  # A copy gets a number of its own, far above any document's.
_KEYS = 2.0**64
_ROUNDS = 6


class Passes(NamedTuple):
    """How often a mix goes through one of its parts, whose documents lie among `records` from the number `first`."""

    first: int
    records: int
    whole: int
    more: float  # The share of its documents that one more pass takes.


class EpochOrder:
    """Orders the copies of each part's documents so that none comes again before all have come once."""

    def __init__(self, passes: Sequence[Passes], first: int, parts: np.ndarray) -> None:
        """`parts` has the part of each document of a piece, which starts at the number `first`."""
        self._firsts, self._records, self._whole, self._more = map(np.array, zip(*passes, strict=True))
        self._first, self._parts = first, parts

    def _unpacked(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each one's part, its number there, and its epoch."""
        epochs, documents = np.divmod(numbers, 1 << COPY_SHIFT)
        parts = self._parts[documents - self._first]
        return parts, documents - self._firsts[parts], epochs

    def shuffled(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Squeezes random keys into their epoch's stretch of the output. Every part still spreads over all of it."""
        parts, _, epochs = self._unpacked(numbers)
        whole, more = self._whole[parts], self._more[parts]
        places = (epochs + keys / _KEYS * np.where(epochs < whole, 1, more)) / (whole + more)
        return (np.minimum(places, np.nextafter(1, 0)) * _KEYS).astype(np.uint64)

    def in_order(self, numbers: np.ndarray) -> np.ndarray:
        """Keys for one part after the other, each an epoch at a time."""
        parts, documents, epochs = self._unpacked(numbers)
        starts = offsets_of(self._records * (self._whole + (self._more > 0)))
        places = starts[parts] + epochs * self._records[parts] + documents
        return places.astype(np.uint64) * ((2**64 - 1) // int(starts[-1]))


def salt_of(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, words)).encode()).digest()[:8])


def random_keys(numbers: np.ndarray, salt: int) -> np.ndarray:
    """Those outputs of SplitMix64 when it starts at `salt`. Different numbers never get the same key."""
    keys = (numbers.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + salt
    keys = (keys ^ keys >> 30) * 0xBF58476D1CE4E5B9
    keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
    return keys ^ keys >> 31


def permuted(ranks: np.ndarray, sizes: np.ndarray, groups: np.ndarray, salt: int) -> np.ndarray:
    """Each rank's place in a random order of its group, which has `sizes` members.

    A Feistel network permutes the next power of four, and is applied again until the result is in range.
    """
    places, limits = ranks.astype(np.uint64), sizes.astype(np.uint64)
    bits = ((np.frexp(sizes)[1] + 1) // 2).astype(np.uint64)
    keys = random_keys(groups, salt)
    outside = np.arange(len(places))
    while len(outside):
        half, key = bits[outside], keys[outside]
        mask = (1 << half) - 1
        left, right = places[outside] >> half, places[outside] & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ random_keys(right * _ROUNDS + turn + key, salt) & mask
        places[outside] = left << half | right
        outside = outside[places[outside] >= limits[outside]]
    return places.astype(np.int64)
