"""Model folders and tokenizer files, from the command line. The ids are those of transformers 5.27."""

import json
import re
import shutil
from importlib import metadata

import pytest
import sentencepiece

from tests.model_folders import FOLDERS, configure, token
from tests.support import VECTORS, ids_in, manifest_of, write, write_lines
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders.loader import ConfiguredTokenizer

BPE = VECTORS / "sentencepiece/bpe320.model"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 499723\n"


def copied(name, tmp_path):
    return shutil.copytree(FOLDERS / name, tmp_path / "tok")


@pytest.mark.parametrize(
    ("folder", "text", "options", "ids"),
    [
        ("spm-no-markers", "the red fox", [], [1, 271, 259, 277, 268, 283]),
        ("spm-added-eos", "the red fox", ["--eos"], [271, 259, 277, 268, 283, 320]),
        ("spm-shifted-ids", "the red fox", [], [0, 11, 8, 5, 22, 5, 6, 21, 13, 29, 2]),
        ("config-switch-ignored", "red fox", [], [299, 307]),
        ("bpe-add-bos-ignored", "the red fox", [], [0, 266, 299, 307]),
        ("config-added-tokens-ignored", "red<url>fox", [], [82, 276, 318, 70, 284]),
        ("eos-from-stale-config", "the red fox", ["--eos"], [266, 299, 307, 0]),
        ("neox-no-nfc", "The cafe\u0301 sells tea", [], [271, 314, 318, 298]),
    ],
)
def test_the_configuration_is_followed_and_travels_with_the_dataset(cli, tmp_path, folder, text, options, ids):
    source = write_lines("in.txt", [text])
    cli("run", "--input", source, "--tokenizer", copied(folder, tmp_path), "--output", "out", *options)
    assert ids_in("out") == [ids]
    shutil.rmtree("tok")
    cli("verify", "out", "--sample", 1)


@pytest.mark.parametrize(
    ("folder", "settings", "reason"),
    [
        ("spm-no-markers", {"tokenizer_class": "MarianTokenizer"}, "the class MarianTokenizer"),
        ("spm-no-markers", {"tokenizer_class": "MBartTokenizer"}, "MBartTokenizer without a tokenizer.json"),
        ("config-switch-ignored", {"tokenizer_class": "BertTokenizer"}, "for WordPiece, with a BPE vocabulary"),
        ("config-switch-ignored", {"auto_map": {"AutoTokenizer": ["own.Own", None]}}, "auto_map"),
        ("config-switch-ignored", {"fast_tokenizer_files": ["tokenizer.4.json"]}, "fast_tokenizer_files"),
        ("config-switch-ignored", {"tokenizer_class": "WhisperTokenizer", "language": "de"}, "the setting language"),
        ("config-switch-ignored", {"added_tokens_decoder": ["<a>"]}, "wrong type"),
    ],
)
def test_what_cannot_be_followed_is_named(tmp_path, folder, settings, reason):
    with pytest.raises(TokcoreError, match=reason):
        load_tokenizer(configure(copied(folder, tmp_path), {"tokenizer_config": settings}))


def test_a_file_follows_the_configuration_only_if_it_is_the_one_that_the_folder_uses(tmp_path):
    path = copied("spm-no-markers", tmp_path) / "tokenizer.model"
    own_ids = sentencepiece.SentencePieceProcessor(model_file=str(path)).encode("the red fox")
    assert load_tokenizer(path).encode("the red fox") == [1, *own_ids]
    assert load_tokenizer(shutil.copy(path, tmp_path)).encode("the red fox") == own_ids
    shutil.copy(FOLDERS / "config-switch-ignored/tokenizer.json", path.parent)
    assert load_tokenizer(path).encode("the red fox") == own_ids


@pytest.mark.parametrize("name", ["tokenizer.model.v3", "pieces", "tokenizer.json", "vocab.txt"])
def test_a_sentencepiece_model_may_have_any_name(tmp_path, name):
    expected = sentencepiece.SentencePieceProcessor(model_file=str(BPE)).encode("the red fox")
    assert load_tokenizer(shutil.copy(BPE, tmp_path / name)).encode("the red fox") == expected
    assert name == "pieces" or load_tokenizer(tmp_path).encode("the red fox") == expected


def test_a_tokenizer_json_may_have_any_name(tmp_path):
    path = shutil.copy(FOLDERS / "config-switch-ignored/tokenizer.json", tmp_path / "tokenizer.model")
    assert load_tokenizer(path).encode("the red fox") == [266, 299, 307]


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("tokenizer.model", "AA== 0\nAQ== 1\nAg== 2\n", "is a tiktoken file"),
        ("qwen.tiktoken", "IQ== 0\r\nIg== 1\r\n", "is a tiktoken file"),
        ("tekken.json", json.dumps({"config": {"pattern": "."}, "vocab": []}), "is no tekken.json"),
        ("tokenizer.json", POINTER, "git lfs pull"),
        ("spiece.model", POINTER, "git lfs pull"),
        ("vocab.txt", POINTER, "git lfs pull"),
    ],
)
def test_other_files_are_named_for_what_they_are(cli, name, content, kind):
    path = write(f"tok/{name}", content)
    for given in (path, path.parent):
        message = cli("run", "--input", write("in.txt", "a"), "--tokenizer", given, "--output", "out", code=2).err
        assert kind in message
        assert name in message


@pytest.mark.parametrize("file", ["merges.txt", "tokenizer_config.json"])
def test_a_pointer_among_the_other_files_is_named(tmp_path, file):
    write(copied("neox-no-nfc", tmp_path) / file, POINTER)
    with pytest.raises(TokcoreError, match=f"{file} is a Git LFS pointer"):
        load_tokenizer(tmp_path / "tok")


def test_the_accelerator_is_recorded_and_a_new_one_makes_nothing_stale(cli):
    job = ("run", "--input", write("in.txt", "a"), "--tokenizer", FOLDERS / "neox-no-nfc", "--output", "out", "--json")
    cli(*job)
    manifest = manifest_of("out")
    assert manifest["tokenizer"]["accelerator"] == f"fastokens {metadata.version('fastokens')}"
    manifest["tokenizer"]["accelerator"] = "fastokens 0.1"
    write("out/manifest.json", json.dumps(manifest))
    assert cli(*job).json["units"]["processed"] == 0


@pytest.mark.parametrize(
    ("settings", "options", "is_stale"),
    [
        ({"added_tokens_decoder": {"318": token("<url>")}}, [], True),
        ({"added_tokens_decoder": {"0": token("<|endoftext|>", special=True, lstrip=True)}}, [], True),
        ({"additional_special_tokens": ["<new>"]}, ["--parse-special-tokens"], True),
        ({"model_max_length": 12, "chat_template": "{{ messages }}"}, [], False),
    ],
)
def test_a_changed_configuration_is_refused_if_it_can_change_an_id(cli, tmp_path, settings, options, is_stale):
    folder = copied("config-switch-ignored", tmp_path)
    job = ("run", "--input", write("in.txt", "a"), "--tokenizer", folder, "--output", "out", "--json", *options)
    cli(*job)
    configure(folder, {"tokenizer_config": settings})
    if is_stale:
        assert "the configuration of the tokenizer" in cli(*job, code=1).err
    else:
        assert cli(*job).json["units"]["processed"] == 0


def as_the_first_release(monkeypatch, cli, *job):
    """It took the spec from the files alone."""
    with monkeypatch.context() as patch:
        patch.setattr("tokcore.encoders.loader._followed", ConfiguredTokenizer)
        cli(*job)


@pytest.mark.parametrize(
    ("folder", "options", "old_hash", "old_ids"),
    [
        ("spm-no-markers", [], "0bfd78addd6b6217", [271, 259, 277, 268, 283]),
        ("bpe-add-bos-ignored", [], "5b25c9430fefacb4", [266, 299, 307]),
        ("eos-from-stale-config", ["--eos"], "de18db5e0c08364e", [266, 299, 307, 2]),
    ],
)
def test_a_dataset_of_the_first_release(cli, monkeypatch, folder, options, old_hash, old_ids):
    """The hashes and ids are that release's own."""
    source = write("in.txt", "the red fox")
    job = ("run", "--input", source, "--tokenizer", FOLDERS / folder, "--output", "out", "--json", *options)
    as_the_first_release(monkeypatch, cli, *job)
    assert manifest_of("out")["tokenizer"]["sha256"].startswith(old_hash)
    assert re.search("the configuration of the tokenizer .* has changed.*--overwrite", cli(*job, code=1).err)
    cli("verify", "out", "--sample", 1)
    assert ids_in("out") == [old_ids]
    cli(*job, "--overwrite")
    assert ids_in("out") != [old_ids]
