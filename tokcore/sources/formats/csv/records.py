"""CSV and TSV. Every cell is text, as written; only a label becomes a number."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import Reject, reject
from tokcore.core.errors import plural
from tokcore.core.ragged import cut_bytes
from tokcore.sources.batch import Batch
from tokcore.sources.chunks import skip
from tokcore.sources.decoding import as_strings, invalid_encoding
from tokcore.sources.fields import MISSING, Fields, Row
from tokcore.sources.formats.csv.layout import TableLayout
from tokcore.sources.formats.csv.rows import QUOTE, Rows, split_rows
from tokcore.sources.lines import too_large
from tokcore.sources.values import nulls_in

_MOST_ROWS = 1 << 16  # In a batch. All the rows behind an unclosed quote come at once.


def read_csv(chunks: Iterable[bytes], fields: Fields, max_bytes: int, layout: TableLayout) -> Iterator[Batch]:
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
