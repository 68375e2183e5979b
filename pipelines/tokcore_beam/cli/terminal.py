"""What a command shows: results on stdout, and progress on stderr.

Whatever is printed goes through `printable`, so that users' text cannot act on a terminal. Results are never wrapped,
cut or coloured, because scripts read them and people copy commands out of them.
"""

import contextlib
import io
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Literal

import msgspec

from tokcore.core.errors import duration, printable, size
from tokcore.core.summary import BAR, Paragraph, Row, Summarised
from tokcore_beam.jobs.call import Call
from tokcore_beam.runners.base import Progress, no_progress

_LABEL_CELLS = 10
_UNLIMITED = 1 << 30
_FIRST_LINE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300


class Outcome(dict[str, Any], Summarised):
    """The result of a command that has no class for it in Python: a title, its rows, and the keys of its JSON."""

    def __init__(self, title: str, *rows: Row, **keys: Any) -> None:
        super().__init__(keys)
        self.summarised_by(lambda: [Paragraph(title, rows)])


def show(result: Summarised, call: Call, even_if_quiet: bool = False) -> None:
    print_warnings(getattr(result, "warnings", ()))
    if call.display.json:
        print_json(result)
    elif even_if_quiet or not call.display.quiet:
        for paragraph in result.paragraphs():
            print_rows(*paragraph)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"tokcore: {printable(warning)}", file=sys.stderr)


def print_json(result: object) -> None:
    # ASCII only, so that users' text cannot act on a terminal.
    print(json.dumps(msgspec.to_builtins(result)))


def print_rows(title: str, rows: Iterable[Row] = ()) -> None:
    """Aligns the labels, and the figures of all the rows that have equally many. Each text follows as it is."""
    rows = [tuple(map(printable, row)) for row in rows]
    labels = _aligned(tuple(row[:1] for row in rows), "left", _LABEL_CELLS)
    figures = {
        count: iter(_aligned(tuple(row[1:-1] for row in rows if len(row) == count), "right"))
        for count in set(map(len, rows)) - {2}
    }
    has_bars = "utf" in (sys.stdout.encoding or "").lower()
    print(printable(title))
    for label, row in zip(labels, rows, strict=True):
        text = f"{next(figures[len(row)])}  {row[-1]}" if len(row) in figures else row[-1]
        print(f"  {label} {text if has_bars else text.replace(BAR, '#')}".rstrip())


@lru_cache(maxsize=16)  # A list of drops has the same labels a million times.
def _aligned(rows: Sequence[Row], justify: Literal["left", "right"], min_width: int = 0) -> list[str]:
    """The cells in columns, as a line for each row."""
    if not rows:
        return []
    # Imported here, so that --help, --json and --quiet do not wait for it.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table.grid(*(Column(justify=justify, min_width=min_width, no_wrap=True) for _ in rows[0]), padding=(0, 2))
    # In a Text, rich looks for no markup and no emoji codes. One for each column is far faster than one a cell.
    table.add_row(*(Text("\n".join(column)) for column in zip(*rows, strict=True)))
    console = Console(file=io.StringIO(), width=_UNLIMITED, force_terminal=False)
    return ["".join(part.text for part in line) for line in console.render_lines(table, pad=False)]


# Progress: a live bar on a terminal, and an occasional plain line in a log.


def progress_for(call: Call, verb: str) -> Progress:
    return no_progress if call.display.quiet else partial(_bar if sys.stderr.isatty() else _lines, verb)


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
            due = elapsed + min(elapsed, _LONGEST_PAUSE_SECONDS)
            pace = f", {size(done / elapsed)}/s, {duration((total - done) * elapsed / done)} left" if done else ""
            print(f"{verb}: {size(done)} of {size(total)}{pace}", file=sys.stderr, flush=True)

    yield report
