"""A dataset's folder: where things go, and how tokcore knows its own files from anybody else's."""

import errno
import hashlib
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO, TypeVar

import msgspec

from tokcore import storage
from tokcore.core.errors import StorageError

PRIVATE = "_tokcore"
WORK = f"{PRIVATE}/work"  # What only an unfinished run needs.
STAGED = f"{WORK}/staged"
VERSIONS = f"{PRIVATE}/versions"  # The history, and the files that only older versions have.

Result = TypeVar("Result")

# Published datasets have names whose check leaves out these endings. Never add one: any other suffix is checked.
_PLAIN_ENDING = re.compile(r"\.(?:bin|idx|parquet|json|jsonl|tmp)|/[^/]+")
_PLAIN_PATH = re.compile(rf"(.*-[0-9a-f]{{12}})([0-9a-f]{{4}})(?:{_PLAIN_ENDING.pattern})", re.DOTALL)
_SUFFIXED_PATH = re.compile(r"(.*-[0-9a-f]{12})((?:[0-9a-f]{12})+)(\.[^/]+)", re.DOTALL)


class StoredFile(msgspec.Struct, frozen=True, gc=False):
    path: str  # Relative to the dataset's folder.
    bytes: int
    sha256: str

    def __post_init__(self) -> None:
        require_inside(self.path)


class Shard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What the manifest and the receipts say about a shard. `path`, `bytes` and `sha256` are of its main file."""

    path: str
    split: str
    records: int
    tokens: int  # Without padding.
    bytes: int
    sha256: str
    index: StoredFile | None = None
    sidecar: StoredFile | None = None
    line_offset: int = 0  # Lines of the source before the unit. The sidecar's line numbers count from there.
    trained: int | None = None  # Tokens with a loss, if the records have labels.
    beside: tuple[StoredFile, ...] = ()  # Any other files that its format has.

    def __post_init__(self) -> None:
        require_inside(self.path)

    @property
    def files(self) -> list[StoredFile]:
        return [StoredFile(self.path, self.bytes, self.sha256), *filter(None, (self.index, self.sidecar)), *self.beside]


def require_inside(path: str) -> None:
    if "\\" in path or ":" in path or "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError(f"the path {path!r} points outside the dataset's folder")


def require_file(path: str) -> storage.Stat:
    if (found := storage.stat(path)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return found


def own_path(stem: str, digest: str, suffixes: Collection[str] = ()) -> str:
    """A path that ends in 12 digits of `digest`, and in more that check the path itself. Add a suffix to it.

    The check proves, with no list that a crash could lose, that tokcore put the file there. A user's copy under
    another name or in another folder fails it, and so is never swept. A format gives the `suffixes` of the files that
    will share this path, and each gets a check of its own.
    """
    body = f"{stem}-{digest[:12]}"
    if all(map(_PLAIN_ENDING.fullmatch, suffixes)):
        return body + _check(body, 4)
    return body + "".join(_check(body + suffix, 12) for suffix in suffixes)


def is_own_path(path: str) -> bool:
    path = path.removeprefix(f"{STAGED}/")
    if (match := _PLAIN_PATH.fullmatch(path)) and _check(match[1], 4) == match[2]:
        return True
    match = _SUFFIXED_PATH.fullmatch(path)
    return match is not None and _check(match[1] + match[3], 12) in match[2]


def is_foreign_file(splits: Collection[str], path: str) -> bool:
    """Whether it is somebody else's file in a split's folder, where a glob would take it for a shard."""
    home, slash, _ = path.partition("/")
    return bool(slash) and home in splits and "/." not in path and not is_own_path(path)


def _check(body: str, digits: int) -> str:
    return hashlib.sha256(body.encode(errors="replace")).hexdigest()[:digits]


def staged(path: str) -> str:
    """Where a file waits for the commit. Private files are in nobody's way, so they go straight to their place."""
    return path if path.startswith(f"{PRIVATE}/") else f"{STAGED}/{path}"


def aside(path: str) -> str:
    """Where a file is kept once it has been replaced. Names hash their content, so no other file comes there."""
    return f"{VERSIONS}/{path}"


def lasting_path(file: StoredFile) -> str:
    """The file's path, or if that is a fixed name such as train.bin, a private one that hashes its content."""
    if "/" in file.path or is_own_path(file.path):
        return file.path
    stem, suffix = posixpath.splitext(file.path)
    return own_path(f"{PRIVATE}/fixed/{stem}", file.sha256, [suffix or ".bin"]) + (suffix or ".bin")


@dataclass(frozen=True)
class Folder:
    root: str  # Absolute, or a URL.
    skips_staging: bool = False  # Shards go straight to their place. See `for_first_run`.
    version: int | None = None  # That which a `PinnedFolder` reads.

    def for_first_run(self) -> "Folder":
        """An object store moves a file by copying it. With no dataset there yet, staging would protect nothing."""
        return Folder(self.root, skips_staging=storage.is_remote(self.root))

    def at(self, path: str) -> str:
        return f"{self.root}/{path}"

    def reach(self, path: str, read: Callable[[str], Result]) -> Result:
        """Calls `read` with the file's whole path. A `PinnedFolder` tries elsewhere if it raises FileNotFoundError."""
        return read(self.at(path))

    def open(self, path: str) -> BinaryIO:
        return self.reach(path, storage.open_read)

    def read_if_there(self, path: str) -> bytes:
        """A file beside the manifest. Empty if there is none."""
        try:
            return storage.read_bytes(self.at(path))
        except (FileNotFoundError, StorageError) as error:
            if storage.may_be_missing(error):
                return b""
            raise

    def locate(self, path: str) -> str:
        """Where the file is just now, or else where it belongs."""

        def found_at(place: str) -> str:
            require_file(place)
            return place

        try:
            return self.reach(path, found_at)
        except FileNotFoundError:
            return self.at(path)

    def fault_of(self, file: StoredFile) -> str | None:
        """Reads the whole file, and says how it differs from what a manifest says of it."""

        def fault_at(place: str) -> str | None:
            if (size := require_file(place).size) != file.bytes:
                return f"it has {size:,} bytes, not {file.bytes:,}"
            return None if storage.sha256_of(place) == file.sha256 else "its SHA-256 is not the manifest's"

        try:
            return self.reach(file.path, fault_at)
        except FileNotFoundError:
            return "it is missing"

    def listing(self, start: str = "", end: str | None = None) -> Iterator[tuple[str, storage.Stat]]:
        """As `storage.iter_between`, but it passes over the kept versions, which may be many times the rest."""
        if not storage.lists_ranges(self.root):
            found = storage.iter_files(self.root, VERSIONS)
            yield from (each for each in found if start <= each[0] and (end is None or each[0] < end))
            return
        first, after = f"{VERSIONS}/", f"{VERSIONS}00"  # "0" follows "/", and S3 starts a character early.
        if start < first:
            yield from storage.iter_between(self.root, start, min(end or first, first))
        if end is None or end > after:
            yield from storage.iter_between(self.root, max(start, after), end)

    def _draft_path(self) -> str:
        return self.at(own_path(f"{WORK}/draft", uuid.uuid4().hex) + ".tmp")

    def draft(self) -> storage.Draft:
        return storage.Draft() if storage.is_remote(self.root) else storage.Draft(self._draft_path())

    def copy(self, source: str, path: str, may_link: bool = True) -> None:
        """From a whole path or URL, atomically, and straight to its place."""
        if storage.is_remote(self.root):
            if storage.copy_cheaply(source, self.at(path)):
                return
        elif may_link and storage.copy_cheaply(source, link := self._draft_path()):
            storage.move(link, self.at(path))
            storage.remove(link)  # It stays if the target was a link to the same file already.
            return
        with self.draft() as draft, storage.open_read(source) as file, storage.explained("read", source):
            while chunk := file.read(1 << 20):
                draft.write(chunk)
            draft.keep(self.at(path))

    def stage(self, draft: storage.Draft, path: str) -> StoredFile:
        draft.keep(self.at(path if self.skips_staging and is_own_path(path) else staged(path)))
        return StoredFile(path, draft.size, draft.sha256)

    def write(self, path: str, data: bytes) -> StoredFile:
        """Atomically, and straight to its place."""
        with self.draft() as draft:
            draft.write(data)
            draft.keep(self.at(path))
        return StoredFile(path, draft.size, draft.sha256)

    def write_lines(self, stem: str, lines: Iterable[bytes]) -> StoredFile:
        """A JSON Lines file that is named after its content."""
        with self.draft() as draft:
            pending = iter(lines)
            while batch := list(islice(pending, 256)):
                draft.write(b"\n".join([*batch, b""]))
            return self.stage(draft, own_path(stem, draft.sha256) + ".jsonl")
