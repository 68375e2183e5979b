"""WET, the WARC files of extracted text that Common Crawl publishes. A record is a page, and its headers are fields.

warcio and FastWARC both give the last page of a cut file, shortened, without an error, so the framing is read here.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokcore.core.counts import Reject
from tokcore.core.errors import printable
from tokcore.sources.batch import Batch, Unreadable, damaged
from tokcore.sources.fields import MISSING, Row
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.lines import too_large
from tokcore.sources.streams import ChunkReader, as_strings, invalid_encoding, to_utf8
from tokcore.sources.values import nulls_in

_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?[\r\n]*+WARC/\d\.\d+\r?\n[\w-]+:")
_VERSION = re.compile(rb"(\xef\xbb\xbf)?WARC/\d\.\d+\r?\n")
_LINE_ENDS = (b"\r\n", b"\n")
_MOST_HEADER_BYTES = 1 << 20
_BODY = "text"
_EXTRACT = "Use the crawl's WET files, or extract the text first with a tool such as trafilatura."


class _Record(NamedTuple):
    line: int
    headers: dict[str, bytes]  # By folded name.
    body: bytes  # Only its beginning, if it is over the limit.
    size: int


def read(file: OpenFile) -> Iterator[Batch]:
    pages: list[_Record] = []
    held = 0
    for page in _pages(file):
        if page.size > file.max_bytes:
            yield Batch(None, [too_large(page.line, page.body, file.max_bytes)])
            continue
        pages.append(page)
        held += page.size + sum(map(len, page.headers.values())) + 256
        if held >= file.batch_bytes:
            yield _batch(pages, file)
            pages, held = [], 0
    if pages:
        yield _batch(pages, file)


def _pages(file: OpenFile) -> Iterator[_Record]:
    kinds = set()
    for record in _Framing(file).records():
        kind = printable(record.headers.get("warc_type", b"")[:40].decode(errors="replace").lower())
        kinds.add(kind)
        if kind == "conversion":
            yield record
        elif kind in ("request", "response", "revisit", "resource"):
            raise Unreadable(f"is a WARC of raw responses, not of text: line {record.line} has a {kind}. {_EXTRACT}")
        elif kind not in ("warcinfo", "metadata"):
            raise damaged("WET", f"the record at line {record.line} has the WARC-Type {kind!r}")
    if "metadata" in kinds and "conversion" not in kinds:
        raise Unreadable(f"is a WARC of metadata, such as a WAT file, with no text. {_EXTRACT}")


class _Framing:
    """A record is a version line, headers, a blank line, Content-Length bytes, and two line ends."""

    def __init__(self, file: OpenFile) -> None:
        self._source, self._max_bytes, self._line = ChunkReader(file.chunks()), file.max_bytes, 1

    def records(self) -> Iterator[_Record]:
        while first := self._source.readline(_MOST_HEADER_BYTES):
            line, self._line = self._line, self._line + 1
            if first.isspace():
                continue
            if not _VERSION.fullmatch(first):
                if line == 1:
                    raise Unreadable("does not begin as a WET file does. If it is text, give --input-format text.")
                raise damaged("WET", f"no record begins at line {line}")
            headers = self._headers(line)
            if not re.fullmatch(rb"\d{1,18}", length := headers.get("content_length", b"")):
                raise damaged("WET", f"the record at line {line} states no Content-Length")
            body = self._body(int(length))
            if any(self._source.readline(2) not in _LINE_ENDS for _ in range(2)):
                raise damaged("WET", f"the record at line {line} does not end where its Content-Length says")
            self._line += 2
            yield _Record(line, headers, body, int(length))

    def _headers(self, start: int) -> dict[str, bytes]:
        found: list[tuple[bytes, bytes]] = []
        room = _MOST_HEADER_BYTES
        while (line := self._source.readline(room)) not in _LINE_ENDS:
            name, colon, value = line.partition(b":")
            if found and line.startswith((b" ", b"\t")):  # A long value may go on in an indented line.
                name, value = found.pop()
                value += b" " + line.strip()
            elif not colon:
                raise damaged("WET", f"the headers of the record at line {start} break off")
            found.append((name, value.strip()))
            room, self._line = room - len(line), self._line + 1
        self._line += 1
        return {_folded(name.decode("latin-1")): value for name, value in reversed(found)}  # The first of two counts.

    def _body(self, size: int) -> bytes:
        body = piece = self._source.read(size if size <= self._max_bytes else min(size, 120))
        while piece:
            self._line += piece.count(b"\n")
            size -= len(piece)
            piece = self._source.read(min(size, 1 << 20))
        return body


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _batch(pages: list[_Record], file: OpenFile) -> Batch:
    fields, encoding = file.fields, file.options.encoding
    bodies = [b"".join(to_utf8([page.body], encoding)) for page in pages]
    columns = []
    invalid, lacking = np.zeros((2, len(pages)), bool)
    for field in fields.all:
        name = _folded(field.name)
        raw = pa.array(bodies if name == _BODY else [page.headers.get(name) for page in pages], pa.large_binary())
        columns.append(as_strings(raw))
        invalid |= nulls_in(columns[-1]) & ~nulls_in(raw)
        lacking |= nulls_in(raw) & field.required

    def row_at(row: int) -> Row | Reject:
        page = pages[row]
        if invalid[row]:
            return invalid_encoding(page.line, page.body)
        found = [column[row].as_py() if column[row].is_valid else MISSING for column in columns]
        for field, value in zip(fields.all, found, strict=True):
            if value is MISSING and field.required:
                return field.missing(page.line, field.not_among([_BODY, *sorted(page.headers)]), page.body)
        return Row(page.line, found, page.body, cells=True)

    return fields.of_columns(np.array([page.line for page in pages]), columns, row_at, invalid | lacking)


FORMAT = InputFormat(
    read,
    ("wet", "warc"),
    has_signature=lambda head: bool(_SIGNATURE.match(head)),
    is_also_text=True,
)
