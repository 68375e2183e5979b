"""The step `where`, which keeps records by the value of a field, and the way that steps compare such values.

Values are compared as text, so that JSON's 7, Parquet's 7.0 and CSV's "7" are one value.
"""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import force_setattr

from tokcore.core.blocks import Block
from tokcore.core.columns import step_field
from tokcore.core.errors import StepError, UsageError
from tokcore.core.options import Name, Options, option
from tokcore.sources.values import as_json, values_of_any
from tokcore.steps.options import Number, require_order
from tokcore.steps.step import Apply, BuiltInStep, place_of, typed_field

BLANKS = " \t\r\n\xa0\u200b\u202f\u3000\ufeff"
_ABSENT = ["null", "NaN", "Infinity", "-Infinity"]


_NUMBER = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,3})?$"
_CODE = r"^[+-]?0[0-9]"  # 007 is not 7.

Listed = tuple[Name | bool | int | float, ...]


class Condition(Options, frozen=True, kw_only=True):
    field: Annotated[Name, option("the field to look at; a.b is b inside a", "F")]
    min: Annotated[Number | None, option("the lowest number to keep", "NUMBER")] = None
    max: Annotated[Number | None, option("the highest number to keep", "NUMBER")] = None
    equals: Annotated[Listed, option("the values to keep", "A,B")] = ()
    not_equals: Annotated[Listed, option("the values to drop", "A,B")] = ()
    keep_missing: Annotated[bool, option("keep the records that have no value")] = False

    def __post_init__(self) -> None:
        require_order(self, "min", "max")
        if self.min is None and self.max is None and not self.equals and not self.not_equals:
            raise UsageError("Give a condition: min, max, equals or not_equals, as in 'where field=score min=0.5'.")
        for name in ("equals", "not_equals"):  # So that a job file and a command line define the same dataset.
            texts = {each if isinstance(each, str) else as_json(each) for each in getattr(self, name)}
            force_setattr(self, name, tuple(sorted(texts)))


class Where(BuiltInStep[Condition]):
    name = "where"
    options_type = Condition
    version = "1"

    def __init__(self, options: Condition, folder: str = "") -> None:
        super().__init__(options, folder)
        self.fields = (options.field,)

    def set_up(self, files: Mapping[str, str]) -> Apply:
        return self._filter

    def _filter(self, block: Block) -> Block:
        wanted, field = self.options, self.options.field
        values = values_of(block, field)
        fits, no_number = np.ones(len(values.texts), bool), np.zeros(values.records, bool)
        if wanted.min is not None or wanted.max is not None:
            numbers = _numbers(values.texts)
            fits &= numbers >= (-np.inf if wanted.min is None else wanted.min)
            fits &= numbers <= (np.inf if wanted.max is None else wanted.max)
            no_number = ~values.any(~np.isnan(numbers))
        if wanted.equals:
            fits &= _are_among(values.texts, wanted.equals)
        fails = ~values.any(fits) | values.any(_are_among(values.texts, wanted.not_equals))
        faults = {
            f"{field}:missing": values.missing & (not wanted.keep_missing),
            f"{field}:not_a_number": no_number & ~values.missing,
            field: fails & ~values.missing,
        }
        return self.drop(block, faults)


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


class Values(NamedTuple):
    """One field of a block. A list gives a value for each item, and a null or blank field gives none."""

    texts: pa.Array
    rows: np.ndarray  # The record that each text belongs to.
    records: int  # How many the block has.

    def any(self, marks: np.ndarray | pa.Array) -> np.ndarray:
        """For each record, whether one of its values is marked."""
        return np.bincount(self.rows[np.asarray(marks, bool)], minlength=self.records) > 0

    @property
    def missing(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.records) == 0


def values_of(block: Block, field: str) -> Values:
    typed = typed_field(block, field)
    if typed is None:
        return _values_in_json(block, field, block.records[step_field(field)])
    if isinstance(typed.type, pa.JsonType):
        return _values_in_json(block, field, typed.storage)
    rows = np.arange(len(typed))
    if pa.types.is_list(typed.type):
        rows = np.repeat(rows, pc.list_value_length(typed).fill_null(0).to_numpy())
        typed = typed.flatten()
    if pa.types.is_nested(typed.type):
        if typed.null_count < len(typed):
            raise _too_deep(block, field, rows[pc.index(typed.is_valid(), True).as_py()])
        typed = pa.nulls(len(typed), pa.string())
    if pa.types.is_floating(typed.type):
        typed = pc.if_else(pc.is_finite(typed), typed, None)
    return _present(typed.cast(pa.string()).fill_null(""), rows, block)


def _values_in_json(block: Block, field: str, column: pa.Array) -> Values:
    """Only lists and strings with escapes need a parser."""
    column = column.fill_null("null")
    rows = np.arange(len(column))
    if pc.any(pc.starts_with(column, "[")).as_py():
        lists = [each if isinstance(each, list) else [each] for each in values_of_any(column)]
        column = pa.array([as_json(item) for items in lists for item in items], pa.string())
        rows = np.repeat(rows, list(map(len, lists)))
    nested = np.flatnonzero(pc.or_(pc.starts_with(column, "{"), pc.starts_with(column, "[")))
    if len(nested):
        raise _too_deep(block, field, rows[nested[0]])
    escaped = pc.match_substring(column, "\\")
    texts = pc.if_else(pc.is_in(column, pa.array(_ABSENT)), "", pc.utf8_trim(column, '"'))
    parsed = pa.array(map(json.loads, column.filter(escaped).to_pylist()), pa.string())
    return _present(pc.replace_with_mask(texts, escaped, parsed), rows, block)


def _too_deep(block: Block, field: str, row: int) -> StepError:
    return StepError(
        f"{place_of(block, row)}: the field {field!r} holds an object or lists within a list, which "
        f"the step {block.step} cannot compare. Name a field inside it, as {field}.NAME."
    )


def _present(texts: pa.Array, rows: np.ndarray, block: Block) -> Values:
    texts = comparable(texts)
    present = np.asarray(pc.not_equal(texts, ""))
    return Values(texts.filter(present), rows[present], len(block.records))


def comparable(texts: pa.Array) -> pa.Array:
    """Trims blanks, spells accents in one way, and removes the .0 that pandas puts after a whole number."""
    texts = pc.utf8_normalize(pc.utf8_trim(texts, BLANKS), "NFD")
    if pc.any(pc.ends_with(texts, ".0")).as_py():
        return pc.replace_substring_regex(texts, r"^(-?[0-9]+)\.0$", r"\1")
    return texts
