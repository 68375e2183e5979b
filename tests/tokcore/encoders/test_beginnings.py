"""With --max-length, only the beginning of a long text is encoded, and no id changes."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model_folders import FOLDERS, trained
from tests.support import BERT, GPT2, VECTORS, model, write
from tokcore import load_tokenizer
from tokcore.encoders.hf_json import added_token

TOKENIZERS = {
    "bytes": lambda: "bytes",
    "elmo": lambda: "elmo",
    "gpt2": lambda: model(GPT2),
    "bert": lambda: model(BERT),
    "t5": lambda: model("google-t5/t5-small"),
    "unigram": lambda: model("google-t5/t5-small") / "spiece.model",
    "bpe": lambda: VECTORS / "sentencepiece/bpe320.model",
    "llama": lambda: FOLDERS / "spm-no-markers",
    "neox": lambda: FOLDERS / "neox-no-nfc",
}
each_tokenizer = pytest.mark.parametrize("name", TOKENIZERS)
PARTS = ["the ", "red", " ", "  ", "\n", "\u0301", "ͺ", "ﬁ", "'s", "12", "中", "▁", "</s>", "[SEP]", "Σ ", "\0", "a b"]


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr("tokcore.encoders.long_texts.LONG_TEXT", 100)


def largest_text(encoder, monkeypatch, *columns):
    sizes, encode = [], encoder.engine.encode_bare

    def watched(texts):
        sizes.extend(map(len, texts.to_pylist()))
        return encode(texts)

    monkeypatch.setattr(encoder.engine, "encode_bare", watched)
    assert encoder.frame(*map(pa.array, columns)).truncated.sum() == 1
    return max(sizes)


@each_tokenizer
def test_the_engine_sees_only_the_beginning(monkeypatch, name):
    encoder = load_tokenizer(TOKENIZERS[name](), max_length=8)
    assert largest_text(encoder, monkeypatch, ["a", "the red fox " * 100_000, "b"]) < 1000


def test_of_a_pair_too(monkeypatch):
    assert largest_text(load_tokenizer(model(BERT), max_length=8), monkeypatch, ["a"], ["red fox " * 100_000]) < 1000


@each_tokenizer
@pytest.mark.parametrize("parse", [False, True])
def test_no_id_changes(short_is_long, name, parse):
    how = {"tokenizer": TOKENIZERS[name](), "no_special_tokens": True, "parse_special_tokens": parse}
    whole, cut = load_tokenizer(**how), load_tokenizer(**how, max_length=12)

    @settings(max_examples=15)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        texts = ["".join(rng.choices(PARTS, k=rng.randrange(400))) for _ in range(6)]
        assert cut.encode_batch(texts).to_pylist() == [ids[:12] for ids in whole.encode_batch(texts).to_pylist()]

    check()


@pytest.mark.parametrize(("first", "second", "kept"), [(900, 800, (3, 2)), (800, 900, (2, 3)), (1, 900, (1, 4))])
def test_the_longer_text_of_a_pair_keeps_the_odd_token(short_is_long, first, second, kept):
    ids = load_tokenizer(model(BERT), max_length=8).frame(pa.array(["a " * first]), pa.array(["b " * second])).ids
    assert ids.values.tolist() == [101, *[1037] * kept[0], 102, *[1038] * kept[1], 102]


def words(path, **changes):
    vocab = {word: number for number, word in enumerate(["?", *"abcdefghijklmnopqrstuvwxyz123"])}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    definition["model"] = {"type": "WordLevel", "vocab": vocab, "unk_token": "?"}
    return write(path / "tokenizer.json", json.dumps(definition | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"normalizer": {"type": "Replace", "pattern": {"Regex": "a(?=.*z)"}, "content": "b"}},
        {"added_tokens": [added_token("a " * 999 + "z", 30, False)]},
        {"pre_tokenizer": None},
    ],
)
def test_a_tokenizer_that_looks_far_ahead_gets_the_whole_text(short_is_long, tmp_path, changes):
    path, text = words(tmp_path, **changes), "a " * 999 + "z"
    assert load_tokenizer(path, max_length=2).encode(text) == load_tokenizer(path).encode(text)[:2]


def test_pieces_that_join_words_get_the_whole_text(tmp_path, monkeypatch):
    path = write(tmp_path / "x.model", trained("bpe", user_defined_symbols="red▁fox"))
    text = "the red fox " * 6000
    assert largest_text(load_tokenizer(path, max_length=8), monkeypatch, [text]) == len(text)
