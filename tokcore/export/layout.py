"""The layout of an export: how much each piece keeps, and where each split's shards therefore begin.

Positions count tokens as they are stored, from the start of their split.
"""

from collections import Counter
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import LABEL, LENGTH, SOURCE
from tokcore.core.counts import Counts
from tokcore.core.stage import Scratch, Tick
from tokcore.export.documents import sizes_of
from tokcore.export.exchange import Exchange
from tokcore.export.packing import Packing, pack
from tokcore.export.plan import ExportPlan, Task
from tokcore.export.selection import Taken, select, selected_documents
from tokcore.export.sources import IS_CUT
from tokcore.export.standing import cannot_append
from tokcore.run.writer import FileTally, classes_of
from tokcore.shards.format import SHARD_BYTES, SHARD_RECORDS


class Measure(msgspec.Struct, frozen=True):
    counts: Counts
    size: int  # Tokens as they are stored.
    longest: int
    by_file: dict[str, tuple[int, int]]  # Records and tokens.
    by_source: dict[int, Taken]


class ShardLayout(msgspec.Struct, frozen=True):
    segments: list[int]  # Where each piece or bucket begins, and where the last one ends.
    shards: list[int]  # Likewise. A record belongs to the shard in which it begins.
    cuts_documents: bool
    writers: int

    def shards_of(self, writer: int) -> range:
        count = len(self.shards) - 1
        return range(count * writer // self.writers, count * (writer + 1) // self.writers)


MEASURES = Scratch("measure", Measure)
LAYOUTS = Scratch("layout", ShardLayout)
DOCUMENTS = Scratch("documents", pa.RecordBatch)  # The exchange in which they get their new order.
# For best-fit rows. An item is a document, or a part of one that is longer than a row.
PACKINGS = Scratch("packing", Packing)
_ITEMS = Scratch("items", dict[int, int])  # How many items a piece has of each length.
ITEMS_BEFORE = Scratch("items-before", dict[int, int])  # How many of each length the earlier pieces have.


def measure_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Counts what a piece keeps, without reading its tokens."""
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
        counts += Counts(
            written=len(documents), tokens=int(lengths.sum()), classes=classes_of(documents, plan.shape.schema)
        )
        size, longest = size + int(sizes_of(documents, plan.shape).sum()), max(longest, int(lengths.max()))
        if row and plan.options.best_fit:
            tails, tally = np.unique((lengths - 1) % row + 1, return_counts=True)
            items.update(dict(zip(tails.tolist(), tally.tolist(), strict=True)))
            items[row] += int(((lengths - 1) // row).sum())
        tick(0)
    MEASURES.save(plan, Measure(counts, size, longest, by_file.by_name, by_source), split, number)
    if plan.options.best_fit:
        _ITEMS.save(plan, dict(+items), split, number)


def plan_rows(plan: ExportPlan, _: object) -> None:
    """Tells each piece how many items of its lengths come before it, and packs them all."""
    for split in _growing(plan):
        before: Counter[int] = Counter()
        for number in range(plan.pieces[split]):
            items = _ITEMS.load(plan, split, number)
            ITEMS_BEFORE.save(plan, {length: before[length] for length in items}, split, number)
            before.update(items)
        lengths = sorted(before)
        PACKINGS.save(plan, pack(lengths, [before[each] for each in lengths], plan.options.pack or 0), split)


def lay_out(plan: ExportPlan, _: object) -> None:
    """Decides where each split's shards begin."""
    options = plan.options
    for split in _growing(plan):
        found = list(plan.load_each(MEASURES, plan.tasks(split)))
        sizes = Exchange(plan, DOCUMENTS, split).weights().tolist() if options.reorders else [m.size for m in found]
        unit = options.pack or 1
        units = -(-sum(sizes) // unit)
        count = max(1, _shard_count(plan, units, units if options.pack else sum(m.counts.written for m in found)))
        shards = [unit * (units * number // count) for number in range(count + 1)]
        if plan.appending and 0 < units // count < plan.appending.least_shard_tokens:
            cause = f"{split} would get a shard of {units // count:,} tokens, too few for a batch of its trainer"
            cure = "Append when there is more that is new, or leave out --append to export everything again."
            raise cannot_append(plan.root, cause, cure)
        shards[-1] += 1  # Takes in empty documents at the very end.
        # A long document would leave little of the shard after its own.
        cuts = options.target.even_shards and 4 * max(m.longest for m in found) > units // count
        LAYOUTS.save(
            plan, ShardLayout([0, *accumulate(sizes)], shards, cuts, min(count, plan.limits.most_pieces)), split
        )


def _shard_count(plan: ExportPlan, units: int, records: int) -> int:
    options = plan.options
    if options.target.fixed_name:
        return 1
    usual = options.target.usual_shard_tokens or SHARD_BYTES // plan.token_bytes
    count = -(-units // max(1, (options.shard_tokens or usual) // (options.pack or 1)))
    return count if options.shard_tokens or options.target.is_stream else max(count, -(-records // SHARD_RECORDS))


def writer_tasks(plan: ExportPlan) -> list[Task]:
    return [(split, number) for split in _growing(plan) for number in range(LAYOUTS.load(plan, split).writers)]


def _growing(plan: ExportPlan) -> list[str]:
    """In an append, a split may have nothing new."""
    return [split for split, count in plan.pieces.items() if count]
