"""--where and --top."""

import math
import random
import re
import shlex
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.exporting import drops_of, make_of_records, shrink
from tests.support import AS_CLUSTER, files_in, manifest_of, texts_in, write, write_jsonl


def scored(name, values):
    return [{"text": f"{name} {number}", "id": number, "q": value} for number, value in enumerate(values)]


def values_in(dataset, split="train", name="q"):
    return [each[name] for each in tokcore.open_dataset(dataset, split)]


@pytest.mark.parametrize("tokenizer", [pytest.param("bytes", marks=pytest.mark.slow), "none"])
def test_where_gives_the_verdicts_and_reasons_of_the_step(cli, monkeypatch, tokenizer):
    rng = random.Random(0)
    records = [
        {"text": f"text {n}", "id": n, "meta": {"q": rng.choice([0.1, 0.5, 2, None])}}
        | {"tags": rng.sample(["a", "b", "c"], rng.randrange(3)), "p": rng.choice([0.3, 0.7, 0.2, math.nan])}
        for n in range(200)
    ]
    conditions = [
        "field=meta.q min=0.5 max=1",
        "field=tags equals=a,b not_equals=c keep_missing=true",
        "field=p max=0.3",
    ]
    kept = ("--keep-field", "id", "meta", "tags", "p", "--tokenizer", tokenizer)
    make_of_records(cli, "all", records, *kept)
    make_of_records(cli, "step", records, *kept, *(f"--step=where {each}" for each in conditions))
    shrink(monkeypatch)
    cli("export", "all", *(f"--where={each}" for each in conditions), "--output", "out")
    expected = [r["id"] for r in records if r["meta"]["q"] == 0.5 and "c" not in r["tags"] and r["p"] <= 0.3]
    assert values_in("out", name="id") == values_in("step", name="id") == expected
    dropped = manifest_of("out")["counts"]["dropped"]
    assert dropped == manifest_of("step")["counts"]["dropped"] and "where:p:missing" in dropped
    assert {each["evidence"] for each in drops_of(cli, "out", "where:meta.q")} == {"has meta.q 0.1", "has meta.q 2"}
    cli("verify", "out")


@pytest.mark.slow
def test_top_is_exact_for_each_source_on_any_runner_and_can_be_frozen(cli, monkeypatch):
    rng = random.Random(1)
    values = {"web": [rng.gauss(0, 1) for _ in range(700)] + [None, math.nan] * 5, "wiki": rng.choices(range(5), k=400)}
    for name, own in values.items():
        make_of_records(cli, name, scored(name, own), "--keep-field", "q", "--split", "val=0.2")
    job = ("export", "web", "wiki", "--top", "q=30%", "--output")
    done = cli(*job, "whole", "--workers", 1)
    shrink(monkeypatch, most_pieces=7)
    cli(*job, "out", *AS_CLUSTER)
    assert files_in("out", "*/*.bin") == files_in("whole", "*/*.bin") and not done.err
    manifest = manifest_of("out")
    for name, figures in zip(values, manifest["export"]["sources"], strict=True):
        train, val = (
            {t: q for t, q in zip(texts_in(name, s), values_in(name, s), strict=True) if q is not None}
            for s in ("train", "val")
        )
        best = sorted(train.values(), reverse=True)[: math.ceil(len(train) * 3 / 10)]
        assert sorted((train[text] for text in texts_in("out") if text in train), reverse=True) == best
        assert [text for text in texts_in("out", "val") if text in val] == [t for t, q in val.items() if q >= best[-1]]
        assert figures["top"] == {
            "threshold": best[-1],
            "ranked": len(train),
            "kept": len(best),
            "cuts_ties": name == "wiki",
        }
        frozen = shlex.split(re.search(f"{name}: .*; (--where .*) freezes", done.out)[1])
        cli("export", name, *frozen, "--output", f"{name}-frozen")
        assert texts_in(f"{name}-frozen") == [text for text, q in train.items() if q >= best[-1]]
    assert manifest["counts"]["dropped"]["top:q:missing"] == 10
    assert cli(*job, "out", "--json").json["up_to_date"]


@pytest.mark.parametrize(("share", "count"), [("100%", 300), ("0.1%", 1), ("0.5", 150), ("99.5%", 299)])
@pytest.mark.slow
def test_ties_are_cut_evenly_all_over_a_source(cli, monkeypatch, share, count):
    make_of_records(cli, "a", scored("a", [7] * 300), "--keep-field", "q", "id")
    shrink(monkeypatch)
    cli("export", "a", "--top", f"q={share}", "--output", "out")
    ids = values_in("out", name="id")
    assert len(ids) == count and abs(sum(each < 150 for each in ids) - count / 2) <= 3


def test_top_ranks_what_where_has_left_and_a_csv_files_numbers(cli):
    write("a.csv", "text,q,lang\na,10,en\nb,9,en\nc,11,de\nd,NA,en\ne,,en\nf,2,en\ng,1,en\n")
    cli("run", "--input", "a.csv", "--keep-field", "q", "lang", "--output", "a")
    where = {"field": "lang", "equals": ["en"]}
    result = tokcore_beam.export(datasets=["a"], output="out", where=where, top={"q": "50%"}, pack=8, no_eos=True)
    assert result.sources[0]["top"]["threshold"] == 9
    assert result.counts.dropped == {"where:lang": 1, "top:q": 2, "top:q:missing": 1, "top:q:not_a_number": 1}


@pytest.mark.parametrize(
    "cut", [("--where", "field=q min=0.5"), ("--top", "q=50%"), ("--weights-by", "q", "--weights", "0.9=1")]
)
@pytest.mark.parametrize("cleaning", ["--dedup", pytest.param("--near-dedup", marks=pytest.mark.slow)])
def test_a_document_that_is_cut_does_not_knock_out_its_copy(cli, cut, cleaning):
    make_of_records(
        cli, "a", [{"text": "one two three four five six", "q": q} for q in (0.1, 0.2, 0.9, 0.8)], "--keep-field", "q"
    )
    cli("export", "a", *cut, cleaning, "--output", "out")
    assert values_in("out") == [0.9]


@pytest.mark.slow
def test_where_can_be_appended_to_and_top_cannot(cli):
    run = ("run", "--input", "in", "--keep-field", "q", "--output", "a")
    write_jsonl("in/1.jsonl", [{"text": "cut at first", "q": 0.1}, {"text": "kept", "q": 0.9}])
    cli(*run)
    jobs = [
        ("export", "a", "--where", "field=q min=0.5", "--dedup", "--output", "out"),
        ("export", "a", "--top", "q=50%", "--output", "top"),
    ]
    for job in jobs:
        cli(*job)
    write_jsonl(
        "in/2.jsonl", [{"text": text, "q": q} for text, q in (("cut at first", 0.8), ("kept", 0.8), ("low", 0.2))]
    )
    cli(*run)
    cli(*jobs[0], "--append")
    assert texts_in("out") == ["kept", "cut at first"]
    assert manifest_of("out")["counts"]["dropped"] == {"duplicate": 1, "where:q": 2}
    assert "would move the threshold of --top" in cli(*jobs[1], "--append", code=1).err


def test_a_field_that_does_not_fit_is_refused_before_any_work(cli):
    record = {"text": "x", "quality": 0.5, "lang": "en", "ok": True, "meta": {"a": 1}, "marks": [1]}
    make_of_records(cli, "a", [record], "--keep-field", *list(record)[1:])
    for options, said in [
        (
            ("--where", "field=qualty min=1"),
            "does not have. Did you mean quality? Its fields are quality (float), lang",
        ),
        (("--where", "field=meta.b min=1"), "needs the field 'meta.b'"),
        (("--where", "field=lang min=1"), "needs a number, but 'lang' is string"),
        (("--where", "field=quality equals=high"), "needs a field that can be 'high'"),
        (("--where", "field=ok equals=1"), "needs a field that can be '1'"),
        (("--where", "field=meta equals=1"), "needs a field with one value"),
        (("--where", "field=quality"), "Give a condition"),
        (("--where", "quality>0.5"), "is no key=value"),
        (("--top", "lang=5%"), "needs a number"),
        (("--top", "ok=5%"), "needs a number"),
        (("--top", "marks=5%"), "needs a field with one value"),
        *(
            (("--top", each), "--top cannot be")
            for each in ("quality=30", "quality=1", "quality=0%", "30%", "a=1%,b=2%")
        ),
        (("--weights-by", "quality", "--weights", "en=1"), "needs a field that can be 'en'"),
    ]:
        assert said in cli("export", "a", *options, "--output", "out", code=2).err
        assert not Path("out").exists()
