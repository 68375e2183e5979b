"""The fields that users' steps and the step `language` add."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tokcore
import tokcore_beam
from tests.datasets import plain
from tests.support import AS_CLUSTER, files_in, manifest_of, sentences, texts_in, write, write_jsonl, write_lines
from tests.tokcore.steps.test_language import TEXTS

RUN = ("run", "--input", "in", "--output", "out", "--json")
SECRET, MASK = "skipper@harbour.org", "email@example.com"
STEPS = f'''
import functools, json, re, time
import numpy as np, pyarrow.compute as pc, tokcore

def measure(text):
    words = text.split()
    return {{"words": np.int32(len(words)), "share": np.float32(0.5) if "the" in words else 1, "first": words[:2]}}

def measure_list(texts: list[str]):
    assert len(texts) <= 7
    return [measure(text) for text in texts]

def measure_columns(texts: list[str]):
    found = [measure(text) for text in texts]
    return {{"words": np.array([each["words"] for each in found]), "share": [each["share"] for each in found],
            "first": [each["first"] for each in found]}}

def measure_block(block: tokcore.Block):
    for name, values in measure_columns(block.texts.to_pylist()).items():
        block = block.with_field(name, values)
    return block

def parsed(text):
    return json.loads(text)

def on_workers(text):
    return {{"n": len(open("only-on-workers").read())}}

def odd(text, kind):
    return dict(set={{"a": {{1}}}}, name={{"{SECRET}": 1}}, taken={{"input_ids": 1}}, drop={{"drop": True}})[kind]

def short(texts: list[str]):
    return [True]

def unmarked(texts):
    return {{"n": [len(text) for text in texts]}}

@functools.cache
def model():
    open("loads", "a").write("x")
    time.sleep(0.05)

def modelled(texts: list[str]):
    model()
    return {{"n": [2] * len(texts)}}

def scrub(text):
    return re.sub(r"\\w+@\\w+\\.org", "{MASK}", text)

def scrub_and_list(text):
    return {{"text": scrub(text), "found": re.findall(r"\\w+@\\w+\\.org", text), "before": text}}

def no_codes(text):
    return re.sub(r"\\b(en|de)\\b", "?", text)

def copy(text, author):
    return {{"found": [author], "before": text}}
'''


@pytest.fixture(autouse=True)
def step_file(cli):
    write("s.py", STEPS)


def types_of(dataset):
    return {each["name"]: each["type"] for each in manifest_of(dataset)["schema"].get("fields", [])}


def fields_of(dataset):
    return [{name: each[name] for name in types_of(dataset)} for each in plain(tokcore.open_dataset(dataset))]


@pytest.mark.parametrize("step", ["measure", "measure_list batch_size=7", "measure_columns", "measure_block"])
def test_every_kind_of_step_stores_the_same_typed_fields(cli, small_units, step):
    texts = sentences(300)
    write_lines("in/a.txt", texts)
    job = ("--step", f"s.py:{step}", "--step", "where field=words min=2")
    cli(*RUN, *job, "--workers", 2)
    words = [each for each in map(str.split, texts) if len(each) >= 2]
    assert fields_of("out") == [{"words": len(w), "share": 0.5 if "the" in w else 1, "first": w[:2]} for w in words]
    assert types_of("out") == {"words": "int", "share": "float", "first": '["string"]'}
    assert cli("verify", "out", "--sample", 20, *job, "--json").json["sampled"] == 20


@pytest.mark.slow
def test_the_schema_is_that_of_the_first_night_on_any_runner(cli, small_units):
    job = ("run", "--input", "in", "--step", "s.py:parsed", "--format", "parquet", "--json", "--output")
    write_lines("in/b.txt", ['{"p": 1, "n": 7, "tag": "x"}', "true"] * 150)
    cli(*job, "out")
    cli(*job, "cluster", *AS_CLUSTER)
    assert files_in("out", "train/*") == files_in("cluster", "train/*")
    write_lines("in/a.txt", ['{"n": 2.0, "p": 0.5}', '{"p": NaN}'])
    assert cli(*job, "out").json["units"]["processed"] == 1
    assert types_of("out") == {"p": "float", "n": "int", "tag": "string"}
    first = pq.read_table("out/train").select(["p", "n", "tag"]).to_pylist()[:4]
    assert [tuple(each.values()) for each in first] == [(0.5, 2, None), (None,) * 3, (1, 7, "x"), (None,) * 3]


@pytest.mark.parametrize(
    ("late", "said"),
    [
        ('{"n": "7"}', "gave string for the field 'n', whose type is int"),
        ('{"n": true}', "gave bool for the field 'n', whose type is int"),
        ('{"n": [1]}', "gave list for the field 'n'"),
        ('{"n": 0.5}', "gave float for the field 'n', whose type is int. Give the step adds=n:float"),
        ('{"tags": ["a"]}', "added the field 'tags', which it did not add to the first records"),
    ],
)
@pytest.mark.slow
def test_a_late_surprise_names_its_record_and_the_cure_works(cli, late, said):
    write_lines("in/a.txt", ['{"n": 7}'] * 200 + [late])
    error = cli(*RUN, "--step", "s.py:parsed", code=1).err
    assert f"a.txt, line 201: the step s.py:parsed {said}" in error
    assert not Path("out/manifest.json").exists()
    if "adds=" in error:
        cli(*RUN, "--step", "s.py:parsed " + error[error.index("adds=") :].partition(", ")[0])
        assert fields_of("out")[-1] in ({"n": 0.5}, {"n": None, "tags": ["a"]})


def test_a_dict_can_replace_the_text_or_drop_the_record(cli):
    write_lines("in/a.txt", ['{"text": "new", "n": 5}', '{"keep": false, "n": 6}', '{"text": null}', '"plain"', "null"])
    assert cli(*RUN, "--step", "s.py:parsed").json["counts"]["dropped"] == {"parsed": 3}
    assert (texts_in("out"), fields_of("out")) == (["new", "plain"], [{"n": 5}, {"n": None}])


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("odd kind=set", "gave set for the field 'a'"),
        ("odd kind=name", "a key that cannot name a field"),
        ("odd kind=taken", "'input_ids', which the records have already"),
        ("odd kind=drop", "'keep' the value False"),
        ("short", "line 2: the step s.py:short returned 1 results for a batch of 2"),
        ("unmarked", "annotate its first parameter as list[str]"),
        ("measure adds=words:number", "The types are int, float"),
        ("measure adds=words:int", "'share', which is not in its option adds"),
        ("measure_list batch_size=0", "cannot take batch_size=0"),
    ],
)
def test_a_wrong_result_is_refused_with_its_cure(cli, step, said):
    write_lines("in/a.txt", ["a b", "c"])
    done = cli(*RUN, "--step", f"s.py:{step}", code=None)
    assert done.code and said in done.err and SECRET not in done.err


@pytest.mark.slow
def test_a_step_that_works_only_on_a_clusters_workers_declares_its_fields(cli, monkeypatch):
    from tokcore_beam.runners.cluster import ClusterRunner

    def on_workers(runner, work, execute=ClusterRunner.execute):
        write("only-on-workers", "abc")
        return execute(runner, work)

    monkeypatch.setattr(ClusterRunner, "execute", on_workers)
    write("in/a.txt", "x")
    assert "Give the step adds=n:int" in cli(*RUN, "--step", "s.py:on_workers", *AS_CLUSTER, code=1).err
    Path("only-on-workers").unlink()
    cli(*RUN, "--step", "s.py:on_workers adds=n:int", *AS_CLUSTER)
    assert fields_of("out") == [{"n": 3}]


def test_threads_load_a_cached_model_once(cli, small_units):
    write_lines("in/a.txt", sentences(600))
    cli(*RUN, "--step", "s.py:modelled adds=n:int", "--workers", 2)
    assert Path("loads").read_text() == "x"


def test_a_function_from_python_adds_fields(cli):
    write_lines("in/a.txt", ["a", "bcd"])
    tokcore_beam.run(input="in", output="out", tokenizer="bytes", steps=[lambda text: {"size": len(text)}])
    assert fields_of("out") == [{"size": 1}, {"size": 3}]


@pytest.mark.parametrize(
    "steps",
    [
        ["s.py:scrub_and_list"],
        ["s.py:copy fields=author", "mask_pii"],
        ["mask_pii", "s.py:copy fields=author"],
        ["s.py:scrub", "s.py:copy fields=author"],
    ],
)
def test_what_a_step_masks_is_in_no_added_field(cli, steps):
    write_jsonl("in/a.jsonl", [{"text": f"Write to {SECRET}.", "author": SECRET}])
    cli(*RUN, *(f"--step={each}" for each in steps))
    assert fields_of("out") == [{"found": [MASK], "before": f"Write to {MASK}."}]


def test_language_stores_what_it_finds_and_drops_only_when_asked(cli):
    write_lines("in/a.txt", [*TEXTS.values(), "12 34"])
    cli(*RUN, "--step", "language", "--step", "s.py:no_codes")
    *known, unknown = fields_of("out")
    assert [each["language"] for each in known] == list(TEXTS)
    assert all(0.9 < each["language_score"] <= 1 for each in known)
    assert unknown == {"language": None, "language_score": None}


def test_language_hides_no_input_field_that_the_job_uses(cli):
    records = [{"text": TEXTS["en"], "language": "English", "language_score": score} for score in (0.1, 0.95)]
    write_jsonl("in/a.jsonl", records)
    cli(*RUN, "--step", "language keep=en", "--keep-field", "language")
    assert [(each["language"], each["language_2"]) for each in fields_of("out")] == [("English", "en")] * 2
    assert tokcore.verify("out", sample=2).sampled == 2
    job = ("--step", "language keep=en", "--step", "where field=language_score min=0.9", "--overwrite")
    assert cli(*RUN, *job).json["counts"]["dropped"] == {"where:language_score": 1}
    assert "clashes with" in cli(*RUN, "--step", "language", "--keep-field", "language", "--overwrite", code=2).err
