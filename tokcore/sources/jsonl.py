"""JSON Lines. Arrow parses a whole block at once; a block that it cannot vouch for is parsed line by line."""

import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json

from tokcore.blocks import LINE, TEXT, block_of_strings
from tokcore.counts import Reject, reject
from tokcore.job import ReadOptions
from tokcore.sources.batch import Batch
from tokcore.sources.lines import Lines, split_lines
from tokcore.sources.text import invalid_utf8


def read_jsonl(chunks: Iterable[bytes], options: ReadOptions) -> Iterator[Batch]:
    for lines in split_lines(chunks, options.max_record_bytes):
        if isinstance(lines, Reject):
            yield Batch(None, [lines], lines=1)
        else:
            yield _parse_at_once(lines, options) or _parse_by_line(lines, options)


def _parse_at_once(lines: Lines, options: ReadOptions) -> Batch | None:
    data, filled = np.frombuffer(lines.data, np.uint8), lines.ends > lines.starts
    # Arrow ignores line ends. But `}` then `{` cannot occur inside a value, so if each line has that shape and the
    # counts agree, each line is exactly one object.
    if not ((data[lines.starts[filled]] == ord("{")).all() and (data[lines.ends[filled] - 1] == ord("}")).all()):
        return None
    schema = pa.schema([(options.text_field, pa.string())])
    try:
        pa.array([lines.data], pa.binary()).cast(pa.string())
        texts = pyarrow.json.read_json(
            pa.BufferReader(lines.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )[0]
        texts = texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()
        texts.validate(full=True)
    except pa.ArrowException:
        return None
    if len(texts) != np.count_nonzero(filled) or texts.null_count:
        return None
    return Batch(pa.record_batch({LINE: lines.numbers[filled], TEXT: texts}), lines=len(lines.ends))


def _parse_by_line(lines: Lines, options: ReadOptions) -> Batch:
    numbers, texts, rejects = [], [], []
    for number, line in enumerate(lines.data.split(b"\n")[:-1], lines.first):
        if line.strip():
            parsed = _parse_line(number, line, options.text_field)
            if isinstance(parsed, Reject):
                rejects.append(parsed)
            else:
                numbers.append(number)
                texts.append(parsed)
    mended = block_of_strings(texts)
    records = mended.records.add_column(0, LINE, pa.array(numbers, pa.int64()))
    return Batch(records, rejects, len(lines.ends), mended.counts.repaired)


def _parse_line(number: int, line: bytes, field: str) -> str | Reject:
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError as error:
        return invalid_utf8(number, line, error)
    except (ValueError, RecursionError) as error:
        return reject(
            number, "malformed_json", f"not valid JSON ({getattr(error, 'msg', error)}). Mend the line.", line
        )
    if not isinstance(record, dict):
        return reject(number, "malformed_json", "not a JSON object. Mend the line.", line)
    if field not in record:
        detail = f"no field {field!r}; it has {', '.join(record) or 'none'}. Name the right one with --text-field."
        return reject(number, "missing_field", detail, line)
    if not isinstance(record[field], str | None):
        return reject(number, "wrong_type", f"the field {field!r} is not a string. Mend the line.", line)
    return record[field] or ""
