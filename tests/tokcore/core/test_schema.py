import json

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions

import tokcore
from tests.support import ROOT, manifest_of, write, write_jsonl
from tokcore.core.blocks import block_of_strings
from tokcore.core.schema import stored_type, type_name
from tokcore.dataset.manifest import read_manifest, schema_of
from tokcore.shards.folder import Folder
from tokcore_beam import ReadBlocks, Tokenize, WriteShards

IDS = {"name": "input_ids"}
ATTENTION, LOSS = {"name": "attention_mask", "role": "attention"}, {"name": "_trained", "role": "loss"}
TARGET = {"name": "_target", "labels": "labels", "padding": -100}
LABEL, ID = {"name": "label", "type": "int", "is_label": True}, {"name": "id", "type": "string"}


def derived(dataset):
    folder = Folder(str(dataset))
    without = msgspec.structs.replace(read_manifest(folder), schema=None)
    return json.loads(msgspec.json.encode(schema_of(folder, without)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("format-1/nanogpt", {"sequences": [IDS], "fields": [ID]}),
        ("format-1/parquet", {"sequences": [IDS | {"columns": [ATTENTION], "padded_to": 12}], "fields": [LABEL, ID]}),
        ("format-2/paged", {"sequences": [IDS]}),
        ("f591a02/conversations", {"sequences": [IDS | {"columns": [LOSS], "labels": "labels"}]}),
        ("f591a02/targets", {"sequences": [IDS, TARGET]}),
        ("f591a02/targets-parquet", {"sequences": [IDS, TARGET]}),
    ],
)
def test_a_released_datasets_schema_is_derived(name, expected):
    assert derived(ROOT / "tests/released" / name) == expected


@pytest.mark.parametrize(
    ("options", "exporting"),
    [
        ("--label-field n --keep-field tags odd --max-length 5 --pad", "--no-pad --format parquet"),
        ("--target-field answer --max-length 5 --max-target-length 3 --pad --format parquet", "--shuffle 1"),
        ("--prompt-field text --completion-field answer --eos-token !", "--pack 16"),
    ],
)
def test_the_stated_schema_is_what_the_shards_hold(cli, tmp_path, options, exporting):
    records = [{"text": "one", "answer": "two", "n": 1, "tags": [{"a": 0.5}], "odd": odd} for odd in ([1], "x")]
    cli("run", "--input", write_jsonl("in.jsonl", records), "--output", "a", *options.split())
    cli("export", "a", "--output", "b", *exporting.split())
    for name in "ab":
        assert manifest_of(name)["schema"] == derived(tmp_path / name)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"fields": [{"name": "n", "type": "float"}]}, "its column n is int, and float in the schema"),
        ({"fields": []}, "its column n is int, and not in the schema"),
        ({"sequences": [IDS, TARGET]}, "its column labels is missing"),
        ({"sequences": [IDS | {"padded_to": 9}]}, "not all padded to 9 tokens"),
    ],
)
def test_verify_holds_shards_to_the_schema(cli, change, fault):
    cli("run", "--input", write_jsonl("in.jsonl", [{"text": "one", "n": 1}]), "--output", "a", "--keep-field", "n")
    manifest = manifest_of("a")
    write("a/manifest.json", json.dumps(manifest | {"schema": manifest["schema"] | change}))
    assert fault in tokcore.verify("a").faults[0]


def test_sources_that_were_padded_differently_make_an_export_that_can_be_inspected(cli):
    for length in (4, 5):
        cli("run", "--input", write("in.txt", "one"), "--output", length, "--max-length", length, "--pad")
    cli("export", 4, 5, "--output", "out", "--no-pad")
    assert cli("inspect", "out", "--record", 1, "--json").json["record"]["text"] == "one"


@pytest.mark.parametrize(
    ("name", "kind"),
    [("json", pa.json_()), ('[{"a":"bool"}]', pa.list_(pa.struct({"a": pa.bool_()}))), ("float", pa.float64())],
)
def test_types_have_names(name, kind):
    assert (stored_type(name), type_name(kind)) == (kind, name)


def test_with_field_gives_scalars_one_type():
    block = block_of_strings(["a", "b"]).with_field("p", np.array([0.5, np.nan], np.float32))
    block = block.with_field("n", pa.array([1, 2], pa.uint8()))
    assert block.records.select(["p", "n"]) == pa.record_batch({"p": [0.5, None], "n": [1, 2]})


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [("_line", [1, 2], "taken"), ("a", [1], "1 values"), ("a", "xy", "not one str"), ("a", [1, "x"], "one type")],
)
def test_with_field_refuses_what_is_no_field(name, values, message):
    with pytest.raises(tokcore.TokcoreError, match=message):
        block_of_strings(["a", "b"]).with_field(name, values)


def with_size(block):
    return block.with_field("size", list(map(len, block.texts.to_pylist())))


def test_a_users_pipeline_can_add_a_field(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "one", "n": 7}])
    with beam.Pipeline("FnApiRunner", PipelineOptions([])) as own:
        blocks = own | ReadBlocks(source, label_field="n") | beam.Map(with_size)
        _ = blocks | Tokenize("bytes") | WriteShards(tmp_path / "out")
    assert manifest_of(tmp_path / "out")["schema"]["fields"] == [LABEL, {"name": "size", "type": "int"}]
    assert tokcore.open_dataset(tmp_path / "out")[0]["size"] == 3
