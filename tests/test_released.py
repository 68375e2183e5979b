"""Datasets that a release wrote. They must open in every later one, so they are never rewritten."""

import csv
import json
import shutil
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

import tokcore
import tokcore_beam
from tests.support import ROOT, files_in, manifest_of, texts_in, write

RELEASED = ROOT / "tests/released/format-1"


@pytest.fixture
def rows():
    with (RELEASED / "input.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def ids_of(text):
    return [byte + 1 for byte in text.encode()]


@pytest.mark.parametrize("name", ["bin", "parquet", "packed", "nanogpt"])
def test_it_verifies_and_can_be_inspected(cli, rows, name):
    cli("verify", RELEASED / name)
    assert cli("inspect", RELEASED / name, "--json").json["counts"]["written"] == len(rows)


@pytest.mark.parametrize("name", ["bin", "parquet"])
def test_its_records_are_whole(cli, rows, name):
    """`parquet` was made with --max-length 12 --pad, labels and a kept field; `bin` with a line feed for EOS."""
    for record, row in zip(tokcore.open_dataset(RELEASED / name), rows, strict=True):
        ids = ids_of(row["text"])
        if name == "bin":
            assert record["input_ids"].tolist() == [*ids, 11]
        else:
            assert record["input_ids"].tolist() == (ids + [0] * 12)[:12]
            assert (record["attention_mask"].sum(), record["label"]) == (min(len(ids), 12), int(row["label"]))
        assert record["id"] == row["id"]
    assert cli("inspect", RELEASED / name, "--record", 2, "--json").json["record"]["line"] == 4


@pytest.mark.parametrize("name", ["packed", "nanogpt"])
def test_an_export_holds_every_token(rows, name):
    held = [i for record in tokcore.open_dataset(RELEASED / name) for i in record["input_ids"].tolist() if i]
    assert held == ids_of("".join(row["text"] + "\n" for row in rows))


@pytest.mark.parametrize("name", ["bin", "parquet"])
def test_the_same_job_gives_the_same_bytes(cli, name):
    released = manifest_of(RELEASED / name)
    options = {key: value for key, value in released["options"].items() if key != "field_types"}
    tokcore_beam.run(input=RELEASED / "input.csv", output="out", **options)
    for pattern in ("train/*", "_tokcore/sidecars/*/*"):
        assert files_in("out", pattern) == files_in(RELEASED / name, pattern) != {}


def test_no_words_at_least_still_means_no_limit(cli):
    job = ("run", "--input", RELEASED / "input.csv", "--output", "out", "--json", "--min-words", 0)
    cli(*job)
    manifest = manifest_of("out")
    manifest["options"]["min_words"] = 0  # As the first release recorded it.
    write("out/manifest.json", json.dumps(manifest))
    assert cli(*job).json["units"]["processed"] == 0


PAGED = ROOT / "tests/released/format-2"  # Written with pages of one unit, in place of a thousand.


def test_a_paged_dataset_is_whole(cli):
    assert cli("verify", PAGED / "paged", "--json").json["counts"]["read"] == 9
    assert texts_in(PAGED / "paged") == ["one fish", "old fish", "new fish", "this one has a star"]
    assert texts_in(PAGED / "paged", "val") == ["two fish", "red fish", "über fish"]
    shown = cli("inspect", PAGED / "paged", "--record", 3, "--json").json
    assert (shown["format_version"], shown["record"]["source"][-5:], shown["record"]["line"]) == (2, "c.txt", 3)
    (drop,) = cli("inspect", PAGED / "paged", "--dropped", "--json").json["dropped"]
    assert (drop["source"][-5:], drop["line"]) == ("a.txt", 3)


TUNED = ROOT / "tests/released/f591a02"  # Made with the bytes tokenizer, and a line feed for EOS.
NO_LOSS = -100


def records_in(name):
    return [json.loads(line) for line in (TUNED / f"in/{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def rendered(messages):
    """The ids and labels that in/turns.jinja gives."""
    ids, labels = [], []
    for message in messages:
        head, said = ids_of(f"{message['role']}:"), ids_of(message["content"] + "\n")
        ids += head + said
        labels += [NO_LOSS] * len(head) + (said if message["role"] == "assistant" else [NO_LOSS] * len(said))
    return ids, labels


def lists_in(name, *columns):
    return [tuple(record[each].tolist() for each in columns) for record in tokcore.open_dataset(TUNED / name)]


@pytest.mark.parametrize("name", ["plain", "conversations", "targets", "targets-parquet", "mix"])
def test_a_sample_verifies_and_has_a_report(cli, name):
    cli("verify", TUNED / name)
    cli("inspect", TUNED / name, "--html", "report.html")
    assert name in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["plain", "conversations", "targets", "targets-parquet"])
def test_a_samples_export_has_the_same_records(cli, name):
    cli("export", TUNED / name, "--output", "out")
    columns = [column for column, value in tokcore.open_dataset(TUNED / name)[0].items() if hasattr(value, "tolist")]
    assert lists_in(Path("out").absolute(), *columns) == lists_in(name, *columns)


def test_plain_records_keep_their_fields_and_their_drops(cli):
    kept = [each for each in records_in("plain") if each["text"] != "no"]
    assert lists_in("plain", "input_ids") == [(ids_of(each["text"] + "\n"),) for each in kept]
    found = [(record["id"], json.loads(record["tags"])) for record in tokcore.open_dataset(TUNED / "plain")]
    assert found == [(each["id"], each["tags"]) for each in kept]
    (drop,) = cli("inspect", TUNED / "plain", "--dropped", "--json").json["dropped"]
    assert (drop["reason"], drop["line"]) == ("too_few_words", 2)


def test_conversations_keep_their_masks():
    expected = [rendered(each["messages"]) for each in records_in("conversations")]
    assert lists_in("conversations", "input_ids", "labels") == expected


@pytest.mark.parametrize("name", ["targets", "targets-parquet"])
def test_targets_are_the_labels(name):
    expected = [(ids_of(each["text"] + "\n"), ids_of(each["answer"] + "\n")) for each in records_in("targets")]
    assert lists_in(name, "input_ids", "labels") == expected


def test_a_packed_mix_holds_whole_documents_of_both_sources():
    plain = [ids_of(each["text"] + "\n") for each in records_in("plain")]
    chats = [rendered(each["messages"]) for each in records_in("conversations")]
    # Nothing predicts a document's first token, so its label is left out.
    known = [(ids, ids[1:]) for ids in plain] + [(ids, labels[1:]) for ids, labels in chats]
    found = []
    for ids, labels, lengths in lists_in("mix", "input_ids", "labels", "seq_lengths"):
        ends = list(accumulate(lengths))
        found += [(ids[start:end], labels[start + 1 : end]) for start, end in pairwise([0, *ends])]
    assert len(found) == manifest_of(TUNED / "mix")["counts"]["written"]
    assert {known.index(each) < len(plain) for each in found} == {True, False}


def test_a_rerun_makes_a_released_dataset_anew_with_the_same_shards(cli):
    shutil.copytree(TUNED / "targets", "out")
    job = ("run", "--input", TUNED / "in/targets.jsonl", "--target-field", "answer", "--eos-token", "\n")
    assert [cli(*job, "--output", "out", "--json").json["units"]["processed"] for _ in range(2)] == [1, 0]
    assert files_in("out", "train/*") == files_in(TUNED / "targets", "train/*") != {}


ANY_RECORDS = ROOT / "tests/released/format-3"


def lines_in(name):
    return [json.loads(line) for line in (ANY_RECORDS / f"in/{name}.jsonl").read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize("name", ["text", "text@monday", "messages", "pairs", "tags"])
def test_format_3_verifies(cli, name):
    cli("verify", ANY_RECORDS / name)
    assert cli("inspect", ANY_RECORDS / name, "--json").json["format_version"] == 3


def test_text_has_both_its_versions_and_serves_as_input(cli):
    both = lines_in("monday") + lines_in("tuesday")
    assert list(tokcore.open_dataset(ANY_RECORDS / "text", version="monday")) == lines_in("monday")
    assert list(tokcore.open_dataset(ANY_RECORDS / "text")) == both
    cli("run", "--input", ANY_RECORDS / "text", "--output", "out")
    assert texts_in("out") == [each["text"] for each in both]


def test_pairs_keep_their_sides():
    pairs, sides = lines_in("pairs"), ("chosen", "rejected")
    assert list(tokcore.open_dataset(ANY_RECORDS / "messages")) == [
        {name: [{"role": "assistant" if name in sides else "user", "content": text}] for name, text in pair.items()}
        for pair in pairs
    ]
    assert lists_in(ANY_RECORDS / "pairs", "prompt_ids", "chosen_ids", "rejected_ids") == [
        (ids_of(f"user:{pair['prompt']}\nassistant:"), *(ids_of(pair[side] + "\n") for side in sides)) for pair in pairs
    ]


def test_tags_are_on_their_words_first_tokens():
    for (ids, labels), given in zip(
        lists_in(ANY_RECORDS / "tags", "input_ids", "labels"), lines_in("tags"), strict=True
    ):
        assert ids == ids_of("".join(f" {word}" for word in given["tokens"]))
        words = zip(given["tokens"], given["tags"], strict=True)
        assert labels == [label for word, tag in words for label in [tag, *[NO_LOSS] * len(word)]]
