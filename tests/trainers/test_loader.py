"""The loader under torch's and torchdata's workers, and in front of a real model."""

import copy
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import AutoModelForCausalLM, LlamaConfig

import tokcore
from tests.datasets import write_dataset
from tests.exporting import make
from tests.support import sentences
from tokcore.core.errors import UsageError

WORKERS = {
    "none": {"num_workers": 0},
    "fork": {"num_workers": 2, "multiprocessing_context": "fork", "prefetch_factor": 3},
    "persistent": {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True},
    "spawn": {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    records = [{"input_ids": [number] * (1 + number % 3), "n": number} for number in range(61)]
    return tokcore.open_dataset(write_dataset(tmp_path_factory.mktemp("numbered"), records, shards=3))


def second_of_two(data, **options):
    return data.loader(batch_size=3, seed=5, rank=1, world_size=2, **options)


def numbers(batches):
    return [batch["n"] for batch in batches]


def epoch_of(data, epoch):
    loader = second_of_two(data)
    loader.set_epoch(epoch)
    return numbers(loader)


@pytest.mark.parametrize("workers", WORKERS)
def test_its_own_workers_count_only_what_was_handed_over(data, workers):
    loader = second_of_two(data, **WORKERS[workers])
    batches = list(islice(loader, 3))
    state = loader.state_dict()
    assert state["seen"] == 18 and batches[0]["input_ids"].dtype == torch.int64
    assert numbers([*batches, *loader]) == epoch_of(data, 0)
    loader.set_epoch(1)
    assert numbers(loader) == epoch_of(data, 1)
    loader.load_state_dict(state)
    assert numbers(loader) == epoch_of(data, 0)[3:]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_data_loader_gives_each_batch_once_and_never_a_wrong_state(data, workers):
    loader = second_of_two(data)
    wrapped = DataLoader(loader, batch_size=None, **WORKERS[workers])
    assert numbers(wrapped) == epoch_of(data, 0) and len(wrapped) == 11
    loader.set_epoch(1)
    state = loader.state_dict()
    assert numbers(islice(wrapped, 4)) == epoch_of(data, 1)[:4]
    if workers == "none":
        assert loader.state_dict()["seen"] == 24
    else:
        with pytest.raises(UsageError, match="cannot tell which batches"):
            loader.state_dict()
    loader.load_state_dict(state | {"seen": 24})
    loader.set_epoch(1)
    assert numbers(wrapped) == epoch_of(data, 1)[4:]
    if workers != "none":
        with pytest.raises(UsageError, match="would skip its beginning"):
            list(wrapped)


def test_a_data_loader_may_not_shuffle_or_share_it_again(data):
    for options in ({"shuffle": True}, {"sampler": [0]}):
        with pytest.raises(ValueError, match="IterableDataset"):
            DataLoader(second_of_two(data), batch_size=None, **options)


@pytest.mark.parametrize("workers", ["none", "fork", "persistent"])
@pytest.mark.parametrize("stop", [0, 3, 10, 11, 12])
def test_torchdata_resumes_it(data, workers, stop):
    def stateful(epoch, state=None):
        wrapped = StatefulDataLoader(second_of_two(data), batch_size=None, **WORKERS[workers])
        if state:
            wrapped.load_state_dict(copy.deepcopy(state))
        wrapped.dataset.set_epoch(epoch)
        return wrapped

    first = stateful(1)
    before = numbers(islice(first, stop))
    if stop > 11:  # The loop has ended, so the job goes on with the next epoch.
        assert numbers(stateful(2, first.state_dict())) == epoch_of(data, 2)
        return
    second = stateful(1, first.state_dict())
    before += numbers(islice(second, min(1, 11 - stop)))
    third = stateful(1, second.state_dict())
    assert before + numbers(third) == epoch_of(data, 1)
    third.dataset.set_epoch(2)
    assert numbers(third) == epoch_of(data, 2)


def test_torchdata_refuses_another_batch_size_for_its_workers(data):
    first, second = (StatefulDataLoader(data.loader(size), batch_size=None, num_workers=2) for size in (2, 3))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(UsageError, match="same workers, batch size and ranks"):
        list(second)


@pytest.mark.parametrize("packing", [("--labels",), ("--pack", 64), ("--labels", "--pack", 64)])
@pytest.mark.parametrize("collates", [False, True])
def test_a_model_takes_the_batches_and_learns_nothing_from_a_filler(cli, packing, collates):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=260, **sizes))
    cli("export", make(cli, "a", sentences(9, most_words=4), "--eos-token", "|"), "--output", "out", *packing)
    view, collator = tokcore.open_dataset("out"), tokcore.Collator(model)
    options = {"collate_fn": collator} if collates else {"num_workers": 0}
    [batch] = view.loader(len(view), shuffle=False, **options)
    assert torch.allclose(model(**batch.to("cpu")).loss, model(**collator(list(view))).loss)
    [filler] = view.loader(1, rank=len(view), world_size=len(view) + 1, **options)
    loss = model(**filler).loss
    loss.backward()
    assert all(each.grad is not None and not each.grad.any() for each in model.parameters())
    assert loss == 0 or not collates
