"""Planning and committing a run, with no pipeline."""

import os

import msgspec
import pytest

from tests.support import files_in, manifest_of, sentences, texts_in, write_lines
from tokcore import TokcoreError, load_tokenizer
from tokcore.core.stage import Stage
from tokcore.core.units import InputFile, UnitSizes, cut_units
from tokcore.dataset import lease
from tokcore.dataset.commit import Commit
from tokcore.dataset.manifest import find_manifest, manifest_digest
from tokcore.run.assembly import stages_of_run
from tokcore.run.blueprint import Blueprint
from tokcore.run.options import RejectLimit, WriteOptions
from tokcore.run.plan import pending_units, write_plan
from tokcore.run.reuse import Published, Surveyor, Wanted
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.run.tokenization import BlockTokenizer
from tokcore.run.writer import Destination, UnitWriter
from tokcore.shards.folder import Folder
from tokcore.sources.detection import may_split
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit

SIZES = UnitSizes(usual=1000, largest=1000, small_file=100, group_bytes=400, group_files=8)
BLUEPRINT = Blueprint.of(load_tokenizer().record, WriteOptions())


def file_of(name, size):
    return InputFile(name, f"/{name}", size, "1")


@pytest.mark.parametrize(("name", "count"), [("a.txt", 3), ("a.parquet", 3), ("a.CSV", 1), ("a.jsonl.gz", 1)])
def test_a_large_file_is_cut_into_ranges_if_its_name_allows(name, count):
    units = list(cut_units([file_of(name, 2500)], may_split, SIZES))
    assert (len(units), sum(unit.size for unit in units)) == (count, 2500)
    assert [unit.start for unit in units[1:]] == [unit.end for unit in units[:-1]]


def test_a_new_small_file_disturbs_only_its_own_group():
    files = [file_of(f"{number:03}.txt", 50) for number in range(200)]
    before, after = (set(cut_units(each, may_split, SIZES)) for each in (files[:100] + files[101:], files))
    assert len(before) > 10 and len(before - after) == 1


def test_zero_is_a_value_in_the_definition_and_off_is_not():
    hashes = [
        Blueprint(BLUEPRINT.tokenizer, BLUEPRINT.options | {"new": value}).definition for value in (None, False, [], 0)
    ]
    assert hashes[:3] == [BLUEPRINT.definition] * 3 and hashes[3] != BLUEPRINT.definition


class Run:
    def __init__(self, home):
        self.home, self.folder = home, Folder(str(home / "out"))

    def plan(self, run):
        wanted = Wanted(find_files([str(self.home / "in")]).files, BLUEPRINT)
        self.found = Surveyor(self.folder, Published.of(find_manifest(self.folder))).survey(wanted)
        plan = write_plan(self.folder, wanted, self.found, 0, ShrinkGuard())
        commit = Commit.begin(self.folder, run, manifest_digest(self.folder), plan.fingerprint)
        (stage,) = stages_of_run(plan, commit, Stage.without_tasks("Units"))
        self.commit = stage.finish
        return plan

    def write(self, unit):
        writer = UnitWriter(Destination(self.folder, WriteOptions(), BLUEPRINT.with_lists, RejectLimit(0)), unit)
        for block in read_unit(unit, Reading(ReadOptions()), 300):
            writer.add(*BlockTokenizer(load_tokenizer())(block))
        return msgspec.json.encode(writer.finish())


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("tokcore.sources.reader.UNIT_SIZES", SIZES)
    write_lines(tmp_path / "in/a.txt", sentences(100))
    return Run(tmp_path)


def test_the_commit_follows_the_input_whatever_order_and_way_the_receipts_come_in(job):
    with lease.hold(job.folder) as run:
        plan = job.plan(run)
        receipts = [job.write(unit) for unit in sorted(pending_units(plan), key=lambda unit: -unit.start)]
        assert len(receipts) > 3
        job.commit(receipts[:2] * 2)
        published = files_in(job.folder.root)
        job.commit([])
        assert files_in(job.folder.root) == published
    assert texts_in(job.folder.root) == sentences(100)
    assert not os.path.exists(job.folder.at("_tokcore/work"))


def test_a_missing_receipt_publishes_nothing_and_the_next_plan_has_only_that_unit(job):
    with lease.hold(job.folder) as run:
        left_out, *others = pending_units(plan := job.plan(run))
        with pytest.raises(TokcoreError, match="left no receipt"):
            job.commit(map(job.write, others))
    assert find_manifest(job.folder) is None
    with lease.hold(job.folder) as run:
        plan = job.plan(run)
        assert list(pending_units(plan)) == [left_out]
        job.commit([job.write(left_out)])
    assert manifest_of(job.folder.root)["counts"]["written"] == 100


def test_a_run_that_lost_its_lease_cannot_commit(job):
    with lease.hold(job.folder) as run:
        plan = job.plan(run)
        receipts = [job.write(unit) for unit in pending_units(plan)]
    with lease.hold(job.folder), pytest.raises(TokcoreError, match="taken over"):
        job.commit(receipts)
