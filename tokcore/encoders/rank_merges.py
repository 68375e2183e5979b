"""Finds the list of merges with which ordinary BPE gives the ids of tiktoken, which has only ranked tokens.

tiktoken merges the neighbours whose joined bytes have the lowest rank. Wherever a token comes about, nothing has
crossed its edges, so its bytes have merged just as they do alone. Thus only one pair ever makes it: the last to be left
when the token itself is encoded. That pair gets the token's rank.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from tokcore.core.ragged import Ragged, join_rows, offsets_of, places_in_rows

_STALE = -1


def last_pairs(tokens: list[bytes]) -> ndarray:
    """The two halves of each token that merging reaches, as places in `tokens`, which is in the order of rank."""
    spelt, none = pa.array(tokens, pa.large_binary()), len(tokens)
    pairs, results = _all_pairs(spelt)
    rows, singles = Ragged.from_bytes(spelt), pa.array([bytes([byte]) for byte in range(256)], spelt.type)
    # All the tokens are encoded at once, one merge a round. Each is followed by `none`, which merges with nothing.
    rows = Ragged(pc.index_in(singles, spelt).to_numpy()[rows.values], rows.offsets)
    rows = join_rows([rows, np.array([none], np.int32)])
    parts, sizes = rows.values.astype(np.int64), rows.lengths
    joined, halves = np.full(len(parts), _STALE), np.full((none, 2), none)
    while len(sizes):
        stale = np.flatnonzero(joined == _STALE)
        wanted = parts[stale] << 32 | parts.take(stale + 1, mode="wrap")
        order = np.argsort(wanted)  # A search in order stays in the processor's cache.
        wanted, stale = wanted[order], stale[order]
        found = np.searchsorted(pairs, wanted)
        joined[stale] = np.where(pairs[found] == wanted, results[found], none)
        best = np.minimum.reduceat(joined << 32 | np.arange(len(parts)), offsets_of(sizes)[:-1])
        at, merges = best & 0xFFFFFFFF, best >> 32 != none
        last, goes_on = at[merges & (sizes == 3)], merges & (sizes > 3)
        halves[joined[last]] = np.column_stack([parts[last], parts[last + 1]])
        at, kept = at[goes_on], np.repeat(goes_on, sizes)
        parts[at], kept[at + 1] = joined[at], False
        joined[at] = joined[at - 1] = _STALE
        parts, joined, sizes = parts[kept], joined[kept], sizes[goes_on] - 1
    return halves[halves[:, 0] != none]


def _all_pairs(tokens: pa.Array) -> tuple[ndarray, ndarray]:
    """Every two tokens that spell a third, as one number, in order and ending in the highest. Then those thirds."""
    cuts = Ragged.from_bytes(tokens).lengths - 1
    wholes = np.repeat(np.arange(len(tokens)), cuts)
    copies = Ragged.from_bytes(tokens.take(wholes))
    edges = np.repeat(copies.offsets, 2)[:-1]
    edges[1::2] += places_in_rows(cuts) + 1
    halves = pc.index_in(Ragged(copies.values, edges).to_bytes(), tokens).fill_null(-1).to_numpy().astype(np.int64)
    pairs = halves[::2] << 32 | halves[1::2]
    whole = np.flatnonzero(pairs >= 0)
    order = whole[np.argsort(pairs[whole])]
    return np.append(pairs[order], np.iinfo(np.int64).max), np.append(wholes[order], len(tokens))
