"""--weights, --tokens and --max-epochs."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.exporting import make, shrink, texts_of_lengths
from tests.support import files_in, manifest_of, texts_in
from tokcore.export.options import read_token_count

NAMES = ("web", "code", "books")


@pytest.fixture
def sources(cli):
    """A byte is a token, and a text starts with its source's initial."""
    rng, found = random.Random(0), {}
    for seed, (name, count, most) in enumerate(zip(NAMES, (2000, 400, 40), (60, 20, 90), strict=True)):
        texts = [name[0] + each for each in texts_of_lengths([rng.randint(8, most) for _ in range(count)], seed)]
        make(cli, name, texts, "--split", "val=0.1")
        found[name] = texts_in(name)
    return found


def mix(cli, *options, output="out", code=0):
    return cli("export", *NAMES, "--weights", "70,20,10", *options, "--output", output, code=code)


def taken(name, dataset="out"):
    return [text for text in texts_in(dataset) if text[0] == name[0]]


def size(texts):
    return sum(map(len, texts))


@pytest.mark.parametrize("order", [(), ("--shuffle", 3)])
def test_a_mix_meets_its_weights_and_repeats_nothing_early(cli, monkeypatch, sources, order):
    options = ("--tokens", "50k", "--max-epochs", 3.5, *order)
    said = mix(cli, *options, "--workers", 1, output="whole").out
    shrink(monkeypatch)
    mix(cli, *options, "--workers", 2)
    assert files_in("out", "train/*") == files_in("whole", "train/*")
    manifest = manifest_of("out")
    for name, wanted, figures in zip(NAMES, (35000, 10000, 5000), manifest["export"]["sources"], strict=True):
        mine, own = taken(name), sources[name]
        assert wanted - max(map(len, own)) < size(mine) <= wanted
        for start in range(0, len(mine), len(own)):
            epoch = mine[start : start + len(own)]
            assert len(set(epoch)) == len(epoch) and set(epoch) <= set(own)
        assert figures["tokens"] == size(mine)
        assert figures["epochs"] == pytest.approx(size(mine) / size(own), abs=1e-5)
        assert f"{name}: {size(mine):,} tokens, {size(mine) / size(texts_in('out')):.1%} of train" in said
    assert sorted(texts_in("out", "val")) == sorted(text for name in NAMES for text in texts_in(name, "val"))
    counts = manifest["counts"]
    assert counts["dropped"] == {"not_sampled": len(sources["web"]) - len(taken("web"))}
    assert counts["read"] == counts["written"] + counts["dropped"]["not_sampled"]
    if order:  # Each source is spread over the whole of the output.
        texts = texts_in("out")
        halves = [Counter(text[0] for text in half) for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :])]
        assert all(0.6 < halves[0][name[0]] / halves[1][name[0]] < 1.6 for name in NAMES)
    cli("verify", "out")
    cli("inspect", "out", "--html", "report.html")
    assert f"{size(taken('books')) / size(sources['books']):.2f} epochs" in Path("report.html").read_text()


def test_the_sample_is_uniform_seeded_and_grows_with_the_budget(cli, sources):
    def sample(seed, tokens):
        cli("export", "web", "--tokens", tokens, "--shuffle", seed, "--output", "out", "--overwrite")
        return set(texts_in("out"))

    web, half = sources["web"], sample(1, size(sources["web"]) // 2)
    for part in (web[:600], web[-600:], sorted(web, key=len)[:600], sorted(web, key=len)[-600:]):
        assert 250 < len(half.intersection(part)) < 350
    assert sample(1, "1e4") < half
    assert 0.4 < len(half & sample(2, size(web) // 2)) / len(half) < 0.6


@pytest.mark.parametrize("cleaning", [(), ("--dedup",)])
def test_the_largest_budget_is_the_default_and_one_more_is_refused(cli, sources, cleaning):
    make(cli, "books", sources["books"] * 2, "--overwrite")
    largest = 10 * size(sources["books"]) * (1 if cleaning else 2)
    largest, tightest = min((largest, "books"), (5 * size(sources["code"]), "code"))
    said = mix(cli, *cleaning, "--tokens", "10B", code=2).err
    assert f"from {tightest}," in said and re.search(r"--tokens (\d+)", said)[1] == str(largest)
    mix(cli, *cleaning, "--tokens", largest + 1, code=2)
    assert not Path("out/manifest.json").exists()
    assert "lost over half" not in mix(cli, *cleaning).err
    mix(cli, *cleaning, "--tokens", largest, output="named")
    assert texts_in("out") == texts_in("named") and largest - 200 < size(texts_in("out")) <= largest


def test_a_source_can_give_only_its_held_out_split_and_a_share_that_is_missed_is_said(cli, sources):
    said = cli("export", *NAMES, "--weights", "0,1,1", "--tokens", 30, "--output", "out").err
    assert not taken("web") and set(texts_in("web", "val")) < set(texts_in("out", "val"))
    assert "books has 0.0% of the tokens, not 50.0%" in said


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--weights", "1,2"), "2 weights for 1 dataset"),
        (("--weights", "a"), "--weights cannot be"),
        (("--weights", "0"), "--weights cannot be"),
        (("--weights", "nan"), "--weights cannot be"),
        (("--tokens", "1.5"), "--tokens cannot be"),
        (("--tokens", "0"), "--tokens cannot be"),
        (("--max-epochs", "0"), "--max-epochs cannot be"),
        (("--near-dedup", "--near-dedup-threshold", "80"), "--near-dedup-threshold cannot be"),
        (("--decontaminate-ngram", "8"), "needs --decontaminate"),
    ],
)
def test_bad_options_are_refused(cli, options, said):
    assert said in cli("export", make(cli, "a", ["x"]), *options, "--output", "out", code=2).err


def test_a_budget_is_read_as_people_write_it():
    spellings = ["10e9", "10B", "10b", "0.01T", "10000M", "10_000_000_000", "10,000,000,000", "1E+10", 10**10, 1e10]
    assert set(map(read_token_count, spellings)) == {10_000_000_000}
