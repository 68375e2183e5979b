"""Finds words as str.split() does, in the UTF-8 bytes of many records at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.ragged import Ragged

LINE_ENDS = "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"  # As str.splitlines has them.
SPACES = LINE_ENDS + "\t\x1f \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
# The spaces that take two bytes and three, each as one number.
_SPACE_CODES = {
    size: np.sort([int.from_bytes(c.encode()) for c in SPACES if len(c.encode()) == size]) for size in (2, 3)
}
_BYTES_A_WORD = 16  # A generous guess, which decides only how much of a record is looked at first.


def count_words(texts: pa.Array, enough: int | None = None) -> np.ndarray:
    """`len(text.split())` of each text. Counting may stop once a text has `enough` words."""
    text = Ragged.from_bytes(texts)
    return _count_all(text) if enough is None else _count_enough(text, enough, _BYTES_A_WORD * (enough + 1))


def word_spans(text: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each word starts and ends in `text.values`, and the offsets that divide the words among the records."""
    inside = _in_word(text.values)
    first = _first_bytes(text, inside)
    inside[:-1] &= first[1:] | ~inside[1:]
    starts = np.flatnonzero(first)
    return starts, np.flatnonzero(inside) + 1, np.searchsorted(starts, text.offsets)


def has_word_longer_than(texts: pa.Array, chars: int) -> np.ndarray:
    text = Ragged.from_bytes(texts)
    starts, ends, offsets = word_spans(text)
    suspects = np.flatnonzero(ends - starts > chars)
    words = text.spans(starts[suspects], ends[suspects]).to_bytes().view(pa.large_string())
    return np.diff(np.searchsorted(suspects[pc.utf8_length(words).to_numpy() > chars], offsets)) > 0


def _count_all(text: Ragged) -> np.ndarray:
    return text.sums(_first_bytes(text, _in_word(text.values)))


def _count_enough(text: Ragged, enough: int, glance: int) -> np.ndarray:
    """The first `glance` bytes of a long record mostly settle it."""
    if len(text.values) <= 3 * glance * len(text):
        return _count_all(text)
    counts, unsure = np.zeros(len(text), np.int64), np.arange(len(text))
    while len(unsure):
        starts, lengths = text.offsets[unsure], text.lengths[unsure]
        counts[unsure] = _count_all(text.spans(starts, starts + np.minimum(lengths, glance)))
        # The cut may split a space, and so invent one word.
        unsure, glance = unsure[(counts[unsure] <= enough) & (lengths > glance)], 6 * glance
    return counts


def _in_word(data: np.ndarray) -> np.ndarray:
    """Marks each byte that is no part of a space."""
    # Subtraction wraps around, so one comparison tests a range: 9 to 13, and 28 to 32.
    inside = (data - np.uint8(9) > 4) & (data - np.uint8(28) > 4)
    if data.max(initial=0) < 0xC2:
        return inside
    for size, leads in ((2, data == 0xC2), (3, data - np.uint8(0xE1) < 3)):
        at = np.flatnonzero(leads[: max(len(data) - size + 1, 0)])
        codes = sum(data[at + i].astype(np.int32) << 8 * (size - 1 - i) for i in range(size))
        spaces = _SPACE_CODES[size]
        is_space = spaces.take(np.searchsorted(spaces, codes), mode="clip") == codes
        inside[at[is_space][:, None] + np.arange(size)] = False
    return inside


def _first_bytes(text: Ragged, inside: np.ndarray) -> np.ndarray:
    first = inside.copy()
    first[1:] &= ~inside[:-1]
    starts = text.offsets[:-1][text.lengths > 0]
    first[starts] = inside[starts]
    return first
