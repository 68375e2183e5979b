"""Cuts records at their added tokens. All later stages take each part for a text of its own, as the reference does."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, load8, store8, u
from tokcore.core.ragged import Ragged
from tokcore.encoders.kernels.rows import from_strings, splice
from tokcore.encoders.kernels.trie import NOTHING, ROOT, build_trie, longest_match

# In place of a token's id:
AS_TEXT = -2  # A special token that is not parsed. It still hides the tokens that overlap it.
HAND_OVER = -3  # The record goes to the reference.


class Parts(NamedTuple):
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
        return np.unique(np.searchsorted(self.firsts, np.flatnonzero(self.tokens == HAND_OVER), "right") - 1)


class AddedTokenFinder:
    """Finds the leftmost token, and of those the longest."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._is_needed = any(number != AS_TEXT for number in ids.values())
        self._trie = build_trie(from_strings(list(ids)), np.fromiter(ids.values(), np.int32))
        self._may_start = np.zeros((256, 256), bool)  # By a token's first two bytes.
        for token in ids:
            self._may_start[tuple(token.encode()[:2])] = True

    def split(self, parts: Parts) -> Parts:
        if not self._is_needed:
            return parts
        text, room = parts.texts.values, len(parts.texts.values) + len(parts.texts) + 1
        out, offsets, tokens = np.empty_like(text), np.empty(room, np.int64), np.empty(room, np.int32)
        firsts, offsets[0] = np.zeros(len(parts.texts) + 1, np.int64), 0
        _split(text, parts.texts.offsets, self._trie, self._may_start.reshape(-1), out, offsets, tokens, firsts)
        count = firsts[-1]
        tokens[firsts[1:] - 1] = parts.tokens
        return Parts(Ragged(out[: offsets[count]], offsets[: count + 1]), tokens[:count], firsts[parts.firsts])


@inlined
def _any_of_eight(may_start: ndarray, text: ndarray, at: int) -> bool:
    found = False
    for step in range(8):
        found |= may_start[u(text[u(at + step)] << 8 | text[u(at + step + 1)])]
    return found


@kernel
def _split(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    may_start: ndarray,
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
            while at + 8 < stop and not _any_of_eight(may_start, text, at):
                store8(out, size, load8(text, at))
                at, size = at + 8, size + 8
            while at + 1 < stop and not may_start[u(text[u(at)] << 8 | text[u(at + 1)])]:
                out[u(size)] = text[u(at)]
                at, size = at + 1, size + 1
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
