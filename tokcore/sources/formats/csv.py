"""CSV and TSV, which differ only in the delimiter that is tried first.

Every cell is text, as written, and only a label becomes a number. `csv_rows.py` finds the header and the rows.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import Reject, reject
from tokcore.core.errors import plural
from tokcore.core.ragged import cut_bytes
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.fields import MISSING, Fields, Row
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats.csv_rows import QUOTE, Rows, TableLayout, find_layout, fits, likely_header, split_rows
from tokcore.sources.lines import too_large
from tokcore.sources.streams import HEAD_BYTES, as_strings, invalid_encoding, skip
from tokcore.sources.values import nulls_in

_MOST_ROWS = 1 << 16  # In a batch. All the rows behind an unclosed quote come at once.

# For the judgement of a TSV file's quotes.
_CHUNK_BYTES = 1 << 20  # Fixed, so that the verdict depends on the file alone.
_DECISIVE_LEAD = 1000
_FEWEST_OF_A_HABIT = 10  # Enclosed cells that show a writer's habit. Fewer may all be quoted speech.
_IN_NO_NUMBER = ~np.isin(np.arange(256), list(b"0123456789+-.eENA"))  # R leaves NA unquoted too.


def read(usual_delimiter: str, file: OpenFile) -> Iterator[Batch]:
    if layout := _layout(usual_delimiter, file):
        if quotes_are_text(file, layout):
            layout = layout._replace(quoted=False)
        yield from _read_csv(file.anew(file.batch_bytes).text(), file.fields, file.max_bytes, layout)


def _layout(usual_delimiter: str, file: OpenFile) -> TableLayout | None:
    if not file.text_head.strip() and len(file.head) < HEAD_BYTES:
        return None
    return find_layout(file.text_head, file.fields, file.options.columns, usual_delimiter, file.options.quoting)


def _resembles_a_table(file: OpenFile) -> bool:
    head, options = file.text_head, file.options
    if options.columns or re.split(r"[-_ ]", file.fields.all[0].name.lower())[0].encode() in head[:4096].lower():
        with contextlib.suppress(Unreadable):
            return fits(head, find_layout(head, file.fields, options.columns, "\t", options.quoting))
    return False


def _read_csv(chunks: Iterable[bytes], fields: Fields, max_bytes: int, layout: TableLayout) -> Iterator[Batch]:
    positions = [layout.position(field) for field in fields.all]
    for rows in split_rows(skip(chunks, layout.skipped_bytes), layout, max_bytes):
        if isinstance(rows, Reject):
            yield Batch(None, [rows])
            continue
        for start in range(0, len(rows.ends), _MOST_ROWS):
            part = _data_rows(_only(rows, slice(start, start + _MOST_ROWS)), layout)
            part, firsts, rejects = _sound_rows(part, layout, max_bytes)
            cells = [None if position is None else _cells(part, firsts, position, layout) for position in positions]
            batch = _records(part, cells, fields)
            yield batch._replace(rejects=[*rejects, *batch.rejects])


def _only(rows: Rows, wanted: np.ndarray | slice) -> Rows:
    return rows._replace(numbers=rows.numbers[wanted], starts=rows.starts[wanted], ends=rows.ends[wanted])


def _data_rows(rows: Rows, layout: TableLayout) -> Rows:
    """Leaves out empty rows, and the header where files were joined."""
    rows = _only(rows, rows.ends > rows.starts)
    view, is_filler = np.frombuffer(rows.data, np.uint8), np.zeros(256, bool)
    is_filler[list(b' \t"' + layout.delimiter)] = True
    suspects = is_filler[view[rows.starts]] & is_filler[view[rows.ends - 1]]
    suspects &= (
        is_filler[view[(rows.starts + rows.ends) // 2]] & is_filler[view[np.minimum(rows.starts + 1, rows.ends - 1)]]
    )
    if len(layout.names) > 1 and layout.header:
        alike = (view[rows.starts] == layout.header[0]) & (view[rows.ends - 1] == layout.header[-1])
        suspects |= alike & (rows.ends - rows.starts == len(layout.header))
    if len(layout.names) == 1:  # With one column, `""` is how a writer tells an empty text from an empty row.
        suspects &= view[rows.starts] != QUOTE
    blank = rb" *+" if layout.delimiter == b"\t" else rb"[ \t]*+"
    cell = rb'(?:""|%b)' % blank if layout.quoted else blank
    empty = re.compile(rb"%b(?:%b%b)*+" % (cell, re.escape(layout.delimiter), cell))
    for row in np.flatnonzero(suspects).tolist():
        raw = rows.data[rows.starts[row] : rows.ends[row]]
        suspects[row] = raw == layout.header or bool(empty.fullmatch(raw))
    return _only(rows, ~suspects)


def _sound_rows(rows: Rows, layout: TableLayout, max_bytes: int) -> tuple[Rows, np.ndarray, list[Reject]]:
    """Also gives the index of each sound row's first delimiter."""
    firsts = np.searchsorted(rows.delimiters, rows.starts)
    widths = np.searchsorted(rows.delimiters, rows.ends) - firsts + 1
    unclosed = np.searchsorted(rows.unclosed, rows.ends) > np.searchsorted(rows.unclosed, rows.starts)
    unclosed &= not layout.guesses_quotes
    large = rows.ends - rows.starts > max_bytes
    faulty, rejects = large | unclosed | (widths != len(layout.names)), []
    for row in np.flatnonzero(faulty).tolist():
        number, raw = int(rows.numbers[row]), rows.data[rows.starts[row] : rows.ends[row]]
        if large[row]:
            rejects.append(too_large(number, raw, max_bytes))
        elif unclosed[row]:
            detail = 'a quote opens a cell but does not close it. Close it, and write a quote inside the cell as "".'
            rejects.append(reject(number, "malformed_csv", detail, raw))
        else:
            cure = "Quote cells that hold the delimiter" if widths[row] > len(layout.names) else "Mend the row"
            if number == layout.skipped_lines + 1 and (layout.header or not layout.skipped_lines):
                cure += f", or delete line {layout.skipped_lines or 1} if it is a title"
            last = number + len(raw.splitlines()) - 1
            extent = f", which a quote carries on to line {last}," if last > number else ""
            detail = f"the row{extent} has {plural(widths[row], 'cell')}, not {len(layout.names)}. {cure}."
            rejects.append(reject(number, "wrong_cell_count", detail, raw))
    return _only(rows, ~faulty), firsts[~faulty], rejects


def _cells(rows: Rows, firsts: np.ndarray, position: int, layout: TableLayout) -> pa.Array:
    view = np.frombuffer(rows.data, np.uint8)
    starts = rows.delimiters[firsts + position - 1] + 1 if position else rows.starts
    ends = rows.delimiters[firsts + position] if position < len(layout.names) - 1 else rows.ends
    if layout.spaced and position:
        starts = starts + (view[starts] == ord(" "))
    quoted = (view[starts] == QUOTE) & layout.quoted
    if len(rows.unclosed):
        quoted &= ~np.isin(starts, rows.unclosed)
    cells = cut_bytes(rows.data, starts + quoted, ends - quoted)
    if quoted.any() and b'""' in rows.data:
        undoubled = pc.replace_substring(cells, '""', '"')
        cells = undoubled if quoted.all() else pc.if_else(quoted, undoubled, cells)
    return cells


def _records(rows: Rows, cells: list[pa.Array | None], fields: Fields) -> Batch:
    columns = [pa.nulls(len(rows.ends), pa.string()) if raw is None else as_strings(raw) for raw in cells]
    invalid = np.any([nulls_in(column) for column, raw in zip(columns, cells, strict=True) if raw is not None], axis=0)

    def row_at(row: int) -> Row | Reject:
        number, raw = int(rows.numbers[row]), rows.data[rows.starts[row] : rows.ends[row]]
        if invalid[row]:
            return invalid_encoding(number, raw)
        found = [column[row].as_py() for column in columns]
        return Row(number, [MISSING if value is None else value for value in found], raw, cells=True)

    return fields.of_columns(rows.numbers, columns, row_at, invalid)


# Whether a TSV file's quotes enclose cells or are text. Both kinds of file are common.


class _QuoteCounts(NamedTuple):
    """How many cells use quotes in each way."""

    bare: int  # With a quote that does not enclose the cell, which a writer that quotes would never leave.
    enclosed: int
    needed: int  # Enclosed, and holding a quote, a tab, a line end or nothing.
    plain: int  # Filled, and with no quote.
    words: int  # Plain, and no number.


def quotes_are_text(file: OpenFile, layout: TableLayout) -> bool:
    """For a file whose first bytes do not settle it. The file is read an extra time, as far as is needed."""
    if not (layout.guesses_quotes and layout.quoted) or b'"' in layout.header:
        return False
    if not any(b'"' in chunk for chunk in file.anew(_CHUNK_BYTES).text()):
        return False
    total = _QuoteCounts(0, 0, 0, 0, 0)
    for counts in _counts_by_chunk(file, layout):
        total = _QuoteCounts(*map(sum, zip(total, counts, strict=True)))
        if abs(total.bare - total.needed) >= _DECISIVE_LEAD:
            break
    return total.bare > total.needed if total.bare or total.needed else not _quotes_everything(total, layout)


def _quotes_everything(total: _QuoteCounts, layout: TableLayout) -> bool:
    """A writer quotes the cells that need it, or all, or all but numbers. The last kind quotes a header too."""
    if layout.header:
        return not total.plain and len(layout.names) > 1
    return not total.plain or (not total.words and total.enclosed >= _FEWEST_OF_A_HABIT)


def _counts_by_chunk(file: OpenFile, layout: TableLayout) -> Iterator[_QuoteCounts]:
    try:
        for rows in split_rows(skip(file.anew(_CHUNK_BYTES).text(), layout.skipped_bytes), layout, file.max_bytes):
            if isinstance(rows, Rows) and not rows.data.isspace():
                yield _count_quotes(rows, layout) if b'"' in rows.data else _QuoteCounts(0, 0, 0, 1, 1)
    except Unreadable:  # A quote that is never closed. Other damage comes up again when the records are read.
        yield _QuoteCounts(1, 0, 0, 0, 0)


def _count_quotes(rows: Rows, layout: TableLayout) -> _QuoteCounts:
    view = np.frombuffer(rows.data, np.uint8)
    delimiters = rows.delimiters[(rows.delimiters >= rows.starts[0]) & (rows.delimiters < rows.ends[-1])]
    starts, ends = np.sort(np.append(rows.starts, delimiters + 1)), np.sort(np.append(rows.ends, delimiters))
    if layout.spaced:
        starts = starts + (view[starts] == ord(" "))

    def in_each_cell(marks: np.ndarray) -> np.ndarray:
        positions = np.flatnonzero(marks)
        return np.searchsorted(positions, ends) - np.searchsorted(positions, starts)

    quotes = in_each_cell(view == QUOTE)
    breaks = in_each_cell((view == ord("\t")) | (view == ord("\n")) | (view == ord("\r")))
    enclosed = (view[starts] == QUOTE) & ~np.isin(starts, rows.unclosed)
    needed, plain = enclosed & ((quotes + breaks > 2) | (ends - starts == 2)), (quotes == 0) & (ends > starts)
    words = plain if layout.header else plain & (in_each_cell(_IN_NO_NUMBER[view]) > 0)
    kinds = ((quotes > 0) & ~enclosed, enclosed, needed, plain, words)
    return _QuoteCounts(*(int(np.count_nonzero(each)) for each in kinds))


CSV = InputFormat(
    partial(read, ","),
    ("csv",),
    uncut_suffixes=("csv",),
    field_names=lambda file: likely_header(file.text_head, ","),
)
TSV = InputFormat(
    partial(read, "\t"),
    ("tsv", "tab"),
    resembles=_resembles_a_table,
    uncut_suffixes=("tsv",),
    field_names=lambda file: likely_header(file.text_head, "\t"),
)
