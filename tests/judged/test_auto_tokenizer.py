"""A model's folder gives the ids of transformers' AutoTokenizer, or is refused with the reason."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.model_folders import TEXTS, byte_bpe, configure, observed, pieces, token, word_end_bpe, word_pieces
from tests.support import model, write
from tokcore import TokcoreError, load_tokenizer
from tokcore.chat.settings import chat_settings
from tokcore.encoders.model_config.classes import CLASSES, model_types

transformers = pytest.importorskip("transformers")

FAIRSEQ = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
AS_LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
LLAMA = pieces("tokenizer.model", "bpe", user_defined_symbols="<user>", **AS_LLAMA)
UNIGRAM = partial(pieces, model_type="unigram", normalization_rule_name="nmt_nfkc")
T5 = UNIGRAM("spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
ALBERT = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": "[CLS],[SEP],[MASK]"}
# Each class, with the kind of vocabulary that it is for.
VOCABULARIES = {
    **dict.fromkeys(("GPT2", "CodeGen", "GPTNeoX", "Qwen2", "Qwen3_5", "Cohere"), byte_bpe),
    **dict.fromkeys(("Roberta", "Bart", "LED", "Longformer", "Mvp"), partial(byte_bpe, markers=FAIRSEQ)),
    "Deberta": partial(byte_bpe, markers=("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")),
    "Whisper": partial(byte_bpe, markers=("<|startoftranscript|>", "<|notimestamps|>")),
    **dict.fromkeys(("CLIP", "OpenAIGPT"), word_end_bpe),
    **dict.fromkeys(("Bert", "DistilBert", "Electra", "LayoutLM", "Lxmert", "MobileBert", "SqueezeBert"), word_pieces),
    **dict.fromkeys(("ConvBert", "DPRContextEncoder", "DPRQuestionEncoder"), word_pieces),
    "MPNet": partial(word_pieces, markers=FAIRSEQ),
    **dict.fromkeys(("Llama", "Phi3", "CodeLlama", "Gemma", "PreTrained"), LLAMA),
    "Reformer": pieces("spiece.model", "bpe"),
    "Nllb": pieces("sentencepiece.bpe.model", "bpe"),
    "T5": T5,
    **dict.fromkeys(("XLMRoberta", "Camembert", "MBart", "MBart50"), UNIGRAM("sentencepiece.bpe.model")),
    "Albert": UNIGRAM("spiece.model", **ALBERT),
    "DebertaV2": UNIGRAM("spm.model", **ALBERT),
    "XLNet": UNIGRAM("spiece.model", control_symbols="<cls>,<sep>,<pad>,<mask>"),
}
ONLY_AS_JSON = {"Nllb", "Camembert", "MBart", "MBart50", "Qwen3_5"}
MAIN_CLASSES = ("GPT2", "Qwen2", "Roberta", "Bert", "Llama", "PreTrained", "T5", "XLMRoberta")
ALIASES = {name for name, kind in CLASSES.items() if any(kind is CLASSES[main] for main in MAIN_CLASSES)}


def stated(**settings):
    return {"tokenizer_config": settings}


def listed(*tokens):
    return stated(added_tokens_decoder={str(number): each for number, each in enumerate(tokens, 9000)})


SWITCHES = {
    "nothing": {},
    "a prefix space": stated(add_prefix_space=True, legacy=True, do_lower_case=True, keep_accents=True),
    "no prefix space": stated(add_prefix_space=False, do_lower_case=False, split_by_punct=True),
    "both markers": stated(add_bos_token=True, add_eos_token=True, legacy=False, legacy_behaviour=True),
    "added tokens": listed(token("<url>"), token("zebra", normalized=True), token("<|end|>", special=True)),
}
SETTINGS = {
    "no BOS": stated(add_bos_token=False),
    "a BOS that is null": stated(add_bos_token=True, bos_token=None),
    "accents": stated(strip_accents=False, tokenize_chinese_chars=False, do_basic_tokenize=False, never_split=["fox"]),
    "switches of tokens": listed(
        token("<url>", lstrip=True, rstrip=True), token("zebra", single_word=True), token("red", normalized=True)
    ),
    "a new EOS and pad": stated(eos_token="<|end|>", pad_token={"__type": "AddedToken", **token("<new>", lstrip=True)}),
    "a word for a pad": stated(pad_token="a"),
    "additional tokens": stated(additional_special_tokens=["<new>", "<extra>"], extra_ids=3),
    "extra tokens": stated(extra_special_tokens=["<extra>"], image_token="<image>"),
    "tokens with names": stated(extra_special_tokens={"picture": "<image>"}, additional_special_tokens=["<new>"]),
    "the older map": {
        "special_tokens_map": {"eos_token": token("<|end|>", rstrip=True), "additional_special_tokens": ["<new>"]}
    },
    "a map that the list overrules": listed(token("<url>")) | {"special_tokens_map": {"eos_token": "<|end|>"}},
    "stale ids": {"config": {"eos_token_id": 20, "pad_token_id": 21}, "generation_config": {"eos_token_id": 22}},
}


@pytest.fixture(autouse=True)
def quiet_judge(monkeypatch):
    """sentencepiece's own protobuf classes need a newer protobuf than Beam allows. transformers has a copy."""
    from transformers.utils import sentencepiece_model_pb2_new

    converters = import_module("transformers.convert_slow_tokenizer")
    monkeypatch.setattr(converters, "import_protobuf", lambda *_: sentencepiece_model_pb2_new)
    transformers.logging.set_verbosity_error()


def expected(folder):
    judge = transformers.AutoTokenizer.from_pretrained(folder)
    pair = judge("the red", "fox", return_token_type_ids=True)
    return {
        "ids": judge(TEXTS).input_ids,
        "unparsed": judge(TEXTS, split_special_tokens=True).input_ids,
        "pair": [pair.input_ids, pair.token_type_ids],
        "eos": judge.eos_token_id,
        "pad": judge.pad_token_id,
    }, judge


def assert_same(folder):
    (theirs, judge), ours = expected(folder), observed(folder)
    if type(judge.backend_tokenizer.model).__name__ == "Unigram":  # There tokenizers finds `</s>` all the same.
        ours["unparsed"], theirs["unparsed"] = ours["unparsed"][:-2], theirs["unparsed"][:-2]
    for role in ("eos", "pad"):  # Where transformers has none, a special token that config.json names may serve.
        if theirs[role] is None and ours[role] in judge.added_tokens_decoder:
            theirs[role] = ours[role]
    assert ours == theirs
    assert chat_settings(folder).special_tokens == judge.special_tokens_map


def built(folder, name, as_json):
    folder.mkdir()
    VOCABULARIES[name](folder)
    if as_json:
        write(folder / "tokenizer.json", saved_by({"Qwen3_5": "Qwen2"}.get(name, name)))
    languages = {"extra_special_tokens": ["eng_Latn"]} if name == "Nllb" else {}
    return configure(folder, stated(tokenizer_class=f"{name}Tokenizer" + "Fast" * (name == "PreTrained"), **languages))


@cache
def saved_by(name):
    with TemporaryDirectory() as parent:
        folder = built(Path(parent, "model"), name, as_json=False)
        return transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()


CASES = [
    (name, as_json, title)
    for name in VOCABULARIES
    for as_json in (False, True)
    for title in (SWITCHES | SETTINGS if name in MAIN_CLASSES else ["nothing"] if name in ALIASES else SWITCHES)
    if (as_json or name not in ONLY_AS_JSON) and (name, title) != ("XLMRoberta", "a BOS that is null")  # A crash there.
]


@pytest.mark.parametrize(("name", "as_json", "title"), CASES)
def test_each_setting_with_each_class(tmp_path, name, as_json, title):
    assert_same(configure(built(tmp_path / "model", name, as_json), (SWITCHES | SETTINGS)[title]))


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("name", MAIN_CLASSES)
def test_added_tokens_json(tmp_path, name, as_json):
    folder = built(tmp_path / "model", name, as_json)
    size = len(transformers.AutoTokenizer.from_pretrained(folder))
    assert_same(configure(folder, stated(eos_token="<|end|>") | {"added_tokens": {"<url>": size, "<|end|>": size + 1}}))


def test_every_class_is_tested():
    assert VOCABULARIES.keys() == CLASSES.keys()


@pytest.mark.parametrize(
    ("saver", "name"),
    [
        ("GPT2", "Qwen2"),
        ("Qwen2", "GPT2"),
        ("Roberta", "GPT2"),
        ("GPT2", "Roberta"),
        ("GPT2", "Llama"),
        ("Gemma", "Llama"),
    ],
)
def test_a_tokenizer_json_that_another_class_saved(tmp_path, saver, name):
    assert_same(configure(built(tmp_path / "model", saver, True), stated(tokenizer_class=f"{name}Tokenizer")))


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        *(("Llama", kind) for kind in ("llama", "mistral", "mixtral", "phi3", "llava", "gemma2", "unheard-of")),
        *(("GPT2", kind) for kind in ("qwen2", "qwen3", "llama", "opt", "gpt_neox")),
        ("Bert", "distilbert"),
        ("T5", "mt5"),
    ],
)
def test_the_model_type_can_overrule_the_class(tmp_path, name, model_type, as_json):
    folder = built(tmp_path / "model", name, as_json)
    assert_same(configure(folder, {"config": {"model_type": model_type}} | stated(add_bos_token=True)))


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("GPT2", "gptj"), ("Qwen2", "qwen2"), ("Bert", "electra"), ("Llama", "llama"), ("T5", "t5")],
)
def test_a_model_type_alone(tmp_path, name, model_type):
    (built(tmp_path / "model", name, False) / "tokenizer_config.json").unlink()
    assert_same(configure(tmp_path / "model", {"config": {"model_type": model_type}}))


def test_the_table_of_model_types_is_that_of_transformers():
    from transformers.models.auto import tokenization_auto as auto

    as_it_is = (None, "TokenizersBackend", "MistralCommonBackend", "PreTrainedTokenizerFast")
    theirs = {
        kind: "PreTrained" if name in as_it_is else name.removesuffix("Fast").removesuffix("Tokenizer")
        for kind, name in auto.TOKENIZER_MAPPING_NAMES.items()
        if name and kind in transformers.CONFIG_MAPPING  # It has no use for the other types.
    }
    ours, overruled = model_types()
    assert {kind: ours.get(kind) for kind in theirs} == theirs
    assert set(overruled) == set(auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS)


@pytest.mark.parametrize("stripped", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-cased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
        "facebook/bart-large-cnn",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_hub_models(tmp_path, name, stripped):
    left_out = shutil.ignore_patterns("tokenizer.json") if stripped else None
    assert_same(shutil.copytree(model(name), tmp_path / "model", ignore=left_out))


def cured(path, monkeypatch):
    """Runs the code that the refusal gives, from an empty folder, and loads what it writes there."""
    with pytest.raises(TokcoreError) as caught:
        load_tokenizer(path)
    (empty := path.parent / "cured").mkdir()
    monkeypatch.chdir(empty)
    given = {"FILE": str(path), "FOLDER": str(path if path.is_dir() else empty)}
    exec(str(caught.value).split("`")[1], given)
    return load_tokenizer(empty)


def test_the_cure_for_a_class_that_tokcore_lacks(tmp_path, monkeypatch):
    folder = configure(built(tmp_path / "model", "Bert", False), stated(tokenizer_class="FunnelTokenizer"))
    write(folder / "vocab.txt", (folder / "vocab.txt").read_text("utf-8") + "<unk>\n")
    assert cured(folder, monkeypatch).encode(TEXTS[3]) == expected(folder)[0]["ids"][3]


def test_tokenizers_1_gives_the_same_ids(tmp_path):
    """transformers needs the older library, so the newer runs in a process of its own."""
    folders = [
        configure(built(tmp_path / f"{name}-{as_json}-{title}", name, as_json), (SWITCHES | SETTINGS)[title])
        for name, as_json, title in CASES
        if title in ("added tokens", "both markers") and as_json == (name in ONLY_AS_JSON)
    ]
    code = (
        "import json, sys, tokenizers; from tests.model_folders import observed; "
        "assert tokenizers.__version__ >= '1'; print(json.dumps([observed(each) for each in sys.argv[1:]]))"
    )
    older = os.path.dirname(transformers.__path__[0])
    path = os.pathsep.join(each for each in sys.path if each != older)
    command = [sys.executable, "-c", code, *map(str, folders)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    assert dict(zip(folders, json.loads(done.stdout), strict=True)) == {each: observed(each) for each in folders}
