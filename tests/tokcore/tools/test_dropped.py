"""Every drop is listed by file, line and reason, and its text is shown rightly or not at all."""

import csv
import gzip
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.exporting import make, shrink
from tests.support import AS_CLUSTER, files_in, manifest_of, sentences, write, write_jsonl, write_lines
from tokcore.dataset.drop_lists import DropListWriter

RUN = ("run", "--input", "in", "--output", "out", "--json", "--min-words", 3, "--max-words", 9)


def reason_for(text):
    words = len(text.split())
    return "empty" if not words else "too_few_words" if words < 3 else "too_many_words" if words > 9 else None


def expected(name, numbered):
    return [(name, line, reason_for(text), text) for line, text in numbered if reason_for(text)]


def dropped(cli, dataset="out", *reason):
    return cli("inspect", dataset, "--dropped", *reason, "--limit", 0, "--json").json


def listed(cli, dataset="out", *reason):
    drops = dropped(cli, dataset, *reason)["dropped"]
    return [(Path(each["source"]).name, each["line"], each["reason"], each["text"]) for each in drops]


def in_every_format(texts):
    """Writes the files, and gives their drops."""
    write_lines("in/a.txt", texts)
    write("in/b.jsonl.gz", gzip.compress(write_jsonl("in/c.jsonl", texts).read_bytes()))
    with open("in/d.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "text"], *(["two\nlines", text] for text in texts)])
    write("in/e.json", json.dumps([{"text": text} for text in texts]))
    pq.write_table(pa.table({"text": texts}), "in/f.parquet", row_group_size=50)
    steps = {"a.txt": (1, 1), "b.jsonl.gz": (1, 1), "c.jsonl": (1, 1), "d.csv": (2, 2), "e.json": (1, 0)}
    return [
        drop
        for name, (first, step) in (steps | {"f.parquet": (1, 1)}).items()
        for drop in expected(name, ((first + step * i, text) for i, text in enumerate(texts)))
    ]


@pytest.mark.parametrize("cut_up", [False, True])
def test_every_drop_is_found_again_in_every_format(cli, request, cut_up):
    if cut_up:
        request.getfixturevalue("small_units")
    drops = in_every_format([" ", *sentences(300)])
    cli(*RUN)
    assert listed(cli) == drops
    assert listed(cli, "out", "too_few_words") == [each for each in drops if each[2] == "too_few_words"]
    assert dropped(cli)["unlisted"] is None
    cli("verify", "out")


def test_the_lists_hold_no_text_and_are_the_same_on_any_runner(cli, small_units):
    write_lines("in/a.txt", ["secret", *sentences(400)])
    cli(*RUN, "--workers", 1)
    lists = files_in("out", "_tokcore/dropped/*")
    assert len(lists) > 2
    assert "secret" not in str(pq.read_table("out/_tokcore/dropped").to_pylist())
    for how in (["--workers", 3], AS_CLUSTER):
        shutil.rmtree("out")
        cli(*RUN, *how)
        assert files_in("out", "_tokcore/dropped/*") == lists


def test_the_text_is_as_read_whatever_steps_and_rejects_came_between(cli):
    write("mine.py", "def by_people(text, by):\n    return by != 'bot'\n")
    records = [{"text": "one two three", "by": "bot"}, {"text": "a b c d", "by": "me"}, {"text": "kept", "by": "me"}]
    write("in/a.jsonl", "{broken\n" + "".join(json.dumps(each) + "\n" for each in records))
    steps = ("--step", "mine.py:by_people fields=by")
    cli("run", "--input", "in", "--output", "out", "--max-rejects", 1, "--max-words", 1, *steps)
    assert listed(cli) == [("a.jsonl", 2, "by_people", "one two three"), ("a.jsonl", 3, "too_many_words", "a b c d")]


def test_a_rerun_keeps_the_lists_of_reused_units_and_sweeps_the_others(cli, small_units):
    texts = {name: sentences(60, seed) for seed, name in enumerate(["a.txt", "b.txt", "c.txt"])}
    for name, lines in texts.items():
        write_lines(f"in/{name}", lines)
    cli(*RUN)
    os.remove("in/a.txt")
    del texts["a.txt"]
    write_lines("in/c.txt", texts["c.txt"].insert(0, "new") or texts["c.txt"])
    assert cli(*RUN, "--max-shrink", "50%").json["units"] == {"processed": 1, "reused": 1, "removed": 1}
    assert listed(cli) == [drop for name, lines in texts.items() for drop in expected(name, enumerate(lines, 1))]
    assert len(files_in("out", "_tokcore/dropped/*")) == 2


def test_a_changed_or_missing_source_gives_no_text(cli):
    for name in "abc":
        write_lines(f"in/{name}.txt", ["one two three", "short", "one two three"])
    cli(*RUN)
    write_lines("in/a.txt", ["one two three", "other", "one two three four"])
    os.remove("in/b.txt")
    before = os.stat("in/c.txt")
    os.utime(write_lines("in/c.txt", ["short", "one two three", "one two three"]), ns=(0, before.st_mtime_ns))
    drops = dropped(cli)["dropped"]
    assert [(each["line"], each["text"]) for each in drops] == [(2, None)] * 3
    assert ["has changed" in each["note"] for each in drops] == [True, False, True]
    assert "the source is gone" in cli("inspect", "out", "--dropped").out


def test_dropped_text_stays_text_in_a_terminal_and_in_the_report(cli):
    write_jsonl("in/a.jsonl", ["one two three", "\x1b[2J<script>\u202e"])
    cli(*RUN)
    assert '"\\x1b[2J<script>\\u202e"' in cli("inspect", "out", "--dropped").out
    cli("inspect", "out", "--html", "page.html")
    assert "<blockquote>\\x1b[2J&lt;script&gt;\\u202e</blockquote>" in Path("page.html").read_text()


def test_each_reason_is_shown_up_to_the_limit_and_an_unknown_one_suggests_the_nearest(cli):
    write_lines("in/a.txt", ["few"] * 30 + ["one two three", ""])
    cli(*RUN)
    drops = cli("inspect", "out", "--dropped", "--limit", 2, "--json").json["dropped"]
    assert [each["line"] for each in drops] == [1, 2, 32]
    assert "Did you mean too_few_words?" in cli("inspect", "out", "--dropped", "too_few_word", code=2).err


def test_units_that_an_earlier_release_wrote_have_only_counts(cli, monkeypatch, small_units):
    write_lines("in/old.txt", ["one two three", "old", "older"])
    with monkeypatch.context() as earlier:
        earlier.setattr(DropListWriter, "write", lambda self, rows: None)
        cli(*RUN)
    assert "only counts for its 2 dropped records" in cli("inspect", "out", "--dropped").out
    write_lines("in/new.txt", ["new"])
    cli(*RUN)
    assert listed(cli) == [("new.txt", 1, "too_few_words", "new")]
    assert "only counts for 2 of its 3 dropped records" in dropped(cli)["unlisted"]["note"]
    cli("verify", "out")
    cli(*RUN, "--rebuild")
    assert (len(listed(cli)), dropped(cli)["unlisted"]) == (3, None)


def test_a_damaged_list_is_noticed_and_a_rerun_repairs_it(cli):
    write_lines("in/a.txt", ["one two three", "short"])
    cli(*RUN)
    (path,) = Path("out/_tokcore/dropped").iterdir()
    write(path, bytes(path.stat().st_size))
    failed = cli("verify", "out", code=1)
    assert path.name in failed.out + failed.err
    assert "is damaged" in cli("inspect", "out", "--dropped", code=1).err
    path.unlink()
    cli(*RUN)
    assert listed(cli) == [("a.txt", 2, "too_few_words", "short")]


def test_verify_holds_the_lists_to_the_manifest(cli):
    write_lines("in/a.txt", ["one two three", "short", ""])
    cli(*RUN)
    manifest = manifest_of("out")
    manifest["drop_lists"][0]["reasons"] = {"empty": 2}
    write("out/manifest.json", json.dumps(manifest))
    failed = cli("verify", "out", code=1)
    assert "more drops than it counts" in failed.out + failed.err
    assert "does not hold the drops" in failed.out + failed.err


def test_an_export_lists_its_drops_with_their_kept_twins_however_it_is_cut_up(cli, monkeypatch):
    texts = [f"text {i * i % 101}" for i in range(300)]
    make(cli, "a", texts[:200])
    make(cli, "b", texts[200:])
    cli("export", "a", "b", "--output", "whole", "--dedup")
    shrink(monkeypatch)
    cli("export", "a", "b", "--output", "out", "--dedup", "--shuffle", 1, "--pack", 16, "--no-eos")
    assert files_in("out", "_tokcore/dropped/*") == files_in("whole", "_tokcore/dropped/*")
    repeats = [(i, text) for i, text in enumerate(texts) if texts.index(text) < i]
    assert listed(cli) == [("ab"[i // 200] + ".txt", i % 200 + 1, "duplicate", text) for i, text in repeats]
    twins = [f"repeats a.txt, line {texts.index(t) + 1} (train record {texts.index(t)} of a)" for _, t in repeats]
    assert [each["evidence"] for each in dropped(cli)["dropped"]] == twins
    cli("verify", "out")
    shutil.rmtree("b")
    assert {each["text"] is None for each in dropped(cli)["dropped"] if "b.txt" in each["source"]} == {True}


def test_a_held_out_twin_is_named(cli, monkeypatch):
    texts = sentences(60)
    make(cli, "a", texts, "--split", "val=0.5")
    make(cli, "b", texts)
    shrink(monkeypatch)
    cli("export", "b", "a", "--output", "out", "--dedup")
    drops = dropped(cli, "out", "held_out")["dropped"]
    assert 10 < len(drops) < 50
    twins = [f"repeats a.txt, line {each['line']} (val record {number} of a)" for number, each in enumerate(drops)]
    assert [each["evidence"] for each in drops] == twins
