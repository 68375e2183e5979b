import json
import pickle
import shutil
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import GPT2, model, vectors, write
from tokcore import TokcoreError, load_tokenizer
from tokcore.encoders.gpt2 import GPT2Tokenizer, GPT2TokenizerFast

both = pytest.mark.parametrize("kind", [GPT2Tokenizer, GPT2TokenizerFast])


@cache
def gpt2(kind, **options):
    return kind(model(GPT2) / "vocab.json", model(GPT2) / "merges.txt", **options)


@both
@pytest.mark.parametrize(("file", "space"), [("gpt2.jsonl", False), ("gpt2_prefix_space.jsonl", True)])
def test_vectors(kind, file, space):
    tokenizer = gpt2(kind, add_prefix_space=space, parse_special_tokens=True)
    for case in vectors(f"gpt2/{file}"):
        assert (tokenizer.encode(case["text"]), tokenizer.decode(case["ids"])) == (case["ids"], case["decoded"])


parts = st.sampled_from(["'s", "'LL", " ", "  ", "\n", "\t", "\x1c", "\x85", "the", "a" * 9, "42", "<|endoftext|>"])
# Hypothesis draws from Python's Unicode version. Characters that are unassigned there may be letters to `regex` alone.
texts = st.lists(parts | st.text(st.characters(exclude_categories=["Cn", "Cs"]), max_size=4), max_size=12).map("".join)


@pytest.mark.slow
@given(texts)
def test_the_readable_class_equals_both_engines_and_is_lossless(text):
    ids, engine = gpt2(GPT2Tokenizer).encode(text), load_tokenizer(model(GPT2)).engine
    assert ids == gpt2(GPT2TokenizerFast).encode(text)
    assert ids == engine._reference.encode_bare([text]).values.tolist()
    assert ids == engine._fastest.engine.encode_bare([text]).values.tolist()
    assert gpt2(GPT2Tokenizer).decode(ids) == text


@both
def test_methods(kind):
    tokenizer = gpt2(kind)
    assert tokenizer.tokenize("Hello world") == tokenizer.convert_ids_to_tokens([15496, 995]) == ["Hello", "Ġworld"]
    assert tokenizer.convert_tokens_to_ids(["Hello", "no such"]) == [15496, 50256]
    assert (tokenizer.convert_tokens_to_ids("Ġworld"), tokenizer.convert_ids_to_tokens(995)) == (995, "Ġworld")
    assert tokenizer.convert_tokens_to_string(["Hello", "Ġworld"]) == "Hello world"
    assert tokenizer.vocab_size == len(tokenizer.get_vocab()) == tokenizer.eos_token_id + 1 == 50257
    assert 50256 not in tokenizer.encode("<|endoftext|>")
    assert tokenizer.decode([995, 50256], skip_special_tokens=True) == " world"
    assert tokenizer.decode(tokenizer.encode("🙂")[:1]) == "\ufffd"
    assert tokenizer.encode("world", add_prefix_space=True) == [995]
    assert pickle.loads(pickle.dumps(tokenizer)).encode("Hello") == [15496]
    with pytest.raises(ValueError, match="outside the vocabulary"):
        tokenizer.decode([-1])


def test_offsets():
    found = gpt2(GPT2TokenizerFast, add_prefix_space=True, parse_special_tokens=True).encode_with_offsets
    assert found("Hello world<|endoftext|>é")[1] == [(0, 5), (6, 11), (11, 24), (24, 25)]


@pytest.mark.skipif(not hasattr(tokenizers.Encoding, "offsets"), reason="tokenizers 1.0 gives no offsets")
@pytest.mark.parametrize("trim", [True, False])
def test_offsets_equal_those_of_tokenizers(trim):
    theirs = tokenizers.Tokenizer.from_file(str(model(GPT2) / "tokenizer.json"))
    theirs.post_processor = tokenizers.processors.ByteLevel(add_prefix_space=False, trim_offsets=trim)
    ours = gpt2(GPT2TokenizerFast, trim_offsets=trim, parse_special_tokens=True)
    for case in vectors("gpt2/gpt2.jsonl"):
        assert ours.encode_with_offsets(case["text"]) == (case["ids"], theirs.encode(case["text"]).offsets)


def test_save_vocabulary(tmp_path):
    vocab, merges = gpt2(GPT2Tokenizer).save_vocabulary(tmp_path / "new")
    with open(vocab, "rb") as saved_vocab, open(merges, "rb") as saved_merges:
        assert json.load(saved_vocab) == json.loads((model(GPT2) / "vocab.json").read_bytes())
        assert saved_merges.read() == (model(GPT2) / "merges.txt").read_bytes()


@both
def test_the_first_and_last_merge_count_with_no_header_and_no_final_newline(kind, tmp_path):
    vocab = write(tmp_path / "v.json", json.dumps({"a": 0, "b": 1, "#": 2, "##": 3, "ab": 4, "<unk>": 5}))
    tokenizer = kind(vocab, write(tmp_path / "m.txt", "# #\r\na b"), unk_token="<unk>")
    assert tokenizer.encode("##abc") == [3, 4, 5]
    assert tokenizer.eos_token_id is None


def test_missing_and_swapped_files(tmp_path):
    vocab, merges = (shutil.copy(model(GPT2) / name, tmp_path) for name in ("vocab.json", "merges.txt"))
    with pytest.raises(TokcoreError, match=r"No such tokenizer file: .*other\.txt"):
        GPT2Tokenizer(vocab, tmp_path / "other.txt")
    with pytest.raises(TokcoreError, match=r"merges\.txt is cut short or is no vocabulary"):
        GPT2Tokenizer(merges, vocab)
