"""Runs the manual's examples, and checks its links and its reference of options."""

import re

import pytest

from tests import reference
from tests.manual import PAGES, blocks_of, follow
from tokcore_beam.cli.main import COMMANDS


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(kind == "python" or "tokcore " in code for kind, code in blocks_of(page))]
)
@pytest.mark.slow
def test_the_examples_work(cli, monkeypatch, page):
    assert follow(page, cli, monkeypatch).done


def test_the_reference_of_options_is_up_to_date():
    assert reference.PAGE.read_text() == reference.renewed(), (
        "An option has changed. Run `make docs` to renew the page."
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_flag_that_help_shows(cli, name):
    flags = set(re.findall(r"(?m)^  (--[\w-]+)", cli(name, "--help").out))
    assert "--json" in flags
    assert flags - set(re.findall(r"`(--[\w-]+)", reference.PAGE.read_text())) == set()


@pytest.mark.parametrize("page", [page for page in PAGES if page != "CHANGELOG.md"])
def test_no_line_is_too_long(page):
    assert [line for line in PAGES[page].read_text().splitlines() if len(line) > reference.WIDTH] == []


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
