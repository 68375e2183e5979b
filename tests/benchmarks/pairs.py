"""Pairs, beside TRL: `python -m tests.benchmarks.pairs --trainers .venv-trainers/bin/python`.

It is apart from `make bench`, since TRL needs the environment of `make test-trainers`. Make the corpus with that first.
"""

import argparse
import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

from tests.benchmarks.rows import SMOL, Bench, faster, model, peer, tokcore

FILES = 4
COLUMNS = "prompt_ids,chosen_ids,rejected_ids"


def write_pairs(corpus, folder, count):
    """Prompts of one to three questions, with two lines to a question and ten to an answer."""
    lines = (line.strip() for path in sorted((corpus / "lines").iterdir()) for line in path.open(encoding="utf-8"))
    lines = cycle(line for line in lines if line and "<" not in line)  # So that none spells a special token.

    def message(role):
        return {"role": role, "content": " ".join(islice(lines, 2 if role == "user" else 10))}

    folder.mkdir()
    for part in range(FILES):
        with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
            for number in range(count // FILES):
                prompt = list(map(message, ["user", *["assistant", "user"] * (number % 3)]))
                sides = {side: [message("assistant")] for side in ("chosen", "rejected")}
                while sides["rejected"] == sides["chosen"]:  # tokcore drops such a pair, and TRL keeps it.
                    sides["rejected"] = [message("assistant")]
                file.write(json.dumps({"prompt": prompt, **sides}) + "\n")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", required=True, help="the Python of the environment that has TRL")
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"))
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.trainers, options.corpus, Path(scratch), options.repeats)
        pairs = write_pairs(options.corpus, bench.scratch / "pairs", options.pairs)
        flags = [word for part in ("prompt", "chosen", "rejected") for word in (f"--{part}-field", part)]
        flags += ["--tokenizer", model(SMOL), "--format", "parquet"]
        ours = tokcore(pairs, *flags, ids="train/*.parquet", dtype=COLUMNS)
        theirs = peer(bench.peers, "dpo_preparation", model(SMOL), pairs, ids="*.parquet", dtype=COLUMNS, once=True)
        row = faster(bench, f"SmolLM2, {options.pairs:,} pairs, to Parquet", pairs, ours, theirs, "TRL's DPOTrainer")
    print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
