"""WARC, in which crawlers store HTTP responses, and WET, the WARC files of extracted text that Common Crawl publishes.

A record is a page, and its headers are fields. warcio and FastWARC both give the last page of a cut file, shortened,
without an error, so the framing is read here.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple
from urllib.parse import quote_from_bytes

import numpy as np
import pyarrow as pa

from tokcore.core.errors import printable
from tokcore.sources.batch import Batch, Unreadable, damaged
from tokcore.sources.extraction import extracted
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.html import MOST_HTML_BYTES, MOST_HTTP_HEADER_BYTES, Answer, Page
from tokcore.sources.lines import too_large
from tokcore.sources.streams import ChunkReader, is_utf8, to_utf8
from tokcore.sources.values import SUGGESTED

USUAL_FIELDS = ("url", "date")  # Short names for two headers.

_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?[\r\n]*+WARC/\d\.\d+\r?\n[\w-]+:")
_VERSION = re.compile(rb"(\xef\xbb\xbf)?WARC/\d\.\d+\r?\n")
_LINE_ENDS = (b"\r\n", b"\n")
_MOST_HEADER_BYTES = 1 << 20
_ASCII = bytes(range(128))
_BODY = "text"
_HTML_A_BATCH = 2  # Times the usual bytes, since little of it is text.

# The kinds of record.
_TEXT = "conversion"
_CAPTURES = ("response", "resource")
_WITHOUT_A_PAGE = {"revisit": "an earlier record has its page", "continuation": "it is a later part of a page"}
_ASIDES = ("warcinfo", "metadata", "request")
_TELLING_KIND = re.compile(rb"\nWARC-Type:\s*(conversion|response|resource|revisit|request)", re.IGNORECASE)


class _Record(NamedTuple):
    line: int
    kind: str
    headers: dict[str, bytes]  # By folded name.
    body: bytes  # Only its beginning, if it is over the limit.
    size: int
    dropped: str = ""  # The reason, if it has no text. Its body then gives the cause.


def has_responses(file: OpenFile) -> bool:
    """Whether a file of this format needs an extractor, as far as its beginning tells."""
    first = _TELLING_KIND.search(file.head)
    return first is not None and first[1].decode().lower() != _TEXT


def read(file: OpenFile) -> Iterator[Batch]:
    pages, fields = _pages(file), file.fields.all
    if any(field.kind == SUGGESTED for field in fields):  # A sample that settles the fields' types needs no texts.
        pages = (page._replace(kind=_TEXT, body=b"", size=0) for page in pages)
        if all(field.name in (_BODY, *USUAL_FIELDS) for field in fields):
            pages = islice(pages, 1)
        return (_batch(group, file) for group in _groups(pages, file.batch_bytes // 64))
    if not file.options.extractor:
        return (_batch(group, file) for group in _groups(map(_require_text, pages), file.batch_bytes))
    return _read_extracting(pages, file, file.options.extractor)


def _read_extracting(pages: Iterable[_Record], file: OpenFile, extractor: str) -> Iterator[Batch]:
    groups = _groups(pages, _HTML_A_BATCH * file.batch_bytes)
    asked = ((group, [_to_extract(page, file) for page in group if page.kind in _CAPTURES]) for group in groups)
    for group, answers in extracted(asked, extractor, file.cores):
        yield _batch(list(_with_texts(group, iter(answers))), file)


def _groups(pages: Iterable[_Record], size: int) -> Iterator[list[_Record]]:
    group: list[_Record] = []
    held = 0
    for page in pages:
        group.append(page)
        held += len(page.body) + sum(map(len, page.headers.values())) + 256
        if held >= size:
            yield group
            group, held = [], 0
    if group:
        yield group


def _pages(file: OpenFile) -> Iterator[_Record]:
    framing, kinds = _Framing(file), set()
    for record in framing.records():
        kinds.add(record.kind)
        if record.kind not in (_TEXT, *_CAPTURES, *_WITHOUT_A_PAGE, *_ASIDES):
            raise damaged(framing.name, f"the record at line {record.line} has the WARC-Type {record.kind!r}")
        # wget stores its own log and arguments as resources.
        if record.kind not in _ASIDES and not record.headers.get("url", b"").startswith(b"metadata:"):
            yield record
    if kinds - {"warcinfo"} == {"metadata"}:
        raise Unreadable("is a WARC of metadata, such as a WAT file, with no text. Use the crawl's WARC or WET files.")


def _require_text(page: _Record) -> _Record:
    if page.kind != _TEXT:
        raise Unreadable(
            f"is a WARC of raw responses (line {page.line} has a {page.kind}), which its name does not show. "
            "Give --extractor resiliparse."
        )
    return page


def _most_html_bytes(file: OpenFile) -> int:
    return min(file.max_bytes, MOST_HTML_BYTES)


def _to_extract(page: _Record, file: OpenFile) -> Page:
    own_type = page.headers.get("content_type", b"").lower()
    is_http = own_type.startswith(b"application/http") or page.body.startswith(b"HTTP/")
    kind = page.headers.get("warc_identified_payload_type") or (b"" if is_http else own_type)
    return page.body, is_http, kind.decode("latin-1"), _most_html_bytes(file)


def _with_texts(pages: Sequence[_Record], answers: Iterator[Answer]) -> Iterator[_Record]:
    for page in pages:
        if page.kind == _TEXT:
            yield page
            continue
        reason, text = next(answers) if page.kind in _CAPTURES else (page.kind, _WITHOUT_A_PAGE[page.kind])
        yield page._replace(body=(f"({text})" if reason else text).encode(errors="replace"), dropped=reason)


class _Framing:
    """A record is a version line, headers, a blank line, Content-Length bytes, and two line ends."""

    def __init__(self, file: OpenFile) -> None:
        self._source, self._file, self._line = ChunkReader(file.chunks()), file, 1
        self.name = "WARC" if file.options.extractor or file.suffix == "warc" else "WET"

    def records(self) -> Iterator[_Record]:
        while first := self._source.readline(_MOST_HEADER_BYTES):
            line, self._line = self._line, self._line + 1
            if first.isspace():
                continue
            if not _VERSION.fullmatch(first):
                if line == 1:
                    cure = "If it is text, give --input-format text."
                    raise Unreadable(f"does not begin as a {self.name} file does. {cure}")
                raise damaged(self.name, f"no record begins at line {line}")
            headers = self._headers(line)
            if not re.fullmatch(rb"\d{1,18}", length := headers.get("content_length", b"")):
                raise damaged(self.name, f"the record at line {line} states no Content-Length")
            kind = printable(headers.get("warc_type", b"")[:40].decode(errors="replace").lower())
            body = self._body(int(length), kind)
            if any(self._source.readline(2) not in _LINE_ENDS for _ in range(2)):
                raise damaged(self.name, f"the record at line {line} does not end where its Content-Length says")
            self._line += 2
            yield _Record(line, kind, _with_short_names(headers), body, int(length))

    def _headers(self, start: int) -> dict[str, bytes]:
        found: list[tuple[bytes, bytes]] = []
        room = _MOST_HEADER_BYTES
        while (line := self._source.readline(room)) not in _LINE_ENDS:
            name, colon, value = line.partition(b":")
            if found and line.startswith((b" ", b"\t")):  # A long value may go on in an indented line.
                name, value = found.pop()
                value += b" " + line.strip()
            elif not colon:
                raise damaged(self.name, f"the headers of the record at line {start} break off")
            found.append((name, value.strip()))
            room, self._line = room - len(line), self._line + 1
        self._line += 1
        return {_folded(name.decode("latin-1")): value for name, value in reversed(found)}  # The first of two counts.

    def _body(self, size: int, kind: str) -> bytes:
        if kind in _CAPTURES:
            wanted = _most_html_bytes(self._file) + MOST_HTTP_HEADER_BYTES + 1
        else:
            wanted = size if size <= self._file.max_bytes else 120
        body = piece = self._source.read(min(size, wanted))
        while piece:
            self._line += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))  # bytes.count is slower.
            size -= len(piece)
            piece = self._source.read(min(size, 1 << 20))
        return body


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _with_short_names(headers: dict[str, bytes]) -> dict[str, bytes]:
    if url := headers.get("warc_target_uri"):
        url = url[1:-1] if url.startswith(b"<") and url.endswith(b">") else url  # As WARC 1.0 has it, and wget.
        headers.setdefault("url", url if is_utf8(url) else quote_from_bytes(url, _ASCII).encode())
    if date := headers.get("warc_date"):
        headers.setdefault("date", date)
    return headers


def _batch(records: Sequence[_Record], file: OpenFile) -> Batch:
    fields, encoding, limit = file.fields, file.options.encoding, file.max_bytes
    rejects = [too_large(each.line, each.body, limit) for each in records if each.kind == _TEXT and each.size > limit]
    pages = [each for each in records if each.kind != _TEXT or each.size <= limit]
    if not pages:
        return Batch(None, rejects)
    bodies = [b"".join(to_utf8([page.body], encoding)) if page.kind == _TEXT else page.body for page in pages]
    names = [_folded(field.name) for field in fields.all]
    cells = (bodies if name == _BODY else [page.headers.get(name) for page in pages] for name in names)
    batch = fields.of_cells(
        np.array([page.line for page in pages]),
        [pa.array(each, pa.large_binary()) for each in cells],
        record_at=lambda row: pages[row].body,
        names_at=lambda row: [_BODY, *sorted(pages[row].headers)],
    )
    dropped = {page.line: page.dropped for page in pages if page.dropped}
    return batch._replace(rejects=[*rejects, *batch.rejects], dropped=dropped)


FORMAT = InputFormat(
    read,
    ("wet", "warc"),
    has_signature=lambda head: bool(_SIGNATURE.match(head)),
    is_also_text=True,
)
