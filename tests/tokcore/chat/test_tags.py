"""Tagged words, and texts with several labels. `tests/judged/test_tagging.py` compares with transformers."""

import pytest

import tokcore
from tests.kinds import TAGS, TEXT, plain, run, spelt
from tests.support import BERT, model, write

NAMES = ("--label-names", "O,B-PER,I-PER")


def rows(dataset="out"):
    return list(map(plain, tokcore.open_dataset(dataset)))


def tagged(dataset="out"):
    """Each record's text, and its tags by their places in that."""
    return [
        (spelt(each["input_ids"]), {at: tag for at, tag in enumerate(each["labels"]) if tag != -100})
        for each in rows(dataset)
    ]


def test_tags_may_be_names_or_numbers_in_any_kind_of_file(cli):
    expected = (" Ada L sings", {0: 1, 4: 2, 6: 0})
    words = ["Ada", "L", "sings"]
    records = [{"tokens": words, "tags": tags} for tags in (["B-PER", "I-PER", "O"], [1, 2, 0], "1 2 0")]
    counts = run(cli, records, *TAGS, *NAMES, "--json").json["counts"]
    assert tagged() == [expected] * 3
    assert (counts["trained"], counts["classes"]) == (9, {"0": 3, "1": 3, "2": 3})
    table = write("a.csv", 'tokens,tags\n"[""Ada"", ""L"", ""sings""]","[1, 2, 0]"\nAda L sings,1 2 0\n')
    cli("run", "--input", table, *TAGS, "--output", "table")
    assert tagged("table") == [expected] * 2


def test_half_a_character_in_a_cell_is_replaced(cli):
    cli("run", "--input", write("a.csv", 'tokens,tags\n"[""a\\ud800""]",1\n'), *TAGS, "--output", "out")
    assert tagged() == [(" a\ufffd", {0: 1})]


@pytest.mark.parametrize(
    ("words", "tags", "flags", "said"),
    [
        (["a", "b"], [1], (), "2 words and 1 tags"),
        (["a"], ["B-PER"], (), "as in --label-names"),
        (["a"], ["B-LOC"], NAMES, "not among --label-names"),
        (["a"], [-1], (), "no number from 0"),
        (["a", None], [1, 1], (), "the words are no list"),
        ("['a' 'b']", [1, 1], (), "write it as JSON"),
        (["a", ""], [1, 1], (), "--allow-loss words"),
    ],
)
def test_a_faulty_record_is_rejected_with_its_line(cli, words, tags, flags, said):
    error = run(cli, [{"tokens": ["a"], "tags": [0]}, {"tokens": words, "tags": tags}], *TAGS, *flags, code=1).err
    assert said in error and "out.jsonl, line 2" in error


@pytest.mark.slow
def test_a_word_with_no_token_is_counted_where_it_may_be_lost(cli):
    records, flags = [{"tokens": ["a", "\u200b", "b"], "tags": [1, 2, 0]}], ("--tokenizer", model(BERT))
    found = run(cli, records, *TAGS, *flags, "--allow-loss", "words", "--max-length", 6, "--pad", "--json").json
    assert rows()[0]["labels"] == [-100, 1, 0, -100, -100, -100] and found["counts"]["left_out"] == {"words": 1}
    cli("verify", "out", "--sample", 1)
    cli("export", "out", "--output", "bare", "--no-pad")
    assert rows("bare")[0]["labels"] == [-100, 1, 0, -100]


@pytest.mark.slow
def test_tags_stay_with_their_words_when_a_step_changes_others(cli):
    write("mine.py", "def shorten(text):\n    return text.replace('555 123 4567', '#').replace('Ada', 'Eve')")
    record = {"tokens": ["Ada", "has", "555", "123", "4567", "in", "New York"], "tags": [1, 0, 2, 2, 2, 0, 1]}
    run(cli, [record], *TAGS, "--step", "mine.py:shorten")
    assert tagged() == [(" Eve has # in New York", {0: 1, 4: 0, 10: 0, 13: 1})]
    kept = run(cli, [record], *TAGS, "--step", "mine.py:shorten", "--keep-field", "tokens", output="kept", code=2)
    assert "across several words" in kept.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"tokens": ["a", "b"], "tags": [2, -100]}, (*TAGS, "--label-names", "1,2")),
        ({"text": "a b", "topics": [2]}, ("--label-field", "topics", "--label-names", "1,2")),
    ],
)
def test_a_dataset_of_text_gives_a_later_run_the_same_labels(cli, record, flags):
    run(cli, [record], *flags)
    run(cli, [record], *flags, *TEXT, output="cleaned")
    cli("run", "--input", "cleaned", *(("--label-field", "label") if "topics" in record else ()), "--output", "later")
    assert rows("later") == rows()


# Several labels.

TOPICS = ("--label-field", "topics", "--label-names", "paths,wild life,events")


def test_a_list_of_labels_becomes_a_float_for_each_class(cli):
    given = [["events", "paths"], [], [1], "paths", [0, 1, 1], [True, False, False]]
    counts = run(cli, [{"text": "a", "topics": each} for each in given], *TOPICS, "--json").json["counts"]
    found = [each["label"] for each in rows()]
    assert found == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 0, 0], [0, 1, 1], [1, 0, 0]] and type(found[0][0]) is float
    assert counts["classes"] == {"0": 3, "1": 2, "2": 2}


def test_cells_with_several_labels_need_the_flag_that_their_reject_names(cli):
    cells = ['"wild life,events"', "wild life|events", "\"['wild life', 'events']\"", "['wild life' 'events']", "[1 2]"]
    table = write("a.csv", "text,topics\n" + "".join(f"a,{cell}\n" for cell in [*cells, ""]))
    job = ("run", "--input", table, *TOPICS, "--output", "out")
    assert "Give --multi-label" in cli(*job, code=1).err
    cli(*job, "--multi-label")
    assert [each["label"] for each in rows()] == [[0, 1, 1]] * len(cells) + [[0, 0, 0]]


@pytest.mark.parametrize(
    ("topics", "flags", "said"),
    [(["paths", "shops"], TOPICS, "not among"), (None, TOPICS, "is empty"), (["paths"], TOPICS[:2], "--label-names")],
)
def test_labels_that_cannot_be_numbered_fail_the_run(cli, topics, flags, said):
    assert said in run(cli, [{"text": "a", "topics": ["paths"]}, {"text": "b", "topics": topics}], *flags, code=1).err
