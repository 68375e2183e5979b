"""`tokcore inspect`, which shows a dataset's counts and inputs, one of its records, or the records that it dropped."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from tokcore.core.errors import UsageError, plural
from tokcore.core.options import Count, Name, Options, option
from tokcore.tools.options import Thresholds
from tokcore_beam.cli.fields import print_fields
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import (
    Row,
    contents,
    histogram_rows,
    ledger_rows,
    print_json,
    print_rows,
    quoted,
    short,
    tally,
    tokenizer_row,
)
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.dataset.manifest import Manifest
    from tokcore.shards.folder import Folder
    from tokcore.tools.dropped import Drop
    from tokcore.tools.inspection import Counted

_MOST_INPUTS = 8
_SAMPLE_CHARS = 200
_SAMPLE_IDS = 16
_SAMPLE_ORIGINS = 3
_SAMPLE_PARTS = 6
_FILES_IN_JSON = 1000


class InspectOptions(Options, frozen=True, kw_only=True):
    """Inspecting"""

    dataset: Annotated[Name, option("the dataset's folder or URL", "DIR")]
    split: Annotated[Name, option("the split to take lengths and records from", "NAME")] = "train"
    record: Annotated[Annotated[int, Meta(ge=0)] | None, option("show only this record, whole; from 0", "N")] = None
    html: Annotated[Name | None, option("also write a report as one self-contained page", "FILE")] = None
    dropped: Annotated[str | None, option("list the dropped records, or those with this reason", "[REASON]")] = None
    limit: Annotated[Count, option("with --dropped: how many to list of each reason; 0 for all", "N")] = 10
    inputs: Annotated[bool, option("list the records and tokens of every input file")] = False
    near: Thresholds = ()

    def __post_init__(self) -> None:
        views = {"--record": self.record is not None, "--dropped": self.dropped is not None, "--inputs": self.inputs}
        views["--near"] = bool(self.near) and not self.inputs
        if len(given := [name for name, is_given in views.items() if is_given]) > 1:
            raise UsageError(f"{given[0]} and {given[1]} do not go together. Leave one of them out.")
        if self.html and self.dropped is not None:
            raise UsageError("--html and --dropped do not go together. The report has a few drops of each reason.")


def main(call: Call) -> None:
    from tokcore import storage
    from tokcore.chat.verdicts import verdicts_in
    from tokcore.dataset.pages import size_of
    from tokcore.dataset.versions import open_version
    from tokcore.tools.distributions import Fields, fields_of
    from tokcore.tools.inspection import Lengths, describe_record, input_totals

    options: InspectOptions = call.options
    folder, manifest, version = open_version(options.dataset)
    if options.dropped is not None:
        _print_dropped(folder, manifest, options.dropped or None, options.limit or None, call.display.json)
        return
    splits, split = manifest.splits, options.split
    if split not in splits:
        raise UsageError(f"{options.dataset} has no split {split!r}. It has {', '.join(splits)}.")
    whole = options.record is not None
    record = describe_record(folder, manifest, split, options.record or 0) if whole or splits[split] else None
    tallied = Lengths(folder, manifest, () if whole and not options.html else splits[split])
    lengths = {} if whole else tallied.summary()
    fields = Fields() if whole and not options.html else fields_of(folder, manifest, split, options.near)
    page = options.html and storage.absolute(options.html)
    if page:
        from tokcore.tools.report import write_report

        write_report(page, folder, manifest, split, tallied, fields)
    if call.display.json:
        sizes = {name: size_of(shards) for name, shards in splits.items()}
        about = {key: getattr(manifest, key) for key in ("format_version", "format", "dtype", "width", "options")}
        about |= {
            "tokenizer": _about_tokenizer(manifest),
            "unit": manifest.unit,
            "version": version,
            "counts": manifest.counts,
            "splits": sizes,
            "by_input": input_totals(manifest),
            **({"inputs": list(manifest.inputs)} if options.inputs or len(manifest.inputs) <= _FILES_IN_JSON else {}),
        }
        extras = {"export": manifest.export, "verdicts": None if whole else verdicts_in(folder, manifest), "html": page}
        extras = {name: value for name, value in extras.items() if value}
        print_json(about | extras | {"split": split, "lengths": lengths or None, "fields": fields, "record": record})
        return
    if not whole:
        rows = [
            tokenizer_row(manifest),
            *ledger_rows(folder, manifest),
            *_input_rows(manifest, options.inputs),
            ("version", str(version)),
        ]
        if lengths:
            rows.append(("lengths", ", ".join(f"{name} {value:,}" for name, value in lengths.items())))
            rows += histogram_rows(tallied)
        print_rows(f"{short(folder.root)}: {contents(manifest)}", rows)
        print_fields(fields, split)
    if record:
        print_rows(f"Record {record['number']} of {split}", _record_rows(record, whole))
    if page:
        print_rows(f"Wrote {short(page)}")


def _about_tokenizer(manifest: "Manifest") -> dict[str, Any] | None:
    if (tokenizer := manifest.tokenizer) is None:
        return None
    engine = {"engine": tokenizer.spec.engine, "engine_version": tokenizer.spec.engine_version}
    return {"name": tokenizer.spec.name, **engine, "vocab_size": tokenizer.vocab_size}


def _input_rows(manifest: "Manifest", every_file: bool) -> list[Row]:
    from tokcore.tools.inspection import input_totals, uncounted_note

    totals, files = input_totals(manifest), manifest.inputs
    rows = _figure_rows("input", totals, manifest, every_file) if 1 < len(totals) < len(files) else []
    rows += _figure_rows("file", files, manifest, every_file)
    if note := uncounted_note(manifest):
        rows.append(("note", note))
    return rows


def _figure_rows(noun: str, counted: Sequence["Counted"], manifest: "Manifest", everything: bool) -> list[Row]:
    from tokcore.tools.inspection import largest

    shown = largest(counted, len(counted) if everything else _MOST_INPUTS)
    rows: list[Row] = []
    for each in shown:
        records, tokens = each.records or 0, each.tokens or 0
        label, share = "" if rows else f"{noun}s", f"{tokens / max(manifest.counts.tokens, 1):6.1%}"
        rows.append((label, plural(records, "record"), plural(tokens, manifest.unit), share, short(each.path)))
    if smaller := sum(each.tokens is not None for each in counted) - len(shown):
        rows.append(("", f"and {smaller:,} more, none larger; --inputs lists them"))
    return rows


def _record_rows(record: dict[str, Any], whole: bool) -> list[Row]:
    origins = record.get("origins") or ([record] if record["source"] else [])
    named = origins if whole else origins[:_SAMPLE_ORIGINS]
    rows: list[Row] = [("source", f"{short(each['source'])}, line {each['line']}") for each in named]
    if more := len(origins) - len(named):
        rows.append(("", f"and {more:,} more"))
    for path in record["changed_sources"][: None if whole else 1]:
        rows.append(("note", f"{short(path)} has changed or gone since it was read, so that line may be another now"))
    texts = _text_rows(record)
    cut = texts if whole else texts[:_SAMPLE_PARTS]
    rows += [
        (name, text if whole or len(text) <= _SAMPLE_CHARS else text[:_SAMPLE_CHARS] + " ...") for name, text in cut
    ]
    if more := len(texts) - len(cut):
        rows.append(("", f"and {plural(more, 'more part')}"))
    rows.append(_length_row(record, whole))
    return rows + [
        (name, str(value) if whole else str(value)[:_SAMPLE_CHARS]) for name, value in record["fields"].items()
    ]


def _length_row(record: dict[str, Any], whole: bool) -> Row:
    if (ids := record.get("input_ids")) is None:
        return "length", plural(record["length"], "byte")
    most_ids = len(ids) if whole else 1 if ids and isinstance(ids[0], list) else _SAMPLE_IDS
    shown = " ".join(map(str, ids[:most_ids])) + (" ..." if len(ids) > most_ids else "")
    return "ids", f"{shown} ({plural(record['length'], 'token')})"


def _text_rows(record: dict[str, Any]) -> list[Row]:
    """Each part has a line of its own, so that no text can pass itself off as trained or not."""
    if "parts" in record:
        rows = [
            (each.get("name", "trained" if each["trained"] else "no loss"), each["text"]) for each in record["parts"]
        ]
    else:
        rows = [(name, record[name]) for name in ("text", "target", "tags") if name in record]
    # A terminal would not show that a part ends in spaces.
    return [(name, text.rstrip(" ") + "\\x20" * (len(text) - len(text.rstrip(" ")))) for name, text in rows]


def _print_dropped(
    folder: "Folder", manifest: "Manifest", reason: str | None, limit: int | None, as_json: bool
) -> None:
    from tokcore.tools.dropped import find_drops, find_unlisted, require_reason

    if reason is not None:
        require_reason(manifest, reason)
    counts = {name: count for name, count in manifest.counts.dropped.items() if reason in (None, name)}
    drops, unlisted = find_drops(folder, manifest, reason, limit), find_unlisted(folder, manifest)
    if as_json:
        _print_drops_as_json({"counts": manifest.counts, "reason": reason, "limit": limit, "unlisted": unlisted}, drops)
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


def _drop_rows(drop: "Drop") -> Iterator[Row]:
    yield ("no text", drop.note or "") if drop.text is None else ("text", quoted(drop.text))
    if drop.evidence:
        yield "evidence", drop.evidence


def _print_drops_as_json(head: dict[str, object], drops: Iterable["Drop"]) -> None:
    """One object, a drop at a time, since there may be more of them than memory holds."""
    print(json.dumps(msgspec.to_builtins(head)).removesuffix("}") + ', "dropped": [', end="")
    try:
        for number, drop in enumerate(drops):
            print((", " if number else "") + json.dumps(msgspec.to_builtins(drop)), end="")
        print("]}", end="")
    finally:
        print()  # An error's own object then has a line to itself.


COMMAND = Command(InspectOptions, main, positional="dataset", runs_a_pipeline=False)
