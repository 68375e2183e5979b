"""What a command shows: results on stdout, and progress on stderr.

Whatever is printed goes through `printable`, so that users' text cannot act on a terminal. Results are never wrapped,
cut or coloured, because scripts read them and people copy commands out of them.
"""

import contextlib
import io
import json
import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from tokcore.core.errors import plural, printable, size
from tokcore_beam.jobs.call import Call
from tokcore_beam.runners.base import no_progress

if TYPE_CHECKING:
    from tokcore.dataset.manifest import Manifest, Settings
    from tokcore.shards.folder import Folder
    from tokcore.tools.inspection import Lengths
    from tokcore_beam.jobs.lifecycle import Job, Result

Row = tuple[str, ...]  # A label, any number of figures, and a text.

_LABEL_CELLS = 10
_UNLIMITED = 1 << 30
_MOST_CLASSES, _MOST_NAMES = 12, 200
_BINS, _BAR_CELLS = 6, 24
_SUMMARY_SHARDS = 16
_QUOTED_CHARS = 200
_FIRST_LINE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300


# Wording.


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def short(path: str) -> str:
    """Relative to the current folder, if it is below that."""
    return path.removeprefix(os.getcwd() + os.sep)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def quoted(text: str) -> str:
    """The start of a user's text. The quotes show where it has only spaces, or nothing."""
    return f'"{text[:_QUOTED_CHARS]}"' + (f" ... ({len(text):,} characters)" if len(text) > _QUOTED_CHARS else "")


# Printing.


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
    print(printable(title))
    for label, row in zip(labels, rows, strict=True):
        text = f"{next(figures[len(row)])}  {row[-1]}" if len(row) in figures else row[-1]
        print(f"  {label} {text}".rstrip())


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


# The rows that describe a dataset.


def contents(manifest: "Manifest") -> str:
    counts = manifest.counts
    held = f"{plural(counts.written, 'record')}, {plural(counts.tokens, manifest.unit)}"
    shards = plural(len(manifest.shards), "shard")
    if manifest.tokenizer is None:
        return f"{held} of text in {shards} ({manifest.format})"
    return f"{held} in {shards} ({manifest.format}, {manifest.dtype})"


def tokenizer_row(manifest: "Manifest") -> Row:
    if manifest.tokenizer is None:
        return "tokenizer", "none; to tokenize the text, give this dataset to tokcore run as --input"
    spec = manifest.tokenizer.spec
    engine = "built in" if spec.engine == "tokcore" else f"{spec.engine} {spec.engine_version}"
    return "tokenizer", f"{short(spec.name)}, {manifest.tokenizer.vocab_size:,} ids ({engine})"


def ledger_rows(folder: "Folder", manifest: "Manifest") -> list[Row]:
    """What became of the records that were read."""
    from tokcore.dataset.pages import size_of

    def row(name: str, count: int, note: str = "") -> Row:
        return name, f"{count:,}", note

    counts, parts = manifest.counts, manifest.schema.parts if manifest.schema else ()
    log = f"; listed in {short(folder.locate(manifest.rejected_log.path))}" if manifest.rejected_log else ""
    rows = [
        row("read", counts.read, "with each further epoch's copies" if _repeats(manifest) else ""),
        row("written", counts.written),
        row("dropped", counts.total_dropped, tally(counts.dropped)),
        row("rejected", counts.total_rejected, tally(counts.rejected) + log),
    ]
    if counts.changed:
        rows.append(("changed", f"texts, by step: {tally(counts.changed)}"))
    if counts.repaired:
        rows.append(row("repaired", counts.repaired, "had a lone surrogate, now U+FFFD"))
    if manifest.export:
        rows += _export_rows(manifest, manifest.export)
        if counts.truncated:
            rows.append(row("truncated", counts.truncated, "were cut after their last answer that fits in a row"))
    elif not parts and (limits := _limits(manifest.settings)):
        rows.append(row("truncated", counts.truncated, limits))
    if counts.left_out:
        by = "the tokenizer" if "words" in counts.left_out else "the chat template"
        rows.append(("left out", f"by {by}: {tally(counts.left_out)}"))
    if counts.trained is not None:
        share = (
            "of the targets"
            if manifest.settings.target_field
            else f"{counts.trained / max(counts.tokens, 1):.1%} of all"
        )
        rows.append(("trained", f"{plural(counts.trained, 'token')}, {share}"))
    if counts.padding:
        rows.append(("padding", f"{counts.padding:,} tokens, {counts.padding / (counts.padding + counts.tokens):.1%}"))
    if counts.unknown or (manifest.tokenizer and manifest.settings.label_field and not manifest.export):
        rows.append(("unknown", f"{plural(counts.unknown, 'token')}, {counts.unknown / max(counts.tokens, 1):.2%}"))
    if counts.classes:
        commonest = dict(sorted(counts.classes.items(), key=lambda each: -each[1])[:_MOST_CLASSES])
        more = len(counts.classes) - len(commonest)
        shown = ", ".join(
            f"{manifest.class_name(name)}: {count:,}" for name, count in counts.classes.items() if name in commonest
        )
        rows.append(("classes", shown + (f", and {more:,} more" if more else "")))
    rows += _label_advice(manifest) + _verdict_rows(folder, manifest, parts)
    if len(splits := manifest.splits) > 1:
        sizes = {name: size_of(shards).records for name, shards in splits.items()}
        rows.append(("splits", tally(sizes) + (" (rows)" if manifest.packed_to else "")))
        rows += [("note", _why_empty(name, counts.written)) for name, size in sizes.items() if not size]
    return rows


def _verdict_rows(folder: "Folder", manifest: "Manifest", parts: Sequence[str]) -> list[Row]:
    from tokcore.chat.verdicts import verdicts_in

    found, total = verdicts_in(folder, manifest), manifest.counts.written
    if found is None:
        return [("prompts", "alone, with no answers to learn")] if parts else []
    if "chosen" not in parts:
        return [("verdicts", f"{found.contradicted:,} contradict another: the same completion has the other label")]
    longer, shorter = (f"{each / total:.1%}" for each in (found.chosen_is_longer, found.rejected_is_longer))
    rows: list[Row] = [
        ("pairs", f"{found.contradicted:,} contradict another: the same two sides have the opposite verdict"),
        ("", f"the longer side wins in {longer} of the pairs, and the shorter in {shorter}"),
    ]
    if manifest.tokenizer:
        rows.append(("note", "for a reward model, put prompt_ids before chosen_ids and before rejected_ids"))
    return rows


def _limits(settings: "Settings") -> str:
    text, target = settings.max_length, settings.max_target_length
    if not settings.target_field or not (text or target):
        return f"were longer than {text:,} tokens" if text else ""
    return "had " + (f"a text over {text:,} tokens or " if text else "") + f"a target over {target or text:,} tokens"


def _label_advice(manifest: "Manifest") -> list[Row]:
    if manifest.settings.field_types.get("label") != "string" or not manifest.settings.label_field:
        return []
    names = list(manifest.counts.classes or ())
    is_pastable = names and len(names) <= _MOST_NAMES and all(each.isprintable() and "," not in each for each in names)
    flag = f"--label-names {shlex.quote(','.join(names))}" if is_pastable else "--label-names with the classes"
    return [("note", f"trainers take classes as numbers; to number them, add this to tokcore run: {flag} --overwrite")]


def _repeats(manifest: "Manifest") -> bool:
    export = manifest.export or {}
    return any(each.get("epochs", 0) > 1 for each in export.get("mix", {}).get("parts") or export.get("sources", ()))


def _why_empty(split: str, records: int) -> str:
    cure = "add records, or cut text files into more with --records"
    if records > 1:
        cure = f"change the shares in --split, or {cure}"
    there = "there is 1" if records == 1 else f"there are {records:,}"
    return f"{split} is empty, since a split takes whole records and {there}: {cure}"


def _export_rows(manifest: "Manifest", export: Mapping[str, Any]) -> list[Row]:
    from tokcore.export.selection import selector_summaries, source_summaries

    options = export["options"]
    rows: list[Row] = [
        ("" if n else "sources", f"{short(path)}: {summary}")
        for n, (path, summary) in enumerate(source_summaries(manifest))
    ]
    for label, lines in groupby(selector_summaries(manifest, short), lambda row: row[0]):
        rows += [("" if n else label, text) for n, (_, text) in enumerate(lines)]
    if options["shuffle"] is not None:
        rows.append(("shuffled", f"with seed {options['shuffle']}"))
    if manifest.packed_to:
        length = ("at most " if options.get("no_pad") else "") + plural(manifest.packed_to, "token")
        rows.append(("rows", f"{export['rows']:,} of {length} ({options['pack_mode']})"))
    if export["left_out"]:
        why = "a packed row has no place for fields" if manifest.packed_to else "not alike in all the sources"
        rows.append(("left out", f"{', '.join(export['left_out'])}: {why}"))
    return rows


def histogram_rows(lengths: "Lengths") -> list[Row]:
    bins = lengths.histogram(_BINS)
    return bar_rows([(each.label, each.records) for each in bins]) if len(bins) > 1 else []


def bar_rows(bars: Sequence[tuple[str, int]]) -> list[Row]:
    cell = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    tallest = max([1, *(count for _, count in bars)])
    labels = _aligned(tuple((printable(label),) for label, _ in bars), "right")
    return [
        ("", f"{label} {cell * math.ceil(_BAR_CELLS * count / tallest)} {count:,}")
        for label, (_, count) in zip(labels, bars, strict=True)
    ]


def summary_length_rows(folder: "Folder", manifest: "Manifest") -> list[Row]:
    """A histogram for a closing summary. It reads only a few shards' lengths, however large the dataset is."""
    from tokcore.tools.inspection import Lengths, spread

    shards = spread(manifest.shards, _SUMMARY_SHARDS)
    rows = histogram_rows(Lengths(folder, manifest, shards))
    among = f", in {len(shards)} of the {len(manifest.shards):,} shards" if len(shards) < len(manifest.shards) else ""
    return [("lengths", f"records by their {manifest.unit}s{among}"), *rows] if rows else []


# Progress: a live bar on a terminal, and an occasional plain line in a log.


def perform(job: "Job[Result]", call: Call, verb: str) -> "Result":
    """Carries the job out, and shows progress as the call asks."""
    from tokcore_beam import api

    progress = no_progress if call.display.quiet else partial(_bar if sys.stderr.isatty() else _lines, verb)
    with contextlib.redirect_stdout(sys.stderr):  # A step's prints must not get into the result.
        return api.perform(job, call, progress)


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
