import gzip
import json

import pytest

from tests.support import write
from tests.tokcore.sources.helpers import read, refusal
from tests.tokcore.sources.test_compression import PACKERS


def record(body, kind="conversion", more="", end="\r\n"):
    body = body if isinstance(body, bytes) else body.encode()
    head = f"WARC/1.0\nWARC-Type: {kind}\n{more}Content-Length: {len(body)}\n\n"
    return head.replace("\n", end).encode() + body + 2 * end.encode()


PAGES = ["Garden notes\nPlant béans in May.\n", "", record("A page about WARC").decode(), "last\r\nline"]
RECORDS = [
    record("software: a crawler\r\n", "warcinfo"),
    *(record(page, more=f"WARC-Target-URI: http://example.org/{i}\n") for i, page in enumerate(PAGES)),
]
WET = b"".join(RECORDS)
FORMS = {
    "plain": WET,
    "padded": WET + b"\r\n  \r\n",
    "members": b"".join(map(gzip.compress, RECORDS)),
    "zst": PACKERS["zst"](WET),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["a.warc.wet.gz", "a.txt", "a"])
@pytest.mark.parametrize("block_bytes", [7, 1000])
def test_a_page_is_a_record_at_the_line_where_it_begins(tmp_path, form, name, block_bytes):
    found = read(write(tmp_path / name, FORMS[form]), [50, 200], block_bytes)
    lines = [1 + b"".join(RECORDS[:i]).count(b"\n") for i in range(1, len(RECORDS))]
    assert (found.numbered, found.faults) == (list(zip(lines, PAGES, strict=True)), [])


def test_headers_are_fields(tmp_path):
    content = record("a", more="warc-target-uri: http://x/é\nNote: one\n\ttwo\n", end="\n") + record("b")
    path = write(tmp_path / "a.wet", content)
    found = read(path, keep_field=("WARC-Target-URI", "note"), label_field="content_length")
    assert (found["WARC-Target-URI"], found["note"]) == (["http://x/é", None], ["one two", None])
    assert found["label"] == [1, 1]
    found = read(path, text_template="{Note}: {text}")
    assert (found.texts, found.faults) == (["one two: a"], [(10, "missing_field")])
    assert [json.loads(each) for each in read(path, step_fields=("note",))["_step_field:note"]] == ["one two", None]


def test_a_bad_page_alone_is_rejected(tmp_path):
    path = write(tmp_path / "a.wet", record(b"caf\xe9") + record("x\n" * 500) + record("fine"))
    found = read(path, block_bytes=64, max_record_bytes=999)
    assert (found.numbered, found.faults) == ([(513, "fine")], [(1, "invalid_encoding"), (7, "too_large")])
    assert read(path, encoding="cp1252").texts[0] == "café"


def test_every_cut_inside_a_record_fails(tmp_path):
    for size in range(1, len(RECORDS[2])):
        assert "truncated or damaged WET" in refusal(write(tmp_path / "a", RECORDS[1] + RECORDS[2][:size]))
    for size in range(len(RECORDS[1]) - 40, len(RECORDS[1])):
        assert "truncated or damaged WET" in refusal(write(tmp_path / "a", RECORDS[1][:size]), max_record_bytes=9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WET + record("HTTP/1.1 200 OK\r\n\r\n<html>", "response"), "Give --extractor resiliparse"),
        (RECORDS[0] + record("{}", "metadata"), "WAT"),
        (record("four").replace(b": 4", b": 2") + WET, "Content-Length"),
        (record("four").replace(b": 4", b": 99999999999999") + WET, "Content-Length"),
        (b"Some prose\n", "--input-format text"),
    ],
    ids=["responses", "wat", "short", "long", "prose"],
)
def test_refusals(tmp_path, content, message):
    assert message in refusal(write(tmp_path / "a.warc", content))


def test_it_is_text_for_whoever_says_so(tmp_path):
    assert read(write(tmp_path / "a.wet", WET), input_format="text").texts[0] == "WARC/1.0"
