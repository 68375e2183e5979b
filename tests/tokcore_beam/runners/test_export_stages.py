"""An export with every selector gives the same bytes on threads, in processes, on a cluster, and when it is resumed."""

import shutil
from pathlib import Path

import pytest

from tests.exporting import EVERY_SELECTOR, make, make_mixable, shrink
from tests.support import AS_CLUSTER, files_in, manifest_of
from tokcore.export import stages
from tokcore.export.plan import LIMITS
from tokcore_beam import graph
from tokcore_beam.runners import local


def export(cli, output, *options, code=0):
    return cli("export", *EVERY_SELECTOR, "--output", output, "--json", *options, code=code)


@pytest.fixture
def expected(cli, monkeypatch):
    make_mixable(cli)
    shrink(monkeypatch, most_pieces=3)
    reasons = export(cli, "expected").json["counts"]["dropped"]
    assert reasons.keys() == {"contaminated", "duplicate", "held_out", "near_duplicate", "not_sampled"}
    return files_in("expected")


@pytest.mark.slow
def test_processes_and_a_cluster_write_what_threads_do(cli, monkeypatch, expected):
    export(cli, "graph", *AS_CLUSTER)
    monkeypatch.setattr(local, "WORTH_A_PROCESS_FOR_TASKS", 1)
    monkeypatch.setattr("tokcore.export.writer._by_shard", None)  # So only a fresh process can write shards.
    export(cli, "processes", "--workers", 2)
    for name in ("graph", "processes"):
        assert files_in(name, "[tv]*/*") == files_in("expected", "[tv]*/*")
        assert manifest_of(name) == manifest_of("expected")


@pytest.mark.slow
def test_an_error_in_a_worker_process_ends_an_export_with_its_message(cli, monkeypatch):
    make_mixable(cli)
    shrink(monkeypatch, most_pieces=3)
    monkeypatch.setattr(local, "WORTH_A_PROCESS_FOR_TASKS", 1)
    damaged = manifest_of("books")["shards"][0]["path"]
    Path("books", damaged).write_bytes(bytes(Path("books", damaged).stat().st_size))
    assert f"{damaged} is damaged" in export(cli, "out", "--workers", 2, code=1).err
    assert not Path("out/manifest.json").exists()


def test_a_small_export_runs_on_beam_as_one_task_and_resumes_by_stages(cli, monkeypatch):
    call = ("export", make(cli, "a", ["one", "two"]), "--output", "out", "--shuffle", 1, "--json")
    built, build = [], graph.build
    monkeypatch.setattr(graph, "build", lambda *given, **more: (built.extend(given[1]), build(*given, **more)))
    with monkeypatch.context() as patch:
        interrupt_at(patch, "write_shards")
        cli(*call, code=130)
    assert [len(list(stage.tasks())) for stage in built] == [1]
    assert cli(*call).json["reused_stages"] == ["Measure", "Scatter"]


def interrupt_at(monkeypatch, name):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(stages, name, interrupted)


def test_an_interrupted_export_goes_on_from_its_finished_stages(cli, monkeypatch, expected):
    for name in ("scatter_piece", "write_shards"):
        with monkeypatch.context() as patch:
            interrupt_at(patch, name)
            export(cli, "out", code=130)
        interrupt_at(monkeypatch, "measure_piece")  # It has finished, so it must not run again.
    interrupt_at(monkeypatch, "scatter_piece")
    assert export(cli, "out").json["reused_stages"][-2:] == ["Measure", "Scatter"]
    assert files_in("out") == expected


@pytest.mark.slow
def test_working_files_that_are_gone_or_of_other_work_are_not_used(cli, monkeypatch, expected):
    with monkeypatch.context() as patch:
        interrupt_at(patch, "write_shards")
        export(cli, "out", code=130)
    shutil.copytree("out", "other")
    next(Path("out/_tokcore/work/export").glob("documents-train-1-*")).unlink()
    assert export(cli, "out").json["reused_stages"][-1] == "Measure"
    assert files_in("out") == expected
    assert export(cli, "other", "--pad-token", "x").json["reused_stages"] == []
    assert not Path("other/_tokcore/work").exists()


def test_a_large_export_is_shared_by_more_workers():
    assert [LIMITS.for_size(size).most_pieces for size in (2**30, 2**40, 10**14)] == [256, 1024, 4096]
