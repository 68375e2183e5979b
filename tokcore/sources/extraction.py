"""Has pages extracted by helper processes, so that one which breaks or stalls its extractor costs that page alone.

The helpers run `html.py`. They hold no GIL of ours, and several can work on the pages of one file.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from tokcore.core.errors import TokcoreError, UsageError, printable
from tokcore.sources import html
from tokcore.sources.html import EXTRACTORS, Answer, Page

Label = TypeVar("Label")

USUAL_EXTRACTOR = "resiliparse"
_MOST_HELPERS_A_FILE = 16  # One thread cannot unpack pages for more.
_PIPE_BYTES = 1 << 20  # With the usual 64 KiB, the two processes would wake each other for every half page.
# These are no page's fault. The first is also what a machine sends when it is out of memory.
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")


def name_in(extractor: str) -> str:
    """`extractor` is a name, with or without the versions that `with_versions` adds."""
    return extractor.partition(" ")[0]


@cache
def with_versions(extractor: str) -> str:
    """As a dataset records it, such as "resiliparse 2.1.0". Refuses one that is not installed at the versions given."""
    from importlib import metadata

    if not (chosen := EXTRACTORS.get(name_in(extractor))):
        raise UsageError(f"--extractor cannot be {extractor!r}: give one of {', '.join(EXTRACTORS)}.")
    try:
        installed = ", ".join(f"{package} {metadata.version(package)}" for package in chosen.packages)
    except metadata.PackageNotFoundError as error:
        raise UsageError(
            f"The extra {chosen.extra} is missing, and a WARC needs it ({error.name} is not installed). "
            f"Install it with `pip install '.[{chosen.extra}]'` in tokcore's checkout."
        ) from None
    if extractor not in (name_in(extractor), installed):
        raise UsageError(f"The text is to come from {extractor}, but this machine has {installed}. Install the former.")
    return installed


def extras_of(extractor: str | None) -> list[str]:
    """Those of tokcore's that a worker needs for it."""
    return [EXTRACTORS[name_in(extractor)].extra] if extractor else []


class _Helper:
    """One process, which one thread uses at a time. It ends when its input does, so it never outlives this one."""

    def __init__(self, name: str) -> None:
        self._name, self._pages = name, list[Page]()
        self._process: Any = None

    def submit(self, pages: Sequence[Page]) -> None:
        self._pages = list(pages)
        if not self._process:
            self._start()
        with contextlib.suppress(BrokenPipeError):  # `answers` finds out why.
            html.send(self._process.stdin, self._pages)

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", html.__name__, self._name, str(EXTRACTORS[self._name].cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"},
            start_new_session=True,  # Ctrl-C is for the job.
        )
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # A user's pipes have a limit in all.
                for pipe in (self._process.stdin, self._process.stdout):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if fault := self._next_message(at_end="it ended at once"):
            self.close()
            raise TokcoreError(f"Cannot start {self._name} ({printable(fault)}). Install its extra again.")

    def _next_message(self, at_end: str | None = None) -> Any:
        """Gives `at_end` once the process has ended."""
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return at_end

    def answers(self) -> list[Answer]:
        """For the pages that were submitted last. A page is blamed for a crash only if a new process has it too."""
        pages, found, suspect = self._pages, list[Answer](), None
        while len(found) < len(pages):
            if answer := self._next_message():
                found.append(answer)
                continue
            code = self._process.wait()
            self.close()
            ending = next((each.name for each in signal.Signals if each == -code), f"status {code}")
            if ending == "SIGVTALRM":
                found.append(("extractor_stalled", f"it took over {EXTRACTORS[self._name].cpu_seconds} CPU seconds"))
            elif suspect != len(found):
                suspect = len(found)
            elif ending not in _FROM_OUTSIDE:
                found.append(("extractor_failed", f"the extractor ended with {ending}"))
            else:
                raise TokcoreError(
                    f"The process that runs {self._name} was ended twice ({ending}). If memory ran out, use fewer "
                    "--workers. Run again to go on."
                )
            self.submit(pages[len(found) :])
        self._pages = []
        return found

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:  # This closes its pipes, and waits for it.
                pass


_idle: defaultdict[str, list[_Helper]] = defaultdict(list)  # They stay for the next file, since starting takes time.


@atexit.register
def close_helpers() -> None:
    while _idle:
        for helper in _idle.popitem()[1]:
            helper.close()


os.register_at_fork(after_in_child=_idle.clear)


def extracted(
    batches: Iterable[tuple[Label, Sequence[Page]]], extractor: str, cores: int
) -> Iterator[tuple[Label, list[Answer]]]:
    """The answers for each batch, in order. Up to `cores` helpers work on later batches while the caller uses one."""
    name, busy = name_in(with_versions(extractor)), deque[tuple[Label, _Helper]]()
    try:
        for label, pages in batches:
            # The helper that has finished gets its next pages before the caller gets its answers.
            done = [_collected(busy, name)] if len(busy) >= min(cores, _MOST_HELPERS_A_FILE) else []
            try:
                busy.append((label, _idle[name].pop()))
            except IndexError:
                busy.append((label, _Helper(name)))
            busy[-1][1].submit(pages)
            yield from done
        while busy:
            yield _collected(busy, name)
    finally:
        for _, helper in busy:
            helper.close()


def _collected(busy: deque[tuple[Label, _Helper]], name: str) -> tuple[Label, list[Answer]]:
    answers = busy[0][1].answers()
    label, helper = busy.popleft()
    _idle[name].append(helper)
    return label, answers
