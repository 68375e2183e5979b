"""An export of text. The same export of byte tokens, which other tests judge, is its model."""

import random
from pathlib import Path

import pytest

import tokcore
from tests.exporting import shrink
from tests.support import manifest_of, texts_in, write_jsonl

QUESTION = "Which of the seven rivers that cross the old northern valley is the longest and the coldest one?"


def prose(seed, words=60):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdéfgh中", k=rng.randint(2, 7))) for _ in range(words))


def make(cli, name, texts, *arguments):
    source = write_jsonl(f"{name}.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])
    cli("run", "--input", source, "--keep-field", "n", "--tokenizer", "none", *arguments, "--output", name)


@pytest.mark.slow
def test_text_is_cleaned_shuffled_and_mixed_as_its_bytes_are(cli, monkeypatch):
    shrink(monkeypatch)
    web = [*map(prose, range(30)), prose(3), prose(4).upper() + " x", f"{prose(99)}. {QUESTION}"]
    forum = [*map(prose, range(100, 112)), prose(5)]
    for name, texts, format in (("web", web, "jsonl.zst"), ("forum", forum, "parquet")):
        make(cli, name, texts, "--format", format)
        cli("run", "--input", f"{name}.jsonl", "--keep-field", "n", "--output", f"{name}-ids")
    job = ["--dedup", "--near-dedup", "--decontaminate", write_jsonl("quiz.jsonl", [QUESTION]), "--shuffle", 1]
    job += ["--weights", "1,1", "--tokens", 16_000, "--max-epochs", 2, "--shard-tokens", 6000]
    summary = cli("export", "web", "forum", *job, "--output", "mix").out
    cli("export", "web-ids", "forum-ids", *job, "--output", "ids")

    mix, manifest = list(tokcore.open_dataset("mix")), manifest_of("mix")
    assert [each["text"] for each in mix] == texts_in("ids")
    assert all(each["text"] in (web[each["n"]], *forum[each["n"] :][:1]) for each in mix)
    dropped = manifest["counts"]["dropped"]
    assert (dropped["duplicate"], dropped["near_duplicate"], dropped["contaminated"]) == (2, 1, 1)
    assert 15_000 < sum(len(each["text"].encode()) for each in mix) == manifest["counts"]["tokens"] <= 16_000
    assert (manifest["format_version"], len(list(Path("mix/train").glob("*.jsonl.zst")))) == (3, 3)
    assert "bytes of text" in summary and " tokens" not in summary
    assert tokcore.verify("mix")
    (drop,) = cli("inspect", "mix", "--dropped", "near_duplicate", "--json").json["dropped"]
    assert (drop["text"], drop["line"]) == (web[31], 32)
    assert cli("export", "web", "forum", *job, "--output", "mix", "--json").json["up_to_date"]


def test_what_needs_tokens_is_refused_with_the_cure(cli):
    make(cli, "text", ["one"])
    cli("run", "--input", "text.jsonl", "--output", "ids")
    for arguments, message in {
        "text --pack 8": "tokcore run --input",
        "text --labels": "--labels needs tokens",
        "text --format bin": "tokenize the text with tokcore run",
        "text --format nanogpt": "holds tokens",
        "ids text": "tokcore run --input",
        "ids --format jsonl": "holds text, not tokens",
    }.items():
        assert message in cli("export", *arguments.split(), "--output", "out", code=2).err
    assert not Path("out").exists()
