"""Users' own steps, from the command line and from job files."""

import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.support import (
    AS_CLUSTER,
    TOKCORE,
    files_in,
    manifest_of,
    sentences,
    spawn,
    texts_in,
    write,
    write_jsonl,
    write_lines,
)

JOB = 'input = "in"\noutput = "out"\ntokenizer = "bytes"\n'
RUN = ("run", "--input", "in", "--output", "out", "--json")
CLEAN = """
from __future__ import annotations

from pathlib import Path

import pyarrow.compute as pc

from tokcore import Block


def not_by(text, author):
    return author != "bot"


def scrub(text, mark="?"):
    return text.replace("secret", mark)


def verdict(text):
    return {"true": True, "false": False, "none": None, "blank": " ", "one": 1, "cut": "a\\ud800"}.get(text, True)


def show(text, **arguments):
    return repr(arguments)


def typed(text, count: int = 0, share: float = 0, name: str = "", on=False, names: list[str] = (), limit=3, mark="x"):
    return repr((count, share, name, on, names, limit, mark))


def nested(text, meta_lang, year):
    return f"{meta_lang} {year}"


def banned(text, words: Path):
    return set(text.split()).isdisjoint(words.read_text().split())


def breaks_at(text, word):
    if word in text:
        raise ValueError("no \\x1b[31m good")
    return True


def loud(block: Block, score, least: float):
    block = block.keep(pc.greater_equal(score, least))
    block = block.keep(pc.greater(pc.utf8_length(block.texts), 1), "short")
    return block.with_texts(pc.utf8_upper(block.texts))


def loses(block: Block):
    import dataclasses

    return dataclasses.replace(block, records=block.records.slice(1))


def misfits(block: Block):
    return block.with_texts(["one"])
"""


@pytest.fixture(autouse=True)
def clean(cli):
    return write("clean.py", CLEAN)


def steps(*each):
    return [argument for step in each for argument in ("--step", step)]


@pytest.mark.parametrize("runner", [(), AS_CLUSTER])
def test_steps_run_in_order_and_between_the_split_and_the_word_filter(cli, runner):
    records = [{"text": f"secret {n}", "author": "bot" if n % 4 == 0 else "me"} for n in range(40)]
    write_jsonl("in/a.jsonl", [*records, {"text": "short"}])
    chain = steps("clean.py:not_by fields=author", "clean.py:scrub 'mark=secret a'", "clean.py:scrub mark=X")
    counts = cli(*RUN, *chain, "--min-words", 3, "--split", "val=0.5", *runner).json["counts"]
    assert counts["dropped"] == {"not_by": 10, "too_few_words": 1}
    expected = [f"X a {n}" for n in range(40) if n % 4]
    as_read = {text: text.replace("X a", "secret").encode() for text in expected}
    assert texts_in("out", "val") == [text for text in expected if hashlib.sha256(as_read[text]).digest()[0] < 128]
    assert sorted(texts_in("out") + texts_in("out", "val")) == sorted(expected)
    assert list(tokcore.open_dataset("out")[0]) == ["input_ids"]


def test_what_a_function_may_return(cli):
    write_lines("in/a.txt", ["true", "false", "none", "blank", "cut"])
    counts = cli(*RUN, *steps("clean.py:verdict")).json["counts"]
    assert (texts_in("out"), counts["dropped"], counts["repaired"]) == (
        ["true", "a\ufffd"],
        {"empty": 1, "verdict": 2},
        1,
    )
    write_lines("in/b.txt", ["true", "one"])
    assert "b.txt, line 2: the step clean.py:verdict returned 1." in cli(*RUN, *steps("clean.py:verdict"), code=1).err


VALUES = [1, 1.0, "1", None, True, [1, "a"], {"a": {"b": None}}, {"c": 1}, 2**70, "2024-01-02", 'é\n"', ""]


@pytest.mark.parametrize("odd_line", ["", '{"text": "x", "v": 7, "other": NaN}'])
def test_a_json_field_arrives_as_json_loads_gives_it(cli, odd_line):
    lines = [*(json.dumps({"text": "x", "v": value}) for value in VALUES), '{"text": "x"}', odd_line]
    write_lines("in/a.jsonl", lines)
    cli(*RUN, *steps("clean.py:show fields=v"))
    assert texts_in("out") == [repr({"v": json.loads(line).get("v")}) for line in lines if line]


def test_fields_of_tables_and_of_text_files(cli):
    write("in/a.csv", "text,v\nx,007\n")
    pq.write_table(pa.table({"text": ["x", "x"], "v": [[1.5], None]}), "in/b.parquet")
    write("in/c.txt", "x")
    cli(*RUN, *steps("clean.py:show fields=v"))
    assert texts_in("out") == [repr({"v": value}) for value in ("007", [1.5], None, None)]


def test_a_nested_field_and_one_that_is_also_kept(cli):
    write_jsonl("in/a.jsonl", [{"text": "x", "meta": {"lang": "de", "year": 1999}}])
    cli(*RUN, *steps("clean.py:nested fields=meta.lang,meta.year"), "--keep-field", "meta.year")
    assert (texts_in("out"), tokcore.open_dataset("out")[0]["meta.year"]) == (["de 1999"], 1999)


@pytest.mark.parametrize(
    ("step", "got"),
    [
        ("typed count=2 share=1 name=7 on=true names=a,b limit=0.5 mark=1", (2, 1.0, "7", True, ["a", "b"], 0.5, "1")),
        (
            r'show a=1 b=0.5 c=False d=007 e=\d+#x f="two words" g=',
            {"a": 1, "b": 0.5, "c": False, "d": "007", "e": r"\d+#x", "f": "two words", "g": ""},
        ),
    ],
)
def test_an_option_gets_the_type_of_its_parameter(cli, step, got):
    write("in/a.txt", "x")
    cli(*RUN, *steps(f"clean.py:{step}"))
    assert texts_in("out") == [repr(got)]


def test_a_block_step_drops_by_reason_and_changes_texts(cli):
    write_jsonl("in/a.jsonl", [{"text": t, "score": s} for t, s in (("ab", 1), ("cd", 0.1), ("e", 0.9), ("fg", None))])
    counts = cli(*RUN, *steps("clean.py:loud fields=score least=0.5")).json["counts"]
    assert (texts_in("out"), counts["dropped"]) == (["AB"], {"loud": 2, "short": 1})


@pytest.mark.parametrize(("step", "said"), [("loses", "removed records uncounted"), ("misfits", "a.txt, line 1 to ")])
def test_a_block_step_is_held_to_the_ledger(cli, step, said):
    write("in/a.txt", "a\nb\n")
    assert said in cli(*RUN, *steps(f"clean.py:{step}"), code=1).err


def test_a_job_file_names_the_same_steps_from_anywhere(cli, monkeypatch):
    write_jsonl("in/a.jsonl", [{"text": "a secret", "author": "me"}, {"text": "b", "author": "bot"}, "c d e", "f"])
    write("banned.txt", "f")
    flags = ["clean.py:not_by fields=author", "clean.py:scrub mark=X", "words max_words=2"]
    cli(*RUN, *steps(*flags, "clean.py:banned words=banned.txt"))
    tables = ['"clean.py:not_by"\nfields = ["author"]', '"clean.py:scrub"\nmark = "X"', '"words"\nmax-words = 2']
    tables.append('"clean.py:banned"\nwords = "banned.txt"')
    write("job.toml", JOB + "".join(f"[[steps]]\nuse = {each}\n" for each in tables))
    monkeypatch.chdir("in")
    assert cli("run", "../job.toml", "--json").json["units"]["reused"] == 1
    assert texts_in("../out") == ["a X"]
    recorded = manifest_of("../out")["options"]["steps"]
    assert [each["use"] for each in recorded] == ["clean.py:not_by", "clean.py:scrub", "words", "clean.py:banned"]
    assert recorded[3]["files"] == {"words": hashlib.sha256(b"f").hexdigest()}


def test_reruns_are_incremental_and_any_change_is_refused(cli, small_units, clean):
    for seed in range(3):
        write_lines(f"in/{seed}.txt", sentences(20, seed))
    write("banned.txt", "river")
    job = [*RUN, *steps("clean.py:banned words=banned.txt", "clean.py:typed limit=0")]
    cli(*job)
    write("in/new.txt", "new")
    write(clean, b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode())  # As Windows saves it.
    assert cli(*job).json["units"] == {"processed": 1, "reused": 3, "removed": 0}
    before = files_in("out")
    assert "the steps were clean.py:banned, clean.py:typed, now none" in cli(*RUN, code=1).err
    assert "limit of the step clean.py:typed was 0, now not given" in cli(*job[:-1], "clean.py:typed", code=1).err
    write("banned.txt", "stone")
    assert "the file words of the step clean.py:banned has changed" in cli(*job, code=1).err
    write("banned.txt", "river")
    write(clean, CLEAN.replace("isdisjoint", "issubset"))
    assert "the code of the step clean.py:banned has changed" in cli(*job, code=1).err
    assert files_in("out") == before


PACKAGE = {
    "mine/__init__.py": "",
    "mine/steps.py": "from . import marks\ndef mark(t):\n import shared.tail\n return marks.HEAD+t+shared.tail.TAIL",
    "mine/marks.py": "from mine.deep import HEAD",
    "mine/deep.py": "HEAD = '<'",
    "shared/tail.py": "TAIL = '>'",
    "top.py": "from mine.steps import mark",
}


@pytest.mark.parametrize("use", ["mine.steps:mark", "top.py:mark"])
@pytest.mark.parametrize("changed", ["mine/deep.py", "shared/tail.py"])
def test_the_modules_that_a_step_imports_count_too(cli, use, changed):
    for name, text in PACKAGE.items():
        write(name, text)
    write("in/a.txt", "x")
    cli(*RUN, "--step", use)
    assert texts_in("out") == ["<x>"]
    write(changed, PACKAGE[changed].replace("<", "!").replace(">", "!"))
    assert "has changed" in cli(*RUN, "--step", use, code=1).err
    cli(*RUN, "--step", use, "--overwrite")
    assert "!" in texts_in("out")[0]


def test_an_installed_packages_function(cli):
    write("in/a.txt", "a &amp; b")
    cli(*RUN, "--step", "html:unescape", "--step", "packaging.utils:canonicalize_name")
    assert texts_in("out") == ["a & b"]


def test_a_steps_file_reaches_workers_through_a_store(cli, s3):
    write("in/a.txt", "good\nbad\n")
    write("banned.txt", "bad")
    cli(
        "run",
        "--input",
        "in",
        "--tokenizer",
        "bytes",
        "--output",
        f"{s3.url}/out",
        *steps("clean.py:banned words=banned.txt"),
    )
    assert texts_in(f"{s3.url}/out") == ["good"]
    assert not [name for name in s3.files("out") if "work" in name]


def test_an_exception_names_the_record_and_shows_the_users_own_lines(cli, small_units):
    write("in/a.txt", "fine\n\n" * 2000 + "odd\n")
    lines = cli(*RUN, *steps("clean.py:breaks_at word=odd"), code=1).err.splitlines()
    number = CLEAN.splitlines().index('        raise ValueError("no \\x1b[31m good")') + 1
    assert lines[:2] == [
        "Traceback (most recent call last):",
        f'  File "{Path("clean.py").absolute()}", line {number}, in breaks_at',
    ]
    assert r"a.txt, line 4001: the step clean.py:breaks_at raised ValueError: no \x1b[31m good" in lines[-1]
    assert "\x1b" not in "".join(lines)
    assert not Path("out/manifest.json").exists()


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("claen.py:scrub", "there is no /"),
        ("clean.py:scurb", "Did you mean scrub?"),
        ("clean.py", "clean.py:FUNCTION"),
        ("no.such:thing", "there is no no.such"),
        ("wrods", "Did you mean words?"),
        ("words min_word=1", "Did you mean min_words?"),
        ("words min_words=few", "min_words cannot be 'few'"),
        ("clean.py:scrub mrak=1", "Did you mean mark?"),
        ("clean.py:scrub mark", "is no key=value"),
        ("clean.py:scrub mark=1 mark=2", "repeats a key"),
        ("clean.py:scrub mark='", "not closed"),
        ("clean.py:scrub text=1", "would get text twice"),
        ("clean.py:not_by", "needs author"),
        ("clean.py:typed count=1.5", "cannot take count='1.5'"),
        ("clean.py:typed on=no", "cannot take on='no'"),
        ("clean.py:scrub fields=author", "no parameter author for the field"),
        ("clean.py:show fields=auhtor", "has a field 'auhtor'"),
        ("clean.py:banned words=none.txt", "There is no file"),
        ("broken.py:f", "Loading broken.py raised SyntaxError"),
        ("needy.py:f", "No module named 'not_installed' (needy.py, line 1). Install"),
        ("latin.py:f", "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, step, said):
    write_jsonl("in/a.jsonl", [{"text": "x", "author": "me"}])
    write("broken.py", "def f(text)\n")
    write("needy.py", "import not_installed\n")
    write("latin.py", b"\n\n# caf\xe9\n")
    assert said in cli(*RUN, "--step", step, code=2).err
    assert not Path("out").exists()


TALKS = """
import logging, os, warnings
import pandas

print("loaded")

def talk(text):
    print("printed")
    logging.getLogger(__name__).info("logged")
    warnings.warn("warned")
    return pandas.Series([text]).str.upper()[0] + os.environ.get("RAYON_NUM_THREADS", "")
"""


@pytest.mark.slow
def test_a_step_imports_pandas_and_is_heard_without_spoiling_the_result():
    write("talks.py", TALKS)
    write("in/a.txt", "x" * 2**20 + "\n")  # Large enough to have the engine's threads limited.
    done = spawn(*RUN, *steps("talks.py:talk", "talks.py:talk"))
    assert json.loads(done.stdout)["status"] == "committed"
    assert done.stderr.splitlines()[:3] == ["loaded", "printed", "INFO: logged"]
    assert "UserWarning: warned" in done.stderr
    assert texts_in("out") == ["X" * 2**20]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.05, 1000])
def test_sigterm_ends_a_slow_step_and_frees_the_folder(seconds):
    write("slow.py", f"import time\ndef wait(text):\n    print('begun', flush=True)\n    time.sleep({seconds})")
    write("in/a.txt", "x\n" * 100_000)
    with subprocess.Popen(
        [*TOKCORE, *RUN, "--tokenizer", "bytes", "--step", "slow.py:wait"],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    ) as run:
        assert run.stderr.readline() == b"begun\n"
        run.send_signal(signal.SIGTERM)
        assert b"Interrupted" in run.stderr.read()
    assert run.returncode == 143
    assert not Path("out/_tokcore/lease.json").exists()


def test_only_a_job_that_the_user_gives_has_its_code_run(cli):
    write("marks.py", "open('ran', 'w').close()\ndef upper(text):\n    return text.upper()")
    write("job.toml", JOB + '[[steps]]\nuse = "marks.py:upper"')
    write_lines("in/a.txt", sentences(30))
    cli("run", "job.toml")
    os.remove("ran")
    assert "Give the job file with --job" in cli("verify", "out", "--sample", 30, code=2).err
    cli("verify", "out")
    cli("inspect", "out", "--html", "report.html")
    cli("export", "out", "--output", "again")
    assert not Path("ran").exists()
    for given in (["out", "--job", "job.toml"], ["job.toml"], ["out", "job.toml"], ["out", "--step", "marks.py:upper"]):
        assert cli("verify", *given, "--sample", 30, "--json").json["sampled"] == 30
    write("marks.py", "def upper(text):\n    return text.lower()")
    assert "did not make the dataset" in cli("verify", "job.toml", "--sample", 30, code=2).err


def test_built_in_steps_are_verified_without_the_job(cli):
    write_lines("in/a.txt", sentences(30))
    written = cli(*RUN, "--step", "words min_words=4").json["counts"]["written"]
    assert cli("verify", "out", "--sample", 30, "--json").json["sampled"] == written < 30
