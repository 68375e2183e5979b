import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import write, write_jsonl
from tests.tokcore.sources.helpers import read, refusal
from tokcore.core.units import InputFile
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import plan_reading


def labelled(tmp_path, cells, **options):
    return read(
        write(tmp_path / "a.csv", "text,y\n" + "".join(f"t,{cell}\n" for cell in cells)), label_field="y", **options
    )


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
@pytest.mark.parametrize("labels", [[1, -2], [1.0, 0.5], ["pos", "1"]])
def test_every_format_gives_the_same_fields(tmp_path, suffix, labels):
    path = tmp_path / f"a.{suffix}"
    records = [{"q": f"q{i}", "a": f"a{i}", "y": label, "text": f"00{i}"} for i, label in enumerate(labels)]
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        write_jsonl(path, records) if suffix == "jsonl" else write(path, json.dumps(records))
    found = read(path, text_field="q", pair_field="a", label_field="y", keep_field=("text",))
    assert (found.texts, found["_pair"], found["text"]) == (["q0", "q1"], ["a0", "a1"], ["000", "001"])
    assert repr(found["label"]) == repr(labels)


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (["+1", " -1 "], {}, [1, -1]),
        (["1", "1e-3", ".5"], {}, [1.0, 0.001, 0.5]),
        (["11", "12", "13", "07"], {}, ["11", "12", "13", "07"]),
        (["1", "9" * 19], {}, ["1", "9" * 19]),
        (["None", "NA", "some"], {}, ["None", "NA", "some"]),
        (["1", "0"], {"label_type": "string"}, ["1", "0"]),
        (["1.0", "07"], {"label_type": "int"}, [1, 7]),
        (["1", "0"], {"recorded": {"label": "float"}}, [1.0, 0.0]),
        (["1", "0"], {"recorded": {"label": "float"}, "label_type": "int"}, [1, 0]),
    ],
)
def test_label_cells(tmp_path, cells, options, labels):
    assert repr(labelled(tmp_path, cells, **options)["label"]) == repr(labels)


@pytest.mark.parametrize(
    ("before", "misfit"),
    [(1500, "0.5"), (1500, "pos"), (1500, "9" * 19), (1, "N/A"), (1, "#DIV/0!"), (9, "about 1"), (1, '"1,5"')],
)
def test_a_misfit_is_rejected_and_leaves_the_others_numbers(tmp_path, before, misfit):
    found = labelled(tmp_path, ["1"] * before + [misfit, "0"])
    assert (found["label"], found.faults) == ([1] * before + [0], [(before + 2, "wrong_label_type")])
    assert "--label-type" in found.rejects[0].detail


def test_one_type_for_all_files(tmp_path):
    write(tmp_path / "a.csv", "text,label\na,1\n")
    write_jsonl(tmp_path / "b.jsonl", [{"text": "b", "label": 0.5}, {"text": "c", "label": None}, {"text": "d"}])
    found = read(tmp_path, label_field="label")
    assert (repr(found["label"]), found.faults) == ("[1.0, 0.5]", [(2, "missing_label"), (3, "missing_label")])


def test_kept_json_values(tmp_path):
    first = {"text": "a", "n": 2**62 + 1, "ok": True, "mixed": 1, "meta": {"url": "é", "tags": [1, None]}}
    path = write_jsonl(tmp_path / "a.jsonl", [first, {"text": "b", "mixed": "x", "ok": None}])
    found = read(path, keep_field=("n", "ok", "mixed", "meta", "meta.url"))
    assert {name: found[name] for name in found.types} == {
        "n": [2**62 + 1, None],
        "ok": [True, None],
        "mixed": ["1", "x"],
        "meta": [first["meta"], None],
        "meta.url": ["é", None],
    }
    assert read(path, keep_field=("mixed",), recorded={"mixed": "int"}).faults == [(2, "wrong_type")]
    assert "--keep-field" in refusal(path, keep_field=("mistyped",))


def test_recorded_types_open_no_file():
    files = [InputFile("gone.csv", "/no/such/gone.csv", 10, "")]
    recorded = {"label": "int", "id": "string"}
    assert plan_reading(files, ReadOptions(label_field="y", keep_field=("id",)), recorded).field_types == recorded
