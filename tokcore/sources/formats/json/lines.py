"""JSON Lines. A kernel or Arrow parses a whole block at once. Lines that neither vouches for are parsed one by one."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokcore.core.counts import Reject
from tokcore.core.ragged import marks_before
from tokcore.sources.batch import Batch
from tokcore.sources.fields import MISSING, WHOLE_RECORD, Field, Fields
from tokcore.sources.formats.json.records import look_up, parse_record
from tokcore.sources.formats.json.structure import MAX_DEPTH, passed_limit
from tokcore.sources.lines import Lines, split_lines
from tokcore.sources.nesting import index_in, reach
from tokcore.sources.values import ANY, SUGGESTED, arrow_type, is_nested

_ITEM = object()  # Stands for any index in a tree of keys.
_PARTS = 8  # A block that Arrow refuses is tried again in parts, and so are those.
_FEWEST_LINES = 8
_COUNTED_BYTES = 4 << 20  # Up to here, a line can pass no limit without many brackets.
KERNEL_BYTES, _MOST_KERNEL_FIELDS = range(1 << 20, 16 << 20), 8  # It takes a block's size for each field.


def read_jsonl(chunks: Iterable[bytes], fields: Fields, max_bytes: int) -> Iterator[Batch]:
    for lines in split_lines(chunks, max_bytes):
        if isinstance(lines, Reject):
            yield Batch(None, [lines], lines=1)
        else:
            yield from _parse(lines, fields, _schema_of(fields, _integers_in(lines, fields)), retries=2)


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
        pa.StringArray.from_buffers(1, _offsets(len(data)), pa.py_buffer(lines.data)).validate(full=True)
        columns = _with_the_kernel(lines.data, starts[rows], fields) or _with_arrow(lines, fields, schema)
    except (pa.ArrowException, msgspec.DecodeError):
        return None
    if not columns or len(columns[0]) != len(rows):
        return None
    numbers = rows + lines.first
    # Arrow gives null for a missing field too, so those lines are looked at again.
    return fields.of_columns(numbers, columns, lambda i: parse_record(int(numbers[i]), lines.line(rows[i]), fields))


def _with_the_kernel(data: bytes, starts: np.ndarray, fields: Fields) -> list[Any] | None:
    """It does not repay loading numba, so it runs only where a tokenizer or a step has done that."""
    is_worth_it = "tokcore.core.compiling" in sys.modules and len(data) in KERNEL_BYTES
    names = [field.name for field in fields.all if field.kind == "string" and "." not in field.name]
    if not is_worth_it or not len(names) == len(fields.all) <= _MOST_KERNEL_FIELDS:
        return None
    from tokcore.sources.formats.json.kernel import strings_in

    return strings_in(data, starts, names)


def _with_arrow(lines: Lines, fields: Fields, schema: pa.Schema) -> list[Any] | None:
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


def _offsets(length: int) -> pa.Buffer:
    return pa.py_buffer(np.array([0, length], np.int32))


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
    suspects = sizes > 2 * MAX_DEPTH
    if suspects.any() and sizes.max() <= _COUNTED_BYTES:
        folded = np.frombuffer(lines.data, np.uint8) | 0x20  # Makes [ a {.
        is_opener = np.equal(folded, ord("{"), out=folded.view(bool))
        suspects = np.diff(marks_before(is_opener, lines.ends), prepend=0) > MAX_DEPTH
    return any(passed_limit(lines.line(row)) for row in np.flatnonzero(suspects).tolist())


def _integers_in(lines: Lines, fields: Fields) -> set[str]:
    """A template's fields that are integers, going by the first line. Arrow reads no number as a string."""
    if fields.all[0].role != "template" or isinstance(first := parse_record(0, lines.line(0), fields), Reject):
        return set()
    found = zip(fields.all, first.found, strict=True)
    return {field.column for field, value in found if field.role == "template" and type(value) is int}


def _schema_of(fields: Fields, integers: set[str]) -> pa.Schema | None:
    """None if Arrow cannot read the fields: one is wanted in two types, or both whole and in part."""
    tree: dict[Any, Any] = {}
    for field in (each for each in fields.all if each.kind != ANY):
        kind = "int" if field.column in integers else field.kind
        for keys in ([field.name], field.name.split(".")):
            node = tree
            # All the items of a list have one type. An object with such keys is left to the slow way.
            *parents, leaf = [keys[0], *(key if index_in(key) is None else _ITEM for key in keys[1:])]
            for key in parents:
                if not isinstance(node := node.setdefault(key, {}), dict):
                    return None
            if node.setdefault(leaf, kind) != kind or kind == SUGGESTED or is_nested(kind):
                return None
    try:
        return pa.schema(_type_of(tree))
    except TypeError:
        return None


def _type_of(node: dict[Any, Any] | str) -> pa.DataType:
    if isinstance(node, str):
        return arrow_type(node)
    if _ITEM not in node:
        return pa.struct([(key, _type_of(inner)) for key, inner in node.items()])
    if len(node) > 1:
        raise TypeError("both a list and an object")
    return pa.list_(_type_of(node[_ITEM]))


def _column(table: pa.Table, field: Field) -> pa.Array:
    column = _whole(table[field.name])
    if "." in field.name:
        outer, *inner = field.name.split(".")
        column = pc.coalesce(column, reach(_whole(table[outer]), inner)[0])
    return column


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
