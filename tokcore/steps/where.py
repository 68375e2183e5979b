"""The step `where`, which keeps records by the value of a field, and the way that steps compare such values.

Values are compared as text, so that JSON's 7, Parquet's 7.0 and CSV's "7" are one value.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import step_field
from tokcore.core.errors import StepError
from tokcore.sources.values import as_json, values_of_any
from tokcore.steps.options import Condition, Listed
from tokcore.steps.step import BuiltInStep, place_of, typed_field

BLANKS = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"
_ABSENT = ["null", "NaN", "Infinity", "-Infinity"]


_NUMBER = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?$"
_CODE = r"^[+-]?0[0-9]"  # 007 is not 7.


class Where(BuiltInStep[Condition]):
    name = "where"
    options_type = Condition
    version = "1"

    def __init__(self, options: Condition, folder: str = "") -> None:
        super().__init__(options, folder)
        self.fields = (options.field,)

    def apply(self, block: Block) -> Block:
        return self.drop(block, faults_in(self.options, values_of(block, self.options.field)))


def faults_in(wanted: Condition, values: "Values") -> dict[str, np.ndarray]:
    """By rule, the records that fail the condition. `export --where` judges by this too."""
    field, missing = wanted.field, values.missing
    fits, no_number = np.ones(len(values.rows), bool), np.zeros(values.records, bool)
    if wanted.has_bounds:
        fits &= values.numbers >= (-np.inf if wanted.min is None else wanted.min)
        fits &= values.numbers <= (np.inf if wanted.max is None else wanted.max)
        no_number = ~values.any(~np.isnan(values.numbers))
    if wanted.equals:
        fits &= _are_among(values.texts, wanted.equals)
    fails = ~values.any(fits)
    if wanted.not_equals:
        fails |= values.any(_are_among(values.texts, wanted.not_equals))
    return {
        f"{field}:missing": missing & (not wanted.keep_missing),
        f"{field}:not_a_number": no_number & ~missing,
        field: fails & ~missing,
    }


def _numbers(texts: pa.Array) -> np.ndarray:
    """NaN for a text that is no number."""
    numbers = pc.if_else(pc.match_substring_regex(texts, _NUMBER), pc.utf8_ltrim(texts, "+"), None)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _are_among(texts: pa.Array, listed: Listed) -> np.ndarray:
    """Numbers are compared by value, true and false in any case, and all else as it is spelt."""
    sought = comparable(pa.array(listed, pa.string()))
    found = np.asarray(pc.is_in(texts, sought))
    if truths := list({each.lower() for each in sought.to_pylist()} & {"true", "false"}):
        found = found | np.asarray(pc.is_in(pc.ascii_lower(texts), pa.array(truths)))
    numbers = {Decimal(each) for each in sought.to_pylist() if re.match(_NUMBER, each) and not re.match(_CODE, each)}
    if numbers:
        # As floats, long ids that differ can be equal, so the few texts that seem to be are looked at again.
        near = texts.filter(~found & np.isin(_numbers(texts), [float(each) for each in numbers])).unique().to_pylist()
        same = [each for each in near if Decimal(each) in numbers and not re.match(_CODE, each)]
        found = found | np.asarray(pc.is_in(texts, pa.array(same, pa.string())))
    return found


# A field's values as text. The step `exclude` uses these too.


@dataclass(frozen=True)
class Values:
    """One field of some records. A list gives a value for each item, and a null or blank field gives none."""

    items: pa.Array  # Texts that are `comparable`, or numbers.
    rows: np.ndarray  # The record that each item belongs to.
    records: int

    @cached_property
    def texts(self) -> pa.Array:
        return self.items.cast(pa.string()) if _is_numeric(self.items) else self.items

    @cached_property
    def numbers(self) -> np.ndarray:
        """NaN for an item that is no number."""
        return self.items.to_numpy().astype(np.float64) if _is_numeric(self.items) else _numbers(self.items)

    def places_among(self, listed: Sequence[str]) -> np.ndarray:
        """For each item, the place of the first listed value that it equals, and 0 if there is none."""
        distinct = self.texts.dictionary_encode()
        places = np.zeros(len(distinct.dictionary), np.int64)
        for place in reversed(range(len(listed))):
            places[_are_among(distinct.dictionary, (listed[place],))] = place
        return places[distinct.indices.to_numpy()]

    def any(self, marks: np.ndarray | pa.Array) -> np.ndarray:
        """For each record, whether one of its values is marked."""
        return np.bincount(self.rows[np.asarray(marks, bool)], minlength=self.records) > 0

    @property
    def missing(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.records) == 0


class _TooDeep(Exception):
    """Holds the row of a value that cannot be compared."""


def values_of(block: Block, field: str) -> Values:
    typed = typed_field(block, field)
    try:
        return _values_in_json(block.records[step_field(field)]) if typed is None else values_in(typed)
    except _TooDeep as error:
        raise StepError(
            f"{place_of(block, error.args[0])}: the field {field!r} holds an object or lists within a list, which "
            f"the step {block.step} cannot compare. Name a field inside it, as {field}.NAME."
        ) from None


def values_in(typed: pa.Array) -> Values:
    """Of a stored field."""
    if isinstance(typed.type, pa.JsonType):
        return _values_in_json(typed.storage)
    rows, records = np.arange(len(typed)), len(typed)
    if pa.types.is_list(typed.type):
        rows = np.repeat(rows, pc.list_value_length(typed).fill_null(0).to_numpy())
        typed = typed.flatten()
    if pa.types.is_nested(typed.type):
        if typed.null_count < len(typed):
            raise _TooDeep(rows[pc.index(typed.is_valid(), True).as_py()])
        typed = pa.nulls(len(typed), pa.string())
    if _is_numeric(typed):
        present = np.asarray(pc.is_finite(typed).fill_null(False))
        return Values(typed.filter(present), rows[present], records)
    return _present(typed.cast(pa.string()).fill_null(""), rows, records)


def _is_numeric(items: pa.Array) -> bool:
    return items.type in (pa.int64(), pa.float64())


def _values_in_json(column: pa.Array) -> Values:
    """Only lists and strings with escapes need a parser."""
    column = column.fill_null("null")
    rows, records = np.arange(len(column)), len(column)
    if pc.any(pc.starts_with(column, "[")).as_py():
        lists = [each if isinstance(each, list) else [each] for each in values_of_any(column)]
        column = pa.array([as_json(item) for items in lists for item in items], pa.string())
        rows = np.repeat(rows, list(map(len, lists)))
    nested = np.flatnonzero(pc.or_(pc.starts_with(column, "{"), pc.starts_with(column, "[")))
    if len(nested):
        raise _TooDeep(rows[nested[0]])
    escaped = pc.match_substring(column, "\\")
    texts = pc.if_else(pc.is_in(column, pa.array(_ABSENT)), "", pc.utf8_trim(column, '"'))
    parsed = pa.array(map(json.loads, column.filter(escaped).to_pylist()), pa.string())
    return _present(pc.replace_with_mask(texts, escaped, parsed), rows, records)


def _present(texts: pa.Array, rows: np.ndarray, records: int) -> Values:
    texts = comparable(texts)
    present = np.asarray(pc.not_equal(texts, ""))
    return Values(texts.filter(present), rows[present], records)


def comparable(texts: pa.Array) -> pa.Array:
    """Trims blanks, spells accents in one way, and removes the .0 that pandas puts after a whole number."""
    texts = pc.utf8_normalize(pc.utf8_trim(texts, BLANKS), "NFD")
    if pc.any(pc.ends_with(texts, ".0")).as_py():
        return pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0$", r"\1")
    return texts
