"""The benchmark's row for training 32,000 merges, beside rustbpe and gigabpe."""

import subprocess
import sys

from tests.benchmarks.rows import megabytes_in
from tests.benchmarks.timing import HERE, OUT, Contender
from tokcore.encoders.hf_json import SPLIT_PATTERNS

_MERGES = 32_000
# gigabpe reads only plain text, so it is spared the JSON.
_AS_TEXT = """
import json, pathlib, sys
with open(sys.argv[2], "w", encoding="utf-8") as out:
    for path in sorted(pathlib.Path(sys.argv[1]).glob("*.jsonl")):
        out.writelines(json.loads(line)["text"] + "\\n" for line in path.open("rb"))
"""


def training(bench):
    docs, text = bench.inputs.gigabyte(), bench.scratch / "training.txt"
    subprocess.run([sys.executable, "-c", _AS_TEXT, docs, text], check=True)
    flags = ["--input", docs, "--output", OUT, "--vocab-size", 257 + _MERGES, "--split-pattern", "gpt2", "--workers", 2]
    giga = f"import gigabpe; gigabpe.train_bpe([{str(text)!r}], {256 + _MERGES}, pretokenizer='bytelevel')"
    rust = [bench.peers, HERE / "peers/rustbpe_train.py", docs, _MERGES, SPLIT_PATTERNS["gpt2"]]
    ours = Contender("tokcore", [sys.executable, "-m", "tokcore_beam", "train-tokenizer", *flags], ids=None)
    others = [
        Contender("rustbpe", rust, ids=None, once=True),
        Contender("gigabpe", [bench.peers, "-c", giga], ids=None),
    ]
    bench.race(ours, *others)
    text.unlink()
    work, figure = (
        f"training {_MERGES:,} merges, {megabytes_in(docs):,.0f} MB",
        "{0.seconds:.1f} s, {0.megabytes:,.0f} MB",
    )
    for other in others:
        ratio = f"{other.seconds / ours.seconds:.2f}x as fast"
        yield work, figure.format(ours), f"{other.name}: {figure.format(other)}", ratio
