"""Input from web servers on loopback, of every degree of helpfulness."""

import gzip
import hashlib
import io
import re
import threading
from base64 import b64encode
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import files_in, manifest_of, sentences, texts_in, write
from tokcore import storage
from tokcore.core.errors import UsageError

RUN = ("run", "--tokenizer", "bytes", "--output", "out", "--json", "--input")
PAGE = b"<!DOCTYPE html>\n<html><body>Please sign in</body></html>"
SERVERS = {
    "helpful": {"etag": '"{}"', "ranges": True},
    "no ranges": {"etag": '"{}"'},
    "weak etag": {"etag": 'W/"same"', "ranges": True},
    "only a time": {"headers": {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, "ranges": True},
    "chunked": {"framing": "chunked"},
    "no length": {"framing": "close"},
    "always gzip": {"etag": '"{}"', "ranges": True, "gzips": True},
}


@dataclass
class Site:
    url: str
    files: dict = field(default_factory=dict)
    etag: str = ""
    ranges: bool = False
    gzips: bool = False
    framing: str = "length"
    headers: dict = field(default_factory=dict)
    before: object = lambda request: None  # May give a status and headers to answer with.
    sent: object = lambda body: body  # What arrives of a body.
    requests: list = field(default_factory=list)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        site = self.server.site
        site.requests.append(self.headers.get("Range"))
        body, status, headers = site.files.get(self.path), 200, dict(site.headers)
        if (instead := site.before(self)) or body is None:
            (status, headers), body = instead or (404, {}), PAGE
        else:
            headers |= {"ETag": site.etag.format(hashlib.md5(body).hexdigest())} if site.etag else {}
            if site.gzips:
                body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
            if site.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                first, last = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
                headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
                status, body = 206 if body else 416, body[first : last + 1]
        if site.framing == "length":
            headers["Content-Length"] = len(body)
        elif site.framing == "chunked":
            headers["Transfer-Encoding"] = "chunked"
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.send_response_only(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(site.sent(body))


@pytest.fixture
def site(monkeypatch, tmp_path):
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tokcore.storage.clients._WAITS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.site
        server.shutdown()


@pytest.mark.parametrize("kind", SERVERS)
def test_a_file_is_read_whole_and_a_change_at_equal_size_is_seen(cli, site, small_units, kind):
    vars(site).update(SERVERS[kind])
    texts, urls = sentences(300), [f"{site.url}/a.txt", f"{site.url}/empty.txt"]
    site.files = {"/a.txt": "\n".join(texts).encode(), "/empty.txt": b""}
    assert (cli(*RUN, *urls).json["units"]["processed"] > 2) == (kind == "helpful")
    assert texts_in("out") == texts
    assert cli(*RUN, *urls).json["units"]["processed"] == 0
    site.files["/a.txt"] = "\n".join(texts[::-1]).encode()
    cli(*RUN, *urls)
    assert texts_in("out") == texts[::-1]


@pytest.mark.parametrize("kind", ["helpful", "always gzip"])
def test_redirects_queries_and_formats_that_need_seeking(cli, site, kind):
    vars(site).update(SERVERS[kind])
    pq.write_table(pa.table({"text": ["from parquet"]}), table := io.BytesIO())
    site.files = {"/b?x=1": table.getvalue(), **{f"/a.csv?page={n}": b"text\npage %d\n" % n for n in (1, 2)}}
    site.before = lambda request: request.path == "/moved.parquet" and (302, {"Location": "/b?x=1"})
    cli(*RUN, *(f"{site.url}/{name}" for name in ("moved.parquet", "a.csv?page=1", "a.csv?page=2")))
    assert texts_in("out") == ["from parquet", "page 1", "page 2"]
    assert [each["name"] for each in manifest_of("out")["inputs"]] == ["moved.parquet", "a.csv", "page=2/a.csv"]


@pytest.mark.parametrize("kind", ["helpful", "chunked"])
def test_an_answer_that_is_not_the_file_leaves_the_dataset_as_it_was(cli, site, kind):
    vars(site).update(SERVERS[kind], files={"/a.txt": b"one\ntwo\n"})
    cli(*RUN, url := f"{site.url}/a.txt")
    before = files_in("out")
    for status, said in [(404, "No input files"), (403, "403"), (401, ".netrc"), (503, "503"), (202, "sent no file")]:
        site.before = lambda request, status=status: (status, {})
        assert said in cli(*RUN, url, code=1).err
    site.before, site.files["/a.txt"] = lambda request: None, PAGE
    assert "gives a web page" in cli(*RUN, url, code=1).err
    assert "cannot be listed" in cli(*RUN, f"{site.url}/*.txt", code=1).err
    assert files_in("out") == before


@pytest.mark.parametrize("kind", ["helpful", "no ranges", "chunked"])
def test_passing_errors_and_answers_that_break_off_are_tried_again(cli, site, kind):
    vars(site).update(SERVERS[kind], files={"/a.txt": "\n".join(texts := sentences(100)).encode()})
    site.before = lambda request: len(site.requests) % 3 == 1 and (503, {})
    site.sent = lambda body: body[:500] if len(site.requests) % 3 == 2 else body
    cli(*RUN, f"{site.url}/a.txt")
    assert texts_in("out") == texts


@pytest.mark.parametrize("kind", ["helpful", "no length"])
def test_a_file_that_differs_between_two_requests_fails_the_run(cli, site, kind):
    vars(site).update(SERVERS[kind])
    site.before = lambda request: site.files.update({"/a.txt": b"line\n" * (900 - len(site.requests))})
    site.files["/a.txt"] = b"line\n" * 900
    assert "changed while it was read" in cli(*RUN, f"{site.url}/a.txt", code=1).err


def test_a_gzip_transfer_that_is_cut_short_fails_the_run(cli, site):
    vars(site).update(gzips=True, framing="close", files={"/a.txt": "\n".join(sentences(300)).encode()})
    site.sent = lambda body: body[:-100]
    assert "end-of-stream" in cli(*RUN, f"{site.url}/a.txt", code=1).err


@pytest.mark.parametrize("kind", ["helpful", "no ranges"])
def test_a_part_of_a_file(site, kind):
    vars(site).update(SERVERS[kind], files={"/a": b"0123456789"})
    assert (storage.read_bytes(f"{site.url}/a", 2, 5), storage.read_bytes(f"{site.url}/a", 8)) == (b"234", b"89")


def test_a_login_comes_from_netrc_and_a_signature_from_a_redirect_is_not_shown(cli, site):
    write("netrc", "machine 127.0.0.1 login jo password hunter2")
    site.files, login = {"/a.txt": b"private"}, "Basic " + b64encode(b"jo:hunter2").decode()
    site.before = lambda request: request.headers.get("Authorization") != login and (401, {})
    cli(*RUN, f"{site.url}/a.txt")
    assert texts_in("out") == ["private"]
    site.before = lambda request: (403, {}) if "?" in request.path else (302, {"Location": "/b?sig=hunter2"})
    assert "hunter2" not in cli(*RUN, f"{site.url}/a.txt", code=1).err


@pytest.mark.parametrize(
    "url",
    [
        "http://jo:hunter2@HOST/a.txt",
        "http://hunter2@HOST/a.txt",
        "http://HOST/a.txt?token=hunter2",
        "http://HOST/a.txt?X-Amz-Expires=60&X-Amz-Signature=hunter2",
        "http://HOST/a.txt?t=hunter2hunter2hunter2hunter2",
        "s3://AKIA:ab/hunter2@bucket/a.txt",
    ],
)
@pytest.mark.parametrize("flag", ["--input", "--output", "--tokenizer"])
def test_a_url_with_credentials_is_refused_and_not_repeated(cli, site, url, flag):
    flags = {"--input": write("a.txt", "a"), "--output": "out", "--tokenizer": "bytes"}
    flags[flag] = url.replace("HOST", site.url.removeprefix("http://"))
    result = cli("run", *(each for pair in flags.items() for each in pair), "--json", code=2)
    assert "credentials" in result.err and "hunter2" not in result.err + result.out
    assert not site.requests and not Path("out").exists()


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org:8443/@jo/a@b.txt?download=true",
        "https://example.org/a.txt?ref=" + "0a" * 20,
        "hf://datasets/owner/name@refs/pr/1/a:b@c.txt",
        "s3://bucket/key=1/a:b@c?token=*",
        "abfs://container@account/a.txt",
    ],
)
def test_other_urls_are_taken(url):
    assert storage.absolute(url) == url


def test_a_tokenizer_is_refused_since_its_configuration_cannot_be_found(site):
    from tokcore import load_tokenizer

    site.files["/tokenizer.json"] = b"{}"
    with pytest.raises(UsageError, match="Cannot list"):
        load_tokenizer(f"{site.url}/tokenizer.json")
