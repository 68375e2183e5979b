"""Tells whether an earlier receipt still stands for a unit, though its files or an `exclude` list seem to have changed.

A file is known by its content. Three things vouch for that without reading it: a remote file's path and version, a
checksum from its store, and a local file's stamp. Where none does, a file of the same name and size is hashed.
"""

import hashlib
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.core.units import InputFile, Unit, content_from
from tokcore.dataset.id_lists import IdList, read_seen
from tokcore.run.receipts import Receipt
from tokcore.shards.folder import PRIVATE, Folder
from tokcore.sources.reader import plan_units
from tokcore.sources.stored import as_it_is_now, digest_of, is_same

# Stamps differ between equal copies of a corpus, so they are beside the manifest. Losing them only costs hashing.
STAMPS = f"{PRIVATE}/stamps"
_ENTRY = np.dtype([("stamp", "S32"), ("content", "S64")])

# Seconds in which a disk may give two changes the same time. FAT, HFS+ and some mounts count whole seconds.
_FINE_TICK, _COARSE_TICK = 0.02, 2.0
_CLOCK_SKEW = 60  # Of a file server.
_FIRST_REAL_TIME = 10**18  # In 2001. A disk image may give all its files one time before that, whatever they hold.
_THREADS = min(32, 2 * (os.cpu_count() or 1))


def _stamp_key(file: InputFile) -> bytes:
    """With the path, because images and mounts can give the same inode and times to the files of two disks."""
    seen = f"{file.path}\0{file.target}\0{file.size}\0{file.version}\0{file.stamp}"
    return hashlib.sha256(seen.encode()).hexdigest()[:32].encode()


def stamp_entries(files: Iterable[InputFile]) -> bytes:
    """For those that are local, and whose content is known."""
    dated = (file for file in files if file.changed_ns >= _FIRST_REAL_TIME)
    return b"".join(_stamp_key(file) + file.content.encode() for file in dated if file.content)


def joined_stamps(entries: Iterable[bytes]) -> bytes:
    """The content of `STAMPS`. Of two entries for one stamp, the first counts."""
    table = np.frombuffer(b"".join(entries), _ENTRY)
    return table[np.unique(table["stamp"], return_index=True)[1]].tobytes()


class Stamps:
    """The content that each local file had under the stamp with which it was last read."""

    def __init__(self, folder: Folder) -> None:
        data = folder.read_if_there(STAMPS)
        table = np.frombuffer(data if data.isalnum() and not len(data) % _ENTRY.itemsize else b"", _ENTRY)
        self._stamps, self._contents = table["stamp"].copy(), table["content"]

    def with_content(self, file: InputFile) -> InputFile:
        """The file as it is, unless its stamp is known."""
        if file.stamp and len(self._stamps):
            key = _stamp_key(file)
            place = min(int(self._stamps.searchsorted(key)), len(self._stamps) - 1)
            if self._stamps[place] == key:
                return msgspec.structs.replace(file, content=self._contents[place].decode())
        return file


def wait_for_the_clock(files: Iterable[InputFile]) -> None:
    """Waits until another change to a file would give it another stamp. Only then may an unknown one be hashed."""
    changes = [file.changed_ns for file in files if file.stamp and not file.content]
    coarse = max((each for each in changes if each % 10**9 == 0), default=0)
    if time.time() - coarse / 1e9 < _CLOCK_SKEW:
        time.sleep(_COARSE_TICK)
    elif changes:
        time.sleep(min(max(max(changes) / 1e9 + _FINE_TICK - time.time(), 0), _FINE_TICK))


def contents_of(files: Sequence[InputFile]) -> list[str | None]:
    """Reads the files, several ranges at a time. Hashing releases the GIL."""
    cuts = [plan_units([file]) for file in files]
    spans = [(file, unit.span_of(file)) for file, units in zip(files, cuts, strict=True) for unit in units]
    with ThreadPoolExecutor(_THREADS) as pool:
        digests = pool.map(lambda each: digest_of(*each), spans)
        return [content_from([next(digests) for _ in units]) for units in cuts]


def _is_same_content(old: InputFile, new: InputFile) -> bool | None:
    """For two files of one name and size. None if only reading the new one can tell."""
    if not new.stamp and (old.path, old.version) == (new.path, new.version):
        return True
    if new.checksum and old.checksum == new.checksum:
        return True
    return None if old.content and not new.content else bool(old.content) and old.content == new.content


def unchanged_source(recorded: InputFile, stamps: Stamps, most_bytes: int | None = None) -> InputFile | None:
    """A manifest's file as it is now, or None if it has changed or gone. Past `most_bytes` only its size is checked."""
    now = as_it_is_now(recorded)
    if now is None or now.size != recorded.size:
        return None
    if is_same(recorded, now) and recorded.target in (None, now.target):
        return msgspec.structs.replace(now, encoding=recorded.encoding)
    if not recorded.content:
        return None
    if not (content := stamps.with_content(now).content):
        content = recorded.content if most_bytes and now.size > most_bytes else contents_of([now])[0]
    return now if content == recorded.content else None


class Candidate(msgspec.Struct, frozen=True):
    """An earlier receipt, and a unit of this run that has the same `slot`."""

    receipt: Receipt
    unit: Unit
    has_same_lists: bool  # Whether the receipt is known to hold for this run's `exclude` lists.

    @property
    def pairs(self) -> Iterable[tuple[InputFile, InputFile]]:
        return zip(self.receipt.unit.files if self.receipt.unit else (), self.unit.files, strict=True)

    @property
    def unknown_files(self) -> list[InputFile]:
        """Those that must be hashed. None need be if one file is known to differ."""
        verdicts = [(new, _is_same_content(old, new)) for old, new in self.pairs]
        if any(verdict is False for _, verdict in verdicts):
            return []
        return [file for file, verdict in verdicts if verdict is None]

    @property
    def bytes_to_read(self) -> int:
        seen = self.receipt.seen.bytes if self.receipt.seen and not self.has_same_lists else 0
        return seen + sum(len(self.unit.span_of(file)) for file in self.unknown_files)

    @property
    def has_moved(self) -> bool:
        """Whether the receipt says anything of the files that is no longer true."""
        return any(
            old.as_listed() != msgspec.structs.replace(new, content=old.content).as_listed() for old, new in self.pairs
        )

    def renewed(self, key: str) -> Receipt:
        """The receipt that a worker would write for the unit."""
        files = tuple(msgspec.structs.replace(new, content=old.content or new.content) for old, new in self.pairs)
        return msgspec.structs.replace(self.receipt, key=key, unit=msgspec.structs.replace(self.unit, files=files))


class Recognizer:
    def __init__(self, folder: Folder, lists: Sequence[IdList]) -> None:
        self._folder, self._lists = folder, lists
        self.hashed: dict[str, InputFile] = {}  # By name, each with its content.

    def still_valid(self, candidates: Sequence[Candidate]) -> list[bool]:
        unknown = {file.name: file for each in candidates for file in each.unknown_files}
        if files := [file for name, file in unknown.items() if name not in self.hashed]:
            for file, content in zip(files, contents_of(files), strict=True):
                self.hashed[file.name] = msgspec.structs.replace(file, content=content)
        if all(each.has_same_lists for each in candidates):
            return list(map(self._is_valid, candidates))
        return list(storage.for_each(self._folder.root, self._is_valid, candidates))

    def _is_valid(self, candidate: Candidate) -> bool:
        if not all(_is_same_content(old, self.hashed.get(new.name, new)) for old, new in candidate.pairs):
            return False
        return candidate.has_same_lists or not self._is_touched(candidate.receipt)

    def _is_touched(self, receipt: Receipt) -> bool:
        """Whether the lists would now treat one of the unit's records otherwise. A near miss names a list's line."""
        for found in receipt.notes.matches:
            now = self._lists[found.step]
            if found.near or (found.has_urls and now.has_domain) or not now.holds(np.array(found.ids, np.uint64)).all():
                return True
        try:
            for rows in read_seen(self._folder, receipt.seen, ["step", "id"]) if receipt.seen else ():
                steps, ids = rows["step"].to_numpy(), rows["id"].to_numpy()
                if any(each.holds(ids[steps == step], or_nearly=True).any() for step, each in enumerate(self._lists)):
                    return True
        except DatasetError:
            return True
        return False
