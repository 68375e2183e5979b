"""A run's plan: the units that it must do, and where the receipts of the others are."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from tokcore import storage
from tokcore.core.stage import Stage, Tick
from tokcore.core.units import Unit
from tokcore.dataset.commit import delete_leftovers
from tokcore.dataset.id_lists import CHECKED_OUT_FROM, EXCLUSIONS, decode_lists, encode_lists
from tokcore.dataset.manifest import Manifest, Upstream
from tokcore.encoders.spec import TokenizerRecord
from tokcore.run.blueprint import Blueprint, refuse_replacing
from tokcore.run.options import RejectLimit
from tokcore.run.parts import Section
from tokcore.run.receipts import loose_path, read_log, save_receipt, stopped_by
from tokcore.run.recognition import STAMPS, Candidate, Recognizer, joined_stamps
from tokcore.run.reuse import Survey, Wanted
from tokcore.run.shrinkage import ShrinkGuard
from tokcore.shards.folder import WORK, Folder, StoredFile, own_path

_FILES_A_UNIT = 4  # A shard, its index and its sidecar, and a receipt.


class RunPlan(msgspec.Struct, frozen=True):
    """All that a pipeline's graph holds of a run. The units themselves are in files beside the output."""

    root: str
    blueprint: Blueprint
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
    listed: Sequence[tuple[str, int]] = ()  # For each `exclude` step: its field, and how many ids its list has.
    lists: str | None = None  # The paths of what will become `EXCLUSIONS`, and of the stamps that are known.
    stamps: str | None = None
    first_files: StoredFile | None = None  # If some of the inputs are datasets of text.
    upstream: list[Upstream] = []

    @property
    def folder(self) -> Folder:
        return Folder(self.root, self.skips_staging)

    def with_tokenizer(self, tokenizer: TokenizerRecord) -> "RunPlan":
        return replace(self, blueprint=replace(self.blueprint, tokenizer=tokenizer))


def require_same_blueprint(folder: Folder, published: Manifest | None, blueprint: Blueprint) -> None:
    if published is None:
        return
    if published.made_by != "run":
        differences = ["it was written by " + ("tokcore export" if published.made_by == "export" else "a pipeline")]
    else:
        differences = blueprint.differences(published)
    refuse_replacing(folder, differences)


def require_rejects_within(folder: Folder, found: Survey, limit: RejectLimit) -> None:
    """Fails now if the reused units alone have too many rejects."""
    example = found.with_rejects
    if found.pending and example and example.rejects and limit.certainly_exceeded(found.rejected):
        raise stopped_by(next(read_log(folder, example.rejects, example.paths)), example.unit, found.rejected, limit)


def write_plan(folder: Folder, wanted: Wanted, found: Survey, max_rejects: str | int, shrink: ShrinkGuard) -> RunPlan:
    def written(name: str, data: bytes) -> str | None:
        path = own_path(f"{WORK}/{name}", found.places.fingerprint) + ".tmp"
        return folder.write(path, data).path if data else None

    delete_leftovers(folder, found.leftovers)
    # The largest first, so that no worker starts a long unit when the others are about to finish.
    pending = sorted(found.pending, key=lambda unit: -unit.size)
    return RunPlan(
        root=folder.root,
        blueprint=wanted.blueprint,
        max_rejects=max_rejects,
        rejected_already=found.rejected,
        fingerprint=found.places.fingerprint,
        order=folder.write_lines(f"{WORK}/order", map(msgspec.json.encode, found.places.sections())).path,
        pending=folder.write_lines(f"{WORK}/pending", map(msgspec.json.encode, pending)).path,
        shrink=shrink,
        sections=len(found.places.outlines),
        new_units=len(pending),
        files_to_commit=found.files_there + _FILES_A_UNIT * len(pending),
        skips_staging=folder.skips_staging,
        given=wanted.given,
        listed=[(each.field, each.listed) for each in found.lists],
        lists=written("exclusions", encode_lists(found.lists)),
        stamps=written("stamps", found.stamps),
    )


def pending_units(plan: RunPlan) -> Iterator[Unit]:
    return map(msgspec.json.Decoder(Unit).decode, storage.read_lines(plan.folder.at(plan.pending)))


def sections_of(plan: RunPlan) -> Iterator[Section]:
    return map(msgspec.json.Decoder(Section).decode, storage.read_lines(plan.folder.at(plan.order)))


def is_finished(plan: RunPlan, unit: Unit) -> bool:
    """Whether a pending unit has been done since the plan was made."""
    return storage.stat(plan.folder.at(loose_path(unit.key(plan.blueprint.with_lists)))) is not None


def recognizing(plan: RunPlan, undecided: Sequence[str]) -> Stage:
    """The stage before the units in which a cluster's workers finish those that need not be done again."""
    return Stage("Recognize", _recognize, tasks=lambda _: zip(undecided)).given(plan)


def _recognize(plan: RunPlan, path: str, tick: Tick) -> None:
    folder = plan.folder
    candidates = msgspec.json.Decoder(Candidate).decode_lines(storage.read_bytes(folder.at(path)))
    tick(0)
    verdicts = Recognizer(folder, decode_lists(_read(plan, plan.lists))).still_valid(candidates)
    valid = (each for each, is_valid in zip(candidates, verdicts, strict=True) if is_valid)
    receipts = (each.renewed(each.unit.key(plan.blueprint.with_lists)) for each in valid)
    list(storage.for_each(plan.root, lambda receipt: save_receipt(folder, receipt), receipts))


def _read(plan: RunPlan, path: str | None) -> bytes:
    return storage.read_bytes(plan.folder.at(path)) if path else b""


def save_what_is_known(plan: RunPlan, fresh_stamps: Iterable[bytes]) -> None:
    """For a run that is fit to publish. A list counts from here on, so that no crash can leave its records unknown."""
    save_beside_manifest(plan.folder, _read(plan, plan.lists), joined_stamps([*fresh_stamps, _read(plan, plan.stamps)]))


def save_beside_manifest(folder: Folder, lists: bytes, stamps: bytes) -> None:
    """Writes or removes the files that belong to no version. A checkout that a job writes to forgets its origin."""
    for path, data in {EXCLUSIONS: lists, STAMPS: stamps, CHECKED_OUT_FROM: b""}.items():
        if data != folder.read_if_there(path):
            if data:
                folder.write(path, data)
            else:
                storage.remove(folder.at(path))
