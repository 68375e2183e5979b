"""Datasets of format version 2. What is expected of one comes from the same job with a manifest of one file."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest

import tokcore
from tests.paging import lower_limits, shrink_units
from tests.support import AS_CLUSTER, files_in, ids_in, manifest_of, sentences, texts_in, write, write_lines
from tokcore import storage
from tokcore_beam.cli.main import main

OPTIONS = ("--split", "val=0.2", "--min-words", 3, "--max-rejects", 9, "--json")
RUN = ("run", "--input", "in", "more", "--output", "out", "--tokenizer", "bytes", "--max-shrink", "100%", *OPTIONS)
LISTS = ("other_files", "drop_lists", "inputs", "shards")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """With drops, rejects, two inputs, and a file of several units. `plain` is in version 1, and `out` in 2."""
    home = tmp_path_factory.mktemp("made")
    for seed in range(5):
        path = write_lines(
            home / f"work/{'in' if seed < 4 else 'more'}/{seed}.txt", sentences(130 if seed == 2 else 12, seed)
        )
        path.write_bytes(path.read_bytes() + b"\xff\n" * (seed % 2 == 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home / "work")
        shrink_units(patch)
        assert main([*map(str, RUN), "--output", "plain"]) == 0
        lower_limits(patch, entries=2)
        assert main([*map(str, RUN)]) == 0
    return (home / "work").rename(home / "saved")


@pytest.fixture
def paged(cli, made, monkeypatch):
    """A unit's key has its file's path, so every test works on a copy in the same place."""
    shutil.rmtree(made.with_name("work"), ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(made, made.with_name("work")))
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, entries=2)


def entries_of(dataset, key):
    """As docs/format.md says to read them."""
    pages = manifest_of(dataset)["pages"][key]
    return [json.loads(line) for page in pages for line in Path(dataset, page["path"]).read_bytes().splitlines()]


def test_the_pages_hold_what_one_file_would(paged):
    one, root = manifest_of("plain"), manifest_of("out")
    assert (one["format_version"], root["format_version"]) == (1, 2)
    assert len(root["pages"]["shards"]) > 2
    for key in LISTS:
        assert key not in root
        assert entries_of("out", key) == one[key] != []
    same = one.keys() - {*LISTS, "format_version", "receipts"}
    assert {key: root[key] for key in same} == {key: one[key] for key in same}
    assert files_in("out", "_tokcore/rejected*") == files_in("plain", "_tokcore/rejected*") != {}


@pytest.mark.parametrize("runner", [(), AS_CLUSTER])
def test_as_many_shards_as_the_limit_are_not_paged(cli, paged, monkeypatch, runner):
    lower_limits(monkeypatch, shards=len(manifest_of("plain")["shards"]), entries=2)
    next(Path("out/train").glob("1*.bin")).unlink()
    assert cli(*RUN, *runner).json["units"]["processed"] == 1
    assert files_in("out") == files_in("plain")


def test_it_reads_and_shows_as_one_file_would(cli, paged):
    for split in ("train", "val"):
        wanted, dataset = ids_in("plain", split), pickle.loads(pickle.dumps(tokcore.open_dataset("out", split)))
        assert [dataset[number]["input_ids"].tolist() for number in range(len(dataset))[::-1]] == wanted[::-1]
        assert [ids.tolist() for batch in dataset.batches(25) for ids in batch["input_ids"]] == wanted
    for view in ((), ("--inputs",), ("--record", 20, "--split", "val"), ("--dropped",)):
        for form in ((), ("--json",)):
            one, two = (cli("inspect", name, *view, *form).out for name in ("plain", "out"))
            assert two == one.replace("plain", "out").replace('"format_version": 1', '"format_version": 2')
    assert f"train has {len(ids_in('plain'))} records" in cli("inspect", "out", "--record", 999, code=2).err
    for name in ("plain", "out"):
        cli("inspect", name, "--html", f"{name}.html")
    assert Path("out.html").read_text() == re.sub(r"\bplain\b", "out", Path("plain.html").read_text())
    assert cli("verify", "out", "--sample", 20, "--json").json["sampled"] == 20


def test_opening_reads_no_page_and_a_record_reads_one(paged, monkeypatch):
    read, read_bytes = [], storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda path, *part: read.append(path) or read_bytes(path, *part))
    dataset = tokcore.open_dataset("out")
    assert [os.path.basename(path) for path in read] == ["history.json", "manifest.json"]
    dataset[len(dataset) - 1]
    last = [page["path"] for page in manifest_of("out")["pages"]["shards"] if "train" in page["splits"]][-1]
    assert [os.path.relpath(path, "out") for path in read if "/pages/" in path] == [last]


def test_a_rerun_writes_only_the_pages_that_change(cli, paged):
    def pages():
        return {(path.name, path.stat().st_ino) for path in Path("out/_tokcore/pages").glob("shards-*")}

    before, manifest, opened = pages(), os.stat("out/manifest.json"), tokcore.open_dataset("out")
    first = tokcore.open_dataset("out")[0]["input_ids"].tolist()
    assert cli(*RUN).json["units"]["processed"] == 0
    assert (pages(), os.stat("out/manifest.json").st_ino) == (before, manifest.st_ino)
    write_lines("in/00.txt", sentences(12, 9))
    Path("in/0.txt").unlink()
    units = cli(*RUN).json["units"]
    assert (units["processed"], units["removed"]) == (1, 1)
    assert len(before & pages()) >= len(before) - 2 > 0
    assert opened[0]["input_ids"].tolist() == first
    cli(*RUN, "--output", "clean")
    assert files_in("out") == files_in("clean")


@pytest.mark.slow
def test_a_large_dataset_of_version_1_is_paged_by_its_next_run_and_a_small_one_is_so_again(cli, paged):
    cli(*RUN, "--output", "plain")
    assert files_in("plain") == files_in("out")
    write_lines("in/30.txt", sentences(12, 9))
    assert cli(*RUN, "--output", "plain", *AS_CLUSTER).json["units"]["processed"] == 1
    cli(*RUN)
    assert files_in("plain") == files_in("out")
    for output in ("out", "small"):
        cli("run", "--input", "more", "--output", output, "--max-shrink", "100%", *OPTIONS)
    assert manifest_of("out")["format_version"] == 1
    assert files_in("out") == files_in("small")


@pytest.mark.parametrize("damage", [os.remove, lambda path: write(path, Path(path).read_bytes().replace(b"1", b"2"))])
def test_a_lost_or_changed_page_is_named_and_repaired(cli, paged, damage):
    whole, pages = files_in("out"), manifest_of("out")["pages"]
    for key in ("receipts", *LISTS):
        path = pages[key][-1]["path"]
        damage(f"out/{path}")
        assert path in cli("verify", "out", code=1).err
        if key == "shards":
            with pytest.raises(tokcore.TokcoreError, match=path):
                texts_in("out")
        assert bool(cli(*RUN).json["units"]["processed"]) == (key == "receipts")
        assert files_in("out") == whole


def test_a_manifest_that_lies_about_its_pages_is_refused(cli, paged):
    shutil.copy("out/manifest.json", "saved.json")
    for change, said in (({"path": "../in/0.txt"}, "outside"), ({"entries": 99}, "does not hold")):
        manifest = json.loads(Path("saved.json").read_text())
        manifest["pages"]["shards"][0] |= change
        write("out/manifest.json", json.dumps(manifest))
        assert said in cli("verify", "out", code=1).err


def test_an_export_from_it_and_to_it(cli, paged, monkeypatch):
    export = ("--shard-tokens", 1500, "--dedup", "--workers", 1, "--json", "--output")
    cli("export", "out", *export, "two")
    assert len(manifest_of("two")["pages"]["shards"]) > 1
    before = files_in("two")
    assert cli("export", "out", *export, "two").json["up_to_date"]
    assert files_in("two") == before
    cli("verify", "two")
    assert [texts_in("two", split) for split in ("train", "val")] == [texts_in("plain", s) for s in ("train", "val")]
    assert [file["tokens"] for file in entries_of("two", "inputs")] == [
        f["tokens"] for f in manifest_of("plain")["inputs"]
    ]
    Path("in/0.txt").unlink()
    cli(*RUN)
    assert not cli("export", "out", *export, "two", "--dry-run").json["up_to_date"]
