"""Plain text, a record a line."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tokcore.blocks import LINE, TEXT
from tokcore.counts import Reject, reject
from tokcore.job import ReadOptions
from tokcore.sources.batch import Batch
from tokcore.sources.lines import Lines, split_lines


def read_text(chunks: Iterable[bytes], options: ReadOptions) -> Iterator[Batch]:
    for lines in split_lines(chunks, options.max_record_bytes):
        yield Batch(None, [lines], lines=1) if isinstance(lines, Reject) else _records(lines)


def invalid_utf8(number: int, record: bytes, error: UnicodeDecodeError) -> Reject:
    detail = f"byte {error.start + 1} is not valid UTF-8. If the file has another encoding, name it with --encoding."
    return reject(number, "invalid_encoding", detail, record)


def _records(lines: Lines) -> Batch:
    raw, numbers = lines.to_arrow(), lines.numbers
    rejects = []
    try:
        texts = raw.cast(pa.string())
    except pa.ArrowInvalid:
        valid = np.ones(len(raw), bool)
        for row, line in enumerate(raw.to_pylist()):
            try:
                line.decode()
            except UnicodeDecodeError as error:
                valid[row] = False
                rejects.append(invalid_utf8(lines.first + row, line, error))
        texts, numbers = raw.filter(valid).cast(pa.string()), numbers[valid]
    return Batch(pa.record_batch({LINE: numbers, TEXT: texts}), rejects, len(lines.ends))
