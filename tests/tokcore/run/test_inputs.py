"""The ledger, the reject log and the limits, through the command line."""

import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.support import files_in, manifest_of, sentences, texts_in, write, write_jsonl, write_lines

RUN = ("run", "--input", "in", "--output", "out", "--json")


def logged(result):
    return [json.loads(line) for line in Path(result.json["rejected_log"]).read_text().splitlines()]


def test_mixed_formats_and_a_ledger_that_adds_up(cli):
    write("in/a.txt.xz", lzma.compress(b"one\n \t\n\xff\ntwo"))
    write_lines("in/b.jsonl", ['{"text": "three"}', "", '{"text": null}', "{broken", '{"text": "\\ud800"}'])
    write("in/c.csv", 'id,text\n1,"fo\nur"\n2,too,many\n')
    pq.write_table(pa.table({"text": ["five", None]}), "in/d.parquet")
    write("in/e.txt", "")
    write("in/_SUCCESS", "")
    result = cli(*RUN, "--max-rejects", 3)
    counts = manifest_of("out")["counts"]
    assert texts_in("out") == ["one", "two", "three", "\ufffd", "fo\nur", "five"]
    assert (counts["read"], counts["written"], counts["dropped"], counts["repaired"]) == (12, 6, {"empty": 3}, 1)
    assert counts["rejected"] == {"invalid_encoding": 1, "malformed_json": 1, "wrong_cell_count": 1}
    assert [(Path(each["file"]).name, each["line"], each["excerpt"]) for each in logged(result)] == [
        ("a.txt.xz", 3, "\\xff"),
        ("b.jsonl", 4, "{broken"),
        ("c.csv", 4, "2,too,many"),
    ]


@pytest.mark.parametrize("form", ["line", "paragraph", "parquet"])
def test_lines_are_true_inside_a_split_file(cli, small_units, form):
    texts = [text.encode() for text in sentences(500)]
    texts[450] = b"\xff"
    write("in/a", (b"\r\n\r\n" if form == "paragraph" else b"\r\n").join(texts))
    if form == "parquet":
        pq.write_table(pa.table({"text": texts}), "in/a", row_group_size=40)
    line, records = (901, "paragraph") if form == "paragraph" else (451, "line")
    message = cli(*RUN, "--records", records, code=1).err
    assert all(part in message for part in (f"in/a, line {line}:", "--max-rejects", "--encoding"))
    result = cli(*RUN, "--records", records, "--max-rejects", 1)
    assert [each["line"] for each in logged(result)] == [line]
    assert texts_in("out") == [text.decode() for text in texts if text != b"\xff"]
    assert result.json["shards"] > 2


@pytest.mark.parametrize(("limit", "code"), [(1, 1), (2, 0), ("1.9%", 1), ("2%", 0)])
def test_max_rejects(cli, limit, code):
    write_jsonl("in/a.jsonl", [*sentences(98), {"text": 1}, {"text": 2}])
    cli(*RUN, "--max-rejects", limit, code=code)
    assert Path("out/manifest.json").exists() == (code == 0)


def test_a_damaged_file_fails_whatever_the_limit_and_leaves_the_dataset(cli):
    write_lines("in/a.txt", sentences(5))
    cli(*RUN)
    before = files_in("out", "train/*"), manifest_of("out")
    write("in/b.txt.gz", gzip.compress("\n".join(sentences(500)).encode())[:-9])
    assert "b.txt.gz is a truncated" in cli(*RUN, "--max-rejects", "100%", code=1).err
    assert (files_in("out", "train/*"), manifest_of("out")) == before


@pytest.mark.parametrize("limit", [0, "100%"])
def test_no_record_has_the_text_field(cli, limit):
    write_jsonl("in/a.jsonl", [{"id": 1, "body": "a"}] * 3)
    assert "it has id, body" in cli(*RUN, "--max-rejects", limit, code=1).err


def test_every_record_filtered_out(cli):
    write_lines("in/a.txt", ["a", "", "b"])
    assert "1 dropped as empty, 2 dropped as too_few_words" in cli(*RUN, "--min-words", 2, code=1).err


def test_a_20_mb_record(cli):
    write_lines("in/a.txt", ["a", "word " * 4_000_000, "b"])
    cli(*RUN, "--dtype", "uint16")
    assert [len(record["input_ids"]) for record in tokcore.open_dataset("out")] == [1, 20_000_000, 1]


def test_an_unsplittable_file_rolls_over(cli, small_units, monkeypatch):
    monkeypatch.setattr("tokcore.shards.format.SHARD_BYTES", 20_000)
    write("in/a.gz", gzip.compress("\n".join(sentences(600)).encode()))
    result = cli(*RUN).json
    assert (result["units"]["processed"], texts_in("out")) == (1, sentences(600))
    assert result["shards"] > 2


def test_tiny_files_are_grouped_and_the_output_among_them_is_not_read(cli):
    for i, text in enumerate(sentences(500)):
        write(f"in/{i:03}.txt", text)
    assert cli("run", "--input", "in", "--output", "in/out", "--json").json["shards"] <= 3
    assert cli("run", "--input", "in", "--output", "in/out", "--json").json["units"]["processed"] == 0
    assert texts_in("in/out") == sentences(500)


def test_a_rerun_keeps_the_label_type(cli):
    write("in/a.csv", "text,y\na,1\nb,0\n")
    cli(*RUN, "--label-field", "y")
    write("in/b.csv", "text,y\nc,pos\nd,neg\n")
    assert "--label-type" in cli(*RUN, "--label-field", "y", code=1).err
    cli(*RUN, "--label-field", "y", "--label-type", "string", "--overwrite")
    assert [record["label"] for record in tokcore.open_dataset("out")] == ["1", "0", "pos", "neg"]
