"""Makes the columns that `Schema.for_trainers` lists: for a batch of records, and for a single one.

The two ways share no code, since each call into Arrow costs more than a whole read of one record. For those, a Parquet
file's row groups are decoded once into a small form, from which a record takes microseconds.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.columns import NO_LOSS
from tokcore.core.ragged import Ragged, join_rows, offsets_of, places_in_rows
from tokcore.core.schema import Schema, Shown
from tokcore.shards.cache import Kept
from tokcore.shards.files import RowGroups, damaged

Getter = Callable[[int, Any], Any]  # From a row of a group and the record so far, to one more of its values.
_GROUP_BYTES = 4096  # For the Python objects of a decoded group.
_INT32, _NO_LOSS = np.dtype(np.int32), np.array(NO_LOSS, np.int32)
_SHORT = 256


def for_trainers(records: pa.RecordBatch, schema: Schema) -> pa.RecordBatch:
    return pa.record_batch({name: _column(records, shown) for name, shown in schema.for_trainers.items()})


def _column(records: pa.RecordBatch, shown: Shown) -> pa.Array:
    if shown.kind not in ("labels", "positions", "part"):
        return records[shown.source]
    ids, source = Ragged.from_arrow(records[shown.tokens]), Ragged.from_arrow(records[shown.source])
    if shown.kind == "part":
        return ids.where(source.values == shown.number).to_arrow()
    if shown.kind == "labels":
        values = np.where(source.values, ids.values.astype(np.int32, copy=False), _NO_LOSS)
    else:  # They count from 0 in each document of a row, and in its padding.
        padding = ids.lengths - np.diff(offsets_of(source.values)[source.offsets])
        parts = join_rows([source, Ragged(padding.astype(source.values.dtype), np.arange(len(ids) + 1))])
        values = places_in_rows(parts.values).astype(np.int32)
    return Ragged(values, ids.offsets).to_arrow()


def as_values(field: pa.Array) -> list[Any]:
    """Arrow gives a column of the type JSON as text, so that is parsed."""
    found = field.to_pylist()
    return [each and json.loads(each) for each in found] if isinstance(field.type, pa.JsonType) else found


class DecodedTable:
    """Gives the `wanted` columns of single records from one of a shard's tables."""

    def __init__(self, table: RowGroups, wanted: Mapping[str, Shown], kept: Kept) -> None:
        self._table, self._wanted, self._kept = table, wanted, kept
        self._starts, self._name = table.starts, f"{table.path} {list(wanted)}"

    def at(self, row: int) -> tuple[dict[str, Getter], int]:
        """A getter for each column, and the row to give them."""
        group = bisect_right(self._starts, row) - 1
        key = self._name, group
        return self._kept.get(key) or self._kept.load(key, lambda: self._decode(group)), row - self._starts[group]

    def _decode(self, group: int) -> tuple[dict[str, Getter], int]:
        try:
            stored = self._table.group(group, list(dict.fromkeys(each.source for each in self._wanted.values())))
        except (pa.ArrowException, OSError, IndexError) as error:
            raise damaged(self._table.path) from error
        made = {name: _getter(each, stored[each.source]) for name, each in self._wanted.items()}
        return {name: get for name, (get, _) in made.items()}, _GROUP_BYTES + sum(size for _, size in made.values())


def _getter(shown: Shown, stored: pa.Array) -> tuple[Getter, int]:
    """Also gives how many bytes the getter holds."""
    match shown.kind:
        case "value":
            return _plain_values(stored)
        case "ids":
            return _ids(Ragged.from_arrow(stored))
        case "list":
            return _lists(Ragged.from_arrow(stored))
        case "per_token":
            return _per_token(Ragged.from_arrow(stored))
        case "mask_of_length":
            return _masks(stored, shown.tokens)
        case "labels":
            return _labels(Ragged.from_arrow(stored), shown.tokens)
        case "part":
            return _part(Ragged.from_arrow(stored), shown)
        case "positions":
            return _positions(Ragged.from_arrow(stored), shown.tokens)


def _small(numbers: np.ndarray) -> np.ndarray:
    """A copy in the narrowest type that holds them."""
    low, high = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    kinds = (np.uint8, np.uint16, np.int32, np.int64)
    return numbers.astype(next((k for k in kinds if np.iinfo(k).min <= low and high <= np.iinfo(k).max), numbers.dtype))


def _read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(False)  # type: ignore[call-arg]  # By keyword it takes three times as long.
    return array


def _plain_values(values: pa.Array) -> tuple[Getter, int]:
    if pa.types.is_integer(values.type) and not values.null_count:
        numbers = _small(values.to_numpy()).data  # A memoryview gives Python's own ints, and soonest.
        return lambda row, _: numbers[row], numbers.nbytes
    if isinstance(values.type, pa.JsonType):
        return lambda row, _: as_values(values.slice(row, 1))[0], values.get_total_buffer_size()
    return lambda row, _: values[row].as_py(), values.get_total_buffer_size()


def _ids(rows: Ragged) -> tuple[Getter, int]:
    values, edges = rows.values, rows.offsets.data
    # A copy, so that a record that is kept does not keep its whole group.
    return lambda row, _: _read_only(values[edges[row] : edges[row + 1]].copy()), values.nbytes + edges.nbytes


def _lists(rows: Ragged) -> tuple[Getter, int]:
    values, edges, dtype = _small(rows.values), _small(rows.offsets).data, rows.values.dtype
    return lambda row, _: _read_only(values[edges[row] : edges[row + 1]].astype(dtype)), values.nbytes + edges.nbytes


def _per_token(rows: Ragged) -> tuple[Getter, int]:
    """Masks and token types have long runs of one value, and are kept as those."""
    begins = np.ones(len(rows.values) + 1, bool)
    np.not_equal(rows.values[1:], rows.values[:-1], out=begins[1:-1])
    begins[rows.offsets] = True
    starts = np.flatnonzero(begins)
    values, lengths = rows.values[starts[:-1]], _small(np.diff(starts))
    edges = _small(np.searchsorted(starts, rows.offsets)).data

    def get(row: int, _: Any) -> np.ndarray:
        runs = slice(edges[row], edges[row + 1])
        return _read_only(values[runs].repeat(lengths[runs]))

    return get, values.nbytes + lengths.nbytes + edges.nbytes


def _part(numbers: Ragged, shown: Shown) -> tuple[Getter, int]:
    """A record's parts lie in the order of their numbers."""
    starts, ends = (_small(numbers.sums(numbers.values < shown.number + more)).data for more in (0, 1))
    return lambda row, record: _read_only(record[shown.tokens][starts[row] : ends[row]]), starts.nbytes + ends.nbytes


@lru_cache(16)
def _ones_then_zeros(size: int) -> np.ndarray:
    return np.repeat(np.array([1, 0], np.int8), size)


def _masks(stored: pa.Array, tokens: str) -> tuple[Getter, int]:
    lengths = _small(stored.to_numpy()).data

    def get(row: int, record: dict[str, Any]) -> np.ndarray:
        size = len(record[tokens])
        padding = size - lengths[row]
        return _read_only(_ones_then_zeros(size)[padding : padding + size].copy())

    return get, lengths.nbytes


def _labels(runs: Ragged, tokens: str) -> tuple[Getter, int]:
    """Labels are the ids, less the gaps with no loss. Packing leaves a gap of one token for each document."""
    before = offsets_of(runs.values)
    starts = before[:-1] - np.repeat(before[runs.offsets[:-1]], runs.lengths)
    is_gap = places_in_rows(runs.lengths) % 2 == 0
    is_single, is_wide = is_gap & (runs.values == 1), is_gap & (runs.values > 1)
    singles = starts[is_single]  # As int64, which NumPy indexes with several times as fast.
    begins, ends = (_small(each[is_wide]).data for each in (starts, starts + runs.values))
    single_edges, wide_edges = (_small(offsets_of(each)[runs.offsets]).data for each in (is_single, is_wide))

    def get(row: int, record: dict[str, Any]) -> np.ndarray:
        labels = record[tokens].astype(_INT32)
        labels[singles[single_edges[row] : single_edges[row + 1]]] = _NO_LOSS
        for gap in range(wide_edges[row], wide_edges[row + 1]):
            labels[begins[gap] : ends[gap]] = _NO_LOSS
        return _read_only(labels)

    return get, sum(each.nbytes for each in (singles, begins, ends, single_edges, wide_edges))


class _Counts(dict[int, bytes | memoryview]):
    """The int32 numbers below each length. Short ones are ready-made, since a row can have hundreds of documents."""

    def __init__(self) -> None:
        self._longest = np.arange(_SHORT, dtype=_INT32).data
        self.update({length: self._longest[:length].tobytes() for length in range(_SHORT)})

    def __missing__(self, length: int) -> memoryview:
        if length > len(longest := self._longest):
            longest = self._longest = np.arange(2 * length, dtype=_INT32).data
        return longest[:length]


_COUNTS = _Counts()


def _positions(documents: Ragged, tokens: str) -> tuple[Getter, int]:
    """They are joined from pieces of bytes, which is quicker than any arithmetic."""
    lengths, edges = _small(documents.values).data, _small(documents.offsets).data

    def get(row: int, record: dict[str, Any]) -> np.ndarray:
        # With the two empty pieces, `itemgetter` gives a tuple however few documents there are.
        positions = b"".join(itemgetter(0, 0, *lengths[edges[row] : edges[row + 1]].tolist())(_COUNTS))
        if padding := len(record[tokens]) - len(positions) // _INT32.itemsize:
            positions += _COUNTS[padding]
        return np.frombuffer(positions, _INT32)

    return get, lengths.nbytes + edges.nbytes
