import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import write, write_jsonl, write_lines
from tests.tokcore.sources.helpers import read, refusal
from tokcore.sources.formats import json as jsonl

GOOD = '{"text": "good"}'


def nested(depth):
    return '{"text": "t", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ('{"text": "t", "x": NaN, "y": [1, {"z": -Infinity}], "z": 1e999}', "t"),
        ('{"text": "t", "x": ' + "9" * 5000 + "} ", "t"),
        ('\ufeff {"text": "t"}\t', "t"),
        ('{"text": "first", "text": "last"}', "last"),
        ('{"text": null}', ""),
        ('{"text": "' + "[{" * 600 + '\\"\\\\"}', "[{" * 600 + '"\\'),
        (nested(500), "t"),
    ],
    ids=lambda value: value[:20],
)
def test_odd_lines_that_are_read(tmp_path, line, text):
    found = read(write_lines(tmp_path / "a.jsonl", [GOOD, "", line, " ", GOOD]))
    assert (found.numbered, found.faults) == ([(1, "good"), (3, text), (5, "good")], [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"text": "cut', "malformed_json"),
        ('{"text": "a"}{"text": "b"}', "malformed_json"),
        ('["text"]', "malformed_json"),
        ('{"body": "a"}', "missing_field"),
        ('{"text": 5}', "wrong_type"),
        ('{"text": ["a"]}', "wrong_type"),
        (nested(501), "too_deep"),
        (nested(200_000), "too_deep"),
        ('{"text": "a", "x": "\udcff"}', "invalid_encoding"),
    ],
    ids=lambda value: value[:20].encode(errors="replace").decode(),
)
@pytest.mark.parametrize("before", [0, 40])
def test_a_bad_line_alone_is_rejected(tmp_path, line, reason, before):
    content = "\n".join([*[GOOD] * before, line, GOOD]).encode(errors="surrogateescape")
    found = read(write(tmp_path / "a.jsonl", content), [200])
    assert (found.texts, found.faults) == (["good"] * (before + 1), [(before + 1, reason)])


@pytest.mark.parametrize("text", ["2024-01-02", "2024-01-02T03:04:05Z", "007", "1e3"])
def test_text_is_kept_as_written(tmp_path, text):
    assert read(write_jsonl(tmp_path / "a.jsonl", [text] * 3)).texts == [text] * 3


def test_a_record_of_millions_of_values(tmp_path):
    many = "0," * 4_200_000
    found = read(write_lines(tmp_path / "a.jsonl", [f'{{"text": "t", "x": [{many}0]}}', f'{{"text": "{many}"}}']))
    assert (found.texts == [many], found.faults) == (True, [(1, "too_large")])


def test_lone_surrogates_are_repaired(tmp_path):
    found = read(write_jsonl(tmp_path / "a.jsonl", ["a\ud800", "🙂", "\udc00b"]))
    assert (found.texts, found.repaired) == (["a\ufffd", "🙂", "\ufffdb"], 2)


def test_a_nested_field(tmp_path):
    records = [{"meta": {"body": "a"}}, {"meta.body": "b"}, {"meta": None}, {"meta": {"title": "t"}}]
    found = read(write_jsonl(tmp_path / "a.jsonl", records), text_field="meta.body")
    assert (found.texts, found.faults) == (["a", "b", ""], [(4, "missing_field")])
    assert "meta.title" in found.rejects[0].detail


@pytest.mark.parametrize(("odd", "most"), [('{"text": null}', 1), ("{broken", 100)])
def test_an_odd_line_sends_few_others_the_slow_way(tmp_path, monkeypatch, odd, most):
    slow, parse = [], jsonl.parse_record
    monkeypatch.setattr(jsonl, "parse_record", lambda number, *rest: slow.append(number) or parse(number, *rest))
    read(write_lines(tmp_path / "a.jsonl", [GOOD] * 3000 + [odd] + [GOOD] * 3000))
    assert 3001 in slow
    assert len(slow) <= most


VALUES = r"""
    "a" "" "\t" "1" "\ud800" "\udc00" "\ud83d\ude42" "\u0000" null true 0 -0 1 1.0 0.1 1e2 1e999 1e-400 -0.0 01
    NaN -NaN Inf -Inf Infinity 9007199254740993 9223372036854775808 [] [1,null] {}
    {"b":"x"} {"b":null} {"b":1} {"b":"x","b":"y"} {"c":{"b":"z"}}
""".split()  # noqa: SIM905
VALUES.append("9" * 4400)
MEMBERS = st.lists(
    st.tuples(st.sampled_from(["a", "a.b", "label", "k", "x", "x"]), st.sampled_from(VALUES)), max_size=2
)
TYPES = st.sampled_from(["int", "float", "bool", "string"])


@pytest.mark.slow
@settings(max_examples=400)
@given(st.lists(MEMBERS, min_size=1, max_size=3), st.sampled_from(["text", "a.b", "a"]), TYPES, TYPES)
def test_the_fast_path_agrees_with_the_slow(tmp_path, records, text_field, label, kept):
    lines = []
    for members in records:
        usual = {"text": '"t"', "label": '"1"' if label == "string" else "true" if label == "bool" else "1"}
        pairs = [*(pair for pair in usual.items() if pair[0] not in dict(members)), *members]
        lines.append("{" + ",".join(f'"{key}":{value}' for key, value in pairs) + "}")
    options = {"text_field": text_field, "label_field": "label", "keep_field": ("k",)}
    path = write_lines(tmp_path / "a.jsonl", lines)
    fast = read(path, recorded={"label": label, "k": kept}, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_schema_of", lambda *_: None)
        slow = read(path, recorded={"label": label, "k": kept}, **options)
    assert repr(fast) == repr(slow)


TEXTS = st.lists(st.text('a é🙂"\\\n[]{},', max_size=8), min_size=1, max_size=8)


@given(
    TEXTS,
    st.sampled_from(["lines", "array", "flat array", "objects"]),
    st.lists(st.integers(1, 300)),
    st.integers(1, 99),
)
def test_no_cut_loses_a_record_in_any_shape_of_json(tmp_path, texts, shape, cuts, block_bytes):
    records = [{"text": text, "more": [{"a": text}, []]} for text in texts]
    content = {
        "lines": "\r\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "array": json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
        "flat array": json.dumps(records),
        "objects": "\n".join(json.dumps(record, indent="\t") for record in records),
    }[shape]
    starts = [n for n, line in enumerate(content.splitlines(), 1) if line.startswith(("{", "  {"))] or [1] * len(texts)
    found = read(write(tmp_path / "a.json", content), cuts, block_bytes)
    assert (found.numbered, found.faults) == (list(zip(starts, texts, strict=True)), [])


def test_a_bad_element_of_an_array_is_rejected_at_its_line(tmp_path):
    found = read(write(tmp_path / "a.json", f'[\n{GOOD},\n\n7,\n{{"text":\n1 2}},\n{GOOD}\n]'))
    assert (found.numbered, found.faults) == (
        [(2, "good"), (7, "good")],
        [(4, "malformed_json"), (5, "malformed_json")],
    )


def test_every_truncation_of_an_array_fails(tmp_path):
    content = f"[{GOOD},\n{GOOD}]"
    for end in range(1, len(content)):
        assert "cut short" in refusal(write(tmp_path / "a.json", content[:end]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_a_line_that_is_cut_anywhere_says_so(tmp_path, encoding):
    first, last = '{"text": "a"}\n', '{"text": "日本\\u00e9", "n": [1.5, true]}'
    content = (first + last).encode(encoding)
    for size in range(len((first + "{").encode(encoding)), len(content)):
        found = read(write(tmp_path / "a.jsonl", content[:size]), encoding=encoding)
        assert (found.texts, found.faults) == (["a"], [(2, "malformed_json")])
        assert "looks cut" in found.rejects[0].detail and "--encoding" not in found.rejects[0].detail


def test_another_encoding_does_not_look_cut(tmp_path):
    (fault,) = read(write(tmp_path / "a.jsonl", '{"text": "café"}'.encode("cp1252"))).rejects
    assert fault.reason == "invalid_encoding" and "looks cut" not in fault.detail
