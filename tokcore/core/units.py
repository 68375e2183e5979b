"""A unit is a piece of input that one worker reads. Units depend on the input alone, never on the workers."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokcore.core.options import json_digest

BY_CONTENT = "sha256:"  # Begins the version of a file on the web that can only be fetched whole.


class UnitSizes(NamedTuple):
    usual: int = 32 << 20
    largest: int = 256 << 20
    small_file: int = 256 << 10  # Smaller files are grouped. A group ends at about `group_bytes` or `group_files`.
    group_bytes: int = 8 << 20
    group_files: int = 4096


class TextShard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What a dataset of text says of one of its shards, so that a worker can read it without the manifest."""

    path: str  # Within the dataset's folder.
    format: str
    records: int
    types: tuple[tuple[str, str], ...]  # Each column's name and type.
    sidecar: tuple[str, int, str]  # Its path, bytes and SHA-256.
    line_offset: int = 0
    classes: tuple[str, ...] = ()  # The --label-names that its `label`, or its tags, are numbered by.
    tags: str | None = None  # The column with its words' tags.
    split: str | None = None  # None if the dataset has no held-out split, so that --split may still divide it.
    prefix: str = ""  # Goes before the names of its records' first files.


class InputFile(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    name: str  # Unique among the inputs, and the same wherever the input folder lies.
    path: str
    size: int
    version: str  # Modification time, an ETag, GCS's generation, the Hub's blob id, or a hash.
    target: str | None = None  # Where the path really leads, if there is a link in it.
    commit: str | None = None  # Of its repository on the Hub. It is read there, wherever the branch has moved since.
    encoding: str | None = None  # Its Content-Encoding on GCS.
    checksum: str | None = None  # A hash from its store, which a copy may keep.
    stamp: str | None = None  # A local file's ctime and inode. No program can set those, as it can the other time.
    content: str | None = None  # See `content_from`. None until it is known.
    shard: TextShard | None = None  # If it belongs to a dataset of text. A unit then has no other file.

    @property
    def changed_ns(self) -> int:
        """A local file's ctime."""
        return int((self.stamp or "0").partition(" ")[0])

    def as_published(self) -> "InputFile":
        """With nothing that touching a local file would change."""
        return replace(self, version=self.content or "", stamp=None) if self.stamp else self

    def as_listed(self) -> "InputFile":
        """What a plan can know of `as_published` without reading the file."""
        version = self.content or "" if self.stamp else self.version
        return replace(self, version=version, commit=None, stamp=None, content=None)

    def anywhere(self) -> "InputFile":
        """What a copy in another folder or store has in common with it, but for the content."""
        unset = ("target", "commit", "encoding", "checksum", "stamp", "content")
        return replace(self, path="", version="", **dict.fromkeys(unset))


def content_from(digests: Sequence[str]) -> str | None:
    """A file's SHA-256. For one that is cut into units it is the hash of theirs, so that each worker hashes its own."""
    if not all(digests):
        return None
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


class Unit(msgspec.Struct, frozen=True, gc=False):
    """Whole files, or the records of one file that begin in the bytes from `start` to `end`."""

    files: tuple[InputFile, ...]
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) if self.end is None else self.end - self.start

    @property
    def split(self) -> str | None:
        """The one that all its records are in already."""
        return self.files[0].shard.split if self.files[0].shard else None

    def span_of(self, file: InputFile) -> range:
        return range(self.start, file.size if self.end is None else self.end)

    def key(self, definition: str = "") -> str:
        """Equal keys mean equal output: the very same files, under the same definition of the dataset."""
        files = [replace(file, commit=None, content=None) for file in self.files]
        return json_digest((definition, files, self.start, self.end))[:32]

    def slot(self, definition: str = "") -> str:
        """Equal slots mean equal output if the files' content is equal too, wherever they lie."""
        return json_digest((definition, [file.anywhere() for file in self.files], self.start, self.end))[:32]


def cut_units(files: Iterable[InputFile], may_split: Callable[[str], bool], sizes: UnitSizes) -> Iterator[Unit]:
    group: list[InputFile] = []
    for file in files:
        small = _is_small(file, sizes)
        if small:
            group.append(file)
        if group and (not small or _ends_group(file, sizes)):
            yield Unit(tuple(group))
            group = []
        if not small:
            splits = may_split(file.name) and not file.encoding and not file.version.startswith(BY_CONTENT)
            yield from _ranges(file, sizes) if splits or file.shard else [Unit((file,))]
    if group:
        yield Unit(tuple(group))


def _is_small(file: InputFile, sizes: UnitSizes) -> bool:
    return file.size < sizes.small_file and not file.shard


def _ends_group(file: InputFile, sizes: UnitSizes) -> bool:
    """Whether a group ends after this small file. Only the file decides, so a new file changes only its own group."""
    draw = int.from_bytes(hashlib.sha256(file.name.encode()).digest()[:8]) % sizes.group_bytes
    return draw < max(file.size, sizes.group_bytes // sizes.group_files)


def units_ended_by(file: InputFile, sizes: UnitSizes) -> int:
    """Roughly, and without making them. Where it is 0, the next file may be in the same unit."""
    return int(_ends_group(file, sizes)) if _is_small(file, sizes) else _range_count(file, sizes)


def _range_count(file: InputFile, sizes: UnitSizes) -> int:
    return -(-file.size // min(max(file.size // 64, sizes.usual), sizes.largest))


def _ranges(file: InputFile, sizes: UnitSizes) -> list[Unit]:
    """Cuts a file into equal ranges: about 64 of them, but within the usual and the largest size."""
    count = _range_count(file, sizes)
    if count == 1:
        return [Unit((file,))]
    return [Unit((file,), file.size * index // count, file.size * (index + 1) // count) for index in range(count)]
