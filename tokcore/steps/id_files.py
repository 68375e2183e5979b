"""Reads a file of ids: one on each line, or a column of a table. It refuses what could leave an id unmatched.

A message names the line and never quotes it, since messages end up in logs.
"""

import csv
import io
import re
from collections.abc import Iterator

from tokcore.core.errors import UsageError
from tokcore.sources.streams import encoding_of
from tokcore.steps.where import BLANKS

_DELIMITERS = "\t;,|"
_LINES_BEFORE_HEADER = 10
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_COMMENT = re.compile(r"#(\s|$)")
_QUOTED = re.compile(r"""=?"((?:[^"]|"")*+)"|'([^']*+)'|“([^”]*+)”""")
_JSON = re.compile(r'\s*+(\[\s*+["\d{\]]|\{\s*+")')
_REWRITTEN = re.compile(r"\d([.,]\d+)?E\+\d+|\d{1,3}(,\d{3})+")
# A bullet, a number before an item, YAML's own lines, a key with or without a value, or a list in brackets.
_MARKUP = re.compile(r"[-*+]\s.*|[•–—·].*|-\S+@\S+|\d{1,4}[.)]\s.*|---|[\w-]+:(\s.*)?|\[.*\]")
_NAME_AND_ADDRESS = re.compile(r"[^<>@]*<[^<>\s]+>")


def ids_in(data: bytes, field: str, shown: str) -> list[tuple[int, str]]:
    """Each with its line."""
    text = _text_of(data, shown)
    if not text.strip():
        raise UsageError(f"{shown} is empty. If there is nothing to exclude yet, give it the one line {field}.")
    if _JSON.match(text):
        raise UsageError(f"{shown} is JSON. Give a text file with one id on each line.")
    ids = []
    for number, each in _column(text, field, shown) or _lines(text, field, shown):
        if _REWRITTEN.fullmatch(each := each.strip(BLANKS)):
            raise UsageError(
                f"{shown}, line {number}: a spreadsheet has rewritten this id. Format its column as text, enter "
                "the ids again, and save the file."
            )
        ids.append((number, each))
    return [(number, each) for number, each in ids if each]


def _text_of(data: bytes, shown: str) -> str:
    encoding, mark = encoding_of(data[:4], "utf-8")
    if re.search("[\0\x1b]", data[:1000].decode(encoding, "ignore")):  # The second starts a terminal's colours.
        raise UsageError(f"{shown} is not plain text. Save the ids as UTF-8 text or CSV, not compressed.")
    try:
        return data[mark:].decode(encoding)
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise UsageError(f"{shown}, line {line}: not valid {encoding.upper()}. Save the file as UTF-8.") from None


def _column(text: str, field: str, shown: str) -> Iterator[tuple[int, str]] | None:
    """The cells under a header that is named as the field, if there is one."""
    names = {field.casefold(), field.rpartition(".")[2].casefold()}
    for number, line in zip(range(1, _LINES_BEFORE_HEADER + 1), _LINE.finditer(text), strict=False):
        delimiter = next((each for each in _DELIMITERS if each in line[0]), "")
        header = [
            cell.strip(BLANKS + '"').casefold() for cell in (line[0].split(delimiter) if delimiter else [line[0]])
        ]
        if names.isdisjoint(header) or _COMMENT.match(line[0]):
            continue
        if not delimiter:  # With one column there is no doubt, so an id may have a delimiter.
            return ((at, _id_on(each, at, shown)) for at, each in _numbered(text) if at != number)
        return _cells(text[line.start() :], number, delimiter, names, shown)
    return None


def _cells(text: str, first: int, delimiter: str, names: set[str], shown: str) -> Iterator[tuple[int, str]]:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [cell.strip(BLANKS).casefold() for cell in next(rows)]
        places = [place for place, name in enumerate(header) if name in names]
        has_rows = has_ids = False
        for row in rows:
            if not places or any(row[len(header) :]):
                raise csv.Error("it has more cells than the header")
            cells = [_unquoted(row[at]) for at in places if at < len(row)]
            has_rows, has_ids = has_rows or any(row), has_ids or any(cells)
            yield from ((first + rows.line_num - 1, cell) for cell in cells)
    except csv.Error as error:
        raise UsageError(f"{shown}, line {first + rows.line_num - 1}: {error}. Mend the quotes in the table.") from None
    if has_rows and not has_ids:
        raise UsageError(f"{shown} has rows, but its column {header[places[0]]} is empty. Fill in the ids.")


def _lines(text: str, field: str, shown: str) -> Iterator[tuple[int, str]]:
    for number, line in _numbered(text):
        line = line.strip(BLANKS + _DELIMITERS)
        if not _QUOTED.fullmatch(line) and (re.search(r"[\t;,|]|\s(#|//\s)", line) or _seems_several(line)):
            raise UsageError(
                f"{shown}, line {number}: is this one id, or several cells? Put one id on each line, in double "
                f"quotes if it has a delimiter or a space, or begin the file with a header that names {field}."
            )
        yield number, _id_on(line, number, shown)


def _seems_several(line: str) -> bool:
    """Words with spaces between them may be a name, but not if one is an address or has a digit."""
    is_spaced = len(line.split()) > 1 and not _NAME_AND_ADDRESS.fullmatch(line) and not _MARKUP.fullmatch(line)
    return is_spaced and re.search(r"[@\d]", line) is not None


def _id_on(line: str, number: int, shown: str) -> str:
    if _MARKUP.fullmatch(line.strip(BLANKS)):
        raise UsageError(
            f"{shown}, line {number}: this looks like YAML or a bulleted list. Put one bare id on each line, or put "
            "the id in double quotes if the marks are part of it."
        )
    return _unquoted(line)


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((number, line) for number, line in lines if not _COMMENT.match(line))


def _unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell.strip(BLANKS))
    return quoted[quoted.lastindex or 0].replace('""', '"') if quoted else cell
