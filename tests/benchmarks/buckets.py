"""Reading input from a bucket, with 30 ms added to each request: python -m tests.benchmarks.buckets

The bucket is a mock on loopback that serves from memory, since the emulators' own work would hide the waiting.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tests.conftest  # noqa: F401  Gives the clients dummy credentials.
from tests.stores import serving_answers
from tests.support import TOKCORE, files_in

PAGE = 1000
# Without ranges, a file is opened, read and checked by fsspec in its turn, which is what the first release did.
ONE_AT_A_TIME = (
    "from tokcore import storage; storage.open_ranges = lambda *_: None; "
    "from tokcore_beam.cli.main import console; console()"
)


class Bucket(dict):
    """Contents by name, and as much of both services' APIs as reading takes."""

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if "list-type" in query or url.path.endswith("/o"):
            return 200, {}, self._listing(query)
        is_gcs = "/storage/v1/" in url.path
        name = unquote(url.path.partition("/o/")[2] if is_gcs else url.path.split("/", 2)[-1])
        if name not in self:
            return 404, {}, b""
        if is_gcs and "alt" not in query:
            return 200, {}, json.dumps(self._resource(name)).encode()
        content, about = self[name], {"ETag": '"1"', "X-Goog-Generation": "1"}
        if method == "HEAD":
            return 200, about | {"Content-Length": str(len(content))}, b""
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", "")):
            return 206, about, content[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, about, content

    def _resource(self, name):
        return {"name": name, "size": str(len(self[name])), "generation": "1", "etag": "CAEQAQ=="}

    def _listing(self, query):
        start = int(query.get("continuation-token") or query.get("pageToken") or 0)
        stop = start + int(query.get("max-keys") or query.get("maxResults") or PAGE)
        names = sorted(name for name in self if name.startswith(query.get("prefix", "")))
        page, token = names[start:stop], str(stop) if names[stop:] else ""
        if "list-type" not in query:
            return json.dumps({"items": list(map(self._resource, page)), "nextPageToken": token or None}).encode()
        entries = (f'<Contents><Key>{n}</Key><Size>{len(self[n])}</Size><ETag>"1"</ETag></Contents>' for n in page)
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>" * bool(token)
        return f"<ListBucketResult>{''.join(entries)}{more}</ListBucketResult>".encode()


def make_bucket(files, megabytes):
    rng = random.Random(0)
    bucket = Bucket({f"small/{number:05}.txt": rng.randbytes(1000).hex().encode() for number in range(files)})
    texts = [rng.randbytes(500).hex() for _ in range(megabytes * 1000)]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), sink, row_group_size=10_000)
    bucket.update({"large.txt": "\n".join(texts).encode(), "large.parquet": sink.getvalue().to_pybytes()})
    return bucket


def measure(store, command, path, release=None):
    """Seconds for the whole process, requests, bytes fetched, and a hash of the ids."""
    store.requests.clear()
    environment = os.environ | ({"PYTHONPATH": f"{release}{os.pathsep}{release}/pipelines"} if release else {})
    with tempfile.TemporaryDirectory() as home:
        job = [
            "run",
            "--input",
            f"{store.url}/{path}",
            "--output",
            "out",
            "--tokenizer",
            "bytes",
            "--dtype",
            "uint16",
            "--quiet",
        ]
        started = time.perf_counter()
        subprocess.run([*command, *job], cwd=home, env=environment, check=True)
        seconds = time.perf_counter() - started
        ids = [hash(content) for _, content in sorted(files_in(home, "out/train/*.bin").items())]
    return seconds, len(store.requests), store.fetched(), ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to compare with, in place of one file at a time")
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument("--megabytes", type=int, default=100, help="of the large file")
    parser.add_argument("--stores", nargs="+", choices=["s3", "gs"], default=["s3", "gs"])
    options = parser.parse_args()
    bucket, release = make_bucket(options.files, options.megabytes), options.release and options.release.resolve()
    before = TOKCORE if release else [sys.executable, "-c", ONE_AT_A_TIME]
    print(f"| store | input | now | {'the release' if release else 'one at a time'} | result |\n" + "| --- " * 5 + "|")
    missed = False
    for scheme in options.stores:
        with pytest.MonkeyPatch.context() as patch, serving_answers(scheme, patch) as store:
            store.answer, store.delay = bucket.answer, 0.03
            for path in ("small", "large.txt", "large.parquet"):
                now, then = measure(store, TOKCORE, path), measure(store, before, path, release)
                if now[3] != then[3] or not now[3]:
                    sys.exit(f"The ids of {path} differ.")
                cells = [f"{each[0]:.1f} s, {each[1]:,} requests, {each[2] / 1e6:.1f} MB" for each in (now, then)]
                if path == "small":
                    ratio, what = then[0] / now[0], f"{options.files:,} small files"
                    result, missed = f"{ratio:.1f} times the rate", missed or ratio < 10
                else:
                    ratio, what = now[2] / len(bucket[path]), f"{path}, {len(bucket[path]) / 1e6:.1f} MB"
                    result, missed = f"{ratio:.3f} times its size fetched", missed or ratio > 1.1
                print(f"| {scheme} | {what} | {' | '.join(cells)} | {result} |", flush=True)
    sys.exit("Missed a goal: 10 times the rate, or at most 1.1 times the size." if missed else 0)


if __name__ == "__main__":
    main()
