"""Opens one version of a dataset by its address, such as `out`, `out@3` or `out@paper`, and holds on to it."""

import contextlib
import io
import operator
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeVar, cast

from tokcore import storage
from tokcore.core.errors import DatasetError, StorageError, TokcoreError, UsageError, printable, suggestion
from tokcore.dataset.history import Entry, History, kept_json, read_history, recorded_history
from tokcore.dataset.manifest import MANIFEST, Manifest, parse_manifest
from tokcore.shards.folder import PRIVATE, Folder, aside, lasting_path

KEEP_DAYS = 7
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")  # Of a version: a tag, or if it is all digits a number.

Result = TypeVar("Result")


class VersionGone(DatasetError):
    """The version was cleared."""


@dataclass(frozen=True)
class PinnedFolder(Folder):
    """A folder through which one version's files can be read, wherever later commits move them."""

    # In an older dataset, the files that have only a fixed name, each with the `lasting_path` that it is kept under.
    renamed: tuple[tuple[str, str], ...] = ()

    def reach(self, path: str, read: Callable[[str], Result]) -> Result:
        if lasting := dict(self.renamed).get(path):
            # The name passes to another file only after the history has the next version, so that is asked afterwards.
            with contextlib.suppress(TokcoreError, FileNotFoundError):
                result = read(self.at(path))
                if not self._is_replaced():
                    return result
            path = lasting if self._is_replaced() else path
        failures: list[Exception] = []
        for place in (path, aside(path)) * 2:  # A rollback may move it back between two looks.
            try:
                return read(self.at(place))
            except (FileNotFoundError, StorageError) as error:
                if not storage.may_be_missing(error):
                    raise
                failures.append(error)
        history = recorded_history(self)
        if self.version and self.version < history.newest and self.version not in history.versions:
            raise _gone(self, history, self.version)
        raise failures[0]

    def _is_replaced(self) -> bool:
        return recorded_history(self).newest > (self.version or 0)

    def open(self, path: str) -> BinaryIO:
        if not storage.is_remote(self.root):
            return super().open(path)  # An open local file outlasts its name.
        return cast(BinaryIO, _MovingFile(self, path))


class _MovingFile(io.RawIOBase):
    """A remote file that is opened again if it moves while it is read."""

    def __init__(self, folder: Folder, path: str) -> None:
        self._folder, self._path = folder, path
        self._file = folder.reach(path, storage.open_read)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        position = self._file.tell()

        def read_anew(place: str) -> bytes:
            self._file = storage.open_read(place)
            self._file.seek(position)
            return self._file.read(size)

        try:
            return self._file.read(size)
        except OSError:
            return self._folder.reach(self._path, read_anew)


class Version(NamedTuple):
    folder: PinnedFolder
    manifest: Manifest
    number: int

    def covers(self, output: str) -> bool:
        """Whether a dataset in the folder `output` would get in among this one's files."""
        here, there = real_path(self.folder.root), real_path(output)
        homes = tuple(f"{here}/{name}/" for name in (PRIVATE, *self.manifest.splits))
        return here == there or f"{there}/".startswith(homes)

    def entry(self) -> Entry:
        return find_entry(self.folder, read_history(self.folder)[0], self.number)

    def json(self) -> bytes:
        """Its manifest, byte for byte."""
        history, published = read_history(self.folder)
        return _json_of(self.folder, history, find_entry(self.folder, history, self.number), published)


def real_path(root: str) -> str:
    """With its links followed, so that two folders can be compared."""
    return root if storage.is_remote(root) else os.path.realpath(root)


def split_address(address: str | os.PathLike[str]) -> tuple[Folder, str | None]:
    """The dataset's folder, and the number or tag after an @. A dataset whose own name has that @ comes first."""
    address = os.fspath(address)
    whole = Folder(storage.absolute(address))
    path, _, name = address.rpartition("@")
    if not path or not NAME.fullmatch(name) or storage.stat(whole.at(MANIFEST)):
        return whole, None
    folder = Folder(storage.absolute(path))
    return (folder, name) if storage.stat(folder.at(MANIFEST)) else (whole, None)


def open_version(address: str | os.PathLike[str], version: int | str | None = None) -> Version:
    """The version that `address` or `version` names, and otherwise the newest."""
    folder, named = split_address(address)
    if named is not None and version is not None:
        raise UsageError(f"{address} names a version already. Give the folder alone, or leave out the other version.")
    return open_in(folder, named if version is None else version)


def open_in(folder: Folder, version: int | str | None = None) -> Version:
    history, json = read_history(folder)
    return _open(folder, history, find_entry(folder, history, version), json)


def kept_versions(folder: Folder) -> Iterator[Version]:
    """The oldest first, and the newest last. One that is cleared meanwhile is left out."""
    history, json = read_history(folder)
    for entry in history.versions.values():
        with contextlib.suppress(VersionGone):
            yield _open(folder, history, entry, json)


def _open(folder: Folder, history: History, entry: Entry, published: bytes) -> Version:
    json = _json_of(folder, history, entry, published)
    pinned = PinnedFolder(folder.root, version=entry.version)
    manifest = parse_manifest(pinned, json)
    renamed = [(name, lasting_path(file)) for name, file in manifest.with_fixed_names.items() if name == file.path]
    return Version(PinnedFolder(folder.root, version=entry.version, renamed=tuple(renamed)), manifest, entry.version)


def _json_of(folder: Folder, history: History, entry: Entry, published: bytes) -> bytes:
    if entry is history.entries[-1]:
        return published
    if (json := kept_json(folder, entry)) is not None:
        return json
    if entry.version not in (history := recorded_history(folder)).versions:
        raise _gone(folder, history, entry.version)
    raise DatasetError(
        f"Version {entry.version} of {folder.root} has lost its manifest, {folder.at(aside(entry.manifest_name))}. "
        "Restore that file, or use another version."
    )


def find_entry(folder: Folder, history: History, version: int | str | None) -> Entry:
    if version is None:
        return history.entries[-1]
    if isinstance(version, bool) or not (isinstance(version, str) or hasattr(version, "__index__")):
        raise UsageError(f"A version is a number or a tag, not {version!r}.")
    if isinstance(version, str) and not re.fullmatch("[0-9]{1,100}", version):
        if version not in history.tags:
            hint = suggestion(version, history.tags) or " See tokcore versions list."
            raise DatasetError(f"{folder.root} has no version with the tag {printable(version)}.{hint}")
        return history.versions[history.tags[version]]
    number = int(version) if isinstance(version, str) else operator.index(version)
    if not 1 <= number <= history.newest:
        raise DatasetError(
            f"{folder.root} has no version {number}. They count from 1, and its newest is {history.newest}."
        )
    if number not in history.versions:
        raise _gone(folder, history, number)
    return history.versions[number]


def _gone(folder: Folder, history: History, number: int) -> VersionGone:
    return VersionGone(
        f"Version {number} of {folder.root} is gone: it was replaced, and has since been cleared. The newest is "
        f"{history.newest}. To keep a version for over {KEEP_DAYS} days, tag it with tokcore versions tag."
    )


def output_folder(output: str | os.PathLike[str]) -> Folder:
    """Refuses an address that names a version. A folder of that name would hide the version from every reader."""
    folder, name = split_address(output)
    if name is not None:
        history = recorded_history(folder)
        if name in history.tags or (name.isdigit() and int(name) <= max(history.newest, 1) + 1):
            raise UsageError(
                f"--output {output} names a version of {folder.root}, and a version cannot be written to. Leave out "
                f"@{name} to make the next one. For a folder that really has this name, end it with a /."
            )
    return Folder(storage.absolute(output))
