"""An input file's bytes, wherever they are stored, and whether they are still those that the plan saw."""

import contextlib
from collections.abc import Iterator, Set

from tokcore import storage
from tokcore.core.errors import InputError
from tokcore.core.units import InputFile, Unit
from tokcore.sources.chunks import InputStream
from tokcore.storage import hub


class StoredInput:
    """A file, and the part of it that will probably be read. It can be opened once."""

    def __init__(self, file: InputFile, span: range) -> None:
        self.file, self.span = file, span
        self._ranged = storage.open_ranges(hub.at_commit(file.path, file.commit), file.size, span, file.version)

    def fetched_early(self) -> "StoredInput":
        if self._ranged:
            with contextlib.suppress(Exception):  # The real read meets the error again, and explains it.
                self._ranged.read(1)
                self._ranged.seek(0)
        return self

    @contextlib.contextmanager
    def open(self) -> Iterator[InputStream]:
        with self._ranged or storage.open_read(self.file.path) as stream:
            yield InputStream(stream, self.file.path, self.file.size)

    @property
    def versions(self) -> Set[str | None]:
        """Those that came with the bytes. None stands for an answer that did not say."""
        return self._ranged.versions if self._ranged else {None}

    @property
    def was_read_as_planned(self) -> bool:
        """Whether that is certain with no further request."""
        return bool(self.file.commit) or self.versions <= {self.file.version}


def inputs_of(unit: Unit) -> Iterator[StoredInput]:
    """In order. A group's files are small, so many are fetched from a store at once, ahead of their turn."""
    inputs = (StoredInput(file, range(unit.start, file.size if unit.end is None else unit.end)) for file in unit.files)
    remote = next((file.path for file in unit.files if storage.is_remote(file.path)), None)
    return storage.for_each(remote, StoredInput.fetched_early, inputs) if remote and unit.files[1:] else inputs


def as_it_is_now(file: InputFile) -> InputFile | None:
    """None if it is gone. A file on the Hub stays at its commit, unless the history has been rewritten."""
    for commit in dict.fromkeys((file.commit, None)):
        if now := storage.stat(hub.at_commit(file.path, commit)):
            return InputFile(file.name, file.path, *now, storage.link_target(file.path), commit, now.etag)
    return None


def is_same(file: InputFile, now: InputFile | None) -> bool:
    if now is None or now.size != file.size or file.version not in (now.version, now.etag):
        return False
    # A worker may have the file mounted where the launcher had a link.
    return not file.target or now.target in (None, file.target)


def require_unchanged(file: InputFile, versions_read: Set[str | None]) -> None:
    if file.commit:
        return
    now = as_it_is_now(file)
    if not (now and is_same(file, now) and versions_read <= {None, now.version}):
        raise InputError(f"{file.path} changed while it was read. Run again once it is complete.")
