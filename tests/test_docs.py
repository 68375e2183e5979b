"""Runs the manual's examples, and holds its option tables to the options' definitions."""

import re

import pytest

from tests.manual import PAGES, blocks_of, follow
from tokcore.core.options import options_of
from tokcore_beam.cli.main import COMMANDS, command_named


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(kind == "python" or "tokcore " in code for kind, code in blocks_of(page))]
)
@pytest.mark.slow
def test_the_examples_work(cli, monkeypatch, page):
    assert follow(page, cli, monkeypatch).done


def section(page, heading):
    """Up to the next heading of its level, or a higher one."""
    return re.search(rf"(?ms)^(#+) {heading}\n(.*?)(?=^(?!\1#)#+ [A-Za-z]\w*( \w+)*\n\n|\Z)", PAGES[page].read_text())[
        2
    ]


TABLES = {
    "run": ("options.md", "tokcore run"),
    "preview": ("inspecting.md", "tokcore preview"),
    "inspect": ("options.md", "tokcore inspect"),
    "verify": ("scheduling.md", "tokcore verify"),
    "export": ("training.md", "tokcore export"),
    "vocab": ("tokenizers.md", "tokcore vocab"),
    "elmo": ("tokenizers.md", "tokcore elmo"),
}


def rows_in(page, heading):
    """Each flag's row: what follows the flag in its first cell, and the other cells."""
    rows = re.findall(r"(?m)^\| `(--[\w-]+) ?(.*?)` \|(.*)\|$", section(page, heading))
    return {flag.replace("_", "-"): (value.replace("\\|", "|"), rest) for flag, value, rest in rows}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_tables_have_each_option_with_its_values_and_default(name):
    command, own = command_named(name), rows_in(*TABLES[name])
    shared = rows_in("options.md", "Running") | rows_in("options.md", "For every command")
    shared |= rows_in("options.md", "Reading") if name == "vocab" else {}
    shared |= rows_in(*TABLES["run"]) if name == "preview" else {}
    options = {
        each.flag: each for group in command.groups for each in options_of(group) if each.name != command.positional
    }
    assert own.keys() - options.keys() == set()
    assert options.keys() - own.keys() - shared.keys() == set()
    for flag, each in options.items():
        value, meaning = own.get(flag) or shared[flag]
        assert value == (each.metavar or "|".join(each.choices)) + "..." * (each.is_list and not each.each), flag
        assert each.required or each.default in (None, False, ()) or f"`{each.default}`" in meaning, flag


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
