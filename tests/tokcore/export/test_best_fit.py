import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.exporting import best_fit_decreasing
from tokcore.core.ragged import places_in_rows
from tokcore.export.packing import RowLookup, pack


def rooms_left(items, size):
    lengths, counts = np.unique(items, return_counts=True)
    packing = pack(lengths.tolist(), counts.tolist(), size)
    kinds = np.repeat(np.arange(len(lengths)), counts)
    slots, rows, opens = RowLookup(packing).place(kinds, places_in_rows(counts))
    assert sorted(slots) == list(range(len(items)))
    assert sorted(rows[opens]) == list(range(packing.rows))
    return sorted(size - np.bincount(rows, lengths[kinds]).astype(int))


@given(st.integers(1, 40).flatmap(lambda n: st.tuples(st.just(n), st.lists(st.integers(1, n), min_size=1))))
def test_rows_are_filled_as_the_textbook_algorithm_fills_them(case):
    size, items = case
    assert rooms_left(items, size) == best_fit_decreasing(items, size)


def test_with_lengths_like_a_corpus():
    items = np.random.default_rng(0).lognormal(6, 1, 30_000).astype(int) % 2048 + 1
    assert rooms_left(items, 2048) == best_fit_decreasing(items.tolist(), 2048)
