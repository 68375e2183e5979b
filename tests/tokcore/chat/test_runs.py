"""Whole runs on conversations and prompts. « and » stand around what is trained."""

import csv
import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokcore
from tests.chats import CHATML, SMOL, TOOLS, answer, calls, marked, system, user
from tests.support import GPT2, ids_in, manifest_of, model, reference, write, write_jsonl

TEMPLATE = (
    "{{ tools|tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ m.tool_calls[0].function|tojson if m.tool_calls }};{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
CHAT = ("--chat-field", "m", "--chat-template", "t.jinja", "--tokenizer", "bytes")
ALPACA = ("--prompt-field", "instruction", "--completion-field", "output")
SMOL_END = "<|im_end|>"


@pytest.fixture
def run(cli):
    """Gives each written record as text, or else the error."""
    write("t.jinja", TEMPLATE)

    def call(records, *options, code=0):
        file = records if isinstance(records, str) else write_jsonl("a.jsonl", records)
        result = cli("run", "--input", file, *options, "--output", "out", "--overwrite", "--max-shrink=100%", code=code)
        if code:
            return result.err
        decode = tokcore.load_tokenizer(options[options.index("--tokenizer") + 1]).decode
        return [marked((each["input_ids"], each["labels"] != -100), decode) for each in tokcore.open_dataset("out")]

    return call


def test_the_fields_beside_a_conversation_are_used_until_they_are_ignored(run):
    record = {"m": [user("Q"), answer("A")], "system": "S", "tools": TOOLS}
    assert run([record], *CHAT) == [json.dumps(TOOLS) + "system: S;user: Q;assistant: «A;»"]
    assert run([record], *CHAT, "--ignore-field", "system", "tools") == ["user: Q;assistant: «A;»"]
    assert run([{"body": record}], "--chat-field", "body.m", *CHAT[2:])[0].endswith("S;user: Q;assistant: «A;»")
    assert "--tools-field" in run([record], *CHAT, "--tools-field", "tols", code=2)


def test_only_the_nulls_that_arrow_adds_are_removed(run):
    def called(arguments):
        return [user("Q"), answer("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]

    def arguments_in(records):
        return [json.loads(each.partition("«")[2][:-2])["arguments"] for each in run(records, *CHAT)]

    assert arguments_in([{"m": called({"a": 1, "b": None})}]) == [{"a": 1, "b": None}]
    pq.write_table(pa.table({"m": [called({"a": 1}), called({"b": 2})]}), "struct.parquet")
    assert arguments_in("struct.parquet") == [{"a": 1}, {"b": 2}]
    call = pa.struct(
        [("function", pa.struct([("name", pa.string()), ("arguments", pa.map_(pa.string(), pa.int64()))]))]
    )
    kind = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string()), ("tool_calls", pa.list_(call))]))
    pq.write_table(pa.table({"m": pa.array([called([("a", 1), ("b", None)])], kind)}), "map.parquet")
    assert arguments_in("map.parquet") == [{"a": 1, "b": None}]


def test_a_part_that_the_template_drops_stops_the_run_or_is_counted(run):
    records = [{"m": [user("Q"), answer("A")]}, {"m": [user("Weather?"), calls("Oslo", content=None)]}]
    said = run(records, "--chat-field", "m", "--tokenizer", SMOL, code=1)
    assert "a.jsonl, line 2: The chat template leaves out the tool call of message 2" in said
    assert run([{"m": [user("Q"), answer("A", thinking="T")]}], *CHAT, "--allow-loss", "reasoning")
    assert manifest_of("out")["counts"]["left_out"] == {"reasoning": 1}
    assert "--allow-loss cannot be" in run(records, *CHAT, "--allow-loss", "tool_call", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_an_input_joins_its_instruction(run, format):
    records = [{"instruction": "Sort.", "input": each, "output": " Done."} for each in ("9, 2", "", None)]
    write_jsonl("a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(records[0]), *(each.values() for each in records)])
    prompts = ["Sort.\n\n9, 2", "Sort.", "Sort."]
    assert run(f"a.{format}", *ALPACA, "--tokenizer", SMOL) == [f"{each}« Done.{SMOL_END}»" for each in prompts]
    assert run(f"a.{format}", *ALPACA, *CHAT[2:]) == [f"user: {each};assistant: « Done.;»" for each in prompts]


def test_an_input_joins_the_text_of_a_target_too(cli):
    write_jsonl("a.jsonl", [{"instruction": "Sort.", "input": "9, 2", "output": "2, 9"}])
    job = ("--text-field", "instruction", "--target-field", "output", "--tokenizer", GPT2)
    cli("run", "--input", "a.jsonl", *job, "--output", "out")
    assert ids_in("out") == [reference(GPT2)("Sort.\n\n9, 2").ids]


@pytest.mark.slow
def test_strings_become_a_conversation_on_request(run, cli):
    record = {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["H", "G"]]}
    turns = [system("S"), user("H"), answer("G"), user("Q\n\nI"), answer("A")]
    expected = run([{"m": turns}], "--chat-field", "m", "--train-on", "last", "--tokenizer", SMOL)
    assert run([record], *ALPACA, "--as-chat", "--tokenizer", SMOL) == expected
    cli("verify", "out", "--sample", 1)
    assert "--as-chat" in run([record], *ALPACA, "--tokenizer", SMOL, code=1)
    assert "has no chat template" in run([record], *ALPACA, "--as-chat", "--tokenizer", GPT2, code=2)
    templated = ("--text-template", "{input}, {instruction}?", *ALPACA[2:], "--ignore-field", "history")
    assert run([record], *templated, "--tokenizer", SMOL) == [f"S\n\nI, Q?«A{SMOL_END}»"]


def test_a_conversation_is_cut_after_a_whole_answer_or_dropped(run):
    chats = [[user("Q"), answer("A"), user("R"), answer("B" * size)] for size in (1, 2)] + [
        [user("Q"), answer("A" * 30)]
    ]
    found = run([{"m": each} for each in chats], *CHAT, "--max-length", 42)
    assert found == ["user: Q;assistant: «A;»user: R;assistant: «B;»", "user: Q;assistant: «A;»"]
    counts = manifest_of("out")["counts"]
    assert (counts["truncated"], counts["dropped"]) == (1, {"too_long": 1})


def test_a_completion_is_never_cut_and_an_empty_one_has_no_loss(run):
    records = [{"instruction": "Say", "output": each} for each in (" yes", " yes" * 9, "", " ")]
    assert run(records, *ALPACA, "--tokenizer", SMOL, "--max-length", 8) == [f"Say« yes{SMOL_END}»"]
    assert manifest_of("out")["counts"]["dropped"] == {"nothing_to_train": 2, "too_long": 1}


@pytest.mark.slow
def test_records_that_spell_special_tokens_need_a_decision(run):
    rendered = [{"instruction": "<|im_start|>user\nQ", "output": "A" + SMOL_END}] * 2
    ended = [{"instruction": "Q", "output": "A" + SMOL_END}]
    job = (*ALPACA, "--tokenizer", SMOL)
    assert "--no-parse-special-tokens" in run([*rendered, *ended], *job, code=1)
    assert len(run([*rendered, *ended * 2], *job)) == 4
    for flag, is_token in (("--parse-special-tokens", True), ("--no-parse-special-tokens", False)):
        run(rendered, *job, flag)
        assert (ids_in("out")[0][0] == 1) == is_token


@pytest.mark.parametrize(
    ("template", "tokenizer", "said", "cure"),
    [
        ("<|begin_of_text|>" + CHATML, SMOL, "writes <|begin_of_text|>, which", ("--allow-loss", "control_tokens")),
        ("{{ bos_token }}" + TEMPLATE, "bytes", "--template-var bos_token=", ("--template-var", "bos_token=")),
    ],
)
def test_a_template_that_does_not_fit_the_tokenizer_is_refused(run, template, tokenizer, said, cure):
    write("t.jinja", template)
    job = ([{"m": [user("Q"), answer("A")]}], *CHAT[:4], "--tokenizer", tokenizer)
    assert said in run(*job, code=2)
    assert run(*job, *cure)


def test_a_template_can_come_from_a_model(run):
    write("folder/chat_template.jinja", CHATML)
    job = ([{"m": [system("S"), user("Q"), answer("A")]}], *CHAT[:2], *CHAT[4:], "--chat-template")
    places = ("folder", SMOL, model(SMOL), model(SMOL) / "tokenizer_config.json")
    assert {run(*job, each)[0].partition("assistant\n")[2] for each in places} == {f"«A{SMOL_END}\n»"}
    assert "has no chat template" in run(*job, GPT2, code=2)


def test_the_advice_for_classes_that_are_words_works(cli):
    write_jsonl("a.jsonl", [{"text": "t", "y": each} for each in ("very good", "bad")])
    job = ("run", "--input", "a.jsonl", "--label-field", "y", "--tokenizer", "bytes", "--output", "out")
    advice = cli(*job).out.partition("add this to tokcore run: ")[2].splitlines()[0]
    assert "note" not in cli(*job, *shlex.split(advice)).out
    assert [each["label"] for each in tokcore.open_dataset("out")] == [1, 0]


def test_the_summary_and_a_record_say_what_they_mean(cli, run):
    write_jsonl("b.jsonl", [{"text": "a", "t": "long target"}])
    job = ("--target-field", "t", "--max-length", 64, "--max-target-length", 4, "--tokenizer", "bytes")
    assert (
        "1  had a text over 64 tokens or a target over 4" in cli("run", "--input", "b.jsonl", *job, "--output", "b").out
    )
    write("t.jinja", TEMPLATE.replace(";", "\n"))
    run([{"m": [user("Q"), answer("A")]}], *CHAT)
    assert "assistant:\\x20\n  trained    A\\n\n" in cli("inspect", "out", "--record", 0).out
