"""Drops texts that look like lists or menus, by the rules of FineWeb (Penedo et al., 2024) as datatrove has them."""

from typing import Annotated

import numpy as np

from tokcore.core.blocks import Block
from tokcore.core.options import Count, Options, option
from tokcore.steps.options import Ratio, Share
from tokcore.steps.step import BuiltInStep
from tokcore.steps.text.spans import ENDS_SENTENCE, Texts, are_repeats, share, split_at_newlines
from tokcore.steps.text.words import words_of

_TINY = 1e-9  # In place of a limit of 0, which cannot be divided by.


class FineWebOptions(Options, frozen=True, kw_only=True):
    min_punctuated_lines: Annotated[Share, option("the lowest share of lines that end a sentence", "SHARE")] = 0.12
    max_short_lines: Annotated[Share, option("the highest share of short lines", "SHARE")] = 0.67
    short_line_chars: Annotated[Count, option("the most characters that a short line has", "N")] = 30
    max_duplicate_line_chars: Annotated[Share, option("the highest share of text in duplicate lines", "SHARE")] = 0.01
    max_newlines: Annotated[Ratio, option("the most newlines for each word", "NUMBER")] = 0.3


class FineWebQuality(BuiltInStep[FineWebOptions]):
    name = "fineweb_quality"
    options_type = FineWebOptions
    version = "1"

    def apply(self, block: Block) -> Block:
        limits, texts = self.options, Texts(block.texts)
        lines = split_at_newlines(texts.whole, 1)
        stripped = lines.stripped()
        lines = lines.where(stripped.starts < stripped.ends)
        punctuated = lines.sums((texts.kinds[lines.ends - 1] & ENDS_SENTENCE) != 0)
        short = lines.sums(lines.lengths <= limits.short_line_chars)
        duplicate_chars, newlines = lines.sums(lines.lengths * are_repeats(lines)), texts.count("\n")
        faults = {
            "empty": lines.counts == 0,
            "few_punctuated_lines": share(punctuated, lines.counts) < limits.min_punctuated_lines,
            "short_lines": share(short, lines.counts) > limits.max_short_lines,
            "duplicate_line_chars": share(duplicate_chars, texts.whole.lengths - newlines)
            > limits.max_duplicate_line_chars,
            "newlines": self._has_too_many(newlines, texts, block),
        }
        return self.drop(block, faults)

    def _has_too_many(self, newlines: np.ndarray, texts: Texts, block: Block) -> np.ndarray:
        """Splitting at marks only adds words, so most texts pass on a count of what lies between spaces."""
        enough = (newlines / max(self.options.max_newlines, _TINY)).astype(np.int64) + 2
        above = share(newlines, texts.whole.count_unspaced(enough)) > self.options.max_newlines
        if above.any():
            words = words_of(block.texts.filter(above))
            above[above] = share(newlines[above], words.counts) > self.options.max_newlines
        return above
