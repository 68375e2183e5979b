"""Fetches a dropped record's text from where it came from. If there is any doubt that it is the one, there is none."""

from collections import Counter
from collections.abc import Generator, Mapping
from functools import cache, cached_property
from typing import Any

import pyarrow as pa

from tokcore import storage
from tokcore.core.columns import IDS, LENGTH, LINE
from tokcore.core.errors import TokcoreError
from tokcore.core.trail import texts_as_read
from tokcore.core.units import InputFile, Unit
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.manifest import Manifest, find_manifest
from tokcore.dataset.opening import own_encoder, reader_of
from tokcore.encoders.encoder import FramedEncoder
from tokcore.run.discretion import Discretion, NoText
from tokcore.run.recipe import steps_in
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader
from tokcore.sources.inferring import settle_types
from tokcore.sources.options import ReadOptions
from tokcore.sources.reading import Reading, read_unit
from tokcore.sources.stored import as_it_is_now, is_same

_DIFFERS = "the source no longer gives that record, so it has changed since it was read"


class SourceTexts:
    """Of a run. It reads forward only, so rows must be asked for in their list's order."""

    def __init__(self, manifest: Manifest, reach: int | None) -> None:
        self._manifest, self._reach = manifest, reach
        # A user's pipeline can read two files of one name.
        names = Counter(file.name for file in manifest.inputs)
        self._files = {file.name: file for file in manifest.inputs if names[file.name] == 1}
        self._discretion = Discretion(steps_in(manifest.options), manifest.counts, bool(manifest.options.get("edited")))
        self._cursor: _Cursor | None = None
        self._at: tuple[str, str] | None = None

    def text_of(self, listed: DropList, row: Mapping[str, Any]) -> str:
        self._discretion.require_quotable(row["reason"])
        if row["source"] not in self._files:
            raise NoText("several input files have that name")
        if row["place"] is None:
            raise NoText("the list cannot tell it from other records that begin on its line")
        if self._cursor is None or self._at != (listed.file.path, row["source"]):
            self.close()
            self._at = listed.file.path, row["source"]
            self._cursor = _Cursor(self._read(self._files[row["source"]], listed))
        record = self._cursor.record(row["place"])
        text = texts_as_read(record)[0].as_py() or ""
        if (record[LINE][0].as_py() + listed.line_offset, len(text.encode())) != (row["line"], row["text_bytes"]):
            raise NoText(_DIFFERS)
        return self._discretion.masked(text)

    def _read(self, file: InputFile, listed: DropList) -> Generator[pa.RecordBatch, None, None]:
        try:
            now = as_it_is_now(file)
            if not is_same(file, now) or file.target not in (None, storage.link_target(file.path)):
                raise NoText("the source has changed since it was read" if now else "the source is gone")
            done = 0
            for block in read_unit(Unit((file,), listed.start, listed.end), self._reading):
                yield block.records
                done += block.input_bytes
                if self._reach and done > self._reach and not block.last:
                    raise NoText("it lies far into its file; tokcore inspect --dropped reads that far")
        except TokcoreError as error:
            raise NoText(f"the source cannot be read: {str(error).rstrip('.')}") from error

    @cached_property
    def _reading(self) -> Reading:
        """With every field that the run read, since a bad one makes a reject of its record."""
        manifest = self._manifest
        options = manifest.recorded(ReadOptions)
        types = settle_types(manifest.inputs, options, manifest.options.get("field_types") or {})
        fields = dict.fromkeys(name for step in steps_in(manifest.options) for name in step.fields)
        return Reading(options, types, tuple(fields))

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


class ExportedTexts:
    """Of an export: the tokens in the source dataset, decoded. A shard's name stands for its bytes."""

    def __init__(self, manifest: Manifest) -> None:
        self._roots = [each["path"] for each in (manifest.export or {})["sources"]]
        self._dataset = cache(_open_dataset)
        self._shard: tuple[DropList, ShardReader] | None = None

    def text_of(self, listed: DropList, row: Mapping[str, Any]) -> str:
        folder = Folder(self._roots[listed.dataset or 0])
        try:
            manifest, encoder = self._dataset(folder)
            if self._shard is None or self._shard[0] is not listed:
                shard = next((each for each in manifest.shards if each.path == listed.shard), None)
                if shard is None:
                    raise NoText(f"the dataset {folder.root} has changed since it was exported")
                self._shard = listed, reader_of(folder, manifest, shard)
            record = self._shard[1].read(row["place"], row["place"] + 1, [IDS, LENGTH]).to_pylist()[0]
            return encoder.decode(record[IDS][: record[LENGTH]])
        except (TokcoreError, pa.ArrowException) as error:
            raise NoText(f"the dataset {folder.root} cannot be read: {str(error).rstrip('.')}") from error

    def close(self) -> None:
        self._shard = None


def _open_dataset(folder: Folder) -> tuple[Manifest, FramedEncoder]:
    manifest = find_manifest(folder)
    if manifest is None:
        raise NoText(f"the dataset {folder.root} is gone")
    return manifest, own_encoder(folder, manifest)
