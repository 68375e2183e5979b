"""Kills runs, exports, rollbacks and gc at random moments, while a pinned reader reads.

After each kill the dataset must verify, and be the old one or the new one. The same command must then leave what a
clean run leaves. Each victim is forked after the imports, so that no signal falls into start-up. A third of the signals
come by the clock. The others come just before a random one of the victim's changes to files, mostly in its commit.
"""

import argparse
import hashlib
import importlib
import itertools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import pytest

import tokcore
from tests.paging import lower_limits, shrink_units
from tests.support import files_in, sentences, write_lines
from tokcore.dataset.commit import Commit
from tokcore.dataset.versions import VersionGone
from tokcore_beam.cli.main import console

SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
NIGHTS = 4
EXPORTS = {
    "shuffled": ("--shuffle", "1", "--shard-tokens", "9000", "--max-shrink", "100%"),
    "nano": ("--format", "nanogpt", "--no-eos", "--max-shrink", "100%"),
    "appended": ("--append", "--dedup", "--shuffle", "1"),
}
DATASETS = ["tokens", *EXPORTS]
MODULES = ["tokcore_beam.transforms", "tokcore_beam.api", "tokcore_beam.graph", "tokcore.tools.versions", "filelock"]
MODULES += ["tokcore.tools.verify", "tokcore.dataset.reader", "apache_beam.runners.portability.fn_api_runner"]
MODULES += [f"tokcore_beam.jobs.{name}" for name in ("run", "export", "results")]


def fork(function, *arguments):
    if child := os.fork():
        return child
    code = 1
    try:
        code = function(*arguments) or 0
    except SystemExit as request:
        code = request.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def require(is_so, what):
    if not is_so:
        raise AssertionError(f"In {os.getcwd()}: {what}")


def command_line(arguments, sent=None, fatal_change=None, in_commit=False):
    """In a child. It counts its changes to files, from the start or from its commit, and leaves their numbers."""
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    changes, before_commit, propose = itertools.count(), [], Commit.propose

    def note_commit(*arguments, **options):
        before_commit.append(next(changes))
        return propose(*arguments, **options)

    def count(event, _):
        if event in ("os.rename", "os.remove", "os.link"):
            number = next(changes)
            if in_commit:
                number = number - before_commit[0] - 1 if before_commit else -1
            if number == fatal_change:
                os.kill(os.getpid(), sent)

    Commit.propose = note_commit
    sys.addaudithook(count)
    sys.argv = ["tokcore", *map(str, arguments), "--quiet"]
    try:
        console()
    finally:
        Path("changes.json").write_text(json.dumps([next(changes), *before_commit[:1]]))


def succeed(*arguments):
    """Gives its seconds, its changes to files, and how many of those came before its commit."""
    began = time.perf_counter()
    require(wait(fork(command_line, arguments)) == 0, f"{arguments} failed: {Path('errors.txt').read_text()}")
    changes, *before = json.loads(Path("changes.json").read_text())
    return time.perf_counter() - began, changes, before[0] if before else None


def job(home, dataset, night):
    if dataset == "tokens":
        how = ("--tokenizer", "bytes", "--max-shrink", "100%", "--workers", "2")
        return "run", "--input", home / f"in/{night}", "--output", dataset, *how
    return "export", f"{home}/source@{night + 1}", "--output", dataset, *EXPORTS[dataset], "--workers", "2"


def prepare(home, rng):
    """Gives the files of each dataset after each night, as a job leaves them that nobody disturbs."""
    for night in range(NIGHTS):
        for number in rng.sample(range(8), 4 + night):
            write_lines(f"in/{night}/{number}.txt", sentences(100, 2 * number + rng.randrange(2)))
        write_lines(f"growing/{night}.txt", sentences(250, night))
        succeed("run", "--input", "growing", "--output", "source", "--tokenizer", "bytes", "--split", "val=0.1")
    clean = {dataset: [] for dataset in DATASETS}
    for dataset, night in itertools.product(DATASETS, range(NIGHTS)):
        if dataset != "appended":
            shutil.rmtree(dataset, ignore_errors=True)
        succeed(*job(home, dataset, night))
        clean[dataset].append(files_in(dataset))
    return clean


def digest_of(data):
    return hashlib.sha256(b"".join(ids.tobytes() for batch in data.batches(500) for ids in batch["input_ids"])).digest()


def read_on(pipe):
    """Reads the version that it was last told to hold, over and over. Each new copy must find its files again."""
    held, passes = [], 0
    while True:
        while pipe.poll(0.01):
            if (address := pipe.recv()) is None:
                pipe.send(passes)
                return
            data = tokcore.open_dataset(address)
            held = [(address.partition("@")[0], data, digest_of(data))]
            pipe.send(data.version)
        for dataset, data, expected in held:
            copy = pickle.loads(pickle.dumps(data))
            require(digest_of(copy) == expected == digest_of(data), f"a reader of {dataset} got other records")
            try:
                digest_of(tokcore.open_dataset(dataset))
            except VersionGone:  # Nothing holds the newest against a gc with no days to keep.
                continue
            passes += 1


def verify(dataset, versions=(None,)):
    for version in versions:
        result = tokcore.verify(dataset if version is None else f"{dataset}@{version}")
        require(result, f"{dataset}@{version} has faults: {result.faults}")


class Lane:
    """One series of kills, in a folder of its own, with a reader of its own."""

    def __init__(self, home, clean, seed):
        self.home, self.clean, self.rng = home, clean, random.Random(seed)
        self.outcomes, self.costs = Counter(), {}
        self.nights = {dataset: {1: 0} for dataset in DATASETS}  # The night of each kept version.
        self.held = dict.fromkeys(DATASETS, 1)
        for dataset in DATASETS:
            self.costs[dataset] = succeed(*job(home, dataset, 0))
            succeed("versions", "tag", dataset, 1, "first")
        self.pipe, theirs = multiprocessing.Pipe()
        self.reader = fork(lambda: (self.pipe.close(), read_on(theirs))[1])
        theirs.close()

    def tell_reader(self, message):
        self.pipe.send(message)
        return self.pipe.recv()  # It raises if the reader has failed.

    def one_round(self):
        rng, dataset = self.rng, self.rng.choice(["tokens", *DATASETS])
        kept = self.nights[dataset]
        newest = max(kept)
        if rng.random() < 0.3:
            self.held[dataset] = newest
            succeed("versions", "tag", dataset, newest, "held", "--move")
        self.tell_reader(f"{dataset}@{self.held[dataset]}")
        later = [each for each in range(NIGHTS) if each != kept[newest]]
        if dataset == "appended":
            later = [each for each in later if each == kept[newest] + 1]
        others = [number for number in kept if kept[number] != kept[newest]]
        if len(kept) > 4 and rng.random() < 0.5:
            kind, night, command = "gc", kept[newest], ("versions", "gc", dataset, "--keep-days", 0)
        elif others and (not later or rng.random() < 0.3):
            number = rng.choice(others)
            kind, night, command = "rollback", kept[number], ("versions", "rollback", dataset, number)
        else:
            kind, night = dataset, rng.choice(later)
            command = job(self.home, dataset, night)
        manifests = [self.clean[dataset][each]["manifest.json"] for each in (kept[newest], night)]
        stopped = [self.kill(kind, command, dataset, manifests) for _ in range(1 + (rng.random() < 0.4))]
        cost = succeed(*command)
        if stopped == [None] * len(stopped):
            self.costs[kind] = cost
        self.require_clean(kind, dataset, night)

    def kill(self, kind, command, dataset, manifests):
        """Gives None if it has yet to learn how long such a command takes."""
        if kind not in self.costs:
            return None
        (seconds, changes, before_commit), rng = self.costs[kind], self.rng
        sent, aim = rng.choice(SIGNALS), rng.random()
        if aim < 1 / 3:
            child = fork(command_line, command)
            time.sleep(rng.uniform(0, seconds))
            os.kill(child, sent)
        elif aim < 1 / 2 or before_commit is None:
            child = fork(command_line, command, sent, rng.randrange(changes))
        else:  # The first commit, which was measured, had nothing to move aside.
            reach = (changes - before_commit) * (2 if kind in DATASETS else 1)
            child = fork(command_line, command, sent, rng.randrange(reach), True)
        code = wait(child)
        require(code in (0, -sent, 128 + sent), f"{command} gave {code}: {Path('errors.txt').read_text()}")
        manifest = Path(dataset, "manifest.json").read_bytes()
        require(manifest in manifests, f"after {sent.name}, {dataset} is neither the old one nor the new one")
        require(wait(fork(verify, dataset)) == 0, f"{dataset} does not verify after {sent.name} in {command}")
        if code:
            has_proposed = any(Path(dataset, "_tokcore/work").glob("commit-*/proposal"))
            when = "in the commit, before the manifest" if has_proposed else "before the commit"
            when = when if manifest == manifests[0] else "in the commit or later, after the manifest"
            self.outcomes[command[0] if kind in DATASETS else kind, "at any time" if kind == "gc" else when] += 1
        return bool(code)

    def require_clean(self, kind, dataset, night):
        kept, files = self.nights[dataset], files_in(dataset)
        if kind == "gc":
            kept = self.nights[dataset] = {
                number: kept[number] for number in sorted({1, self.held[dataset], max(kept)})
            }
            files = {name: data for name, data in files.items() if "/work/draft-" not in name}  # A run deletes those.
            aside = files_in(f"{dataset}/_tokcore/versions", "*/**/*")
            needed = {name for each in kept.values() for name in self.clean[dataset][each]}
            require(aside.keys() <= needed, f"gc left {aside.keys() - needed} in {dataset}")
            require(wait(fork(verify, dataset, kept)) == 0, f"gc has damaged a version of {dataset}")
        else:
            kept[max(kept) + 1] = night
        require(files == self.clean[dataset][night], f"after {kind}, {dataset} differs from a clean run")
        entries = json.loads(Path(dataset, "_tokcore/versions/history.json").read_text())["entries"]
        require([each["version"] for each in entries] == list(kept), f"{dataset} does not have the versions {kept}")


def one_lane(home, clean, seed, kills):
    (home / f"lane-{seed}").mkdir()
    os.chdir(home / f"lane-{seed}")
    lane = Lane(home, clean, seed)
    while lane.outcomes.total() < kills:
        lane.one_round()
    passes = lane.tell_reader(None)
    require(wait(lane.reader) == 0, "the reader failed")
    Path("outcomes").write_bytes(pickle.dumps((lane.outcomes, passes)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--lanes", type=int, default=2, help="how many series run side by side")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", type=Path, default=Path("build"))
    options = parser.parse_args()
    for module in MODULES:
        importlib.import_module(module)
    shrink_units(patch := pytest.MonkeyPatch())
    lower_limits(patch, shards=5, entries=3)  # So that some versions are paged, and others are not.
    home = options.scratch.resolve() / "kills"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    os.chdir(home)
    clean = prepare(home, random.Random(options.seed))
    seeds = range(options.seed * options.lanes, (options.seed + 1) * options.lanes)
    lanes = [fork(one_lane, home, clean, seed, -(-options.kills // options.lanes)) for seed in seeds]
    if any([wait(lane) for lane in lanes]):  # noqa: C419 (It waits for all of them.)
        sys.exit(f"A kill did harm. See above, and {home}.")
    outcomes, passes = zip(*(pickle.loads(path.read_bytes()) for path in home.glob("*/outcomes")), strict=True)
    outcomes = sum(outcomes, Counter())
    print(
        f"{outcomes.total()} kills, nothing lost or repeated. The readers made {sum(passes):,} passes and never failed."
    )
    for (command, when), count in sorted(outcomes.items()):
        print(f"| {command} | {when} | {count} |")


if __name__ == "__main__":
    main()
