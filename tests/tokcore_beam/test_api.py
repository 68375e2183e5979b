"""tokcore_beam.run, tokcore_beam.export and tokcore.verify."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.chats import CHATML
from tests.support import GPT2, files_in, model, sentences, texts_in, write, write_jsonl, write_lines
from tokcore.run.options import RunRequest
from tokcore_beam.jobs.call import make_call

LOCK = threading.Lock()


@pytest.fixture(autouse=True)
def texts(cli):
    write_lines("in/a.txt", found := sentences(30))
    return found


def keys_of(result):
    return [field.name for field in dataclasses.fields(result)]


def test_results_have_the_keys_of_json_and_the_datasets_are_the_command_lines(cli):
    result = tokcore_beam.run(input=Path("in"), output="out", tokenizer=model(GPT2), eos=True)
    printed = cli("run", "--input", "in", "--output", "cli", "--tokenizer", model(GPT2), "--eos", "--json").json
    assert (result.status, result.counts.written, result.units.processed) == ("committed", 30, 1)
    assert keys_of(result) == list(printed)
    assert files_in("out") == files_in("cli")
    packed = tokcore_beam.export(datasets=["out"], output="packed", pack=64)
    assert packed.rows == -(-result.counts.tokens // 64)
    assert keys_of(packed) == list(cli("export", "out", "--output", "packed", "--pack", 64, "--json").json)
    verified = tokcore.verify("out", sample=5)
    assert verified and verified.sampled == 5
    assert keys_of(verified) == list(cli("verify", "out", "--json").json)
    next(Path("out/train").glob("*.bin")).write_bytes(b"")
    assert not tokcore.verify(dataset="out")


def test_keywords_override_a_job_file(texts):
    write(
        "jobs/job.toml",
        'input = "../in"\noutput = "../out"\ntokenizer = "bytes"\nmin_words = 99\n[beam]\njob_name = "x"',
    )
    assert tokcore_beam.run("jobs/job.toml", min_words=1, dry_run=True).status == "planned"
    tokcore_beam.run(Path("jobs/job.toml"), min_words=None, beam={"job_name": "y"})
    assert texts_in("out") == texts
    assert tokcore.verify("jobs/job.toml").status == "verified"


def test_beams_options_mean_what_they_do_as_keywords_of_beams_own():
    from apache_beam.options.pipeline_options import PipelineOptions

    given = {"use_public_ips": False, "streaming": False, "environment_config": {"command": "boot"}}
    call = make_call(RunRequest, None, {"input": "in", "output": "out", "tokenizer": "bytes", "beam": given}, {})
    assert PipelineOptions(call.beam_arguments).get_all_options(drop_default=True) == {
        "use_public_ips": False,
        "environment_config": '{"command": "boot"}',
    }


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"min_wrods": 1}, "Did you mean min_words"),
        ({"output": None}, "--output is required"),
        ({"input": "nowhere"}, "No input files"),
        ({"steps": [3]}, "names nothing to run"),
        ({"steps": [lambda text: LOCK.locked()]}, "cannot be copied"),
        ({"steps": [{"use": lambda text, a: text, "a": object()}]}, "functools.partial"),
        ({"steps": [lambda block: block]}, "Annotate it as tokcore.Block"),
        ({"steps": [lambda text: sys.exit(3)]}, "line 1: the step lambda raised SystemExit"),
    ],
)
def test_errors_are_tokcores(options, said):
    with pytest.raises(tokcore.TokcoreError, match=said):
        tokcore_beam.run(**{"input": "in", "output": "out", "tokenizer": "bytes"} | options)


def test_a_steps_own_exception_is_the_cause():
    with pytest.raises(tokcore.TokcoreError) as caught:
        tokcore_beam.run(input="in", output="out", tokenizer="bytes", steps=[lambda text: {}[text]])
    assert isinstance(caught.value.__cause__, KeyError)


def repeat(text, times=1):
    return text * times


class Suffix:
    def __init__(self, suffix):
        self.suffix = suffix

    def __call__(self, text):
        return text + self.suffix


def test_jobs_run_side_by_side_on_threads_with_each_kind_of_function(texts):
    kinds = {"dict": {"use": repeat, "times": 2}, "partial": functools.partial(repeat, times=3), "object": Suffix("!")}
    call = Suffix.__call__
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            results = list(
                pool.map(
                    lambda name: tokcore_beam.run(input="in", output=name, tokenizer="bytes", steps=kinds[name]), kinds
                )
            )
    assert [result.units.reused for result in results] == [1, 1, 1]
    assert [texts_in(name)[0] for name in kinds] == [texts[0] * 2, texts[0] * 3, texts[0] + "!"]
    assert Suffix.__call__ is call
    assert tokcore.verify("object", sample=3, steps=[Suffix("!")]).sampled == 3
    with pytest.raises(tokcore.TokcoreError, match="code of the step Suffix has changed"):
        tokcore_beam.run(input="in", output="object", tokenizer="bytes", steps=[Suffix("?")])


def test_an_export_prints_no_warning(cli, capsys, monkeypatch):
    write_lines("in/a.txt", ["again"] * 9)
    tokcore_beam.run(input="in", output="out", tokenizer="bytes")
    with monkeypatch.context() as patch:
        patch.setattr("logging.root.handlers", [])  # As in a program that has not set logging up.
        assert "lost over half" in tokcore_beam.export(datasets=["out"], output="unique", dedup=True).warnings[0]
    assert capsys.readouterr() == ("", "")


def test_an_export_says_once_how_many_conversations_it_cut(cli):
    turns = [{"role": role, "content": "ten bytes."} for role in ("user", "assistant") * 2]
    template = write("chat.jinja", CHATML)
    chats = write_jsonl("chats.jsonl", [{"messages": turns}])
    cli("run", "--input", chats, "--chat-field", "messages", "--chat-template", template, "--output", "out")
    said = cli("export", "out", "--output", "packed", "--pack", 100, "--pad-token", "!").out
    assert [line.split()[1] for line in said.splitlines() if line.startswith("  truncated")] == ["1"]


def test_a_steps_state_does_not_outlive_its_run(texts):
    write("once.py", "seen = set()\ndef first(text):\n    return text not in seen and not seen.add(text)")
    seen = set()
    for name in "ab":
        steps = ["once.py:first", lambda text: text not in seen and not seen.add(text)]
        assert tokcore_beam.run(input="in", output=name, tokenizer="bytes", steps=steps).counts.written == len(texts)


@pytest.mark.slow
def test_no_thread_writes_after_a_failure(small_units):
    def slow_or_wrong(text):
        if text == "wrong":
            while not os.path.exists("begun"):
                time.sleep(0.01)
            raise ValueError
        if text == "slow":
            write("begun", "")
            time.sleep(2.5)
            write("ended", "")
        return True

    step = {"use": slow_or_wrong, "adds": ""}  # A trial has one thread, and would wait for ever.
    write("two/a.txt", "first\nwrong")  # No thread makes a second call until the very first has ended.
    write("two/b.txt", "first\nslow")
    with pytest.raises(tokcore.TokcoreError):
        tokcore_beam.run(input="two", output="out", tokenizer="bytes", workers=2, steps=[step])
    assert Path("ended").exists()
    assert not files_in("out", "_tokcore/work/**/*.tmp") and not Path("out/_tokcore/lease.json").exists()


NOTEBOOK = """
import dataclasses, enum, functools, gc, logging, os, re, signal, sys
import helpers, tokcore, tokcore_beam

def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    logs = logging.root.handlers[:], logging.root.level, logging.root.manager.disable
    return dict(os.environ), logs, handlers, sys.path[:], sys.stdout, gc.get_threshold()

STOP, PATTERN = {"the", "a", "x", "river"}, re.compile("[0-9]")

class Case(enum.Enum):
    UPPER = 1

@dataclasses.dataclass
class Style:
    case: Case = Case.UPPER
    mark: str = "#"

    @property
    def width(self):
        return 1

@functools.cache
def style():
    return Style()

def scrub(text):
    import lazy
    logging.getLogger("mine").warning("heard")
    words = [word for word in text.split() if word not in STOP and word not in {"stone", "1984", "über"}]
    return helpers.join(words) + PATTERN.sub(style().mark * style().width, lazy.TAIL)

before = state()
try:
    result = tokcore_beam.run(input="in", output="out", tokenizer=sys.argv[1], steps=[scrub], sdk_worker_parallelism=1)
    tokcore_beam.export(datasets=["out"], output="packed", pack=64, pad_token="!")
    print(result.units.processed > 0, tokcore.verify("out", sample=2, steps=[scrub]).sampled)
except tokcore.TokcoreError as error:
    print(error)
assert state() == before, [(a, b) for a, b in zip(state(), before) if a != b]
import pandas
"""


@pytest.mark.slow
def test_a_notebooks_function_is_known_again_and_the_process_is_left_alone():
    def session(source=NOTEBOOK):
        command = [sys.executable, "-B", "-c", source, model(GPT2)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert set(done.stderr.splitlines()) <= {"WARNING: heard", "heard"}
        return done

    write("helpers.py", "def join(words):\n    return ' '.join(words)")
    write("lazy.py", "TAIL = '1'")
    write("in/large.txt", "word " * 250_000)
    first = session()
    assert first.stdout == "True 2\n" and "WARNING: heard" in first.stderr
    assert session("\n\n# Another cell above.\n" + NOTEBOOK).stdout == "False 2\n"
    assert "the code of the step scrub has changed" in session(NOTEBOOK.replace('"river"', '"sea"')).stdout
