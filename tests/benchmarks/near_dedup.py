"""The benchmark's rows for --near-dedup."""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np

from tests.benchmarks.rows import GPT2, model, pace, peer
from tests.benchmarks.timing import OUT, Contender

TOKCORE = [sys.executable, "-m", "tokcore_beam"]


def call(*arguments):
    return json.loads(subprocess.check_output([*TOKCORE, *map(str, arguments), "--json", "--quiet"]))


def tokenized(bench, text, *flags):
    output = bench.scratch / f"{text.stem}-ids"
    call("run", "--input", text, "--output", output, *flags)
    return output


def near_dedup(source):
    return [*TOKCORE, "export", source, "--near-dedup", "--workers", 2, "--output"]


def beside_datatrove(bench):
    """Both write what they keep. tokcore starts from ids, which a user has already, and datatrove from the text."""
    docs = bench.inputs.docs
    ours = Contender("tokcore export", [*near_dedup(tokenized(bench, docs, "--tokenizer", model(GPT2))), OUT], None)
    theirs = peer(bench.peers, "datatrove_minhash", docs, ids=None, once=True)
    bench.race(ours, theirs)
    ratio = f"{theirs.seconds / ours.seconds:.0f}x as fast"
    yield "near-duplicates, the corpus", pace(ours, docs), f"datatrove: {pace(theirs, docs)}", ratio


def similarity(*texts):
    words = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    a, b = (set(zip(*(each[start:] for start in range(5)), strict=False)) for each in words)
    return len(a & b) / len(a | b) if a | b else 1


def planted(bench):
    """Each copy has up to a tenth of its words replaced, and every other one is put in capitals on one line."""
    rng, lines = random.Random(0), (line for path in sorted(bench.inputs.docs.glob("en*")) for line in path.open("rb"))
    pages = [text for line in islice(lines, 0, 30_000, 10) if len((text := json.loads(line)["text"]).split()) > 50]
    copies = []
    for number, page in enumerate(pages):
        share = rng.random() ** 2 / 10
        copy = re.sub(r"\w+", lambda word, p=share: f"w{rng.randrange(10**9)}" if rng.random() < p else word[0], page)
        copies.append(" ".join(copy.upper().split()) if number % 2 else copy)
    texts, file, out = pages + copies, bench.scratch / "planted.jsonl", bench.scratch / "out"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    call("export", tokenized(bench, file, "--tokenizer", model(GPT2)), "--near-dedup", "--output", out)
    drops = call("inspect", out, "--dropped", "--limit", 0)["dropped"]
    shutil.rmtree(out)
    twins = {each["line"] - 1: int(re.search(r"line (\d+)", each["evidence"])[1]) - 1 for each in drops}
    close = [len(pages) + n for n, pair in enumerate(zip(pages, copies, strict=True)) if similarity(*pair) >= 0.9]
    far = sum(similarity(*pair) < 0.6 for pair in zip(pages, copies, strict=True))
    found = sum(number in twins for number in close) / len(close)
    least = min(similarity(texts[dropped], texts[twin]) for dropped, twin in twins.items())
    if found < 0.98 or least < 0.6 or twins.keys() & twins.values():
        sys.exit(f"{found:.1%} of the close copies went, the least similar at {least:.2f}, or a twin was not kept.")
    work = f"{len(copies):,} planted copies, {len(close):,} at 0.9 or more and {far:,} under 0.6"
    yield work, f"{found:.1%} of the close ones removed", "", f"the least similar removal is at {least:.2f}"


def write_crowd(path, megabytes):
    """A byte is an int32 id. For each GB, a million short documents are alike, and the long ones are all different."""
    rng, letters = np.random.default_rng(0), np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", np.uint8)
    page = rng.choice(letters, 140).tobytes()
    with path.open("wb") as file:
        for part in range(megabytes // 10):
            file.writelines(b"%b %d\n" % (page, part * 10_000 + number) for number in range(10_000))
            file.writelines(row.tobytes() + b"\n" for row in rng.choice(letters, (1030, 1000)))


def memory_of(process):
    """The proportional set size of a process and its descendants, in MB. It needs Linux."""
    try:
        own = int(re.search(r"Pss: +(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text())[1]) / 977
        children = [
            pid for file in Path(f"/proc/{process}/task").glob("*/children") for pid in file.read_text().split()
        ]
    except (OSError, TypeError):
        return 0
    return own + sum(map(memory_of, children))


def growth(bench):
    figures, out = [], bench.scratch / "out"
    for megabytes in (100, 1000):
        write_crowd(text := bench.scratch / f"crowd-{megabytes}.txt", megabytes)
        command, peak = [*near_dedup(tokenized(bench, text, "--tokenizer", "bytes")), out, "--json", "--quiet"], 0
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                peak = max(peak, memory_of(process.pid))
                time.sleep(0.2)
            counts = json.load(process.stdout)["counts"]
        figures.append((time.perf_counter() - start, peak))
        shutil.rmtree(out)
        if not 999 * megabytes <= counts["dropped"].get("near_duplicate", 0) < 1000 * megabytes:
            sys.exit(f"Nearly all of the crowd should go and one stay, but the drops are {counts['dropped']}.")
    small, large = (f"{seconds:.1f} s, {peak:,.0f} MB in all its processes" for seconds, peak in figures)
    ratio = f"{figures[1][0] / figures[0][0]:.1f}x the time"
    yield "near-duplicates, 1 GB of ids with a million alike", large, f"a tenth of that: {small}", ratio


NEAR_DEDUP_ROWS = {"near-dedup": beside_datatrove, "planted-copies": planted, "near-dedup-growth": growth}
