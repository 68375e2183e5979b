"""A dataset's folder: where things go, and how tokcore knows its own files from anybody else's."""

import hashlib
import re
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice

import msgspec

from tokcore import storage

PRIVATE = "_tokcore"
WORK = f"{PRIVATE}/work"  # What only an unfinished run needs.
STAGED = f"{WORK}/staged"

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


@dataclass(frozen=True)
class Folder:
    root: str  # Absolute, or a URL.
    skips_staging: bool = False  # Shards go straight to their place. See `for_first_run`.

    def for_first_run(self) -> "Folder":
        """An object store moves a file by copying it. With no dataset there yet, staging would protect nothing."""
        return Folder(self.root, skips_staging=storage.is_remote(self.root))

    def at(self, path: str) -> str:
        return f"{self.root}/{path}"

    def fault_of(self, file: StoredFile) -> str | None:
        """Reads the whole file, and says how it differs from what a manifest says of it."""
        found = storage.stat(self.at(file.path))
        if found is None:
            return "it is missing"
        if found.size != file.bytes:
            return f"it has {found.size:,} bytes, not {file.bytes:,}"
        return None if storage.sha256_of(self.at(file.path)) == file.sha256 else "its SHA-256 is not the manifest's"

    def draft(self) -> storage.Draft:
        if storage.is_remote(self.root):
            return storage.Draft()
        return storage.Draft(self.at(own_path(f"{WORK}/draft", uuid.uuid4().hex) + ".tmp"))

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
