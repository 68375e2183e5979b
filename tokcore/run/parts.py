"""A run is planned and committed by sections. A section is the units of some whole files, about a thousand.

The plan says where each section's receipts are. One task adds them up into a part of the manifest, with a page of each
of its lists. A paged manifest keeps those parts in an index, so a later run need not look into an unchanged section.
"""

import contextlib
import hashlib
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokcore import storage
from tokcore.core.counts import Counts, Notes
from tokcore.core.errors import DatasetError
from tokcore.core.units import InputFile, Unit, content_from, units_ended_by
from tokcore.dataset import pages
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.inventory import Extent, HashedSet, extents_of
from tokcore.dataset.manifest import LISTS, CountedFile, InputTotal, read_if_intact, totals_of
from tokcore.dataset.pages import PAGES, Paged, Pages, store_page, write_page
from tokcore.run.blueprint import Blueprint
from tokcore.run.receipts import Receipt, RejectLog, load_receipt, receipt_in, write_log
from tokcore.run.recognition import stamp_entries
from tokcore.shards.folder import Folder, Shard, StoredFile
from tokcore.sources import reader

_PENDING, _LOOSE_RECEIPT = -2, -1  # In place of the number of a file of gathered receipts.

Given = Sequence[tuple[str, int]]  # Each --input, with its number of files.


def section_key(files: Iterable[InputFile], given: Given, definition: str) -> str:
    """Sections with equal keys and `exclude` lists give equal parts."""
    return hashlib.sha256(msgspec.msgpack.encode((definition, given, [f.as_listed() for f in files]))).hexdigest()


class SavedPart(msgspec.Struct):
    """A part whose lists are in pages. It is small, however many units it stands for."""

    key: str  # See `section_key`.
    units: int
    input_hash: str
    counts: Counts
    by_input: list[InputTotal]
    reject_logs: list[RejectLog]
    pages: Pages
    extents: dict[str, list[Extent]]
    notes: Notes
    stamps: bytes = b""

    @property
    def files(self) -> list[StoredFile]:
        return [*self.pages.files(), *(log.file for log in self.reject_logs)]

    @property
    def shard_count(self) -> int:
        return sum(page.entries for page in self.pages.shards)

    def entries(self, folder: Folder, name: str) -> Sequence[Any]:
        return Paged(folder, getattr(self.pages, name), LISTS[name])

    def receipt_lines(self, folder: Folder) -> Iterable[bytes]:
        return storage.read_lines(folder.at(self.pages.receipts[0].path))

    def save(self, folder: Folder) -> "SavedPart":
        return self


def write_index(folder: Folder, parts: Sequence[SavedPart]) -> list[StoredFile]:
    """The manifest's `pages.sections`: the index, and the logs that it names."""
    lines = msgspec.json.Encoder().encode_lines([replace(part, stamps=b"") for part in parts])
    return [store_page(folder, "sections", lines), *(log.file for part in parts for log in part.reject_logs)]


def read_index(folder: Folder, index: StoredFile) -> dict[str, SavedPart]:
    """By key. A lost or damaged one only means that every receipt is read."""
    data = read_if_intact(folder, index.path, index.sha256) or b""
    try:
        return {part.key: part for part in msgspec.json.Decoder(SavedPart).decode_lines(data)}
    except ValueError:  # Another release wrote it.
        return {}


class Stretch(msgspec.Struct):
    """The bytes of a file of gathered receipts that hold all those which a section takes from it."""

    path: str
    start: int
    end: int
    keys: list[int]  # Places in the section's keys.


class Section(msgspec.Struct):
    """Where the receipts of a section's units are, or else its part if that has not changed."""

    number: int
    given: Given
    keys: list[str]
    stretches: list[Stretch]  # The other units have loose receipts.
    saved: SavedPart | None


# Cutting the input into sections, and noting where their receipts are.


class Outline(NamedTuple):
    """A section before its units are made."""

    files: Sequence[InputFile]
    given: Given  # Of these files.
    key: str


def outline_sections(files: Sequence[InputFile], given: Given, definition: str) -> list[Outline]:
    outlines = []
    for start, stop in pairwise([0, *_ends(files)]):
        own, their = files[start:stop], list(_given_between(given, start, stop - start))
        outlines.append(Outline(own, their, section_key(own, their, definition)))
    return outlines


def _ends(files: Sequence[InputFile]) -> Iterator[int]:
    """A hash of each file's name decides where a section ends, so a new file changes only its own section's pages."""
    usual, sizes, units = pages.PAGE_ENTRIES, reader.UNIT_SIZES, 0
    for number, file in enumerate(files, 1):
        count = units_ended_by(file, sizes)
        units += count
        # The product spreads the CRC's bits, which follow a pattern where names do.
        draw = zlib.crc32(file.name.encode()) * 0x9E3779B1 >> 16
        if draw % usual < count or units >= 4 * usual or number == len(files):
            yield number
            units = 0


def _given_between(given: Given, skipped: int, files: int) -> Iterator[tuple[str, int]]:
    for path, count in given:
        if (inside := min(count, skipped + files) - max(skipped, 0)) > 0:
            yield path, inside
        skipped -= count


class ReceiptPlaces:
    """Where each unit's receipt is. In arrays, since a dict of three million keys would take a gigabyte."""

    def __init__(self, outlines: Sequence[Outline], unchanged: Mapping[int, SavedPart], blueprint: Blueprint) -> None:
        self.outlines, self._unchanged = outlines, unchanged
        self._definition, self._with_lists = blueprint.definition, blueprint.with_lists
        self.units: list[Unit] = []  # Of the other sections.
        self._ranges: list[range] = []
        for number, outline in enumerate(outlines):
            first = len(self.units)
            if number not in unchanged:
                self.units += reader.plan_units(outline.files)
            self._ranges.append(range(first, len(self.units)))
        self.count = len(self.units) + sum(part.units for part in unchanged.values())
        self._files: dict[str, int] = {}
        self._sources = array("i", [_PENDING]) * len(self.units)  # For each unit, the file that has its receipt.
        self._starts, self._ends = array("q", [0]) * len(self.units), array("q", [0]) * len(self.units)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that is known before any file is read."""
        digest = hashlib.sha256(self._with_lists.encode())
        for outline in self.outlines:
            known = ((file.name, file.path, "" if file.stamp else file.version) for file in outline.files)
            digest.update(msgspec.json.Encoder().encode_lines(known))
        return digest.hexdigest()

    @cached_property
    def _slots(self) -> tuple[np.ndarray, np.ndarray]:
        slots = np.fromiter((unit.slot(self._definition) for unit in self.units), "S32", len(self.units))
        return slots, np.argsort(slots)

    def number_of(self, slot: str) -> int | None:
        (slots, order), wanted = self._slots, slot.encode()
        place = slots.searchsorted(wanted[:32], sorter=order)
        return int(order[place]) if place < len(order) and slots[order[place]] == wanted else None

    @cached_property
    def _parts_of_files(self) -> HashedSet:
        return HashedSet((file.name, unit.start) for unit in self.units for file in unit.files)

    def has_parts_of(self, unit: Unit) -> bool:
        """Whether all the files of an earlier unit are still input, and are still cut where it began."""
        return all((file.name, unit.start) in self._parts_of_files for file in unit.files)

    def key_of(self, number: int) -> str:
        """That of the unit's receipt."""
        if self._sources[number] >= 0:
            return self._slots[0][number].decode()
        return self.units[number].key(self._with_lists)

    def is_pending(self, number: int) -> bool:
        return self._sources[number] == _PENDING

    def pending(self) -> Iterator[int]:
        return (number for number, source in enumerate(self._sources) if source == _PENDING)

    def put(self, number: int, path: str = "", start: int = 0, end: int = 0) -> None:
        """The receipt is a line within these bytes of a gathered file. With no `path`, it is loose."""
        self._sources[number] = self._files.setdefault(path, len(self._files)) if path else _LOOSE_RECEIPT
        self._starts[number], self._ends[number] = start, end

    def sections(self) -> Iterator[Section]:
        paths = list(self._files)
        for count, (outline, numbers) in enumerate(zip(self.outlines, self._ranges, strict=True)):
            stretches: dict[int, Stretch] = {}
            for place, number in enumerate(numbers):
                if (source := self._sources[number]) >= 0:
                    start, end = self._starts[number], self._ends[number]
                    stretch = stretches.setdefault(source, Stretch(paths[source], start, end, []))
                    stretch.start, stretch.end = min(stretch.start, start), max(stretch.end, end)
                    stretch.keys.append(place)
            keys = list(map(self.key_of, numbers))
            yield Section(count, outline.given, keys, list(stretches.values()), self._unchanged.get(count))


# Adding a section's receipts up.


class SectionTotals:
    """The part of the manifest that the receipts of consecutive units add up to."""

    def __init__(self, receipts: Iterable[Receipt], definition: str = "", given: Given = ()) -> None:
        self.counts = Counts()
        self.reject_logs: list[RejectLog] = []
        self.receipts: list[bytes] = []
        self.other_files: list[StoredFile] = []
        self.drop_lists: list[DropList] = []
        self.inputs: list[CountedFile] = []
        self.shards: list[Shard] = []
        self._definition = definition
        self._notes: list[Notes] = []
        files = [file for together in _by_files(receipts) for file in self._add_files(together)]
        self.notes = Notes.joined(self._notes)
        self.by_input = totals_of(self.inputs, given)
        self.stamps = stamp_entries(files)
        self.key = section_key(files, given, definition)
        self.input_hash = hash_sum(hashlib.sha256(msgspec.msgpack.encode(f.as_listed())).hexdigest() for f in files)

    @property
    def shard_count(self) -> int:
        return len(self.shards)

    def entries(self, folder: Folder, name: str) -> Sequence[Any]:
        """Its part of one of the manifest's `LISTS`."""
        return getattr(self, name)

    def receipt_lines(self, folder: Folder) -> Iterable[bytes]:
        return self.receipts

    def _add_files(self, receipts: list[Receipt]) -> list[InputFile]:
        """`receipts` are those of one file's units, or the one of a group. Gives the files, each with its content."""
        first, lines = receipts[0], 0
        files = [
            replace(file, content=content_from([_digest(each, place) for each in receipts]) or file.content)
            for place, file in enumerate(first.unit.files if first.unit else ())
        ]
        published = tuple(file.as_published() for file in files)
        figures = sum(each.counts.written for each in receipts), sum(each.counts.tokens for each in receipts)
        self.inputs += map(CountedFile.of, published, first.by_file or [figures])
        for receipt in receipts:
            unit = receipt.unit and replace(receipt.unit, files=published)
            self._add(replace(receipt, key=unit.slot(self._definition), unit=unit) if unit else receipt, lines)
            lines += receipt.lines
        return files

    def _add(self, receipt: Receipt, lines: int) -> None:
        """`lines` of its file come before the unit."""
        if (unit := receipt.unit) and receipt.drops:
            self.drop_lists.append(replace(receipt.drops, start=unit.start, end=unit.end, line_offset=lines))
        self.counts += receipt.counts
        self.shards += [replace(shard, line_offset=lines) for shard in receipt.shards]
        self.other_files += filter(None, (receipt.rejects, receipt.seen))
        if receipt.rejects:
            self.reject_logs.append(RejectLog(receipt.rejects, lines, receipt.paths))
        if receipt.notes.reads or receipt.notes.matches:
            self._notes.append(receipt.notes.relocated(receipt.paths, lines))
        self.receipts.append(msgspec.json.encode(replace(receipt, engines=[])))

    def save(self, folder: Folder) -> SavedPart:
        lists = {name: write_page(folder, name, getattr(self, name)) for name in LISTS}
        extents = {page.path: extents_of(name, getattr(self, name)) for name in LISTS for page in lists[name]}
        receipts = store_page(folder, "receipts", b"\n".join([*self.receipts, b""]))
        return SavedPart(
            key=self.key,
            units=len(self.receipts),
            input_hash=self.input_hash,
            counts=self.counts,
            by_input=self.by_input,
            reject_logs=[RejectLog(write_log(folder, self.reject_logs, PAGES), 0, {})] if self.reject_logs else [],
            pages=Pages([receipts], sections=[], **lists),
            extents=extents,
            notes=self.notes,
            stamps=self.stamps,
        )


Part = SectionTotals | SavedPart


def _by_files(receipts: Iterable[Receipt]) -> Iterator[list[Receipt]]:
    together: list[Receipt] = []
    for receipt in receipts:
        if together and not (receipt.unit and receipt.unit.start):
            yield together
            together = []
        together.append(receipt)
    if together:
        yield together


def _digest(receipt: Receipt, place: int) -> str:
    return receipt.digests[place] if receipt.digests else ""


def hash_sum(hashes: Iterable[str]) -> str:
    """A hash of hashes that is the same however they are grouped, as the files are into sections."""
    return f"{sum(int(each, 16) for each in hashes) % 2**256:064x}"


def gather(folder: Folder, definition: str, fresh: Mapping[str, bytes], section: Section) -> Part:
    """`fresh` are receipts at hand, which need not be read."""
    if section.saved:
        return section.saved
    found = {key: receipt_in(fresh[key]) for key in section.keys if key in fresh}
    for stretch in section.stretches:
        wanted = {section.keys[place] for place in stretch.keys}
        with contextlib.suppress(FileNotFoundError):
            lines = storage.read_bytes(folder.at(stretch.path), stretch.start, stretch.end).split(b"\n")
            found.update((each.key, each) for each in map(receipt_in, lines) if each and each.key in wanted)
    loose = [key for key in section.keys if key not in found]
    found.update(zip(loose, storage.for_each(folder.root, partial(load_receipt, folder), loose), strict=True))
    receipts = list(filter(None, map(found.get, section.keys)))
    if len(receipts) < len(section.keys):
        raise DatasetError(f"A unit left no receipt in {folder.root}, so nothing was published. Run the job again.")
    return SectionTotals(receipts, definition, section.given)
