"""Packing: which documents share a row, and the rows themselves."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import LENGTH, LINE, ORIGINS, SEQ_LENGTHS, SOURCE
from tokcore.core.ragged import Ragged, join_padded, leading_ones, offsets_of
from tokcore.export.documents import cut, sizes_of, token_values
from tokcore.export.shape import Shape


class Packing(msgspec.Struct, frozen=True):
    """Best-fit-decreasing over a whole split, worked out from how many items there are of each length.

    Items stand in a line, the longest first, and an item's place in it is its slot. The packing is a short list of
    runs: from this slot on, so many items go into each row, from that row on.
    """

    rows: int
    lengths: list[int]  # Ascending.
    counts: list[int]
    runs: list[tuple[int, int, int, bool]]  # First slot, first row, items a row, and whether those rows are new.


def pack(lengths: list[int], counts: list[int], size: int) -> Packing:
    """`lengths` ascend, from 1 to `size`."""
    spaces: list[int] = []  # The room that open rows have left, ascending.
    open_rows: dict[int, list[tuple[int, int]]] = {}  # By room: the first row, and how many follow it alike.
    runs = []
    slot = rows = 0

    def leave(room: int, first: int, count: int) -> None:
        if room and count:
            if room not in open_rows:
                insort(spaces, room)
            open_rows.setdefault(room, []).append((first, count))

    for length, left in zip(reversed(lengths), reversed(counts), strict=True):
        while left:
            tightest = bisect_left(spaces, length)
            new = tightest == len(spaces)
            room = size if new else spaces[tightest]
            first, available = (rows, left) if new else open_rows[room].pop()
            if not new and not open_rows[room]:
                del open_rows[room], spaces[tightest]
            # A row that has taken one item is tighter still, so it takes all that fit.
            each = min(room // length, left)
            filled = min(available, left // each)
            runs.append((slot, first, each, new))
            leave(room - each * length, first, filled)
            if new:
                rows += filled
            else:
                leave(room, first + filled, available - filled)
            slot, left = slot + each * filled, left - each * filled
    return Packing(rows, lengths, counts, runs)


class RowLookup:
    """Looks up the rows of many items at once."""

    def __init__(self, packing: Packing) -> None:
        self.lengths, self.counts = np.array(packing.lengths, np.int64), np.array(packing.counts, np.int64)
        self._first_slots = self.counts.sum() - np.cumsum(self.counts)
        self._runs = np.array(packing.runs, np.int64).reshape(-1, 4).T.copy()

    def place(self, kinds: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slot and row of item `ranks` among those of `self.lengths[kinds]`, and whether it opens that row."""
        slots = self._first_slots[kinds] + ranks
        start, first_row, each, new = self._runs[:, np.searchsorted(self._runs[0], slots, side="right") - 1]
        row, place = np.divmod(slots - start, each)
        return slots, first_row + row, (new == 1) & (place == 0)


def rows_of(items: pa.RecordBatch, edges: np.ndarray, size: int, shape: Shape) -> pa.RecordBatch:
    """Row i is the items from `edges[i]` to `edges[i + 1]`, and padding if the shape has a pad token."""
    offsets = offsets_of(sizes_of(items, shape))[edges]
    lengths, list_edges = np.diff(offsets), pa.array(edges, pa.int32())
    room = np.zeros_like(lengths) if shape.pad_id is None else size - lengths
    main, columns = shape.main, {}
    for name in main.among(items.schema.names):
        values = token_values(items, name, shape)
        filled = Ragged(_without_joins(values, edges) if name == main.loss_mask else values.values, offsets)
        columns[name] = join_padded([filled], main.padding_of(name, shape.pad_id), room).to_arrow()
    if main.attention_mask:
        columns[main.attention_mask] = leading_ones(lengths, lengths + room).to_arrow()
    columns |= {
        SEQ_LENGTHS: pa.ListArray.from_arrays(list_edges, items[LENGTH]),
        LENGTH: pa.array(lengths, pa.int32()),
    }
    if SOURCE in shape.columns:
        origins = pa.StructArray.from_arrays([items[SOURCE], items[LINE]], ["source", "line"])
        columns[ORIGINS] = pa.ListArray.from_arrays(list_edges, origins)
    return pa.record_batch(columns)


def _without_joins(trained: Ragged, edges: np.ndarray) -> np.ndarray:
    """A document's first token must not be learnt from the end of the document before it in the row."""
    values = trained.values.copy()
    values[np.delete(trained.offsets, edges)] = 0
    return values


def concatenated(
    batches: Iterable[pa.RecordBatch], offset: int, start: int, size: int, shape: Shape
) -> Iterator[pa.RecordBatch]:
    """The rows from token `start` of a split on, out of documents that begin at its token `offset`.

    The last row is short or padded, so read to the end only if the split ends there.
    """
    rest = None
    for documents in batches:
        end = offset + int(sizes_of(documents, shape).sum())
        if end > start:
            items = cut(documents, np.arange(-offset % size, end - offset, size), shape)
            items = items.slice(np.searchsorted(offset + offsets_of(sizes_of(items, shape)), start))
            items = pa.concat_batches([rest, items]) if rest else items
            edges = np.flatnonzero(offsets_of(sizes_of(items, shape)) % size == 0)
            if edges[-1]:
                yield rows_of(items.slice(0, edges[-1]), edges, size, shape)
            rest = items.slice(edges[-1])
        offset = end
    if rest:
        yield rows_of(rest, np.array([0, len(rest)]), size, shape)
