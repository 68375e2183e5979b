"""Adds up the receipts of consecutive units into a part of the manifest."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat

import msgspec

from tokcore import storage
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError
from tokcore.core.notes import Notes
from tokcore.core.units import Unit
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.inputs import CountedFile, InputTotal, totals_of
from tokcore.dataset.manifest import LISTS
from tokcore.dataset.pages import Pages, store_page, write_page
from tokcore.dataset.spans import Extent, extents_of
from tokcore.run.receipts import Receipt, load_receipt, receipt_in
from tokcore.run.rejects import write_log
from tokcore.run.sections import Section
from tokcore.shards.entry import Shard, StoredFile
from tokcore.shards.folder import Folder

RejectLog = tuple[StoredFile, int]  # With the lines that come before those that it counts from.


class SavedPart(msgspec.Struct):
    """A part whose lists are in pages. It is small, however many units it stands for."""

    counts: Counts
    by_input: list[InputTotal]
    reject_logs: list[RejectLog]
    pages: Pages
    extents: dict[str, list[Extent]]
    notes: Notes


class Part:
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
            # An earlier release kept no figures for such files.
            self.inputs += map(CountedFile.of, unit.files, receipt.by_file or repeat(()))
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


def gather(folder: Folder, section: Section, given: Sequence[tuple[str, int]], fresh: Mapping[str, bytes]) -> Part:
    """`given` has each --input with its number of files. `fresh` are receipts at hand, which need not be read."""
    part = Part(_receipts_of(folder, section, fresh))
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
