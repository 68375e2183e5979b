from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokcore.core.ragged import places_in_rows
from tokcore.export.keys import permuted, random_keys, salt_of


def test_the_keys_are_splitmix64():
    # What java.util.SplittableRandom(0).nextLong() gives.
    assert random_keys(np.arange(3), 0).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


def test_every_order_is_as_likely_as_any_other():
    orders = Counter(tuple(np.argsort(random_keys(np.arange(4), salt_of(seed, "train")))) for seed in range(4800))
    assert len(orders) == 24
    assert sum((count - 200) ** 2 / 200 for count in orders.values()) < 49.7  # Chi-squared, 23 degrees, p = 0.001.


@given(st.lists(st.integers(1, 300), min_size=1, max_size=5), st.integers(0, 2**64 - 1))
def test_each_group_is_permuted(sizes, salt):
    sizes = np.array(sizes)
    groups, ranks = np.repeat(np.arange(len(sizes)), sizes), places_in_rows(sizes)
    places = permuted(ranks, sizes[groups], groups, salt)
    assert sorted(zip(groups, places, strict=True)) == list(zip(groups, ranks, strict=True))
