"""`tokcore why`: follows an input record through the datasets that were made from it, up to the one that is asked."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LINE, SOURCE
from tokcore.core.errors import TokcoreError, UsageError, as_tokcore_errors, plural, short, suggestion
from tokcore.core.options import build
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.first_files import first_files
from tokcore.dataset.manifest import CountedFile, reader_of, schema_of
from tokcore.dataset.versions import Version, open_version
from tokcore.run.erasure import Stains, newer_list
from tokcore.run.receipts import files_written_from, read_log
from tokcore.run.recognition import Stamps
from tokcore.shards.folder import Shard
from tokcore.sources.side_files import line_at
from tokcore.sources.text_datasets import datasets_behind
from tokcore.tools.dropped import Drop, DropReader, SourceTexts, checked_list, exported_version, find_unlisted
from tokcore.tools.inspection import has_changed
from tokcore.tools.options import WhyRequest

_MOST = 20  # Of the records with one id or on one line, and of the rows that are named.
_REACH = 64 << 20  # Bytes of a file that are read for the sake of a text.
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
            yield from Drop(None, None, "", self.text, self.note, self.evidence).rows()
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
            yield Paragraph(
                f"{short(each.source)}, line {each.line} is {'' if each.fate == 'kept' else 'not '}in {where}", rows
            )


@as_tokcore_errors()
def why(dataset: str | os.PathLike[str], **options: Any) -> Trails:
    """Where an input record is now, or what dropped it. `options` are `line`, or `id` and perhaps `id_field`.

    >>> why("out", line="posts.jsonl:4").trails[0].reason
    'too_few_words'
    """
    return follow(build(WhyRequest, {"dataset": dataset, **options}))


def follow(request: WhyRequest) -> Trails:
    folder, manifest, number = version = open_version(request.dataset)
    files = {file.name: file for file in first_files(folder, manifest)}
    if not files:
        raise UsageError(f"{folder.root} was made from a pipeline's own strings, so its records have no origins.")
    if request.line:
        path, _, line = request.line.rpartition(":")
        origins = [(file.name, int(line)) for file in _files_called(path, version, list(files.values()))]
    else:
        field = _id_field(version, request.id_field)
        origins = list(dict.fromkeys(islice(_origins_with(version, field, str(request.id)), _MOST)))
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


class _Input(NamedTuple):
    """A dataset that another was made from."""

    root: str
    prefix: str  # What the names of its files begin with in the other.
    version: Version | None  # None if it cannot be read.


def _inputs_of(version: Version) -> Iterator[_Input]:
    export = version.manifest.export or {}
    for number, each in enumerate(sources := export.get("sources", [])):
        found, is_numbered = None, sources[1:] and (number or not export.get("unnumbered"))
        with contextlib.suppress(TokcoreError):
            found = exported_version(each["path"], each.get("version"))
        yield _Input(each["path"], f"{number}/" if is_numbered else "", found)
    yield from (_Input(*each) for each in datasets_behind(() if export else version.manifest.inputs))


def _trail(version: Version, file: CountedFile, line: int) -> Trail:
    stops, before = _stops(version, file.name, line)
    notes, is_same = [], not has_changed(file, Stamps(version.folder))
    if not is_same:
        notes.append(f"{short(file.path)} has changed or gone since it was read, so that line may be another now")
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
    folder, manifest, number = version
    earlier, before = list[Stop](), 0
    for root, prefix, source in _inputs_of(version):
        inner = name.removeprefix(prefix)
        if name.startswith(prefix) and source is None:
            earlier.append(Stop(root, None, "unknown", note="that dataset is gone, or cannot be read"))
        elif name.startswith(prefix) and source and any(file.name == inner for file in first_files(*source[:2])):
            earlier, before = _stops(source, inner, line)
            break
    search = _LineSearch(version, name, line)
    own = [*search.kept(), *search.dropped(), *search.rejected()]
    if not own and (not earlier or earlier[-1].fate == "kept"):
        unlisted = find_unlisted(folder, manifest)
        note = unlisted.note if unlisted else "it was made from an older version of that dataset" if earlier else None
        own = [Stop(folder.root, number, "unknown" if unlisted else "absent", note=note)]
    return [*earlier, *own], max(before, search.before)


class _LineSearch:
    """Looks for one line of one file in a dataset's shards, lists and log."""

    def __init__(self, version: Version, name: str, line: int) -> None:
        self._version, self._name, self._line = version, name, line
        self._files = files_written_from(*version[:2], {name})
        self._stop = Stop(version.folder.root, version.number, "kept")
        self._lines_before = [0]

    @property
    def before(self) -> int:
        return max(self._lines_before)

    def _may_be_in(self, path: str) -> bool:
        return self._files is None or path in self._files

    def _on_the_line(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        rows = rows.filter(pc.and_(pc.equal(rows["source"], self._name), pc.less_equal(rows["line"], self._line)))
        is_there = pc.equal(rows["line"], self._line)
        self._lines_before.append(pc.max(rows["line"].filter(pc.invert(is_there))).as_py() or 0)
        return rows.filter(is_there)

    def kept(self) -> Iterator[Stop]:
        folder, manifest, _ = self._version
        firsts, wanted = Counter[str](), []
        for shard in manifest.shards:
            wanted += [(shard, firsts[shard.split])] if self._may_be_in(shard.path) else []
            firsts[shard.split] += shard.records

        def records_in(placed: tuple[Shard, int]) -> tuple[str, list[int]]:
            found = map(self._on_the_line, filter(None, reader_of(folder, manifest, placed[0]).all_origins()))
            return placed[0].split, [placed[1] + row for each in found for row in np.unique(each["row"]).tolist()]

        by_split: dict[str, list[int]] = {}
        for split, records in storage.for_each(folder.root, records_in, wanted):
            by_split.setdefault(split, []).extend(records)
        return (msgspec.structs.replace(self._stop, split=name, records=own) for name, own in by_split.items() if own)

    def dropped(self) -> Iterator[Stop]:
        folder, manifest, _ = self._version
        lists = (each for each in manifest.drop_lists if self._may_be_in(each.file.path))
        batches = ((each, self._on_the_line(rows)) for each in lists for rows in checked_list(folder, each))
        if not (found := list(islice(((each, row) for each, rows in batches for row in rows.to_pylist()), _MOST))):
            return
        is_withheld = Stains().withheld(self._version)(self._name, self._line)  # Evidence can quote a record.
        with contextlib.closing(DropReader(folder, manifest, _REACH)) as reader:
            for drop in (reader.drop(*each) for each in found):
                about = {"reason": drop.reason, "evidence": None if is_withheld else drop.evidence}
                yield msgspec.structs.replace(self._stop, fate="dropped", text=drop.text, note=drop.note, **about)

    def rejected(self) -> Iterator[Stop]:
        folder, manifest, _ = self._version
        if not manifest.rejected_log:
            return
        path = next(file.path for file in first_files(folder, manifest) if file.name == self._name)
        for each in (each for each in read_log(folder, manifest.rejected_log, {}) if each.file == path):
            self._lines_before += [each.line] if each.line < self._line else []
            if each.line == self._line:
                detail = None if newer_list(folder, manifest) else each.detail
                yield msgspec.structs.replace(self._stop, fate="rejected", reason=each.reason, evidence=detail)


# Ids.


def _kept_fields(version: Version) -> list[str]:
    """Those that can hold an id, here or in a dataset that this one was made from."""
    own = [name for name, kind in schema_of(*version[:2]).field_types.items() if kind in ("string", "int")]
    return [*own, *(name for each in _inputs_of(version) if each.version for name in _kept_fields(each.version))]


def _id_field(version: Version, given: str | None) -> str:
    kept = list(dict.fromkeys(_kept_fields(version)))
    patterns = [re.escape(given)] if given else _LIKE_AN_ID
    if found := next(
        (name for each in patterns for name in kept if re.fullmatch(each, name, 0 if given else re.I)), ""
    ):
        return found
    cure = f"Give --id-field one of {', '.join(kept)}" if kept else "Give --line, or make it again with --keep-field"
    raise UsageError(f"{short(version.folder.root)} keeps no field {given or 'that is called like an id'}. {cure}.")


def _origins_with(version: Version, field: str, value: str) -> Iterator[tuple[str, int]]:
    """A dataset does not keep the ids that it dropped, so as a last resort its input is read again."""
    folder, manifest, _ = version
    found = [
        (prefix + name, line)
        for _, prefix, source in _inputs_of(version)
        for name, line in (islice(_origins_with(source, field, value), _MOST) if source else ())
    ]
    if not found and field in schema_of(folder, manifest).field_types:
        readers = (reader_of(folder, manifest, shard) for shard in manifest.shards)
        batches = (
            reader.read(start, min(start + _ROWS_AT_ONCE, reader.shard.records), (SOURCE, LINE, field))
            for reader in readers
            for start in range(0, reader.shard.records, _ROWS_AT_ONCE)
        )
        found = list(islice(_having(batches, field, value), _MOST))
        if not found and field in manifest.settings.field_types and not manifest.export:
            yield from _dropped_with(version, field, value)
    yield from found


def _dropped_with(version: Version, field: str, value: str) -> Iterator[tuple[str, int]]:
    folder, manifest, _ = version
    texts = SourceTexts(folder, manifest, None)
    for listed in manifest.drop_lists:
        names = {name for rows in checked_list(folder, listed) for name in rows["source"].unique().to_pylist()}
        found = _having(texts.records_beside(listed, [listed.shard] if listed.shard else names), field, value)
        yield from ((name, line + listed.line_offset) for name, line in found)


def _having(batches: Iterable[pa.RecordBatch], field: str, value: str) -> Iterator[tuple[str, int]]:
    for records in batches:
        found = records.select([SOURCE, LINE]).filter(pc.equal(records[field].cast(pa.string()), value))
        yield from zip(found[SOURCE].to_pylist(), found[LINE].to_pylist(), strict=True)
