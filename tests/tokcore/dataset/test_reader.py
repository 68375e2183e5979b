import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tokcore
from tests.exporting import make
from tests.support import sentences, write_jsonl

TEXTS = sentences(300)
IDS = [[byte + 1 for byte in text.encode()] for text in TEXTS]


def ids_of(records):
    return [record["input_ids"].tolist() for record in records]


@pytest.fixture(params=["bin", "parquet"])
def data(request, cli, small_units):
    return tokcore.open_dataset(make(cli, "out", TEXTS, "--format", request.param))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_worker_processes_read_it(data, start):
    assert ids_of([data[0], data[-1]]) == [IDS[0], IDS[-1]]
    assert len(pickle.dumps(data)) < 500
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        assert ids_of(pool.submit(list, data.for_rank(1, 2)).result()) == IDS[150:]


def test_a_copy_never_reads_a_newer_dataset(cli):
    make(cli, "out", ["aa", "bb"], "--eos-token", ".")
    cli("export", "out", "--output", "nano", "--format", "nanogpt")
    opened = [tokcore.open_dataset(name) for name in ("out", "nano")]
    copies = [pickle.loads(pickle.dumps(each)) for each in opened]
    make(cli, "out", ["cc", "dd"], "--eos-token", ".")
    cli("export", "out", "--output", "nano", "--format", "nanogpt")
    assert [each[0]["input_ids"].tolist() for each in opened + copies] == [[98, 98, 47]] * 4
    copy = pickle.loads(pickle.dumps(opened[0]))
    shutil.rmtree("out")
    make(cli, "out", ["ee", "ff"], "--eos-token", ".")  # It is a version 1 too.
    with pytest.raises(tokcore.TokcoreError, match="Open it again"):
        copy[0]


def test_batches_run_across_shards(data):
    batches = list(data.batches(128))
    assert [len(batch["input_ids"]) for batch in batches] == [128, 128, 44]
    assert [ids.tolist() for batch in batches for ids in batch["input_ids"]] == IDS
    part = data.for_rank(2, 3).batches(40, drop_last=True)
    assert [ids.tolist() for batch in part for ids in batch["input_ids"]] == IDS[200:280]


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_padded_batches_are_matrices(cli, format):
    source = write_jsonl("a.jsonl", [{"text": "ab", "y": 1}, {"text": "c", "y": 0}])
    options = ("--label-field", "y", "--max-length", 3, "--pad", "--format", format)
    cli("run", "--input", source, "--tokenizer", "bytes", "--output", "out", *options)
    [batch] = tokcore.open_dataset("out").batches(8)
    assert batch["input_ids"].tolist() == [[98, 99, 0], [100, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 0, 0]]
    assert batch["label"] == [1, 0]


def test_ranks_share_out_every_record_once(data):
    parts = [data.for_rank(rank, 7) for rank in range(7)]
    assert [ids for part in parts for ids in ids_of(part)] == IDS
    assert {len(part) for part in parts} == {42, 43}
    assert {len(data.for_rank(rank, 7, drop_last=True)) for rank in range(7)} == {42}
    assert parts[0][-1]["input_ids"].tolist() == IDS[41]
    with pytest.raises(IndexError):
        parts[0][42]
    for wrong in (lambda: data.for_rank(7, 7), lambda: data.for_rank(-1, 7), lambda: data.batches(0)):
        with pytest.raises(ValueError):
            wrong()


def test_a_data_loader_gets_packed_rows_that_stack(cli):
    make(cli, "out", ["abcd", "e", "fg"], "--dtype", "uint16")
    cli("export", "out", "--output", "packed", "--pack", 4, "--no-eos")
    records = tokcore.open_dataset("packed").__getitems__([1, 0])
    assert {name: np.stack([each[name] for each in records]).tolist() for name in records[0]} == {
        "input_ids": [[102, 103, 104, 0], [98, 99, 100, 101]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 1, 1]],
        "seq_lengths": [[1, 2], [4, 0]],
    }
    assert all(array.dtype == np.int64 and array.flags.writeable for array in records[0].values())
