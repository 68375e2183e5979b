"""When an export joins records, plain documents end in a marker and conversations stay whole."""

import json
import pickle
import random
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pytest

import tokcore
from tests.exporting import drops_of, make, make_of_records, shrink
from tests.support import BERT, GPT2, files_in, ids_in, manifest_of, model, reference, sentences, write

CHAT_MODEL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
GPT2_EOS, TURN_END, ROW = 50256, 2, 64
TEXTS = sentences(40)


@pytest.fixture(autouse=True)
def small(monkeypatch, small_units):
    shrink(monkeypatch)


def export(cli, *arguments, output="out"):
    result = cli("export", *arguments, "--output", output, "--json").json
    cli("verify", output)
    return result


def documents_in(dataset, column="input_ids"):
    return [
        row[column][start:stop].tolist()
        for row in tokcore.open_dataset(dataset)
        for start, stop in pairwise([0, *accumulate(row["seq_lengths"].tolist())])
    ]


def encoded(name, texts, end=()):
    encode = reference(name)
    return [[*encode(text).ids, *end] for text in texts]


def flat(rows):
    return [each for row in rows for each in row]


@pytest.mark.slow
@pytest.mark.parametrize(
    "made_with", [(), ("--eos",), ("--format", "parquet", "--dtype", "uint16"), ("--max-length", 99, "--pad")]
)
def test_joined_documents_end_in_one_eos(cli, made_with):
    make(cli, "a", TEXTS, "--tokenizer", model(GPT2), "--pad-token", "!", *made_with)
    expected = encoded(GPT2, TEXTS, [GPT2_EOS])
    counts = export(cli, "a", "--no-pad", "--pack", 16)["counts"]
    assert flat(documents_in("out")) == flat(expected) and counts["tokens"] == len(flat(expected))
    export(cli, "a", "--no-pad", "--pack", 99, "--pack-mode", "best-fit", "--labels", output="fit")
    assert sorted(documents_in("fit")) == sorted(expected)
    assert {labels[-1] for labels in documents_in("fit", "labels")} == {GPT2_EOS}
    export(cli, "a", "--no-pad", "--format", "nanogpt", output="nano")
    assert np.fromfile("nano/train.bin", "<u2").tolist() == flat(expected)
    export(cli, "a", "--no-pad", "--format", "llmc", output="llmc")
    [shard] = Path("llmc/train").iterdir()
    assert np.fromfile(shard, "<u2", offset=1024).tolist() == [GPT2_EOS, *flat(expected)[:-1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, T5])
def test_a_tokenizers_own_end_marker_is_enough(cli, name):
    make(cli, "a", TEXTS, "--tokenizer", model(name))
    assert "EOS" not in cli("export", "a", "--output", "out", "--pack", 16).out
    assert flat(documents_in("out")) == flat(expected := encoded(name, TEXTS))
    export(cli, "a", "--format", "llmc", output="llmc")
    assert ids_in("llmc") == [ids[-1:] + ids[:-1] for ids in expected]


def test_an_eos_that_only_some_documents_have_is_added_to_the_others(cli):
    gpt2 = ("--tokenizer", model(GPT2))
    make(cli, "spelt", ["one<|endoftext|>", "two", "three<|endoftext|>"], *gpt2, "--parse-special-tokens")
    make(cli, "ended", ["two", "four"], *gpt2, "--eos")
    export(cli, make(cli, "bare", ["five"], *gpt2), "--labels", output="labelled")
    mix = ("spelt", "ended", "labelled", "--labels", "--dedup", "--pack", 50)
    assert "id 50256 was added" in cli("export", *mix, "--output", "out").out
    assert documents_in("out") == encoded(GPT2, ["one", "two", "three", "four", "five"], [GPT2_EOS])
    assert manifest_of("out")["counts"]["trained"] == 6  # Each EOS, and the row's first token.


def test_documents_that_were_truncated_to_a_row_leave_no_lone_eos(cli):
    make(cli, "a", ["abcdefgh", "ab", "ijklmn"], "--max-length", 4)
    export(cli, "a", "--pack", 4, "--pack-mode", "best-fit", "--eos-token", "|")
    assert [bytes(each - 1 for each in ids) for ids in documents_in("out")] == [b"abcd", b"ijkl", b"ab|"]


def test_an_export_whose_documents_run_together_is_not_up_to_date(cli):
    call = ("export", make(cli, "a", TEXTS, "--tokenizer", model(GPT2)), "--output", "out", "--pack", 16, "--json")
    with pytest.MonkeyPatch.context() as patch:  # As the last release did.
        patch.setattr("tokcore.export.options.ExportOptions.adds_eos", False)
        cli(*call)
    assert [cli(*call).json["up_to_date"] for _ in range(2)] == [False, True]


def conversations(count):
    rng = random.Random(0)

    def turn(role):
        return {"role": role, "content": " ".join(rng.choices(["river", "stone", "tree"], k=rng.randint(1, 22)))}

    return [{"messages": [turn(role) for role in ["user", "assistant"] * rng.randint(1, 3)]} for _ in range(count)]


TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_chats(cli, output, *options, template=TEMPLATE, count=60):
    chat = ("--chat-field", "messages", "--chat-template", write(f"{output}.jinja", template))
    return make_of_records(cli, output, conversations(count), *chat, "--tokenizer", CHAT_MODEL, *options)


def fitted(dataset, row):
    """Each conversation as it should be packed, by looking for the tokens that end its turns. None if it is lost."""
    for ids in ids_in(dataset):
        answer_ends = [place + 2 for place, each in enumerate(ids) if each == TURN_END][1::2]  # With the line feed.
        fitting = [end for end in answer_ends if end <= row]
        yield ids if len(ids) <= row else ids[: fitting[-1]] if fitting else None


@pytest.mark.slow
@pytest.mark.parametrize("made_with", [(), ("--format", "parquet", "--max-length", 200, "--pad")])
def test_conversations_are_packed_whole_or_cut_after_an_answer(cli, made_with):
    expected = list(fitted(make_chats(cli, "whole"), 40))
    counts = export(cli, make_chats(cli, "a", *made_with), "--pack", 40, "--no-pad", "--shuffle", 1)["counts"]
    assert sorted(documents_in("out")) == sorted(filter(None, expected))
    cut = sum(ids not in (None, whole) for ids, whole in zip(expected, ids_in("whole"), strict=True))
    assert (counts["truncated"], counts["dropped"]) == (cut, {"too_long": expected.count(None)})
    assert 0 < cut < cut + expected.count(None) < len(expected)
    drops = drops_of(cli, "out", "too_long")
    assert [each["line"] for each in drops] == [line for line, ids in enumerate(expected, 1) if not ids]
    assert "no answer ends within 40" in drops[0]["evidence"]


def test_prompts_are_not_parted_from_their_completions(cli):
    rows = [{"q": "q" * prompt, "a": "a" * answer} for prompt, answer in [(3, 2), (2, 9), (4, 3), (9, 1)]]
    fields = ("--prompt-field", "q", "--completion-field", "a", "--eos-token", "|")
    assert export(cli, make_of_records(cli, "a", rows, *fields), "--pack", 8)["counts"]["dropped"] == {"too_long": 2}
    assert [bytes(each - 1 for each in ids) for ids in documents_in("out")] == [b"qqqqaaa|", b"qqqaa|"]
    refusal = cli("export", "a", "--output", "b", "--pack", 8, "--pack-mode", "concat", code=2).err
    assert "would part answers from their questions" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("exports", [0, 2])
def test_a_mix_cuts_only_its_plain_documents(cli, train_on, exports):
    plain = ids_in(make(cli, "plain", ["stone " * 100, "a river"], "--tokenizer", CHAT_MODEL))
    sources = ["plain", make_chats(cli, "chats", "--train-on", train_on), "--labels"]
    for number in range(exports):
        export(cli, *sources, "--shuffle", number, output=f"mix{number}")
        sources = [f"mix{number}"]
    export(cli, *sources, "--pack", ROW)
    # With a loss on every token, nothing says where an answer ends.
    whole = fitted("chats", ROW) if train_on == "assistant" else (ids for ids in ids_in("chats") if len(ids) <= ROW)
    pieces = [[*ids, TURN_END][start : start + ROW] for ids in plain for start in range(0, len(ids) + 1, ROW)]
    assert Counter(map(tuple, documents_in("out"))) == Counter(map(tuple, [*filter(None, whole), *pieces]))


def test_an_older_export_of_conversations_is_packed_whole_too(cli):
    export(cli, make_chats(cli, "chats"), output="old")
    manifest = manifest_of("old")
    for key in ("examples", "end_id", "chat_template"):
        del manifest["export"][key]
    write("old/manifest.json", json.dumps(manifest))
    export(cli, "old", "--pack", ROW)
    assert sorted(documents_in("out")) == sorted(filter(None, fitted("chats", ROW)))


@pytest.mark.slow
def test_two_chat_templates_are_refused_even_through_another_export(cli):
    make_chats(cli, "a", count=2)
    make_chats(cli, "same", template=TEMPLATE + "\n", count=2)
    make_chats(cli, "other", template=TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}\n\n").replace("t\n", "t\n\n"))
    export(cli, make(cli, "plain", ["one"], "--tokenizer", CHAT_MODEL), "a", "same", "--labels", output="mix")
    for sources in (("a", "other"), ("plain", "a", "other"), ("mix", "other")):
        assert "differ in their chat templates" in cli("export", *sources, "--labels", "--output", "out", code=2).err


def copy_of(name, folder, change):
    """With the same content in other bytes, unless `change` changes it."""
    for path in model(name).glob("*.json"):
        content = json.loads(path.read_bytes())
        if path.name == "tokenizer.json":
            change(content)
        write(f"{folder}/{path.name}", json.dumps(content, indent=1))
    return folder


def swap_two_ids(content):
    vocab = content["model"]["vocab"]
    vocab["!"], vocab["#"] = vocab["#"], vocab["!"]


@pytest.mark.slow
def test_a_tokenizer_counts_by_what_its_ids_mean(cli):
    make(cli, "a", ["one"], "--tokenizer", model(GPT2))
    export(cli, "a", make(cli, "b", ["two"], "--tokenizer", copy_of(GPT2, "copy", lambda _: None)))
    export(cli, "b", "a")
    assert ids_in("out") == encoded(GPT2, ["two", "one"])
    make(cli, "c", ["two"], "--tokenizer", copy_of(GPT2, "swapped", swap_two_ids))
    assert "id 0 is '!' and '#'" in cli("export", "a", "c", "--output", "d", code=2).err
    assert "the tokenizer is another" in cli("export", "c", "--output", "out", "--max-shrink", "100%", code=1).err


def vocabulary_of(size):
    words = {"[UNK]": 0, "</s>": 1} | {f"w{number}": number for number in range(2, size)}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    definition["model"] = {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"}
    return "--tokenizer", write(f"v{size}/tokenizer.json", json.dumps(definition)), "--eos-token", "</s>"


def test_nanogpt_is_told_of_a_vocabulary_beyond_its_default(cli):
    nanogpt = ("--output", "out", "--format", "nanogpt", "--overwrite")
    large, usual = (make(cli, f"a{size}", ["w7 w50303"], *vocabulary_of(size)) for size in (50305, 50304))
    cli("export", large, *nanogpt)
    assert pickle.loads(Path("out/meta.pkl").read_bytes()) == {"vocab_size": 50305}
    assert tokcore.verify("out") and "up to date" in cli("export", large, *nanogpt).out
    Path("out/meta.pkl").unlink()
    cli("export", large, *nanogpt)
    assert pickle.loads(Path("out/meta.pkl").read_bytes()) == {"vocab_size": 50305}
    cli("export", usual, *nanogpt)
    assert files_in("out", "*").keys() == {"manifest.json", "README.md", "train.bin"}
    write("out/meta.pkl", "mine")
    assert "Move it away" in cli("export", large, *nanogpt, code=1).err
    cli("export", usual, "--output", "out", "--overwrite")
    assert Path("out/meta.pkl").read_text() == "mine"


def test_llmc_takes_no_more_ids_than_gpt2_has(cli):
    make(cli, "a", ["w7"], *vocabulary_of(50258))
    assert "at most 50,257 ids" in cli("export", "a", "--output", "out", "--format", "llmc", code=2).err
