"""The 64-bit keys that put documents in an order, or sample them.

Each follows from a seed and a document's number alone, so that any worker can compute any part of an order.
"""

import hashlib
from typing import Any

import numpy as np

from tokcore.core.jit import inlined

BASE = 0x9E3779B97F4A7C15  # SplitMix64's step, and the base of an export's polynomial hashes.
_ROUNDS = 6


def keys_in_order(places: np.ndarray, count: int) -> np.ndarray:
    """Spreads places below `count` over all keys, so that the buckets of a sort get equal shares."""
    return places.astype(np.uint64) * ((2**64 - 1) // count)


def salt_of(*words: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, words)).encode()).digest()[:8])


def random_keys(numbers: np.ndarray, salt: int) -> np.ndarray:
    """Those outputs of SplitMix64 when it starts at `salt`. Different numbers never get the same key."""
    return scrambled((numbers.astype(np.uint64) + 1) * BASE + salt)


@inlined
def scrambled(value: Any) -> Any:
    """SplitMix64's last step, after which every bit depends on all the others. For arrays, and in kernels."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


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
