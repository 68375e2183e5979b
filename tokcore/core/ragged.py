"""Rows of unequal length in one flat array, and ways to cut and join them with no loop over the rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def edges_of_equals(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts, and where the last one ends."""
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def places_in_rows(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on, starting again with each row."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def even_runs(weights: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """The start and stop of runs of rows that weigh about `size` together. None is empty."""
    starts = offsets_of(weights)[:-1] // size
    return pairwise([*np.flatnonzero(np.diff(starts, prepend=-1)).tolist(), len(weights)])


def marks_before(marks: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """How many of the booleans `marks` are true before each position. Counts 64 at a time."""
    bits = np.zeros(len(marks) // 64 + 1, "<u8")
    bits.view(np.uint8)[: -(-len(marks) // 8)] = np.packbits(marks, bitorder="little")
    word, below = positions >> 6, (np.uint64(1) << (positions & 63).view(np.uint64)) - np.uint64(1)
    return offsets_of(np.bitwise_count(bits))[word] + np.bitwise_count(bits[word] & below)


def find_byte(data: bytes, byte: int) -> np.ndarray:
    """Every position of `byte`. Where it is rare, as line ends among documents are, memchr beats a scan by NumPy."""
    positions, at = [], -1
    while (at := data.find(byte, at + 1)) >= 0:
        positions.append(at)
        if len(positions) > 16 + (at >> 9):
            return np.flatnonzero(np.frombuffer(data, np.uint8) == byte)
    return np.array(positions, np.int64)


def _binary(data: Any, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def cut_bytes(data: Any, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """`data[start:end]` for each pair, in any order, as a large binary array."""
    edges = np.zeros(2 * len(starts) + 2, np.int64)
    edges[1:-1:2], edges[2::2] = starts, ends
    edges[-1] = (ends - starts).sum().clip(max=len(data))  # Arrow sizes its result by the last edge.
    # Odd entries are the spans. Even ones are the gaps around them, which are never touched.
    return pc.take(_binary(data, edges), np.arange(1, 2 * len(starts), 2), boundscheck=False)


@dataclass(frozen=True)
class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`. A value is a number, or a row of numbers for ELMo."""

    values: np.ndarray
    offsets: np.ndarray  # int64, from 0 to len(values)

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, int(offsets[-1])), offsets)

    @classmethod
    def from_arrays(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        values = np.concatenate(rows, dtype=np.int32, casting="unsafe") if rows else np.zeros(0, np.int32)
        return cls(values, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))

    @classmethod
    def stacked(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The rows of one part after those of another."""
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    @classmethod
    def from_arrow(cls, lists: pa.Array) -> "Ragged":
        offsets, values = lists.offsets.to_numpy().astype(np.int64), lists.flatten()
        if pa.types.is_fixed_size_list(values.type):
            return cls(values.flatten().to_numpy().reshape(-1, values.type.list_size), offsets - offsets[0])
        return cls(values.to_numpy(), offsets - offsets[0])

    @classmethod
    def from_bytes(cls, strings: pa.Array) -> "Ragged":
        """The bytes of a string or binary array, not copied."""
        if len(strings) == 0:
            return cls(np.zeros(0, np.uint8), np.zeros(1, np.int64))
        _, offset_buffer, data = strings.buffers()
        kind = np.dtype(np.int64 if strings.type in (pa.large_string(), pa.large_binary()) else np.int32)
        offsets = np.frombuffer(offset_buffer, kind, len(strings) + 1, strings.offset * kind.itemsize).astype(np.int64)
        return cls(np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0])

    @classmethod
    def filled(cls, value: np.ndarray | np.generic, lengths: np.ndarray) -> "Ragged":
        offsets = offsets_of(lengths)
        return cls(np.full((offsets[-1], *value.shape), value), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def to_arrow(self) -> pa.Array:
        values = pa.array(self.values.reshape(-1))
        if self.values.ndim == 2:
            values = pa.FixedSizeListArray.from_arrays(values, self.values.shape[1])
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), values)

    def to_bytes(self) -> pa.Array:
        """Each row as one binary value, not copied: Arrow's string kernels then move whole rows."""
        return _binary(self._raw, self.offsets * self._stride)

    def slice(self, start: int, stop: int) -> "Ragged":
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: np.ndarray) -> "Ragged":
        return self.spans(self.offsets[rows], self.offsets[rows + 1])

    def spans(self, starts: np.ndarray, ends: np.ndarray) -> "Ragged":
        """New rows, each `values[start:end]`."""
        if len(starts) and not starts[0] and ends[-1] == len(self.values) and np.array_equal(starts[1:], ends[:-1]):
            return Ragged(self.values, offsets_of(ends - starts))
        return self._like(cut_bytes(self._raw, starts * self._stride, ends * self._stride))

    def head(self, lengths: np.ndarray) -> "Ragged":
        """The first `lengths[i]` values of each row i."""
        starts = self.offsets[:-1]
        return self if np.array_equal(lengths, self.lengths) else self.spans(starts, starts + lengths)

    def where(self, marks: np.ndarray) -> "Ragged":
        """Of each row, the values that are marked."""
        return Ragged(self.values[marks], marks_before(marks, self.offsets))

    def sums(self, marks: np.ndarray) -> np.ndarray:
        """How many of each row's values are marked."""
        return np.diff(marks_before(marks, self.offsets))

    @property
    def _raw(self) -> np.ndarray:
        return np.ascontiguousarray(self.values).reshape(-1).view(np.uint8)

    @property
    def _stride(self) -> int:
        return self.values.itemsize * (self.values.shape[1] if self.values.ndim == 2 else 1)

    def _like(self, rows: pa.Array) -> "Ragged":
        raw = Ragged.from_bytes(rows)
        values = raw.values.view(self.values.dtype).reshape(-1, *self.values.shape[1:])
        return Ragged(values, raw.offsets // self._stride)


def join_rows(parts: Iterable[Ragged | np.ndarray]) -> Ragged:
    """Joins the parts' rows side by side. A plain array is put into every row."""
    kept = [part for part in parts if isinstance(part, Ragged) or part.size]
    model = next(part for part in kept if isinstance(part, Ragged))
    if len(kept) == 1:
        return model
    pieces = [
        part.to_bytes()
        if isinstance(part, Ragged)
        else pa.scalar(part.astype(model.values.dtype).tobytes(), pa.large_binary())
        for part in kept
    ]
    return model._like(pc.binary_join_element_wise(*pieces, pa.scalar(b"", pa.large_binary())))


def join_padded(parts: Sequence[Ragged | np.ndarray], value: Any, room: np.ndarray) -> Ragged:
    """`join_rows`, with `room[i]` copies of `value` at the end of row i."""
    dtype = next(part.values.dtype for part in parts if isinstance(part, Ragged))
    return join_rows([*parts, Ragged.filled(np.array(value, dtype), room)] if room.any() else parts)


def leading_ones(ones: np.ndarray, lengths: np.ndarray) -> Ragged:
    """int8 rows of `lengths`, which start with `ones` ones and go on with zeros: an attention mask."""
    return join_padded([Ragged.filled(np.int8(1), ones)], 0, lengths - ones)


def slices_of(texts: pa.Array, size: int) -> list[pa.Array]:
    """Consecutive slices of about `size` bytes. There is always at least one."""
    offsets = Ragged.from_bytes(texts).offsets
    cuts = np.searchsorted(offsets, np.linspace(0, offsets[-1], round(offsets[-1] / size) + 1)[1:-1]).tolist()
    edges = sorted({0, *cuts, len(texts)})
    return [texts[start:stop] for start, stop in pairwise(edges)] or [texts]


def runs_of(bits: Ragged) -> Ragged:
    """Each row's runs of 0 and of 1, as int32 lengths. The first is of 0, and may be empty."""
    before = np.roll(bits.values, 1)
    before[bits.offsets[:-1][bits.lengths > 0]] = 0
    changes = np.flatnonzero(bits.values != before)
    firsts = np.searchsorted(changes, bits.offsets)
    ends = np.insert(changes, firsts[1:], bits.offsets[1:])
    return Ragged(np.diff(ends, prepend=0).astype(np.int32), firsts + np.arange(len(firsts)))


def bits_of(runs: Ragged) -> Ragged:
    """The opposite of `runs_of`."""
    values = np.repeat((places_in_rows(runs.lengths) & 1).astype(np.int8), runs.values)
    return Ragged(values, offsets_of(runs.values)[runs.offsets])


def whole_answers(trained: Ragged, limit: int) -> np.ndarray:
    """The length to keep of each row of 0/1 masks, so that none is longer than `limit`.

    A row that fits is kept whole. Any other is cut after the last answer that fits, or to 0 if none does. An answer is
    a run of trained tokens.
    """
    lengths, starts = trained.lengths, trained.offsets[:-1]
    too_long = lengths > limit
    if not too_long.any():
        return lengths
    # A row that is too long has a token after the limit, which tells whether an answer ends right at the limit.
    marks = trained.values != 0
    ends = np.concatenate([[0], np.flatnonzero(marks[:-1] & ~marks[1:]) + 1])
    last_end = ends[np.searchsorted(ends, starts + limit, side="right") - 1]
    return np.where(too_long, np.maximum(last_end - starts, 0), lengths)
