import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.exporting import make, texts_of_lengths
from tests.support import BERT, GPT2, model, sentences, write, write_jsonl


class Page(HTMLParser):
    """The tags, the cells of each table row, and the coloured pieces of each sample."""

    def __init__(self, path="page.html"):
        super().__init__()
        self.tags, self.rows, self.samples, self.text, self._into = [], [], [], "", None
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if ("class", "text") in attributes:
            self.samples.append([])
        if tag in ("th", "td") or (tag == "span" and "class" in dict(attributes)):
            self._into = self.samples[-1] if tag == "span" else self.rows[-1]
            self._into.append("")

    def handle_endtag(self, tag):
        if tag in ("th", "td", "span"):
            self._into = None

    def handle_data(self, data):
        self.text += data
        if self._into:
            self._into[-1] += data

    @property
    def counts(self):
        return {row[0]: int(row[1].replace(",", "")) for row in self.rows}


def report(cli, dataset, *options):
    cli("inspect", dataset, "--html", "page.html", *options)
    return Page()


def test_the_figures(cli, small_units):
    texts = texts_of_lengths(range(1, 200))
    make(cli, "out", [*texts, "", "a b c", "d e f"], "--max-words", 2, "--max-length", 200, "--pad")
    page = report(cli, "out")
    expected = {"read": 202, "dropped: empty": 1, "dropped: too many words": 2, "written": 199, "train": 199}
    expected["out.txt 199 records"] = sum(range(200))
    common = sorted(Counter("".join(texts)).items(), key=lambda each: (-each[1], each[0]))[:20]
    assert page.counts == expected | {f"{letter} {ord(letter) + 1}": count for letter, count in common}
    bins = [each["title"] for tag, each in page.tags if tag == "div" and "title" in each]
    assert bins[:2] == ["1-4: 4 records", "5-9: 5 records"]
    assert sum(int(each.split()[1]) for each in bins) == 199


def test_a_large_split_is_sampled_from_end_to_end(cli, small_units, monkeypatch):
    monkeypatch.setattr("tokcore.tools.report._COUNTED_IDS", 4000)
    monkeypatch.setattr("tokcore.tools.report._RUN_IDS", 100)
    page = report(cli, make(cli, "out", ["a" * 20] * 1000 + ["b" * 20] * 1000))
    assert "Counted in a sample" in page.text
    assert 1200 < page.counts["a 98"] < 2500 and 1200 < page.counts["b 99"] < 2500


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        (GPT2, "Hello world🙂", ["Hello", " world", "🙂"]),
        (BERT, "Tokenizing works", ["[CLS]", " token", "izing", " works", " [SEP]"]),
    ],
)
def test_samples_are_cut_into_their_tokens(cli, name, text, pieces):
    assert report(cli, make(cli, "out", [text], "--tokenizer", model(name))).samples == [pieces]


def test_users_text_stays_text_and_the_page_loads_nothing(cli):
    markup = '"><img src=x><script>1</script>&amp;\u202e'
    source = write_jsonl("<i>.jsonl", [{"text": markup, "y": markup, "<u>": markup}])
    cli("run", "--input", source, "--output", "<b>", "--label-field", "y", "--keep-field", "<u>")
    page, shown = report(cli, "<b>"), markup.replace("\u202e", r"\u202e")
    assert {tag for tag, _ in page.tags}.isdisjoint({"img", "script", "b", "i", "u", "link"})
    assert not any({"src", "href"} & each.keys() for _, each in page.tags)
    assert "".join(page.samples[0]) == shown
    assert page.counts[shown] == 1


def test_no_part_of_the_page_has_a_character_that_hides_or_reorders_text(cli):
    odd = "<b>\u202e\x1b\u2066{{ 7 * 7 }}"
    records = [{"text": text, "y": odd, odd: odd} for text in (odd, f"{odd}\n  {odd}")]
    source = write_jsonl(f"{odd}.jsonl", records)
    cli("run", "--input", source, "--output", odd, "--label-field", "y", "--keep-field", odd, "--max-words", 5)
    cli("inspect", odd, "--html", "page.html")
    written, shown = Path("page.html").read_text(), r"&lt;b&gt;\u202e\x1b\u2066{{ 7 * 7 }}"
    assert written.replace("\n", "").isprintable() and "<b>" not in written
    assert f"<blockquote>{shown}\n  {shown}</blockquote>" in written
    assert '<div class="text"><span' in written and not re.search(r'</span>\s+<span class="t', written)


@pytest.mark.parametrize("options", [("--pack", 32), ("--format", "nanogpt"), ("--format", "llmc")])
def test_exports_and_empty_splits_have_reports(cli, options):
    make(cli, "a", sentences(40) * 2, "--eos-token", "|", "--split", "val=1e-9")
    cli("export", "a", "--output", "out", "--dedup", *options)
    page = report(cli, "out")
    assert (page.counts["dropped: duplicate"], len(page.samples)) == (40, 6)
    assert "This split has no records" in report(cli, "out", "--split", "val").text


def test_another_file_is_not_overwritten(cli):
    make(cli, "out", ["one"])
    assert "no report" in cli("inspect", "out", "--html", write("index.html", "mine"), code=2).err
    assert Path("index.html").read_text() == "mine"


def test_the_terminal_histogram(cli):
    make(cli, "out", texts_of_lengths([5] * 150 + [15] * 50 + [55] * 99 + [4000]))
    for shown in (cli("inspect", "out").out, cli("export", "out", "--output", "copy").out):
        bars = [(label, len(bar), int(n)) for label, bar, n in re.findall(r"(?m)^ +([\d,-]+) (█*) (\d+)$", shown)]
        empty = [(f"{start}-{start + 9}", 0, 0) for start in (20, 30, 40)]
        assert bars == [("5-9", 24, 150), ("10-19", 8, 50), *empty, ("50-4,000", 16, 100)]
