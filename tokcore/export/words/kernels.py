"""The loops over bytes and words. Each fills arrays that its caller has made."""

import numpy as np

from tokcore.core.compiling import inlined, kernel
from tokcore.export.words.characters import (
    BASE,
    CONSONANT,
    IDEOGRAPHS_END,
    IGNORED,
    LEADING_VOWEL,
    LETTER,
    PREFIX,
    SEPARATOR,
    SIGN,
    TABLE_SIZE,
    VOWEL,
    WHOLE_WORD,
    ZERO_WIDTH_SPACE,
)

_BASE = np.uint64(BASE)
_NEWLINE, _SPACE, _SLASH, _EQUALS, _FIRST_LETTER = b"\n /=A"
_OPENING, _CLOSING = tuple(b"([{"), tuple(b")]}")
_BEFORE_A_BULLET = tuple(b" \n.:;,!?")
_RULE = 4  # So many signs in a row are a line that someone drew.
_BEGINS, _IS_WHOLE = 1, 2


@inlined
def mixed(value: np.uint64) -> np.uint64:
    """SplitMix64's last step, after which every bit depends on all the others."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@inlined
def _character_at(text: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """Its code point and its size. A byte of a character that truncation has cut reads as a space."""
    first = int(text[at])
    if first < 0x80:
        return first, 1
    size = 2 if first < 0xE0 else 3 if first < 0xF0 else 4
    if first < 0xC2 or at + size > end:
        return 0x20, 1
    code = first & (0xFF >> (size + 1))
    for later in range(at + 1, at + size):
        if text[later] & 0xC0 != 0x80:
            return 0x20, 1
        code = code << 6 | (text[later] & 0x3F)
    return code, size


@inlined
def _is_sign(text: np.ndarray, at: int, table: np.ndarray) -> bool:
    return text[at] < 0x80 and SIGN <= table[text[at], 0] <= PREFIX


@inlined
def _is_letter(byte: int, table: np.ndarray) -> bool:
    return byte >= 0xC0 or (byte < 0x80 and table[byte, 0] == LETTER)


@inlined
def _operates(text: np.ndarray, at: int, size: int, kind: int, start: int, end: int, table: np.ndarray) -> bool:
    """Whether a sign stands as in a formula or in code, and is no bullet, rule, hyphen or mark of emphasis."""
    first, last = at, at + size  # Of the signs that stand together.
    while first > start and at - first < _RULE and _is_sign(text, first - 1, table):
        first -= 1
    while last < end and last - at < _RULE and _is_sign(text, last, table):
        last += 1
    if last - first - size + 1 >= _RULE:
        return False
    left, right = int(text[first - 1]) if first > start else _NEWLINE, int(text[last]) if last < end else _NEWLINE
    if kind == SIGN:
        return left != _NEWLINE or right > _SPACE
    following = at + size + (at + size == last and right == _SPACE)  # WordPiece spells "-=" as "- =".
    if following < end and text[following] == _EQUALS:
        return True
    follows_operand = left >= 0x80 or _is_letter(left, table) or left in _CLOSING
    has_operand = _is_letter(right, table) or right in _OPENING
    if kind == PREFIX:
        is_first = not follows_operand if at == first else text[at - 1] == _EQUALS
        return is_first and at + size == last and has_operand
    if left == _SPACE:
        return right <= _SPACE and first - start > 1 and int(text[first - 2]) not in _BEFORE_A_BULLET
    if text[at] == _SLASH and first - start > 1 and min(left, right, int(text[first - 2])) >= _FIRST_LETTER:
        return left in _CLOSING  # As in "and/or".
    return follows_operand and has_operand


@kernel
def hash_words(
    text: np.ndarray,
    edges: np.ndarray,
    table: np.ndarray,
    with_signs: bool,
    hashes: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Gives each word of each text a hash, and notes the byte at which it starts. `offsets` counts them by text."""
    count = 0
    for row in range(len(edges) - 1):
        at, end, word = edges[row], edges[row + 1], np.uint64(0)
        last = SEPARATOR  # The kind of the open word's last character, if there is such a word.
        while at < end:
            code, size = _character_at(text, at, end)
            if code < TABLE_SIZE:
                kind, scale, value = int(table[code, 0]), table[code, 1], table[code, 2]
            else:
                kind, scale, value = WHOLE_WORD if code < IDEOGRAPHS_END else IGNORED, _BASE, np.uint64(code)
            if kind >= CONSONANT:
                if kind == ZERO_WIDTH_SPACE:  # Some writers part Thai or Khmer words with it, and others do not.
                    kind = IGNORED if last >= CONSONANT else SEPARATOR
                elif last != SEPARATOR and (kind == LEADING_VOWEL or (kind == CONSONANT and last == VOWEL)):
                    hashes[count], count, last = mixed(word), count + 1, SEPARATOR
            if kind == LETTER or kind >= CONSONANT:
                if last == SEPARATOR:
                    starts[count], word = at, np.uint64(0)
                word, last = word * scale + value, kind
            elif kind != IGNORED:
                if last != SEPARATOR:
                    hashes[count], count, last = mixed(word), count + 1, SEPARATOR
                is_sign = with_signs and kind >= SIGN and _operates(text, at, size, kind, edges[row], end, table)
                if is_sign or kind == WHOLE_WORD:
                    starts[count], hashes[count], count = at, mixed(value), count + 1
            at += size
        if last != SEPARATOR:
            hashes[count], count = mixed(word), count + 1
        offsets[row + 1] = count


@kernel
def hash_runs(values: np.ndarray, offsets: np.ndarray, size: int, hashes: np.ndarray) -> None:
    """A hash for each `size` consecutive values of a row, one row after the other."""
    leaving = np.uint64(1)
    for _ in range(size):
        leaving *= _BASE
    count = 0
    for row in range(len(offsets) - 1):
        start, run = offsets[row], np.uint64(0)
        for at in range(start, offsets[row + 1]):
            run = run * _BASE + values[at]
            if at - size >= start:
                run -= values[at - size] * leaving
            if at - size + 1 >= start:
                hashes[count], count = mixed(run), count + 1


@kernel
def hash_rows(values: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    """Takes each row's values into the hash that the row has so far."""
    for row in range(len(offsets) - 1):
        whole = mixed(hashes[row] + np.uint64(offsets[row + 1] - offsets[row]))
        for at in range(offsets[row], offsets[row + 1]):
            whole = mixed(whole + values[at] + _BASE)
        hashes[row] = whole


@kernel
def mark_phrases(values: np.ndarray, offsets: np.ndarray, table: np.ndarray, hashes: np.ndarray) -> None:
    """Gives each row the hash that `hash_runs` would, and marks that and each of its beginnings in `table`."""
    mask = np.uint64(len(table) - 1)
    for row in range(len(offsets) - 1):
        run = np.uint64(0)
        for at in range(offsets[row], offsets[row + 1]):
            run = run * _BASE + values[at]
            table[mixed(run) & mask] |= _BEGINS
        hashes[row] = mixed(run)
        table[mixed(run) & mask] |= _IS_WHOLE


@kernel
def find_phrases(values: np.ndarray, offsets: np.ndarray, table: np.ndarray, found: np.ndarray) -> int:
    """Gives the start and the hash of all that may be a marked phrase. Counts on when `found` is full."""
    mask, count = np.uint64(len(table) - 1), 0
    for row in range(len(offsets) - 1):
        for start in range(offsets[row], offsets[row + 1]):
            run = np.uint64(0)
            for at in range(start, offsets[row + 1]):
                run = run * _BASE + values[at]
                marks = table[mixed(run) & mask]
                if not marks:
                    break
                if marks & _IS_WHOLE:
                    if count < len(found):
                        found[count, 0], found[count, 1] = start, mixed(run)
                    count += 1
    return count
