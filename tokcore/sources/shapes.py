"""The types of kept fields that hold lists or objects.

Such a type is written as JSON in the shape of its values: `[{"role":"string"}]` is a list of objects with one string
each. Values that share no shape, such as a list in one record and a number in the next, have the type `json`.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache, reduce
from typing import Any

import pyarrow as pa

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
