"""The files that a job reads beside its input, such as a benchmark or a list of ids.

No options describe them, so their encoding, format and columns are all found from their content, by the same code as
the input's. Nothing in such a file may be passed over, so what would be a reject in the input is an error here.
"""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tokcore import storage
from tokcore.core.blocks import BLOCK_BYTES, mend_surrogates
from tokcore.core.columns import LINE, TEXT
from tokcore.core.errors import InputError, UsageError, printable
from tokcore.core.units import InputFile
from tokcore.sources.batch import MissingColumn, Unreadable
from tokcore.sources.detection import format_of, format_with_signature, read_file
from tokcore.sources.fields import WHOLE_RECORD, Fields
from tokcore.sources.format import OpenFile
from tokcore.sources.formats import warc
from tokcore.sources.formats.csv_rows import TableLayout, find_layout, folded, numbered, small_rows
from tokcore.sources.lines import Lines, split_lines
from tokcore.sources.options import ReadOptions
from tokcore.sources.stored import StoredInput
from tokcore.sources.streams import HEAD_BYTES, InputStream, is_utf8
from tokcore.sources.values import values_of_any

_LONGEST_NAME = 40
_NOT_TEXT = re.compile(rb"[\0\x1b]")  # The second starts a terminal's colours.


# Benchmarks.


def strings_in(file: InputFile, wanted: Sequence[str], flag: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's line and strings, at any depth: those in the `wanted` fields, or else all. Text has no fields."""
    names = _field_names(file)
    options = ReadOptions(columns=tuple(names) if names == numbered(len(names)) else ())
    names = [name for name in names if name.strip()]
    chosen = [name for name in wanted if names == [WHOLE_RECORD] or _is_among(name, names)] if wanted else names
    if names and not chosen:
        raise _none_of(file, wanted, flag, names)
    fields = Fields.only(chosen) if names else Fields(options, {})
    records = filled = 0
    for batch, _ in read_file(StoredInput(file, range(file.size)), options, fields, BLOCK_BYTES):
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


def _field_names(file: InputFile) -> list[str]:
    if file.shard:
        return [name for name, _ in file.shard.types]
    with StoredInput(file, range(file.size)).open_as_planned() as source:
        opened = OpenFile.whole(source, file.name, ReadOptions())
        format = format_of(opened)
        return format.field_names(opened) if format else []


def _is_among(name: str, names: Sequence[str]) -> bool:
    own = {each.strip().casefold() for each in names}
    return name.casefold() in own or name.partition(".")[0].casefold() in own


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


# Lists. A list may be private, so it is read from memory, and a message names a line but never quotes it.


def lines_in(data: bytes, shown: str) -> list[str]:
    """The lines of a text file, with their line ends. `shown` is what messages call the file."""
    file = OpenFile.whole(InputStream(io.BytesIO(data), shown, len(data)), shown, ReadOptions(), BLOCK_BYTES)
    if file.compression or _NOT_TEXT.search(file.text_head[:1000]):
        raise UsageError(f"{shown} is not plain text. Save it as UTF-8 text or CSV, not compressed.")
    lines = b"".join(file.text()).splitlines(keepends=True)
    try:
        return [line.decode() for line in lines]
    except UnicodeDecodeError:
        number = next(number for number, line in enumerate(lines, 1) if not is_utf8(line))
    raise UsageError(f"{shown}, line {number}: not valid {file.encoding.upper()}. Save the file as UTF-8.")


def streamed_lines(path: str, shown: str, longest: int) -> Iterator[Lines]:
    """For a list that is large, and may be compressed. Bytes that are not valid in its encoding stay invalid."""
    options, size = ReadOptions(input_format="text"), getattr(storage.stat(path), "size", 0)
    try:
        with storage.open_read(path) as stream:
            file = OpenFile.whole(InputStream(stream, path, size), path, options, BLOCK_BYTES)
            format_of(file)  # It refuses archives and the like.
            for lines in split_lines(file.text(), longest):
                if not isinstance(lines, Lines):
                    raise UsageError(f"{shown}, line {lines.line}: over {longest:,} bytes. Put one entry on each line.")
                yield lines
    except Unreadable as error:
        raise UsageError(f"{shown} {error}") from error


def line_at(path: str, number: int) -> bytes | None:
    """None past the file's end, or if it is of a format that has no lines."""
    if format_with_signature(storage.read_bytes(path, 0, HEAD_BYTES)) in (None, warc.FORMAT):
        for lines in streamed_lines(path, path, sys.maxsize):
            if number < lines.first + len(lines.ends):
                return lines.line(number - lines.first)
    return None


def table_with(names: Sequence[str], first_lines: Sequence[str]) -> TableLayout | None:
    """None unless one of these lines is a header of several columns, with one of `names` among them."""
    head = "".join(first_lines).encode()[:HEAD_BYTES]
    for name in names:
        with contextlib.suppress(MissingColumn):
            layout = find_layout(head, Fields.only([name]), columns=(), usual=",", quoting="standard")
            if len(layout.names) > 1:
                return layout
    return None


def cells_under(
    names: Sequence[str], table: TableLayout, lines: Sequence[str], shown: str
) -> Iterator[tuple[int, str | None]]:
    """Those of each row that is not empty, with the line that it begins on. A cell is None if its row ends before it.

    The input's reader would reject every short row. In a list, people append an id and leave the other cells out.
    """
    places = [place for place, name in enumerate(table.names) if folded(name) in map(folded, names)]
    raw, number = [line.encode() for line in lines], table.skipped_lines + 1
    try:
        for row in small_rows(raw, table.delimiter.decode(), table.skipped_lines, quoted=True, strict=True):
            if any(row.cells[len(table.names) :]):
                raise csv.Error("it has more cells than the header")
            if any(row.cells):
                yield from ((number, row.cells[at] if at < len(row.cells) else None) for at in places)
            number = row.end + 1
    except csv.Error as error:
        raise UsageError(f"{shown}, line {number}: {error}. Mend the quotes in the table.") from None
