"""`tokcore find`."""

import json
import random
from pathlib import Path

import pytest

import tokcore
from tests import kinds
from tests.support import BERT, GPT2, model, write, write_jsonl, write_lines
from tokcore.core.ragged import Ragged
from tokcore.encoders.spelling import Speller
from tokcore.tools import search

WORDS = ["Über", "naïve", "river", "Rivers", "stone", "the", "THE", "a", "1984", "Straße", "Ωμέγα", "x"]
LAYOUTS = {
    "bin": ((), None),
    "Parquet, padded": (("--format", "parquet", "--pad", "--max-length", 400), None),
    "text": (("--tokenizer", "none", "--format", "jsonl.zst"), None),
    "splits": (("--split", "val=0.3"), ("--shuffle", 1)),
    "concat": ((), ("--pack", 16, "--no-eos", "--shuffle", 1, "--shard-tokens", 3000)),
    "best-fit": ((), ("--pack", 48, "--pack-mode", "best-fit", "--no-eos", "--shuffle", 1)),
    "epochs": ((), ("--max-epochs", 3, "--pack", 40, "--no-eos", "--shuffle", 1)),
    "nanogpt": ((), ("--format", "nanogpt", "--no-eos")),
    "llmc": (("--tokenizer", GPT2, "--eos"), ("--format", "llmc", "--shard-tokens", 300)),
}


def found(cli, dataset, phrase, *flags):
    result = cli("find", dataset, "--limit", 0, "--json", *flags, "--", phrase).json
    assert result["documents"] == len(result["matches"])
    return sorted(each["line"] for each in result["matches"])


def plain(text):
    return " ".join(text.casefold().split())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_it_finds_what_python_does_in_the_input(cli, monkeypatch, layout):
    monkeypatch.setattr(search, "_TASK_TOKENS", 4000)
    monkeypatch.setattr(search, "_BATCH_TOKENS", 1500)
    rng, (run, export) = random.Random(0), LAYOUTS[layout]
    # No more than two pieces in a best-fit row, since the order of more is not stored.
    most = 7 if layout == "best-fit" else 40
    spaces = [" ", " ", " ", "\n", " \t", "\xa0"]
    texts = ["".join(rng.choice(WORDS) + rng.choice(spaces) for _ in range(rng.randint(1, most))) for _ in range(90)]
    texts = [f"{number} {text}" for number, text in enumerate(texts, 100)]
    cli(
        "run",
        "--input",
        write_jsonl("a.jsonl", texts),
        *(model(GPT2) if e == GPT2 else e for e in run),
        "--output",
        "a",
    )
    cli("export", "a", *export, "--output", "out") if export else Path("a").rename("out")
    for text in rng.sample(texts, 20):
        words = text.split()
        start = rng.randrange(len(words))
        phrase = "  ".join(words[start : start + rng.randint(1, 4)])[rng.randrange(2) :].swapcase() or "x"
        assert found(cli, "out", phrase) == [n for n, each in enumerate(texts, 1) if plain(phrase) in plain(each)], (
            phrase
        )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["concat", "best-fit"])
def test_a_phrase_across_any_cut_of_a_long_document(cli, monkeypatch, mode):
    monkeypatch.setattr(search, "_BATCH_TOKENS", 200)
    words = [f"wört{number}" for number in range(60)]
    cli("run", "--input", write_lines("a.txt", ["short", " ".join(words), "wört3 other"]), "--output", "a")
    cli("export", "a", "--pack", 37, "--pack-mode", mode, "--no-eos", "--shuffle", 3, "--output", "out")
    assert [found(cli, "out", " ".join(words[n : n + 3])) for n in range(58)] == [[2]] * 58
    assert found(cli, "out", "wört") == [2, 3]
    if mode == "concat":
        assert found(cli, "out", " ".join(words)) == [2]
    else:
        assert "longer than the dataset's rows of 37 tokens" in cli("find", "out", " ".join(words[:9]), code=2).err


@pytest.mark.parametrize("name", [GPT2, BERT, "google-t5/t5-small", "elmo", "none"])
@pytest.mark.slow
def test_it_does_not_matter_how_a_tokenizer_cuts_or_respells(cli, name):
    texts = ["We don't tokenize (much) at the Café\nRouge, a.k.a. C++.", "A therapist at the cafe.", "the rapist"]
    tokenizer = model(name) if "/" in name else name
    cli("run", "--input", write_jsonl("a.jsonl", texts), "--tokenizer", tokenizer, "--output", "out")
    for phrase in ("DON'T TOKENIZE (MUCH)", "kenize(much)at", "cafe\u0301 rouge ,", "a.k.a. c++"):
        assert found(cli, "out", phrase) == [1], phrase
    assert [found(cli, "out", each) for each in ("therapist", "the rapist", "rouge a", "c++. a")] == [[2], [3], [], []]


@pytest.mark.slow
def test_chinese_is_found_and_what_became_unknown_is_refused(cli):
    write_lines("a.txt", ["我们在北京工作", "天上 🙂"])
    for name in (GPT2, BERT):
        cli("run", "--input", "a.txt", "--tokenizer", model(name), "--output", "out", "--overwrite")
        assert found(cli, "out", "北京") == [1]
    assert "has no token for some of the phrase" in cli("find", "out", "🙂", code=2).err


@pytest.mark.parametrize("name", kinds.KINDS)
def test_every_kind_of_record_can_be_searched(cli, name):
    kind = kinds.KINDS[name]
    kinds.run(cli, [kind.record(f"question{n}", f"good answer {n}", f"bad reply {n}") for n in range(3)], *kind.flags)
    assert found(cli, "out", "Question1") == [2]
    assert found(cli, "out", "good  answer 2") == ([3] if kind.has_answers else [])


def test_targets_are_searched_and_records_on_one_line_are_counted_apart(cli):
    write("a.json", json.dumps([{"text": f"ask {n}", "goal": f"reply {n % 2}"} for n in range(5)]))
    cli("run", "--input", "a.json", "--target-field", "goal", "--output", "out")
    assert [each.record for each in tokcore.find("out", "REPLY 0").matches] == [0, 2, 4]
    assert tokcore.find("out", "ask 0 reply").documents == 0


def test_it_counts_all_and_lists_a_few_as_text(cli):
    texts = [f"{'far ' * 40}near \x1b[31m needle {n} {'off ' * 40}" for n in range(30)]
    cli("run", "--input", write_jsonl("a.jsonl", texts), "--output", "out")
    said = cli("find", "out", "needle", "--limit", 2).out
    assert said.startswith("30 documents hold the phrase, in version 1 of out") and said.count("a.jsonl, line") == 2
    assert "a.jsonl, line 2: record 1 of train" in said and r"far near \x1b[31m needle 1 off" in said
    context = tokcore.find("out", "needle").matches[0].context
    assert len(context) < 140 and context[:3] == context[-3:] == "..."


def test_masked_and_excluded_text_is_not_shown(cli):
    write_jsonl("a.jsonl", [{"id": name, "text": f"A note by {name}, {name}@corp.com"} for name in ("ann", "bob")])
    job = ("run", "--input", "a.jsonl", "--step", "exclude ids=ids.txt", "--step", "mask_pii", "--output", "a")
    write_lines("ids.txt", ["id", "nobody"])
    cli(*job)
    cli("export", "a", "--pack", 20, "--no-eos", "--output", "out")
    said = cli("find", "out", "bob@corp.com").out
    assert said.startswith("0 documents") and "corp.com" not in said
    write_lines("ids.txt", ["id", "bob"])
    cli(*job)
    for stale in ("out", "a@1"):
        assert [each.context and each.context[:13] for each in tokcore.find(stale, "note").matches] == [
            "A note by ann",
            None,
        ]
        assert "bob" not in cli("find", stale, "note").out
    assert tokcore.find("a", "note").documents == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "Give the text to look for"),
        (("  ",), "The phrase is blank"),
        (("a" * 1001,), "the limit is 1,000"),
        (("--", "blue", "scarf"), "Unrecognized arguments: scarf"),
        (("a", "--split", "val"), "has no split 'val'"),
    ],
)
def test_a_wrong_call_is_refused(cli, arguments, said):
    cli("run", "--input", write_lines("a.txt", ["a"]), "--output", "out")
    assert said in cli("find", "out", *arguments, code=2).err


def test_ids_are_spelt_whole_however_long_their_tokens():
    tokens = [b"", b"a", b"12345678", b"123456789", bytes(range(1, 200))]
    rows = [[4] * 50, [], [0, 1, 2, 3, 4, 3], [1]]
    spelt = Speller(tokens).text_of(Ragged.from_lists(rows)).to_bytes().to_pylist()
    assert spelt == [b"".join(tokens[each] for each in row) for row in rows]
