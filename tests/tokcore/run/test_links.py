"""Input that is reached through symbolic links."""

import os
from pathlib import Path

import pytest

from tests.support import texts_in, write

RUN = ("run", "--input", "in", "--output", "out", "--json", "--max-shrink", "100%")


def processed(cli, *more):
    return cli(*RUN, *more).json["units"]["processed"]


def point(link, target):
    Path(link).unlink(missing_ok=True)
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(Path(target).absolute())


@pytest.fixture
def versions(cli):
    for version in ("v1", "v2"):
        os.utime(write(f"{version}/a.txt", version), (1, 1))


@pytest.mark.parametrize(("link", "inside"), [("in", ""), ("in/a.txt", "/a.txt"), ("in/deep", ""), ("hop", "")])
def test_a_repointed_link_is_read_again(cli, versions, link, inside):
    if link == "hop":
        point("in", "hop")
    for version, units in (("v1", 1), ("v1", 0), ("v2", 1)):
        point(link, version + inside)
        assert (processed(cli), texts_in("out")) == (units, [version])


def test_inspect_notices_a_repointed_link(cli, versions):
    point("in", "v1")
    cli(*RUN)
    assert "changed" not in cli("inspect", "out").out
    point("in", "v2")
    assert "changed" in cli("inspect", "out").out
