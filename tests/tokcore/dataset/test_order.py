"""The order of `Dataset.shuffled`."""

import hashlib
from collections import Counter

import numpy as np
import pytest

from tokcore.dataset.order import Permutation


def order(seed, length, epoch=0):
    return list(map(Permutation(seed, epoch, length), range(length)))


def is_even(counts):
    """Pearson's test, at five standard deviations."""
    counts = np.asarray(counts).ravel()
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() < len(counts) + 5 * (2 * len(counts)) ** 0.5


def test_it_never_changes():
    """People resume training by it. These are no reference's values, but those of the release that brought it."""
    assert order(0, 10) == [9, 4, 0, 6, 8, 5, 1, 3, 2, 7]
    assert order(7, 10, epoch=3) == [5, 3, 9, 8, 7, 1, 4, 6, 0, 2]
    huge = Permutation(-1, 2**70, 10**15)
    assert [huge(0), huge(1), huge(10**15 - 1)] == [116041600680802, 681289384914782, 851945625448338]
    both_ways = [order(42, length, epoch=1) for length in (1024, 1025, 5000)]
    assert hashlib.sha256(str(both_ways).encode()).hexdigest()[:16] == "b043b873bedb8d7a"


@pytest.mark.parametrize("length", [0, 1, 2, 3, 1023, 1024, 1025, 1056, 1088, 1089, 1090, 4099])
def test_it_has_each_number_once(length):
    assert sorted(order(length, length)) == list(range(length))


@pytest.mark.parametrize(("length", "orders"), [(2, 2), (3, 6), (5, 120)])
def test_every_order_of_a_few_records_is_as_likely(length, orders):
    by_seed = Counter(tuple(order(seed, length)) for seed in range(3000))
    by_epoch = Counter(tuple(order(0, length, epoch)) for epoch in range(3000))
    assert len(by_seed) == len(by_epoch) == orders
    assert is_even([*by_seed.values()]) and is_even([*by_epoch.values()])


@pytest.mark.parametrize("apart", [1, 33])
def test_neighbours_on_the_smallest_grid_land_anywhere(apart):
    pairs = np.array([[each(0), each(apart)] for each in (Permutation(seed, 0, 1025) for seed in range(10_000))])
    assert is_even(np.bincount(pairs[:, 0], minlength=1025))
    assert is_even(np.bincount((pairs[:, 1] - pairs[:, 0]) % 1025, minlength=1025)[1:])


@pytest.mark.parametrize("ranks", [1, 8])
def test_each_stretch_of_a_ranks_share_comes_from_all_over(ranks):
    length = 10**10
    share = np.array(list(map(Permutation(1, 0, length), range(0, 10_000 * ranks, ranks))))
    for parts in (share * 16 // length, share % 16):
        assert is_even(np.bincount(parts[:-1] * 16 + parts[1:], minlength=256))
