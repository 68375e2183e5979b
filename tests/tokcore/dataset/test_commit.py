"""The commit, with its tasks shared, repeated and interrupted. A plain local run's files are what it must leave."""

import os
import re
import shutil
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

import tokcore
import tokcore_beam
from tests.paging import lower_limits, shrink_units
from tests.support import AS_CLUSTER, before_the_graph, files_in, manifest_of, sentences, texts_in, write, write_lines
from tokcore import storage
from tokcore.core.stage import Stage
from tokcore.dataset import commit as publishing
from tokcore.dataset import lease
from tokcore.dataset.commit import Commit
from tokcore.dataset.inventory import cut_spans
from tokcore.dataset.manifest import read_manifest
from tokcore.run.assembly import stages_of_run
from tokcore.shards.folder import Folder, StoredFile, staged
from tokcore_beam.jobs import run as run_job


class Crash(tokcore.TokcoreError):
    pass


def fill(home, seeds):
    shutil.rmtree(home / "in", ignore_errors=True)
    for seed in seeds:
        os.utime(write_lines(home / f"in/{seed}.txt", sentences(3, seed)), (1, 1))
    return [text for seed in seeds for text in sentences(3, seed)]


def die(*_):
    raise Crash("on purpose")


def in_place_of_the_commit(monkeypatch, scenario, is_shared=True):
    """Once a run's units are done, `scenario` gets the stages that remain."""

    def stages(plan, commit, units, *_):
        rest = stages_of_run(plan, msgspec.structs.replace(commit, is_shared=is_shared), Stage.without_tasks("Units"))
        return [units._replace(finish=lambda _: scenario(rest))]

    monkeypatch.setattr(run_job, "stages_of_run", stages)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch:
        shrink_units(patch)
        lower_limits(patch, shards=3, entries=2)
        old = fill(home, range(4))
        tokcore_beam.run(tokenizer="bytes", input=home / "in", output=home / "out")
        new = fill(home, range(2, 6))
        tokcore_beam.run(tokenizer="bytes", input=home / "in", output=home / "clean")
        in_place_of_the_commit(patch, die)
        with pytest.raises(Crash):
            tokcore_beam.run(tokenizer="bytes", input=home / "in", output=home / "out")
    return SimpleNamespace(
        home=home, old=old, new=new, run=("run", "--input", home / "in", "--output", "out", "--json")
    )


@pytest.fixture
def change(cli, made, monkeypatch):
    """Files have come and gone since `out` was published, and the new ones are done. `clean` is what must follow."""
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=3, entries=2)
    for name in ("out", "clean"):
        shutil.copytree(made.home / name, name)
    return made


def steps_of(stages, times=2):
    """Does the stages as the graph would, but each task and each finish twice. It yields after every one."""
    for stage in stages:
        results = []
        for task in list(stage.tasks()) * times:
            yield results.extend(stage.do(*task, lambda _: None) or ())
        for _ in range(times if stage.finish else 0):
            yield stage.finish(reversed(results))


def test_a_crash_after_any_task_leaves_a_whole_dataset_and_a_restart_finishes(cli, change, monkeypatch):
    clean, held = files_in("clean"), []

    def commit(stages):
        last = None
        for number, _ in enumerate(steps_of(stages)):
            if files_in("out") != last:
                last = files_in(shutil.copytree("out", f"crashed/{number}"))
                assert tokcore.verify("out")
                held.append(texts_in("out"))
        for crashed in Path("crashed").iterdir():  # The cluster starts the job again, under the same lease.
            shutil.rmtree("out")
            shutil.copytree(crashed, "out")
            list(steps_of(stages))
            assert files_in("out") == clean

    with monkeypatch.context() as patched:
        in_place_of_the_commit(patched, commit)
        cli(*change.run)
    turn = held.index(change.new)
    assert held == [change.old] * turn + [change.new] * (len(held) - turn)
    assert 3 < turn < len(held) - 3
    for crashed in Path("crashed").iterdir():  # Or the job dies, and the next night's takes over.
        assert cli(*change.run, "--output", crashed).json["units"]["processed"] == 0
        assert files_in(crashed) == clean


def test_late_attempts_after_the_end_change_nothing(cli, change, monkeypatch):
    def commit(stages):
        attempts = []
        for stage in stages:
            attempts += [(stage, task) for task in stage.tasks()]
            stage.perform()
        assert {stage.name for stage, _ in attempts} == {"GatherReceipts", "Survey", "Move", "Sweep"}
        assert not [each for stage, task in attempts for each in stage.do(*task, lambda _: None) or ()]
        assert not [task for stage in stages for task in stage.tasks()]
        list(steps_of(stages))

    in_place_of_the_commit(monkeypatch, commit)
    cli(*change.run)
    assert files_in("out") == files_in("clean")


@pytest.mark.parametrize("stage", ["_survey", "_move", "_publish", "_take_away", "_expire"])
def test_a_run_that_has_lost_its_lease_changes_nothing_more(cli, change, monkeypatch, stage):
    real, then = getattr(Commit, stage), []

    def taken_over(shared, *arguments):
        lease._write(shared.folder, lease.Lease("theirs", "another", "elsewhere", 0))
        then.append(files_in("out"))
        return real(shared, *arguments)

    monkeypatch.setattr(Commit, stage, taken_over)
    in_place_of_the_commit(monkeypatch, lambda stages: list(steps_of(stages)))
    assert "taken over" in cli(*change.run, code=1).err
    assert [files_in("out")] == then


@pytest.mark.parametrize(
    ("lost", "said"), [("staged/train/5*.idx", "vanished before"), ("receipts/*", "left no receipt"), ("", "not reach")]
)
def test_nothing_is_published_if_work_is_lost(cli, change, monkeypatch, lost, said):
    def commit(stages):
        if lost:
            next(Path("out/_tokcore/work").glob(lost)).unlink()
            list(steps_of(stages))
        gather = stages[1]
        gather.finish(gather.do(*next(gather.tasks()), lambda _: None))

    in_place_of_the_commit(monkeypatch, commit)
    assert said in cli(*change.run, code=1).err
    assert texts_in("out") == change.old


def test_a_strangers_shard_that_came_during_the_work_stops_the_commit(cli, change, monkeypatch):
    def commit(stages):
        write("out/train/mine.bin", "mine")
        list(steps_of(stages))

    in_place_of_the_commit(monkeypatch, commit)
    assert "did not write" in cli(*change.run, code=1).err
    assert (texts_in("out"), Path("out/train/mine.bin").read_text()) == (change.old, "mine")


def test_one_workers_commit_that_died_in_its_sweep_sweeps_when_it_is_repeated(cli, change, monkeypatch):
    def commit(stages):
        with monkeypatch.context() as dying, pytest.raises(Crash):
            dying.setattr(publishing, "_delete", die)
            list(steps_of(stages))
        assert texts_in("out") == change.new
        list(steps_of(stages))

    in_place_of_the_commit(monkeypatch, commit, is_shared=False)
    cli(*change.run)
    assert files_in("out") == files_in("clean")


@pytest.mark.parametrize("stages_before", [0, 3])
def test_a_manifest_that_has_changed_since_the_plan_is_not_replaced(cli, change, monkeypatch, stages_before):
    theirs = Path("out/manifest.json").read_bytes() + b"\n"

    def commit(stages):
        list(steps_of(stages[:stages_before]))
        write("out/manifest.json", theirs)
        list(steps_of(stages[stages_before:]))

    in_place_of_the_commit(monkeypatch, commit)
    assert "has changed since this job began" in cli(*change.run, code=1).err
    assert Path("out/manifest.json").read_bytes() == theirs
    assert texts_in("out") == change.old


@pytest.mark.parametrize("lost", [None, lease.LEASE, "_tokcore/work"])
def test_a_rebuild_is_not_taken_for_published_by_its_fingerprint(cli, change, monkeypatch, lost):
    shard, whole = next(Path("clean/train").glob("*.bin")), files_in("clean")
    shard.write_bytes(bytes(shard.stat().st_size))

    def commit(stages):
        if lost:
            path = Path("clean", lost)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        list(steps_of(stages))

    in_place_of_the_commit(monkeypatch, commit)
    cli(*change.run, "--output", "clean", "--rebuild", code=1 if lost else 0)
    assert (files_in("clean") == whole) == (not lost)


def test_the_graph_replaces_a_nanogpt_export_and_spares_other_peoples_files(cli, change, monkeypatch):
    cli("export", "out", "--output", "nano", "--format", "nanogpt", "--no-eos")
    theirs = {"mine.bin": b"1", "train/mine.txt": b"2", "_tokcore/work/note.tmp": b"3", "_tokcore/pages/a.jsonl": b"4"}
    for name, content in theirs.items():
        write(f"nano/{name}", content)
    monkeypatch.setattr(Stage, "followed_by", None)  # No worker does it alone.
    cli(*change.run, "--output", "nano", "--overwrite", *AS_CLUSTER)
    assert files_in("nano") == files_in("clean") | theirs


def test_an_export_that_starts_again_during_its_sweep_leaves_a_local_runs_files(cli, change, monkeypatch):
    export = ("export", "clean", "--shard-tokens", 60, "--overwrite", "--output")
    cli(*export, "alone")
    assert manifest_of("alone")["format_version"] == 2

    def first_attempt(run):
        with monkeypatch.context() as dying, pytest.raises(Exception, match="on purpose"):
            dying.setattr(publishing, "_remove_if_empty", die)
            run()
        assert texts_in("out") == change.new

    before_the_graph(monkeypatch, first_attempt)
    monkeypatch.setattr(Stage, "followed_by", None)  # No worker does it alone.
    cli(*export, "out", *AS_CLUSTER)
    assert files_in("out") == files_in("alone")


def test_workers_can_share_the_commit_that_swaps_nanogpts_files(cli, change, monkeypatch):
    export = ("--format", "nanogpt", "--no-eos", "--overwrite", "--output")
    cli("export", "out", *export, "nano")
    cli("export", "clean", *export, "alone")
    monkeypatch.setattr(Stage, "followed_by", None)
    cli("export", "clean", *export, "nano", *AS_CLUSTER)
    assert files_in("nano") == files_in("alone")


@pytest.mark.slow
def test_a_first_export_to_a_bucket_copies_nothing(cli, change, s3):
    cli("export", "clean", "--output", f"{s3.url}/out", "--workers", 1)
    assert not [each for each in s3.requests if "/staged/" in each.target]
    assert texts_in(f"{s3.url}/out") == change.new


@pytest.mark.slow
def test_in_a_bucket_a_first_run_copies_nothing_and_workers_list_it_in_parts(cli, store, tmp_path, monkeypatch):
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=1, entries=1)
    run = ("run", "--input", "in", "--output", f"{store.url}/out")
    fill(tmp_path, range(2))
    cli(*run)
    assert not [each for each in store.requests if "/staged/" in each.target]
    store.put("out/train/mine.txt", "mine")
    folder = Folder(f"{store.url}/out")
    before, new = store.files("out/train"), fill(tmp_path, range(1, 3))

    def commit(stages):
        assert store.files("out/train") == before  # A rerun stages, so one that fails adds nothing that a glob finds.
        list(steps_of(stages, times=1))
        everything = [path for path, _ in storage.iter_files(folder.root) if "/versions/" not in path]
        spans = cut_spans(folder, read_manifest(folder), {})
        store.requests.clear()
        listed = [[path for path, _ in folder.listing(span.start, span.end)] for span in spans]
        assert sorted(chain(*listed)) == sorted(everything)
        assert max(map(len, listed)) < len(everything) / 2
        assert len([each for each in store.requests if re.search("start-after=|startOffset=", each.target)]) > 3

    with monkeypatch.context() as patched:
        in_place_of_the_commit(patched, commit)
        cli(*run)
    cli(*run, "--output", "clean")
    assert store.files("out") == files_in("clean") | {"train/mine.txt": b"mine"}
    assert texts_in(f"{store.url}/out") == new


def test_a_bucket_that_cannot_copy_moves_the_shards(gcs, monkeypatch):
    """The emulator has no zonal buckets, so the client is made to answer as it does for one."""
    folder, client = Folder(f"{gcs.url}/out"), storage.filesystem(gcs.url)
    file, copy = StoredFile("train/a.bin", 3, ""), client.cp_file

    def refuse(*_):
        raise NotImplementedError

    monkeypatch.setattr(client, "cp_file", refuse)
    monkeypatch.setattr(client, "mv_file", lambda old, new: (copy(old, new), client.rm_file(old)))
    gcs.put(f"out/{staged(file.path)}", "abc")
    for _ in range(2):
        publishing._move_in(folder, [file])
        assert gcs.files("out") == {file.path: b"abc"}
