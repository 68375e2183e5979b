"""A run's plan: which units it must do, and which an earlier run has done already."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from posixpath import dirname

import msgspec
from msgspec.structs import replace

from tokcore import storage
from tokcore.core.counts import Read
from tokcore.core.units import Unit
from tokcore.dataset.commit import COMMITS, delete_leftovers
from tokcore.dataset.inventory import HashedSet, Inventory
from tokcore.dataset.manifest import Manifest
from tokcore.dataset.pages import PAGES
from tokcore.encoders.spec import TokenizerRecord
from tokcore.run.options import RejectLimit
from tokcore.run.receipts import (
    LOOSE,
    Receipt,
    gathered_paths,
    load_receipt,
    locate_receipts,
    loose_path,
    read_log,
    read_receipts,
    stopped_by,
)
from tokcore.run.recipe import Recipe, refuse_replacing
from tokcore.run.sections import ReceiptPlaces, Section
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.run.splits import TRAIN
from tokcore.shards.folder import PRIVATE, WORK, Folder, StoredFile, is_foreign_file
from tokcore.steps.function.step import FunctionStep
from tokcore.steps.function.watcher import COMPARED, as_written, shown_name, state_of
from tokcore.steps.step import Step

_FILES_A_UNIT = 4  # A shard, its index and its sidecar, and a receipt.


@dataclass(frozen=True)
class Survey:
    """What the output folder already has of a run's work."""

    places: ReceiptPlaces
    pending: list[Unit]
    removed: int  # Published units that had a file, or a part of one, that is input no more.
    rejected: int  # In the reused units.
    with_rejects: Receipt | None  # One of those units.
    leftovers: list[str]  # Drafts, plans and commits of dead runs.
    foreign_files: list[str]  # Other people's files in a split's folder, which a glob would take for shards.
    files_there: int  # In the output folder.
    changed_reads: list[str]  # Why the user's steps must do units again.

    @property
    def reused(self) -> int:
        return len(self.places.units) - len(self.pending)


class RunPlan(msgspec.Struct, frozen=True):
    """All that a pipeline's graph holds of a run. The units themselves are in files beside the output."""

    root: str
    recipe: Recipe
    max_rejects: str | int
    rejected_already: int
    fingerprint: str
    order: str  # The paths of two JSON Lines files: the sections, and the units to do.
    pending: str
    shrink: ShrinkGuard
    sections: int
    new_units: int
    files_to_commit: int  # Roughly.
    skips_staging: bool
    given: Sequence[tuple[str, int]] = ()  # Each --input, with its number of files.

    @property
    def folder(self) -> Folder:
        return Folder(self.root, self.skips_staging)

    def with_tokenizer(self, tokenizer: TokenizerRecord) -> "RunPlan":
        return replace(self, recipe=replace(self.recipe, tokenizer=tokenizer))


def require_same_recipe(folder: Folder, published: Manifest | None, recipe: Recipe) -> None:
    if published is None:
        return
    if published.made_by != "run":
        differences = ["it was written by " + ("tokcore export" if published.made_by == "export" else "a pipeline")]
    else:
        differences = recipe.differences(published)
    refuse_replacing(folder, differences)


def survey(
    folder: Folder,
    units: Sequence[Unit],
    recipe: Recipe,
    published: Sequence[StoredFile],
    reuse: bool = True,
    steps: Sequence[Step] = (),
) -> Survey:
    """`published` are the manifest's files of receipts. Writes nothing."""
    places = ReceiptPlaces(units, recipe.definition)
    is_foreign = partial(is_foreign_file, {TRAIN, *(recipe.options.get("split") or ())})
    inventory = Inventory(
        storage.iter_files(folder.root),
        lambda path: (
            path.rpartition("/")[0] in (PRIVATE, PAGES, WORK, LOOSE) or path.startswith(COMMITS) or is_foreign(path)
        ),
    )
    parts_of_files = HashedSet((file.path, unit.start) for unit in units for file in unit.files)
    removed, rejected, with_rejects = 0, 0, None
    reads = _StepReads(steps, lambda: (each for file in published for each in read_receipts(folder, file.path)))

    def consider(receipt: Receipt | None, source: str = "", start: int = 0, end: int = 0) -> None:
        nonlocal rejected, with_rejects
        if not (reuse and receipt and all(map(inventory.has, receipt.files))):
            return
        number = places.number_of(receipt.key)
        if number is not None and places.is_pending(number) and reads.still_hold(receipt):
            places.put(number, source, start, end)
            rejected += receipt.counts.total_rejected
            with_rejects = with_rejects or (receipt if receipt.rejects else None)

    published_paths = {file.path for file in published}
    for path in gathered_paths(inventory.paths):
        for receipt, start, end in locate_receipts(folder, path):
            consider(receipt, path, start, end)
            if path in published_paths and (unit := receipt.unit):
                removed += any((file.path, unit.start) not in parts_of_files for file in unit.files)
    present = HashedSet(path for path in inventory.paths if path.startswith(f"{LOOSE}/"))
    loose = [each for each in places.pending() if loose_path(places.key_of(each)) in present] if present else []
    for found in storage.for_each(folder.root, partial(load_receipt, folder), map(places.key_of, loose)):
        consider(found)
    pending = [units[number] for number in places.pending()]
    leftovers = [path for path in inventory.paths if dirname(path) == WORK or path.startswith(COMMITS)]
    # Receipts that were not reused go too: one that stayed would pass for work of this run.
    leftovers += [loose_path(places.key_of(number)) for number in loose if places.is_pending(number)]
    foreign = sorted(filter(is_foreign, inventory.paths))
    changes = sorted(reads.changes) if pending else []
    return Survey(places, pending, removed, rejected, with_rejects, leftovers, foreign, inventory.count, changes)


def require_rejects_within(folder: Folder, found: Survey, limit: RejectLimit) -> None:
    """Fails now if the reused units alone have too many rejects."""
    example = found.with_rejects
    if found.pending and example and example.rejects and limit.certainly_exceeded(found.rejected):
        raise stopped_by(next(read_log(folder, example.rejects)), example.unit, found.rejected, limit)


def write_plan(
    folder: Folder,
    recipe: Recipe,
    found: Survey,
    max_rejects: str | int,
    shrink: ShrinkGuard,
    given: Sequence[tuple[str, int]] = (),
) -> RunPlan:
    delete_leftovers(folder, found.leftovers)
    # The largest first, so that no worker starts a long unit when the others are about to finish.
    pending = sorted(found.pending, key=lambda unit: -unit.size)
    return RunPlan(
        root=folder.root,
        recipe=recipe,
        max_rejects=max_rejects,
        rejected_already=found.rejected,
        fingerprint=found.places.fingerprint,
        order=folder.write_lines(f"{WORK}/order", map(msgspec.json.encode, found.places.sections())).path,
        pending=folder.write_lines(f"{WORK}/pending", map(msgspec.json.encode, pending)).path,
        shrink=shrink,
        sections=len(found.places.section_ranges),
        new_units=len(pending),
        files_to_commit=found.files_there + _FILES_A_UNIT * len(pending),
        skips_staging=folder.skips_staging,
        given=given,
    )


def pending_units(plan: RunPlan) -> Iterator[Unit]:
    return map(msgspec.json.Decoder(Unit).decode, storage.read_lines(plan.folder.at(plan.pending)))


def sections_of(plan: RunPlan) -> Iterator[Section]:
    return map(msgspec.json.Decoder(Section).decode, storage.read_lines(plan.folder.at(plan.order)))


def is_finished(plan: RunPlan, unit: Unit) -> bool:
    """Whether a pending unit has been done since the plan was made."""
    return storage.stat(plan.folder.at(loose_path(unit.key(plan.recipe.definition)))) is not None


class _StepReads:
    """Tells whether what a user's steps read for an earlier unit is still as it was."""

    def __init__(self, steps: Sequence[Step], published: Callable[[], Iterable[Receipt]]) -> None:
        self._steps = [step for step in steps if isinstance(step, FunctionStep)]
        self._published = published
        self._state_of, self._change_in = cache(state_of), cache(self._first_change)
        self.changes: set[str] = set()  # Why units are done again, as phrases.

    def still_hold(self, receipt: Receipt) -> bool:
        if change := self._steps and self._change_in(receipt.notes.reads):
            self.changes.add(change)
        return not change

    @cached_property
    def _written(self) -> set[Read]:
        """By any unit, since a step may write its log for only a few records."""
        return {read for receipt in self._published() for read in receipt.notes.reads if read.kind == "wrote"}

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
