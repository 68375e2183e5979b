"""Shapes records for a trainer's batch."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LABELS, MASK, NO_LOSS, POSITION_IDS, SEQ_LENGTHS
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged
from tokcore.shards.decoded import as_values


def columns_of_arrow(records: pa.RecordBatch, is_array: Callable[[str], bool], rows_are_padded: bool) -> dict[str, Any]:
    padded = rows_are_padded or MASK in records.schema.names
    return {
        name: _as_arrays(records[name], padded and name != SEQ_LENGTHS) if is_array(name) else as_values(records[name])
        for name in records.schema.names
    }


def columns_of_records(records: list[dict[str, Any]], rows_are_padded: bool) -> dict[str, Any]:
    """The same as `columns_of_arrow`, for records that were read one by one."""
    columns: dict[str, Any] = {name: [record[name] for record in records] for name in records[0]}
    if rows_are_padded or MASK in columns:
        for name, values in columns.items():
            if name != SEQ_LENGTHS and isinstance(values[0], np.ndarray):
                columns[name] = np.stack(values)
                columns[name].setflags(write=False)
    return columns


def _as_arrays(lists: pa.Array, padded: bool) -> np.ndarray | list[np.ndarray]:
    """One array with a row a record, or else an array for each record."""
    rows = Ragged.from_arrow(lists)
    if padded:
        return rows.values.reshape(len(rows), -1, *rows.values.shape[1:])
    return np.split(rows.values, rows.offsets[1:-1])


def ready_to_stack(records: list[dict[str, Any]], pad_id: int) -> list[dict[str, Any]]:
    """Makes the arrays int64, as models want them. Records with labels are also padded to the batch's longest."""
    if not records:
        return records
    has_labels = isinstance(records[0].get(LABELS), np.ndarray)
    for record in records:
        record.update({name: each.astype(np.int64) for name, each in record.items() if isinstance(each, np.ndarray)})
        if has_labels and POSITION_IDS not in record:
            record.setdefault(MASK, np.ones_like(record[IDS]))
    arrays = [name for name, each in records[0].items() if isinstance(each, np.ndarray)]
    for name in arrays if has_labels else {SEQ_LENGTHS}.intersection(arrays):
        for record, row in zip(records, stacked(name, [record[name] for record in records], pad_id), strict=True):
            record[name] = row
    if has_labels and POSITION_IDS in arrays:
        for record in records:
            record[IDS] = record[IDS].view(_PackedIds)
    return records


def stacked(name: str, rows: Sequence[np.ndarray], pad_id: int) -> np.ndarray:
    """One column of a batch as int64, with its rows padded on the right to the longest."""
    longest = max(map(len, rows))
    batch = np.full((len(rows), longest, *rows[0].shape[1:]), {IDS: pad_id, LABELS: NO_LOSS}.get(name, 0), np.int64)
    for padded, row in zip(batch, rows, strict=True):
        padded[: len(row)] = row
        if name == POSITION_IDS:  # The padding is one more document.
            padded[len(row) :] = np.arange(longest - len(row))
    return batch


class _PackedIds(np.ndarray):
    """The ids of a packed row, which refuse the collators of transformers that would silently join its documents.

    Those that pad add an attention mask, and the one that flattens replaces the positions. Each begins by asking for
    the ids as a list. The default collator, which leaves a row as it is, does not.
    """

    def tolist(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("transformers."):
            raise UsageError(
                "These rows are packed, and this collator of transformers would let their documents attend to each "
                "other. Give data_collator=tokcore.Collator(model)."
            )
        return super().tolist()
