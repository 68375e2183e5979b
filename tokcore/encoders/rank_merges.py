"""Finds the list of merges with which ordinary BPE gives the ids of tiktoken, which has only ranked tokens.

tiktoken merges the neighbours whose joined bytes have the lowest rank. Wherever a token comes about, nothing has
crossed its edges, so its bytes have merged just as they do alone. Thus only one pair ever makes it: the last to be left
when the token itself is encoded. That pair gets the token's rank.
"""

import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.encoders.kernels.trie import ROOT, build_trie, longest_match

_NO_TOKEN = 1 << 40


def last_pairs(tokens: list[bytes]) -> ndarray:
    """The two halves of each token that merging reaches, as places in `tokens`, which is in the order of rank."""
    spelt = Ragged.from_bytes(pa.array(tokens, pa.large_binary()))
    edges, joined = np.empty((2, int(spelt.lengths.max()) + 1), np.int64)
    halves = np.empty((len(tokens), 2), np.int64)
    count = _merge_each(spelt.values, spelt.offsets, build_trie(spelt, np.arange(len(tokens))), edges, joined, halves)
    return halves[:count]


@inlined
def _rank(trie: ndarray, text: ndarray, start: int, stop: int) -> int:
    rank, end = longest_match(trie, np.int64(ROOT), text, start, stop)
    return rank if end == stop else _NO_TOKEN


@kernel
def _merge_each(
    text: ndarray, offsets: ndarray, trie: ndarray, edges: ndarray, joined: ndarray, halves: ndarray
) -> int:
    """Part i of a token lies between `edges[i]` and the next. `joined[i]` is its rank together with the next part."""
    count = 0
    for token in range(len(offsets) - 1):
        start, parts = offsets[token], offsets[token + 1] - offsets[token]
        for at in range(parts + 1):
            edges[at] = start + at
            joined[at] = _rank(trie, text, start + at, start + at + 2) if at + 1 < parts else _NO_TOKEN
        while parts > 2:
            best = 0
            for at in range(parts - 1):
                best = at if joined[u(at)] < joined[u(best)] else best
            if joined[best] == _NO_TOKEN:
                break
            for at in range(best + 1, parts):
                edges[u(at)], joined[u(at)] = edges[u(at + 1)], joined[u(at + 1)]
            parts -= 1
            for at in range(max(best - 1, 0), min(best + 1, parts - 1)):
                joined[at] = _rank(trie, text, edges[at], edges[at + 2])
        if parts == 2:
            for side in range(2):
                halves[count, side] = _rank(trie, text, edges[side], edges[side + 1])
            count += 1
    return count
