"""`--tokenizer none`: a dataset of text."""

import json
from pathlib import Path

import duckdb
import pytest

import tokcore
import tokcore_beam
from tests.paging import lower_limits, shrink_units
from tests.support import files_in, manifest_of, sentences, write_jsonl, write_lines

TEXT = ("--tokenizer", "none")
RECORDS = [
    {"text": "Write to ann@example.org, über all", "n": 1, "tags": [{"k": "a"}], "odd": [1, "x"], "p": 1.0},
    {"text": "short", "n": 2},
    {"text": "<b>two</b>\nlines \x1b[31m here", "n": None, "tags": [], "odd": {"a": None}, "p": float("inf")},
]
KEPT = ["--keep-field", "n", "tags", "odd", "p"]


@pytest.mark.parametrize("format", [None, "jsonl"])
def test_the_cleaned_text_is_stored_counted_and_shown(cli, format):
    job = ["--input", write_jsonl("in.jsonl", RECORDS), *TEXT, *KEPT, "--step", "mask_pii", "--min-words", 2]
    job += ["--format", format] if format else []
    summary = cli("run", *job, "--output", "out").out
    texts = [text for (text,) in duckdb.sql(f"select text from 'out/train/*.{format or 'parquet'}'").fetchall()]
    assert "ann@" not in texts[0] and texts[0].endswith(", über all") and texts[1:] == [RECORDS[2]["text"]]
    size = sum(len(text.encode()) for text in texts)
    assert f"2 records, {size} bytes of text" in summary and " tokens" not in summary
    last = RECORDS[2] | {"p": None} if format else RECORDS[2]
    assert list(tokcore.open_dataset("out")) == [RECORDS[0] | {"text": texts[0]}, last]
    manifest = manifest_of("out")
    assert (manifest["format_version"], manifest["tokenizer"], manifest["inputs"][0]["tokens"]) == (3, None, size)
    assert cli("verify", "out", "--sample", 2, "--json").json["status"] == "verified"
    assert cli("preview", *job, "--json").json["counts"]["tokens"] == size

    record = cli("inspect", "out", "--record", 1, "--json").json["record"]
    assert (record["text"], record["line"], Path(record["source"]).name) == (texts[1], 3, "in.jsonl")
    shown, page = cli("inspect", "out", "--html", "page.html").out, Path("page.html").read_text()
    assert " tokens" not in shown + page and "&lt;b&gt;two" in page and "\x1b" not in page
    assert cli("inspect", "out", "--dropped", "--json").json["dropped"][0]["text"] == "short"


def test_a_rerun_does_only_the_new_file_and_the_manifest_may_be_paged(cli, monkeypatch):
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=2, entries=2)
    job = {"input": "in", "output": "out", "tokenizer": "none", "format": "jsonl.zst"}
    for number in range(3):
        write_lines(f"in/{number}.txt", sentences(3, number))
        units = tokcore_beam.run(**job).units
        assert (units.processed, units.reused) == (1, number)
    manifest = manifest_of("out")
    assert manifest["format_version"] == 3 and manifest["pages"] and "shards" not in manifest
    assert [each["text"] for each in tokcore.open_dataset("out")] == [t for n in range(3) for t in sentences(3, n)]
    assert tokcore.verify("out")
    assert "the tokenizer was none, now bytes" in cli("run", "--input", "in", "--output", "out", code=1).err


def test_verify_notices_a_text_that_its_source_does_not_give(cli):
    cli("run", "--input", write_lines("in.txt", ["one two"]), *TEXT, "--output", "out")
    write_lines("in.txt", ["one TWO"])
    assert "in.txt" in cli("verify", "out", "--sample", 1, code=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--eos", "--eos needs a tokenizer"),
        ("--max-length 8", "--max-length needs a tokenizer"),
        ("--dtype uint16", "--dtype needs a tokenizer"),
        ("--pair-field b", "Keep the second text with --keep-field"),
        ("--format bin", "Give one of parquet, jsonl"),
        ("--keep-field text", "clashes"),
    ],
)
def test_what_does_not_go_with_text_is_refused(cli, arguments, message):
    job = ["--input", write_jsonl("in.jsonl", [{"text": "a", "b": "c"}]), "--output", "out"]
    assert message in cli("run", *job, *TEXT, *arguments.split(), code=2).err
    assert not Path("out/train").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["parquet", "jsonl.gz"])
def test_text_in_a_bucket_is_the_same_and_is_read_by_parts(cli, s3, monkeypatch, format):
    monkeypatch.setattr("tokcore.shards.jsonl._FRAME_BYTES", 2000)
    texts, url = sentences(400), f"{s3.url}/out"
    for output in ("out", url):
        cli("run", "--input", write_lines("in.txt", texts), *TEXT, "--format", format, "--output", output)
    (shard,) = files_in("out", "train/*")
    assert json.loads(tokcore.storage.read_bytes(f"{url}/manifest.json"))["shards"][0]["path"] == shard
    data = tokcore.open_dataset(url)
    assert data[300] == {"text": texts[300]}
    assert [each["text"] for each in data] == texts
    assert tokcore.verify(url, sample=5)
    cli("export", url, "--shuffle", 1, "--output", f"{s3.url}/mix")
    assert sorted(each["text"] for each in tokcore.open_dataset(f"{s3.url}/mix")) == sorted(texts)


def test_json_lines_hold_no_tokens(cli):
    job = ["--input", write_lines("in.txt", ["a"]), "--format", "jsonl", "--output", "out"]
    assert "holds text, not tokens" in cli("run", *job, code=2).err
