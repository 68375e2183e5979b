"""Which type an input value suggests for its field, and what the value becomes in each type.

`core/schema.py` says how the types are written.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import reduce
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.ragged import cut_bytes, find_byte
from tokcore.core.schema import JSON, SCALARS, TypeShape, is_shape, parsed_shape, shape_name, stored_type

SUGGESTED = "suggested"  # While planning, a field is read as the name of the type that each value suggests.
ANY = "any"  # A field for steps, which holds JSON text so that every value keeps its own type.
MULTI_HOT = '["float"]'  # The type of a label with several classes: 1.0 or 0.0 for each class that there is.
_UNKNOWN = "any"  # The shape of a null, which fits every other.
_MOST_KEYS = 100  # An object with more keys is a table of data, and later records would bring new keys.
_DEEPEST = 16

_EXACT_FLOATS = 2**53
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})(\.0*)?")
_NUMBER = re.compile(r"[+-]?([0-9]++(\.[0-9]*+)?|\.[0-9]++)([eE][+-]?[0-9]++)?")
_CODE = re.compile(r"[+-]?0[0-9]")  # Such as 007, whose leading zeros a number would lose.
_NO_NUMBER = re.compile(r"na|n/a|nan|null|none|-?inf(inity)?|\\n|\?|-|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")  # It could also be thousands, or two classes, so it is never parsed.
_PLAIN_CELLS = {"int": r"^-?[0-9]{1,18}$", "float": r"^-?[0-9]{1,15}(\.[0-9]{1,30})?([eE]-[0-9]{1,2})?$"}


def is_nested(kind: str) -> bool:
    return kind == JSON or is_shape(kind)


def arrow_type(kind: str) -> pa.DataType:
    return pa.string() if kind in (SUGGESTED, ANY) else stored_type(kind)


# Inferring a type.


def suggested_type(value: Any) -> str:
    """The type of one value. A null suggests `any`, and digits that only a string can keep suggest `code`."""
    if is_absent(value):
        return _UNKNOWN
    if isinstance(value, list | dict):
        return json.dumps(_shape_of(value))
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int):
        return "int" if -(2**63) <= value < 2**63 else "code"
    return "float" if isinstance(value, float) else "string"


def suggested_label_type(cell: str) -> str:
    """The same for a label in a CSV cell, which is text whatever it means."""
    cell = cell.strip()
    if _NO_NUMBER.fullmatch(cell):
        return _UNKNOWN
    if not _NUMBER.fullmatch(cell):
        return "float" if DECIMAL_COMMA.fullmatch(cell) else "string"
    if _CODE.match(cell):
        return "code"
    if not cell.lstrip("+-").isdigit():
        return "float"
    return suggested_type(int(cell)) if len(cell) < 30 else "code"


def common_type(suggestions: Counter[str], is_label: bool) -> str:
    """The type for a field whose values made these suggestions.

    A few stray words do not turn numeric labels into strings. Their records are rejected later, with the cure.
    """
    kinds = set(suggestions) - {_UNKNOWN}
    if any(map(is_shape, kinds)):
        return "string" if is_label else common_shape(suggestions)
    if is_label and 3 * suggestions["string"] <= suggestions["int"] + suggestions["float"]:
        kinds.discard("string")
    if kinds == {"int", "float"}:
        return "float"
    return kinds.pop() if len(kinds) == 1 and kinds != {"code"} else "string"


def common_shape(kinds: Iterable[str]) -> str:
    """The type that holds values of all these."""
    shape = _all_merged(map(parsed_shape, kinds))
    return shape_name(shape) if _is_regular(shape) else JSON


def _shape_of(value: Any, depth: int = 0) -> TypeShape:
    if not isinstance(value, list | dict):
        return kind if (kind := suggested_type(value)) in (*SCALARS, _UNKNOWN) else JSON
    if depth > _DEEPEST:
        return JSON
    if isinstance(value, dict):
        return {str(key): _shape_of(each, depth + 1) for key, each in value.items()}
    return [_all_merged(_shape_of(each, depth + 1) for each in value)]


def _all_merged(shapes: Iterable[TypeShape]) -> TypeShape:
    return reduce(_merged, [_UNKNOWN, *shapes])


def _merged(one: TypeShape, other: TypeShape) -> TypeShape:
    if _UNKNOWN in (one, other):
        return other if one == _UNKNOWN else one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        keys = one | other
        if len(keys) > _MOST_KEYS:
            return JSON
        return {key: _merged(one.get(key, _UNKNOWN), other.get(key, _UNKNOWN)) for key in keys}
    if one in ("int", "float") and other in ("int", "float"):
        return one if one == other else "float"
    return one if one == other else JSON


def _is_regular(shape: TypeShape) -> bool:
    if isinstance(shape, str):
        return shape in SCALARS
    if isinstance(shape, list):
        return _is_regular(shape[0])
    # A key such as an e-mail address is data. It must stay out of the type, where no step could mask it.
    are_names = all(re.fullmatch(r"[^\W\d][\w -]*", key) for key in shape)
    return 0 < len(shape) <= _MOST_KEYS and are_names and all(map(_is_regular, shape.values()))


# Converting one value.


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def convert(value: Any, kind: str) -> Any:
    """Raises ValueError unless the type can hold the value without loss. A string holds anything, as JSON text."""
    if is_nested(kind):
        return as_json(value) if kind == JSON else _fitted(value, parsed_shape(kind))
    if kind == "string":
        value = _plain(value) if not isinstance(value, str | int | float | list | dict) else value
        return value if isinstance(value, str) else as_json(value)
    if isinstance(value, str | Decimal):
        value = _parse_cell(str(value).strip())
    if isinstance(value, int | float):
        if kind == "int" and -(2**63) <= value < 2**63 and value == int(value):
            return int(value)
        if kind == "float" and (isinstance(value, float) or abs(value) <= _EXACT_FLOATS):
            return value + 0.0  # Also makes -0 a 0, on which parsers differ.
        if kind == "bool" and value in (0, 1):
            return bool(value)
    raise ValueError(kind)


def _fitted(value: Any, shape: TypeShape) -> Any:
    """Raises ValueError if a part of the value has no place in the shape. Arrow would leave that part out."""
    if value is None:
        return None
    if isinstance(shape, list) and isinstance(value, list):
        return [_fitted(each, shape[0]) for each in value]
    if isinstance(shape, dict) and isinstance(value, dict) and all(str(key) in shape for key in value):
        return {str(key): _fitted(each, shape[str(key)]) for key, each in value.items()}
    if isinstance(shape, str) and not isinstance(value, list | dict):
        return convert(value, shape)
    raise ValueError(shape)


def _parse_cell(text: str) -> int | float | None:
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    return float(text) if _NUMBER.fullmatch(text) else {"true": True, "false": False}.get(text.lower())


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)


def _plain(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each of its strings changed, the keys of its objects included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): with_strings(each, change) for key, each in value.items()}
    return [with_strings(each, change) for each in value] if isinstance(value, list) else value


def strings_in(value: Any) -> list[str]:
    """The strings of a JSON value, in the order in which `with_strings` meets them."""
    if isinstance(value, dict):
        return [text for key, each in value.items() for text in (key, *strings_in(each))]
    if isinstance(value, list):
        return [text for each in value for text in strings_in(each)]
    return [value] if isinstance(value, str) else []


# Converting a column.


def convert_column(column: pa.Array | list[Any], kind: str) -> pa.Array:
    """`convert` for all the plain cases at once. The others come out as null. Only `ANY` takes a list."""
    if isinstance(column, list):
        return _json_column(column)
    if kind == ANY:
        return _json_column(column.to_pylist())
    have, want = column.type, arrow_type(kind)
    if have == pa.string() and kind in _PLAIN_CELLS:
        if not _are_digits(column):
            column = pc.if_else(pc.match_substring_regex(column, _PLAIN_CELLS[kind]), column, None)
        column = column.cast(want)
    elif pa.types.is_integer(have) and kind in ("int", "float", "string") and have != want:
        column = column.cast(want) if kind == "string" else _exact(column).cast(want)
    elif pa.types.is_floating(have) and kind == "float":
        column = column.cast(want)
    elif have != want or kind == SUGGESTED or is_nested(kind):
        return pa.nulls(len(column), want)
    return pc.add(_exact(column), 0.0) if kind == "float" else column


def values_of_any(column: pa.Array) -> list[Any]:
    """The values in a column of the kind `ANY`, parsed in one call. A missing one is None."""
    whole = pa.ListArray.from_arrays([0, len(column)], column.fill_null("null"))
    listed = b"[%b]" % pc.binary_join(whole, ",")[0].as_buffer()
    try:
        return msgspec.json.decode(listed)
    except msgspec.DecodeError:  # It is three times as fast, but takes no NaN.
        return json.loads(listed)


def nulls_in(column: pa.Array) -> np.ndarray:
    return column.is_null().to_numpy(zero_copy_only=False) if column.null_count else np.zeros(len(column), bool)


def _json_column(found: list[Any]) -> pa.Array:
    lines = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode_lines(found)
    ends = find_byte(lines, ord("\n"))
    return cut_bytes(lines, np.append(0, ends + 1)[:-1], ends).cast(pa.string())


def _are_digits(cells: pa.Array) -> bool:
    """The usual class labels, which need no pattern."""
    return bool(pc.all(pc.ascii_is_decimal(cells)).as_py()) and pc.max(pc.binary_length(cells)).as_py() <= 15


def _exact(column: pa.Array) -> pa.Array:
    """With null for each number that is too large for a float to hold exactly, and for NaN."""
    return pc.if_else(pc.less(pc.abs(column.cast(pa.float64(), safe=False)), float(_EXACT_FLOATS)), column, None)


# Class labels.


class Classes:
    """Turns labels into ids from 0, in the order of `--label-names`.

    A label may also be the id itself, as on the Hub, unless one of the names is a number.
    """

    arrow_type = pa.int64()

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._ids = {_spelling(name): number for number, name in enumerate(names)}
        if not any(spelling.lstrip("-").isdecimal() for spelling in self._ids):
            self._ids |= {str(number): number for number in range(len(names))}

    def id_of(self, label: Any) -> Any:
        """None if the label is no class."""
        return None if label is None else self._ids.get(_spelling(label))

    def ids_of(self, labels: pa.Array) -> pa.Array:
        """For a column of JSON text. A label that is no class comes out as null."""
        distinct = pc.dictionary_encode(labels)
        ids = [self.id_of(json.loads(label)) for label in distinct.dictionary.to_pylist()]
        return pa.array(ids, self.arrow_type).take(distinct.indices)


class SeveralClasses(Classes):
    """Turns a list of labels into the floats that transformers takes for multi-label classification.

    A CSV cell may hold the list as Python or JSON writes it, or with one of `,;|` or spaces between its labels.
    """

    arrow_type = stored_type(MULTI_HOT)

    def id_of(self, label: Any) -> list[float] | None:
        if label is None:
            return None
        labels = label if isinstance(label, list) else self._in_cell(label) if isinstance(label, str) else [label]
        if self._are_marks(labels):
            return [float(_spelling(each) in ("1", "true")) for each in labels]
        ids = {self._ids.get(_spelling(each)) for each in labels}
        if None in ids or len(ids) < len(labels):
            return None
        return [float(number in ids) for number in range(len(self.names))]

    def _in_cell(self, cell: str) -> list[str]:
        if _spelling(cell) in self._ids:
            return [cell]
        inner = cell.strip().removeprefix("[").removesuffix("]")
        for parting in (r"[,;|]|'\s+'", r"[,;|\s]"):  # A name may have spaces of its own.
            labels = [each.strip(" '\"") for each in re.split(parting, inner)]
            if all(_spelling(each) in self._ids for each in labels if each):
                break
        return list(filter(None, labels))

    def _are_marks(self, labels: list[Any]) -> bool:
        """Whether the list has a 0 or a 1 for each class already. With two classes, [0, 1] is a list of ids."""
        if len(labels) != len(self.names) or not {"0", "1", "false", "true"}.issuperset(map(_spelling, labels)):
            return False
        return len(labels) > 2 or not all(str(each).isdecimal() for each in labels)


def _spelling(label: Any) -> str:
    """3, 3.0 and " 3" are one label, as are true and "True": the same table is saved in all these ways."""
    text = convert(label, "string").strip()
    parsed = _parse_cell(text)
    return as_json(parsed) if isinstance(parsed, int) and not _CODE.match(text) else text
