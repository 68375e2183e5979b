"""Drops texts that do not read like English prose, by the rules of Gopher (Rae et al., 2021) as datatrove has them."""

from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.errors import UsageError
from tokcore.core.options import Count, Name, Options, Positive, option
from tokcore.steps.options import Ratio, Share, require_order
from tokcore.steps.step import BuiltInStep
from tokcore.steps.text.spans import LETTER, NOT_A_MARK, share, split_lines
from tokcore.steps.text.words import contents_of, count_distinct, split

_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")


class GopherQualityOptions(Options, frozen=True, kw_only=True):
    min_words: Annotated[Count, option("the fewest words that are not punctuation", "N")] = 50
    max_words: Annotated[Positive, option("the most words that are not punctuation", "N")] = 100_000
    min_word_length: Annotated[Ratio, option("the lowest mean length of those words", "NUMBER")] = 3.0
    max_word_length: Annotated[Ratio, option("the highest mean length of those words", "NUMBER")] = 10.0
    max_hashes: Annotated[Ratio, option("the most # for each word", "NUMBER")] = 0.1
    max_ellipses: Annotated[Ratio, option("the most ellipses for each word", "NUMBER")] = 0.1
    max_bullet_lines: Annotated[Share, option("the highest share of lines that start with a bullet", "SHARE")] = 0.9
    max_ellipsis_lines: Annotated[Share, option("the highest share of lines that end in an ellipsis", "SHARE")] = 0.3
    min_letter_words: Annotated[Share, option("the lowest share of words that have a letter", "SHARE")] = 0.8
    min_stop_words: Annotated[Count, option("the fewest distinct stop words", "N")] = 2
    stop_words: Annotated[tuple[Name, ...], option("words that any prose has", "WORD,WORD")] = _STOP_WORDS

    def __post_init__(self) -> None:
        require_order(self, "min_words", "max_words")
        require_order(self, "min_word_length", "max_word_length")
        if self.min_stop_words > len(set(self.stop_words)):
            raise UsageError(f"min_stop_words={self.min_stop_words} is more than stop_words has: nothing would pass.")


class GopherQuality(BuiltInStep[GopherQualityOptions]):
    name = "gopher_quality"
    options_type = GopherQualityOptions
    version = "1"

    def apply(self, block: Block) -> Block:
        limits, texts = self.options, split(block.texts)
        words = texts.words
        kinds, lengths = contents_of(words)
        is_real = (kinds & NOT_A_MARK) != 0
        real_words = words.sums(is_real)
        mean_length = share(words.sums(lengths * is_real), real_words)
        hashes, ellipses = words.texts.count("#"), words.texts.count("...") + words.texts.count("…")
        lines = split_lines(words.texts).stripped()
        bullet_lines, ellipsis_lines = lines.sums(lines.start_with("•", "-")), lines.sums(lines.end_with("...", "…"))
        stop_words = count_distinct(words, pc.unique(pa.array(limits.stop_words, pa.string())), limits.min_stop_words)
        faults = {
            "too_few_words": real_words < limits.min_words,
            "too_many_words": real_words > limits.max_words,
            "short_words": mean_length < limits.min_word_length,
            "long_words": mean_length > limits.max_word_length,
            "hashes": share(hashes, words.counts) > limits.max_hashes,
            "ellipses": share(ellipses, words.counts) > limits.max_ellipses,
            "bullet_lines": share(bullet_lines, lines.counts) > limits.max_bullet_lines,
            "ellipsis_lines": share(ellipsis_lines, lines.counts) > limits.max_ellipsis_lines,
            "few_letter_words": share(words.sums((kinds & LETTER) != 0), words.counts) < limits.min_letter_words,
            "few_stop_words": stop_words < limits.min_stop_words,
        }
        return texts.filtered(block, faults, self.drop)
