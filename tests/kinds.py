"""Records of every kind that a run can read, each with its flags and the columns that it gives."""

from collections.abc import Callable
from typing import NamedTuple

from tests.chats import CHATML, answer, calls, result, user
from tests.support import write, write_jsonl

PAIR = ("--prompt-field", "prompt", "--chosen-field", "chosen", "--rejected-field", "rejected")
KTO = ("--prompt-field", "prompt", "--completion-field", "completion", "--label-field", "label")
TAGS = ("--text-field", "tokens", "--word-label-field", "tags")
TEXT = ("--tokenizer", "none")
CHAT = ("--chat-template", "chatml.jinja")
PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


class Kind(NamedTuple):
    record: Callable[[str, str, str], dict]  # Of a question, an answer and a last text, which not all kinds have.
    flags: tuple[str, ...]
    columns: tuple[str, ...]
    has_answers: bool = True

    @property
    def has_tokens(self):
        return "none" not in self.flags


def pair(question, better, worse):
    return {"prompt": question, "chosen": better, "rejected": worse}


def _verdict(question, said, _):
    return {"prompt": question, "completion": said, "label": True}


def _prompt(question, *_):
    return {"prompt": question}


def _tagged(question, *_):
    return {"tokens": question.split(), "tags": [number % 3 for number in range(len(question.split()))]}


def _with_calls(question, said, worse):
    turns = [user(question), calls("Oslo"), result("Rain")]
    return {"chosen": [*turns, answer(said)], "rejected": [*turns, answer(worse)]}


KINDS = {
    "pairs": Kind(pair, (*PAIR, *CHAT), PAIR_IDS),
    "pairs in Parquet": Kind(pair, (*PAIR, *CHAT, "--format", "parquet"), PAIR_IDS),
    "labelled completions": Kind(_verdict, (*KTO, *CHAT), ("prompt_ids", "completion_ids", "label")),
    "prompts": Kind(_prompt, PAIR[:2], ("prompt_ids",), has_answers=False),
    "tagged words": Kind(_tagged, (*TAGS, "--format", "parquet"), ("input_ids", "labels"), has_answers=False),
    "several labels": Kind(
        lambda question, *_: {"text": question, "topics": ["b", "c"]},
        ("--label-field", "topics", "--label-names", "a,b,c"),
        ("input_ids", "label"),
        has_answers=False,
    ),
    "messages": Kind(
        lambda question, said, _: {"messages": [user(question), answer(said)]},
        ("--chat-field", "messages", *TEXT),
        ("messages",),
    ),
    "pairs as strings": Kind(pair, (*PAIR, *TEXT), ("prompt", "chosen", "rejected")),
    "pairs with calls": Kind(_with_calls, (*PAIR[2:], *TEXT, "--format", "jsonl"), ("prompt", "chosen", "rejected")),
    "labelled messages": Kind(_verdict, (*KTO, *TEXT, "--as-chat"), ("prompt", "completion", "label")),
    "prompts as messages": Kind(_prompt, (*PAIR[:2], *TEXT, "--as-chat"), ("prompt",), has_answers=False),
    "words and tags": Kind(_tagged, (*TAGS, *TEXT), ("tokens", "tags"), has_answers=False),
}


def run(cli, records, *flags, output="out", **how):
    """With the byte tokenizer, unless the flags name another."""
    write("chatml.jinja", CHATML)
    return cli("run", "--input", write_jsonl(f"{output}.jsonl", records), *flags, "--output", output, **how)


def spelt(ids):
    """For the byte tokenizer."""
    return bytes(int(each) - 1 for each in ids if each).decode()


def plain(record):
    """With lists in place of arrays."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
