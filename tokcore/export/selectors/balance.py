"""Meets a mix's shares with whole documents, where a plain sample would miss them because documents are long for it.

For each part of the mix, a subset sum tells which amounts its documents can make. The largest mix whose parts can all
come close to their shares is then put together, from the documents that a plain sample would take first.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

TOLERANCE = 0.01  # Of a part's share.
_SIZE_BITS = 19  # Amounts are rounded up to this part of the budget, which bounds the time and the memory.
_TOTALS, _ATTEMPTS = 4000, 20
_COST_OF_SHRINKING = 0.1  # A mix that is 1% smaller is as bad as a share that is off by a tenth of a point.


class Part(NamedTuple):
    share: float
    lots: np.ndarray  # The amount in each document or run of documents, in the order in which they are preferred.
    most: int  # That it may give, over all its epochs.
    least: int


class Choice(NamedTuple):
    epochs: int  # Whole ones.
    is_taken: np.ndarray  # For each lot, in one more epoch.
    amount: int


def miss_of(parts: Sequence[Part], amounts: np.ndarray) -> np.ndarray:
    """How far each part's share is off, for one mix or for a row of each. It is 1 outside the part's limits."""
    shares, _, most, least = zip(*parts, strict=True)
    off = np.abs(amounts / np.maximum(amounts.sum(axis=-1, keepdims=True), 1) - shares)
    return np.where((amounts < least) | (amounts > most), 1, np.round(off, 12))


def balanced(parts: Sequence[Part], smallest: int, budget: int) -> list[Choice] | None:
    """None if it finds no mix from `smallest` to `budget` that is within the tolerance."""
    totals = np.unique(np.linspace(smallest, budget, _TOTALS).round())
    sums = [_Sums(part, budget) for part in parts]
    epochs, sizes, amounts = np.stack([each.nearest(totals) for each in sums], axis=-1)
    worst, total = miss_of(parts, amounts).max(axis=1), amounts.sum(axis=1)
    fit = np.flatnonzero((worst <= TOLERANCE) & (smallest <= total) & (total <= budget))
    for row in fit[np.argsort(worst[fit] - _COST_OF_SHRINKING * total[fit] / budget, kind="stable")][:_ATTEMPTS]:
        choices = [each.choice(int(e), int(size)) for each, e, size in zip(sums, epochs[row], sizes[row], strict=True)]
        if miss_of(parts, np.array([each.amount for each in choices])).max() <= TOLERANCE:  # Now without rounding.
            return choices
    return None


class _Sums:
    """The sums that some of a part's lots can have. A set of sums is an integer with a bit for each."""

    def __init__(self, part: Part, budget: int) -> None:
        self._part, self._whole, self._grain = part, int(part.lots.sum()), max(1, budget >> _SIZE_BITS)
        self._sizes: list[int] = (-(-part.lots // self._grain)).tolist()
        self._limit = budget // self._grain

    def _from_the_last(self) -> Iterator[int]:
        """The sums of no lot, of the last one, of the last two, and so on."""
        allowed = (2 << self._limit) - 1

        def with_lot(sums: int, size: int) -> int:
            return (sums | sums << size) & allowed if size <= self._limit else sums

        return accumulate(reversed(self._sizes), with_lot, initial=1)

    def nearest(self, totals: np.ndarray) -> np.ndarray:
        """For mixes of these totals: the whole epochs, the rounded sum and the amount nearest to the part's share."""
        sums = max(self._from_the_last())  # Each set holds the one before.
        bits = np.frombuffer(sums.to_bytes(self._limit // 8 + 1, "little"), np.uint8)
        sizes = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        amounts = np.minimum(sizes * self._grain, self._whole)
        epochs, rest = np.divmod(self._part.share * totals, max(self._whole, 1))
        places = np.searchsorted((amounts[:-1] + amounts[1:]) / 2, rest)
        if self._part.least and len(sizes) > 1:
            places = np.maximum(places, epochs == 0)
        return np.array([epochs, sizes[places], epochs * self._whole + amounts[places]], np.int64)

    def choice(self, epochs: int, size: int) -> Choice:
        is_taken = np.zeros(len(self._sizes), bool)
        for place, (own, later) in enumerate(zip(self._sizes, list(self._from_the_last())[-2::-1], strict=True)):
            if own <= size and later >> (size - own) & 1:
                is_taken[place], size = True, size - own
        return Choice(epochs, is_taken, epochs * self._whole + int(self._part.lots[is_taken].sum()))
