"""Which records a view holds, and in what order, with no list of them."""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokcore.core.options import json_digest

# Users resume training by these orders, so nothing in `Permutation` may ever change.
_MOST_SORTED = 1024
_PRIME = 2**30 - 35  # Python is quickest with numbers of up to 30 bits.
_DOUBLE_ROUNDS = 3


class Permutation:
    """The numbers below `length`, in an order that follows from the three arguments alone.

    It is a Feistel network: a number is a cell of a grid, and each round moves it along its row or its column by a
    keyed amount. On a small grid that mixes badly, so a short order is made by sorting random keys.
    """

    def __init__(self, seed: int, epoch: int, length: int) -> None:
        self.arguments, self._length = (seed, epoch, length), length
        if length <= _MOST_SORTED:
            self._sorted = sorted(range(length), key=self._keys(length).__getitem__)
        else:
            keys = [key % _PRIME for key in self._keys(2 * _DOUBLE_ROUNDS)]
            self._sorted, self._rounds = [], list(zip(keys[::2], keys[1::2], strict=True))
        self._columns = math.isqrt(length) + 1
        self._rows = -(-length // self._columns)

    def _keys(self, count: int) -> tuple[int, ...]:
        name = "tokcore shuffled {} {} {}".format(*self.arguments)
        return struct.unpack(f"<{count}Q", hashlib.shake_128(name.encode()).digest(8 * count))

    def __reduce__(self) -> tuple[Any, ...]:
        return Permutation, self.arguments

    def __call__(self, number: int) -> int:
        if self._sorted:
            return self._sorted[number]
        rows, columns = self._rows, self._columns
        row, column = divmod(number, columns)
        while True:  # The last row has a few cells too many. From those, go on until a real one is reached.
            for down, across in self._rounds:
                down += column
                row = (row + down * down * down % _PRIME) % rows
                across += row
                column = (column + across * across * across % _PRIME) % columns
            if (number := row * columns + column) < self._length:
                return number

    def of_each(self, numbers: np.ndarray) -> np.ndarray:
        """The same for an array of int64."""
        if self._sorted:
            return np.array(self._sorted)[numbers]
        found, left = numbers.copy(), np.arange(len(numbers))
        while len(left):
            row, column = np.divmod(found[left], self._columns)
            for down, across in self._rounds:
                row = (row + _cubed(down + column)) % self._rows
                column = (column + _cubed(across + row)) % self._columns
            found[left] = row * self._columns + column
            left = left[found[left] >= self._length]
        return found


def _cubed(numbers: np.ndarray) -> np.ndarray:
    numbers = numbers % _PRIME
    return numbers * numbers % _PRIME * numbers % _PRIME


class Order(NamedTuple):
    """A place in a view is looked up in `rows`, and then in each shuffle and in the rows that it shuffled."""

    rows: range
    shuffles: tuple[tuple[Permutation, range], ...] = ()

    def record_at(self, place: int) -> int:
        number = self.rows[place]
        for permutation, rows in self.shuffles:
            number = rows[permutation(number)]
        return number

    def records(self, start: int, stop: int) -> Sequence[int]:
        if not self.shuffles:
            return self.rows[start:stop]
        return [self.record_at(place) for place in range(start, min(stop, len(self.rows)))]

    def all_records(self) -> np.ndarray:
        numbers = np.arange(self.rows.start, self.rows.stop, self.rows.step)
        for permutation, rows in self.shuffles:
            numbers = rows.start + rows.step * permutation.of_each(numbers)
        return numbers

    @property
    def digest(self) -> str:
        """Checkpoints hold this, so it must be the same in every release."""
        ranges = [(each.start, each.step, len(each)) for each in (self.rows, *(rows for _, rows in self.shuffles))]
        return json_digest((ranges, [permutation.arguments for permutation, _ in self.shuffles]))[:16]

    def sliced(self, part: slice) -> "Order":
        return Order(self.rows[part], self.shuffles)

    def shuffled(self, seed: int, epoch: int) -> "Order":
        return Order(range(len(self.rows)), ((Permutation(seed, epoch, len(self.rows)), self.rows), *self.shuffles))
