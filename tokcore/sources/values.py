"""The types of labels and kept fields: which one a value suggests, and what it becomes in each."""

import json
import math
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SUGGESTED = "suggested"  # While planning, a field is read as the name of the type that each value suggests.
ARROW_TYPES = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "string": pa.string(),
    SUGGESTED: pa.string(),
}
_EXACT_FLOATS = 2**53
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(\.0*)?")
_NUMBER = re.compile(r"[+-]?([0-9]++(\.[0-9]*+)?|\.[0-9]++)([eE][+-]?[0-9]++)?")
_CODE = re.compile(r"[+-]?0[0-9]")  # Such as 007.
_NO_NUMBER = re.compile(r"na|n/a|#n/a|nan|null|none|\\n|\?|-|[+-]?[0-9]+,[0-9]+", re.IGNORECASE)
_PLAIN_CELLS = {"int": r"^-?[0-9]{1,18}$", "float": r"^-?[0-9]{1,15}(\.[0-9]{1,30})?([eE]-[0-9]{1,2})?$"}


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def suggested_type(value: Any) -> str:
    if is_absent(value):
        return "any"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(2**63) <= value < 2**63 else "string"
    return "float" if isinstance(value, float) else "string"


def suggested_label_type(cell: str) -> str:
    """A stray `NA` must not turn a column of numbers into strings: it has no say, and is rejected later."""
    cell = cell.strip()
    if _NO_NUMBER.fullmatch(cell):
        return "any"
    if _CODE.match(cell) or not _NUMBER.fullmatch(cell):
        return "string"
    if not cell.lstrip("+-").isdigit():
        return "float"
    return suggested_type(int(cell)) if len(cell) < 30 else "string"


def common_type(suggestions: Collection[str]) -> str:
    kinds = set(suggestions) - {"any"}
    return kinds.pop() if len(kinds) == 1 else "float" if kinds == {"int", "float"} else "string"


def convert(value: Any, kind: str) -> Any:
    """Raises ValueError unless the type can hold the value without loss. A string holds anything, as JSON text."""
    if kind == "string":
        value = _plain(value) if not isinstance(value, str | int | float | list | dict) else value
        if isinstance(value, str):
            return value
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    if isinstance(value, str | Decimal):
        value = _parse(str(value).strip())
    if isinstance(value, int | float):
        if kind == "int" and -(2**63) <= value < 2**63 and value == int(value):
            return int(value)
        if kind == "float" and (isinstance(value, float) or abs(value) <= _EXACT_FLOATS):
            return value + 0.0  # Also makes -0 a 0, on which parsers differ.
        if kind == "bool" and value in (0, 1):
            return bool(value)
    raise ValueError(kind)


def _parse(text: str) -> int | float | None:
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    return float(text) if _NUMBER.fullmatch(text) else {"true": True, "false": False}.get(text.lower())


def _plain(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def convert_column(column: pa.Array, kind: str) -> pa.Array:
    """`convert` for all the plain cases at once. The others come out as null."""
    have, want = column.type, ARROW_TYPES[kind]
    if have == pa.string() and kind in _PLAIN_CELLS:
        column = pc.if_else(pc.match_substring_regex(column, _PLAIN_CELLS[kind]), column, None).cast(want)
    elif pa.types.is_integer(have) and kind in ("int", "float", "string") and have != want:
        column = column.cast(want) if kind == "string" else _below(column, _EXACT_FLOATS).cast(want)
    elif pa.types.is_floating(have) and kind == "float":
        column = column.cast(want)
    elif have != want or kind == SUGGESTED:
        return pa.nulls(len(column), want)
    return pc.add(_below(column, _EXACT_FLOATS), 0.0) if kind == "float" else column


def _below(column: pa.Array, limit: int) -> pa.Array:
    return pc.if_else(pc.less(pc.abs(column.cast(pa.float64(), safe=False)), float(limit)), column, None)


def nulls_in(column: pa.Array) -> np.ndarray:
    return column.is_null().to_numpy(zero_copy_only=False) if column.null_count else np.zeros(len(column), bool)
