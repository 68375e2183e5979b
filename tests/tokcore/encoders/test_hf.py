import json
import pickle

import pyarrow as pa
import pytest
import tokenizers

from tests.support import BERT, GPT2, model, reference, vectors, write
from tokcore import TokcoreError, load_tokenizer
from tokcore.core.ragged import Ragged
from tokcore.encoders.hf_accelerators import Accelerator
from tokcore.encoders.hf_json import BYTE_CHARS, DIGITS, LLAMA3, WHITESPACE_SPLIT, metaspace, splitter_for
from tokcore.encoders.spelling import spellings

T5, ROBERTA, XLMR = "google-t5/t5-small", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def alone(name, folder):
    """Without its configuration, SmolLM2's file keeps the step that splits digits."""
    return write(folder / "tokenizer.json", (model(name) / "tokenizer.json").read_bytes())


@pytest.mark.parametrize(
    ("file", "name", "options"),
    [
        ("gpt2/gpt2.jsonl", GPT2, {}),
        ("gpt2/gpt2_prefix_space.jsonl", GPT2, {"add_prefix_space": True}),
        ("bert/bert_uncased.jsonl", BERT, {}),
        ("bert/bert_uncased_max16.jsonl", BERT, {"max_length": 16}),
    ],
)
def test_vectors(file, name, options):
    encoder, cases = load_tokenizer(model(name), parse_special_tokens=True, **options), vectors(file)
    assert [encoder.encode(case["text"]) for case in cases] == [case["ids"] for case in cases]
    # A batch this large goes to the accelerator, if there is one.
    assert encoder.encode_batch([case["text"] for case in cases] * 8).to_pylist() == [case["ids"] for case in cases] * 8
    assert [encoder.decode(case["ids"]) for case in cases] == [case["decoded"] for case in cases]


@pytest.mark.parametrize("name", [GPT2, ROBERTA])
def test_byte_level_bpe_is_accelerated(name):
    assert isinstance(load_tokenizer(model(name)).engine._fastest.engine, Accelerator)


@pytest.mark.parametrize(("name", "space"), [(GPT2, True), (SMOL, False)])
def test_the_slow_path_of_fastokens_is_used_only_in_place_of_old_tokenizers(tmp_path, name, space):
    engine = load_tokenizer(alone(name, tmp_path), add_prefix_space=space).engine
    assert isinstance(engine._fastest.engine, Accelerator) == tokenizers.__version__.startswith("0.")


def test_new_digits_get_the_same_ids_in_a_large_batch(tmp_path):
    text = "a\U0001246f's  \U0001247b"
    assert load_tokenizer(alone(SMOL, tmp_path)).encode_batch([text] * 4000)[0].as_py() == reference(SMOL)(text).ids


def test_a_prefix_space_is_refused_where_it_would_go_inside_the_text(tmp_path):
    with pytest.raises(TokcoreError, match="inside the text"):
        load_tokenizer(alone(SMOL, tmp_path), add_prefix_space=True)


def test_an_accelerator_that_differs_on_the_probe_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(Accelerator, "encode_bare", lambda self, texts: Ragged.from_lists([[1]] * len(texts)))
    path = write(tmp_path / "own.json", (model(GPT2) / "tokenizer.json").read_text() + "  ")
    assert load_tokenizer(path).encode_batch(["Hello world"] * 9000).to_pylist() == [[15496, 995]] * 9000


@pytest.mark.parametrize("name", ["gpt2", GPT2, f"{GPT2}@main"])
def test_hub_names(name):
    encoder = load_tokenizer(name, eos=True)
    assert (encoder.encode("Hello world"), encoder.vocab_size) == ([15496, 995, 50256], 50257)


def test_a_cached_model_loads_offline(monkeypatch):
    load_tokenizer(GPT2)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load_tokenizer(GPT2, eos=True).encode("Hello world") == [15496, 995, 50256]
    with pytest.raises(TokcoreError, match="nobody/nothing"):
        load_tokenizer("nobody/nothing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "token", "number"),
    [(GPT2, "<|endoftext|>", 50256), (BERT, "[SEP]", 102), (T5, "</s>", 1), (XLMR, "</s>", 2)],
)
def test_text_that_spells_a_special_token_is_text_unless_parsing_is_on(name, token, number):
    text = f"before {token} after"
    plain = load_tokenizer(model(name), no_special_tokens=True)
    assert number not in plain.encode(text)
    assert number not in plain.encode_batch([text] * 3000)[0].as_py()
    assert token in plain.decode([number])
    assert load_tokenizer(model(name), parse_special_tokens=True).encode(text) == reference(name, True)(text).ids


@pytest.mark.parametrize("name", [T5, ROBERTA])
def test_eos_is_not_doubled_and_the_bos_stays(name):
    assert load_tokenizer(model(name), eos=True).encode("A stone") == reference(name)("A stone").ids


def test_eos_survives_truncation_and_is_not_added_after_one_that_the_text_spells():
    assert load_tokenizer(model(GPT2), eos=True, max_length=2).encode("Hello world") == [15496, 50256]
    parsing = load_tokenizer(model(GPT2), eos=True, parse_special_tokens=True)
    assert parsing.encode_batch(["", "Hello<|endoftext|>"]).to_pylist() == [[50256], [15496, 50256]]


DNA = {"[CLS]": 0, "[SEP]": 1, "A": 2, "C": 3, "G": 4, "T": 5, "AC": 6}


@pytest.mark.parametrize(
    "pieces",
    [
        {"type": "BPE", "vocab": DNA, "merges": [["A", "C"]]},
        {"type": "WordLevel", "vocab": DNA, "unk_token": "[CLS]"},
        {"type": "WordLevel", "vocab": DNA, "unk_token": "[UNK]"},
    ],
    ids=["drops other text", "a marker is the unknown token", "refuses other text"],
)
def test_markers_keep_their_places_with_a_vocabulary_that_has_no_english(tmp_path, pieces):
    markers = {"type": "BertProcessing", "cls": ["[CLS]", 0], "sep": ["[SEP]", 1]}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": WHITESPACE_SPLIT, "post_processor": markers}
    encoder = load_tokenizer(write(tmp_path / "tokenizer.json", json.dumps(definition | {"model": pieces})))
    assert encoder.encode("AC G") == [0, 6, 4, 1]
    pair = encoder.frame(pa.array(["AC G"]), pa.array(["T"])).columns
    assert pair["input_ids"].values.tolist() == [0, 6, 4, 1, 5, 1]
    assert pair["token_type_ids"].values.tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="tokenizers 1.0 refuses such a file")
def test_a_byte_level_step_counts_inside_a_nested_sequence(tmp_path):
    steps = {"type": "Sequence", "pretokenizers": [DIGITS, splitter_for(LLAMA3)]}
    pieces = {"type": "BPE", "vocab": {char: byte for byte, char in BYTE_CHARS.items()}, "merges": []}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": steps, "model": pieces}
    encoder = load_tokenizer(write(tmp_path / "tokenizer.json", json.dumps(definition)))
    assert spellings(encoder.engine) == [bytes([byte]) for byte in range(256)]
    assert encoder.encode_batch(["é 12"] * 9000)[0].as_py() == list("é 12".encode())


@pytest.mark.skipif(tokenizers.__version__.startswith("0."), reason="tokenizers 0.2x takes these files")
@pytest.mark.parametrize("steps", [[WHITESPACE_SPLIT, metaspace("never")], [DIGITS, splitter_for(LLAMA3)]])
def test_a_whole_file_that_needs_the_older_library_is_not_called_damaged(tmp_path, steps):
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    definition["model"] = {"type": "BPE", "vocab": DNA, "merges": []}
    with pytest.raises(TokcoreError, match="pip install 'tokenizers<1'"):
        load_tokenizer(write(tmp_path / "tokenizer.json", json.dumps(definition)))


def test_stored_truncation_and_padding_are_off():
    encoder = load_tokenizer(model("sentence-transformers/all-MiniLM-L6-v2"))
    assert [len(encoder.encode("word " * count)) for count in (1, 500)] == [3, 502]


def test_dropout_is_off(tmp_path):
    definition = json.loads((model(GPT2) / "tokenizer.json").read_text())
    definition["model"]["dropout"] = 0.9
    assert load_tokenizer(write(tmp_path / "t.json", json.dumps(definition))).encode("Hello world") == [15496, 995]


@pytest.mark.parametrize(
    ("name", "options", "cure"),
    [
        (BERT, {"eos": True}, "--eos-token"),
        (GPT2, {"pad": True, "max_length": 8}, "--pad-token"),
        (GPT2, {"eos_token": "<nothing>"}, "not a token"),
        (BERT, {"max_length": 2}, "at least 3"),
        (BERT, {"add_prefix_space": True}, "byte-level"),
        (BERT, {"max_lenght": 3}, "max_length"),
    ],
)
def test_options_that_cannot_work_are_refused(name, options, cure):
    with pytest.raises(TokcoreError, match=cure):
        load_tokenizer(model(name), **options)


@pytest.mark.parametrize("content", ['{"model": {"vocab": {"a', "[]", "{}", '{"model": {}}', ""])
def test_a_broken_file_is_named(tmp_path, content):
    with pytest.raises(TokcoreError, match=r"tokenizer\.json"):
        load_tokenizer(write(tmp_path / "tokenizer.json", content))


@pytest.mark.parametrize("ids", [[-1], [50257], [2**40], [1.5]])
def test_decode_checks_its_ids(ids):
    with pytest.raises(ValueError, match="50256"):
        load_tokenizer(model(GPT2)).decode(ids)


def test_batches_of_every_kind_and_pickling():
    encoder = pickle.loads(pickle.dumps(load_tokenizer()))
    for batch in (["é", ""], pa.array(["x", "é", ""])[1:], pa.chunked_array([["é"], [""]], pa.large_string())):
        assert encoder.encode_batch(batch).to_pylist() == [[196, 170], []]
    assert encoder.encode_batch([]).to_pylist() == []
