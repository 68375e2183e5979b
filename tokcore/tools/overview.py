"""`tokcore inspect`: an overview of a dataset's counts and inputs, or one of its records."""

import os
from collections.abc import Iterator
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
from tokcore.dataset.versions import Version, open_version
from tokcore.run.erasure import Stain, cure_for, require_unstained
from tokcore.tools.distributions import Fields, fields_of
from tokcore.tools.dropped import Drops, drops_of
from tokcore.tools.inspection import Lengths, Split, changed_note, input_tables, input_totals, largest, uncounted_note
from tokcore.tools.ledger import contents, histogram_rows, ledger_rows, tokenizer_row
from tokcore.tools.options import InspectRequest
from tokcore.tools.report import write_report

_MOST_INPUTS, _FILES_IN_JSON = 8, 1000
_SAMPLE_CHARS, _SAMPLE_IDS, _SAMPLE_ORIGINS, _SAMPLE_PARTS = 200, 16, 3, 6  # Of a record that nobody has asked for.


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
    """The records in `Drops` are read only as they are gone through."""
    folder, manifest, number = version = open_version(request.dataset)
    if request.dropped is not None:
        return drops_of(version, request.dropped or None, request.limit or None)
    manifest.require_split(request.split, request.dataset)
    split, is_overview = Split(version, request.split), request.record is None
    if split.stain and not is_overview:
        require_unstained(version, "Its records are not shown")
    record = None if is_overview and (split.stain or not split.records) else split.describe(request.record or 0)
    fields = fields_of(split, request.near) if (is_overview or request.html) and not split.stain else Fields()
    if page := request.html and storage.absolute(request.html):
        write_report(page, split, fields)
    found = Inspection(
        **{key: getattr(manifest, key) for key in ("format_version", "format", "dtype", "width", "options", "unit")},
        tokenizer=_about_tokenizer(manifest),
        version=number,
        counts=manifest.counts,
        splits={name: size_of(shards) for name, shards in manifest.splits.items()},
        by_input=input_totals(manifest),
        inputs=list(manifest.inputs) if request.inputs or len(manifest.inputs) <= _FILES_IN_JSON else UNSET,
        export=manifest.export or UNSET,
        verdicts=(is_overview and verdicts_in(folder, manifest)) or UNSET,
        html=page or UNSET,
        split=split.name,
        lengths=split.lengths.summary() if is_overview and split.records else None,
        fields=fields,
        record=record,
    )
    # Not with the split itself, so that a result does not keep the tokenizer loaded.
    lengths = split.lengths if found.lengths else None
    return found.summarised_by(partial(_paragraphs, found, request, version, lengths, split.stain))


def _about_tokenizer(manifest: Manifest) -> dict[str, Any] | None:
    if (tokenizer := manifest.tokenizer) is None:
        return None
    engine = {"engine": tokenizer.spec.engine, "engine_version": tokenizer.spec.engine_version}
    return {"name": tokenizer.spec.name, **engine, "vocab_size": tokenizer.vocab_size}


def _paragraphs(
    found: Inspection, request: InspectRequest, version: Version, lengths: Lengths | None, stain: Stain | None
) -> Iterator[Paragraph]:
    folder, manifest, number = version
    if request.record is None:
        rows = [tokenizer_row(manifest), *ledger_rows(folder, manifest), *_input_rows(manifest, request.inputs)]
        rows.append(("version", str(number)))
        if stain:
            rows.append(("note", f"no record is shown, as it {stain}. {cure_for(version, stain)}"))
        if lengths:
            rows.append(("lengths", ", ".join(f"{name} {value:,}" for name, value in lengths.summary().items())))
            rows += histogram_rows(lengths)
        yield Paragraph(f"{short(folder.root)}: {contents(manifest)}", rows)
        yield from found.fields.paragraphs(found.split)
    if record := found.record:
        whole = request.record is not None
        rows = [*_origin_rows(record, whole), *_text_rows(record, whole), *_value_rows(record, whole)]
        yield Paragraph(f"Record {record['number']} of {found.split}", rows)
    if found.html:
        yield Paragraph(f"Wrote {short(found.html)}")


def _input_rows(manifest: Manifest, every_file: bool) -> Iterator[Row]:
    for noun, counted in input_tables(manifest).items():
        shown = largest(counted, len(counted) if every_file else _MOST_INPUTS)
        for number, each in enumerate(shown):
            figures = plural(each.records or 0, "record"), plural(each.tokens or 0, manifest.unit)
            share = (each.tokens or 0) / max(manifest.counts.tokens, 1)
            yield "" if number else f"{noun}s", *figures, f"{share:6.1%}", short(each.path)
        if smaller := sum(each.tokens is not None for each in counted) - len(shown):
            yield "", f"and {smaller:,} more, none larger; --inputs lists them"
    if note := uncounted_note(manifest):
        yield "note", note


def _origin_rows(record: dict[str, Any], whole: bool) -> Iterator[Row]:
    origins = record.get("origins") or ([record] if record["source"] else [])
    shown = origins if whole else origins[:_SAMPLE_ORIGINS]
    yield from (("source", f"{short(each['source'])}, line {each['line']}") for each in shown)
    if more := len(origins) - len(shown):
        yield "", f"and {more:,} more"
    yield from (("note", changed_note(path)) for path in record["changed_sources"][: None if whole else 1])


def _text_rows(record: dict[str, Any], whole: bool) -> Iterator[Row]:
    """Each part has a line of its own, so that no text can pass itself off as trained or not."""
    texts = [(name, record[name]) for name in ("text", "target", "tags") if name in record]
    if (parts := record.get("parts")) is not None:
        texts = [(each.get("name", "trained" if each["trained"] else "no loss"), each["text"]) for each in parts]
    shown = texts if whole else texts[:_SAMPLE_PARTS]
    for name, text in shown:
        bare = text.rstrip(" ")
        text = bare + "\\x20" * (len(text) - len(bare))  # A terminal would not show that it ends in spaces.
        yield name, text if whole or len(text) <= _SAMPLE_CHARS else text[:_SAMPLE_CHARS] + " ..."
    if more := len(texts) - len(shown):
        yield "", f"and {plural(more, 'more part')}"


def _value_rows(record: dict[str, Any], whole: bool) -> Iterator[Row]:
    if (ids := record.get("input_ids")) is None:
        yield "length", plural(record["length"], "byte")
    else:
        few = 1 if ids and isinstance(ids[0], list) else _SAMPLE_IDS  # Each of ELMo's tokens is a row of ids.
        shown = ids if whole else ids[:few]
        more = " ..." if len(shown) < len(ids) else ""
        yield "ids", f"{' '.join(map(str, shown))}{more} ({plural(record['length'], 'token')})"
    for name, value in record["fields"].items():
        yield name, str(value) if whole else str(value)[:_SAMPLE_CHARS]
