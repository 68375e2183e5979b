"""The benchmark: `make bench`, or `make bench ARGS="--rows datatrove --repeats 5"`."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.answers import answers
from tests.benchmarks.export_growth import EXPORT_ROWS
from tests.benchmarks.families import FAMILY_ROWS
from tests.benchmarks.filters import filters
from tests.benchmarks.near_dedup import NEAR_DEDUP_ROWS
from tests.benchmarks.programs import PROGRAM_ROWS
from tests.benchmarks.rows import ROWS, Bench
from tests.benchmarks.timing import HERE
from tests.benchmarks.top import top
from tests.benchmarks.training import training

ROWS |= {"answers": answers, "top": top, "filters": filters, "training": training}
ROWS |= FAMILY_ROWS | NEAR_DEDUP_ROWS | EXPORT_ROWS | PROGRAM_ROWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the environment that has the other tools")
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"), help="built if it is not there")
    parser.add_argument("--scratch", type=Path, default=Path("build/bench"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    subprocess.run([sys.executable, HERE / "make_corpus.py", options.corpus], check=True)
    options.scratch.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(options.scratch / "out", ignore_errors=True)  # An interrupted benchmark leaves it behind.
    bench = Bench(options.peers, options.corpus.resolve(), options.scratch.resolve(), options.repeats)
    print("| work | tokcore | beside | result |\n| --- | --- | --- | --- |", flush=True)
    for name in options.rows:
        print(name, file=sys.stderr)
        for row in ROWS[name](bench):
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
