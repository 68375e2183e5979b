"""Dotted names: `a.b` is b inside a, `a.0` is the first item of the list a, and `a.-1` is its last."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import cited

_INDEX = re.compile(r"0|-?[1-9][0-9]{0,8}")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def index_in(key: str) -> int | None:
    return int(key) if _INDEX.fullmatch(key) else None


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def type_inside(kind: pa.DataType, key: str) -> pa.DataType | None:
    if pa.types.is_struct(kind) and kind.get_field_index(key) >= 0:
        return kind.field(key).type
    return kind.value_type if is_list(kind) and index_in(key) is not None else None


def reach(column: pa.Array, keys: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """The values at `keys` inside a column, and the rows that are null because a list was too short."""
    too_short = np.zeros(len(column), bool)
    for key in keys:
        if not is_list(column.type):
            column = pc.struct_field(column, [key])
            continue
        index, lengths = int(key), pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
        ends, absent = np.cumsum(lengths), (index >= lengths) | (index < -lengths)
        too_short |= absent & column.is_valid().to_numpy(zero_copy_only=False)
        items = column.flatten()
        items = items.cast(without_views(items.type))
        column = items.take(pa.array((ends if index < 0 else ends - lengths) + index, mask=absent))
    return column, too_short


def without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot pick values out of string views, which Polars writes."""
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(without_views(each.type)) for each in kind])
    if is_list(kind) and without_views(kind.value_type) != kind.value_type:
        return pa.large_list(without_views(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each of its strings changed, the keys of its objects included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): with_strings(each, change) for key, each in value.items()}
    return [with_strings(each, change) for each in value] if isinstance(value, list) else value


def strings_in(value: Any) -> list[str]:
    """In the order in which `with_strings` meets them."""
    if isinstance(value, dict):
        return [text for key, each in value.items() for text in (key, *strings_in(each))]
    if isinstance(value, list):
        return [text for each in value for text in strings_in(each)]
    return [value] if isinstance(value, str) else []


def names_inside(name: str, value: Any, depth: int = 2) -> Iterator[str]:
    """For messages: the dotted names within a value or an Arrow type. A list's first item stands for all."""
    if isinstance(value, pa.DataType):
        value = (
            [value.value_type]
            if is_list(value)
            else {f.name: f.type for f in value}
            if pa.types.is_struct(value)
            else None
        )
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, each in inner if depth else ():
        yield from list(names_inside(f"{name}.{key}", each, depth - 1)) or [f"{name}.{key}"]


def not_text(name: str, value: Any, flag: str) -> str:
    """What to say of a list or an object, or of its Arrow type, where `flag` wants text."""
    listed = is_list(value) if isinstance(value, pa.DataType) else isinstance(value, list)
    inner = list(names_inside(name, value)) or [f"{name}.{0 if listed else 'text'}"]
    likely = next((each for each in inner if each.endswith((".content", ".text", ".value"))), inner[0])
    is_chat = listed and {f"{name}.0.role", f"{name}.0.from"}.intersection(inner)
    return (
        f"{name!r} is {'a list' if listed else 'an object'}, not a string. Give {flag} a part of it, such as "
        f"{cited(repr(likely[:80]))}{', or read the conversation with --chat-field' if is_chat else ''}."
    )
