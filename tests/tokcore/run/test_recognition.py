"""An input file is known by its content, wherever it lies and whatever its times say."""

import hashlib
import itertools
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.paging import lower_limits
from tests.support import AS_CLUSTER, files_in, manifest_of, sentences, texts_in, write, write_lines
from tokcore.run import recognition, reuse
from tokcore.run.writer import UnitWriter
from tokcore.sources import reader, stored

JOB = ("run", "--min-words", 2, "--max-rejects", 9, "--max-shrink", "100%", "--workers", 1, "--json")


@pytest.fixture
def night(cli, monkeypatch, small_units):
    """A file of several units, a group of small ones, and Parquet. The function gives how many units a run did."""
    monkeypatch.setattr(reader, "UNIT_SIZES", reader.UNIT_SIZES._replace(small_file=300))
    write("in/big.txt", write_lines("in/big.txt", sentences(220)).read_bytes() + b"\xff\n")
    write("in/small-a.txt", "one two\nshort\n")
    write("in/small-b.txt", b"three four\n\xfe\n")
    pq.write_table(pa.table({"other": range(9), "text": sentences(9, 1)}), "in/table.parquet")

    def run(source="in", output="out", *flags):
        return cli(*JOB, "--input", source, "--output", output, *flags).json["units"]["processed"]

    assert run() > 3
    return run


@pytest.fixture
def opened(monkeypatch):
    """The names of the input files that are opened."""
    names, real = [], stored.StoredInput.open
    monkeypatch.setattr(stored.StoredInput, "open", lambda self: names.append(self.file.name) or real(self))
    return names


def change_in_secret(path, old, new):
    before = os.stat(path)
    write(path, Path(path).read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copied_corpus_is_read_once_and_not_tokenized(cli, night, opened):
    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("in")
    assert night("copy") == 0 and set(opened) == set(os.listdir("copy"))
    opened.clear()
    assert night("copy") == 0 and not opened
    night("copy", "clean")
    assert files_in("out") == files_in("clean")
    assert not [name for name, content in files_in("out").items() if os.path.abspath("in").encode() in content]
    assert "short" in [
        each["text"] for each in cli("inspect", "out", "--dropped", "--limit", 0, "--json").json["dropped"]
    ]
    cli("verify", "out", "--sample", 50)
    contents = {each["name"]: each["content"] for each in manifest_of("out")["inputs"]}
    for name in ("small-a.txt", "table.parquet"):
        assert contents[name] == hashlib.sha256(Path("copy", name).read_bytes()).hexdigest()


def test_a_touched_file_alone_is_read_and_nothing_is_published(cli, night, opened):
    before = os.stat("out/manifest.json").st_ino
    os.utime("in/small-a.txt", (1, 1))
    assert "short" in cli("inspect", "out", "--dropped", "--limit", 0).out
    opened.clear()
    assert (night(), night(), opened, os.stat("out/manifest.json").st_ino) == (0, 0, ["small-a.txt"], before)


@pytest.mark.parametrize(("name", "old"), [("small-a.txt", b"one two"), ("big.txt", b"0.219 ")])
def test_a_change_that_keeps_size_and_time_is_seen(night, name, old):
    before = manifest_of("out")["fingerprint"]
    change_in_secret(f"in/{name}", old, b"X" + old[1:])
    assert night() > 0 and manifest_of("out")["fingerprint"] != before
    night("in", "clean")
    assert files_in("out") == files_in("clean")


def test_a_first_run_opens_each_file_only_to_tokenize_it(cli, opened):
    write("in/a.txt", "one two")
    cli(*JOB, "--input", "in", "--output", "out")
    assert opened == ["a.txt"]


def test_a_secret_change_during_the_read_fails_the_run_and_a_chmod_does_not(cli, small_units, monkeypatch):
    write_lines("in/a.txt", sentences(60))
    make_block, meddle = reader.Block, lambda: change_in_secret("in/a.txt", b"0.0", b"X.0")
    monkeypatch.setattr(reader, "Block", lambda *given, **more: meddle() or make_block(*given, **more))
    assert "changed while it was read" in cli(*JOB, "--input", "in", "--output", "out", code=1).err
    meddle = lambda: os.chmod("in/a.txt", 0o600)  # noqa: E731
    cli(*JOB, "--input", "in", "--output", "out")
    assert texts_in("out")[0].startswith("X.0")


@pytest.mark.parametrize("stamps", [(f"{2 * 10**18 + 1} {n}" for n in itertools.count()), itertools.repeat("1 1")])
def test_a_disk_whose_stamps_prove_nothing_costs_only_reading(night, monkeypatch, stamps):
    for module in ("files", "stored"):
        monkeypatch.setattr(f"tokcore.sources.{module}.stamp_of", lambda _: next(stamps))
    assert night() == 0
    change_in_secret("in/small-a.txt", b"one", b"ONE")
    assert night() == 1 and "ONE two" in texts_in("out")


def test_no_file_is_read_within_the_tick_of_a_coarse_clock(cli, monkeypatch, opened):
    write("in/a.txt", "one two")
    for module in ("files", "stored"):
        monkeypatch.setattr(f"tokcore.sources.{module}.stamp_of", lambda found: f"{int(found.st_ctime) * 10**9} 1")
    monkeypatch.setattr(recognition.time, "sleep", lambda seconds: seconds >= 2 and opened.append("waited"))
    cli(*JOB, "--input", "in", "--output", "out")
    assert opened == ["waited", "a.txt"]


@pytest.mark.slow
def test_a_clusters_workers_compare_what_is_too_much_for_the_launcher(night, monkeypatch):
    shutil.copytree("in", "copy")
    change_in_secret("copy/small-a.txt", b"one", b"ONE")
    monkeypatch.setattr(reuse, "MOST_BYTES_ALONE", 0)
    done, finish = [], UnitWriter.finish
    monkeypatch.setattr(UnitWriter, "finish", lambda self: done.append(self) or finish(self))
    assert night("copy", "out", *AS_CLUSTER) > len(done) == 1
    night("copy", "clean")
    assert files_in("out") == files_in("clean")


@pytest.mark.slow
def test_in_a_bucket_a_checksum_spares_reading_and_other_copies_are_compared(night, store):
    for name in os.listdir("in"):
        for folder in ("first", "second"):
            store.put(f"{folder}/{name}", Path("in", name).read_bytes())
    assert night(f"{store.url}/first") == 0
    store.put("second/small-a.txt", "ONE two\nshort\n")
    store.requests.clear()
    assert night(f"{store.url}/second") == 1 and "ONE two" in texts_in("out")
    assert not store.fetched("big.txt")
    night(f"{store.url}/second", "clean")
    assert files_in("out") == files_in("clean")


@pytest.mark.slow
@pytest.mark.parametrize(("content", "units"), [(b"one two", 0), (b"ONE two", 1)])
def test_an_upload_in_parts_has_another_etag(cli, s3, content, units):
    cli(*JOB, "--input", s3.put("a/a.txt", "one two"), "--output", "out")
    place = {"Bucket": s3.url.removeprefix("s3://"), "Key": "b/a.txt"}
    place["UploadId"] = s3.fs.call_s3("create_multipart_upload", **place)["UploadId"]
    part = {"PartNumber": 1, "ETag": s3.fs.call_s3("upload_part", PartNumber=1, Body=content, **place)["ETag"]}
    s3.fs.call_s3("complete_multipart_upload", MultipartUpload={"Parts": [part]}, **place)
    assert cli(*JOB, "--input", f"{s3.url}/b", "--output", "out").json["units"]["processed"] == units
    assert texts_in("out") == [content.decode()]


@pytest.mark.slow
def test_an_equal_crc32c_alone_proves_nothing(cli, gcs):
    for folder in ("en", "de"):
        gcs.put(f"{folder}/a.txt", f"in {folder}")
        gcs.edit_metadata(f"{folder}/a.txt", md5Hash=None, crc32c="AAAAAA==")
        cli(*JOB, "--input", f"{gcs.url}/{folder}", "--output", "out")
        assert texts_in("out") == [f"in {folder}"]


@pytest.fixture
def huge(cli, small_units, monkeypatch):
    """A dataset that is planned by its sections."""
    lower_limits(monkeypatch, entries=2)
    monkeypatch.setattr(reuse, "MOST_CHECKED_SHARDS", 0)
    for number in range(12):
        write(f"in/{number:02}.txt", b"text %d\nshort\n\xff\n" % number if number % 4 == 0 else f"text {number}")
    run = (*JOB, "--input", "in", "--output", "out")
    cli(*run)
    return run


@pytest.mark.parametrize("runner", [(), pytest.param(AS_CLUSTER, marks=pytest.mark.slow)])
def test_a_huge_datasets_unchanged_sections_are_not_looked_into(cli, huge, monkeypatch, runner):
    write("in/05a.txt", "new text")
    os.remove("in/11.txt")
    read, locate = [], reuse.locate_receipts
    monkeypatch.setattr(reuse, "locate_receipts", lambda folder, path: read.append(path) or locate(folder, path))
    assert cli(*huge, *runner).json["units"] == {"processed": 1, "reused": 11, "removed": 1}
    assert len(read) <= 2 < len(manifest_of("out")["pages"]["receipts"])
    cli(*huge, "--output", "clean")
    assert files_in("out") == files_in("clean")


def test_a_huge_dataset_is_repaired_once_a_commit_has_missed_a_file(cli, huge):
    whole = files_in("out")
    next(Path("out/_tokcore/pages").glob("rejected-*")).unlink()
    assert cli(*huge).json["units"]["processed"] == 0
    next(Path("out/train").glob("03*.bin")).unlink()
    assert "Run the job again" in cli(*huge, code=1).err
    assert cli(*huge).json["units"]["processed"] == 1
    assert files_in("out") == whole
