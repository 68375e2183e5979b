from itertools import groupby

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tokcore.core.ragged import Ragged, bits_of, find_byte, join_rows, runs_of, slices_of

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


@given(st.lists(st.sampled_from([b"\n", b"\n" * 30, b"x" * 2000])).map(b"".join))
def test_finding_a_byte_whether_it_is_rare_or_common(data):
    assert find_byte(data, 10).tolist() == [at for at, byte in enumerate(data) if byte == 10]


@given(st.lists(st.text(max_size=30)), st.integers(1, 60))
def test_slices_stack_up_to_the_whole(texts, size):
    parts = [Ragged.from_bytes(part) for part in slices_of(pa.array(texts, pa.string()), size)]
    assert Ragged.stacked(parts).to_bytes().to_pylist() == [text.encode() for text in texts]


@given(st.lists(st.lists(st.integers(0, 1), max_size=6), max_size=6))
def test_runs_are_those_of_groupby_and_give_the_bits_back(rows):
    runs = runs_of(Ragged.from_lists(rows))
    expected = [[0] * (row[:1] != [0]) + [len(list(run)) for _, run in groupby(row)] for row in rows]
    assert runs.to_arrow().to_pylist() == expected
    assert bits_of(runs).to_arrow().to_pylist() == rows
