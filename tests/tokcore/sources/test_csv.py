import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import write
from tests.tokcore.sources.helpers import read, refusal
from tests.tokcore.sources.test_compression import PACKERS
from tokcore.sources.files import find_files
from tokcore.sources.side_files import strings_in

FIELDS = {"label_field": "label", "keep_field": ("id",)}


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.lists(st.tuples(*[st.text('aé🙂 ,;"\n\r', max_size=6)] * 2), max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 80),
    st.sampled_from([14, 1000]),
)
def test_what_python_writes_is_read_back(tmp_path, rows, delimiter, quoting, end, block_bytes, limit):
    content, records, faults = "", [], []
    for i, row in enumerate([("text", "id", "q"), *((a, "7", b) for a, b in rows)]):
        csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(row)
        number, written = len(content.encode().splitlines()) + 1, out.getvalue()[:-2]
        if i and len(written.encode()) > limit:
            faults.append((number, "too_large"))
        elif i:
            records.append((number, row[0], row[2]))
        content += written + end
    found = read(write(tmp_path / "a.csv", content), [9], block_bytes, pair_field="q", max_record_bytes=limit)
    assert (list(zip(found["_line"], found.texts, found["_pair"], strict=True)), found.faults) == (records, faults)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('id,text,label\n007,"a, b",1\n8,NA,0', [2, 3]),
        ("sep=;\r\nid;text;label\r\n007;a, b;1\r\n8;NA;0\r\n", [3, 4]),
        ('Reviews of 2024,,\n\nid,text,label\n,,\n007,"a, b",1\n\n"","",""\n8,NA,0\n , ,\n', [5, 8]),
        ("A title, with text\nid\ttext\tlabel\n007\ta, b\t1\n8\tNA\t0\n", [3, 4]),
        ('\ufeff ID ,"Text",LABEL \n007,"a, b",1\n8,NA,0\n', [2, 3]),
        (',id,text,label\n0,007,"a, b",1\n1,8,NA,0\n', [2, 3]),
        ('id, text, label\n007, "a, b", 1\n8, NA, 0\n', [2, 3]),
        ('id, text, label\n007,"a, b", 1\n8, NA, 0\n', [2, 3]),
        ('id,text,label\n007,"a, b",1\nid,text,label\n8,NA,0\n', [2, 4]),
        ("id\ttext\tlabel\r\n007\ta, b\t1\r\n8\tNA\t0\r\n".encode("utf-16"), [2, 3]),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt", "a"])
def test_the_ways_that_a_table_is_saved(tmp_path, content, lines, name):
    found = read(write(tmp_path / name, content), **FIELDS)
    assert (found.texts, found["label"], found["id"], found["_line"]) == (["a, b", "NA"], [1, 0], ["007", "8"], lines)
    assert not found.rejects


def test_cells_are_kept_as_written(tmp_path):
    texts = ["NA", "null", "None", "123", "N/A", "1e3", " a ", 'a 5" nail', "text", "\\n"]
    assert read(write(tmp_path / "a.csv", "text,n\n" + "".join(f"{text},1\n" for text in texts))).texts == texts


@pytest.mark.parametrize("clean_rows", [0, 9000], ids=["in the head", "past the head"])
@pytest.mark.parametrize(
    "texts",
    [['a 5" nail', "b"], ['"Hi," he said', 'and "bye"'], ['"open', "b", 'shut"'], ['"never shut', "b"], ['"', "b"]],
)
def test_bare_quotes_in_tsv(tmp_path, texts, clean_rows):
    texts = ["a clean row"] * clean_rows + texts
    found = read(write(tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)))
    assert (found.numbered, found.faults) == (list(enumerate(texts, 2)), [])


def test_tsv_with_both_quoted_cells_and_a_bare_quote(tmp_path):
    found = read(write(tmp_path / "a.tsv", 'id\ttext\n1\t"a\tb\nc ""d"""\n2\t5" nail\n'))
    assert found.numbered == [(2, 'a\tb\nc "d"'), (4, '5" nail')]


def test_a_bare_quote_in_tsv_with_no_other_within_the_record_limit(tmp_path):
    texts = ["a clean row"] * 9000 + ['"open'] + ["b"] * 2000
    path = write(tmp_path / "a.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read(path, block_bytes=500, max_record_bytes=2000).texts == texts


def test_a_row_of_millions_of_cells(tmp_path):
    found = read(write(tmp_path / "a.csv", "text,n\n" + "," * 12_000_000 + "x\nb,1"))
    assert (found.numbered, found.faults) == ([(3, "b")], [(2, "too_large")])


def test_no_header(tmp_path):
    path = write(tmp_path / "a.tsv", "one, two\t1\ntext\t0\nthree\t1\n")
    assert "--columns" in refusal(path)
    found = read(path, columns="text,label", label_field="label")
    assert (found.numbered, found["label"]) == ([(1, "one, two"), (2, "text"), (3, "three")], [1, 0, 1])


def test_columns_that_repeat_the_header(tmp_path):
    assert read(write(tmp_path / "a.csv", "Text,label\na,1\n"), columns="text,label").numbered == [(2, "a")]


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("id;body", {}, "it has id, body"),
        ("text;y", {"label_field": "label"}, "--label-field"),
        ("text;text", {}, "2 columns"),
    ],
)
def test_a_header_that_does_not_fit(tmp_path, header, options, message):
    assert message in refusal(write(tmp_path / "a.csv", f"{header}\n1;a\n"), **options)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (b"2,b,c,1", "wrong_cell_count"),
        (b"2,b", "wrong_cell_count"),
        (b"2,b,", "missing_label"),
        (b"2,\xff,1", "invalid_encoding"),
        (b'2,"never closed,1', "malformed_csv"),
        (b'2,"Hi" he said,1', "malformed_csv"),
    ],
)
@pytest.mark.parametrize("later", [b"c", b'"c"'])
@pytest.mark.parametrize("block_bytes", [3, 1000])
def test_a_bad_row_alone_is_rejected(tmp_path, row, reason, later, block_bytes):
    path = write(tmp_path / "a.csv", b'id,text,label\n1,"a\na",1\n%b\n3,%b,0\n4,d,1\n' % (row, later))
    found = read(path, block_bytes=block_bytes, **FIELDS)
    assert (found.numbered, found.faults) == ([(2, "a\na"), (5, "c"), (6, "d")], [(4, reason)])


def test_a_bad_row_of_several_lines_says_how_far_it_goes(tmp_path):
    found = read(write(tmp_path / "a.csv", 'id,text\n1,"open\n2,b\n3,", c"\n4,d\n'))
    assert (found.texts, found.faults) == (["d"], [(2, "wrong_cell_count")])
    assert "on to line 4" in found.rejects[0].detail


def test_a_quote_that_stays_open_past_the_record_limit_fails(tmp_path):
    path = write(tmp_path / "a.csv", 'text,n\na,1\n"b,1\n' + "c,1\n" * 100)
    assert "quote at line 3" in refusal(path, block_bytes=16, max_record_bytes=50)


FILLER = ["a clean row " * 50] * 120  # Past the first 64 KiB.


@pytest.mark.parametrize(
    "texts",
    [
        [*FILLER, 'a 5" nail', '"Come in, please."'],
        ['"Come in, please."', *FILLER, 'he said "no"'],
        ['"Come in."', *FILLER * 16, '"Hi," he said'],
        ['"a ""b"""', '"open', *FILLER, '5"'],
    ],
    ids=["both late", "bare late", "past a chunk", "outvoted"],
)
@pytest.mark.parametrize("row", ["{}\t1\n", "1\t{}\r\n", "{}\n"])
@pytest.mark.parametrize("packer", [None, "zst"])
def test_the_quotes_of_an_unquoted_tsv_stay_wherever_they_come(tmp_path, texts, row, packer):
    content = "".join(map(row.format, ["text", *texts])).encode()
    if row == "{}\n" and '"open' in texts:  # In one column, this is one quoted cell of many lines.
        content, texts = content + b'6"\n7"\n8"\n', [*texts, '6"', '7"', '8"']
    found = read(write(tmp_path / "a.tsv", PACKERS.get(packer, bytes)(content)))
    assert (found.texts, found.faults) == (texts, [])


def test_a_tsv_that_python_quoted_late(tmp_path):
    texts = [*FILLER, 'a 5" nail', '"Come in."', "two\nlines", "a\tb"]
    csv.writer(out := io.StringIO(), delimiter="\t").writerows([("n", "text"), *enumerate(texts)])
    assert read(write(tmp_path / "a.tsv", out.getvalue())).texts == texts


def test_stated_quoting_is_not_judged(tmp_path):
    for name, delimiter in (("a.tsv", "\t"), ("a.csv", ",")):
        path = write(tmp_path / name, 'text,n\n"Come in.",1\n"",\n"open,2\n'.replace(",", delimiter))
        assert read(path, quoting="none").texts == ['"Come in."', '""', '"open']
        found = read(path, quoting="standard")
        assert (found.texts, found.faults) == (["Come in."], [(4, "malformed_csv")])
    assert read(write(tmp_path / "b.tsv", 'n\ttext\n1\t"a\n2\tb"\n'), quoting="standard").texts == ["a\n2\tb"]


@pytest.mark.parametrize(
    ("content", "columns", "texts"),
    [
        ('id\ttext\n1\t"Come in, please."\n2\tNo.\n', (), ['"Come in, please."', "No."]),
        ('id\ttext\n1\t"Come in."\n2\t"No."\n', (), ['"Come in."', '"No."']),
        ('text\n"Come in."\n', (), ['"Come in."']),
        ('1\t"Come in."\n', "id,text", ['"Come in."']),
        ('id\ttext\n"1"\t"Come in."\n', (), ["Come in."]),
        ('id\ttext\n1\t"Come in."\n2\t"a ""b"""\n', (), ["Come in.", 'a "b"']),
        ('id\ttext\n1\t""\n', (), [""]),
        ('"1"\t"Come in."\n', "id,text", ["Come in."]),
        ('-1.5\t"Come in."\n' * 10, "id,text", ["Come in."] * 10),
    ],
)
def test_quotes_around_a_tsv_cell_are_text_unless_a_writer_would_have_put_them(tmp_path, content, columns, texts):
    assert read(write(tmp_path / "a.tsv", content), columns=columns).texts == texts


TITLES = ["Quiz", "Quiz, v1", "Quiz,,", "Quiz,v1,", "Quiz, by Al, Bo, and Cy", "Quiz\nMay, 2024\n", "# A quiz\n# Free"]


@pytest.mark.parametrize("title", TITLES)
@pytest.mark.parametrize("rows", [1, 60])
def test_a_title_is_passed_over_whether_or_not_a_field_is_named(tmp_path, title, rows):
    path = write(tmp_path / "a.csv", f"{title}\nid,text,answer\n" + '7,"Why, then?",So\n' * rows)
    (file,) = find_files([str(path)], str(tmp_path / "out")).files
    assert read(path).texts == ["Why, then?"] * rows
    assert [strings for _, strings in strings_in(file, (), "")] == [["7", "Why, then?", "So"]] * rows


def test_a_title_that_passes_for_the_header_is_pointed_out(tmp_path):
    found = read(write(tmp_path / "a.csv", "Reviews, text\nid,text,label\n1,a,0\n"))
    assert "delete line 1 if it is a title" in found.rejects[0].detail


def test_a_header_with_an_unnamed_last_column_is_no_title(tmp_path):
    (file,) = find_files([str(write(tmp_path / "a.csv", "q,a,\nWhy so?,No,1\nWho?,Me,2\n"))], str(tmp_path / "o")).files
    assert [strings for _, strings in strings_in(file, (), "")] == [["Why so?", "No"], ["Who?", "Me"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("head", ["id;text\r\n1;", '"id";"text"\r\n1;', "sep=;\r\nid;text\r\n1;", "text\r\n"])
def test_files_from_excel_that_were_joined_have_no_record_of_a_header(tmp_path, head, encoding):
    found = read(write(tmp_path / "a.csv", b"".join(f"{head}{text}\r\n".encode(encoding) for text in "ab")))
    assert (found.texts, found.faults) == (["a", "b"], [])


@pytest.mark.parametrize(
    ("rows", "encoding"),
    [
        (
            [*((f'"Row {n}, {"and on " * 30}"', f"Row {n}, {'and on ' * 30}") for n in range(400)), ('"5"""', '5"')],
            "utf-16",
        ),
        ([(f'"Title\n{"word " * 14_000}"', f"Title\n{'word ' * 14_000}")], "utf-8"),
    ],
    ids=["Excel's Unicode text", "a long second line"],
)
def test_a_quoted_tsv_cell_that_the_first_64_kib_cut_is_no_bare_quote(tmp_path, rows, encoding):
    content = "id\ttext\r\n" + "".join(f"1\t{cell}\r\n" for cell, _ in rows)
    found = read(write(tmp_path / "a.tsv", content.encode(encoding)))
    assert (found.texts == [text for _, text in rows], found.faults) == (True, [])
