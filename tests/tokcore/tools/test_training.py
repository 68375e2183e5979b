import json
import os
import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tokcore
import tokcore_beam
from tests.support import files_in, ids_in, sentences, write, write_jsonl, write_lines
from tokcore.core.ragged import Ragged
from tokcore.encoders.kernels.tally import tally
from tokcore.encoders.tfds import TokenTextEncoder
from tokcore.tools.merges import learn_merges
from tokcore.tools.training import fitting
from tokcore.tools.vocab import table_of

pytestmark = pytest.mark.slow  # The kernels are compiled.
TEXTS = [*sentences(1500), "The RIVER, ΟΔΟΣ İs_x²"]
UNSEEN = " ▁x\x00\r\n\t 日本語 🙂 <|endoftext|> a ,b <0x41> <|unknown|> \U0010ff20  "


def train(cli, source, size, *flags, output="mine", code=0):
    return cli("train-tokenizer", "--input", source, "--vocab-size", size, "--output", output, *flags, code=code)


def vocabulary(folder="mine"):
    return json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]


def plain_merges(words, counts):
    words, merges = [list(word) for word in words], []
    while True:
        pairs = Counter()
        for word, count in zip(words, counts, strict=True):
            for pair in pairwise(word):
                pairs[pair] += count
        if not pairs:
            return merges
        best = list(min(pairs, key=lambda pair: (-pairs[pair], pair)))
        for word in words:
            for at in range(len(word)):
                if word[at : at + 2] == best:
                    word[at : at + 2] = [256 + len(merges)]
        merges.append(best)


@pytest.mark.parametrize("scale", [1, 2**31, 2**40 + 1])
def test_merges_are_those_of_counting_afresh_each_time(scale):
    rng = random.Random(scale)
    for _ in range(40):
        words = [rng.choices([0, 1, 255][: rng.randint(1, 3)], k=rng.randint(1, 12)) for _ in range(rng.randint(1, 20))]
        counts = [rng.randint(1, 4) * scale + rng.randrange(2) for _ in words]
        assert learn_merges(Ragged.from_lists(words), np.array(counts), 999).tolist() == plain_merges(words, counts)


def test_equal_words_add_up_in_64_bits():
    rng, expected = random.Random(0), Counter()
    words = [b"a" * rng.randrange(20) + bytes(rng.choices(b"\0ab", k=rng.randint(1, 5))) for _ in range(9000)]
    counts = [rng.randrange(2**40) for _ in words]
    for word, count in zip(words, counts, strict=True):
        expected[word] += count
    distinct, sums = tally(Ragged.from_bytes(pa.array(words)), np.array(counts))
    assert [*zip(distinct.to_bytes().to_pylist(), sums.tolist(), strict=True)] == [*expected.items()]


def test_the_table_keeps_the_commonest_words_that_fit():
    table = table_of(pa.array(["c", "x" * 4097, "bb", "aa", "d"]), np.array([2**33, 9, 5, 5, 1]))
    assert fitting(7, table)["count"].to_pylist() == [2**33, 5]
    assert len(fitting(9999, table)) == 4


def test_no_script_is_the_first_to_be_left_out():
    words = [f"{first}{number:03}" for first in ("abc", "語") for number in range(1000)]
    kept = fitting(7000, table_of(pa.array(words), np.ones(2000, np.int64)))["word"].to_pylist()
    assert 400 < sum("語" in word for word in kept) < 600


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_any_workers_give_one_tokenizer_that_run_takes(cli, small_units, model):
    source = write_lines("a.txt", TEXTS)
    train(cli, source, 330, "--model", model, "--workers", 1)
    result = tokcore_beam.train_tokenizer(input=source, vocab_size=330, output="other", model=model, workers=3)
    assert (result.summary.read, sorted(os.listdir("mine"))) == (1501, ["tokenizer.json", "tokenizer_config.json"])
    assert files_in("mine") == files_in("other")
    cli(
        "run",
        "--input",
        write_jsonl("b.jsonl", [UNSEEN]),
        "--tokenizer",
        "mine",
        "--eos",
        "--no-parse-special-tokens",
        "--output",
        "out",
    )
    ((*ids, eos),), encoder = ids_in("out"), tokcore.load_tokenizer("mine")
    assert (encoder.decode(ids), eos, 0 in ids, encoder.vocab_size) == (UNSEEN, 0, False, 330)


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_a_small_corpus_is_refused_with_the_size_that_it_allows(cli, model):
    source = write_lines("a.txt", TEXTS[:200])
    size = int(re.search(r"--vocab-size (\d+) or less", train(cli, source, 50000, "--model", model, code=1).err)[1])
    train(cli, source, size + 1, "--model", model, code=1)
    train(cli, source, size, "--model", model)
    assert len(vocabulary()) == size


def test_a_table_that_overflows_is_the_same_for_any_workers(cli, small_units, monkeypatch):
    monkeypatch.setattr("tokcore.tools.options.TrainRequest.table_bytes", 400)
    for workers in (1, 3):
        assert "left out" in train(cli, write_lines("a.txt", TEXTS), 270, "--workers", workers, output=workers).out
    assert files_in("1") == files_in("3")


def test_steps_run_and_held_out_records_are_not_learnt(cli):
    source = write_lines("a.txt", [*("".join(pair) * 2 for pair in pairwise("abcdefghijklmnopqrstuvwxyz")), "ZZ ZZ"])
    cli("run", "--input", source, "--tokenizer", "none", "--split", "val=0.4", "--output", "text")
    kept = {record["text"] for record in tokcore.open_dataset("text", "train")} - {"ZZ ZZ"}
    write("shout.py", "def shout(text):\n    return text.upper()\n")
    train(cli, "text", 257 + 2 * len(kept), "--max-words", 1, "--step", "shout.py:shout")
    assert {token for token in vocabulary() if len(token) == 4} == set(map(str.upper, kept))
    assert 5 < len(kept) < 25
    cli("vocab", "--input", "text", "--size", 99, "--output", "words")
    assert set(TokenTextEncoder.load_from_file("words").tokens) - {"ZZ"} == kept


def test_a_conversation_gives_only_its_messages(cli):
    chat = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    source = write_jsonl("a.jsonl", [{"messages": chat}])
    assert "--vocab-size 259 or" in train(cli, source, 300, "--chat-field", "messages", code=1).err


def test_nothing_is_replaced_unasked(cli):
    source = write_lines("a.txt", TEXTS)
    train(cli, source, 270)
    assert "--overwrite" in train(cli, source, 280, code=2).err
    train(cli, source, 275, "--overwrite")
    assert len(vocabulary()) == 275
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        write(f"{name}.d/{name}", "{}")
        assert "did not write" in train(cli, source, 270, "--overwrite", output=f"{name}.d", code=2).err
        assert files_in(f"{name}.d") == {name: b"{}"}
    assert "Ordinary text" in train(cli, source, 270, "--eos-token", "END", output="new", code=2).err
    assert "or more" in train(cli, source, 260, "--model", "unigram", output="new", code=1).err
    assert "take 257 ids" in train(cli, source, 257, output="new", code=2).err


def test_preview_gives_bytes_a_token_by_file_or_field(cli):
    train(cli, write_lines("a.txt", ["abcd"]), 260)
    write_jsonl("in/a.jsonl", [{"text": "abcd", "lang": "x"}, {"text": "é", "lang": "y"}])
    write_jsonl("in/b.jsonl", [{"text": "abcd", "lang": "y"}])
    flags = ("preview", "--input", "in", "--tokenizer", "mine", "bytes")
    for by, expected in (([], {"a.jsonl": 2, "b.jsonl": 4}), (["--by", "lang"], {"x": 4, "y": 2})):
        mine, plain = cli(*flags, *by, "--json").json["tokenizers"]
        assert (mine["bytes_per_token_by"], mine["bytes_per_token"], plain["bytes_per_token"]) == (expected, 2.5, 1)
    assert re.search(r"x\W+4\.00\s+1\.00", cli(*flags, "--by", "lang").out)
    assert "Check --by" in cli(*flags, "--by", "tongue", code=2).err
