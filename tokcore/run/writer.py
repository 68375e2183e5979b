"""Writes a worker's blocks as shards, and gives a receipt for each unit, with its counts and its list of drops."""

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import Block, Origins, Trail
from tokcore.core.columns import LABEL, LENGTH, NO_LOSS, SOURCE, TAGS
from tokcore.core.counts import MAX_CLASSES, NO_NOTES, Counts, EngineUse, Notes, summed
from tokcore.core.errors import TokcoreError, UsageError
from tokcore.core.ragged import Ragged, places_in_rows
from tokcore.core.schema import Schema
from tokcore.core.stage import decode_rows
from tokcore.core.units import InputFile, Unit
from tokcore.dataset.drop_lists import DropListWriter, drops
from tokcore.dataset.id_lists import draft_of_seen
from tokcore.run.options import RejectLimit, WriteOptions
from tokcore.run.receipts import Receipt, save_receipt, stopped_by
from tokcore.run.splits import TRAIN, divide, with_spread
from tokcore.shards import shard_format
from tokcore.shards.folder import PRIVATE, Folder, own_path
from tokcore.shards.format import ShardSeries, shard_stem
from tokcore.shards.writer import ShardWriter
from tokcore.sources.values import MULTI_HOT


class FileTally:
    """Counts records and tokens by input file."""

    def __init__(self) -> None:
        self.by_name: dict[str, tuple[int, int]] = {}  # Records and tokens.

    def add(self, records: pa.RecordBatch) -> None:
        sources = pc.dictionary_encode(records[SOURCE], null_encoding="encode")
        files = sources.indices.to_numpy()
        counts, tokens = np.bincount(files), np.bincount(files, records[LENGTH].to_numpy())
        self.merge(zip(sources.dictionary.to_pylist(), zip(counts, tokens, strict=True), strict=False))

    def merge(self, figures: Iterable[tuple[str, tuple[int, int]]]) -> None:
        for name, (records, tokens) in figures:
            had = self.of(name)
            self.by_name[name] = had[0] + int(records), had[1] + int(tokens)

    def of(self, name: str) -> tuple[int, int]:
        return self.by_name.get(name, (0, 0))


def files_by_path(given: Sequence[str], files: Sequence[InputFile]) -> list[tuple[str, int]]:
    """Each path with how many of `files`, which are in the paths' order, it was the first to find."""
    found, done = [], 0
    for path in dict.fromkeys(map(storage.absolute, given)):
        start, finds = done, _matcher(path)
        while done < len(files) and finds(files[done].path):
            done += 1
        found.append((path, done - start))
    return found if done == len(files) else []


def _matcher(path: str) -> Callable[[str], object]:
    if not re.search(r"[*?[]", path) or os.path.lexists(path):
        return lambda file: f"{file}/".startswith(f"{path.rstrip('/')}/")
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, (path, f"{path}/**")))).match


def dropped_rows(trail: Trail) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """In the order of the input: each one's row as it was read, its reason, and whether that row is certain."""
    rows = np.concatenate([each.rows for each in trail.dropped])
    order = np.argsort(rows, kind="stable")
    verdicts = np.repeat(np.arange(len(trail.dropped)), [len(each.rows) for each in trail.dropped])[order]
    reasons = pa.array([each.reason for each in trail.dropped], pa.string()).take(verdicts)
    return rows[order], reasons, np.array([each.exact for each in trail.dropped])[verdicts]


class _DropLister:
    """It sees all of a unit's blocks in order. A record's place is how many the unit read from its file before it."""

    def __init__(self, is_one_file: bool) -> None:
        self._is_one_file = is_one_file  # Its records may still name several, if it is a shard of a text dataset.
        # The file that was being read, and how many records it had given, before this block and after it.
        self._before = self._after = ("", 0)
        self._lost_count = False

    def rows_for(self, block: Block) -> pa.RecordBatch | None:
        origins = block.trail.origins
        if origins is None:
            self._lost_count = True
            return None
        if block.position.part == 1 and (read := len(origins.lines)):
            self._before = self._after
            self._after = origins.sources[-1].as_py(), int(self._places(origins, np.array([read - 1]))[0]) + 1
        if not block.trail.dropped:
            return None
        rows, reasons, certain = dropped_rows(block.trail)
        unsure = ~certain | self._lost_count
        return drops(
            len(rows),
            source=origins.sources.take(rows).dictionary_decode(),
            line=origins.lines.take(rows),
            reason=reasons,
            place=pa.array(self._places(origins, rows), mask=unsure),
            text_bytes=pa.array(origins.sizes.to_numpy()[rows], pa.int32(), mask=unsure),
        )

    def _places(self, origins: Origins, rows: np.ndarray) -> np.ndarray:
        name, count = self._before
        if self._is_one_file:
            return rows + count
        files = origins.sources.indices.to_numpy()  # They only ever go up.
        carried = count if origins.sources[0].as_py() == name else 0
        return rows - np.searchsorted(files, files[rows]) + np.where(files[rows] == files[0], carried, 0)


class Destination(NamedTuple):
    folder: Folder
    options: WriteOptions
    definition: str
    limit: RejectLimit
    rejected_already: int = 0  # In the units that are reused.
    hides_rejects: bool = True  # Whether they are logged without their text, which a step might have masked.
    schema: Schema | None = None  # None in a user's own pipeline, where the blocks' columns tell it.


class UnitWriter:
    """One attempt at one unit. Attempts share no file, and equal attempts stage equal bytes under equal names."""

    def __init__(self, destination: Destination, unit: Unit | None) -> None:
        folder, options = destination.folder, destination.options
        self._folder, self._options, self._unit, self._planned = folder, options, unit, destination.schema
        self._found: Schema | None = None
        self._key = unit.key(destination.definition) if unit else uuid.uuid4().hex
        source = unit.files[0].name if unit else f"strings-{self._key[:12]}"
        self._stem = shard_stem(source, unit.start if unit else 0)
        splits = [unit.split] if unit and unit.split else [TRAIN, *options.shares]
        self._series = {name: ShardSeries(self._new_shard, name, self._stem, source) for name in splits}
        self._input_shard = source if unit and unit.files[0].shard else None
        self._rejects: storage.Draft | None = None
        self._lister, self._drops = _DropLister(is_one_file=bool(unit and len(unit.files) == 1)), DropListWriter(folder)
        self._seen = draft_of_seen(folder)
        # What is stored calls files by their names, so that it stays true when they move.
        self._names = {file.path: file.name for file in unit.files} if unit else {}
        self._digests: list[str] = []
        self._by_file = FileTally() if unit and len(unit.files) > 1 else None
        self._expected = (0, 1)
        self._lines = 0
        self._engines: list[EngineUse] = []
        self._notes: list[Notes] = []
        self._counts = Counts()

    def add(self, block: Block) -> bool:
        """Whether that was the unit's last block."""
        schema, position = self._planned or self._schema_of(block), block.position
        if self._unit and (position.number, position.part) != self._expected:
            raise self.gap_error()
        is_whole = position.part == position.parts
        self._expected = (position.number + 1, 1) if is_whole else (position.number, position.part + 1)
        for split, records in divide(block, self._options.shares):
            self._series[split].write(records)
        if block.rejects:
            self._rejects = self._rejects or self._folder.draft()
            named = (
                msgspec.structs.replace(each, file=self._names.get(each.file, each.file)) for each in block.rejects
            )
            ordered = sorted(named, key=lambda each: (each.file, each.line))
            self._rejects.write(msgspec.json.Encoder().encode_lines(ordered))
        if self._unit and (dropped := self._lister.rows_for(block)):
            self._drops.write(dropped)
        if self._by_file and SOURCE in block.records.schema.names:
            self._by_file.add(block.records)
        self._counts += counts_once_written(block, schema)
        self._lines += block.position.lines
        self._digests = list(position.digests)
        if block.notes != NO_NOTES and position.part == 1:
            self._note(block.notes)
        self._engines = summed([*self._engines, *block.history.engines])
        return self._unit is not None and position.is_last and is_whole

    def _note(self, notes: Notes) -> None:
        for found in notes.matches:
            if found.seen:
                self._seen.write(decode_rows(found.seen))
        if (notes := notes.relocated(self._names)) not in self._notes[-1:]:
            self._notes.append(notes)

    def _schema_of(self, block: Block) -> Schema:
        reading = block.history.options.get("reading")
        schema = Schema.of_records(block.records, has_label=bool(reading and reading.label_field))
        if not schema.sequences:
            raise UsageError("WriteShards got records with no ids. Put Tokenize before it.")
        if block.records:
            if self._found and self._found != schema:
                raise UsageError(
                    f"WriteShards got records with the fields {self._found.field_types}, and then with "
                    f"{schema.field_types}. Give each block the same fields, as Arrow arrays of one type."
                )
            self._found = schema
        return schema

    def _new_shard(self) -> ShardWriter:
        schema = self._planned or self._found
        assert schema
        return shard_format(self._options.format).writer(self._folder, schema, self._options.dtype)

    def gap_error(self) -> TokcoreError:
        return TokcoreError(
            f"Block {self._expected[0]} of {self._unit.files[0].path if self._unit else 'a unit'} did not reach its "
            "writer in order. Keep every block, and put no shuffle between ReadBlocks and WriteShards."
        )

    def finish(self) -> Receipt:
        shards = [shard for series in self._series.values() for shard in series.finish()]
        rejects = None
        if self._rejects:
            path = own_path(f"{PRIVATE}/unit-rejects/{self._stem}", self._rejects.sha256) + ".jsonl"
            rejects = self._folder.stage(self._rejects, path)
        by_file = [self._by_file.of(file.name) for file in self._unit.files] if self._unit and self._by_file else []
        dropped = self._drops.finish(self._stem)
        receipt = Receipt(
            key=self._key,
            unit=self._unit,
            counts=self._counts,
            lines=self._lines,
            shards=shards,
            rejects=rejects,
            drops=dropped and msgspec.structs.replace(dropped, shard=self._input_shard),
            by_file=by_file,
            notes=Notes.joined(self._notes),
            schema=self._found,
            digests=self._digests,
            seen=self._seen.finish(f"ids/{self._stem}"),
        )
        save_receipt(self._folder, receipt)
        return msgspec.structs.replace(receipt, engines=self._engines)

    def close(self) -> None:
        """Deletes whatever was not finished."""
        for series in self._series.values():
            series.abandon()
        if self._rejects:
            self._rejects.discard()
        self._drops.close()
        self._seen.close()


def counts_once_written(block: Block, schema: Schema) -> Counts:
    records = block.records
    tokens, trained = pc.sum(records[LENGTH], min_count=0).as_py(), schema.trained_tokens(records)
    counts = Counts(written=len(records), tokens=tokens, classes=classes_of(records, schema), trained=trained)
    if schema.sequences:
        stored = pc.sum(pc.list_value_length(records[schema.main.name]), min_count=0).as_py()
        counts = msgspec.structs.replace(counts, padding=stored - tokens)
    return block.counts + counts


def classes_of(records: pa.RecordBatch, schema: Schema) -> dict[str, int] | None:
    """How many records have each label, or how many words have each tag."""
    if TAGS in records.schema.names:
        tags = records[TAGS].flatten()
        counted = pc.value_counts(tags.filter(pc.not_equal(tags, NO_LOSS)))
    elif schema.label and schema.label.type == MULTI_HOT:
        marks = Ragged.from_arrow(records[LABEL])
        counted = pc.value_counts(places_in_rows(marks.lengths)[marks.values > 0])
    elif LABEL in records.schema.names and not pa.types.is_nested(records[LABEL].type):
        counted = pc.value_counts(records[LABEL])
    else:
        return {}
    if len(counted) > MAX_CLASSES:
        return None
    return {str(each["values"]): each["counts"] for each in counted.to_pylist()}


class UnitWriters:
    """Deals one thread's blocks to the writers of their units, and stops the run once it has too many rejects.

    A unit's files are synced or uploaded on a second thread, while the first goes on to the next unit.
    """

    def __init__(self, destination: Destination, add_rejects: Callable[[int], int] | None = None) -> None:
        """`add_rejects` adds to a count that all workers share, and gives the sum. Without it, only these count."""
        self._destination, self._add_rejects = destination, add_rejects
        self._rejected = 0
        self._open: dict[Unit | None, UnitWriter] = {}
        self._background = ThreadPoolExecutor(1)
        self._finishing: Future[Receipt] | None = None

    def add(self, block: Block) -> Iterator[Receipt]:
        """Yields the receipts that have become ready."""
        if block.unit not in self._open:
            self._open[block.unit] = UnitWriter(self._destination, block.unit)
        block = with_spread(block, self._destination.options)
        if block.rejects:
            block = replace(block, rejects=[each.logged(self._destination.hides_rejects) for each in block.rejects])
        was_last = self._open[block.unit].add(block)
        self._count_rejects(block)
        if was_last:
            yield from self._finish(block.unit)

    def finish(self) -> Iterator[Receipt]:
        """Only a user's own strings may be open still, since they have no last block."""
        for unit, writer in list(self._open.items()):
            if unit:
                raise writer.gap_error()
            yield from self._finish(unit)
        yield from self._collect()

    def close(self) -> None:
        """Waits for the unit that is being finished, and deletes the drafts of any other."""
        self._background.shutdown()
        while self._open:
            self._open.popitem()[1].close()

    def _count_rejects(self, block: Block) -> None:
        if first := block.first_reject:
            self._rejected += len(block.rejects)
            in_this_run = self._add_rejects(len(block.rejects)) if self._add_rejects else self._rejected
            rejected, limit = self._destination.rejected_already + in_this_run, self._destination.limit
            if limit.certainly_exceeded(rejected):
                raise stopped_by(first, block.unit, rejected, limit)

    def _finish(self, unit: Unit | None) -> Iterator[Receipt]:
        yield from self._collect()
        self._finishing = self._background.submit(_finished, self._open.pop(unit))

    def _collect(self) -> Iterator[Receipt]:
        finishing, self._finishing = self._finishing, None
        if finishing:
            yield finishing.result()


def _finished(writer: UnitWriter) -> Receipt:
    with contextlib.closing(writer):
        return writer.finish()
