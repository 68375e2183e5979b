"""Plans the reading of the input, from a sample of it, and reads each unit as numbered blocks."""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import BLOCK_BYTES, Block, Position
from tokcore.core.columns import LABEL, LINE, SOURCE, step_field
from tokcore.core.counts import Counts
from tokcore.core.errors import InputError
from tokcore.core.runtime import read_ahead
from tokcore.core.schema import SCALARS
from tokcore.core.units import InputFile, Unit, UnitSizes, cut_units
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.detection import format_of, format_with_signature, format_with_suffix, may_split, read_file
from tokcore.sources.extraction import USUAL_EXTRACTOR, with_versions
from tokcore.sources.fields import Fields
from tokcore.sources.format import OpenFile
from tokcore.sources.formats import warc
from tokcore.sources.lines import count_lines
from tokcore.sources.options import ReadOptions
from tokcore.sources.stored import StoredInput, inputs_of
from tokcore.sources.streams import HEAD_BYTES, suffix_of
from tokcore.sources.values import MULTI_HOT, SUGGESTED, common_type, is_nested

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
    cores: int = 1  # How many the reading of one unit may keep busy. It never changes the records.
    keeps_dropped: bool = False  # Leaves in the records that a format drops, for whoever wants to see them.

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
    blocks = _blocks_of(unit, reading, block_bytes)
    # A compressed file cannot be divided among the workers, but it can be unpacked while they tokenize it.
    return read_ahead(blocks) if reading.cores > 1 else blocks


def _blocks_of(unit: Unit, reading: Reading, block_bytes: int) -> Generator[Block, None, None]:
    waiting: list[tuple[InputFile, Batch]] = []
    number = size = reported = finished = 0
    fields, digests = reading.fields(), []
    for stored in inputs_of(unit):
        for batch, position in read_file(stored, reading.options, fields, block_bytes, reading.cores):
            waiting.append((stored.file, batch))
            size += (batch.records.nbytes if batch.records else 16) + 256 * len(batch.rejects)
            if size >= block_bytes // 2:
                progress = max(min(finished + position - unit.start, unit.size), reported)
                yield replace(_block(waiting, unit, reading, number, is_last=False), input_bytes=progress - reported)
                waiting, number, size, reported = [], number + 1, 0, progress
        finished += stored.file.size
        digests.append(stored.digest)
    last = _block(waiting, unit, reading, number, is_last=True)
    yield replace(last, input_bytes=unit.size - reported, position=last.position._replace(digests=tuple(digests)))


def _block(batches: list[tuple[InputFile, Batch]], unit: Unit, reading: Reading, number: int, is_last: bool) -> Block:
    filled = [(file, batch) for file, batch in batches if batch.records]
    parts: list[pa.RecordBatch] = [batch.records for _, batch in filled]
    if len(parts) == 1:
        records = parts[0]
    else:
        records = pa.concat_batches(parts) if parts else pa.RecordBatch.from_pylist([], reading.schema)
    rejects = [
        msgspec.structs.replace(each, file=each.file or file.path) for file, batch in batches for each in batch.rejects
    ]
    counts = Counts(read=len(records) + len(rejects), repaired=sum(batch.repaired for _, batch in batches))
    position = Position(number, is_last, sum(batch.lines for _, batch in batches))
    block = Block(records.add_column(0, SOURCE, _sources_of(filled)), counts, unit=unit, position=position)
    if any(batch.dropped for _, batch in batches) and not reading.keeps_dropped:
        lines = ((batch, line) for _, batch in batches if batch.records for line in batch.records[LINE].to_pylist())
        reasons = np.array([batch.dropped.get(line, "") for batch, line in lines], str)
        block = block.drop({reason: reasons == reason for reason in sorted(set(reasons.tolist()) - {""})})
    return block.with_rejects(rejects).made_with(reading=reading.options)


def _sources_of(batches: list[tuple[InputFile, Batch]]) -> pa.DictionaryArray:
    if batches and batches[0][1].sources:
        return pa.concat_arrays([batch.sources for _, batch in batches]).dictionary_encode()
    names = {name: i for i, name in enumerate(dict.fromkeys(file.name for file, _ in batches))}
    numbers = np.array([names[file.name] for file, _ in batches], np.int32)
    indices = np.repeat(numbers, [len(batch.records or ()) for _, batch in batches])
    return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))


def lines_before(unit: Unit) -> int:
    """How many lines of the file precede a unit's first. It reads them all, so it is for error messages only."""
    if not unit.start or unit.files[0].shard:  # A dataset's records have their true lines.
        return 0
    with StoredInput(unit.files[0], range(unit.start)).open() as source:
        format = format_with_signature(source.read(HEAD_BYTES))
        return 0 if format and format.needs_seeking else count_lines(source, 0, unit.start)


# The sample.


def settle_crawl(files: Sequence[InputFile], options: ReadOptions, keeps_text: bool = False) -> ReadOptions:
    """The options, with an extractor if the input has a WARC. A dataset of text also keeps pages' URLs and dates."""
    by_suffix: dict[str, list[InputFile]] = {}
    for file in files:
        if file.size and not file.shard:
            by_suffix.setdefault(suffix_of(file.name), []).append(file)
    # Only files that may be a crawl's are opened, and of those the first and the last with each suffix.
    named = [suffix for suffix in by_suffix if format_with_suffix(suffix) is warc.FORMAT]
    unnamed = [suffix for suffix in by_suffix if options.input_format or not format_with_suffix(suffix)]
    ends = dict.fromkeys(by_suffix[suffix][end] for suffix in [*named, *unnamed[:2]] for end in (0, -1))
    found = [each for file in ends if (each := _has_responses(file, options)) is not None]
    if extractor := options.extractor or (USUAL_EXTRACTOR if any(found) else None):
        options = msgspec.structs.replace(options, extractor=with_versions(extractor))
    if keeps_text and (found or extractor):
        options = msgspec.structs.replace(options, keep_field=(*warc.USUAL_FIELDS, *options.keep_field))
    return options


def _has_responses(file: InputFile, options: ReadOptions) -> bool | None:
    """None for a file of another format. One that cannot be read says why when it is its turn."""
    stored = StoredInput(file, range(min(file.size, HEAD_BYTES)))
    with suppress(Unreadable, FileNotFoundError), stored.open() as source:
        opened = OpenFile.whole(source, file.name, options)
        if format_of(opened) is warc.FORMAT:
            return warc.has_responses(opened)
    return None


def settle_types(files: Sequence[InputFile], options: ReadOptions, recorded: Mapping[str, str]) -> dict[str, str]:
    """The type of the label and of each kept field. Those in `recorded`, from an earlier run, are kept."""
    columns = [*([LABEL] if options.label_field else []), *options.keep_field]
    types = {column: kind for column, kind in recorded.items() if kind in SCALARS or is_nested(kind)}
    if options.label_type or options.multi_label or (options.label_field and options.parts):
        types[LABEL] = options.label_type or (MULTI_HOT if options.multi_label else "bool")
    unknown = [column for column in columns if column not in types]
    found = _suggestions(files, options, Fields(options, dict.fromkeys(columns, SUGGESTED)), unknown)
    for column in unknown:
        suggestions = found.get(column, Counter())
        if found and not suggestions:
            raise InputError(f"{none_has(files, column)} Check --keep-field.")
        if column == LABEL and options.label_field:
            types[column] = _label_type(suggestions, options, files)
        else:
            types[column] = common_type(suggestions, is_label=False)
    return {column: types[column] for column in columns}


def _label_type(suggestions: Counter[str], options: ReadOptions, files: Sequence[InputFile]) -> str:
    has_lists = any(kind.startswith("[") for kind in suggestions)
    if options.label_names:
        return MULTI_HOT if has_lists else "int"
    if has_lists:
        raise InputError(
            f"In {files[0].path}{' or the other files' if files[1:] else ''}, the field {options.label_field!r} holds "
            "lists. For several classes a text, list all the classes with --label-names. For a tag a word, give it to "
            "--word-label-field. To keep it as it is, use --keep-field."
        )
    return common_type(suggestions, is_label=True)


def missing_fields(files: Sequence[InputFile], options: ReadOptions, names: Sequence[str]) -> list[str]:
    """Those of the steps' fields that no record of the sample has."""
    columns = {step_field(name): name for name in names}
    fields = Fields(options, dict.fromkeys(columns, SUGGESTED), names)
    found = _suggestions(files, options, fields, list(columns))
    return [columns[column] for column, suggestions in found.items() if not suggestions]


def none_has(files: Sequence[InputFile], name: str) -> str:
    """The sentence for a field that the sample lacks."""
    if all(file.shard for file in files) and (shard := files[0].shard):
        return f"No input has a field {name!r}; the first has {', '.join(dict(shard.types))}."
    first, *others = (file.path for file in files if file.size)
    return f"None of the first records in {first}{' or the other files' if others else ''} has a field {name!r}."


def _suggestions(
    files: Sequence[InputFile], options: ReadOptions, fields: Fields, columns: list[str]
) -> dict[str, Counter[str]]:
    """The types that each column's values suggest. Empty if the sample has no record."""
    if not columns:
        return {}
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    names = {field.column: field.name for field in fields.all}
    by_types: dict[tuple[tuple[str, str], ...], list[InputFile]] = {}
    for file in files:
        by_types.setdefault(file.shard.types if file.shard else (), []).append(file)
    for types, alike in by_types.items():
        stored = dict(types)  # A dataset of text knows its own, even where a field's first values are null.
        unknown = [column for column in columns if names[column] not in stored]
        for column in set(columns).difference(unknown):
            found[column][stored[names[column]]] += _SAMPLE_RECORDS
        for records in first_records(alike, options, fields) if unknown else ():
            for column in unknown:
                found[column].update(records[column].drop_null().to_pylist())
    return found


def first_records(files: Sequence[InputFile], options: ReadOptions, fields: Fields) -> Iterator[pa.RecordBatch]:
    """The sample: the first records of some files that are spread over the input."""
    filled = [file for file in files if file.size]
    spread = dict.fromkeys(filled[(len(filled) - 1) * i // (_SAMPLE_FILES - 1)] for i in range(_SAMPLE_FILES) if filled)
    for file in spread:
        yield from _sample(file, options, fields)


def _sample(file: InputFile, options: ReadOptions, fields: Fields) -> Iterator[pa.RecordBatch]:
    wanted = _SAMPLE_RECORDS
    with closing(read_file(StoredInput(file, range(file.size)), options, fields, _CHUNK_BYTES)) as batches:
        for count, (batch, _) in enumerate(batches, 1):
            if batch.records:
                yield batch.records.slice(0, wanted)
            wanted -= len(batch.records or ()) + len(batch.rejects)
            if wanted <= 0 or count == _MOST_BATCHES:
                return
