"""CSV and TSV, which differ only in the delimiter that is tried first.

Every cell is text, as written, and only a label becomes a number. `csv_rows.py` finds the header and the rows.
"""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import Reject, reject
from tokcore.core.errors import plural
from tokcore.core.ragged import cut_bytes
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats.csv_rows import QUOTE, Rows, TableLayout, find_layout, fits, likely_header, split_rows
from tokcore.sources.lines import too_large
from tokcore.sources.streams import HEAD_BYTES, skip

_MOST_ROWS = 1 << 16  # In a batch. All the rows behind an unclosed quote come at once.

# For the judgement of a TSV file's quotes.
_CHUNK_BYTES = 1 << 20  # Fixed, so that the verdict depends on the file alone.
_DECISIVE_LEAD = 1000
_FEWEST_OF_A_HABIT = 10  # Enclosed cells that show a writer's habit. Fewer may all be quoted speech.
_IN_NO_NUMBER = ~np.isin(np.arange(256), list(b"0123456789+-.eENA"))  # R leaves NA unquoted too.


def read(usual_delimiter: str, file: OpenFile) -> Iterator[Batch]:
    if not file.text_head.strip() and len(file.head) < HEAD_BYTES:
        return
    layout = find_layout(file.text_head, file.fields, file.options.columns, usual_delimiter, file.options.quoting)
    if layout.guesses_quotes and quotes_are_text(file, layout):
        layout = layout._replace(quoting="none")
    positions = [layout.position(field) for field in file.fields.all]
    for rows in _rows_of(file, layout, file.batch_bytes):
        if isinstance(rows, Reject):
            yield Batch(None, [rows])
            continue
        for start in range(0, len(rows.ends), _MOST_ROWS):
            part = _data_rows(rows.only(slice(start, start + _MOST_ROWS)), layout)
            part, firsts, rejects = _sound_rows(part, layout, file.max_bytes)
            cells = [_cells(part, firsts, position, layout) for position in positions]
            batch = file.fields.of_cells(part.numbers, cells, part.raw)
            yield batch._replace(rejects=[*rejects, *batch.rejects])


def _rows_of(file: OpenFile, layout: TableLayout, chunk_bytes: int) -> Iterator[Rows | Reject]:
    """A new pass over the rows below the header."""
    return split_rows(skip(file.anew(chunk_bytes).text(), layout.skipped_bytes), layout, file.max_bytes)


def _resembles_a_table(file: OpenFile) -> bool:
    head, options = file.text_head, file.options
    if options.columns or re.split(r"[-_ ]", file.fields.all[0].name.lower())[0].encode() in head[:4096].lower():
        with contextlib.suppress(Unreadable):
            return fits(head, find_layout(head, file.fields, options.columns, "\t", options.quoting))
    return False


def _data_rows(rows: Rows, layout: TableLayout) -> Rows:
    """Leaves out empty rows, and the header where files were joined. A few bytes of each row rule most of them out."""
    rows = rows.only(rows.ends > rows.starts)
    view, starts, lasts = np.frombuffer(rows.data, np.uint8), rows.starts, rows.ends - 1
    is_filler = np.zeros(256, bool)
    is_filler[list(b' \t"' + layout.delimiter)] = True
    probes = (starts, np.minimum(starts + 1, lasts), (starts + rows.ends) // 2, lasts)
    suspects = np.all([is_filler[view[at]] for at in probes], axis=0)
    if len(layout.names) == 1:  # With one column, `""` is how a writer tells an empty text from an empty row.
        suspects &= view[starts] != QUOTE
    lengths, first_bytes, last_bytes = rows.ends - starts, view[starts], view[lasts]
    for repeat in layout.repeats:
        suspects |= (lengths == len(repeat)) & (first_bytes == repeat[0]) & (last_bytes == repeat[-1])
    blank = rb" *+" if layout.delimiter == b"\t" else rb"[ \t]*+"
    cell = rb'(?:""|%b)' % blank if layout.quoted else blank
    empty = re.compile(rb"%b(?:%b%b)*+" % (cell, re.escape(layout.delimiter), cell))
    for row in np.flatnonzero(suspects).tolist():
        suspects[row] = rows.raw(row) in layout.repeats or bool(empty.fullmatch(rows.raw(row)))
    return rows.only(~suspects)


def _sound_rows(rows: Rows, layout: TableLayout, max_bytes: int) -> tuple[Rows, np.ndarray, list[Reject]]:
    """Also gives the index of each sound row's first delimiter."""
    firsts = np.searchsorted(rows.delimiters, rows.starts)
    widths = np.searchsorted(rows.delimiters, rows.ends) - firsts + 1
    unclosed = np.searchsorted(rows.unclosed, rows.ends) > np.searchsorted(rows.unclosed, rows.starts)
    unclosed &= not layout.guesses_quotes
    large = rows.ends - rows.starts > max_bytes
    faulty, rejects = large | unclosed | (widths != len(layout.names)), []
    for row in np.flatnonzero(faulty).tolist():
        number, raw = int(rows.numbers[row]), rows.raw(row)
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
    return rows.only(~faulty), firsts[~faulty], rejects


def _cells(rows: Rows, firsts: np.ndarray, position: int | None, layout: TableLayout) -> pa.Array:
    if position is None:
        return pa.nulls(len(rows.ends), pa.large_binary())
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


# Whether a TSV file's quotes enclose cells or are text. Both kinds of file are common.


class _QuoteCounts(NamedTuple):
    """How many cells use quotes in each way."""

    bare: int = 0  # With a quote that does not enclose the cell, which a writer that quotes would never leave.
    enclosed: int = 0
    needed: int = 0  # Enclosed, and holding a quote, a tab, a line end or nothing.
    plain: int = 0  # Filled, and with no quote.
    words: int = 0  # Plain, and no number.


def quotes_are_text(file: OpenFile, layout: TableLayout) -> bool:
    """The file is read an extra time, as far as is needed."""
    if b'"' in layout.header or not any(b'"' in chunk for chunk in file.anew(_CHUNK_BYTES).text()):
        return False
    total = _QuoteCounts()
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
        for rows in _rows_of(file, layout, _CHUNK_BYTES):
            if isinstance(rows, Rows) and not rows.data.isspace():
                yield _count_quotes(rows, layout) if b'"' in rows.data else _QuoteCounts(plain=1, words=1)
    except Unreadable:  # A quote that is never closed. Other damage comes up again when the records are read.
        yield _QuoteCounts(bare=1)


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
