"""A huge text is encoded in windows, which changes no id and bounds the memory."""

import random
import tracemalloc
from functools import partial

import pyarrow as pa
import pytest
from sentencepiece import SentencePieceProcessor

from tests import kernel_cases as cases
from tests.model_folders import trained
from tests.support import GPT2, VECTORS, model, reference, sentences, write
from tokcore import load_tokenizer
from tokcore.core.counts import in_job


def shrink(monkeypatch, size):
    monkeypatch.setattr("tokcore.encoders.long_texts.HUGE_TEXT", size)
    monkeypatch.setattr("tokcore.encoders.long_texts.WINDOW_BYTES", size)


def long_texts():
    texts = cases.random_texts(600, more=["[SEP]", "</s>"])
    return ["", "".join(texts[:300]), "", "", *texts[300:350], "\u0301" * 2000, "a" * 2000, "".join(texts[350:]), ""]


@pytest.mark.parametrize("name", ["bert", "t5", "like-qwen"])
def test_a_kernel_gives_the_references_ids(monkeypatch, name):
    steps = cases.BYTE_LEVEL_STEPS.get(name)
    pair = cases.Pair(cases.with_steps(cases.eager_byte_model(), steps) if steps else cases.published(name), True)
    shrink(monkeypatch, 100)
    assert pair.differing(long_texts()) == pair.differing([" " * 500, "\0" * 500]) == []


def test_a_kernel_holds_a_small_multiple_of_a_chinese_text(monkeypatch):
    kernel = cases.Pair(cases.published("bert")).kernel
    texts = pa.array(["".join(random.Random(0).choices("中文的一是不了，", k=300_000))])
    shrink(monkeypatch, 10_000)
    kernel.encode_bare(texts)  # It makes its caches.
    tracemalloc.start()
    try:
        kernel.encode_bare(texts)
        assert tracemalloc.get_traced_memory()[1] < 20 * texts.nbytes
    finally:
        tracemalloc.stop()


MODELS = {
    "t5": lambda: (model(cases.T5) / "spiece.model").read_bytes(),  # noqa: PLW0108 (a download)
    "bpe": (VECTORS / "sentencepiece/bpe320.model").read_bytes,
    "unigram with bytes": partial(trained, "unigram", user_defined_symbols="ﬁ▁,the▁a,ing", byte_fallback=True),
    "bpe with bytes": partial(trained, "bpe", user_defined_symbols="ﬁ▁,the▁a,ing", byte_fallback=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_sentencepiece_sees_only_windows_and_the_ids_are_those_of_the_whole(monkeypatch, tmp_path, name):
    """Runs of one sign have many paths with equal sums, which rounding tells apart by all that came before."""
    rng, data = random.Random(0), MODELS[name]()
    runs = (rng.choice(".-*0!") * rng.randrange(3, 30) for _ in range(3000))
    texts = [" ".join(map(str.__add__, sentences(3000), runs)), *long_texts(), " " * 5000, "中文" * 3000]
    expected = SentencePieceProcessor(model_proto=data).encode(texts)
    encoder, encode, sizes = load_tokenizer(write(tmp_path / "x.model", data)), SentencePieceProcessor.encode, []

    def watched(self, text, **how):
        sizes.append(max(map(len, text)) if isinstance(text, list) else len(text))
        return encode(self, text, **how)

    shrink(monkeypatch, 1000)
    monkeypatch.setattr(SentencePieceProcessor, "encode", watched)
    assert encoder.encode_batch(texts).to_pylist() == expected
    assert max(sizes) < 10_000


def test_a_library_that_searches_otherwise_gets_the_whole_text(monkeypatch):
    path, text = model(cases.T5) / "spiece.model", " ".join(sentences(200))
    shrink(monkeypatch, 1000)
    monkeypatch.setattr("tokcore.encoders.kernels.spm.UnigramSearch.encode", lambda *_: ([7], 0.0))
    assert load_tokenizer(path).encode(text) == SentencePieceProcessor(str(path)).encode(text)


def test_a_huge_record_takes_the_kernel_however_small_the_job(monkeypatch):
    monkeypatch.setattr("tokcore.encoders.hf_accelerators._TOO_LONG", 5000)
    encoder = load_tokenizer(model(GPT2))
    for texts, is_kernel in ((["ab" * 2000] * 2, False), (["ab" * 4000], True)):
        with in_job(0) as uses:
            assert encoder.encode_batch(texts).to_pylist() == [reference(GPT2)(text).ids for text in texts]
        assert any("kernel" in use.name for use in uses) == is_kernel
