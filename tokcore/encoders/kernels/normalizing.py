"""BERT's normalizer, SentencePiece's precompiled one, and NFC.

Most characters stay as they are whatever their neighbours. The others are cut out, each with the neighbours that could
affect it, and the reference normalizes these short spans. Its answers are cached. So tokcore knows no rule of any
normalizer, but only where its reach ends.
"""

from functools import partial

import numpy as np
import regex
from numpy import ndarray

from tokcore.core.compiling import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.encoders import seams
from tokcore.encoders.kernels.cache import WordCache
from tokcore.encoders.kernels.characters import MET_UNSEEN, UNSEEN, CharacterTable
from tokcore.encoders.kernels.probes import NormalizerProbe, Step
from tokcore.encoders.kernels.rows import Words, character_at, in_windows, splice, to_arrow

_PLAIN, _CHANGES, _JOINS_PREVIOUS, _JOINS_NEXT = 1, 2, 4, 8

# These sets may be too large, which costs only time. A code point that is unassigned (Cn) here may be anything there.
_COMBINING = r"\p{M}\p{Cn}\p{NFC_QC=M}\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}\p{GCB=RI}"
_LEADING = r"\r\p{Cn}\p{GCB=Prepend}\U00011a3a\p{GCB=L}\p{GCB=ZWJ}\p{ccc=9}\u1cf5\u1cf6"
# For each normalizer, the characters that may act together with the one before, and with the one after.
_REACH = {
    "NFC": (_COMBINING, r"\p{Cn}"),
    # It sorts accents after it has removed the control characters between them.
    "BertNormalizer": (_COMBINING + r"\p{Cf}\p{Co}\ufffd\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f", r"\p{Cn}"),
    "Precompiled": (_COMBINING, _LEADING),  # It works on grapheme clusters.
}


class Normalizer:
    def __init__(self, step: Step) -> None:
        self._probe = NormalizerProbe(step)
        self._joins_previous, self._joins_next = (regex.compile(f"[{each}]").match for each in _REACH[step["type"]])
        # An ASCII character that becomes one other, as a capital does, needs no span.
        self._ascii = np.arange(256, dtype=np.uint8)
        normalized = self._probe.normalize([chr(code) for code in range(128)])
        single = np.flatnonzero(normalized.lengths == 1)
        self._ascii[single] = normalized.values[normalized.offsets[single]]
        self._maps_ascii = bool((self._ascii != np.arange(256)).any())
        self._table = CharacterTable(self._learn)
        self._needs_a_look = np.append(self._table.kinds[:128] != _PLAIN, [True] * 128).view(np.uint8)

    def _learn(self, characters: list[str]) -> ndarray:
        normalized = self._probe.normalize(characters)
        results = Ragged(normalized.values.astype(np.uint8), normalized.offsets).to_bytes().to_pylist()
        kinds = [
            (_PLAIN if result == each.encode() or (each.isascii() and len(result) == 1) else _CHANGES)
            | (_JOINS_PREVIOUS if self._joins_previous(each) else 0)
            | (_JOINS_NEXT if self._joins_next(each) else 0)
            for each, result in zip(characters, results, strict=True)
        ]
        return np.array(kinds)

    def normalize(self, texts: Ragged, cache: WordCache) -> Ragged:
        if len(texts.values) <= seams.HUGE_TEXT:
            return self._normalize(texts, cache)

        def window(start: int, stop: int, offsets: ndarray) -> Ragged:
            return self._normalize(Ragged(texts.values[start:stop], offsets), cache)

        return in_windows(texts.offsets, seams.windows_of(texts.values, self._is_seam), window)

    def _is_seam(self, pair: str) -> bool:
        return not any(self._joins_previous(each) or self._joins_next(each) for each in pair)

    def _normalize(self, texts: Ragged, cache: WordCache) -> Ragged:
        text, kinds = texts.values, self._table.kinds
        starts, stops, firsts = np.empty(len(text), np.int64), np.empty(len(text), np.int64), texts.offsets.copy()
        find = partial(_find_spans, text, texts.offsets, kinds, self._needs_a_look, starts, stops, firsts)
        count = self._table.run(text, find)
        mapped = texts
        if self._maps_ascii:
            mapped = Ragged(np.empty_like(text), texts.offsets)
            _map_bytes(text, self._ascii, mapped.values)
        if not count:
            return mapped
        spans, each = texts.spans(starts[:count], stops[:count]), np.arange(count + 1)
        patches = cache.encode(Words(spans.values.copy(), spans.offsets.astype(np.uint32), each), self._ask)
        return splice(mapped, starts[:count], stops[:count], firsts, patches, each[:-1])

    def _ask(self, spans: Ragged) -> Ragged:
        return self._probe.normalize(to_arrow(spans).to_pylist())


@inlined
def _any_of_eight(is_marked: ndarray, text: ndarray, at: int) -> int:
    found = 0
    for step in range(8):
        found |= is_marked[text[u(at + step)]]
    return found


@kernel
def _find_spans(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    needs_a_look: ndarray,
    starts: ndarray,
    stops: ndarray,
    firsts: ndarray,
) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        at = previous = offsets[row]
        stop, is_held = offsets[row + 1], False
        while at < stop:
            if not is_held and not needs_a_look[text[u(at)]]:
                while at + 8 < stop and not _any_of_eight(needs_a_look, text, at):
                    previous, at = at + 7, at + 8
                while at + 1 < stop and not needs_a_look[text[u(at)]]:
                    previous, at = at, at + 1
            code, size = character_at(text, at)
            kind = kinds[u(code)]
            if kind != _PLAIN or is_held:
                if kind == UNSEEN:
                    return MET_UNSEEN
                is_combining = kind & _JOINS_PREVIOUS != 0
                joins = is_held or is_combining
                if not (joins and count > firsts[row] and stops[count - 1] == at):
                    starts[count] = previous if joins else at
                    count += 1
                stops[count - 1] = at + size
                is_held = kind & _JOINS_NEXT != 0 or (is_held and is_combining)
            previous, at = at, at + size
        firsts[row + 1] = count
    return count


@kernel
def _map_bytes(text: ndarray, table: ndarray, out: ndarray) -> None:
    for at in range(len(text)):
        out[at] = table[text[at]]
