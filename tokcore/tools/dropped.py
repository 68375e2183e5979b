"""Finds the records that a dataset dropped, and their text.

A dataset lists where each drop came from, but not its text, which is fetched from the source again. If there is any
doubt that the source still has the same record, no text is shown.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, cached_property, partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import texts_as_read
from tokcore.core.columns import IDS, LENGTH, LINE
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, TokcoreError, UsageError, plural, short, suggestion
from tokcore.core.summary import Paragraph, Row, Summarised, quoted, tally
from tokcore.core.units import InputFile, Unit
from tokcore.dataset.drop_lists import DropList, read_list
from tokcore.dataset.first_files import paths_by_name
from tokcore.dataset.history import recorded_history
from tokcore.dataset.manifest import MANIFEST, Manifest, own_encoder, reader_of
from tokcore.dataset.versions import Version, open_in
from tokcore.encoders.encoder import FramedEncoder
from tokcore.run.blueprint import steps_in
from tokcore.run.discretion import Discretion, NoText
from tokcore.run.erasure import newer_list
from tokcore.run.receipts import receipts_of
from tokcore.run.recognition import Stamps, unchanged_source
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit, settle_types
from tokcore.sources.stored import as_it_is_now

_DIFFERS = "the source no longer gives that record, so it has changed since it was read"
_FILES_NAMED = 3


class Drop(msgspec.Struct, frozen=True):
    source: str | None  # The file's path. None in an export of a user's own strings.
    line: int | None
    reason: str
    text: str | None
    note: str | None = None  # Why there is no text.
    evidence: str | None = None

    def rows(self) -> list[Row]:
        text = ("no text", self.note or "") if self.text is None else ("text", quoted(self.text))
        return [text, ("evidence", self.evidence)] if self.evidence else [text]


class Unlisted(msgspec.Struct, frozen=True):
    """The drops of which a dataset has only counts."""

    records: int
    files: list[str]  # Those that they came from, if that is known.
    note: str


class Drops(msgspec.Struct, Summarised, frozen=True):
    dataset: str
    counts: Counts
    reason: str | None
    limit: int | None
    unlisted: Unlisted | None
    dropped: Iterable[Drop]  # A list in Python. The command line reads them as it prints them.

    def paragraphs(self) -> Iterator[Paragraph]:
        counts = {name: count for name, count in self.counts.dropped.items() if self.reason in (None, name)}
        lost = f"{sum(counts.values()):,} of {plural(self.counts.read, 'record')}: {tally(counts)}"
        notes = [("note", self.unlisted.note)] if self.unlisted else []
        has_lists = not self.unlisted or self.unlisted.records < self.counts.total_dropped
        if self.limit and has_lists and any(count > self.limit for count in counts.values()):
            notes.append(("note", f"these are the first {self.limit:,} of each reason; --limit 0 lists all"))
        yield Paragraph(f"{short(self.dataset)} dropped {lost if counts else 'nothing'}", notes)
        for drop in self.dropped:
            yield Paragraph(
                (f"{short(drop.source)}, line {drop.line}: " if drop.source else "") + drop.reason, drop.rows()
            )


def drops_of(folder: Folder, manifest: Manifest, reason: str | None, limit: int | None) -> Drops:
    if reason is not None:
        _require_reason(manifest, reason)
    found = find_drops(folder, manifest, reason, limit)
    return Drops(folder.root, manifest.counts, reason, limit, find_unlisted(folder, manifest), found)


def _require_reason(manifest: Manifest, reason: str) -> None:
    known = manifest.counts.dropped
    if reason in manifest.counts.rejected and reason not in known:
        raise UsageError(
            f"{reason} is a reason for rejects, not drops. tokcore inspect names the file that lists them."
        )
    if reason not in known:
        there = f"Its reasons are {', '.join(known)}." if known else "It dropped nothing."
        raise UsageError(f"The dataset dropped no record as {reason}.{suggestion(reason, known)} {there}")


def find_drops(
    folder: Folder, manifest: Manifest, reason: str | None, limit: int | None, reach: int | None = None
) -> Iterator[Drop]:
    """The first `limit` of each reason, in the input's order. No text is sought past `reach` bytes of a unit."""
    taken = Counter[str]()
    with closing(DropReader(folder, manifest, reach)) as reader:
        for listed in manifest.drop_lists:
            room = {
                each: listed.reasons[each] if limit is None else min(listed.reasons[each], limit - taken[each])
                for each in listed.reasons_like(reason, manifest.counts.dropped)
            }
            taken.update(room)
            yield from (reader.drop(listed, row) for row in _first_rows(folder, listed, room))


class DropReader:
    """Gives the rows of a dataset's lists their paths and their texts. Ask for them in their list's order."""

    def __init__(self, folder: Folder, manifest: Manifest, reach: int | None) -> None:
        self._paths, self._excluder = paths_by_name(folder, manifest), newer_list(folder, manifest)
        self._texts = _ExportedTexts(manifest) if manifest.export else SourceTexts(folder, manifest, reach)

    def drop(self, listed: DropList, row: Mapping[str, Any]) -> Drop:
        try:
            if self._excluder:
                raise NoText(f"{self._excluder} has a newer exclude list, which may name it")
            text, note = self._texts.text_of(listed, row), None
        except NoText as why:
            text, note = None, str(why)
        path = self._paths.get(row["source"], row["source"])
        return Drop(path, row["line"], row["reason"], text, note, row["evidence"])

    def close(self) -> None:
        self._texts.close()


def checked_list(folder: Folder, listed: DropList) -> Iterator[pa.RecordBatch]:
    if fault := folder.fault_of(listed.file):
        cure = "Delete that file, and run the job again to repair it."
        raise DatasetError(f"{folder.at(listed.file.path)} is damaged: {fault}. {cure}")
    return read_list(folder, listed)


def _first_rows(folder: Folder, listed: DropList, room: dict[str, int]) -> Iterator[dict[str, Any]]:
    """At most `room` rows of each reason."""
    left = +Counter(room)
    if not left:
        return
    for rows in checked_list(folder, listed):
        found = {reason: _rows_with(rows, reason)[:most] for reason, most in left.items()}
        yield from rows.take(np.sort(np.concatenate(list(found.values())))).to_pylist()
        left -= Counter({reason: len(each) for reason, each in found.items()})
        if not left:
            return


def _rows_with(rows: pa.RecordBatch, reason: str) -> np.ndarray:
    return pc.indices_nonzero(pc.equal(rows["reason"], reason)).to_numpy()


def find_unlisted(folder: Folder, manifest: Manifest) -> Unlisted | None:
    total = manifest.counts.total_dropped
    lacking = total - sum(sum(each.reasons.values()) for each in manifest.drop_lists)
    if lacking <= 0:
        return None
    files = list(dict.fromkeys(_files_without_lists(folder, manifest)))
    part = f"its {plural(total, 'dropped record')}"
    if lacking < total:
        more = f" and {plural(len(files) - _FILES_NAMED, 'more file')}" if len(files) > _FILES_NAMED else ""
        part = f"{lacking:,} of {part}" + (f", from {', '.join(files[:_FILES_NAMED])}{more}" if files else "")
    why = {
        "run": "An earlier release of tokcore read that input. Run the job with --rebuild to list every drop.",
        "export": "An earlier release of tokcore wrote it. Export to a new folder to list every drop.",
    }.get(
        manifest.made_by, "Its pipeline was given strings in place of files, or ran on an earlier release of tokcore."
    )
    return Unlisted(lacking, files, f"This dataset has only counts for {part}. {why}")


def _files_without_lists(folder: Folder, manifest: Manifest) -> Iterator[str]:
    for receipt in receipts_of(folder, manifest):
        listed = sum(receipt.drops.reasons.values()) if receipt.drops else 0
        if receipt.unit and listed < receipt.counts.total_dropped:
            yield from (file.path for file in receipt.unit.files)


# The texts.


class SourceTexts:
    """The texts that a run dropped. It reads forward only, so ask for rows in their list's order."""

    def __init__(self, folder: Folder, manifest: Manifest, reach: int | None) -> None:
        self._manifest, self._reach = manifest, reach
        self._unchanged = cache(partial(unchanged_source, stamps=Stamps(folder), most_bytes=reach))
        # A user's pipeline can read two files of one name.
        names = Counter(file.name for file in manifest.inputs)
        self._files = {file.name: file for file in manifest.inputs if names[file.name] == 1}
        self._discretion = Discretion(steps_in(manifest.options), manifest.counts, bool(manifest.settings.edited))
        self._cursor: _Cursor | None = None
        self._at: tuple[str, str] | None = None

    def text_of(self, listed: DropList, row: Mapping[str, Any]) -> str:
        self._discretion.require_quotable(row["reason"])
        if (name := listed.shard or row["source"]) not in self._files:
            raise NoText("several input files have that name")
        if row["place"] is None:
            raise NoText("the list cannot tell it from other records that begin on its line")
        if self._cursor is None or self._at != (listed.file.path, name):
            self.close()
            self._at = listed.file.path, name
            self._cursor = _Cursor(self._read(self._files[name], listed))
        record = self._cursor.record(row["place"])
        text = texts_as_read(record)[0].as_py() or ""
        if (record[LINE][0].as_py() + listed.line_offset, len(text.encode())) != (row["line"], row["text_bytes"]):
            raise NoText(_DIFFERS)
        return self._discretion.masked(text)

    def records_beside(self, listed: DropList, names: Iterable[str]) -> Iterator[pa.RecordBatch]:
        """All that the list's unit read of these files, as far as they are still the same."""
        for name in self._files.keys() & names:
            with suppress(NoText):
                yield from self._read(self._files[name], listed)

    def _read(self, file: InputFile, listed: DropList) -> Generator[pa.RecordBatch, None, None]:
        try:
            if not (now := self._unchanged(file)):
                raise NoText("the source has changed since it was read" if as_it_is_now(file) else "the source is gone")
            done = 0
            for block in read_unit(Unit((now,), listed.start, listed.end), self._reading):
                yield block.records
                done += block.input_bytes
                if self._reach and done > self._reach and not block.position.is_last:
                    raise NoText("it lies far into its file; tokcore inspect --dropped reads that far")
        except TokcoreError as error:
            raise NoText(f"the source cannot be read: {str(error).rstrip('.')}") from error

    @cached_property
    def _reading(self) -> Reading:
        """With every field that the run read, since a bad one makes a reject of its record."""
        manifest = self._manifest
        options = manifest.recorded(ReadOptions)
        types = settle_types(manifest.inputs, options, manifest.settings.field_types)
        fields = dict.fromkeys(name for step in steps_in(manifest.options) for name in step.fields)
        return Reading(options, types, tuple(fields), keeps_dropped=True)

    def close(self) -> None:
        if self._cursor:
            self._cursor.batches.close()


class _Cursor:
    def __init__(self, batches: Generator[pa.RecordBatch, None, None]) -> None:
        self.batches = batches
        self._records, self._first = pa.record_batch({}), 0
        self._why_no_more = _DIFFERS

    def record(self, place: int) -> pa.RecordBatch:
        while place >= self._first + len(self._records):
            try:
                self._first, self._records = self._first + len(self._records), next(self.batches)
            except (NoText, StopIteration) as end:
                self._why_no_more = str(end) or self._why_no_more
                raise NoText(self._why_no_more) from None
        if place < self._first:
            raise NoText(_DIFFERS)
        return self._records.slice(place - self._first, 1)


class _ExportedTexts:
    """The texts that an export dropped, decoded from its sources. A shard that kept its name has the same bytes."""

    def __init__(self, manifest: Manifest) -> None:
        self._sources = [(each["path"], each.get("version")) for each in (manifest.export or {})["sources"]]
        self._dataset = cache(_open_dataset)
        self._shard: tuple[DropList, ShardReader] | None = None

    def text_of(self, listed: DropList, row: Mapping[str, Any]) -> str:
        root, version = self._sources[listed.dataset or 0]
        try:
            folder, manifest, encoder = self._dataset(root, version)
            if self._shard is None or self._shard[0] is not listed:
                shard = next((each for each in manifest.shards if each.path == listed.shard), None)
                if shard is None:
                    raise NoText(f"the dataset {folder.root} has changed since it was exported")
                self._shard = listed, reader_of(folder, manifest, shard)
            if encoder is None:
                reader = self._shard[1]
                stored = reader.read(row["place"], row["place"] + 1, reader.schema.content_columns)
                return reader.schema.content_of(stored)[0].as_py()
            record = self._shard[1].read(row["place"], row["place"] + 1, [IDS, LENGTH]).to_pylist()[0]
            return encoder.decode(record[IDS][: record[LENGTH]])
        except (TokcoreError, pa.ArrowException) as error:
            raise NoText(f"the dataset {root} cannot be read: {str(error).rstrip('.')}") from error

    def close(self) -> None:
        self._shard = None


def exported_version(root: str, version: int | None) -> Version | None:
    """That of an export's source, or else the newest, which may well have the same shards. None if it is gone."""
    if not storage.stat(Folder(root).at(MANIFEST)):
        return None
    return open_in(Folder(root), version if version in recorded_history(Folder(root)).versions else None)


def _open_dataset(root: str, version: int | None) -> tuple[Folder, Manifest, FramedEncoder | None]:
    if not (found := exported_version(root, version)):
        raise NoText(f"the dataset {root} is gone")
    folder, manifest, _ = found
    return folder, manifest, own_encoder(folder, manifest) if manifest.tokenizer else None
