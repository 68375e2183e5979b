"""The shape of a CSV or TSV file: its delimiter and header, and where its rows and cells lie.

Arrow's CSV reader is not used, because it gives no line numbers where cells hold line ends, and reads on past an
unclosed quote.
"""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.counts import Reject, reject
from tokcore.sources.batch import MissingColumn, Unreadable
from tokcore.sources.fields import Fields, InputField
from tokcore.sources.lines import too_large
from tokcore.sources.streams import HEAD_BYTES

_DELIMITERS = ",\t;|"
_HINT = re.compile(rb'"?sep=([\t!#-~])"?[,;\t]*[\r\n]', re.IGNORECASE)  # Excel's first line, sep=;
_LONGEST_NAME = 40
_NO_NAME = re.compile(r"^[0-9.]+$| \S*[.?!]$")  # A number, or a sentence.
_HEADER_ROWS = 50  # Looked at for the header.
QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_MOST_MARKS = 4 << 20  # Quotes, delimiters and line ends in one row. Each costs some 40 bytes to place.
_LINE_END = re.compile(rb"[\r\n]")
_NOWHERE = np.zeros(0, np.int64)


# The delimiter and the header, from the first bytes.


class TableLayout(NamedTuple):
    delimiter: bytes
    names: Sequence[str]
    skipped_bytes: int = 0  # The header, and all above it.
    skipped_lines: int = 0
    header: bytes = b""
    quoting: str | None = None  # As --quoting: standard, or none where a quote is a character like any other.
    spaced: bool = False  # Whether a space follows each delimiter, as part of it.
    repeats: Sequence[bytes] = ()  # The rows with which another such file would begin, if it were joined to this one.

    @property
    def quoted(self) -> bool:
        return self.quoting != "none"

    @property
    def guesses_quotes(self) -> bool:
        """Many TSV files have quotes that are text. There, a quote that does not enclose a cell is no fault."""
        return self.delimiter == b"\t" and not self.quoting

    def position(self, field: InputField) -> int | None:
        """An exact name wins over one in another case or with other spacing."""
        found = [i for i, name in enumerate(self.names) if name == field.name]
        found = found or [i for i, name in enumerate(self.names) if folded(name) == folded(field.name)]
        if len(found) > 1:
            raise Unreadable(f"has {len(found)} columns named {field.name!r}. Rename all but one.")
        return found[0] if found else None


def find_layout(head: bytes, fields: Fields, columns: Sequence[str], usual: str, quoting: str | None) -> TableLayout:
    """`usual` is the delimiter that the file's name suggests, which settles a tie."""
    lines, hint = head.splitlines(keepends=True), _HINT.match(head)
    tables = _tables(head, usual, quoting)
    if columns:
        delimiter = max(tables, key=lambda each: sum(len(row.cells) == len(columns) for row in tables[each]))
        first = next((row for row in tables[delimiter] if row.filled), None)
        is_header = first and list(map(folded, first.cells)) == list(map(folded, columns))
        names, header = columns, first if is_header else None
    else:
        delimiter, header = _find_header(tables, fields)
        names = header.cells
    end = header.end if header else int(bool(hint))
    raw_header = b"".join(lines[header.start : end]).rstrip(b"\r\n") if header else b""
    skipped = sum(map(len, lines[:end]))
    spaced = _is_spaced(raw_header, head[skipped:], delimiter.encode())
    repeats = _repeats(raw_header, hint[0].rstrip(b"\r\n") if hint else b"", len(names))
    layout = TableLayout(delimiter.encode(), names, skipped, end, raw_header, quoting, spaced, repeats)
    for field in fields.all:
        if field.required and layout.position(field) is None:
            raise MissingColumn(f"has {field.not_among(names, 'column')}", field.cure)
    return layout


def _repeats(header: bytes, hint: bytes, columns: int) -> list[bytes]:
    """With one column, a row that equals the header may be data, unless it has a byte-order mark before it."""
    rows = [each for each in (header, hint) if each]
    marked = [codecs.BOM_UTF8 + each for each in rows]
    return [*rows, *marked] if columns > 1 else marked


def likely_header(head: bytes, usual: str) -> list[str]:
    """For a reader that knows no column's name. A first row with a sentence in it is data, and so gives no names."""
    cells = _first_row(_tables(head, usual, None))
    return numbered(len(cells)) if any(len(cell) > _LONGEST_NAME and " " in cell for cell in cells) else cells


def numbered(columns: int) -> list[str]:
    return [str(number + 1) for number in range(columns)]


def fits(head: bytes, layout: TableLayout) -> bool:
    """Whether a file that is not named as a table is one."""
    rows = small_rows(head.splitlines(keepends=True), layout.delimiter.decode(), layout.skipped_lines, layout.quoted)
    widths = [len(row.cells) for row in islice(rows, _HEADER_ROWS) if row.filled]
    return len(layout.names) > 1 and 2 * widths.count(len(layout.names)) > len(widths)


class _Row(NamedTuple):
    cells: list[str]
    start: int  # Lines, from 0.
    end: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def reach(self) -> int:
        """Its cells up to the last that is filled. A spreadsheet pads a title with empty ones."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def _tables(head: bytes, usual: str, quoting: str | None) -> dict[str, list[_Row]]:
    """The first rows, as each possible delimiter would cut them."""
    lines, hint = head.splitlines(keepends=True), _HINT.match(head)
    delimiters = hint[1].decode() if hint else usual + _DELIMITERS.replace(usual, "")
    return {
        each: list(islice(small_rows(lines, each, bool(hint), quoting != "none"), _HEADER_ROWS)) for each in delimiters
    }


def small_rows(lines: list[bytes], delimiter: str, skipped: int, quoted: bool, strict: bool = False) -> Iterator[_Row]:
    """For a file's first lines, or a small file. With `strict`, a quote out of place raises `csv.Error`."""
    texts = (line.decode(errors="replace") for line in lines[skipped:])
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=strict)
    start = int(skipped)
    for cells in reader:
        yield _Row(cells, start, start := skipped + reader.line_num)


def folded(name: str) -> str:
    """A column's name without the differences of case and spacing that people do not notice."""
    return "_".join(name.strip("\ufeff").replace("-", " ").casefold().split())


def _find_header(tables: dict[str, list[_Row]], fields: Fields) -> tuple[str, _Row]:
    """The row that names the most fields, and has only a title above it."""
    text, wanted = folded(fields.all[0].name), {folded(field.name) for field in fields.all}
    found = [
        ((len(wanted & names), len(row.cells) > 1, -row.start, len(row.cells)), delimiter, row)
        for delimiter, rows in tables.items()
        for i, row in enumerate(rows)
        if text in (names := {folded(cell) for cell in row.cells if len(cell) < 4 * len(text) + 64})
        and _is_title(rows[:i], row)
    ]
    if found:
        return max(found, key=lambda each: each[0])[1:]
    cells = _first_row(tables)
    cure = f"{fields.all[0].cure} If it has no header, name its columns with --columns A,B,C."
    raise MissingColumn(f"has {fields.all[0].not_among(cells, 'column')}", cure)


def _first_row(tables: dict[str, list[_Row]]) -> list[str]:
    """The cells of the first row that is not a title."""
    headers = filter(None, map(_header_by_shape, tables.values()))
    return next(headers, None) or next((row.cells for row in next(iter(tables.values())) if row.filled), [])


def _header_by_shape(rows: list[_Row]) -> list[str] | None:
    """The row from which on most rows have the usual number of cells, if that is several."""
    filled = [row for row in rows if row.filled]
    width, reach = (_commonest(each) for each in ([len(r.cells) for r in filled], [r.reach for r in filled]))
    for place, row in enumerate(rows):
        if row.filled and len(row.cells) == width > 1 and row.reach >= reach:
            if row is not filled[0] and any(map(_NO_NAME.search, row.cells)):
                # This is data, so what is above it was no title.
                above = (each for each in filled if each.start < row.start and len(each.cells) == width)
                return next((each.cells for each in above if each.filled > 1), None)
            fitting = [len(each.cells) == width for each in rows[place:] if each.filled]
            is_table = 5 * sum(fitting) >= 4 * len(fitting) and (len(fitting) > 1 or len(filled) == 1)
            return row.cells if is_table and _is_title(rows[:place], row) else None
    return None


def _commonest(numbers: list[int]) -> int:
    """Of equally common ones the later, since a title comes first."""
    return Counter(reversed(numbers)).most_common(1)[0][0] if numbers else 0


def _is_title(above: list[_Row], header: _Row) -> bool:
    """Rows that could be data are never passed over, unless an empty row sets them apart."""
    if not above or not above[-1].filled:
        return True
    return all(row.filled < header.filled or len(row.cells) > len(header.cells) > 1 for row in above)


def _is_spaced(header: bytes, body: bytes, delimiter: bytes) -> bool:
    """Whether the header has a space after a delimiter, and so has every unquoted cell of the rows."""
    unspaced = rb'%b[^ "\r\n%b]' % (re.escape(delimiter), re.escape(delimiter))
    return delimiter + b" " in header and not re.search(unspaced, re.sub(rb'"[^"]*+(?:"|\Z)', b'"', body))


# The rows and cells of the whole file, found with NumPy.


class Rows(NamedTuple):
    """Whole rows. All arrays but `numbers` hold positions in `data`."""

    data: bytes
    numbers: np.ndarray  # The line that each row begins on.
    starts: np.ndarray
    ends: np.ndarray
    delimiters: np.ndarray  # Those outside quotes.
    unclosed: np.ndarray  # Quotes that begin a cell, but do not enclose it.

    def only(self, wanted: np.ndarray | slice) -> "Rows":
        return self._replace(numbers=self.numbers[wanted], starts=self.starts[wanted], ends=self.ends[wanted])

    def raw(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]]


def split_rows(chunks: Iterable[bytes], layout: TableLayout, max_bytes: int) -> Iterator[Rows | Reject]:
    """A row over `max_bytes` is never held whole. A stub from `_scan` takes its place until its end is found."""
    number, rest = layout.skipped_lines + 1, b""
    oversized: Reject | None = None
    pieces = _whole_line_ends(chunks)
    while True:
        data, is_last = _extend(rest, pieces, layout, max_bytes)
        rows, used, lines, stub = _scan(data, number, layout, is_last)
        if not oversized and _is_oversized(data[used:], layout, max_bytes) and _are_tsv_rows(data[used:], layout):
            rows, used, lines, stub = _scan(data, number, layout, is_last=True)  # The open quote was a bare one.
        if oversized and len(rows.ends):
            if (rows.unclosed < rows.ends[0]).any() and rows.numbers[0] > oversized.line:
                raise Unreadable(f"has a quote at line {oversized.line} that is never closed. Close it, or remove it.")
            yield oversized
            rows, oversized = rows.only(slice(1, None)), None
        if len(rows.ends):
            yield rows
        if is_last:
            return
        number, rest = number + lines, data[used:]
        if oversized or _is_oversized(rest, layout, max_bytes):
            oversized = oversized or _too_large(number, rest, max_bytes)
            number, rest = number + rest.count(b"\n") + rest.count(b"\r") - rest.count(b"\r\n"), stub


def _whole_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """No chunk ends between CR and LF."""
    held = b""
    for chunk in chunks:
        chunk, held = held + chunk, b""
        if chunk.endswith(b"\r"):
            chunk, held = chunk[:-1], b"\r"
        yield chunk
    if held:
        yield held


def _marks(data: bytes, layout: TableLayout) -> int:
    return sum(map(data.count, (b'"', b"\n", b"\r", layout.delimiter)))


def _is_oversized(row: bytes, layout: TableLayout, max_bytes: int) -> bool:
    return len(row) > max_bytes or _marks(row, layout) > _MOST_MARKS


def _too_large(number: int, row: bytes, max_bytes: int) -> Reject:
    if len(row) > max_bytes:
        return too_large(number, row, max_bytes)
    return reject(number, "too_large", f"the row has over {_MOST_MARKS:,} quotes, cells and lines. Split it.", row)


def _are_tsv_rows(data: bytes, layout: TableLayout) -> bool:
    """Whether the first lines are whole rows if no quote is special."""
    lines = [line for line in data[:HEAD_BYTES].splitlines()[:-1] if line]
    is_tsv = layout.guesses_quotes and len(layout.names) > 1
    return is_tsv and len(lines) > 1 and all(line.count(b"\t") == len(layout.names) - 1 for line in lines)


def _extend(rest: bytes, pieces: Iterator[bytes], layout: TableLayout, max_bytes: int) -> tuple[bytes, bool]:
    """At least doubles an unfinished row, so that a long one is not scanned over and over."""
    parts, size, marks = [rest], len(rest), 0
    for piece in pieces:
        parts.append(piece)
        size += len(piece)
        if size > min(2 * len(rest), max_bytes) or (marks := marks + _marks(piece, layout)) > _MOST_MARKS:
            return b"".join(parts), False
    return b"".join([*parts, b"\n"]), True


def _scan(data: bytes, number: int, layout: TableLayout, is_last: bool) -> tuple[Rows, int, int, bytes]:
    """The whole rows in `data`, how many bytes and lines they take, and a stub for the unfinished row after them.

    The stub is a few bytes that end in the same state, such as inside a quote. It can replace a row that is too large.
    """
    view = np.frombuffer(data, np.uint8)
    is_break = view == _LF
    if has_cr := b"\r" in data:
        is_break |= (view == _CR) & ~np.append(is_break[1:], False)
    breaks, delimiters = np.flatnonzero(is_break), np.flatnonzero(view == layout.delimiter[0])
    quotes = np.flatnonzero(view == QUOTE) if layout.quoted else _NOWHERE
    unclosed, is_outside = _NOWHERE, _outside(quotes, delimiters)
    if not _are_regular(view, quotes, layout, is_last) or (layout.guesses_quotes and not is_outside.all()):
        quotes, unclosed = _enclosing_quotes(data, layout, is_last)
        is_outside = _outside(quotes, delimiters)
    lines = np.flatnonzero(_outside(quotes, breaks))
    ends = breaks[lines]
    starts, before = np.append(0, ends + 1), np.append(0, lines + 1)
    if has_cr:
        ends = ends - ((view[ends] == _LF) & (view[ends - 1] == _CR) & (ends > 0))
    if len(quotes) and (len(quotes) % 2 or quotes[-1] == len(data) - 1):
        stub = b'"' if len(quotes) % 2 else b'""'
    else:
        stub = b"x" + next((end for end in (layout.delimiter, layout.delimiter + b" ") if data.endswith(end)), b"")
        stub = b'"x"' + stub if (unclosed >= starts[-1]).any() else stub
    rows = Rows(data, number + before[:-1], starts[:-1], ends, delimiters[is_outside], unclosed)
    return rows, int(starts[-1]), int(before[-1]), stub


def _outside(quotes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.searchsorted(quotes, positions) & 1 == 0


def _are_regular(view: np.ndarray, quotes: np.ndarray, layout: TableLayout, is_last: bool) -> bool:
    """Whether each quote opens a cell, closes one or is doubled, so that counting them tells inside from outside."""
    if is_last and len(quotes) % 2:
        return False
    is_edge = np.zeros(256, bool)
    is_edge[[QUOTE, _LF, _CR, layout.delimiter[0]]] = True
    opening, closing = quotes[::2], quotes[1::2]
    before = view.take(opening - 1, mode="clip")
    fits = is_edge[before]
    if layout.spaced:
        fits |= (before == _SPACE) & (view.take(opening - 2, mode="clip") == layout.delimiter[0])
    return bool(fits.all() and is_edge[view.take(closing + 1, mode="clip")].all())


def _enclosing_quotes(data: bytes, layout: TableLayout, is_last: bool) -> tuple[np.ndarray, np.ndarray]:
    """The slow way: the first and last quote of each quoted cell, and the quotes that begin a cell in vain."""
    delimiter = re.escape(layout.delimiter)
    begins = rb'(?<![^%b\r\n]")' % delimiter + (rb'|(?<=%b ")' % delimiter if layout.spaced else b"")
    unfinished = b"" if is_last else rb"|\Z"
    cell = re.compile(rb'"(?:%b)(?:(?:[^"]++|"")*+(?:(")(?![^%b\r\n])%b))?' % (begins, delimiter, unfinished))
    quotes, unclosed, position = [], [], 0
    while match := cell.search(data, position):
        start, position = match.span()
        if match[1] and not _joins_rows(data, start, position, layout):
            quotes += [start, position - 1]
        elif not match[1] and position == len(data):
            quotes.append(start)
        else:
            unclosed.append(start)
            position = start + 1
    return np.array(quotes, np.int64), np.array(unclosed, np.int64)


def _joins_rows(data: bytes, start: int, end: int, layout: TableLayout) -> bool:
    """In TSV, two bare quotes can look like one quoted cell. They are bare if each line is a whole row without them."""
    if not layout.guesses_quotes or data.find(b"\t", start, end) < 0 or not (after := _LINE_END.search(data, end)):
        return False
    first = data.rfind(b"\n", 0, start) + 1
    lines = data[max(first, data.rfind(b"\r", first, start) + 1) : after.start()].splitlines()
    return all(line.count(b"\t") == len(layout.names) - 1 for line in lines if line)
