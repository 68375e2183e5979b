"""`tokcore why`: follows an input record through the datasets that were made from it, up to the one that is asked."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LINE, SOURCE
from tokcore.core.errors import TokcoreError, UsageError, as_tokcore_errors, plural, short, suggestion
from tokcore.core.options import build
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.first_files import first_files, paths_by_name
from tokcore.dataset.manifest import CountedFile, reader_of, schema_of
from tokcore.dataset.versions import Version, open_version
from tokcore.run.erasure import Stains, newer_list
from tokcore.run.receipts import files_written_from, read_log
from tokcore.run.recognition import Stamps
from tokcore.shards.folder import Shard
from tokcore.sources.side_files import line_at
from tokcore.sources.text_datasets import datasets_behind
from tokcore.tools.dropped import (
    REACH,
    ListedRow,
    SourceTexts,
    checked_list,
    drop_rows,
    exported_version,
    find_unlisted,
    read_drops,
)
from tokcore.tools.inspection import batches_in, changed_note, has_changed, numbered
from tokcore.tools.options import WhyRequest

_MOST = 20  # Of the records with one id or on one line, and of the rows that are named.
_ROWS_AT_ONCE = 1 << 16
_LIKE_AN_ID = ("id", r".*[._]id", "uuid", "url")


class Stop(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one dataset did with the record."""

    dataset: str
    version: int | None
    fate: Literal["kept", "dropped", "rejected", "absent", "unknown"]
    split: str | None = None
    records: list[int] = []  # Several if packing has cut it, a mix has repeated it, or its line has several.
    reason: str | None = None
    evidence: str | None = None
    text: str | None = None  # Of a dropped one, unless a step may mask or exclude it.
    note: str | None = None

    def rows(self) -> Iterator[Row]:
        where = short(self.dataset) + (f", version {self.version}" if self.version else "")
        if self.records:
            more = f" and {len(self.records) - _MOST:,} more" if self.records[_MOST:] else ""
            numbers = f"record{'s' if self.records[1:] else ''} {', '.join(map(str, self.records[:_MOST]))}{more}"
            where += f", as {numbers} of {self.split}"
        by = {"kept": "in", "absent": "from", "unknown": "for"}.get(self.fate, "by")
        yield self.fate, f"{by} {where}" + (f", as {self.reason}" if self.reason else "")
        if self.fate == "dropped":
            yield from drop_rows(self.text, self.note, self.evidence)
        else:
            yield from ((label, text) for label, text in (("evidence", self.evidence), ("note", self.note)) if text)


class Trail(msgspec.Struct, frozen=True):
    source: str
    line: int  # On which the record begins.
    fate: str  # That of its last stop. It is "kept" only if the dataset that was asked has it.
    reason: str | None
    stops: list[Stop]  # From the dataset that first read it.
    notes: list[str]


class Trails(msgspec.Struct, Summarised, frozen=True):
    dataset: str
    version: int
    trails: list[Trail]  # Several if several sources read the file, or several records have the id.

    def paragraphs(self) -> Iterator[Paragraph]:
        where = f"version {self.version} of {short(self.dataset)}"
        if not self.trails:
            yield Paragraph(f"No record of {where} has that id, nor any dropped one whose file is unchanged.")
        for each in self.trails:
            rows = [*(row for stop in each.stops for row in stop.rows()), *(("note", note) for note in each.notes)]
            verdict = "is in" if each.fate == "kept" else "is not in"
            yield Paragraph(f"{short(each.source)}, line {each.line} {verdict} {where}", rows)


@as_tokcore_errors()
def why(dataset: str | os.PathLike[str], **options: Any) -> Trails:
    """Where an input record is now, or what dropped it. `options` are `line`, or `id` and perhaps `id_field`.

    >>> why("out", line="posts.jsonl:4").trails[0].reason
    'too_few_words'
    """
    request = build(WhyRequest, {"dataset": dataset, **options})
    folder, manifest, number = version = open_version(request.dataset)
    files = {file.name: file for file in first_files(folder, manifest)}
    if not files:
        raise UsageError(f"{folder.root} was made from a pipeline's own strings, so its records have no origins.")
    if request.line:
        path, _, line = request.line.rpartition(":")
        origins = [(file.name, int(line)) for file in _files_called(path, version, list(files.values()))]
    else:
        field = _id_field(version, request.id_field)
        origins = list(dict.fromkeys(_origins_with(version, field, str(request.id))))
    return Trails(folder.root, number, [_trail(version, files[name], line) for name, line in origins if name in files])


def _files_called(given: str, version: Version, files: list[CountedFile]) -> list[CountedFile]:
    whole = storage.absolute(given)
    places = {whole, storage.link_target(whole) or whole}
    found = [file for file in files if places & {file.path, file.target}]
    found = found or [file for file in files if file.name == given or file.path.endswith(f"/{given}")]
    if len(paths := list(dict.fromkeys(file.path for file in found))) > 1:
        raise UsageError(f"{given} could be {short(paths[0])} or {short(paths[1])}. Give more of its path.")
    if not found:
        hint = suggestion(short(whole), {short(file.path) for file in files}, 0.8)
        raise UsageError(
            f"{given} is none of the {plural(len(files), 'file')} that version {version.number} of "
            f"{short(version.folder.root)} was made from.{hint} tokcore inspect --inputs lists them."
        )
    return found


def _inputs_of(version: Version) -> Iterator[tuple[str, str, Version | None]]:
    """Each dataset that this one was made from: its path, the prefix of its files' names here, and its version.

    The version is None if the dataset cannot be read.
    """
    if not (export := version.manifest.export):
        yield from datasets_behind(version.manifest.inputs)
        return
    for number, each in enumerate(export["sources"]):
        found, is_numbered = None, len(export["sources"]) > 1 and (number or not export.get("unnumbered"))
        with contextlib.suppress(TokcoreError):
            found = exported_version(each["path"], each.get("version"))
        yield each["path"], f"{number}/" if is_numbered else "", found


def _trail(version: Version, file: CountedFile, line: int) -> Trail:
    stops, before = _stops(version, file.name, line)
    notes, is_same = [], not has_changed(file, Stamps(version.folder))
    if not is_same:
        notes.append(changed_note(file.path))
    if all(each.fate == "absent" for each in stops):
        text = line_at(file.path, line) if before and is_same else None
        if text and text.decode(errors="replace").strip() not in ("", version.manifest.options.get("separator")):
            notes.append(f"line {line} is part of the record that begins on line {before}")
            stops, line = _stops(version, file.name, before)[0], before
        else:
            nearest = f"; the last before it begins on line {before}" if before else ""
            notes.append(f"no record begins on that line, which is blank, a header or past the file's end{nearest}")
    held = [each for each in stops if each.fate == "kept" and each.dataset == version.folder.root]
    if held and Stains().withheld(version)(file.name, line):
        notes.append("an exclude list has since named it, or may have; tokcore verify says what to do")
    last = held[-1] if held else stops[-1]
    return Trail(file.path, line, last.fate, last.reason, stops, notes)


def _stops(version: Version, name: str, line: int) -> tuple[list[Stop], int]:
    """Also gives the last line before this one on which a record begins, or else 0."""
    earlier, before = list[Stop](), 0
    for root, prefix, source in _inputs_of(version):
        if not name.startswith(prefix):
            continue
        if source is None:
            earlier.append(Stop(root, None, "unknown", note="that dataset is gone, or cannot be read"))
        elif name.removeprefix(prefix) in paths_by_name(source.folder, source.manifest):
            earlier, before = _stops(source, name.removeprefix(prefix), line)
            break
    search = _LineSearch(version, name, line)
    own = [*search.kept(), *search.dropped(), *search.rejected()]
    if not own and (not earlier or earlier[-1].fate == "kept"):
        if unlisted := find_unlisted(version):
            own = [search.stop("unknown", note=unlisted.note)]
        else:
            own = [search.stop("absent", note="it was made from an older version of that dataset" if earlier else None)]
    return [*earlier, *own], max([before, *search.lines_before])


class _LineSearch:
    """Looks for one line of one file in a dataset's shards, lists and log."""

    def __init__(self, version: Version, name: str, line: int) -> None:
        self._version, self._name, self._line = version, name, line
        self._folder, self._manifest, number = version
        self._files = files_written_from(self._folder, self._manifest, {name})
        self.stop = partial(Stop, self._folder.root, number)
        self.lines_before: list[int] = []  # Earlier lines on which a record begins. The nearest is among them.

    def _may_be_in(self, path: str) -> bool:
        return self._files is None or path in self._files

    def _on_the_line(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        rows = rows.filter(pc.equal(rows["source"], self._name))
        self.lines_before.append(pc.max(rows["line"].filter(pc.less(rows["line"], self._line))).as_py() or 0)
        return rows.filter(pc.equal(rows["line"], self._line))

    def kept(self) -> list[Stop]:
        wanted = (each for each in numbered(self._manifest.shards) if self._may_be_in(each[0].path))
        by_split: dict[str, list[int]] = {}
        for split, records in storage.for_each(self._folder.root, self._records_in, wanted):
            by_split.setdefault(split, []).extend(records)
        return [self.stop("kept", split, records) for split, records in by_split.items() if records]

    def _records_in(self, placed: tuple[Shard, int]) -> tuple[str, list[int]]:
        shard, first = placed
        found = map(self._on_the_line, filter(None, reader_of(self._folder, self._manifest, shard).all_origins()))
        return shard.split, [first + row for each in found for row in np.unique(each["row"]).tolist()]

    def dropped(self) -> Iterator[Stop]:
        if rows := list(islice(self._listed_rows(), _MOST)):
            for drop in read_drops(self._version, rows, REACH):
                yield self.stop("dropped", reason=drop.reason, evidence=drop.evidence, text=drop.text, note=drop.note)

    def _listed_rows(self) -> Iterator[ListedRow]:
        for listed in self._manifest.drop_lists:
            for rows in checked_list(self._folder, listed) if self._may_be_in(listed.file.path) else ():
                yield from ((listed, row) for row in self._on_the_line(rows).to_pylist())

    def rejected(self) -> Iterator[Stop]:
        if not (log := self._manifest.rejected_log):
            return
        path = paths_by_name(self._folder, self._manifest)[self._name]
        for each in read_log(self._folder, log, {}):
            if each.file == path and each.line < self._line:
                self.lines_before.append(each.line)
            elif each.file == path and each.line == self._line:
                detail = None if newer_list(self._folder, self._manifest) else each.detail
                yield self.stop("rejected", reason=each.reason, evidence=detail)


# Ids.


def _kept_fields(version: Version) -> list[str]:
    """Those that can hold an id, here or in a dataset that this one was made from."""
    own = [name for name, kind in schema_of(*version[:2]).field_types.items() if kind in ("string", "int")]
    return [*own, *(name for _, _, source in _inputs_of(version) if source for name in _kept_fields(source))]


def _id_field(version: Version, given: str | None) -> str:
    kept = list(dict.fromkeys(_kept_fields(version)))
    for pattern in [re.escape(given)] if given else _LIKE_AN_ID:
        for name in kept:
            if re.fullmatch(pattern, name, 0 if given else re.IGNORECASE):
                return name
    cure = f"Give --id-field one of {', '.join(kept)}" if kept else "Give --line, or make it again with --keep-field"
    raise UsageError(f"{short(version.folder.root)} keeps no field {given or 'that is called like an id'}. {cure}.")


def _origins_with(version: Version, field: str, value: str) -> list[tuple[str, int]]:
    """A dataset does not keep the ids that it dropped, so as a last resort its input is read again."""
    folder, manifest, _ = version
    found = [
        (prefix + name, line)
        for _, prefix, source in _inputs_of(version)
        for name, line in (_origins_with(source, field, value) if source else ())
    ]
    if found or field not in schema_of(folder, manifest).field_types:
        return found[:_MOST]
    readers = (reader_of(folder, manifest, shard) for shard in manifest.shards)
    batches = (each for reader in readers for each in batches_in(reader, _ROWS_AT_ONCE, (SOURCE, LINE, field)))
    found = list(islice(_having(batches, field, value), _MOST))
    if found or manifest.export or field not in manifest.settings.field_types:
        return found
    return list(islice(_dropped_with(version, field, value), _MOST))


def _dropped_with(version: Version, field: str, value: str) -> Iterator[tuple[str, int]]:
    texts = SourceTexts(version, None)
    for listed in version.manifest.drop_lists:
        names = {name for rows in checked_list(version.folder, listed) for name in rows["source"].unique().to_pylist()}
        found = _having(texts.records_beside(listed, [listed.shard] if listed.shard else names), field, value)
        yield from ((name, line + listed.line_offset) for name, line in found)


def _having(batches: Iterable[pa.RecordBatch], field: str, value: str) -> Iterator[tuple[str, int]]:
    for records in batches:
        found = records.select([SOURCE, LINE]).filter(pc.equal(records[field].cast(pa.string()), value))
        yield from zip(found[SOURCE].to_pylist(), found[LINE].to_pylist(), strict=True)
