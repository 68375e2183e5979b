"""Beam's own job service, which stands for any runner that tokcore knows nothing special of."""

import socket
import subprocess
import sys

import pytest

from tests.clusters.processes import started, until
from tests.support import GPT2, files_in, write
from tokcore.export.plan import Limits

PORTABLE = ["--runner=PortableRunner", "--job_endpoint=localhost:8099", "--environment_type=LOOPBACK"]


@pytest.fixture(scope="module", autouse=True)
def job_service():
    def answers():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 8099)) == 0

    command = [sys.executable, "-m", "apache_beam.runners.portability.local_job_service_main", "--port", 8099]
    with started(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        until(answers, "the job service")
        yield


def test_the_shards_equal_a_local_runs(cli, corpus):
    cli("run", "--input", corpus.folder, "--output", "out", "--tokenizer", GPT2, *corpus.options, *PORTABLE)
    assert files_in("out", "[tv]*/*") == files_in(corpus.local, "[tv]*/*") != {}


def test_a_command_with_no_dataset_gives_the_local_result_and_the_local_error(cli, tmp_path):
    vocab = ["vocab", "--input", write("a.txt", "b a b\n"), "--size", 300, "--quiet"]
    cli(*vocab, "--output", "there", *PORTABLE)
    cli(*vocab, "--output", "here")
    assert (tmp_path / "there.tokens").read_bytes() == (tmp_path / "here.tokens").read_bytes()
    bad = ["vocab", "--input", write("bad.jsonl", '{"text": "a"}\n{\n'), "--size", 300, "--output", "x", "--quiet"]
    assert cli(*bad, *PORTABLE, code=1).err.endswith(cli(*bad, code=1).err)


def test_a_trained_tokenizer_equals_a_local_one_and_leaves_no_file_of_a_step(cli):
    step = write("shout.py", "def shout(text):\n    return text.upper()\n")
    train = ["train-tokenizer", "--input", write("a.txt", "b ab bab\n"), "--vocab-size", 260, "--step", f"{step}:shout"]
    cli(*train, "--output", "there", *PORTABLE)
    cli(*train, "--output", "here")
    assert files_in("there") == files_in("here")
    assert b'"AB"' in files_in("there")["tokenizer.json"]


@pytest.mark.parametrize("most_pieces", [1, 3])
def test_an_export_equals_a_local_one(cli, corpus, monkeypatch, most_pieces):
    monkeypatch.setattr("tokcore_beam.jobs.export.LIMITS", Limits(piece_bytes=2000, most_pieces=most_pieces))
    export = ["export", corpus.local, "--dedup", "--shuffle", 1, "--pack", 64]
    cli(*export, "--output", "there", *PORTABLE)
    cli(*export, "--output", "here")
    assert files_in("there", "[tv]*/*") == files_in("here", "[tv]*/*") != {}
