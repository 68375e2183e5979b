"""A section is the units of some whole files, about a thousand.

One task gathers a section's receipts, and adds them up into a part of the manifest, with a page of each of its lists.
"""

import contextlib
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import msgspec
import numpy as np

from tokcore import storage
from tokcore.core.counts import Counts, Notes
from tokcore.core.errors import DatasetError
from tokcore.core.units import Unit
from tokcore.dataset import pages
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.inventory import Extent, extents_of
from tokcore.dataset.manifest import LISTS, CountedFile, InputTotal, totals_of
from tokcore.dataset.pages import Pages, store_page, write_page
from tokcore.run.receipts import Receipt, load_receipt, receipt_in, write_log
from tokcore.shards.folder import Folder, Shard, StoredFile

_PENDING, _LOOSE_RECEIPT = -2, -1
_LONGEST_GAP = 1 << 20  # Bytes of other receipts that are read along, to save a request.

RejectLog = tuple[StoredFile, int]  # A unit's log, and the number of lines that its file has before that unit.


class Stretch(msgspec.Struct):
    """Bytes of a file of gathered receipts, and the keys to take from them."""

    path: str
    start: int
    end: int
    keys: list[int]  # Places in the section's keys.


class Section(msgspec.Struct):
    """The units of some whole files."""

    number: int
    first_file: int  # How many input files come before it.
    keys: list[str]
    stretches: list[Stretch]  # The other units have loose receipts.


class ReceiptPlaces:
    """Where each unit's receipt is. In arrays, since a dict of three million keys would take a gigabyte."""

    def __init__(self, units: Sequence[Unit], definition: str) -> None:
        self.units = units
        self._keys = np.fromiter((unit.key(definition) for unit in units), "S32", len(units))
        self._order = np.argsort(self._keys)
        self._files: dict[str, int] = {}
        self._sources = array("i", [_PENDING]) * len(units)  # Or else the number of a gathered file.
        self._starts, self._ends = array("q", [0]) * len(units), array("q", [0]) * len(units)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._keys.data).hexdigest()

    def number_of(self, key: str) -> int | None:
        wanted = key.encode()
        place = min(int(self._keys.searchsorted(wanted[:32], sorter=self._order)), len(self._order) - 1)
        number = int(self._order[place])
        return number if self._keys[number] == wanted else None

    def key_of(self, number: int) -> str:
        return self._keys[number].decode()

    def is_pending(self, number: int) -> bool:
        return self._sources[number] == _PENDING

    def pending(self) -> Iterator[int]:
        return (number for number, source in enumerate(self._sources) if source == _PENDING)

    def put(self, number: int, path: str = "", start: int = 0, end: int = 0) -> None:
        """With no `path`, the receipt is loose."""
        self._sources[number] = self._files.setdefault(path, len(self._files)) if path else _LOOSE_RECEIPT
        self._starts[number], self._ends[number] = start, end

    @cached_property
    def section_ranges(self) -> list[range]:
        return list(_cut(self.units))

    def sections(self) -> Iterator[Section]:
        paths, files = list(self._files), 0
        for count, numbers in enumerate(self.section_ranges):
            stretches: list[Stretch] = []
            for place, number in enumerate(numbers):
                if (source := self._sources[number]) >= 0:
                    _extend(stretches, paths[source], self._starts[number], self._ends[number], place)
            yield Section(count, files, list(map(self.key_of, numbers)), stretches)
            files += sum(len(unit.files) for unit in self.units[numbers.start : numbers.stop] if not unit.start)


def _extend(stretches: list[Stretch], path: str, start: int, end: int, key: int) -> None:
    if not (stretches and stretches[-1].path == path and 0 <= start - stretches[-1].end <= _LONGEST_GAP):
        stretches.append(Stretch(path, start, end, []))
    stretches[-1].end = end
    stretches[-1].keys.append(key)


def _cut(units: Iterable[Unit]) -> Iterator[range]:
    """A hash of each unit's name decides where a section ends, so a new file changes only its own section's pages."""
    usual, first, end, is_due = pages.PAGE_ENTRIES, 0, 0, False
    for unit in units:
        if is_due and not unit.start:  # Line numbers and a file's figures run on through all its units.
            yield range(first, end)
            first, is_due = end, False
        end += 1
        draw = int.from_bytes(hashlib.sha256(f"{unit.files[0].name} {unit.start}".encode()).digest()[:8])
        is_due = is_due or draw % usual == 0 or end - first >= 4 * usual
    yield range(first, end)


class SavedPart(msgspec.Struct):
    """A part whose lists are in pages. It is small, however many units it stands for."""

    counts: Counts
    by_input: list[InputTotal]
    reject_logs: list[RejectLog]
    pages: Pages
    extents: dict[str, list[Extent]]
    notes: Notes


class SectionTotals:
    """The part of the manifest that the receipts of consecutive units add up to."""

    def __init__(self, receipts: Iterable[Receipt]) -> None:
        self.counts = Counts()
        self.by_input: list[InputTotal] = []
        self.reject_logs: list[RejectLog] = []
        self.receipts: list[bytes] = []
        self.other_files: list[StoredFile] = []
        self.drop_lists: list[DropList] = []
        self.inputs: list[CountedFile] = []
        self.shards: list[Shard] = []
        self._lines = 0
        self._notes: list[Notes] = []
        for receipt in receipts:
            self._add(receipt)
        self.notes = Notes.joined(self._notes)

    def _add(self, receipt: Receipt) -> None:
        if receipt.unit is None or receipt.unit.start == 0:
            self._lines = 0
        if unit := receipt.unit:
            self._add_inputs(unit, receipt)
            if receipt.drops:
                where = {"start": unit.start, "end": unit.end, "line_offset": self._lines}
                self.drop_lists.append(msgspec.structs.replace(receipt.drops, **where))
        self.counts += receipt.counts
        self.shards += [msgspec.structs.replace(shard, line_offset=self._lines) for shard in receipt.shards]
        if receipt.rejects:
            self.reject_logs.append((receipt.rejects, self._lines))
            self.other_files.append(receipt.rejects)
        if receipt.notes.reads or receipt.notes.matches:
            self._notes.append(receipt.notes.after_lines(self._lines))
        self._lines += receipt.lines
        self.receipts.append(msgspec.json.encode(msgspec.structs.replace(receipt, engines=[])))

    def _add_inputs(self, unit: Unit, receipt: Receipt) -> None:
        if len(unit.files) > 1:
            self.inputs += map(CountedFile.of, unit.files, receipt.by_file)
            return
        goes_on = unit.start and self.inputs and self.inputs[-1].path == unit.files[0].path
        so_far = self.inputs.pop() if goes_on else CountedFile.of(unit.files[0])
        records, tokens = (so_far.records or 0) + receipt.counts.written, (so_far.tokens or 0) + receipt.counts.tokens
        self.inputs.append(CountedFile.of(so_far, (records, tokens)))

    def save(self, folder: Folder) -> SavedPart:
        lists = {name: write_page(folder, name, getattr(self, name)) for name in LISTS}
        extents = {page.path: extents_of(name, getattr(self, name)) for name in LISTS for page in lists[name]}
        receipts = store_page(folder, "receipts", b"\n".join([*self.receipts, b""]))
        logs = [(write_log(folder, self.reject_logs), 0)] if self.reject_logs else []
        return SavedPart(self.counts, self.by_input, logs, Pages([receipts], **lists), extents, self.notes)


def gather(
    folder: Folder, section: Section, given: Sequence[tuple[str, int]], fresh: Mapping[str, bytes]
) -> SectionTotals:
    """`given` has each --input with its number of files. `fresh` are receipts at hand, which need not be read."""
    part = SectionTotals(_receipts_of(folder, section, fresh))
    part.by_input = totals_of(part.inputs, _given_between(given, section.first_file, len(part.inputs)))
    return part


def _given_between(given: Iterable[tuple[str, int]], skipped: int, files: int) -> Iterator[tuple[str, int]]:
    for path, count in given:
        if (inside := min(count, skipped + files) - max(skipped, 0)) > 0:
            yield path, inside
        skipped -= count


def _receipts_of(folder: Folder, section: Section, fresh: Mapping[str, bytes]) -> Iterator[Receipt]:
    found = {key: receipt_in(fresh[key]) for key in section.keys if key in fresh}
    for stretch in section.stretches:
        wanted = {section.keys[place] for place in stretch.keys}
        with contextlib.suppress(FileNotFoundError):
            lines = storage.read_bytes(folder.at(stretch.path), stretch.start, stretch.end).split(b"\n")
            found.update((each.key, each) for each in map(receipt_in, lines) if each and each.key in wanted)
    missing = [key for key in section.keys if key not in found]
    found.update(zip(missing, storage.for_each(folder.root, lambda k: load_receipt(folder, k), missing), strict=True))
    for key in section.keys:
        if (receipt := found[key]) is None:
            raise DatasetError(f"A unit left no receipt in {folder.root}, so nothing was published. Run the job again.")
        yield receipt
