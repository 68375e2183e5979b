"""What holds for the quality filters whatever their rules are. tests/judged compares the rules with datatrove's."""

import gc
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.filtering import split_words, step, verdicts
from tests.pages import pages, prose
from tokcore.core.blocks import block_of_strings
from tokcore.core.errors import UsageError
from tokcore.steps.text import ngrams, spans
from tokcore.steps.text.words import count_sentences

FILTERS = ("gopher_repetition", "gopher_quality", "c4", "fineweb_quality")
# What spaCy 3.8's English tokenizer gives.
SPLIT = {
    "Don't (Mr. Lee's \"well-kept\" U.S. mill), ok?!": "Do n't ( Mr. Lee 's \" well - kept \" U.S. mill ) , ok ? !",
    "$5.50, 10km, 50% of 1,000... 3-4 at 5pm": "$ 5.50 , 10 km , 50 % of 1,000 ... 3 - 4 at 5 pm",
    "See https://a-b.org/c-d?e=f or me-too@a.org.": "See https://a-b.org/c-d?e=f or me-too@a.org .",
    "it’s end.Next and/or this/that :) 🙂🙂 é—ü": "it ’s end . Next and/or this / that :) 🙂 🙂 é — ü",
}


@pytest.mark.parametrize("text", SPLIT)
def test_words_are_split_as_spacy_splits_them(text):
    assert split_words(text) == SPLIT[text].split()


def test_sentences_are_counted_as_spacy_counts_them():
    texts = ['One. "Two!" Three', "Mr. Lee paid 3.50 in the U.S. today.", "Well... no?!"]
    assert count_sentences(pa.array(texts)).tolist() == [3, 1, 1]


@given(st.text() | st.text("a1.'’s-@:/ (é🙂"))
def test_the_words_hold_all_but_the_spaces(text):
    assert "".join(split_words(text)) == "".join(text.split())


@pytest.mark.parametrize("name", FILTERS)
def test_a_block_is_freed_without_the_garbage_collector(name):
    """Arrays never set the collector off, so blocks in a reference cycle would pile up for the whole job."""
    texts = pages(20)
    verdicts(texts, name)  # Compiling leaves cycles of its own.
    while gc.collect():  # An earlier test's finalizers can leave more.
        pass
    gc.disable()
    try:
        verdicts(texts, name)
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_the_table_of_characters_is_unicodes():
    known = [chr(code) for code in range(sys.maxunicode) if unicodedata.ucd_3_2_0.category(chr(code)) not in "Cn Cs"]
    data = np.frombuffer("".join(known).encode(), np.uint8)
    kinds = spans.kinds_of(data, np.flatnonzero(data >= 0xC0))[data & 0xC0 != 0x80]
    for kind, has in ((spans.LETTER, str.isalpha), (spans.SPACE, str.isspace)):
        assert (kinds & kind != 0).tolist() == list(map(has, known))


@pytest.mark.parametrize("name", FILTERS)
def test_a_verdict_does_not_depend_on_the_batch(name):
    texts = ["", "a.", ".b\r", "\nc", *pages(50, seed=1), ""]
    together = verdicts(texts, name)
    assert together == [verdicts([text], name)[0] for text in texts] == verdicts(texts[::-1], name)[::-1]
    assert len({reason for reason, _ in together}) > 2
    assert verdicts([], name) == []


def test_a_verdict_does_not_depend_on_the_hashes(monkeypatch):
    texts = pages(150, seed=2)
    expected = verdicts(texts, "gopher_repetition")
    monkeypatch.setattr(ngrams.secrets, "randbelow", lambda _: -2)  # A base of 0, at which most hashes collide.
    assert verdicts(texts, "gopher_repetition") == expected


@pytest.mark.parametrize("name", FILTERS)
def test_long_runs_of_anything_get_a_verdict(name):
    """Each is so long that a rule which took quadratic time would not end."""
    texts = [
        piece * (300_000 // len(piece)) for piece in ("a", "a ", ".", "(", ")", "a.", "a@", "\n", "[1", "'s", "🙂")
    ]
    assert len(verdicts(texts, name)) == len(texts)


def test_drops_are_counted_by_rule_and_changes_by_step():
    block = block_of_strings([prose(0), prose(1) + "\nHome", prose(2) + " {x}.", "Short", "spam\n" * 9])
    for name in FILTERS:
        block = step(name)(block)
    dropped = {"gopher_repetition:duplicate_lines": 1, "gopher_quality:too_few_words": 1, "c4:curly_bracket": 1}
    assert (block.counts.dropped, block.counts.changed) == (dropped, {"c4": 1})
    assert block.texts.to_pylist() == [prose(0), prose(1)]


def test_an_option_that_is_switched_off_counts_in_the_definition():
    assert step("c4 policy=false").step.record.options["policy"] is False
    assert step("c4 policy=true").step.record == step("c4").step.record


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("gopher_qualty", "Did you mean gopher_quality?"),
        ("c4 min_sentence=2", "Did you mean min_sentences?"),
        ("fineweb_quality max_short_lines=67", "max_short_lines cannot be '67': give a number from 0 to 1"),
        ("gopher_repetition top_2_gram=nan", "top_2_gram cannot be 'nan': give a number of at least 0"),
        ("gopher_quality min_words=9 max_words=8", "nothing would pass"),
        ("gopher_quality stop_words=der", "nothing would pass"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    with pytest.raises(UsageError, match=message):
        step(call)
