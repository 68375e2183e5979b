"""--near-dedup, beside a plain reading of its definition."""

import random
import re
import textwrap
import unicodedata

import pytest

from tests.exporting import drops_of, make, make_of_records, pages, shrink
from tests.support import BERT, GPT2, files_in, manifest_of, model, texts_in, write


def similarity(*texts):
    words = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    a, b = ({tuple(each[i : i + 5]) for i in range(len(each) - 4)} for each in words)
    return len(a & b) / len(a | b)


def edited(text, changes, rng):
    words = text.split()
    for place in rng.sample(range(len(words)), changes):
        words[place] = f"new{rng.randrange(10**9)}"
    return " ".join(words)


def lines_dropped(cli, dataset="out"):
    lost = manifest_of(dataset)["counts"]["dropped"]
    return [each["line"] for each in drops_of(cli, dataset, "near_duplicate")] if lost else []


@pytest.mark.slow
def test_planted_copies_go_by_their_true_similarity_however_the_work_is_cut(cli, monkeypatch):
    rng, originals = random.Random(0), pages(150)
    copies = [edited(text, number % 10, rng) for number, text in enumerate(originals)]
    make(cli, "a", originals)
    make(cli, "b", copies)
    cli("export", "a", "b", "--near-dedup", "--output", "whole", "--workers", 1)
    shrink(monkeypatch)
    cli("export", "a", "b", "--near-dedup", "--output", "out", "--workers", 2)
    for pattern in ("train/*", "_tokcore/dropped/*"):
        assert files_in("out", pattern) == files_in("whole", pattern)
    kept, true = texts_in("out"), list(map(similarity, originals, copies))
    assert kept[:150] == originals and min(true) < 0.6
    assert all(copy in kept for copy, each in zip(copies, true, strict=True) if each < 0.8)
    assert not any(copy in kept[150:] for copy, each in zip(copies, true, strict=True) if each >= 0.9)
    for drop in drops_of(cli, "out", "near_duplicate"):
        row = drop["line"] - 1
        twin = f"a.txt, line {row + 1} (train record {row} of a)"
        assert drop["evidence"] == f"{int(100 * true[row] + 1e-9)}% similar to {twin}"
    cli("verify", "out")
    cli("export", "a", "b", "--near-dedup", "--near-dedup-threshold", 0.5, "--output", "low")
    assert all(true[copies.index(copy)] < 0.6 for copy in texts_in("low")[150:])


@pytest.mark.slow
@pytest.mark.parametrize("order", ["in order", "at random"])
def test_a_chain_does_not_collapse(cli, monkeypatch, order):
    words = pages(1, 700)[0].split()
    texts = [" ".join(words[start : start + 204]) for start in range(0, 490, 7)]
    if order == "at random":
        random.Random(0).shuffle(texts)
    shrink(monkeypatch)
    cli("export", make(cli, "a", texts), "--near-dedup", "--output", "out")
    kept = texts_in("out")
    assert 10 < len(kept) < 25
    assert all(similarity(a, b) < 0.9 for number, a in enumerate(kept) for b in kept[:number])
    for drop in drops_of(cli, "out", "near_duplicate"):
        twin = int(re.search(r"line (\d+)", drop["evidence"])[1])
        assert twin < drop["line"] and texts[twin - 1] in kept and similarity(texts[twin - 1], drop["text"]) >= 0.8


@pytest.mark.slow
def test_a_crowd_of_copies_leaves_the_first_and_a_warning(cli, monkeypatch):
    (page,) = pages(1, 40)
    make(cli, "crowd", [f"{page} {number}" for number in range(600)])
    shrink(monkeypatch)
    result = cli("export", make(cli, "a", pages(700, 6, seed=1)), "crowd", "--near-dedup", "--output", "out", "--quiet")
    assert texts_in("out")[700:] == [f"{page} 0"]
    assert "crowd lost over half of its 600 documents: 599 dropped as near_duplicate" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, BERT, "FacebookAI/xlm-roberta-base", "spiece.model"])
def test_case_punctuation_and_wrapping_hide_no_copy(cli, tokenizer):
    text, rng = "Café für die Straße " + pages(1, 20)[0], random.Random(0)
    copies = [
        text.upper(),
        textwrap.fill(text, 30).replace("\n", "\r\n"),
        "“" + text.replace(" ", ", ").title() + "…”",
        unicodedata.normalize("NFD", text).replace(" ", "\u00a0 "),
    ]
    chinese = ["".join(rng.choices("一二三四五六十人大中上下山水日月木本子学生年国", k=60)) for _ in range(2)]
    if tokenizer == "spiece.model":  # T5 knows no Chinese.
        tokenizer, chinese = write(tokenizer, (model("google-t5/t5-small") / tokenizer).read_bytes()), pages(2, 20, 1)
    wrapped = "\n".join(textwrap.wrap(chinese[0], 17))
    make_of_records(cli, "a", [text, *copies, *chinese, wrapped], "--tokenizer", tokenizer)
    cli("export", "a", "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [2, 3, 4, 5, 8]


@pytest.mark.parametrize("tokenizer", ["bytes", GPT2, BERT])
def test_signs_in_formulas_and_code_count(cli, tokenizer):
    signs = ["+", "-", "*", "/", "%", "<", ">", "<=", "==", "!=", "&", "|", "^", "**", "-=", "=", "≤", "÷"]
    texts = [f"def pick(low, high):\n    return low {sign} high if low else high" for sign in signs]
    texts += [f"so we find that x{sign}y is what is left" for sign in "+-*/"]
    copies = [texts[0].upper(), "So, we find that x * y is what is left."]
    make_of_records(cli, "a", [*texts, *copies], "--tokenizer", tokenizer)
    cli("export", "a", "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [len(texts) + 1, len(texts) + 2]


def test_a_minus_counts_but_the_punctuation_of_prose_does_not(cli):
    texts = [
        "the answer to this one is 5",
        "the answer to this one is -5",
        "a well known ferry and or barge is 50 full",
    ]
    copies = [
        "The answer to this one is \u22125.",
        "A well-known ferry and/or barge is 50% full!",
        "> A *well known* ferry - and, or barge -- is **50** full",
        "* a well known\n* ferry and or\n======\n+ barge is (50) full",
        "a well known: * ferry and or barge. * Is 50 full",
    ]
    make_of_records(cli, "a", texts + copies, "--tokenizer", "bytes")
    cli("export", "a", "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [4, 5, 6, 7, 8]


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--chat-field", "m", "--train-on", "all"), ("--parse-special-tokens",)])
def test_a_shared_system_prompt_makes_no_copies_of_conversations_with_no_mask(cli, options):
    system, said = pages(1, 600)[0], pages(12, 20, 1)
    exchanges = [*zip(said[:6], said[6:], strict=True), (said[0].replace(" ", ", ", 1), said[6])]
    roles, records = ("system", "user", "assistant"), []
    for each in exchanges:
        chat = [{"role": r, "content": c} for r, c in zip(roles, (system, *each), strict=True)]
        text = "".join("<|im_start|>{role}\n{content}<|im_end|>\n".format(**message) for message in chat)
        records.append({"m": chat, "text": text})
    make_of_records(cli, "a", records, *options, "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
    cli("export", "a", "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [7]


def test_short_texts_are_copies_only_of_themselves(cli):
    texts = ["yes", "no", "C++", "C#", "!!!", "???", "🙂", "🙁", "one two three four", "one two three five", "好"]
    cli("export", make(cli, "a", [*texts, *texts], "--max-length", 30, "--pad"), "--near-dedup", "--output", "out")
    assert texts_in("out") == texts


def test_a_shared_system_prompt_makes_no_copies(cli):
    system, refusal, questions = pages(1, 600)[0], pages(1, 60, 1)[0], pages(20, 6, 2)
    exchanges = [(each, answer) for each in questions for answer in ("positive", refusal)]
    exchanges += [(questions[0], pages(1, 12, 3)[0]), (questions[3], refusal + " Sorry.")]
    roles = ("system", "user", "assistant")
    chats = [[{"role": r, "content": c} for r, c in zip(roles, (system, *each), strict=True)] for each in exchanges]
    chat = ("--chat-field", "m", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
    cli("export", make_of_records(cli, "a", [{"m": each} for each in chats], *chat), "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [42]


@pytest.mark.parametrize(
    "options",
    [
        ("--pair-field", "other", "--tokenizer", BERT),
        ("--pair-field", "other", "--tokenizer", "FacebookAI/roberta-base"),
        ("--target-field", "other"),
        ("--label-field", "other"),
    ],
)
def test_another_question_answer_or_label_makes_another_record(cli, options):
    (page,), others = pages(1, 200), pages(2, 6, 1)
    records = [{"text": f"{page} {number}", "other": others[number % 2]} for number in range(4)]
    cli("export", make_of_records(cli, "a", records, *options), "--near-dedup", "--output", "out")
    assert lines_dropped(cli) == [3, 4]


@pytest.mark.slow
def test_held_out_documents_win_over_train_and_not_over_each_other(cli, monkeypatch):
    texts = pages(60, 30)
    make(cli, "a", texts)
    for name in ("val", "test"):
        make(cli, name, [f"{text} {name}" for text in texts], "--split", f"{name}=0.5")
    shrink(monkeypatch)
    cli("export", "a", "val", "test", "--near-dedup", "--output", "out")
    held_out = {name: texts_in(name, name) for name in ("val", "test")}
    assert {name: texts_in("out", name) for name in held_out} == held_out
    leaked = {text.rpartition(" ")[0] for each in held_out.values() for text in each}
    assert texts_in("out") == [text for text in texts if text not in leaked] != []


def test_a_twin_that_another_selector_drops_does_not_count(cli):
    (page,), (leak,) = pages(1, 200), pages(1, 13, 1)
    make(cli, "a", [f"{page} {leak}", page, page, f"{page} more"])
    options = ("--dedup", "--near-dedup", "--decontaminate", write("items.txt", leak), "--json")
    counts = cli("export", "a", *options, "--output", "out").json["counts"]
    assert texts_in("out") == [page]
    assert counts["dropped"] == {"contaminated": 1, "duplicate": 1, "near_duplicate": 1}
