"""What export refuses, and how it behaves when it is run again, twice at once, or half-way."""

import os
import shutil
from pathlib import Path

import pytest

import tokcore
from tests.exporting import make, make_of_records, shrink
from tests.support import (
    AS_CLUSTER,
    BERT,
    files_in,
    ids_in,
    imports_beam,
    manifest_of,
    model,
    sentences,
    texts_in,
    write,
)
from tokcore.core.errors import StorageError
from tokcore.export import stages

EVERYTHING = ("--dedup", "--shuffle", 1, "--pack", 50, "--pack-mode", "best-fit", "--shard-tokens", 2000, "--no-eos")
NANOGPT = ("export", "a", "--output", "out", "--format", "nanogpt", "--no-eos")


def unlisted(dataset):
    text = Path(dataset, "manifest.json").read_text()
    return [path for path in files_in(dataset) if f'"{path}"' not in text and not path.endswith(("lock", "fest.json"))]


@pytest.mark.parametrize(
    ("made_with", "options", "message"),
    [
        ((), ("--pack-mode", "concat"), "needs --pack"),
        ((), ("--pad-token", "x"), "needs --pack"),
        ((), ("--pack", 4, "--no-eos", "--pad-token", "<none>"), "not a token"),
        ((), ("--pack", 4, "--eos-token", "<none>"), "not a token"),
        ((), ("--pack", 4), "would run together"),
        ((), ("--format", "nanogpt"), "would run together"),
        ((), ("--format", "llmc", "--no-eos"), "Leave out --no-eos"),
        ((), ("--eos-token", "|"), "is for --pack"),
        ((), ("--pack", 4, "--no-eos", "--eos-token", "|"), "Leave one of them out"),
        ((), ("--pack", 4, "--format", "llmc"), "Leave out --pack"),
        ((), ("--shard-tokens", 4, "--format", "nanogpt"), "one file a split"),
        ((), ("--format", "llmc"), "--eos"),
        (("--max-length", 8, "--pad"), ("--pack", 4), "is padded"),
        (("--max-length", 8, "--pad"), ("--format", "nanogpt"), "is padded"),
        (("--label-field", "y"), ("--pack", 4), "label"),
        (("--pair-field", "text"), ("--pack", 4), "pairs"),
    ],
)
def test_what_makes_no_sense_is_refused_before_any_work(cli, made_with, options, message):
    make_of_records(cli, "a", [{"text": "one", "y": 1}], *made_with)
    assert message in cli("export", "a", "--output", "out", *options, code=2).err
    assert not Path("out").exists()


def test_a_vocabulary_beyond_uint16_is_refused(cli):
    make(cli, "a", ["one"], "--tokenizer", model("google-bert/bert-base-multilingual-cased"))
    assert "119,547" in cli(*NANOGPT, code=2).err


def test_unlike_datasets_are_refused(cli):
    make(cli, "a", ["one"])
    unlike = {"tokenizers": ("--tokenizer", model(BERT)), "--eos": ("--eos-token", "."), "padding": ("--pad",)}
    for message, options in unlike.items():
        make(cli, "b", ["two"], "--overwrite", "--max-length", 8, *options)
        assert message in cli("export", "a", "b", "--output", "out", code=2).err


def test_only_an_export_of_whole_documents_can_be_exported(cli):
    cli("export", make(cli, "a", ["one", "one", "two"]), "--output", "b", "--dedup")
    cli("export", "b", "--output", "c")
    assert texts_in("c") == ["one", "two"]
    cli("export", "b", "--output", "packed", "--pack", 4, "--no-eos")
    assert "its sources" in cli("export", "packed", "--output", "d", code=2).err


def test_a_source_is_never_the_output(cli):
    os.symlink(make(cli, "a", ["one"]), "link")
    before = files_in("a")
    for output in ("a/", "link", "a/train/x"):
        assert "being exported" in cli("export", "a", "--output", output, "--overwrite", code=2).err
    assert files_in("a") == before


def test_a_nightly_export(cli):
    call = ("export", make(cli, "a", ["one", "two"]), "--output", "out", "--shuffle", 0)
    assert "would be made" in cli(*call, "--dry-run").out
    assert not Path("out").exists()
    cli(*call)
    assert "out is up to date" in cli(*call).out
    assert not imports_beam(*call)
    make(cli, "a", ["one", "three"])
    assert not cli(*call, "--json").json["up_to_date"]
    assert sorted(texts_in("out")) == ["one", "three"]
    next(Path("out/train").glob("*.idx")).unlink()
    assert "Wrote out" in cli(*call).out
    assert "--shuffle was 0, now not given" in cli(*call[:4], code=1).err
    cli(*call[:4], "--format", "parquet", "--overwrite")
    assert texts_in("out") == ["one", "three"]
    assert unlisted("out") == []


def test_losing_over_a_tenth_of_the_records_is_refused(cli):
    texts = sentences(100)
    call = ("export", make(cli, "a", texts[:80]), make(cli, "b", texts[80:]), "--output", "out")
    cli(*call)
    before = files_in("out")
    make(cli, "a", texts[:69], "--max-shrink", "100%")
    for how in ((), ("--dry-run",), ("--overwrite",), ("--overwrite", "--shuffle", 1)):
        assert "from 100 records to 89" in (said := cli(*call, *how, code=1).err) and "a has fewer" in said
    assert "b is no longer among" in cli("export", "a", "--output", "out", code=1).err
    assert "give a share" in cli(*call, "--max-shrink", 20, code=2).err
    assert files_in("out") == before
    cli(*call, "--max-shrink", "11%")
    cli("export", "a", "--output", "out", "--overwrite", "--dry-run")
    shutil.rmtree("b")  # A shell's glob would now give only the other one.
    assert "b is no longer among" in cli("export", "a", "--output", "out", "--overwrite", code=1).err


def test_further_epochs_do_not_count_as_records_that_were_read(cli):
    cli("export", make(cli, "a", sentences(50)), "--output", "out", "--max-epochs", 3)
    cli("export", "a", "--output", "out", "--overwrite")
    assert texts_in("out") == sentences(50)


def test_the_same_export_may_not_write_far_fewer_records_either(cli):
    call = ("export", make(cli, "a", sentences(50)), "--output", "out", "--dedup")
    cli(*call)
    make(cli, "a", sentences(25) * 2)
    assert "50% of those written" in cli(*call, code=1).err
    assert texts_in("out") == sentences(50)


@pytest.mark.parametrize("stage", ["check_piece", "measure_piece", "write_shards"])
def test_a_source_that_is_made_again_meanwhile_is_not_called_damaged(cli, monkeypatch, stage):
    make(cli, "a", ["one"])
    make(cli, "newer", ["two"])
    do = getattr(stages, stage)

    def replace_and_do(*arguments, **options):
        shutil.rmtree("a")
        os.rename("newer", "a")
        do(*arguments, **options)

    monkeypatch.setattr(stages, stage, replace_and_do)
    said = cli("export", "a", "--output", "out", code=1).err
    assert "made again while it was being exported" in said and "damaged" not in said


def test_other_folders_are_not_taken_over(cli):
    make(cli, "a", ["one"])
    assert "--overwrite" in cli("export", "a", "--output", make(cli, "out", ["two"]), code=1).err
    assert texts_in("out") == ["two"]
    write("mine/train.bin", "mine")
    assert "not tokcore's" in cli("export", "a", "--output", "mine", *NANOGPT[4:], "--overwrite", code=1).err


def test_a_users_train_bin_is_never_replaced_or_swept(cli):
    make(cli, "a", sentences(50), "--split", "val=0.5")
    cli(*NANOGPT)
    mine = bytes(Path("out/train.bin").stat().st_size)
    write("out/train.bin", mine)
    make(cli, "a", sentences(60), "--split", "val=0.5")
    assert "Move it away" in cli(*NANOGPT, "--overwrite", code=1).err
    cli("export", "a", "--output", "out", "--overwrite")
    assert unlisted("out") == ["train.bin"]
    assert "Move it away" in cli(*NANOGPT, "--overwrite", code=1).err
    assert Path("out/train.bin").read_bytes() == mine


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bin", "nanogpt"])
@pytest.mark.parametrize("then", ["bbb", "aaa"])
def test_a_crash_just_before_the_manifest_is_mended_by_the_next_export(cli, monkeypatch, format, then):
    call = ("export", make(cli, "a", ["aaa"]), "--output", "out", "--format", format)
    call += ("--no-eos",) if format == "nanogpt" else ()
    cli(*call)
    original = Path("a/manifest.json").read_bytes(), os.stat("a.txt")
    make(cli, "a", ["bbb"])

    def fail(*arguments):
        raise StorageError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr("tokcore.dataset.commit._write_manifest", fail)
        assert "disk is full" in cli(*call, code=1).err
    if format == "bin":
        assert texts_in("out") == ["aaa"]
    if then == "aaa":  # The very source of the manifest that still stands.
        os.utime(write("a.txt", "aaa\n"), ns=(original[1].st_atime_ns, original[1].st_mtime_ns))
        cli("run", "--input", "a.txt", "--tokenizer", "bytes", "--output", "a")
        assert Path("a/manifest.json").read_bytes() == original[0]
    cli(*call)
    assert texts_in("out") == [then]
    assert unlisted("out") == []


@pytest.mark.slow
def test_the_graph_that_a_cluster_gets_commits_and_frees_the_folder(cli, monkeypatch):
    shrink(monkeypatch)
    cli("export", make(cli, "a", sentences(200) * 2), "--output", "local", *EVERYTHING)
    cli("export", "a", "--output", "cluster", *EVERYTHING, *AS_CLUSTER)
    assert files_in("cluster") == files_in("local")


def test_a_damaged_source_is_named(cli, small_units):
    make(cli, "a", sentences(300))
    path = manifest_of("a")["shards"][-1]["path"]
    write(f"a/{path}", "cut")
    assert path in cli("export", "a", "--output", "out", code=1).err
    assert not Path("out/manifest.json").exists()


@pytest.mark.parametrize(("store", "options"), [("s3", EVERYTHING), ("gcs", NANOGPT[4:])], indirect=["store"])
@pytest.mark.slow
def test_from_an_object_store_to_an_object_store(cli, store, monkeypatch, options):
    shrink(monkeypatch, most_pieces=2)
    cli("export", make(cli, "a", sentences(80)), "--output", "local", *options)
    cli("run", "--input", "a.txt", "--tokenizer", "bytes", "--output", f"{store.url}/a")
    call = ("export", f"{store.url}/a", "--output", f"{store.url}/out", *options)
    cli(*call)
    assert store.files("out").keys() == files_in("local").keys()
    assert "up to date" in cli(*call).out
    [batch] = tokcore.open_dataset(f"{store.url}/out").batches(100)
    assert [ids.tolist() for ids in batch["input_ids"]] == ids_in("local")
