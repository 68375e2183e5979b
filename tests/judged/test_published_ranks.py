"""The rank files in Meta's and Mistral's own packages give the ids of those packages, on the library and the kernel."""

from importlib import import_module
from importlib.resources import files

import pyarrow as pa
import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tests.kernel_cases import random_texts
from tokcore import load_tokenizer

TEXTS = random_texts(1000, more=["<s>", "[INST]", "<|begin_of_text|>", "camelCase", "HTTPServer's"])


def require_same(path, judge, special_ids):
    encoder = load_tokenizer(str(path), eos=True)
    expected = [judge.encode(text, bos=True, eos=True) for text in TEXTS]
    assert encoder.encode_batch(TEXTS).to_pylist() == expected
    by_kernel = encoder.engine._fastest.kernels.engine.encode_bare(pa.array(TEXTS))
    assert by_kernel.to_arrow().to_pylist() == [ids[1:-1] for ids in expected]
    assert [encoder.decode(ids[1:-1]) for ids in expected] == TEXTS
    assert {token: encoder.engine.find_token(token) for token in special_ids} == special_ids
    assert (encoder.vocab_size, encoder.framing.pad) == (judge.n_words, judge.pad_id)


@pytest.mark.parametrize("name", ["llama3", "llama4"])
def test_llama(name):
    path = files("llama_models") / name / "tokenizer.model"
    judge = import_module(f"llama_models.{name}.tokenizer").Tokenizer(path)
    require_same(path, judge, judge.special_tokens)


def test_tekken():
    path = files("mistral_common") / "data/tekken_240911.json"
    judge = Tekkenizer.from_file(path)
    require_same(path, judge, {judge.id_to_piece(number): number for number in judge.special_ids})
