import json

import pandas as pd
import pytest

from tests.tokcore.sources.helpers import read, refusal
from tokcore.core.errors import UsageError
from tokcore.sources.options import ReadOptions

SAVE = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVE)
@pytest.mark.parametrize(
    ("labels", "names", "ids"),
    [
        (["pos", "neg", " pos"], "neg, pos", [1, 0, 1]),
        ([1, 0, 1], "neg,pos", [1, 0, 1]),  # As the Hub stores classes.
        ([4, 1, 3], "1,2,3,4", [3, 0, 2]),  # AG News.
        ([4.0, 1.0, 3.0], (1, 2, 3, 4), [3, 0, 2]),
        ([-1, 1, 0], "-1,0,1", [0, 2, 1]),
        ([True, False, True], "false,true", [1, 0, 1]),
        (["007", "7", "x"], "x,7,007", [2, 1, 0]),
    ],
)
def test_labels_become_ids_from_0_in_every_format(tmp_path, name, labels, names, ids):
    SAVE[name](pd.DataFrame({"text": list("abc"), "y": labels}), tmp_path / name)
    found = read(tmp_path / name, label_field="y", label_names=names)
    assert (found["label"], found.faults, found.types) == (ids, [], {"label": "int"})


def test_a_label_that_is_no_class_is_rejected_with_its_line(tmp_path):
    labels = ["pos", "Pos", 2, None, "neg"]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "a", "y": each}) + "\n" for each in labels))
    found = read(tmp_path / "a.jsonl", label_field="y", label_names="neg,pos")
    assert found["label"] == [1, 0]
    assert found.faults == [(2, "unknown_label"), (3, "unknown_label"), (4, "missing_label")]
    assert "Did you mean pos?" in found.rejects[0].detail


def test_a_conversation_arrives_as_it_was_written(tmp_path):
    chats = [[{"z": 1, "a": 1.0}], None, [{"other": "é"}]]
    lines = [json.dumps({"m": each}) for each in chats] + ['{"n": 1}']
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    found = read(tmp_path / "a.jsonl", chat_field="m")
    assert [json.dumps(json.loads(each)) for each in found["_chat"]] == [json.dumps(each) for each in chats]
    assert found.faults == [(4, "missing_field")]


def test_plain_text_has_no_conversation(tmp_path):
    (tmp_path / "a.txt").write_text("hello\n")
    assert "--chat-field" in refusal(tmp_path / "a.txt", chat_field="messages")


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_field": "p", "label_field": "y"},
        {"chosen_field": "c"},
        {"chosen_field": "c", "rejected_field": "r", "label_field": "y"},
        {"word_label_field": "t", "keep_field": ("labels",)},
        {"tools_field": "t"},
        {"label_names": "a,b"},
        {"label_field": "y", "label_names": "a,a"},
        {"chat_field": "m", "text_field": "body"},
        {"chat_field": "m", "keep_field": ("labels",)},
        {"target_field": "t", "label_field": "y"},
    ],
)
def test_options_that_disagree_are_refused_by_name(options):
    with pytest.raises(UsageError, match=list(options)[-1].replace("_", "-")):
        ReadOptions(**options)
