"""`tokcore inspect`: an overview of a dataset's counts and inputs, or one of its records."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokcore import storage
from tokcore.chat.verdicts import verdicts_in
from tokcore.core.counts import Counts, Verdicts
from tokcore.core.errors import as_tokcore_errors, plural, short
from tokcore.core.options import build
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.manifest import CountedFile, InputTotal, Manifest
from tokcore.dataset.pages import SplitSize, size_of
from tokcore.dataset.versions import open_version
from tokcore.shards.folder import Folder
from tokcore.tools.distributions import Fields, fields_of
from tokcore.tools.dropped import Drops, drops_of
from tokcore.tools.inspection import Counted, Lengths, describe_record, input_totals, largest, uncounted_note
from tokcore.tools.ledger import contents, histogram_rows, ledger_rows, tokenizer_row
from tokcore.tools.options import InspectRequest
from tokcore.tools.report import write_report

_MOST_INPUTS = 8
_SAMPLE_CHARS = 200
_SAMPLE_IDS = 16
_SAMPLE_ORIGINS = 3
_SAMPLE_PARTS = 6
_FILES_IN_JSON = 1000


class Inspection(msgspec.Struct, Summarised, frozen=True, kw_only=True, dict=True):
    format_version: int
    format: str
    dtype: str
    width: int
    options: dict[str, Any]
    tokenizer: dict[str, Any] | None
    unit: str
    version: int
    counts: Counts
    splits: dict[str, SplitSize]
    by_input: list[InputTotal]
    inputs: list[CountedFile] | UnsetType = UNSET  # If there are many, only on request.
    export: dict[str, Any] | UnsetType = UNSET
    verdicts: Verdicts | UnsetType = UNSET
    html: str | UnsetType = UNSET
    split: str
    lengths: dict[str, float] | None
    fields: Fields
    record: dict[str, Any] | None


@as_tokcore_errors()
def inspect(dataset: str | os.PathLike[str], **options: Any) -> Inspection | Drops:
    """What `tokcore inspect` shows. `options` are its flags, and `dropped=True` lists the drops of every reason.

    >>> inspect("out", record=0).record["text"]
    'Hello world<|endoftext|>'
    """
    if isinstance(dropped := options.get("dropped"), bool):
        options["dropped"] = "" if dropped else None
    found = carry_out(build(InspectRequest, {"dataset": dataset, **options}))
    return msgspec.structs.replace(found, dropped=list(found.dropped)) if isinstance(found, Drops) else found


def carry_out(request: InspectRequest) -> Inspection | Drops:
    folder, manifest, version = open_version(request.dataset)
    if request.dropped is not None:
        return drops_of(folder, manifest, request.dropped or None, request.limit or None)
    splits, split = manifest.splits, request.split
    manifest.require_split(split, request.dataset)
    whole = request.record is not None
    record = describe_record(folder, manifest, split, request.record or 0) if whole or splits[split] else None
    lengths = Lengths(folder, manifest, () if whole and not request.html else splits[split])
    fields = Fields() if whole and not request.html else fields_of(folder, manifest, split, request.near)
    if page := request.html and storage.absolute(request.html):
        write_report(page, folder, manifest, split, lengths, fields)
    found = Inspection(
        **{key: getattr(manifest, key) for key in ("format_version", "format", "dtype", "width", "options", "unit")},
        tokenizer=_about_tokenizer(manifest),
        version=version,
        counts=manifest.counts,
        splits={name: size_of(shards) for name, shards in splits.items()},
        by_input=input_totals(manifest),
        inputs=list(manifest.inputs) if request.inputs or len(manifest.inputs) <= _FILES_IN_JSON else UNSET,
        export=manifest.export or UNSET,
        verdicts=(not whole and verdicts_in(folder, manifest)) or UNSET,
        html=page or UNSET,
        split=split,
        lengths=(not whole and lengths.summary()) or None,
        fields=fields,
        record=record,
    )
    return found.summarised_by(partial(_paragraphs, found, request, folder, manifest, lengths))


def _paragraphs(
    found: Inspection, request: InspectRequest, folder: Folder, manifest: Manifest, lengths: Lengths
) -> Iterator[Paragraph]:
    if not (whole := request.record is not None):
        rows = [tokenizer_row(manifest), *ledger_rows(folder, manifest), *_input_rows(manifest, request.inputs)]
        rows.append(("version", str(found.version)))
        if found.lengths:
            rows.append(("lengths", ", ".join(f"{name} {value:,}" for name, value in found.lengths.items())))
            rows += histogram_rows(lengths)
        yield Paragraph(f"{short(folder.root)}: {contents(manifest)}", rows)
        yield from found.fields.paragraphs(found.split)
    if found.record:
        yield Paragraph(f"Record {found.record['number']} of {found.split}", _record_rows(found.record, whole))
    if found.html:
        yield Paragraph(f"Wrote {short(found.html)}")


def _about_tokenizer(manifest: Manifest) -> dict[str, Any] | None:
    if (tokenizer := manifest.tokenizer) is None:
        return None
    engine = {"engine": tokenizer.spec.engine, "engine_version": tokenizer.spec.engine_version}
    return {"name": tokenizer.spec.name, **engine, "vocab_size": tokenizer.vocab_size}


def _input_rows(manifest: Manifest, every_file: bool) -> list[Row]:
    totals, files = input_totals(manifest), manifest.inputs
    rows = _figure_rows("input", totals, manifest, every_file) if 1 < len(totals) < len(files) else []
    rows += _figure_rows("file", files, manifest, every_file)
    if note := uncounted_note(manifest):
        rows.append(("note", note))
    return rows


def _figure_rows(noun: str, counted: Sequence[Counted], manifest: Manifest, everything: bool) -> list[Row]:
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
