"""Pairs, labelled completions, prompts and tags on real trainers. The models are tiny, and random."""

import math
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from transformers import AutoConfig, AutoTokenizer
from trl.trainer.dpo_trainer import DataCollatorForPreference

import tokcore
from tests.chats import PLAIN, SMOL, TOOLS, answer, calls, result, user
from tests.kinds import KTO, PAIR, PAIR_IDS, TEXT, pair, plain, run
from tests.manual import follow
from tests.support import GPT2
from tokcore.core.errors import UsageError

DISTILBERT = "distilbert/distilbert-base-uncased"
SETTINGS = {"output_dir": "runs", "bf16": False, "max_length": None}
SIDES = [("Yes.", "No."), ("It is 4.", "It is 5."), ("\n\nWell ", " well"), ("", "中文 🙂"), ("ing", "s, e\u0301")]
STRINGS = [pair(prompt, *sides) for prompt in ("Say", "Q: 2+2?\nA: ", "Wie spät?\n") for sides in SIDES]
MESSAGES = [pair(turns[:-1], [answer(a)], [answer(b)]) for turns in list(PLAIN.values())[:-1] for a, b in SIDES]
WITH_CALLS = [
    pair([user("Weather?")], [calls("Oslo"), result("Rain"), answer("Wet.")], [answer("Dry.")]) | {"tools": TOOLS},
    pair([user("Hi")], [answer("Hello.", reasoning_content="Greet.")], [calls("Rome")]) | {"tools": TOOLS},
]
QWEN3 = Path(trl.__file__).parent / "chat_templates/qwen3.jinja"


def tiny(name, of=transformers.AutoModelForCausalLM, **settings):
    config = AutoConfig.from_pretrained(name, **settings)
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.update(small | {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32, "dtype": "float32"})
    return of.from_config(config)


@pytest.fixture
def tiny_models(cli):
    """A folder with a model's name hides that model."""
    for name, of in ((SMOL, transformers.AutoModelForCausalLM), (DISTILBERT, transformers.AutoModel)):
        model, tokenizer = tiny(name, of), AutoTokenizer.from_pretrained(name)
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.fixture
def trainers(monkeypatch):
    """Has every trainer stop after one step, and lists those that took it. GRPO's first loss is 0."""
    found, train = [], transformers.Trainer.train

    def noted(self):
        self.args.max_steps, self.args.save_strategy = 1, "no"
        taken = train(self)
        assert taken.global_step == 1 and math.isfinite(taken.training_loss)
        found.append(self)

    monkeypatch.setattr(transformers.Trainer, "train", noted)
    return found


def prepared(records, tokenizer, trainer=trl.DPOTrainer, config=trl.DPOConfig, columns=PAIR_IDS):
    """What an unmodified trainer makes of them."""
    is_reward = trainer is trl.RewardTrainer
    model = tiny(SMOL, transformers.AutoModelForSequenceClassification, num_labels=1) if is_reward else tiny(SMOL)
    others = {} if is_reward else {"ref_model": tiny(SMOL)}
    if isinstance(records, list):
        records = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    made = trainer(model, args=config(**SETTINGS), train_dataset=records, processing_class=tokenizer, **others)
    return made.train_dataset.select_columns(list(columns)).to_list()


def rows(dataset="out"):
    return list(map(plain, tokcore.open_dataset(dataset)))


def as_wholes(records):
    return [{side: each["prompt"] + each[side] for side in ("chosen", "rejected")} for each in records]


@pytest.mark.parametrize(
    ("records", "name", "template"),
    [
        (STRINGS, GPT2, None),
        (as_wholes(STRINGS), GPT2, None),
        (MESSAGES, SMOL, None),
        (as_wholes(MESSAGES), SMOL, None),
        (WITH_CALLS, SMOL, QWEN3),
    ],
    ids=["strings", "whole texts", "messages", "whole conversations", "tools"],
)
def test_pairs_have_the_ids_that_dpo_gives_them_and_their_messages(cli, records, name, template):
    tokenizer, flags = AutoTokenizer.from_pretrained(name), PAIR if "prompt" in records[0] else PAIR[2:]
    if template:
        tokenizer.chat_template = template.read_text()
    run(cli, records, *flags, "--tokenizer", name, *(("--chat-template", template) if template else ()))
    expected = prepared(records, tokenizer)
    assert rows() == expected
    run(cli, records, *flags, *TEXT, output="cleaned")
    assert prepared(tokcore.open_dataset("cleaned").to_hf(cache="cache"), tokenizer) == expected


def test_labelled_completions_have_the_ids_that_kto_gives_them(cli):
    records = [
        {"prompt": each["prompt"], "completion": each["chosen"], "label": n % 2 == 0} for n, each in enumerate(MESSAGES)
    ]
    run(cli, records, *KTO, "--tokenizer", SMOL)
    columns = ("prompt_ids", "completion_ids", "label")
    expected = prepared(records, AutoTokenizer.from_pretrained(SMOL), trl.KTOTrainer, trl.KTOConfig, columns)
    assert sorted(rows(), key=str) == sorted(expected, key=str)  # The trainer shuffles them.


def test_prompts_have_the_ids_that_a_model_goes_on_from(cli):
    run(cli, MESSAGES, *PAIR[:2], "--tokenizer", SMOL)
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = [each["prompt"] for each in MESSAGES]
    expected = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True)
    batch = tokcore.Collator(tiny(SMOL), packed=False)(list(tokcore.open_dataset("out")))
    assert {name: each.tolist() for name, each in batch.items()} == dict(expected)


def test_the_collator_lays_pairs_out_as_trl_does(cli):
    run(cli, MESSAGES, *PAIR, "--tokenizer", SMOL)
    model, data = tiny(SMOL), tokcore.open_dataset("out")
    expected = DataCollatorForPreference(model.config.pad_token_id)(rows())
    loader = torch.utils.data.DataLoader(data, batch_size=len(data), collate_fn=tokcore.Collator(model))
    for batch in (next(iter(loader)), tokcore.Collator(model)(list(data))):
        assert batch.keys() == expected.keys() and all(torch.equal(batch[name], expected[name]) for name in batch)
    with pytest.raises(UsageError, match="taken prompt_ids off"):
        tokcore.Collator(model)([{name: each[name] for name in PAIR_IDS[1:]} for each in data])


def sees_its_prompts(reward):
    texts = reward.processing_class.batch_decode(next(iter(reward.get_train_dataloader()))["input_ids"])
    return all("<|im_start|>user" in each for each in texts)


def test_each_recipe_takes_a_step(cli, monkeypatch, tiny_models, trainers):
    follow("preferences.md", cli, monkeypatch, with_trainers=True)
    assert [type(each).__name__ for each in trainers] == [
        "PreparedDPOTrainer",
        "RewardTrainer",
        "KTOTrainer",
        "GRPOTrainer",
    ]
    assert sees_its_prompts(trainers[1])


def test_a_token_classifier_takes_a_step_from_its_recipe(cli, monkeypatch, tiny_models, trainers):
    follow("finetuning.md", cli, monkeypatch, with_trainers=True)
    assert [type(each.model).__name__ for each in trainers] == ["DistilBertForTokenClassification"]


@pytest.mark.parametrize("flags", [("--tokenizer", SMOL), TEXT])
def test_an_exports_advice_for_pairs_takes_a_step(cli, tiny_models, trainers, flags):
    run(cli, MESSAGES, *PAIR, *flags)
    advice = {line[:13].strip(): line[13:] for line in cli("export", "out", "--output", "again").out.splitlines()}
    for name in ("DPO", "Reward"):
        exec(advice[name], {"model": SMOL})
    assert len(trainers) == 2 and sees_its_prompts(trainers[1])


def test_several_labels_give_the_loss_of_multi_label_classification(cli):
    records = [{"text": "a path", "topics": ["a", "c"]}, {"text": "herons by the weir", "topics": []}]
    run(cli, records, "--label-field", "topics", "--label-names", "a,b,c", "--tokenizer", DISTILBERT)
    model = tiny(DISTILBERT, transformers.AutoModelForSequenceClassification, num_labels=3)
    data = tokcore.open_dataset("out")
    padding = transformers.DataCollatorWithPadding(AutoTokenizer.from_pretrained(DISTILBERT))
    for collator in (tokcore.Collator(model), padding):
        output = model(**next(iter(torch.utils.data.DataLoader(data, batch_size=2, collate_fn=collator))))
        expected = torch.nn.functional.binary_cross_entropy_with_logits(
            output.logits, torch.tensor([[1.0, 0, 1], [0, 0, 0]])
        )
        assert torch.isclose(output.loss, expected)
