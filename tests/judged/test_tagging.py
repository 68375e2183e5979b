"""Tagged words, beside transformers' `is_split_into_words` and `word_ids`."""

import random

import pytest
from transformers import AutoTokenizer

import tokcore
from tests.kinds import TAGS, run
from tests.support import BERT, GPT2, model

WORDS = [
    "Ada",
    "the",
    "unbelievably",
    "don't",
    "U.S.",
    "naïve",
    "中文",
    "🙂",
    "1,984.5",
    "(",
    "New York",
    " a",
    "ß",
    "-",
]


@pytest.mark.parametrize("limit", [None, 12])
@pytest.mark.parametrize("name", [BERT, GPT2, "FacebookAI/roberta-base", "google-t5/t5-small"])
def test_each_tag_is_on_its_words_first_token(cli, name, limit):
    rng = random.Random(0)
    sentences = [rng.choices(WORDS, k=rng.randint(1, 12)) for _ in range(60)]
    records = [{"tokens": words, "tags": [rng.randrange(9) for _ in words]} for words in sentences]
    run(cli, records, *TAGS, "--tokenizer", model(name), *(("--max-length", limit) if limit else ()))
    spacing = {"add_prefix_space": True} if "gpt2" in name or "roberta" in name else {}
    tokenizer = AutoTokenizer.from_pretrained(model(name), **spacing)
    for record, found in zip(records, tokcore.open_dataset("out"), strict=True):
        expected = tokenizer(record["tokens"], is_split_into_words=True, truncation=bool(limit), max_length=limit)
        words = expected.word_ids()
        labels = [-100 if w is None or w in words[:at] else record["tags"][w] for at, w in enumerate(words)]
        assert (found["input_ids"].tolist(), found["labels"].tolist()) == (expected["input_ids"], labels)
