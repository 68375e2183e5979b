"""The documents of a packed row must give the logits that they give alone. The models are tiny, and random."""

import pickle
from itertools import accumulate, pairwise

import pytest
import torch
import transformers
from datasets import load_dataset
from torch.utils.data import ConcatDataset, DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import tokcore
from tests.exporting import advice_of, make, make_of_records
from tests.support import ROOT, ids_in, sentences

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = {"output_dir": "runs", "max_steps": 1, "per_device_train_batch_size": 3, "learning_rate": 0}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 2, "vocab_size": 49152, "initializer_range": 0.2, "pad_token_id": 0}


def tiny(kind="llama", of=AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    return of.from_config(AutoConfig.for_model(kind, **TINY | settings, name_or_path=CHAT_MODEL)).eval()


@pytest.fixture
def chats(cli):
    given = ("--input", ROOT / "configs/sample/chats.jsonl", "--chat-field", "messages", "--tokenizer", CHAT_MODEL)
    cli("run", *given, "--output", "chats")
    return "chats"


@pytest.fixture
def plain(cli):
    return make(cli, "plain", sentences(40), "--tokenizer", CHAT_MODEL, "--split", "held-out=0.2,all=0.1")


@torch.no_grad()
def largest_leak(model, batch, dataset):
    """The largest difference from the logits of each document alone. The dataset says where the documents are."""
    logits, leaks = model(**batch).logits, []
    assert len(logits) > 1
    for ids, found in zip(batch["input_ids"], logits, strict=True):
        [row] = [
            r for r in tokcore.open_dataset(dataset) if ids[: len(r["input_ids"])].tolist() == list(r["input_ids"])
        ]
        for start, stop in pairwise([0, *accumulate(row["seq_lengths"].tolist())]):
            leaks.append((found[start:stop] - model(ids[None, start:stop]).logits[0]).abs().max().item())
    assert len(leaks) > len(logits)
    return max(leaks)


@pytest.mark.parametrize("padding", [(), ("--no-pad",)])
@pytest.mark.parametrize("way", ["model", "Trainer", "Trainer on Parquet", "TRL"])
def test_packed_conversations_give_the_logits_that_they_give_alone(cli, chats, way, padding):
    cli("export", chats, "--output", "out", "--pack", 160, "--format", "parquet", *padding)
    model, tokenizer, data = tiny(), AutoTokenizer.from_pretrained(CHAT_MODEL), tokcore.open_dataset("out")
    collator = pickle.loads(pickle.dumps(tokcore.Collator(model)))
    if way in ("Trainer on Parquet", "TRL"):
        data = load_dataset("parquet", data_files="out/train/*.parquet", split="train", cache_dir="cache")
    if way == "model":
        loader = DataLoader(data, batch_size=3, collate_fn=collator, num_workers=1)
    elif way == "TRL":
        loader = SFTTrainer(
            model, SFTConfig(**STEP, max_length=None, bf16=False), collator, data
        ).get_train_dataloader()
    else:
        trainer = Trainer(model, TrainingArguments(**STEP), collator, data, processing_class=tokenizer)
        loader = trainer.get_train_dataloader()
    batch = next(iter(loader))
    assert largest_leak(model.eval(), batch.to("cpu"), "out") < 1e-4
    assert largest_leak(model, {"input_ids": batch["input_ids"]}, "out") > 1  # The measure does notice a leak.
    assert (batch["labels"][batch["position_ids"] == 0] == -100).all()


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "mistral", "gemma3_text"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_plain_rows_are_kept_apart_and_learnt_without_their_padding(cli, plain, kind, attention):
    counts = cli("export", plain, "--output", "out", "--pack", 150, "--json").json["counts"]
    model, data = tiny(kind, sliding_window=8, attn_implementation=attention), tokcore.open_dataset("out")
    batch = tokcore.Collator(model)(list(data))
    assert counts["padding"] and largest_leak(model, batch, "out") < 1e-4
    assert (batch["labels"] != -100).sum() == sum((row["seq_lengths"] - 1).sum() for row in data)


def test_flash_attention_gets_the_boundaries_that_transformers_would_give_it():
    documents = [[5, 6, 7], [8, 9], [1], [2, 3, 4, 5]]
    rows = [{"input_ids": a + b, "seq_lengths": [len(a), len(b)]} for a, b in (documents[:2], documents[2:])]
    ours = tokcore.Collator(tiny())(rows)
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for name, theirs in flattening([{"input_ids": each} for each in documents]).items():
        mine, theirs = torch.as_tensor(ours[name]).flatten(), torch.as_tensor(theirs).flatten()
        assert (mine.dtype, mine.tolist()) == (theirs.dtype, theirs.tolist())


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("bloom", {}, "no position_ids"),
        ("qwen3_5_text", {}, "recurrent"),
        ("lfm2", {"full_attn_idxs": [1]}, "convolutional"),
        ("roberta", {"is_decoder": True}, "do not start at 0"),
        ("openai-gpt", {}, "in a trial"),
    ],
)
def test_a_model_that_cannot_be_packed_is_refused_and_takes_unpacked_records(kind, settings, cause):
    model = tiny(kind, **settings).train()
    with pytest.raises(tokcore.TokcoreError, match=cause):
        tokcore.Collator(model)
    assert model.training and all(each.grad is None for each in model.parameters())
    collator = tokcore.Collator(model, packed=False)
    assert model(**collator([{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7]}])).loss > 0
    with pytest.raises(tokcore.TokcoreError, match="are packed"):
        collator([{"input_ids": [3, 4], "seq_lengths": [1, 1]}])


def test_trainer_without_the_collator_keeps_documents_apart_or_is_refused(cli, chats, plain):
    cli("export", chats, "--output", "out", "--pack", 160)
    model, data, tokenizer = tiny(), tokcore.open_dataset("out"), AutoTokenizer.from_pretrained(CHAT_MODEL)
    batch = next(iter(Trainer(model, TrainingArguments(**STEP), train_dataset=data).get_train_dataloader()))
    assert largest_leak(model, batch, "out") < 1e-4
    for collator in (None, transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening()):
        with pytest.raises(tokcore.TokcoreError, match=r"tokcore\.Collator\(model\)"):
            Trainer(model, TrainingArguments(**STEP), collator, data, processing_class=tokenizer).train()
    cli("export", plain, "--output", "unlabelled", "--pack", 64)
    with pytest.raises(tokcore.TokcoreError, match="remove_unused_columns=False"):
        Trainer(model, TrainingArguments(**STEP), tokcore.Collator(model), tokcore.open_dataset("unlabelled")).train()


def test_unpadded_records_of_several_datasets_stack(cli, chats, plain):
    cli("export", plain, "--output", "labelled", "--labels")
    model, both = tiny(), ConcatDataset([tokcore.open_dataset(chats), tokcore.open_dataset("labelled")])
    for collator in (tokcore.Collator(model), tokcore.Collator(packed=False)):
        [batch] = DataLoader(both, batch_size=len(both), collate_fn=collator)
        rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
        for record, (ids, labels, mask) in zip(both, rows, strict=True):
            assert (ids[mask].tolist(), labels[mask].tolist()) == (list(record["input_ids"]), list(record["labels"]))
            assert (labels[~mask] == -100).all()


@pytest.mark.parametrize(
    ("source", "options", "trains"),
    [
        ("chats", (), True),
        ("chats", ("--pack", 160), True),
        ("chats", ("--pack", 160, "--no-pad"), True),
        ("plain", ("--pack", 64), True),
        ("plain", ("--pack", 64, "--labels"), True),
        ("plain", (), False),
    ],
)
def test_every_line_of_printed_advice_runs(cli, request, one_step, source, options, trains):
    advice = advice_of(cli, request.getfixturevalue(source), "--output", "my out", "--format", "parquet", *options)
    assert list(advice) == ["datasets", "PyTorch", *(["Trainer", "TRL"] if trains else [])]
    scopes = {heading: {"model": tiny()} for heading in advice}
    for heading, line in advice.items():
        exec(line, scopes[heading])
    assert len(one_step) == len(advice) - 2
    rows = scopes["datasets"]["rows"]
    assert list(rows["train"]["input_ids"]) == ids_in("my out") and len(rows) == (3 if source == "plain" else 1)


@pytest.mark.parametrize("field", ["--label-field", "--target-field"])
def test_the_advice_for_classes_and_targets_runs(cli, one_step, field):
    classes = [0, 1] if field == "--label-field" else ["no", "yes"]
    records = [{"text": text, "y": classes[number % 2]} for number, text in enumerate(sentences(9))]
    make_of_records(cli, "a", records, field, "y", "--tokenizer", "google-t5/t5-small")
    if field == "--label-field":
        model = tiny(of=transformers.AutoModelForSequenceClassification)
    else:
        model = tiny("t5", transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=0)
    exec(advice_of(cli, "a", "--output", "out")["Trainer"], {"model": model})
    assert len(one_step) == 1


def test_a_copy_that_transformers_saved_is_the_same_tokenizer(cli):
    for number, name in enumerate([CHAT_MODEL, "google-t5/t5-small", "google-bert/bert-base-uncased", "gpt2"]):
        AutoTokenizer.from_pretrained(name).save_pretrained(f"copy{number}")
        sources = [
            make(cli, f"{n}{number}", ["one"], "--tokenizer", t) for n, t in (("a", name), ("b", f"copy{number}"))
        ]
        cli("export", *sources, "--output", f"out{number}")
        assert ids_in(f"out{number}") == ids_in(sources[0]) * 2
