"""Plans the reading of the input, from a sample of it, and reads each unit as numbered blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import BLOCK_BYTES, Block, Position
from tokcore.core.columns import LABEL, SOURCE, step_field
from tokcore.core.counts import Counts
from tokcore.core.errors import InputError
from tokcore.core.units import InputFile, Unit, UnitSizes, cut_units
from tokcore.sources.batch import Batch
from tokcore.sources.detection import format_with_signature, may_split, read_file
from tokcore.sources.fields import Fields
from tokcore.sources.lines import count_lines
from tokcore.sources.options import ReadOptions
from tokcore.sources.streams import HEAD_BYTES, StoredInput, inputs_of
from tokcore.sources.values import SUGGESTED, common_type, is_type

UNIT_SIZES = UnitSizes()

# The limits of the sample that settles the fields' types.
_SAMPLE_FILES = 16
_SAMPLE_RECORDS = 1000  # Of each file.
_CHUNK_BYTES = 1 << 16
_MOST_BATCHES = 64


class Reading(msgspec.Struct, frozen=True):
    """The reading options, and what planning has settled so that every shard has the same columns."""

    options: ReadOptions
    field_types: dict[str, str] = {}  # By column: `label`, and each kept field.
    step_fields: tuple[str, ...] = ()  # Those that steps have asked for.

    @property
    def schema(self) -> pa.Schema:
        return self.fields().schema

    def fields(self) -> Fields:
        return Fields(self.options, self.field_types, self.step_fields)


def plan_units(files: Iterable[InputFile]) -> list[Unit]:
    return list(cut_units(files, may_split, UNIT_SIZES))


def plan_reading(files: Sequence[InputFile], options: ReadOptions, recorded: Mapping[str, str]) -> Reading:
    return Reading(options, settle_types(files, options, recorded))


def read_unit(unit: Unit, reading: Reading, block_bytes: int = BLOCK_BYTES) -> Iterator[Block]:
    """Yields at least one block, even for an empty unit. The last one is marked `is_last`."""
    waiting: list[tuple[InputFile, Batch]] = []
    number = size = reported = finished = 0
    fields = reading.fields()
    for stored in inputs_of(unit):
        file = stored.file
        for batch, position in read_file(file, stored.span, reading.options, fields, block_bytes, stored):
            waiting.append((file, batch))
            size += (batch.records.nbytes if batch.records else 16) + 256 * len(batch.rejects)
            if size >= block_bytes // 2:
                progress = max(min(finished + position - unit.start, unit.size), reported)
                yield replace(_block(waiting, unit, reading, number, is_last=False), input_bytes=progress - reported)
                waiting, number, size, reported = [], number + 1, 0, progress
        finished += file.size
    yield replace(_block(waiting, unit, reading, number, is_last=True), input_bytes=unit.size - reported)


def _block(batches: list[tuple[InputFile, Batch]], unit: Unit, reading: Reading, number: int, is_last: bool) -> Block:
    filled = [(file, batch.records) for file, batch in batches if batch.records]
    parts = [records for _, records in filled] or [pa.RecordBatch.from_pylist([], reading.schema)]
    records = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    names = {name: i for i, name in enumerate(dict.fromkeys(file.name for file, _ in filled))}
    indices = np.repeat(np.array([names[file.name] for file, _ in filled], np.int32), [len(r) for _, r in filled])
    records = records.add_column(0, SOURCE, pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string())))
    rejects = [msgspec.structs.replace(each, file=file.path) for file, batch in batches for each in batch.rejects]
    counts = Counts(read=len(records) + len(rejects), repaired=sum(batch.repaired for _, batch in batches))
    block = Block(
        records, counts, unit=unit, position=Position(number, is_last, sum(batch.lines for _, batch in batches))
    )
    return block.with_rejects(rejects).made_with(reading=reading.options)


def lines_before(unit: Unit) -> int:
    """How many lines of the file precede a unit's first. It reads them all, so it is for error messages only."""
    if not unit.start:
        return 0
    with StoredInput(unit.files[0], range(unit.start)).open() as source:
        format = format_with_signature(source.read(HEAD_BYTES))
        return 0 if format and format.needs_seeking else count_lines(source, 0, unit.start)


# The sample.


def settle_types(files: Sequence[InputFile], options: ReadOptions, recorded: Mapping[str, str]) -> dict[str, str]:
    """The type of the label and of each kept field. Those in `recorded`, from an earlier run, are kept."""
    columns = [*([LABEL] if options.label_field else []), *options.keep_field]
    types = {column: recorded[column] for column in columns if is_type(recorded.get(column, ""))}
    if options.label_type or options.label_names:
        types[LABEL] = options.label_type or "int"
    if unknown := [column for column in columns if column not in types]:
        fields = Fields(options, dict.fromkeys(columns, SUGGESTED))
        found = _suggestions(files, options, fields, unknown)
        for column in unknown:
            suggestions = found.get(column, Counter())
            if found and not suggestions:
                raise InputError(f"{none_has(files, column)} Check --keep-field.")
            types[column] = common_type(suggestions, is_label=column == LABEL and bool(options.label_field))
    return {column: types[column] for column in columns}


def missing_fields(files: Sequence[InputFile], options: ReadOptions, names: Sequence[str]) -> list[str]:
    """Those of the steps' fields that no record of the sample has."""
    columns = {step_field(name): name for name in names}
    fields = Fields(options, dict.fromkeys(columns, SUGGESTED), names)
    found = _suggestions(files, options, fields, list(columns)) if names else {}
    return [columns[column] for column, suggestions in found.items() if not suggestions]


def none_has(files: Sequence[InputFile], name: str) -> str:
    """The sentence for a field that the sample lacks."""
    first, *others = (file.path for file in files if file.size)
    return f"None of the first records in {first}{' or the other files' if others else ''} has a field {name!r}."


def _suggestions(
    files: Sequence[InputFile], options: ReadOptions, fields: Fields, columns: list[str]
) -> dict[str, Counter[str]]:
    """The types that each column's values suggest. Empty if the sample has no record."""
    filled = [file for file in files if file.size]
    spread = dict.fromkeys(filled[(len(filled) - 1) * i // (_SAMPLE_FILES - 1)] for i in range(_SAMPLE_FILES) if filled)
    found: dict[str, Counter[str]] = {}
    for records in (each for file in spread for each in _sample(file, options, fields)):
        for column in columns:
            found.setdefault(column, Counter()).update(records[column].drop_null().to_pylist())
    return found


def _sample(file: InputFile, options: ReadOptions, fields: Fields) -> Iterator[pa.RecordBatch]:
    wanted = _SAMPLE_RECORDS
    with closing(read_file(file, range(file.size), options, fields, _CHUNK_BYTES)) as batches:
        for count, (batch, _) in enumerate(batches, 1):
            if batch.records:
                yield batch.records.slice(0, wanted)
            wanted -= len(batch.records or ()) + len(batch.rejects)
            if wanted <= 0 or count == _MOST_BATCHES:
                return
