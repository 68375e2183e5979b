"""An input file where it is stored: fetching and hashing it, and checking that it is as the plan saw it."""

import contextlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from tokcore import storage
from tokcore.core.errors import InputError, StorageError
from tokcore.core.units import InputFile, Unit
from tokcore.shards.folder import aside
from tokcore.sources.batch import Unreadable
from tokcore.sources.streams import InputStream
from tokcore.storage import hub

_MOST_FETCHED_TO_HASH = 1 << 20


class StoredInput:
    """A file, and the part of it that will probably be read. It can be opened once."""

    def __init__(self, file: InputFile, span: range, hashes: bool = False) -> None:
        self.file, self.span, self._hashes = file, span, hashes
        self.digest = ""  # The SHA-256 of the span, once it is closed. It stays empty if that was not hashed.
        self._ranged = storage.open_ranges(hub.at_commit(file.path, file.commit), file.size, span, file.version)

    def fetched_early(self) -> "StoredInput":
        """Starts the download of a remote file, so that its bytes are there when it is opened."""
        if self._ranged:
            with contextlib.suppress(Exception):  # The real read meets the error again, and explains it.
                self._ranged.read(1)
                self._ranged.seek(0)
        return self

    @contextlib.contextmanager
    def open(self) -> Iterator[InputStream]:
        with self._ranged or storage.open_read(self.file.path) as stream:
            source = InputStream(stream, self.file.path, self.file.size, self.span if self._hashes else range(0))
            yield source
            # A reader may skip much, such as Parquet's other columns. That is not worth downloading for a hash.
            is_cheap = not storage.is_remote(self.file.path) or len(source.unhashed) <= _MOST_FETCHED_TO_HASH
            if self._hashes and is_cheap:
                _read_through(source, source.unhashed)
                self.digest = source.hash.hexdigest()

    @contextlib.contextmanager
    def open_as_planned(self) -> Iterator[InputStream]:
        """As `open`, but it fails if the file changes meanwhile. That is the likelier cause of any other error, too."""
        try:
            with self.open() as source:
                yield source
        except FileNotFoundError:
            raise InputError(f"{self.file.path} was removed while it was read. Run again.") from None
        except Unreadable as error:
            self._require_unchanged()
            raise InputError(f"{self.file.path} {error}") from error
        except StorageError:
            self._require_unchanged()
            raise
        if not self._versions <= {self.file.version}:  # Otherwise the store's answers have shown it already.
            self._require_unchanged()

    @property
    def _versions(self) -> set[str | None]:
        """The versions that the store sent with the bytes. None stands for an answer that had no version."""
        return self._ranged.versions if self._ranged else {None}

    def _require_unchanged(self) -> None:
        file = self.file
        if file.commit:
            return
        now = as_it_is_now(file)
        is_unchanged = is_same(file, now) and self._versions <= {None, file.version}
        # Another stamp proves nothing, since chmod changes it, and some mounts have none that lasts. The bytes do.
        if is_unchanged and now and self.digest and file.stamp and file.stamp != now.stamp:
            is_unchanged = digest_of(file, self.span) == self.digest
        if not is_unchanged:
            raise InputError(f"{file.path} changed while it was read. Run again once it is complete.")


def inputs_of(unit: Unit) -> Iterator[StoredInput]:
    """A unit's files, in order. If it has several they are small, so a store is asked for many at once."""
    inputs = (StoredInput(file, unit.span_of(file), bool(file.stamp or not file.content)) for file in unit.files)
    remote = next((file.path for file in unit.files if storage.is_remote(file.path)), None)
    return storage.for_each(remote, StoredInput.fetched_early, inputs) if remote and unit.files[1:] else inputs


def _read_through(source: InputStream, span: range) -> None:
    for _ in source.between(span.start, span.stop, 1 << 20):
        pass


def digest_of(file: InputFile, span: range) -> str:
    """The SHA-256 of a span of the file as the plan saw it."""
    stored = StoredInput(replace(file, stamp=None), span, hashes=True)  # A stamp that differs would lead back here.
    with stored.open_as_planned() as source:
        _read_through(source, span)
    return stored.digest


def stamp_of(found: os.stat_result) -> str:
    return f"{found.st_ctime_ns} {found.st_ino}"


def as_it_is_now(file: InputFile) -> InputFile | None:
    """None if it is gone. A file on the Hub stays at its commit, unless the history has been rewritten."""
    if file.shard:  # Its name is a hash of its content, and an older version's files are set aside.
        places = (file.path, file.path.removesuffix(file.shard.path) + aside(file.shard.path))
        return file if any(map(storage.stat, places)) else None
    for commit in dict.fromkeys((file.commit, None)):
        if now := storage.stat(hub.at_commit(file.path, commit)):
            stamp = None if storage.is_remote(file.path) else stamp_of(os.stat(file.path))
            target = storage.link_target(file.path)
            return InputFile(file.name, file.path, now.size, now.version, target, commit, now.encoding, stamp=stamp)
    return None


def is_same(file: InputFile, now: InputFile | None) -> bool:
    if now is None or now.size != file.size or now.version != file.version:
        return False
    # A worker may have the file mounted where the launcher had a link.
    return not file.target or now.target in (None, file.target)
