"""Drops records by their words."""

from collections.abc import Mapping
from functools import partial

from tokcore.core.blocks import Block
from tokcore.core.words import count_words, has_word_longer_than
from tokcore.steps.options import WordLimits
from tokcore.steps.step import Apply, BuiltInStep
from tokcore.steps.unspaced import further_words, spaced_out


class Words(BuiltInStep[WordLimits]):
    """Every job ends its steps with this one, set by `--min-words` and the like."""

    name = "words"
    options_type = WordLimits
    counts_syllables = True

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return partial(filter_by_words, limits=self.options, counts_syllables=self.counts_syllables)


class SpacedWords(Words):
    """For ELMo, whose tokens are what lies between spaces, so that --max-words can keep a record within its length."""

    counts_syllables = False


def filter_by_words(block: Block, limits: WordLimits, counts_syllables: bool = True) -> Block:
    """Drops blank records and those outside `limits`. Each counts once, under the first reason that applies."""
    texts = block.texts
    words = count_words(texts, enough=limits.max_words + 1 if limits.max_words else limits.min_words or 1)
    faults = {"empty": words == 0}
    if counts_syllables and (limits.min_words or limits.max_words):
        words = words + further_words(
            texts, words <= limits.max_words if limits.max_words else words < limits.min_words
        )
    if limits.min_words:
        faults["too_few_words"] = words < limits.min_words
    if limits.max_words:
        faults["too_many_words"] = words > limits.max_words
    if limits.max_word_chars:
        faults["word_too_long"] = too_long = has_word_longer_than(texts, limits.max_word_chars)
        rows, spaced = spaced_out(texts, too_long & counts_syllables)
        too_long[rows] = has_word_longer_than(spaced, limits.max_word_chars)
    return block.drop(faults)
