"""An export with a new --top, beside tokenizing again with the threshold that it came to.

Usage: python -m tests.benchmarks.top --corpus build/corpus [--times 5]
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.rows import GPT2, Bench, gpt2_job, megabytes_in, model, tokcore
from tests.benchmarks.timing import OUT, Contender, require_same_tokens

# A score that costs nothing, so that the other side pays only for reading and tokenizing. Few records share one.
SCORER = """
import numpy as np, pyarrow.compute as pc, tokcore

def score(block: tokcore.Block):
    seeds = pc.binary_length(block.texts).to_numpy() * 100_003.0 + block.records["_line"].to_numpy()
    return block.with_field("quality", np.sin(seeds) * 43758.5453 % 1)
"""


def top(bench, times=5):
    docs, scored, scorer = bench.inputs.docs_over(times), bench.scratch / "scored", bench.scratch / "scorer.py"
    scorer.write_text(SCORER)
    shutil.rmtree(scored, ignore_errors=True)
    flags = ("--tokenizer", model(GPT2), "--eos", "--min-words", 5, "--step", f"{scorer}:score")
    subprocess.run(
        [str(scored if each == OUT else each) for each in tokcore(docs, *flags, "--quiet").command], check=True
    )
    export = [sys.executable, "-m", "tokcore_beam", "export", scored, "--output", OUT, "--workers", 2]
    ours = Contender("export --top", [*export, "--top", "quality=30%", "--json", "--quiet"])
    whole = gpt2_job(docs, ids=None)
    bench.race(ours, whole)
    threshold = json.loads(ours.printed[0])["sources"][0]["top"]["threshold"]
    frozen = Contender("export --where", [*export, "--where", f"field=quality min={threshold!r}"])
    again = tokcore(docs, *flags, "--step", f"where field=quality min={threshold!r}")
    bench.race(frozen, again)
    require_same_tokens(frozen, again)
    shutil.rmtree(scored)
    figure = f"{ours.seconds:.1f} s, {ours.megabytes:,.0f} MB"
    for work, name, other in (
        (f"an export with a new --top of 30%, {megabytes_in(docs):,.0f} MB", "tokenizing all again", whole),
        ("the same", "scoring for free, and tokenizing only the 30%", again),
    ):
        yield work, figure, f"{name}: {other.seconds:.1f} s", f"{ours.seconds / other.seconds:.2f}x its time"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"))
    parser.add_argument("--scratch", type=Path, default=Path("build/bench"))
    parser.add_argument("--times", type=int, default=5, help="copies of the corpus; 5 make 1 GB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    for row in top(Bench("", options.corpus.resolve(), options.scratch.resolve(), options.repeats), options.times):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
