"""A text's ids, and whether it is refused, depend on that text alone."""

import json

import pytest

from tests.support import write, write_lines
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders.engine import UnencodableText
from tokcore.encoders.hf_json import BYTE_CHARS, added_token
from tokcore.encoders.hf_reference import Reference
from tokcore.encoders.tfds import Tokenizer, TokenTextEncoder
from tokcore.encoders.vocab_files import Bpe


@pytest.mark.parametrize(
    ("added", "normalizer", "text"),
    [
        ({"xyz": {"single_word": True}}, None, "\u0898xyz"),
        ({"<m>": {"lstrip": True, "normalized": False}, "\t\t": {}}, None, "\t\t<m>"),
        ({"<m>": {"normalized": False}, "z<": {}}, None, "z<m>"),
        ({"ñ": {}}, {"type": "NFC"}, "n\u0303 ñ"),
    ],
)
def test_a_large_batch_changes_no_id(tmp_path, added, normalizer, text):
    definition = Bpe({char: byte for byte, char in BYTE_CHARS.items()}, [], []).definition()
    definition["normalizer"] = normalizer
    definition["added_tokens"] = [added_token(each, n, False) | added[each] for n, each in enumerate(added, 256)]
    encoder = load_tokenizer(write(tmp_path / "tokenizer.json", json.dumps(definition)))
    [expected] = Reference(json.dumps(definition), False).encode_bare([text]).to_arrow().to_pylist()
    assert encoder.encode_batch([text] * 9000)[0].as_py() == encoder.encode(text) == expected


LETTERS = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyz123")}
WORD_PIECE = {"continuing_subword_prefix": "", "max_input_chars_per_word": 100}


@pytest.mark.parametrize(
    "model",
    [
        {"type": "WordPiece", "vocab": LETTERS, "unk_token": "?", **WORD_PIECE},
        {"type": "Unigram", "vocab": [[letter, -1.0] for letter in LETTERS], "unk_id": None},
        {"type": "WordLevel", "vocab": LETTERS, "unk_token": "?"},
    ],
    ids=lambda model: model["type"],
)
def test_text_outside_a_vocabulary_with_no_unknown_token_is_the_texts_fault(model):
    definition = {"version": "1.0", "model": model, "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    with pytest.raises(UnencodableText):
        Reference(json.dumps(definition), False).encode_bare(["a é"])


def test_a_fault_of_the_engine_fails_the_run_and_rejects_no_record(cli, monkeypatch):
    from tokcore_beam.cli.main import main

    def broken(self, texts):
        raise RuntimeError("no threads left")

    arguments = ["run", "--input", str(write_lines("a.txt", ["a", "b"])), "--output", "out", "--max-rejects", "100%"]
    arguments += ["--tokenizer", "bytes"]
    with monkeypatch.context() as patch:
        patch.setattr("tokcore.encoders.engine.ByteEngine.encode_bare", broken)
        assert main(arguments) == 1
    assert "unencodable" not in cli(*arguments).out


def test_an_encoder_whose_tokenizer_is_a_subclass_is_not_saved(tmp_path):
    class Letters(Tokenizer):
        def tokenize(self, s):
            return list(s)

    with pytest.raises(TokcoreError, match="Letters"):
        TokenTextEncoder(["a", "b"], tokenizer=Letters()).save_to_file(tmp_path / "v")
    assert not list(tmp_path.iterdir())
