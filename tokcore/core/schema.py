"""The Schema says what each record of a dataset holds: its text, its token sequences and its typed fields.

It stands in the manifest. Writers, readers, `export`, `verify` and `inspect` ask it what there is to handle.
"""

import json
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from tokcore.core.columns import (
    BOOKKEEPING,
    LABEL,
    LENGTH,
    NO_LOSS,
    PART,
    POSITION_IDS,
    SEQ_LENGTHS,
    TEXT,
    TokenSequence,
    ids_name,
    is_reserved,
    known_sequences,
    mask_name,
)
from tokcore.core.ragged import Ragged, offsets_of

# A field's type is a scalar's name, or JSON in the shape of its values: `[{"role":"string"}]` is a list of objects
# with one string each. Values that share no shape, such as a list here and a number there, have the type `json`.
SCALARS = {"int": pa.int64(), "float": pa.float64(), "bool": pa.bool_(), "string": pa.string()}
JSON = "json"
END_OF_STRING = "\x1e"  # Parts the strings of a record's content, as a special token parts its messages.
_JSON_STRING = r'"((?:[^"\\]|\\.)*)"'
# In this order. JSON has no bare NUL, so one stands in for a backslash meanwhile.
_ESCAPES = {"\\\\": "\0", "\\n": "\n", "\\r": "\r", "\\t": "\t", '\\"': '"', "\0": "\\"}

TypeShape = str | list[Any] | dict[str, Any]


class Field(Struct, frozen=True, omit_defaults=True):
    """One value in each record: the label, a kept field, or one that a step added."""

    name: str
    type: str
    is_label: bool = False  # A kept field can be called `label` too.
    is_content: bool = False  # In a dataset without tokens: a model is to read it, as it does messages.


class Shown(NamedTuple):
    """How one of the columns that trainers see is made. `shards/trainer_columns.py` does the making."""

    kind: Literal["value", "ids", "per_token", "list", "labels", "positions", "mask_of_length", "part"]
    source: str  # The stored column that it is made from.
    tokens: str = ""  # The sequence that it follows, if any.
    number: int = 0  # Of a part.


class Schema(Struct, frozen=True, omit_defaults=True, dict=True):
    text: str | None = None  # The name under which the text is stored, if it is.
    sequences: tuple[TokenSequence, ...] = ()
    fields: tuple[Field, ...] = ()
    is_packed: bool = False  # Each record is a row of several documents, and has their `seq_lengths`.
    # What trainers get apart, such as a pair's prompt and its two sides. In the main sequence they lie end to end.
    parts: tuple[str, ...] = ()

    @classmethod
    def of_columns(
        cls,
        types: Mapping[str, pa.DataType],
        has_label: bool = False,
        first: pa.RecordBatch | None = None,
        parts: tuple[str, ...] = (),
    ) -> "Schema":
        """Derives the schema of records that come with none: an older dataset's, or those of a user's pipeline.

        Only the `first` records can tell how long padded sequences are.
        """
        sequences = [each.with_only(types) for each in known_sequences() if each.name in types]
        if first and sequences and sequences[0].attention_mask:
            sequences = [each.padded(len(first[each.name][0])) for each in sequences]
        tokens = cls(sequences=tuple(sequences), is_packed=SEQ_LENGTHS in types, parts=parts if PART in types else ())
        names = [name for name in types if not tokens.is_taken(name)]
        fields = (Field(name, type_name(types[name]), has_label and name == LABEL) for name in names)
        return replace(tokens, fields=tuple(fields))

    @classmethod
    def of_records(cls, records: pa.RecordBatch, has_label: bool = False) -> "Schema":
        return cls.of_columns({each.name: each.type for each in records.schema}, has_label, records)

    @property
    def main(self) -> TokenSequence:
        """The sequence whose tokens are counted, cut and packed."""
        return self.sequences[0]

    @property
    def content_columns(self) -> list[str]:
        """In a dataset without tokens, those that a model is to read."""
        return [self.text] if self.text else [each.name for each in self.fields if each.is_content]

    @property
    def further(self) -> tuple[TokenSequence, ...]:
        return self.sequences[1:]

    @property
    def label(self) -> Field | None:
        return next((each for each in self.fields if each.is_label), None)

    @property
    def has_labels(self) -> bool:
        """Whether trainers get labels for tokens."""
        return any(each.labels for each in self.sequences)

    @property
    def field_types(self) -> dict[str, str]:
        return {each.name: each.type for each in self.fields}

    @property
    def value_types(self) -> dict[str, str]:
        """Those of the text and the fields."""
        return ({self.text: "string"} if self.text else {}) | self.field_types

    @cached_property
    def token_columns(self) -> list[str]:
        return [name for each in self.sequences for name in each.names]

    @cached_property
    def columns(self) -> list[str]:
        """Those that are stored, apart from tokcore's bookkeeping."""
        text, packing = [self.text] if self.text else [], [SEQ_LENGTHS] if self.is_packed else []
        return [*text, *self.token_columns, *packing, *self.field_types]

    @property
    def ids_of_parts(self) -> list[str]:
        """What trainers get in place of the main sequence, if that has parts."""
        return list(map(ids_name, self.parts)) if self.sequences else []

    @cached_property
    def loss_masks(self) -> list[str]:
        return [each.loss_mask for each in self.sequences if each.loss_mask]

    @cached_property
    def for_trainers(self) -> dict[str, Shown]:
        """The columns that trainers see, in their order."""
        shown = {self.text: Shown("value", self.text)} if self.text else {}
        shown |= {name: Shown("part", PART, self.main.name, number) for number, name in enumerate(self.ids_of_parts)}
        for each in self.further if self.parts else self.sequences:
            for name in each.names:
                if not name.startswith("_"):
                    shown[name] = Shown("ids" if name == each.name else "per_token", name, each.name)
        if self.is_packed:
            shown[SEQ_LENGTHS] = Shown("list", SEQ_LENGTHS)
        for each in self.sequences:
            if each.labels and each.loss_mask:
                shown[each.labels] = Shown("labels", each.loss_mask, each.name)
            elif each.labels and (tags := each.column_for("tags")):
                shown[each.labels] = Shown("per_token", tags, each.name)
            elif each.labels:
                shown[each.labels] = Shown("list", each.name, each.name)
        if self.is_packed and self.main.loss_mask:
            shown[POSITION_IDS] = Shown("positions", SEQ_LENGTHS, self.main.name)
            # Given a mask, transformers lets a row's documents attend to each other.
            shown.pop(self.main.attention_mask or "", None)
        return shown | {name: Shown("value", name) for name in self.field_types}

    def is_taken(self, name: str) -> bool:
        """Whether a new field cannot have this name."""
        return is_reserved(name) or name in self.for_trainers

    def paddings(self, pad_token: int) -> dict[str, int]:
        """What fills each of the trainers' columns that follow a sequence."""
        fills = {name: each.padding_of(name, pad_token) for each in self.sequences for name in each.names}
        fills |= dict.fromkeys(self.ids_of_parts, pad_token)
        return fills | {each.labels: NO_LOSS for each in self.sequences if each.labels}

    def missing_masks(self) -> dict[str, str]:
        """The attention masks that trainers would see if the records were padded, each with its sequence."""
        shown = self.for_trainers
        known = (each for each in known_sequences() if each.name in shown and each.attention_mask not in shown)
        of_parts = {mask_name(part): ids_name(part) for part in self.parts if self.sequences}
        return {each.attention_mask: each.name for each in known if each.attention_mask} | of_parts

    def stored(self, records: pa.RecordBatch) -> pa.RecordBatch:
        """A block's records, without the columns that only steps and the tokenizer need."""
        return records.select([name for name in records.schema.names if name in self.columns or name in BOOKKEEPING])

    def content_of(self, records: pa.RecordBatch, names: Sequence[str] = ()) -> pa.Array:
        """For records without tokens: the text, or else all the strings in their content fields, or in those `names`.

        It stands in for the ids. Its bytes are a record's length, and an export compares records by it.
        """
        if self.text:
            return records[self.text]
        return pc.binary_join_element_wise(
            *(_strings_in(records[name]) for name in names or self.content_columns), END_OF_STRING
        )

    def measured(self, records: pa.RecordBatch) -> pa.RecordBatch:
        """For a block's records that get no tokens: with the text under its stored name, and with their lengths."""
        if self.text:
            records = records.rename_columns({TEXT: self.text})
        return records.append_column(LENGTH, pc.binary_length(self.content_of(records)))

    @cached_property
    def trained_columns(self) -> list[str]:
        """Those that say which tokens have a loss."""
        learnt = (each for each in self.sequences if each.labels or each.loss_mask)
        return [each.loss_mask or each.column_for("tags") or each.name for each in learnt]

    def trained_in_each(self, records: pa.RecordBatch) -> np.ndarray:
        """How many of each record's tokens have a loss."""
        counts = np.zeros(len(records), np.int64)
        for name in self.trained_columns:
            column = Ragged.from_arrow(records[name])
            counts += column.sums(column.values != (0 if name in self.loss_masks else NO_LOSS))
        return counts

    def trained_tokens(self, records: pa.RecordBatch) -> int | None:
        """None if the records do not say."""
        return int(self.trained_in_each(records).sum()) if self.trained_columns else None


def _strings_in(values: pa.Array) -> pa.Array:
    """For each value, all the scalars in it as one string."""
    if pa.types.is_list(values.type):
        offsets = offsets_of(pc.list_value_length(values).fill_null(0).to_numpy())
        return pc.binary_join(pa.LargeListArray.from_arrays(offsets, _strings_in(values.flatten())), "")
    if pa.types.is_struct(values.type):
        return pc.binary_join_element_wise(*map(_strings_in, values.flatten()), "")
    if isinstance(values.type, pa.JsonType):  # Each of its strings is set apart, and spelt as it is.
        values = pc.replace_substring_regex(values.storage, _JSON_STRING, rf"{END_OF_STRING}\1{END_OF_STRING}")
        for escape, character in _ESCAPES.items():
            values = pc.replace_substring(values, escape, character)
    return pc.binary_join_element_wise(values.cast(pa.string()), END_OF_STRING, "").fill_null("")


def unpadded_tokens(records: pa.RecordBatch, sequence: TokenSequence, name: str | None = None) -> Ragged:
    """The ids of a further sequence, or its column `name`. Its mask shows its padding, or else its own pad value."""
    ids, values = (Ragged.from_arrow(records[each]) for each in (sequence.name, name or sequence.name))
    if sequence.attention_mask:
        return values.head(ids.sums(Ragged.from_arrow(records[sequence.attention_mask]).values > 0))
    return values if sequence.padding is None else values.head(ids.sums(ids.values != sequence.padding))


def is_shape(kind: str) -> bool:
    """Whether a field's type is that of a list or an object."""
    return kind.startswith(("[", "{"))


@cache
def parsed_shape(kind: str) -> TypeShape:
    return json.loads(kind) if is_shape(kind) else kind


def shape_name(shape: TypeShape) -> str:
    return shape if isinstance(shape, str) else json.dumps(shape, separators=(",", ":"))


def stored_type(kind: str) -> pa.DataType:
    """The Arrow type of a field. A KeyError means that `kind` is no field's type."""
    return _arrow_type(parsed_shape(kind))


def _arrow_type(shape: TypeShape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pa.struct([(key, _arrow_type(each)) for key, each in shape.items()])
    return pa.json_() if shape == JSON else SCALARS[shape]


def type_name(kind: pa.DataType) -> str:
    """The opposite of `stored_type`. Any other type keeps Arrow's name for it."""
    return shape_name(_shape_of(kind))


def _shape_of(kind: pa.DataType) -> TypeShape:
    if pa.types.is_list(kind):
        return [_shape_of(kind.value_type)]
    if pa.types.is_struct(kind):
        return {each.name: _shape_of(each.type) for each in kind}
    if isinstance(kind, pa.JsonType):
        return JSON
    return next((name for name, scalar in SCALARS.items() if scalar == kind), str(kind))
