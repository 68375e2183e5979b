import gzip
import io
import json

import pyarrow as pa
import pytest

from tests.support import sentences, write
from tests.tokcore.sources.helpers import read, refusal
from tokcore.core.errors import InputError
from tokcore.sources.files import find_files


def ipc(columns, new=pa.ipc.new_stream, rows=None, **options):
    table = pa.table(columns)
    with new(out := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return out.getvalue()


each_layout = pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file], ids=["stream", "file"])


@each_layout
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_rows_are_numbered_through_all_batches(tmp_path, new, pack, compression):
    texts = [text.encode() for text in sentences(200)]
    texts[33], texts[144] = b"\xff", b"x" * 201
    columns = {"other": [b"x"] * 200, "n": range(200), "text": pa.array(texts).view(pa.string())}
    path = write(tmp_path / "a.txt", pack(ipc(columns, new, 37, compression=compression)))
    found = read(path, [900], 500, max_record_bytes=200, keep_field=("n",))
    assert found.numbered == [(i + 1, text.decode()) for i, text in enumerate(texts) if i not in (33, 144)]
    assert found["n"] == [line - 1 for line in found["_line"]]
    assert found.faults == [(34, "invalid_encoding"), (145, "too_large")]


@each_layout
@pytest.mark.parametrize(
    "kind", [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_text_columns(tmp_path, new, kind):
    assert read(write(tmp_path / "a", ipc({"text": pa.array(["é", None, "é"], kind)}, new))).texts == ["é", "", "é"]


def test_joined_streams_are_all_read(tmp_path):
    path = write(tmp_path / "a.arrow", ipc({"text": ["a"]}) + ipc({"n": [1], "text": ["b"]}))
    assert read(path).numbered == [(1, "a"), (2, "b")]


@each_layout
def test_every_cut_fails(tmp_path, new):
    content = ipc({"text": ["a", "b"]}, new, 1)
    for size in range(4, len(content), 4):
        assert "truncated or damaged Arrow" in refusal(
            write(tmp_path / "a.arrow", content[:size]), input_format="arrow"
        )


@each_layout
def test_no_damaged_byte_ends_the_process(tmp_path, new):
    content, refused = ipc({"m": [[{"text": "a"}], [{"text": "b"}]]}, new), 0
    for at in range(0, len(content), 3):
        try:
            read(write(tmp_path / "a.arrow", content[:at] + b"\x7f" + content[at + 1 :]), text_field="m.0.text")
        except InputError:
            refused += 1
    assert refused > 30


def test_a_conversation_is_read_whole_and_counts_toward_the_limit(tmp_path):
    chats = [[{"role": "user", "content": "x" * size}, {"role": "assistant", "content": "é"}] for size in (1, 99)]
    found = read(write(tmp_path / "a.arrow", ipc({"messages": chats})), chat_field="messages", max_record_bytes=99)
    assert ([json.loads(each) for each in found["_chat"]], found.faults) == (chats[:1], [(2, "too_large")])


def saved(folder, *texts):
    """The files that `save_to_disk` writes, a shard for each text."""
    names = [f"data-{i:05}-of-{len(texts):05}.arrow" for i in range(len(texts))]
    for name, text in zip(names, texts, strict=True):
        write(folder / name, ipc({"text": [text]}))
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in names], "_split": None}))
    write(folder / "dataset_info.json", "{}")
    return folder


def test_only_the_listed_files_of_a_saved_dataset_are_data(tmp_path):
    folder = saved(tmp_path / "ds", "a", "b")
    cache = write(folder / "cache-0123.arrow", ipc({"text": ["mapped"]}))
    write(folder / "data-00000-of-00001.arrow", ipc({"text": ["of an earlier save"]}))
    for pattern in (tmp_path, folder, folder / "*", folder / "*.arrow"):
        assert read(pattern).texts == ["a", "b"]
    as_a_shell_expands = find_files(sorted(map(str, folder.iterdir())))
    assert (len(as_a_shell_expands.files), len(as_a_shell_expands.skipped)) == (2, 4)
    assert read(cache).texts == ["mapped"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data-00001-of-00002.arrow", None, "is missing"),
        ("data-00001-of-00002.arrow", "", "is empty"),
        ("state.json", '{"_data', "is damaged"),
    ],
)
def test_a_saved_dataset_must_be_whole(tmp_path, name, content, message):
    path = saved(tmp_path, "a", "b") / name
    path.unlink() if content is None else write(path, content)
    assert f"{name} {message}" in refusal(tmp_path)


def test_splits_are_mixed_only_by_name(tmp_path):
    write(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    saved(tmp_path / "train", "a")
    assert read(tmp_path).texts == ["a"]
    saved(tmp_path / "test", "b")
    for pattern in (tmp_path, tmp_path / "**/*.arrow"):
        with pytest.raises(InputError, match=rf"splits \(test, train\).*{tmp_path}/train"):
            read(pattern)
    assert len(find_files([str(tmp_path / "train"), str(tmp_path / "test")]).files) == 2
