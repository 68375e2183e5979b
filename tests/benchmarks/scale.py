"""Plans, commits and opens a simulated corpus of 100 MB files in a simulated bucket: by default 1,000,000, or 100 TB.

The input's listing and the shards are made up. The plan, the receipts and the manifest's pages are real. Each phase has
a process of its own. The commit's tasks are dealt in turn to imagined workers, and then run one after another.
"""

import argparse
import hashlib
import resource
import shutil
import subprocess
import sys
import time
from functools import cache
from itertools import cycle
from pathlib import Path
from unittest import mock

import msgspec

import tokcore
from tests.benchmarks.simulated_store import PAGE, SimulatedStore
from tokcore import storage
from tokcore.shards.folder import Folder, own_path, staged

CORPUS, OUTPUT = "simulated://bucket/corpus", Folder("simulated://bucket/out")
DELAY = 0.03
RECORDS, LENGTH = 8000, 1000  # Of each shard.


@cache
def blueprint():
    from tokcore.core.columns import INPUT
    from tokcore.core.schema import Schema
    from tokcore.run.blueprint import Blueprint
    from tokcore.run.options import WriteOptions

    schema = Schema(sequences=(INPUT.with_only([]),))
    return msgspec.structs.replace(Blueprint.of(tokcore.load_tokenizer().record, WriteOptions()), schema=schema)


def made_up_files(count):
    """What `find_files` would give, by way of the same code."""
    from tokcore.sources.files import find_files

    def listing(root):
        SimulatedStore.requests["list"] += count // PAGE + 1
        names = (f"crawl-{i // 10000:03d}/part-{i:07d}.jsonl" for i in range(count))
        etags = (f'"{i + 1:032x}"' for i in range(count))
        return ((name, storage.Stat(100_000_000, etag, None, etag)) for name, etag in zip(names, etags, strict=True))

    with mock.patch.object(storage, "list_files", lambda root: dict(listing(root))):
        return find_files([CORPUS]).files


def plan(options, more=0, files=None):
    """As `RunJob.plan`, from the listing of the input to the plan's files."""
    from tokcore.dataset import lease
    from tokcore.dataset.manifest import find_manifest
    from tokcore.run import reuse
    from tokcore.run.plan import write_plan
    from tokcore.run.shrinkage import Input, guard_for
    from tokcore.run.writer import files_by_path
    from tokcore.sources.options import ReadOptions

    reuse.MOST_CHECKED_SHARDS = 0  # So that a small simulation takes the path of a large one.
    files = files or made_up_files(options.files + more)
    with lease.hold(OUTPUT):
        published = find_manifest(OUTPUT)
        shrink = guard_for(published, Input(files, ReadOptions(), [CORPUS]), None, overwrite=False, same_blueprint=True)
        wanted = reuse.Wanted(files, blueprint(), given=files_by_path([CORPUS], files))
        found = reuse.Surveyor(OUTPUT, reuse.Published.of(published), shares=True).survey(wanted)
        folder = OUTPUT if published or options.staged else OUTPUT.for_first_run()
        made = write_plan(folder, wanted, found, 0, shrink)
    (options.home / "plan").write_bytes(msgspec.json.encode(made))
    return f"{len(found.pending):,} units to do, {found.reused:,} reused; {SimulatedStore.requests.total():,} requests"


def saved_plan(options):
    from tokcore.run.plan import RunPlan

    return msgspec.json.decode((options.home / "plan").read_bytes(), type=RunPlan)


def real_shard(options):
    """The content of a shard, of its index and of its sidecar."""
    import numpy as np
    import pyarrow as pa

    from tokcore.core.schema import Schema
    from tokcore.shards import shard_format

    ids = pa.ListArray.from_arrays(np.arange(RECORDS + 1) * LENGTH, np.ones(RECORDS * LENGTH, np.int32))
    columns = {"_length": np.full(RECORDS, LENGTH, np.int32), "_source": ["a"] * RECORDS, "_line": np.arange(RECORDS)}
    records = pa.record_batch({"input_ids": ids, **columns})
    writer = shard_format("bin").writer(Folder(str(options.home)), Schema.of_records(records), "int32")
    writer.write(records)
    return [(options.home / staged(file.path)).read_bytes() for file in writer.finish("train", "a", "a").files]


def work(options):
    """Stands in for the workers. Only each version's last shard gets any content."""
    from tokcore.core.counts import Counts
    from tokcore.run.plan import pending_units
    from tokcore.run.receipts import Receipt, loose_path
    from tokcore.shards.folder import Shard, StoredFile
    from tokcore.shards.format import shard_stem

    made, contents = saved_plan(options), real_shard(options)
    last = {f"part-{options.files + more:07d}.jsonl" for more in range(-1, options.versions)}
    definition, counts = made.blueprint.with_lists, Counts(RECORDS, RECORDS, RECORDS * LENGTH)
    for unit in pending_units(made):
        key = unit.key(definition)
        stem, digest = shard_stem(unit.files[0].name, unit.start) + "-0000", hashlib.sha256(key.encode()).hexdigest()
        name = own_path(f"train/{stem}", digest)
        index = StoredFile(f"{name}.idx", len(contents[1]), digest)
        sidecar = StoredFile(own_path(f"_tokcore/sidecars/train/{stem}", digest) + ".parquet", len(contents[2]), digest)
        shard = Shard(f"{name}.bin", "train", RECORDS, counts.tokens, len(contents[0]), digest, index, sidecar)
        is_last = unit.files[0].name.rpartition("/")[2] in last and unit.end == unit.files[0].size
        for file, content in zip(shard.files, contents, strict=True):
            path = file.path if made.skips_staging else staged(file.path)
            SimulatedStore.add(OUTPUT.at(path), file.bytes, content if is_last else None)
        receipt = msgspec.json.encode(Receipt(key, unit, counts, RECORDS, [shard], digests=[digest]))
        SimulatedStore.add(OUTPUT.at(loose_path(key)), len(receipt), receipt)


class Workers:
    def __init__(self, count):
        self.requests, self._turns, self.alone = [0] * count, cycle(range(count)), 0.0

    def perform(self, stage):
        results = []
        for task in self.first(lambda: list(stage.tasks())):
            before = SimulatedStore.requests.total()
            results += stage.do(*task, lambda _: None) or ()
            self.requests[next(self._turns)] += SimulatedStore.requests.total() - before
        if stage.finish:
            self.first(lambda: stage.finish(results))

    def first(self, step):
        """The same worker gets every step that cannot be shared, and its part of the others."""
        before, began = SimulatedStore.requests.total(), time.process_time()
        result = step()
        self.requests[0] += SimulatedStore.requests.total() - before
        self.alone += time.process_time() - began
        return result


def commit(options):
    """The stages that a cluster's job has after its units."""
    from tokcore.core.stage import Stage
    from tokcore.dataset import lease
    from tokcore.dataset.commit import Commit
    from tokcore.dataset.manifest import manifest_digest
    from tokcore.run.assembly import stages_of_run

    workers, made = Workers(options.workers), saved_plan(options)
    with lease.hold(OUTPUT) as run:
        shared = Commit.begin(OUTPUT, run, manifest_digest(OUTPUT), made.fingerprint, is_shared=True)
        for stage in stages_of_run(made, shared, Stage.without_tasks("Units")):
            workers.perform(stage)
    requests, size = SimulatedStore.requests, storage.stat(OUTPUT.at("manifest.json")).size
    assert not storage.list_files(OUTPUT.at("_tokcore/work"))
    return (
        f"{requests.total():,} requests, {requests['copy']:,} of them copies; at most {max(workers.requests):,} by one "
        f"of {options.workers:,} workers; {workers.alone:.0f} s cannot be shared; a manifest of {size / 1e6:,.1f} MB"
    )


def add_versions(options):
    """Nights with one more file each. To save hours, their commits survey only the paths that can change."""
    from tokcore.dataset.commit import Commit

    def changing_spans(commit, all_spans=Commit._spans):
        spans = [span for (span,) in all_spans(commit)]
        # The new shards sort last, and the spans of the pages are those that list files of their own.
        return [(span,) for span in spans if span is spans[-1] or span.files]

    files = made_up_files(options.files + options.versions)
    with mock.patch.object(Commit, "_spans", changing_spans):
        for more in range(1, options.versions):
            plan(options, files=files[: options.files + more])
            work(options)
            commit(options)
    return f"{tokcore.open_dataset(OUTPUT.root).version} versions"


def clear(options):
    cleared = tokcore.gc_versions(OUTPUT.root, keep_days=0)
    return f"{len(cleared.removed)} versions removed; {SimulatedStore.requests.total():,} requests"


def open_and_read(options, version=None):
    open_dataset, SimulatedStore.delay, began = tokcore.open_dataset, DELAY, time.perf_counter()
    dataset = open_dataset(OUTPUT.root, version=version)
    assert dataset[-1]["input_ids"].tolist() == [1] * LENGTH
    return (
        f"{len(dataset):,} records; {time.perf_counter() - began:.2f} s by the clock, "
        f"with {SimulatedStore.requests.total()} requests of {DELAY * 1000:.0f} ms"
    )


PHASES = {
    "plan": plan,
    "work": work,
    "commit": commit,
    "add versions": add_versions,
    "plan with one more file": lambda options: plan(options, more=options.versions),
    "work on it": work,
    "commit it": commit,
    "open and read one record": open_and_read,
    "the same of version 1": lambda options: open_and_read(options, version=1),
    "clear all older versions": clear,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--versions", type=int, default=30, help="how many there are before the night that is timed")
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--staged", action="store_true", help="stage the shards, as a run with --overwrite does")
    parser.add_argument("--scratch", type=Path, default=Path("build"))
    parser.add_argument("--phase", choices=PHASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.home = options.scratch.resolve() / "scale"
    if options.phase:
        SimulatedStore.install(options.home / "bucket.sqlite")
        if result := PHASES[options.phase](options):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            print(f"| {options.phase} | {time.process_time():.1f} s | {peak:.2f} GB | {result} |")
        SimulatedStore.database.commit()
        return
    shutil.rmtree(options.home, ignore_errors=True)
    options.home.mkdir(parents=True)
    print("| phase | CPU time | peak memory | result |\n| --- | --- | --- | --- |", flush=True)
    for phase in PHASES:
        subprocess.run([sys.executable, "-m", "tests.benchmarks.scale", *sys.argv[1:], "--phase", phase], check=True)
    shutil.rmtree(options.home)


if __name__ == "__main__":
    main()
