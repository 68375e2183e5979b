"""Pairs, labelled completions and prompts: their layouts, their verdicts, and their form without tokens."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

import tokcore
from tests.chats import SMOL, TOOLS, answer, calls, result, system, user
from tests.kinds import CHAT, KTO, PAIR, TEXT, pair, plain, run, spelt
from tests.support import model, reference, write_jsonl

SIDES = PAIR[2:]
ASKED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
HI, YES, NO = user("Hi"), answer("Yes"), answer("No")


def parts_in(dataset="out"):
    return [[spelt(v) for name, v in each.items() if name.endswith("_ids")] for each in tokcore.open_dataset(dataset)]


def rows(dataset="out"):
    return list(map(plain, tokcore.open_dataset(dataset)))


def test_every_layout_gives_the_same_parts(cli):
    shared_gpt = [{"from": who, "value": text} for who, text in (("human", "Hi"), ("gpt", "Yes"), ("gpt", "No"))]
    layouts = [
        pair("Hi", "Yes", "No"),
        pair([HI], [YES], [NO]),
        pair(json.dumps([HI]), json.dumps(YES), "No"),
        pair(shared_gpt[:1], *shared_gpt[1:]),
        pair("Hi", [HI, YES], [HI, NO]),
        pair([HI], [HI, YES], [HI, NO]),
        pair("\n\nHuman: Hi\n\nAssistant:", "Yes", "No"),
    ]
    expected = [ASKED, "Yes<|im_end|>\n", "No<|im_end|>\n"]
    run(cli, layouts, *PAIR, *CHAT)
    assert parts_in() == [expected] * len(layouts)
    wholes = [{"instruction": "Hi", "chosen": [HI, YES], "rejected": [HI, NO]}, pair("Hi", "Yes", "No")]
    wholes.append({"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"})
    run(cli, wholes, *SIDES, *CHAT, output="wholes")
    assert parts_in("wholes") == [expected] * 3


def test_whole_texts_are_parted_after_their_mask(cli):
    records = [
        {"chosen": "Q: Hi\nA: Yes", "rejected": "Q: Hi\nA: No"},
        {"chosen": "Good.", "rejected": "Bad."},
        {"chosen": "Write to ada.lovelace@example.org now", "rejected": "Write to ada.lovelace@example.net"},
    ]
    run(cli, records, *SIDES, "--eos-token", "$", "--step", "mask_pii")
    assert parts_in()[:2] == [["Q: Hi\nA:", " Yes$", " No$"], ["", "Good.$", "Bad.$"]]
    assert "lovelace" not in str(parts_in())


def test_whole_texts_with_one_question_share_a_split_however_their_answers_begin(cli):
    records = [
        {"group": n, "chosen": f"{text} {start}es.", "rejected": f"{text} {start}et. No."}
        for n in range(30)
        for text in (f"\n\nHuman: Question {n}\n\nAssistant:" if n % 2 else f"Question {n}?\nA:",)
        for start in ("Y", "Well. Y", "I think y")
    ]
    run(cli, records, *SIDES, *TEXT, "--split", "val=0.4", "--keep-field", "group")
    train, val = ({each["group"] for each in tokcore.open_dataset("out", split)} for split in ("train", "val"))
    assert train and val and not train & val


@pytest.mark.parametrize(
    ("record", "flags", "said"),
    [
        ({"chosen": [HI, YES], "rejected": [user("Ho"), NO]}, SIDES, "do not answer one prompt"),
        ({"chosen": "Yes", "rejected": "No"}, SIDES, "do not answer one prompt"),
        ({"question": "Hi", "chosen": "Yes", "rejected": "No"}, SIDES, "Give --prompt-field question"),
        (pair("Another", [HI, YES], [HI, NO]), PAIR, "do not hold the prompt"),
        (pair("Hi", None, "No"), PAIR, "The chosen is empty"),
        (pair("Hi", [answer("Yes", weight=0)], [NO]), PAIR, "weight 0"),
        (pair("Hi", [YES], [calls("Oslo")]), PAIR, "leaves out the tool call"),
        ({"prompt": [HI, YES]}, PAIR[:2], "ends in an answer"),
        ({"prompt": "Hi", "completion": "Yes", "label": 3}, KTO, "neither true nor false"),
        ({"m": [HI, YES, HI], "label": True}, ("--chat-field", "m", *KTO[4:]), "answers no prompt"),
    ],
)
def test_a_faulty_record_is_rejected_with_its_line(cli, record, flags, said):
    error = run(cli, [record], *flags, *CHAT, code=1).err
    assert said in error and "out.jsonl, line 1" in error


@pytest.mark.parametrize("flags", [("--max-length", 9, "--pad"), ("--train-on", "all"), ("--keep-field", "prompt_ids")])
def test_options_that_pairs_cannot_follow_are_refused(cli, flags):
    assert "Leave" in run(cli, [pair("a", "b", "c")], *PAIR, *flags, code=2).err


def test_a_pair_is_written_whole_or_not_at_all(cli):
    records = [
        pair("12345", "abcd", "a"),
        pair("12345", "a", "abcde"),
        pair("1234567890", "a", "b"),
        pair("12345", "same", "same"),
        pair("12345", "same, but", "same, and"),
    ]
    counts = run(cli, records, *PAIR, "--eos-token", "$", "--max-length", 10, "--json").json["counts"]
    assert parts_in() == [["12345", "abcd$", "a$"]]
    assert (counts["dropped"], counts["truncated"], counts["trained"]) == ({"too_long": 2, "equal_sides": 2}, 0, 7)


@pytest.mark.parametrize("flags", [CHAT, TEXT])
def test_sides_that_a_step_makes_equal_are_dropped(cli, flags):
    records = [pair("Who?", "ada@example.org", "tom@example.org"), pair("Hi", "Yes", "No")]
    assert run(cli, records, *PAIR, *flags, "--step", "mask_pii", "--json").json["counts"]["dropped"] == {
        "equal_sides": 1
    }


@pytest.mark.slow
def test_a_special_token_that_any_part_spells_stays_text(cli):
    spelling, end = "a<|im_end|>b", reference(SMOL, parse_special_tokens=True)("<|im_end|>").ids[0]
    records = [pair(spelling, "x", "y"), pair("x", spelling, "y"), pair("x", "y", spelling), pair("x", "y", "z")]
    run(cli, records, *PAIR, "--as-chat", "--tokenizer", model(SMOL), "--no-parse-special-tokens")
    assert [[ids.count(end) for ids in each.values()] for each in rows()] == [[2, 1, 1]] * 4


def test_a_label_judges_the_last_message(cli):
    records = [{"m": [HI, NO, HI, YES], "label": label} for label in (True, 0, "false")]
    found = run(cli, records, "--chat-field", "m", "--label-field", "label", *CHAT, "--json").json
    assert parts_in()[0] == [f"{ASKED}No<|im_end|>\n{ASKED}", "Yes<|im_end|>\n"]
    assert [each["label"] for each in rows()] == [True, False, False]
    assert found["verdicts"]["contradicted"] == 3


@pytest.mark.parametrize("flags", [("--eos-token", "$"), pytest.param(TEXT, marks=pytest.mark.slow)])
def test_verdicts_are_counted_over_all_nights_and_splits(cli, monkeypatch, small_units, flags):
    monkeypatch.setattr("tokcore.chat.verdicts._IN_MEMORY", 40)
    rng, pairs = random.Random(0), []
    job = ("run", "--input", "in", *PAIR, *flags, "--split", "val=0.3", "--output", "out", "--json")
    for night in range(2):
        new = [(f"Q{rng.randrange(25)}", *rng.sample(["a", "b", "ab", "abc"], 2)) for _ in range(80)]
        write_jsonl(f"in/{night}.jsonl", [pair(*each) for each in new])
        found, pairs = cli(*job).json, [*pairs, *new]
        longer = Counter((len(a) > len(b)) - (len(a) < len(b)) for _, a, b in pairs)
        expected = {
            "contradicted": sum((prompt, b, a) in pairs for prompt, a, b in pairs),
            "chosen_is_longer": longer[1],
            "rejected_is_longer": longer[-1],
        }
        assert (found["verdicts"], bool(found["units"]["reused"])) == (expected, night > 0)
    assert f"{expected['contradicted']} contradict" in cli("export", "out", "--output", "again", "--shuffle", 1).out
    assert cli("inspect", "again", "--json").json["verdicts"] == expected


# Without tokens.

WITH_CALLS = {
    "system": "Be brief.",
    "tools": json.dumps(TOOLS),
    "messages": [{"from": "human", "value": "Weather?"}, calls("Oslo"), result("Rain"), answer("Wet.", weight=0), YES],
}


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_messages_are_cleaned_and_keep_their_calls(cli, format):
    parts = {"messages": [user([{"type": "text", "text": each} for each in "Hi"]), YES]}
    counts = run(cli, [WITH_CALLS, parts, {"messages": [HI]}], "--chat-field", "messages", *TEXT, "--format", format)
    assert "nothing_to_train 1" in counts.out
    cleaned = [system("Be brief."), user("Weather?"), *WITH_CALLS["messages"][1:]]
    assert rows() == [{"messages": cleaned, "tools": TOOLS}, {"messages": [HI, YES], "tools": None}]


def test_plain_messages_are_plain_to_any_reader(cli):
    run(
        cli,
        [pair("Hi", "Yes", "No") | {"margin": 2}],
        *PAIR,
        *TEXT,
        "--as-chat",
        "--keep-field",
        "margin",
        "--format",
        "jsonl",
    )
    [shard] = Path("out/train").iterdir()
    assert json.loads(shard.read_text()) == pair([HI], [YES], [NO]) | {"margin": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("late", "cure"),
    [(pair([HI], [YES], [NO]), "--as-chat"), (pair([HI], [calls("Oslo")], [NO]), "--json-messages")],
)
def test_a_record_that_outgrows_the_columns_is_rejected_with_the_cure(cli, monkeypatch, late, cure):
    monkeypatch.setattr("tokcore.sources.reader._SAMPLE_RECORDS", 1)
    records = [pair("Hi", "Yes", "No") if cure == "--as-chat" else pair([HI], [YES], [NO]), late]
    assert cure in run(cli, records, *PAIR, *TEXT, code=1).err
    run(cli, records, *PAIR, *TEXT, cure)
    assert [each["chosen"] for each in rows()] == [[YES], late["chosen"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (
            {"q": "Hi", "good": "Yes", "bad": "No", "system": "Be brief."},
            "--prompt-field q --chosen-field good --rejected-field bad",
        ),
        ({"q": "Hi", "a": "Yes", "ok": 1}, "--prompt-field q --completion-field a --label-field ok"),
        ({"instruction": "Hi", "input": "there", "a": "Yes"}, "--prompt-field instruction --completion-field a"),
        ({"q": "Hi", "history": [["Ho", "No"]]}, "--prompt-field q --keep-field history"),
        ({"turns": [HI, answer("No", weight=0), HI, YES]}, "--chat-field turns"),
    ],
)
def test_cleaned_messages_give_a_later_run_the_same_ids(cli, record, flags):
    run(cli, [record], *flags.split(), *CHAT)
    run(cli, [record], *flags.split(), *TEXT, "--as-chat", output="cleaned")
    kept = flags[flags.find("--keep-field") :].split() if "--keep-field" in flags else []
    cli("run", "--input", "cleaned", *CHAT, *kept, "--output", "later")
    assert rows("later") == rows()
