import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tokcore import TokcoreError
from tokcore.core.blocks import block_of_strings
from tokcore.core.counts import Counts

BLOCK = block_of_strings(["a", "b", "c"])
WANTED = [True, False, False]


@pytest.mark.parametrize(
    "mask", [WANTED, np.array(WANTED), pd.Series(WANTED), pa.chunked_array([[True], [None, False]])]
)
@pytest.mark.parametrize(
    ("reasons", "counted"),
    [(None, {"filtered": 2}), ("mine", {"mine": 2})],
)
def test_keep_applies_any_mask_and_counts_what_it_drops(mask, reasons, counted):
    kept = BLOCK.keep(mask, reasons)
    assert (kept.texts.to_pylist(), kept.counts.dropped) == (["a"], counted)


@pytest.mark.parametrize(
    "texts", [["x", None, "z"], pd.Series(["x", None, "z"]), pa.array(["x", None, "z"], pa.large_string())]
)
def test_with_texts_takes_any_column(texts):
    assert BLOCK.with_texts(texts).texts.to_pylist() == ["x", "", "z"]


@pytest.mark.parametrize(
    "mistake", [lambda: BLOCK.keep([True]), lambda: BLOCK.keep(WANTED, {"x": 2}), lambda: BLOCK.with_texts("xyz")]
)
def test_what_would_break_the_ledger_is_refused(mistake):
    with pytest.raises(TokcoreError):
        mistake()


def test_drop_counts_a_record_under_its_first_fault():
    block = block_of_strings(["a", "b", "c", "d"])
    left = block.drop({"z": [True, None, False, False], "y": np.array([True, True, False, False]), "x": [False] * 4})
    assert (left.texts.to_pylist(), left.counts.dropped) == (["c", "d"], {"y": 1, "z": 1})


def test_a_step_changes_a_record_once_however_often_it_sets_the_texts():
    block = block_of_strings(["a", "b", "c", "d"])
    assert "changed" not in msgspec.to_builtins(block.with_texts(block.texts).counts)
    block = block.with_texts(["a", "B", "c", "d"]).keep([False, True, True, True]).with_texts(["BB", "C", "d"])
    assert msgspec.to_builtins(block.counts)["changed"] == {block.step: 2}
    assert tuple(msgspec.to_builtins(Counts())) == Counts.__struct_fields__[: Counts.__struct_fields__.index("changed")]
