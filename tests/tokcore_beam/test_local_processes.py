"""Local runs with more workers than one process should have."""

import subprocess
import sys

import pytest

from tests.support import GPT2, files_in, model, sentences, write, write_lines
from tokcore_beam.watch import Board

RUN = ("run", "--input", "in", "--output", "out", "--json", "--workers", 3)


@pytest.fixture
def workers(cli, small_units, monkeypatch):
    """Sets up eight small files that count as worth several processes. Gives those that have been started."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr("tokcore_beam.runners.local.WORTH_A_PROCESS", 1)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **how: (started.append(start(*a, **how)), started[-1])[1])
    for seed in range(8):
        write_lines(f"in/{seed}.txt", sentences(12, seed))
    return started


def test_processes_write_what_one_thread_does(cli, workers):
    flags = ("--tokenizer", model(GPT2))
    cli(*RUN, *flags)
    assert len(workers) == 2
    cli(*RUN, *flags, "--workers", 1, "--output", "alone")
    assert files_in("out") == files_in("alone")


def test_a_workers_error_is_the_one_message(cli, workers):
    write("in/bad.txt", b"fine\n\xff")
    assert "bad.txt, line 2" in cli(*RUN, code=1).err
    assert [worker.poll() is not None for worker in workers] == [True, True]


def test_a_killed_worker_fails_the_run_and_the_next_finishes(cli, workers, monkeypatch):
    with monkeypatch.context() as deadly:
        deadly.setattr(Board, "advance", lambda *_: [worker.kill() for worker in workers] and None)
        assert "killed by SIGKILL" in cli(*RUN, code=1).err
    assert cli(*RUN, "--workers", 1).json["counts"]["written"] == 96


LONG_WORK = """
import sys, time

def work(watch):
    print("working", file=sys.stderr, flush=True)
    time.sleep(100)
    print("still here", file=sys.stderr)
"""
LAUNCH = """
from long_work import work
from tokcore_beam.runners.local_processes import Share, run_in_processes
from tokcore_beam.watch import Board

run_in_processes([Share(work, 1)], Board())
"""


def test_a_worker_ends_when_its_launcher_is_killed(tmp_path):
    write(tmp_path / "long_work.py", LONG_WORK)
    with subprocess.Popen([sys.executable, write(tmp_path / "launch.py", LAUNCH)], stderr=subprocess.PIPE) as launcher:
        assert launcher.stderr.readline() == b"working\n"
        launcher.kill()
        assert launcher.stderr.read() == b""  # The worker shares this pipe, so it ends only when both have.
