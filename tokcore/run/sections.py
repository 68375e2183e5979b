"""A section is the units of some whole files, about a thousand. A plan says where the receipts of each section are."""

import hashlib
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

from tokcore.core.units import InputFile, Unit, units_ended_by
from tokcore.dataset import pages
from tokcore.dataset.inventory import HashedSet
from tokcore.run.blueprint import Blueprint
from tokcore.run.parts import Given, SavedPart, Section, Stretch, section_key
from tokcore.sources import reader

_PENDING, _LOOSE_RECEIPT = -2, -1
_LONGEST_GAP = 1 << 20  # Bytes of other receipts that are read along, to save a request.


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
            self.units += () if number in unchanged else reader.plan_units(outline.files)
            self._ranges.append(range(first, len(self.units)))
        self.count = len(self.units) + sum(part.units for part in unchanged.values())
        self._files: dict[str, int] = {}
        self._sources = array("i", [_PENDING]) * len(self.units)  # Or else the number of a gathered file.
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
        """With no `path`, the receipt is loose."""
        self._sources[number] = self._files.setdefault(path, len(self._files)) if path else _LOOSE_RECEIPT
        self._starts[number], self._ends[number] = start, end

    def sections(self) -> Iterator[Section]:
        paths = list(self._files)
        for count, (outline, numbers) in enumerate(zip(self.outlines, self._ranges, strict=True)):
            stretches: dict[int, list[Stretch]] = {}
            for place, number in enumerate(numbers):
                if (source := self._sources[number]) >= 0:
                    own = stretches.setdefault(source, [])
                    _extend(own, paths[source], self._starts[number], self._ends[number], place)
            keys, joined = list(map(self.key_of, numbers)), [each for own in stretches.values() for each in own]
            yield Section(count, outline.given, keys, joined, self._unchanged.get(count))


def _extend(stretches: list[Stretch], path: str, start: int, end: int, key: int) -> None:
    if not (stretches and 0 <= start - stretches[-1].end <= _LONGEST_GAP):
        stretches.append(Stretch(path, start, end, []))
    stretches[-1].end = end
    stretches[-1].keys.append(key)
