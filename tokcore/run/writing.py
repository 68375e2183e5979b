"""Writes one unit's blocks as shards, and gives the receipt."""

import uuid

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.columns import IDS, LABEL, LENGTH, SOURCE
from tokcore.core.counts import MAX_CLASSES, Counts
from tokcore.core.engine_use import EngineUse, summed
from tokcore.core.errors import TokcoreError, UsageError
from tokcore.core.notes import NO_NOTES, Notes
from tokcore.core.units import Unit
from tokcore.dataset.drop_lists import DropListWriter
from tokcore.run.by_input import FileTally
from tokcore.run.dropping import DropLister
from tokcore.run.options import WriteOptions
from tokcore.run.receipts import Receipt, save_receipt
from tokcore.run.splits import TRAIN, divide
from tokcore.shards import shard_format
from tokcore.shards.folder import PRIVATE, Folder, own_path
from tokcore.shards.for_trainers import trained_tokens
from tokcore.shards.series import ShardSeries, shard_stem


class UnitWriter:
    """One attempt at one unit. Attempts share no file, and equal attempts stage equal bytes under equal names."""

    def __init__(self, folder: Folder, options: WriteOptions, unit: Unit | None, definition: str) -> None:
        self._folder, self._options, self._unit = folder, options, unit
        self.key = unit.key(definition) if unit else uuid.uuid4().hex
        source = unit.files[0].name if unit else f"strings-{self.key[:12]}"
        self._stem = shard_stem(source, unit.start if unit else 0)
        self._series = {
            split: ShardSeries(folder, shard_format(options.format), options.dtype, split, self._stem, source)
            for split in (TRAIN, *options.shares)
        }
        self._rejects: storage.Draft | None = None
        self._lister, self._drops = DropLister(), DropListWriter(folder)
        self._by_file = FileTally() if unit and len(unit.files) > 1 else None
        self._expected = (0, 1)
        self._lines = 0
        self._engines: list[EngineUse] = []
        self._notes: list[Notes] = []
        self.counts = Counts()

    def add(self, block: Block) -> bool:
        """Whether that was the unit's last block."""
        if IDS not in block.records.schema.names:
            raise UsageError("WriteShards got records with no ids. Put Tokenize before it.")
        part, parts = block.part
        if self._unit and (block.number, part) != self._expected:
            raise self.gap_error()
        self._expected = (block.number + 1, 1) if part == parts else (block.number, part + 1)
        for split, records in divide(block.records, self._options.shares):
            self._series[split].write(records)
        if block.rejects:
            self._rejects = self._rejects or self._folder.draft()
            ordered = sorted(block.rejects, key=lambda each: (each.file, each.line))
            self._rejects.write(msgspec.json.Encoder().encode_lines(ordered))
        if self._unit and (dropped := self._lister.rows_for(block)):
            self._drops.write(dropped)
        if self._by_file and SOURCE in block.records.schema.names:
            self._by_file.add(block.records)
        self.counts += counts_once_written(block)
        self._lines += block.lines
        if block.notes != NO_NOTES and block.notes not in self._notes[-1:]:
            self._notes.append(block.notes)
        self._engines = summed([*self._engines, *block.engines])
        return self._unit is not None and block.last and part == parts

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
        drops = self._drops.finish(self._stem)
        notes = Notes.joined(self._notes)
        receipt = Receipt(self.key, self._unit, self.counts, self._lines, shards, rejects, drops, by_file, notes)
        save_receipt(self._folder, receipt)
        return msgspec.structs.replace(receipt, engines=self._engines)

    def close(self) -> None:
        """Deletes whatever was not finished."""
        for series in self._series.values():
            series.abandon()
        if self._rejects:
            self._rejects.discard()
        self._drops.close()


def counts_once_written(block: Block) -> Counts:
    records = block.records
    tokens = pc.sum(records[LENGTH], min_count=0).as_py()
    padding = pc.sum(pc.list_value_length(records[IDS]), min_count=0).as_py() - tokens
    return block.counts + Counts(
        written=len(records),
        tokens=tokens,
        padding=padding,
        classes=classes_of(records),
        trained=trained_tokens(records),
    )


def classes_of(records: pa.RecordBatch) -> dict[str, int] | None:
    if LABEL not in records.schema.names or pa.types.is_nested(records[LABEL].type):
        return {}
    counted = pc.value_counts(records[LABEL])
    if len(counted) > MAX_CLASSES:
        return None
    return {str(each["values"]): each["counts"] for each in counted.to_pylist()}
