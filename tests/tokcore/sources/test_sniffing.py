import gzip
import io
import pickle
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import write
from tests.tokcore.sources.helpers import read, refusal
from tests.tokcore.sources.test_arrow import ipc
from tests.tokcore.sources.test_compression import PACKERS
from tests.tokcore.sources.test_wet import record
from tokcore.core.errors import InputError

JSONL = b'{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n'


def zipped(name):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr(name, "text")
    return out.getvalue()


def tarred():
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return out.getvalue()


def parquet():
    pq.write_table(pa.table({"text": ["a", "b"], "label": [1, 0]}), out := io.BytesIO())
    return out.getvalue()


FOREIGN = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "zip archive": zipped("a.txt"),
    "Excel": zipped("[Content_Types].xml"),
    "tar archive": gzip.compress(tarred()),
    "PDF": b"%PDF-1.7\n1 0 obj\n",
    "pickle": pickle.dumps(["a"]),
    "binary file": random.Random(0).randbytes(3000),
    "--encoding utf-16": "no mark\n".encode("utf-16-le"),
    "inside a gzip": gzip.compress(gzip.compress(JSONL)),
}


@pytest.mark.parametrize("what", FOREIGN)
@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a"])
def test_a_foreign_file_is_called_what_it_is(tmp_path, what, name):
    assert what in refusal(write(tmp_path / name, FOREIGN[what])).removeprefix(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", JSONL),
        ("part-00000", JSONL),
        ("c4-train.00000-of-01024.json.gz", gzip.compress(JSONL)),
        ("a.jsonl", b'[{"text": "a"},\n{"text": "b"}]'),
        ("a.data", b"id,text\n1,a\n2,b\n"),
        ("a.csv", parquet()),
        ("news.en-00001-of-00100", b"a\nb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names(tmp_path, name, content):
    assert read(write(tmp_path / name, content)).texts == ["a", "b"]


@pytest.mark.parametrize(
    "first",
    ["PAR1 is a gene", "BZh9 what", "[1] A note", "{braces}", "text", "Some text, more", "a\0b", "GIF89a is old"],
)
def test_prose_that_begins_like_something_else(tmp_path, first):
    assert read(write(tmp_path / "a", f"{first}\ncafé\n")).texts == [first, "café"]


def test_input_format_overrules_name_and_content(tmp_path):
    assert read(write(tmp_path / "a.jsonl", JSONL), input_format="text").texts == JSONL.decode().splitlines()
    assert read(write(tmp_path / "a.txt", JSONL), input_format="jsonl").texts == ["a", "b"]


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv", "a.gz"])
@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", gzip.compress(b"")], ids=["bare", "mark", "gzip"])
def test_an_empty_file_has_no_records(tmp_path, name, content):
    found = read(write(tmp_path / name, content), label_field="label")
    assert (found.records, found.rejects) == ([], [])


SEEDS = [
    ("a.jsonl", JSONL),
    ("a.json", b'[{"text": "a", "label": [1]},\n {"text": "\\"", "label": 2}]'),
    ("a.json", b'{\n "text": "a", "label": 1\n}\n{"text": "b"}'),
    ("a.csv", b'sep=,\ntext,label\n"a\n""b""",1\nc,2\n'),
    ("a.csv", b'text, label\n"a", 1\nc, "2"\n'),
    ("a.tsv", b'text\tlabel\n"a\t1\nb"\t2\n'),
    ("a.txt", "a\n\nb é\r\n".encode("utf-16")),
    ("a", b"a\n\nb\r\nc"),
    ("a.parquet", parquet()),
    ("a.wet", record("a\nb", more="Label: 1\n") + record("c")),
    ("a.arrow", ipc({"text": ["a", "b"], "label": [1, 0]}, rows=1)),
    ("a.feather", ipc({"text": ["a", "b"], "label": [1, 0]}, pa.ipc.new_file)),
    *((f"a.{suffix}", pack(JSONL)) for suffix, pack in PACKERS.items()),
]
SPLINTERS = [*(bytes([byte]) for byte in b'"\\,;\t\n\r []{}\0\xff'), b'""', b"\xef\xbb\xbf", b"text", b"NaN", b""]
OPTIONS = [
    {},
    {"label_field": "label", "keep_field": ("text",)},
    {"columns": "text,label"},
    {"records": "paragraph"},
    {"encoding": "utf-16"},
    {"encoding": "shift_jis", "records": "file"},
    {"max_record_bytes": 5},
    *({"input_format": name} for name in ("jsonl", "csv", "parquet", "arrow", "wet")),
    {"separator": "b"},
    {"quoting": "none"},
    {"text_template": "{text} {label.0}"},
    {"text_template": "{label}: {text}"},
]


def fuzz(folder, seeds):
    """How many mangled files were read. Any error but an InputError escapes."""
    results = 0
    for seed in seeds:
        rng = random.Random(seed)
        name, content = rng.choice(SEEDS)
        for _ in range(rng.randrange(1, 5)):
            at = rng.randrange(len(content) + 1)
            splinter = rng.choice([*SPLINTERS, rng.randbytes(1), rng.randbytes(1), rng.choice(SEEDS)[1][:9]])
            content = content[:at] + splinter + content[at + rng.choice([0, 1, 1, 1, 3, 99]) :]
        path, options = write(folder / name, content), rng.choice([{}, OPTIONS[1], rng.choice(OPTIONS)])
        try:
            whole = read(path, **options)
            cut = read(path, rng.sample(range(60), 2), rng.randrange(1, 20), **options)
        except InputError as error:
            assert name in str(error), seed
            continue
        assert (cut.records, cut.faults) == (whole.records, whole.faults), (seed, content, options)
        results += 1
    return results


@pytest.mark.slow
def test_any_bytes_give_the_same_result_however_cut_or_a_tokcore_error(tmp_path):
    assert 200 < fuzz(tmp_path, range(1000)) < 800
