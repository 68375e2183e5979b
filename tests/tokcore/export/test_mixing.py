"""--weights, --tokens and --max-epochs."""

import random
import re
from collections import Counter
from itertools import combinations, cycle, product
from pathlib import Path

import pytest

import tokcore
from tests.exporting import make, make_of_records, shrink, texts_of_lengths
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


def mix(cli, *options, output="out", code=0, weights="70,20,10"):
    return cli("export", *NAMES, "--weights", weights, *options, "--output", output, code=code)


def taken(name, dataset="out"):
    return [text for text in texts_in(dataset) if text[0] == name[0]]


def size(texts):
    return sum(map(len, texts))


@pytest.mark.slow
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
    assert files_in("out", "val/*") == files_in("whole", "val/*")
    counts, unused = manifest["counts"], sum(len(texts_in(name, "val")) for name in NAMES) - len(texts_in("out", "val"))
    assert counts["dropped"] == {"not_sampled": len(sources["web"]) - len(taken("web")) + unused}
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


@pytest.mark.slow
@pytest.mark.parametrize("cleaning", [(), ("--dedup",)])
def test_the_largest_budget_is_the_default_and_one_more_is_refused(cli, sources, cleaning):
    make(cli, "books", sources["books"] * 2, "--overwrite")
    largest = 10 * size(sources["books"]) * (1 if cleaning else 2)
    largest, tightest = min((largest, "books"), (5 * size(sources["code"]), "code"))
    cleaning = (*cleaning, "--whole-held-out")  # books has no val now.
    said = mix(cli, *cleaning, "--tokens", "10B", code=2).err
    assert f"from {tightest}," in said and re.search(r"--tokens (\d+)", said)[1] == str(largest)
    mix(cli, *cleaning, "--tokens", largest + 1, code=2)
    assert not Path("out/manifest.json").exists()
    assert "lost over half" not in mix(cli, *cleaning).err
    mix(cli, *cleaning, "--tokens", largest, output="named")
    assert texts_in("out") == texts_in("named") and largest - 200 < size(texts_in("out")) <= largest


def shares_in(split, names=NAMES):
    texts = texts_in("out", split)
    return [size([text for text in texts if text[0] == name[0]]) / size(texts) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(70, 20, 10), (5, 90, 5), (0, 50, 50)])
def test_a_held_out_split_has_the_shares_of_train_and_repeats_nothing(cli, sources, weights):
    said = mix(cli, "--max-epochs", 3, "--shuffle", 1, weights=",".join(map(str, weights)))
    held_out = texts_in("out", "val")
    assert shares_in("val") == pytest.approx([each / 100 for each in weights], abs=0.01)
    assert len(set(held_out)) == len(held_out) and set(held_out) <= {t for n in NAMES for t in texts_in(n, "val")}
    largest = min(size(texts_in(name, "val")) * 100 / each for name, each in zip(NAMES, weights, strict=True) if each)
    assert size(held_out) >= largest / 2
    assert f"val has {size(held_out):,} tokens: web {shares_in('val')[0]:.1%}" in said.out and not said.err
    mix(cli, "--tokens", 1000, "--shuffle", 2, "--overwrite", weights=",".join(map(str, weights)))
    assert sorted(texts_in("out", "val")) == sorted(held_out)


def test_without_weights_a_held_out_split_follows_the_sizes_in_train(cli):
    for seed, (name, share) in enumerate((("web", 0.1), ("code", 0.5))):
        make(cli, name, [name[0] + each for each in texts_of_lengths([9] * 2000, seed)], "--split", f"val={share}")
    cli("export", "web", "code", "--tokens", 9000, "--output", "out")
    assert shares_in("val", NAMES[:2]) == pytest.approx(shares_in("train", NAMES[:2]), abs=0.01)


def test_a_split_that_a_weighted_source_lacks_is_refused_or_kept_whole(cli, sources):
    make(cli, "plain", ["p" + each for each in texts_of_lengths([20] * 500)])
    export = ("export", "web", "code", "plain", "--output", "out", "--weights")
    assert "plain would be 0.0% of val and 60.0% of train" in cli(*export, "30,10,60", code=2).err
    assert "plain would be 0.0% of val and 100.0% of train" in cli(*export, "0,0,1", code=2).err
    assert not Path("out/manifest.json").exists()
    cli(*export, "30,0,60", "--whole-held-out")
    assert texts_in("out", "val") == texts_in("web", "val") + texts_in("code", "val") and not taken("code", "out")


def test_a_split_that_only_a_minor_source_lacks_is_mixed_of_the_others(cli, sources):
    make(cli, "plain", ["p" + each for each in texts_of_lengths([20] * 500)])
    cli("export", "web", "code", "plain", "--weights", "72,24,4", "--output", "out")
    assert shares_in("val", NAMES[:2]) == pytest.approx([0.75, 0.25], abs=0.01)


def test_a_tiny_held_out_split_comes_within_five_points_or_is_refused(cli):
    for seed, (name, length) in enumerate((("web", 10), ("books", 400))):
        make(cli, name, [name[0] + each for each in texts_of_lengths([length] * 40, seed)], "--split", "val=0.1")
    export = ("export", "web", "books", "--max-epochs", 50, "--output", "out", "--weights")
    assert "--split val=SHARE" in cli(*export, "1,1", code=2).err
    cli(*export, "13,87")
    assert Counter(text[0] for text in texts_in("out", "val")) == {"w": len(texts_in("web", "val")), "b": 1}
    assert 0.01 < abs(shares_in("val", NAMES[:2])[0] - 0.13) <= 0.05


def can_be_met(lengths, shares, smallest, budget):
    """By trying every choice of documents."""
    sums = [{sum(some) for count in range(1, len(own) + 1) for some in combinations(own, count)} for own in lengths]
    mixes = (mix for mix in product(*sums) if smallest <= sum(mix) <= budget)
    return any(
        all(abs(amount / sum(mix) - share) <= 0.01 for amount, share in zip(mix, shares, strict=True)) for mix in mixes
    )


@pytest.mark.slow
def test_long_documents_meet_their_shares_wherever_they_can_and_are_refused_elsewhere(cli):
    rng, outcomes = random.Random(5), set()
    lengths = [[rng.randint(20, 200) for _ in range(5)] for _ in "ab"]
    for name, own in zip("ab", lengths, strict=True):
        make(cli, name, [name * length for length in own])
    for first, budget in [(70, None), (97, None), (50, 300), (30, 420), (10, 250), (60, 100), (45, 500)]:
        shares = first / 100, 1 - first / 100
        largest = int(min(sum(own) / share for own, share in zip(lengths, shares, strict=True)))
        options = ("--weights", f"{first},{100 - first}", *(("--tokens", budget) if budget else ()))
        done = cli("export", "a", "b", *options, "--output", f"out{first}", code=None)
        outcomes.add(is_possible := can_be_met(lengths, shares, 0.9 * (budget or 0), budget or largest))
        if is_possible:
            text = "".join(texts_in(f"out{first}"))
            assert abs(text.count("a") / len(text) - shares[0]) <= 0.01 and len(text) <= (budget or largest)
        else:
            assert done.code == 2 and "cannot be met with whole documents" in done.err
            assert not Path(f"out{first}/manifest.json").exists()
    assert outcomes == {True, False}


@pytest.mark.slow
def test_a_mix_shrinks_to_fit_a_few_huge_documents_and_gives_a_small_weight_something(cli, monkeypatch):
    make(cli, "web", ["w" + each for each in texts_of_lengths([9] * 7000)])
    make(cli, "books", ["b" * 20_000, "b" * 20_001, "b" * 20_002])
    make(cli, "code", ["c" * 900, "c" * 600, "c" * 3000])
    mix(cli, "--workers", 1, output="whole", weights="69.9,0.1,30")
    shrink(monkeypatch)
    mix(cli, weights="69.9,0.1,30")
    assert files_in("out", "train/*") == files_in("whole", "train/*")
    assert len(taken("books")) == len(taken("code")) == 1
    assert size(taken("books")) / size(texts_in("out")) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("how", [("--shuffle", 2), ("--tokenizer", "none")])
@pytest.mark.slow
def test_a_mix_by_a_fields_values(cli, monkeypatch, how):
    languages = ["en"] * 12 + ["de", "fr", None]
    as_text, order = (how, ()) if "none" in how else ((), how)
    for seed, name in enumerate("ab"):
        texts = texts_of_lengths([10] * 600, seed)
        records = [{"text": f"{(kind or '?')[0]}{text}", "lang": kind} for text, kind in zip(texts, cycle(languages))]
        make_of_records(cli, name, records, "--keep-field", "lang", *as_text)
    shrink(monkeypatch)
    options = ("--weights-by", "lang", "--weights", "en=75,de=25", "--tokens", 8800, "--max-epochs", 3, *order)
    said = cli("export", "a", "b", *options, "--output", "out").out
    records = list(tokcore.open_dataset("out"))
    assert Counter(each["lang"] for each in records) == {"en": 600, "de": 200}
    german = [each.get("text") or each["input_ids"].tobytes() for each in records if each["lang"] == "de"]
    assert [len(set(german[start : start + 80])) for start in (0, 80, 160)] == [80, 80, 40]
    dropped = {"not_sampled": 360, "weights_by:lang:missing": 80, "weights_by:lang": 80}
    assert manifest_of("out")["counts"]["dropped"] == dropped
    assert f"lang=de: 2,200 {'bytes' if as_text else 'tokens'}, 25.0% of those in train, 2.50 epochs" in said
    refusal = cli("export", "a", "--weights-by", "lang", "--weights", "en=1,german=1", "--output", "x", code=2).err
    assert "lang=german has no" in refusal


def test_an_export_is_refused_if_only_held_out_documents_are_left(cli):
    records = [{"text": text, "lang": text} for text in texts_of_lengths([10] * 20)]
    make_of_records(cli, "a", records, "--keep-field", "lang", "--split", "val=0.5")
    cut = ("--where", f"field=lang equals={texts_in('a', 'val')[0]}")
    assert "none in train: 19 dropped as where:lang" in cli("export", "a", *cut, "--output", "out", code=1).err
    assert not Path("out/manifest.json").exists()


@pytest.mark.parametrize(("unit", "amounts"), [("records", (140, 60)), ("trained-tokens", (700, 300))])
def test_a_mix_by_records_or_by_trained_tokens(cli, unit, amounts):
    for name, prompt, answer in (("a", 40, 4), ("b", 5, 19)):
        records = [{"q": name + text, "a": "x" * answer} for text in texts_of_lengths([prompt] * 200)]
        make_of_records(cli, name, records, "--prompt-field", "q", "--completion-field", "a", "--eos-token", "!")
    options = ("--weights", "70,30", "--weights-unit", unit, "--budget", sum(amounts))
    cli("export", "a", "b", *options, "--output", "out")
    found = Counter()
    for each in tokcore.open_dataset("out"):
        found[chr(each["input_ids"][0] - 1)] += 1 if unit == "records" else int((each["labels"] != -100).sum())
    assert (found["a"], found["b"]) == amounts


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--weights", "1,2"), "2 weights for 1 dataset"),
        (("--weights", "a"), "--weights cannot be"),
        (("--weights", "0"), "--weights cannot be"),
        (("--weights", "nan"), "--weights cannot be"),
        (("--weights", "en=1,en=2"), "--weights cannot be"),
        (("--weights", "en=1,2"), "--weights cannot be"),
        (("--weights", "en=1"), "give both the field and its values"),
        (("--weights", "1", "--weights-by", "a"), "give both the field and its values"),
        (("--weights-unit", "records", "--tokens", "5"), "Give only --budget"),
        (("--weights-unit", "trained-tokens", "--budget", "5"), "needs labels"),
        (("--weights-unit", "bytes", "--budget", "5"), "does not fit datasets of tokens"),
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
