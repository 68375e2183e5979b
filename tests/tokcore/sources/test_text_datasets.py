"""A dataset of text as --input. A run straight from the first files is the model."""

import json
import shutil
from pathlib import Path

import pytest

import tokcore
from tests.paging import lower_limits, shrink_units
from tests.support import AS_CLUSTER, files_in, manifest_of, sentences, texts_in, write, write_jsonl, write_lines
from tokcore.core.units import UnitSizes
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, plan_units, read_unit

TEXT = ("--tokenizer", "none")


def origins_in(cli, dataset, split="train"):
    """Each record's text, with the file and the line that inspect gives for it."""
    count = len(tokcore.open_dataset(dataset, split))
    records = [cli("inspect", dataset, "--split", split, "--record", n, "--json").json["record"] for n in range(count)]
    return {each["text"]: (str(Path(each["source"]).relative_to(Path.cwd())), each["line"]) for each in records}


def as_lists(dataset, split):
    return [each | {"input_ids": each["input_ids"].tolist()} for each in tokcore.open_dataset(dataset, split)]


@pytest.mark.parametrize("format", ["parquet", pytest.param("jsonl.zst", marks=pytest.mark.slow)])
def test_text_and_then_tokens_equals_one_direct_run(cli, monkeypatch, format):
    shrink_units(monkeypatch)
    records = [
        {
            "body": f"{text} a@example.org\r\n",
            "p": n / 2 if n > 5 else None,
            "odd": [n] if n % 2 else f"{n}",
            "c": n % 3,
        }
        for n, text in enumerate(sentences(120))
    ]
    fields = ["--text-field", "body", "--keep-field", "p", "odd", "--split", "val=0.2"]
    cleaning = ["--input", write_jsonl("in.jsonl", records), *fields, "--step", "mask_pii", "--min-words", 5]
    cli("run", *cleaning, "--label-field", "c", "--output", "direct")
    cli("run", *cleaning, "--label-field", "c", *TEXT, "--format", format, "--output", "text")
    size = max(each["bytes"] for each in manifest_of("text")["shards"]) - 1
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(size, size))
    job = ["--input", "text", *fields, "--label-field", "label"]
    units = cli("run", *job, "--output", "out", "--json").json["units"]

    assert units["processed"] > len(manifest_of("text")["shards"]) > 2
    assert manifest_of("out")["schema"] == manifest_of("direct")["schema"]
    for split in ("train", "val"):
        assert as_lists("out", split) == as_lists("direct", split) != []
    last = len(tokcore.open_dataset("out")) - 1
    ours, theirs = (cli("inspect", each, "--record", last, "--json").json["record"] for each in ("out", "direct"))
    assert (ours["source"], ours["line"]) == (theirs["source"], theirs["line"])
    assert tokcore.verify("out", sample=20).status == "verified"
    preview = cli("preview", *job, "--json").json
    assert preview["splits"] == {name: len(tokcore.open_dataset("out", name)) for name in ("train", "val")}


def test_records_are_traced_to_their_first_files_through_exports_drops_and_rejects(cli):
    write_jsonl("a/in.jsonl", [{"text": "a one", "q": 1, "c": 0}, "", {"text": "a low", "q": 0, "c": 0}, "a two"])
    write_jsonl("b/in.jsonl", ["", {"text": "b one", "q": 1, "c": 1}])
    write_jsonl("c/in.jsonl", [{"text": "c one", "q": 2, "c": 1}, {"text": "a one", "q": 1, "c": 0}])
    for name in "ab":
        cli("run", "--input", name, *TEXT, "--keep-field", "q", "c", "--output", f"text-{name}")
    cli("export", "text-a", "--shuffle", 1, "--format", "jsonl", "--output", "shuffled")
    job = [
        "--input",
        "shuffled",
        "text-b",
        "c",
        "--label-field",
        "c",
        "--step",
        "where field=q min=1",
        "--output",
        "out",
    ]
    assert "in.jsonl, line 4: the label" in cli("run", *job, code=1).err
    log = cli("run", *job, "--max-rejects", 1, "--json").json["rejected_log"]

    assert [(each["file"], each["line"]) for each in map(json.loads, Path(log).read_text().splitlines())] == [
        (str(Path("a/in.jsonl").absolute()), 4)
    ]
    (drop,) = cli("inspect", "out", "--dropped", "--json").json["dropped"]
    assert (drop["source"], drop["line"], drop["text"]) == (str(Path("a/in.jsonl").absolute()), 3, "a low")
    examples = cli("preview", *job, "--json").json["examples"]
    assert {(each["source"], each["line"]) for each in examples} == {(drop["source"], 3), (drop["source"], 4)}
    for name in ("text-a", "text-b", "shuffled"):
        shutil.rmtree(name)
    cli("export", "out", "--dedup", "--output", "unique")
    expected = {"a one": ("a/in.jsonl", 1), "b one": ("b/in.jsonl", 2), "c one": ("c/in.jsonl", 1)}
    assert origins_in(cli, "unique") == expected
    assert origins_in(cli, "out") == expected | {"a one": ("c/in.jsonl", 2)}
    assert [each["records"] for each in manifest_of("unique")["inputs"]] == [1, 1, 1]
    assert tokcore.verify("out") and tokcore.verify("unique")


@pytest.mark.slow
def test_a_night_costs_only_the_new_shards_and_a_version_can_be_named(cli, monkeypatch):
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=2, entries=2)

    def night(dataset="text", output="out"):
        cli("run", "--input", "in", *TEXT, "--output", "text")
        units = cli("run", "--input", dataset, "--output", output, "--json").json["units"]
        return units["processed"], units["reused"]

    write_lines("in/a.txt", ["a1", "a2"])
    write_lines("in/b.txt", ["b1"])
    assert night() == (2, 0)
    write_lines("in/b.txt", ["b2"])
    write_lines("in/c.txt", ["c1"])
    assert night() == (2, 1)
    assert texts_in("out") == ["a1", "a2", "b2", "c1"]
    assert origins_in(cli, "out")["c1"] == ("in/c.txt", 1)
    assert night("text@1", "old") == (2, 0)
    assert texts_in("old") == ["a1", "a2", "b1"]
    assert tokcore.verify("old", sample=3).status == "verified"
    write("text/train/stray.parquet", next(iter(files_in("text", "train/*").values())))
    assert cli("run", "--input", "text", "--output", "out", "--json").json["units"]["processed"] == 0


def test_a_planned_shard_is_read_though_a_new_version_has_replaced_it(cli):
    job = ["run", "--input", "in.txt", *TEXT, "--output", "text"]
    write_lines("in.txt", ["old"])
    cli(*job)
    (unit,) = plan_units(find_files(["text"]).files)
    write_lines("in.txt", ["new"])
    cli(*job)
    assert not Path(unit.files[0].path).exists()
    assert [text.as_py() for block in read_unit(unit, Reading(ReadOptions())) for text in block.texts] == ["old"]


def test_split_divides_only_what_is_not_split_yet(cli):
    first, second = sentences(60, 1), sentences(60, 2)
    write_lines("1.txt", first)
    write_lines("2.txt", second)
    cli("run", "--input", "1.txt", *TEXT, "--split", "val=0.2", "--output", "split")
    cli("run", "--input", "2.txt", *TEXT, "--output", "whole")
    cli("run", "--input", "2.txt", "--split", "test=0.5", "--output", "direct")
    cli("run", "--input", "split", "whole", "--split", "test=0.5", "--output", "out")
    kept = {name: [each["text"] for each in tokcore.open_dataset("split", name)] for name in ("train", "val")}
    assert texts_in("out", "val") == kept["val"] != []
    assert texts_in("out", "test") == texts_in("direct", "test")
    assert texts_in("out") == kept["train"] + texts_in("direct")
    assert "keeps its splits" in cli("run", "--input", "split", "--split", "val=0.5", "--output", "x", code=2).err


def test_what_cannot_be_read_is_refused_with_the_cure(cli):
    write_lines("in.txt", ["one two"])
    cli("run", "--input", "in.txt", *TEXT, "--format", "jsonl", "--output", "all/text")
    cli("run", "--input", "in.txt", "--output", "ids")
    for arguments, message in {
        "--input ids --output out": "--tokenizer none",
        "--input all/text --output all/text --overwrite": "which is an input",
        "--input all --output out": "an --input of its own",
        "--input all/text/**/*.jsonl --output out": "an --input of its own",
        "--input all/text@7 --output out": "no version 7",
        "--input all/text --text-field txet --output out": "no field 'txet'; it has text",
        "--input all/text --keep-field url --output out": "No input has a field 'url'; the first has text",
    }.items():
        refused = cli("run", *arguments.split(), code=None)
        assert refused.code and message in refused.err
    (shard,) = Path("all/text/train").iterdir()
    shard.write_bytes(shard.read_bytes().replace(b"one", b"two"))
    assert "is damaged" in cli("run", "--input", "all/text", "--output", "out", code=1).err
    assert not Path("out/manifest.json").exists()


def test_classes_keep_their_names(cli):
    source = write_jsonl("in.jsonl", [{"text": "a", "stars": 1}, {"text": "b", "stars": 2}])
    cli("run", "--input", source, *TEXT, "--label-field", "stars", "--label-names", "1,2", "--output", "text")
    for output, names, labels in (("same", [], [0, 1]), ("turned", ["--label-names", "2,1"], [1, 0])):
        cli("run", "--input", "text", "--label-field", "label", *names, "--output", output)
        assert [each["label"] for each in tokcore.open_dataset(output)] == labels
    assert manifest_of("same")["options"]["label_names"] == ["1", "2"]


@pytest.mark.slow
def test_other_commands_read_it_too(cli):
    cli("run", "--input", write_lines("in.txt", ["b a", "b"]), *TEXT, "--output", "text")
    assert cli("vocab", "--input", "text", "--size", 5, "--output", "words", "--json").json["words"] == 3
    cli("run", "--input", write_lines("web.txt", ["b a", "c"]), "--output", "web")
    cli("export", "web", "--decontaminate", "text", "--output", "out")
    assert texts_in("out") == ["c"]


@pytest.mark.slow
def test_it_is_read_from_a_bucket_on_a_clusters_path(cli, store):
    texts, url = sentences(200), f"{store.url}/text"
    job = ["--input", write_lines("in.txt", texts), "--split", "val=0.1"]
    cli("run", *job, "--output", "direct")
    cli("run", *job, *TEXT, "--format", "jsonl.gz", "--output", url)
    write_lines("in.txt", sentences(200, 1))
    cli("run", *job, *TEXT, "--format", "jsonl.gz", "--output", url)
    cli("run", "--input", f"{url}@1", "--output", f"{store.url}/out", *AS_CLUSTER)
    for split in ("train", "val"):
        assert texts_in(f"{store.url}/out", split) == texts_in("direct", split) != []
    assert "an --input of its own" in cli("run", "--input", store.url, "--output", "x", code=1).err
