import sys
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokcore.core.blocks import block_of_strings
from tokcore.core.columns import TEXT
from tokcore.core.words import count_words
from tokcore.steps.options import WordLimits
from tokcore.steps.words import filter_by_words

SPACES = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]
NEARLY_SPACES = "\x00\x08\x0e\x1b!\x84\x86\xa1\u180e\u200b\u2027\u202a\u2060\u3001\ufeffàÅ"
pieces = st.sampled_from([*SPACES, *NEARLY_SPACES, "word", "é", "한글", "🙂", "x" * 40, "\u3000" * 30])
texts = st.lists(
    st.builds(lambda parts, n: "".join(parts) * n, st.lists(pieces, max_size=12), st.sampled_from([1, 40]))
)


def test_every_character_divides_words_or_not_as_in_str_split():
    every = [f"a{chr(code)}b" for code in range(sys.maxunicode + 1) if not 0xD800 <= code <= 0xDFFF]
    assert count_words(pa.array(every)).tolist() == [len(text.split()) for text in every]


def fault(text, limits):
    words = text.split()
    if not words:
        return "empty"
    if len(words) < (limits.min_words or 0):
        return "too_few_words"
    if len(words) > (limits.max_words or len(words)):
        return "too_many_words"
    return "word_too_long" if limits.max_word_chars and max(map(len, words)) > limits.max_word_chars else None


@settings(max_examples=400)
@given(texts, st.none() | st.integers(0, 3), st.none() | st.integers(3, 9), st.none() | st.integers(1, 45))
def test_filtering_equals_a_loop_over_str_split(records, fewest, most, chars):
    limits = WordLimits(min_words=fewest, max_words=most, max_word_chars=chars)
    block = filter_by_words(block_of_strings(records), limits)
    assert block.records[TEXT].to_pylist() == [text for text in records if not fault(text, limits)]
    assert block.counts.dropped == Counter(filter(None, (fault(text, limits) for text in records)))


def test_a_space_that_the_first_glance_cuts_in_two_is_no_word():
    records = [" " * shift + "\u3000" * 200 for shift in range(3)]
    assert filter_by_words(block_of_strings(records), WordLimits()).counts.dropped == {"empty": 3}


@pytest.mark.parametrize(
    ("text", "words", "longest"),
    [
        ("我爱你。", 3, 1),
        ("「コーヒーを飲む」", 7, 1),
        ("我用Python写，Rust 也 写", 7, 6),
        ("one - two 𠮷野家", 6, 3),
        ("ฉันรักเธอ", 3, 1),
        ("ຂ້ອຍຮັກເຈົ້າ", 4, 1),
        ("ខ្ញុំស្រលាញ់អ្នក", 6, 1),
        ("မင်္ဂလာပါ", 3, 1),
        ("བཀྲ་ཤིས་བདེ་ལེགས།", 4, 4),
        ("见https://example.com/page", 2, 24),
    ],
)
def test_a_syllable_is_a_word_where_no_spaces_divide_words(text, words, longest):
    def passes(**limits):
        return text in filter_by_words(block_of_strings(["中", "a", text, ""]), WordLimits(**limits)).texts.to_pylist()

    assert passes(min_words=words) and passes(min_words=words, max_words=words, max_word_chars=longest)
    assert not passes(min_words=words + 1) and not passes(max_words=words - 1)
    assert longest == 1 or not passes(max_word_chars=longest - 1)
