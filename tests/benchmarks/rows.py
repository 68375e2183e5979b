"""What the benchmark compares. Each function yields rows: the work, tokcore's figure, the other's, and the ratio."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.benchmarks.timing import HERE, OUT, Contender, race, require_same_tokens

GPT2 = "openai-community/gpt2"


@dataclass
class Bench:
    peers: str
    corpus: Path
    scratch: Path
    repeats: int

    def race(self, *contenders):
        race(self.scratch, self.repeats, *contenders)


@cache
def model(name):
    """A local folder, so that no contender's time includes the network."""
    files = ["tokenizer*.json", "config.json", "spiece.model", "vocab.txt"]
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({name!r}, allow_patterns={files}))"
    return subprocess.check_output([sys.executable, "-c", code], text=True, stderr=subprocess.DEVNULL).strip()


def tokcore(source, *flags, workers=2, name="tokcore", **how):
    command = [sys.executable, "-m", "tokcore_beam", "run", "--input", source, "--output", OUT, "--workers", workers]
    return Contender(name, [*command, *flags], **how)


def gpt2_job(source, **how):
    return tokcore(source, "--tokenizer", model(GPT2), "--eos", "--min-words", 5, **how)


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def pace(contender, megabytes):
    return f"{contender.seconds:.1f} s, {megabytes / contender.seconds:.1f} MB/s, {contender.megabytes:,.0f} MB"


def datatrove(bench):
    docs = bench.corpus / "docs"
    command = [bench.peers, HERE / "peers/datatrove_megatron.py", model(GPT2), docs, OUT]
    ours, theirs = gpt2_job(docs), Contender("datatrove", command, "*.bin", "uint16", once=True)
    bench.race(ours, theirs)
    require_same_tokens(ours, theirs)
    size = megabytes_in(docs)
    ratio = f"{theirs.seconds / ours.seconds:.0f}x its throughput"
    yield "GPT-2, the corpus once", pace(ours, size), f"datatrove: {pace(theirs, size)}", ratio


ROWS = {"datatrove": datatrove}
