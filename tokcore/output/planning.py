"""Works out which units a run must do, and which an earlier run has done already."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

from tokcore import storage
from tokcore.errors import DatasetError
from tokcore.job import RejectLimit
from tokcore.manifest import Manifest, find_manifest
from tokcore.output import lease
from tokcore.output.committing import assemble
from tokcore.output.publishing import is_present, publish, sweep
from tokcore.output.receipts import Receipt, gathered_paths, load_receipt, loose_path, read_receipts
from tokcore.output.recipe import Recipe
from tokcore.output.rejects import read_log, stopped_by
from tokcore.shards.folder import WORK, Folder, is_signed
from tokcore.units import Unit


@dataclass(frozen=True)
class Survey:
    keys: list[str]  # Of every unit, in the order of the input.
    pending: list[Unit]
    reused: list[bytes]  # Receipts, as JSON, which takes far less memory.
    removed: int  # Published units that had a file, or a part of one, that is input no more.
    rejected: int  # In the reused units.
    leftovers: list[str]  # Drafts and plans of dead runs.


class Plan(msgspec.Struct, frozen=True):
    """All that a pipeline's graph holds of a run. The units themselves are in files beside the output."""

    run: str
    root: str
    recipe: Recipe
    max_rejects: str | int
    rejected_already: int
    fingerprint: str
    order: str  # The paths of three JSON Lines files: every unit's key, the units to do, and the reused receipts.
    pending: str
    reused: str

    @property
    def folder(self) -> Folder:
        return Folder(self.root)


def require_same_recipe(folder: Folder, published: Manifest | None, recipe: Recipe) -> None:
    if published is None:
        return
    if published.made_by != "run":
        differences = ["it was written by " + ("tokcore export" if published.made_by == "export" else "a pipeline")]
    else:
        differences = recipe.differences(published)
    if differences:
        raise DatasetError(
            f"{folder.root} holds another dataset: {'; '.join(differences)}. "
            "Give --overwrite to replace it, or another --output."
        )


def survey(folder: Folder, units: Sequence[Unit], recipe: Recipe, published: Manifest | None) -> Survey:
    """Writes nothing."""
    definition = recipe.definition
    wanted = {unit.key(definition): unit for unit in units}
    places = {(file.path, unit.start) for unit in units for file in unit.files}
    listing = storage.list_files(folder.root)
    reused: dict[str, bytes] = {}
    removed = rejected = 0

    def consider(receipt: Receipt | None) -> None:
        nonlocal rejected
        if receipt and receipt.key in wanted and receipt.key not in reused:  # noqa: SIM102
            if all(is_present(file, listing) for file in receipt.files):
                reused[receipt.key] = msgspec.json.encode(receipt)
                rejected += receipt.counts.total_rejected

    for path in gathered_paths(listing):
        is_published = published is not None and published.receipts is not None and published.receipts.path == path
        for receipt in read_receipts(folder, path):
            consider(receipt)
            if is_published and receipt.unit:
                removed += any((file.path, receipt.unit.start) not in places for file in receipt.unit.files)
    loose = [key for key in wanted if key not in reused and loose_path(key) in listing]
    for found in storage.for_each(folder.root, lambda key: load_receipt(folder, key), loose):
        consider(found)
    pending = [unit for key, unit in wanted.items() if key not in reused]
    # Receipts that were not reused go too: one that stays would pass for work of this run.
    leftovers = [path for path in listing if path.rpartition("/")[0] == WORK and is_signed(path)]
    leftovers += [loose_path(key) for key in loose if key not in reused]
    return Survey(list(wanted), pending, list(reused.values()), removed, rejected, leftovers)


def require_rejects_within(folder: Folder, found: Survey, limit: RejectLimit) -> None:
    """Fails now if the reused units alone have too many rejects."""
    if found.pending and limit.certainly_exceeded(found.rejected):
        receipts = (msgspec.json.decode(line, type=Receipt) for line in found.reused)
        unit, log = next((each.unit, each.rejects) for each in receipts if each.rejects)
        raise stopped_by(next(read_log(folder, log)), unit, found.rejected, limit)


def write_plan(folder: Folder, run: str, recipe: Recipe, found: Survey, max_rejects: str | int) -> Plan:
    sweep(folder, found.leftovers)
    # The largest first, so that no worker starts a long unit when the others are about to finish.
    pending = sorted(found.pending, key=lambda unit: -unit.size)
    return Plan(
        run=run,
        root=folder.root,
        recipe=recipe,
        max_rejects=max_rejects,
        rejected_already=found.rejected,
        fingerprint=fingerprint(found.keys),
        order=folder.write_lines(f"{WORK}/order", map(msgspec.json.encode, found.keys)).path,
        pending=folder.write_lines(f"{WORK}/pending", map(msgspec.json.encode, pending)).path,
        reused=folder.write_lines(f"{WORK}/reused", found.reused).path,
    )


def fingerprint(keys: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for key in keys:
        digest.update(key.encode())
    return digest.hexdigest()


def pending_units(plan: Plan) -> Iterator[Unit]:
    return map(msgspec.json.Decoder(Unit).decode, storage.read_lines(plan.folder.at(plan.pending)))


class _Keyed(msgspec.Struct):
    key: str


def commit(plan: Plan, fresh: Iterable[bytes] = ()) -> None:
    """Publishes the planned dataset. `fresh` are this run's receipts as JSON; any that it lacks are read from storage.

    A runner may execute this twice.
    """
    folder = plan.folder
    if not all(storage.stat(folder.at(path)) for path in (plan.order, plan.pending, plan.reused)):
        published = find_manifest(folder)
        if published and published.fingerprint == plan.fingerprint:
            return  # The first attempt got as far as sweeping the plan.
    lease.require_held(folder, plan.run)
    with lease.renewed(folder, plan.run):
        receipts = _in_order(plan, fresh)
        manifest = assemble(folder, plan.recipe, receipts, RejectLimit(plan.max_rejects), plan.fingerprint, "run")
        publish(folder, manifest, plan.run)


def _in_order(plan: Plan, fresh: Iterable[bytes]) -> Iterator[Receipt]:
    folder, key_of, decoder = plan.folder, msgspec.json.Decoder(_Keyed), msgspec.json.Decoder(Receipt)
    at_hand = {key_of.decode(line).key: line for line in storage.read_lines(folder.at(plan.reused))}
    at_hand.update((key_of.decode(line).key, line) for line in fresh)
    keys = [msgspec.json.decode(line) for line in storage.read_lines(folder.at(plan.order))]
    missing = [key for key in keys if key not in at_hand]
    fetched = storage.for_each(folder.root, lambda key: load_receipt(folder, key), missing)
    for key in keys:
        receipt = decoder.decode(at_hand.pop(key)) if key in at_hand else next(fetched)
        if receipt is None:
            raise DatasetError(f"A unit left no receipt in {folder.root}, so nothing was published. Run the job again.")
        yield receipt
