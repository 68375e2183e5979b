"""Cuts text into chunks, 64 bytes at a time, by arithmetic on masks with a bit for each byte.

A chunk is one word or a few. It ends only where the tokenizer's pattern is sure to end a word, and alone it falls into
the same words as it does in its text. So the cache can keep the ids of chunks, and the exact rules of
`pretokenizers.py`, which take several times as long, are needed only for those that it has not seen.
"""

import numpy as np
from numpy import ndarray

from tokcore.core.jit import bits_at, bits_between, count_bits, inlined, kernel, load64, lowest_bit, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at
from tokcore.encoders.kernels.pretokenizers import (
    ALONE,
    BLANK,
    LETTER,
    LOWER,
    MARK,
    NUMBER,
    SYMBOL,
    UPPER,
    cut_with,
)
from tokcore.encoders.kernels.rows import MET_UNSEEN, UNSEEN, CharacterTable, WordBounds

LIKE_BERT, LIKE_GPT2, LIKE_CL100K, LIKE_O200K = range(4)
NO_CUTS = np.zeros(256 * 256, np.uint8)
_STRIDE = 61  # A window decides on its bytes 2 to 62, since a rule looks two back and one ahead.
_SPACE, _TAB, _LF, _CR, _APOSTROPHE, _SLASH, _TILDE, _ZERO, _NINE = b" \t\n\r'/~09"
_A, _Z, _SMALL_A, _SMALL_Z = b"AZaz"


def cut_chunks(texts: Ragged, table: CharacterTable, style: int, is_cut: ndarray = NO_CUTS) -> WordBounds:
    """Chinese and Japanese have no spaces, so their words seldom come twice.

    With GPT-2's pattern, `is_cut`, as in `cut_by_pairs`, may therefore cut before any character of three bytes.
    """
    return cut_with(texts, table, _cut, table.kinds, style, is_cut, np.zeros(MARK + 2, np.uint64))


def cut_before_spaces(texts: Ragged) -> WordBounds:
    return cut_with(texts, None, _cut_before_spaces)


@kernel
def _cut_before_spaces(text: ndarray, offsets: ndarray, edges: ndarray, firsts: ndarray) -> int:
    count = 1
    for row in range(len(offsets) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for at in range(start + 1, stop, 64):
            count = _write(bits_at(load64(text, at), _SPACE) & ~u(0) >> u(max(at + 64 - stop, 0)), at, edges, count)
        edges[u(count)] = stop
        count += stop > start
        firsts[row + 1] = count - 1
    return count - 1


@inlined
def _after(bits: int) -> int:
    return bits << u(1)


@inlined
def _before(bits: int) -> int:
    return bits >> u(1)


@inlined
def _ends(bits: int) -> int:
    """The byte after each run."""
    return _after(bits) & ~bits


@inlined
def _mark_unusual(text: ndarray, at: int, unusual: int, kinds: ndarray, is_cut: ndarray, masks: ndarray) -> None:
    """Sets the bits of each such character in the mask of its kind. The last mask has the cuts of `is_cut`."""
    for kind in range(MARK + 2):
        masks[kind] = 0
    start = at + lowest_bit(unusual)
    while text[u(start)] & 0xC0 == 0x80:  # It began before the window.
        start -= 1
    while unusual:
        code, size = character_at(text, start)
        later = unusual & ~u(0) << u(min(start + size - at, 64) - 1) << u(1)
        masks[kinds[u(code)]] |= unusual ^ later
        if size == 3 and start > at:
            masks[MARK + 1] |= u(is_cut[u(text[u(start - 1)] << 8 | text[u(start)])]) << u(start - at)
        unusual, start = later, at + lowest_bit(later)


@kernel
def _cut(
    text: ndarray,
    offsets: ndarray,
    kinds: ndarray,
    style: int,
    is_cut: ndarray,
    masks: ndarray,
    edges: ndarray,
    firsts: ndarray,
) -> int:
    count = 1
    for row in range(len(offsets) - 1):
        at, stop, undecided = offsets[row], offsets[row + 1], ~u(0) << u(1)
        while at < stop:
            window, inside = load64(text, at), ~u(0) >> u(max(at + 64 - stop, 0))
            capitals, small = bits_between(window, _A, _Z), bits_between(window, _SMALL_A, _SMALL_Z)
            letters, digits = capitals | small, bits_between(window, _ZERO, _NINE)
            spaces, newlines = bits_at(window, _SPACE), bits_at(window, _LF) | bits_at(window, _CR)
            blanks = usual_blanks = spaces | newlines | bits_at(window, _TAB)
            visible, apostrophes = bits_between(window, _SPACE + 1, _TILDE), bits_at(window, _APOSTROPHE)
            symbols = usual_symbols = visible & ~(letters | digits)
            alone = apart = u(0)
            if kinds[_ZERO] == ALONE:
                alone, digits = digits, u(0)
            unusual = inside & ~(visible | blanks)
            if unusual:
                _mark_unusual(text, at, unusual, kinds, is_cut, masks)
                if masks[UNSEEN]:
                    return MET_UNSEEN
                letters |= masks[LETTER] | masks[UPPER] | masks[LOWER]
                digits, symbols, alone = digits | masks[NUMBER], symbols | masks[SYMBOL], alone | masks[ALONE]
                blanks, apart, unusual = blanks | masks[BLANK], masks[MARK + 1], masks[MARK]
            solid = inside & ~blanks
            last = usual_blanks & _before(solid)  # A run of whitespace gives up its last character to what follows.
            if style == LIKE_BERT:
                cuts = _ends(letters | digits) | _ends(symbols | alone) | last
            elif style == LIKE_GPT2:
                last &= ~_before(alone)
                cuts = _ends(letters) | _ends(digits) | _ends(symbols) & ~(_after(apostrophes) & letters)
                cuts |= last | _after(last & ~spaces) | _after(alone) | alone
                cuts &= ~bits_between(window, 0x80, 0xBF)
                cuts |= apart & solid & _after(solid | last)
            else:
                slashes = bits_at(window, _SLASH)
                cuts = _ends(letters) & ~(apostrophes | unusual) | _ends(digits) | _after(symbols) & blanks & ~newlines
                cuts |= last & ~newlines | _after(newlines) & solid & ~slashes
                cuts |= digits & _after(solid & ~digits | last)
                # A single symbol begins the word after it, but one of several, or one after a space, does not.
                cuts |= letters & _after(usual_symbols & _after(symbols & ~slashes | spaces))
                if style == LIKE_O200K:
                    cuts |= capitals & _after(small & ~_after(apostrophes))
            cuts &= inside & undecided & ~u(0) >> u(1)
            count = _write(cuts, at, edges, count)
            at, undecided = stop if at + 63 >= stop else at + _STRIDE, ~u(0) << u(2)
        edges[u(count)] = stop
        count += stop > offsets[row]
        firsts[row + 1] = count - 1
    return count - 1


@inlined
def _write(cuts: int, at: int, edges: ndarray, count: int) -> int:
    """It writes a fixed number, some of them too many, since the processor could not foresee the end of a loop."""
    total = count + count_bits(cuts)
    while cuts:
        for step in range(24):
            edges[u(count + step)] = at + lowest_bit(cuts)
            cuts &= cuts - u(1)
        count += 24
    return total
