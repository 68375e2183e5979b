"""Records that belong together share a split, and a share that is plainly wrong is refused."""

import hashlib

import pytest

import tokcore
from tests.chats import CHATML, answer, system, user
from tests.support import sentences, write, write_jsonl

JOB = ("run", "--input", "a.jsonl", "--tokenizer", "bytes", "--output", "out", "--overwrite", "--keep-field", "n")


def held_out(cli, records, *options):
    write_jsonl("a.jsonl", [each | {"n": number} for number, each in enumerate(records)])
    cli(*JOB, "--split", "val=0.3", *options)
    return [each["n"] for each in tokcore.open_dataset("out", "val")]


def drawn(keys, share=0.3):
    """By the rule in the manual."""
    return [n for n, key in enumerate(keys) if int(hashlib.sha256(key.encode()).hexdigest()[:16], 16) < share * 2**64]


def test_examples_that_share_a_prompt_share_a_split(cli):
    write("t.jinja", CHATML)
    pairs = [(prompt, f"answer {number}") for prompt in sentences(30) for number in range(3)]
    expected = drawn(prompt for prompt, _ in pairs)
    chats = [{"m": [user(prompt), answer(text), user(text), answer("Yes")]} for prompt, text in pairs]
    assert held_out(cli, chats, "--chat-field", "m", "--chat-template", "t.jinja") == expected != []
    strings = [{"p": prompt, "c": text} for prompt, text in pairs]
    assert (
        held_out(cli, strings, "--prompt-field", "p", "--completion-field", "c", "--chat-template", "t.jinja")
        == expected
    )
    greeted = [{"m": [system("S"), answer("Welcome"), user(prompt), answer(text)]} for prompt, text in pairs]
    found = held_out(cli, greeted, "--chat-field", "m", "--chat-template", "t.jinja")
    assert found == drawn(f"S\n\x1e\nWelcome\n\x1e\n{prompt}" for prompt, _ in pairs)


def test_a_step_moves_no_record_to_another_split(cli):
    write("s.py", "def shout(text):\n    return text.upper() + '!'\n")
    texts = sentences(60)
    assert held_out(cli, [{"text": each} for each in texts], "--step", "s.py:shout") == drawn(texts)


def test_a_field_groups_records_and_a_seed_draws_anew(cli):
    records = [
        {"text": text, "site": {"id": n % 20 if n % 3 else str(n % 20)}} for n, text in enumerate(sentences(100))
    ]
    assert held_out(cli, records, "--split-by", "site.id") == drawn(str(n % 20) for n in range(100))
    assert held_out(cli, records, "--split-seed", 7) == drawn(f"7\n{each['text']}" for each in records)
    assert "Check --split-by" in cli(*JOB, "--split", "val=0.3", "--split-by", "sight", code=2).err
    assert "needs --split" in cli(*JOB, "--split-by", "site.id", code=2).err
    write_jsonl("a.jsonl", [*records, {"text": "lonely", "n": 1}, records[0] | {"n": 1}])
    assert (
        "line 101: the field 'site.id' is empty" in cli(*JOB, "--split", "val=0.3", "--split-by", "site.id", code=1).err
    )


@pytest.mark.parametrize("part", [slice(2000), slice(-2000, None)])
def test_input_that_was_chosen_by_the_same_hash_is_refused(cli, part):
    texts = sorted(sentences(20_000, most_words=2), key=lambda text: hashlib.sha256(text.encode()).digest())[part]
    write_jsonl("a.jsonl", [{"text": text, "n": 1} for text in texts])
    assert "--split-seed" in cli(*JOB, "--split", "val=0.02", code=1).err
    cli(*JOB, "--split", "val=0.02", "--split-seed", 1)
    assert 20 < len(tokcore.open_dataset("out", "val")) < 60


@pytest.mark.parametrize("seed", range(6))
def test_a_few_large_groups_explain_an_uneven_share(cli, seed):
    records = [{"text": "a", "site": int(number**0.3)} for number in range(4000)]
    sites = [f"{seed}\n{each['site']}" if seed else str(each["site"]) for each in records]
    assert held_out(cli, records, "--split-by", "site", "--split-seed", seed) == drawn(sites)


def test_a_dataset_with_nothing_left_for_train_is_refused(cli):
    text = next(each for each in sentences(20) if drawn([each]))
    write_jsonl("a.jsonl", [{"text": text, "n": 1}] * 5)
    assert "none be left to train on" in cli(*JOB, "--split", "val=0.3", code=1).err
