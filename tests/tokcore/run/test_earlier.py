"""Links, and reruns on datasets that the first release wrote."""

import contextlib
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import files_in, texts_in, write
from tests.tokcore.sources.test_wet import record
from tokcore import storage
from tokcore.run import earlier
from tokcore.sources import detection

RUN = ("run", "--input", "in", "--output", "out", "--json", "--max-shrink", "100%")
FILLER = "text\tn\n" + f"{'filler ' * 100}\t1\n" * 100


@contextlib.contextmanager
def as_the_first_release():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokcore.core.units.EDITION", 0)
        patch.setattr(storage, "link_target", lambda path: None)
        patch.delitem(detection.FORMATS, "wet")
        patch.setattr("tokcore.sources.formats.csv.quotes_are_text", lambda *_: False)
        patch.setattr("tokcore.sources.formats.columnar._is_nested", lambda kind: False)
        yield
    detection.correction_of.cache_clear()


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


@pytest.mark.parametrize("noticed_first", [False, True])
def test_earlier_work_through_a_link_stands_until_the_link_changes(cli, versions, noticed_first):
    point("in", "hop")
    point("hop", "v1")
    with as_the_first_release():
        cli(*RUN)
    if noticed_first:
        assert processed(cli) == 0
        point("hop", "v1")
        assert processed(cli) == 0
        cli("verify", "out")
    point("hop", "v2")
    assert (processed(cli), texts_in("out")) == (1, ["v2"])


@pytest.mark.parametrize(
    ("name", "content", "reason", "last"),
    [
        ("a.txt", record("A\npage"), "WARC headers", "A\npage"),
        ("a.tsv", FILLER + 'a 5" nail\t1\n"Come in."\t1\n', "quotes", '"Come in."'),
    ],
    ids=["wet", "tsv"],
)
def test_misread_records_are_never_kept_or_extended(cli, name, content, reason, last):
    write(f"in/{name}", content)
    with as_the_first_release():
        cli(*RUN)
    before = texts_in("out")
    write("in/0.txt", "new")
    message = cli(*RUN, code=1).err
    assert name in message and reason in message and "--overwrite" in message
    assert texts_in("out") == before and before[-1] != last
    os.remove("in/0.txt")
    assert (processed(cli, "--overwrite"), texts_in("out")[-1], processed(cli)) == (1, last, 0)


@pytest.mark.parametrize(("text", "tag", "code"), [("b", "x" * 50, 1), ("b", "x", 0), ("b" * 50, "x" * 50, 0)])
def test_a_rerun_is_refused_only_if_a_nested_column_makes_a_row_too_large(cli, text, tag, code):
    os.mkdir("in")
    pq.write_table(pa.table({"text": ["a", text], "tags": [[], [tag]]}), "in/a.parquet")
    job = (*RUN, "--keep-field", "tags", "--max-record-bytes", 40, "--max-rejects", 1)
    with as_the_first_release():
        cli(*job)
    assert ("nested columns" in cli(*job, code=code).err) == bool(code)
    assert cli(*job, "--overwrite").json["units"]["processed"] == code


def test_other_earlier_datasets_stay_as_they_are(cli, small_units, monkeypatch):
    write("in/bare.tsv", FILLER + 'a 5" nail\t1\n')
    write("in/quoted.tsv", FILLER + '"a 5"" nail"\t1\n')
    with as_the_first_release():
        cli(*RUN)
    before = files_in("out")
    assert (processed(cli), files_in("out")) == (0, before)
    write("in/new.txt", "new")
    assert processed(cli) == 1
    monkeypatch.setattr(earlier, "correction_of", None)  # No file is opened for this again.
    assert processed(cli) == 0
    cli("verify", "out", "--sample", 3)
