"""Folders with no tokenizer.json give the ids of the one that the same model publishes."""

import json
import shutil

import pytest

from tests.support import BERT, GPT2, model, reference, vectors, write
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders.hf_accelerators import Accelerator

ROBERTA, MBERT = "FacebookAI/roberta-base", "google-bert/bert-base-multilingual-cased"
TEXTS = [case["text"] for case in vectors("gpt2/gpt2.jsonl")] + ["a<mask> b [MASK] <s>"]


def copied(folder, name, *files):
    for file in files:
        shutil.copy(model(name) / file, folder)
    return folder


@pytest.mark.parametrize(
    ("name", "files"),
    [
        (GPT2, ["vocab.json", "merges.txt"]),
        (ROBERTA, ["vocab.json", "merges.txt", "config.json"]),
        (BERT, ["vocab.txt"]),
        (MBERT, ["vocab.txt"]),
        (MBERT, ["vocab.txt", "config.json", "tokenizer_config.json"]),
    ],
)
def test_ids(tmp_path, name, files):
    encoder, expected = load_tokenizer(copied(tmp_path, name, *files), parse_special_tokens=True), reference(name, True)
    assert encoder.encode_batch(TEXTS * 8).to_pylist() == [expected(text).ids for text in TEXTS] * 8
    assert isinstance(encoder.engine._fastest.engine, Accelerator) == ("merges.txt" in files)
    pairs = encoder.engine.markers.pair
    assert pairs == load_tokenizer(model(name)).engine.markers.pair


def test_a_bare_vocab_txt_pads_decodes_and_may_have_any_name_and_line_end(tmp_path):
    path = write(tmp_path / "words.txt", (model(BERT) / "vocab.txt").read_bytes().replace(b"\n", b"\r\n"))
    encoder = load_tokenizer(path, max_length=5, pad=True)
    assert encoder.encode("Hello") == [101, 7592, 102, 0, 0]
    assert encoder.decode([101, 7592, 102]) == "[CLS] hello [SEP]"


def test_the_eos_of_two_bare_files_is_not_guessed(tmp_path):
    folder = copied(tmp_path, GPT2, "vocab.json", "merges.txt")
    with pytest.raises(TokcoreError, match="--eos-token"):
        load_tokenizer(folder, eos=True)
    assert load_tokenizer(folder / "merges.txt", eos_token="<|endoftext|>").encode("Hello") == [15496, 50256]


def test_added_tokens(tmp_path):
    write(copied(tmp_path, BERT, "vocab.txt") / "added_tokens.json", '{"zzq": 30522}')
    assert load_tokenizer(tmp_path).encode("a ZZQ") == [101, 1037, 30522, 102]


def without_last(lines):
    return lambda data: b"".join(data.splitlines(keepends=True)[:-lines])


def config(**keys):
    return lambda data: json.dumps(json.loads(data) | keys)


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        (GPT2, "merges.txt", None, "needs merges.txt"),
        (GPT2, "merges.txt", without_last(1), "merges.txt is cut short.* 1 token "),
        (ROBERTA, "merges.txt", without_last(1), "merges.txt is cut short"),
        (GPT2, "merges.txt", lambda data: b"", "merges.txt is cut short"),
        (GPT2, "merges.txt", lambda data: data[:-3], "merges.txt"),
        (GPT2, "merges.txt", lambda data: data + b"zzz qqq\n", "merges.txt, line 50002"),
        (GPT2, "vocab.json", lambda data: data[:-9], "vocab.json is cut short"),
        (GPT2, "config.json", config(model_type="falcon"), "Give its tokenizer.json"),
        (BERT, "vocab.txt", lambda data: data.replace(b"[UNK]\n", b""), r"vocab.txt has no line \[UNK\]"),
        (BERT, "vocab.txt", without_last(1), "30,521 tokens, but config.json says 30,522"),
        (BERT, "vocab.txt", lambda data: data[:-2], "vocab.txt, line 30522"),
        (BERT, "config.json", config(vocab_size=28996), "config.json says 28,996"),
    ],
)
def test_damaged_files_are_refused_before_any_work(cli, tmp_path, name, file, damage, message):
    (folder := tmp_path / "model").mkdir()
    copied(folder, name, "config.json", *(["vocab.txt"] if name == BERT else ["vocab.json", "merges.txt"]))
    write(folder / file, damage((folder / file).read_bytes())) if damage else (folder / file).unlink()
    with pytest.raises(TokcoreError, match=message):
        load_tokenizer(folder)
    cli("run", "--input", write("a.txt", "x"), "--output", "out", "--tokenizer", folder, code=2)
    assert not (tmp_path / "out").exists()


def test_a_config_may_round_the_size_up(tmp_path):
    write(copied(tmp_path, BERT, "vocab.txt") / "config.json", '{"vocab_size": 30528}')
    assert load_tokenizer(tmp_path).vocab_size == 30522
