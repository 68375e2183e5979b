"""Checks that the shards hold what was counted, and publishes them."""

import msgspec

from tokcore import dataset, storage
from tokcore.core.columns import SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, InputError, plural
from tokcore.dataset.commit import SharedCommit, publish
from tokcore.dataset.fixed_names import require_room
from tokcore.dataset.manifest import Manifest, find_manifest
from tokcore.export.layout import ShardLayout, measures
from tokcore.export.plan import ExportPlan
from tokcore.export.planning import with_figures
from tokcore.export.selection import Taken, drop_lists, source_figures
from tokcore.export.selectors import selectors_of
from tokcore.run.writer import FileTally
from tokcore.shards.folder import Shard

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
    return msgspec.structs.replace(outline, counts=counts, export=export, drop_lists=drop_lists(plan), shards=shards)
