"""Training straight from a bucket."""

import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tokcore
from tests.datasets import KINDS, plain, write_dataset
from tests.support import files_in
from tokcore.core.ragged import Ragged, offsets_of

pytestmark = pytest.mark.slow


def upload(store, folder, name="out"):
    for path, content in files_in(folder).items():
        store.put(f"{name}/{path}", content)
    return f"{store.url}/{name}"


def documents(folder, count, mean_length, seed=0, **how):
    """The folder, and each record's ids."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 2 * mean_length, count, np.int32)
    ids = Ragged(rng.integers(0, 50_000, lengths.sum(), np.int32), offsets_of(lengths)).to_arrow()
    table = pa.table({"input_ids": ids, "_length": lengths, "_line": np.arange(count)})
    return write_dataset(folder, table, at_once=20_000, **how), ids


def ids_of(records):
    return [record["input_ids"].tolist() for record in records]


def opened(store, url, **how):
    data = tokcore.open_dataset(url, **how)
    store.requests.clear()
    return data


@pytest.mark.parametrize("kind", ["plain", "packed with labels", "nanogpt", "parquet pairs"])
def test_the_records_are_those_that_were_written(gcs, tmp_path, kind):
    stored, expected, how = KINDS[kind](random.Random(0), 12)
    url = upload(gcs, write_dataset(tmp_path / "out", stored, shards=2, **how))
    places = ids_of(tokcore.open_dataset(tmp_path / "out").shuffled(1))
    for data in (tokcore.open_dataset(url), tokcore.open_dataset(url, cache=tmp_path / "cache")):
        assert plain(data) == expected
        assert plain(data[::-2]) == expected[::-2]
        assert ids_of(data.shuffled(1)) == places
        assert [ids.tolist() for batch in data.batches(5) for ids in batch["input_ids"]] == [
            each["input_ids"] for each in expected
        ]


def test_a_loader_goes_on_in_a_bucket_from_the_state_of_a_local_copy(gcs, tmp_path):
    folder, _ = documents(tmp_path, 30, 4, shards=2)
    local, remote = (tokcore.open_dataset(each).loader(4, seed=1) for each in (folder, upload(gcs, folder)))
    next(iter(local))
    remote.load_state_dict(local.state_dict())
    assert plain(remote) == plain(local) != []


@pytest.mark.parametrize(("format", "dtype", "most"), [("bin", "int32", 10_000), ("nanogpt", "uint16", 1_000_000)])
def test_one_record_of_a_large_shard_fetches_little(store, tmp_path, format, dtype, most):
    folder, ids = documents(tmp_path, 400_000, 3, format=format, dtype=dtype)
    data = opened(store, upload(store, folder))
    assert data[234_567]["input_ids"].tolist() == ids[234_567].as_py()
    assert store.fetched() < most < sum(map(len, files_in(folder).values())) / 2


def test_reads_in_order_take_few_requests_and_shuffled_ones_few_bytes(gcs, tmp_path):
    folder, ids = documents(tmp_path, 3000, 100)
    url, size, expected = upload(gcs, folder), ids.values.nbytes, ids.to_pylist()

    def as_second_of_two_workers(data):
        return [record for start in range(10, 3000, 20) for record in data.__getitems__(range(start, start + 10))]

    for read, wanted, share in (
        (list, expected, 1),
        (lambda data: [data[index] for index in range(3000)], expected, 1),
        (lambda data: data[::-1], expected[::-1], 1),
        (lambda data: data[1::4], expected[1::4], 1),
        (lambda data: data.for_rank(1, 3), expected[1000:2000], 1 / 3),
        (as_second_of_two_workers, [each for i, each in enumerate(expected) if i % 20 >= 10], 1),
    ):
        assert ids_of(read(opened(gcs, url))) == wanted
        assert len(gcs.requests) < 20 and gcs.fetched() < 1.15 * share * size
    records = list(opened(gcs, url).shuffled(1)[:50])
    assert gcs.fetched() < 1.1 * sum(each["input_ids"].nbytes for each in records) + 5000
    assert len(gcs.requests) <= 2 * 50 + 3


def test_a_shuffled_batch_is_fetched_all_at_once(gcs, tmp_path):
    folder, ids = documents(tmp_path, 100, 10)
    data, together = opened(gcs, upload(gcs, folder)), threading.Barrier(4, timeout=60)

    def wait_for_the_others(method, target, body):
        if ".bin" in target:
            together.wait()

    gcs.fault = wait_for_the_others
    assert ids_of(data.__getitems__([70, 3, 41, 40])) == ids.take([70, 3, 41, 40]).to_pylist()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_a_cache(s3, tmp_path, start):
    folder, ids = documents(tmp_path / "out", 100, 3000, shards=2)
    data = opened(s3, upload(s3, folder), cache=tmp_path / "cache", cache_bytes=1e9)
    data[0]
    with ProcessPoolExecutor(2, multiprocessing.get_context(start)) as pool:
        parts = pool.map(list, [data.for_rank(rank, 2) for rank in range(2)])
        assert [each for part in parts for each in ids_of(part)] == ids.to_pylist()
    s3.requests.clear()
    assert sorted(ids_of(pickle.loads(pickle.dumps(data.shuffled(1))))) == sorted(ids.to_pylist())
    assert s3.fetched("part-") < ids.values.nbytes / 10  # Two workers can take one slot, though seldom.


@pytest.mark.parametrize("pattern", ["train/*.bin", "train/*.idx", "_tokcore/sidecars/*/*"])
def test_a_file_that_is_cut_short_or_gone_is_named(gcs, tmp_path, pattern):
    url = upload(gcs, write_dataset(tmp_path, [{"input_ids": [1, 2, 3]}] * 2))
    [(path, content)] = files_in(tmp_path, pattern).items()
    gcs.put(f"out/{path}", content[:20])
    with pytest.raises(tokcore.TokcoreError, match=f"{Path(path).name} has 20 bytes, not"):
        tokcore.open_dataset(url)[1]
    gcs.fs.rm_file(f"{url}/{path}")
    with pytest.raises(tokcore.TokcoreError, match=f"{Path(path).name} is missing"):
        tokcore.open_dataset(url)[1]


def test_a_refusal_is_not_taken_for_damage_and_a_later_read_works(gcs, tmp_path):
    stored, expected, how = KINDS["padded"](random.Random(0), 2)
    data = tokcore.open_dataset(upload(gcs, write_dataset(tmp_path, stored, **how)))
    data._shards.reader(0)
    gcs.fault = lambda method, target, body: 403 if "sidecars" in target else None
    with pytest.raises(tokcore.TokcoreError, match="Check access"):
        data[0]
    gcs.fault = lambda *_: None
    assert plain(data) == expected


@pytest.mark.parametrize(
    "how",
    [
        {"cache_bytes": 1e9},
        {"cache": "gs://a/b"},
        {"cache": True},
        *({"cache": "c", "cache_bytes": size} for size in (50, "5GB")),
    ],
)
def test_a_wrong_cache_setting_is_refused(how):
    with pytest.raises(tokcore.TokcoreError, match="`cache"):
        tokcore.open_dataset("nowhere", **how)
