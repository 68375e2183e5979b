"""A preview is exact where it reads everything, and close where it samples."""

import bz2
import csv
import gzip
import json
import os
import random
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import (
    BERT,
    GPT2,
    files_in,
    imports_beam,
    manifest_of,
    model,
    reference,
    sentences,
    write,
    write_jsonl,
    write_lines,
)

PREVIEW = ("preview", "--input", "in", "--json")


def test_a_small_input_gives_the_counts_and_size_of_a_run_and_nothing_is_written(cli):
    write("mine.py", "def shout(text):\n    print(text)\n    return 'river river' not in text\n")
    write_jsonl("in/a.jsonl", [{"text": text, "label": len(text) % 3} for text in sentences(3000)])
    write("in/b.jsonl.gz", gzip.compress(b'{"text": "one two \\ud800", "label": 1}\n{broken\n'))
    job = "input = 'in'\noutput = 'out'\ntokenizer = 'bytes'\nmin_words = 3\n"
    job += "max_length = 40\npad = true\nlabel_field = 'label'\n"
    write("job.toml", job + "max_rejects = 1\nsplit = 'val=0.2'\nsteps = ['mine.py:shout', 'mask_pii']\n")
    before = files_in(".")
    found = cli("preview", "job.toml", "--json").json
    assert files_in(".") == before
    cli("run", "job.toml")
    manifest = manifest_of("out")
    assert (found["sample"]["is_whole"], found["counts"]) == (True, manifest["counts"])
    assert found["splits"]["val"] == sum(each["records"] for each in manifest["shards"] if each["split"] == "val")
    stored = sum(map(len, (files_in("out", "[tv]*/*") | files_in("out", "_tokcore/sidecars/*/*")).values()))
    assert found["output_bytes"] == pytest.approx(stored, rel=0.05)
    dropped = [each for each in found["examples"] if each["reason"] == "too_few_words"]
    assert [each["text"] for each in dropped] == [sentences(3000)[each["line"] - 1] for each in dropped] != []
    assert [each["line"] for each in found["examples"] if each["source"].endswith("b.jsonl.gz")] == [2]


@pytest.fixture(scope="module")
def uneven():
    """The first half is kept whole, the last quarter is dropped, and the records between are longer."""
    rng = random.Random(0)

    def text(words, letters):
        return " ".join(rng.randbytes(letters // 2).hex() for _ in range(words))

    return [text(*shape) for count, shape in ((8000, (8, 8)), (1000, (32, 8)), (4000, (1, 72))) for _ in range(count)]


def as_compressed(compress, suffix, texts):
    write(f"in/a.jsonl.{suffix}", compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))


def as_csv(texts):
    with write("in/a.csv", "").open("w", newline="") as file:
        csv.writer(file).writerows([each] for each in ["text", *texts])


def as_parquet(rows, texts):
    pq.write_table(pa.table({"text": texts}), write("in/a.parquet", ""), row_group_size=rows)


def as_files(lines, texts):
    for start in range(0, len(texts), lines):
        write_lines(f"in/{start:06d}.txt", texts[start : start + lines])


SHAPES = {
    "one text file": partial(write_lines, "in/a.txt"),
    "one JSON Lines file": partial(write_jsonl, "in/a.jsonl"),
    "gzip": partial(as_compressed, gzip.compress, "gz"),
    "zstd": partial(as_compressed, partial(pa.compress, codec="zstd", asbytes=True), "zst"),
    "bzip2": partial(as_compressed, bz2.compress, "bz2"),
    "CSV": as_csv,
    "one row group": partial(as_parquet, None),
    "many row groups": partial(as_parquet, 100),
    "many small files": partial(as_files, 8),
    "a few files": partial(as_files, 900),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_sample_comes_from_all_over_the_input(cli, uneven, shape):
    SHAPES[shape](uneven)
    found = cli(*PREVIEW, "--min-words", 2, "--sample-bytes", 200_000).json
    counts = found["counts"]
    assert found["sample"]["records"] < len(uneven) / 3
    assert counts["tokens"] == pytest.approx(sum(map(len, uneven[:9000])), rel=0.05)
    assert (counts["written"], counts["dropped"]["too_few_words"]) == pytest.approx((9000, 4000), rel=0.1)
    assert counts["read"] == counts["written"] + counts["dropped"]["too_few_words"]
    assert {each["text"] for each in found["examples"]} < set(uneven[9000:])


@pytest.mark.parametrize("shape", ["gzip", "zstd", "CSV", "one row group"])
def test_what_is_out_of_reach_is_estimated_and_said(cli, shape):
    rng = random.Random(0)
    SHAPES[shape]([rng.randbytes(50).hex() for _ in range(60_000)])
    found = cli(*PREVIEW, "--sample-bytes", 80_000).json
    assert found["counts"]["tokens"] == pytest.approx(6_000_000, rel=0.05)
    assert found["sample"]["unreached"] > 0.5
    assert "a larger --sample-bytes reads further" in cli("preview", "--input", "in", "--sample-bytes", 80_000).out


def test_records_far_longer_than_the_sample_are_still_found(cli):
    write_lines("in/a.txt", ["x" * 50_000] * 40)
    assert cli(*PREVIEW, "--sample-bytes", 20_000).json["counts"]["tokens"] == pytest.approx(2_000_000, rel=0.01)


def test_tokenizers_are_compared_without_their_truncation(cli):
    texts = sentences(50)
    write_lines("in/a.txt", texts)
    job = ("preview", "--input", "in", "--max-length", 4, "--tokenizer", model(GPT2), "--tokenizer", model(BERT))
    for name, found in zip((GPT2, BERT), cli(*job, "--json").json["tokenizers"], strict=True):
        encode = reference(name)
        ids = [each for text in texts for each in encode(text).ids]
        assert found["tokens_per_word"] == pytest.approx(len(ids) / len(" ".join(texts).split()))
        assert found["unknown_rate"] == pytest.approx(ids.count(100) / len(ids) if name == BERT else 0)
        assert found["counts"]["tokens"] <= 4 * 50
    assert f"{found['unknown_rate']:.2%}" in cli(*job).out


def test_bytes_a_token_cover_both_texts_of_a_pair_and_leave_out_its_target(cli):
    write_jsonl("in/a.jsonl", [{"text": "ab", "second": "cdef", "goal": "g"}])
    [found] = cli(*PREVIEW, "--pair-field", "second", "--target-field", "goal").json["tokenizers"]
    assert found["bytes_per_token"] == 1


def test_conversations_are_previewed_and_their_drops_are_found_again(cli):
    write("t.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}")
    asked, answered = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Just because."}
    write_jsonl("in/a.jsonl", [{"chat": each} for each in ([asked, answered], 7, [asked], [asked, answered] * 9)])
    job = ("--input", "in", "--chat-field", "chat", "--chat-template", "t.jinja", "--tokenizer", model(GPT2))
    job += ("--max-words", 20, "--max-rejects", 1, "--json")
    found = cli("preview", *job).json
    assert found["counts"] == cli("run", *job, "--output", "out").json["counts"]
    assert sorted(each["line"] for each in found["examples"]) == [2, 3, 4]
    drops = cli("inspect", "out", "--dropped", "--json").json["dropped"]
    assert [(each["line"], json.loads(each["text"])) for each in drops] == [(3, [asked]), (4, [asked, answered] * 9)]


def test_a_failing_step_names_the_true_line(cli):
    write(
        "mine.py",
        "def check(text):\n    assert int(text) < 30_000, f'<{text}>'\n    return True\n",
    )
    write_lines("in/a.txt", map(str, range(1, 40_000)))
    said = cli(*PREVIEW, "--step", "mine.py:check", "--sample-bytes", 20_000, code=1).json["error"]
    assert f"a.txt, line {said.partition('<')[2].partition('>')[0]}" in said


def test_bad_input_is_named_as_in_a_run(cli):
    write("in/a.txt", b"fine\ncaf\xe9\x1b[2J\n")
    said = cli("preview", "--input", "in").out
    assert "a run would stop" in said and "in/a.txt, line 2" in said and "\x1b" not in said
    write("in/b.gz", gzip.compress(os.urandom(3000).hex().encode())[:-9])
    assert "b.gz is a truncated" in cli("preview", "--input", "in", code=1).err


def test_an_empty_input_has_a_preview_which_needs_no_beam(cli):
    write("in/a.txt", "")
    assert "no record of the sample would be written" in cli("preview", "--input", "in").out
    assert not imports_beam(*PREVIEW)


def test_an_object_store_gives_the_same_sample(cli, store):
    store.put("in/a.txt", write_lines("in/a.txt", sentences(3000)).read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokcore.tools.sample.SPOTS", 4)
        paths = ("in", f"{store.url}/in")
        local, remote = (cli("preview", "--input", path, "--sample-bytes", 8000, "--json").json for path in paths)
    assert (remote["counts"], remote["sample"]["is_whole"]) == (local["counts"], False)
