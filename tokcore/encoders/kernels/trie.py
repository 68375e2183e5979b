"""A trie of byte strings, and the search for added tokens with it.

It is a double array: a node is a number, and its child for a byte is in row `node ^ byte`. A row has that child, with
the byte beside it, and the value of the string that ends there. No two nodes have the same number, so the byte tells
whether a row is the node's own. The rows of one string mostly lie side by side in memory.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy import ndarray

from tokcore.core.jit import bits_at, bits_between, inlined, kernel, load64, lowest_bit, store64, u
from tokcore.core.ragged import Ragged
from tokcore.encoders.kernels import require
from tokcore.encoders.kernels.rows import from_strings, splice

DEAD_END, ROOT = 0, 1  # Nodes.
NOTHING = -1  # In place of a value.
_LINK, _VALUE = 0, 1
_IN_USE, _NODE_SHIFT = 0x100, 9  # A link is its child, this bit, and its byte.
_SEARCHED_ROWS = 384  # How far back a node with several children looks for room.

# In place of a token's id:
AS_TEXT = -2  # A special token that is not parsed. It still hides the tokens that overlap it.
HAND_OVER = -3  # The record goes to the reference.


def build_trie(strings: Ragged, values: ndarray) -> ndarray:
    """A trie with a value for each string. Of equal strings, the last one's value holds."""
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


class Parts(NamedTuple):
    """Records cut at their added tokens. Later stages treat each part as a whole text, as the reference does."""

    texts: Ragged
    tokens: ndarray  # The added token after each part, or NOTHING after a record's last.
    firsts: ndarray  # Record r has the parts from firsts[r] up to firsts[r + 1].

    @classmethod
    def whole(cls, records: Ragged) -> "Parts":
        return cls(records, np.full(len(records), NOTHING, np.int32), np.arange(len(records) + 1))

    def joined(self, ids: Ragged) -> Ragged:
        """Each record's ids, from those of the parts."""
        found = np.flatnonzero(self.tokens != NOTHING)
        records = Ragged(ids.values, ids.offsets[self.firsts])
        if not len(found):
            return records
        gaps, tokens = ids.offsets[found + 1], Ragged(self.tokens, np.arange(len(self.tokens) + 1))
        return splice(records, gaps, gaps, np.searchsorted(found, self.firsts), tokens, found)

    def handed_over(self) -> ndarray:
        """The numbers of the records that need the reference."""
        return np.flatnonzero(Ragged(self.tokens, self.firsts).sums(self.tokens == HAND_OVER))


class AddedTokenFinder:
    """Finds the leftmost added token, and of several that start there the longest."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._is_needed = any(number != AS_TEXT for number in ids.values())
        self._trie = build_trie(from_strings(list(ids)), np.fromiter(ids.values(), np.int32))
        # For each byte that a token starts with, the lowest and the highest that follow it.
        starts: dict[int, list[int]] = {}
        for first, *others in map(str.encode, ids):
            starts.setdefault(first, []).extend(others[:1] or (0, 255))
        self._starts = np.array([(first, min(each), max(each)) for first, each in starts.items()], np.int64)

    def split(self, parts: Parts) -> Parts:
        if not self._is_needed:
            return parts
        text, room = parts.texts.values, len(parts.texts.values) + len(parts.texts) + 1
        out, offsets, tokens = np.empty(len(text) + 64, np.uint8), np.empty(room, np.int64), np.empty(room, np.int32)
        firsts, offsets[0] = np.zeros(len(parts.texts) + 1, np.int64), 0
        _split(text, parts.texts.offsets, self._trie, self._starts, out, offsets, tokens, firsts)
        count = firsts[-1]
        tokens[firsts[1:] - 1] = parts.tokens
        return Parts(Ragged(out[: offsets[count]], offsets[: count + 1]), tokens[:count], firsts[parts.firsts])


@inlined
def _copy_plain(text: ndarray, at: int, stop: int, starts: ndarray, out: ndarray, size: int) -> int:
    """Copies up to where a token may start, and gives the number of bytes."""
    done, found = 0, 63
    while found == 63 and at + done < stop:
        window, marks = load64(text, at + done), u(1 << 63)
        store64(out, size + done, window)
        for each in range(len(starts)):
            marks |= bits_at(window, starts[each, 0]) & bits_between(window, starts[each, 1], starts[each, 2]) >> u(1)
        found = lowest_bit(marks)
        done += found
    return min(done, stop - at)


@kernel
def _split(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    starts: ndarray,
    out: ndarray,
    ends: ndarray,
    tokens: ndarray,
    firsts: ndarray,
) -> None:
    size = count = 0
    for row in range(len(offsets) - 1):
        at = hidden_until = offsets[row]
        stop = offsets[row + 1]
        while at < stop:
            plain = _copy_plain(text, at, stop, starts, out, size)
            at, size = at + plain, size + plain
            if at == stop:
                break
            if at >= hidden_until:
                token, hidden_until = longest_match(trie, np.int64(ROOT), text, at, stop)
                if token != NOTHING and token != AS_TEXT:
                    tokens[count], ends[count + 1] = token, size
                    at, count = hidden_until, count + 1
                    continue
            out[u(size)] = text[u(at)]
            at, size = at + 1, size + 1
        count += 1
        ends[count], firsts[row + 1] = size, count
