"""How each stored field's values are distributed, and which records lie on either side of a threshold."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.errors import TokcoreError, UsageError, plural, printable, short, suggestion
from tokcore.core.schema import Schema, stored_type, type_name
from tokcore.core.summary import Paragraph, Row, bar_rows, glimpse
from tokcore.dataset.manifest import schema_of
from tokcore.dataset.versions import open_version
from tokcore.export.options import read_top
from tokcore.run.blueprint import steps_in
from tokcore.steps import BUILT_IN
from tokcore.steps.step import StepRecord
from tokcore.steps.where import Values, values_in
from tokcore.tools.inspection import Bar, Split, spread

_NEIGHBOURS = 3  # On each side of a threshold.
NEIGHBOUR_CHARS = 400
_BARS, _LABEL_CHARS, _DIGITS = 10, 60, 6
_VALUE_CHARS, _LIST_ITEMS = 200, 16  # What is looked at of a long string or list.
_PERCENTILES = {"min": 0, "p10": 0.1, "p50": 0.5, "p90": 0.9, "max": 1}
# The limits of the sample that is taken of a dataset.
_RUNS, _RUN_RECORDS, _SHARDS, _SOURCES = 100, 1000, 1000, 4


def _spelt(number: float, digits: int = _DIGITS) -> str:
    return f"{number:,.0f}" if number.is_integer() and abs(number) < 2**53 else f"{number:,.{digits}g}"


class Distribution(msgspec.Struct, frozen=True):
    field: str
    type: str
    records: int
    missing: int
    percentiles: dict[str, float] = {}  # Of numbers.
    distinct: int | None = None  # Of other values, among those that were seen.
    bars: list[Bar] = []

    @property
    def facts(self) -> str:
        figures = [f"{name} {_spelt(value)}" for name, value in self.percentiles.items()]
        figures += [f"{self.distinct:,} distinct"] if self.distinct else []
        figures += [f"{self.missing:,} with no value"] if self.missing else []
        return f"{self.type}: {', '.join(figures)}" if figures else self.type


class Threshold(NamedTuple):
    field: str
    value: float
    origin: str  # The flag or the step that gave it.


class Neighbour(msgspec.Struct, frozen=True):
    value: float
    source: str | None
    line: int | None
    text: str | None  # Its beginning. None where a step may mask or exclude it.
    dropped: str | None = None  # The reason, in a preview.


class Near(msgspec.Struct, frozen=True):
    field: str
    threshold: float
    origin: str
    below: list[Neighbour]  # Both in rising order.
    above: list[Neighbour]  # Or at the threshold.
    dataset: str | None = None  # Of an export, the source that they are in.

    @classmethod
    def among(cls, threshold: Threshold, found: Iterable[Neighbour], dataset: str | None = None) -> "Near":
        rising = sorted(found, key=lambda each: each.value)
        below = [each for each in rising if each.value < threshold.value]
        return cls(*threshold, below[-_NEIGHBOURS:], rising[len(below) :][:_NEIGHBOURS], dataset)

    def rows(self) -> Iterator[Row]:
        for side, neighbours in (("below", self.below), ("at or above", self.above)):
            for each in neighbours:
                place = short(each.source or "") + (f", line {each.line}" if each.line else "")
                dropped = f", dropped as {each.dropped}" if each.dropped else ""
                yield side, f"{each.value:.6g}", f"{place}{dropped}: {glimpse(each.text)}"
            if not neighbours:
                yield side, "none"


class Fields(msgspec.Struct, frozen=True):
    distributions: list[Distribution] = []
    near: list[Near] = []
    sampled: int | None = None  # The records that the figures rest on, unless that is all.

    def paragraphs(self, of: str) -> Iterator[Paragraph]:
        rows: list[Row] = []
        for each in self.distributions:
            rows += [(each.field, each.facts), *bar_rows([(bar.label, bar.records) for bar in each.bars])]
        if rows:
            basis = f", estimated from {plural(self.sampled, 'record')}" if self.sampled else ""
            yield Paragraph(f"Fields of {of}{basis}", rows)
        for near in self.near:
            inside = f", in {short(near.dataset)}" if near.dataset else ""
            yield Paragraph(f"Near {near.field}={near.threshold:.6g}, of {near.origin}{inside}", list(near.rows()))


def nearest(values: Values, threshold: float) -> list[tuple[float, int]]:
    """A few numbers on each side of the threshold, in rising order, each with its record's row."""
    order = np.argsort(values.numbers, kind="stable")[: np.count_nonzero(~np.isnan(values.numbers))]
    middle = int(np.searchsorted(values.numbers[order], threshold))
    chosen = order[max(middle - _NEIGHBOURS, 0) : middle + _NEIGHBOURS]
    return [(float(values.numbers[place]), int(values.rows[place])) for place in chosen]


class FieldSample:
    """The fields of some records, each of which stands for `weight` records. An object's keys count as fields."""

    def __init__(self, schema: Schema) -> None:
        self.names = [each.name for each in schema.fields if not each.is_content]
        empty = {name: pa.nulls(0, stored_type(schema.field_types[name])) for name in self.names}
        self.types = {name: type_name(each.type) for field in empty.items() for name, each in _leaves(*field)}
        self._label = schema.label and schema.label.name  # The counts have its classes.
        self._parts = [self.shortened(empty)]
        self._weights = [np.zeros(0)]

    def shortened(self, records: pa.RecordBatch | Mapping[str, pa.Array]) -> pa.RecordBatch:
        """As much of their fields as `add` needs."""
        leaves = (each for field in self.names for each in _leaves(field, records[field]))
        return pa.record_batch({name: _shortened(column) for name, column in leaves})

    def add(self, shortened: pa.RecordBatch, weight: float) -> None:
        self._parts.append(shortened)
        self._weights.append(np.full(len(shortened), weight))

    def values(self, name: str) -> Values:
        return values_in(pa.concat_arrays([each[name] for each in self._parts]))

    def distributions(self) -> list[Distribution]:
        weights, types = np.concatenate(self._weights), self.types.items()
        shown = ((name, kind) for name, kind in types if name != self._label or kind == "float")
        return [_distribution(name, kind, self.values(name), weights) for name, kind in shown if len(weights)]

    def thresholds(self, asked: Iterable[tuple[str, float]], used: Iterable[Threshold]) -> list[Threshold]:
        """Those that the user asks for, or else those of `used` that are of a stored field."""
        thresholds = [Threshold(name, value, "--near") for name, value in asked]
        for name, *_ in thresholds:
            if self._may_be_numbers(name):
                continue
            fault = "holds no numbers." if name in self.types else f"is not stored.{suggestion(name, self.types)}"
            listed = ", ".join(f"{each} ({kind})" for each, kind in self.types.items()) or "none"
            raise UsageError(printable(f"The field {name!r} of --near {fault} The fields are: {listed}."))
        return thresholds or [each for each in dict.fromkeys(used) if self._may_be_numbers(each.field)]

    def _may_be_numbers(self, name: str) -> bool:
        """A CSV file's numbers are stored as strings."""
        kind = self.types.get(name, "").strip('[]"')
        if kind == "string" and len(numbers := self.values(name).numbers):
            return not np.isnan(numbers).all()
        return kind in ("int", "float", "string")


def _leaves(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(column.type):
        for key, part in zip(column.type.names, column.flatten(), strict=True):
            yield from _leaves(f"{name}.{key}", part)
    else:
        yield name, column


def _shortened(column: pa.Array) -> pa.Array:
    """Of a value that has no simple type, it keeps only whether it is there."""
    is_list = pa.types.is_list(column.type)
    item = column.type.value_type if is_list else column.type
    if pa.types.is_nested(item) or isinstance(item, pa.JsonType):
        return pc.if_else(column.is_valid(), True, None)
    if is_list:
        return pc.list_slice(column, 0, _LIST_ITEMS)
    return pc.utf8_slice_codeunits(column, 0, _VALUE_CHARS) if item == pa.string() else column


def _distribution(name: str, kind: str, values: Values, weights: np.ndarray) -> Distribution:
    head = name, kind, round(weights.sum()), round(weights[values.missing].sum())
    weights, item = weights[values.rows], kind.strip('[]"')
    if not len(weights) or item not in ("int", "float", "bool", "string"):
        return Distribution(*head)
    if not np.isfinite(values.numbers).all():
        return Distribution(*head, {}, *_commonest(values.texts, weights))
    found = np.quantile(values.numbers, list(_PERCENTILES.values()), weights=weights, method="inverted_cdf")
    percentiles = dict(zip(_PERCENTILES, found.tolist(), strict=True))
    return Distribution(*head, percentiles, None, _bins(values.numbers, weights))


def _commonest(texts: pa.Array, weights: np.ndarray) -> tuple[int, list[Bar]]:
    """Where most values differ, as ids and addresses do, none is worth showing."""
    coded = texts.dictionary_encode()
    tally = np.bincount(coded.indices.to_numpy(), weights)
    if len(tally) > max(_BARS, len(texts) / 2):
        return len(tally), []
    order = np.argsort(-tally, kind="stable")
    labels = pc.utf8_normalize(coded.dictionary.take(order[:_BARS]), "NFC").to_pylist()
    bars = [Bar(label[:_LABEL_CHARS], round(tally[place])) for label, place in zip(labels, order, strict=False)]
    if len(rest := order[_BARS:]):
        bars.append(Bar(f"({len(rest):,} more)", round(tally[rest].sum())))
    return len(tally), bars


def _bins(numbers: np.ndarray, weights: np.ndarray) -> list[Bar]:
    """A bar for each of a few values, or else bins of one round width. The outer bins take the tails."""
    starts, prefix = np.unique(numbers), ""
    if len(starts) > _BARS:
        starts, prefix = _round_starts(numbers, starts), "from "
    tally = np.bincount(np.searchsorted(starts, numbers, side="right") - 1, weights, len(starts))
    spellings = ([_spelt(each, digits) for each in starts.tolist()] for digits in count(_DIGITS))
    labels = next(each for each in spellings if len(set(each)) == len(each))
    return [Bar(prefix + label, round(records)) for label, records in zip(labels, tally, strict=True)]


def _round_starts(numbers: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    low, high = np.quantile(numbers, [0.01, 0.99], method="inverted_cdf").tolist()
    low, high = map(Decimal, (low, high) if low < high else distinct[[0, -1]].tolist())  # Floats could overflow.
    powers = count(max((high - low).adjusted() - 1, 0 if (distinct % 1 == 0).all() else -400))
    widths = (Decimal(digit).scaleb(power) for power in powers for digit in (1, 2, 5))
    width = next(each for each in widths if high - low <= _BARS * each)
    edges = np.array([float(step * width) for step in range(math.ceil(low / width), math.ceil(high / width))])
    return np.unique([distinct[0], *edges[edges > float(low)]])


# Thresholds that a job or an export used.


def thresholds_of_steps(steps: Iterable[StepRecord]) -> Iterator[Threshold]:
    """A built-in step's `min` and `max` apply to the last field that it adds, or else to the one that it reads."""
    for step in steps:
        if step.use in BUILT_IN and (fields := [*step.fields, *step.adds]):
            bounds = (step.options.get(name) for name in ("min", "max"))
            cuts = (each for each in bounds if each is not None and (each or not step.adds))
            yield from (Threshold(fields[-1], each, f"the step {step.use}") for each in cuts)


def _thresholds_of_export(options: Mapping[str, Any], source: Mapping[str, Any]) -> Iterator[Threshold]:
    for each in options.get("where") or ():
        cuts = (each[name] for name in ("min", "max") if each[name] is not None)
        yield from (Threshold(each["field"], cut, "--where") for cut in cuts)
    if options.get("top") and source["top"]["threshold"] is not None:
        yield Threshold(read_top(options["top"])[0], source["top"]["threshold"], "--top")


# The fields of a finished dataset.


def fields_of(split: Split, asked: Sequence[tuple[str, float]]) -> Fields:
    """An export holds only one side of its own thresholds, so their neighbours come from its sources."""
    own, export = _SplitSample(split), split.manifest.export or {}
    near = own.near(asked, thresholds_of_steps(steps_in(split.manifest.options)))
    for source in export["sources"][:_SOURCES] if export and not asked else ():
        if used := list(_thresholds_of_export(export["options"], source)):
            try:
                # As it is now, so that nothing is shown which it has excluded since.
                near += _SplitSample(Split(open_version(source["path"]), split.name)).near((), used, source["path"])
            except (TokcoreError, OSError):  # A reader of the export may have no access to its sources.
                near += own.near((), used)
    return Fields(own.distributions(), near, len(own.numbers) if 0 < len(own.numbers) < split.records else None)


class _SplitSample(FieldSample):
    """All of a small split; of a large one, runs of records from all over. It reads no tokens."""

    def __init__(self, split: Split) -> None:
        super().__init__(schema_of(split.folder, split.manifest))
        self._split, self._starts = split, range(0, split.records if self.names else 0, _RUN_RECORDS)
        runs = storage.for_each(split.folder.root, self._read_run, spread(self._starts, _RUNS))
        parts = [part for run in runs for part in run]
        numbers = [np.arange(start, start + len(records)) for start, records in parts]
        self.numbers = np.concatenate([np.zeros(0, np.int64), *numbers])
        for _, records in parts:
            self.add(records, split.records / len(self.numbers))

    def _read_run(self, start: int) -> list[tuple[int, pa.RecordBatch]]:
        """A part from each of a few shards, with the number of its first record."""
        parts, stop = list[tuple[int, pa.RecordBatch]](), min(start + _RUN_RECORDS, self._split.records)
        while start < stop and len(parts) < max(_SHARDS // len(self._starts), 2):
            reader, row = self._split.locate(start)
            records = reader.read(row, min(row + stop - start, reader.shard.records), self.names)
            parts.append((start, self.shortened(records)))
            start += len(records)
        return parts

    def near(
        self, asked: Iterable[tuple[str, float]], used: Iterable[Threshold], dataset: str | None = None
    ) -> list[Near]:
        return [Near.among(each, self._neighbours(each), dataset) for each in self.thresholds(asked, used)]

    def _neighbours(self, threshold: Threshold) -> Iterator[Neighbour]:
        for value, row in nearest(self.values(threshold.field), threshold.value):
            record = self._split.describe(int(self.numbers[row]))
            text = record["text"] if "text" in record else str(record["fields"])
            yield Neighbour(value, record["source"], record["line"], text[:NEIGHBOUR_CHARS])
