"""A kept list or object keeps its type."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.support import write_jsonl

TURNS = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}], [], None]
JOB = ("--keep-field", "f", "--tokenizer", "bytes", "--format", "parquet", "--output", "out")


def kept(cli, file):
    cli("run", "--input", file, *JOB)
    cli("verify", "out", "--sample", 3)
    return pq.read_table("out/train")["f"]


def saved(values):
    return write_jsonl("a.jsonl", [{"text": "t", "f": each} for each in values])


@pytest.mark.parametrize(
    "values", [TURNS, [[1, 2.5], [3]], [{"a": 1, "b": {"c": [True]}}, {"a": None, "b": None}], [["x", None], []]]
)
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_it_has_the_type_that_arrow_gives_it(cli, values, format):
    pq.write_table(pa.table({"text": ["t"] * len(values), "f": values}), "a.parquet")
    saved(values)
    column = kept(cli, f"a.{format}")
    assert column.to_pylist() == values and column.type == pq.read_table("a.parquet")["f"].type


def test_a_map_is_an_object(cli):
    maps = pa.array([[("a", 1)], [("a", 2)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"text": ["t", "u"], "f": maps}), "a.parquet")
    assert kept(cli, "a.parquet").to_pylist() == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("values", [[["a"], "b"], [{"a": 1}, {"a": "b"}], [[], []], [{}, {}], [[2**70]]])
def test_values_with_no_one_shape_have_the_type_json(cli, values):
    column = kept(cli, saved(values))
    assert column.type == pa.json_() and list(map(json.loads, column.to_pylist())) == values
    cli("export", "out", "--output", "copy", "--shuffle", 1, "--format", "bin")
    for data in map(tokcore.open_dataset, ("out", "copy")):
        for found in (
            [each["f"] for each in data],
            [data[n]["f"] for n in range(len(data))],
            next(data.batches(2))["f"],
        ):
            assert sorted(found, key=str) == sorted(values, key=str)


@pytest.mark.parametrize(("usual", "odd"), [({"a": 1}, {"a": 1, "b": 2}), ([1], [1.5]), ("a", ["a"]), (["a"], "a")])
def test_a_late_value_that_does_not_fit_is_rejected(cli, usual, odd):
    said = cli("run", "--input", saved([usual] * 1000 + [odd]), *JOB, code=1).err
    assert "a.jsonl, line 1001: the field 'f' is" in said


def test_half_a_character_is_mended_at_any_depth(cli):
    assert kept(cli, saved([[{"a": "\ud83d"}]])).to_pylist() == [[{"a": "\ufffd"}]]
