"""JSON Lines as a format, judged by Python's own JSON, pandas and DuckDB."""

import gzip
import io
import json
import math
import random
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import tokcore
from tests.support import sentences, write_jsonl
from tokcore.core.ragged import Ragged
from tokcore.core.schema import stored_type
from tokcore.shards.jsonl import columns_of, lines_of

TEXTS = st.text(st.sampled_from('a"\\/\n\r\t\0\x1e\x7f\x85\u2028\u2029é🙂u') | st.characters(codec="utf-8"), max_size=6)
VALUES = {
    "string": TEXTS,
    "int": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats() | st.integers(-(2**53), 2**53).map(float),
    "bool": st.booleans(),
    '["float"]': st.lists(st.none() | st.floats(), max_size=2),
    '[{"a b":"string","n":["int"]}]': st.lists(
        st.none()
        | st.builds(lambda a, n: {"a b": a, "n": n}, st.none() | TEXTS, st.none() | st.lists(st.integers(0, 9))),
        max_size=2,
    ),
}


def finite(value):
    if isinstance(value, list):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def strictly(line):
    return json.loads(line, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def written(records):
    return Ragged.from_bytes(lines_of(records)).values.tobytes()


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({k: st.none() | v for k, v in VALUES.items()}), min_size=2, max_size=4))
def test_any_values_come_back_as_they_were(rows):
    types = {kind: stored_type(kind) for kind in VALUES}
    data = written(pa.RecordBatch.from_pylist(rows, pa.schema(types)).slice(1))
    expected = [{name: finite(row[name]) for name in types} for row in rows[1:]]
    # By their spelling, so that 1.0 cannot pass for 1.
    assert repr(list(map(strictly, data.decode().splitlines()))) == repr(expected)
    assert repr(columns_of(data, types).to_pylist()) == repr(expected)


def test_json_fields_are_written_as_values_at_any_depth():
    spelt = ['{"a":[1,"NaN\u2028"]}', '{\n"b": NaN}', None, '"x"']
    inner = pa.array([[each] for each in spelt], pa.list_(pa.string())).cast(stored_type('["json"]'))
    records = pa.record_batch({"one": pa.array(spelt, pa.json_()), "many": inner})
    expected = [{"a": [1, "NaN\u2028"]}, {"b": None}, None, "x"]
    data = written(records)
    assert list(map(strictly, data.decode().splitlines())) == [{"one": each, "many": [each]} for each in expected]
    back = columns_of(data, dict(zip(records.schema.names, records.schema.types, strict=True)))
    assert back.schema == records.schema
    assert back["one"].to_pylist() == [spelt[0], '{"b":null}', None, '"x"']


def unpacked(path):
    if path.suffix == ".zst":
        return zstandard.ZstdDecompressor().stream_reader(io.BytesIO(path.read_bytes()), read_across_frames=True).read()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("format", ["jsonl", "jsonl.gz", "jsonl.zst"])
def test_other_tools_read_all_the_frames_and_tokcore_reads_any_record(cli, monkeypatch, format):
    monkeypatch.setattr("tokcore.shards.jsonl._FRAME_BYTES", 500)
    records = [{"text": f'{text}\n"\u2028\x01', "score": n / 2} for n, text in enumerate(sentences(100))]
    arguments = "--tokenizer", "none", "--format", format, "--keep-field", "score"
    cli("run", "--input", write_jsonl("in.jsonl", records), *arguments, "--output", "out")
    (shard,) = Path("out/train").glob(f"*.{format}")
    assert list(map(strictly, unpacked(shard).decode().splitlines())) == records
    assert pd.read_json(shard, lines=True).to_dict("records") == records
    assert duckdb.sql(f"select text, score from '{shard}'").fetchall() == [tuple(each.values()) for each in records]
    data, order = tokcore.open_dataset("out"), random.Random(0).sample(range(100), 100)
    assert [data[n] for n in order] == [records[n] for n in order]
    assert [text for batch in data.batches(7) for text in batch["text"]] == [each["text"] for each in records]
    assert tokcore.verify("out", sample=100).sampled == 100

    content = shard.read_bytes()
    shard.write_bytes(content[:20] + bytes(len(content) - 20))
    assert not tokcore.verify("out")
    with pytest.raises(tokcore.TokcoreError, match="is damaged"):
        tokcore.open_dataset("out")[50]
