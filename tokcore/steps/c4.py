"""Keeps the lines that read like sentences, by the rules of C4 (Raffel et al., 2020) as datatrove has them."""

import functools
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.options import Count, Options, Positive, option
from tokcore.core.words import SPACES, has_word_longer_than
from tokcore.steps.step import BuiltInStep
from tokcore.steps.text.spans import Spans, Texts, decimal_digits, split_lines
from tokcore.steps.text.words import count_sentences

_PHRASES = {  # By the option that looks for them.
    "lorem_ipsum": ("lorem ipsum",),
    "javascript": ("javascript",),
    "policy": ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies"),
    "curly_bracket": ("{",),
}
_KELVIN = "\u212a"  # Its lower case is k.


class C4Options(Options, frozen=True, kw_only=True):
    max_word_chars: Annotated[Positive, option("drop a line that has a longer word", "N")] = 1000
    citations: Annotated[bool, option("delete [1], [edit] and [citation needed]")] = True
    terminal_punctuation: Annotated[bool, option("drop a line that does not end as a sentence does")] = True
    min_line_words: Annotated[Count, option("drop a line that has fewer words", "N")] = 3
    lorem_ipsum: Annotated[bool, option("drop a text that has 'lorem ipsum'")] = True
    javascript: Annotated[bool, option("drop a line that has 'javascript'")] = True
    curly_bracket: Annotated[bool, option("drop a text that has {")] = True
    policy: Annotated[bool, option("drop a line about cookies, privacy or terms of use")] = True
    min_sentences: Annotated[Count, option("drop a text that has fewer sentences left", "N")] = 5


class C4(BuiltInStep[C4Options]):
    name = "c4"
    options_type = C4Options
    version = "1"

    def apply(self, block: Block) -> Block:
        lines = split_lines(Texts(block.texts)).stripped()
        strings, wanted = self._sentence_lines(lines)
        found = self._phrases_in(strings, wanted)
        # Some lines drop their whole text. The first such line gives the reason.
        condemning = np.flatnonzero(found["lorem_ipsum"] | (found["curly_bracket"] & ~found["javascript"]))
        rows, first = np.unique(lines.rows[condemning], return_index=True)
        lorem_ipsum, condemned = np.zeros((2, len(block.records)), bool)
        lorem_ipsum[rows], condemned[rows] = found["lorem_ipsum"][condemning[first]], True
        wanted &= ~found["javascript"] & ~found["policy"]
        lines, strings = lines.where(wanted), strings.filter(wanted)
        too_short = self._has_too_few_sentences(lines, strings)
        block = self.drop(
            block, {"lorem_ipsum": lorem_ipsum, "curly_bracket": condemned, "too_few_sentences": too_short}
        )
        return block.with_texts(_joined(strings, lines.offsets).filter(~condemned & ~too_short))

    def _sentence_lines(self, lines: Spans) -> tuple[pa.Array, np.ndarray]:
        """The lines without their citations, and which of them have the shape of a sentence."""
        rules, strings = self.options, lines.strings
        wanted = lines.count_unspaced(rules.min_line_words) >= rules.min_line_words
        long = lines.ends - lines.starts > rules.max_word_chars
        wanted[long] &= ~has_word_longer_than(strings.filter(long), rules.max_word_chars)
        citing = np.zeros(len(strings), bool)
        citing[np.searchsorted(lines.ends, np.flatnonzero(lines.texts.data == ord("[")), "right")] = rules.citations
        if citing.any():
            citation = rf"\[([{decimal_digits()}]*|edit|citation needed)\]"
            strings = pc.replace_with_mask(
                strings, citing, pc.replace_substring_regex(strings.filter(citing), citation, "")
            )
        if rules.terminal_punctuation:
            punctuated = functools.reduce(pc.or_, (pc.ends_with(strings, mark) for mark in ".?!\"'"))
            wanted &= np.asarray(pc.and_not(punctuated, pc.ends_with(strings, "...")))
        return strings, wanted

    def _phrases_in(self, strings: pa.Array, wanted: np.ndarray) -> dict[str, np.ndarray]:
        """Few lines have any phrase, so one search finds them before each rule has its own."""
        suspects = wanted & _have(strings, sum(_PHRASES.values(), ()))
        found, strings = {rule: np.zeros(len(strings), bool) for rule in _PHRASES}, strings.filter(suspects)
        for rule, phrases in _PHRASES.items():
            if getattr(self.options, rule):
                found[rule][suspects] = _have(strings, phrases)
        return found

    def _has_too_few_sentences(self, lines: Spans, strings: pa.Array) -> np.ndarray:
        """Each line has at least one sentence, so only texts with few lines need to be split into words."""
        sentences = np.ones(len(strings), np.int64)
        unsure = (lines.counts < self.options.min_sentences)[lines.rows]
        sentences[unsure] = count_sentences(strings.filter(unsure))
        return lines.sums(sentences) < self.options.min_sentences


def _have(strings: pa.Array, phrases: tuple[str, ...]) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(strings, _in_any_case(phrases)))


@functools.cache
def _in_any_case(phrases: tuple[str, ...]) -> str:
    """As `phrase in line.lower()`. Arrow's ignore_case would differ, since it takes a long s for an s."""
    return "|".join("".join(f"[{c}{c.upper()}{_KELVIN if c == 'k' else ''}]" for c in phrase) for phrase in phrases)


def _joined(lines: pa.Array, offsets: np.ndarray) -> pa.Array:
    texts = pc.binary_join(pa.LargeListArray.from_arrays(offsets, lines), pa.scalar("\n", lines.type))
    return pc.utf8_trim(texts, SPACES)
