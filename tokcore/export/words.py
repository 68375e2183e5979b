"""Normalised words, rebuilt from token ids, for the selectors that compare documents by their words.

Shards hold ids, and the same words get other ids in another case or on other lines. So the ids are spelt out again and
cut into words, with case, accents and compatibility forms folded away. Each word is then known by a 64-bit hash.
"""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.errors import UsageError
from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged, cut_bytes, offsets_of
from tokcore.dataset.manifest import own_encoder
from tokcore.encoders.engine import Engine
from tokcore.encoders.spelling import MARKER, Speller
from tokcore.export.keys import BASE, scrambled
from tokcore.export.sources import SourceDataset

_BASE = np.uint64(BASE)  # A word's hash is a polynomial in this, with its folded characters as the coefficients.
# In a kernel, `int` leaves a number unsigned, and numba mixes that with signed ones as a float.
_signed: Any = np.int64

# The kinds of character. The kernels rely on their order.
_LETTER, _SEPARATOR, _WHOLE_WORD, _IGNORED = range(4)
# A _SIGN, such as + or <, is mathematical. An _INFIX (*) or a _PREFIX (-) may be punctuation too, so its place decides.
_SIGN, _INFIX, _PREFIX = range(4, 7)
# For Thai, Lao, Khmer and Burmese, which have no spaces between words and so are cut into syllables.
# A _JOINER hangs the next consonant below the last one.
_CONSONANT, _VOWEL, _LEADING_VOWEL, _JOINER, _ZERO_WIDTH_SPACE = range(7, 12)
_TABLE_SIZE = 0x20000  # Beyond this are ideographs, and from _IDEOGRAPHS_END on only tags and private use.
_IDEOGRAPHS_END = 0x40000

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = ((0x2E80, 0x2FDF), (0x3005, 0x3007), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF))
_ACCENTS = re.compile("[\u0300-\u036f\u3099\u309a\ufe00-\ufe0f]")
_SYLLABIC = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
_NAMED = {
    _SEPARATOR: "\ufffd",
    _SIGN: "^",
    _INFIX: "*/%&",
    _PREFIX: "-!",
    _VOWEL: "\u0e30\u0e32\u0eb0\u0eb2",  # Unicode has the others as marks.
    _LEADING_VOWEL: "\u0e40\u0e41\u0e42\u0e43\u0e44\u0ec0\u0ec1\u0ec2\u0ec3\u0ec4",
    _JOINER: "\u1039\u17d2",
    _ZERO_WIDTH_SPACE: "\u200b",
}

_NEWLINE, _SPACE, _SLASH, _EQUALS, _FIRST_LETTER = b"\n /=A"
_OPENING, _CLOSING = tuple(b"([{"), tuple(b")]}")
_BEFORE_A_BULLET = tuple(b" \n.:;,!?")
_RULE = 4  # This many signs in a row are a horizontal rule, as in "----".
_BEGINS, _IS_WHOLE = 1, 2  # The bits that `mark_phrases` sets.


class HashedWords(NamedTuple):
    """The words of some texts, and where each is written."""

    hashes: Ragged  # uint64, a row for each text.
    starts: np.ndarray  # The byte of `text.values` at which each word starts.
    text: Ragged

    def written(self, rows: np.ndarray, places: np.ndarray) -> pa.Array:
        """The word at a place in each of these rows, with the punctuation after it. Empty if the row has none there."""
        words, stops = self.hashes.offsets[rows] + places, self.hashes.offsets[rows + 1]
        starts = self.starts.take(words, mode="clip")
        ends = np.where(words + 1 < stops, self.starts.take(words + 1, mode="clip"), self.text.offsets[rows + 1])
        return cut_bytes(self.text.values, starts, np.where((places >= 0) & (words < stops), ends, starts))

    def quote(self, row: int, first: int, count: int) -> str:
        """Some of a row's words as they are written, with the punctuation after each."""
        start = self.hashes.offsets[row] + first
        end = self.starts[start + count] if start + count < self.hashes.offsets[row + 1] else self.text.offsets[row + 1]
        return " ".join(self.text.values[self.starts[start] : end].tobytes().decode(errors="replace").split())


class Lexicon(msgspec.Struct, frozen=True, dict=True):
    """Turns ids into words. The launcher makes it, so that workers with any Python fold characters alike."""

    tokens: list[bytes]  # The spelling of each id.
    characters: bytes  # See `_character_table`.

    @classmethod
    def of(cls, engine: Engine | None) -> "Lexicon":
        """With no tokenizer, the ids are the bytes of the text."""
        return cls(Speller.of(engine).tokens, _character_table())

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()

    @cached_property
    def is_marker(self) -> np.ndarray:
        """For each id, whether it is a special token."""
        return np.array([each == MARKER for each in self.tokens])

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.tokens)

    def words_of(self, ids: Ragged, with_signs: bool = False) -> HashedWords:
        """`with_signs` makes a word of each sign in a formula or in code."""
        text = self.speller.text_of(ids)
        most = len(text.values)  # Each byte can be a word. What stays untouched of these arrays takes no memory.
        hashes, starts, offsets = np.empty(most, np.uint64), np.empty(most, np.int64), np.zeros(len(ids) + 1, np.int64)
        table = np.frombuffer(self.characters, np.uint64).reshape(-1, 3)
        _hash_words(text.values, text.offsets, table, with_signs, hashes, starts, offsets)
        return HashedWords(Ragged(hashes[: offsets[-1]], offsets), starts[: offsets[-1]], text)


def engine_of(sources: Sequence[SourceDataset], flag: str) -> Engine | None:
    """The tokenizer that wrote the sources, if any. `flag` is the option that needs their words."""
    folder, manifest = sources[0].folder, sources[0].manifest
    if manifest.width > 1:
        raise UsageError(
            f"{flag} cannot read the rows of characters in {folder.root}. Use another tokenizer than ELMo."
        )
    return own_encoder(folder, manifest).engine if manifest.tokenizer else None


def runs_in(words: Ragged, size: int) -> Ragged:
    """A hash for each run of `size` words. A row with fewer words has none."""
    offsets = offsets_of(np.maximum(words.lengths - size + 1, 0))
    hashes = np.empty(offsets[-1], np.uint64)
    _hash_runs(words.values, words.offsets, size, hashes)
    return Ragged(hashes, offsets)


def hashes_of_rows(*columns: Ragged) -> np.ndarray:
    """One hash for all that a row has in these columns of numbers. Kept MinHash keys depend on its values."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for each in columns:
        _hash_rows(each.values.astype(np.uint64, copy=False), each.offsets, hashes)
    return hashes


def distinct(values: np.ndarray) -> np.ndarray:
    """Gives what `np.unique` does, several times as fast."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


@cache
def _character_table() -> bytes:
    """A row of uint64 for each code point: its kind, and what it multiplies a word's hash by and then adds to it."""
    # All are folded in one call, with a NUL after each. A space stands in for NUL itself, and for surrogates.
    codes = np.arange(_TABLE_SIZE, dtype="<u4")
    codes[0] = codes[0xD800:0xE000] = ord(" ")
    text = np.column_stack([codes, np.zeros_like(codes)]).tobytes().decode("utf-32-le")
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()).replace("\u2212", "-")
    folded = np.frombuffer(_ACCENTS.sub("", text).encode("utf-32-le"), "<u4")
    ends = np.flatnonzero(folded == 0)
    starts = np.append(0, ends[:-1] + 1)
    scales, values = np.ones(_TABLE_SIZE, np.uint64), np.zeros(_TABLE_SIZE, np.uint64)
    for place in range((ends - starts).max()):
        rows = np.flatnonzero(starts + place < ends)
        scales[rows] *= _BASE
        values[rows] = values[rows] * _BASE + folded[starts[rows] + place]
    kinds = np.where(starts < ends, _kinds_of(folded[starts]), _IGNORED)
    return np.column_stack([kinds.astype(np.uint64), scales, values]).tobytes()


def _kinds_of(codes: np.ndarray) -> np.ndarray:
    def are_in(ranges: tuple[tuple[int, int], ...]) -> np.ndarray:
        return np.any([(low <= codes) & (codes <= high) for low, high in ranges], axis=0)

    categories = np.array(list(map(unicodedata.category, map(chr, codes.tolist()))))
    classes = categories.astype("U1")
    cases = [  # The first that holds counts.
        *((kind, np.isin(codes, list(map(ord, named)))) for kind, named in _NAMED.items()),
        (_SIGN, categories == "Sm"),
        (_SEPARATOR, np.isin(classes, ["P", "Z"]) | np.isin(categories, ["Cc", "Sc", "Sk"])),
        (_IGNORED, categories == "Cf"),  # Soft hyphens, joiners and marks of direction.
        (_WHOLE_WORD, are_in(_UNSPACED) | (categories == "So")),
        (_VOWEL, are_in(_SYLLABIC) & (classes == "M")),
        (_CONSONANT, are_in(_SYLLABIC) & (classes == "L")),
    ]
    return np.select([holds for _, holds in cases], [kind for kind, _ in cases], _LETTER)


# The kernels. Each fills arrays that its caller has made.


@inlined
def _character_at(text: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The code point at `at`, and its size in bytes. A byte of a character that truncation has cut reads as a space."""
    first = int(text[u(at)])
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
    return text[at] < 0x80 and _SIGN <= table[text[at], 0] <= _PREFIX


@inlined
def _is_letter(byte: int, table: np.ndarray) -> bool:
    return byte >= 0xC0 or (byte < 0x80 and table[byte, 0] == _LETTER)


@inlined
def _is_operator(text: np.ndarray, at: int, size: int, kind: int, start: int, end: int, table: np.ndarray) -> bool:
    """Whether a sign is an operator of a formula or of code, and not a bullet, rule, hyphen or mark of emphasis."""
    first, last = at, at + size  # These grow to span the signs that stand together.
    while first > start and at - first < _RULE and _is_sign(text, first - 1, table):
        first -= 1
    while last < end and last - at < _RULE and _is_sign(text, last, table):
        last += 1
    if last - first - size + 1 >= _RULE:
        return False
    left, right = int(text[first - 1]) if first > start else _NEWLINE, int(text[last]) if last < end else _NEWLINE
    if kind == _SIGN:
        return left != _NEWLINE or right > _SPACE
    following = at + size + (at + size == last and right == _SPACE)  # WordPiece spells "-=" as "- =".
    if following < end and text[following] == _EQUALS:
        return True
    follows_operand = left >= 0x80 or _is_letter(left, table) or left in _CLOSING
    has_operand = _is_letter(right, table) or right in _OPENING
    if kind == _PREFIX:
        is_first = not follows_operand if at == first else text[at - 1] == _EQUALS
        return is_first and at + size == last and has_operand
    if left == _SPACE:
        return right <= _SPACE and first - start > 1 and int(text[first - 2]) not in _BEFORE_A_BULLET
    if text[at] == _SLASH and first - start > 1 and min(left, right, int(text[first - 2])) >= _FIRST_LETTER:
        return left in _CLOSING  # As in "and/or".
    return follows_operand and has_operand


@kernel
def _hash_words(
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
        last = _SEPARATOR  # The kind of the current word's last character, or _SEPARATOR between words.
        while at < end:
            code, size = _character_at(text, at, end)
            if code < _TABLE_SIZE:
                kind, scale, value = _signed(table[u(code), 0]), table[u(code), 1], table[u(code), 2]
            else:
                kind, scale, value = _WHOLE_WORD if code < _IDEOGRAPHS_END else _IGNORED, _BASE, np.uint64(code)
            if kind >= _CONSONANT:
                if kind == _ZERO_WIDTH_SPACE:  # Some writers part Thai or Khmer words with it, and others do not.
                    kind = _IGNORED if last >= _CONSONANT else _SEPARATOR
                elif last != _SEPARATOR and (kind == _LEADING_VOWEL or (kind == _CONSONANT and last == _VOWEL)):
                    hashes[count], count, last = scrambled(word), count + 1, _SEPARATOR
            if kind == _LETTER or kind >= _CONSONANT:
                if last == _SEPARATOR:
                    starts[u(count)], word = at, np.uint64(0)
                word, last = word * scale + value, kind
            elif kind != _IGNORED:
                if last != _SEPARATOR:
                    hashes[count], count, last = scrambled(word), count + 1, _SEPARATOR
                is_sign = with_signs and kind >= _SIGN and _is_operator(text, at, size, kind, edges[row], end, table)
                if is_sign or kind == _WHOLE_WORD:
                    starts[count], hashes[count], count = at, scrambled(value), count + 1
            at += size
            if last == _LETTER:  # Most words go on in plain ASCII, which needs none of the tests above.
                while at < end and text[u(at)] < 0x80 and table[text[u(at)], 0] == _LETTER:
                    word, at = word * _BASE + table[text[u(at)], 2], at + 1
        if last != _SEPARATOR:
            hashes[count], count = scrambled(word), count + 1
        offsets[row + 1] = count


@kernel
def _hash_runs(values: np.ndarray, offsets: np.ndarray, size: int, hashes: np.ndarray) -> None:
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
                hashes[count], count = scrambled(run), count + 1


@kernel
def _hash_rows(values: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    """Mixes each row's values into its entry of `hashes`."""
    for row in range(len(offsets) - 1):
        whole = scrambled(hashes[row] + np.uint64(offsets[row + 1] - offsets[row]))
        for at in range(offsets[row], offsets[row + 1]):
            whole = scrambled(whole + values[at] + _BASE)
        hashes[row] = whole


@kernel
def mark_phrases(values: np.ndarray, offsets: np.ndarray, table: np.ndarray, hashes: np.ndarray) -> None:
    """Gives each row the hash that `_hash_runs` would, and marks that and each of its beginnings in `table`."""
    mask = np.uint64(len(table) - 1)
    for row in range(len(offsets) - 1):
        run = np.uint64(0)
        for at in range(offsets[row], offsets[row + 1]):
            run = run * _BASE + values[at]
            table[scrambled(run) & mask] |= _BEGINS
        hashes[row] = scrambled(run)
        table[scrambled(run) & mask] |= _IS_WHOLE


@kernel
def find_phrases(values: np.ndarray, offsets: np.ndarray, table: np.ndarray, found: np.ndarray) -> int:
    """Notes the start and the hash of each possible phrase. The count that it gives may exceed the room in `found`."""
    mask, count = np.uint64(len(table) - 1), 0
    for row in range(len(offsets) - 1):
        for start in range(offsets[row], offsets[row + 1]):
            run = np.uint64(0)
            for at in range(start, offsets[row + 1]):
                run = run * _BASE + values[at]
                marks = table[scrambled(run) & mask]
                if not marks:
                    break
                if marks & _IS_WHOLE:
                    if count < len(found):
                        found[count, 0], found[count, 1] = start, scrambled(run)
                    count += 1
    return count
