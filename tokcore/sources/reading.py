"""Reads a unit as numbered blocks."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.blocks import BLOCK_BYTES, LINE, SOURCE, TEXT, Block
from tokcore.counts import Counts
from tokcore.errors import InputError, cause_of
from tokcore.job import ReadOptions
from tokcore.sources.batch import Batch
from tokcore.sources.jsonl import read_jsonl
from tokcore.sources.lines import line_start, with_lf
from tokcore.sources.text import read_text
from tokcore.units import InputFile, Unit


class Reading(msgspec.Struct, frozen=True):
    """The reading options, and what planning has settled so that every shard has the same columns."""

    options: ReadOptions
    field_types: dict[str, str] = {}  # By column: `label`, and each kept field.

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(LINE, pa.int64()), (TEXT, pa.string())])


def plan_reading(files: Sequence[InputFile], options: ReadOptions, recorded: Mapping[str, str]) -> Reading:
    """`recorded` holds the types that an earlier run inferred, which stand."""
    return Reading(options)


def read_unit(unit: Unit, reading: Reading, block_bytes: int = BLOCK_BYTES) -> Iterator[Block]:
    """Always yields at least one block, and the last says that it is."""
    waiting: list[tuple[InputFile, Batch]] = []
    number = size = reported = finished = 0
    for file in unit.files:
        for batch, consumed in _read_file(file, unit, reading, block_bytes):
            waiting.append((file, batch))
            size += (batch.records.nbytes if batch.records else 0) + 256 * len(batch.rejects)
            if size >= block_bytes // 2:
                progress = max(min(finished + consumed, unit.size), reported)
                yield replace(
                    _block(waiting, unit, reading), number=number, last=False, input_bytes=progress - reported
                )
                waiting, number, size, reported = [], number + 1, 0, progress
        finished += file.size
    yield replace(_block(waiting, unit, reading), number=number, input_bytes=unit.size - reported)


def _block(batches: list[tuple[InputFile, Batch]], unit: Unit, reading: Reading) -> Block:
    filled = [(file, batch.records) for file, batch in batches if batch.records]
    parts = [records for _, records in filled] or [pa.RecordBatch.from_pylist([], reading.schema)]
    records = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    names = {name: i for i, name in enumerate(dict.fromkeys(file.name for file, _ in filled))}
    indices = np.repeat(np.array([names[file.name] for file, _ in filled], np.int32), [len(r) for _, r in filled])
    records = records.add_column(0, SOURCE, pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string())))
    rejects = [msgspec.structs.replace(each, file=file.path) for file, batch in batches for each in batch.rejects]
    counts = Counts(read=len(records) + len(rejects), repaired=sum(batch.repaired for _, batch in batches))
    block = Block(records, counts, unit=unit, lines=sum(batch.lines for _, batch in batches))
    return block.with_rejects(rejects).made_with(reading=reading.options)


def _read_file(file: InputFile, unit: Unit, reading: Reading, block_bytes: int) -> Iterator[tuple[Batch, int]]:
    """Each batch, and how many of the unit's bytes in this file lie behind it."""
    try:
        with storage.open_read(file.path) as stream:
            for batch in _batches(stream, file, unit, reading.options, block_bytes):
                yield batch, file.size if stream.closed else stream.tell() - unit.start
    except (OSError, pa.ArrowException) as error:
        _require_unchanged(file)
        raise InputError(f"Cannot read {file.path}: {cause_of(error)}. Fetch it again, or remove it.") from error
    _require_unchanged(file)


def _require_unchanged(file: InputFile) -> None:
    if storage.stat(file.path) != (file.size, file.version):
        raise InputError(f"{file.path} changed while it was read. Run again once it is complete.")


def _batches(stream: BinaryIO, file: InputFile, unit: Unit, options: ReadOptions, size: int) -> Iterator[Batch]:
    head = stream.read(4096)
    stream.seek(0)
    if head.startswith(b"\x1f\x8b"):
        if unit.start:  # The first unit of a file that cannot be split reads all of it.
            return
        inflated = pa.CompressedInputStream(stream, "gzip")
        head = inflated.read(4096)
        chunks: Iterator[bytes] = chain([head], iter(lambda: inflated.read(size), b""))
    else:
        end = file.size if unit.end is None else unit.end
        start = line_start(stream, unit.start, end)
        chunks = _between(stream, start, start if start == end else line_start(stream, end, file.size), size)
    if not unit.start:
        chunks = chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks)
    name = file.name.lower().removesuffix(".gz")
    is_json = name.endswith((".jsonl", ".json", ".ndjson")) or (not name.endswith(".txt") and head.startswith(b'{"'))
    is_json = options.input_format == "jsonl" if options.input_format else is_json
    yield from (read_jsonl if is_json else read_text)(chunks, options)


def _between(stream: BinaryIO, start: int, end: int, size: int) -> Iterator[bytes]:
    stream.seek(start)
    for position in range(start, end, size):
        yield stream.read(min(size, end - position))


def lines_before(unit: Unit) -> int:
    """How many lines of the file precede a unit's first. It reads them all, so it is for error messages only."""
    if not unit.start:
        return 0
    with storage.open_read(unit.files[0].path) as stream:
        return sum(chunk.count(b"\n") for chunk in with_lf(_between(stream, 0, unit.start, BLOCK_BYTES)))
