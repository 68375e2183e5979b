import json
import pickle
import re
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import VECTORS, ids_in, vectors, write, write_jsonl
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders import tfds
from tokcore.encoders.tfds import ByteTextEncoder, SubwordTextEncoder, TextEncoderConfig, Tokenizer, TokenTextEncoder

CONFIGS = json.loads((VECTORS / "tfds/configs.json").read_text())
SUFFIXES = {"ByteTextEncoder": ".bytes", "TokenTextEncoder": ".tokens", "SubwordTextEncoder": ".subwords"}
ENCODERS = [name for name in CONFIGS if CONFIGS[name]["class"] in SUFFIXES]


def loaded(name):
    return getattr(tfds, CONFIGS[name]["class"]).load_from_file(VECTORS / "tfds" / name)


def constructed(name):
    arguments = dict(CONFIGS[name]["args"])
    if "tokenizer" in arguments:
        arguments["tokenizer"] = Tokenizer(**arguments["tokenizer"])
    return SubwordTextEncoder(loaded(name).subwords) if name == "subword" else type(loaded(name))(**arguments)


@pytest.mark.parametrize("name", ENCODERS)
def test_vectors(name):
    cases, engine = vectors(f"tfds/{name}.jsonl"), load_tokenizer(VECTORS / "tfds" / name)
    texts, ids = [case["text"] for case in cases], [case["ids"] for case in cases]
    for encoder in (loaded(name), constructed(name), pickle.loads(pickle.dumps(loaded(name))), engine):
        assert encoder.vocab_size == CONFIGS[name]["vocab_size"]
        assert [encoder.encode(text) for text in texts] == ids
        assert [encoder.decode(each) for each in ids] == [case["decoded"] for case in cases]
    assert [loaded(name).encode(text.encode()) for text in texts] == ids
    assert engine.encode_batch(texts).to_pylist() == ids


@pytest.mark.parametrize("name", ["tokenizer_default", "tokenizer_all_reserved"])
def test_tokenizer_vectors(name):
    for tokenizer in (loaded(name), constructed(name)):
        for case in vectors(f"tfds/{name}.jsonl"):
            assert (tokenizer.tokenize(case["text"]), tokenizer.join(case["tokens"])) == (
                case["tokens"],
                case["joined"],
            )


@pytest.mark.parametrize("name", CONFIGS)
def test_saved_files_are_those_of_tfds(name, tmp_path):
    loaded(name).save_to_file(tmp_path / name)
    originals = [path for path in (VECTORS / "tfds").glob(f"{name}.*") if path.suffix != ".jsonl"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {p.name: p.read_bytes() for p in originals}


def test_decoding_drops_padding_replaces_cut_characters_and_checks_ids():
    for case in vectors("tfds/decode_edge_cases.jsonl"):
        encoder, ids = loaded(case["config"]), case["ids"]
        if max(ids, default=0) >= encoder.vocab_size:
            with pytest.raises(ValueError, match="outside the vocabulary"):
                encoder.decode(ids)
        elif 0 in np.trim_zeros(ids, "b"):
            assert encoder.decode(ids).startswith("the cat ")
        elif "error" in case:
            assert encoder.decode(ids) in ("the cat \ufffd", "\ufffd")
        else:
            assert encoder.decode(np.array(ids)) == case["decoded"]


PARTS = [*"abA_ .,-'\\\n\0éΣİ中²\u0301😀", "  ", "a.b", "<S>", "\\&undsc", "ab", "a b"]
texts_of_parts = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
entries = st.lists(st.sampled_from(PARTS), max_size=3).map("".join).filter(lambda token: "\n" not in token)
vocabularies = st.lists(entries, max_size=8, unique_by=lambda token: token.strip().lower())
tokenizers = st.none() | st.builds(Tokenizer, st.booleans(), vocabularies)
encoders = {
    "byte": st.builds(ByteTextEncoder, vocabularies),
    "subword": st.builds(SubwordTextEncoder, vocabularies),
    "token": st.builds(
        TokenTextEncoder, vocabularies, st.integers(1, 3), st.just("?"), st.booleans(), tokenizers, st.booleans()
    ),
}


@pytest.mark.parametrize("kind", encoders)
@given(data=st.data(), texts=st.lists(texts_of_parts | st.text(max_size=8), max_size=12))
def test_the_engine_equals_the_readable_class(tmp_path, kind, data, texts):
    encoder = data.draw(encoders[kind])
    encoder.save_to_file(tmp_path / "v")
    assert load_tokenizer(tmp_path / "v").encode_batch(texts).to_pylist() == [encoder.encode(text) for text in texts]


def test_the_engine_knows_every_word_character_that_re_does(tmp_path):
    TokenTextEncoder([]).save_to_file(tmp_path / "v")
    chars = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    counts = load_tokenizer(tmp_path / "v").encode_batch(chars).value_lengths().to_pylist()
    assert [char for char, count in zip(chars, counts, strict=True) if count] == re.findall(r"\w", "".join(chars))


def test_more_reserved_tokens_than_arrow_can_search_for(tmp_path):
    TokenTextEncoder([f"{i * 7919 % 10007}-{'x' * 300}" for i in range(3000)]).save_to_file(tmp_path / "v")
    encoder = load_tokenizer(tmp_path / "v")
    assert not encoder.engine._splitter._bracketing.is_possible
    assert encoder.encode(f"a 7919-{'x' * 300}") == [3001, 2]


def test_options_and_the_order_of_reserved_tokens_survive_saving(tmp_path):
    tokenizer = Tokenizer(False, ["a.b.c", "a.b", " ,"])
    TokenTextEncoder([" ,", "a.b.c", "\r"], 1, "?", False, tokenizer, False, "|").save_to_file(tmp_path / "v")
    again = TokenTextEncoder.load_from_file(tmp_path / "v")
    assert again.decode(again.encode("a.b.c ,\ra.b")) == "a.b.c| ,|\r|?"


@pytest.mark.parametrize("kind", [ByteTextEncoder, TokenTextEncoder, SubwordTextEncoder])
def test_a_token_with_a_line_feed_is_not_saved(kind, tmp_path):
    with pytest.raises(ValueError, match="line feed"):
        kind(["a\nb"]).save_to_file(tmp_path / "v")
    assert list(tmp_path.iterdir()) == []


def test_arguments_that_tfds_refuses():
    with pytest.raises(ValueError, match="Duplicates"):
        Tokenizer(reserved_tokens=["<a>", b"<a>"])
    with pytest.raises(ValueError, match="must be None"):
        TextEncoderConfig(ByteTextEncoder(), vocab_size=5)
    with pytest.raises(ValueError, match="Out of vocabulary token 'b'"):
        TokenTextEncoder(["a"], oov_buckets=0).encode("a b")


def test_config():
    config = TextEncoderConfig(TokenTextEncoder(["a"]), name="words")
    assert (config.encoder_cls, config.vocab_size, config.name) == (TokenTextEncoder, 3, "words")
    assert TextEncoderConfig(encoder_cls=ByteTextEncoder).encoder.encode("a") == [98]
    assert TextEncoderConfig(encoder_cls=SubwordTextEncoder, vocab_size=300).encoder is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start with"),
        (b"### ByteTextEncoder\n### Metadata: {}\n", "does not start with"),
        (b"### TokenTextEncoder\n", "cut short"),
        (b"### TokenTextEncoder\n### Metadata: {}\nhel", "cut short"),
        (b"### TokenTextEncoder\n### Metadata: {}\n\xc3", "line 3"),
        (b"### TokenTextEncoder\nhello\n", "line 2"),
        (b'### TokenTextEncoder\n### Metadata: {"oov_buckets": "many"}\n', "line 2"),
        (b'### TokenTextEncoder\n### Metadata: {"colour": 1}\n', "colour"),
        (b'### TokenTextEncoder\n### Metadata: {"has_tokenizer": true}\n', r"v\.tokens\.tokenizer"),
        (b"### TokenTextEncoder\n### Metadata: {}\na.b\na.b\n", "Duplicates"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    write(tmp_path / "v.tokens", content)
    for load in (load_tokenizer, TokenTextEncoder.load_from_file):
        with pytest.raises(TokcoreError, match=message) as caught:
            load(tmp_path / "v")
        assert "v.tokens" in str(caught.value)


def test_through_the_pipeline_with_a_custom_tokenizer(cli):
    cases = [case for case in vectors("tfds/token_user_tokenizer.jsonl") if case["text"].strip()]
    for path in (VECTORS / "tfds").glob("token_user_tokenizer.tokens*"):
        shutil.copy(path, ".")
    write("config.json", "of another program")
    arguments = ["--input", write_jsonl("a.jsonl", [case["text"] for case in cases]), "--output", "out", "--json"]
    assert "--eos-token" in cli("run", *arguments, "--tokenizer", "token_user_tokenizer.tokens", "--eos", code=2).err
    counts = cli("run", *arguments, "--tokenizer", "token_user_tokenizer.tokens", "--eos-token", "!").json["counts"]
    known = CONFIGS["token_user_tokenizer"]["args"]["vocab_list"]
    eos = known.index("!") + 1
    assert ids_in("out") == [case["ids"] + [eos] * (case["ids"][-1] != eos) for case in cases]
    assert counts["unknown"] == sum(number > len(known) for case in cases for number in case["ids"])


def test_with_no_buckets_a_record_with_an_unknown_word_is_rejected(cli):
    TokenTextEncoder(["a", "b"], oov_buckets=0).save_to_file("v")
    arguments = ["run", "--input", write("a.txt", "a b\na c\nb\n"), "--output", "out", "--tokenizer", "v"]
    assert re.search(r"a\.txt, line 2: .*'c'", cli(*arguments, code=1).err)
    cli(*arguments, "--max-rejects", 1)
    assert ids_in("out") == [[1, 2], [2]]
