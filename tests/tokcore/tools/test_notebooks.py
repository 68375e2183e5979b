"""How datasets, records and results show themselves."""

import copy
import pickle
from html.parser import HTMLParser

import pytest

import tokcore
import tokcore_beam
from tests import kinds
from tests.support import write_jsonl

HOSTILE = "<script>alert(1)</script> & \x1b[31m\u202e"
SHOWN = r"<script>alert(1)</script> & \x1b[31m\u202e"


class Page(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.tags, self.text, self.trained, self._classes = set(), "", "", ""
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._classes = dict(attributes).get("class", "")

    def handle_endtag(self, tag):
        self._classes = ""

    def handle_data(self, data):
        self.text += data
        self.trained += data if "trained" in self._classes else ""


def test_users_text_stays_text_in_everything_that_shows_itself(cli):
    records = [{"text": f"{HOSTILE} {n}", "tag": HOSTILE} for n in range(3)] + [{"text": HOSTILE * 9, "tag": ""}]
    source = write_jsonl("<img src=x>.jsonl", records)
    job = {"input": source, "tokenizer": "bytes", "keep_field": "tag", "max_words": 9}
    run = tokcore_beam.run(**job, output="<i>")
    data = tokcore.open_dataset("<i>")
    quoting = [data, data[1], next(iter(data)), tokcore_beam.preview(**job), tokcore.find("<i>", "alert")]
    quoting += [tokcore.inspect("<i>"), tokcore.inspect("<i>", dropped=True), tokcore.why("<i>", line=f"{source}:4")]
    others = [run, tokcore_beam.export(datasets="<i>", output="<i>2"), tokcore.verify("<i>"), data[:0]]
    for each in (*quoting, *others):
        page = Page(each)
        assert page.tags.isdisjoint({"script", "img", "i"}) and not {"\x1b", "\u202e"} & set(page.text)
        assert SHOWN in page.text if any(each is other for other in quoting) else "<i>" in page.text


def test_only_trained_tokens_are_coloured(cli):
    kinds.run(
        cli, [{"q": "Why?", "a": "So."}] * 2, "--prompt-field", "q", "--completion-field", "a", "--eos-token", "!"
    )
    cli("export", "out", "--pack", 20, "--output", "packed")
    record, row = Page(tokcore.open_dataset("out")[0]), Page(tokcore.open_dataset("packed")[0])
    assert (record.trained, row.trained) == ("So.!", "So.!So.!") and "Why?So.!" in record.text
    assert "out.jsonl, line 1 · out.jsonl, line 2" in row.text


@pytest.mark.parametrize("name", kinds.KINDS)
def test_every_kind_of_record_shows_itself(cli, name):
    kind = kinds.KINDS[name]
    kinds.run(cli, [kind.record("question", "good answer", "bad reply")], *kind.flags)
    page = Page(tokcore.open_dataset("out")[-1])
    assert "question" in page.text and ("good answer" in page.text) == kind.has_answers
    assert ("good answer" in page.trained) == (kind.has_answers and kind.has_tokens)


def test_a_record_is_copied_and_pickled_as_a_plain_dict(cli):
    kinds.run(cli, ["text"], *kinds.TEXT)
    record = tokcore.open_dataset("out")[0]
    for each in (copy.copy(record), pickle.loads(pickle.dumps(record))):
        assert type(each) is dict and each == record == {"text": "text"}


def test_inspect_from_python_gives_what_the_command_prints(cli):
    kinds.run(cli, ["two words", "one"], "--min-words", 2)
    assert tokcore.inspect("out", record=0).record == cli("inspect", "out", "--record", 0, "--json").json["record"]
    assert [each.text for each in tokcore.inspect("out", dropped="too_few_words").dropped] == ["one"]
