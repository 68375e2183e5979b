"""Cuts text into words, which a model encodes one by one: by tables of characters or bytes, or by a known pattern."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at
from tokcore.encoders.kernels.rows import MET_UNSEEN, UNSEEN, CharacterTable, WordBounds

# The kinds of character. One that is ALONE is a word by itself. BLANK, SPACE and NEWLINE are whitespace.
LETTER, NUMBER, SYMBOL, ALONE, BLANK, SPACE, NEWLINE = range(1, 8)
UPPER, LOWER, MARK = range(8, 11)  # Only for o200k's pattern, where a LETTER is one that has no case.
_APOSTROPHE, _SLASH, _CR, _LF = b"'/\r\n"
_D, _E, _L, _M, _R, _S, _T, _V = b"delmrstv"

_END = -1
_LONG_S = 0x17F  # A pattern that ignores case may take it for an s.


def cut_with(texts: Ragged, table: CharacterTable | None, cut: Callable[..., int], *settings: object) -> WordBounds:
    """`cut` is a kernel that takes the text, its offsets, `settings`, and the edges and firsts that it fills in."""
    edges, firsts = np.empty(len(texts.values) + 64, np.uint32), np.zeros(len(texts) + 1, np.int64)
    edges[0] = 0
    attempt = partial(cut, texts.values, texts.offsets, *settings, edges, firsts)
    count = table.run(texts.values, attempt) if table else attempt()
    return WordBounds(texts.values, edges[: count + 1], firsts)


def rule_table(starts_word: Callable[[int, int, int], bool]) -> ndarray:
    """Tabulates whether a word starts at a character, by the kinds of the previous one, itself and the next.

    The end of a text counts as a character that is ALONE.
    """
    table = np.zeros((8, 8, 8), np.uint8)
    for kinds in product(range(LETTER, NEWLINE + 1), repeat=3):
        table[kinds] = starts_word(*kinds)
    return table.reshape(-1)


@kernel
def cut_by_kinds(
    text: ndarray, offsets: ndarray, kinds: ndarray, rule: ndarray, contractions: bool, edges: ndarray, firsts: ndarray
) -> int:
    """Each step decides on the character before. With `contractions`, 's and its like are words, as in GPT-2."""
    count = 1
    for row in range(len(offsets) - 1):
        at, stop = offsets[row], offsets[row + 1]
        previous, recent = at, 0  # The last three kinds, with 0 for what lies before the start.
        while at < stop:
            code, size = character_at(text, at)
            kind = kinds[u(code)]
            if size > 1 and kind == UNSEEN:
                return MET_UNSEEN
            recent = (recent << 3 | kind) & 0o777
            edges[u(count)] = previous
            count += rule[u(recent)]
            previous, at = at, at + size
            if code == _APOSTROPHE and contractions:
                before, letters = recent >> 3 & 7, _contraction_at(text, at, stop, 0)
                if letters and before != SYMBOL and before != SPACE:
                    edges[count] = previous
                    count += before != 0
                    at += letters
                    edges[count] = at
                    count, recent = count + 1, 0
        if recent:
            edges[u(count)] = previous
            count += rule[(recent << 3 | ALONE) & 0o777]
            edges[u(count)] = stop
            count += 1
        firsts[row + 1] = count - 1
    return count - 1


@inlined
def _contraction_at(text: ndarray, at: int, stop: int, case_bit: int) -> int:
    """The length of s, t, m, d, re, ve or ll at `at`, or 0. With a `case_bit` of 0x20, capitals count too."""
    first = text[at] | case_bit if at < stop else 0
    second = text[at + 1] | case_bit if at + 1 < stop else 0
    if first == _S or first == _T or first == _M or first == _D:  # noqa: SIM109
        return 1
    return 2 if ((first == _R or first == _V) and second == _E) or (first == _L and second == _L) else 0  # noqa: SIM109


@inlined
def _contraction_in_any_case(text: ndarray, at: int, stop: int, folds_long_s: bool) -> int:
    if folds_long_s and at < stop and character_at(text, at)[0] == _LONG_S:
        return 2
    return _contraction_at(text, at, stop, 0x20)


@kernel
def cut_by_pairs(text: ndarray, offsets: ndarray, is_cut: ndarray, edges: ndarray, firsts: ndarray) -> int:
    """Cuts between the bytes a and b where `is_cut[a * 256 + b]` is 1."""
    count = 1
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for at in range(start + 1, stop):
            edges[u(count)] = at
            count += is_cut[u(text[u(at - 1)] << 8 | text[u(at)])]
        edges[u(count)] = stop
        count += stop > start
        firsts[row + 1] = count - 1
    return count - 1


@inlined
def _kind_at(text: ndarray, kinds: ndarray, at: int, stop: int) -> tuple[int, int]:
    """The character's kind, and its end."""
    if at >= stop:
        return _END, at
    code, size = character_at(text, at)
    return int(kinds[u(code)]), at + size


@inlined
def _end_of_run(text: ndarray, kinds: ndarray, wanted: int, at: int, stop: int) -> int:
    while at < stop:
        code, size = character_at(text, at)
        if kinds[u(code)] != wanted:
            break
        at += size
    return at


@inlined
def _end_of_whitespace(text: ndarray, kinds: ndarray, start: int, stop: int) -> int:
    r"""`\s*[\r\n]+|\s+(?!\S)|\s+`"""
    at = last = after_newline = start
    kind, end = _kind_at(text, kinds, at, stop)
    while BLANK <= kind <= NEWLINE:
        if kind == NEWLINE:
            after_newline = end
        last, at = at, end
        kind, end = _kind_at(text, kinds, at, stop)
    if after_newline > start:
        return after_newline
    return last if at < stop and last > start else at


@kernel
def cut_like_cl100k(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    most_digits: int,
    folds_long_s: bool,
    edges: ndarray,
    firsts: ndarray,
) -> int:
    """The pattern of cl100k, Llama 3 and Qwen. `hf_json.QWEN2` spells it, and these are its branches in order."""
    count = 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        while start < stop:
            kind, end = _kind_at(text, kinds, start, stop)
            following, after = _kind_at(text, kinds, end, stop)
            # A run also stops at an unseen character, which then is one of the next word's first two.
            if kind == UNSEEN or following == UNSEEN:
                return MET_UNSEEN
            letters = _contraction_in_any_case(text, end, stop, folds_long_s) if text[u(start)] == _APOSTROPHE else 0
            if letters:
                end += letters
            elif following == LETTER and kind != NUMBER and kind != NEWLINE:
                end = _end_of_run(text, kinds, LETTER, after, stop)
            elif kind == NUMBER:
                for _ in range(most_digits - 1):
                    if following == NUMBER:
                        end = after
                        following, after = _kind_at(text, kinds, end, stop)
            elif kind == SYMBOL or (kind == SPACE and following == SYMBOL):
                end = _end_of_run(text, kinds, NEWLINE, _end_of_run(text, kinds, SYMBOL, end, stop), stop)
            elif kind != LETTER:
                end = _end_of_whitespace(text, kinds, start, stop)
            count += 1
            edges[u(count)] = start = end
        firsts[row + 1] = count
    return count


@inlined
def _end_of_lower(text: ndarray, kinds: ndarray, at: int, stop: int) -> int:
    r"""`[\p{Ll}\p{Lm}\p{Lo}\p{M}]*`"""
    while at < stop:
        code, size = character_at(text, at)
        kind = kinds[u(code)]
        if kind != LETTER and kind < LOWER:
            break
        at += size
    return at


@inlined
def _end_of_cased_word(text: ndarray, kinds: ndarray, at: int, stop: int) -> int:
    """Capitals and then small letters, where a character without case counts as either."""
    after_caseless = 0
    kind, end = _kind_at(text, kinds, at, stop)
    while kind == UPPER or kind == LETTER or kind == MARK:  # noqa: SIM109
        if kind != UPPER:
            after_caseless = end
        at = end
        kind, end = _kind_at(text, kinds, at, stop)
    if kind == LOWER:
        return _end_of_lower(text, kinds, end, stop)
    return after_caseless if after_caseless else at  # The pattern prefers a word that ends in a small letter.


@inlined
def _end_of_symbols(text: ndarray, kinds: ndarray, at: int, stop: int) -> int:
    r"""`[^\s\p{L}\p{N}]*[\r\n/]*`"""
    kind, end = _kind_at(text, kinds, at, stop)
    while kind == SYMBOL or kind == MARK:  # noqa: SIM109
        at = end
        kind, end = _kind_at(text, kinds, at, stop)
    while at < stop and (text[u(at)] == _LF or text[u(at)] == _CR or text[u(at)] == _SLASH):
        at += 1
    return at


@kernel
def cut_like_o200k(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    most_digits: int,
    folds_long_s: bool,
    contractions: bool,
    edges: ndarray,
    firsts: ndarray,
) -> int:
    """The branches of `hf_json.O200K` in order. Without `contractions`, and with one digit, it is Tekken's pattern."""
    count = 0
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        while start < stop:
            kind, end = _kind_at(text, kinds, start, stop)
            following, after = _kind_at(text, kinds, end, stop)
            if kind == UNSEEN or following == UNSEEN:
                return MET_UNSEEN
            is_letter = kind == LETTER or kind >= UPPER
            if is_letter or ((following == LETTER or following >= UPPER) and kind != NUMBER and kind != NEWLINE):
                if following == LOWER:  # As in most words.
                    end = _end_of_lower(text, kinds, after, stop)
                else:
                    end = _end_of_cased_word(text, kinds, start if is_letter else end, stop)
                if contractions and end < stop and text[u(end)] == _APOSTROPHE:
                    letters = _contraction_in_any_case(text, end + 1, stop, folds_long_s)
                    end += letters + (letters > 0)
            elif kind == NUMBER:
                for _ in range(most_digits - 1):
                    if following == NUMBER:
                        end = after
                        following, after = _kind_at(text, kinds, end, stop)
            elif kind == SYMBOL or (kind == SPACE and following == SYMBOL):
                end = _end_of_symbols(text, kinds, end, stop)
            else:
                end = _end_of_whitespace(text, kinds, start, stop)
            count += 1
            edges[u(count)] = start = end
        firsts[row + 1] = count
    return count
