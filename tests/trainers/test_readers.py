"""The export formats and recipes, read by the trainers' own code. Only their readers run, on a CPU."""

import os
import re
import shlex
import sys
from importlib.util import find_spec, module_from_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import tokcore
from tests.datasets import plain
from tests.exporting import advice_of, make
from tests.manual import BLOCK, PAGES
from tests.support import GPT2, ROOT, ids_in, sentences

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIDGE_DEFAULTS = {"label_key": "output", "truncation_field": "input", "prompt_template": "{input} {output}"}
CLOUD_CLIENTS = "cached_path cached_path.schemes"  # OLMo-core's way to files, which brings every cloud's client.


@pytest.fixture
def isolate(monkeypatch):
    """Skips the __init__ of the packages that are `bare`, and replaces the modules that are `absent` by mocks."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "readers"))

    def isolate(bare="", absent=""):
        for name in bare.split():
            monkeypatch.setitem(sys.modules, name, module_from_spec(find_spec(name)))
        for name in absent.split():
            monkeypatch.setitem(sys.modules, name, MagicMock(name=name))

    return isolate


@pytest.fixture
def chats(cli):
    """What a causal model is to learn from each conversation: its inputs, and the label for each of them."""
    source = ("--input", ROOT / "configs/sample/chats.jsonl", "--chat-field", "messages")
    cli("run", *source, "--tokenizer", CHAT_MODEL, "--output", "out/chats")
    return sorted((each["input_ids"][:-1], each["labels"][1:]) for each in plain(tokcore.open_dataset("out/chats")))


def recipe_with(word):
    [code] = [code for _, _, code in BLOCK.findall(PAGES["training.md"].read_text()) if word in code]
    return code


def test_megatron_bridge_trains_on_the_answers(cli, chats, isolate):
    isolate(
        bare="megatron.core megatron.bridge megatron.bridge.data megatron.bridge.data.datasets",
        absent="megatron.bridge.data.datasets.utils megatron.bridge.data.sft_processing"
        " megatron.bridge.data.token_utils megatron.bridge.training.tokenizers.tokenizer"
        " megatron.bridge.utils.safe_pickle",
    )
    from megatron.bridge.data.packing.config import PackedSequenceSpecs
    from megatron.bridge.data.packing.parquet import GPTSFTPackedParquetDataset

    options = ("--format", "megatron-bridge", "--pack", 160, "--shard-tokens", 320)
    scope = {"config": SimpleNamespace(), "GPTSFTDatasetConfig": dict, "PackedSequenceSpecs": PackedSequenceSpecs}
    exec(advice_of(cli, "out/chats", "--output", "my [out]", *options)["Bridge"], scope)
    specs = scope["config"].dataset["offline_packing_specs"]
    rows = GPTSFTPackedParquetDataset(
        specs.packed_train_data_path,
        SimpleNamespace(eos_id=2),
        max_seq_length=specs.packed_sequence_size,
        **BRIDGE_DEFAULTS,
    )
    batch, found = rows.collate_fn([rows[index] for index in range(len(rows))]), []
    labels = torch.where(batch["loss_mask"] == 1, batch["labels"], -100)
    for row, (edges, length) in enumerate(zip(batch["cu_seqlens_q"].tolist(), batch["token_count"], strict=True)):
        spans = [slice(start, end) for start, end in pairwise(edges) if start < end <= length]
        found += [(batch["tokens"][row, span].tolist(), labels[row, span].tolist()) for span in spans]
    assert sorted(found) == chats and len(rows) < len(chats)


def olmo_dataset(cli, source, **changes):
    scope = {}
    exec(advice_of(cli, source, "--output", "olmo", "--format", "olmo", "--shard-tokens", 300)["OLMo-core"], scope)
    dataset = scope["dataset"].replace(**changes).build()
    dataset.prepare()
    return [dataset[index] for index in range(len(dataset))]


def test_olmo_core_trains_on_the_answers_of_whole_conversations(cli, chats, isolate, monkeypatch):
    isolate(absent=CLOUD_CLIENTS)
    sys.modules["cached_path"].cached_path = lambda path, **_: Path(path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    from olmo_core.data.utils import get_labels

    found = []
    for instance in olmo_dataset(cli, "out/chats"):
        labels = get_labels({name: instance[name][None] for name in ("input_ids", "label_mask")})[0].tolist()
        found.append((instance["input_ids"].tolist(), labels))
    assert len(found) == len(chats) and any(inputs.count(2) > 2 for inputs, _ in chats)  # 2 is the EOS.
    for (inputs, labels), (given, learnt) in zip(chats, sorted(found), strict=True):
        assert given[: len(inputs)] == inputs and learnt == labels + [-100] * (len(learnt) - len(labels))


def test_olmo_core_reads_plain_documents_with_the_dtype_that_it_assumes(cli, isolate):
    isolate(absent=CLOUD_CLIENTS)
    make(cli, "a", sentences(60), "--tokenizer", GPT2, "--eos")
    instances = olmo_dataset(cli, "a", sequence_length=1, dtype=None)
    assert [each["input_ids"].item() for each in instances] == [each for ids in ids_in("a") for each in ids]


def test_maxtext_reads_every_document_by_the_manuals_flags(cli, isolate):
    isolate(bare="maxtext maxtext.input_pipeline")
    from maxtext.input_pipeline._mmap_datasource import create_mmap_npy_source

    make(cli, "a", sentences(60), "--tokenizer", GPT2, "--eos")
    cli("export", "a", "--output", "out/megatron", "--shard-tokens", 300)
    flags = dict(word.split("=") for word in shlex.split(recipe_with("maxtext")) if re.match(r"\w+=", word))
    assert flags["grain_file_type"] == "mmap_npy"
    samples = list(create_mmap_npy_source(flags["grain_train_files"], int(flags["mmap_eod_id"]), 1, False))
    # With a length of 1, each sample is a token and the next. It shuffles the documents, and then the samples.
    within = sorted(tuple(each["text"].tolist()) for each in samples if each["text"][0] != 50256)
    assert within == sorted(pair for ids in ids_in("a") for pair in pairwise(ids))


def test_torchtitan_trains_on_the_answers_by_the_manuals_recipe(chats, isolate):
    isolate(
        bare="torchtitan torchtitan.components",
        absent="torchtitan.config.parallelism torchtitan.components.loss torchtitan.models.deepseek_v3.mtp",
    )
    sys.modules["torchtitan.components.loss"].IGNORE_INDEX = -100
    sys.modules["torchtitan.models.deepseek_v3.mtp"].get_mtp_token_counts = lambda **_: ([0], [0])
    scope = {"tokcore": tokcore, "config": SimpleNamespace()}
    exec(recipe_with("torchtitan"), scope)
    scope["config"].dataloader.repeat = False
    sizes = {"max_context_length": 256, "num_tokens_per_microbatch": 256}
    found = []
    for batch in scope["config"].dataloader.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes):
        inputs, labels, positions = (each[~batch.padding_mask] for each in (batch.input, batch.labels, batch.positions))
        edges = [*np.flatnonzero(positions == 0), len(inputs)]
        found += [(inputs[start:end].tolist(), labels[start:end].tolist()) for start, end in pairwise(edges)]
    assert sorted(found) == chats
