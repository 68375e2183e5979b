"""JSON Lines, arrays of objects, and indented objects.

A kernel or Arrow parses a whole block of lines at once. A line on which they might disagree with Python's parser is
parsed alone by `parse_record`, which has the last word. Arrays and indented objects are first rewritten as JSON Lines.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokcore.core import jit
from tokcore.core.columns import LINE
from tokcore.core.counts import Reject, reject
from tokcore.core.ragged import marks_before
from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.fields import (
    MISSING,
    WHOLE_RECORD,
    Fields,
    InputField,
    Row,
    index_in,
    look_up,
    names_inside,
    reach,
)
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats import json_kernel
from tokcore.sources.lines import Lines, split_lines, with_lf
from tokcore.sources.streams import evenly, invalid_encoding
from tokcore.sources.values import ANY, SUGGESTED, is_nested

_MAX_DEPTH = 500
_MOST_MARKS = 4 << 20  # Of [, { and the comma. Each begins a value, which takes some 80 bytes once parsed.
_IS_MARK = np.isin(np.arange(256), list(b"[{,"))
_PIECE_BYTES = 1 << 20

_ODD_NUMBERS = {"-NaN": "NaN", "Inf": "Infinity"}  # Arrow takes these, so they must pass here too.
_STRING_OR_ODD_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"?|-NaN|Inf(?!inity)')
_CUT = "The record breaks off, so the file looks cut. Fetch it again, or mend the record."
_lenient = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) <= 4000 else float(digits))

_PARTS = 8  # A block that Arrow refuses is tried again in parts, and so are those.
_FEWEST_LINES = 8
_COUNTED_BYTES = 4 << 20  # A line up to this size can pass a limit only if it has many brackets.
KERNEL_BYTES, _MOST_KERNEL_FIELDS = range(1 << 20, 16 << 20), 8  # Each field takes a block's memory.

_LF, _SPACE = 10, 32
# How a file begins.
_ARRAY = re.compile(rb"\s*+\[\s*+(\{\s*+[\"}]|\]\s*+\Z)")
_INDENTED = re.compile(rb"\s*+\{[ \t]*+[\r\n]\s*+\"|\s*+\{\s*+\"[^\r\n]*[,\[{][ \t]*[\r\n]+[ \t]+[\"{]")
_FIRST_KEY = re.compile(rb"\s*+(\[\s*+)?\{\s*+\"(?:[^\"\\\r\n]|\\.)*+\"\s*+:")
_BATCH_SCALE = 3  # Records are mostly long, so larger blocks spend less of their time holding the GIL.


def read(file: OpenFile) -> Iterator[Batch]:
    if not _is_one_a_line(file):
        return _read_flattened(file)
    if file.can_start_at_any_line:
        return _read_jsonl(file.text_in(file.own_lines(), _BATCH_SCALE), file)
    return _read_jsonl(evenly(file.text(), file.batch_bytes * _BATCH_SCALE), file)


def _is_array(file: OpenFile) -> bool:
    named_json = file.suffix == "json" and not file.options.input_format
    return bool(_ARRAY.match(file.text_head)) or (named_json and file.text_head.lstrip().startswith(b"["))


def _is_one_a_line(file: OpenFile) -> bool:
    return not _is_array(file) and not _INDENTED.match(file.text_head)


# A block of lines at once.


def _read_jsonl(chunks: Iterable[bytes], file: OpenFile) -> Iterator[Batch]:
    for lines in split_lines(chunks, file.max_bytes):
        if isinstance(lines, Reject):
            yield Batch(None, [lines], lines=1)
        else:
            yield from _parse(lines, file.fields, _schema_of(file.fields, lines), retries=2)


def _parse(lines: Lines, fields: Fields, schema: pa.Schema | None, retries: int) -> Iterator[Batch]:
    count = len(lines.ends)
    if schema is not None and (batch := _parse_at_once(lines, fields, schema)):
        yield batch._replace(lines=count)
    elif schema is not None and retries and count > _FEWEST_LINES:
        step = -(-count // _PARTS)
        for start in range(0, count, step):
            yield from _parse(lines.part(start, start + step), fields, schema, retries - 1)
    else:
        numbered = enumerate(lines.data.split(b"\n"), lines.first)
        rows = (parse_record(number, line, fields) for number, line in numbered if line.strip())
        yield fields.of_rows(rows)._replace(lines=count)


def _parse_at_once(lines: Lines, fields: Fields, schema: pa.Schema) -> Batch | None:
    data, starts = np.frombuffer(lines.data, np.uint8), lines.starts
    rows = np.flatnonzero(lines.ends > starts)
    # Arrow ignores line ends. But `}` then `{` cannot occur inside a value, so if each line has that shape and the
    # counts agree, each line is exactly one object.
    if not ((data[starts[rows]] == ord("{")).all() and (data[lines.ends[rows] - 1] == ord("}")).all()):
        return None
    try:
        columns = _with_the_kernel(lines.data, starts[rows], fields) or _with_arrow(lines, fields, schema)
    except (pa.ArrowException, msgspec.DecodeError):
        return None
    if not columns or len(columns[0]) != len(rows):
        return None
    numbers = rows + lines.first
    # Arrow gives null for a missing field too, so those lines are looked at again.
    return fields.of_columns(numbers, columns, lambda i: parse_record(int(numbers[i]), lines.line(rows[i]), fields))


def _with_the_kernel(data: bytes, starts: np.ndarray, fields: Fields) -> list[Any] | None:
    """It runs only where a tokenizer or a step has found kernels worth compiling."""
    is_worth_it = jit.is_in_use() and len(data) in KERNEL_BYTES
    names = [field.name for field in fields.all if field.kind == "string" and "." not in field.name]
    if not is_worth_it or not len(names) == len(fields.all) <= _MOST_KERNEL_FIELDS:
        return None
    return json_kernel.strings_in(data, starts, names)


def _with_arrow(lines: Lines, fields: Fields, schema: pa.Schema) -> list[Any] | None:
    offsets = pa.py_buffer(np.array([0, len(lines.data)], np.int32))
    pa.StringArray.from_buffers(1, offsets, pa.py_buffer(lines.data)).validate(full=True)  # The parser takes any bytes.
    if _passes_a_limit(lines):
        return None
    table = _read(lines.data, schema) if schema else pa.table({})
    if not _refuses_lone_surrogates():
        table.validate(full=True)
    untyped = _untyped(lines.data, [field.name for field in fields.all if field.kind == ANY])
    return [untyped[field.name] if field.kind == ANY else _column(table, field) for field in fields.all]


def _untyped(data: bytes, names: list[str]) -> dict[str, list[Any]]:
    """Arrow gives a field one type, and gives objects the keys of their neighbours. These values stay as written."""
    if not names:
        return {}
    records = _decoder_of(*names, *(name.partition(".")[0] for name in names)).decode_lines(data)
    return {name: _values_at(records, name) for name in names}


def _values_at(records: list[dict[str, Any]], name: str) -> list[Any]:
    if "." not in name and name != WHOLE_RECORD:
        return [each.get(name) for each in records]
    return [None if (value := look_up(each, name)) is MISSING else value for each in records]


@cache
def _decoder_of(*keys: str) -> msgspec.json.Decoder:
    """It skips all other keys."""
    if WHOLE_RECORD in keys:
        return msgspec.json.Decoder(dict)
    return msgspec.json.Decoder(TypedDict("Record", dict.fromkeys(keys, Any), total=False))  # type: ignore[operator]


def _read(data: bytes, schema: pa.Schema) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
    )


@cache
def _refuses_lone_surrogates() -> bool:
    """If so, valid UTF-8 gives valid strings. It depends on the RapidJSON that Arrow was built with."""
    try:
        _read(b'{"a": "\\udc00"}\n', pa.schema([("a", pa.string())]))
    except pa.ArrowInvalid:
        return True
    return False


def _passes_a_limit(lines: Lines) -> bool:
    sizes = lines.ends - lines.starts
    suspects = sizes > 2 * _MAX_DEPTH
    if suspects.any() and sizes.max() <= _COUNTED_BYTES:
        folded = np.frombuffer(lines.data, np.uint8) | 0x20  # Makes [ a {.
        is_opener = np.equal(folded, ord("{"), out=folded.view(bool))
        suspects = np.diff(marks_before(is_opener, lines.ends), prepend=0) > _MAX_DEPTH
    return any(_passed_limit(lines.line(row)) for row in np.flatnonzero(suspects).tolist())


def _schema_of(fields: Fields, lines: Lines) -> pa.Schema | None:
    """None if Arrow cannot read the fields: one is nested, or is wanted in two types, or both whole and in part."""
    integers, wanted = _integers_in(lines, fields), [pa.schema([])]
    for field in fields.all:
        if field.kind == SUGGESTED or is_nested(field.kind):
            return None
        if field.kind != ANY:
            kind = pa.int64() if field.column in integers else field.arrow_type
            wanted += [pa.schema({field.name: kind}), _schema_with(field.name.split("."), kind)]
    try:
        return pa.unify_schemas(wanted)
    except pa.ArrowException:
        return None


def _schema_with(keys: list[str], kind: pa.DataType) -> pa.Schema:
    """A number among the keys is taken for a list's index. An object with such keys is left to the slow way."""
    for key in reversed(keys[1:]):
        kind = pa.struct({key: kind}) if index_in(key) is None else pa.list_(kind)
    return pa.schema({keys[0]: kind})


def _integers_in(lines: Lines, fields: Fields) -> set[str]:
    """A template's fields that are integers, going by the first line. Arrow reads no number as a string."""
    if fields.all[0].role != "template" or isinstance(first := parse_record(0, lines.line(0), fields), Reject):
        return set()
    found = zip(fields.all, first.found, strict=True)
    return {field.column for field, value in found if field.role == "template" and type(value) is int}


def _column(table: pa.Table, field: InputField) -> pa.Array:
    column = _whole(table[field.name])
    if "." in field.name:
        outer, *inner = field.name.split(".")
        column = pc.coalesce(column, reach(_whole(table[outer]), inner)[0])
    return column


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


# One record.


def parse_record(number: int, line: bytes, fields: Fields) -> Row | Reject:
    if fault := _passed_limit(line):
        return reject(number, *fault, line)
    try:
        record = _loads(line.decode().removeprefix("\ufeff"))  # Files joined by `cat` have marks inside.
    except UnicodeDecodeError as error:
        if error.start >= len(line) - 3 and not line.rstrip().endswith(b"}"):
            return reject(number, "malformed_json", f"not valid JSON (it ends inside a character). {_CUT}", line)
        return invalid_encoding(number, line)
    except json.JSONDecodeError as error:
        cure = _CUT if line.lstrip().startswith(b"{") and _breaks_off(error) else "Mend the record."
        detail = f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}). {cure}"
        return reject(number, "malformed_json", detail, line)
    if not isinstance(record, dict):
        return reject(number, "malformed_json", "not a JSON object. Mend the record.", line)
    found = [look_up(record, field.name) for field in fields.all]
    if field := fields.first_missing(found):
        return field.missing(number, field.not_among(_names(record), are_data=True), line)
    return Row(number, found, line)


def _breaks_off(error: json.JSONDecodeError) -> bool:
    """Whether the fault lies in the line's last string, escape, number or word."""
    return error.msg.startswith("Unterminated") or bool(re.fullmatch(r"[\w\\.+-]{0,12}", error.doc[error.pos :]))


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # Also for an integer of more digits than Python converts.
        return _lenient.decode(_STRING_OR_ODD_NUMBER.sub(lambda match: _ODD_NUMBERS.get(match[0], match[0]), text))


def _names(record: dict[str, Any]) -> Iterator[str]:
    yield from record
    for key, value in record.items():
        yield from names_inside(key, value)


def _passed_limit(line: bytes) -> tuple[str, str] | None:
    """The reason and detail of a reject, if the line is too much to parse."""
    if len(line) <= _MAX_DEPTH or (len(line) <= _MOST_MARKS and line.count(b"[") + line.count(b"{") <= _MAX_DEPTH):
        return None
    structure, marks = _Structure(), 0
    for start in range(0, len(line), _PIECE_BYTES):
        piece = line[start : start + _PIECE_BYTES]
        in_string, depths = structure.scan(piece)
        if depths.max() > _MAX_DEPTH:
            return "too_deep", f"nested more than {_MAX_DEPTH} deep. Flatten the record."
        marks += int(np.count_nonzero(_IS_MARK[np.frombuffer(piece, np.uint8)] & ~in_string))
        if marks > _MOST_MARKS:
            return "too_large", f"the record has over {_MOST_MARKS:,} values. Remove the fields that hold them."
    return None


class _Structure:
    """Follows the strings and the depth of nesting in a stream of JSON, without parsing it."""

    def __init__(self) -> None:
        self.depth, self.in_string, self._escaped = 0, False, False

    def scan(self, chunk: bytes) -> tuple[np.ndarray, np.ndarray]:
        """For each byte of the next chunk: whether a string is open after it, and the depth after it."""
        plain = (b"_" + chunk[1:] if self._escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        data = np.frombuffer(plain, np.uint8)
        in_string = np.logical_xor.accumulate(data == ord('"')) ^ self.in_string
        folded = np.where(in_string, 0, data | 0x20)  # Makes [ a {, and ] a }.
        steps = (folded == ord("{")).view(np.int8) - (folded == ord("}")).view(np.int8)
        depths = np.cumsum(steps, dtype=np.int64) + self.depth
        self.depth, self.in_string, self._escaped = int(depths[-1]), bool(in_string[-1]), plain.endswith(b"\\")
        return in_string, depths


# Arrays and indented objects.


def _read_flattened(file: OpenFile) -> Iterator[Batch]:
    flat, done = _Flattener(_is_array(file)), 0
    for batch in _read_jsonl(flat.lines(file.text()), file):
        origins, flat.origins = flat.origins[: batch.lines], flat.origins[batch.lines :]
        records = batch.records
        if records:
            records = records.set_column(0, LINE, pa.array(origins[records[LINE].to_numpy() - done - 1]))
        rejects = [msgspec.structs.replace(each, line=int(origins[each.line - done - 1])) for each in batch.rejects]
        done += batch.lines
        yield Batch(records, rejects, repaired=batch.repaired)


class _Flattener:
    """Rewrites a stream so that each record is one line."""

    def __init__(self, is_array: bool) -> None:
        self._is_array, self._structure = is_array, _Structure()
        self._line, self._at_start = 1, True
        self.origins = np.zeros(0, np.int64)  # Where in the file each new line begins. The reader takes them off.

    def lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        yield from map(self._flatten, with_lf(chunks))
        if self._structure.depth:
            raise Unreadable("ends in the middle of its JSON, so it is cut short. Fetch it again, or remove it.")

    def _flatten(self, chunk: bytes) -> bytes:
        data = np.frombuffer(chunk, np.uint8).copy()
        in_string, depths = self._structure.scan(chunk)
        is_break = data == _LF
        breaks = np.flatnonzero(is_break)
        if len(lost := np.flatnonzero((in_string & is_break) | (depths < 0))):
            line = self._line + np.searchsorted(breaks, lost[0])
            raise Unreadable(f"has JSON that is cut short, or a stray quote or bracket, at line {line}. Mend it.")
        data[breaks] = _SPACE
        between = ~in_string & (depths <= self._is_array)
        kept = np.flatnonzero(~(between & ((data == _SPACE) | (data == ord("\t")))))
        if self._is_array:
            data[between & ((data == ord(",")) | (data == ord("[")) | ((data == ord("]")) & (depths == 0)))] = _LF
            flat = data[kept]
        else:
            data[between & (data == ord(","))] = _LF
            after = np.flatnonzero((between & (data == ord("}")))[kept]) + 1
            flat, kept = np.insert(data[kept], after, _LF), np.insert(kept, after, kept[after - 1])
        if len(flat):
            starts = kept[np.concatenate([[self._at_start], flat[:-1] == _LF])]
            self.origins = np.concatenate([self.origins, self._line + np.searchsorted(breaks, starts)])
            self._at_start = flat[-1] == _LF
        self._line += len(breaks)
        return flat.tobytes()


FORMAT = InputFormat(
    read,
    ("jsonl", "ndjson", "jsonlines", "jl", "json"),
    field_names=lambda file: [WHOLE_RECORD],
    resembles=lambda file: bool(_FIRST_KEY.match(file.text_head)),
    splits=lambda file: file.can_start_at_any_line and _is_one_a_line(file),
)
