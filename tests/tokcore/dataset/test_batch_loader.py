"""The loader without torch. tests/trainers/test_loader.py has it with workers and models."""

import copy
import json
import pickle
import random
import shutil
from itertools import islice

import numpy as np
import pytest

import tokcore
from tests.datasets import KINDS, write_dataset
from tests.exporting import make, make_of_records
from tests.support import sentences
from tokcore.core.errors import UsageError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each record has its own number as the field `n`."""
    records = [{"input_ids": [number] * (1 + number % 3), "n": number} for number in range(1100)]
    return tokcore.open_dataset(write_dataset(tmp_path_factory.mktemp("numbered"), records, shards=3))


def numbers(batches):
    return [number for batch in batches for number in batch["n"] if number is not None]


def ranks_of(view, world_size, batch_size, **options):
    return [view.loader(batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


@pytest.mark.parametrize("seed", range(40))
def test_stops_at_random_steps_lose_and_repeat_no_record(data, seed):
    rng = random.Random(seed)
    view = data if seed == 0 else data[rng.randrange(9) :: rng.choice([1, 3])][: rng.randrange(70)]
    state, epoch, handed = None, 0, {0: [], 1: []}
    while epoch < 2:
        world_size, batch_size = rng.randint(1, 6), rng.choice([1, 1, 2, 3, 8])
        loaders = ranks_of(view, world_size, batch_size, seed=seed)
        for loader in loaders:
            if state:
                loader.load_state_dict(json.loads(state))
            loader.set_epoch(epoch)
        [total] = set(map(len, loaders))
        stop = rng.randint(0, total + 1)
        batches = [list(islice(loader, stop)) for loader in loaders]
        assert set(map(len, batches)) == {min(stop, total)}
        for step, of_ranks in enumerate(zip(*batches, strict=True)):
            assert all(1 <= len(batch["input_ids"]) <= batch_size for batch in of_ranks)
            if any(batch["n"] == [None] for batch in of_ranks):  # A filler, only where nothing else can be done.
                assert step == total - 1 and (batch_size == 1 or total == 1) and len(numbers(of_ranks)) < world_size
            assert [each["n"] for loader in loaders for each in loader.records_of(step)] == numbers(of_ranks)
            handed[epoch] += numbers(of_ranks)
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(state) < 250
        epoch += stop > total
    assert sorted(handed[0]) == sorted(handed[1]) == [each["n"] for each in view]


def test_the_order_is_that_of_the_shuffled_view_and_another_in_each_epoch(data):
    loader = data[:50].loader(batch_size=4, seed=3)
    for epoch in (0, 1, 1, 0):
        loader.set_epoch(epoch)
        assert numbers(loader) == [each["n"] for each in data[:50].shuffled(3, epoch)]
    assert numbers(data[:50].loader(4, shuffle=False)) == list(range(50))


def test_a_loop_goes_on_where_another_stopped_and_follows_a_new_place(data):
    loader = data[:9].loader(2, shuffle=False)
    first = iter(loader)
    assert (numbers([next(first)]), numbers(islice(loader, 1)), numbers([next(first)])) == ([0, 1], [2, 3], [4, 5])
    for duplicate in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert numbers(duplicate) == [6, 7, 8]
    loader.load_state_dict(loader.state_dict() | {"seen": 3})
    assert numbers(first) == [3, 4, 5, 6, 7, 8]


def test_drop_last_gives_only_full_batches(data):
    batches = [batch for loader in ranks_of(data[:23], 3, 2, drop_last=True) for batch in loader]
    assert len(batches) == 9 and len(set(numbers(batches))) == 18


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_padded_arrays_and_a_filler_has_no_loss(tmp_path, kind):
    stored, shown, how = KINDS[kind](random.Random(1), 5)
    view = tokcore.open_dataset(write_dataset(tmp_path, stored, **how))
    [batch] = view.loader(5, shuffle=False)
    assert batch["input_ids"].dtype == np.int64 and batch["input_ids"].ndim == 2
    for row, record in enumerate(shown):
        length = len(record["input_ids"])
        assert batch["input_ids"][row, :length].tolist() == record["input_ids"]
        if "seq_lengths" not in record:
            assert batch["attention_mask"][row].sum() == sum(record.get("attention_mask", [1] * length))
            assert batch.get("label", [None] * 5)[row] == record.get("label")
        if "labels" in record and "seq_lengths" not in record:
            assert batch["labels"][row].tolist() == [*record["labels"], *[-100] * 12][: batch["labels"].shape[1]]
    if how.get("packed"):  # With a mask or a cache, transformers would let the documents of a row see each other.
        assert set(batch) == {"input_ids", "labels", "position_ids", "use_cache"} and batch["use_cache"] is False
    [filler] = view.loader(5, rank=5, world_size=6)
    assert set(filler) == set(batch) and len(filler["input_ids"]) == 1
    assert np.all(filler.get("labels", -100) == -100) and np.sum(filler.get("attention_mask", 1)) == 1


def test_a_filler_is_refused_if_no_loss_could_ignore_its_label(cli):
    make_of_records(cli, "classes", [{"text": "a", "y": 1}] * 3, "--label-field", "y")
    assert list(tokcore.open_dataset("classes").loader(1, rank=1, world_size=2))[1]["label"].tolist() == [-100]
    scores = tokcore.open_dataset(make_of_records(cli, "scores", [{"text": "a", "y": 0.5}] * 5, "--label-field", "y"))
    with pytest.raises(UsageError, match="larger batch_size, or drop_last"):
        next(iter(scores.loader(1, rank=0, world_size=2)))
    assert [batch["label"].tolist() for batch in scores.loader(2, rank=1, world_size=2)] == [[0.5], [0.5]]


def test_pairs_are_padded_side_by_side_and_text_comes_as_lists(cli):
    records = [{"p": "a" * size, "c": "b" * (4 - size), "r": "c"} for size in (1, 2, 3)]
    sides = ("--prompt-field", "p", "--chosen-field", "c", "--rejected-field", "r")
    pairs = tokcore.open_dataset(make_of_records(cli, "pairs", records, *sides, "--eos-token", "|"))
    [batch], [filler] = pairs.loader(3, shuffle=False), pairs.loader(1, rank=3, world_size=4)
    assert batch["prompt_attention_mask"].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert batch["chosen_attention_mask"].sum(axis=1).tolist() == [4, 3, 2] and set(batch) == set(filler)
    assert filler["chosen_ids"].tolist() == filler["rejected_ids"].tolist()
    texts = tokcore.open_dataset(make(cli, "texts", ["a", "b", "c"], "--tokenizer", "none", "--format", "jsonl"))
    assert [list(each) for each in ranks_of(texts, 2, 1, shuffle=False)] == [
        [{"text": ["a"]}, {"text": ["c"]}],
        [{"text": ["b"]}, {"text": []}],
    ]


def test_a_state_of_other_records_is_refused(cli):
    view = tokcore.open_dataset(make(cli, "a", sentences(40), "--split", "val=0.3"))
    state = view.loader(2, seed=1).state_dict()
    other = tokcore.open_dataset(make(cli, "b", sentences(40, seed=1), "--split", "val=0.3"))
    for loader, message in [
        (other.loader(2, seed=1), "another dataset"),
        (tokcore.open_dataset("a", "val").loader(2, seed=1), "the split 'train'"),
        (view[1:].loader(2, seed=1), "another view"),
        (view.shuffled(0).loader(2, seed=1), "another view"),
        (view.loader(2, seed=2), "seed=1"),
        (view.loader(2, seed=1, shuffle=False), "seed=1"),
    ]:
        with pytest.raises(UsageError, match=message):
            loader.load_state_dict(state)
    for damaged in (None, {}, state | {"seen": -1}, state | {"seen": 41}, state | {"epoch": "1"}):
        with pytest.raises(UsageError, match="state"):
            view.loader(2, seed=1).load_state_dict(damaged)
    moved = tokcore.open_dataset(shutil.copytree("a", "moved"))[:].loader(2, seed=1)
    moved.load_state_dict(state | {"seen": 3})
    assert moved.state_dict() == state | {"seen": 3}


def test_a_state_of_an_earlier_version_says_how_to_open_it(cli):
    loader = tokcore.open_dataset(make(cli, "a", sentences(6))).loader(2)
    next(iter(loader))
    state = loader.state_dict()
    make(cli, "a", sentences(9))
    with pytest.raises(UsageError, match=r"open_dataset\('.*/a', 'train', version=1\)"):
        tokcore.open_dataset("a").loader(2).load_state_dict(state)
    resumed = tokcore.open_dataset("a", version=state["version"]).loader(2)
    resumed.load_state_dict(state)
    cli("versions", "rollback", "a", 1)
    tokcore.open_dataset("a").loader(2).load_state_dict(state)  # Version 3 has the very records of version 1.
    assert [each["input_ids"].tolist() for each in resumed] == [each["input_ids"].tolist() for each in loader] != []


def test_ranks_are_not_guessed_in_a_distributed_job(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for options, message in [
        ({}, "both rank and world_size"),
        ({"world_size": 4}, "both rank and world_size"),
        ({"rank": 4, "world_size": 4}, "count from 0"),
        ({"rank": 0, "world_size": 1, "batch_size": 0}, "at least one"),
        ({"rank": 0, "world_size": 1, "in_order": False}, "no option in_order"),
    ]:
        with pytest.raises(UsageError, match=message):
            data.loader(**{"batch_size": 2} | options)
