"""Drops texts that repeat themselves, by the rules of Gopher (Rae et al., 2021) as datatrove has them."""

from typing import Annotated

import numpy as np

from tokcore.core.blocks import Block
from tokcore.core.options import Options, option
from tokcore.steps.options import Ratio
from tokcore.steps.step import BuiltInStep
from tokcore.steps.text.ngrams import NGrams
from tokcore.steps.text.spans import are_repeats, share, split_at_newlines
from tokcore.steps.text.words import split


def _above(what: str) -> object:
    return option(f"drop a text above this share of {what}", "SHARE")


class GopherRepetitionOptions(Options, frozen=True, kw_only=True):
    """Each is named as the reason that it gives."""

    duplicate_paragraphs: Annotated[Ratio, _above("duplicates among its paragraphs")] = 0.3
    duplicate_paragraph_chars: Annotated[Ratio, _above("characters in duplicate paragraphs")] = 0.2
    duplicate_lines: Annotated[Ratio, _above("duplicates among its lines")] = 0.3
    duplicate_line_chars: Annotated[Ratio, _above("characters in duplicate lines")] = 0.2
    top_2_gram: Annotated[Ratio, _above("characters in its commonest 2 words")] = 0.2
    top_3_gram: Annotated[Ratio, _above("characters in its commonest 3 words")] = 0.18
    top_4_gram: Annotated[Ratio, _above("characters in its commonest 4 words")] = 0.16
    repeated_5_grams: Annotated[Ratio, _above("characters in repeats of 5 words")] = 0.15
    repeated_6_grams: Annotated[Ratio, _above("characters in repeats of 6 words")] = 0.14
    repeated_7_grams: Annotated[Ratio, _above("characters in repeats of 7 words")] = 0.13
    repeated_8_grams: Annotated[Ratio, _above("characters in repeats of 8 words")] = 0.12
    repeated_9_grams: Annotated[Ratio, _above("characters in repeats of 9 words")] = 0.11
    repeated_10_grams: Annotated[Ratio, _above("characters in repeats of 10 words")] = 0.1


class GopherRepetition(BuiltInStep[GopherRepetitionOptions]):
    name = "gopher_repetition"
    options_type = GopherRepetitionOptions
    version = "1"

    def apply(self, block: Block) -> Block:
        texts = split(block.texts)
        whole, ngrams = texts.words.texts.whole, NGrams(texts.words)
        shares = {}
        parts = {"paragraph": split_at_newlines(whole.stripped(), 2), "line": split_at_newlines(whole, 1)}
        for part, spans in parts.items():
            repeats = spans.where(are_repeats(spans))
            shares[f"duplicate_{part}s"] = share(repeats.counts, spans.counts)
            shares[f"duplicate_{part}_chars"] = share(repeats.sums(repeats.lengths), whole.lengths)
        for n in range(2, 5):
            harmless = np.floor(min(getattr(self.options, f"top_{n}_gram"), n) * whole.lengths)
            shares[f"top_{n}_gram"] = share(ngrams.commonest(n, harmless), whole.lengths)
        shares |= {f"repeated_{n}_grams": share(ngrams.repeated(n), whole.lengths) for n in range(5, 11)}
        faults = {"empty": whole.lengths == 0} | {rule: shares[rule] > getattr(self.options, rule) for rule in shares}
        return texts.filtered(block, faults, self.drop)
