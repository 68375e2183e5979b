"""Times a random read of each kind of dataset beside a plain one, and fails if one costs over five times as much.

python -m tests.benchmarks.random_reads [--records 4000] [--length 2048] [--shards 1 300] [--scratch DIR]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import tokcore
import tokcore_beam

LIMIT = 5
READS, REPEATS = 5000, 9
LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))


def make_sources(folder, records, length):
    """A byte is one token, and a document is a third of a row on average. Those in `lines` have 30 tokens."""
    rng = random.Random(0)
    with (folder / "input.jsonl").open("w") as file:
        for _ in range(records):
            text = rng.randbytes(1 + int(rng.expovariate(3 / length))).translate(LETTERS).decode()
            print(json.dumps({"text": text, "class": rng.randrange(3)}), file=file)
    lines = (rng.randbytes(1 + rng.randrange(60)).translate(LETTERS) + b"\n" for _ in range(10 * records))
    (folder / "lines.txt").write_bytes(b"".join(lines))
    tokcore_beam.run(tokenizer="bytes", input=folder / "lines.txt", output=folder / "lines")
    padding = {"max_length": length, "pad": True}
    for name, options in {"plain": {}, "padded": padding, "classes": padding | {"label_field": "class"}}.items():
        tokcore_beam.run(
            tokenizer="bytes", input=folder / "input.jsonl", output=folder / name, eos_token=".", **options
        )


def kinds(length):
    """Each one's source, and how it is exported."""
    return {
        "plain": ("plain", {}),
        "padded": ("padded", {}),
        "padded, with a label column": ("classes", {}),
        "padded, with labels": ("padded", {"labels": True}),
        "packed": ("plain", {"pack": length}),
        "packed, with labels and position_ids": ("plain", {"pack": length, "labels": True}),
        "the same, best-fit": ("plain", {"pack": length, "labels": True, "pack_mode": "best-fit"}),
        "the same, of 30-token documents": ("lines", {"pack": length, "labels": True, "no_eos": True}),
        "nanogpt": ("plain", {"format": "nanogpt"}),
    }


def export(folder, source, options, shards):
    output = tempfile.mkdtemp(dir=folder)
    if shards > 1 and "format" not in options:
        tokens = sum(len(record["input_ids"]) for record in tokcore.open_dataset(folder / source))
        options = options | {"shard_tokens": tokens // shards}
    tokcore_beam.export(datasets=[folder / source], output=output, **options)
    return tokcore.open_dataset(output)


def microseconds(datasets):
    """CPU time of a read: the best of several rounds, which take turns. The first round opens the shards."""
    rng, best = random.Random(1), dict.fromkeys(datasets, float("inf"))
    for _ in range(REPEATS):
        for name, data in datasets.items():
            indices = rng.choices(range(len(data)), k=READS)
            began = time.process_time()
            for index in indices:
                data[index]
            best[name] = min(best[name], (time.process_time() - began) / READS * 1e6)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=4000)
    parser.add_argument("--length", type=int, default=2048, help="of a padded or packed row")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 300], help="nanogpt always has one")
    parser.add_argument("--scratch")
    options = parser.parse_args()
    worst = 0
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        make_sources(Path(scratch), options.records, options.length)
        print("| shards | data | µs a read | times plain |\n| --- | --- | --- | --- |")
        for shards in options.shards:
            datasets = {name: export(Path(scratch), *how, shards) for name, how in kinds(options.length).items()}
            costs = microseconds(datasets | {"plain, through shuffled()": datasets["plain"].shuffled(1)})
            for name, cost in costs.items():
                print(f"| {shards} | {name} | {cost:.1f} | {cost / costs['plain']:.1f} |")
            worst = max(worst, max(costs.values()) / costs["plain"])
    if worst > LIMIT:
        sys.exit(f"That is over {LIMIT} times a plain read.")


if __name__ == "__main__":
    main()
