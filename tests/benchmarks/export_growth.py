"""What an export costs as its source grows: by an append of 1%, and at ten times the size.

python -m tests.benchmarks.export_growth append|scale [--gigabytes 1] [--corpus build/corpus] [--scratch DIR]

Sizes are of text. `scale` needs about 5 GB of disk for each gigabyte of the larger size, which is ten times the given.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.near_dedup import TOKCORE, call, memory_of
from tests.benchmarks.rows import GPT2, Bench, model

CLEANING = ("--dedup", "--near-dedup", "--shuffle", 1, "--workers", 2)
ENDINGS = ("e ", "s ", "t ", "a ", "\n", "а ", "и ", "的", "，", "の")


class Cost(NamedTuple):
    result: dict
    seconds: float
    cpu: float
    memory: float  # The peak of all its processes, in MB.
    scratch: int  # The peak bytes of its working files, without the shards that wait there.


def varied(line, turn):
    """The turn's number in many of its words makes another document, whose copies within a turn stay copies."""
    text = json.loads(line)["text"]
    for ending in ENDINGS:
        text = text.replace(ending, f"{ending[0]}{turn}{ending[1:]}")
    return json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"


def write_turns(docs, folder, size):
    """The corpus over and over, a file at a time."""
    folder.mkdir(exist_ok=True)
    files = sorted(docs.iterdir(), key=lambda path: path.name.split("-")[1])  # So that a small size has every kind.
    for turn, path in ((turn, path) for turn in count() for path in files):
        with path.open("rb") as lines, (folder / f"{turn:04d}-{path.name}").open("wb") as file:
            for line in lines:
                if (size := size - file.write(varied(line, turn))) <= 0:
                    return


def write_night(folder, size):
    """One in ten repeats an earlier document, and as many nearly do. The file sorts before all the others."""
    earlier = (line for path in sorted(folder.iterdir()) for line in islice(path.open("rb"), 0, None, 50))
    night = []
    for number, line in enumerate(cycle(earlier)):
        night.append([line, line.removesuffix(b'"}\n') + b' more"}\n', varied(line, f"n{number}")][min(number % 10, 2)])
        if (size := size - len(night[-1])) <= 0:
            break
    (folder / "0-night.jsonl").write_bytes(b"".join(night))


def tokenize(folder, output):
    return call("run", "--input", folder, "--tokenizer", model(GPT2), "--eos", "--output", output)["counts"]


def working_bytes(output):
    try:
        return sum(file.stat().st_size for file in os.scandir(output / "_tokcore/work/export"))
    except FileNotFoundError:
        return 0


def export(source, output, *flags):
    command = [*TOKCORE, "export", source, "--output", output, *CLEANING, *flags, "--json", "--quiet"]
    os.sync()
    start, memory, scratch = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(list(map(str, command)), stdout=printed)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            memory, scratch = max(memory, memory_of(process.pid)), max(scratch, working_bytes(output))
            time.sleep(0.2)
        if ended[1]:
            sys.exit("tokcore export failed.")
        printed.seek(0)
        return Cost(
            json.load(printed), time.perf_counter() - start, ended[2].ru_utime + ended[2].ru_stime, memory, scratch
        )


def appending(bench, gigabytes=1):
    with tempfile.TemporaryDirectory(dir=bench.scratch) as home:
        text, source, out = (Path(home, name) for name in ("text", "source", "out"))
        write_turns(bench.inputs.docs, text, gigabytes * 1e9)
        tokenize(text, source)
        first = export(source, out, "--append")
        write_night(text, gigabytes * 1e7)
        documents = tokenize(text, source)["written"]
        added = export(source, out, "--append")
        again = export(source, out)
    before, after = first.result["counts"], added.result["counts"]
    if after["read"] != documents or any(after["dropped"][each] <= n for each, n in before["dropped"].items()):
        sys.exit(
            f"The append should count {documents:,} documents and drop some, but it went from {before} to {after}."
        )
    beside = f"the first export: {first.cpu:.1f} CPU s"
    for work, cost in ((f"appending 1% to {gigabytes:g} GB", added), ("exporting all of that again", again)):
        yield f"{work}, with both kinds of dedup", f"{cost.cpu:.1f} CPU s", beside, f"{cost.cpu / first.cpu:.0%} of it"


def scale(bench, gigabytes=1):
    costs = []
    for size in (gigabytes, 10 * gigabytes):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as home:
            text, source, out = (Path(home, name) for name in ("text", "source", "out"))
            write_turns(bench.inputs.docs, text, size * 1e9)
            tokenize(text, source)
            shutil.rmtree(text)
            costs.append(export(source, out))
    small, large = (f"{each.seconds:.1f} s, {each.memory:,.0f} MB in all its processes" for each in costs)
    work = f"exporting {10 * gigabytes:g} GB, with both kinds of dedup and a shuffle"
    yield work, large, f"a tenth of that: {small}", f"{costs[1].seconds / costs[0].seconds:.1f}x the time"
    used, stated = costs[1].scratch, costs[1].result["scratch_bytes"]
    if any(each.scratch > each.result["scratch_bytes"] for each in costs):
        sys.exit("An export took more scratch space than it stated.")
    yield "its scratch space", f"{used / 1e9:.2f} GB", f"stated: {stated / 1e9:.2f} GB", f"{used / stated:.0%} of it"


EXPORT_ROWS = {"append": appending, "export-scale": scale}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["append", "scale"])
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--corpus", type=Path, default=Path("build/corpus"))
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir()))
    options = parser.parse_args()
    rows = appending if options.row == "append" else scale
    for row in rows(Bench("", options.corpus.resolve(), options.scratch.resolve(), 1), options.gigabytes):
        print("| " + " | ".join(row) + " |", flush=True)
