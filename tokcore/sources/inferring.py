"""Settles the types of the label and the kept fields, from a bounded sample."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import pyarrow as pa

from tokcore.core.columns import LABEL, step_field
from tokcore.core.errors import InputError
from tokcore.core.units import InputFile
from tokcore.sources.fields import Fields
from tokcore.sources.opening import read_file
from tokcore.sources.options import ReadOptions
from tokcore.sources.values import SUGGESTED, common_type, is_type

SAMPLE_FILES = 16
SAMPLE_RECORDS = 1000  # Of each file.
_CHUNK_BYTES = 1 << 16
_MOST_BATCHES = 64


def settle_types(files: Sequence[InputFile], options: ReadOptions, recorded: Mapping[str, str]) -> dict[str, str]:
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
    first, *others = (file.path for file in files if file.size)
    return f"None of the first records in {first}{' or the other files' if others else ''} has a field {name!r}."


def _suggestions(
    files: Sequence[InputFile], options: ReadOptions, fields: Fields, columns: list[str]
) -> dict[str, Counter[str]]:
    """The types that each column's values suggest. Empty if the sample has no record."""
    filled = [file for file in files if file.size]
    spread = dict.fromkeys(filled[(len(filled) - 1) * i // (SAMPLE_FILES - 1)] for i in range(SAMPLE_FILES) if filled)
    found: dict[str, Counter[str]] = {}
    for records in (each for file in spread for each in _sample(file, options, fields)):
        for column in columns:
            found.setdefault(column, Counter()).update(records[column].drop_null().to_pylist())
    return found


def _sample(file: InputFile, options: ReadOptions, fields: Fields) -> Iterator[pa.RecordBatch]:
    wanted = SAMPLE_RECORDS
    with closing(read_file(file, range(file.size), options, fields, _CHUNK_BYTES)) as batches:
        for count, (batch, _) in enumerate(batches, 1):
            if batch.records:
                yield batch.records.slice(0, wanted)
            wanted -= len(batch.records or ()) + len(batch.rejects)
            if wanted <= 0 or count == _MOST_BATCHES:
                return
