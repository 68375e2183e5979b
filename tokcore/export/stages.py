"""The order of an export's stages. The commit follows the last."""

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tokcore import storage
from tokcore.dataset.fixed_names import FolderContents
from tokcore.export.layout import lay_out, measure_piece, plan_rows, writer_tasks
from tokcore.export.plan import HOME, ExportPlan
from tokcore.export.selection import list_drops, save_survivors
from tokcore.export.selectors import selectors_of
from tokcore.export.selectors.selector import Selector
from tokcore.export.shuffle import scatter_piece
from tokcore.export.sources import unreadable
from tokcore.export.stage import Stage, Tick
from tokcore.export.writer import write_shards
from tokcore.shards.folder import Folder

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
