"""Reruns, refusals and crashes."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tokcore
from tests.support import (
    GPT2,
    ROOT,
    files_in,
    imports_beam,
    manifest_of,
    model,
    sentences,
    spawn,
    texts_in,
    write,
    write_lines,
)
from tokcore import storage
from tokcore.dataset import lease
from tokcore.run import assembly
from tokcore.run.plan import pending_units
from tokcore.run.writer import UnitWriter
from tokcore.shards.folder import Folder
from tokcore.sources import reader

RUN = ("run", "--input", "in", "--output", "out", "--json", "--max-shrink", "50%")


@pytest.fixture
def night(cli, small_units):
    """Three files of a unit each, and their dataset. Gives a function that reruns, and returns the units' tally."""
    for seed in range(3):
        write_lines(f"in/{seed}.txt", sentences(30, seed))
    cli(*RUN)
    return lambda *flags: tuple(cli(*RUN, *flags).json["units"].values())


def assert_as_if_clean(cli, *flags):
    shutil.rmtree("clean", ignore_errors=True)
    cli(*RUN, "--output", "clean", *flags)
    assert files_in("out") == files_in("clean")


def test_only_what_changed_is_done(cli, night):
    write_lines("in/00.txt", sentences(30, 7))
    assert night() == (1, 3, 0)
    write_lines("in/1.txt", sentences(31, 8))
    assert night() == (1, 3, 0)
    Path("in/2.txt").unlink()
    assert night() == (0, 3, 1)
    os.utime("in/0.txt", (1, 1))
    assert night() == (0, 3, 0)
    assert_as_if_clean(cli)


def test_another_file_of_the_same_name_size_and_time_is_not_mistaken_for_the_old(cli):
    for folder in ("en", "de"):
        os.utime(write(f"{folder}/part.txt", folder), (1, 1))
        cli("run", "--input", folder, "--output", "out")
        assert texts_in("out") == [folder]


@pytest.mark.slow
def test_with_nothing_to_do_beam_is_not_imported_and_the_manifest_is_untouched(cli):
    write("in/a.txt", "some text")
    assert imports_beam(*RUN)
    before = os.stat("out/manifest.json")
    assert not imports_beam(*RUN)
    assert not imports_beam(*RUN, "--runner", "FlinkRunner", "--flink_master", "127.0.0.1:9")
    assert os.stat("out/manifest.json").st_ino == before.st_ino


@pytest.mark.parametrize("pattern", ["train/1*.bin", "train/1*.idx", "_tokcore/sidecars/train/1*"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 10)])
def test_a_missing_or_cut_file_is_repaired(cli, night, pattern, damage):
    (path,) = Path("out").glob(pattern)
    damage(path)
    assert path.name in cli("verify", "out", code=1).err
    with pytest.raises(tokcore.TokcoreError, match=path.name):
        texts_in("out")
    assert night() == (1, 2, 0)
    assert_as_if_clean(cli)


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, night):
    write("in/new.txt", "new")
    before = files_in(".")
    assert night("--dry_run") == (1, 3, 0)
    assert "in/new.txt" in cli("run", "--input", "in", "--output", "other", "--dry-run").out
    assert files_in(".") == before
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--min-words", 2], "--min-words was not given, now 2"),
        (["--format", "parquet"], "--format was bin, now parquet"),
        (["--split", "val=0.5"], "--split"),
        (["--encoding", "latin-1"], "--encoding was utf-8"),
        (["--tokenizer", GPT2], f"the tokenizer was bytes, now {GPT2}"),
    ],
)
def test_another_definition_is_refused_unless_overwritten(cli, night, flags, difference):
    before = files_in("out")
    assert difference in cli(*RUN, *flags, code=1).err
    assert files_in("out") == before
    assert night(*flags, "--overwrite")[:2] == (3, 0)
    assert_as_if_clean(cli, *flags)


def test_what_does_not_define_the_dataset_may_change(night):
    assert night("--workers", 1, "--max-rejects", "5%", "--encoding", "UTF8", "--min-words", 0) == (0, 3, 0)


def test_a_tokenizer_counts_by_content_and_engine_version(cli, monkeypatch):
    write("in/a.txt", "Hello world")
    for folder in ("first", "second"):
        shutil.copytree(model(GPT2), folder)
    cli(*RUN, "--tokenizer", "first")
    assert cli(*RUN, "--tokenizer", "second").json["units"]["reused"] == 1
    changed = Path("second/tokenizer.json")
    changed.write_bytes(changed.read_bytes().replace(b'"add_prefix_space":false', b'"add_prefix_space":true'))
    assert "files of the tokenizer second have changed" in cli(*RUN, "--tokenizer", "second", code=1).err
    monkeypatch.setattr("tokenizers.__version__", "9.1.0")
    assert "now 9.1" in cli(*RUN, "--tokenizer", "first", code=1).err


def test_the_old_dataset_stays_whole_when_an_overwrite_fails(cli, night):
    before = texts_in("out")
    write("in/3.txt", b"\xff")
    cli(*RUN, "--overwrite", "--format", "parquet", "--workers", 1, code=1)
    assert texts_in("out") == before
    cli("verify", "out")
    Path("in/3.txt").unlink()
    assert night("--overwrite", "--format", "parquet")[:2] == (0, 3)


def test_rejects_of_reused_units_count(cli, night):
    write("in/bad.txt", b"good\n\xff\n\xfe\n")
    night("--max-rejects", 2)
    assert "bad.txt, line 2" in cli(*RUN, "--max-rejects", 1, code=1).err
    write("in/new.txt", "new")
    assert "bad.txt, line 2" in cli(*RUN, "--max-rejects", 1, code=1).err
    assert "2 of 94 records" in cli(*RUN, "--max-rejects", "2%", code=1).err
    assert night("--max-rejects", "2.2%") == (0, 5, 0)


def test_a_file_that_changes_while_it_is_read_is_caught(cli, night, monkeypatch):
    before = files_in("out", "train/*")
    growing, make_block = write_lines("in/3.txt", sentences(60)), reader.Block

    def append_then_make(*arguments, **more):
        with growing.open("a") as file:
            file.write("more\n")
        return make_block(*arguments, **more)

    monkeypatch.setattr(reader, "Block", append_then_make)
    assert "3.txt changed while it was read" in cli(*RUN, code=1).err
    assert files_in("out", "train/*") == before


def test_units_and_the_commit_may_be_executed_twice_at_once(cli, small_units, monkeypatch):
    from tokcore_beam.jobs import run

    write_lines("in/a.txt", sentences(300))
    with monkeypatch.context() as twice:
        doubled = lambda plan: [unit for unit in pending_units(plan) for _ in range(2)]  # noqa: E731
        twice.setattr(run, "pending_units", doubled)
        assemble = assembly.assemble

        def assemble_twice(folder, blueprint, receipts, *rest):
            receipts = list(receipts)
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda _: assemble(folder, blueprint, receipts, *rest), range(2)))[1]

        twice.setattr(assembly, "assemble", assemble_twice)
        twice.setattr(run, "_finish_noting_engines", lambda finish, _, fresh: [finish(fresh) for _ in range(2)])
        cli(*RUN, "--workers", 2)
    assert_as_if_clean(cli)


def test_data_is_synced_before_the_manifest(cli, monkeypatch):
    write("in/a.txt", "text")
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), fsync(file)))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(os.path.relpath(new, "out"))))
    cli(*RUN)
    committed = events.index("manifest.json")
    (shard,) = manifest_of("out")["shards"]
    for path in (shard["path"], shard["index"]["path"], shard["sidecar"]["path"]):
        moved = events.index(path)
        assert os.stat(f"out/{path}").st_ino in events[:moved]
        assert os.stat(os.path.dirname(f"out/{path}")).st_ino in events[moved:committed]
    assert events[committed - 1 : committed + 2 : 2] == [os.stat("out/manifest.json").st_ino, os.stat("out").st_ino]


@pytest.mark.parametrize("format", ["bin", "parquet"])
@pytest.mark.slow
def test_a_disk_that_fills_at_any_write(cli, small_units, monkeypatch, format):
    run, write_draft = (*RUN, "--format", format, "--workers", 1), storage.Draft.write
    write_lines("in/a.txt", sentences(5))
    cli(*run)
    write_lines("in/b.txt", sentences(5, 1))
    shutil.copytree("out", "saved")
    for room in range(0, 10**6, 600):
        shutil.rmtree("out")
        shutil.copytree("saved", "out")
        left = [room]

        def write_if_room(draft, data, left=left):
            left[0] -= memoryview(data).nbytes
            if left[0] < 0:
                with storage.explained("write", draft.path):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write_draft(draft, data)

        with monkeypatch.context() as full:
            full.setattr(storage.Draft, "write", write_if_room)
            result = cli(*run, code=None)
        if result.code == 0:
            break
        assert "No space left" in result.err
        assert len(texts_in("out")) == (10 if "The new version is published" in result.err else 5)
        assert tokcore.verify("out")
        cli(*run)
        assert len(texts_in("out")) == 10
    assert room > 3000


def test_a_second_run_is_refused_while_the_first_lives(cli, monkeypatch):
    write("in/a.txt", "text")
    second, finish = [], UnitWriter.finish
    monkeypatch.setattr(UnitWriter, "finish", lambda self: (second.append(spawn(*RUN)), finish(self))[1])
    cli(*RUN)
    assert second[0].returncode == 1
    assert f"Another run (process {os.getpid()}" in second[0].stderr
    assert json.loads(second[0].stdout)["status"] == "failed"


def test_a_cluster_job_keeps_the_folder_after_its_launcher_until_it_fails(cli, night):
    folder = Folder(os.path.abspath("out"))
    with lease.hold(folder) as run:
        lease.hand_to_cluster(folder, run)
    assert "a cluster job" in cli(*RUN, code=1).err
    folder.write(lease.failure_path(run), b'"failed"')
    assert night() == (0, 3, 0)
    assert_as_if_clean(cli)


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train/a.bin"])
def test_a_folder_that_is_not_tokcores_is_refused_and_untouched(cli, name):
    write("in/a.txt", "text")
    write(f"out/{name}", "{}")
    assert "not tokcore's" in cli(*RUN, "--overwrite", code=1).err
    assert files_in("out") == {name: b"{}"}


def test_only_tokcores_own_files_are_swept(cli, night):
    shard = next(Path("out/train").glob("0*.bin"))
    theirs = ["train/mine.txt", f"train/{shard.name}.bak", f"backup/{shard.name}", "_tokcore/work/note.tmp", "README"]
    content = shard.read_bytes()
    for name in theirs:
        write(f"out/{name}", content)
    Path("in/0.txt").unlink()
    assert "Left 2 files among the shards" in cli(*RUN).err
    shard.write_bytes(content)  # As a crash between the commit and the sweep leaves it.
    assert night() == (0, 2, 0)
    assert not shard.exists()
    assert all(Path("out", name).exists() for name in theirs)


@pytest.mark.parametrize("name", ["train/mine.bin", "train/mine.idx"])
def test_somebody_elses_file_that_would_pass_for_a_shard_is_refused(cli, night, name):
    cli("export", "out", "--output", "exported")
    for folder, command in (("out", RUN), ("exported", ("export", "out", "--output", "exported"))):
        write(f"{folder}/{name}", "mine")
        before = files_in(folder)
        for call in (command, (*command, "--overwrite"), ("versions", "rollback", folder, 1)):
            assert f"{folder}/{name}, which a trainer would read" in cli(*call, code=1).err
        assert files_in(folder) == before


@pytest.mark.parametrize("path", ["../in/0.txt", "/etc/hostname", "train/../../in/0.txt", "s3://bucket/key", "..\\x"])
@pytest.mark.parametrize("place", ["shard", "sidecar", "receipts"])
def test_a_manifest_that_points_outside_is_refused(cli, night, path, place):
    manifest = manifest_of("out")
    shard = manifest["shards"][0]
    {"shard": shard, "sidecar": shard["sidecar"], "receipts": manifest["receipts"]}[place]["path"] = path
    write("out/manifest.json", json.dumps(manifest))
    for call in ((*RUN, "--overwrite"), ("verify", "out"), ("inspect", "out")):
        assert "outside" in cli(*call, code=1).err
    assert Path("in/0.txt").exists()


def test_a_newer_format_is_refused(cli, night):
    write("out/manifest.json", '{"format_version": 99, "shards": "of another shape"}')
    assert "Upgrade tokcore" in cli(*RUN, "--overwrite", code=1).err
    with pytest.raises(tokcore.TokcoreError, match="version 99"):
        tokcore.open_dataset("out")


def test_a_deleted_manifest_is_rebuilt_from_the_receipts(cli, night):
    os.remove("out/manifest.json")
    assert night() == (0, 3, 0)
    assert_as_if_clean(cli)


@pytest.mark.slow
def test_kills_at_random_moments(tmp_path):
    command = [sys.executable, "-m", "tests.benchmarks.kills", "--kills", "16", "--lanes", "1", "--scratch", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[0]) >= 16


def test_overwriting_a_nanogpt_export_removes_its_files(cli, night):
    cli("export", "out", "--output", "nano", "--format", "nanogpt", "--no-eos")
    cli("verify", "nano")
    assert "tokcore export" in cli(*RUN, "--output", "nano", code=1).err
    cli(*RUN, "--output", "nano", "--overwrite")
    assert files_in("nano") == files_in("out")
