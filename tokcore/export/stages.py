"""The order of an export's stages. The commit follows the last."""

from collections.abc import Sequence
from functools import partial

from tokcore.export.checking import check_piece
from tokcore.export.dropping import list_drops
from tokcore.export.layout import lay_out, writer_tasks
from tokcore.export.measuring import measure_piece, plan_rows
from tokcore.export.ordering import scatter_piece
from tokcore.export.plan import ExportPlan
from tokcore.export.selection import save_survivors
from tokcore.export.selectors import selectors_of
from tokcore.export.selectors.selector import Selector
from tokcore.export.stage import Stage, Tick
from tokcore.export.writing import write_shards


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
