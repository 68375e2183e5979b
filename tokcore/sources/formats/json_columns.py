"""Arrow's nested values, as the JSON that they stand for.

`datasets` stores values whose shape differs from row to row, such as tool calls, in Arrow's JSON type. Other writers
give every object the keys of all its neighbours, filled with nulls, or write it as a map.
"""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from tokcore.sources.nesting import is_list


def is_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name == "arrow.json"


def holds(kind: pa.DataType, is_sought: Callable[[pa.DataType], bool]) -> bool:
    return is_sought(kind) or any(holds(kind.field(at).type, is_sought) for at in range(kind.num_fields))


def has_filler(column: pa.Array) -> bool:
    """Whether an object in it has a null."""
    if pa.types.is_struct(column.type):
        return any(each.null_count or has_filler(each) for each in column.flatten())
    return is_list(column.type) and has_filler(column.flatten())


def as_written(value: Any, kind: pa.DataType, keep_filler: bool = True) -> Any:
    """`value` is what Arrow gives for the type. A null inside JSON or a map is the writer's own, and always stays."""
    if value is None:
        return None
    if pa.types.is_struct(kind):
        filled = (each for each in kind if keep_filler or value[each.name] is not None)
        return {each.name: as_written(value[each.name], each.type, keep_filler) for each in filled}
    if pa.types.is_map(kind):
        return {str(key): as_written(item, kind.item_type, keep_filler) for key, item in value}
    if is_list(kind):
        return [as_written(item, kind.value_type, keep_filler) for item in value]
    return json.loads(value) if is_json(kind) else value
