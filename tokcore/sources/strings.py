"""Reads all the strings of each record, from a file in any format, without being told what its fields are called."""

from collections.abc import Iterator, Sequence
from typing import Any

from tokcore.core.blocks import BLOCK_BYTES, mend_surrogates
from tokcore.core.columns import LINE, TEXT
from tokcore.core.errors import InputError, printable
from tokcore.core.units import InputFile
from tokcore.sources.detection import field_names, read_file
from tokcore.sources.fields import WHOLE_RECORD, Fields
from tokcore.sources.formats.csv_rows import numbered
from tokcore.sources.options import ReadOptions
from tokcore.sources.values import values_of_any

_LONGEST_NAME = 40


def strings_in(file: InputFile, wanted: Sequence[str], flag: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's line and strings, at any depth: those in the `wanted` fields, or else all. Text has no fields."""
    names = field_names(file, ReadOptions())
    options = ReadOptions(columns=tuple(names) if names == numbered(len(names)) else ())
    names = [name for name in names if name.strip()]
    chosen = [name for name in wanted if names == [WHOLE_RECORD] or _is_among(name, names)] if wanted else names
    if names and not chosen:
        raise _none_of(file, wanted, flag, names)
    fields = Fields.only(chosen) if names else Fields(options, {})
    records = filled = 0
    for batch, _ in read_file(file, range(file.size), options, fields, BLOCK_BYTES):
        for each in batch.rejects:
            raise InputError(f"{file.path}, line {each.line}: {each.detail}")
        if rows := batch.records:
            columns = [values_of_any(rows[each.column]) for each in fields.all] if names else [rows[TEXT].to_pylist()]
            for line, *values in zip(rows[LINE].to_pylist(), *columns, strict=True):
                strings = [mend_surrogates(each) for each in _strings(values) if each.strip()]
                records, filled = records + 1, filled + bool(strings)
                if strings or names:
                    yield line, strings
    if wanted and names and records and not filled:
        raise _none_of(file, wanted, flag, ())


def _is_among(name: str, names: Sequence[str]) -> bool:
    return not {name.casefold(), name.partition(".")[0].casefold()}.isdisjoint(
        each.strip().casefold() for each in names
    )


def _none_of(file: InputFile, wanted: Sequence[str], flag: str, names: Sequence[str]) -> InputError:
    has = f" It has {printable(', '.join(name[:_LONGEST_NAME] for name in names[:20]))}." if names else ""
    return InputError(
        f"{file.path} has no text in {' or '.join(map(repr, wanted))}.{has} "
        f"Add its own fields to {flag}, or leave that out to take every field."
    )


def _strings(value: Any) -> Iterator[str]:
    """An answer can also be a whole number, or a key with its score, as in {"the barn owl": 0}."""
    if isinstance(value, str):
        yield value
    elif type(value) is int:
        yield str(value)
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _strings(key if isinstance(each, int | float) and " " in str(key) else each)
