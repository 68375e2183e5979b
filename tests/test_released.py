"""Datasets that a release wrote. They must open in every later one, so they are never rewritten."""

import csv

import pytest

import tokcore
from tests.support import ROOT

RELEASED = ROOT / "tests/released/format-1"


@pytest.fixture
def rows():
    with (RELEASED / "input.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def ids_of(text):
    return [byte + 1 for byte in text.encode()]


@pytest.mark.parametrize("name", ["bin", "parquet", "packed", "nanogpt"])
def test_it_verifies_and_can_be_inspected(cli, rows, name):
    cli("verify", RELEASED / name)
    assert cli("inspect", RELEASED / name, "--json").json["counts"]["written"] == len(rows)


@pytest.mark.parametrize("name", ["bin", "parquet"])
def test_its_records_are_whole(cli, rows, name):
    """`parquet` was made with --max-length 12 --pad, labels and a kept field; `bin` with a line feed for EOS."""
    for record, row in zip(tokcore.open_dataset(RELEASED / name), rows, strict=True):
        ids = ids_of(row["text"])
        if name == "bin":
            assert record["input_ids"].tolist() == [*ids, 11]
        else:
            assert record["input_ids"].tolist() == (ids + [0] * 12)[:12]
            assert (record["attention_mask"].sum(), record["label"]) == (min(len(ids), 12), int(row["label"]))
        assert record["id"] == row["id"]
    assert cli("inspect", RELEASED / name, "--record", 2, "--json").json["record"]["line"] == 4


@pytest.mark.parametrize("name", ["packed", "nanogpt"])
def test_an_export_holds_every_token(rows, name):
    held = [i for record in tokcore.open_dataset(RELEASED / name) for i in record["input_ids"].tolist() if i]
    assert held == ids_of("".join(row["text"] + "\n" for row in rows))
