"""Local runs with more workers than one process should have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tokcore_beam
from tests.support import GPT2, files_in, model, sentences, texts_in, write, write_lines
from tokcore_beam.runners.base import no_progress
from tokcore_beam.runners.local import LocalRunner
from tokcore_beam.work import Size

pytestmark = pytest.mark.slow

RUN = ("run", "--input", "in", "--output", "out", "--json", "--workers", 3)
# Their annotations spare them a trial in the launcher.
STEPS = """
import functools, os, signal, time
from pathlib import Path

@functools.cache
def sign_in():
    with open("met", "a") as met:
        print(f"{os.getpid():9}", file=met)

def meet(text, others=1) -> bool:
    '''Waits until so many other processes have come here too.'''
    sign_in()
    while os.path.getsize("met") <= 10 * others:  # What a step reads would enter the receipts.
        time.sleep(0.01)
    return True

def die(text) -> bool:
    if Path("deadly").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return True

def fail(text) -> bool:
    print("working in", os.getpid())
    return 1 / 0

def stay(text) -> None:
    print("working", flush=True)
    time.sleep(100)
    print("still here")
"""


@pytest.fixture(autouse=True)
def eight_files_that_are_worth_processes(tmp_path, small_units, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tokcore_beam.runners.local.WORTH_A_PROCESS", 1)
    write("steps.py", STEPS)
    for seed in range(8):
        write_lines(f"in/{seed}.txt", sentences(12, seed))


def workers_that_met():
    return set(map(int, Path("met").read_text().split())) - {os.getpid()}


def test_processes_write_what_one_thread_does_and_are_gone_afterwards(cli):
    flags = ("--tokenizer", model(GPT2), "--step", "steps.py:meet")
    cli(*RUN, *flags, "--workers", 2)
    assert len(workers_that_met()) == 2
    for worker in workers_that_met():
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)
    cli(*RUN, *flags, "--workers", 1, "--output", "alone")
    assert files_in("out") == files_in("alone")


def test_a_function_with_no_file_reaches_the_processes():
    launcher = os.getpid()
    tokcore_beam.run(
        tokenizer="bytes", input="in", output="out", workers=2, steps=[lambda text: f"{os.getpid() == launcher} {text}"]
    )
    assert texts_in("out") == [f"False {text}" for seed in range(8) for text in sentences(12, seed)]


def test_a_workers_error_is_the_one_message(cli):
    write("in/bad.txt", b"fine\n\xff")
    (message,) = cli(*RUN, code=1).err.splitlines()
    assert "bad.txt, line 2" in message


def test_a_steps_traceback_and_prints_come_from_a_worker(capfd):
    with pytest.raises(Exception, match=r"txt, line 1: the step steps.py:fail raised ZeroDivisionError") as caught:
        tokcore_beam.run(tokenizer="bytes", input="in", output="out", workers=2, steps="steps.py:fail")
    assert "return 1 / 0" in caught.value.__notes__[0]
    printed = capfd.readouterr().err
    assert "working in" in printed and f"working in {os.getpid()}" not in printed


def test_a_killed_worker_fails_the_run_and_the_next_finishes(cli):
    write("deadly", "")
    assert "worker process was killed" in cli(*RUN, "--step", "steps.py:die", code=1).err
    os.remove("deadly")
    assert cli(*RUN, "--step", "steps.py:die", "--workers", 1).json["counts"]["written"] == 96


LAUNCH = """
import tokcore_beam, tokcore_beam.runners.local

tokcore_beam.runners.local.WORTH_A_PROCESS = 1
tokcore_beam.run(tokenizer="bytes", input="large", output="out", workers=2, steps=["steps.py:stay"])
"""


def test_workers_end_when_their_launcher_is_killed_and_do_not_run_its_script_again():
    for name in "ab":
        write(f"large/{name}.txt", "some text\n" * 30_000)
    with subprocess.Popen([sys.executable, write("launch.py", LAUNCH)], stderr=subprocess.PIPE) as launcher:
        assert launcher.stderr.readline().startswith(b"working")
        launcher.kill()
        assert b"still here" not in launcher.stderr.read()  # The workers share this pipe, so it ends when they have.


def test_a_run_starts_no_more_processes_than_have_room_for_a_steps_model(monkeypatch):
    monkeypatch.setattr("tokcore_beam.runners.local.usable_memory", lambda: 16 << 30)
    runner = LocalRunner(8, [], no_progress)
    lanes = [runner._lanes(Size(1 << 40, 100, True, True, model << 30)) for model in (0, 4, 20)]
    assert lanes == [[1] * 8, [4, 4], [8]]
