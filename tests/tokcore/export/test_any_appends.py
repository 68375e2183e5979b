"""Seeded random histories of nights, each ending in `export --append`, against a plain model of the manual's rules."""

import hashlib
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

import tokcore
from tests.exporting import pages, shrink
from tests.support import AS_CLUSTER, files_in, manifest_of, texts_in, write_lines
from tokcore.core.units import UnitSizes

SOURCES = {"web": 1, "books": 2}  # Each with its --split-seed, so that one text can be on both sides.
SPLITS = ("test", "val", "train")
ITEM = "which of the seven moons was named after the ferryman of the old river"
PAGES = pages(40, 45)


class Document(NamedTuple):
    source: str
    file: str
    line: int
    text: str

    @property
    def split(self):
        point = int.from_bytes(hashlib.sha256(f"{SOURCES[self.source]}\n{self.text}".encode()).digest()[:8]) / 2**64
        return "test" if point < 0.15 else "val" if point < 0.35 else "train"


def are_similar(*texts):
    a, b = ({tuple(words[i : i + 5]) for i in range(len(words) - 4)} for words in map(str.split, texts))
    return len(a & b) >= 0.8 * len(a | b)


class Model:
    def __init__(self, options):
        self.options, self.verdicts = options, {}  # None for a document that was written.

    def written(self, *splits):
        return [each for each, reason in self.verdicts.items() if reason is None and each.split in splits]

    def night(self, documents):
        """Gives the documents that are added."""
        in_train = {each.text for each in self.written("train")}
        new = [each for each in documents if each not in self.verdicts]
        for each in sorted(new, key=lambda each: each.split == "train"):
            self.verdicts[each] = self.verdict_on(each, in_train)
        return [each for each in new if self.verdicts[each] is None]

    def verdict_on(self, new, in_train):
        equals = [each for each in self.verdicts if each.text == new.text]
        if new.split == "train":
            leaks = new.text not in in_train and any(each.split != "train" for each in equals)
            rivals = self.written(*SPLITS)
        else:
            leaks, rivals = new.text in in_train, self.written(new.split, "train")
        if leaks:
            return "held_out"
        if "--dedup" in self.options and any(each.split == new.split for each in equals):
            return "duplicate"
        if "--decontaminate" in self.options and ITEM in new.text:
            return "contaminated"
        if "--near-dedup" in self.options and any(are_similar(new.text, each.text) for each in rivals):
            return "near_duplicate"
        return None


def some_texts(rng, count):
    return [rng.choice(PAGES) + rng.choice(["", "", "", " more", " less", f" {ITEM}"]) for _ in range(count)]


def change(rng, files):
    """Files are added before, among and after the others, and some grow."""
    for _ in range(rng.randint(1, 3)):
        name = rng.choice(list(files)) if files and rng.random() < 0.4 else f"{rng.randrange(1000):03d}.txt"
        files[name] = files.get(name, []) + some_texts(rng, rng.randint(1, 7))


def require_like(cli, model, corpus):
    manifest, verdicts = manifest_of("out"), model.verdicts
    written = model.written(*SPLITS)
    counts = manifest["counts"]
    assert (counts["read"], counts["written"]) == (len(verdicts), len(written))
    assert counts["tokens"] == sum(len(each.text) for each in written)
    assert counts["dropped"] == Counter(filter(None, verdicts.values()))
    by_file = Counter(f"{each.source}-in/{each.file}" for each in written)
    assert (
        +Counter({"/".join(Path(each["path"]).parts[-2:]): each["records"] for each in manifest["inputs"]}) == by_file
    )
    for name, figures in zip(corpus, manifest["export"]["sources"], strict=True):
        own = [reason for each, reason in verdicts.items() if each.source == name]
        assert (figures["documents"], figures["dropped"]) == (len(own), Counter(filter(None, own)))
        assert figures["tokens"] == sum(len(each.text) for each in model.written("train") if each.source == name)
    shown = cli("inspect", "out", "--dropped", "--limit", 0, "--json").json["dropped"]
    assert sorted((each["source"], each["line"], each["reason"], each["text"]) for each in shown) == sorted(
        (str(Path(f"{each.source}-in", each.file).resolve()), each.line, reason, each.text)
        for each, reason in verdicts.items()
        if reason
    )
    assert tokcore.verify("out").faults == []


EVERYTHING = ("--dedup", "--near-dedup", "--decontaminate", "items.txt", "--shuffle", 3)
QUICK = 4  # The seed that is not marked slow.
HISTORIES = [EVERYTHING, ("--near-dedup", "--format", "parquet"), ("--dedup", "--shard-tokens", 900), ("--shuffle", 0)]


@pytest.mark.parametrize("seed", [QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 8))])
def test_any_history_of_appends_is_what_the_rules_say(cli, monkeypatch, seed):
    rng, options = random.Random(seed), HISTORIES[seed % len(HISTORIES)]
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", UnitSizes(1500, 3000, small_file=1000))
    monkeypatch.setattr("tokcore.export.facts.BLOCK_RECORDS", 3)
    if seed != QUICK:
        shrink(monkeypatch, most_pieces=2)
    write_lines("items.txt", [ITEM])
    model, corpus, texts, shards = Model(options), {}, {split: [] for split in SPLITS}, {}
    for night in range(3):
        for name in list(SOURCES)[: 1 + (night >= seed % 3)]:  # The second source may come later.
            if name not in corpus or rng.random() < 0.8:
                change(rng, files := corpus.setdefault(name, {"500.txt": some_texts(rng, 15)}))
                for file, lines in files.items():
                    write_lines(f"{name}-in/{file}", lines)
                split = ("--split", "val=0.2,test=0.15", "--split-seed", SOURCES[name])
                cli("run", "--input", f"{name}-in", "--output", name, *split)
        given = list(corpus)[:: -1 if night else 1]  # Their order counts only on the first night.
        cli("export", *given, "--output", "out", "--append", *options, *(AS_CLUSTER if (seed, night) == (6, 2) else ()))
        added = model.night(
            Document(name, file, line, text)
            for name, files in corpus.items()
            for file in sorted(files)
            for line, text in enumerate(files[file], 1)
        )
        for split, before in texts.items():
            now, wanted = texts_in("out", split), [each.text for each in added if each.split == split]
            assert now[: len(before)] == before
            order = sorted if "--shuffle" in options else list
            assert order(now[len(before) :]) == order(wanted)
            texts[split] = now
        assert shards.items() <= (shards := files_in("out", "[tv]*/*")).items()
        require_like(cli, model, corpus)
    first_night = cli("inspect", "out@1", "--json").json["counts"]["read"]
    assert {None, "held_out"} <= set(list(model.verdicts.values())[first_night:])  # Or the seed tests too little.
