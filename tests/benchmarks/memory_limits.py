"""Runs tokcore on inputs that could exhaust memory, and prints each run's peak. Needs 3 GB of disk.

python tests/benchmarks/memory_limits.py [CASE...]
"""

import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = GIGABYTE = 10**9
ROOT = Path(__file__).parents[2]


def megabyte_of_lines(length):
    rng = random.Random(0)
    return [rng.randbytes(length // 2).hex()[:-1] for _ in range(10**6 // length)]


def large_gzip(folder):
    """1 GB on disk, and 1.7 GB of text."""
    member = gzip.compress("".join(line + "\n" for line in megabyte_of_lines(1000)).encode(), 1)
    with open(folder / "large.txt.gz", "wb") as file:
        while file.tell() < GIGABYTE:
            file.write(member)
    return 0


def endless_line(folder):
    with open(folder / "line.txt", "wb") as file:
        file.write(b"before\n")
        for _ in range(1000):
            file.write(b"word " * 200_000)
        file.write(b"\nafter\n")
    return 1


def huge_row_group(folder):
    """1 GB of text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"text": pa.chunked_array([pa.array(megabyte_of_lines(4000))] * 1000)})
    pq.write_table(table, folder / "group.parquet", row_group_size=len(table), use_dictionary=False)
    assert pq.read_metadata(folder / "group.parquet").num_row_groups == 1
    return 0


def tiny_files(folder):
    for number in range(20_000):
        (folder / f"{number}.txt").write_text(f"This is file {number}.\n")
    return 0


def chinese_record(folder):
    """48 MB in one line."""
    characters = [*map(chr, range(0x4E00, 0x4E00 + 3000)), *"，，。" * 100]
    (folder / "line.txt").write_text("".join(random.Random(0).choices(characters, k=16_000_000)), "utf-8")
    return 0


def english_record(folder):
    """50 MB in one line."""
    words = re.findall("[a-z]+", (ROOT / "README.md").read_text("utf-8"))
    (folder / "line.txt").write_text(" ".join(random.Random(0).choices(words, k=15_000_000))[: 50 * 10**6])
    return 0


# Each writes its input, and gives the number of records that must be rejected.
CASES = {
    case.__name__: case
    for case in (large_gzip, endless_line, huge_row_group, tiny_files, chinese_record, english_record)
}
OPTIONS = {
    "chinese_record": ["--tokenizer", "google-bert/bert-base-uncased"],
    "english_record": ["--tokenizer", ROOT / "tests/vectors/sentencepiece/bpe320.model"],
}


def measure(name):
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch, "in")).mkdir()
        # In a process of its own, since a child's peak starts from that of its parent.
        rejects = subprocess.check_output([sys.executable, __file__, "--make", name, source], text=True).strip()
        command = ["run", "--input", source, "--output", f"{scratch}/out", "--dtype", "uint16"]
        command += OPTIONS.get(name, ["--tokenizer", "bytes", "--max-length", "256"])
        command += ["--workers", "2", "--max-rejects", rejects, "--json", "--quiet"]
        with subprocess.Popen([sys.executable, "-m", "tokcore_beam", *command], stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name}: the run failed")
    result, peak = json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    counts = result["counts"]
    print(
        f"{name}: peak {peak / 1e6:.0f} MB, {counts['written']:,} written, rejected {counts['rejected']}, "
        f"{result['shards']} shards",
        flush=True,
    )
    return peak < LIMIT and sum(counts["rejected"].values()) == int(rejects)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--make"]:
        print(CASES[sys.argv[2]](Path(sys.argv[3])))
    else:
        passed = [measure(name) for name in sys.argv[1:] or CASES]
        sys.exit(not all(passed))
