"""A receipt says what a unit read and which shards it wrote. Resuming, counts and progress all rest on them."""

import contextlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.counts import NO_NOTES, Counts, EngineUse, Notes, Reject, summed
from tokcore.core.errors import InputError
from tokcore.core.schema import Schema
from tokcore.core.units import Unit
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.manifest import Manifest
from tokcore.run.options import RejectLimit
from tokcore.shards.folder import PRIVATE, WORK, Folder, Shard, StoredFile, own_path
from tokcore.sources.reader import lines_before

LOOSE = f"{WORK}/receipts"  # A file a unit, until a commit gathers them.
GATHERED = f"{PRIVATE}/receipts"


class Receipt(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    key: str  # The unit's `key` while the receipt is loose, and its `slot` once it is gathered.
    unit: Unit | None  # None for a user's own strings.
    counts: Counts
    lines: int
    shards: list[Shard]
    rejects: StoredFile | None = None  # It calls files by their names, and counts lines from the unit's start.
    drops: DropList | None = None
    by_file: list[tuple[int, int]] = []  # Records and tokens, if the unit has several files.
    notes: Notes = NO_NOTES
    engines: list[EngineUse] = []  # For the summary. They can differ between equal runs, so they are never stored.
    schema: Schema | None = None  # Only in a user's own pipeline, which has no plan to say it.
    digests: list[str] = []  # The SHA-256 of the unit's bytes in each file. Empty for those that were not all fetched.
    seen: StoredFile | None = None  # The hashes of the ids that `exclude` let pass.

    @property
    def paths(self) -> dict[str, str]:
        """Of the unit's files, by name."""
        return {file.name: file.path for file in self.unit.files} if self.unit else {}

    @property
    def files(self) -> list[StoredFile]:
        lists = (self.rejects, self.drops.file if self.drops else None, self.seen)
        return [*(file for shard in self.shards for file in shard.files), *filter(None, lists)]


_decoder, _reject_decoder = msgspec.json.Decoder(Receipt), msgspec.json.Decoder(Reject)


def loose_path(key: str) -> str:
    return own_path(f"{LOOSE}/{key[12:]}", key) + ".json"


def save_receipt(folder: Folder, receipt: Receipt) -> None:
    folder.write(loose_path(receipt.key), msgspec.json.encode(receipt))


def load_receipt(folder: Folder, key: str) -> Receipt | None:
    try:
        return receipt_in(storage.read_bytes(folder.at(loose_path(key))))
    except FileNotFoundError:
        return None


def receipt_in(line: bytes) -> Receipt | None:
    """A lost or damaged receipt only means that its unit is done again."""
    try:
        return _decoder.decode(line)
    except ValueError:
        return None


def read_receipts(folder: Folder, path: str) -> Iterator[Receipt]:
    return (receipt for receipt, _, _ in locate_receipts(folder, path))


def locate_receipts(folder: Folder, path: str) -> Iterator[tuple[Receipt, int, int]]:
    """Each receipt in a gathered file, with where its bytes start and end."""
    start = 0
    with contextlib.suppress(FileNotFoundError):
        for line in folder.reach(path, storage.read_bytes).splitlines():
            if receipt := receipt_in(line):
                yield receipt, start, start + len(line)
            start += len(line) + 1


def receipts_of(folder: Folder, manifest: Manifest) -> Iterator[Receipt]:
    return (receipt for file in manifest.receipt_files for receipt in read_receipts(folder, file.path))


def files_written_from(folder: Folder, manifest: Manifest, names: Collection[str]) -> Container[str] | None:
    """The paths of the shards and lists that can have records of these files. None if any can."""
    if manifest.upstream or not manifest.receipt_files:  # Its units' files are not those that its records name.
        return None
    receipts = (each for each in receipts_of(folder, manifest) if any(name in names for name in each.paths))
    return {file.path for each in receipts for file in each.files}


def engines_in(receipts: Iterable[bytes]) -> list[EngineUse]:
    return summed(use for receipt in receipts for use in _decoder.decode(receipt).engines)


class _Keyed(msgspec.Struct):
    key: str


def by_key(receipts: Iterable[bytes]) -> dict[str, bytes]:
    return {msgspec.json.decode(each, type=_Keyed).key: each for each in receipts}


# The log of rejected records, and the error for too many of them.


class RejectLog(NamedTuple):
    file: StoredFile
    offset: int  # The lines before its unit, which make its line numbers true.
    paths: dict[str, str]  # Of the files that it calls by their names.


def write_log(folder: Folder, logs: Iterable[RejectLog], home: str = PRIVATE) -> StoredFile:
    """Joins the units' logs."""

    def lines() -> Iterator[bytes]:
        for log, offset, paths in logs:
            for each in read_log(folder, log, paths):
                entry = {"file": each.file, "line": each.line + offset, "reason": each.reason}
                yield msgspec.json.encode(entry | {"detail": each.detail, "excerpt": each.excerpt})

    return folder.write_lines(f"{home}/rejected", lines())


def read_log(folder: Folder, log: StoredFile, paths: Mapping[str, str]) -> Iterator[Reject]:
    for each in map(_reject_decoder.decode, storage.read_lines(folder.locate(log.path))):
        yield msgspec.structs.replace(each, file=paths.get(each.file, each.file))


def stopped_by(example: Reject, unit: Unit | None, rejected: int, limit: RejectLimit) -> InputError:
    """The error for a run that stops early. The example's line number still counts from its unit's start."""
    example = msgspec.structs.replace(example, line=example.line + (lines_before(unit) if unit else 0))
    if limit.certainly_exceeded(1):
        return InputError(f"{example.describe()} To skip such records, give --max-rejects N or P%.")
    return InputError(f"{example.describe()} That makes {rejected:,} rejected, over --max-rejects {limit.text}.")
