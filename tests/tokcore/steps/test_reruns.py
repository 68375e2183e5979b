"""Reruns of jobs with steps: what a step reads by itself, lists of ids, and the work of earlier releases."""

import contextlib
import gc
import os
import shutil
import socket
import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokcore_beam
from tests.support import AS_CLUSTER, manifest_of, texts_in, write, write_jsonl

RUN = ("run", "--input", "in", "--output", "out", "--tokenizer", "bytes", "--max-shrink", "100%")
HEAD = """
import functools, os, pathlib, sqlite3, tempfile, numpy, pyarrow.parquet
HERE = pathlib.Path(__file__).parent
NAME = "sdrow"[::-1]  # No string names the file, so only watching finds it.
def mark(text):
    return text + word()
"""
READERS = {
    "at import": "WORD = (HERE / f'{NAME}.txt').read_text()\nword = lambda: WORD",
    "cached": "word = functools.cache(lambda: open(f'job/{NAME}.txt').read())",
    "numpy": "word = lambda: str(numpy.load(HERE / f'{NAME}.npy'))",
    "sqlite": "word = lambda: sqlite3.connect(HERE / f'{NAME}.db').execute('select * from t').fetchone()[0]",
    "native": "word = lambda: pyarrow.parquet.ParquetFile(str(HERE / 'words.parquet')).read()[0][0].as_py()",
    "variable": "word = lambda: os.getenv(NAME.upper())",
    "glob": "word = lambda: max(HERE.glob('*.list')).stem",
    "listing": "word = lambda: max(os.listdir(HERE / NAME))",
    "exists": "word = lambda: '2' if (HERE / '2.list').exists() else '1'",
}


@pytest.fixture
def set_word(cli, small_units, monkeypatch):
    def set_word(word):
        for name in ("job/words.txt", f"job/{word}.list", f"job/words/{word}"):
            write(name, word)
        np.save("job/words.npy", word)
        pq.write_table(pa.table({"word": [word]}), "job/words.parquet")
        with contextlib.closing(sqlite3.connect("job/words.db")) as base:
            base.executescript(f"drop table if exists t; create table t as select '{word}'")
        monkeypatch.setenv("WORDS", word)

    write("in/a.txt", "a")
    write("in/b.txt", "b")
    set_word("1")
    return set_word


def processed(cli, *more, step="job/step.py:mark"):
    return cli(*RUN, "--json", "--step", step, *more).json["units"]["processed"]


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_work_is_done_again_when_what_a_step_reads_changes_and_only_then(cli, set_word, reader):
    write("job/step.py", HEAD + READERS[reader])
    assert (processed(cli), texts_in("out")) == (2, ["a1", "b1"])
    first = manifest_of("out")["fingerprint"]
    write("job/unrelated.txt", "new")
    assert processed(cli, "--overwrite") == 0
    set_word("2")
    assert (processed(cli), texts_in("out"), processed(cli)) == (2, ["a2", "b2"], 0)
    assert manifest_of("out")["fingerprint"] != first


@pytest.mark.slow
def test_a_shared_commit_keeps_what_was_read(cli, set_word, monkeypatch):
    monkeypatch.setattr("tokcore.dataset.commit.WORTH_SHARING", 0)
    write("job/step.py", HEAD + READERS["cached"])
    assert (processed(cli, *AS_CLUSTER), processed(cli, *AS_CLUSTER)) == (2, 0)
    set_word("2")
    assert "reads job/words.txt, which has changed" in cli(*RUN, "--step", "job/step.py:mark", *AS_CLUSTER).out
    assert texts_in("out") == ["a2", "b2"]


def test_a_checkout_elsewhere_is_judged_by_its_own_files(cli, set_word):
    write("job/step.py", HEAD + READERS["at import"])
    processed(cli)
    shutil.copytree("job", "copy")
    assert processed(cli, step="copy/step.py:mark") == 0
    write("copy/words.txt", "2")
    assert (processed(cli, step="copy/step.py:mark"), texts_in("out")) == (2, ["a2", "b2"])


def test_a_function_from_python_is_watched_too(set_word):
    def run():
        steps = [lambda text: text + Path("job", "sdrow"[::-1] + ".txt").read_text()]
        return tokcore_beam.run(input="in", output="out", tokenizer="bytes", steps=steps).units.processed

    assert (run(), run()) == (2, 0)
    set_word("2")
    assert (run(), texts_in("out")) == (2, ["a2", "b2"])


MASKS_BY_FILE = """
from pathlib import Path
def mask(text, word: Path):
    return text.replace(word.read_text(), "?")
def tag(text):
    return {"tag": text}
"""


def test_a_workers_copy_of_a_masks_file_is_no_change(cli, set_word, s3):
    write("job/step.py", MASKS_BY_FILE)
    steps = ("--step", "job/step.py:mask word=job/words.txt", "--step", "job/step.py:tag")
    job = ("run", "--input", "in", "--output", f"{s3.url}/out", "--workers", 1, "--json", *steps)
    assert cli(*job).json["units"]["processed"] == 2
    gc.collect()  # Removes the copies, as the end of a process would.
    assert cli(*job).json["units"]["processed"] == 0


WRITES = """
os.environ.setdefault("STEP_LEVEL", "1")
def mark(text):
    with tempfile.TemporaryDirectory() as scratch:
        pathlib.Path(scratch, "x").write_text(text)
        text = pathlib.Path(scratch, "x").read_text()
    if text == "b":
        with open(HERE / "seen.txt", "a") as log:
            log.write(text)
    return text
"""


def test_what_a_step_writes_is_no_change(cli, set_word, monkeypatch):
    monkeypatch.setenv("STEP_LEVEL", "")
    del os.environ["STEP_LEVEL"]
    write("job/step.py", HEAD + WRITES)
    assert (processed(cli), processed(cli)) == (2, 0)


@pytest.mark.parametrize("source", ["server", "program"])
def test_what_cannot_be_compared_is_never_reused_unless_it_is_vouched_for(cli, set_word, source):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()}).close()"
        write("job/step.py", f"{HEAD}word = str\n{connect if source == 'server' else 'os.system(chr(58))'}")
        assert processed(cli) == 2
        assert "assume_stable=true" in cli(*RUN, "--step", "job/step.py:mark").out
        assert processed(cli, step="job/step.py:mark assume_stable=true") == 0


@pytest.mark.parametrize(
    ("name", "content", "limit", "texts"),
    [
        ("a.tsv", 'n\ttext\n1\t"Come in."\n', (), ['"Come in."']),
        ("a.txt", "我爱你\none two\n", ("--min-words", 2), ["我爱你", "one two"]),
        ("a.txt", "我爱你\none two\n", ("--step", "words max_words=2"), ["one two"]),
    ],
)
def test_what_an_earlier_edition_misread_is_done_again(cli, name, content, limit, texts):
    write(f"in/{name}", content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokcore.run.blueprint.EDITION", 1)
        patch.setattr("tokcore.sources.formats.csv.quotes_are_text", lambda *_: False)
        patch.setattr("tokcore.steps.words.further_words", lambda *_: 0)
        cli(*RUN, *limit)
    assert texts_in("out") != texts
    assert [cli(*RUN, *limit, "--json").json["units"]["processed"] for _ in range(2)] == [1, 0]
    assert texts_in("out") == texts


EXCLUDING = (*RUN, "--step", "exclude ids=ids.txt")


def test_the_summary_counts_the_distinct_ids_that_matched_in_all_units(cli, small_units):
    write("ids.txt", "jo@corp.com\nJO@corp.com\nal\nnobody\n")
    write_jsonl("in/a.jsonl", [{"text": "x", "id": each} for each in ("jo@corp.com", "jo@corp.com", "bo")])
    assert "1 of 3 listed ids matched" in cli(*EXCLUDING).out
    write_jsonl("in/b.jsonl", [{"text": "x", "id": each} for each in ("jo@corp.com", "al", "cy")])
    for units in ("1 processed, 1 reused", "0 processed, 2 reused"):
        printed = cli(*EXCLUDING).out
        assert "2 of 3 listed ids matched" in printed and units in printed


@pytest.mark.parametrize(
    ("listed", "had"), [("Ann", "ann"), ("7", "007"), ("@ann", "ann"), ("a.org/", "https://a.org")]
)
def test_an_id_that_only_nearly_matches_is_refused(cli, small_units, listed, had):
    write("ids.txt", f"other\n{listed}\n")
    write_jsonl("in/a.jsonl", [{"text": "x", "id": "bo"}] * 300 + [{"text": "x", "id": had}])
    message = cli(*EXCLUDING, code=1).err
    assert "ids.txt, line 2: no record has this id" in message and "a.jsonl, line 301" in message
    write_jsonl("in/b.jsonl", [{"text": "x", "id": listed}])  # So the two are different ids.
    assert cli(*EXCLUDING, "--json").json["counts"]["dropped"] == {"exclude:id": 1}


def test_keeping_records_with_no_id_does_not_keep_one_with_another_spelling(cli):
    write("ids.txt", "jo\n")
    write_jsonl("in/a.jsonl", [{"text": "x", "user_id": "al"}, {"text": "x"}, {"text": "x", "userID": "jo"}])
    message = cli(*RUN, "--step", "exclude field=user_id ids=ids.txt keep_missing=true", code=1).err
    assert "line 3: the record has 'userID' in place of 'user_id'" in message


def test_verify_adds_to_a_job_files_steps_as_run_does(cli):
    write("in/a.txt", "jo@corp.com")
    write("job.toml", 'input = "in"\noutput = "out"\ntokenizer = "bytes"\n[[steps]]\nuse = "mask_pii"')
    cli("run", "job.toml", "--step", "html:escape")
    assert cli("verify", "job.toml", "--step", "html:escape", "--sample", 1, "--json").json["sampled"] == 1
    refusal = cli("verify", "job.toml", "--no-steps", "--step", "html:escape", "--sample", 1, code=2).err
    assert "now html:escape" in refusal
