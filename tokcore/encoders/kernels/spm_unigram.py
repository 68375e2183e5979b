"""sentencepiece's own Unigram search, for a text that comes in windows.

The library adds scores in float32 along the whole text, so a tie can depend on all that came before it. It has no way
to begin from a given sum. This does, and rounds as the library does.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from tokcore.core.jit import kernel, u
from tokcore.encoders.kernels.rows import character_at, from_strings
from tokcore.encoders.kernels.trie import DEAD_END, NOTHING, ROOT, build_trie, child
from tokcore.encoders.spm_proto import BYTE, NORMAL, USER_DEFINED

_UNKNOWN_PENALTY = np.float32(10)
_RESTART = np.float32(100_000)  # A sum beyond this is taken off all the paths.
_UNREACHED = -1


class UnigramSearch:
    def __init__(self, model: Any, unknown: int) -> None:
        """`model` is from `parse_model`."""
        spellings = from_strings(
            [each.spelling if each.kind in (NORMAL, USER_DEFINED) else "" for each in model.pieces]
        )
        kinds = np.array([each.kind for each in model.pieces])
        scores = np.array([each.score for each in model.pieces], np.float32)
        self._trie, self._unknown = build_trie(spellings, np.arange(len(spellings))), unknown
        self._scores = np.where(kinds == USER_DEFINED, 0.1 * (spellings.lengths - 1), scores).astype(np.float32)
        self._scores[unknown] = scores[kinds == NORMAL].min() - _UNKNOWN_PENALTY
        self._byte_ids = np.full(256, NOTHING, np.int32)
        for number in np.flatnonzero(kinds == BYTE).tolist():
            self._byte_ids[int(model.pieces[number].spelling[3:5], 16)] = number

    def encode(self, window: bytes, so_far: float) -> tuple[ndarray, float]:
        """The ids of normalized text, and the sum to begin the next window from."""
        text, room = np.frombuffer(window, np.uint8).copy(), len(window) + 1
        best, last, ids = np.empty(room, np.float32), np.full(room, _UNREACHED, np.int64), np.empty(room, np.int32)
        best[0] = so_far
        first = _search(text, self._trie, self._scores, self._unknown, self._byte_ids, best, last, ids)
        return ids[first:].copy(), float(best[-1])


@kernel
def _search(
    text: ndarray,
    trie: ndarray,
    scores: ndarray,
    unknown: int,
    byte_ids: ndarray,
    best: ndarray,
    last: ndarray,
    ids: ndarray,
) -> int:
    """The best path to byte i has the sum `best[i]`, and `last[i]` has its last piece and its start.

    The ids are written from the end of `ids` backwards. Gives the place of the first.
    """
    at = furthest = 0
    while at < len(text):
        if abs(best[u(at)]) > _RESTART:
            offset = best[u(at)]
            for end in range(at, furthest + 1):
                best[end] -= offset
        so_far, (_, width) = best[u(at)], character_at(text, at)
        node, end = np.int64(ROOT), at
        while end < len(text) and (node != DEAD_END or end < at + width):
            node, piece = child(trie, node, text[u(end)])
            end += 1
            if piece == NOTHING and end == at + width:
                piece = unknown
            if piece != NOTHING:
                furthest, score = max(furthest, end), scores[u(piece)] + so_far
                if last[u(end)] == _UNREACHED or score > best[u(end)]:
                    best[u(end)], last[u(end)] = score, piece << 32 | at
        at += width
    first = len(ids)
    while at > 0:
        piece, start = last[u(at)] >> 32, last[u(at)] & 0xFFFFFFFF
        if piece == unknown and byte_ids[0] != NOTHING:
            for step in range(1, at - start + 1):
                ids[first - step] = byte_ids[text[at - step]]
            first -= at - start
        elif piece != unknown or first == len(ids) or ids[first] != unknown:
            first -= 1
            ids[first] = piece
        at = start
    return first
