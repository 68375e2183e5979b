"""The records and tokens that each input gave."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, manifest_of, sentences, write, write_lines

TEXTS = {"web/a.txt": sentences(200), "web/b.txt": [], "web/c.txt": sentences(3, 1), "books/d.txt": sentences(9, 2)}
RUN = ("run", "--input", "web", "bo*/*.txt", "--output", "out", "--min-words", 3)


def figures(*names):
    kept = [text for name in names for text in TEXTS[name] if len(text.split()) >= 3]
    return len(kept), len("".join(kept).encode())


def recorded(dataset, key):
    return [(each["records"], each["tokens"]) for each in manifest_of(dataset)[key]]


@pytest.fixture
def files(cli):
    for name, texts in TEXTS.items():
        write_lines(name, texts)


@pytest.mark.parametrize("cut_up", [False, True])
def test_a_run_counts_each_file_and_each_path_given(cli, files, request, cut_up):
    if cut_up:
        request.getfixturevalue("small_units")
    for _ in ("first", "again"):
        cli(*RUN)
        assert recorded("out", "inputs") == [figures(name) for name in TEXTS]
        assert recorded("out", "by_input") == [figures(*list(TEXTS)[:3]), figures("books/d.txt")]
    records, tokens = figures("web/a.txt")
    assert f"{records} records  {tokens:,} tokens" in cli("inspect", "out", "--html", "page.html").out
    assert f"web/a.txt <small>{records} records</small>" in Path("page.html").read_text()


def test_an_export_counts_what_it_took(cli, files):
    cli(*RUN)
    cli("run", "--input", "books", "--output", "again", "--min-words", 3)
    for _ in ("first", "again"):
        cli("export", "out", "again", "--output", "mix", "--dedup", "--pack", 64, "--no-eos")
        assert recorded("mix", "inputs") == [*map(figures, TEXTS), (0, 0)]
        assert recorded("mix", "by_input") == [figures(*TEXTS), (0, 0)]


def test_verify_adds_the_figures_up(cli, files):
    cli(*RUN)
    manifest = manifest_of("out")
    manifest["inputs"][0]["tokens"] += 1
    write("out/manifest.json", json.dumps(manifest))
    failed = cli("verify", "out", code=1)
    assert "its inputs gave" in failed.out + failed.err


def test_a_dataset_of_the_first_release_says_that_it_has_no_figures(cli):
    assert "no figures for 1 of its 1 input file" in cli("inspect", ROOT / "tests/released/format-1/bin").out
