"""The manual's recipes on real trainers, on a CPU. Run by `make test-trainers`."""

import math
import re
import subprocess
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, default_data_collator

import tokcore
from tests.manual import PAGES, follow
from tests.support import ROOT, ids_in, manifest_of

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_each_recipe_takes_a_step(cli, monkeypatch, one_step):
    assert follow("training.md", cli, monkeypatch, with_trainers=True).scope["loss"] > 0
    assert one_step == [
        ("SFTTrainer", "LlamaForCausalLM"),
        ("Trainer", "LlamaForCausalLM"),
        ("Trainer", "T5ForConditionalGeneration"),
        ("Trainer", "DistilBertForSequenceClassification"),
    ]


def loss_alone(model, dataset):
    """The mean loss a trained token, with each document given to the model by itself."""
    total = count = 0
    for record in tokcore.open_dataset(dataset):
        ids, labels = (torch.tensor(record[name].tolist())[None] for name in ("input_ids", "labels"))
        trained = int((labels[0, 1:] != -100).sum())
        total, count = total + model(input_ids=ids, labels=labels).loss.item() * trained, count + trained
    return total / count


@pytest.mark.parametrize("padding", [(), ("--no-pad",)])
@pytest.mark.parametrize("trainer", ["transformers", "TRL"])
def test_packed_conversations_give_the_loss_that_they_give_alone(cli, trainer, padding):
    from datasets import load_dataset
    from transformers import TrainingArguments
    from trl import SFTConfig, SFTTrainer

    chats = ROOT / "configs/sample/chats.jsonl"
    cli("run", "--input", chats, "--chat-field", "messages", "--tokenizer", CHAT_MODEL, "--output", "out")
    packing = ("--pack", 128, "--format", "parquet", *padding)
    assert cli("export", "out", "--output", "packed", *packing, "--json").json["rows"] < len(ids_in("out"))
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype="float32")
    with torch.no_grad():
        expected = loss_alone(model, "out")
    how = {"output_dir": "runs", "max_steps": 1, "per_device_train_batch_size": 8, "save_strategy": "no"}
    if trainer == "TRL":
        rows = load_dataset("parquet", data_files="packed/train/*.parquet", split="train", cache_dir="cache")
        config = SFTConfig(**how, max_length=None, bf16=False)
        taken = SFTTrainer(model, config, tokcore.Collator(model), rows).train()
    else:
        taken = Trainer(
            model, TrainingArguments(**how), tokcore.Collator(model), tokcore.open_dataset("packed")
        ).train()
    assert math.isclose(taken.training_loss, expected, rel_tol=1e-5)


def test_a_data_loader_and_the_default_collator_take_any_dataset_with_labels(cli, monkeypatch):
    reader = follow("training.md", cli, monkeypatch, with_trainers=True, until="Shuffling and resuming")
    assert reader.scope["batch"]["input_ids"].shape[1] == 64
    cli("export", "out/tokens", "--output", "causal", "--labels")
    data = tokcore.open_dataset("causal")
    batch = next(iter(torch.utils.data.DataLoader(data, batch_size=len(data), collate_fn=default_data_collator)))
    assert (
        (batch["labels"] != -100).sum() == batch["attention_mask"].sum() == manifest_of("causal")["counts"]["trained"]
    )


@pytest.fixture
def indexed_dataset(monkeypatch):
    """Only the reader is loaded. The rest of megatron.core needs a GPU's libraries and an older torch."""
    for name in ("megatron.core", "megatron.core.datasets"):
        monkeypatch.setitem(sys.modules, name, module_from_spec(find_spec(name)))
    monkeypatch.setitem(sys.modules, "megatron.core.utils", SimpleNamespace(log_single_rank=lambda *_: None))
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    return IndexedDataset


def test_megatron_reads_every_document_by_the_manuals_flags(cli, monkeypatch, indexed_dataset):
    follow("training.md", cli, monkeypatch)
    listing = re.search(r"--train-data-path (\$\(.*\))", PAGES["training.md"].read_text())[1]
    chats = ("--input", "configs/sample/chats.jsonl", "--chat-field", "messages", "--tokenizer", CHAT_MODEL)
    cli("run", *chats, "--output", "out/chats")
    for source in ("out/tokens", "out/chats"):
        cli("export", source, "--output", "out/megatron", "--shard-tokens", 60, "--overwrite")
        words = subprocess.check_output(f"echo {listing}", shell=True, text=True).split()
        assert [int(weight) for weight in words[::2]] == [
            Path(f"{prefix}.bin").stat().st_size for prefix in words[1::2]
        ]
        readers = list(map(indexed_dataset, words[1::2]))  # One that is freed unmaps the arrays that it gave.
        documents = [each.tolist() for reader in readers for each in reader[:]]
        assert len(words) > 2 and documents == ids_in(source)
