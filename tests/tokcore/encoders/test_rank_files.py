"""Rank files that the tests build, beside tiktoken. tests/judged/test_published_ranks.py has real ones."""

import json
import pickle
import random
from base64 import b64encode
from functools import cache

import pytest
import tiktoken
from tiktoken_ext import openai_public

from tests.kernel_cases import random_texts
from tests.support import GPT2, ids_in, model, write, write_lines
from tokcore import load_tokenizer
from tokcore.core.errors import UsageError
from tokcore.encoders.hf_json import BYTE_CHARS

BYTES = [bytes([byte]) for byte in range(256)]
SMALL = [*BYTES, b"he", b"ll"]


def lines_of(tokens):
    return [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(tokens)]


def judge(name, tokens, monkeypatch):
    """tiktoken's encoding of that name, with these tokens in place of those that it would download."""
    ranks = {token: rank for rank, token in enumerate(tokens)}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    return tiktoken.Encoding(**getattr(openai_public, name)())


@cache
def r50k():
    """GPT-2's vocabulary makes the published file, to the byte."""
    byte_of = {char: byte for byte, char in BYTE_CHARS.items()}
    vocab = json.loads((model(GPT2) / "tokenizer.json").read_text())["model"]["vocab"]
    return [bytes(map(byte_of.get, piece)) for piece in sorted(vocab, key=vocab.get)[:-1]]


def test_a_published_file_is_known_by_its_content(tmp_path, monkeypatch):
    path = write(tmp_path / "tokenizer.model", ("\ufeff" + "\r\n".join(lines_of(r50k()))).encode())
    encoder, expected = load_tokenizer(tmp_path, eos=True), judge("r50k_base", r50k(), monkeypatch)
    texts = [*random_texts(300), "a<|endoftext|>b"]
    assert encoder.encode_batch(texts).to_pylist() == [[*expected.encode_ordinary(text), 50256] for text in texts]
    assert encoder.decode(encoder.encode(texts[1])) == texts[1] + "<|endoftext|>"
    write_lines(path, lines_of(r50k())[:-1])
    with pytest.raises(UsageError, match=r"cut short at line 50255.*--rank-pattern"):
        load_tokenizer(path)


@pytest.mark.parametrize("name", ["cl100k", "o200k"])
@pytest.mark.parametrize("seed", range(5))
def test_any_ranks_give_the_ids_of_tiktoken(name, seed, tmp_path, monkeypatch):
    """A token may rank before its halves, have several pairs of halves, or have none."""
    rng, letters = random.Random(seed), "aaabbA \n"
    words = {"".join(rng.choices(letters, k=rng.randrange(2, 7))).encode() for _ in range(300)}
    tokens = [*BYTES, *sorted(words)]
    rng.shuffle(tokens)
    encoder = load_tokenizer(write_lines(tmp_path / "own.tiktoken", lines_of(tokens)), rank_pattern=name)
    texts = ["".join(rng.choices(letters, k=rng.randrange(30))) for _ in range(3000)]  # Enough for fastokens.
    expected = judge(f"{name}_base", tokens, monkeypatch)
    assert encoder.encode_batch(texts).to_pylist() == [expected.encode_ordinary(text) for text in texts]


def test_a_job_with_a_pattern_and_special_tokens(cli):
    path, source = write_lines("own.tiktoken", lines_of(SMALL)), write_lines("in.txt", ["hello he", "ll <end>"])
    flags = ("--rank-pattern", r"\S+|\s", "--rank-special-tokens", "<pad>", "<end>", "--eos-token", "<end>")
    cli("run", "--input", source, "--tokenizer", path, *flags, "--output", "out")
    path.unlink()
    assert ids_in("out") == [[256, 257, 111, 32, 256, 259], [257, *b" <end>", 259]]
    assert "hello he" in cli("inspect", "out").out
    cli("verify", "out", "--sample", 2)


def tekken(**changes):
    vocab = [{"rank": rank, "token_bytes": b64encode(token).decode()} for rank, token in enumerate(SMALL)]
    markers = [{"rank": rank, "token_str": each} for rank, each in enumerate(["<unk>", "<s>", "</s>", "[X]"])]
    config = {"pattern": r"\S+|\s", "default_vocab_size": 357, "default_num_special_tokens": 100, "version": "v11"}
    return json.dumps({"config": config, "vocab": vocab, "special_tokens": markers} | changes)


def test_tekken_puts_its_special_tokens_first_and_drops_the_last_ranks(tmp_path):
    write(tmp_path / "tekken.json", tekken())
    encoder = pickle.loads(pickle.dumps(load_tokenizer(tmp_path, eos=True, parse_special_tokens=True)))
    assert encoder.encode("hell[X]<SPECIAL_99>") == [1, 356, 208, 208, 3, 99, 2]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("\n".join(lines_of(SMALL))[:-1], {}, "line 258: not a new token"),
        ("\n".join(lines_of(SMALL)).replace("aGU=", "a?U="), {}, "line 257: not a new token"),
        ("\n".join(lines_of([*SMALL, b"he"])), {}, "line 259: not a new token"),
        ("\n".join(lines_of(SMALL[:200])), {"rank_pattern": "gpt2"}, "no token for the byte 200"),
        ("\n".join(lines_of(SMALL)), {"rank_pattern": "o200"}, "does not match all of a text"),
        ("\n".join(lines_of(SMALL)), {"rank_pattern": "("}, "no regular expression"),
        ("\n".join(lines_of(SMALL)), {"rank_pattern": r"\d{1,3}+|\S|\s"}, "reads otherwise"),
        ("\n".join(lines_of(SMALL)), {"rank_pattern": "gpt2", "rank_special_tokens": ["he"]}, "ordinary token"),
        (tekken(), {"rank_pattern": "gpt2"}, "are for tiktoken files"),
        (tekken()[:-9], {}, "cut short"),
        (tekken(vocab=[]), {}, "257 different tokens"),
        (tekken(special_tokens=None), {}, "lists no special tokens"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_refusals(content, options, message, tmp_path):
    path = write(tmp_path / ("tekken.json" if content.startswith("{") else "own.tiktoken"), content)
    with pytest.raises(UsageError, match=message):
        load_tokenizer(path, **options)
