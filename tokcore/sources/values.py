"""The types of labels and kept fields: which one a value suggests, and what it becomes in each."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache, reduce
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.ragged import cut_bytes, find_byte

# The types of kept fields that hold lists or objects.
#
# Such a type is written as JSON in the shape of its values: `[{"role":"string"}]` is a list of objects with one string
# each. Values that share no shape, such as a list in one record and a number in the next, have the type `json`.

JSON = "json"
SCALARS = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "string": pa.string()}
UNKNOWN = "any"  # The shape of a null, which fits every other.
_MOST_KEYS, _DEEPEST = 100, 16  # An object with more keys is a table of data, whose next key nobody can foresee.

Shape = str | list[Any] | dict[str, Any]


def is_shape(kind: str) -> bool:
    return kind.startswith(("[", "{"))


def shape_of(value: Any, scalar_type: Callable[[Any], str], depth: int = 0) -> Shape:
    if not isinstance(value, list | dict):
        return kind if (kind := scalar_type(value)) in (*SCALARS, UNKNOWN) else JSON
    if depth > _DEEPEST:
        return JSON
    if isinstance(value, dict):
        return {str(key): shape_of(each, scalar_type, depth + 1) for key, each in value.items()}
    return [_all_merged(shape_of(each, scalar_type, depth + 1) for each in value)]


def common_shape(kinds: Iterable[str]) -> str:
    """The type that holds values of all these."""
    shape = _all_merged(json.loads(kind) if is_shape(kind) else kind for kind in kinds)
    return json.dumps(shape, separators=(",", ":")) if _is_regular(shape) else JSON


def _all_merged(shapes: Iterable[Shape]) -> Shape:
    return reduce(_merged, [UNKNOWN, *shapes])


def _merged(one: Shape, other: Shape) -> Shape:
    if UNKNOWN in (one, other):
        return other if one == UNKNOWN else one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        keys = one | other
        return (
            JSON if len(keys) > _MOST_KEYS else {k: _merged(one.get(k, UNKNOWN), other.get(k, UNKNOWN)) for k in keys}
        )
    if one in ("int", "float") and other in ("int", "float"):
        return one if one == other else "float"
    return one if one == other else JSON


def _is_regular(shape: Shape) -> bool:
    if isinstance(shape, str):
        return shape in SCALARS
    if isinstance(shape, list):
        return _is_regular(shape[0])
    # A key that is no name, such as an address, is data. Steps must be able to mask it, and no type may hold it.
    are_names = all(re.fullmatch(r"[^\W\d][\w -]*", key) for key in shape)
    return 0 < len(shape) <= _MOST_KEYS and are_names and all(map(_is_regular, shape.values()))


@cache
def parsed_shape(kind: str) -> Shape:
    return json.loads(kind)


def arrow_type_of(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(arrow_type_of(shape[0]))
    if isinstance(shape, dict):
        return pa.struct([(key, arrow_type_of(each)) for key, each in shape.items()])
    return SCALARS[shape]


def fitted(value: Any, shape: Shape, convert: Callable[[Any, str], Any]) -> Any:
    """Raises ValueError if a part of the value has no place in the shape. Arrow would leave that part out."""
    if value is None:
        return None
    if isinstance(shape, list) and isinstance(value, list):
        return [fitted(each, shape[0], convert) for each in value]
    if isinstance(shape, dict) and isinstance(value, dict) and all(str(key) in shape for key in value):
        return {str(key): fitted(each, shape[str(key)], convert) for key, each in value.items()}
    if isinstance(shape, str) and not isinstance(value, list | dict):
        return convert(value, shape)
    raise ValueError(shape)


SUGGESTED = "suggested"  # While planning, a field is read as the name of the type that each value suggests.
ANY = "any"  # A field for steps, which holds JSON text so that every value keeps its own type.
_ARROW_TYPES = {**SCALARS, JSON: pa.json_(), SUGGESTED: pa.string(), ANY: pa.string()}
_EXACT_FLOATS = 2**53
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(\.0*)?")
_NUMBER = re.compile(r"[+-]?([0-9]++(\.[0-9]*+)?|\.[0-9]++)([eE][+-]?[0-9]++)?")
_CODE = re.compile(r"[+-]?0[0-9]")  # Such as 007.
_NO_NUMBER = re.compile(r"na|n/a|nan|null|none|-?inf(inity)?|\\n|\?|-|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")  # Or thousands, or two classes: it is never guessed.
_PLAIN_CELLS = {"int": r"^-?[0-9]{1,18}$", "float": r"^-?[0-9]{1,15}(\.[0-9]{1,30})?([eE]-[0-9]{1,2})?$"}


def is_type(kind: str) -> bool:
    return kind in _ARROW_TYPES or is_shape(kind)


def is_nested(kind: str) -> bool:
    return kind == JSON or is_shape(kind)


def arrow_type(kind: str) -> pa.DataType:
    return _ARROW_TYPES[kind] if kind in _ARROW_TYPES else arrow_type_of(parsed_shape(kind))


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def suggested_type(value: Any) -> str:
    """A type; or `any`, which has no say; or `code`, for digits that only a string keeps as they are."""
    if is_absent(value):
        return "any"
    if isinstance(value, list | dict):
        return json.dumps(shape_of(value, suggested_type))
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(2**63) <= value < 2**63 else "code"
    return "float" if isinstance(value, float) else "string"


def suggested_label_type(cell: str) -> str:
    cell = cell.strip()
    if _NO_NUMBER.fullmatch(cell):
        return "any"
    if not _NUMBER.fullmatch(cell):
        return "float" if DECIMAL_COMMA.fullmatch(cell) else "string"
    if is_code(cell):
        return "code"
    if not cell.lstrip("+-").isdigit():
        return "float"
    return suggested_type(int(cell)) if len(cell) < 30 else "code"


def common_type(suggestions: Counter[str], is_label: bool) -> str:
    """A few stray words must not turn numeric labels into strings. They are rejected later, with the cure."""
    kinds = set(suggestions) - {"any"}
    if any(map(is_shape, kinds)):
        return "string" if is_label else common_shape(suggestions)
    if is_label and 3 * suggestions["string"] <= suggestions["int"] + suggestions["float"]:
        kinds.discard("string")
    if kinds == {"int", "float"}:
        return "float"
    return kinds.pop() if len(kinds) == 1 and kinds != {"code"} else "string"


def convert(value: Any, kind: str) -> Any:
    """Raises ValueError unless the type can hold the value without loss. A string holds anything, as JSON text."""
    if is_nested(kind):
        return as_json(value) if kind == JSON else fitted(value, parsed_shape(kind), convert)
    if kind == "string":
        value = _plain(value) if not isinstance(value, str | int | float | list | dict) else value
        return value if isinstance(value, str) else as_json(value)
    if isinstance(value, str | Decimal):
        value = parse_cell(str(value).strip())
    if isinstance(value, int | float):
        if kind == "int" and -(2**63) <= value < 2**63 and value == int(value):
            return int(value)
        if kind == "float" and (isinstance(value, float) or abs(value) <= _EXACT_FLOATS):
            return value + 0.0  # Also makes -0 a 0, on which parsers differ.
        if kind == "bool" and value in (0, 1):
            return bool(value)
    raise ValueError(kind)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)


def _json_column(found: list[Any]) -> pa.Array:
    lines = msgspec.json.Encoder(decimal_format="number").encode_lines(found)
    ends = find_byte(lines, ord("\n"))
    return cut_bytes(lines, np.append(0, ends + 1)[:-1], ends).cast(pa.string())


def values_of_any(column: pa.Array) -> list[Any]:
    """The values in a column of the kind `ANY`, parsed in one call. A missing one is None."""
    whole = pa.ListArray.from_arrays([0, len(column)], column.fill_null("null"))
    return json.loads(f"[{pc.binary_join(whole, ',')[0].as_py()}]")


def is_code(text: str) -> bool:
    """Whether it has leading zeros, which a number would lose."""
    return bool(_CODE.match(text))


def parse_cell(text: str) -> int | float | None:
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    return float(text) if _NUMBER.fullmatch(text) else {"true": True, "false": False}.get(text.lower())


def _plain(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def convert_column(column: pa.Array | list[Any], kind: str) -> pa.Array:
    """`convert` for all the plain cases at once. The others come out as null. Only `ANY` takes a list."""
    if isinstance(column, list):
        return _json_column(column)
    if kind == ANY:
        return _json_column(column.to_pylist())
    have, want = column.type, arrow_type(kind)
    if have == pa.string() and kind in _PLAIN_CELLS:
        column = (column if _are_digits(column) else _matching(column, _PLAIN_CELLS[kind])).cast(want)
    elif pa.types.is_integer(have) and kind in ("int", "float", "string") and have != want:
        column = column.cast(want) if kind == "string" else _below(column, _EXACT_FLOATS).cast(want)
    elif pa.types.is_floating(have) and kind == "float":
        column = column.cast(want)
    elif have != want or kind == SUGGESTED or is_nested(kind):
        return pa.nulls(len(column), want)
    return pc.add(_below(column, _EXACT_FLOATS), 0.0) if kind == "float" else column


def _are_digits(cells: pa.Array) -> bool:
    """The usual class labels, which need no pattern."""
    return bool(pc.all(pc.ascii_is_decimal(cells)).as_py()) and pc.max(pc.binary_length(cells)).as_py() <= 15


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(cells, pattern), cells, None)


def _below(column: pa.Array, limit: int) -> pa.Array:
    return pc.if_else(pc.less(pc.abs(column.cast(pa.float64(), safe=False)), float(limit)), column, None)


def nulls_in(column: pa.Array) -> np.ndarray:
    return column.is_null().to_numpy(zero_copy_only=False) if column.null_count else np.zeros(len(column), bool)
