"""Each kernel gives the ids of the installed tokenizers. `test_compiling.py` repeats this with bounds checks."""

import io
import random
from functools import cache
from pathlib import Path

import pytest
from sentencepiece import SentencePieceTrainer

from tests import kernel_cases as cases
from tests.kernel_cases import T5, ModelPair, Pair, metaspace, random_texts, sequence, with_steps, with_tokens
from tests.support import model, vectors
from tokcore.encoders.kernels import UnsupportedError

PROSE = [case["text"] for case in vectors("gpt2/gpt2.jsonl") if len(case["text"]) < 2000]
SQUEEZE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"}
STRIP = {"type": "Strip", "strip_left": False, "strip_right": True}

published, byte_model = cache(cases.published), cache(cases.eager_byte_model)


@cache
def trained():
    return cases.train_metaspace(PROSE + random_texts(500, seed=9), 1200, {})


def unigram(normalizers, pre_tokenizer):
    """Few pieces, whose scores often tie, or tie but for their last bit."""
    rng, letters = random.Random(0), "▁aes.1é中"
    pieces = sorted({"".join(rng.choices(letters, k=rng.randrange(1, 4))) for _ in range(200)} - {"中"})
    vocab = [["<unk>", 0.0], *([piece, rng.choice([-0.1, -0.2, -0.30000001192092896, -9.5e-7])] for piece in pieces)]
    steps = {"normalizer": sequence("normalizers", *normalizers), "pre_tokenizer": pre_tokenizer}
    return with_steps({"type": "Unigram", "unk_id": 0, "vocab": vocab}, steps)


def definition_of(name):
    if name in cases.BYTE_LEVEL_STEPS:
        return with_steps(byte_model() | {"ignore_merges": name == "like-llama3"}, cases.BYTE_LEVEL_STEPS[name])
    if name in cases.METASPACE_STEPS:
        return trained() | cases.METASPACE_STEPS[name]
    if name == "tidied-unigram":
        return unigram([published("t5")["normalizer"], STRIP, SQUEEZE], metaspace("always", True))
    if name == "bare-unigram":
        return unigram([], metaspace("never", True))
    return published(name)


OWN = [*cases.BYTE_LEVEL_STEPS, *cases.METASPACE_STEPS, "tidied-unigram", "bare-unigram"]


@pytest.mark.parametrize("name", ["bert", "bert-cased", "t5", "smollm2", "pythia", *OWN])
def test_random_text_and_code_points(name):
    definition = definition_of(name)
    # So small a cache is overwritten all the time.
    require_equal(Pair(definition, cache_bits=7), name, [token["content"] for token in definition["added_tokens"]][:8])


def trained_model(**settings):
    sentences = iter(PROSE + random_texts(500, seed=9))
    settings = {"vocab_size": 700, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2} | settings
    SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=(file := io.BytesIO()), **settings)
    return file.getvalue()


MODELS = {
    "t5": lambda: Path(model(T5), "spiece.model").read_bytes(),
    "folding-case": lambda: trained_model(normalization_rule_name="nfkc_cf", add_dummy_prefix=False),
    "with-bytes": lambda: trained_model(
        normalization_rule_name="identity", byte_fallback=True, remove_extra_whitespaces=False
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_file(name):
    pair = ModelPair(MODELS[name](), cache_bits=7)
    require_equal(pair, name, ["<unk>", "</s>", "ㄱ", "ㅏ"])
    # Runs of one character tie, and rounding then decides by the sum so far. The library restarts that at 100,000.
    rng, words = random.Random(4), " ".join(PROSE).split()
    runs = [each * count for each in "-=.0ae" for count in range(2, 24)]
    assert pair.differing([" ".join(rng.choices([*words[:300], *runs], k=size)) for size in (50, 2000, 30_000)]) == []


@pytest.mark.parametrize(
    "settings", [{"model_type": "bpe"}, {"user_defined_symbols": ["a b"]}, {"split_by_whitespace": False}]
)
def test_other_model_files_are_left_to_their_library(settings):
    with pytest.raises(UnsupportedError):
        ModelPair(trained_model(**settings))


def require_equal(pair, name, added):
    texts = [*PROSE, *random_texts(800, more=added)]
    assert pair.differing(texts) == []
    assert pair.differing(texts[::-3]) == []
    some = [*map(chr, range(0x100)), *cases.characters(step=9973, start=len(name))]
    assert pair.differing([context.format(each) for each in some for context in cases.CONTEXTS]) == []
    # A buffer is at its fullest when the batch is one text with one kind of character.
    for text in ["", "a", " ", "!", "'s", "\x00", "\u0301", "▁", "\ufdfa", "\U0010ffff", "a ", "1"]:
        assert pair.differing([text * 100]) + pair.differing([text] * 20) == []
    assert pair.differing([]) == []


@pytest.mark.parametrize("name", ["bert", *cases.BYTE_LEVEL_STEPS])
def test_any_few_characters_at_the_edge_of_a_window(name):
    """Text is cut 64 bytes at a time, by rules that look at up to four characters."""
    rng, kinds = random.Random(3), "asSl1' \t\n\r/!\x0b\xa0\u2003é中—٣\u0301\U00020000"
    starts = "", *(("a b " * 20)[:size] for size in range(52, 66))
    texts = [rng.choice(starts) + "".join(rng.choices(kinds, k=rng.randrange(3, 9))) for _ in range(30_000)]
    assert Pair(definition_of(name)).differing(texts) == []


@pytest.mark.parametrize("name", ["bert", "like-gpt2", "like-o200k"])
def test_a_pass_that_meets_a_new_character_leaves_no_trace(name):
    pair, rng = Pair(definition_of(name)), random.Random(5)
    for new in map(chr, range(0x4E00, 0x6E00, 0x100)):
        texts = ["".join(rng.choices("ab é—я", k=20)) for _ in range(2)]
        assert pair.differing([texts[0], texts[1] + new]) == []


ADDED = {
    "<a>": {"normalized": False},
    "<a>b": {"normalized": False},
    "><": {"normalized": False, "special": True},
    "b<q": {},
    "<left>": {"normalized": False, "lstrip": True},
    "<right>": {"normalized": False, "rstrip": True},
    "zqz": {"single_word": True},
    "~^": {"special": True},
    "\U0001f9ff": {"normalized": False},
}


@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize(
    "name", ["bert", "tidied-unigram", "like-qwen", "like-gpt2-with-prefix", *cases.METASPACE_STEPS]
)
def test_added_tokens(name, parse):
    parts = [*ADDED, "<a", "b", "<", "q", "B<Q", " ", " ", "▁", "a", "\u0301", "\n", "\x00"]
    rng = random.Random(1)
    texts = ["".join(rng.choices(parts, k=rng.randrange(7))) for _ in range(600)]
    assert Pair(with_tokens(definition_of(name), ADDED), parse, cache_bits=7).differing(texts) == []


def test_an_added_token_that_normalizing_changes():
    pair = Pair(with_tokens(published("bert"), {"Éqz": {}}), cache_bits=7)
    assert pair.differing(["an Éqz b", "eqz", "E\u0301QZ!", "other words"]) == []


def test_remembered_words_of_every_length():
    rng = random.Random(2)
    words = ["".join(rng.choices("abé中", k=rng.choice([1, 3, 7, 8, 15, 16, 17, 36, 90]))) for _ in range(600)]
    pair = Pair(definition_of("like-gpt2"))
    for _ in range(3):
        assert pair.differing([" ".join(rng.choices(words, k=50)) for _ in range(20)]) == []
