"""The fields that a job reads, and the rules that make records of them. JSON, CSV and Parquet share these rules.

A field's name may be dotted: `a.b` is b inside a, `a.0` is the first item of the list a, and `a.-1` is its last.
"""

import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import mend_surrogates
from tokcore.core.columns import (
    CHAT,
    COMPLETION,
    FURTHER_TEXTS,
    LABEL,
    LINE,
    PAIR,
    REJECTED,
    TEXT,
    WORD_TAGS,
    beside,
    step_field,
)
from tokcore.core.counts import Reject, reject
from tokcore.core.errors import cited, printable, suggestion
from tokcore.sources import values
from tokcore.sources.batch import Batch
from tokcore.sources.options import ReadOptions, TextTemplate
from tokcore.sources.streams import as_strings, invalid_encoding

MISSING: Any = object()  # The value of a field that a record does not have.
WHOLE_RECORD = "\0"  # As a name, it stands for a JSON record itself, whose keys may differ from line to line.
_INDEX = re.compile(r"0|-?[1-9][0-9]{0,8}")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_MOST_NAMES_SHOWN = 20
_NAME = re.compile(r"[^\W\d][\w.-]*")


class InputField(NamedTuple):
    """One field that the job reads from each record."""

    name: str  # In the file.
    column: str  # In a block.
    role: str  # As in its option, --ROLE-field; or template, beside, or step for a field that only steps see.
    kind: str = "string"
    classes: values.Classes | None = None  # For a label that is stored as its class's id.

    @property
    def is_text(self) -> bool:
        """Whether it goes to the tokenizer as it is."""
        return self.kind == "string" and self.role not in ("label", "keep", "step")

    @property
    def is_conversation(self) -> bool:
        """Whether it is a conversation, or a part of one."""
        return self.role in ("chat", "prompt", "completion", "chosen", "rejected", "beside")

    @property
    def arrow_type(self) -> pa.DataType:
        return self.classes.arrow_type if self.classes else values.arrow_type(self.kind)

    @property
    def required(self) -> bool:
        return self.role not in ("keep", "step", "beside")

    @property
    def flag(self) -> str:
        return "--text-template" if self.role == "template" else f"--{self.role}-field"

    @property
    def cure(self) -> str:
        return f"Name the right one with {self.flag}."

    def missing(self, line: int, finding: str, excerpt: bytes) -> Reject:
        reason = "missing_label" if self.role == "label" else "missing_field"
        return reject(line, reason, f"{finding} {self.cure}", excerpt)

    def not_among(self, names: Iterable[str], noun: str = "field", are_data: bool = False) -> str:
        """Says that the field is not among `names`, for a message.

        The keys of a JSON object can be data (`are_data`). A key that does not look like a name is then marked as a
        quotation, so that a step that hides records hides it too.
        """
        names = [cited(each[:40]) if are_data and not _NAME.fullmatch(each) else printable(each[:40]) for each in names]
        listed = ", ".join(names[:_MOST_NAMES_SHOWN]) + (", ..." if len(names) > _MOST_NAMES_SHOWN else "")
        hint = suggestion(self.name, names[:1000])
        return f"no {noun} {self.name!r}; it has {listed or 'none'}.{hint}"


class Row(NamedTuple):
    """One record as its file has it."""

    line: int
    found: Sequence[Any]  # A value for each field, or MISSING.
    excerpt: bytes | str
    cells: bool = False  # Whether the values are CSV cells, which have no types of their own.


class _Misfit(Exception):
    """Holds a reject's reason and detail."""


class Fields:
    """All the fields that the job reads. A format's reader finds their values, and this makes a batch of them."""

    def __init__(self, options: ReadOptions, types: Mapping[str, str], step_fields: Sequence[str] = ()) -> None:
        self._template = TextTemplate(options.text_template) if options.text_template else None
        parts = self._template.names if self._template else []
        tags = options.word_label_field
        named = (
            *((name, f"{TEXT}:{name}", "template", "string") for name in parts),
            (None if options.reads_conversations or parts or tags else options.text_field, TEXT, "text", "string"),
            (tags and options.text_field, CHAT, "text", values.ANY),
            (tags, WORD_TAGS, "word-label", values.ANY),
            (options.chat_field, CHAT, "chat", values.ANY),
            (options.prompt_field, CHAT, "prompt", values.ANY),
            (options.completion_field, COMPLETION, "completion", values.ANY),
            (options.chosen_field, COMPLETION if options.prompt_field or parts else CHAT, "chosen", values.ANY),
            (options.rejected_field, REJECTED, "rejected", values.ANY),
            *((name, beside(key), "beside", values.ANY) for key, name in options.fields_beside.items()),
            (options.pair_field, PAIR, "pair", "string"),
            *((getattr(options, each.option), each.column, each.role, "string") for each in FURTHER_TEXTS),
        )
        self.all = [InputField(name, column, role, kind) for name, column, role, kind in named if name]
        if options.label_field and options.label_names and types.get(LABEL) != values.SUGGESTED:
            of_names = values.SeveralClasses if types.get(LABEL) == values.MULTI_HOT else values.Classes
            classes = of_names([str(name) for name in options.label_names])
            self.all.append(InputField(options.label_field, LABEL, "label", values.ANY, classes))
        elif options.label_field:
            self.all.append(InputField(options.label_field, LABEL, "label", types.get(LABEL, "string")))
        self.all += [InputField(name, name, "keep", types.get(name, "string")) for name in options.keep_field]
        for name in step_fields:
            self.all.append(InputField(name, step_field(name), "step", types.get(step_field(name), values.ANY)))
        columns = [(field.column, field.arrow_type) for field in self.all]
        self._as_found = pa.schema([(LINE, pa.int64()), *columns])
        joined = [(TEXT, pa.string()), *columns[len(parts) :]] if parts else columns
        self.schema = pa.schema([(LINE, pa.int64()), *joined])

    @classmethod
    def only(cls, names: Sequence[str]) -> "Fields":
        """Just these fields, as JSON, and no text. A record may lack any of them."""
        fields = cls(ReadOptions(), {}, names)
        del fields.all[0]
        fields.schema = fields._as_found = fields.schema.remove(1)
        return fields

    def first_missing(self, found: Sequence[Any]) -> InputField | None:
        """The first required field whose value in `found` is MISSING."""
        pairs = zip(self.all, found, strict=True)
        return next((field for field, value in pairs if value is MISSING and field.required), None)

    def of_cells(
        self,
        numbers: np.ndarray,
        cells: Sequence[pa.Array],
        record_at: Callable[[int], bytes],
        names_at: Callable[[int], Iterable[str]] = lambda row: (),
    ) -> Batch:
        """For values that are bytes with no type. `cells` has a column for each field, with null where it is missing.

        The functions give a row's bytes and the names that it has, for a reject.
        """
        columns = [as_strings(raw) for raw in cells]
        invalid, lacking = np.zeros((2, len(numbers)), bool)
        for field, raw, column in zip(self.all, cells, columns, strict=True):
            if column.null_count:
                invalid |= values.nulls_in(column) & ~values.nulls_in(raw)
                lacking |= values.nulls_in(raw) & field.required

        def row_at(row: int) -> Row | Reject:
            number, record = int(numbers[row]), record_at(row)
            if invalid[row]:
                return invalid_encoding(number, record)
            found = [column[row].as_py() if column[row].is_valid else MISSING for column in columns]
            if field := self.first_missing(found):
                return field.missing(number, field.not_among(names_at(row)), record)
            return Row(number, found, record, cells=True)

        return self.of_columns(numbers, columns, row_at, invalid | lacking)

    def of_columns(
        self,
        numbers: np.ndarray,
        columns: Sequence[pa.Array | list[Any]],
        row_at: Callable[[int], Row | Reject],
        doubtful: np.ndarray | None = None,
    ) -> Batch:
        """Converts whole columns at once. A row that this leaves in doubt is fetched by `row_at` and judged alone."""
        doubtful = np.zeros(len(numbers), bool) if doubtful is None else doubtful
        converted = []
        for field, column in zip(self.all, columns, strict=True):
            result = values.convert_column(column, field.kind)
            result = field.classes.ids_of(result) if field.classes else result
            converted.append(result)
            if field.kind == values.ANY and field.required and not field.classes:
                result = pc.if_else(pc.equal(result, "null"), None, result)  # The field may be missing.
            if field.role == "label" and field.kind == "string":
                result = pc.if_else(pc.equal(pc.utf8_trim_whitespace(result), ""), None, result)
            if result.null_count:
                expected = not field.required and field.kind != values.SUGGESTED and values.nulls_in(column)
                doubtful = doubtful | (values.nulls_in(result) & np.logical_not(expected))
        records = self._records([pa.array(numbers, pa.int64()), *converted])
        if not doubtful.any():
            return Batch(records)
        judged = self.of_rows(map(row_at, np.flatnonzero(doubtful).tolist()))
        records = records.filter(~doubtful)
        if judged.records:
            records = pa.concat_batches([records, judged.records]).sort_by(LINE)
        return judged._replace(records=records)

    def of_rows(self, rows: Iterable[Row | Reject]) -> Batch:
        """Converts row by row. A row that does not fit becomes a reject that says why."""
        records: list[list[Any]] = []
        rejects = []
        for row in rows:
            if isinstance(row, Reject):
                rejects.append(row)
                continue
            try:
                found = [_value(field, value, row.cells) for field, value in zip(self.all, row.found, strict=True)]
                records.append([row.line, *found])
            except _Misfit as misfit:
                rejects.append(reject(row.line, misfit.args[0], misfit.args[1], row.excerpt))
        try:
            return Batch(self._to_arrow(records), rejects)
        except UnicodeEncodeError:
            mended = [values.with_strings(record, mend_surrogates) for record in records]
            repaired = sum(before != after for before, after in zip(records, mended, strict=True))
            return Batch(self._to_arrow(mended), rejects, repaired=repaired)

    def _to_arrow(self, records: list[list[Any]]) -> pa.RecordBatch | None:
        if not records:
            return None
        columns = zip(zip(*records, strict=True), self._as_found.types, strict=True)
        return self._records([pa.array(column, kind) for column, kind in columns])

    def _records(self, columns: list[pa.Array]) -> pa.RecordBatch:
        """`columns` holds the line numbers, and then a column for each field."""
        if self._template:
            end = 1 + len(self._template.names)
            columns = [columns[0], _filled(self._template, columns[1:end]), *columns[end:]]
        return pa.record_batch(columns, schema=self.schema)


def _filled(template: TextTemplate, columns: list[pa.Array]) -> pa.Array:
    """The template's texts. If all its fields are blank a text is empty, so that its own words are no record."""
    by_name = dict(zip(template.names, columns, strict=True))
    texts = pc.binary_join_element_wise(*(by_name[each] if is_name else each for each, is_name in template.pieces), "")
    blank = reduce(pc.and_, (pc.or_(pc.utf8_is_space(each), pc.equal(each, "")) for each in columns))
    return pc.if_else(blank, "", texts) if blank.true_count else texts


def _shown(value: Any) -> str:
    return cited(reprlib.repr(value))


def _text(field: InputField, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict):
        raise _Misfit("wrong_type", f"the field {not_text(field.name, value, field.flag)}")
    if field.role == "template":
        return "" if values.is_absent(value) else values.convert(value, "string")
    detail = f"the field {field.name!r} is {_shown(value)}, not a string. Mend it, or check {field.flag}."
    raise _Misfit("wrong_type", detail)


def _value(field: InputField, value: Any, cell: bool) -> Any:
    """What is stored for one value. Raises `_Misfit` if the record must be rejected."""
    if field.is_text:
        return _text(field, value)
    if field.role == "label":
        return _label(field, value, cell)
    if value is MISSING:
        return None
    if field.kind == values.SUGGESTED:
        return values.suggested_type(value)
    if field.kind == values.ANY:
        return values.as_json(value)
    if values.is_absent(value) or (_is_blank(value) and field.kind != "string"):
        return None
    is_nested = isinstance(value, list | dict)
    if not (is_nested and field.kind == "string"):  # As JSON text it would pass for a string.
        with suppress(ValueError):
            return values.convert(value, field.kind)
    others = ", keep its parts, as in --keep-field a.b, or have --overwrite infer the type anew" if is_nested else ""
    detail = f"the field {field.name!r} is {_shown(value)}, but {field.kind} in the first records. Mend it{others}."
    raise _Misfit("wrong_type", detail)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _label(field: InputField, value: Any, cell: bool) -> Any:
    is_empty = _is_blank(value) and not isinstance(field.classes, values.SeveralClasses)  # That means no class.
    if value is MISSING or values.is_absent(value) or is_empty:
        raise _Misfit("missing_label", f"the label {field.name!r} is empty. Fill it in, or remove the record.")
    if field.classes:
        return _class_id(field.classes, value)
    if field.kind == values.SUGGESTED:
        return values.suggested_label_type(value) if cell else values.suggested_type(value)
    with suppress(ValueError):
        return values.convert(value, field.kind)
    if field.kind == "bool":
        fault = "neither true nor false. Say whether the answer is a good one"
    else:
        cure = "Write decimals with a point" if values.DECIMAL_COMMA.fullmatch(str(value)) else "Mend it"
        wider = "string" if field.kind == "float" else "float or string"
        fault = f"no {field.kind}. {cure}, or give --label-type {wider}"
    raise _Misfit("wrong_label_type", f"the label {_shown(value)} is {fault}.")


def _class_id(classes: values.Classes, label: Any) -> int | list[float]:
    if (found := classes.id_of(label)) is not None:
        return found
    if isinstance(classes, values.SeveralClasses):
        fault = "repeat a class, or have one that is not among --label-names"
        raise _Misfit("unknown_label", f"the labels {_shown(label)} {fault}. Add it there.")
    if values.SeveralClasses(classes.names).id_of(label) is not None:
        raise _Misfit("unknown_label", f"the label {_shown(label)} is a list of classes. Give --multi-label.")
    hint = suggestion(label, classes.names) if isinstance(label, str) else ""
    cure = "Add it there, or list the labels as the file spells them, such as 1,2,3."
    raise _Misfit("unknown_label", f"the label {_shown(label)} is not among --label-names.{hint} {cure}")


# Dotted names.


def index_in(key: str) -> int | None:
    """The position in a list that a part of a dotted name stands for, if it is a number."""
    return int(key) if _INDEX.fullmatch(key) else None


def look_up(record: dict[str, Any], name: str) -> Any:
    """`a.b` is the key of that name, or else b inside a. A number is an index into a list."""
    literal = record if name == WHOLE_RECORD else record.get(name, MISSING)
    if "." not in name or (literal is not MISSING and literal is not None):
        return literal
    value: Any = record
    for key in name.split("."):
        if value is None:
            break
        if isinstance(value, list) and (index := index_in(key)) is not None:
            value = value[index] if -len(value) <= index < len(value) else MISSING
        else:
            value = value.get(key, MISSING) if isinstance(value, dict) else MISSING
    return literal if value is MISSING else value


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
        items = items.cast(_without_views(items.type))
        column = items.take(pa.array((ends if index < 0 else ends - lengths) + index, mask=absent))
    return column, too_short


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot pick values out of string views, which Polars writes."""
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_views(each.type)) for each in kind])
    if is_list(kind) and _without_views(kind.value_type) != kind.value_type:
        return pa.large_list(_without_views(kind.value_type))
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind)


def names_inside(name: str, value: Any, depth: int = 2) -> Iterator[str]:
    """For messages: the dotted names within a value or an Arrow type. A list's first item stands for all."""
    if isinstance(value, pa.DataType):
        if is_list(value):
            value = [value.value_type]
        elif pa.types.is_struct(value):
            value = {each.name: each.type for each in value}
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, each in inner if depth else ():
        yield from list(names_inside(f"{name}.{key}", each, depth - 1)) or [f"{name}.{key}"]


def not_text(name: str, value: Any, flag: str) -> str:
    """What to say of a list or an object, or of its Arrow type, where `flag` wants text."""
    listed = is_list(value) if isinstance(value, pa.DataType) else isinstance(value, list)
    inner = list(names_inside(name, value)) or [f"{name}.{0 if listed else 'text'}"]
    likely = next((each for each in inner if each.endswith((".content", ".text", ".value"))), inner[0])
    is_chat = listed and {f"{name}.0.role", f"{name}.0.from"}.intersection(inner)
    may_be_words = listed and inner == [f"{name}.0"] and flag == "--text-field"
    other = ", or name the words' tags with --word-label-field" if may_be_words else ""
    return (
        f"{name!r} is {'a list' if listed else 'an object'}, not a string. Give {flag} a part of it, such as "
        f"{cited(repr(likely[:80]))}{', or read the conversation with --chat-field' if is_chat else other}."
    )
