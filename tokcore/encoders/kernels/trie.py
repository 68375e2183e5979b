"""A trie of byte strings, as a double array: a node is a number, and its child for a byte is in row `node ^ byte`.

A row has that child, with the byte beside it, and the value of the string that ends there. No two nodes have the same
number, so the byte tells whether a row is the node's own. The rows of one string mostly lie side by side in memory.
"""

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.encoders.kernels.plan import require

DEAD_END, ROOT = 0, 1  # Nodes.
NOTHING = -1  # In place of a value.
_LINK, _VALUE = 0, 1
_IN_USE, _NODE_SHIFT = 0x100, 9  # A link is its child, this bit, and its byte.
_SEARCHED_ROWS = 384  # How far back a node with several children looks for room.


def build_trie(strings: Ragged, values: ndarray) -> ndarray:
    """Of equal strings, the last one's value holds."""
    order = np.array(pc.sort_indices(strings.to_bytes()).to_numpy(), np.int64)
    starts, stops, values = strings.offsets[order], strings.offsets[order + 1], values[order].astype(np.int32)
    waiting, labels = np.empty((len(order) + 1, 4), np.int64), np.empty(256, np.int64)
    rows = 1 << max(len(order) * 3, 1024).bit_length()
    while True:
        require(rows <= 1 << 31 - _NODE_SHIFT, "a vocabulary this large")
        trie, is_taken = np.zeros((rows, 2), np.int32), np.zeros(rows, bool)
        if used := _insert_all(strings.values, starts, stops, values, waiting, labels, is_taken, trie):
            return trie[:used]
        rows *= 2


@kernel
def _insert_all(
    text: ndarray,
    starts: ndarray,
    stops: ndarray,
    values: ndarray,
    waiting: ndarray,
    labels: ndarray,
    is_taken: ndarray,
    trie: ndarray,
) -> int:
    """The strings are sorted, so those below a node are a range. Gives the rows used, or 0 if there are too few."""
    waiting[0, 0], waiting[0, 1], waiting[0, 2], waiting[0, 3] = NOTHING, 0, len(values), 0
    pending, free, top = 1, 256, 256  # The first 256 rows are the root's.
    while pending:
        pending -= 1
        row, first, last, depth = waiting[pending, 0], waiting[pending, 1], waiting[pending, 2], waiting[pending, 3]
        count = 0
        for string in range(first, last):
            if starts[string] + depth == stops[string]:
                if row != NOTHING:
                    trie[row, _VALUE] = values[string]
                continue
            if count == 0 or labels[count - 1] != text[starts[string] + depth]:
                labels[count] = text[starts[string] + depth]
                waiting[pending + count, 1], waiting[pending + count, 3] = string, depth + 1
                count += 1
            waiting[pending + count - 1, 2] = string + 1
        node = np.int64(ROOT)
        if count and row != NOTHING:
            if top + 512 > len(trie):
                return 0
            place = free if count == 1 else max(free, top - _SEARCHED_ROWS)
            while not _has_room(trie, is_taken, place ^ labels[0], labels, count):
                place += 1
            node, free = place ^ labels[0], place if count == 1 else free
            is_taken[node] = True
            trie[row, _LINK] |= node << _NODE_SHIFT
        for step in range(count):
            waiting[pending + step, 0] = row = node ^ labels[step]
            trie[row, _LINK], trie[row, _VALUE] = _IN_USE | labels[step], NOTHING
            top = max(top, row)
        pending += count
    return (top | 0xFF) + 1


@inlined
def _has_room(trie: ndarray, is_taken: ndarray, node: int, labels: ndarray, count: int) -> bool:
    step = 0
    while step < count and not trie[node ^ labels[step], _LINK]:
        step += 1
    return step == count and not is_taken[node]


@inlined
def child(trie: ndarray, node: int, byte: int) -> tuple[int, int]:
    """The node that `byte` leads to, and the value of the string that ends there. It takes no branch."""
    link, value = trie[u(node ^ byte), _LINK], trie[u(node ^ byte), _VALUE]
    is_foreign = -np.int64(link & (_IN_USE | 0xFF) != _IN_USE | byte)  # All bits or none.
    return link >> _NODE_SHIFT & ~is_foreign, value | is_foreign


@inlined
def longest_match(trie: ndarray, node: int, text: ndarray, start: int, stop: int) -> tuple[int, int]:
    """The value and the end of the longest string below `node` that `text[start:stop]` begins with."""
    found, end, at = np.int64(NOTHING), start, start
    while at < stop and node != DEAD_END:
        node, value = child(trie, node, text[u(at)])
        at += 1
        if value != NOTHING:
            found, end = value, at
    return found, end  # type: ignore[return-value]
