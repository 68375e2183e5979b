"""Exports 1 GB of tokens with dedup, shuffle and packing, and fails if that takes 1 GB of memory.

python tests/benchmarks/export_memory.py [--gigabytes 1] [--mean-length 1000] [--scratch DIR]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

TOKCORE = [sys.executable, "-m", "tokcore_beam"]
LIMIT_MB = 1000
LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))


def write_text(path, tokens, mean_length):
    """A byte is one int32 token. Every tenth line repeats the one before it."""
    rng, lines = random.Random(0), 0
    with path.open("wb") as file:
        while tokens > 0:
            if lines % 10 != 9:
                line = rng.randbytes(12 + int(rng.expovariate(1 / (mean_length - 12)))).translate(LETTERS)
            file.write(line + b"\n")
            tokens, lines = tokens - len(line), lines + 1
    return lines // 10


def peak_of(*arguments):
    with subprocess.Popen([*TOKCORE, *map(str, arguments), "--json", "--quiet"], stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tokcore {arguments[0]} failed.")
    return json.loads(printed), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--mean-length", type=int, default=1000, help="of a document, in tokens")
    parser.add_argument("--scratch", help="a folder with room for 3 times the tokens")
    options = parser.parse_args()
    peaks = []
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        text, source, out = (Path(scratch, name) for name in ("text.txt", "source", "out"))
        repeats = write_text(text, options.gigabytes * 1e9 / 4, options.mean_length)
        counts = peak_of("run", "--input", text, "--tokenizer", "bytes", "--output", source)[0]["counts"]
        print(f"{counts['written']:,} documents, {counts['tokens'] * 4 / 1e9:.2f} GB of ids")
        for mode in ("concat", "best-fit"):
            how = (
                "--dedup",
                "--shuffle",
                1,
                "--pack",
                2048,
                "--pack-mode",
                mode,
                "--no-eos",
                "--workers",
                2,
                "--overwrite",
            )
            result, peak = peak_of("export", source, "--output", out, *how)
            if result["counts"]["dropped"] != {"duplicate": repeats}:
                sys.exit(f"Expected {repeats:,} duplicates, and got {result['counts']['dropped']}.")
            print(f"{mode}: {result['rows']:,} rows, {result['counts']['padding']:,} pad tokens, peak {peak:,.0f} MB")
            peaks.append(peak)
    if max(peaks) >= LIMIT_MB:
        sys.exit(f"That is over {LIMIT_MB:,} MB.")


if __name__ == "__main__":
    main()
