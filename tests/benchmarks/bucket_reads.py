"""Counts the requests and bytes of training straight from a bucket: a mock on loopback that adds 30 ms to each request.

python -m tests.benchmarks.bucket_reads [--store s3|gcs] [--megabytes 24] [--tiny-records 500000] [--scratch DIR]
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401  It gives the clients dummy credentials, and stops their search for real ones.
import tokcore
import tokcore_beam
from tests import stores

DELAY = 0.03
LIMIT = 1_000_000
LETTERS = bytes(ord("a") + byte % 26 for byte in range(256))


def make_datasets(folder, megabytes, tiny_records):
    """A byte is one token."""
    rng = random.Random(0)
    for name, count, mean in (("documents", megabytes * 250, 1000), ("tiny", tiny_records, 5)):
        lines = (rng.randbytes(rng.randrange(1, 2 * mean)).translate(LETTERS) + b"\n" for _ in range(count))
        (folder / f"{name}.txt").write_bytes(b"".join(lines))
        tokcore_beam.run(tokenizer="bytes", input=folder / f"{name}.txt", output=folder / name, eos_token=".")
    exports = {
        "packed": ("documents", {"pack": 2048, "labels": True}),
        "parquet": ("documents", {"format": "parquet"}),
        "tiny-nanogpt": ("tiny", {"format": "nanogpt"}),
    }
    for name, (source, options) in exports.items():
        tokcore_beam.export(datasets=[folder / source], output=folder / name, **options)
    return ["documents", "tiny", *exports]


def own_bytes(records):
    return sum(record["input_ids"].nbytes for record in records)


def one_record(data):
    return own_bytes([data[len(data) // 2]])


def by_index(data):
    return own_bytes(data[index] for index in range(len(data)))


def shuffled(data):
    return own_bytes(data.shuffled(1)[:128])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["s3", "gcs"], default="s3")
    parser.add_argument("--megabytes", type=int, default=24, help="of ids, in documents of about 1,000 tokens")
    parser.add_argument("--tiny-records", type=int, default=500_000, help="of about 6 tokens, all in one shard")
    parser.add_argument("--scratch")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as scratch,
        pytest.MonkeyPatch.context() as monkeypatch,
        getattr(stores, f"serving_{options.store}")(monkeypatch) as store,
    ):
        for name in make_datasets(Path(scratch), options.megabytes, options.tiny_records):
            for path in filter(Path.is_file, Path(scratch, name).rglob("*")):
                store.put(path.relative_to(scratch).as_posix(), path.read_bytes())
        store.delay, cache = DELAY, {"cache": Path(scratch, "cache")}
        rows = [
            *((name, "one record", one_record, {}) for name in ("tiny", "tiny-nanogpt", "packed", "parquet")),
            *((name, "all, in order", own_bytes, {}) for name in ("documents", "packed", "parquet")),
            ("documents", "all, by index", by_index, {}),
            *((name, "128 shuffled", shuffled, {}) for name in ("documents", "packed", "parquet")),
            ("packed", "all, in order, into a cache", own_bytes, cache),
            ("packed", "128 shuffled, from that cache", shuffled, cache),
        ]
        print("| data | read | requests | bytes fetched | bytes of ids | seconds |\n" + "| --- " * 6 + "|")
        too_much = []
        for name, work, read, how in rows:
            data = tokcore.open_dataset(f"{store.url}/{name}", **how)
            store.requests.clear()
            began, own = time.perf_counter(), read(data)
            figures = f"{len(store.requests):,} | {store.fetched():,} | {own:,} | {time.perf_counter() - began:.1f}"
            print(f"| {name} | {work} | {figures} |", flush=True)
            if read is one_record and name != "parquet" and store.fetched() >= LIMIT:
                too_much.append(name)
    if too_much:
        sys.exit(f"One record of {', '.join(too_much)} took {LIMIT:,} bytes or more.")


if __name__ == "__main__":
    main()
