"""What the benchmark compares. Each function yields rows: the work, tokcore's figure, the other's, and the ratio."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.benchmarks.inputs import Inputs
from tests.benchmarks.timing import HERE, OUT, Contender, race, require_same_tokens, run_once

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Bench:
    peers: str
    corpus: Path
    scratch: Path
    repeats: int

    @property
    def inputs(self):
        return Inputs(self.corpus, self.scratch)

    def race(self, *contenders):
        race(self.scratch, self.repeats, *contenders)


@cache
def model(name):
    """A local folder, so that no contender's time includes the network."""
    files = ["tokenizer*.json", "config.json", "spiece.model", "vocab.txt"]
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({name!r}, allow_patterns={files}))"
    return subprocess.check_output([sys.executable, "-c", code], text=True, stderr=subprocess.DEVNULL).strip()


def tokcore(source, *flags, workers=2, **how):
    command = [sys.executable, "-m", "tokcore_beam", "run", "--input", source, "--output", OUT, "--workers", workers]
    return Contender(f"tokcore on {source.name}, {workers} workers", [*command, *flags], **how)


def gpt2_job(source, **how):
    return tokcore(source, "--tokenizer", model(GPT2), "--eos", "--min-words", 5, **how)


def megabytes_in(folder):
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def peer(python, script, *arguments, ids="*.bin", **how):
    return Contender(script, [python, HERE / f"peers/{script}.py", *arguments, OUT], ids, **how)


def pace(contender, folder):
    return f"{contender.seconds:.1f} s, {megabytes_in(folder) / contender.seconds:.1f} MB/s"


def faster(bench, work, folder, ours, theirs, name):
    bench.race(ours, theirs)
    require_same_tokens(ours, theirs)
    return work, pace(ours, folder), f"{name}: {pace(theirs, folder)}", f"{theirs.seconds / ours.seconds:.1f}x as fast"


def gigatoken(bench):
    """The row `family-gpt2` has the whole corpus, and 1 GB."""
    folder = bench.inputs.docs_over(1, "multi*")
    ours, theirs = gpt2_job(folder), peer(bench.peers, "gigatoken_script", model(GPT2), folder)
    bench.race(ours, theirs)
    require_same_tokens(ours, theirs)
    figures = pace(ours, folder), f"gigatoken script: {pace(theirs, folder)}"
    yield "GPT-2, the multilingual part", *figures, f"{ours.seconds / theirs.seconds:.2f}x its time"


def datatrove(bench):
    docs = bench.inputs.docs
    theirs = peer(bench.peers, "datatrove_megatron", model(GPT2), docs, dtype="uint16", once=True)
    yield faster(bench, "the corpus once", docs, gpt2_job(docs), theirs, "datatrove")


def plain_beam(bench):
    lines, flags = bench.inputs.lines, ("--tokenizer", model(GPT2), "--max-words", 8, "--format", "parquet")
    ours = tokcore(lines, *flags, ids="train/*.parquet", dtype="unordered")
    theirs = peer(sys.executable, "plain_beam", model(GPT2), lines, ids="*.parquet", dtype="unordered", once=True)
    yield faster(bench, "GPT-2, short lines, filtered, to Parquet", lines, ours, theirs, "plain Beam")


def bert(bench):
    table = bench.inputs.labelled()
    flags = ("--tokenizer", model(BERT), "--label-field", "label", "--max-length", 128, "--pad", "--format", "parquet")
    ours = tokcore(table, *flags, ids="train/*.parquet")
    theirs = peer(bench.peers, "datasets_map", model(BERT), table, ids="*.parquet", once=True)
    yield faster(bench, "BERT, CSV, length 128, to Parquet", table, ours, theirs, "datasets.map")


def chat(bench):
    chats, folder = bench.inputs.conversations(), model(SMOL)
    ours = tokcore(
        chats, "--tokenizer", folder, "--chat-field", "messages", "--format", "parquet", ids="train/*.parquet"
    )
    theirs = peer(bench.peers, "chat_map", folder, chats, ids="*.parquet", once=True)
    yield faster(bench, "SmolLM2, 100,000 conversations, to Parquet", chats, ours, theirs, "datasets.map")


def sentencepiece(bench):
    """The library alone gives the ids to compare with. The folder's differ, since tokenizers breaks ties otherwise."""
    docs, file = bench.inputs.docs, f"{model(T5)}/spiece.model"
    ours, folder = tokcore(docs, "--tokenizer", file), tokcore(docs, "--tokenizer", model(T5), ids=None)
    library = peer(sys.executable, "sentencepiece_alone", file, docs, once=True)
    bench.race(ours, folder, library)
    require_same_tokens(ours, library)
    for name, other in (("its folder", folder), ("the library alone", library)):
        figures = f"{ours.cpu:.1f} CPU s", f"{name}: {other.cpu:.1f} CPU s"
        yield "T5's .model file, the corpus", *figures, f"{ours.cpu / other.cpu:.2f}x its time"


def elmo(bench):
    lines = bench.inputs.lines
    ours = tokcore(lines, "--tokenizer", "elmo", "--max-words", 8, "--max-length", 8, "--pad")
    loop = peer(sys.executable, "line_loops", "elmo", lines, once=True)
    yield faster(bench, "ELMo, short lines, to bin", lines, ours, loop, "a Python loop")
    size = 4 * int(ours.tokens.split()[0])
    bench.race(disk := peer(sys.executable, "disk_alone", size, ids=None))
    own, bare = (f"{size / 1e6 / each.seconds:,.0f} MB/s" for each in (ours, disk))
    yield (
        f"the same, writing {size / 1e9:.1f} GB",
        own,
        f"the disk alone: {bare}",
        f"{disk.seconds / ours.seconds:.0%} of its rate",
    )


def tfds(bench):
    lines, vocabulary = bench.inputs.lines, bench.scratch / "words.tokens"
    count = ["vocab", "--input", lines, "--output", vocabulary.with_suffix(""), "--size", "50000", "--quiet"]
    if not vocabulary.exists():
        subprocess.run([sys.executable, "-m", "tokcore_beam", *count], check=True)
    ours, loop = tokcore(lines, "--tokenizer", vocabulary), peer(sys.executable, "line_loops", vocabulary, lines)
    yield faster(bench, "TFDS token encoder, short lines", lines, ours, loop, "a Python loop")


def workers(bench):
    large = bench.inputs.gigabyte()
    two, one, start = gpt2_job(large), gpt2_job(large, workers=1), gpt2_job(bench.inputs.one_line())
    bench.race(two, one, start)
    require_same_tokens(two, one)
    speedup = (one.seconds - start.seconds) / (two.seconds - start.seconds)
    yield "two workers, 1 GB", pace(two, large), f"one worker: {pace(one, large)}", f"{speedup:.2f}x after start-up"


def memory(bench):
    for name, job in (("GPT-2", gpt2_job), ("the byte tokenizer", tokcore)):
        large, small = job(bench.inputs.docs_over(10), ids=None, once=True), job(bench.inputs.docs)
        bench.race(large, small)
        figures = f"{large.megabytes:,.0f} MB", f"at 214 MB: {small.megabytes:,.0f} MB"
        yield f"peak memory at 2 GB, {name}", *figures, f"{large.megabytes / small.megabytes:.2f}x"


def compression(bench):
    plain = gpt2_job(bench.inputs.docs)
    jobs = {
        codec: gpt2_job(bench.inputs.compressed(codec, f".{end}")) for codec, end in (("gzip", "gz"), ("zstd", "zst"))
    }
    bench.race(plain, *jobs.values())
    for codec, packed in jobs.items():
        require_same_tokens(packed, plain)
        ratio = f"{packed.seconds / plain.seconds:.2f}x its time"
        yield f"the corpus once, in {codec}", f"{packed.seconds:.1f} s", f"plain: {plain.seconds:.1f} s", ratio


def one_gzip(bench):
    many, one = (gpt2_job(each) for each in bench.inputs.gigabyte_in_gzip())
    bench.race(one, many)
    require_same_tokens(one, many)
    ratio = f"{one.seconds / many.seconds:.2f}x its time"
    yield "GPT-2, 1 GB in one gzip file", f"{one.seconds:.1f} s", f"in many: {many.seconds:.1f} s", ratio


def reruns(bench):
    files, folder, out = (
        sorted(bench.inputs.hundred_and_one().iterdir()),
        bench.scratch / "growing",
        bench.scratch / "out",
    )
    steps = {name: Contender(name, gpt2_job(folder).command) for name in ("alone", "hundred", "one more", "nothing")}
    for _ in range(bench.repeats):
        for name, added in (
            ("alone", files[100:]),
            ("hundred", files[:100]),
            ("one more", files[100:]),
            ("nothing", []),
        ):
            if name in ("alone", "hundred"):
                for stale in (folder, out):
                    shutil.rmtree(stale, ignore_errors=True)
                folder.mkdir()
            for path in added:
                (folder / path.name).hardlink_to(path)
            run_once(steps[name], out)
    bench.race(start := gpt2_job(bench.inputs.one_line()))
    alone, hundred, more, nothing = (each.seconds for each in steps.values())
    beside = f"that file alone: {alone:.1f} s; the hundred: {hundred:.1f} s"
    yield "adding a 2 MB file to a hundred", f"{more:.1f} s", beside, f"{more / alone:.2f}x that file alone"
    yield "start-up: one line, GPT-2", f"{start.seconds:.1f} s", f"a rerun with nothing to do: {nothing:.1f} s", ""


def gil(bench):
    """py-spy samples one worker, and keeps the samples in which the GIL is held."""
    rate, samples = 100, bench.scratch / "gil.txt"
    spy = [
        Path(bench.peers).with_name("py-spy"),
        "record",
        "--gil",
        "--nonblocking",
        "-r",
        rate,
        "-f",
        "raw",
        "-o",
        samples,
        "--",
    ]

    def held_and_wall(job):
        bench.race(spied := Contender(f"py-spy, {job.name}", [*spy, *job.command], None, once=True, may_fail=True))
        return sum(int(line.split()[-1]) for line in samples.read_text().splitlines()) / rate, spied.seconds

    start = held_and_wall(gpt2_job(bench.inputs.one_line(), workers=1))
    for work, folder in (("documents", bench.inputs.gigabyte()), ("short lines", bench.inputs.lines)):
        held, wall = (a - b for a, b in zip(held_and_wall(gpt2_job(folder, workers=1)), start, strict=True))
        yield (
            f"GIL held, GPT-2, {work}",
            f"{held:.1f} s",
            f"of {wall:.1f} s after start-up, one worker",
            f"{held / wall:.0%}",
        )


ROWS = {
    row.__name__: row
    for row in (
        gigatoken,
        datatrove,
        plain_beam,
        bert,
        chat,
        sentencepiece,
        elmo,
        tfds,
        workers,
        memory,
        compression,
        one_gzip,
        reruns,
        gil,
    )
}
