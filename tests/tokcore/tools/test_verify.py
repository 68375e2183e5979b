import hashlib
import json
import os
from pathlib import Path

import pytest

from tests.support import GPT2, manifest_of, model, sentences, write, write_jsonl, write_lines


@pytest.fixture
def dataset(cli, small_units):
    write_lines("in/a.txt", sentences(300))
    cli("run", "--input", "in", "--output", "out")
    return manifest_of("out")


def patch(entry, offset, data):
    path = Path("out", entry["path"])
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data)] = data
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_a_whole_dataset_passes(cli, small_units, format):
    write_jsonl("in/a.jsonl", sentences(200))
    flags = ["--tokenizer", model(GPT2), "--eos", "--split", "val=0.2", "--max-length", 9, "--pad", "--pad-token", "!"]
    cli("run", "--input", "in", "--output", "out", "--format", format, *flags)
    os.utime("in/a.jsonl", (1, 1))
    assert "200 records tokenized again" in cli("verify", "out", "--sample", 999).out


def test_a_flipped_bit_is_named_and_the_cure_works(cli, dataset):
    shard = dataset["shards"][1]
    patch(shard, 8, b"\x01")
    assert cli("verify", "out", "--json", code=1).json["faults"] == [
        f"{shard['path']}: its SHA-256 is not the manifest's"
    ]
    Path("out", shard["path"]).unlink()
    cli("run", "--input", "in", "--output", "out")
    cli("verify", "out")


@pytest.mark.parametrize(
    ("role", "offset", "data", "fault"),
    [
        (None, 4, (257).to_bytes(4, "little"), "outside the vocabulary"),
        (None, 4, b"\xff" * 4, "outside the vocabulary"),
        ("index", 34, b"\x7f", "index does not describe it"),
        ("index", 0, b"X", "cannot be read"),
    ],
)
def test_faults_that_the_hashes_agree_with(cli, dataset, role, offset, data, fault):
    shard = dataset["shards"][1]
    entry = shard[role] if role else shard
    entry["sha256"] = patch(entry, offset, data)
    write("out/manifest.json", json.dumps(dataset))
    message = cli("verify", "out", code=1).err
    assert shard["path"] in message
    assert fault in message


@pytest.mark.parametrize("count", ["read", "written", "tokens"])
def test_counts_that_do_not_add_up(cli, dataset, count):
    dataset["counts"][count] += 1
    write("out/manifest.json", json.dumps(dataset))
    assert "manifest.json: " in cli("verify", "out", code=1).err


def test_a_sample_finds_a_source_that_changed_in_secret(cli, dataset):
    source = Path("in/a.txt")
    before = source.stat()
    source.write_bytes(source.read_bytes().replace(b"\n0.250", b"\nX.250"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    cli("verify", "out")
    assert "a.txt, line 251" in cli("verify", "out", "--sample", 300, code=1).err
    source.unlink()
    assert "is gone" in cli("verify", "out", "--sample", 1, code=1).err
