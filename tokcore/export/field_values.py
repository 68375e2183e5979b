"""A stored field as the selectors see it: whether the sources have it as an option needs it, and its values."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import is_within
from tokcore.core.errors import UsageError, printable, suggestion
from tokcore.core.schema import Schema, stored_type, type_name
from tokcore.export.documents import read_piece
from tokcore.export.plan import Piece
from tokcore.export.sources import SourceDataset
from tokcore.export.task import Task
from tokcore.sources.fields import reach, type_inside
from tokcore.steps.where import Values, values_in


def _located(schema: Schema, name: str) -> tuple[str, list[str], pa.DataType] | None:
    """The stored field that a dotted name lies in, the keys from there on, and the type that they lead to."""
    field = max((each for each in schema.field_types if is_within(name, each)), key=len, default=None)
    if field is None:
        return None
    keys, kind = name.removeprefix(field).split(".")[1:], stored_type(schema.field_types[field])
    for key in keys:
        if (kind := type_inside(kind, key)) is None:
            return None
    return field, keys, kind


def require_field(
    flag: str,
    name: str,
    sources: Sequence[SourceDataset],
    *,
    as_number: bool = False,
    compared_with: Sequence[object] = (),
    may_be_list: bool = False,
) -> None:
    for source in sources:
        types, root = source.schema.field_types, source.folder.root
        listed = ", ".join(f"{each} ({kind})" for each, kind in types.items())
        there = printable(f"Its fields are {listed}." if types else "It has no fields.")
        if not (found := _located(source.schema, name)):
            raise UsageError(
                f"{flag} needs the field {name!r}, which {root} does not have.{suggestion(name, types)} {there} "
                "To store one, give tokcore run --keep-field or a step that adds it."
            )
        field, keys, kind = found
        item = kind.value_type if may_be_list and pa.types.is_list(kind) else kind
        wanted: str | None
        if pa.types.is_nested(item) or isinstance(item, pa.JsonType):
            wanted = "a field with one value, such as a.b for b inside a"
        else:
            wanted = _lacking(item, values_in(reach(source.sample[field], keys)[0]), as_number, compared_with)
        if wanted:
            raise UsageError(f"{flag} needs {wanted}, but {name!r} is {type_name(kind)} in {root}. {there}")


def _lacking(kind: pa.DataType, sample: Values, as_number: bool, compared_with: Sequence[object]) -> str | None:
    """What the option needs and a field of this type cannot give. A CSV file's numbers are stored as strings."""
    if kind == pa.string():
        return "a number" if as_number and len(sample.rows) and np.isnan(sample.numbers).all() else None
    if kind == pa.bool_() and as_number:
        return "a number"
    for value in map(str, compared_with):
        is_truth = value.lower() in ("true", "false")
        is_number = not np.isnan(values_in(pa.array([value])).numbers).all()
        if not (is_truth if kind == pa.bool_() else is_number):
            return f"a field that can be {value!r}"
    return None


def values_by_shard(task: Task, name: str) -> Iterator[tuple[slice, Values]]:
    """The values of each run of the piece's rows, since sources can differ in the field's type. It reads no tokens."""
    plain = msgspec.structs.replace(task.shape, fittings=[])
    for span, rows in task.piece.by_span():
        found = _located(task.shape.source_schemas[span.dataset], name)
        assert found, "`require_field` has seen to that"
        field, keys, _ = found
        column = pa.concat_arrays([documents[field] for documents in read_piece(Piece(0, [span]), plain, [field])])
        yield rows, values_in(reach(column, keys)[0])
