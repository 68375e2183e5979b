"""The survey of an output folder: which of a run's units an earlier run has done already.

In a huge dataset, a section whose files are as they were is taken whole from the manifest's index. Its units are never
made and its receipts never read. Only the commit then looks for its shards, and a cluster's workers share that.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain, islice
from posixpath import dirname
from typing import NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.counts import Notes, Read
from tokcore.core.units import InputFile, Unit
from tokcore.dataset.commit import COMMITS, has_failed_proposal
from tokcore.dataset.id_lists import IdList
from tokcore.dataset.inventory import HashedSet, Inventory, listing_of
from tokcore.dataset.manifest import Manifest
from tokcore.dataset.pages import PAGES
from tokcore.run.blueprint import Blueprint, list_hashes
from tokcore.run.parts import Outline, ReceiptPlaces, SavedPart, outline_sections, read_index
from tokcore.run.receipts import GATHERED, LOOSE, Receipt, load_receipt, locate_receipts, loose_path, read_receipts
from tokcore.run.recognition import Candidate, Recognizer, Stamps, stamp_entries, wait_for_the_clock
from tokcore.run.splits import TRAIN
from tokcore.shards.folder import PRIVATE, WORK, Folder, StoredFile, is_foreign_file
from tokcore.steps.exclude import id_lists_of
from tokcore.steps.function.step import FunctionStep
from tokcore.steps.function.watcher import COMPARED, as_written, shown_name, state_of
from tokcore.steps.step import Step

MOST_CHECKED_SHARDS = 100_000  # Up to here, the plan looks for every file of the dataset.
_CANDIDATES_AT_ONCE = 1000
# What the launcher of a cluster's job reads to recognize units. The workers get the rest.
MOST_BYTES_ALONE = 8 << 30
_BYTES_A_REQUEST = 256 << 10  # What asking for a file counts as.
_BYTES_A_TASK = 1 << 30
_GATHERED_FILE = re.compile(rf"({GATHERED}|{PAGES}/receipts)-\w+\.jsonl")


class Published(NamedTuple):
    """What a survey needs of the published manifest, which can take gigabytes."""

    receipts: Sequence[StoredFile] = ()
    section_index: StoredFile | None = None
    lists: Sequence[str] = ()
    shards: int = 0

    @classmethod
    def of(cls, manifest: Manifest | None) -> "Published":
        if manifest is None:
            return cls()
        index = manifest.pages.sections[0] if manifest.pages and manifest.pages.sections else None
        return cls(manifest.receipt_files, index, list_hashes(manifest.options), len(manifest.shards))


class Wanted(NamedTuple):
    """The dataset that a run is to make."""

    files: Sequence[InputFile]
    blueprint: Blueprint
    steps: Sequence[Step] = ()
    given: Sequence[tuple[str, int]] = ()  # Each --input, with its number of files.


@dataclass
class Survey:
    """What the output folder already has of a run's work."""

    places: ReceiptPlaces
    lists: list[IdList]
    pending: list[Unit] = field(default_factory=list)
    removed: int = 0  # Published units that had a file, or a part of one, that is input no more.
    rejected: int = 0  # In the reused units.
    with_rejects: Receipt | None = None  # One of those units.
    leftovers: list[str] = field(default_factory=list)  # Drafts, plans and commits of dead runs.
    # Other people's files in a split's folder, which a glob would take for shards.
    foreign_files: list[str] = field(default_factory=list)
    files_there: int = 0  # In the output folder.
    changed_reads: list[str] = field(default_factory=list)  # Why the user's steps must do units again.
    hashed: list[InputFile] = field(default_factory=list)  # Those that only reading could recognize.
    stamps: bytes = b""  # Entries for the files whose content is known.
    undecided: list[str] = field(default_factory=list)  # Files of candidates among `pending`, for workers to judge.

    @property
    def reused(self) -> int:
        return self.places.count - len(self.pending)


class Surveyor:
    """It writes only working files, and in a dry run none."""

    def __init__(
        self, folder: Folder, published: Published, reuse: bool = True, dry_run: bool = False, shares: bool = False
    ) -> None:
        """`shares` is whether a cluster's workers can take over the reading, if there is much."""
        self._folder, self._published = folder, published
        self._reuse, self._dry_run, self._shares = reuse, dry_run, shares and not dry_run
        self._written: set[str] = set()
        self._bytes_read = 0

    def survey(self, wanted: Wanted) -> Survey:
        folder, blueprint = self._folder, wanted.blueprint
        files = list(map(Stamps(folder).with_content, wanted.files)) if self._reuse else wanted.files
        wait_for_the_clock(files)
        receipts = (each for file in self._published.receipts for each in read_receipts(folder, file.path))
        self._reads = _StepReads(wanted.steps, receipts)
        self._has_same_lists = list_hashes(blueprint.options) == self._published.lists
        outlines = outline_sections(files, wanted.given, blueprint.definition)
        kept = self._unchanged_sections(outlines)
        self._is_thorough = not kept  # Whether it lists the whole folder, and looks for every receipt's files.
        found = self._found = Survey(ReceiptPlaces(outlines, kept, blueprint), id_lists_of(wanted.steps, folder))
        found.rejected = sum(part.counts.total_rejected for part in kept.values())
        kept_splits = (file.shard.split for file in files if file.shard and file.shard.split)
        is_foreign = partial(is_foreign_file, {TRAIN, *(blueprint.options.get("split") or ()), *kept_splits})
        homes = (PRIVATE, PAGES, WORK, LOOSE)
        self._inventory = inventory = Inventory(
            folder.listing() if self._is_thorough else chain(listing_of(folder, PAGES), listing_of(folder, WORK)),
            lambda path: path.rpartition("/")[0] in homes or path.startswith(COMMITS) or is_foreign(path),
        )
        recognizer = Recognizer(folder, found.lists)
        unused = self._take_loose()
        self._take_gathered(recognizer, {part.pages.receipts[0].path for part in kept.values()})
        found.pending = [found.places.units[number] for number in found.places.pending()]
        left = (path for path in inventory.paths if dirname(path) == WORK or path.startswith(COMMITS))
        # Receipts that were not reused go too: one that stayed would pass for work of this run.
        found.leftovers = [*(path for path in left if path not in self._written), *unused]
        found.foreign_files = sorted(filter(is_foreign, inventory.paths))
        found.files_there = max(inventory.count, self._published.shards)
        found.changed_reads = sorted(self._reads.changes) if found.pending else []
        found.hashed = list(recognizer.hashed.values())
        found.stamps = stamp_entries(chain(files, found.hashed))
        return found

    def _unchanged_sections(self, outlines: Sequence[Outline]) -> dict[int, SavedPart]:
        """By number. Empty if every file must be looked for, as after a commit that may have failed for lack of one."""
        index, is_huge = self._published.section_index, self._published.shards > MOST_CHECKED_SHARDS
        if not (index and is_huge and self._reuse and self._has_same_lists):
            return {}
        parts, pages = read_index(self._folder, index), Inventory(listing_of(self._folder, PAGES), lambda _: False)
        kept = {
            number: part
            for number, outline in enumerate(outlines)
            if (part := parts.get(outline.key)) and all(map(pages.has, part.files)) and self._reads.hold(part.notes)
        }
        # Where most receipts must be read anyway, one listing costs less than asking for each new unit's files.
        if 2 * len(kept) < len(outlines) or has_failed_proposal(self._folder):
            return {}
        return kept

    def _take_loose(self) -> list[str]:
        """Those of a run that did not get to publish. Gives the paths of those that are of no use."""
        folder, places = self._folder, self._found.places
        present = HashedSet(path for path in self._inventory.paths if path.startswith(f"{LOOSE}/"))
        loose = [each for each in places.pending() if loose_path(places.key_of(each)) in present] if present else []

        def whole(number: int) -> Receipt | None:
            receipt = load_receipt(folder, places.key_of(number)) if self._reuse else None
            return receipt if receipt and all(map(self._is_there, receipt.files)) else None

        for number, receipt in zip(loose, storage.for_each(folder.root, whole, loose), strict=True):
            if receipt and self._reads.hold(receipt.notes):
                self._take(number, receipt)
        return [loose_path(places.key_of(number)) for number in loose if places.is_pending(number)]

    def _is_there(self, file: StoredFile) -> bool:
        if self._inventory.has(file):
            return True
        found = None if self._is_thorough else storage.stat(self._folder.at(file.path))
        return found is not None and found.size == file.bytes

    def _take(self, number: int, receipt: Receipt, path: str = "", start: int = 0, end: int = 0) -> None:
        found = self._found
        found.places.put(number, path, start, end)
        found.rejected += receipt.counts.total_rejected
        if receipt.rejects and not found.with_rejects:
            found.with_rejects = msgspec.structs.replace(receipt, unit=found.places.units[number])

    def _take_gathered(self, recognizer: Recognizer, unchanged: set[str]) -> None:
        published = dict.fromkeys(file.path for file in self._published.receipts)
        # The others are there if the manifest was lost, or if a run died just before it could publish.
        others = [path for path in self._inventory.paths if _GATHERED_FILE.fullmatch(path) and path not in published]
        candidates = chain.from_iterable(
            self._candidates_in(path, path in published) for path in (*published, *others) if path not in unchanged
        )
        while batch := list(islice(candidates, _CANDIDATES_AT_ONCE)):
            self._judge(recognizer, self._without_shared(batch))

    def _candidates_in(self, path: str, is_published: bool) -> Iterator["_Located"]:
        places, is_trusted = self._found.places, is_published and not self._is_thorough
        has_same_lists = not self._found.lists or (is_published and self._has_same_lists)
        for receipt, start, end in locate_receipts(self._folder, path):
            number = places.number_of(receipt.key)
            if is_published and number is None and (unit := receipt.unit):
                self._found.removed += not places.has_parts_of(unit)
            if number is None or not (self._reuse and places.is_pending(number)):
                continue
            if (is_trusted or all(map(self._is_there, receipt.files))) and self._reads.hold(receipt.notes):
                yield _Located(number, Candidate(receipt, places.units[number], has_same_lists), path, start, end)

    def _without_shared(self, batch: list["_Located"]) -> list["_Located"]:
        """Once the launcher has read its share, candidates that need reading are left to the workers."""
        if not self._shares:
            return batch
        own, tasks, size = [], list[list[Candidate]](), _BYTES_A_TASK
        for each in batch:
            cost = each.candidate.bytes_to_read
            cost += _BYTES_A_REQUEST if cost else 0
            self._bytes_read += cost
            if not cost or self._bytes_read <= MOST_BYTES_ALONE:
                own.append(each)
                continue
            if not tasks or (size >= _BYTES_A_TASK and not each.candidate.unit.start):  # A file is hashed whole.
                tasks.append([])
                size = 0
            tasks[-1].append(each.candidate)
            size += cost
        lines = (map(msgspec.json.encode, task) for task in tasks)
        files = storage.for_each(self._folder.root, partial(self._write, "candidates"), lines)
        self._found.undecided += (file.path for file in files)
        return own

    def _judge(self, recognizer: Recognizer, batch: list["_Located"]) -> None:
        """Takes the receipts that still stand. Those whose files have moved are written anew, with the new paths."""
        moved: dict[int, Receipt] = {}
        for each, is_valid in zip(batch, recognizer.still_valid([each.candidate for each in batch]), strict=True):
            if is_valid and self._found.places.is_pending(each.number):
                self._take(each.number, each.candidate.receipt, each.path, each.start, each.end)
                if not self._dry_run and each.candidate.has_moved:
                    moved[each.number] = each.candidate.renewed(each.candidate.receipt.key)
        if moved:
            file = self._write("renewed", map(msgspec.json.encode, moved.values()))
            for number in moved:
                self._found.places.put(number, file.path, 0, file.bytes)

    def _write(self, name: str, lines: Iterable[bytes]) -> StoredFile:
        file = self._folder.write_lines(f"{WORK}/{name}", lines)
        self._written.add(file.path)
        return file


class _Located(NamedTuple):
    number: int  # Of the unit.
    candidate: Candidate
    path: str  # The receipt's file, and its bytes there.
    start: int
    end: int


class _StepReads:
    """Tells whether what a user's steps read for an earlier unit is still as it was."""

    def __init__(self, steps: Sequence[Step], published: Iterator[Receipt]) -> None:
        """`published` is gone through only if it is needed."""
        self._steps = [step for step in steps if isinstance(step, FunctionStep)]
        self._published = published
        self._state_of, self._change_in = cache(state_of), cache(self._first_change)
        self.changes: set[str] = set()  # Why units are done again, as phrases.

    def hold(self, notes: Notes) -> bool:
        if change := self._steps and self._change_in(notes.reads):
            self.changes.add(change)
        return not change

    @cached_property
    def _written(self) -> set[Read]:
        """By any unit, since a step may write its log for only a few records."""
        return {read for receipt in self._published for read in receipt.notes.reads if read.kind == "wrote"}

    def _first_change(self, reads: tuple[Read, ...]) -> str | None:
        return next((f"{step.use} {change}" for step in self._steps for change in self._changes(step, reads)), None)

    def _changes(self, step: FunctionStep, reads: tuple[Read, ...]) -> Iterable[str]:
        own = [read for read in reads if read.step == step.key]
        for read in own:
            if step.assume_stable and read.kind in ("unknown", "variable"):
                continue
            if read.kind == "unknown":
                yield f"{read.name}, so its results may differ. If they cannot, give it assume_stable=true"
            elif read.kind in COMPARED and self._state_of(read.kind, read.name, step.folder) != read.state:
                yield f"reads {shown_name(read)}, which has changed"
        for read in sorted({read for read in own if read.kind == "named"} ^ set(step.named)):
            if (written := as_written(step.key, read.name)) not in own and written not in self._written:
                yield f"names {shown_name(read)}, which has changed"
