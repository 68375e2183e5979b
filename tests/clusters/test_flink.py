import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from tests.chats import CHATML
from tests.clusters.conftest import UNITS
from tests.clusters.flink_cluster import IS_FLINK_2, JAR, Cluster
from tests.clusters.processes import finish, started, until
from tests.crawls import compressed, response
from tests.exporting import EVERY_SELECTOR, make_mixable, shrink, two_nights
from tests.support import ROOT, TOKCORE, files_in, ids_in, manifest_of, sentences, spawn, texts_in, write, write_lines
from tokcore_beam.runners.flink import counters_in

RUN = ["run", ROOT / "configs/flink/job.toml", "--flink_job_server_jar", JAR]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("flink"), stack)


@pytest.fixture
def flink(cluster):
    yield cluster
    cluster.open_gate()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(cluster, corpus, tokenizer, out):
    paths = ["--input", corpus.folder, "--output", out, "--tokenizer", tokenizer]
    return [*RUN, *cluster.own_workers, *paths, *corpus.options]


def assert_same(dataset, local):
    assert files_in(dataset, "[tv]*/*") == files_in(local, "[tv]*/*") != {}
    assert all(manifest_of(dataset)[key] == manifest_of(local)[key] for key in ("shards", "counts"))
    assert not (dataset / "_tokcore/lease.json").exists()


def test_a_job_outlives_its_launcher_and_equals_a_local_run(flink, job, corpus, tokenizer, out):
    flink.resize(2)
    flink.gate.touch()
    with started([*TOKCORE, *job, "--no-wait", "--json"]) as launcher:
        result = json.loads(finish(launcher)[0])
    job_id = flink.newest_job()["jid"]
    assert result["status"] == "submitted" and job_id in result["job"]
    assert "a cluster job" in spawn(*job).stderr
    assert flink.get("jars")["files"] == []
    shutil.rmtree(tokenizer)
    until(lambda: len(flink.waiting_workers()) == 2, "a worker on each TaskManager")
    flink.open_gate()
    until(lambda: flink.newest_job()["state"] == "FINISHED", "the job's end")
    assert_same(out, corpus.local)
    counters, counts = counters_in(flink.get(f"jobs/{job_id}/accumulators")), manifest_of(out)["counts"]
    assert all(counters[name] == counts[name] for name in ("read", "written", "tokens"))
    assert counters["input_bytes"] == result["bytes_processed"]


def test_a_job_shows_progress_and_survives_a_killed_worker_and_a_killed_task_manager(flink, job, corpus, out):
    flink.resize(2)
    flink.gate.touch()
    with started([*TOKCORE, *job]) as launcher:
        until(lambda: len(flink.waiting_workers()) == 2, "a worker on each TaskManager")
        shown = next(line for line in launcher.stderr if "left" in line)
        os.kill(flink.waiting_workers()[0], signal.SIGKILL)
        started_in_all = 4 if IS_FLINK_2 else 3  # Flink 2 starts the other worker's task again too.
        until(lambda: len(flink.waiting_workers()) == started_in_all, "a worker in place of the dead one")
        assert len(flink.failures()) == 1
        flink.resize(1)
        flink.open_gate()
        assert f"{UNITS} processed" in finish(launcher)[0]
    done, total = re.match(r"Tokenizing: ([\d.]+ \w+) of ([\d.]+ \w+)", shown).groups()
    assert done != total
    assert len(flink.failures()) >= 2
    assert_same(out, corpus.local)


def test_bad_input_in_a_worker_pool_is_one_line_and_frees_the_folder(flink, tmp_path, out):
    flink.resize(1)
    bad = write(tmp_path / "bad.jsonl", '{"text": "a"}\n{"text": \n')
    job = [*RUN, "--input", bad, "--output", out, "--quiet"]
    failed, local = spawn(*job), spawn(*job, "--runner", "DirectRunner")
    assert (failed.returncode, failed.stderr) == (1, local.stderr)
    assert "bad.jsonl, line 2" in failed.stderr
    until(lambda: flink.newest_job()["state"] == "CANCELED", "the job to be cancelled")


def test_ctrl_c_cancels_the_job_and_a_local_run_finishes_its_work(flink, job, corpus, out):
    flink.resize(1)
    flink.gate.touch()
    with started([*TOKCORE, *job]) as launcher:
        until(flink.waiting_workers, "the middle of the job")
        launcher.send_signal(signal.SIGINT)
        assert "Cancelled Flink job tokcore-out-" in finish(launcher, code=130)[1]
    assert flink.newest_job()["state"] in ("CANCELLING", "CANCELED")
    units = json.loads(spawn(*job, "--runner", "DirectRunner", "--json").stdout)["units"]
    assert (units["reused"], units["processed"]) == (2, UNITS - 2)
    assert_same(out, corpus.local)


STEPS = """
from pathlib import Path
from marks import MARK

def scrub(text, words: Path, fail=False):
    assert not fail, "as asked"
    return False if "stone" in text else text.replace(words.read_text(), MARK)
"""


def test_a_users_step_travels_with_the_job_and_so_does_its_traceback(flink, job, out, tmp_path):
    flink.resize(1)
    own = write(tmp_path / "own/clean.py", STEPS).parent
    write(own / "marks.py", "MARK = 'X'")
    step = f"{own}/clean.py:scrub words={write(own / 'words.txt', 'river')}"
    failed = spawn(*job, "--step", f"{step} fail=true")
    assert failed.returncode == 1 and 'assert not fail, "as asked"' in failed.stderr
    assert ".jsonl, line 1: the step clean.py:scrub raised AssertionError" in failed.stderr
    until(lambda: flink.newest_job()["state"] == "CANCELED", "the job to be cancelled")
    local = [tmp_path / "local" if each == out else each for each in job]
    assert spawn(*local, "--step", step, "--runner", "DirectRunner").returncode == 0
    assert spawn(*job, "--step", step, "--no-wait").returncode == 0
    shutil.rmtree(own)
    until(lambda: flink.newest_job()["state"] == "FINISHED", "the job's end")
    assert_same(out, tmp_path / "local")
    assert manifest_of(out)["counts"]["dropped"]["scrub"] > 0


NOTEBOOK = """
import json, sys, tokcore_beam

MARK = "X"
print(tokcore_beam.run(sys.argv[1], steps=[lambda text: text + MARK], **json.loads(sys.argv[2])).counts.written)
"""


def test_a_notebooks_function_runs_on_the_cluster(flink, tmp_path, out):
    flink.resize(1)
    options = {"input": str(write(tmp_path / "a.txt", "a\nb\n")), "output": str(out), "flink_job_server_jar": str(JAR)}
    options |= {"tokenizer": "bytes", "eos": False, "min_words": 1}
    assert subprocess.check_output([sys.executable, "-c", NOTEBOOK, RUN[1], json.dumps(options)]) == b"2\n"
    assert texts_in(out) == ["aX", "bX"]


def test_a_step_a_template_and_a_kernel_give_a_local_runs_bytes(flink, chats, out):
    flink.resize(1)
    done = spawn(*RUN, *flink.own_workers, "--input", chats.folder, "--output", out, *chats.options)
    assert done.returncode == 0, done.stderr
    assert_same(out, chats.local)
    accumulators = f"jobs/{flink.newest_job()['jid']}/accumulators"  # Flink may answer from its cache at first.
    until(lambda: "Unigram_kernel" in json.dumps(flink.get(accumulators)), "the kernel's counter")


@pytest.fixture
def shared_commit(flink, monkeypatch):
    """Flags for a job in this process, whose commit has the stages that a large one would."""
    flink.resize(1)
    monkeypatch.setattr("tokcore.dataset.commit.WORTH_SHARING", 0)
    on_flink = ["--runner", "FlinkRunner", "--flink_master", "localhost:8081", "--flink_job_server_jar", JAR]
    return [*on_flink, *flink.threaded_pool(), "--workers", 2]


def test_workers_share_a_commit_that_moves_and_sweeps(cli, flink, shared_commit, out):
    for name in "abc":
        write(f"in/{name}.txt", f"{name} old\n" * 50_000)
    run = ("run", "--input", "in", "--tokenizer", "bytes", "--max-shrink", "50%", "--output")
    cli(*run, out)
    write("in/a.txt", "new\n" * 70_000)
    Path("in/b.txt").unlink()
    cli(*run, "local")
    assert cli(*run, out, *shared_commit, "--json").json["units"]["reused"] == 1
    assert "Sweep" in json.dumps(flink.get(f"jobs/{flink.newest_job()['jid']}"))
    assert files_in(out) == files_in("local")
    assert cli("verify", f"{out}@1", "--json").json["counts"]["written"] == 150_000


def test_an_append_writes_what_a_local_one_does(cli, flink, shared_commit, monkeypatch, out):
    call = two_nights(cli, output="local")
    shutil.copytree("local", out)
    cli(*call, "--output", "local")
    shrink(monkeypatch, most_pieces=2)
    assert cli(*call, "--output", out, *shared_commit, "--json").json["appended"] == 10
    assert files_in(out) == files_in("local")


def test_an_export_with_every_selector_survives_a_killed_worker(cli, flink, shared_commit, monkeypatch, out):
    make_mixable(cli)
    cli("export", *EVERY_SELECTOR, "--output", "local")
    shrink(monkeypatch, most_pieces=3)
    flink.gate.touch()
    cli("export", *EVERY_SELECTOR, "--output", out, *shared_commit, "--no-wait")
    until(flink.waiting_workers, "the middle of the export")
    os.kill(pool := flink.waiting_workers()[0], signal.SIGKILL)
    os.waitpid(pool, 0)
    flink.open_gate()
    flink.threaded_pool()
    until(lambda: flink.newest_job()["state"] == "FINISHED", "the job's end")
    assert flink.failures()
    assert_same(out, Path("local"))
    assert files_in(out, "_tokcore/dropped/*") == files_in("local", "_tokcore/dropped/*") != {}


def test_text_and_then_tokens_equals_a_direct_local_run(flink, corpus, tokenizer, tmp_path, out):
    flink.resize(1)
    text, cleaning = tmp_path / "text", ["--no-eos", "--split", "val=0.1"]
    jobs = (
        ["--input", corpus.folder, *cleaning, "--tokenizer", "none", "--format", "jsonl.zst", "--output", text],
        ["--input", text, "--tokenizer", tokenizer, "--eos", "--output", out],
    )
    for arguments in jobs:
        done = spawn(*RUN, *flink.own_workers, *arguments)
        assert done.returncode == 0, done.stderr
    for split in ("train", "val"):
        assert ids_in(out, split) == ids_in(corpus.local, split) != []


def test_from_pairs_to_messages_to_tokens(cli, flink, shared_commit, tmp_path):
    flags = [word for part in ("prompt", "chosen", "rejected") for word in (f"--{part}-field", part)]
    flags += ["--input", ROOT / "configs/sample/pairs.jsonl", "--as-chat", "--tokenizer", "none"]
    chat = ("--tokenizer", "bytes", "--chat-template", write("chat.jinja", CHATML))
    for home, runner in ((tmp_path / "local", []), (tmp_path / "flink", shared_commit)):
        cli("run", *flags, "--output", home / "messages", *runner)
        found = cli("run", "--input", home / "messages", *chat, "--output", home / "pairs", *runner, "--json").json
        assert found["verdicts"]["contradicted"] == 2
    for name in ("messages", "pairs"):
        assert_same(tmp_path / "flink" / name, tmp_path / "local" / name)


def test_from_a_crawl_to_tokens(cli, flink, shared_commit, monkeypatch, tmp_path):
    sample = (ROOT / "configs/sample/crawl.warc").read_bytes()
    write("crawl/a.warc", sample + response("<div>" * 5000))
    write("crawl/b.warc.gz", compressed([sample.replace(b"The mill at", b"The barn at")]))
    shrink(monkeypatch, most_pieces=3)
    for home, runner in ((tmp_path / "local", []), (tmp_path / "flink", shared_commit)):
        cli("run", ROOT / "configs/crawl.toml", "--input", "crawl", "--output", home / "text", *runner)
        cli("export", home / "text", "--dedup", "--dedup-lines", "--output", home / "pages", *runner)
        cli("run", "--input", home / "pages", "--tokenizer", "bytes", "--output", home / "tokens", *runner)
    for name in ("text", "pages", "tokens"):
        assert_same(tmp_path / "flink" / name, tmp_path / "local" / name)
    assert manifest_of(tmp_path / "flink/text")["counts"]["dropped"]["page_too_deep"] == 1
    texts = texts_in(tmp_path / "flink/tokens")
    assert ["Our newsletter" in text for text in texts] == [True, False, False, False]
    assert texts[3].startswith("The barn at") and "\n" not in texts[3]


def test_workers_recognize_a_copied_corpus_and_apply_a_longer_list(cli, flink, shared_commit, monkeypatch, out):
    for name in "abc":
        write(f"in/{name}.jsonl", "".join(f'{{"id": "{name}{n}", "text": "Text {n}."}}\n' for n in range(10_000)))
    run = ("run", "--tokenizer", "bytes", "--step", f"exclude ids={write('ids.txt', 'a1').absolute()}", "--input")
    cli(*run, "in", "--output", out)
    shutil.copytree("in", "copy")
    write("ids.txt", "a1\nb2\n")
    monkeypatch.setattr("tokcore.run.reuse.MOST_BYTES_ALONE", 0)
    assert cli(*run, "copy", "--output", out, *shared_commit, "--json").json["holding_excluded"] == [1]
    accumulators = f"jobs/{flink.newest_job()['jid']}/accumulators"
    until(lambda: counters_in(flink.get(accumulators)).get("read") == 10_000, "the count of one file's records")
    cli(*run, "copy", "--output", "local")
    assert files_in(out) == files_in("local")


def test_scores_are_stored_cut_and_mixed_as_in_a_local_run(cli, flink, shared_commit, monkeypatch, tmp_path):
    write("score.py", "def score(texts: list[str]):\n    return [{'q': len(t), 'odd': len(t) % 2 == 1} for t in texts]")
    write_lines("a.txt", sentences(600))
    shrink(monkeypatch, most_pieces=3)
    cuts = ("--where", "field=q max=60", "--top", "q=70%", "--weights-by", "odd", "--weights", "true=70,false=30")
    for home, runner in ((tmp_path / "local", []), (tmp_path / "flink", shared_commit)):
        cli("run", "--input", "a.txt", "--step", "score.py:score", "--output", home / "scored", *runner)
        cli("export", home / "scored", *cuts, "--output", home / "cut", *runner)
    for name in ("scored", "cut"):
        assert_same(tmp_path / "flink" / name, tmp_path / "local" / name)
    assert manifest_of(tmp_path / "flink/cut")["counts"]["dropped"]["top:q"] > 0


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_a_trained_tokenizer_equals_a_local_one(cli, flink, shared_commit, tmp_path, model):
    step = write("shout.py", "def shout(text):\n    return text.upper()\n")
    flags = ["--input", ROOT / "configs/sample/posts.jsonl", "--step", f"{step}:shout", "--model", model]
    for name, runner in (("local", []), ("flink", shared_commit)):
        cli("train-tokenizer", *flags, "--vocab-size", 340, "--output", tmp_path / name, *runner)
    assert files_in(tmp_path / "flink") == files_in(tmp_path / "local") != {}


def test_a_rank_file_and_its_pattern_reach_the_workers(cli, flink, shared_commit, out):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    write_lines("own.tiktoken", [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)])
    run = ("run", "--input", write_lines("a.txt", sentences(600)), "--tokenizer", "own.tiktoken", "--eos-token", "<e>")
    for flags in (("--output", "local"), ("--output", out, *shared_commit)):
        cli(*run, "--rank-pattern", "o200k", "--rank-special-tokens", "<e>", *flags)
    assert_same(out, Path("local"))


def test_a_recipe_gives_what_a_local_build_does(cli, flink, shared_commit, tmp_path):
    write_lines("web.txt", sentences(300))
    write_lines("code.txt", sentences(300, seed=1))
    clean = '[sources.clean]\ninput = "web.txt"\ntokenizer = "none"\n'
    mixed = '[sources.web]\ninput = "local/clean"\nweight = 2\n[sources.code]\ninput = "code.txt"\nweight = 1\n'
    recipe = write("recipe.toml", f'output = "local"\ntokenizer = "bytes"\nsplit = "val=0.2"\n{clean}{mixed}')
    cli("build", recipe)
    cli("build", recipe, "--output", "out", *shared_commit)
    assert_same(Path("out/export"), Path("local/export"))
    assert len(flink.get("jobs")["jobs"]) >= 4
