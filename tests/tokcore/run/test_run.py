import gzip
import hashlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest

import tokcore
from tests.support import (
    BERT,
    GPT2,
    ROOT,
    TOKCORE,
    files_in,
    ids_in,
    manifest_of,
    model,
    reference,
    sentences,
    spawn,
    texts_in,
    write,
    write_jsonl,
    write_lines,
)


def test_the_main_job(cli, small_units):
    texts = sentences(900)
    write_jsonl("docs/a.jsonl", texts[:500])
    write("docs/b.jsonl.gz", gzip.compress(write_jsonl("b", texts[500:]).read_bytes()))
    result = cli(
        "run", "--input", "docs/*", "--tokenizer", model(GPT2), "--eos", "--min-words", 5, "--output", "out", "--json"
    )
    encode = reference(GPT2)
    expected = [[*encode(text).ids, 50256] for text in texts if len(text.split()) >= 5]
    assert ids_in("out") == expected
    manifest = manifest_of("out")
    counts = manifest["counts"]
    assert result.json["counts"] == counts
    assert (counts["read"], counts["written"], counts["tokens"]) == (900, len(expected), sum(map(len, expected)))
    assert counts["dropped"] == {"too_few_words": 900 - len(expected)}
    paths = [Path("out", shard["path"]) for shard in manifest["shards"]]
    assert len(paths) > 3
    assert paths == sorted(Path("out/train").glob("*.bin"))
    assert np.concatenate([np.memmap(path, "<i4") for path in paths]).tolist() == [i for ids in expected for i in ids]
    assert [hashlib.sha256(p.read_bytes()).hexdigest() for p in paths] == [s["sha256"] for s in manifest["shards"]]


def test_short_lines_to_parquet(cli, small_units):
    texts = sentences(400)
    write_lines("lines/a.txt", texts)
    cli(
        "run",
        "--input",
        "lines",
        "--max-words",
        8,
        "--tokenizer",
        model(BERT),
        "--format",
        "parquet",
        "--output",
        "out",
    )
    encode = reference(BERT)
    expected = [encode(text).ids for text in texts if len(text.split()) <= 8]
    assert duckdb.sql("select * from 'out/train/*.parquet'").fetchall() == [(ids,) for ids in expected]
    assert ids_in("out") == expected


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_shards_depend_on_neither_the_workers_nor_the_inputs_place(cli, small_units, format):
    for folder, workers in (("one", 1), ("else/where", 3)):
        for seed in range(3):
            write_lines(f"{folder}/in/{seed}.txt", sentences(200, seed))
        cli("run", "--input", f"{folder}/in", "--output", f"{folder}/out", "--workers", workers, "--format", format)
    for pattern in ("train/*", "_tokcore/sidecars/train/*"):
        assert files_in("one/out", pattern) == files_in("else/where/out", pattern) != {}


def test_random_access(cli, small_units):
    texts = sentences(300)
    cli("run", "--input", write_lines("a.txt", texts), "--output", "out")
    data = tokcore.open_dataset("out")
    assert len(data) == 300
    for index in (299, 0, np.int64(151), -2):
        assert tokcore.load_tokenizer().decode(data[index]["input_ids"]) == texts[index]
    with pytest.raises(IndexError):
        data[300]
    with pytest.raises(tokcore.TokcoreError, match="It has train"):
        tokcore.open_dataset("out", "val")


def test_equal_files_of_one_name_each_get_their_shard(cli, small_units):
    for path in ("x/part.txt", "y/part.txt", "y/part.text"):
        write(path, "same\n")
    cli("run", "--input", "x", "y", "--output", "out")
    assert texts_in("out") == ["same"] * 3
    assert len(files_in("out", "train/*.bin")) == 3


def test_a_full_shard_rolls_over(cli, small_units, monkeypatch):
    monkeypatch.setattr("tokcore.shards.format.SHARD_BYTES", 9000)
    texts = sentences(400)
    cli("run", "--input", write("a.txt.gz", gzip.compress("\n".join(texts).encode())), "--output", "out")
    assert texts_in("out") == texts
    assert len(manifest_of("out")["shards"]) > 2


def test_a_job_file_is_relative_to_itself_and_flags_override_it(cli):
    write("jobs/a.txt", "one\none two\none two three\n")
    write("jobs/job.toml", 'input = "a.txt"\noutput = "out"\nmin-words = 3\nmax_length = 5\npad = true\n')
    assert "--tokenizer is required" in cli("run", "jobs/job.toml", code=2).err
    cli(
        "run",
        "jobs/job.toml",
        "--tokenizer=bytes",
        "--min_words=2",
        "--no-pad",
        "--max-length",
        9,
        "--runner",
        "DirectRunner",
    )
    assert ids_in("jobs/out") == [[byte + 1 for byte in text] for text in (b"one two", b"one two t")]


@pytest.mark.parametrize("job", sorted(path.name for path in (ROOT / "configs").glob("*.toml")))
def test_every_local_job_file_runs(cli, job):
    counts = cli("run", ROOT / "configs" / job, "--output", "out", "--json").json["counts"]
    assert len(tokcore.open_dataset("out")) > 0
    assert counts["read"] == counts["written"] + sum(counts["dropped"].values())


GOOD = b'{"text": "fine"}\n' * 700


@pytest.mark.parametrize(
    ("name", "content", "flags", "code", "message"),
    [
        ("a.txt", b"x", ["--input", "missing.txt"], 1, "No input files at missing.txt"),
        ("a.jsonl", GOOD + b'{"text": oops}\n' + GOOD, [], 1, r"a\.jsonl, line 701: .*--max-rejects"),
        ("a.txt", b"fine\n" * 2000 + b"caf\xe9\n", [], 1, r"a\.txt, line 2001: .*--encoding"),
        ("a.txt", b"one two\n", ["--min-words", 3], 1, "1 dropped as too_few_words"),
        ("a.txt", b"x", ["--tokenizer", "./nothing"], 2, "No such tokenizer"),
        ("a.txt", b"x", ["--tokenizer", "bytes."], 2, "Unknown tokenizer .* Did you mean bytes"),
        ("a.txt", b"x", ["--tokenizer", "byte"], 2, "Did you mean bytes"),
        ("a.txt", b"x", ["--min-wrds", 3], 2, "Did you mean --min-words"),
        ("a.txt", b"x", ["--temp_locaton", "x"], 2, "Did you mean --temp_location"),
        ("a.txt", b"x", ["--min-words", "few"], 2, "whole number"),
        ("a.txt", b"x", ["--format", "npy"], 2, "bin, parquet"),
        ("a.txt", b"x", ["--direct_running_mode", "multi_processing"], 2, "--workers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_no_dataset(cli, small_units, name, content, flags, code, message):
    result = cli("run", "--input", write(name, content), "--output", "out", *flags, code=code)
    assert re.search(message, result.err), result.err
    assert (result.err.count("\n"), result.out) == (1, "")
    assert not Path("out/manifest.json").exists()
    assert not Path("out/train").exists()


def test_a_mistyped_key_names_the_job_file(cli):
    assert (
        "job.toml: unknown key max_word. Did you mean max_words?"
        in cli("run", write("job.toml", "max_word = 1"), code=2).err
    )


def test_the_other_workers_stop_at_a_failure(cli, small_units):
    write("in/bad.txt", b"\xff\n" + b"x" * 3900)  # The largest unit, and so the first.
    for seed in range(300):
        write_lines(f"in/{seed}.txt", sentences(20, seed))
    cli("run", "--input", "in", "--output", "out", "--workers", 2, code=1)
    assert len(files_in("out", "_tokcore/work/receipts/*")) < 150


def test_the_program_prints_only_its_summary(tmp_path):
    done = spawn("run", ROOT / "configs/demo.toml", "--output", tmp_path / "out")
    assert done.returncode == 0
    assert done.stdout.startswith("Wrote ")
    assert all(line.startswith("Tokenizing: ") for line in done.stderr.splitlines())


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TOKCORE, "run", ROOT / "configs/demo.toml", "--output", tmp_path / "out"]
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(theirs)
        with pytest.raises(OSError, match="Input/output"):  # How a terminal says that the program has ended.
            while True:
                shown += os.read(ours, 4096)
    assert re.search(r"Tokenizing.*━.*kB.*left", shown.decode())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_local_run_has_no_socket_of_the_network(cli, monkeypatch):
    def network_sockets():
        tables = "".join(
            Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6") if Path(f"/proc/net/{name}").exists()
        )
        listening = {f"socket:[{line.split()[9]}]" for line in tables.splitlines() if line.split()[3] == "0A"}
        return {path.name for path in Path("/proc/self/fd").iterdir() if os.path.basename(path.resolve()) in listening}

    before, during = network_sockets(), []
    monkeypatch.setattr("tokcore.run.writer.save_receipt", lambda *_: during.append(network_sockets()))
    cli("run", "--input", write("a.txt", "x"), "--output", "out", "--runner", "DirectRunner")
    assert during == [before]


def test_an_empty_text_in_a_table_of_one_column_is_counted(cli):
    counts = cli("run", "--input", write("a.csv", 'text\none\n""\n\ntwo\n'), "--output", "out", "--json").json["counts"]
    assert (counts["read"], counts["dropped"]) == (3, {"empty": 1})
