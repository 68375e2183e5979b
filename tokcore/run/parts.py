"""One task adds a section's receipts up into a part of the manifest, with a page of each of its lists.

A paged manifest keeps those parts in an index, so that a later run need not look into a section that has not changed.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from tokcore import storage
from tokcore.core.counts import Counts, Notes
from tokcore.core.errors import DatasetError
from tokcore.core.units import InputFile, content_from
from tokcore.dataset.drop_lists import DropList
from tokcore.dataset.inventory import Extent, extents_of
from tokcore.dataset.manifest import LISTS, CountedFile, InputTotal, totals_of
from tokcore.dataset.pages import PAGES, Pages, store_page, write_page
from tokcore.run.receipts import Receipt, RejectLog, load_receipt, receipt_in, write_log
from tokcore.run.recognition import stamp_entries
from tokcore.shards.folder import Folder, Shard, StoredFile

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

    def save(self, folder: Folder) -> "SavedPart":
        return self


def write_index(folder: Folder, parts: Sequence[SavedPart]) -> list[StoredFile]:
    """The manifest's `pages.sections`: the index, and the logs that it names."""
    lines = msgspec.json.Encoder().encode_lines([replace(part, stamps=b"") for part in parts])
    return [store_page(folder, "sections", lines), *(log.file for part in parts for log in part.reject_logs)]


def read_index(folder: Folder, index: StoredFile) -> dict[str, SavedPart]:
    """By key. A lost or damaged one only means that every receipt is read."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        data = storage.read_bytes(folder.at(index.path))
        if hashlib.sha256(data).hexdigest() == index.sha256:
            return {part.key: part for part in msgspec.json.Decoder(SavedPart).decode_lines(data)}
    return {}


class Stretch(msgspec.Struct):
    """Bytes of a file of gathered receipts, and the keys to take from them."""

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


def gather(folder: Folder, section: Section, definition: str, fresh: Mapping[str, bytes]) -> Part:
    """`fresh` are receipts at hand, which need not be read."""
    return section.saved or SectionTotals(_receipts_of(folder, section, fresh), definition, section.given)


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
