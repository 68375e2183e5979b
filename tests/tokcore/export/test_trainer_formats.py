"""The formats of single trainers, read here as their sources do. tests/trainers has the trainers' own readers."""

import glob
import gzip
import shlex
import struct
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.datasets import plain
from tests.exporting import advice_of, make, make_of_records, shrink
from tests.support import ids_in, sentences, write_lines

ENDED = ("--eos-token", "|")


def make_answers(cli, name="answers"):
    records = [{"q": f"{text}?", "a": text[::-1]} for text in sentences(40, most_words=4)]
    return make_of_records(cli, name, records, "--prompt-field", "q", "--completion-field", "a", *ENDED)


def make_of_wide_ids(cli, *options):
    write_lines("vocab.txt", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{number}" for number in range(4, 70000))])
    texts = [f"w69999 w{65530 + number} w7" for number in range(30)]
    return make(cli, "wide", texts, "--tokenizer", "vocab.txt", *options)


def olmo_documents(dataset, dtype):
    """Each document's ids, and its labels if there is a mask."""
    for path in sorted(Path(dataset, "train").glob("*.npy")):
        ids, mask = np.fromfile(path, dtype).astype(int), path.with_suffix(".mask")
        lines = gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).splitlines()
        bounds = [tuple(map(int, line.split(b","))) for line in lines]
        assert [0, *(end for _, end in bounds)] == [*(start for start, _ in bounds), len(ids)]
        columns = {"input_ids": ids}
        if mask.exists():
            columns["labels"] = np.where(np.fromfile(mask, bool), ids, -100)
        yield from ({name: each[start:end].tolist() for name, each in columns.items()} for start, end in bounds)


def test_bridge_learns_each_trained_token_from_the_one_before_it(cli, monkeypatch):
    shrink(monkeypatch)
    make_answers(cli)
    advice = advice_of(cli, "answers", "--output", "out", "--format", "megatron-bridge", "--pack", 150)
    assert "packed_sequence_size=150" in advice["Bridge"] and "do_validation=False" in advice["Bridge"]
    rows, found = pq.read_table("out/train").to_pylist(), []
    for row in rows:
        assert list(row) == ["input_ids", "loss_mask", "seq_start_id"] and len(row["input_ids"]) <= 150
        for start, end in pairwise([*row["seq_start_id"], len(row["input_ids"])]):
            ids, mask = row["input_ids"][start:end], row["loss_mask"][start:end]
            labels = [each if trained else -100 for each, trained in zip(ids[1:], mask[:-1], strict=True)]
            found.append((ids, [-100, *labels]))
            assert not mask[-1]
    expected = [(each["input_ids"], each["labels"]) for each in plain(tokcore.open_dataset("answers"))]
    assert len(rows) < len(found) and sorted(found) == sorted(expected)
    cli("export", "answers", "--output", "usual", "--pack", 150, "--no-pad")
    assert plain(tokcore.open_dataset("out")) == plain(tokcore.open_dataset("usual")) and tokcore.verify("out")


def test_bridge_trains_on_all_of_a_plain_document_and_needs_a_rows_length(cli):
    export = ("export", make(cli, "a", ["ab", "c"], *ENDED), "--output", "out", "--format", "megatron-bridge")
    assert "Give --pack" in cli(*export, code=2).err
    assert "pads rows itself" in cli(*export, "--pack", 8, "--pad-token", "|", code=2).err
    cli(*export, "--pack", 8)
    [row] = pq.read_table("out/train").to_pylist()
    assert (row["loss_mask"], row["seq_start_id"]) == ([1, 1, 0, 1, 0], [0, 3])


def test_verify_notices_a_bridge_mask_that_is_not_shifted(cli, monkeypatch):
    make_answers(cli)
    with monkeypatch.context() as patch:
        patch.setattr("numpy.roll", lambda values, by, roll=np.roll: values.copy() if by < 0 else roll(values, by))
        cli("export", "answers", "--output", "out", "--format", "megatron-bridge", "--pack", 150)
    assert "do not agree with its sidecar" in tokcore.verify("out").faults[0]


def test_olmo_gets_bounds_and_masks_that_are_not_shifted(cli, monkeypatch):
    shrink(monkeypatch)
    make_answers(cli)
    advice = advice_of(cli, "answers", "--output", "out", "--format", "olmo", "--shard-tokens", 500)["OLMo-core"]
    expected = plain(tokcore.open_dataset("answers"))
    assert list(olmo_documents("out", "<u2")) == expected == plain(tokcore.open_dataset("out"))
    assert len(glob.glob("out/train/*.mask")) > 1 and "train/*.mask" in advice and tokcore.verify("out")


def test_olmo_adds_an_eos_to_plain_documents_alone(cli):
    make_answers(cli)
    cli("export", "answers", make(cli, "bare", ["one"]), "--labels", "--output", "mix")
    cli("export", "mix", "--format", "olmo", "--eos-token", "#", "--output", "out")
    assert ids_in("out") == [*ids_in("answers"), [each + 1 for each in b"one#"]]


def test_olmo_gets_four_bytes_an_id_only_for_a_large_vocabulary(cli):
    advice = advice_of(cli, make_of_wide_ids(cli, "--eos-token", "[SEP]"), "--output", "out", "--format", "olmo")
    assert [each["input_ids"] for each in olmo_documents("out", "<u4")] == ids_in("wide") == ids_in("out")
    assert "dtype='uint32'" in advice["OLMo-core"] and "mask" not in advice["OLMo-core"] and tokcore.verify("out")


@pytest.mark.parametrize("split", [(), ("--split", "held-out=0.3")])
def test_llmc_gets_llama_3s_header_and_ids_past_65535(cli, split):
    advice = advice_of(cli, make_of_wide_ids(cli, *split), "--output", "my [out]", "--format", "llmc-llama3")
    words = shlex.split(advice["llm.c"])
    given = dict(zip(words[::2], words[1::2], strict=True))
    assert given["--overfit_single_batch"] == "0" and ("--input_val_bin" in given) == bool(split)
    [shard] = glob.glob(given["--input_bin"])
    data, expected = Path(shard).read_bytes(), [each for ids in ids_in("wide") for each in ids]
    assert struct.unpack_from("<256i", data) == (20240801, 7, len(expected), *[0] * 253)
    assert np.frombuffer(data[1024:], "<u4").tolist() == expected and max(expected) == 69999
    assert len(expected) > int(given["--batch_size"]) * int(given["--sequence_length"])
    assert ids_in("my [out]") == ids_in("wide") and tokcore.verify("my [out]")
