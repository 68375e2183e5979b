"""What a tokenizer does to text before it cuts it into words: it normalizes characters, and it moves spaces."""

from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc
import regex
from numpy import ndarray

from tokcore.core.jit import bits_between, inlined, kernel, load64, lowest_bit, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at
from tokcore.encoders import long_texts
from tokcore.encoders.hf_json import METASPACE, WHITESPACE_SPLIT, Json
from tokcore.encoders.hf_reference import WordCounter, normalizing
from tokcore.encoders.kernels import Plan, Prefix
from tokcore.encoders.kernels.cache import WordCache
from tokcore.encoders.kernels.rows import MET_UNSEEN, UNSEEN, CharacterTable, WordBounds, in_windows, splice, to_arrow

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

_SPACE, _MARKER, _MARKER_START = ord(" "), ord(METASPACE), METASPACE.encode()[0]
_TAB, _LF, _TILDE = b"\t\n~"
_BLANK = 2  # The words that WhitespaceSplit finds where a blank stands between two letters.
# Unicode's White_Space, which has not changed since 2013.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class Normalizer:
    """BERT's normalizer, SentencePiece's precompiled one, and NFC.

    Most characters stay as they are whatever their neighbours. The others are cut out, each with the neighbours that
    could affect it, and the reference normalizes these short spans. Its answers are cached. So tokcore needs to know no
    rule of any normalizer, only how far the rules reach.
    """

    def __init__(self, step: Json) -> None:
        self._probe = normalizing(step)
        self._joins_previous, self._joins_next = (regex.compile(f"[{each}]").match for each in _REACH[step["type"]])
        # An ASCII character that becomes one other, as a capital does, needs no span.
        normalized = self._probe.encode_bare([chr(code) for code in range(128)])
        single = np.flatnonzero(normalized.lengths == 1)
        shifts = np.zeros(128, np.int64)
        shifts[single] = normalized.values[normalized.offsets[single]] - single
        edges = np.flatnonzero(np.diff(shifts, prepend=0, append=0)).tolist()
        self._shifts = [(low, stop - low, shifts[low] % 256) for low, stop in pairwise(edges) if shifts[low]]
        self._table = CharacterTable(self._learn)
        self._skips_usual = bool((self._table.kinds[[_TAB, _LF, *range(_SPACE, _TILDE + 1)]] == _PLAIN).all())

    def _learn(self, characters: list[str]) -> ndarray:
        normalized = self._probe.encode_bare(characters)
        results = Ragged(normalized.values.astype(np.uint8), normalized.offsets).to_bytes().to_pylist()
        kinds = [
            (_PLAIN if result == each.encode() or (each.isascii() and len(result) == 1) else _CHANGES)
            | (_JOINS_PREVIOUS if self._joins_previous(each) else 0)
            | (_JOINS_NEXT if self._joins_next(each) else 0)
            for each, result in zip(characters, results, strict=True)
        ]
        return np.array(kinds)

    def normalize(self, texts: Ragged, cache: WordCache) -> Ragged:
        if len(texts.values) <= long_texts.HUGE_TEXT:
            return self._normalize(texts, cache)

        def window(start: int, stop: int, offsets: ndarray) -> Ragged:
            return self._normalize(Ragged(texts.values[start:stop], offsets), cache)

        return in_windows(texts.offsets, long_texts.windows_of(texts.values, self._is_seam), window)

    def _is_seam(self, pair: str) -> bool:
        return not any(self._joins_previous(each) or self._joins_next(each) for each in pair)

    def _normalize(self, texts: Ragged, cache: WordCache) -> Ragged:
        text, kinds = texts.values, self._table.kinds
        starts, stops, firsts = np.empty(len(text), np.int64), np.empty(len(text), np.int64), texts.offsets.copy()
        find = partial(_find_spans, text, texts.offsets, kinds, self._skips_usual, starts, stops, firsts)
        count = self._table.run(text, find)
        mapped = texts
        if self._shifts:
            mapped = Ragged(text.copy(), texts.offsets)
        for shift in self._shifts:
            _shift_bytes(text, *map(np.uint8, shift), mapped.values)
        if not count:
            return mapped
        spans, each = texts.spans(starts[:count], stops[:count]), np.arange(count + 1)
        patches = cache.encode(WordBounds(spans.values, spans.offsets.astype(np.uint32), each), self._ask)
        return splice(mapped, starts[:count], stops[:count], firsts, patches, each[:-1])

    def _ask(self, spans: Ragged) -> Ragged:
        return self._probe.encode_bare(to_arrow(spans).to_pylist())


@inlined
def _end_of_usual(text: ndarray, at: int, stop: int) -> int:
    """The end of a run of visible ASCII, spaces, tabs and line feeds, or `stop` if that comes first."""
    found = 64
    while found == 64 and at < stop:
        window = load64(text, at)
        found = lowest_bit(~(bits_between(window, _SPACE, _TILDE) | bits_between(window, _TAB, _LF)))
        at += found
    return min(at, stop)


@kernel
def _find_spans(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    skips_usual: bool,
    starts: ndarray,
    stops: ndarray,
    firsts: ndarray,
) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        at = previous = offsets[row]
        stop, is_held = offsets[row + 1], False
        while at < stop:
            if skips_usual and not is_held and _SPACE <= text[u(at)] <= _TILDE:
                at = _end_of_usual(text, at, stop) - 1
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
def _shift_bytes(text: ndarray, low: int, count: int, shift: int, out: ndarray) -> None:
    """Adds `shift` to each of the `count` values from `low` on. Unlike a table's, this loop takes many at once."""
    for at in range(len(text)):
        out[at] += shift if np.uint8(text[at] - low) < count else np.uint8(0)


def tidy(texts: Ragged, step: Json) -> Ragged:
    """A normalizer that strips whitespace, or replaces each run of spaces."""
    if step["type"] == "Replace":
        content = np.array([*step["content"].encode()], np.uint8)
        out, offsets = np.empty(len(texts.values) * 2, np.uint8), texts.offsets.copy()
        return Ragged(out[: _squeeze(texts.values, texts.offsets, content, out, offsets)], offsets)
    strings = to_arrow(texts)
    for side, trim in (("strip_left", pc.utf8_ltrim), ("strip_right", pc.utf8_rtrim)):
        strings = trim(strings, _WHITESPACE) if step[side] else strings
    return Ragged.from_bytes(strings)


class Spacer:
    """Puts a space before a text, or before each of its words.

    The kernels write SentencePiece's marker ▁ as a space, in text and vocabulary alike, so it replaces those too.
    """

    def __init__(self, plan: Plan) -> None:
        self._prefix, self._has_markers, self._table = plan.prefix, plan.has_markers, None
        if plan.drops_whitespace:
            self._table = CharacterTable(WordCounter(WHITESPACE_SPLIT, "a{}a").count)

    def apply(self, texts: Ragged, firsts: ndarray) -> Ragged:
        """`firsts` are the texts that start a record. The others follow an added token."""
        if self._prefix is Prefix.NEVER and not self._has_markers:
            return texts
        text, offsets = texts.values, texts.offsets.copy()
        out = np.empty(len(text) + len(texts) + 1, np.uint8)
        if self._table:
            size = self._table.run(text, partial(_space_words, text, texts.offsets, self._table.kinds, out, offsets))
        else:
            wanted = np.full(len(texts), self._prefix in (Prefix.IF_MISSING, Prefix.ALWAYS))
            wanted[firsts] = self._prefix is not Prefix.NEVER
            forced = self._prefix is Prefix.ALWAYS
            size = _space_texts(text, texts.offsets, wanted, forced, self._has_markers, out, offsets)
        return Ragged(out[:size], offsets)


@inlined
def _is_marker(text: ndarray, at: int) -> bool:
    return text[u(at)] == _MARKER_START and character_at(text, at)[0] == _MARKER


@kernel
def _space_texts(
    text: ndarray, offsets: ndarray, wanted: ndarray, forced: bool, has_markers: bool, out: ndarray, ends: ndarray
) -> int:
    size = 0
    for row in range(len(wanted)):
        at, stop = offsets[row], offsets[row + 1]
        if wanted[row] and at < stop:
            out[size] = _SPACE
            size += forced or not (text[at] == _SPACE or (has_markers and _is_marker(text, at)))
        while at < stop:
            out[u(size)] = text[u(at)]
            if _is_marker(text, at) and has_markers:
                out[size] = _SPACE
                at += 2
            at, size = at + 1, size + 1
        ends[row + 1] = size
    return size


@kernel
def _space_words(text: ndarray, offsets: ndarray, kinds: ndarray, out: ndarray, ends: ndarray) -> int:
    """Drops all whitespace, and starts each word with a space. A word that starts with a marker has one."""
    size = 0
    for row in range(len(offsets) - 1):
        at, stop, after_blank = offsets[row], offsets[row + 1], True
        while at < stop:
            code, width = character_at(text, at)
            kind = kinds[u(code)]
            is_kept = kind != _BLANK
            out[u(size)] = _SPACE
            size += after_blank & is_kept
            if width == 1:  # With no branch, which would be mispredicted at every word.
                out[u(size)] = code
                size += is_kept
            elif kind == UNSEEN:
                return MET_UNSEEN
            elif code == _MARKER:
                size += not after_blank
            elif is_kept:
                for step in range(width):
                    out[u(size + step)] = text[u(at + step)]
                size += width
            at, after_blank = at + width, not is_kept
        ends[row + 1] = size
    return size


@kernel
def _squeeze(text: ndarray, offsets: ndarray, content: ndarray, out: ndarray, ends: ndarray) -> int:
    """Writes `content` for each run of two spaces or more."""
    size = 0
    for row in range(len(offsets) - 1):
        at, stop = offsets[row], offsets[row + 1]
        while at < stop:
            if at + 1 < stop and text[u(at)] << 8 | text[u(at + 1)] == _SPACE << 8 | _SPACE:
                while at < stop and text[at] == _SPACE:
                    at += 1
                for step in range(len(content)):
                    out[size + step] = content[step]
                size += len(content)
            else:
                out[u(size)] = text[u(at)]
                at, size = at + 1, size + 1
        ends[row + 1] = size
    return size
