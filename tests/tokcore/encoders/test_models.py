"""Published models give the ids of tokenizers, through the whole pipeline."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import BERT, ids_in, model, reference, sentences, vectors, write_jsonl
from tokcore import load_tokenizer
from tokcore.encoders.hf_accelerators import SEPARATOR

pytestmark = pytest.mark.slow

MODELS = [
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google-bert/bert-base-multilingual-cased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.mark.parametrize("name", MODELS)
def test_through_the_pipeline(cli, name):
    texts = [case["text"] for case in vectors("gpt2/gpt2.jsonl") if case["text"].strip()]
    texts += [*sentences(800), " ".join(sentences(200))]
    source = write_jsonl("a.jsonl", texts)
    cli("run", "--input", source, "--output", "out", "--tokenizer", model(name), "--parse-special-tokens")
    expected = reference(name, parse_special_tokens=True)
    assert ids_in("out") == [expected(text).ids for text in texts]


parts = st.sampled_from(["[SEP]", "[SE", "P]", " ", "\u0301", "\0", "Σ", "中", "##", "word", "x" * 60])


@pytest.mark.parametrize("parse", [False, True])
@given(st.lists(st.lists(parts | st.text(max_size=3), max_size=4).map("".join), min_size=1, max_size=8))
def test_joining_short_texts_changes_no_id(parse, texts):
    engine, texts = load_tokenizer(model(BERT), parse_special_tokens=parse).engine, texts * 30
    joined = engine._fastest.joiner.encode_bare(pa.array(texts))
    if SEPARATOR in "".join(texts):
        assert joined is None
    else:
        assert joined.to_arrow() == engine._reference.encode_bare(texts).to_arrow()


def test_a_text_that_holds_the_separator_is_not_joined():
    texts, expected = [*sentences(900), f"a{SEPARATOR}b"], reference(BERT)
    assert load_tokenizer(model(BERT)).encode_batch(texts).to_pylist() == [expected(text).ids for text in texts]
