"""What `tokcore inspect` prints of a dataset's inputs, and of the records that were dropped from them."""

import json
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tokcore.core.errors import plural
from tokcore.dataset.manifest import Manifest
from tokcore.shards.folder import Folder
from tokcore.tools.dropped import Drop, find_drops, find_unlisted, require_reason
from tokcore.tools.inspection import Counted, input_totals, largest, uncounted_note
from tokcore_beam.cli.terminal import Row, print_rows, quoted, short, tally

_MOST_INPUTS = 8


def input_rows(manifest: Manifest, every_file: bool) -> list[Row]:
    totals, files, tokens = input_totals(manifest), manifest.inputs, manifest.counts.tokens
    rows = _figure_rows("input", totals, tokens, every_file) if 1 < len(totals) < len(files) else []
    rows += _figure_rows("file", files, tokens, every_file)
    return rows + [("note", note) for note in [uncounted_note(manifest)] if note]


def _figure_rows(noun: str, counted: Sequence[Counted], total: int, everything: bool) -> list[Row]:
    shown = largest(counted, len(counted) if everything else _MOST_INPUTS)
    cells = [(plural(each.records or 0, "record"), plural(each.tokens or 0, "token")) for each in shown]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        f"{records:>{widths[0]}}  {tokens:>{widths[1]}}  {(each.tokens or 0) / max(total, 1):>6.1%}  {short(each.path)}"
        for each, (records, tokens) in zip(shown, cells, strict=True)
    ]
    if smaller := sum(each.tokens is not None for each in counted) - len(shown):
        lines.append(f"and {smaller:,} more, none larger; --inputs lists them")
    return [("" if number else f"{noun}s", line) for number, line in enumerate(lines)]


def print_dropped(folder: Folder, manifest: Manifest, reason: str | None, limit: int | None, as_json: bool) -> None:
    if reason is not None:
        require_reason(manifest, reason)
    counts = {name: count for name, count in manifest.counts.dropped.items() if reason in (None, name)}
    drops, unlisted = find_drops(folder, manifest, reason, limit), find_unlisted(folder, manifest)
    if as_json:
        _print_json({"counts": manifest.counts, "reason": reason, "limit": limit, "unlisted": unlisted}, drops)
        return
    lost = f"{sum(counts.values()):,} of {plural(manifest.counts.read, 'record')}"
    title = f"{short(folder.root)} dropped " + (f"{lost}: {tally(counts)}" if counts else "nothing")
    notes = [("note", unlisted.note)] if unlisted else []
    if limit and manifest.drop_lists and any(count > limit for count in counts.values()):
        notes.append(("note", f"these are the first {limit:,} of each reason; --limit 0 lists all"))
    print_rows(title, notes)
    for drop in drops:
        place = f"{short(drop.source)}, line {drop.line}: " if drop.source else ""
        print_rows(place + drop.reason, _drop_rows(drop))


def _drop_rows(drop: Drop) -> Iterator[Row]:
    yield ("no text", drop.note or "") if drop.text is None else ("text", quoted(drop.text))
    if drop.evidence:
        yield "evidence", drop.evidence


def _print_json(head: dict[str, object], drops: Iterable[Drop]) -> None:
    """One object, a drop at a time, since there may be more of them than memory holds."""
    print(json.dumps(msgspec.to_builtins(head)).removesuffix("}") + ', "dropped": [', end="")
    try:
        for number, drop in enumerate(drops):
            print(", " * bool(number) + json.dumps(msgspec.to_builtins(drop)), end="")
        print("]}", end="")
    finally:
        print()  # An error's own object then has a line to itself.
