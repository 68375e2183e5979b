"""Versions: what makes one, how a reader holds one, and when one is cleared."""

import json
import os
import pickle
import shutil
import time
from pathlib import Path

import apache_beam as beam
import pytest

import tokcore
import tokcore_beam
from tests.paging import lower_limits, shrink_units
from tests.support import AS_CLUSTER, ROOT, files_in, manifest_of, texts_in, write, write_lines
from tokcore import storage
from tokcore.dataset import lease
from tokcore.dataset.commit import Commit
from tokcore.dataset.versions import VersionGone, open_version
from tokcore.export import stages
from tokcore.shards.folder import Folder
from tokcore_beam import Tokenize, WriteShards

RELEASED = ROOT / "tests/released"
DAY = 86400
NIGHTS = [
    {"a.txt": ["a one", "a two"], "b.txt": ["b one"]},
    {"a.txt": ["a one", "a two"], "b.txt": ["b new", "x"], "c.txt": ["c one"]},
    {"b.txt": ["b new", "x"], "c.txt": ["c one"], "d.txt": ["d one", "d two"]},
]
TEXTS = [None, *([text for texts in night.values() for text in texts if text != "x"] for night in NIGHTS)]


def night(version, output="out", home=Path(), **options):
    shutil.rmtree(home / "in", ignore_errors=True)
    for name, texts in NIGHTS[version - 1].items():
        os.utime(write_lines(home / "in" / name, texts), (1, 1))
    how = {"tokenizer": "bytes", "min_words": 2, "max_shrink": "100%", "workers": 1}
    return tokcore_beam.run(input=home / "in", output=output, **how | options)


def texts_of(data):
    return [bytes((record["input_ids"] - 1).tolist()).decode() for record in data]


def numbers(dataset="out"):
    return [each.version for each in tokcore.list_versions(dataset)]


def later(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * DAY)


def stop(*_):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    home = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch:
        shrink_units(patch)
        lower_limits(patch, shards=2, entries=2)  # The first version is one file, and the others are paged.
        for version in (1, 2, 3):
            night(version, home / "out", home)
            shutil.copytree(home / "out", home / f"after-{version}")
    return home


@pytest.fixture
def three(cli, made, monkeypatch):
    """`out` has had three nights. It gives the files that it had after each."""
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=2, entries=2)
    shutil.copytree(made / "out", "out")
    return [None, *(files_in(made / f"after-{version}") for version in (1, 2, 3))]


def test_each_version_opens_and_verifies_and_the_folder_is_the_newests(cli, three):
    for version in (1, 2, 3):
        data = tokcore.open_dataset("out", version=version)
        assert (data.version, texts_of(data), texts_in(f"out@{version}")) == (version, TEXTS[version], TEXTS[version])
        assert cli("verify", f"out@{version}", "--json").json["warnings"] == []
    assert sorted(files_in("out", "train/*.bin")) == [shard.path for shard in open_version("out").manifest.shards]
    assert cli("inspect", "out@1", "--record", 2, "--json").json["record"]["text"] == "b one"
    assert [each["line"] for each in cli("inspect", "out@2", "--dropped", "--json").json["dropped"]] == [2]
    next(Path("out/_tokcore/versions/train").glob("a-*.bin")).write_bytes(b"cut")
    assert [bool(tokcore.verify(f"out@{version}")) for version in (1, 2, 3)] == [False, False, True]


def test_the_list_has_counts_tags_and_all_the_disk(cli, three):
    cli("versions", "tag", "out", 2, "paper")
    listed = cli("versions", "list", "out", "--json").json["versions"]
    expected = [(1, None, 3, []), (2, 1, 4, ["paper"]), (3, 2, 4, [])]
    assert [(each["version"], each["parent"], each["records"], each["tags"]) for each in listed] == expected
    assert [each["kept_until"] is None for each in listed] == [False, True, True]
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    unlisted = ("manifest.json", "history.json", "stamps", "README.md")
    assert sum(each["bytes"] for each in listed) == sum(p.stat().st_size for p in files if p.name not in unlisted)
    assert "tag paper" in cli("versions", "list", "out").out


def test_a_diff_names_files_options_and_reasons(cli, three):
    last = cli("versions", "diff", "out", "--json").json
    assert (last["before"], last["after"]) == (2, 3)
    assert last["inputs"] == {"added": ["d.txt"], "removed": ["a.txt"], "changed": []}
    first = tokcore.diff_versions("out", 1, 2)
    assert vars(first.inputs) == {"added": ["c.txt"], "removed": [], "changed": ["b.txt"]}
    assert vars(first.counts["dropped.too_few_words"]) == {"before": 0, "after": 1}
    assert first.options == {}
    assert tokcore.diff_versions("out@1").inputs.added == ["a.txt", "b.txt"]
    night(3, min_words=1, overwrite=True)
    assert "--min-words was 2, now 1" in cli("versions", "diff", "out").out


@pytest.mark.parametrize("change", [lambda: night(1), lambda: tokcore.rollback("out", 1)])
def test_a_reader_and_its_copies_keep_their_version(three, change):
    unread, mapped = tokcore.open_dataset("out"), tokcore.open_dataset("out")
    mapped[0]
    pickled = pickle.dumps(unread[1:])
    change()
    assert texts_of(unread) == texts_of(mapped) == TEXTS[3]
    copy = pickle.loads(pickled)
    assert (copy.version, texts_of(copy), tokcore.open_dataset("out").version) == (3, TEXTS[3][1:], 4)


def test_a_file_may_move_back_between_two_looks(three, monkeypatch):
    data, stat, moved = tokcore.open_dataset("out@1"), storage.stat, []

    def roll_back_first(path):
        if "/versions/train/" in path and not moved:
            moved.append(path)
            tokcore.rollback("out", 1)
        return stat(path)

    monkeypatch.setattr(storage, "stat", roll_back_first)
    assert texts_of(data) == TEXTS[1]
    assert not os.path.exists(moved[0])


def test_a_reader_whose_version_is_gone_is_told_so(cli, three):
    readers = [tokcore.open_dataset("out@1"), tokcore.open_dataset("out@2")]
    readers.append(pickle.loads(pickle.dumps(readers[0])))
    assert cli("versions", "gc", "out", "--keep-days", 0, "--json").json["removed"] == [1, 2]
    for data in readers:
        with pytest.raises(VersionGone, match=f"Version {data.version} of .*out is gone"):
            data[0]
    assert "is gone" in cli("export", "out@1", "--output", "new", code=1).err
    assert "no version 4" in cli("verify", "out@4", code=1).err


def test_a_moved_corpus_and_a_quiet_night_make_no_version(three):
    before, reader = manifest_of("out"), tokcore.open_dataset("out")
    assert [night(3).version for _ in range(2)] == [3, 3]  # The nights before had their input elsewhere.
    assert manifest_of("out") != before
    assert (numbers(), texts_of(pickle.loads(pickle.dumps(reader)))) == ([1, 2, 3], TEXTS[3])


def test_days_count_from_the_replacement_and_a_quiet_night_clears(cli, three, monkeypatch):
    cli("versions", "tag", "out", 1, "paper")
    later(monkeypatch, 100)
    assert (night(2).version, numbers()) == (4, [1, 3, 4])
    later(monkeypatch, 6.9)
    assert (night(2).kept_versions, texts_in("out@3")) == (2, TEXTS[3])
    later(monkeypatch, 0.2)
    result = night(2)
    assert (numbers(), texts_in("out@paper")) == ([1, 4], TEXTS[1])
    assert result.kept_bytes == tokcore.list_versions("out")[0].bytes > 0
    assert [path.name[0] for path in Path("out/_tokcore/versions/train").glob("*.bin")] == ["b"]


def test_gc_spares_shared_files_and_other_peoples(cli, three):
    shard = next(Path("out/_tokcore/versions/train").glob("b-*.bin"))
    theirs = [write(path, "mine") for path in (shard.with_name("mine.bin"), f"{shard}.bak", "out/_tokcore/versions/x")]
    cli("versions", "tag", "out", 1, "old")  # It shares a.txt's shard with the second, and not with the third.
    assert tokcore.gc_versions("out").removed == []
    assert tokcore.gc_versions("out", keep_days=0).removed == [2]
    assert (files_in("out"), bool(tokcore.verify("out@old"))) == (three[3], True)
    assert "has the tag old already" in cli("versions", "tag", "out", 3, "old", code=1).err
    cli("versions", "untag", "out", "old")
    cli("versions", "gc", "out", "--keep-days", 0)
    left = {path for path in Path("out/_tokcore/versions").rglob("*") if path.is_file() and path.suffix != ".json"}
    assert left == set(theirs)


def test_gc_finishes_a_sweep_and_keeps_an_unfinished_runs_work(three, monkeypatch):
    for place, version, processed in (("_take_away", 1, 0), ("propose", 2, 0)):
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(Commit, place, stop)
            night(version)
        assert tokcore.verify("out")
        tokcore.gc_versions("out", keep_days=0)
        assert files_in("out", "train/*") == {name: data for name, data in three[1].items() if name[:6] == "train/"}
        assert night(version).units.processed == processed


def test_a_rollback_restores_every_byte_and_the_next_night_is_right(cli, three):
    assert cli("versions", "rollback", "out", 2, "--json").json["version"] == 4
    assert files_in("out") == three[2]
    assert (tokcore.rollback("out", 2), tokcore.list_versions("out")[-1].same_as) == (4, 2)
    night(3)
    night(3, "clean")
    assert (files_in("out"), numbers()) == (files_in("clean"), [1, 2, 3, 4, 5])
    next(Path("out/_tokcore/versions/train").glob("a-*.idx")).unlink()
    assert "is damaged" in cli("versions", "rollback", "out", 1, code=1).err
    assert files_in("out") == files_in("clean")


def test_a_version_that_lost_its_pages_stops_no_run(three):
    for path in [*Path("out/_tokcore/pages").glob("shards-*"), *Path("out/_tokcore/versions").glob("replaced-*")]:
        path.unlink()
    assert night(1).version == 4
    assert tokcore.verify("out") and tokcore.verify("out@1")


@pytest.mark.parametrize("action", [("rollback", 1), ("gc", "--keep-days", 0), ("tag", 1, "x")])
def test_a_run_keeps_the_others_out(cli, three, action):
    with lease.hold(Folder(os.path.abspath("out"))):
        assert "Another run" in cli("versions", action[0], "out", *action[1:], code=1).err
    assert (files_in("out"), numbers()) == (three[3], [1, 2, 3])


def test_a_checkout_stands_still(cli, three, monkeypatch):
    cli("versions", "checkout", "out@2", "--output", "still")
    assert {path.stat().st_nlink for path in Path("still/train").iterdir()} == {2}
    assert "another dataset" in cli("versions", "checkout", "out@1", "--output", "still", code=1).err
    assert "not tokcore's" in cli("versions", "checkout", "out", "--output", write("mine/a", "").parent, code=1).err
    assert "outside it" in cli("versions", "checkout", "out", "--output", "out/train/x", code=2).err

    def no_links(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", no_links)
    assert [tokcore.checkout("out", "copied", version=2) for _ in range(2)] == [2, 2]
    shutil.rmtree("out")
    assert files_in("still") == files_in("copied") == three[2]
    assert tokcore.open_dataset("still").version == 2


def test_a_folder_may_have_an_at_sign_in_its_name(cli, three):
    for name in ("out@1", "out@4"):
        with pytest.raises(tokcore.TokcoreError, match="cannot be written to"):
            night(1, name)
    shutil.copytree("out", "out@1")
    shutil.copytree("out", "me@home/v@2")
    addresses = {"out@1": 3, "out/@1": 1, "out@1@2": 2, "me@home/v@2": 3, "me@home/v@2@1": 1}
    assert {address: tokcore.open_dataset(address).version for address in addresses} == addresses
    assert night(1, "out@2025").version == 1
    with pytest.raises(tokcore.TokcoreError, match="names a version already"):
        tokcore.open_dataset("out@2", version=1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("lst out", "Did you mean list"),
        ("rollback out", "rollback DIR N"),
        ("rollback out@1 2", "without @1"),
        ("tag out 1 12", "cannot be a tag"),
        ("tag out 1 a/b", "cannot be a tag"),
        ("checkout out@1", "--output"),
        ("list out --keep-days 0", "is for tokcore versions gc"),
        ("gc out --keep-days=-1", "from 0 up"),
        ("gc out --keep-days nan", "from 0 up"),
    ],
)
def test_a_wrong_call_changes_nothing(cli, three, words, said):
    assert said in cli("versions", *words.split(), code=2).err
    assert numbers() == [1, 2, 3]


def test_an_export_holds_its_source_and_records_the_version(cli, three, monkeypatch):
    check = stages.check_piece

    def roll_back_first(*arguments, **options):
        tokcore.rollback("out", 1)
        check(*arguments, **options)

    monkeypatch.setattr(stages, "check_piece", roll_back_first)
    result = cli("export", "out", "--output", "exported", "--json").json
    assert (texts_in("exported"), result["sources"][0]["version"], numbers()[-1]) == (TEXTS[3], 3, 4)
    assert "1 older version" in cli("export", "out@2", "--output", "exported", *AS_CLUSTER).out
    assert texts_in("exported") == TEXTS[2]
    assert [vars(each) for each in tokcore.diff_versions("exported").sources.values()] == [{"before": 3, "after": 2}]


def test_your_own_pipeline_makes_versions_too(cli):
    for text in ("old", "new"):
        with beam.Pipeline("FnApiRunner") as pipeline:
            _ = pipeline | beam.Create([text]) | Tokenize("bytes") | WriteShards("own", overwrite=True)
    assert (texts_in("own@1"), texts_in("own@2")) == (["old"], ["new"])
    write("own/train/mine.bin", "")
    with pytest.raises(tokcore.TokcoreError, match="did not write"):
        WriteShards("own", overwrite=True)


@pytest.mark.parametrize("name", ["format-1/nanogpt", "format-2/paged", "f591a02/mix"])
def test_a_released_dataset_is_version_1_and_is_not_written_to(cli, name):
    before = sorted((RELEASED / name).rglob("*"))
    assert (tokcore.open_dataset(f"{RELEASED / name}@1").version, numbers(RELEASED / name)) == (1, [1])
    cli("versions", "diff", RELEASED / name)
    tokcore.checkout(RELEASED / name, "copy")
    assert tokcore.verify("copy")
    assert sorted((RELEASED / name).rglob("*")) == before


def test_a_released_nanogpt_export_upgrades_under_its_reader_and_rolls_back(cli, three):
    shutil.copytree(RELEASED / "format-1/nanogpt", "nano")
    old, expected = Path("nano/train.bin").read_bytes(), texts_in("nano")
    readers = [tokcore.open_dataset("nano") for _ in range(2)]
    cli("export", "out", "--output", "nano", "--format", "nanogpt", "--no-eos", "--overwrite")
    assert Path("nano/train.bin").read_bytes()[::2] == bytes(byte + 1 for byte in "".join(TEXTS[3]).encode())
    assert texts_of(readers[0]) == texts_in("nano@1") == expected
    tokcore.rollback("nano", 1)
    assert Path("nano/train.bin").read_bytes() == old
    assert all(tokcore.verify(f"nano@{version}") for version in (1, 2, 3))
    tokcore.rollback("nano", 2)
    tokcore.gc_versions("nano", keep_days=0)
    with pytest.raises(VersionGone):  # And never the ids that have that name now.
        readers[1][0]


def test_a_large_train_bin_is_a_link_and_verify_checks_it(cli, three, monkeypatch):
    monkeypatch.setattr("tokcore.dataset.fixed_names._LEAST_LINKED_BYTES", 0)
    export = ("export", "out", "--output", "nano", "--format", "nanogpt", "--no-eos")
    cli(*export)
    assert Path("nano/train.bin").samefile(*Path("nano/train").iterdir())
    os.remove("nano/train.bin")
    assert tokcore.verify("nano").faults[0].startswith("train.bin: it is missing")
    assert cli(*export, "--json").json["up_to_date"]
    assert tokcore.verify("nano")


def test_a_damaged_history_is_named_and_nothing_is_cleared(cli, three):
    history = Path("out/_tokcore/versions/history.json")
    whole = json.loads(history.read_text())
    history.write_text("{")
    assert "history.json is damaged" in cli("versions", "gc", "out", "--keep-days", 0, code=1).err
    history.write_text(json.dumps(whole | {"entries": whole["entries"][:2]}))  # As a kill after the manifest leaves it.
    assert [texts_in(f"out@{version}") for version in numbers()] == TEXTS[1:]


@pytest.mark.slow
def test_in_a_bucket(cli, store, monkeypatch):
    shrink_units(monkeypatch)
    lower_limits(monkeypatch, shards=2, entries=2)
    url = f"{store.url}/out"
    night(2, url)
    early = [tokcore.open_dataset(url), tokcore.open_dataset(url, cache="cache")]
    assert [texts_of(data[:1]) for data in early] == [["a one"]] * 2
    folder, manifest, _ = open_version(url)
    with storage.reading_ahead(1):
        stream = folder.open(manifest.shards[0].path)
    first, files = stream.read(4), store.files("out")
    cli("run", "--input", write("e.txt", "e one"), "--output", url, "--overwrite", *AS_CLUSTER)
    assert first + stream.read() == files[manifest.shards[0].path]
    assert [texts_of(data) for data in (*early, pickle.loads(pickle.dumps(early[1])))] == [TEXTS[2]] * 3
    assert dict(Folder(url).listing()).keys() == {path for path in storage.list_files(url) if "/versions/" not in path}
    tokcore.checkout(f"{url}@1", "local")
    tokcore.checkout(f"{url}@1", f"{store.url}/still")
    assert tokcore.rollback(url, 1) == 3
    assert store.files("out") == store.files("still") == files_in("local") == files
    assert [texts_of(data) for data in early] == [TEXTS[2]] * 2
    assert tokcore.gc_versions(url, keep_days=0).removed == [1, 2]
    assert len(storage.list_files(f"{url}/_tokcore/versions")) == 2  # The history, and the newest manifest.
    assert tokcore.verify(url)


@pytest.mark.slow
def test_a_forbidden_history_stops_a_writer_and_no_reader(cli, s3):
    """S3 forbids a missing file to a reader who may not list the bucket."""
    for path, content in files_in(RELEASED / "format-1/bin").items():
        s3.put(f"out/{path}", content)
    s3.fault = lambda method, target, body: 403 if "history.json" in target and method != "PUT" else None
    assert texts_in(f"{s3.url}/out") == texts_in(RELEASED / "format-1/bin")
    assert "history.json" in cli("versions", "gc", f"{s3.url}/out", code=1).err


@pytest.mark.slow
def test_a_released_nanogpt_export_in_a_bucket_is_never_mixed_up_with_its_successor(cli, store, three):
    for path, content in files_in(RELEASED / "format-1/nanogpt").items():
        store.put(f"nano/{path}", content)
    url, expected = f"{store.url}/nano", texts_in(RELEASED / "format-1/nanogpt")
    early = [tokcore.open_dataset(url), tokcore.open_dataset(url, cache="cache")]
    assert (texts_of(early[0][:1]), numbers(url)) == (expected[:1], [1])
    cli("export", "out", "--output", url, "--format", "nanogpt", "--no-eos", "--overwrite")
    assert store.files("nano")["train.bin"][::2] == bytes(byte + 1 for byte in "".join(TEXTS[3]).encode())
    assert [texts_of(data) for data in early] == [expected] * 2
