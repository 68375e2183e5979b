"""Reads a remote file of known size in few requests, and fetches little that its reader does not want."""

import contextlib
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial

from tokcore.storage import hub, web
from tokcore.storage.clients import service_of
from tokcore.storage.object_stores import fetch_from_gcs, fetch_from_s3

# From a start and a stop to those bytes, and the file's version if the answer tells it.
Fetch = Callable[[int, int], tuple[bytes, str | None]]

read_ahead = ContextVar("read_ahead", default=8 << 20)  # Bytes.
_WHOLE_BYTES = 1 << 20  # Up to this size, one request gets the file.
_GROWTH = 8  # How much larger each request is than the one that it continues.
_WASTE = 16  # Outside the span, it reads ahead at most a sixteenth of what it has fetched so far.
_MOST_PIECES = 8  # Parquet reads several columns side by side.


@contextlib.contextmanager
def reading_ahead(size: int) -> Iterator[None]:
    """Remote files that this thread opens meanwhile fetch at most this much beyond what is read."""
    outside = read_ahead.set(min(size, read_ahead.get()))
    try:
        yield
    finally:
        read_ahead.reset(outside)


def open_ranges(url: str, size: int, span: range, version: str = "") -> "RangedFile | None":
    """`span` is the part that will probably be read. None for a file that is local, or in some other store."""
    if service := service_of(url):
        return RangedFile(partial(fetch_from_s3 if service == "s3" else fetch_from_gcs, url), size, span)
    if web.is_web(url):
        return RangedFile(web.WebFile(url, version).fetch, size, span)
    if parts := hub.split_url(url):
        return RangedFile(hub.HubFile(parts[0], parts[1].lstrip("/"), size).fetch, size, span)
    return None


class RangedFile(io.RawIOBase):
    """Opening it costs no request. A read may give less than was asked for."""

    def __init__(self, fetch: Fetch, size: int, span: range) -> None:
        self._fetch, self._size, self._span = fetch, size, span
        self._pieces: dict[int, bytes] = {}  # By where they start, the oldest first.
        self._position, self._fetched, self._most_ahead = 0, 0, read_ahead.get()
        self.versions: set[str | None] = set()  # The file's versions, as the store's answers gave them.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def close(self) -> None:
        self._pieces.clear()
        super().close()

    def read(self, size: int = -1) -> bytes:
        position = self._position
        stop = self._size if size < 0 else min(position + size, self._size)
        if position >= stop:
            return b""
        held = (start for start, piece in self._pieces.items() if start <= position < start + len(piece))
        if (start := next(held, None)) is None:
            start = self._load(*self._to_fetch(position, stop))
        data = self._pieces[start][position - start : stop - start]
        self._position += len(data)
        return data

    def _to_fetch(self, start: int, stop: int) -> tuple[int, int]:
        """The range to request for a read. It reads ahead only if the read continues a piece that it holds."""
        if len(self._span) == self._size <= min(_WHOLE_BYTES, self._most_ahead):
            return 0, self._size
        before = next((each for each, piece in self._pieces.items() if each + len(piece) == start), None)
        if before is not None:
            room = self._span.stop - start if start in self._span else self._fetched // _WASTE
            stop = max(stop, start + min(_GROWTH * len(self._pieces.pop(before)), self._most_ahead, room))
        return start, min(stop, self._size, *(each for each in self._pieces if each > start))

    def _load(self, start: int, stop: int) -> int:
        data, version = self._fetch(start, stop)
        self.versions.add(version)
        if len(data) == self._size:
            start = 0  # HTTP lets a server ignore the range.
        elif len(data) != stop - start:
            raise OSError(f"the store sent {len(data):,} bytes for a range of {stop - start:,}")
        if len(self._pieces) == _MOST_PIECES:
            del self._pieces[next(iter(self._pieces))]
        self._pieces[start] = data
        self._fetched += len(data)
        return start
