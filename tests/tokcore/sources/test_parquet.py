import datetime
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import sentences, write
from tests.tokcore.sources.helpers import read, refusal
from tokcore.core.errors import InputError
from tokcore.sources import stored
from tokcore.sources.formats import parquet
from tokcore.sources.streams import InputStream


def save(path, columns, **how):
    pq.write_table(pa.table(columns), path, **how)
    return path


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_text_columns(tmp_path, kind):
    found = read(save(tmp_path / "no-suffix", {"text": pa.array(["é", None, "b", "é"], kind)}))
    assert found.numbered == [(1, "é"), (2, ""), (3, "b"), (4, "é")]


@pytest.mark.parametrize("step", [97, 1000, 10_000])
def test_units_share_out_the_row_groups(tmp_path, step):
    texts = [text.encode() for text in sentences(500)]
    texts[333], texts[444] = b"\xff", b"x" * 201
    path = save(tmp_path / "a.parquet", {"text": pa.array(texts).view(pa.string())}, row_group_size=37)
    found = read(path, range(0, 50_000, step), 500, max_record_bytes=200)
    assert found.numbered == [(i + 1, text.decode()) for i, text in enumerate(texts) if i not in (333, 444)]
    assert found.faults == [(334, "invalid_encoding"), (445, "too_large")]


def test_only_the_wanted_columns_are_read(tmp_path, monkeypatch):
    sizes, original = [], InputStream.read
    monkeypatch.setattr(stored, "_read_through", lambda *_: None)  # The rest of a local file is only hashed.
    monkeypatch.setattr(InputStream, "read", lambda self, size=-1: sizes.append(size) or original(self, size))
    large = [f"{i:02000}" for i in range(1000)]
    columns = {"meta": [{"body": "a", "html": each} for each in large], "image": large}
    assert read(save(tmp_path / "a.parquet", columns, compression="none"), text_field="meta.body").texts == ["a"] * 1000
    assert sum(sizes) < 300_000


@pytest.mark.parametrize(("length", "most_batches"), [(1, 12), (20_000, 500)])
def test_batches_fit_the_block_size_however_well_rows_compress(tmp_path, length, most_batches):
    path = save(tmp_path / "a.parquet", {"text": ["x" * length] * 2000})
    batches = list(parquet._read_group(pq.ParquetFile(path), 0, ["text"], 100_000))
    assert max(batch.nbytes for batch in batches) <= 110_000
    assert len(batches) <= most_batches


def test_types_that_json_lacks(tmp_path):
    columns = {
        "text": ["a", "b"],
        "label": pa.array([1, 0], pa.int8()),
        "day": [datetime.date(2024, 1, 2), None],
        "hash": pa.array([2**64 - 1, 1], pa.uint64()),
        "score": pa.array([0.5, None], pa.float32()),
        "unset": pa.array([None, None], pa.int32()),
        "tags": [["x"], []],
    }
    found = read(save(tmp_path / "a.parquet", columns), label_field="label", keep_field=tuple(columns)[2:])
    assert [found[name] for name in list(columns)[1:]] == [
        [1, 0],
        ["2024-01-02", None],
        ["18446744073709551615", "1"],
        [0.5, None],
        [None, None],
        [["x"], []],
    ]
    assert found.types["unset"] == "int"


def test_no_damaged_byte_of_a_footer_ends_the_process(tmp_path):
    content = save(tmp_path / "a.parquet", {"text": ["a", "b"]}, store_schema=False).read_bytes()
    refused = 0
    for at in range(len(content) - pq.read_metadata(tmp_path / "a.parquet").serialized_size - 8, len(content)):
        for byte in (0, 2):
            try:
                assert (
                    len(read(write(tmp_path / "b.parquet", content[:at] + bytes([byte]) + content[at + 1 :])).texts)
                    == 2
                )
            except InputError:
                refused += 1
    assert refused > 50


def test_refusals(tmp_path):
    assert "it has id, body" in refusal(save(tmp_path / "a.parquet", {"id": [1], "body": ["a"]}))
    assert "int64" in refusal(tmp_path / "a.parquet", text_field="id")
    pq.write_table(
        pa.table({"text": sentences(50)}), whole := io.BytesIO(), write_page_checksum=True, compression="none"
    )
    content = whole.getvalue()
    for damaged in (content[:-1], content[:-20], content[:4], content[:100] + b"?" + content[101:]):
        assert "truncated or damaged Parquet" in refusal(write(tmp_path / "b.parquet", damaged))


def chats_with(values):
    """Conversations of one message each, which has one of the values beside its role and content."""
    columns = [pa.array(["user"] * len(values)), pa.array(["hi"] * len(values)), values]
    messages = pa.StructArray.from_arrays(columns, ["role", "content", "more"])
    return {"chat": pa.ListArray.from_arrays(range(len(values) + 1), messages)}


def test_a_conversation_with_the_timestamps_of_pandas(tmp_path):
    path = save(tmp_path / "a.parquet", chats_with(pa.array([86_400 * 10**9], pa.timestamp("ns"))))
    assert read(path, chat_field="chat")["_chat"] == ['[{"role":"user","content":"hi","more":"1970-01-02T00:00:00"}]']


@pytest.mark.parametrize(
    "values",
    [pa.array([None, 2**62, 0], pa.timestamp("us")), pa.array([None, b"\xff", b"a"]).view(pa.string())],
    ids=["past the year 9999", "not UTF-8"],
)
def test_a_value_in_a_conversation_that_cannot_be_read_costs_only_its_row(tmp_path, values):
    found = read(save(tmp_path / "a.parquet", chats_with(values)), chat_field="chat")
    assert (found["_line"], found.faults) == ([1, 3], [(2, "wrong_type")])
    assert found["_chat"][0] == '[{"role":"user","content":"hi"}]'
