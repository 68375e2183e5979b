"""Every kind of record, by every feature."""

import html
import json
from pathlib import Path

import pytest

import tokcore
from tests.exporting import pages
from tests.kinds import KINDS, plain, run, spelt
from tests.support import files_in, manifest_of, write_lines

TEXTS = pages(200, 40)
SPLIT = ("--split", "val=0.3")
ADDRESS = "ada@example.org"


def every_kind(*quick):
    """The kinds that are not `quick` are left to the slow tests."""
    cases = [
        pytest.param(each, id=name, marks=() if name in quick else pytest.mark.slow) for name, each in KINDS.items()
    ]
    return pytest.mark.parametrize("kind", cases)


def records_of(kind, numbers):
    return [kind.record(*TEXTS[3 * number : 3 * number + 3]) for number in numbers]


def rows(dataset, split="train"):
    return list(map(plain, tokcore.open_dataset(dataset, split)))


def text_of(row):
    return " ".join(spelt(value) if name.endswith("_ids") else json.dumps(value) for name, value in row.items())


@every_kind("pairs in Parquet", "tagged words", "pairs with calls")
def test_it_is_previewed_written_verified_shown_and_read(cli, kind):
    counts = run(cli, records_of(kind, range(5)), *kind.flags, "--json").json["counts"]
    assert cli("preview", "--input", "out.jsonl", *kind.flags, "--json").json["counts"]["tokens"] == counts["tokens"]
    assert manifest_of("out")["format_version"] == (1 if kind.columns == ("input_ids", "label") else 3)
    assert cli("verify", "out", "--sample", 5, "--json").json["sampled"] == 5
    data, found = tokcore.open_dataset("out"), rows("out")
    assert [tuple(each) for each in found] == [kind.columns] * 5
    if kind.has_tokens:
        assert counts["tokens"] == sum(len(v) for each in found for name, v in each.items() if name.endswith("_ids"))
    for batch in (next(data.batches(5)), next(data[::-1].batches(5))):
        again = [plain(dict(zip(batch, each, strict=True))) for each in zip(*batch.values(), strict=True)]
        assert again in (found, found[::-1])
    assert_stackable(kind, found, data.__getitems__(range(5)))
    assert len(next(iter(data.loader(batch_size=5)))[kind.columns[0]]) == 5
    longest = max(TEXTS[0].split()[:8], key=len)
    assert longest in cli("inspect", "out", "--record", 0).out
    cli("inspect", "out", "--html", "report.html")
    page = "".join(part.partition(">")[2] for part in Path("report.html").read_text().split("<"))
    assert longest in html.unescape(page)


def assert_stackable(kind, found, batch):
    for alone, stackable in zip(found, batch, strict=True):
        for name, value in alone.items():
            if not kind.has_tokens or name == "label" or (name == "input_ids" and "labels" not in alone):
                assert plain(stackable)[name] == value
                continue
            mask = stackable["attention_mask" if "labels" in alone else name.replace("ids", "attention_mask")]
            assert stackable[name].shape == batch[0][name].shape and stackable[name][mask > 0].tolist() == value


@every_kind("pairs")
def test_steps_filter_it_and_mask_every_part(cli, kind):
    secret = kind.record(*(f"{each} or {ADDRESS} today" for each in TEXTS[:3]))
    flags = (*kind.flags, "--step", "mask_pii", "--min-words", 20, "--json")
    counts = run(cli, [secret, kind.record("Too", "few", "words")], *flags).json["counts"]
    assert (counts["written"], counts["dropped"], counts["changed"]) == (1, {"too_few_words": 1}, {"mask_pii": 1})
    [row] = rows("out")
    assert "ada@" not in text_of(row) and text_of(row).count("today") == json.dumps(secret).count("today") - (
        "rejected" in secret and "prompt" not in secret  # Whole conversations have the prompt twice.
    )
    assert not any(b"ada@" in content for content in files_in("out").values())
    assert "Too" in cli("inspect", "out", "--dropped").out


@every_kind()
def test_records_with_one_prompt_share_a_split_in_a_mix_too(cli, kind):
    records = [kind.record(TEXTS[n % 20], TEXTS[20 + n], TEXTS[100 + n]) for n in range(60)]
    run(cli, [each | {"group": n % 20} for n, each in enumerate(records)], *kind.flags, *SPLIT, "--keep-field", "group")
    train, val = ({each["group"] for each in rows("out", split)} for split in ("train", "val"))
    assert train and val and not train & val
    run(cli, [kind.record(TEXTS[n], *TEXTS[170 + n : 172 + n]) for n in range(20)], *kind.flags, output="more")
    counts = cli("export", "out", "more", "--output", "both", "--json").json["counts"]
    assert counts["dropped"] == {"held_out": len(val)}


@every_kind("pairs in Parquet")
def test_an_export_dedups_and_shuffles_it(cli, kind):
    run(cli, records_of(kind, [*range(12), 3]), *kind.flags)
    counts = cli("export", "out", "--output", "again", "--dedup", "--shuffle", 1, "--json").json["counts"]
    assert counts["dropped"] == {"duplicate": 1}
    before, after = rows("out")[:12], rows("again")
    assert before != after and sorted(before, key=str) == sorted(after, key=str)
    cli("verify", "again")


@every_kind()
def test_an_export_drops_near_duplicates_and_leaks(cli, kind):
    texts = pages(3, 150, seed=1)
    changed = [f"{each.partition(' ')[0]}x {each.partition(' ')[2]}" for each in texts]
    others = [kind.record(texts[0], *TEXTS[30:32]), kind.record(texts[0], *texts[:0:-1])] if kind.has_answers else []
    run(cli, [*records_of(kind, range(4)), kind.record(*texts), kind.record(*changed), *others], *kind.flags)
    last = 2 if "rejected" in kind.record("", "", "") else int(kind.has_answers)
    items = write_lines("items.txt", [TEXTS[0], TEXTS[6 + last]])
    counts = cli("export", "out", "--output", "again", "--near-dedup", "--decontaminate", items, "--json").json[
        "counts"
    ]
    assert counts["dropped"] == {"contaminated": 2, "near_duplicate": 1}
    assert rows("again") == [each for number, each in enumerate(rows("out")) if number not in (0, 2, 5)]


@every_kind()
def test_what_it_cannot_do_is_refused_and_never_advised(cli, kind):
    run(cli, records_of(kind, range(2)), *kind.flags)
    for flags in (("--pack", 512), ("--labels",), ("--format", "nanogpt")):
        said = cli("export", "out", "--output", "again", *flags, code=2).err
        assert flags[0] in said and ("eave that out" in said or "Give one of" in said)
    run(cli, TEXTS[:2], *(() if kind.has_tokens else ("--tokenizer", "none")), output="documents")
    assert "xport them apart" in cli("export", "out", "documents", "--output", "again", code=2).err
    advice = cli("export", "out", "--output", "again", "--format", "parquet").out
    assert "open_dataset('again')" in advice and "SFTTrainer" not in advice
    assert ("transformers.Trainer(" in advice) == ("input_ids" in kind.columns)
    assert ("RewardTrainer" in advice) == ("rejected" in kind.record("", "", ""))
