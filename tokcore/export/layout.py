"""The layout of an export: how much each piece keeps, in what order it is written, and where the shards begin.

For a new order, each document gets a key, goes to the bucket of that key, and is sorted there. Positions count tokens
as they are stored, from the start of their split.
"""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LABEL, LENGTH, SOURCE
from tokcore.core.counts import Counts
from tokcore.core.ragged import edges_of_equals, offsets_of, places_in_rows
from tokcore.core.stage import Scratch
from tokcore.export.documents import NUMBER, batch_edges, cut, sizes_of, tokens_in, with_column
from tokcore.export.exchange import KEY, Exchange, by_key
from tokcore.export.keys import keys_in_order, permuted, random_keys, salt_of
from tokcore.export.packing import Packing, RowLookup, pack
from tokcore.export.plan import ExportPlan, TaskKey
from tokcore.export.selection import Taken, select, selected_documents
from tokcore.export.selectors.mixing import EpochOrder
from tokcore.export.sources import IS_CUT
from tokcore.export.standing import cannot_append
from tokcore.export.task import Task
from tokcore.run.splits import TRAIN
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
_DOCUMENTS = Scratch("documents", pa.RecordBatch)  # The exchange in which they get their new order.
_SENT = Scratch("sent", np.ndarray)  # The tokens that a piece sent to each bucket there.
# For best-fit rows. An item is a document, or a part of one that is longer than a row.
_PACKINGS = Scratch("packing", Packing)
_ITEMS = Scratch("items", dict[int, int])  # How many items a piece has of each length.
_ITEMS_BEFORE = Scratch("items-before", dict[int, int])  # How many of each length the earlier pieces have.

_Keyed = Iterator[tuple[pa.RecordBatch, np.ndarray]]  # Documents with keys, and the tokens each adds to the output.


def measure_piece(task: Task) -> None:
    """Counts what a piece keeps, without reading its tokens."""
    shape, row = task.shape, task.options.pack if task.options.best_fit else None
    counts, by_source = select(task)
    size = longest = 0
    items, by_file = Counter[int](), FileTally()
    wanted = {LABEL: shape.has_label, SOURCE: SOURCE in shape.columns, IS_CUT: shape.cuts_examples}
    for documents in selected_documents(task, [name for name in wanted if wanted[name]]):
        if wanted[IS_CUT]:
            counts += Counts(truncated=documents[IS_CUT].true_count)
        if wanted[SOURCE]:
            by_file.add(documents)
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        counts += Counts(written=len(documents), tokens=int(lengths.sum()), classes=classes_of(documents, shape.schema))
        size, longest = size + int(sizes_of(documents, shape).sum()), max(longest, int(lengths.max()))
        if row:
            tails, tally = np.unique((lengths - 1) % row + 1, return_counts=True)
            items.update(dict(zip(tails.tolist(), tally.tolist(), strict=True)))
            items[row] += int(((lengths - 1) // row).sum())
        task.tick(0)
    task.save(MEASURES, Measure(counts, size, longest, by_file.by_name, by_source))
    if row:
        task.save(_ITEMS, dict(+items))


def plan_rows(plan: ExportPlan, _: object) -> None:
    """Tells each piece how many items of its lengths come before it, and packs them all."""
    for split in _growing(plan):
        before: Counter[int] = Counter()
        for number in range(plan.pieces[split]):
            items = _ITEMS.load(plan, split, number)
            _ITEMS_BEFORE.save(plan, {length: before[length] for length in items}, split, number)
            before.update(items)
        lengths = sorted(before)
        _PACKINGS.save(plan, pack(lengths, [before[each] for each in lengths], plan.options.pack or 0), split)


def scatter_piece(task: Task) -> None:
    exchange = Exchange(task, _DOCUMENTS, within_split=True)
    sent, with_keys = np.zeros(exchange.count, np.int64), _in_best_fit_rows if task.options.best_fit else _reordered

    def counted() -> Iterator[pa.RecordBatch]:
        for documents, sizes in with_keys(task, selected_documents(task, [IDS, *task.shape.columns])):
            np.add.at(sent, by_key(exchange.count, documents), sizes)
            yield documents
            task.tick(tokens_in(documents))

    exchange.send_by_key(counted())
    task.save(_SENT, sent)


def _reordered(task: Task, batches: Iterator[pa.RecordBatch]) -> _Keyed:
    seed, epochs = task.options.shuffle, EpochOrder(task) if task.options.repeats and task.split == TRAIN else None
    for documents in batches:
        numbers = documents[NUMBER].to_numpy()
        if seed is None:
            keys = epochs.in_order(numbers) if epochs else keys_in_order(numbers, sum(task.plan.sizes[task.split]))
        else:
            keys = random_keys(numbers, salt_of(seed, task.split))
            keys = epochs.shuffled(numbers, keys) if epochs else keys
        yield documents.append_column(KEY, pa.array(keys)), sizes_of(documents, task.shape)


def _in_best_fit_rows(task: Task, batches: Iterator[pa.RecordBatch]) -> _Keyed:
    """The items of a row share a key, and their numbers give their order in it."""
    size, seed = task.options.pack or 0, task.options.shuffle
    packing = _PACKINGS.load(task.plan, task.split)
    lookup, before = RowLookup(packing), task.load(_ITEMS_BEFORE)
    taken = np.array([before.get(length, 0) for length in packing.lengths], np.int64)
    for documents in batches:
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        cuts = (lengths - 1) // size
        points = np.repeat(offsets_of(lengths)[:-1], cuts) + (places_in_rows(cuts) + 1) * size
        items = cut(documents, points, task.shape)
        kinds = np.searchsorted(lookup.lengths, items[LENGTH].to_numpy())
        tally, ranks = np.bincount(kinds, minlength=len(taken)), taken[kinds]
        ranks[np.argsort(kinds, kind="stable")] += places_in_rows(tally)
        taken += tally
        if seed is not None:  # Or neighbours in the source would share rows.
            ranks = permuted(ranks, lookup.counts[kinds], kinds, salt_of(seed, task.split, "items"))
        slots, rows, opens = lookup.place(kinds, ranks)
        keys = keys_in_order(rows, packing.rows) if seed is None else random_keys(rows, salt_of(seed, task.split))
        yield with_column(items, NUMBER, pa.array(slots)).append_column(KEY, pa.array(keys)), opens * size


def sorted_bucket(task: Task) -> Iterator[pa.RecordBatch]:
    """In batches that never part documents with the same key."""
    for documents in Exchange(task, _DOCUMENTS, within_split=True).whole_key_ranges():
        keys = documents[KEY].to_numpy()
        order = np.lexsort((documents[NUMBER].to_numpy(), keys))
        edges = edges_of_equals(keys[order])
        sizes = np.add.reduceat(sizes_of(documents, task.shape)[order], edges[:-1])
        for start, stop in batch_edges(sizes, task.shape):
            yield documents.take(order[edges[start] : edges[stop]])


def lay_out(plan: ExportPlan, _: object) -> None:
    """Decides where each split's shards begin."""
    options = plan.options
    for split in _growing(plan):
        found = list(plan.load_each(MEASURES, plan.tasks(split)))
        sizes = [each.size for each in found]
        if options.reorders:
            sizes = reduce(np.add, plan.load_each(_SENT, plan.tasks(split))).tolist()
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
        writers = min(count, plan.limits.most_pieces)
        LAYOUTS.save(plan, ShardLayout([0, *accumulate(sizes)], shards, cuts, writers), split)


def _shard_count(plan: ExportPlan, units: int, records: int) -> int:
    options = plan.options
    if options.target.fixed_name:
        return 1
    usual = options.target.usual_shard_tokens or SHARD_BYTES // plan.token_bytes
    count = -(-units // max(1, (options.shard_tokens or usual) // (options.pack or 1)))
    return count if options.shard_tokens or options.target.is_stream else max(count, -(-records // SHARD_RECORDS))


def writer_tasks(plan: ExportPlan) -> list[TaskKey]:
    return [(split, number) for split in _growing(plan) for number in range(LAYOUTS.load(plan, split).writers)]


def _growing(plan: ExportPlan) -> list[str]:
    """In an append, a split may have nothing new."""
    return [split for split, count in plan.pieces.items() if count]
