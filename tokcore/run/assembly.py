"""Assembles a run's manifest from the receipts of its units, and refuses one that is not fit to publish."""

import hashlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.counts import Counts, Notes
from tokcore.core.errors import InputError, TokcoreError, plural
from tokcore.core.options import json_digest
from tokcore.core.stage import Stage, Tick
from tokcore.dataset import lease, pages
from tokcore.dataset.commit import Commit, store_tokenizer
from tokcore.dataset.first_files import read_first_files, store_first_files
from tokcore.dataset.manifest import LISTS, Manifest, find_manifest, format_version_of, joined_totals, manifest_digest
from tokcore.dataset.manifest_writer import is_too_long
from tokcore.dataset.pages import Pages, size_of, write_page
from tokcore.run.blueprint import Blueprint
from tokcore.run.erasure import upstream_behind
from tokcore.run.options import RejectLimit
from tokcore.run.parts import Part, SavedPart, Section, SectionTotals, gather, hash_sum, write_index
from tokcore.run.plan import RunPlan, recognizing, save_beside_manifest, save_what_is_known, sections_of
from tokcore.run.receipts import GATHERED, LOOSE, Receipt, by_key, read_log, write_log
from tokcore.run.shrinkage import Input, excluded_in, guard_for
from tokcore.run.splits import require_likely_shares
from tokcore.run.tokenization import require_decision
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, StoredFile
from tokcore.sources.options import ReadOptions
from tokcore.sources.text_datasets import TextDataset, datasets_behind
from tokcore.steps.exclude import uses_of_lists
from tokcore.steps.function.watcher import as_written

Parts = Sequence[Part]


def stages_of_run(plan: RunPlan, commit: Commit, units: Stage, undecided: Sequence[str] = ()) -> list[Stage]:
    """All the stages of a run. `units` is the one that processes them, and its results are their receipts as JSON."""
    first = [recognizing(plan, undecided)] if undecided else []
    if not commit.is_shared:
        return commit.stages_after([*first, units._replace(finish=partial(_propose_alone, plan, commit))])
    # Each section's task reads its receipts from storage, so that they need not all pass through one worker.
    save, propose = partial(_save_section, plan, commit), partial(_propose_saved, plan, commit)
    gathering = Stage("GatherReceipts", save, propose, lambda: zip(sections_of(plan)))
    return commit.stages_after([*first, units, gathering])


def _propose_alone(plan: RunPlan, commit: Commit, fresh: Iterable[bytes]) -> None:
    """Holds the parts in memory, and saves them as pages once their shards turn out to be too many for one file."""
    folder, sections = plan.folder, sections_of(plan)
    part_of = partial(gather, folder, plan.blueprint.definition, by_key(fresh))
    parts, shards = list[Part](), 0
    while not is_too_long(shards) and (section := next(sections, None)):
        parts.append(part_of(section))
        shards += parts[-1].shard_count
    if is_too_long(shards):
        parts = [part.save(folder) for part in parts]
        parts += storage.for_each(folder.root, lambda section: part_of(section).save(folder), sections)
    commit.propose(_planned_manifest(plan, parts))


def _save_section(plan: RunPlan, commit: Commit, section: Section, tick: Tick) -> Iterator[bytes]:
    if not (saved := section.saved):
        with commit.leased():
            saved = gather(plan.folder, plan.blueprint.definition, {}, section).save(plan.folder)
    yield msgspec.json.encode((section.number, saved))


def _propose_saved(plan: RunPlan, commit: Commit, saved: Iterable[bytes]) -> None:
    by_number = dict(map(msgspec.json.Decoder(tuple[int, SavedPart]).decode, saved))
    # The ledger would add up without a section, so only this shows that one was lost.
    if len(by_number) != plan.sections:
        raise TokcoreError("Some receipts did not reach the commit, so nothing was published. Run the job again.")
    parts = [by_number[number] for number in range(plan.sections)]
    extents = {page: found for part in parts for page, found in part.extents.items()}
    commit.propose(_planned_manifest(plan, parts), extents, _cuts_among_loose_receipts(plan))


def _cuts_among_loose_receipts(plan: RunPlan) -> list[str]:
    """Their names are hashes, and so are spread evenly."""
    count = plan.new_units // (8 * pages.PAGE_ENTRIES) + 1
    return [f"{LOOSE}/{16**6 * number // count:06x}" for number in range(count)]


def _planned_manifest(plan: RunPlan, parts: Parts) -> Manifest:
    limit = RejectLimit(plan.max_rejects)
    manifest = assemble(
        plan.folder, plan.blueprint, parts, limit, plan.fingerprint, "run", plan.listed, plan.first_files
    )
    plan.shrink.require_within(manifest.counts.read, manifest.counts.written, excluded_in(manifest.counts.dropped))
    save_what_is_known(plan, (part.stamps for part in parts))
    by_input = joined_totals([path for path, _ in plan.given], chain.from_iterable(part.by_input for part in parts))
    return msgspec.structs.replace(manifest, by_input=by_input, upstream=plan.upstream or msgspec.UNSET)


def commit_unplanned(
    folder: Folder,
    blueprint: Blueprint | None,
    receipts: list[Receipt],
    limit: RejectLimit,
    max_shrink: str | None,
    overwrite: bool,
) -> None:
    """For a user's own pipeline, where the receipts are all that is known. Files are in the order of their paths."""
    if blueprint is None:
        raise InputError(f"No record reached WriteShards, so nothing was published in {folder.root}.")
    schemas = {each.schema for each in receipts if each.shards}  # Flattened inputs may have other fields.
    blueprint = msgspec.structs.replace(blueprint, schema=schemas.pop() if len(schemas) == 1 else None)
    ordered = sorted(receipts, key=lambda each: (each.unit.files[0].path, each.unit.start) if each.unit else ("", 0))
    content = hashlib.sha256("".join(shard.path for each in ordered for shard in each.shards).encode())
    with lease.hold(folder) as run:
        parent = manifest_digest(folder) if overwrite else None
        totals = SectionTotals(ordered)
        read = [TextDataset(root, each, prefix) for root, prefix, each in datasets_behind(totals.inputs) if each]
        firsts = store_first_files(folder, (file for each in read for file in each.first_files())) if read else None
        manifest = assemble(folder, blueprint, [totals], limit, content.hexdigest(), "pipeline", first_files=firsts)
        upstream = upstream_behind(read)
        manifest = msgspec.structs.replace(manifest, upstream=upstream or msgspec.UNSET)
        now = Input(manifest.inputs, manifest.recorded(ReadOptions), upstream=upstream)
        shrink = guard_for(find_manifest(folder), now, max_shrink, overwrite=True, same_blueprint=False)
        shrink.require_within(manifest.counts.read, manifest.counts.written)
        save_beside_manifest(folder, lists=b"", stamps=b"")
        for stage in Commit.begin(folder, run, parent, manifest.fingerprint).stages_for(manifest):
            stage.perform()


def assemble(
    folder: Folder,
    blueprint: Blueprint,
    parts: Parts,
    limit: RejectLimit,
    fingerprint: str,
    made_by: str,
    listed: Sequence[tuple[str, int]] = (),
    first_files: StoredFile | None = None,
) -> Manifest:
    """`parts` are in the order of the input. Raises if the result is not fit to publish."""
    counts = sum((part.counts for part in parts), Counts())
    logs = [log for part in parts for log in part.reject_logs]
    if logs and first_files:
        paths = {file.name: file.path for file in read_first_files(folder, first_files)}
        logs = [log._replace(paths=ChainMap(log.paths, paths)) for log in logs]  # type: ignore[arg-type]
    log = write_log(folder, logs) if logs else None
    _require_fit(folder, counts, log, limit)
    parses = blueprint.options.get("parse_special_tokens")
    require_decision(counts, parses)
    notes = Notes.joined(part.notes for part in parts)
    excluded = uses_of_lists(listed, notes.matches)
    tokenizer, other_files = store_tokenizer(folder, blueprint.tokenizer) if blueprint.tokenizer else (None, [])
    manifest = Manifest(
        format_version=format_version_of(blueprint.schema),
        made_by=made_by,
        fingerprint=_fingerprint_with(fingerprint, parts, notes),
        format=blueprint.options["format"],
        dtype=blueprint.options["dtype"],
        width=tokenizer.width if tokenizer else 1,
        tokenizer=tokenizer,
        schema=blueprint.schema,
        options=blueprint.options | {"parse_special_tokens": bool(parses)},
        counts=counts.as_published(),
        excluded=excluded or msgspec.UNSET,
        rejected_log=log,
        inputs=[],
        shards=[],
    )
    if first_files:
        other_files.append(first_files)
    shards = (shard for part in parts for shard in part.entries(folder, "shards"))
    other_files += shard_format(manifest.format).index_files(folder, shards)
    manifest = _with_lists(folder, manifest, parts, other_files)
    if shares := blueprint.options["split"]:
        sizes = {name: size_of(shards).records for name, shards in manifest.splits.items()}
        require_likely_shares(sizes, shares, counts.spread)
    return manifest


def _fingerprint_with(planned: str, parts: Parts, notes: Notes) -> str:
    """Its second half stands for the input's content and for what the steps read, which only the work shows."""
    known = set(notes.reads)
    reads = [read for read in notes.reads if read.state and as_written(read.step, read.name) not in known]
    return planned[:32] + json_digest((hash_sum(part.input_hash for part in parts), reads))[:32]


def _with_lists(folder: Folder, manifest: Manifest, parts: Parts, other_files: Sequence[StoredFile]) -> Manifest:
    """It takes the parts' pages if those have too many shards for one file, and otherwise their entries."""
    if is_too_long(sum(part.shard_count for part in parts if isinstance(part, SavedPart))):
        saved = [part.save(folder) for part in parts]
        index = write_index(folder, saved)
        first = Pages(other_files=write_page(folder, "other_files", other_files), sections=index)
        return manifest.with_pages(folder, Pages.joined([first, *(part.pages for part in saved)]))
    lists: dict[str, Any] = {name: [each for part in parts for each in part.entries(folder, name)] for name in LISTS}
    lists["other_files"][:0] = other_files
    receipts = folder.write_lines(GATHERED, (line for part in parts for line in part.receipt_lines(folder)))
    return msgspec.structs.replace(manifest, receipts=receipts, **lists)


def _require_fit(folder: Folder, counts: Counts, log: StoredFile | None, limit: RejectLimit) -> None:
    if log and (limit.exceeded(counts.total_rejected, counts.read) or counts.total_rejected == counts.read):
        first = next(read_log(folder, log, {}))
        if counts.total_rejected == counts.read:
            raise InputError(f"{first.describe()} No record could be read: {counts.losses()}.")
        raise InputError(
            f"{first.describe()} {counts.total_rejected:,} of {plural(counts.read, 'record')} rejected is over "
            f"--max-rejects {limit.text}; {folder.at(log.path)} lists them."
        )
    if not counts.adds_up:
        raise TokcoreError(
            f"{counts.read:,} records were read, but {counts.written:,} written and "
            f"{counts.losses() or 'none dropped'}. A step took records out of a block uncounted; use block.keep."
        )
    if not counts.read:
        raise InputError("The input holds no records, so nothing was published. Check --input.")
    if not counts.written:
        raise InputError(
            f"No record is left of {plural(counts.read, 'record')}: {counts.losses()}. Loosen the filters."
        )
