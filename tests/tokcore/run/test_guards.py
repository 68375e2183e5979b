"""Ways in which a dataset could go wrong, or mislead, with nobody told."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import pytest

import tokcore
from tests.exporting import make, shrink
from tests.support import (
    GPT2,
    files_in,
    manifest_of,
    model,
    sentences,
    texts_in,
    with_a_tokenizer,
    write,
    write_jsonl,
)
from tokcore_beam import FilterByWords, ReadBlocks, Tokenize, WriteShards
from tokcore_beam.cli.main import Terminated

RUN = ("run", "--input", "in", "--output", "out")


@pytest.mark.parametrize(("format", "role"), [("bin", None), ("bin", "index"), ("bin", "sidecar"), ("parquet", None)])
@pytest.mark.parametrize("number", [0, -1])
def test_export_refuses_a_shard_that_differs_from_its_hash(cli, small_units, monkeypatch, format, role, number):
    shrink(monkeypatch)
    shard = manifest_of(make(cli, "a", sentences(300), "--format", format))["shards"][number]
    path = Path("a", (shard[role] if role else shard)["path"])
    content = path.read_bytes()
    path.write_bytes(content[:40] + bytes(200) + content[240:])
    assert Path(shard["path"]).stem[:-4] in cli("export", "a", "--output", "out", code=1).err
    assert not Path("out/manifest.json").exists()


def test_rebuild_reads_what_changed_in_secret_and_mends_damage(cli, small_units):
    for name in "ab":
        os.utime(write(f"in/{name}.txt", name), (1, 1))
    cli(*RUN)
    os.utime(write("in/a.txt", "c"), (1, 1))
    next(Path("out/train").glob("b*.bin")).write_bytes(bytes(4))
    assert cli(*RUN, "--rebuild", "--json").json["units"] == {"processed": 2, "reused": 0, "removed": 0}
    assert texts_in("out") == ["c", "b"]
    assert cli(*RUN, "--json").json["units"]["reused"] == 2
    cli("verify", "out", "--sample", 2)


@pytest.mark.slow
@pytest.mark.parametrize("order", [("split", "whole"), ("whole", "split")])
def test_dedup_takes_held_out_documents_out_of_train(cli, small_units, monkeypatch, order):
    shrink(monkeypatch)
    texts = sentences(300)
    make(cli, "split", texts, "--split", "val=0.2,test=0.1")
    make(cli, "whole", texts * 2)
    counts = cli("export", *order, "--output", "out", "--dedup", "--json").json["counts"]
    held_out = texts_in("split", "val") + texts_in("split", "test")
    assert texts_in("out", "val") + texts_in("out", "test") == held_out != []
    assert texts_in("out") == [text for text in texts if text not in held_out]
    assert counts["dropped"] == {"held_out": 2 * len(held_out), "duplicate": 2 * (300 - len(held_out))}


def test_a_label_tells_duplicates_apart_but_a_kept_field_of_that_name_does_not(cli):
    write_jsonl("in/a.jsonl", [{"text": "same", "label": number} for number in (0, 1, 1)])
    for flag, written in (("--label-field", 2), ("--keep-field", 1)):
        cli(*RUN, flag, "label", "--overwrite")
        assert (
            cli("export", "out", "--output", f"unique{written}", "--dedup", "--json").json["counts"]["written"]
            == written
        )


def test_an_export_stays_current_while_its_shards_would_be_the_same_and_inspect_tells_of_changes(cli):
    export = ("export", make(cli, "a", ["one", "two"]), "--output", "out", "--json")
    cli(*export)
    os.utime("a.txt", (1, 1))
    cli("run", "--input", "a.txt", "--output", "a")
    assert cli(*export).json["up_to_date"]
    assert "has changed" not in cli("inspect", "out").out
    make(cli, "a", ["new", "one", "two"])
    assert "a.txt has changed or gone since it was read" in cli("inspect", "out", "--record", 1).out
    assert not cli(*export).json["up_to_date"]


def test_an_interruption_leaves_nanogpts_export_whole(cli, monkeypatch):
    export = ("export", make(cli, "a", ["old"]), "--output", "out", "--format", "nanogpt", "--no-eos")
    cli(*export)
    make(cli, "a", ["newer"])

    def interrupt(*_):
        raise Terminated

    for place, text in (("commit._write_manifest", "old"), ("fixed_names.put_in_place", "newer")):
        with monkeypatch.context() as patched:
            patched.setattr(f"tokcore.dataset.{place}", interrupt)
            assert "is whole" in cli(*export, code=143).err
        assert "unfinished run" in cli("verify", "out").err
        assert (texts_in("out"), Path("out/train.bin").stat().st_size) == ([text], 2 * len("old"))
    cli(*export)
    assert (texts_in("out"), Path("out/train.bin").stat().st_size) == (["newer"], 2 * len("newer"))


KILLED_AFTER_THE_MANIFEST = """
import os, sys
from tokcore.dataset import commit
from tokcore_beam.cli.main import main

write = commit._write_manifest
commit._write_manifest = lambda *arguments: (write(*arguments), os._exit(9))
main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", [("export", "a"), ("run", "--input", "a.txt")])
def test_nanogpts_files_are_swept_after_a_kill_in_the_commit_that_replaced_them(cli, command):
    cli(
        "export",
        make(cli, "a", sentences(30), "--split", "val=0.3"),
        "--output",
        "out",
        "--format",
        "nanogpt",
        "--no-eos",
    )
    write("out/mine.bin", "not tokcore's")
    replace = with_a_tokenizer([*command, "--output", "out", "--overwrite"])
    assert subprocess.run([sys.executable, "-c", KILLED_AFTER_THE_MANIFEST, *replace], check=False).returncode == 9
    assert Path("out/train.bin").exists()
    cli(*replace)
    assert list(files_in("out", "*.bin")) == ["mine.bin"]
    assert not Path("out/_tokcore/work").exists()


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_reading_many_shards_and_keeping_their_records_holds_no_descriptor(cli, small_units, format):
    for number in range(40):
        write_jsonl(f"in/{number:02}.jsonl", [{"text": "a", "n": number}])
    cli(*RUN, "--keep-field", "n", "--format", format)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 10, limits[1]))
    try:
        records = list(tokcore.open_dataset("out"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(each["input_ids"].tolist(), each["n"]) for each in records] == [([98], n) for n in range(40)]
    assert not records[0]["input_ids"].flags.writeable


def own_pipeline(change):
    write_jsonl("a.jsonl", [{"text": text, "label": 1} for text in sentences(30)])
    with beam.Pipeline("FnApiRunner") as pipeline:
        blocks = (
            pipeline | ReadBlocks("a.jsonl", label_field="label") | "First" >> FilterByWords(min_words=2, max_words=9)
        )
        _ = (
            blocks
            | beam.Map(change)
            | FilterByWords(max_words=11, max_word_chars=50)
            | Tokenize("bytes")
            | WriteShards("out")
        )


def test_a_pipelines_dataset_records_all_its_filters_and_is_sampled_rightly(cli):
    own_pipeline(lambda block: block.keep([number % 2 == 0 for number in range(len(block.texts))]))
    options = manifest_of("out")["options"]
    assert [options[name] for name in ("min_words", "max_words", "max_word_chars")] == [2, 9, 50]
    assert cli("verify", "out", "--sample", 99, "--json").json["sampled"] == len(texts_in("out"))
    write("a.jsonl", Path("a.jsonl").read_text().replace("0.", "1."))
    cli("verify", "out", "--sample", 99, code=1)


def test_text_that_a_transform_changed_is_no_fault(cli):
    own_pipeline(lambda block: block.with_texts([text.upper() for text in block.texts.to_pylist()]))
    assert "a transform of the pipeline's own changed" in cli("verify", "out", "--sample", 9).err
    manifest = manifest_of("out")
    del manifest["options"]["edited"]  # As the first release wrote it.
    write("out/manifest.json", json.dumps(manifest))
    assert "does not say whether" in cli("verify", "out", "--sample", 9).err


def test_plain_text_in_which_most_records_spell_a_special_token_is_refused(cli):
    write_jsonl("in/a.jsonl", [f"<b>{text}<|endoftext|>\n" for text in sentences(9)] + ["plain"] * 7)
    job = (*RUN, "--overwrite", "--tokenizer", model(GPT2))
    assert "Most records spell a special token, such as <|endoftext|>" in cli(*job, code=1).err
    assert "a run would stop, since most records spell" in cli("preview", *job[1:]).out
    assert "50,257 ids" in cli(*job, "--parse-special-tokens").out
    write_jsonl("in/b.jsonl", ["plain"] * 8)
    cli(*job)
    assert "was added" in cli("export", "out", "--output", "packed", "--pack", 8).out


def test_one_record_cannot_fill_two_splits(cli):
    write("in/a.txt", "one\nrecord")
    shown = cli(*RUN, "--records", "file", "--split", "val=0.1").out
    shown += cli("export", "out", "--output", "nano", "--format", "nanogpt", "--no-eos").out
    assert shown.count("val is empty, since a split takes whole records and there is 1: add records") == 2
    assert "share" not in shown
