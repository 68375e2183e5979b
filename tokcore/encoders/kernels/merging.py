"""Byte-pair encoding itself: merges the pair with the lowest rank, the leftmost first, until none is left."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, least_of_64, lowest_bit, prefetch, u
from tokcore.core.ragged import Ragged
from tokcore.encoders.hf_json import Json
from tokcore.encoders.kernels import require
from tokcore.encoders.kernels.rows import encode_with

_ID_BITS = 21  # Two ids and a rank fit into one entry of the table.
_NO_MERGE = (1 << _ID_BITS) - 1  # In place of a rank.
_FREE = -1
_MOST_MOVES = 500
_MIXER, _OTHER_MIXER = u(0x9E3779B97F4A7C15), u(0xD6E8FEB86659FD93)
_GONE = -1  # In place of a symbol.
_SHORT, _PLACE_BITS = 63, 6  # Symbols in a word.
_LANES = 48  # Short words that are merged side by side.


class Merges:
    def __init__(self, model: Json) -> None:
        vocab, merges = model["vocab"], model["merges"]
        tokens, numbers = pa.array(list(vocab), pa.string()), np.fromiter(vocab.values(), np.int64, len(vocab))
        require(max(len(merges), numbers.max()) < _NO_MERGE, "over two million tokens")
        if merges and isinstance(merges[0], str):
            pairs = pc.split_pattern(pa.array(merges, pa.string()), " ")
        else:
            pairs = pa.array(merges, pa.list_(pa.string()))
        spelt = pa.concat_arrays([pairs.flatten(), pc.binary_join(pairs, "")])
        found = numbers[pc.index_in(spelt, tokens).to_numpy()]
        self.lefts, self.rights = found[: 2 * len(merges)].reshape(len(merges), 2).T.copy()
        self._results = found[2 * len(merges) :].astype(np.int32)
        self._table = np.full(1 << (5 * len(merges) // 2).bit_length(), _FREE, np.int64)
        while not _insert_all(self.lefts, self.rights, self._table):
            self._table = np.full(2 * len(self._table), _FREE, np.int64)

    def unmerged_neighbours(self, tokens: Ragged, numbers: ndarray) -> ndarray:
        """1 at [a, b] if no merge joins a token that ends in the byte a to one that starts with b."""
        require(np.bincount(numbers).max() == 1, "two tokens with one id")
        first_byte, last_byte = np.zeros((2, numbers.max() + 1), np.uint8)
        first_byte[numbers] = tokens.values.take(tokens.offsets[:-1], mode="clip")
        last_byte[numbers] = tokens.values.take(tokens.offsets[1:] - 1, mode="clip")
        unmerged = np.ones((256, 256), np.uint8)
        unmerged[last_byte[self.lefts], first_byte[self.rights]] = 0
        return unmerged

    def apply(self, symbols: Ragged) -> Ragged:
        """Each row is a word, as the ids that it starts out with. They are overwritten."""
        lengths, tables = symbols.lengths, (self._table, self._results)
        lanes = np.empty(_LANES << _PLACE_BITS, np.int32), np.empty(_LANES << _PLACE_BITS, np.int8)
        short = np.flatnonzero((lengths > 1) & (lengths <= _SHORT))
        _merge_short(symbols.values, symbols.offsets, short, *tables, *lanes, np.empty((_LANES, 4), np.int64))
        room = int(lengths.max(initial=0)) + 1
        links = np.empty(2 * room, np.int64), np.empty(room, np.int32), np.empty(room, np.int32)
        _merge_long(symbols.values, symbols.offsets, np.flatnonzero(lengths > _SHORT), *tables, *links)
        return encode_with(symbols, _close_gaps)


# The table of ranks. A pair is in one of two entries, so that looking it up takes no branch.


@inlined
def _entries_for(table: ndarray, pair: int) -> tuple[int, int]:
    mixed, mask = u(pair) * _MIXER, u(len(table) - 1)
    mixed = (mixed ^ mixed >> u(32)) * _OTHER_MIXER
    return mixed >> u(40) & mask, mixed >> u(16) & mask


@kernel
def _insert_all(lefts: ndarray, rights: ndarray, table: ndarray) -> bool:
    """An entry that is in the way moves to its other place. Of two equal pairs, the later holds."""
    for rank in range(len(lefts)):
        pair = lefts[rank] << _ID_BITS | rights[rank]
        entry, (at, other) = pair << _ID_BITS | rank, _entries_for(table, pair)
        at, moves = other if table[other] >> _ID_BITS == pair else at, 0
        while table[at] != _FREE and table[at] >> _ID_BITS != entry >> _ID_BITS:
            table[at], entry, moves = entry, table[at], moves + 1
            one, other = _entries_for(table, entry >> _ID_BITS)
            at = other if at == one else one
            if moves > _MOST_MOVES:
                return False
        table[at] = entry
    return True


@inlined
def _rank(table: ndarray, left: Any, right: Any) -> Any:
    """The bits of the pair cancel out in its own entry, and make any other larger than every rank."""
    pair = left << _ID_BITS | right
    one, other = _entries_for(table, pair)
    return np.int64(min(u(table[one] ^ pair << _ID_BITS), u(table[other] ^ pair << _ID_BITS), u(_NO_MERGE)))


@inlined
def _ask_for(table: ndarray, left: Any, right: Any) -> None:
    one, other = _entries_for(table, left << _ID_BITS | right)
    prefetch(table, one)
    prefetch(table, other)


@kernel
def _merge_short(
    symbols: ndarray,
    offsets: ndarray,
    words: ndarray,
    table: ndarray,
    results: ndarray,
    priorities: ndarray,
    before: ndarray,
    lanes: ndarray,
) -> None:
    """A merge must wait for the last one's trips to memory. So a round makes one merge in each of many words.

    A lane has its word's first place in `priorities` and `before`, that in `symbols`, a bit for each symbol left,
    and its next merge, or the three places that this has touched.
    """
    none = _NO_MERGE << _PLACE_BITS
    for group in range(0, len(words), _LANES):
        busy = 0
        for word in words[group : group + _LANES]:
            start, size, own = offsets[u(word)], offsets[u(word + 1)] - offsets[u(word)], busy << _PLACE_BITS
            for at in range(1 << _PLACE_BITS):
                priorities[u(own + at)], before[u(own + at)] = none, max(at - 1, 0)
            for at in range(size - 1):
                rank = _rank(table, symbols[u(start + at)], symbols[u(start + at + 1)])
                priorities[u(own + at)] = rank << _PLACE_BITS | at
            lanes[u(busy), 0], lanes[u(busy), 1], lanes[u(busy), 2] = own, start, np.int64((u(1) << u(size)) - u(1))
            busy += 1
        while busy:
            going = 0
            for lane in range(busy):
                own, start, left_over = lanes[u(lane), 0], lanes[u(lane), 1], lanes[u(lane), 2]
                lanes[u(going), 0], lanes[u(going), 1], lanes[u(going), 2] = own, start, left_over
                lanes[u(going), 3] = best = least_of_64(priorities, own)
                prefetch(results, (best >> _PLACE_BITS) * (best < none))
                going += best < none
            busy = going
            for lane in range(busy):
                own, start, left_over, best = lanes[u(lane), 0], lanes[u(lane), 1], lanes[u(lane), 2], lanes[u(lane), 3]
                at, merged = best & _SHORT, results[u(best >> _PLACE_BITS)]
                later = left_over & -2 << at
                gone, rest = lowest_bit(later), later & later - 1
                # At a word's ends a symbol stands for its own neighbour, and what that gives is overwritten.
                left, right = np.int64(before[u(own + at)]), lowest_bit(rest) if rest else at
                symbols[u(start + at)], symbols[u(start + gone)] = merged, _GONE
                before[u(own + (right if rest else gone))], priorities[u(own + gone)] = at, none
                _ask_for(table, symbols[u(start + left)], merged)
                _ask_for(table, merged, symbols[u(start + right)])
                lanes[u(lane), 2], lanes[u(lane), 3] = left_over ^ 1 << gone, right << 16 | at << 8 | left
            for lane in range(busy):
                own, start, places = lanes[u(lane), 0], lanes[u(lane), 1], lanes[u(lane), 3]
                left, at, right = places & 255, places >> 8 & 255, places >> 16
                merged = symbols[u(start + at)]
                with_right = _rank(table, merged, symbols[u(start + right)]) | -np.int64(right == at) & _NO_MERGE
                priorities[u(own + left)] = _rank(table, symbols[u(start + left)], merged) << _PLACE_BITS | left
                priorities[u(own + at)] = with_right << _PLACE_BITS | at


@inlined
def _update(tree: ndarray, node: int, priority: int) -> None:
    tree[u(node)] = priority
    while node > 1:
        priority = min(priority, tree[u(node ^ 1)])
        node >>= 1
        tree[u(node)] = priority


@kernel
def _merge_long(
    symbols: ndarray,
    offsets: ndarray,
    words: ndarray,
    table: ndarray,
    results: ndarray,
    tree: ndarray,
    before: ndarray,
    after: ndarray,
) -> None:
    """A word is a linked list. Each node of `tree` has the best merge below it, so a word takes n log n steps."""
    none = _NO_MERGE << 32
    for word in words:
        start, size = offsets[word], offsets[word + 1] - offsets[word]
        for at in range(size):
            before[at], after[at], tree[u(size + at)] = at - 1, at + 1, none
            if at + 1 < size:
                tree[u(size + at)] = _rank(table, symbols[u(start + at)], symbols[u(start + at + 1)]) << 32 | at
        for node in range(size - 1, 0, -1):
            tree[u(node)] = min(tree[u(2 * node)], tree[u(2 * node + 1)])
        while tree[1] < none:
            at, merged = tree[1] & 0xFFFFFFFF, results[u(tree[1] >> 32)]
            left, gone = np.int64(before[u(at)]), np.int64(after[u(at)])
            right = np.int64(after[u(gone)])
            symbols[u(start + at)], symbols[u(start + gone)] = merged, _GONE
            after[u(at)], before[u(right)] = right, at
            with_right = _rank(table, merged, symbols[u(start + right)]) if right < size else _NO_MERGE
            if left >= 0:
                _update(tree, size + left, _rank(table, symbols[u(start + left)], merged) << 32 | left)
            _update(tree, size + gone, none)
            _update(tree, size + at, with_right << 32 | at)


@kernel
def _close_gaps(symbols: ndarray, offsets: ndarray, ids: ndarray, places: ndarray) -> None:
    count = 0
    for word in range(len(offsets) - 1):
        for at in range(offsets[word], offsets[word + 1]):
            ids[u(count)] = symbols[u(at)]
            count += symbols[u(at)] != _GONE
        places[word + 1] = count
