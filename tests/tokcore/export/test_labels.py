"""Labels on plain documents, and their way through an export."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.exporting import make, make_of_records, shrink, texts_of_lengths
from tests.support import manifest_of, write_jsonl

TEXTS = texts_of_lengths([3, 40, 7, 1, 12, 19, 2, 20, 9] * 6)
EOS = ord("\n") + 1
DOCUMENTS = [[*(byte + 1 for byte in text.encode()), EOS] for text in TEXTS]


def lists_in(dataset):
    return [
        {name: np.asarray(value).tolist() for name, value in each.items()} for each in tokcore.open_dataset(dataset)
    ]


@pytest.mark.parametrize("format", ["bin", "parquet"])
@pytest.mark.parametrize("mode", ["concat", "best-fit"])
@pytest.mark.parametrize("padding", [("--pad-token", "\n"), ("--no-pad",)])
def test_packed_rows_learn_every_eos_and_nothing_across_documents(cli, small_units, monkeypatch, format, mode, padding):
    shrink(monkeypatch)
    export = ("--pack", 20, "--pack-mode", mode, "--labels", "--format", format, "--shard-tokens", 100, "--shuffle", 1)
    counts = cli(
        "export", make(cli, "a", TEXTS, "--eos-token", "\n"), "--output", "out", *export, *padding, "--json"
    ).json["counts"]
    rows, learnt = lists_in("out"), []
    for row in rows:
        assert list(row) == ["input_ids", "seq_lengths", "labels", "position_ids"]
        edges = [0, *accumulate(row["seq_lengths"])]
        room = len(row["input_ids"]) - edges[-1]
        assert room == (0 if "--no-pad" in padding else 20 - edges[-1])
        real = [-100 if place in edges[1:] else each for place, each in enumerate(row["input_ids"][: edges[-1]])]
        assert row["labels"] == real + [-100] * room
        assert row["position_ids"] == [place for a, b in pairwise([*edges, edges[-1] + room]) for place in range(b - a)]
        learnt += [each for each in row["labels"] if each != -100]
    assert sum(sum(row["seq_lengths"]) for row in rows) == counts["tokens"] == sum(map(len, DOCUMENTS))
    assert counts["trained"] == len(learnt) and (counts["padding"] == 0) == ("--no-pad" in padding)
    assert learnt.count(EOS) >= len(TEXTS) - 12  # All but those that a cut has left alone, with nothing before them.
    if format == "parquet":
        assert [
            row for shard in manifest_of("out")["shards"] for row in pq.read_table(f"out/{shard['path']}").to_pylist()
        ] == rows
    cli("verify", "out")


def test_padding_that_is_the_eos_has_no_loss_and_can_be_taken_off(cli):
    make(cli, "a", TEXTS, "--eos-token", "\n", "--pad-token", "\n", "--max-length", 50, "--pad")
    cli("export", "a", "--output", "padded", "--labels")
    assert [row["labels"] for row in lists_in("padded")] == [ids + [-100] * (50 - len(ids)) for ids in DOCUMENTS]
    assert next(tokcore.open_dataset("padded").batches(4))["labels"].shape == (4, 50)
    cli("export", "padded", "--output", "bare", "--no-pad")
    assert lists_in("bare") == [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS]


@pytest.mark.parametrize("packing", [(), ("--pack", 20, "--pack-mode", "best-fit", "--no-pad", "--no-eos")])
def test_a_loaders_batch_of_records_with_labels_can_be_stacked(cli, packing):
    cli("export", make(cli, "a", ["abc", "d" * 20, "ef"]), "--output", "out", "--labels", *packing)
    data = tokcore.open_dataset("out")
    batch = data.__getitems__(range(len(data)))
    stacked = {name: np.stack([record[name] for record in batch]) for name in batch[0]}
    assert stacked["input_ids"].shape == stacked["labels"].shape == (len(data), 20)
    assert np.array_equal(stacked["labels"][stacked["input_ids"] == 0], np.full(len(data) * 20 - 25, -100))
    if packing:
        assert stacked["position_ids"][1].tolist() == [0, 1, 2, 0, 1, *range(15)] and "attention_mask" not in stacked
    else:
        assert stacked["attention_mask"].sum(axis=1).tolist() == [3, 20, 2]


@pytest.mark.parametrize("format", ["bin", "parquet"])
def test_a_kept_field_may_be_called_labels(cli, format):
    write_jsonl("a.jsonl", [{"text": "a", "labels": [1, 2], "position_ids": 3}])
    cli(
        "run",
        "--input",
        "a.jsonl",
        "--tokenizer",
        "bytes",
        "--output",
        "a",
        "--keep-field",
        "labels",
        "position_ids",
        "--format",
        format,
    )
    cli("export", "a", "--output", "out", "--format", format)
    assert lists_in("out") == [{"input_ids": [98], "labels": [1, 2], "position_ids": 3}]
    assert "would replace the kept field" in cli("export", "a", "--output", "b", "--labels", code=2).err


def test_what_cannot_have_causal_labels_is_refused(cli):
    make_of_records(cli, "classes", [{"text": "a", "y": 1}], "--label-field", "y")
    cli("export", make(cli, "plain", ["a"]), "--output", "causal", "--labels")
    for call, said in (
        (("classes", "--labels"), "has a label for each"),
        (("plain", "--labels", "--format", "nanogpt"), "holds no labels"),
        (("causal", "--format", "nanogpt"), "loss mask, which would be lost"),
        (("causal", "plain"), "Give --labels"),
    ):
        assert said in cli("export", *call, "--output", "out", code=2).err
