"""Slices and shuffles, and single records of every kind of dataset."""

import gc
import os
import pickle
import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokcore
from tests.datasets import KINDS, plain, write_dataset
from tokcore.dataset import open_shards
from tokcore.shards import reader

COUNT = 60


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A record's one id is its number."""
    records = [{"input_ids": [number]} for number in range(COUNT)]
    return tokcore.open_dataset(write_dataset(tmp_path_factory.mktemp("numbers"), records, shards=4))


def numbers(records):
    return [int(record["input_ids"][0]) for record in records]


bounds = st.none() | st.integers(-70, 70)
slices = st.builds(slice, bounds, bounds, st.none() | st.integers(-5, 5).filter(bool))


@given(st.lists(slices | st.integers(0, 9), max_size=4))
def test_views_compose_as_lists_do(data, changes):
    view, expected = data, list(range(COUNT))
    for change in changes:
        if isinstance(change, slice):
            view, expected = view[change], expected[change]
        else:  # The order goes by the length alone.
            view, expected = view.shuffled(change), [expected[i] for i in numbers(data[: len(view)].shuffled(change))]
    assert numbers(view) == numbers(pickle.loads(pickle.dumps(view))) == expected
    assert numbers(view[-i] for i in range(1, len(view) + 1)) == expected[::-1]
    assert numbers(view.__getitems__(range(0, len(view), 2))) == expected[::2]
    assert numbers(chain(*(view.for_rank(rank, 3) for rank in range(3)))) == expected
    for drop_last in (False, True):
        batches = [np.concatenate(batch["input_ids"]).tolist() for batch in view.batches(7, drop_last=drop_last)]
        assert batches == [expected[i : i + 7] for i in range(0, len(expected) - 6 * drop_last, 7)]
    for beyond in (len(view), -len(view) - 1):
        with pytest.raises(IndexError, match="out of range: there are"):
            view[beyond]


def test_an_epoch_resumes_on_another_number_of_ranks(data):
    seen = []
    for world_size, steps in ((4, 3), (7, 2), (2, 17)):
        shares = [data.shuffled(5, np.int64(2))[len(seen) + rank :: world_size] for rank in range(world_size)]
        seen += numbers(share[step] for step in range(steps) for share in shares)
    assert seen == numbers(data.shuffled(5, 2)) != numbers(data.shuffled(5, 3))
    assert sorted(seen) == list(range(COUNT))
    assert len(pickle.dumps(shares[0])) < 600


def test_a_seed_is_a_whole_number(data):
    for seed in (None, 1.5, "1"):
        with pytest.raises(TypeError):
            data.shuffled(seed)


@pytest.mark.parametrize("kind", KINDS)
def test_single_records_and_batches_are_those_that_were_written(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("tokcore.shards.files._ROW_GROUP_BYTES", 300)
    stored, expected, how = KINDS[kind](random.Random(0), 40)
    data = tokcore.open_dataset(write_dataset(tmp_path, stored, shards=2, **how))
    assert plain(data) == expected
    [in_bulk], [one_by_one] = data.batches(40), data[::-1].batches(40)
    assert list(in_bulk) == list(one_by_one) == list(data[0])
    for name, column in in_bulk.items():
        assert type(column) is type(one_by_one[name])
        for one, other, record in zip(column, one_by_one[name][::-1], data, strict=True):
            for each in (other, record[name]):
                assert type(one) is type(each) and np.array_equal(one, each)
                assert not isinstance(one, np.ndarray) or (one.dtype == each.dtype and not each.flags.writeable)


def test_positions_count_on_through_long_documents_and_padding(tmp_path):
    lengths = [255, 256, 40_000, 1]
    mask = [1] * sum(lengths) + [0] * 90_000
    row = {"input_ids": mask, "attention_mask": mask, "_trained": mask, "seq_lengths": lengths, "_length": sum(lengths)}
    [record] = tokcore.open_dataset(write_dataset(tmp_path, [row], packed=True))
    assert record["position_ids"].tolist() == [place for length in (*lengths, 90_000) for place in range(length)]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_many_shards_take_bounded_memory_and_no_descriptors(tmp_path, monkeypatch):
    def maps():
        with open("/proc/self/maps") as file:
            return file.read().count(str(tmp_path))

    monkeypatch.setattr(open_shards.OPEN, "limit", 5 << 16)
    monkeypatch.setattr(reader.DECODED, "limit", 50_000)
    stored, expected, how = KINDS["packed with labels"](random.Random(0), 60)
    write_dataset(tmp_path, stored, shards=30, **how)
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    copies = [tokcore.open_dataset(tmp_path) for _ in range(3)]
    assert all(plain(each[::2]) + plain(each[1::2]) == expected[::2] + expected[1::2] for each in copies)
    assert 0 < maps() <= 3 * 5
    assert 0 < sum(len(each._shards._access.groups) for each in copies) <= 50_000 // 4096
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    del copies
    assert maps() == 0


def test_a_damaged_sidecar_is_named(tmp_path):
    stored, _, how = KINDS["padded"](random.Random(0), 5)
    [sidecar] = write_dataset(tmp_path, stored, **how).glob("_tokcore/sidecars/*/*")
    whole = sidecar.read_bytes()
    for content in (bytes(200) + whole[200:], whole[:-30] + bytes(30)):
        sidecar.write_bytes(content)
        with pytest.raises(tokcore.TokcoreError, match=r"is damaged\. Check"):
            tokcore.open_dataset(tmp_path)[0]
