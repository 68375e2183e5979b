"""An export from its plan to its manifest: the order of the stages, and how an interrupted one goes on."""

import inspect
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.columns import SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, InputError, TokcoreError, plural
from tokcore.core.options import json_digest
from tokcore.core.stage import Scratch, Stage, Tick, in_one_task
from tokcore.dataset import fixed_names
from tokcore.dataset.commit import Commit, store_tokenizer
from tokcore.dataset.manifest import Manifest, own_spec
from tokcore.export.appending import TOTALS, Earlier, Totals, list_taken, obstacle_to_appending
from tokcore.export.facts import keep_facts, kept_files
from tokcore.export.identity import IDENTITY, check_piece
from tokcore.export.layout import MEASURES, lay_out, measure_piece, plan_rows, scatter_piece, writer_tasks
from tokcore.export.options import ExportOptions
from tokcore.export.outline import with_figures
from tokcore.export.plan import HOME, PIECES, SIZES, ExportPlan, Limits, Piece, cut_pieces, source_shards, weight_of
from tokcore.export.selection import Taken, drop_lists, list_drops, survivors
from tokcore.export.selectors import selectors_of
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import stages_of_append
from tokcore.export.task import Task
from tokcore.export.writer import SHARDS, write_shards
from tokcore.run.splits import TRAIN
from tokcore.run.writer import FileTally
from tokcore.shards.folder import Folder, StoredFile

# A new attempt does these again: a source may have been damaged meanwhile, and the files of the other two are swept.
_NEVER_REUSED = ("CheckSources", "WriteLists", "WriteShards")

_OUTLINE = Scratch("outline", Manifest)
_FINISHED = Scratch("finished", dict[str, int])  # By stage, the size of each scratch file that was there after it.


def plan_export(
    folder: Folder,
    sources: Sequence[SourceDataset],
    options: ExportOptions,
    shape: Shape,
    wanted: Manifest,
    limits: Limits,
    kept: Mapping[str, tuple[StoredFile, ...]] | None = None,
    earlier: Earlier | None = None,
) -> tuple[ExportPlan, dict[str, list[Piece]]]:
    """`kept` has the published export's facts, by the key of their shard. `earlier` makes it an append."""
    new, old = (earlier.new_spans, earlier.spans) if earlier else (source_shards(sources, kept or {}), [])
    limits = limits.for_size(sum(weight_of(span.shard, shape) for span in new))
    found = dict.fromkeys(span.shard.split for span in (*old, *new))
    cuts = {split: cut_pieces(new, old, split, shape, limits) for split in wanted.splits | found if split in found}
    counts = {split: len(new_pieces) for split, (new_pieces, _) in cuts.items()}
    earlier_counts = {split: len(earlier_pieces) for split, (_, earlier_pieces) in cuts.items()}
    roots, code = [each.folder.root for each in sources], json_digest(_stages_code())
    key = json_digest((wanted.fingerprint, roots, limits, code, kept, bool(earlier)))[:12]
    plan = ExportPlan(
        key=key,
        root=folder.root,
        fingerprint=wanted.fingerprint,
        options=options,
        shape=shape,
        dtype=wanted.dtype,
        pieces=counts,
        limits=limits,
        sources=roots,
        skips_staging=folder.skips_staging,
        code=code,
        documents=sum(each.manifest.counts.written for each in sources),
        appending=msgspec.structs.replace(earlier.appending, pieces=earlier_counts) if earlier else None,
    )
    return plan, {split: [*mine, *theirs] for split, (mine, theirs) in cuts.items()}


def _stages_code() -> list[bytes]:
    """Working files and kept facts have no format of their own, so only the code that wrote them may read them."""
    modules = [*sorted(Path(__file__).parent.rglob("*.py")), Path(inspect.getfile(Scratch))]
    return [path.read_bytes() for path in modules]


def write_plan(
    plan: ExportPlan,
    pieces: Mapping[str, Sequence[Piece]],
    sources: Sequence[SourceDataset],
    wanted: Manifest,
    notes: Mapping[str, bytes],
) -> None:
    _OUTLINE.save(plan, _with_tokenizer(plan, wanted, sources[0]) if wanted.tokenizer else wanted)
    SIZES.save(plan, {split: list(map(len, pieces[split])) for split in plan.pieces})
    for reason, note in notes.items():
        plan.write_scratch(reason, note)
    list(storage.for_each(plan.root, lambda task: PIECES.save(plan, pieces[task[0]][task[1]], *task), plan.all_tasks()))


def _with_tokenizer(plan: ExportPlan, wanted: Manifest, source: SourceDataset) -> Manifest:
    """Stores the source's tokenizer, and the files that the format makes of it."""
    folder, theirs = plan.folder, source.manifest.own_tokenizer
    spec = own_spec(source.folder, source.manifest)
    tokenizer, files = store_tokenizer(folder, msgspec.structs.replace(theirs, spec=spec))
    others = plan.options.target.other_files(tokenizer.vocab_size)
    names = {name: fixed_names.store(folder, name, data) for name, data in others.items()}
    return msgspec.structs.replace(wanted, tokenizer=tokenizer, other_files=files, fixed_names=names)


def stages_of(plan: ExportPlan) -> list[Stage]:
    options, selectors = plan.options, selectors_of(plan.options, plan.pieces)
    check = partial(check_piece, can_grow=not obstacle_to_appending(options))
    stages = [Stage("CheckSources", check, tasks=ExportPlan.all_tasks, reads_tokens=True), *stages_of_append(plan)]
    for selector in selectors:
        for stage in selector.stages:
            if stage.do is selector.stages[0].do:  # In an append, a second stage may do the same for earlier pieces.
                stage = stage._replace(do=partial(_with_survivors, stage.do, selector.reason))
            has_work = plan.appending or stage.tasks != ExportPlan.earlier_tasks
            if has_work and all(stage.name != each.name for each in stages):  # Two selectors can share one.
                stages.append(stage)
    if options.reorders:
        stages.append(Stage("Measure", measure_piece, plan_rows if options.best_fit else None))
        stages.append(Stage("Scatter", scatter_piece, lay_out, reads_tokens=True))
    else:
        stages.append(Stage("Measure", measure_piece, lay_out))
    stages.append(Stage("WriteLists", write_lists, tasks=ExportPlan.all_tasks))
    return [*stages, Stage("WriteShards", write_shards, tasks=writer_tasks, reads_tokens=True)]


def _with_survivors(do: Callable[..., Any], reason: str, task: Task) -> Any:
    return do(task, survivors(task, reason))


def write_lists(task: Task) -> None:
    """What the export says of each of the sources' shards: its drops, and the facts that are worth keeping."""
    if selectors := selectors_of(task.options, task.plan.pieces):
        list_drops(task)
    keep_facts(task, {IDENTITY.name, *(name for each in selectors for name in each.facts)})


def ready_to_run(plan: ExportPlan, stages: Sequence[Stage], commit: Commit) -> list[Stage]:
    """Gives these stages their plan, and adds the commit."""
    ready = [each._replace(do=partial(_do, each), finish=partial(_finish, each)).given(plan) for each in stages]
    *earlier, last = [in_one_task("Export", ready)] if plan.is_small else ready
    # WriteShards comes last, and has no finish of its own.
    return commit.stages_after([*earlier, last._replace(finish=lambda _: commit.propose(_assemble(plan)))])


# A cluster may repeat a task or a finish at any time, even after a later stage has freed the files that it reads. So
# neither is done again once its stage is known to have finished.


def _do(stage: Stage, plan: ExportPlan, split: str, number: int, tick: Tick) -> list[Any]:
    """An export's tasks count tokens, and progress is shown in bytes."""
    try:
        if not _is_finished(stage, plan):
            return list(stage.do(Task(plan, split, number, lambda tokens: tick(tokens * plan.token_bytes))) or ())
    except (FileNotFoundError, TokcoreError):
        if not _is_finished(stage, plan):
            raise
    return []


def _is_finished(stage: Stage, plan: ExportPlan) -> bool:
    return stage.name not in _NEVER_REUSED and bool(storage.stat(plan.location(_FINISHED.name_of(stage.name))))


def _finish(stage: Stage, plan: ExportPlan, results: Iterable[Any]) -> None:
    if _is_finished(stage, plan):
        return
    if stage.finish:
        stage.finish(plan, results)
    if stage.name not in _NEVER_REUSED:
        sizes = {name: file.size for name, file in storage.iter_files(plan.folder.at(HOME)) if plan.key in name}
        freed = {name for name in sizes if name.startswith(tuple(f"{each.name}-" for each in stage.frees))}
        _FINISHED.save(plan, {name: size for name, size in sizes.items() if name not in freed}, stage.name)
        storage.remove_all(plan.folder.at(HOME), freed)


class Progress(NamedTuple):
    """The stages that an earlier attempt finished, and the files that they left."""

    stages: list[str]
    files: set[str]


def progress_of(plan: ExportPlan, contents: Mapping[str, storage.Stat]) -> Progress:
    """Up to the last finished stage whose files are all still there. What a stage writes follows from the plan."""
    names = [stage.name for stage in stages_of(plan) if stage.name not in _NEVER_REUSED]
    for count in range(len(names), 0, -1):
        if (note := plan.path(_FINISHED.name_of(names[count - 1]))) in contents:
            sizes = {posixpath.join(HOME, name): size for name, size in _FINISHED.load(plan, names[count - 1]).items()}
            if all(path in contents and contents[path].size == size for path, size in sizes.items()):
                return Progress(names[:count], {*sizes, note})
    return Progress([], set())


def _assemble(plan: ExportPlan) -> Manifest:
    """Checks that the shards hold what was counted, and gives their manifest."""
    outline, options = _OUTLINE.load(plan), plan.options
    earlier = TOTALS.load(plan) if plan.appending else Totals()
    counts, by_file, taken = Counts(), FileTally(), [Taken()] * len(plan.sources)
    by_file.merge(earlier.by_file.items())
    taken[: len(earlier.by_source)] = earlier.by_source
    for measure in plan.load_each(MEASURES, plan.tasks()):
        counts += measure.counts
        for source, more in measure.by_source.items():
            taken[source] += more
        by_file.merge(measure.by_file.items())
    shards = [shard for each in plan.load_each(SHARDS, writer_tasks(plan)) for shard in each]
    if not counts.written and not earlier.shards:
        raise InputError(f"No document is left of {plural(counts.read, 'document')}: {counts.losses()}.")
    if TRAIN in plan.pieces and all(each.split != TRAIN for each in (*earlier.shards, *shards)):
        raise InputError(f"Only held-out documents are left, and none in train: {counts.losses()}. Drop fewer.")
    plan.shrink.require_within(sum(each.documents for each in taken), counts.written)
    rows, tokens = sum(each.records for each in shards), sum(each.tokens for each in shards)
    if tokens != counts.tokens or (rows != counts.written and not options.joins):
        raise DatasetError(
            f"The export counted {counts.tokens:,} tokens in {counts.written:,} documents but wrote {tokens:,} in "
            f"{rows:,} rows, so nothing was published. Check the sources with tokcore verify."
        )
    if not options.no_pad and (size := options.pack or plan.shape.padded_to):
        counts += Counts(padding=rows * size - tokens)
    counts = sum((Counts(trained=each.trained) for each in shards), earlier.counts + counts)
    shards = [*earlier.shards, *shards]
    outline = with_figures(outline, by_file.of if SOURCE in plan.shape.columns else lambda _: ())
    if name_of := options.target.fixed_name:
        names = outline.fixed_names | {name_of(shard.split): shard.files[0] for shard in shards}
        outline = msgspec.structs.replace(outline, fixed_names=names)
    index = options.target.index_files(plan.folder, shards)
    files = [*outline.other_files, *index, list_taken(plan), *kept_files(plan)]
    export = _with_findings(plan, {"rows": sum(each.records for each in shards), **(outline.export or {})}, taken)
    return msgspec.structs.replace(
        outline, counts=counts, export=export, other_files=files, drop_lists=drop_lists(plan), shards=shards
    )


def _with_findings(plan: ExportPlan, export: dict[str, Any], taken: Sequence[Taken]) -> dict[str, Any]:
    """The manifest's `export`, with what each source gave and what the selectors found."""
    tokens = sum(each.tokens for each in taken)
    sources = [source | each.figures(tokens) for source, each in zip(export["sources"], taken, strict=True)]
    for selector in selectors_of(plan.options, plan.pieces):
        found = selector.findings(plan) if selector.findings else {}
        for source, more in zip(sources, found.get("sources", ()), strict=False):
            source |= more
        export |= found
    return export | {"sources": sources}
