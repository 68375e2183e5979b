"""Learns BPE's merges from a table of counted words, exactly as tokenizers' BpeTrainer does.

The words lie end to end, with a gap around each. A token's id stands at its first place and at its last, so both of its
neighbours are one step away. All the places of a pair arise in the merge that makes its newer token. So each pair gets
one list of places, its count only falls from then on, and no pair is ever looked up by a hash.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel
from tokcore.core.ragged import Ragged

_BYTES = 256
_NONE = -1
_LEFT, _RIGHT, _START, _END = range(4)  # Of a pair: its tokens, and its part of `places`.
_NOW, _QUEUED = range(2)  # A pair's count, and the count by which the heap has it.


class _State(NamedTuple):
    tokens: ndarray  # This and the next two are by place.
    word_at: ndarray
    pair_at: ndarray  # The pair that starts there.
    weights: ndarray  # By word.
    pairs: ndarray  # This and the next are by pair.
    counts: ndarray
    places: ndarray
    heap: ndarray
    lengths: ndarray  # This and the next are by token.
    newest: ndarray  # The last pair that was made with the token on the left, and on the right.


def learn_merges(words: Ragged, counts: ndarray, most: int) -> ndarray:
    """`words` are rows of ids under 256. Merge i gives the id 256 + i. There are fewer if the pairs run out.

    The commonest pair goes first, and of equally common ones that with the lowest ids.
    """
    tokens = np.insert(words.values.astype(np.int32), words.offsets, _NONE)
    # Each joining of two tokens takes one away, and starts at most two pairs.
    joinings = len(words.values) - len(words)
    most, room = min(most, joinings), _BYTES**2 + 2 * joinings
    state = _State(
        tokens=tokens,
        word_at=np.repeat(np.arange(len(words), dtype=np.int32), words.lengths + 1),
        pair_at=np.full(len(tokens), _NONE, np.int32),
        weights=np.array(counts, np.int64),
        pairs=np.zeros((room, 4), np.int32),  # The system gives memory only for the part that gets used.
        counts=np.zeros((room, 2), np.int64),
        places=np.empty(3 * joinings, np.int32),
        heap=np.empty(room, np.int32),
        lengths=np.ones(_BYTES + most, np.int32),
        newest=np.zeros((_BYTES + most, 2), np.int32),
    )
    merges = np.empty((most, 2), np.int32)
    return merges[: _learn(state, merges)]


@kernel
def _learn(state: _State, merges: ndarray) -> int:
    tokens, pairs, counts, heap = state.tokens, state.pairs, state.counts, state.heap
    for at in range(len(tokens) - 1):
        if tokens[at] != _NONE and tokens[at + 1] != _NONE:
            _count(state, at, tokens[at] * _BYTES + tokens[at + 1], tokens[at], tokens[at + 1])
    known = _BYTES**2
    listed, queued = _enqueue(state, 0, known, 0, 0)
    for at in range(len(tokens)):
        _list(state, at)
    made = 0
    while made < len(merges) and queued:
        best = heap[0]
        is_current = counts[best, _NOW] == counts[best, _QUEUED]
        if is_current or not counts[best, _NOW]:
            queued -= 1
            heap[0] = heap[queued]
        counts[best, _QUEUED] = counts[best, _NOW]
        _sink(state, queued)
        if is_current:
            merges[made, 0], merges[made, 1] = pairs[best, _LEFT], pairs[best, _RIGHT]
            new, first = _BYTES + made, known
            joined = state.places[pairs[best, _START] : _join(state, best, new)]
            known = _count_around(state, joined, new, first)
            listed, queued = _enqueue(state, first, known, listed, queued)
            for at in joined:
                if tokens[at - 1] != _NONE and tokens[at - 1] != new:
                    _list(state, at - state.lengths[tokens[at - 1]])
                _list(state, at)
            made += 1
    return made


@inlined
def _join(state: _State, pair: int, new: int) -> int:
    """Puts the new token wherever the pair still is, from left to right, and keeps those places. Gives their end."""
    tokens, lengths, about = state.tokens, state.lengths, state.pairs[pair]
    lengths[new] = lengths[about[_LEFT]] + lengths[about[_RIGHT]]
    end = about[_START]
    for at in state.places[about[_START] : about[_END]]:
        if state.pair_at[at] == pair:
            weight = state.weights[state.word_at[at]]
            if tokens[at - 1] != _NONE:
                _uncount(state, at - lengths[tokens[at - 1]], weight)
            _uncount(state, at, weight)
            _uncount(state, at + lengths[about[_LEFT]], weight)
            tokens[at] = tokens[at + lengths[new] - 1] = new
            state.places[end] = at
            end += 1
    return end


@inlined
def _count_around(state: _State, joined: ndarray, new: int, first: int) -> int:
    """Counts the new token's pairs, which are numbered from `first`. Gives the next free number."""
    tokens, newest, known = state.tokens, state.newest, first
    for at in joined:
        before, after = tokens[at - 1], tokens[at + state.lengths[new]]
        if before != _NONE and before != new:  # Two new tokens are counted from the left one.
            if newest[before, _LEFT] < first:
                newest[before, _LEFT], known = known, known + 1
            _count(state, at - state.lengths[before], newest[before, _LEFT], before, new)
        if after != _NONE:
            if newest[after, _RIGHT] < first:
                newest[after, _RIGHT], known = known, known + 1
            _count(state, at, newest[after, _RIGHT], new, after)
    return known


@inlined
def _count(state: _State, at: int, pair: int, left: int, right: int) -> None:
    state.pair_at[at], state.pairs[pair, _LEFT], state.pairs[pair, _RIGHT] = pair, left, right
    state.pairs[pair, _END] += 1
    state.counts[pair, _NOW] += state.weights[state.word_at[at]]


@inlined
def _uncount(state: _State, at: int, weight: int) -> None:
    if state.pair_at[at] != _NONE:
        state.counts[state.pair_at[at], _NOW] -= weight
        state.pair_at[at] = _NONE


@inlined
def _list(state: _State, at: int) -> None:
    pair = state.pair_at[at]
    if pair != _NONE:
        state.places[state.pairs[pair, _END]] = at
        state.pairs[pair, _END] += 1


@inlined
def _enqueue(state: _State, first: int, stop: int, listed: int, queued: int) -> tuple[int, int]:
    """Gives freshly counted pairs room for their places, and adds them to the heap. Gives the new size of both."""
    pairs, heap = state.pairs, state.heap
    for pair in range(first, stop):
        size = pairs[pair, _END]
        if size:
            pairs[pair, _START] = pairs[pair, _END] = listed
            state.counts[pair, _QUEUED] = state.counts[pair, _NOW]
            node, listed, queued = queued, listed + size, queued + 1
            while node and _precedes(state, pair, heap[(node - 1) // 2]):
                heap[node], node = heap[(node - 1) // 2], (node - 1) // 2
            heap[node] = pair
    return listed, queued


@inlined
def _sink(state: _State, queued: int) -> None:
    heap, node, pair = state.heap, 0, state.heap[0]
    while 2 * node + 1 < queued:
        child = 2 * node + 1
        if child + 1 < queued and _precedes(state, heap[child + 1], heap[child]):
            child += 1
        if not _precedes(state, heap[child], pair):
            break
        heap[node], node = heap[child], child
    heap[node] = pair


@inlined
def _precedes(state: _State, one: int, other: int) -> bool:
    pairs, counts = state.pairs, state.counts
    if counts[one, _QUEUED] != counts[other, _QUEUED]:
        return counts[one, _QUEUED] > counts[other, _QUEUED]
    return (pairs[one, _LEFT], pairs[one, _RIGHT]) < (pairs[other, _LEFT], pairs[other, _RIGHT])
