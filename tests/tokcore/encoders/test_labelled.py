"""Labelled data from end to end, and FATE's class."""

import csv
import json
import pickle
from collections import Counter

import numpy as np
import pytest

import tokcore
from tests.support import BERT, VECTORS, model, reference, sentences, write
from tokcore import TokcoreError, TokenizerDataset


@pytest.mark.parametrize("path", sorted((VECTORS / "fate").glob("*.json")), ids=lambda path: path.stem)
def test_vectors_of_fate(path):
    expected = json.loads(path.read_text())
    data = TokenizerDataset(tokenizer_name_or_path=model(BERT), **expected["params"])
    data.load(VECTORS / "fate" / expected["csv"])
    data = pickle.loads(pickle.dumps(data))
    assert (data.word_idx.tolist(), data.word_idx.dtype) == (expected["word_idx"], np.int64)
    assert (len(data), data.get_vocab_size()) == (expected["length"], expected["vocab_size"])
    assert data.get_sample_ids() == expected["sample_ids"]
    if expected["labels"] is None:
        assert (data[1].tolist(), data.get_classes()) == (expected["word_idx"][1], [])
    else:
        assert (data.label.tolist(), data.label.dtype) == (expected["labels"], np.float32)
        assert [each.tolist() for each in data[1]] == [expected["word_idx"][1], expected["labels"][1]]
        assert data.get_classes() == expected["classes"]


def loaded(tmp_path, content):
    data = TokenizerDataset(tokenizer_name_or_path=model(BERT))
    data.load(write(tmp_path / "data.csv", content))
    return data


def test_what_fate_crashed_on(tmp_path):
    data = loaded(tmp_path, "id,text,label\n007,NA,pos\n8,null,neg\n9,,pos\n")
    assert data.word_idx.tolist() == [reference(BERT)("NA").ids, reference(BERT)("null").ids, [101, 102, 0]]
    assert (data.get_classes(), data.label.tolist()) == (["neg", "pos"], [[1], [0], [1]])
    assert data.get_sample_ids() == ["007", "8", "9"]


def test_the_whole_file_decides_what_the_labels_are(tmp_path):
    assert loaded(tmp_path, "text,label\n" + "a,10\nb,9\n" * 900 + "c,0.5\n").get_classes() == [0.5, 9, 10]
    assert loaded(tmp_path, "text,label\na,True\n").label.tolist() == [[1]]
    assert loaded(tmp_path, "text,label\na,None\nb,Some\n").get_classes() == ["None", "Some"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,1\nb,\n", r"data\.csv, line 3: .*label"),
        ("text,label\na,1\nb,NA\n", r"data\.csv, line 3: .*label"),
        ("text,label\na,1,2\n", r"data\.csv, line 2"),
        ("text\na\n", r"data\.csv has no column 'label'.*return_label"),
        ("text,label\n", r"data\.csv has no rows"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(TokcoreError, match=message):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "format", "paired", "limit"),
    [
        (BERT, "bin", False, 16),
        (BERT, "parquet", False, 16),
        (BERT, "bin", True, 24),
        (BERT, "parquet", True, 25),
        ("FacebookAI/roberta-base", "bin", True, 25),
    ],
)
def test_labels_masks_and_token_types_through_the_pipeline(cli, name, format, paired, limit):
    labels = ["yes", "no", "no"] * 100
    rows = list(zip([f"{i:03}" for i in range(300)], sentences(300, 1), sentences(300, 2), labels, strict=True))
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text", "second", "verdict"), *rows])
    flags = ["--label-field", "verdict", "--keep-field", "id", "--max-length", limit, "--pad", "--format", format]
    flags += ["--tokenizer", model(name), *["--pair-field", "second"] * paired]
    counts = cli("run", "--input", "a.csv", "--output", "out", *flags, "--json").json["counts"]
    encode, pad = reference(name), 0 if name == BERT else 1
    truncated = unknown = 0
    for record, (number, *texts, label) in zip(tokcore.open_dataset("out"), rows, strict=True):
        expected = encode(*texts[: 1 + paired], max_length=limit)
        size, gap = len(expected.ids), limit - len(expected.ids)
        assert record.pop("input_ids").tolist() == expected.ids + [pad] * gap
        assert record.pop("attention_mask").tolist() == [1] * size + [0] * gap
        assert not paired or record.pop("token_type_ids").tolist() == expected.type_ids + [0] * gap
        assert record == {"id": number, "label": label}
        truncated += len(encode(*texts[: 1 + paired]).ids) > limit
        unknown += expected.ids.count(100 if name == BERT else 3)
    assert (counts["truncated"], counts["unknown"], counts["classes"]) == (truncated, unknown, Counter(labels))
    assert truncated
