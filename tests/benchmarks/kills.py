"""Kills incremental runs at random moments, and checks that nothing is lost or repeated.

Each run is forked from this process after its imports, so that the signals fall into the work and not into start-up.
"""

import argparse
import glob
import importlib
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from tests.support import files_in, sentences, write_lines
from tokcore_beam.cli.main import console

SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def start(*arguments):
    if child := os.fork():
        return child
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    sys.argv = ["tokcore", *arguments, "--quiet"]
    return console()


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def succeed(*arguments):
    if wait(start(*arguments)):
        sys.exit(f"tokcore {' '.join(arguments)} failed: {Path('errors.txt').read_text()}")


def run(output):
    return "run", "--input", "in", "--output", output, "--tokenizer", "bytes", "--max-shrink", "100%", "--workers", "2"


def has_receipts():
    return bool(glob.glob("out/_tokcore/work/receipts/*"))


def require_whole(may_be_unswept):
    """A run that is stopped in its sweep gives up the folder with stale shards in it, and `verify` names those."""
    if wait(start("verify", "out")):
        report = Path("errors.txt").read_text()
        faults = report.splitlines()[:-1]
        if not (may_be_unswept and faults and all(": it is stale" in fault for fault in faults)):
            sys.exit(f"tokcore verify out failed: {report}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scratch", type=Path, default=Path("build"))
    options = parser.parse_args()
    for module in ("tokcore_beam.transforms", "tokcore_beam.jobs.run", "filelock"):
        importlib.import_module(module)
    home = options.scratch.resolve() / "kills"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    os.chdir(home)
    rng, outcomes = random.Random(options.seed), Counter()
    write_lines("in/first.txt", sentences(10))
    succeed(*run("out"))
    while outcomes.total() < options.kills:
        for number in rng.sample(range(8), 6):
            write_lines(f"in/{number}.txt", sentences(9000, rng.randrange(10**6)))
        Path(f"in/{rng.randrange(8)}.txt").unlink(missing_ok=True)
        shutil.rmtree("clean", ignore_errors=True)
        began = time.perf_counter()
        succeed(*run("clean"))
        span, before = time.perf_counter() - began, Path("out/manifest.json").read_bytes()
        child, sent = start(*run("out")), rng.choice(SIGNALS)
        if rng.random() < 0.6:  # Most signals come once there is finished work to lose.
            while not has_receipts() and time.perf_counter() - began < 3 * span:
                time.sleep(0.001)
            span /= 2
        time.sleep(rng.uniform(0, span))
        os.kill(child, sent)
        was_stopped = wait(child) != 0
        committed = Path("out/manifest.json").read_bytes() != before
        if was_stopped:
            finished = has_receipts()
            outcomes["after the commit" if committed else "with units finished" if finished else "before any unit"] += 1
        require_whole(may_be_unswept=was_stopped and committed and sent != signal.SIGKILL)
        succeed(*run("out"))
        if files_in("out") != files_in("clean"):
            sys.exit(f"After {sent.name}, {home}/out differs from a clean run.")
    print(
        f"{outcomes.total()} kills, nothing lost or repeated: "
        + ", ".join(f"{n} {when}" for when, n in outcomes.items())
    )


if __name__ == "__main__":
    main()
