import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokcore
from tests.support import vectors, write_jsonl
from tokcore.encoders.elmo import batch_to_ids

CASES = vectors("elmo/elmo.jsonl")
PLAIN = [case for case in CASES if case["words"] == case["text"].split()]
PADDING = [261] * 50


def test_vectors():
    assert [batch_to_ids([case["words"]])[0].tolist() for case in CASES] == [case["ids"] for case in CASES]
    for case in vectors("elmo/batches.jsonl"):
        assert batch_to_ids(case["batch"]).tolist() == case["ids"]
    encoder = tokcore.load_tokenizer("elmo")
    assert encoder.encode_batch([case["text"] for case in PLAIN]).to_pylist() == [case["ids"] for case in PLAIN]


def test_edges_of_batch_to_ids():
    assert (batch_to_ids([]).shape, batch_to_ids([[], []]).shape) == ((0, 0, 50), (2, 0, 50))
    assert batch_to_ids([["a\ud800"]]).tolist() == batch_to_ids([["a"]]).tolist()
    with pytest.raises(TypeError, match="Split"):
        batch_to_ids(["not split"])


def row(word):
    middle = {"<S>": [257], "</S>": [258]}.get(word) or [byte + 1 for byte in word.encode()[:48]]
    return [259, *middle, 260, *PADDING][:50]


parts = st.sampled_from(["<S>", "</S>", "<", " ", "\xa0", "\u2003", "\x1c", "\0", "é" * 23, "x"]) | st.text(max_size=3)


@given(st.lists(st.lists(parts, max_size=8).map("".join), max_size=6))
def test_a_batch_has_a_row_for_each_word_of_str_split(texts):
    expected = [[row(word) for word in text.split()] for text in texts]
    assert tokcore.load_tokenizer("elmo").encode_batch(texts).to_pylist() == expected


def test_eos_truncation_padding_and_decoding():
    encoder = tokcore.load_tokenizer("elmo", eos=True, max_length=3, pad=True)
    assert encoder.encode("a b c d") == [row("a"), row("b"), row("</S>")]
    assert encoder.encode("é </S>") == [row("é"), row("</S>"), PADDING]
    assert encoder.decode(encoder.encode("é </S>")) == "é </S>"
    with pytest.raises(ValueError, match="whole rows"):
        encoder.decode([259, 98, 260])


@pytest.mark.parametrize("format", ["bin", "parquet"])
@pytest.mark.parametrize("padded", [True, False])
def test_through_the_pipeline(cli, monkeypatch, format, padded):
    monkeypatch.setattr("tokcore.run.tokenization._IDS_IN_A_BLOCK", 9000)
    source = write_jsonl("a.jsonl", [case["text"] for case in PLAIN])
    flags = ["--max-words", 8, "--format", format, *["--max-length", 8, "--pad"] * padded]
    counts = cli("run", "--input", source, "--output", "out", "--tokenizer", "elmo", *flags, "--json").json["counts"]
    kept = [case["ids"] for case in PLAIN if len(case["ids"]) <= 8]
    records = list(tokcore.open_dataset("out"))
    assert [r["input_ids"].tolist() for r in records] == [ids + [PADDING] * (8 - len(ids)) * padded for ids in kept]
    assert counts["tokens"] == sum(map(len, kept))
    if padded:
        assert np.stack([record["attention_mask"] for record in records]).sum(1).tolist() == list(map(len, kept))
