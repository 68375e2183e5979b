"""Judges whether a TSV file's quotes enclose cells or are text. Both kinds of file are common."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokcore.sources.batch import Unreadable
from tokcore.sources.chunks import skip
from tokcore.sources.format import OpenFile
from tokcore.sources.formats.csv.layout import TableLayout
from tokcore.sources.formats.csv.rows import QUOTE, Rows, split_rows

_CHUNK_BYTES = 1 << 20  # Fixed, so that the verdict depends on the file alone.
_DECISIVE_LEAD = 1000
_FEWEST_OF_A_HABIT = 10  # Enclosed cells. Fewer may all be speech by chance.
_IN_NO_NUMBER = ~np.isin(np.arange(256), list(b"0123456789+-.eENA"))  # R leaves NA unquoted too.


class _Tally(NamedTuple):
    """Cells, by their quotes."""

    bare: int  # No writer that quotes would have left these.
    enclosed: int
    needed: int  # Enclosed, and holding a quote, a tab, a line end or nothing.
    plain: int  # Filled, and with no quote.
    words: int  # Plain, and no number.


def quotes_are_text(file: OpenFile, layout: TableLayout) -> bool:
    """For a file whose first bytes left that open. It is read once more, as far as is needed."""
    if not (layout.guesses_quotes and layout.quoted) or b'"' in layout.header:
        return False
    if not any(b'"' in chunk for chunk in file.anew(_CHUNK_BYTES).text()):
        return False
    total = _Tally(0, 0, 0, 0, 0)
    for tally in _tallies(file, layout):
        total = _Tally(*map(sum, zip(total, tally, strict=True)))
        if abs(total.bare - total.needed) >= _DECISIVE_LEAD:
            break
    return total.bare > total.needed if total.bare or total.needed else not _quotes_everything(total, layout)


def _quotes_everything(total: _Tally, layout: TableLayout) -> bool:
    """A writer quotes the cells that need it, or all, or all but numbers. The last kind quotes a header too."""
    if layout.header:
        return not total.plain and len(layout.names) > 1
    return not total.plain or (not total.words and total.enclosed >= _FEWEST_OF_A_HABIT)


def has_enclosed_cells(file: OpenFile, layout: TableLayout) -> bool:
    return any(tally.enclosed for tally in _tallies(file, layout))


def _tallies(file: OpenFile, layout: TableLayout) -> Iterator[_Tally]:
    try:
        for rows in split_rows(skip(file.anew(_CHUNK_BYTES).text(), layout.skipped_bytes), layout, file.max_bytes):
            if isinstance(rows, Rows) and not rows.data.isspace():
                yield _tally(rows, layout) if b'"' in rows.data else _Tally(0, 0, 0, 1, 1)
    except Unreadable:  # A quote that is never closed. Other damage comes up again when the records are read.
        yield _Tally(1, 0, 0, 0, 0)


def _tally(rows: Rows, layout: TableLayout) -> _Tally:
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
    return _Tally(*(int(np.count_nonzero(each)) for each in kinds))
