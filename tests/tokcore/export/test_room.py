"""The scratch space that an export states, the check of the disk, and how its work grows with its size."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.exporting import make, make_of_records, pages
from tests.support import sentences
from tokcore.export import stages
from tokcore.export.plan import LIMITS, Limits


def set_free_bytes(monkeypatch, *frees):
    """One for each time that the disk is asked."""
    left = iter(frees)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(left)))


def test_a_disk_that_is_too_small_is_refused_before_any_work(cli, monkeypatch):
    call = ("export", make(cli, "a", sentences(50)), "--output", "out", "--shuffle", 1)
    [need] = re.findall(r"disk +(up to .* of scratch space, and about .* for new shards)", cli(*call, "--dry-run").out)
    set_free_bytes(monkeypatch, 2000, 2000)
    for how in (("--dry-run",), ()):
        said = " ".join(cli(*call, *how, code=1).err.split())
        assert need in said and "has 2.0 kB free" in said and "a larger disk" in said
    assert not Path("out/_tokcore/work/export").exists()


def test_the_disk_is_asked_again_once_the_pairs_are_counted(cli, monkeypatch):
    [page] = pages(1)
    make(cli, "a", [f"{page} {number}" for number in range(20)])
    set_free_bytes(monkeypatch, 10**9, 2000)
    assert "to compare similar" in cli("export", "a", "--output", "out", "--near-dedup", code=1).err


def records_of(kind):
    if kind == "short":
        return [{"text": text, "note": [text] * 3} for text in sentences(3000) * 2]
    texts = pages(60, 1500)  # Each has a twin in every other piece.
    return [{"text": f"{text} {turn}", "note": ["x"]} for turn in range(1 if kind == "long" else 4) for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("long", ("--shuffle", 1, "--max-epochs", 3)),
        ("long", ("--pack", 16, "--pack-mode", "best-fit", "--labels", "--no-eos")),
        ("short", ("--dedup", "--near-dedup", "--shuffle", 1)),
        ("alike", ("--near-dedup",)),
    ],
)
def test_the_stated_scratch_space_is_enough_and_not_far_more(cli, monkeypatch, kind, options):
    make_of_records(cli, "a", records_of(kind), "--keep-field", "note")
    monkeypatch.setattr("tokcore_beam.jobs.export.LIMITS", Limits(100_000, 4))
    monkeypatch.setattr(stages, "_FINISHED", _Watched(stages._FINISHED))
    stated = cli("export", "a", "--output", "out", *options, "--json").json["scratch_bytes"]
    used = int(Path("peak").read_text())
    assert used <= stated <= 4 * used
    if kind == "alike":  # More twins than could be sent, so some were read from the source.
        assert cli("inspect", "out", "--json").json["counts"]["dropped"] == {"near_duplicate": 180}


class _Watched:
    """Stands for the note that a stage leaves just before it frees any file, when the most are there."""

    def __init__(self, scratch):
        self.name_of, self._save = scratch.name_of, scratch.save

    def save(self, *arguments):
        used, peak = sum(file.stat().st_size for file in Path("out/_tokcore/work/export").iterdir()), Path("peak")
        peak.write_text(str(max(used, int(peak.read_text()) if peak.exists() else 0)))
        self._save(*arguments)


def test_the_parts_that_pieces_send_each_other_grow_no_faster_than_the_export():
    def parts(size):
        limits = LIMITS.for_size(size)
        return min(limits.most_pieces, -(-size // limits.piece_bytes)) ** 2

    assert all(parts(10**power) <= 10 ** (power - 9) * parts(10**9) for power in range(9, 15))
    assert parts(10**10) < 3 * parts(10**9)
