"""The step `words`, which drops records by the number and the length of their words.

Some scripts put no space between words. Without a dictionary, a syllable has to stand for a word there.
"""

import unicodedata
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.ragged import Ragged, offsets_of, slices_of
from tokcore.core.words import count_words, has_word_longer_than
from tokcore.steps.options import WordLimits
from tokcore.steps.step import BuiltInStep

_SPACE, _PUNCTUATION, _LETTER, _SYLLABLE, _PART_OF_SYLLABLE, _TSHEG = range(6)
_RANGES = {
    # Chinese characters and kana, which `export` also takes for words.
    _SYLLABLE: (
        *((0x2E80, 0x2FDF), (0x3005, 0x3007), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF)),
        *((0xFF66, 0xFF9D), (0x20000, 0x3FFFF)),
    ),
    _PART_OF_SYLLABLE: ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF)),  # Thai and Lao, Burmese, Khmer.
    _TSHEG: ((0x0F0B, 0x0F0D),),  # Tibetan ends each syllable in one of these marks.
}
_PARTS_A_SYLLABLE = 3  # Characters, with the vowel and tone marks.
_UNSPACED = "[" + "".join(f"{chr(low)}-{chr(high)}" for ranges in _RANGES.values() for low, high in ranges) + "]"
_SLICE_BYTES = 1 << 20


class WordFilter(BuiltInStep[WordLimits]):
    """Every job ends its steps with this one, set by `--min-words` and the like."""

    name = "words"
    options_type = WordLimits
    counts_syllables = True

    def apply(self, block: Block) -> Block:
        return filter_by_words(block, self.options, self.counts_syllables)


class SpacedWords(WordFilter):
    """For ELMo, whose tokens are what lies between spaces, so that --max-words can keep a record within its length."""

    counts_syllables = False


def filter_by_words(block: Block, limits: WordLimits, counts_syllables: bool = True) -> Block:
    """Drops blank records and those outside `limits`. Each counts once, under the first reason that applies."""
    texts = block.texts
    words = count_words(texts, enough=limits.max_words + 1 if limits.max_words else limits.min_words or 1)
    faults = {"empty": words == 0}
    if counts_syllables and (limits.min_words or limits.max_words):
        undecided = words <= limits.max_words if limits.max_words else words < limits.min_words
        words = words + further_words(texts, undecided)
    if limits.min_words:
        faults["too_few_words"] = words < limits.min_words
    if limits.max_words:
        faults["too_many_words"] = words > limits.max_words
    if limits.max_word_chars:
        faults["word_too_long"] = too_long = has_word_longer_than(texts, limits.max_word_chars)
        rows = _unspaced_among(texts, too_long & counts_syllables)
        if len(rows):
            spaced = pc.replace_substring_regex(texts.take(rows), f"{_UNSPACED}+", " ")
            too_long[rows] = has_word_longer_than(spaced, limits.max_word_chars)
    return block.drop(faults)


# The scripts that have no spaces.


def further_words(texts: pa.Array, wanted: np.ndarray) -> np.ndarray:
    """How many more words each wanted text has than str.split() finds."""
    counts, rows = np.zeros(len(texts), np.int64), _unspaced_among(texts, wanted)
    if len(rows):
        counts[rows] = np.concatenate([_count(each) for each in slices_of(texts.take(rows), _SLICE_BYTES)])
    return counts


def _unspaced_among(texts: pa.Array, wanted: np.ndarray) -> np.ndarray:
    text = Ragged.from_bytes(texts)
    if not wanted.any() or text.values.max(initial=0) < 0xE0:
        return np.zeros(0, np.int64)
    at = np.flatnonzero(text.values >= 0xE0)
    at = at[(text.values[at] != 0xE2) | (text.values[at + 1] >= 0xBA)]  # Not curly quotes, dashes and the like.
    rows = np.flatnonzero(wanted & (np.diff(np.searchsorted(at, text.offsets)) > 0))
    return rows[np.asarray(pc.match_substring_regex(texts.take(rows), _UNSPACED))]


def _count(texts: pa.Array) -> np.ndarray:
    """The words that begin with no space before them. Punctuation is no word, and is passed over."""
    codes = np.frombuffer(Ragged.from_bytes(texts).values.tobytes().decode().encode("utf-32-le"), "<u4")
    every = Ragged(_kinds().take(codes, mode="clip"), offsets_of(pc.utf8_length(texts).to_numpy()))
    counted = every.values != _PUNCTUATION
    text = Ragged(every.values[counted], offsets_of(every.sums(counted)))
    kinds, before = text.values, np.roll(text.values, 1)
    before[text.offsets[:-1][text.lengths > 0]] = _SPACE
    begins = (kinds == _SYLLABLE) | ((kinds != before) & (kinds != _SPACE) & (kinds != _TSHEG))
    parts = np.flatnonzero(kinds == _PART_OF_SYLLABLE)
    run_starts = np.maximum.accumulate(np.where(begins[parts], parts, 0))
    begins[parts] = (parts - run_starts) % _PARTS_A_SYLLABLE == 0
    return text.sums(begins & (before != _SPACE))


@cache
def _kinds() -> np.ndarray:
    """By code point. The last entry stands for all that are higher."""
    kinds = np.full(0x40001, _LETTER, np.uint8)
    for kind, ranges in _RANGES.items():
        for low, high in ranges:
            kinds[low : high + 1] = kind
    for code in (*range(0x3100), *range(0xFE00, 0x10000)):
        category = unicodedata.category(chr(code))
        if chr(code).isspace():
            kinds[code] = _SPACE
        elif kinds[code] != _TSHEG and (category[0] == "P" or category in ("Sm", "Sc", "Sk", "Cf")):
            kinds[code] = _PUNCTUATION
    kinds[[0x3099, 0x309A, *range(0xFE00, 0xFE10)]] = _PUNCTUATION  # These belong to the character before them.
    return kinds
