"""Results on stdout."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from tokcore.errors import plural, printable

if TYPE_CHECKING:
    from tokcore.manifest import Manifest
    from tokcore.shards.folder import Folder

Row = tuple[str, str]
_MOST_CLASSES = 12


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "bytes" or count >= 99.95 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def short(path: str) -> str:
    """Relative to the current folder, if it is below that."""
    return path.removeprefix(os.getcwd() + os.sep)


def print_json(result: Mapping[str, Any]) -> None:
    # ASCII only, so that users' text cannot act on a terminal.
    print(json.dumps(msgspec.to_builtins(result)))


def print_rows(title: str, rows: Iterable[Row]) -> None:
    print(printable(title))
    for name, value in rows:
        print(printable(f"  {name:<10} {value}".rstrip()))


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def contents(manifest: "Manifest") -> str:
    counts = manifest.counts
    held = f"{plural(counts.written, 'record')}, {plural(counts.tokens, 'token')}"
    return f"{held} in {plural(len(manifest.shards), 'shard')} ({manifest.format}, {manifest.dtype})"


def ledger_rows(folder: "Folder", manifest: "Manifest") -> list[Row]:
    counts = manifest.counts
    width = len(f"{counts.read:,}")

    def row(name: str, count: int, note: str = "") -> Row:
        return name, f"{count:>{width},}  {note}"

    log = f"; listed in {short(folder.at(manifest.rejected_log.path))}" if manifest.rejected_log else ""
    rows = [
        row("read", counts.read),
        row("written", counts.written),
        row("dropped", counts.total_dropped, _tally(counts.dropped)),
        row("rejected", counts.total_rejected, _tally(counts.rejected) + log),
    ]
    if counts.repaired:
        rows.append(row("repaired", counts.repaired, "had a lone surrogate, now U+FFFD"))
    if manifest.options.get("max_length"):
        rows.append(row("truncated", counts.truncated, f"were longer than {manifest.options['max_length']:,} tokens"))
    if counts.padding:
        rows.append(("padding", f"{counts.padding:,} tokens, {counts.padding / (counts.padding + counts.tokens):.1%}"))
    if counts.unknown or manifest.options.get("label_field"):
        rows.append(("unknown", f"{plural(counts.unknown, 'token')}, {counts.unknown / max(counts.tokens, 1):.2%}"))
    if counts.classes:
        commonest = dict(sorted(counts.classes.items(), key=lambda each: -each[1])[:_MOST_CLASSES])
        more = len(counts.classes) - len(commonest)
        shown = ", ".join(f"{name}: {count:,}" for name, count in counts.classes.items() if name in commonest)
        rows.append(("classes", shown + (f", and {more:,} more" if more else "")))
    if len(splits := manifest.splits) > 1:
        rows.append(("splits", _tally({name: sum(each.records for each in shards) for name, shards in splits.items()})))
    return rows
