"""The card and `to_hf`, judged by Hugging Face's `datasets`."""

import random
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

import tokcore
from tests.datasets import KINDS, plain, write_dataset
from tests.exporting import make, make_of_records
from tests.support import ROOT, ids_in, sentences, write, write_jsonl

ODD = 'a: "b" #\n---\n`<x>`|\u2028\x85🙂'


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def loaded(folder, **options):
    return {name: list(rows) for name, rows in datasets.load_dataset(str(folder), **options).items()}


def records_in(folder, split="train", **options):
    return plain(tokcore.open_dataset(folder, split, **options))


def test_the_folder_gives_each_split_that_has_records(cli):
    shares = "held-out=0.1,held_out=0.1,all=0.1,null=0.1,007=0.1,empty=1e-9"
    make(cli, "out", sentences(120), "--format", "parquet", "--split", shares)
    names = {"train": "train", "held_out_": "held-out", "held_out": "held_out", "all_": "all", "null": "null"}
    expected = {name: records_in("out", split) for name, split in (names | {"007": "007"}).items()}
    assert loaded("out") == expected == loaded("out", streaming=True)


@pytest.mark.parametrize("format", ["parquet", "jsonl", "jsonl.gz", "jsonl.zst"])
def test_text_keeps_its_fields_and_their_types(cli, format):
    records = [
        {
            "text": text,
            "late": "x" if number > 58 else None,
            "score": float(number),
            "turns": [{"role": "user", "parts": [1, 2]}] * (number % 3),
            "mixed": [number] if number % 2 else {"a": "b"},
            ODD: {"no": True},
        }
        for number, text in enumerate(sentences(60))
    ]
    kept = [word for name in list(records[0])[1:] for word in ("--keep-field", name)]
    make_of_records(cli, "out", records, "--tokenizer", "none", "--format", format, "--split", "val=0.2", *kept)
    rows = datasets.load_dataset("out")
    assert sorted([*rows["train"], *rows["val"]], key=lambda each: each["score"]) == records
    assert rows["train"].features == rows["val"].features and rows["val"].features["score"].dtype == "float64"
    view = tokcore.open_dataset("out").shuffled(1)
    assert list(view.to_hf()) == list(view)


def test_types_are_not_guessed_from_the_first_lines(cli):
    write_jsonl("in/a.jsonl", [{"text": "a", "note": None, "tags": []}])
    write_jsonl("in/b.jsonl", [{"text": "b", "note": "late", "tags": ["x"]}])
    kept = ("--keep-field", "note", "--keep-field", "tags")
    cli("run", "--input", "in", "--tokenizer", "none", "--format", "jsonl", *kept, "--output", "a")
    cli("export", "a", "--format", "jsonl", "--shard-tokens", 1, "--output", "out")
    assert len(list(Path("out/train").iterdir())) == 2 and loaded("out") == {"train": records_in("a")}


def test_a_shard_of_many_frames_is_read_to_its_end(cli, monkeypatch):
    monkeypatch.setattr("tokcore.shards.jsonl._FRAME_BYTES", 200)
    for format in ("jsonl.gz", "jsonl.zst"):
        make(cli, "out", sentences(90), "--tokenizer", "none", "--format", format, "--overwrite")
        assert [each["text"] for each in loaded("out")["train"]] == sentences(90)


@pytest.mark.parametrize("is_edited", [False, True])
def test_no_version_is_answered_from_anothers_cache(cli, is_edited):
    make(cli, "out", sentences(5), "--format", "parquet")
    if is_edited:
        write("out/README.md", Path("out/README.md").read_text().replace("---\n", "---\nlicense: mit\n", 1))
    first = loaded("out")
    make(cli, "out", sentences(8, seed=1), "--format", "parquet")
    assert loaded("out") == {"train": records_in("out")} != first
    assert ("license" in Path("out/README.md").read_text()) == is_edited
    assert list(tokcore.open_dataset("out@1").to_hf()) == first["train"] != list(tokcore.open_dataset("out").to_hf())


@pytest.mark.parametrize("format", ["bin", "nanogpt", "olmo"])
def test_a_format_that_it_cannot_read_is_an_error_that_names_the_cure(cli, format):
    cli("export", make(cli, "a", sentences(5), "--eos-token", "|"), "--output", "out", "--format", format)
    with pytest.raises(FileNotFoundError, match=r"to_hf\(\)"):
        datasets.load_dataset("out")
    assert list(tokcore.open_dataset("out").to_hf()["input_ids"]) == ids_in("a")


@pytest.mark.parametrize("kind", KINDS)
def test_any_view_of_any_kind_of_record(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tokcore.dataset.open_shards._PICKED_AT_ONCE", 2000)
    stored, shown, how = KINDS[kind](random.Random(0), 1100)
    data = tokcore.open_dataset(write_dataset(tmp_path / "out", stored, shards=3, **how))
    assert data.to_hf().to_list() == shown
    for view in (data[7:900:13], data[::-1], data.shuffled(1), data[5:].shuffled(2)[3:400:9].shuffled(3), data[:0]):
        rows = view.to_hf()
        assert list(rows) == plain(view) and rows.column_names == list(shown[0])
    assert len(list((tmp_path / "cache/tokcore").glob("*.arrow"))) == 3  # All orders of all records share one.


def test_the_records_are_mapped_and_what_is_made_of_them_is_cached_apart(tmp_path):
    records = [{"input_ids": [number] * 1000} for number in range(1000)]
    data, before = tokcore.open_dataset(write_dataset(tmp_path / "out", records)), pa.total_allocated_bytes()
    views = [data.shuffled(seed).to_hf(cache=tmp_path / "own") for seed in (1, 2)]
    assert pa.total_allocated_bytes() - before < 100_000 and not (tmp_path / "cache").exists()
    firsts = [list(each.map(lambda row: {"first": row["input_ids"][0]})["first"]) for each in views]
    assert firsts == [[each["input_ids"][0] for each in data.shuffled(seed)] for seed in (1, 2)]


def test_every_released_dataset(tmp_path):
    for manifest in shutil.copytree(ROOT / "tests/released", tmp_path / "released").glob("*/*/manifest.json"):
        assert list(tokcore.open_dataset(manifest.parent).to_hf()) == records_in(manifest.parent)
