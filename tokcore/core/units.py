"""A unit is a piece of input that one worker reads. Units depend on the input alone, never on the workers."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from tokcore.core.options import json_digest

BY_CONTENT = "sha256:"  # Begins the version of a file on the web that can only be fetched whole.


class UnitSizes(NamedTuple):
    usual: int = 32 << 20
    largest: int = 256 << 20
    small_file: int = 256 << 10  # Smaller files are grouped. A group ends at about `group_bytes` or `group_files`.
    group_bytes: int = 8 << 20
    group_files: int = 4096


class InputFile(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    name: str  # Unique among the inputs, and the same wherever the input folder lies.
    path: str
    size: int
    version: str  # Modification time, an ETag, GCS's generation, the Hub's blob id, or a hash.
    target: str | None = None  # Where the path really leads, if there is a link in it.
    # These are no part of a unit's key.
    commit: str | None = None  # Of its repository on the Hub. It is read there, wherever the branch has moved since.
    encoding: str | None = None  # Its Content-Encoding on GCS.

    def identity(self) -> "InputFile":
        """The file as it counts in a unit's key."""
        if self.commit or self.encoding:
            return msgspec.structs.replace(self, commit=None, encoding=None)
        return self


class Unit(msgspec.Struct, frozen=True, gc=False):
    """Whole files, or the records of one file that begin in the bytes from `start` to `end`."""

    files: tuple[InputFile, ...]
    start: int = 0
    end: int | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files) if self.end is None else self.end - self.start

    def key(self, definition: str = "") -> str:
        """Equal keys mean equal output: the same bytes, under the same definition of the dataset."""
        place = {"files": [file.identity() for file in self.files], "start": self.start, "end": self.end}
        return json_digest((definition, place))[:32]


def cut_units(files: Iterable[InputFile], may_split: Callable[[str], bool], sizes: UnitSizes) -> Iterator[Unit]:
    group: list[InputFile] = []
    for file in files:
        small = file.size < sizes.small_file
        if small:
            group.append(file)
        if group and (not small or _ends_group(file, sizes)):
            yield Unit(tuple(group))
            group = []
        if not small:
            splits = may_split(file.name) and not file.encoding and not file.version.startswith(BY_CONTENT)
            yield from _ranges(file, sizes) if splits else [Unit((file,))]
    if group:
        yield Unit(tuple(group))


def _ends_group(file: InputFile, sizes: UnitSizes) -> bool:
    """Whether a group ends after this small file. Only the file decides, so a new file changes only its own group."""
    draw = int.from_bytes(hashlib.sha256(file.name.encode()).digest()[:8]) % sizes.group_bytes
    return draw < max(file.size, sizes.group_bytes // sizes.group_files)


def _ranges(file: InputFile, sizes: UnitSizes) -> Iterator[Unit]:
    """Cuts a file into equal ranges: about 64 of them, but within the usual and the largest size."""
    count = -(-file.size // min(max(file.size // 64, sizes.usual), sizes.largest))
    if count == 1:
        yield Unit((file,))
        return
    for index in range(count):
        yield Unit((file,), file.size * index // count, file.size * (index + 1) // count)
