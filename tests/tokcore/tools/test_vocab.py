import os
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support import ROOT, ids_in, sentences, write, write_jsonl, write_lines
from tokcore.encoders.tfds import TokenTextEncoder

TEXTS = [*sentences(1500), "The RIVER, ΟΔΟΣ İs_x²"]


def commonest(texts, size):
    counts = Counter(word for text in texts for word in re.findall(r"\w+", text))
    return sorted(counts, key=lambda word: (-counts[word], word))[:size], counts


@pytest.mark.parametrize("lowercase", [False, True])
@pytest.mark.parametrize("size", [40, 9999])
def test_the_commonest_words_with_ties_in_order(cli, small_units, monkeypatch, lowercase, size):
    monkeypatch.setattr("tokcore.tools.vocab._LEAST_ROWS_TO_ADD", 10)
    flags = [
        "--input",
        write_lines("a.txt", TEXTS),
        "--output",
        "v/words",
        "--size",
        size,
        *["--lowercase"] * lowercase,
    ]
    summary = cli("vocab", *flags, "--json").json
    words, counts = commonest([text.lower() if lowercase else text for text in TEXTS], size)
    encoder = TokenTextEncoder.load_from_file("v/words")
    assert (encoder.tokens, encoder.lowercase, os.listdir("v")) == (words, lowercase, ["words.tokens"])
    assert [summary[key] for key in ("read", "words", "distinct")] == [len(TEXTS), counts.total(), len(counts)]
    assert summary["covered"] == sum(counts[word] for word in words)


def test_every_run_writes_the_same_file_and_run_takes_it(cli, small_units):
    write_lines("in/a.txt", TEXTS)
    seen = set()
    for workers in (1, 3):  # The second run must not count the first one's output.
        cli("vocab", "--input", "in", "--output", "in/words.tokens", "--size", 30, "--workers", workers)
        seen.add(Path("in/words.tokens").read_bytes())
    assert len(seen) == 1
    cli("run", "--input", "in/a.txt", "--output", "out", "--tokenizer", "in/words.tokens")
    ids = {word: number for number, word in enumerate(commonest(TEXTS, 30)[0], 1)}
    assert ids_in("out") == [[ids.get(word, 31) for word in re.findall(r"\w+", text)] for text in TEXTS]


@pytest.mark.parametrize("second", ["--pair-field", "--target-field"])
def test_every_text_of_a_record_counts(cli, second):
    source = write_jsonl("a.jsonl", [{"q": "a b", "r": "b c c c"}])
    cli("vocab", "--input", source, "--text-field", "q", second, "r", "--output", "v", "--size", 5)
    assert TokenTextEncoder.load_from_file("v").tokens == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"instruction": "a", "input": "b", "output": "c"}, "--text-field instruction --target-field output"),
        ({"m": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]}, "--chat-field m"),
        ({"words": ["a", "b", "c"], "tags": [0, 1, 0]}, "--text-field words --word-label-field tags"),
    ],
)
def test_the_words_are_those_that_a_run_would_encode(cli, record, flags):
    cli("vocab", "--input", write_jsonl("a.jsonl", [record]), *flags.split(), "--output", "v", "--size", 5)
    assert TokenTextEncoder.load_from_file("v").tokens == ["a", "b", "c"]


def test_rejects(cli, small_units):
    flags = ["--input", write("a.txt", (b"fine\n" * 1000 + b"caf\xe9\n") * 2), "--output", "v", "--size", 5]
    assert re.search(r"a\.txt, line (1001|2002)", cli("vocab", *flags, code=1).err)
    assert "2 rejected" in cli("vocab", *flags, "--max-rejects", 1, code=1).err
    assert not Path("v.tokens").exists()
    assert "invalid_encoding 2" in cli("vocab", *flags, "--max-rejects", "1%").out


def test_no_words_and_an_output_that_is_no_vocabulary(cli):
    flags = ["vocab", "--input", write("a.txt", "?!\n"), "--size", 5, "--output"]
    assert "Found no word" in cli(*flags, "v", code=1).err
    write("wiki.tokens", "a corpus")
    assert "is no vocabulary" in cli(*flags, "wiki", code=2).err
    assert Path("wiki.tokens").read_text() == "a corpus"


def test_the_job_file_makes_the_sample_vocabulary(cli):
    cli("vocab", ROOT / "configs/commands/vocab.toml", "--output", "v")
    assert Path("v.tokens").read_bytes() == (ROOT / "configs/sample/tokenizers/words.tokens").read_bytes()
