"""The steps `where` and `exclude`."""

import csv
import gzip
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import AS_CLUSTER, manifest_of, texts_in, write, write_jsonl
from tokcore.core.errors import UsageError
from tokcore.steps.exclude import ids_in
from tokcore.steps.loader import built_in_step
from tokcore.steps.options import StepCall

RUN = ("run", "--input", "in", "--output", "out", "--json")


def kept(cli, values, call):
    """The values that pass, and the counts of the others. An Ellipsis is a record without the field."""
    write_jsonl("in/a.jsonl", [{"text": str(n)} | ({} if v is ... else {"f": v}) for n, v in enumerate(values)])
    dropped = cli(*RUN, "--overwrite", "--max-shrink", "100%", "--step", call).json["counts"]["dropped"]
    return [values[int(n)] for n in texts_in("out")], dropped


def test_a_range_includes_its_ends_and_says_why_it_drops(cli):
    inside = [0.5, 2, "1e0", " +1.5 ", ".75", [0, 1]]
    others = [0.49, -1, 1e300, "0,7", True, "inf", None, ..., "", float("nan"), []]
    dropped = {"where:f": 3, "where:f:not_a_number": 3, "where:f:missing": 5}
    assert kept(cli, inside + others, "where field=f min=0.5 max=2") == (inside, dropped)
    assert kept(cli, [0, 1, None, ...], "where field=f max=0 keep_missing=true")[0] == [0, None, ...]


def test_values_are_equal_across_their_spellings_and_no_further(cli):
    same = ["en", " en", ["de", "en"], 7, 7.0, "7.00", True, "TRUE", 'a"b\\', "e\u0301", 2**60, "008"]
    others = ["EN", "eng", "007", 70, 8, False, 2**60 + 1, ["de"], '"en"', 1]
    listed = f"""'en,7,true,a"b\\,é,{2**60},008'"""
    assert kept(cli, same + others, f"where field=f equals={listed}")[0] == same
    assert kept(cli, same + others, f"where field=f not_equals={listed}")[0] == others


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_every_format_gives_the_same_verdicts(cli, suffix):
    records = [{"text": f"t{n}", "id": float(n), "score": n / 10 if n else None} for n in range(6)]
    path = write(f"in/a.{suffix}", "".join(json.dumps(each) + "\n" for each in records))
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([records[0], *(each.values() for each in records)])
    write("ids.txt", "4\n")
    counts = cli(*RUN, "--step", "where field=score min=0.3", "--step", "exclude ids=ids.txt").json["counts"]
    assert counts["dropped"] == {"where:score": 2, "where:score:missing": 1, "exclude:id": 1}
    assert texts_in("out") == ["t3", "t5"]


def test_a_job_file_and_a_command_line_define_the_same_dataset(cli):
    write_jsonl("in/a.jsonl", [{"text": "a", "m": {"n": 1}}, {"text": "b", "m": {"n": 3}}])
    write("job.toml", '[[steps]]\nuse = "where"\nfield = "m.n"\nequals = [2, 1, true]\nmin = 0')
    assert cli("run", "job.toml", "--tokenizer", "bytes", *RUN[1:]).json["counts"]["written"] == 1
    assert cli(*RUN, "--step", "where field=m.n equals=1,2,true min=0.0").json["bytes_processed"] == 0


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("where field=m.n", 2, "Give a condition"),
        ("where min=1", 2, "field is required"),
        ("where field=m.n min=2 max=1", 2, "nothing would pass"),
        ("where field=m.n min=high", 2, "min cannot be 'high': give a number"),
        ("where field=score min=1", 2, "has a field 'score'"),
        ("where field=m min=1", 1, "a.jsonl, line 1: the field 'm' holds an object"),
        ("exclude field=m.n ids=gone.txt", 2, "There is no file"),
    ],
)
def test_a_wrong_call_is_refused(cli, call, code, message):
    write_jsonl("in/a.jsonl", [{"text": "a", "m": {"n": 1}}])
    assert message in cli(*RUN, "--step", call, code=code).err


def test_a_manifest_cannot_make_verify_open_a_file(tmp_path):
    with pytest.raises(UsageError, match="ids is required"):
        built_in_step(StepCall("exclude", {"ids": str(write(tmp_path / "private.txt", "a"))}, ""))


def test_exclude_matches_whole_ids_of_any_type(cli):
    write("ids.txt", f'ann\n12\n007\n{2**63 + 1}\n"Lee, ""Jo"""\nzoë\n')
    listed = ["ann", " ann ", ["bo", "ann"], 12, 12.0, "12", "007", 2**63 + 1, 'Lee, "Jo"', "zoe\u0308"]
    others = ["Ann", "anna", 7, 120, 2**63, ["bo"], None, ..., ""]
    assert kept(cli, listed + others, "exclude field=f ids=ids.txt keep_missing=true") == (
        others,
        {"exclude:f": len(listed)},
    )


def test_exclude_matches_whole_numbers_in_a_decimal_column(cli):
    ids = pa.array([Decimal(7), Decimal(70), Decimal("7.5"), Decimal(700)], pa.decimal128(38, 10))
    pq.write_table(pa.table({"text": list("abcd"), "id": ids}), write("in/a.parquet", ""))
    write("ids.txt", "7\n700\n")
    cli(*RUN, "--step", "exclude ids=ids.txt")
    assert texts_in("out") == ["b", "c"]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_exclude_rejects_a_long_id_that_has_become_a_float(cli, name):
    rounded = float(12345678901234567)
    pq.write_table(pa.table({"text": ["a"], "id": [rounded]}), write("a.parquet", ""))
    write("a.csv", f"text,id\na,{rounded}\n")
    write("a.jsonl", json.dumps({"text": "a", "id": rounded}))
    step = f"exclude ids={write('ids.txt', '12345678901234567')} keep_missing=true"
    said = cli("run", "--input", name, "--step", step, "--output", "out", code=1).err
    assert "floating-point number as its id" in said and "12345" not in said


def test_exclude_matches_a_shorter_id_that_has_become_a_float(cli):
    pq.write_table(pa.table({"text": ["a", "b"], "id": [123456789012345.0, 7.0]}), write("in/a.parquet", ""))
    cli(*RUN, "--step", f"exclude ids={write('ids.txt', '123456789012345')}")
    assert texts_in("out") == ["b"]


def test_addresses_and_uuids_match_in_any_case_and_addresses_under_any_name(cli):
    write("ids.txt", "Jo@Corp.com\nAl Lee <al@corp.com>\n123E4567-E89B-12D3-A456-426614174000\n")
    listed = ["jo@corp.com", "AL@CORP.COM", "mailto:jo@corp.com", "Bo <bo@corp.com>, 'Jo' <JO@corp.com>"]
    listed += ["123e4567-e89b-12d3-a456-426614174000"]
    others = ["mojo@corp.com", "jo@corp.com.au", "Jo <bo@corp.com>"]
    assert kept(cli, listed + others, "exclude field=f ids=ids.txt") == (others, {"exclude:f": len(listed)})


@pytest.mark.parametrize("doubtful", [{"ID": "jo@corp.com"}, {"id": None}, {"id": " "}, {}])
def test_a_record_with_no_id_is_rejected_and_no_file_keeps_a_listed_id(cli, doubtful):
    write("ids.txt", "jo@corp.com\n")
    write_jsonl("in/a.jsonl", [{"text": "kept", "id": "al"}, {"text": "by jo@corp.com"} | doubtful])
    run = (*RUN, "--step", "exclude ids=ids.txt")
    message = cli(*run, code=1).err
    assert "a.jsonl, line 2: the record has no value in the field 'id'" in message and "corp" not in message
    assert not [name for name, content in contents_of("out").items() if b"corp.com" in content]
    assert cli(*run, "--max-rejects", 1).json["counts"]["rejected"] == {"missing_field": 1}
    assert texts_in("out") == ["kept"]
    assert not [name for name, content in contents_of("out").items() if b"corp.com" in content]


def contents_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("runner", [(), AS_CLUSTER])
def test_the_file_of_ids_may_change_and_stays_out_of_the_dataset(cli, runner, tmp_path):
    write_jsonl("in/a.jsonl", [{"text": str(n), "id": f"person-{n}"} for n in range(4)])
    run = (*RUN, "--step", "exclude ids=ids.txt", *runner)
    write("ids.txt", "person-1\n")
    cli(*run)
    write("ids.txt", "person-1\nperson-2\n")
    cli(*run)
    assert texts_in("out") == ["0", "3"] and manifest_of("out")["counts"]["dropped"] == {"exclude:id": 2}
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"person-" in path.read_bytes()]


@pytest.mark.parametrize(
    "content",
    [
        "a1\nzoë",
        "\ufeffa1\r\nzoë\r\n\r\n",
        "a1\rzoë\r",
        "a1\r\nzoë\r\n".encode("utf-16"),
        " a1\xa0\n\n\tzoë \n",
        '"a1"\n="zoë"\n',
        "'a1',\n'zoë',\n",
        "a1;;\n;;\nzoë;;\n",
        "# Asked for in May, by post\na1\nzoë\n",
        "author\na1\nzoë\n",
        "a1\n# From the table why,author\nzoë\n",
        'when,Author,why\n1,a1,"moved, twice"\n2,zoë,"two\nlines"\n,,\n',
        'Removals\n\n"author";"why"\n"a1";x, y\nzoë\n',
        "sep=;\nwhy;author\nx; a1\ny;zoë\n",
        "\tauthor\n0\ta1\n1\tzoë\n",
        "# The columns: why,author\nauthor,why\na1,x\nzoë,y\n",
        "why; in words,author\nx,a1\n# Since May\ny,zoë\n",
        "why,meta.author\r\nx,a1\r\ny,zoë\r\n".encode("utf-16"),
    ],
)
def test_a_file_of_ids_is_read_as_people_save_it(tmp_path, content):
    assert [each for _, each in ids_in(write(tmp_path / "f", content).read_bytes(), "meta.author", "f")] == [
        "a1",
        "zoë",
    ]


@pytest.mark.parametrize("form", ["{}", "id,why\n{},x", 'why;id\r\nx;="{}"'])
@pytest.mark.parametrize("listed", ["007", "1e5", "1.50", "NA", "true", "#7"])
def test_an_id_that_looks_like_something_else_stays_as_it_is_spelt(form, listed):
    assert ids_in(form.format(listed).encode(), "id", "f") == [(form.count("\n") + 1, listed)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nzoë\n".encode("cp1252"), "f, line 2: not valid UTF-8"),
        ("a\nb\n".encode("utf-16-le"), "not plain text"),
        (gzip.compress(b"a\n", mtime=0), "not plain text"),
        ("a, b, c\n", "line 1: is this one id, or several cells"),
        ("jo@corp.com al@corp.com\n", "line 1: is this one id, or several"),
        ("- jo@corp.com\n", "line 1: this looks like YAML"),
        ("id\n* jo@corp.com\n", "line 2: this looks like YAML"),
        ("ids:\n  - jo@corp.com\n", "line 1: this looks like YAML"),
        ("1. jo@corp.com\n", "line 1: this looks like YAML"),
        ("user,why\na,moved\n", "a header that names id"),
        ("a\nb  # in May\n", "line 2"),
        ("", "is empty"),
        ("id,why\n,moved\n", "its column id is empty"),
        ('["a", "b"]', "is JSON"),
        ('{"id": "a"}\n', "is JSON"),
        ("1\n1.23457E+18\n", "line 2: a spreadsheet has rewritten"),
        ('id,why\n"a,x\nb,y\n', "Mend the quotes"),
        ("id,why\nLee, Jo,x\n", "line 2: it has more cells"),
        ("why,id\nmoved,a\njo@corp.com\n", "line 3: the row ends before the column id"),
        ("jo@corp.com\nid,why\na,moved\n", "line 1: is this an id, or the table's title"),
        ("bob\nid,why\na,moved\n", "line 1: is this an id, or the table's title"),
        ("jo@corp.com,moved\nid,why\na,moved\n", "line 1: is this one id, or several"),
    ],
)
def test_a_file_that_could_leave_an_id_unmatched_is_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message) as refusal:
        ids_in(write(tmp_path / "f", content).read_bytes(), "id", "f")
    assert "corp" not in str(refusal.value)
