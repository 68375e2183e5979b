"""Counts what each piece keeps, without reading its tokens, and plans best-fit rows from that."""

from collections import Counter

import msgspec
import numpy as np

from tokcore.core.columns import LABEL, LENGTH, SOURCE
from tokcore.core.counts import Counts
from tokcore.export.best_fit import pack
from tokcore.export.by_source import Taken
from tokcore.export.documents import sizes_of
from tokcore.export.fitting import IS_CUT
from tokcore.export.plan import ExportPlan
from tokcore.export.selection import select, selected_documents
from tokcore.export.stage import Tick
from tokcore.run.by_input import FileTally
from tokcore.run.writing import classes_of


class Measure(msgspec.Struct, frozen=True):
    counts: Counts
    size: int  # Tokens as they are stored.
    longest: int
    by_file: dict[str, tuple[int, int]]  # Records and tokens.
    by_source: dict[int, Taken]


def measure_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    row = plan.options.pack
    (counts, by_source), size, longest = select(plan, split, number), 0, 0
    items: Counter[int] = Counter()
    by_file, has_sources = FileTally(), SOURCE in plan.shape.columns
    wanted = {LABEL: plan.shape.has_label, SOURCE: has_sources, IS_CUT: plan.shape.cuts_examples}
    for documents in selected_documents(plan, split, number, [name for name in wanted if wanted[name]]):
        if wanted[IS_CUT]:
            counts += Counts(truncated=documents[IS_CUT].true_count)
        if has_sources:
            by_file.add(documents)
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        counts += Counts(written=len(documents), tokens=int(lengths.sum()), classes=classes_of(documents))
        size, longest = size + int(sizes_of(documents, plan.shape).sum()), max(longest, int(lengths.max()))
        if row and plan.options.best_fit:
            tails, tally = np.unique((lengths - 1) % row + 1, return_counts=True)
            items.update(dict(zip(tails.tolist(), tally.tolist(), strict=True)))
            items[row] += int(((lengths - 1) // row).sum())
        tick(0)
    plan.save(Measure(counts, size, longest, by_file.by_name, by_source), "measure", split, number)
    if plan.options.best_fit:
        plan.save(dict(+items), "items", split, number)


def measures(plan: ExportPlan, split: str) -> list[Measure]:
    return list(plan.load_each(Measure, "measure", split, plan.pieces[split]))


def plan_rows(plan: ExportPlan) -> None:
    """Tells each piece how many items of its lengths come before it, and packs them all."""
    for split, count in plan.pieces.items():
        before: Counter[int] = Counter()
        for number in range(count):
            items = plan.load(dict[int, int], "items", split, number)
            plan.save({length: before[length] for length in items}, "ranks", split, number)
            before.update(items)
        lengths = sorted(before)
        plan.save(pack(lengths, [before[each] for each in lengths], plan.options.pack or 0), "packing", split)
