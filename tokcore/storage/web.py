"""Files on a web server, which need not say how large they are, tell when they change, or send a part of one."""

import contextlib
import gzip
import hashlib
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from typing import Any, BinaryIO
from urllib.parse import urlsplit

from tokcore.core.errors import InputError
from tokcore.core.units import BY_CONTENT
from tokcore.storage.clients import CONCURRENT_REQUESTS, patiently

_TIMEOUT_SECONDS = 60
_HEAD_BYTES = 1024
_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*<(!doctype\s+html|html|head)\b", re.I | re.S)
_PAGE_SUFFIXES = (".html", ".htm", ".xhtml")


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def size_and_version(url: str) -> tuple[int, str]:
    """Only a strong ETag is trusted: Last-Modified counts whole seconds, and a weak ETag allows other bytes.

    Without one, or without ranges, the whole file is fetched, and its hash is its version.
    """

    def look() -> tuple[int, str]:
        with _get(url, 0, _HEAD_BYTES) as answer:
            if answer.status_code == 200:
                return _measured(url, answer)
            etag, size = answer.headers.get("ETag", "W/"), _size_beside_range(answer, 0)
            if size and not etag.startswith("W/"):
                _refuse_page(url, answer, answer.raw.read(_HEAD_BYTES))
                return size, etag
        with _get(url) as answer:
            return _measured(url, answer)

    return patiently(look)


def read_range(url: str, start: int, stop: int) -> tuple[bytes, str | None] | None:
    """The bytes and the ETag. None if the server does not send that range."""

    def attempt() -> tuple[bytes, str | None] | None:
        with _get(url, start, stop) as answer:
            is_whole = answer.status_code == 200 and not start and answer.headers.get("Content-Length") == str(stop)
            if is_whole or _size_beside_range(answer, start):
                return answer.content, answer.headers.get("ETag")
        return None

    return patiently(attempt)


def download(url: str) -> tuple[BinaryIO, str]:
    """A temporary file with no name, and the version that its content gives."""

    def attempt() -> tuple[BinaryIO, str]:
        with contextlib.ExitStack() as on_error, _get(url) as answer:
            file = on_error.enter_context(tempfile.TemporaryFile())
            _, version = _measured(url, answer, file)
            file.seek(0)
            on_error.pop_all()
            return file, version

    return patiently(attempt)


class WebFile:
    """One version of a file. It is an error if the server has another by now."""

    def __init__(self, url: str, version: str) -> None:
        self._url, self._version = url, version

    @cached_property
    def _copy(self) -> "_Copy":
        return _latest_copy(self._url, self._version)

    def fetch(self, start: int, stop: int) -> tuple[bytes, str]:
        if self._version.startswith(BY_CONTENT):
            return os.pread(self._copy.file.fileno(), stop - start, start), self._version
        part = read_range(self._url, start, stop)
        if not part or part[1] != self._version:
            raise _changed(self._url)
        return part[0], self._version


class _Copy:
    """A downloaded file, for a server that sends no ranges or no strong ETag."""

    def __init__(self, url: str, version: str) -> None:
        self.file, found = download(url)
        weakref.finalize(self, self.file.close)
        # This also catches a download that broke off, where the server gives no length to tell that by.
        if found != version:
            raise _changed(url)


_latest_copy = lru_cache(maxsize=1)(_Copy)  # A run opens a file several times in a row.


def _changed(url: str) -> InputError:
    return InputError(
        f"{url} changed while it was read. Run again. If the server's answer differs every time, download the file."
    )


@cache
def _session() -> Any:
    import requests

    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONCURRENT_REQUESTS))
    return session


@contextlib.contextmanager
def _get(url: str, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    headers = {"Accept-Encoding": "identity", "User-Agent": "tokcore"}
    if stop is not None:
        headers["Range"] = f"bytes={start}-{stop - 1}"
    with _session().get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as answer:
        if answer.status_code in (404, 410):
            raise FileNotFoundError(url)
        if answer.status_code not in ((200,) if stop is None else (200, 206, 416)):  # An empty file has no range.
            answer.raise_for_status()
            raise OSError(f"the server answered {answer.status_code} {answer.reason}, and sent no file")
        yield answer


def _encoding_of(answer: Any) -> str:
    return answer.headers.get("Content-Encoding", "").strip().lower().replace("identity", "")


def _size_beside_range(answer: Any, start: int) -> int | None:
    """The size of the whole file. None unless the answer has its plain bytes from `start` on."""
    sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", answer.headers.get("Content-Range", ""))
    return int(sent[1]) if sent and answer.status_code == 206 and not _encoding_of(answer) else None


def _measured(url: str, answer: Any, copy: BinaryIO | None = None) -> tuple[int, str]:
    """Reads the answer to its end, into `copy` if there is one. Gives its size, and its hash as a version."""
    body, encoding = answer.raw, _encoding_of(answer)
    if encoding in ("gzip", "x-gzip"):
        body = gzip.GzipFile(fileobj=body)  # urllib3 would inflate a stream that is cut short without a word.
    elif encoding:
        raise OSError(f"the server sends it with Content-Encoding: {encoding}, though it was asked not to")
    size, digest = 0, hashlib.sha256()
    while chunk := body.read(1 << 20):
        if not size:
            _refuse_page(url, answer, chunk[:_HEAD_BYTES])
        size += len(chunk)
        digest.update(chunk)
        if copy:
            copy.write(chunk)
    return size, BY_CONTENT + digest.hexdigest()


def _refuse_page(url: str, answer: Any, head: bytes) -> None:
    """Servers give a login, an error or a folder's index with status 200. Some also call any file text/html."""
    is_called_html = "html" in answer.headers.get("Content-Type", "").lower()
    is_page = _PAGE.match(head) or (is_called_html and re.match(rb"\s*<.*</[a-z]\w*>", head, re.I | re.S))
    if is_page and not urlsplit(url).path.lower().endswith(_PAGE_SUFFIXES):
        raise InputError(
            f"{url} gives a web page, such as a login, an error or a list of files, and not the data. "
            "Give the address of each raw file, or download the files."
        )
