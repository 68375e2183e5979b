"""The fields that steps add: their names, the type that their values suggest, and the column that holds them.

A value either fits its field's type exactly or is refused, so no result depends on which records share a block.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tokcore.core.blocks import mend_surrogates
from tokcore.core.errors import UsageError
from tokcore.core.schema import JSON, SCALARS, TypeShape, is_shape, parsed_shape, shape_name, stored_type
from tokcore.shards.trainer_columns import as_values
from tokcore.sources.values import as_json, common_shape, convert, is_absent, suggested_type

NAME_RULE = "A field's name starts with a letter, and has only letters, digits, _ and -."
_PYTHON_TYPES: dict[str, set[type]] = {"int": {int}, "float": {int, float}, "bool": {bool}, "string": {str}}


class Misfit(Exception):
    """A value that its field cannot hold. It tells the value's type and not the value, which a step may mask."""

    def __init__(self, row: int, value: Any) -> None:
        self.row = row
        self.found = "string" if isinstance(value, str) else type(value).__name__
        if type(value) is int and abs(value) > 2**53:
            self.found = f"a whole number of {value.bit_length()} bits"


def is_field_name(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[^\W\d_][\w-]*", name) is not None


def require_field_name(name: str | None) -> None:
    if name is not None and not is_field_name(name):
        raise UsageError(f"field cannot be {name!r}. {NAME_RULE}")


def inferred_type(values: Sequence[Any]) -> str:
    """That of the first value. Numbers are floats if one has a fraction, or if all are 0 or 1, as scores often are."""
    present = [each for each in values if each is not None]
    kinds = list(map(suggested_type, present))
    if kinds and is_shape(kinds[0]):
        return common_shape(filter(is_shape, kinds))
    if kinds and kinds[0] in ("bool", "string"):
        return kinds[0]
    return "float" if "float" in kinds or all(each in (0, 1) for each in present) else "int"


def column_of(values: pa.Array | Sequence[Any], kind: str) -> pa.Array:
    """Raises `Misfit` for the first value of another type. NaN becomes null."""
    if isinstance(values, pa.Array):
        if values.type == stored_type(kind):
            return values
        values = as_values(values)
    if kind in SCALARS and set(map(type, values)) - {type(None)} <= _PYTHON_TYPES[kind]:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values, stored_type(kind), from_pandas=True)
    fitted, shape = [], parsed_shape(kind)
    for row, value in enumerate(values):
        try:
            fitted.append(_fitted(value, shape))
        except ValueError as error:
            raise Misfit(row, error.args[0]) from None
    if kind == JSON:
        fitted = [None if each is None else as_json(each) for each in fitted]
    return pa.array(fitted, stored_type(kind))


def as_python(value: Any) -> Any:
    """What NumPy, pandas, torch or Arrow holds, in Python's own types."""
    method = next((name for name in ("tolist", "as_py") if hasattr(value, name)), None)
    return getattr(value, method)() if method else value


def _fitted(value: Any, shape: TypeShape) -> Any:
    """Raises a ValueError with the part of the value that does not fit."""
    value, is_free = as_python(value), shape == JSON
    if is_absent(value):
        return None
    if isinstance(value, list | tuple) and (is_free or isinstance(shape, list)):
        return [_fitted(each, shape[0] if isinstance(shape, list) else JSON) for each in value]
    if isinstance(value, Mapping) and (is_free or isinstance(shape, dict)):
        shapes = shape if isinstance(shape, dict) else {key: JSON for key in value if isinstance(key, str)}
        if value.keys() <= shapes.keys():
            return {mend_surrogates(key): _fitted(each, shapes[key]) for key, each in value.items()}
    if isinstance(value, str) and shape in (JSON, "string"):
        return mend_surrogates(value)
    if (is_free and isinstance(value, int | float)) or (shape == "bool" and isinstance(value, bool)):
        return value
    if shape in ("int", "float") and isinstance(value, int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return convert(value, str(shape))
    raise ValueError(value)


# The option `adds` of a user's step.


def read_declaration(given: Any) -> dict[str, str]:
    """Takes 'score:float,tags:[string]', or a table such as {"score": "float", "tags": ["string"]}."""
    if isinstance(given, str):
        pairs = (each.strip().partition(":") for each in given.split(",") if each.strip())
        given = {name: [kind[1:-1]] if re.fullmatch(r"\[.*\]", kind) else kind for name, _, kind in pairs}
    if not isinstance(given, Mapping) or not all(kind == JSON or _is_type(kind) for kind in given.values()):
        raise UsageError(
            "cannot take that adds. Give each field with its type, as in adds=score:float,tags:[string]. "
            f"The types are {', '.join(SCALARS)}, a list of one of those, and {JSON} for anything else."
        )
    if not all(map(is_field_name, given)):
        raise UsageError(f"cannot take that adds. {NAME_RULE}")
    return {name: shape_name(kind) for name, kind in given.items()}


def _is_type(shape: Any) -> bool:
    if isinstance(shape, list):
        return len(shape) == 1 and _is_type(shape[0])
    if isinstance(shape, dict):
        return bool(shape) and all(is_field_name(key) and _is_type(each) for key, each in shape.items())
    return isinstance(shape, str) and shape in SCALARS


def declaration_of(types: Mapping[str, str]) -> str:
    """As `read_declaration` takes it from a command line, which has no way to write an object's shape."""
    spelt = (kind if kind in SCALARS else kind.replace('"', "") for kind in types.values())
    simple = (kind if re.fullmatch(r"\w+|\[\w+\]", kind) else JSON for kind in spelt)
    return "adds=" + ",".join(f"{name}:{kind}" for name, kind in zip(types, simple, strict=True))
