"""Looks at, lists, reads, writes, moves and deletes files, wherever they are."""

import contextlib
import hashlib
import io
import os
import re
import stat as stat_modes
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TypeVar

from tokcore.core.errors import UsageError
from tokcore.storage import web
from tokcore.storage.clients import (
    CONCURRENT_REQUESTS,
    explained,
    filesystem,
    is_directory_bucket,
    is_remote,
    patiently,
    refuse_secrets,
    service_of,
)
from tokcore.storage.object_stores import copy_object, list_objects, remove_objects
from tokcore.storage.ranges import read_ahead

# Where stores keep a file's version, best first. GCS's `etag` is worse than its generation: metadata changes it too.
_TAG_KEYS = ("ETag", "generation", "etag", "blob_id")
_TIME_KEYS = ("mtime", "LastModified", "updated", "modify", "modificationTime", "created")
# Some gateways to a disk give an ETag of zeros, or make one of the file's time.
_HASHED_ETAG = re.compile(r'"(?!0{32})[0-9a-f]{32}(-[0-9]+)?"')

Item = TypeVar("Item")
Result = TypeVar("Result")

_WRITE_BACK_BYTES = 4 << 20


class Stat(NamedTuple):
    size: int
    version: str  # It changes whenever the content does.
    encoding: str | None = None  # The Content-Encoding of an object on GCS.
    checksum: str | None = None  # Two files with the same one have the same bytes. Equal files may differ in it.


def absolute(path: str | os.PathLike[str]) -> str:
    """A path or URL in the form that the other functions take. Refuses a URL that holds credentials."""
    path = os.fspath(path)
    if not is_remote(path):
        return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    refuse_secrets(path)
    return path.rstrip("/")


def link_target(path: str) -> str | None:
    """Where an absolute path really leads, if there is a symbolic link anywhere in it.

    A link can make one path mean another file from one day to the next. Bytes that are not UTF-8 are escaped.
    """
    if is_remote(path) or (real := os.path.realpath(path)) == path:
        return None
    return os.fsencode(real).decode(errors="backslashreplace")


def stat(path: str) -> Stat | None:
    """None unless `path` is a file."""
    with contextlib.suppress(FileNotFoundError), explained("read", path):
        if web.is_web(path):
            return Stat(*web.size_and_version(path))
        if is_remote(path):
            ask = partial(filesystem(path).info, path)
            info = ask() if service_of(path) else patiently(ask)
            return _remote_stat(info) if info["type"] == "file" else None
        with contextlib.suppress(NotADirectoryError):
            found = os.stat(path)
            return Stat(found.st_size, str(found.st_mtime_ns)) if stat_modes.S_ISREG(found.st_mode) else None
    return None


def modified(path: str) -> float:
    """When a file was last written, in seconds since 1970. A store that does not tell gives the present."""
    with explained("read", path):
        if service_of(path):
            return filesystem(path).modified(path).timestamp()
        return time.time() if is_remote(path) else os.path.getmtime(path)


def _remote_stat(info: Mapping[str, Any]) -> Stat:
    version = next((str(info[key]) for key in _TAG_KEYS + _TIME_KEYS if info.get(key)), "")
    is_on_gcs = bool(info.get("generation"))
    return Stat(int(info["size"] or 0), version, _encoding_of(info) if is_on_gcs else None, _checksum_of(info))


def _checksum_of(info: Mapping[str, Any]) -> str | None:
    """S3 derives an ETag from the content, but also from the parts of the upload and from any key that encrypts it.

    GCS has no MD5 for an object that was composed or sent in parts, and the 32 bits of its CRC32C prove too little.
    """
    if (etag := info.get("ETag")) and _HASHED_ETAG.fullmatch(etag):
        return etag
    return info.get("md5Hash") or info.get("blob_id")


def _encoding_of(info: Mapping[str, Any]) -> str | None:
    return None if (encoding := info.get("contentEncoding")) in ("", "identity") else encoding


def list_files(folder: str) -> dict[str, Stat]:
    return dict(iter_files(folder))


def iter_files(folder: str, skipped: str | None = None) -> Iterator[tuple[str, Stat]]:
    """Every file below `folder`, by relative path, but for the subfolder `skipped`. A missing folder has none."""
    with contextlib.suppress(FileNotFoundError), explained("list", folder):
        if is_remote(folder):
            yield from (each for each in iter_objects(folder) if not (skipped and each[0].startswith(f"{skipped}/")))
            return
        for parent, subfolders, names in os.walk(folder):
            if skipped and parent == os.path.join(folder, *skipped.split("/")):
                subfolders.clear()
                continue
            for path in (os.path.join(parent, name) for name in names):
                if found := stat(path):
                    yield path[len(folder) + 1 :].replace(os.sep, "/"), found


def iter_objects(folder: str, prefix: str = "", start: str = "", end: str | None = None) -> Iterator[tuple[str, Stat]]:
    """As `iter_files` for a remote folder, but only those whose relative path begins with `prefix`.

    `start` and `end` are hints, for a store that `lists_ranges`.
    """
    if web.is_web(folder):
        raise UsageError(f"Cannot list {folder}, since a web server does not say what a folder holds. Download it.")
    with contextlib.suppress(FileNotFoundError), explained("list", folder):
        for name, info in list_objects(folder, prefix, start, end):
            if name and not name.endswith("/"):  # Consoles make empty objects that end in a slash, as folders.
                yield name, _remote_stat(info)


def iter_between(folder: str, start: str, end: str | None) -> Iterator[tuple[str, Stat]]:
    """As `iter_files`, from the relative path `start` to just before `end`.

    With it, several workers can each list a part of one large folder.
    """
    found = iter_objects(folder, "", start, end) if lists_ranges(folder) else iter_files(folder)
    return ((name, stat) for name, stat in found if start <= name and (end is None or name < end))


def lists_ranges(folder: str) -> bool:
    """Whether `iter_between` can skip the other names, and need not list them all."""
    return bool(service_of(folder)) and not is_directory_bucket(folder)


def open_read(path: str) -> BinaryIO:
    with explained("read", path):
        if not is_remote(path):
            return open(path, "rb")
        if web.is_web(path):
            return web.download(path)[0]
        file = filesystem(path).open(path, "rb", block_size=read_ahead.get())
        if service_of(path) != "gcs" or not _encoding_of(getattr(file, "details", {})):
            return file
        # GCS inflates such an object, and the open file would stop at its stored size.
        file.close()
        return io.BytesIO(read_bytes(path))


def read_bytes(path: str, start: int | None = None, end: int | None = None) -> bytes:
    with explained("read", path):
        if is_remote(path):
            if end is not None and start == end:
                return b""
            if not web.is_web(path):
                return filesystem(path).cat_file(path, start=start, end=end)
            if end is not None and (part := web.read_range(path, start or 0, end)):
                return part[0]
        with open_read(path) as file:  # A web server that sends no ranges gives the whole file.
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))


def read_lines(path: str) -> Iterator[bytes]:
    with open_read(path) as file, explained("read", path):
        rest = b""
        while chunk := file.read(1 << 20):
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
        if rest:
            yield rest


def sha256_of(path: str) -> str:
    with open_read(path) as file, explained("read", path):
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


class Draft:
    """A file that is written locally, and hashed on the way. It then gets its name whole or not at all."""

    def __init__(self, path: str | None = None) -> None:
        """`path` must be on the target's disk. Drafts for an object store need none."""
        self.path = path or os.path.join(tempfile.gettempdir(), f"tokcore-{uuid.uuid4().hex}.tmp")
        self.size = 0
        self._hash = hashlib.sha256()
        self._written_back = 0
        # A draft for an object store is soon uploaded and deleted, so it need never reach the disk.
        self._writes_back = bool(path) and hasattr(os, "posix_fadvise")
        with explained("write", self.path):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            self._file = open(self.path, "xb")  # noqa: SIM115

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def closed(self) -> bool:
        return self._file.closed

    def write(self, data: Any) -> int:
        with explained("write", self.path):
            written = self._file.write(data)
        self._hash.update(data)
        self.size += written
        if self._writes_back and self.size - self._written_back >= _WRITE_BACK_BYTES:
            # Has the disk start now, while encoding goes on, so that the closing sync finds little left.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self.size
        return written

    def keep(self, target: str) -> None:
        """Puts the file at `target`, whole and durable."""
        try:
            with explained("write", target):
                if is_remote(target):
                    self._file.close()
                    filesystem(target).put_file(self.path, target)
                else:
                    self._file.flush()
                    os.fsync(self._file.fileno())
                    self._file.close()
                    move(self.path, target)
        finally:
            self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.remove(self.path)

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


def write_file(path: str | os.PathLike[str], data: bytes) -> str:
    """The file appears whole or not at all."""
    target = absolute(path)
    beside = os.path.join(os.path.dirname(target), f".tokcore-{uuid.uuid4().hex}.tmp")
    with Draft(None if is_remote(target) else beside) as draft:
        draft.write(data)
        draft.keep(target)
    return os.fspath(path)


def move(source: str, target: str) -> None:
    """Within one store. The target appears whole or not at all; an object store also keeps the source."""
    with explained("write", target):
        if is_remote(target):
            copy_object(source, target)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)


def copy_cheaply(source: str, target: str) -> bool:
    """Makes a hard link, or has a store copy its own object. Gives False where neither can be done."""
    with explained("write", target):
        if is_remote(source) or is_remote(target):
            if not service_of(source) or service_of(source) != service_of(target):
                return False
            try:
                filesystem(target).cp_file(source, target)
            except NotImplementedError:  # A zonal bucket of GCS.
                return False
            return True
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.link(source, target)
        except FileNotFoundError:
            raise
        except OSError:  # Another disk, somebody else's file, or a file system without links.
            return False
        return True


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), explained("delete", path):
        if is_remote(path):
            filesystem(path).rm_file(path)
        else:
            os.remove(path)


def remove_all(folder: str, paths: Iterable[str]) -> None:
    """`paths` are relative to `folder`."""
    pending = (f"{folder}/{path}" for path in paths)
    if not is_remote(folder):
        for path in pending:
            remove(path)
        return
    with explained("delete in", folder):
        while batch := list(islice(pending, 10_000)):
            remove_objects(batch)


def sync_folder(folder: str) -> None:
    """Makes the renames into a local folder survive a power cut."""
    if not is_remote(folder) and os.name == "posix":
        with explained("sync", folder):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def for_each(store: str, action: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with many requests under way at once where `store` is remote."""
    if not is_remote(store):
        yield from map(action, items)
        return
    pending = iter(items)
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        while batch := list(islice(pending, 32 * CONCURRENT_REQUESTS)):
            yield from pool.map(action, batch)
