"""What a held-out split has stays out of train, with no option."""

import pytest

import tokcore
from tests.exporting import drops_of, make, make_of_records, pages, shrink
from tests.support import files_in, texts_in
from tokcore.export.selectors import dedup

TEXTS = pages(60, 8)
CHAT = ("--chat-field", "m", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")
FIELDS = ("--prompt-field", "p", "--completion-field", "c", "--eos-token", ".")


def answered(answer):
    return [{"p": text, "c": answer} for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize("order", [("split", "whole"), ("whole", "split")])
def test_an_unsplit_copy_loses_the_held_out_documents_and_no_others(cli, monkeypatch, order):
    make(cli, "split", TEXTS, "--split", "val=0.2,test=0.1")
    make(cli, "whole", TEXTS)
    shrink(monkeypatch)
    counts = cli("export", *order, "--output", "out", "--json").json["counts"]
    held_out = texts_in("split", "val") + texts_in("split", "test")
    assert texts_in("out", "val") + texts_in("out", "test") == held_out != []
    assert texts_in("out") == [text for text in TEXTS if text not in held_out] * 2
    assert counts["dropped"] == {"held_out": len(held_out)}


def test_one_source_leaks_where_truncation_makes_two_texts_equal(cli):
    texts = [f"{text[:20]} {ending}" for text in TEXTS for ending in ("one", "two")]
    cli("export", make(cli, "a", texts, "--split", "val=0.3", "--max-length", 20), "--output", "out")
    held_out = texts_in("a", "val")
    assert texts_in("out") == [text for text in texts_in("a") if text not in held_out] != texts_in("a")


def test_nothing_is_digested_with_no_held_out_split(cli, monkeypatch):
    monkeypatch.delattr(dedup, "sha256_of_each")
    cli("export", make(cli, "a", TEXTS), make(cli, "b", TEXTS), "--output", "out")
    assert texts_in("out") == TEXTS * 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--dedup",)])
def test_another_answer_to_a_held_out_prompt_goes(cli, monkeypatch, options):
    make_of_records(cli, "a", answered(" yes"), *FIELDS, "--split", "val=0.3")
    make_of_records(cli, "b", answered(" no") + answered(" yes"), *FIELDS)
    cli("export", "b", "a", *options, "--output", "whole")
    shrink(monkeypatch)
    cli("export", "b", "a", *options, "--output", "out")
    assert files_in("out", "_tokcore/dropped/*") == files_in("whole", "_tokcore/dropped/*")
    prompts = [text.removesuffix(" yes.") for text in texts_in("out", "val")]
    assert prompts and {text.rpartition(" ")[0] for text in texts_in("out")} == set(TEXTS) - set(prompts)
    twins = [f"a.jsonl, line {TEXTS.index(each) + 1} (val record {n} of a)" for n, each in enumerate(prompts)]
    expected = [f"{verb} {twin}" for verb in ("has the prompt of", "repeats") for twin in twins]
    assert [each["evidence"] for each in drops_of(cli, "out", "held_out")] == expected


def test_a_source_that_is_split_by_a_field_holds_out_no_prompts(cli):
    make_of_records(cli, "a", answered(" yes"), *FIELDS, "--split", "val=0.3", "--split-by", "p")
    make_of_records(cli, "b", answered(" no"), *FIELDS)
    assert cli("export", "a", "b", "--output", "out", "--json").json["counts"]["dropped"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_conversations_that_open_with_a_greeting_do_not_share_a_prompt(cli, train_on):
    roles = ("assistant", "user", "assistant")
    for name, texts, split in (("a", TEXTS[:40], ("--split", "val=0.3")), ("b", TEXTS[40:], ())):
        chats = [[{"role": r, "content": c} for r, c in zip(roles, ("Hi!", t, "No."), strict=True)] for t in texts]
        make_of_records(cli, name, [{"m": each} for each in chats], *CHAT, "--train-on", train_on, *split)
    assert cli("export", "a", "b", "--output", "out", "--json").json["counts"]["dropped"] == {}
    assert len(tokcore.open_dataset("out", "val")) > 5
