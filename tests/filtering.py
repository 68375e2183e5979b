"""Applies tokcore's steps and datatrove's filters to lists of texts, so that their verdicts can be compared."""

from functools import cache

import pyarrow as pa

from tokcore.core.blocks import block_of_strings
from tokcore.steps.execution import RunnableStep
from tokcore.steps.loader import load_steps
from tokcore.steps.options import read_step

# Each of datatrove's reasons, and the rule that tokcore names for it.
RULES = {
    "empty": "empty",
    "dup_para_frac": "duplicate_paragraphs",
    "dup_para_char_frac": "duplicate_paragraph_chars",
    "dup_line_frac": "duplicate_lines",
    "dup_line_char_frac": "duplicate_line_chars",
    **{f"top_{n}_gram": f"top_{n}_gram" for n in range(2, 5)},
    **{f"duplicated_{n}_n_grams": f"repeated_{n}_grams" for n in range(5, 11)},
    "gopher_short_doc": "too_few_words",
    "gopher_long_doc": "too_many_words",
    "gopher_below_avg_threshold": "short_words",
    "gopher_above_avg_threshold": "long_words",
    "gopher_too_many_hashes": "hashes",
    "gopher_too_many_ellipsis": "ellipses",
    "gopher_too_many_bullets": "bullet_lines",
    "gopher_too_many_end_ellipsis": "ellipsis_lines",
    "gopher_below_alpha_threshold": "few_letter_words",
    "gopher_enough_stop_words": "few_stop_words",
    "lorem_ipsum": "lorem_ipsum",
    "curly_bracket": "curly_bracket",
    "too_few_sentences": "too_few_sentences",
    "line_punct_ratio": "few_punctuated_lines",
    "short_line_ratio": "short_lines",
    "char_dup_ratio": "duplicate_line_chars",
    "list_ratio": "newlines",
}


@cache
def step(call):
    return RunnableStep(load_steps([read_step(call, "")])[0])


def verdicts(texts, *calls):
    """For each text, the rule that drops it and None, or "keep" and the text that is left."""
    block = block_of_strings(texts)
    for call in calls:
        block = step(call)(block)
    return outcomes(block)


def outcomes(block):
    found = {row: (each.reason.rpartition(":")[2], None) for each in block.trail.dropped for row in each.rows}
    found |= {row: ("keep", text) for row, text in zip(block.trail.rows, block.texts.to_pylist(), strict=True)}
    return [found[row] for row in range(block.trail.read)]


def in_our_words(theirs):
    return [(RULES.get(reason, reason), text) for reason, text in theirs]


@cache
def split_words(text):
    from tokcore.steps.text.words import words_of

    return words_of(pa.array([text])).strings.to_pylist()


def lend_splitters(set_attribute):
    """Makes datatrove's filters split words and count sentences as tokcore does."""
    from datatrove.pipeline import filters

    from tokcore.steps.text.words import count_sentences

    for module in (filters.gopher_repetition_filter, filters.gopher_quality_filter, filters.fineweb_quality_filter):
        set_attribute(module, "split_into_words", lambda text, language: split_words(text))
    set_attribute(
        filters.c4_filters, "split_into_sentences", lambda text, _: range(count_sentences(pa.array([text]))[0])
    )
