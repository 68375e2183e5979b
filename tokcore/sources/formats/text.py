"""Plain text: a record is a line, a paragraph, the lines between two separators, or the whole file."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import Reject
from tokcore.core.ragged import cut_bytes
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.fields import Fields
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.lines import Lines, count_lines, line_start, split_lines, too_large, with_lf
from tokcore.sources.streams import as_strings, invalid_encoding

_LONGEST_SEPARATOR_TO_SEEK = 100  # Bytes. `line_start` must see a whole match at once.


def read(file: OpenFile) -> Iterator[Batch]:
    if wanted := [field for field in file.fields.all if field.required and field.role != "text"]:
        raise Unreadable(
            f"is plain text, so it has no field {wanted[0].name!r} for {wanted[0].flag}. "
            "If it is a table, give --input-format csv, and --columns A,B,C if it has no header."
        )
    if file.options.separator and not file.span.start:
        _require_on_own_lines(file.options.separator.encode(), file.text_head)
    if file.options.separator or file.options.records == "paragraph":
        return _own_paragraphs(file) if _splits(file) else _read_paragraphs(file.text(), file)
    return _read_lines(file) if file.options.records == "line" else _read_whole(file)


def _require_on_own_lines(separator: bytes, head: bytes) -> None:
    """Or else the whole file would be one record, with its separators in the text."""
    lines = head.splitlines() if separator in head else []
    if separator in lines:
        return
    # A word or a row of dashes may be text anywhere, but a marker such as <|endoftext|> hardly is.
    is_marker = re.search(rb"[A-Za-z]", separator) and re.search(rb"[<\[|]", separator)
    astray = [
        number
        for number, line in enumerate(lines, 1)
        for _ in range(line.count(separator) if is_marker else line.strip() == separator)
    ]
    if len(astray) > 1:  # One may be a mention.
        raise Unreadable(
            f"has the --separator in line {astray[0]}, but not on a line of its own. Give the whole line that ends a "
            "record, with any spaces, or put each separator on its own line."
        )


def _splits(file: OpenFile) -> bool:
    if not file.can_start_at_any_line:
        return False
    if separator := file.options.separator:
        has_the_same_bytes = separator.isascii() or file.encoding == "utf-8"
        return has_the_same_bytes and len(separator.encode()) <= _LONGEST_SEPARATOR_TO_SEEK
    return file.options.records != "file"


def _paragraph_end(separator: str | None) -> re.Pattern[bytes]:
    """A file may be cut between two units wherever this ends: before a separator, or else before a blank line."""
    gap = re.escape(separator.encode()) if separator else rb"[ \t]{0,64}"
    return re.compile(rb"(?:\r\n|\n|\r(?!\n))(?=%b[\r\n])" % gap)


def _own_paragraphs(file: OpenFile) -> Iterator[Batch]:
    """A paragraph can run past the unit's end, but the batches must cover just the unit's own lines."""
    stream, lines, end = file.stream, file.own_lines(), _paragraph_end(file.options.separator)
    if not lines:
        return
    first = line_start(stream, lines.start, lines.stop, end)
    passed = count_lines(stream, lines.start, first)
    if first < lines.stop:
        last = line_start(stream, lines.stop, stream.size, end)
        yield from _read_paragraphs(file.text_in(range(first, last)), file, passed + 1)
        passed -= count_lines(stream, lines.stop, last)
    yield Batch(None, lines=passed)


def _read_lines(file: OpenFile) -> Iterator[Batch]:
    for lines in split_lines(file.text_in(file.own_lines()) if _splits(file) else file.text(), file.max_bytes):
        if isinstance(lines, Reject):
            yield Batch(None, [lines], lines=1)
        else:
            yield _records(lines.numbers, lines.to_arrow(), file.fields)._replace(lines=len(lines.ends))


def _read_whole(file: OpenFile) -> Iterator[Batch]:
    record = _Growing(file.max_bytes, 1)
    for chunk in with_lf(file.text()):
        record.add(chunk)
    if record.size:
        yield record.finish(file.fields)


def _read_paragraphs(chunks: Iterable[bytes], file: OpenFile, first: int = 1) -> Iterator[Batch]:
    """Paragraphs lie between separators, or else between blank lines. `first` is the number of the first line."""
    fields, max_bytes, separator = file.fields, file.max_bytes, (file.options.separator or "").encode()
    last: _Growing | None = None
    for lines in split_lines(chunks, max(max_bytes, len(separator)), first):
        if isinstance(lines, Reject):
            last = last or _Growing(max_bytes, lines.line)
            last.add(lines.excerpt.encode())
            last.size += max_bytes + 2  # One line that is too large makes its whole paragraph so.
            yield Batch(None, lines=1)
            continue
        rows, starts, ends = _runs_of_filled(lines, separator)
        if last and len(rows) and rows[0] == 0:
            last.add(lines.data[: ends[0] + 1])
            if ends[0] == lines.ends[-1]:
                yield Batch(None, lines=len(lines.ends))
                continue
            rows, starts, ends = rows[1:], starts[1:], ends[1:]
        if last:
            yield last.finish(fields)
            last = None
        if len(rows) and ends[-1] == lines.ends[-1]:  # It may go on in the next chunk.
            last = _Growing(max_bytes, lines.first + int(rows[-1]))
            last.add(lines.data[starts[-1] :])
            rows, starts, ends = rows[:-1], starts[:-1], ends[:-1]
        numbers, fits = rows + lines.first, ends - starts <= max_bytes
        rejects = [
            too_large(int(numbers[i]), lines.data[starts[i] : ends[i]], max_bytes) for i in np.flatnonzero(~fits)
        ]
        batch = _records(numbers[fits], cut_bytes(lines.data, starts[fits], ends[fits]), fields)
        yield Batch(batch.records, [*batch.rejects, *rejects], len(lines.ends))
    if last:
        yield last.finish(fields)


def _runs_of_filled(lines: Lines, separator: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each run's first row, and where its bytes start and end."""
    if separator:
        filled = pc.not_equal(lines.to_arrow(), pa.scalar(separator, pa.large_binary())).to_numpy(zero_copy_only=False)
    else:
        filled = pc.binary_length(pc.ascii_ltrim_whitespace(lines.to_arrow().view(pa.large_string()))).to_numpy() > 0
    edges = np.flatnonzero(np.diff(filled, prepend=False, append=False))
    return edges[::2], lines.starts[edges[::2]], lines.ends[edges[1::2] - 1]


class _Growing:
    """One record of many lines, less its last line end. Past the limit, only its beginning is held."""

    def __init__(self, max_bytes: int, number: int) -> None:
        self._max_bytes, self._number, self._data, self.size = max_bytes, number, bytearray(), 0

    def add(self, data: bytes) -> None:
        if self.size <= self._max_bytes + 1:
            self._data += data
        self.size += len(data)

    def finish(self, fields: Fields) -> Batch:
        if self.size - 1 > self._max_bytes:
            return Batch(None, [too_large(self._number, bytes(self._data[:120]), self._max_bytes)])
        raw = cut_bytes(self._data, np.array([0]), np.array([self.size - 1]))
        return _records(np.array([self._number]), raw, fields)


def _records(numbers: np.ndarray, raw: pa.Array, fields: Fields) -> Batch:
    texts = as_strings(raw)
    kept = [pa.nulls(len(raw), kind) for kind in fields.schema.types[2:]]
    records = pa.record_batch([numbers, texts, *kept], schema=fields.schema)
    if not texts.null_count:
        return Batch(records)
    invalid = pc.indices_nonzero(texts.is_null()).to_pylist()
    rejects = [invalid_encoding(int(numbers[row]), raw[row].as_py()) for row in invalid]
    return Batch(records.filter(texts.is_valid()), rejects)


FORMAT = InputFormat(read, ("txt", "text"), splits=_splits)
