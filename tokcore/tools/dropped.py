"""Finds the records that a dataset dropped, and their text.

A dataset lists where each drop came from, but not its text, which is fetched from the source again. If there is any
doubt that the source still has the same record, no text is shown.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache, cached_property, lru_cache, partial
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
from tokcore.run.erasure import Stains, newer_list
from tokcore.run.receipts import receipts_of
from tokcore.run.recognition import Stamps, unchanged_source
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit, settle_types
from tokcore.sources.stored import as_it_is_now

REACH = 64 << 20  # Bytes of a file that are read for the sake of a text, where that is only an example.
_DIFFERS = "the source no longer gives that record, so it has changed since it was read"
_FILES_NAMED = 3

ListedRow = tuple[DropList, Mapping[str, Any]]


class Drop(msgspec.Struct, frozen=True):
    source: str | None  # The file's path. None in an export of a user's own strings.
    line: int | None
    reason: str
    text: str | None
    note: str | None = None  # Why there is no text.
    evidence: str | None = None


def drop_rows(text: str | None, note: str | None, evidence: str | None) -> Iterator[Row]:
    yield ("no text", note or "") if text is None else ("text", quoted(text))
    if evidence:
        yield "evidence", evidence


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
            place = f"{short(drop.source)}, line {drop.line}: " if drop.source else ""
            yield Paragraph(place + drop.reason, list(drop_rows(drop.text, drop.note, drop.evidence)))


def drops_of(version: Version, reason: str | None, limit: int | None) -> Drops:
    counts = version.manifest.counts
    if reason is None or reason in counts.dropped:
        found = find_drops(version, reason, limit)
        return Drops(version.folder.root, counts, reason, limit, find_unlisted(version), found)
    if reason in counts.rejected:
        cure = "tokcore inspect names the file that lists them."
        raise UsageError(f"{reason} is a reason for rejects, not drops. {cure}")
    there = f"Its reasons are {', '.join(counts.dropped)}." if counts.dropped else "It dropped nothing."
    raise UsageError(f"The dataset dropped no record as {reason}.{suggestion(reason, counts.dropped)} {there}")


def find_drops(version: Version, reason: str | None, limit: int | None, reach: int | None = None) -> Iterable[Drop]:
    """The first `limit` of each reason, in the input's order."""
    return read_drops(version, _first_rows(version, reason, limit), reach) if version.manifest.drop_lists else ()


def _first_rows(version: Version, reason: str | None, limit: int | None) -> Iterator[ListedRow]:
    folder, manifest, _ = version
    taken = Counter[str]()
    for listed in manifest.drop_lists:
        left = Counter[str]()  # The rows that are still wanted of this list.
        for each in listed.reasons_like(reason, manifest.counts.dropped):
            left[each] = listed.reasons[each] if limit is None else min(listed.reasons[each], limit - taken[each])
        taken += left
        for rows in checked_list(folder, listed) if left.total() else ():
            chosen = []
            for each, most in (+left).items():
                chosen.append(pc.indices_nonzero(pc.equal(rows["reason"], each)).to_numpy()[:most])
                left[each] -= len(chosen[-1])
            yield from ((listed, row) for row in rows.take(np.sort(np.concatenate(chosen))).to_pylist())
            if not left.total():
                break


def checked_list(folder: Folder, listed: DropList) -> Iterator[pa.RecordBatch]:
    if fault := folder.fault_of(listed.file):
        cure = "Delete that file, and run the job again to repair it."
        raise DatasetError(f"{folder.at(listed.file.path)} is damaged: {fault}. {cure}")
    return read_list(folder, listed)


def read_drops(version: Version, rows: Iterable[ListedRow], reach: int | None) -> Iterator[Drop]:
    """Gives rows of the lists, in their order, their paths and texts. None is sought past `reach` bytes of a unit."""
    folder, manifest, _ = version
    paths, excluder = paths_by_name(folder, manifest), newer_list(folder, manifest)
    is_withheld = Stains().withheld(version) if excluder else None
    with closing(_ExportedTexts(manifest) if manifest.export else SourceTexts(version, reach)) as texts:
        for listed, row in rows:
            name, line, evidence = row["source"], row["line"], row["evidence"]
            if evidence and is_withheld and is_withheld(name, line):  # Evidence can quote its record.
                evidence = None
            try:
                if excluder:
                    raise NoText(f"{excluder} has a newer exclude list, which may name it")
                text, note = texts.text_of(listed, row), None
            except NoText as why:
                text, note = None, str(why)
            yield Drop(paths.get(name, name), line, row["reason"], text, note, evidence)


def find_unlisted(version: Version) -> Unlisted | None:
    folder, manifest, _ = version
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
        "pipeline": "Its pipeline was given strings in place of files, or ran on an earlier release of tokcore.",
    }
    return Unlisted(lacking, files, f"This dataset has only counts for {part}. {why[manifest.made_by]}")


def _files_without_lists(folder: Folder, manifest: Manifest) -> Iterator[str]:
    for receipt in receipts_of(folder, manifest):
        listed = sum(receipt.drops.reasons.values()) if receipt.drops else 0
        if receipt.unit and listed < receipt.counts.total_dropped:
            yield from (file.path for file in receipt.unit.files)


# The texts.


class SourceTexts:
    """The texts that a run dropped. It reads forward only, so ask for rows in their list's order."""

    def __init__(self, version: Version, reach: int | None) -> None:
        folder, manifest, _ = version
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
    """Finds records by their place among the batches. Once those end, it gives the same reason every time."""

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
        self._reader = lru_cache(maxsize=1)(self._open_shard)

    def text_of(self, listed: DropList, row: Mapping[str, Any]) -> str:
        source, place = self._sources[listed.dataset or 0], row["place"]
        try:
            reader, encoder = self._reader(source, listed.shard)
            if encoder is None:
                return reader.schema.content_of(reader.read(place, place + 1, reader.schema.content_columns))[0].as_py()
            record = reader.read(place, place + 1, [IDS, LENGTH]).to_pylist()[0]
            return encoder.decode(record[IDS][: record[LENGTH]])
        except (TokcoreError, pa.ArrowException) as error:
            raise NoText(f"the dataset {source[0]} cannot be read: {str(error).rstrip('.')}") from error

    def _open_shard(self, source: tuple[str, int | None], path: str | None) -> tuple[ShardReader, FramedEncoder | None]:
        folder, manifest, encoder = self._dataset(*source)
        for shard in manifest.shards:
            if shard.path == path:
                return reader_of(folder, manifest, shard), encoder
        raise NoText(f"the dataset {folder.root} has changed since it was exported")

    def close(self) -> None:
        self._reader.cache_clear()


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
