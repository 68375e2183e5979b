"""What `train-tokenizer` writes, judged by tokenizers 0.2x's trainer and by AutoTokenizer."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tokcore
import tokcore_beam
from tests.support import ROOT, write_jsonl
from tokcore.encoders.hf_json import SPLIT_PATTERNS
from tokcore.tools.training import train_bpe
from tokcore.tools.vocab import table_of

AWKWARD = [" ▁x\x00\r\n\t 日本語の文章 🙂 a , b  ", "I'M don't 12345 ΟΔΟΣ camelCase e\u0301/\n/", "aaaaaaa    \n\n", ""]
TEXTS = [*(ROOT / "docs/tokenizers.md").read_text().split("\n\n"), *AWKWARD[:3]]


def their_model(texts, splitter, size, special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return essence(json.loads(tokenizer.to_str())["model"])


def essence(model):
    return model["vocab"], model["merges"]


def test_random_tables_full_of_ties():
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for rng in map(random.Random, range(300)):
        letters = rng.sample("ab \n\x00é日", rng.randint(1, 4))
        table = {
            "".join(rng.choices(letters, k=rng.randint(1, 20))): rng.randint(1, 3) for _ in range(rng.randint(1, 60))
        }
        texts, size = [word for word, count in table.items() for _ in range(count)], rng.randint(258, 600)
        ours = train_bpe(table_of(pa.array(table), np.array([*table.values()])), size, ["<s>"])
        assert essence(ours) == their_model(texts, whole, size, ["<s>"])


@pytest.mark.parametrize("pattern", SPLIT_PATTERNS)
def test_the_merges_of_a_text(tmp_path, pattern):
    source, out = write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "mine"
    tokcore_beam.train_tokenizer(input=source, output=out, vocab_size=1800, split_pattern=pattern)
    text = Path(out, "tokenizer.json").read_text()
    splitter = Tokenizer.from_str(text).pre_tokenizer
    assert essence(json.loads(text)["model"]) == their_model(TEXTS, splitter, 1800, ["<|endoftext|>"])


@pytest.mark.parametrize("model", ["bpe", "unigram"])
def test_auto_tokenizer_gives_the_same_ids_and_the_text_back(tmp_path, model):
    source, out = write_jsonl(tmp_path / "a.jsonl", TEXTS[:-3]), str(tmp_path / "mine")
    special = {"eos_token": "</s>", "bos_token": "<s>", "pad_token": "<pad>", "special_tokens": ["<|tool|>"]}
    tokcore_beam.train_tokenizer(input=source, output=out, vocab_size=500, model=model, **special)
    theirs, ours = AutoTokenizer.from_pretrained(out), tokcore.load_tokenizer(out, parse_special_tokens=True)
    assert (theirs.eos_token_id, theirs.bos_token_id, theirs.pad_token_id, len(theirs)) == (0, 1, 2, 500)
    for text in [*TEXTS, *AWKWARD, "a<|tool|>b"]:
        ids = theirs(text).input_ids
        assert (list(ours.encode(text)), theirs.decode(ids)) == (ids, f"<s>{text}")
