"""Where a store's behaviour could cost records, or leave wrong ones."""

import gzip
import os
from pathlib import Path

import pytest

from tests.support import files_in, sentences, texts_in, write
from tokcore import storage
from tokcore.dataset import lease
from tokcore.shards.folder import Folder
from tokcore.sources import files

pytestmark = pytest.mark.slow
RUN = ("run", "--tokenizer", "bytes")


def job_on(store):
    return *RUN, "--input", f"{store.url}/in", "--output", "out", "--json"


def put_encoded(gcs, path, text):
    url = gcs.put(path, gzip.compress(text.encode()))
    gcs.edit_metadata(path, contentEncoding="gzip")
    return url


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_gzip_encoded_object_is_read_whole(cli, gcs, small_units, monkeypatch, ignores_ranges):
    monkeypatch.setattr("tokcore.storage.ranges._WHOLE_BYTES", 0)
    monkeypatch.setattr("tokcore.sources.format.HEAD_BYTES", 1000)
    texts = sentences(600)
    url = put_encoded(gcs, "in/a.txt", "\n".join(texts))
    if ignores_ranges:
        gcs.answer = lambda method, target, headers, body: headers.__delitem__("Range")
    assert cli(*job_on(gcs)).json["units"]["processed"] == 1
    assert texts_in("out") == texts
    assert gcs.fetched("alt=media") == storage.stat(url).size > 4000
    cli("verify", "out", "--sample", 3)
    assert list(storage.read_lines(url)) == [text.encode() for text in texts]  # As a step's file would be.


def test_s3_gives_an_encoded_object_as_it_is_stored(cli, s3):
    s3.fs.pipe_file(f"{s3.url}/in/a.txt", gzip.compress(b"one\n" * 100), ContentEncoding="gzip")
    cli(*job_on(s3))
    assert texts_in("out") == ["one"] * 100


def test_an_object_goes_by_its_generation_and_not_by_its_metadata(cli, gcs, small_units):
    def processed():
        return cli(*job_on(gcs)).json["units"]["processed"]

    for name in "ab":
        gcs.put(f"in/{name}.txt", f"{name}\n\n")
    cli(*job_on(gcs))
    before = files_in("out")
    assert (processed(), files_in("out")) == (0, before)
    assert "changed" not in cli("inspect", "out").out + cli("inspect", "out", "--dropped").out
    gcs.put("in/b.txt", "c\n\n")
    assert processed() == 1
    for name in "ab":
        gcs.edit_metadata(f"in/{name}.txt", metadata={"owner": "someone else"})
    assert (processed(), texts_in("out")) == (0, ["a", "c"])


@pytest.mark.parametrize("now", ["new", "", None])
def test_an_object_that_changes_after_the_plan_fails_the_run(cli, store, monkeypatch, now):
    url = store.put("in/a.txt", "old")
    store.put("in/b.txt", "other")

    def find_and_change(*arguments):
        found = files.find_files(*arguments)
        store.fs.rm_file(url) if now is None else store.put("in/a.txt", now)
        return found

    monkeypatch.setattr("tokcore.run.chain.find_files", find_and_change)
    assert f"a.txt {'was removed' if now is None else 'changed'} while it was read" in cli(*job_on(store), code=1).err
    assert not Path("out/manifest.json").exists()


def test_a_shard_that_s3_does_not_delete_fails_the_run(cli, s3):
    run = (*RUN, "--input", write("a.txt", "old"), "--output", f"{s3.url}/out")
    cli(*run)
    (stale,) = (name for name in s3.files("out/train") if name.endswith(".bin"))
    write("a.txt", "newer")
    s3.undeletable = lambda key: key == f"out/train/{stale}"
    assert f"Cannot delete {s3.url}/out/train/{stale}" in cli(*run, code=1).err
    assert texts_in(f"{s3.url}/out") == ["newer"]
    assert f"train/{stale}" in cli("verify", f"{s3.url}/out", "--json").json["warnings"][0]
    s3.undeletable = lambda key: False
    cli(*run)
    cli("verify", f"{s3.url}/out")


def test_a_run_stopped_in_its_sweep_has_published_and_the_next_one_sweeps(cli, monkeypatch):
    run = (*RUN, "--input", write("a.txt", "old"), "--output", "out")
    cli(*run)
    old = files_in("out", "train/*")
    write("a.txt", "newer")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tokcore.dataset.commit.Commit._take_away", interrupt)
        cli(*run, code=130)
    assert texts_in("out") == ["newer"]
    assert min(old) in cli("verify", "out", "--json").json["warnings"][0]
    with monkeypatch.context() as patch:  # The next one is stopped before its own commit has begun.
        patch.setattr("tokcore.dataset.commit.Commit.begin", interrupt)
        cli(*run, code=130)
    cli("verify", "out")
    cli(*run)
    assert (cli("verify", "out").err, old.keys() & files_in("out").keys()) == ("", set())


def test_verify_tells_a_stale_shard_from_a_users_file_and_from_an_unfinished_runs(cli):
    run = (*RUN, "--input", write("a.txt", "old"), "--output", "out")
    cli(*run)
    old = files_in("out", "train/*.bin")
    write("a.txt", "newer")
    cli(*run)
    write("out/train/mine.bin", "x")
    cli("verify", "out")
    ((name, content),) = old.items()
    write(f"out/{name}", content)
    assert name in cli("verify", "out", "--json", code=1).json["faults"][0]
    with lease.hold(Folder(os.path.abspath("out"))):
        assert name in cli("verify", "out", "--json").json["warnings"][0]


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (501, "NotImplemented", "refuses a conditional write (If-None-Match)"),
        (412, "PreconditionFailed", "Another run"),
    ],
)
def test_a_refused_conditional_write_is_named(cli, s3, status, code, said):
    error = f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()
    s3.answer = lambda method, target, headers, body: "If-None-Match" in headers and (status, {}, error)
    assert said in cli(*RUN, "--input", write("a.txt", "x"), "--output", f"{s3.url}/out", code=1).err
