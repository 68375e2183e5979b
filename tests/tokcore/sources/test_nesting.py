"""Indexes into lists, and templates, which must work alike in every format."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import write, write_jsonl
from tests.tokcore.sources.helpers import read, refusal
from tests.tokcore.sources.test_arrow import ipc
from tokcore.core.errors import UsageError
from tokcore.sources.formats import json as lines
from tokcore.sources.options import ReadOptions


def save(folder, form, rows):
    path, table = folder / f"a.{form}", pa.Table.from_pylist(rows)
    if form == "parquet":
        pq.write_table(table, path)
    elif form == "csv":
        table.to_pandas().to_csv(path, index=False)
    elif form == "jsonl":
        write_jsonl(path, rows)
    else:
        write(path, ipc(table) if form == "arrow" else json.dumps(rows).replace('}, {"m', '},\n{"m'))
    return path


def turns(*texts):
    return [{"role": "user", "content": text, "n": len(text)} for text in texts]


NESTING = ["jsonl", "json", "parquet", "arrow"]
CHATS = [{"m": each} for each in (turns("a", "bb"), turns(), None, turns("ccc"), turns("d", "e", "ffff"))]


@pytest.mark.parametrize("form", NESTING)
def test_an_index_reaches_into_a_list(tmp_path, form):
    path = save(tmp_path, form, CHATS)
    found = read(path, text_field="m.0.content", pair_field="m.-1.content", keep_field=("m.1.n",))
    assert (found.numbered, found.faults) == ([(1, "a"), (3, ""), (4, "ccc"), (5, "d")], [(2, "missing_field")])
    assert (found["_pair"], found["m.1.n"]) == (["bb", "", "ccc", "ffff"], [2, None, None, 1])
    found = read(path, text_field="m.0.content", label_field="m.1.n", step_fields=("m.-2",))
    assert (found["label"], [json.loads(each) for each in found["_step_field:m.-2"]]) == ([2, 1], turns("a", "e"))


@pytest.mark.parametrize("form", NESTING)
def test_lists_in_lists_and_keys_that_are_numbers(tmp_path, form):
    path = save(tmp_path, form, [{"m": {"0": "key"}, "a": {"b": [["x"], ["y", "z"]]}}])
    assert read(path, text_template="{m.0} {a.b.1.0} {a.b[1][-1]}").texts == ["key y z"]


@pytest.mark.parametrize("wrap", [pa.large_list, pa.list_view, lambda kind: pa.list_(kind, 1)])
def test_arrows_other_lists(tmp_path, wrap):
    kind = wrap(pa.struct({"content": pa.string_view()}))
    path = write(tmp_path / "a", ipc({"m": pa.array([[{"content": "a"}], None, [{"content": "b"}]], kind)}))
    for block_bytes in (1, 9999):
        assert read(path, block_bytes=block_bytes, text_field="m.0.content").texts == ["a", "", "b"]


@pytest.mark.parametrize("form", NESTING)
@pytest.mark.parametrize(
    ("options", "words"),
    [({"text_field": "m"}, "is a list"), ({"text_template": "{m.0}"}, "is an object"), ({}, "no ")],
)
def test_messages_lead_to_the_text(tmp_path, form, options, words):
    path = save(tmp_path, form, CHATS[:1])
    message = read(path, **options).rejects[0].detail if "json" in form else refusal(path, **options)
    assert words in message and "m.0.content" in message and "Mend it" not in message


@pytest.mark.parametrize("form", ["parquet", "arrow"])
@pytest.mark.parametrize(
    ("kind", "of_size"),
    [
        (pa.list_(pa.int32()), lambda size: [7] * (size // 4)),
        (pa.struct({"a": pa.string(), "b": pa.large_list(pa.binary())}), lambda size: {"a": "é" * (size // 2)}),
        (pa.map_(pa.string(), pa.string()), lambda size: [("k", "v" * (size - 1))]),
        (pa.list_(pa.dictionary(pa.int32(), pa.string())), lambda size: ["word"] * (size // 4)),
        (pa.list_(pa.list_(pa.string())), lambda size: [[""] * size]),
    ],
    ids=["numbers", "struct", "map", "dictionary", "empty items"],
)
@pytest.mark.parametrize("asked", [{"keep_field": ("m",)}, {"step_fields": ("m",)}])
def test_nested_columns_count_towards_the_limit(tmp_path, form, kind, of_size, asked):
    table = pa.table({"text": list("abcde"), "m": pa.array([None, *map(of_size, (44, 40, 44, 4))], kind)})
    path = tmp_path / "a"
    pq.write_table(table, path) if form == "parquet" else write(path, ipc(table))
    for block_bytes in (1, 9999):
        found = read(path, block_bytes=block_bytes, max_record_bytes=41, **asked)
        assert (found.texts, found.faults) == (list("ace"), [(2, "too_large"), (4, "too_large")])
    assert read(path, max_record_bytes=41).texts == list("abcde")


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_values_of_the_json_type_are_parsed(tmp_path, form):
    chats = [turns("é", "b"), [{"role": "user", "tools": [1]}], turns("x" * 200), turns("\ud800")]
    items = pa.array([*(json.dumps(turn) for chat in chats for turn in chat), "{"]).cast(pa.json_())
    table = pa.table({"m": pa.ListArray.from_arrays([0, 2, 3, 4, 5, 6], items), "one": items[:5], "t": list("abcde")})
    path = tmp_path / "a"
    pq.write_table(table, path) if form == "parquet" else write(path, ipc(table))
    found = read(path, chat_field="m", max_record_bytes=200)
    assert [json.loads(each) for each in found["_chat"][:2]] == chats[:2]
    assert found.faults == [(3, "too_large"), (5, "wrong_type")]
    found = read(path, text_field="m.-1.content", keep_field=("one.n",))
    assert (found.texts, found["one.n"]) == (["b", "x" * 200, "\ufffd"], [1, None, 200])
    assert found.faults == [(2, "missing_field"), (5, "wrong_type")]
    found = read(path, text_field="t", keep_field=("one",), max_record_bytes=200)
    assert (found["one"][0], found.faults) == (chats[0][0] | {"tools": None}, [(4, "too_large")])


@pytest.mark.parametrize("form", [*NESTING, "csv"])
def test_a_template_is_filled_as_python_fills_it(tmp_path, form):
    rows = [{"m": f"{{é{i}}}", "body": "a\nb", "year": i, "score": i / 4} for i in range(20)]
    template = "{{{m}}} ({year}, {score}):\n{body} {m}"
    found = read(save(tmp_path, form, rows), text_template=template, keep_field=("m",))
    assert (found.texts, found["m"]) == ([template.format(**row) for row in rows], [row["m"] for row in rows])


@pytest.mark.parametrize("form", [*NESTING, "csv"])
def test_null_is_nothing_and_the_templates_own_words_are_no_text(tmp_path, form):
    rows = [{"m": None, "b": "body", "n": 1}, {"m": " ", "b": None, "n": 2}]
    assert read(save(tmp_path, form, rows), text_template="Q: {m} A: {b}").texts == ["Q:  A: body", ""]


def test_json_lines_are_not_parsed_one_by_one_for_indexes_or_integers(tmp_path, monkeypatch):
    calls, parse = [], lines.parse_record
    monkeypatch.setattr(lines, "parse_record", lambda *given: calls.append(given) or parse(*given))
    path = write_jsonl(tmp_path / "a.jsonl", [{"m": turns("a", "bb")}] * 50)
    assert read(path, text_template="{m.0.content}{m.1.n}").texts == ["a2"] * 50
    assert len(calls) <= 1


def test_a_field_that_a_template_lacks_is_named_with_the_flag(tmp_path):
    found = read(write_jsonl(tmp_path / "a.jsonl", [{"title": "a"}]), text_template="{titel}")
    assert "Did you mean title? Name the right one with --text-template" in found.rejects[0].detail
    assert "--text-template" in refusal(write(tmp_path / "a.csv", "a,b\n1,2\n"), text_template="{a}{c}")
    assert "plain text" in refusal(write(tmp_path / "a.txt", "prose\n"), text_template="{text}!")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_template": "{a} {b"}, "a lone { at character 5"),
        ({"text_template": "{a}}"}, "a lone }"),
        ({"text_template": "{}"}, "no name"),
        ({"text_template": "{{a}}"}, "names no field"),
        ({"text_template": "{a}", "text_field": "b"}, "do not go together"),
        ({"separator": "--", "records": "file"}, "do not go together"),
        ({"separator": "END\n"}, "one line"),
    ],
)
def test_options_that_cannot_work(options, message):
    with pytest.raises(UsageError, match=message):
        ReadOptions(**options)
