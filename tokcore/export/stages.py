"""The order of an export's stages. The commit follows the last."""

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from tokcore import dataset, storage
from tokcore.core.columns import SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, InputError, plural
from tokcore.dataset.commit import SharedCommit, publish
from tokcore.dataset.fixed_names import FolderContents, require_room
from tokcore.dataset.manifest import Manifest, find_manifest
from tokcore.export.layout import ShardLayout, lay_out, measure_piece, measures, plan_rows, writer_tasks
from tokcore.export.outline import with_figures
from tokcore.export.plan import HOME, ExportPlan
from tokcore.export.selection import Taken, drop_lists, list_drops, save_survivors, source_figures
from tokcore.export.selectors import selectors_of
from tokcore.export.selectors.selector import Selector
from tokcore.export.shuffle import scatter_piece
from tokcore.export.sources import unreadable
from tokcore.export.stage import Stage, Tick
from tokcore.export.writer import write_shards
from tokcore.run.writer import FileTally
from tokcore.shards.folder import Folder, Shard

# Checks the sources' shards against their hashes. Damage that got into an export would verify as whole there.


def check_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """A shard is checked by the piece that has its first record."""
    for span in plan.piece(split, number).spans:
        if span.start == 0:
            for file in span.shard.files:
                try:
                    fault = Folder(span.root).fault_of(file)
                except FileNotFoundError:  # It went while it was read.
                    fault = "it is missing"
                if fault:
                    raise unreadable(
                        span.root,
                        span.shard,
                        f"{span.root}/{file.path} is damaged: {fault}. Nothing was exported. "
                        "Delete that file and run the job that made it again, which rebuilds it.",
                    )
            tick(span.shard.tokens)


def stages_of(plan: ExportPlan) -> list[Stage]:
    options, selectors = plan.options, selectors_of(plan.options, plan.pieces)
    # A source may be damaged between two attempts. The last two stages leave files that a new attempt sweeps.
    stages = [Stage("CheckSources", check_piece, reads_tokens=True, lasts=False)]
    stages += dict.fromkeys(stage for each in selectors for stage in _stages_of(each))  # Two selectors can share one.
    if options.reorders:
        stages.append(Stage("Measure", measure_piece, plan_rows if options.best_fit else None))
        stages.append(Stage("Scatter", scatter_piece, lay_out, reads_tokens=True))
    else:
        stages.append(Stage("Measure", measure_piece, lay_out))
    if selectors:
        stages.append(Stage("ListDrops", list_drops, lasts=False))
    return [*stages, Stage("WriteShards", write_shards, tasks=writer_tasks, reads_tokens=True, lasts=False)]


def _stages_of(selector: Selector) -> Sequence[Stage]:
    if not selector.sees_survivors:
        return selector.stages
    first, *others = selector.stages
    return [first._replace(do=partial(_after_earlier_selectors, selector.reason, first)), *others]


def _after_earlier_selectors(reason: str, stage: Stage, plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    save_survivors(plan, reason, split, number)
    stage.do(plan, split, number, tick)


# Lets an export go on after the stages that an earlier attempt finished. What a stage writes follows from the plan.


class Progress(NamedTuple):
    stages: list[str]
    files: list[str]  # That they left.


def note_finished(plan: ExportPlan, stage: Stage) -> None:
    if stage.lasts:
        found = storage.list_files(plan.folder.at(HOME))
        plan.save({name: file.size for name, file in found.items() if plan.key in name}, f"finished-{stage.name}")


def progress_of(plan: ExportPlan, contents: FolderContents) -> Progress:
    """Up to the last finished stage whose files are all still there."""
    names = [stage.name for stage in stages_of(plan) if stage.lasts]
    for count in range(len(names), 0, -1):
        if (note := plan.path(kind := f"finished-{names[count - 1]}")) in contents:
            sizes = {posixpath.join(HOME, name): size for name, size in plan.load(dict[str, int], kind).items()}
            if all(path in contents and contents[path].size == size for path, size in sizes.items()):
                return Progress(names[:count], [*sizes, note])
    return Progress([], [])


# Checks that the shards hold what was counted, and publishes them.

_FILES_A_PIECE = 16


def commit(plan: ExportPlan) -> None:
    """A runner may execute this twice. If a cluster's workers have shared the commit, it only cleans up after them."""
    folder, shared = plan.folder, shared_commit_of(plan)
    if shared.finish():
        return
    with shared.leased():
        published = find_manifest(folder)
        try:
            manifest = _assemble(plan)
        except FileNotFoundError:
            if not (published and published.fingerprint == plan.fingerprint):
                raise _vanished(plan) from None
            manifest = published  # An earlier attempt died while it swept.
        if plan.options.target.fixed_name:
            require_room(folder, manifest, published, storage.list_files(folder.root))
        publish(folder, manifest, plan.run)


def shared_commit_of(plan: ExportPlan) -> SharedCommit:
    return SharedCommit(plan.root, plan.run, plan.fingerprint, plan.path("outline"))


def is_worth_sharing(plan: ExportPlan) -> bool:
    """Its shards are not counted yet, but they and the working files grow with the pieces."""
    return not plan.options.target.fixed_name and _FILES_A_PIECE * len(plan.tasks()) >= dataset.commit.WORTH_SHARING


def prepare_commit(plan: ExportPlan) -> None:
    """The first stage of a shared commit, on one worker."""
    shared = shared_commit_of(plan)
    if not shared.is_published():
        with shared.forgiving_late(), shared.leased():
            try:
                manifest = _assemble(plan)
            except FileNotFoundError:
                raise _vanished(plan) from None
            shared.prepare(manifest)


def _vanished(plan: ExportPlan) -> DatasetError:
    return DatasetError(f"Working files vanished from {plan.root} before the commit. Export again.")


def _assemble(plan: ExportPlan) -> Manifest:
    outline, options = plan.load(Manifest, "outline"), plan.options
    counts, shards, by_file = Counts(), [], FileTally()
    taken = [Taken()] * len(plan.sources)
    for split in plan.pieces:
        for measure in measures(plan, split):
            counts += measure.counts
            for source, more in measure.by_source.items():
                taken[source] += more
            by_file.merge(measure.by_file.items())
        writers = plan.load(ShardLayout, "layout", split).writers
        shards += [shard for each in plan.load_each(list[Shard], "shards", split, writers) for shard in each]
    if not counts.written:
        raise InputError(f"No document is left of {plural(counts.read, 'document')}: {counts.losses()}.")
    plan.shrink.require_within(sum(each.documents for each in taken), counts.written)
    rows, tokens = sum(each.records for each in shards), sum(each.tokens for each in shards)
    if tokens != counts.tokens or (rows != counts.written and not options.joins):
        raise DatasetError(
            f"The export counted {counts.tokens:,} tokens in {counts.written:,} documents but wrote {tokens:,} in "
            f"{rows:,} rows, so nothing was published. Check the sources with tokcore verify."
        )
    if not options.no_pad and (size := options.pack or plan.shape.padded_to):
        counts += Counts(padding=rows * size - tokens)
    counts = sum((Counts(trained=each.trained) for each in shards), counts)
    outline = with_figures(outline, by_file.of if SOURCE in plan.shape.columns else lambda _: ())
    export = {"rows": rows, **(outline.export or {})}
    export["sources"] = [each | more for each, more in zip(export["sources"], source_figures(taken), strict=True)]
    for selector in selectors_of(options, plan.pieces):
        export |= selector.findings(plan) if selector.findings else {}
    index = options.target.index_files(plan.folder, shards)
    outline = msgspec.structs.replace(outline, other_files=[*outline.other_files, *index])
    return msgspec.structs.replace(outline, counts=counts, export=export, drop_lists=drop_lists(plan), shards=shards)
