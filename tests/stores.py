"""Object stores on loopback: moto for s3://, and gcp-storage-emulator for gs://.

Each stands behind a proxy that pages listings, counts requests and bytes, and can be told to wait or to fail.
"""

import contextlib
import gzip
import http.client
import json
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
import requests

from tests.support import is_history

PAGE = 5


class Request(NamedTuple):
    method: str
    target: str  # The path and the query, unquoted.
    fetched: int  # Bytes in the answer's body.


@dataclass
class Store:
    url: str  # Of a new, empty bucket.
    endpoint: str
    fault: Callable = lambda method, target, body: None  # Gives an HTTP status to answer with, in place of the store.
    later_pages: int = 0
    # Gives a status, headers and a body to answer with, in place of the store.
    answer: Callable = lambda method, target, headers, body: None
    undeletable: Callable = lambda key: False  # On S3.
    objects: dict = field(default_factory=dict)  # On GCS: the emulator's own records, by name.
    delay: float = 0  # Seconds added to each request.
    requests: list[Request] = field(default_factory=list)  # Clear it to start counting anew.

    def fetched(self, name=""):
        """Bytes sent in answer to the requests that have `name` in their target."""
        return sum(each.fetched for each in self.requests if name in each.target)

    @property
    def fs(self):
        return fsspec.filesystem(self.url.partition(":")[0], use_listings_cache=False)

    def put(self, path, content):
        self.fs.pipe_file(f"{self.url}/{path}", content if isinstance(content, bytes) else content.encode())
        return f"{self.url}/{path}"

    def edit_metadata(self, path, **fields):
        """On GCS, that changes the ETag and not the generation."""
        self.objects[path].update(fields, etag=f"C{uuid.uuid4().hex}=")

    def files(self, folder):
        prefix = f"{self.url}/{folder}/".partition("://")[2]
        return {path[len(prefix) :]: self.fs.cat_file(path) for path in self.fs.find(prefix) if not is_history(path)}


class _Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # gcsfs drops a request that it no longer needs.
            super().handle()

    def forward(self):
        store, target, body = self.server.store, self.path, self._body()
        query = parse_qs(urlsplit(target).query)
        time.sleep(store.delay)
        if status := store.fault(self.command, target, body):
            return self._answer(status, {}, _error(store, status))
        if answer := store.answer(self.command, target, self.headers, body):
            return self._answer(*answer)
        if self.command == "DELETE" and store.undeletable(unquote(target).split("/", 2)[-1]):
            return self._answer(403, {}, _error(store, 403))
        if store.url.endswith("--x-s3") and (answer := _as_directory_bucket(store, query, target)):
            return self._answer(*answer)
        body, refused = _without_undeletable(store, body) if target.endswith("?delete") else (body, b"")
        if "list-type" in query and "max-keys" not in query:
            target += f"&max-keys={PAGE}"
        store.later_pages += bool(query.keys() & {"continuation-token", "pageToken"})
        headers = {k: v for k, v in self.headers.items() if k.lower() not in ("transfer-encoding", "expect")}
        if refused:
            headers = {k: v for k, v in headers.items() if k.lower() != "content-length"}
        stored = store.objects.get(unquote(urlsplit(target).path.partition("/o/")[2])) if "alt" in query else None
        is_inflated = _is_inflated(stored, self.headers)
        if is_inflated:
            headers.pop("Range", None)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, target, body, headers)
            response = upstream.getresponse()
            data = response.read()
        if self.command == "GET" and urlsplit(target).path.endswith("/o") and response.status == 200:
            data = _page(json.loads(data), int(query.get("pageToken", [0])[0]))
        if store.url.endswith("--x-s3") and "list-type" in query:
            entries = re.findall(rb"<Contents>.*?</Contents>", data, re.DOTALL)
            data = re.sub(rb"<Contents>.*?</Contents>", lambda _: entries.pop(), data, flags=re.DOTALL)  # Not sorted.
        answered = dict(response.getheaders())
        if stored:
            answered["X-Goog-Generation"] = stored["generation"]
            if is_inflated:
                data = gzip.decompress(data)
            elif stored.get("contentEncoding"):
                answered["Content-Encoding"] = stored["contentEncoding"]
        if refused:
            return self._answer(200, {}, b"<DeleteResult>%b</DeleteResult>" % refused)
        return self._answer(response.status, answered, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = forward

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _answer(self, status, headers, data):
        self.server.store.requests.append(Request(self.command, unquote(self.path), len(data)))
        self.send_response_only(status)
        own = ("connection", "transfer-encoding", *([] if self.command == "HEAD" and headers else ["content-length"]))
        for name, value in headers.items():
            if name.lower() not in own:
                self.send_header(name, value)
        if "content-length" in own:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)


def _error(store, status):
    if store.url.startswith("gs"):
        return json.dumps({"error": {"code": status, "message": "refused on purpose"}}).encode()
    code = "AccessDenied" if status == 403 else "SlowDown"
    return f"<Error><Code>{code}</Code><Message>refused on purpose</Message></Error>".encode()


def _as_directory_bucket(store, query, target):
    """Its clients ask for a session first. It lists only whole folders, from their beginning."""
    if target.endswith("?session"):
        keys = "".join(f"<{name}>dummy</{name}>" for name in ("SessionToken", "SecretAccessKey", "AccessKeyId"))
        keys += "<Expiration>2100-01-01T00:00:00Z</Expiration>"
        return 200, {}, f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>".encode()
    if "start-after" in query or not query.get("prefix", ["/"])[0].endswith("/"):
        return 400, {}, b"<Error><Code>InvalidRequest</Code><Message>not in a directory bucket</Message></Error>"
    return None


def _is_inflated(stored, headers):
    """GCS inflates a gzip-encoded object, and ignores a range, unless the client accepts gzip."""
    return bool(stored) and stored.get("contentEncoding") == "gzip" and "gzip" not in headers.get("Accept-Encoding", "")


def _without_undeletable(store, body):
    """S3 answers a bulk delete with 200, and an error for each key that it kept."""
    refused = b""
    for entry, key in re.findall(rb"(<Object><Key>(.*?)</Key></Object>)", body):
        if store.undeletable(key.decode()):
            body = body.replace(entry, b"")
            refused += b"<Error><Key>%b</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>" % key
    return body, refused


def _page(listing, start):
    """The emulator answers a listing whole, which the real service does not."""
    items = listing.get("items", [])
    more = {"nextPageToken": str(start + PAGE)} if len(items) > start + PAGE else {}
    return json.dumps(
        listing | {"items": items[start : start + PAGE]} | more | ({"prefixes": []} if start else {})
    ).encode()


@contextlib.contextmanager
def _behind_proxy(scheme, upstream, variable, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Proxy, bind_and_activate=False)
    server.request_queue_size, server.upstream = 128, upstream
    server.server_bind()
    server.server_activate()
    store = server.store = Store(f"{scheme}://bucket-{uuid.uuid4().hex[:8]}", f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv(variable, store.endpoint)
    fsspec.config.set_conf_env(fsspec.config.conf)  # In case fsspec was imported before conftest set its variables.
    fsspec.get_filesystem_class(scheme).clear_instance_cache()
    try:
        yield store
    finally:
        server.shutdown()
        server.server_close()


def serving_answers(scheme, monkeypatch):
    """The proxy with no emulator behind it, so the store's `answer` must take every request."""
    return _behind_proxy(scheme, 9, "AWS_ENDPOINT_URL" if scheme == "s3" else "STORAGE_EMULATOR_HOST", monkeypatch)


@contextlib.contextmanager
def serving_s3(monkeypatch):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        with _behind_proxy("s3", server.get_host_and_port()[1], "AWS_ENDPOINT_URL", monkeypatch) as store:
            store.fs.mkdir(store.url)
            yield store
    finally:
        server.stop()


@contextlib.contextmanager
def serving_gcs(monkeypatch):
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import create_server

    monkeypatch.setattr("http.server.HTTPServer.request_queue_size", 128)
    with (
        create_server("127.0.0.1", 0, in_memory=True) as server,
        _behind_proxy("gs", server._api._httpd.server_port, "STORAGE_EMULATOR_HOST", monkeypatch) as store,
    ):
        create_bucket(store.url.partition("://")[2], server._storage)
        store.objects = server._storage.objects.setdefault(store.url.partition("://")[2], {})
        yield store


@pytest.fixture
def s3(monkeypatch):
    with serving_s3(monkeypatch) as store:
        yield store


@pytest.fixture
def directory_bucket(s3):
    """moto has none, so the proxy makes an ordinary bucket act as one."""
    s3.url += "--use1-az4--x-s3"
    assert requests.put(f"{s3.endpoint}/{s3.url.removeprefix('s3://')}", timeout=60).ok
    return s3


@pytest.fixture
def gcs(monkeypatch):
    with serving_gcs(monkeypatch) as store:
        yield store


@pytest.fixture(params=["s3", "gcs"])
def store(request):
    return request.getfixturevalue(request.param)
