import random

import pytest

import tokcore
from tests.exporting import drops_of, make, make_of_records, pages, shrink
from tests.support import AS_CLUSTER, files_in, manifest_of, write_jsonl

PROSE = [f"{each.capitalize()}." for each in pages(400, 14)]
COMMON, RARE = [*PROSE[:30], "吾輩は猫である。名前はまだ無い。どこで生れたか。"], PROSE[30:]
SHORT = ["", " ", "Read more", "Yes, said the miller."]
AS_TEXT = "--tokenizer", "none"


def documents(count, seed):
    rng = random.Random(seed)

    def line():
        return rng.choice(rng.choice([COMMON, COMMON, RARE, SHORT])) + rng.choice(["", "", "", "\r", "\xa0"])

    return ["\n".join([rng.choice(COMMON), *(line() for _ in range(rng.randrange(6)))]) for _ in range(count)]


def model(texts, seen):
    """Each text as it is left, or None. It is right for texts whose long lines are all prose."""
    for text in texts:
        lines = text.split("\n")
        left = "\n".join(line for line in lines if line.strip() not in seen)
        seen |= {line.strip() for line in lines if len(line.strip().encode()) >= 40}
        yield left if left.strip() else None


def texts(dataset, split="train"):
    return [record["text"] for record in tokcore.open_dataset(dataset, split)]


@pytest.mark.slow
def test_against_a_plain_model_on_any_runner(cli, monkeypatch):
    make_of_records(cli, "a", documents(150, 1), *AS_TEXT, "--split", "val=0.2")
    make_of_records(cli, "b", documents(100, 2), *AS_TEXT, "--format", "jsonl")
    seen, train = set(), texts("a") + texts("b")
    held_out, left = list(model(texts("a", "val"), seen)), list(model(train, seen))
    export = "export", "a", "b", "--dedup-lines", "--output"
    summary = cli(*export, "whole", "--workers", 1).out
    assert (texts("whole", "val"), texts("whole")) == (list(filter(None, held_out)), list(filter(None, left)))

    manifest, pairs = manifest_of("whole"), list(zip(texts("a", "val") + train, held_out + left, strict=True))
    counts, cut = manifest["counts"], [(old, new) for old, new in pairs if new not in (old, None)]
    assert sum(counts["dropped"].values()) == sum(new is None for _, new in pairs)
    assert counts["tokens"] == sum(len(new.encode()) for _, new in pairs if new)
    assert counts["changed"] == {"dedup_lines": len(cut)}
    lines, size = (sum(each[key] for each in manifest["export"]["sources"]) for key in ("cut_lines", "cut_bytes"))
    assert lines == sum(old.count("\n") - new.count("\n") for old, new in cut) > 100
    assert size == sum(len(old.encode()) - len(new.encode()) for old, new in cut)
    assert f"{lines:,} repeated lines" in summary
    dropped = drops_of(cli, "whole", "repeated_lines")
    assert dropped and {each["text"] for each in dropped} <= {old for old, new in pairs if new is None}
    cli("verify", "whole")

    shrink(monkeypatch)
    for name, runner in (("threads", ["--workers", 3]), ("cluster", AS_CLUSTER)):
        cli(*export, name, *runner)
        assert files_in(name, "[tv]*/*") == files_in("whole", "[tv]*/*")


KEPT = [
    "Share this with a friend",
    "from collections import OrderedDict, defaultdict, deque",
    "def fetch_every_page(session, base_url, retries=3):",
    "    return the first of the many values that we have",
    "\tthis line is set off by a tab, as in a makefile",
    "total_number_of_records = number_before + number_now",
    "public static final int THE_LARGEST_SIZE_OF_A_RECORD;",
    "# Licensed under the Apache License, Version 2.0 as before",
    " * Permission is hereby granted, free of charge, to all",
    "```text\nAny words at all can stand inside a fenced block.\n```",
    "| The name of the country | The name of its capital |",
    "The name of the country | Its capital city\nUnited States of America | Washington, DC",
    "United States of America\t\tWashington, District of Columbia",
    "United States of America    Washington    North America",
    "United States of America,Washington,North America",
    "https://example.org/a/rather/long/path/to/a/page.html",
    "- - - - - - - - - - - - - - - - - - - - - - - - - - -",
]
REMOVED = [
    "Subscribe to our newsletter, and join 1,000,000 readers (it is free).",
    "Privacy Policy | Terms of Service | Contact Us",
    "  • All rights are reserved by the owners of this site.",
    "Мы используем файлы cookie, чтобы сайт работал.",
]


def test_short_lines_code_and_tables_stay(cli):
    first, second = ("\n\n".join([title, *KEPT, *REMOVED, *REMOVED[:1]]) for title in ("One", "Two"))
    make_of_records(cli, "a", [f"```\n{RARE[0]}", first, second], *AS_TEXT)
    cli("export", "a", "--dedup-lines", "--output", "out")
    assert texts("out")[1:] == [first, "\n\n".join(["Two", *KEPT]) + "\n" * 5]


@pytest.mark.slow
def test_the_first_copy_is_in_a_document_that_stays(cli):
    twin = pages(1, 200, seed=3)[0]
    records = [
        (f"{RARE[0]}\n{COMMON[0]}", 0.1),
        (twin, 0.9),
        (f"{twin}\n{COMMON[1]}", 0.9),
        (f"{RARE[1]}\n{COMMON[2]}", 0.9),
        ("\n".join(COMMON[:4]), 0.8),
    ]
    given = [{"text": text, "score": score} for text, score in records]
    make_of_records(cli, "a", given, *AS_TEXT, "--keep-field", "score")
    make_of_records(cli, "unused", [{"text": COMMON[3], "score": 1.0}], *AS_TEXT, "--keep-field", "score")
    others = "--near-dedup", "--where", "field=score min=0.5", "--decontaminate", write_jsonl("items.jsonl", RARE[1:2])
    cli("export", "unused", "a", "--dedup-lines", *others, "--weights", "0,1", "--output", "out")
    assert list(tokcore.open_dataset("out")) == [given[1], given[4]]


@pytest.mark.slow
def test_a_mix_weighs_what_is_left(cli, monkeypatch):
    shrink(monkeypatch)
    make_of_records(cli, "a", ["\n".join([f"a {line}", *COMMON[:5]]) for line in RARE[:150]], *AS_TEXT)
    make_of_records(cli, "b", [f"b {line}" for line in RARE[150:]], *AS_TEXT)
    mix = "--weights", "1,1", "--tokens", 30_000, "--max-epochs", 2, "--shuffle", 1
    cli("export", "a", "b", "--dedup-lines", *mix, "--output", "out")
    sizes = [sum(len(text) for text in texts("out") if text[0] == name) for name in "ab"]
    assert sizes == pytest.approx([15_000, 15_000], abs=500)
    assert sizes == [each["tokens"] for each in manifest_of("out")["export"]["sources"]]


@pytest.mark.slow
def test_an_append_is_judged_against_the_published_lines(cli, monkeypatch, small_units):
    shrink(monkeypatch)
    run = "run", "--input", "in", *AS_TEXT, "--output", "a"
    write_jsonl("in/2.jsonl", old := documents(40, 3))
    cli(*run)
    cli("export", "a", "--dedup-lines", "--output", "out")
    write_jsonl("in/1.jsonl", new := documents(40, 4))
    cli(*run)
    cli("export", "a", "--dedup-lines", "--append", "--output", "out")
    pairs = [(text, left) for text, left in zip(old + new, model(old + new, set()), strict=True) if left]
    assert texts("out") == [left for _, left in pairs]
    assert manifest_of("out")["export"]["sources"][0]["cut_bytes"] == sum(
        len(text.encode()) - len(left.encode()) for text, left in pairs
    )


def test_it_is_refused_on_tokens_and_on_messages(cli):
    make(cli, "tokens", RARE[:2])
    assert "--tokenizer none" in cli("export", "tokens", "--dedup-lines", "--output", "out", code=2).err
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    make_of_records(cli, "chats", [chat], *AS_TEXT, "--chat-field", "messages")
    assert "conversations" in cli("export", "chats", "--dedup-lines", "--output", "out", code=2).err
