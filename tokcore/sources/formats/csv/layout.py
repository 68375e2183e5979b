"""Works out a CSV or TSV file's delimiter and header from its first bytes."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tokcore.sources.batch import MissingColumn, Unreadable
from tokcore.sources.chunks import HEAD_BYTES
from tokcore.sources.fields import Field, Fields

_DELIMITERS = ",\t;|"
_HINT = re.compile(rb'"?sep=([\t!#-~])"?[,;\t]*[\r\n]', re.IGNORECASE)
_LONGEST_NAME = 40
_NO_NAME = re.compile(r"^[0-9.]+$| \S*[.?!]$")  # A number, or a sentence.
_MOST_ROWS = 50  # Looked at for the header.


class TableLayout(NamedTuple):
    delimiter: bytes
    names: Sequence[str]
    skipped_bytes: int = 0  # The header, and all above it.
    skipped_lines: int = 0
    header: bytes = b""
    quoted: bool = True  # False where a quote is a character like any other.
    spaced: bool = False  # Whether a space follows each delimiter, as part of it.
    stated: bool = False  # Whether `quoted` comes from --quoting.

    @property
    def guesses_quotes(self) -> bool:
        """Many TSV files have quotes that are text, so one that cannot enclose a cell is no fault."""
        return self.delimiter == b"\t" and not self.stated

    def position(self, field: Field) -> int | None:
        """An exact name wins over one in another case or with other spacing."""
        found = [i for i, name in enumerate(self.names) if name == field.name]
        found = found or [i for i, name in enumerate(self.names) if _folded(name) == _folded(field.name)]
        if len(found) > 1:
            raise Unreadable(f"has {len(found)} columns named {field.name!r}. Rename all but one.")
        return found[0] if found else None


def find_layout(head: bytes, fields: Fields, columns: Sequence[str], usual: str, quoting: str | None) -> TableLayout:
    """`usual` is the delimiter that the file's name suggests, which settles a tie."""
    lines, hint, tables = head.splitlines(keepends=True), _HINT.match(head), _tables(head, usual, quoting)
    if columns:
        delimiter = max(tables, key=lambda each: sum(len(row.cells) == len(columns) for row in tables[each]))
        first = next((row for row in tables[delimiter] if row.filled), None)
        is_header = first and list(map(_folded, first.cells)) == list(map(_folded, columns))
        names, header = columns, first if is_header else None
    else:
        delimiter, header = _find_header(tables, fields)
        names = header.cells
    end = header.end if header else int(bool(hint))
    raw_header = b"".join(lines[header.start : end]).rstrip(b"\r\n") if header else b""
    layout = TableLayout(delimiter.encode(), names, sum(map(len, lines[:end])), end, raw_header)
    for field in fields.all:
        if field.required and layout.position(field) is None:
            raise MissingColumn(f"has {field.not_among(names, 'column')}", field.cure)
    body = [line for line in lines[end:] if line.strip() and (line.endswith((b"\n", b"\r")) or len(head) < HEAD_BYTES)]
    quoted = quoting != "none" if quoting else _is_quoted(body, layout)
    return layout._replace(quoted=quoted, spaced=_is_spaced(body, layout), stated=bool(quoting))


def likely_header(head: bytes, usual: str) -> list[str]:
    """For a reader that knows no column's name. A first row with a sentence in it is data, and so gives no names."""
    cells = _first_row(_tables(head, usual, None))
    return numbered(len(cells)) if any(len(cell) > _LONGEST_NAME and " " in cell for cell in cells) else cells


def numbered(columns: int) -> list[str]:
    return [str(number + 1) for number in range(columns)]


def fits(head: bytes, layout: TableLayout) -> bool:
    """Whether a file that is not named as a table is one."""
    rows = _rows(
        head.splitlines(keepends=True),
        layout.delimiter.decode(),
        layout.skipped_lines,
        layout.quoted or not layout.stated,
    )
    widths = [len(row.cells) for row in islice(rows, _MOST_ROWS) if row.filled]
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
    return {each: list(islice(_rows(lines, each, bool(hint), quoting != "none"), _MOST_ROWS)) for each in delimiters}


def _rows(lines: list[bytes], delimiter: str, skipped: int, quoted: bool) -> Iterator[_Row]:
    texts = (line.decode(errors="replace") for line in lines[skipped:])
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader, start = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, quoting=quoting), int(skipped)
    for cells in reader:
        yield _Row(cells, start, start := skipped + reader.line_num)


def _folded(name: str) -> str:
    return "_".join(name.strip("\ufeff").replace("-", " ").casefold().split())


def _find_header(tables: dict[str, list[_Row]], fields: Fields) -> tuple[str, _Row]:
    """The row that names the most fields, and has only a title above it."""
    text, wanted = _folded(fields.all[0].name), {_folded(field.name) for field in fields.all}
    found = [
        ((len(wanted & names), len(row.cells) > 1, -row.start, len(row.cells)), delimiter, row)
        for delimiter, rows in tables.items()
        for i, row in enumerate(rows)
        if text in (names := {_folded(cell) for cell in row.cells if len(cell) < 4 * len(text) + 64})
        and _is_title(rows[:i], row)
    ]
    if found:
        return max(found, key=lambda each: each[0])[1:]
    cells = _first_row(tables)
    cure = f"{fields.all[0].cure} If it has no header, name its columns with --columns A,B,C."
    raise MissingColumn(f"has {fields.all[0].not_among(cells, 'column')}", cure)


def _first_row(tables: dict[str, list[_Row]]) -> list[str]:
    """The first that is no title."""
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
                return next(
                    (
                        each.cells
                        for each in filled
                        if each.filled > 1 and len(each.cells) == width and each.start < row.start
                    ),
                    None,
                )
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


def _is_quoted(body: list[bytes], layout: TableLayout) -> bool:
    """A writer that quotes leaves no quote bare. So a bare one, among whole rows, shows that none is special."""
    if layout.delimiter != b"\t" or b'"' in layout.header:
        return True
    rows = [line.rstrip(b"\r\n").split(b"\t") for line in body]
    if len(layout.names) == 1 or 20 * sum(len(row) != len(layout.names) for row in rows) > len(rows):
        return True
    cells = [cell for row in rows for cell in row if b'"' in cell]
    bare = [cell for cell in cells if not re.fullmatch(rb'"(?:[^"]++|"")*+"', cell)]
    odd_rows = any(len(row) != len(layout.names) and b'"' in b"".join(row) for row in rows)
    return not bare or odd_rows or any(b'""' in cell[1:-1] for cell in set(cells) - set(bare))


def _is_spaced(body: list[bytes], layout: TableLayout) -> bool:
    """Whether the header has a space after a delimiter, and so has every unquoted cell of the rows."""
    delimiter = re.escape(layout.delimiter)
    rows = re.sub(rb'"[^"]*+(?:"|\Z)', b'"', b"".join(body))
    return layout.delimiter + b" " in layout.header and not re.search(rb'%b[^ "\r\n%b]' % (delimiter, delimiter), rows)
