"""When a kernel runs, when it steps aside, and what a wrong one does to a job."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from tests.kernel_cases import Pair, published, random_texts, with_tokens
from tests.support import BERT, GPT2, files_in, ids_in, model, reference, sentences, write, write_jsonl
from tokcore import load_tokenizer
from tokcore.core.counts import in_job
from tokcore.core.ragged import Ragged
from tokcore.encoders import hf_accelerators
from tokcore.encoders.hf_reference import REFERENCE
from tokcore.encoders.kernels.engine import KernelMismatch
from tokcore.encoders.kernels.wordpiece import WordPiece

TEXTS = sentences(1500)


@pytest.fixture(autouse=True)
def small_inputs_are_large(monkeypatch):
    monkeypatch.setattr("tokcore.encoders.encoder._engines", {})
    monkeypatch.setattr(hf_accelerators, "WORTH_LOADING", dict.fromkeys(hf_accelerators.WORTH_LOADING, 40_000))


def kernel_of(encoder):
    return vars(encoder.engine._fastest.kernels).get("engine")


def spoil(monkeypatch, number):
    """Has the WordPiece kernel give a wrong id in place of `number`."""
    encode = WordPiece.encode

    def wrong(self, words):
        ids = encode(self, words)
        return Ragged(ids.values + (ids.values == number), ids.offsets)

    monkeypatch.setattr(WordPiece, "encode", wrong)


@pytest.mark.slow
def test_the_kernel_takes_over_after_enough_text_and_no_id_changes():
    encoder, texts, expected = load_tokenizer(model(BERT)), TEXTS[:700], reference(BERT)
    before = encoder.encode_batch(texts).to_pylist()
    assert not kernel_of(encoder)
    assert encoder.encode_batch(texts).to_pylist() == before == [expected(text).ids for text in texts]
    assert kernel_of(encoder)


@pytest.mark.parametrize(("size", "name"), [(1 << 20, "fastokens"), (1 << 30, "tokcore's byte-level BPE kernel")])
def test_fastokens_keeps_gpt2_only_in_small_jobs(monkeypatch, size, name):
    monkeypatch.setitem(hf_accelerators.WORTH_LOADING, "byte-level BPE", 16 << 20)
    with in_job(size) as uses:
        assert load_tokenizer(model(GPT2)).encode_batch(["Hello world"] * 5000).to_pylist() == [[15496, 995]] * 5000
    assert [use.name for use in uses] == [name]


def test_a_small_input_loads_no_kernel():
    code = "import sys, tokcore; tokcore.load_tokenizer(sys.argv[1]).encode_batch(['a b'] * 50000); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, model(BERT)], text=True).split()
    assert "tokenizers" in modules
    assert "llvmlite" not in modules


def test_a_large_run_starts_on_its_kernel_and_only_the_summary_shows_it(cli, monkeypatch):
    for number in range(3):
        write_jsonl(f"in/{number}.jsonl", TEXTS[500 * number : 500 * (number + 1)])
    run = ("run", "--input", "in", "--tokenizer", model(BERT), "--output")
    assert "  engine     tokcore's WordPiece kernel\n" in cli(*run, "fast").out
    expected = reference(BERT)
    assert ids_in("fast") == [expected(text).ids for text in TEXTS]

    monkeypatch.setattr("tokcore.encoders.encoder._engines", {})
    monkeypatch.setenv("TOKCORE_NO_KERNELS", "1")
    assert f"{REFERENCE}; a slow one, since TOKCORE_NO_KERNELS is set\n" in cli(*run, "slow").out
    assert files_in("slow", "**/*.*") == files_in("fast", "**/*.*")


def test_the_result_counts_the_records_that_were_handed_over(cli):
    definition = with_tokens(published("bert"), {"<m>": {"lstrip": True}})
    source, tokenizer = write_jsonl("a.jsonl", [*TEXTS, "a <m> b"]), write("tokenizer.json", json.dumps(definition))
    fast, slow = cli("run", "--input", source, "--output", "out", "--tokenizer", tokenizer, "--json").json["engines"]
    assert fast == {"name": "tokcore's WordPiece kernel", "bytes": len("".join(TEXTS).encode()), "why_slow": None}
    assert (slow["name"], slow["bytes"]) == (REFERENCE, 7)


@pytest.mark.parametrize("words", [3, 20_000], ids=["short records", "one long record"])
def test_a_wrong_id_fails_the_run_and_is_no_records_fault(cli, monkeypatch, words):
    spoil(monkeypatch, 2314)  # "river", which no probe has.
    source = write_jsonl("a.jsonl", ["a river " * words] * (20_000 // words))
    result = cli("run", "--input", source, "--output", "out", "--tokenizer", model(BERT), "--max-rejects=100%", code=1)
    assert "kernel and tokenizers" in result.err
    assert "TOKCORE_NO_KERNELS=1" in result.err
    assert not Path("out/manifest.json").exists()


def test_whole_records_are_sampled_too(monkeypatch):
    kernel = Pair(published("bert")).kernel
    encode = kernel._completed

    def with_rows_out_of_step(*arguments):
        ids = encode(*arguments)
        ids.offsets[1:-2] += 1
        return ids

    monkeypatch.setattr(kernel, "_completed", with_rows_out_of_step)
    with pytest.raises(KernelMismatch):
        kernel.encode_bare(pa.array(TEXTS * 10))


def _broken(*_):
    raise OSError("no room for the cache")


@pytest.mark.parametrize(
    ("arrange", "why"),
    [
        (lambda patch: patch.setenv("TOKCORE_NO_KERNELS", "1"), "TOKCORE_NO_KERNELS is set"),
        (lambda patch: patch.setattr(WordPiece, "__init__", _broken), "no room for the cache"),
        (lambda patch: spoil(patch, 7592), "differs"),  # "hello"
    ],
)
def test_a_kernel_that_cannot_run_leaves_the_work_to_the_reference(monkeypatch, arrange, why):
    arrange(monkeypatch)
    encoder, expected = load_tokenizer(model(BERT)), reference(BERT)
    assert encoder.encode_batch(["Hello, you"] * 5000).to_pylist() == [expected("Hello, you").ids] * 5000
    assert why in encoder.engine._fastest.kernels.obstacle


def test_an_unknown_step_is_left_to_the_reference(tmp_path):
    definition = published("bert") | {"normalizer": {"type": "Replace", "pattern": {"String": "b"}, "content": "a"}}
    encoder = load_tokenizer(write(tmp_path / "tokenizer.json", json.dumps(definition)))
    assert encoder.encode_batch(["b b b b b"] * 5000)[0].as_py() == reference(BERT)("a a a a a").ids
    assert encoder.engine._fastest.kernels.obstacle == "no kernel takes the normalizer Replace"


def test_bytes_that_are_no_utf8_never_reach_a_kernel():
    with pytest.raises(UnicodeDecodeError):
        Pair(published("bert")).kernel.encode_bare(pa.array([b"a", b"cut \xf0"]).view(pa.string()))


def test_threads_and_slices(monkeypatch):
    monkeypatch.setattr("tokcore.encoders.kernels.engine._WORTH_A_THREAD", 5000)
    monkeypatch.setattr("tokcore.encoders.kernels.engine.engine_threads", lambda: 3)
    pair, texts = Pair(published("bert"), cache_bits=8), random_texts(3000)
    parts = [pa.array(texts)[start : start + 1000] for start in range(0, 2001, 250)]
    with ThreadPoolExecutor(4) as pool:
        for part, ids in zip(parts, pool.map(pair.kernel.encode_bare, parts), strict=True):
            assert ids.to_arrow() == pair.reference.encode_bare(part.to_pylist()).to_arrow()
