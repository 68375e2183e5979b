"""Progress on stderr: a live bar on a terminal, and an occasional plain line in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tokcore_beam.cli.flags import Call
from tokcore_beam.cli.printing import duration, size
from tokcore_beam.runners.choosing import Progress, Runner, choose_runner

_FIRST_LINE_SECONDS = 5
_LAST_LINE_SECONDS = 300


def runner_for(call: Call, verb: str) -> Runner:
    """The runner that the call asks for, showing progress as the call asks."""
    show = _silence if call.display.quiet else _bar if sys.stderr.isatty() else _lines
    progress: Progress = lambda total: show(verb, total)  # noqa: E731
    return choose_runner(call.running, call.beam_arguments, progress)


@contextlib.contextmanager
def _silence(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    yield lambda done: None


@contextlib.contextmanager
def _bar(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn(), "left")
    with progress.Progress(verb, progress.BarColumn(), *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(verb, total=total)
        yield lambda done: bar.update(task, completed=min(done, total))


@contextlib.contextmanager
def _lines(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    start = time.monotonic()
    due = float(_FIRST_LINE_SECONDS)

    def report(done: int) -> None:
        nonlocal due
        elapsed, done = time.monotonic() - start, min(done, total)
        if elapsed >= due:
            due = elapsed + min(elapsed, _LAST_LINE_SECONDS)
            pace = f", {size(done / elapsed)}/s, {duration((total - done) * elapsed / done)} left" if done else ""
            print(f"{verb}: {size(done)} of {size(total)}{pace}", file=sys.stderr, flush=True)

    yield report
