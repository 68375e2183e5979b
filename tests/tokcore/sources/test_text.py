import codecs
import re
from itertools import groupby

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import write
from tests.tokcore.sources.helpers import read, refusal

LINES = ["café über", "中文 🙂", "a\u2028b\u2029c\x85d\x0ce\x0bf\x1cg", " spaced "]
PIECES = st.sampled_from([b"\n", b"\n", b"\r", b"\r\n", b" ", b"a", b"word", "é".encode(), "🙂".encode(), b"\xe9"])
CONTENT = st.lists(PIECES, max_size=60).map(b"".join)
CUTS, BLOCKS, LIMITS = st.lists(st.integers(1, 120), max_size=8), st.integers(1, 64), st.sampled_from([3, 9, 1000])


def judged(numbered, limit):
    records, faults = [], []
    for number, raw in numbered:
        if len(raw) > limit:
            faults.append((number, "too_large"))
        elif raw.decode(errors="ignore").encode() != raw:
            faults.append((number, "invalid_encoding"))
        else:
            records.append((number, raw.decode()))
    return records, faults


@given(CONTENT, st.sampled_from([b"", codecs.BOM_UTF8]), CUTS, BLOCKS, LIMITS)
def test_no_cut_loses_repeats_or_splits_a_line(tmp_path, content, mark, cuts, block_bytes, limit):
    found = read(write(tmp_path / "a.txt", mark + content), cuts, block_bytes, max_record_bytes=limit)
    assert (found.numbered, found.faults) == judged(enumerate(content.splitlines(), 1), limit)


@given(CONTENT, CUTS, BLOCKS, LIMITS)
def test_no_cut_loses_repeats_or_splits_a_paragraph(tmp_path, content, cuts, block_bytes, limit):
    content = re.sub(rb" {3,}", b"  ", content)  # A line over the limit is never blank.
    runs = groupby(enumerate(content.splitlines(), 1), lambda each: bool(each[1].strip()))
    paragraphs = [list(run) for filled, run in runs if filled]
    expected = judged([(run[0][0], b"\n".join(line for _, line in run)) for run in paragraphs], limit)
    found = read(write(tmp_path / "a.txt", content), cuts, block_bytes, records="paragraph", max_record_bytes=limit)
    assert (found.numbered, found.faults) == expected


@given(CONTENT, CUTS, BLOCKS, LIMITS)
def test_a_whole_file_is_one_record(tmp_path, content, cuts, block_bytes, limit):
    found = read(write(tmp_path / "a.txt", content), cuts, block_bytes, records="file", max_record_bytes=limit)
    assert (found.numbered, found.faults) == judged([(1, b"\n".join(content.splitlines()))] if content else [], limit)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_tells_the_encoding(tmp_path, encoding, end):
    path = write(tmp_path / "a.txt", ("\ufeff" + end.join(LINES)).encode(encoding))
    assert read(path, [9, 30], 7, encoding="cp1252").texts == LINES


@pytest.mark.parametrize(
    ("written", "given_name", "text"),
    [("cp1252", "cp1252", "“café” €"), ("shift_jis", "sjis", "日本語 表"), ("utf-16-be", "utf-16", "a é")],
)
def test_a_named_encoding(tmp_path, written, given_name, text):
    path = write(tmp_path / "a.txt", (f"{text}\n" * 9).encode(written))
    assert read(path, [11, 30], 5, encoding=given_name).numbered == [(i, text) for i in range(1, 10)]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (b"a\nb\x81\nc", "cp1252"),
        (b"a\nb\xff\nc", "utf-8"),
        ("\ufeffa\nb\ud800\nc".encode("utf-16-le", "surrogatepass"), "utf-8"),
    ],
)
def test_bytes_outside_the_encoding_cost_only_their_record(tmp_path, content, encoding):
    found = read(write(tmp_path / "a.txt", content), encoding=encoding)
    assert (found.texts, found.faults) == (["a", "c"], [(2, "invalid_encoding")])
    assert "--encoding" in found.rejects[0].detail


def test_plain_text_has_no_label(tmp_path):
    assert "--label-field" in refusal(write(tmp_path / "a.txt", "just\nwords\n"), label_field="label")


@settings(max_examples=200)
@given(
    st.sampled_from(["<|endoftext|>", "é.", " ", "=" * 130]),
    st.lists(st.sampled_from(["@", "@", "@ ", "a@", "", "a", "éa" * 4]), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "latin-1", "utf-16"]),
    st.lists(st.integers(0, 90), max_size=6),
    st.integers(1, 40),
    st.sampled_from([12, 1000]),
)
def test_a_separator_ends_a_record_however_the_file_is_cut(tmp_path, mark, lines, end, encoding, cuts, size, limit):
    assume("@" in lines or sum("@" in line for line in lines) < 2)  # The others may be refused, as tested below.
    lines = [line.replace("@", mark) for line in lines]
    records, faults = [], []
    for is_separator, run in groupby(enumerate(lines, 1), lambda each: each[1] == mark):
        numbers, texts = zip(*run, strict=True)
        if not is_separator and len((text := "\n".join(texts)).encode()) <= limit:
            records.append((numbers[0], text))
        elif not is_separator:
            faults.append((numbers[0], "too_large"))
    path = write(tmp_path / "a", "".join(line + end for line in lines).encode(encoding))
    found = read(path, cuts, size, separator=mark, encoding=encoding, max_record_bytes=limit)
    assert (found.numbered, found.faults) == (records, faults)


def test_text_that_ends_inside_a_character_may_be_cut(tmp_path):
    assert "looks cut" in read(write(tmp_path / "a.txt", "a\n日本".encode()[:-1])).rejects[0].detail


@pytest.mark.parametrize(("content", "separator"), [("a\nb<|end|>c<|end|>", "<|end|>"), ("a\n--- \nb\n--- ", "---")])
def test_a_separator_that_never_has_its_own_line_is_refused(tmp_path, content, separator):
    assert "--separator in line 2" in refusal(write(tmp_path / "a.txt", content), separator=separator)
    assert read(write(tmp_path / "b.txt", "a\n| --- |\n"), separator=separator).texts == ["a\n| --- |"]
