"""What each character does in a word, once case, accents and compatibility forms are folded away."""

import re
import unicodedata
from functools import cache

import numpy as np

LETTER, SEPARATOR, WHOLE_WORD, IGNORED = range(4)
# SIGN is such as + or <. The others are punctuation too, so their place tells whether they are signs.
SIGN, INFIX, PREFIX = range(4, 7)
# Of Thai, Lao, Khmer and Burmese, which have no spaces either. A JOINER hangs the next consonant below the last.
CONSONANT, VOWEL, LEADING_VOWEL, JOINER, ZERO_WIDTH_SPACE = range(7, 12)
TABLE_SIZE = 0x20000  # Beyond this are ideographs, and from IDEOGRAPHS_END on only tags and private use.
IDEOGRAPHS_END = 0x40000
BASE = 0x9E3779B97F4A7C15  # A word's hash is a polynomial in this, with its folded characters as the coefficients.

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = ((0x2E80, 0x2FDF), (0x3005, 0x3007), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF))
_ACCENTS = re.compile("[\u0300-\u036f\u3099\u309a\ufe00-\ufe0f]")
_SYLLABIC = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
_NAMED = {
    SEPARATOR: "\ufffd",
    SIGN: "^",
    INFIX: "*/%&",
    PREFIX: "-!",
    VOWEL: "\u0e30\u0e32\u0eb0\u0eb2",  # Unicode has the others as marks.
    LEADING_VOWEL: "\u0e40\u0e41\u0e42\u0e43\u0e44\u0ec0\u0ec1\u0ec2\u0ec3\u0ec4",
    JOINER: "\u1039\u17d2",
    ZERO_WIDTH_SPACE: "\u200b",
}


@cache
def character_table() -> bytes:
    """A row of uint64 for each code point: its kind, and what it multiplies a word's hash by and then adds to it."""
    # All are folded in one call, with a NUL after each. A space stands in for NUL itself, and for surrogates.
    codes = np.arange(TABLE_SIZE, dtype="<u4")
    codes[0] = codes[0xD800:0xE000] = ord(" ")
    text = np.column_stack([codes, np.zeros_like(codes)]).tobytes().decode("utf-32-le")
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()).replace("\u2212", "-")
    folded = np.frombuffer(_ACCENTS.sub("", text).encode("utf-32-le"), "<u4")
    ends = np.flatnonzero(folded == 0)
    starts = np.append(0, ends[:-1] + 1)
    scales, values = np.ones(TABLE_SIZE, np.uint64), np.zeros(TABLE_SIZE, np.uint64)
    for place in range((ends - starts).max()):
        rows = np.flatnonzero(starts + place < ends)
        scales[rows] *= np.uint64(BASE)
        values[rows] = values[rows] * np.uint64(BASE) + folded[starts[rows] + place]
    kinds = np.where(starts < ends, _kinds_of(folded[starts]), IGNORED)
    return np.column_stack([kinds.astype(np.uint64), scales, values]).tobytes()


def _kinds_of(codes: np.ndarray) -> np.ndarray:
    def are_in(ranges: tuple[tuple[int, int], ...]) -> np.ndarray:
        return np.any([(low <= codes) & (codes <= high) for low, high in ranges], axis=0)

    categories = np.array(list(map(unicodedata.category, map(chr, codes.tolist()))))
    classes = categories.astype("U1")
    cases = [  # The first that holds counts.
        *((kind, np.isin(codes, list(map(ord, named)))) for kind, named in _NAMED.items()),
        (SIGN, categories == "Sm"),
        (SEPARATOR, np.isin(classes, ["P", "Z"]) | np.isin(categories, ["Cc", "Sc", "Sk"])),
        (IGNORED, categories == "Cf"),  # Soft hyphens, joiners and marks of direction.
        (WHOLE_WORD, are_in(_UNSPACED) | (categories == "So")),
        (VOWEL, are_in(_SYLLABIC) & (classes == "M")),
        (CONSONANT, are_in(_SYLLABIC) & (classes == "L")),
    ]
    return np.select([holds for _, holds in cases], [kind for kind, _ in cases], LETTER)
