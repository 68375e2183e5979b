"""Unigram and its normalizer as sentencepiece does them, for a .model file.

The library adds scores in float32 along the whole text, so a near tie in one word can depend on all that came before
it. The cache therefore keeps a word's ids only if its best path wins by more than rounding can explain. The other words
are searched each time, from the sum that the library would have reached there.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at, is_utf8
from tokcore.encoders.hf_json import METASPACE
from tokcore.encoders.kernels import require
from tokcore.encoders.kernels.cache import Caches
from tokcore.encoders.kernels.chunks import cut_before_spaces
from tokcore.encoders.kernels.rows import encode_with, from_strings
from tokcore.encoders.kernels.trie import DEAD_END, NOTHING, ROOT, build_trie, child
from tokcore.encoders.kernels.unigram import UNKNOWN_PENALTY
from tokcore.encoders.spm_model import BYTE, NORMAL, UNIGRAM, USER_DEFINED

_RESTART = np.float32(100_000)  # A sum beyond this is taken off all the paths.
_ROUNDING = 2.0**-7  # Up to 131,072, one addition in each of two paths changes their difference by at most this.
_LONGEST_SURE = 64  # Bytes in a word.
_UNREACHED = -1
_SPACE, _MARKER = ord(" "), tuple(METASPACE.encode())

_LABEL, _HAS_VALUE, _VALUE = 0x800000FF, 0x100, 0x7FFFFFFF  # Parts of a unit of the normalizer's trie.
_LONGEST_REPLACEMENT = 64
_NONE = -1


class UnigramSearch:
    """The library cannot begin from a given sum. This class can, and it rounds as the library does."""

    def __init__(self, model: Any, unknown: int, marks_with_spaces: bool = False) -> None:
        """`model` is a parsed .model file. With `marks_with_spaces`, the texts have a space for each ▁."""
        pieces = [(each.spelling, each.score, each.kind) for each in model.pieces]
        self.kinds = kinds = np.array([kind for _, _, kind in pieces])
        spellings = [text if kind in (NORMAL, USER_DEFINED) else "" for text, _, kind in pieces]
        if marks_with_spaces:  # No text then reaches a piece that has a real space.
            spellings = ["" if " " in text else text.replace(METASPACE, " ") for text in spellings]
        self.spellings = spellings
        scores = [0.1 * (len(text.encode()) - 1) if kind == USER_DEFINED else score for text, score, kind in pieces]
        self.scores = np.array(scores, np.float32)
        self.scores[unknown] = self.scores[kinds == NORMAL].min() - np.float32(UNKNOWN_PENALTY)
        byte_ids = {int(pieces[number][0][3:5], 16): number for number in np.flatnonzero(kinds == BYTE).tolist()}
        fallback = np.array([byte_ids.get(byte, NOTHING) for byte in range(256)], np.int32)
        self.trie = build_trie(from_strings(self.spellings), np.arange(len(pieces)))
        self.tables = self.trie, self.scores, unknown, fallback

    def encode(self, window: bytes, so_far: float) -> tuple[ndarray, float]:
        """The ids of normalized text, and the sum to begin the next window from."""
        lattice = best, _, ids = _lattice(len(window))
        best[0] = so_far
        first = _search_window(np.frombuffer(window, np.uint8), self.tables, lattice)
        return ids[first:-1].copy(), float(best[-1])


def _lattice(size: int) -> tuple[ndarray, ndarray, ndarray]:
    return np.empty(size + 1, np.float32), np.empty(size + 1, np.int64), np.empty(size + 1, np.int32)


class SentencePieceStages:
    """Safe to share between threads."""

    name = "SentencePiece"

    def __init__(self, model: Any, unknown: int) -> None:
        require(model.trainer.model_type == UNIGRAM, "a .model file that is not Unigram")
        self._search = search = UnigramSearch(model, unknown, marks_with_spaces=True)
        require(USER_DEFINED not in search.kinds, "a .model file with pieces of its user's own")
        joins_words = model.trainer.ends_words_with_space or any(" " in each[1:] for each in search.spellings)
        require(" " in search.spellings and not joins_words, "a .model file whose pieces do not end at spaces")
        self._charsmap, self._sizes = _Charsmap(model.normalizer), from_strings(search.spellings).lengths
        # From a smaller sum than this, no word that is sure can reach a restart.
        self._calm = float(_RESTART - _LONGEST_SURE * np.abs(search.scores).max())
        require(self._calm > 0, "scores this far from 1")

    def encode(self, records: Ragged, caches: Caches) -> tuple[Ragged, ndarray]:
        texts = self._charsmap.normalize(records)
        if not is_utf8(texts.values):  # The table is damaged.
            return Ragged.filled(np.int32(0), np.zeros(len(records), np.int64)), np.arange(len(records))
        known = caches.words.encode(cut_before_spaces(texts), self._if_sure)
        settings = known.values, known.offsets, self._sizes, self._calm, self._search.tables
        return encode_with(texts, _settle, *settings, _lattice(int(texts.lengths.max(initial=0)))), np.zeros(0, int)

    def _if_sure(self, words: Ragged) -> Ragged:
        paths = np.empty((_LONGEST_SURE + 1, 2)), np.empty((_LONGEST_SURE + 1, 2), np.int64)
        return encode_with(words, _encode_if_sure, self._search.trie, self._search.scores, *paths)


@kernel
def _encode_if_sure(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    scores: ndarray,
    sums: ndarray,
    last: ndarray,
    ids: ndarray,
    places: ndarray,
) -> None:
    """A word that is not sure gets one id, which no piece has.

    `sums[i]` has the scores of the two best paths to byte i, and `last[i]` the best one's last piece and its start.
    """
    count = 0
    for word in range(len(offsets) - 1):
        start, size = offsets[word], offsets[word + 1] - offsets[word]
        at, characters, is_known = 0, 0, size <= _LONGEST_SURE
        for end in range(min(size, _LONGEST_SURE) + 1):
            sums[end, 0], sums[end, 1] = -np.inf if end else 0.0, -np.inf
        while at < size and is_known:
            node, end, width, is_known = np.int64(ROOT), at, character_at(text, start + at)[1], False
            while end < size and node != DEAD_END:
                node, piece = child(trie, node, text[u(start + end)])
                end += 1
                if piece != NOTHING:
                    best, second = sums[u(at), 0] + scores[u(piece)], sums[u(at), 1] + scores[u(piece)]
                    sums[u(end), 1] = max(sums[u(end), 1], second, min(best, sums[u(end), 0]))
                    if best > sums[u(end), 0]:
                        sums[u(end), 0], last[u(end), 0], last[u(end), 1] = best, piece, at
                    is_known |= end == at + width
            at, characters = at + width, characters + 1
        first = count
        if is_known and sums[size, 0] - sums[size, 1] > characters * _ROUNDING:
            while at:
                ids[u(count)], at, count = last[u(at), 0], last[u(at), 1], count + 1
            for step in range((count - first) // 2):
                ids[first + step], ids[count - 1 - step] = ids[count - 1 - step], ids[first + step]
        else:
            ids[count], count = len(scores), count + 1
        places[word + 1] = count


@kernel
def _settle(
    text: ndarray,
    offsets: ndarray,
    known: ndarray,
    edges: ndarray,
    sizes: ndarray,
    calm: float,
    tables: tuple[Any, ...],
    lattice: tuple[ndarray, ...],
    ids: ndarray,
    places: ndarray,
) -> None:
    """Goes through the `known` ids with the library's sum, and searches the words for which that can matter."""
    scores, best, found, count = tables[1], lattice[0], lattice[2], 0
    for row in range(len(offsets) - 1):
        at, stop, place, so_far = offsets[row], offsets[row + 1], edges[row], np.float32(0)
        while place < edges[row + 1]:
            piece = known[u(place)]
            if piece < len(sizes) and (abs(so_far) < calm or text[u(at)] != _SPACE):
                ids[u(count)], so_far = piece, scores[u(piece)] + so_far
                at, place, count = at + sizes[u(piece)], place + 1, count + 1
                continue
            word, end = at, at + 1
            while end < stop and text[u(end)] != _SPACE:
                end += 1
            while at < end:
                at, place = at + sizes[known[place]] if known[place] < len(sizes) else end, place + 1
            best[0] = so_far
            for each in range(_search(text[word:end], tables, lattice), end - word):
                ids[u(count)], count = found[u(each)], count + 1
            so_far = best[end - word]
        places[row + 1] = count


@kernel
def _search_window(text: ndarray, tables: tuple[Any, ...], lattice: tuple[ndarray, ...]) -> int:
    return _search(text, tables, lattice)


@inlined
def _search(text: ndarray, tables: tuple[Any, ...], lattice: tuple[ndarray, ...]) -> int:
    """The best path to byte i has the sum `best[i]`, and `last[i]` has its last piece and its start.

    The ids are written backwards, and end at `ids[len(text)]`. Gives the place of the first.
    """
    (trie, scores, unknown, byte_ids), (best, last, ids) = tables, lattice
    at = furthest = 0
    for end in range(len(text) + 1):
        last[end] = _UNREACHED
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
    first = len(text)
    while at > 0:
        piece, start = last[u(at)] >> 32, last[u(at)] & 0xFFFFFFFF
        if piece == unknown and byte_ids[0] != NOTHING:
            for step in range(1, at - start + 1):
                ids[first - step] = byte_ids[text[at - step]]
            first -= at - start
        elif piece != unknown or first == len(text) or ids[first] != unknown:
            first -= 1
            ids[first] = piece
        at = start
    return first


class _Charsmap:
    """sentencepiece's normalizer: it replaces the longest text that its table has, again and again, and tidies spaces.

    The table is a trie in the layout of the library Darts, followed by the replacements, each of which ends in NUL.
    The marker ▁ is written as a space.
    """

    def __init__(self, steps: Any) -> None:
        """`steps` is the model's normalizer."""
        require(steps.escapes_spaces, "a model that keeps real spaces")
        blob, self._switches = steps.charsmap, (steps.adds_space, steps.trims_spaces)
        size = int.from_bytes(blob[:4], "little")
        self._trie = np.frombuffer(blob[4 : 4 + size] or bytes(4), "<u4").astype(np.int64)
        self._replacements = np.frombuffer(blob[4 + size :] + b"\0", np.uint8)
        self._growth = max(int(np.diff(np.flatnonzero(self._replacements == 0), prepend=-1).max()), 1)
        require(self._growth <= _LONGEST_REPLACEMENT and is_utf8(self._replacements), "this table of characters")
        self._ascii = np.zeros(256, np.uint8)
        _tabulate_ascii(self._trie, self._replacements, np.zeros(2, np.uint8), self._ascii)

    def normalize(self, texts: Ragged) -> Ragged:
        out, ends = np.empty(len(texts.values) * self._growth + len(texts) + 1, np.uint8), np.zeros_like(texts.offsets)
        _normalize(texts.values, texts.offsets, self._trie, self._replacements, self._ascii, *self._switches, out, ends)
        return Ragged(out[: ends[-1]], ends)


@inlined
def _offset(unit: int) -> int:
    return unit >> 10 << ((unit & 0x200) >> 6)


@inlined
def _longest_key(trie: ndarray, text: ndarray, start: int, stop: int) -> tuple[int, int, bool]:
    """Its replacement's place and its end, and whether a key could go on beyond `stop`."""
    found, end, node = _NONE, start, _offset(trie[0])
    for at in range(start, stop):
        node ^= text[u(at)]
        if node >= len(trie) or trie[u(node)] & _LABEL != text[u(at)] or not text[u(at)]:
            return found, end, False
        unit = trie[u(node)]
        node ^= _offset(unit)
        if unit & _HAS_VALUE and node < len(trie):
            found, end = trie[u(node)] & _VALUE, at + 1
    return found, end, True


@kernel
def _tabulate_ascii(trie: ndarray, replacements: ndarray, pair: ndarray, table: ndarray) -> None:
    """What each ASCII character becomes when another follows it. It stays 0 unless that is always one and the same."""
    for code in range(1, 128):
        pair[0] = code
        found = min(_longest_key(trie, pair, 0, 1)[0], len(replacements) - 2)
        if found == _NONE or replacements[found + 1] == 0:
            table[code] = code if found == _NONE else replacements[found]
        for other in range(128):
            pair[1] = other
            if _longest_key(trie, pair, 0, 2)[2]:
                table[code] = 0


@kernel
def _normalize(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    replacements: ndarray,
    table: ndarray,
    adds_space: bool,
    trims: bool,
    out: ndarray,
    ends: ndarray,
) -> None:
    size = 0
    for row in range(len(offsets) - 1):
        at, stop, after_space = offsets[row], offsets[row + 1], trims
        out[size] = _SPACE
        size += adds_space and at < stop
        while at < stop:
            byte = table[text[u(at)]]
            if byte and at + 1 < stop and text[u(at + 1)] < 0x80:
                out[u(size)], is_space = byte, byte == _SPACE
                at, size, after_space = at + 1, size + 1 - (after_space & is_space), trims & is_space
                continue
            first, end, _ = _longest_key(trie, text, at, stop)
            if 0 <= first < len(replacements) and (end == stop or text[u(end)] & 0xC0 != 0x80):
                source, last = replacements, first
                while replacements[u(last)]:
                    last += 1
            else:
                source, first, end = text, at, at + character_at(text, at)[1]
                last = end
            while after_space and first < last and source[u(first)] == _SPACE:
                first += 1
            while first < last:
                is_marker = source[u(first)] == _MARKER[0] and (source[first + 1], source[first + 2]) == _MARKER[1:]
                out[u(size)], after_space = _SPACE if is_marker else source[u(first)], source[u(first)] == _SPACE
                first, size = first + 1 + 2 * is_marker, size + 1
            at, after_space = end, after_space & trims
        while trims and size > ends[row] and out[size - 1] == _SPACE:
            size -= 1
        ends[row + 1] = size
