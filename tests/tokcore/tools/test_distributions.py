"""The distributions of stored fields, and the records near a threshold."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.exporting import make_of_records
from tests.support import write_jsonl
from tokcore.core.schema import Field, Schema
from tokcore.tools.distributions import FieldSample

HOSTILE = "<script>\x1b[31m"
RECORDS = [
    {"text": f"text {n} {HOSTILE} jo@corp.com", "q": n / 100, "meta": {"lang": ["en", "en", HOSTILE, None][n % 4]}}
    for n in random.Random(0).sample(range(100), 100)
]
KEPT = ("--keep-field", "q", "meta")


def sides(near):
    return [[round(100 * each["value"]) for each in near[side]] for side in ("below", "above")]


@pytest.mark.parametrize("tokenizer", ["bytes", "none"])
def test_inspect_preview_and_the_report_show_the_same_fields(cli, tokenizer):
    make_of_records(cli, "a", RECORDS, *KEPT, "--tokenizer", tokenizer)
    calls = [("inspect", "a", "--html", "a.html"), ("preview", "--input", "a.jsonl", *KEPT, "--tokenizer", tokenizer)]
    inspected, previewed = (cli(*call, "--near", "q=0.5", "--json").json["fields"] for call in calls)
    assert inspected == previewed
    score, language = inspected["distributions"]
    assert score["percentiles"] == {"min": 0, "p10": 0.09, "p50": 0.49, "p90": 0.89, "max": 0.99}
    assert score["bars"] == [{"label": f"from {n / 10:g}", "records": 10} for n in range(10)]
    assert (language["field"], language["missing"]) == ("meta.lang", 25)
    assert language["bars"] == [{"label": "en", "records": 50}, {"label": HOSTILE, "records": 25}]
    (near,) = inspected["near"]
    assert sides(near) == [[47, 48, 49], [50, 51, 52]]
    assert all(RECORDS[each["line"] - 1]["text"] == each["text"] for each in near["below"])
    page = Path("a.html").read_text()
    for shown in (page, *(cli(*call, "--near", "q=0.5").out for call in calls)):
        assert "text 49 " in shown and "25 with no value" in shown and "\x1b" not in shown
    assert "<script" not in page
    for call in calls:
        assert "Did you mean meta.lang?" in cli(*call, "--near", "meta.lng=1", code=2).err
        assert "holds no numbers" in cli(*call, "--near", "meta.lang=1", code=2).err


def test_the_thresholds_of_a_job_and_of_an_export_are_shown_unasked(cli):
    job = (*KEPT, "--step", "where field=q min=0.2", "--step", "mask_pii")
    make_of_records(cli, "a", RECORDS, *job)
    assert sides(cli("inspect", "a", "--json").json["fields"]["near"][0]) == [[], [20, 21, 22]]
    previewed = cli("preview", "--input", "a.jsonl", *job, "--json")
    (near,) = previewed.json["fields"]["near"]
    assert sides(near) == [[17, 18, 19], [20, 21, 22]] and near["below"][0]["dropped"] == "where:q"
    assert "email@example.com" in near["below"][0]["text"] and "jo@corp.com" not in previewed.out
    cli("export", "a", "--top", "q=25%", "--output", "out")
    assert sides(cli("inspect", "out", "--json").json["fields"]["near"][-1]) == [[77, 78, 79], [80, 81, 82]]
    Path("a").rename("gone")
    assert sides(cli("inspect", "out", "--json").json["fields"]["near"][-1]) == [[], [80, 81, 82]]


def test_a_large_split_is_sampled_from_all_over(cli, monkeypatch):
    write_jsonl("a.jsonl", [{"text": "x", "n": n} for n in range(1000)])
    cli("run", "--input", "a.jsonl", "--keep-field", "n", "--output", "a")
    monkeypatch.setattr("tokcore.tools.distributions._RUNS", 20)
    monkeypatch.setattr("tokcore.tools.distributions._RUN_RECORDS", 5)
    fields = cli("inspect", "a", "--json").json["fields"]
    assert fields["sampled"] == 100 and [each["records"] for each in fields["distributions"][0]["bars"]] == [100] * 10


@pytest.mark.parametrize(
    "numbers",
    [
        np.arange(20) * 5e-324,
        np.linspace(-1, 1, 30) * 1.7e308,
        1e15 + np.arange(40),
        1 + np.arange(12) * 2e-16,
        np.append(np.zeros(5000), np.arange(1, 20) / 7),
    ],
)
def test_any_numbers_make_a_few_bins_that_hold_them_all(numbers):
    sample = FieldSample(Schema(fields=(Field("x", "float"),)))
    sample.add(pa.record_batch({"x": numbers}), 1)
    (found,) = sample.distributions()
    assert 0 < len(found.bars) <= 12 and sum(each.records for each in found.bars) == len(numbers)
    assert len({each.label for each in found.bars}) == len(found.bars)
