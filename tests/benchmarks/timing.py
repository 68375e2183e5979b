"""Times whole processes side by side."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent
OUT = "{out}"


@dataclass
class Contender:
    name: str
    command: list  # OUT stands for a fresh folder.
    ids: str | None = "train/*.bin"  # The files in that folder that hold the ids.
    dtype: str = "int32"
    once: bool = False  # Too slow to repeat.
    may_fail: bool = False  # py-spy can exit with an error when its program ends between two samples.
    walls: list = field(default_factory=list)
    cpus: list = field(default_factory=list)
    memories: list = field(default_factory=list)
    tokens: str = ""
    printed: list = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.walls)

    @property
    def cpu(self):
        """The seconds of all its processes."""
        return statistics.median(self.cpus)

    @property
    def megabytes(self):
        """The peak resident memory of its largest process."""
        return statistics.median(self.memories)


def race(scratch, repeats, *contenders):
    """Runs them in turn, so that a slow spell of the machine hits all alike."""
    for attempt in range(repeats):
        for each in contenders:
            if len(each.walls) < (1 if each.once else repeats):
                out = scratch / "out"
                shutil.rmtree(out, ignore_errors=True)
                run_once(each, out)
                if each.ids and not attempt:
                    command = [sys.executable, HERE / "digest.py", out / each.ids, each.dtype]
                    each.tokens = subprocess.check_output(command, text=True)
                shutil.rmtree(out, ignore_errors=True)


def run_once(contender, out):
    command = [str(out) if part == OUT else str(part) for part in contender.command]
    log = out.with_name("log.txt")
    os.sync()  # Or this one would pay for the writes of the last.
    with log.open("w") as file:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        contender.walls.append(time.perf_counter() - start)
    contender.printed.append(log.read_text())
    if status and not (contender.may_fail and "Wrote " in contender.printed[-1]):
        sys.exit(f"{contender.name} failed:\n{contender.printed[-1][-3000:]}")
    contender.cpus.append(usage.ru_utime + usage.ru_stime)
    contender.memories.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)
    figures = f"{contender.walls[-1]:.2f} s, {contender.cpus[-1]:.2f} CPU s, {contender.memories[-1]:,.0f} MB"
    print(f"  {contender.name}: {figures}", file=sys.stderr)


def require_same_tokens(first, *others):
    for other in others:
        if other.tokens != first.tokens or first.tokens.startswith("0 "):
            sys.exit(f"The tokens differ: {first.name} has {first.tokens.strip()}, {other.name} {other.tokens.strip()}")
