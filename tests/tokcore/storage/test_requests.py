"""What reading, listing and copying ask of a store."""

import os
import random
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokcore import storage
from tokcore.core.columns import TEXT
from tokcore.core.units import UnitSizes
from tokcore.sources import reader
from tokcore.sources.files import find_files
from tokcore.sources.options import ReadOptions
from tokcore.sources.streams import InputStream
from tokcore.storage import ranges


def read(units):
    blocks = (block for unit in units for block in reader.read_unit(unit, reader.Reading(ReadOptions())))
    return [text for block in blocks for text in block.records[TEXT].to_pylist()]


def test_small_files_take_one_request_each_and_wait_together(store):
    texts = [f"file {number:02}" for number in range(12)]
    for text in texts:
        store.put(f"in/{text}.txt", text)
    units = reader.plan_units(find_files([f"{store.url}/in"]).files)
    store.requests.clear()
    everyone = threading.Barrier(len(texts), timeout=30)
    store.fault = lambda *_: everyone.wait() and None  # No request is answered until all have come.
    assert read(units) == texts
    assert len(store.requests) == len(texts) and not everyone.broken


@pytest.mark.parametrize("kind", ["txt", "parquet"])
def test_a_large_file_is_fetched_about_once(store, monkeypatch, kind):
    monkeypatch.setattr(reader, "UNIT_SIZES", UnitSizes(4 << 20, 4 << 20))
    rng = random.Random(0)
    texts = [rng.randbytes(500).hex() for _ in range(11_000)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), sink, 1500, compression="none")
    content = "\n".join(texts).encode() if kind == "txt" else sink.getvalue().to_pybytes()
    units = reader.plan_units(find_files([store.put(f"a.{kind}", content)]).files)
    store.requests.clear()
    assert read(units) == texts
    assert len(units) == 3 and len(store.requests) <= 8 * len(units)
    assert store.fetched() <= 1.1 * len(content)


@given(
    st.lists(st.tuples(st.none() | st.integers(0, 260), st.integers(0, 90))), st.integers(0, 250), st.integers(0, 99)
)
def test_any_reads_give_the_files_bytes(reads, start, length):
    content = bytes(range(250))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "_WHOLE_BYTES", 0)
        file = ranges.RangedFile(lambda first, stop: (content[first:stop], None), 250, range(start, start + length))
        stream = InputStream(file, "a", 250)
        for position, size in reads:
            position = stream.tell() if position is None else position
            assert stream.read_at(position, size) == content[position : position + size]


def test_an_answer_that_breaks_off_is_asked_for_again(s3, monkeypatch):
    from aiobotocore.response import StreamingBody

    units, real = reader.plan_units(find_files([s3.put("a.txt", "whole")]).files), StreamingBody.read

    def fail_once(*_, **__):
        monkeypatch.setattr(StreamingBody, "read", real)
        raise ConnectionResetError

    monkeypatch.setattr(StreamingBody, "read", fail_once)
    assert read(units) == ["whole"] and StreamingBody.read is real


def test_a_glob_lists_only_its_literal_prefix(store):
    for name in ("big.txt", "bird/a.txt", "bit.csv", *(f"other-{number}.txt" for number in range(6))):
        store.put(name, "x")
    store.requests.clear()
    assert [file.name for file in find_files([f"{store.url}/bi*.txt"]).files] == ["big.txt"]
    listings = [each.target for each in store.requests if "prefix=" in each.target]
    assert listings and all("prefix=bi" in target for target in listings) and not store.later_pages


def test_a_copy_is_one_request(store):
    source = store.put("a b+.bin", "x")
    store.requests.clear()
    storage.move(source, f"{store.url}/b")
    assert len(store.requests) == 1 and storage.read_bytes(f"{store.url}/b") == b"x"


def test_an_object_too_large_for_one_copy_goes_in_parts(s3, monkeypatch):
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 0)
    refusal = 400, {}, b"<Error><Code>InvalidRequest</Code><Message>The copy source is too large</Message></Error>"
    s3.answer = lambda method, target, headers, body: "x-amz-copy-source" in headers and "?" not in target and refusal
    storage.move(s3.put("a", "x"), f"{s3.url}/b")
    assert storage.read_bytes(f"{s3.url}/b") == b"x"


def test_the_users_settings_for_botocore_stay(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 77}})
    config = storage.filesystem(s3.url).s3.meta.config
    assert config.read_timeout == 77 and config.max_pool_connections >= storage.files.CONCURRENT_REQUESTS


@pytest.mark.parametrize("is_local", [True, False])
def test_only_a_draft_that_stays_on_the_disk_is_pushed_there(tmp_path, monkeypatch, is_local):
    calls = []
    monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: calls.append(arguments), raising=False)
    monkeypatch.setattr(os, "POSIX_FADV_DONTNEED", 4, raising=False)
    with storage.Draft(str(tmp_path / "a") if is_local else None) as draft:
        draft.write(bytes(5 << 20))
    assert bool(calls) == is_local
