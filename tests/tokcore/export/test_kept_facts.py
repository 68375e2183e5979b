"""What an export keeps about each source shard: it is reused, checked, dropped, and never shows in the result."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.exporting import pages, shrink
from tests.support import files_in, manifest_of, texts_in, write, write_lines
from tokcore.export import documents, identity

TEXTS = pages(24, 30)
CLEANING = ("--dedup", "--near-dedup", "--decontaminate", "items.txt", "--shuffle", 1)


@pytest.fixture
def night(cli, small_units):
    write_lines("items.txt", [TEXTS[3][:120]])

    def run(**files):
        for name, texts in files.items():
            write_lines(f"in/{name}.txt", texts)
        cli("run", "--input", "in", "--output", "a", "--max-shrink", "100%")

    run(m=TEXTS[:10], n=[*TEXTS[10:20], TEXTS[0], TEXTS[1] + " more"])
    cli("export", "a", "--output", "out", *CLEANING)
    return run


@pytest.fixture
def rows_read(monkeypatch):
    """By input file, how many records' ids are read."""
    counts, read_span = Counter(), documents._read_span

    def counted(reader, span, shape, names, *more):
        counts[Path(span.shard.path).name[0]] += (span.stop - span.start) * ("input_ids" in names)
        return read_span(reader, span, shape, names, *more)

    monkeypatch.setattr(documents, "_read_span", counted)
    return counts


@pytest.mark.slow
def test_a_repeated_export_reuses_facts_and_equals_a_clean_one(cli, night, monkeypatch, rows_read):
    night(b=[TEXTS[12], *TEXTS[20:]])
    cli("export", "a", "--output", "out", *CLEANING)
    again = rows_read.copy()
    shrink(monkeypatch, most_pieces=2)  # How the work is cut up does not show either.
    cli("export", "a", "--output", "clean", *CLEANING)
    assert files_in("out") == files_in("clean")
    assert (rows_read - again)["m"] >= again["m"] + 3 * 9  # Digests, matches and signatures.


def test_an_append_reads_only_the_earlier_documents_that_it_must_compare(cli, night, monkeypatch, rows_read):
    checked = []
    for module in ("identity", "facts"):
        monkeypatch.setattr(f"tokcore.export.{module}.check_shard", lambda span: checked.append(span.shard.path))
    night(b=[TEXTS[12], TEXTS[15] + " more", TEXTS[20]])
    rows_read.clear()
    cli("export", "a", "--output", "out", *CLEANING, "--append")
    assert texts_in("out")[19:] == [TEXTS[20]]
    assert (rows_read["m"], rows_read["n"]) == (1, 1)  # The one with a match, and a twin.
    assert [Path(path).name[0] for path in checked] == ["b"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [(), ("--append",)])
def test_damaged_facts_are_made_again(cli, night, how):
    shutil.copytree("out", "whole")
    for number, path in enumerate(sorted(Path("out/_tokcore/kept").iterdir())):
        write(path, bytes(path.stat().st_size)) if number % 3 else path.unlink()
    night(b=[TEXTS[12], TEXTS[15] + " more", TEXTS[20]])
    for output in ("out", "whole"):
        cli("export", "a", "--output", output, *CLEANING, *how)
    assert files_in("out") == files_in("whole")


@pytest.mark.slow
def test_no_fact_is_made_of_a_damaged_shard(cli, night):
    night(b=TEXTS[20:])
    path = Path("a", manifest_of("a")["shards"][-1]["path"])
    write(path, path.read_bytes()[4:] + bytes(4))
    assert f"{path} is damaged" in cli("export", "a", "--output", "out", *CLEANING, code=1).err
    shutil.rmtree("out/_tokcore/kept")
    assert f"{path} is damaged" in cli("export", "a", "--output", "out", *CLEANING, "--append", code=1).err


def test_facts_go_with_their_documents_and_their_options(cli, night):
    before = files_in("out/_tokcore/kept")
    night(m=TEXTS[1:10])
    cli("export", "a", "--output", "out", "--dedup", "--overwrite")
    after = files_in("out/_tokcore/kept")
    assert sorted(name.split("-")[1] for name in after) == ["digests", "digests", "identity", "identity"]
    assert len(before) == 8 and len(before.keys() & after.keys()) == 2


def test_an_identity_follows_from_the_value_alone():
    rng = np.random.default_rng(0)
    long = rng.integers(0, 9, 150_000).tolist()
    columns = [
        [[], [0], [0, 0], None, long, [1, 2], [2, 1], [*long[:-1], 9], [None]],
        ["", None, "a", "ab", "ba", "a\0"],
        [[{"a": 1.5, "b": ["x"]}], [{"a": 1.5, "b": []}], [{"a": None, "b": ["x"]}], [None], []],
        [True, False, None],
    ]
    for values in columns:
        together = identity._hashes(array := pa.array(values)).tolist()
        assert len(set(together)) == len(values)
        assert [identity._hashes(array[n : n + 1]).item() for n in range(len(values))] == together
