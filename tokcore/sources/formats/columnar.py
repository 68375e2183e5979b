"""What the readers of Parquet and Arrow files share: they make records of Arrow columns."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.counts import Reject, reject
from tokcore.core.errors import cause_of, cited, with_citations
from tokcore.sources.batch import Batch, MissingColumn, Unreadable, damaged
from tokcore.sources.fields import (
    MISSING,
    Fields,
    InputField,
    Row,
    is_list,
    look_up,
    names_inside,
    not_text,
    reach,
    type_inside,
)
from tokcore.sources.lines import too_large
from tokcore.sources.streams import as_strings, invalid_encoding
from tokcore.sources.values import ANY, SUGGESTED, is_nested, nulls_in

MOST_ROWS = 4096  # In a batch. Bytes are no sufficient limit, since a dictionary's rows grow when they are decoded.
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
# What Arrow raises for a value that Python cannot hold, such as a date after the year 9999.
_BAD_VALUE = (ValueError, OverflowError, RecursionError)


@contextlib.contextmanager
def explaining_damage(kind: str) -> Iterator[None]:
    """Turns what Arrow raises for a broken file into a message that says so."""
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        raise damaged(kind, cause_of(error)) from error


class _Place(NamedTuple):
    """Where a file has one field."""

    keys: list[str]
    stored: str  # The dotted name of the column to read, which ends at the first list.
    in_json: bool  # Then the values are parsed a row at a time, and `keys` may end short of the field's name.


class _Column:
    """One field's values in some rows. Its arrays say how large each is, and which are at fault."""

    def __init__(self, field: InputField, place: _Place | None, rows: pa.RecordBatch) -> None:
        self.field, self._place, self._rows = field, place, rows
        self.in_json = bool(place and place.in_json)
        outer, inner = (rows[place.keys[0]], place.keys[1:]) if place else (pa.nulls(len(rows)), [])
        column, too_short = reach(outer, inner)
        column, self.too_short = _decoded(column), too_short & field.required
        self.sizes, self.invalid = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        self.raw: pa.Array | None = None  # The bytes of a column of text.
        if column.type in (*_TEXT_TYPES, pa.null()):
            self.raw = column.cast(pa.large_binary())  # Nothing has checked a string column's bytes either.
            column = as_strings(self.raw)
            self.sizes, self.invalid = _bytes_in(self.raw), nulls_in(column) & ~nulls_in(self.raw)
            column = column.fill_null("") if field.is_text and column.null_count else column
        elif _is_nested(column.type):
            self.sizes = _bytes_in(column)
        elif pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
            column = column.cast(pa.string())
        elif field.kind == SUGGESTED and pa.types.is_primitive(column.type) and column.null_count:
            column = column.fill_null(pa.scalar(0).cast(column.type))  # It has its type, even if empty so far.
        self._values = pa.nulls(len(rows)) if self.in_json else column

    def values(self, too_large: np.ndarray) -> pa.Array | list[Any]:
        """Rows that are `too_large` come out null, so that they never become Python objects, which are larger still."""
        column = self._values
        if too_large.any() and _is_nested(column.type):
            column = _blanked(column, too_large)
        if self.field.is_conversation and _has_filler(column):
            return [_as_written(each, column.type, keep_filler=False) for each in column.to_pylist()]
        return column

    def value_at(self, row: int) -> Any:
        if not self._place:
            return MISSING
        if self.in_json:
            name = self._place.keys[0]
            outer = _as_written(self._rows[name][row].as_py(), self._rows[name].type, not self.field.is_conversation)
            return look_up({name: outer}, self.field.name)
        value = self._values[row].as_py()
        return _as_written(value, self._values.type, keep_filler=False) if self.field.is_conversation else value


class Columns:
    """Where a file's schema has each of the fields."""

    def __init__(self, schema: pa.Schema, fields: Fields) -> None:
        self._fields, self._places = fields, [_place(schema, field) for field in fields.all]
        self.stored = list(dict.fromkeys(place.stored for place in self._places if place))
        self.outer = list(dict.fromkeys(place.keys[0] for place in self._places if place))

    def records(self, rows: pa.RecordBatch, first: int, max_bytes: int) -> Batch:
        """`first` is the number of the first row."""
        fields = self._fields
        columns = [_Column(field, place, rows) for field, place in zip(fields.all, self._places, strict=True)]
        large = sum((each.sizes for each in columns), np.zeros(len(rows), np.int64)) > max_bytes
        texts = next((each.raw for each in columns if each.raw is not None), None)

        def row_at(row: int) -> Row | Reject:
            number, text = first + row, texts[row].as_py() or b"" if texts else b""
            if large[row]:
                return too_large(number, text, max_bytes)
            if any(each.invalid[row] for each in columns):
                return invalid_encoding(number, text)
            if field := next((each.field for each in columns if each.too_short[row]), None):
                return field.missing(number, f"no field {field.name!r}; the list is too short.", text)
            try:
                found = [each.value_at(row) for each in columns]
            except _BAD_VALUE as error:
                detail = f"a value cannot be read ({cited(cause_of(error))}). Mend the row."
                return reject(number, "wrong_type", detail, text)
            if field := fields.first_missing(found):
                return field.missing(number, f"no field {field.name!r}.", text)
            return Row(number, found, text)

        doubtful = large | np.any([each.invalid | each.too_short | each.in_json for each in columns], axis=0)
        try:
            values = [each.values(large) for each in columns]
            return fields.of_columns(np.arange(first, first + len(rows)), values, row_at, doubtful)
        except _BAD_VALUE:  # Row by row, it costs only its own.
            return fields.of_rows(map(row_at, range(len(rows))))


def _decoded(column: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(column.type):
        return column
    words = column.dictionary
    return (words.cast(pa.large_binary()) if words.type in _TEXT_TYPES else words).take(column.indices)


def _place(schema: pa.Schema, field: InputField) -> _Place | None:
    for keys in ([field.name], field.name.split(".")):
        kinds = [pa.struct(schema)]
        for key in keys:
            if (inner := type_inside(kinds[-1], key)) is None:
                break
            kinds.append(inner)
        reached, kind = keys[: len(kinds) - 1], kinds[-1]
        if reached == keys:
            _require_text(field, kind.value_type if pa.types.is_dictionary(kind) else kind)
        elif not is_json(kind):
            continue
        depth = next((depth for depth, each in enumerate(kinds) if is_list(each)), len(reached))
        keeps_type = field.kind in (ANY, SUGGESTED) or is_nested(field.kind)
        in_json = reached != keys or (keeps_type and (_holds(kind, is_json) or _holds(kind, pa.types.is_map)))
        return _Place(reached, ".".join(keys[:depth]), in_json)
    if field.required:
        inner_names = [name for outer in schema for name in names_inside(outer.name, outer.type)]
        raise MissingColumn(f"has {field.not_among([*schema.names, *inner_names], 'column')}", field.cure)
    return None


def _require_text(field: InputField, kind: pa.DataType) -> None:
    if not field.is_text or kind in (*_TEXT_TYPES, pa.null()):
        return
    if is_list(kind) or pa.types.is_struct(kind):
        raise Unreadable(f"cannot be read so: its column {with_citations(not_text(field.name, kind, field.flag))}")
    if field.role != "template" or pa.types.is_nested(kind):
        raise Unreadable(f"has {kind} in its column {field.name!r}, not text. Check {field.flag}.")


def _bytes_in(column: pa.Array) -> np.ndarray:
    """How much each row holds, however deep: its text, and its other values at their stored width."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _bytes_in(column.storage)
    if pa.types.is_dictionary(kind):
        sizes = np.append(_bytes_in(column.dictionary), 0)
        return sizes[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if pa.types.is_map(kind):
        return _bytes_in(column.view(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_list(kind):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        totals = np.append(0, np.cumsum(np.maximum(_bytes_in(column.flatten()), 1)))
        return np.diff(totals[np.append(0, np.cumsum(lengths))])
    if pa.types.is_struct(kind):
        return sum(map(_bytes_in, column.flatten()), np.zeros(len(column), np.int64))
    if kind in _TEXT_TYPES:
        return pc.binary_length(column.cast(pa.large_binary())).fill_null(0).to_numpy()
    is_fixed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_fixed_size_binary(kind)
    return ~nulls_in(column) * (kind.bit_width // 8 if is_fixed else 0)


def _is_nested(kind: pa.DataType) -> bool:
    return is_json(kind) or pa.types.is_nested(kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind)


def _blanked(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """With nulls in these rows. Arrow's own kernels for this do not take every nested type."""
    parts, start = [], 0
    for row in np.flatnonzero(rows).tolist():
        parts += [column[start:row], pa.nulls(1, column.type)]
        start = row + 1
    return pa.concat_arrays([*parts, column[start:]])


# Arrow's nested values, as the JSON that they stand for.
#
# `datasets` stores values whose shape differs from row to row, such as tool calls, in Arrow's JSON type. Other writers
# use a map, or give every object the keys of all its neighbours. The nulls in such keys are called filler here.
# A conversation must lose them, since a chat template would write them out.


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name == "arrow.json"


def _holds(kind: pa.DataType, is_sought: Callable[[pa.DataType], bool]) -> bool:
    return is_sought(kind) or any(_holds(kind.field(at).type, is_sought) for at in range(kind.num_fields))


def _has_filler(column: pa.Array) -> bool:
    """Whether an object in it has a null."""
    if pa.types.is_struct(column.type):
        return any(each.null_count or _has_filler(each) for each in column.flatten())
    return is_list(column.type) and _has_filler(column.flatten())


def _as_written(value: Any, kind: pa.DataType, keep_filler: bool) -> Any:
    """`value` is what Arrow gives for the type. A null inside JSON or a map is the writer's own, and always stays."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        filled = (each for each in kind if keep_filler or value[each.name] is not None)
        return {each.name: _as_written(value[each.name], each.type, keep_filler) for each in filled}
    if pa.types.is_map(kind):
        return {str(key): _as_written(item, kind.item_type, keep_filler) for key, item in value}
    if is_list(kind):
        return [_as_written(item, kind.value_type, keep_filler) for item in value]
    return json.loads(value) if is_json(kind) else value
