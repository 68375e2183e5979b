import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokcore.ragged import Ragged, join_rows

rows = st.lists(st.lists(st.integers(0, 2**31 - 1), max_size=6), max_size=8)


@given(rows, st.data())
def test_spans_in_any_order_equal_slicing(lists, data):
    ragged = Ragged.from_lists(lists)
    edge = st.integers(0, len(ragged.values))
    spans = data.draw(st.lists(st.tuples(edge, edge).map(sorted), max_size=8))
    starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
    assert ragged.spans(starts, ends).to_arrow().to_pylist() == [ragged.values[a:b].tolist() for a, b in spans]


@given(rows)
def test_joining_a_slice_equals_adding_lists(lists):
    ragged = Ragged.from_arrow(Ragged.from_lists(lists).to_arrow()[1:])
    joined = join_rows([np.array([7]), ragged, np.array([]), ragged])
    assert joined.to_arrow().to_pylist() == [[7, *row, *row] for row in lists[1:]]


@given(st.lists(st.lists(st.integers(0, 1), max_size=150), max_size=8))
def test_sums(lists):
    ragged = Ragged.from_lists(lists)
    assert ragged.sums(ragged.values == 1).tolist() == list(map(sum, lists))
