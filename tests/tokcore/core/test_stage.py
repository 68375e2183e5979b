"""Scratch files give back what they were given, as the type that was declared."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from tokcore.core.stage import Scratch


class InMemory(dict):
    write_scratch, read_scratch = dict.__setitem__, dict.__getitem__


def test_arrays_and_batches_keep_their_types_and_shapes_under_each_key():
    workspace, arrays, rows = InMemory(), Scratch("arrays", dict[int, np.ndarray]), Scratch("rows", pa.RecordBatch)
    arrays.save(workspace, {3: np.array([[1, 2], [3, 4]], np.uint64).T}, "train", 0)
    arrays.save(workspace, {3: np.zeros((0, 2), bool)}, "train", 1)
    rows.save(workspace, pa.record_batch({"name": ["a", None]}))
    first, second = (arrays.load(workspace, "train", number)[3] for number in range(2))
    assert (first.dtype, first.tolist(), second.dtype, second.shape) == (np.uint64, [[1, 3], [2, 4]], bool, (0, 2))
    assert rows.load(workspace).to_pydict() == {"name": ["a", None]}


def test_a_file_of_another_type_is_refused():
    workspace = InMemory()
    Scratch("note", list[str]).save(workspace, ["a"])
    with pytest.raises(msgspec.ValidationError):
        Scratch("note", list[int]).load(workspace)
