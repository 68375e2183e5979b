import random
import re

import pytest

from tokcore.core.ragged import Ragged, whole_answers


def kept(masks, limit):
    return whole_answers(Ragged.from_lists([[int(bit) for bit in mask] for mask in masks]), limit).tolist()


@pytest.mark.parametrize(
    ("mask", "length"),
    [("", 0), ("0110", 4), ("00110", 4), ("00111", 0), ("01011", 2), ("11111", 0), ("00001", 0), ("10100011", 3)],
)
def test_a_row_is_cut_only_after_a_whole_answer(mask, length):
    assert kept([mask], 4) == [length]


def test_rows_do_not_affect_their_neighbours():
    rng = random.Random(0)
    masks = ["".join(rng.choices("01", k=rng.randrange(12))) for _ in range(2000)]
    for limit in (0, 1, 5, 11):
        ends = [[0] + [run.end() for run in re.finditer("1+", mask) if run.end() <= limit] for mask in masks]
        expected = [len(mask) if len(mask) <= limit else found[-1] for mask, found in zip(masks, ends, strict=True)]
        assert kept(masks, limit) == expected
