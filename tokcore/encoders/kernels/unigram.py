"""Unigram: the pieces with the highest sum of scores, found by Viterbi's algorithm, as tokenizers does it."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at
from tokcore.encoders.hf_json import METASPACE
from tokcore.encoders.kernels import Plan, require
from tokcore.encoders.kernels.chunks import cut_before_spaces
from tokcore.encoders.kernels.rows import WordBounds, encode_with
from tokcore.encoders.kernels.trie import DEAD_END, NOTHING, ROOT, build_trie, child

UNKNOWN_PENALTY = 10.0
_POWERS_OF_TEN = np.array([float(10**power) for power in range(309)])


class Unigram:
    def __init__(self, plan: Plan) -> None:
        vocab, self._unknown = plan.model["vocab"], plan.model["unk_id"]
        pieces = pa.array([piece for piece, _ in vocab], pa.large_string())
        require(len(pc.unique(pieces)) == len(pieces), "a piece that is listed twice")
        scores = _as_the_reference_reads([float(score) for _, score in vocab])
        self._scores = np.append(-np.inf, scores)  # The first is the score of NOTHING.
        self._unknown_score = float(scores.min()) - UNKNOWN_PENALTY
        require(np.abs(scores).max() < 1e30, "scores this far from 1")  # No sum may be infinite.
        # Two unknown characters in a row would otherwise beat a piece that spells them.
        require(self._unknown_score < 0, "scores above zero")
        # The text has a space for each marker, so no text reaches a piece that has a real space.
        reachable = pc.if_else(pc.match_substring(pieces, " "), "", pc.replace_substring(pieces, METASPACE, " "))
        self._trie = build_trie(Ragged.from_bytes(reachable), np.arange(len(pieces)))

    def cut(self, texts: Ragged) -> WordBounds:
        return cut_before_spaces(texts)

    def encode(self, chunks: Ragged) -> Ragged:
        room = int(chunks.lengths.max()) + 1
        lattice = np.empty(room), np.empty(room, np.int64)
        return encode_with(chunks, _encode, self._trie, self._scores, self._unknown, self._unknown_score, *lattice)


def _as_the_reference_reads(scores: list[float]) -> ndarray:
    """The scores as the reference's JSON parser reads them.

    It divides all the digits by a power of ten, which can change the last bit of a score, and so break a tie.
    """
    literals = msgspec.json.encode(scores)[1:-1].decode()
    parts = pc.extract_regex(pc.split_pattern(literals, ",").values, r"(?P<a>[^.e]+)\.?(?P<b>\d*)e?\+?(?P<c>.*)")
    whole, fraction, exponent = parts.flatten()
    digits = pc.binary_join_element_wise(whole, fraction, "").cast(pa.float64()).to_numpy()
    powers = pc.utf8_lpad(exponent, 1, "0").cast(pa.int32()).to_numpy() - pc.binary_length(fraction).to_numpy()
    require(np.abs(powers).max() < len(_POWERS_OF_TEN), "scores this far from 1")
    return digits * _POWERS_OF_TEN[np.maximum(powers, 0)] / _POWERS_OF_TEN[np.maximum(-powers, 0)]


@inlined
def _offer(best: ndarray, last: ndarray, end: int, score: float, piece: int, start: int) -> None:
    """Keeps the better path to `end`, or of two equal ones the first. A branch here would often be mispredicted."""
    is_better = -np.int64(score > best[u(end)])  # All bits or none.
    last[u(end)] ^= (last[u(end)] ^ (piece << 32 | start)) & is_better
    best[u(end)] = max(best[u(end)], score)


@kernel
def _encode(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    scores: ndarray,
    unknown: int,
    unknown_score: float,
    best: ndarray,
    last: ndarray,
    ids: ndarray,
    places: ndarray,
) -> None:
    """The best path to byte i of a word has the score `best[i]`, and `last[i]` has its last piece and its start."""
    count = 0
    for word in range(len(offsets) - 1):
        start, size = offsets[word], offsets[word + 1] - offsets[word]
        for end in range(size + 1):
            best[end] = -np.inf
        best[0], at = 0.0, 0
        while at < size:
            so_far, (_, width) = best[u(at)], character_at(text, start + at)
            node, end, is_known = np.int64(ROOT), at, False
            while end < size and node != DEAD_END:
                node, piece = child(trie, node, text[u(start + end)])
                end += 1
                _offer(best, last, end, scores[u(piece + 1)] + so_far, piece, at)
                is_known |= (end == at + width) & (piece != NOTHING)
            if not is_known:
                _offer(best, last, at + width, unknown_score + so_far, unknown, at)
            at += width
        first, end = count, size
        while end > 0:
            piece, end = last[u(end)] >> 32, last[u(end)] & 0xFFFFFFFF
            if piece != unknown or count == first or ids[count - 1] != unknown:
                ids[u(count)] = piece
                count += 1
        for step in range((count - first) // 2):
            ids[first + step], ids[count - 1 - step] = ids[count - 1 - step], ids[first + step]
        places[word + 1] = count
