"""Puts documents in a new order: each gets a key, goes to the bucket of that key, and is sorted there."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, LENGTH
from tokcore.core.ragged import edges_of_equals, offsets_of, places_in_rows
from tokcore.core.stage import Tick
from tokcore.export.documents import NUMBER, batch_edges, cut, sizes_of, tokens_in, with_column
from tokcore.export.epochs import EpochOrder, Passes, permuted, random_keys, salt_of
from tokcore.export.exchange import KEY, Exchange, by_key
from tokcore.export.layout import DOCUMENTS, ITEMS_BEFORE, PACKINGS
from tokcore.export.packing import RowLookup
from tokcore.export.plan import ExportPlan
from tokcore.export.selection import selected_documents
from tokcore.export.selectors import selectors_of
from tokcore.run.splits import TRAIN

Weighed = Iterator[tuple[pa.RecordBatch, np.ndarray]]  # Keyed documents, and the tokens that each adds to the output.


def scatter_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    exchange = Exchange(plan, DOCUMENTS, split)
    place, weights = partial(by_key, exchange.count), np.zeros(exchange.count, np.int64)
    documents = selected_documents(plan, split, number, [IDS, *plan.shape.columns])
    keyed = (
        _in_best_fit_rows(plan, split, number, documents)
        if plan.options.best_fit
        else _reordered(plan, split, number, documents)
    )

    def weighed() -> Iterator[pa.RecordBatch]:
        for batch, sizes in keyed:
            np.add.at(weights, place(batch), sizes)
            yield batch
            tick(tokens_in(batch))

    exchange.write(number, weighed(), place, weights)


def _reordered(plan: ExportPlan, split: str, number: int, batches: Iterator[pa.RecordBatch]) -> Weighed:
    seed, epochs = plan.options.shuffle, _epoch_order(plan, split, number) if plan.options.repeats else None
    for documents in batches:
        numbers = documents[NUMBER].to_numpy()
        keys = random_keys(numbers, salt_of(seed, split))
        if epochs and seed is None:
            keys = epochs.in_order(numbers)
        elif epochs and split == TRAIN:
            keys = epochs.shuffled(numbers, keys)
        yield documents.append_column(KEY, pa.array(keys)), sizes_of(documents, plan.shape)


def _epoch_order(plan: ExportPlan, split: str, number: int) -> EpochOrder:
    """As the selector that repeats train says. Any other split is gone through once."""
    for selector in selectors_of(plan.options, plan.pieces):
        if split == TRAIN and selector.epoch_order:
            return selector.epoch_order(plan, number)
    sizes = plan.sizes[split]
    return EpochOrder([Passes(0, sum(sizes), 1, 0)], sum(sizes[:number]), np.zeros(sizes[number], np.int8))


def _in_best_fit_rows(plan: ExportPlan, split: str, number: int, batches: Iterator[pa.RecordBatch]) -> Weighed:
    """The items of a row share a key, and their numbers give their order in it."""
    size, seed = plan.options.pack or 0, plan.options.shuffle
    packing = PACKINGS.load(plan, split)
    lookup, before = RowLookup(packing), ITEMS_BEFORE.load(plan, split, number)
    taken = np.array([before.get(length, 0) for length in packing.lengths], np.int64)
    for documents in batches:
        lengths = documents[LENGTH].to_numpy().astype(np.int64)
        cuts = (lengths - 1) // size
        points = np.repeat(offsets_of(lengths)[:-1], cuts) + (places_in_rows(cuts) + 1) * size
        items = cut(documents, points, plan.shape)
        kinds = np.searchsorted(lookup.lengths, items[LENGTH].to_numpy())
        tally, ranks = np.bincount(kinds, minlength=len(taken)), taken[kinds]
        ranks[np.argsort(kinds, kind="stable")] += places_in_rows(tally)
        taken += tally
        if seed is not None:  # Or neighbours in the source would share rows.
            ranks = permuted(ranks, lookup.counts[kinds], kinds, salt_of(seed, split, "items"))
        slots, rows, opens = lookup.place(kinds, ranks)
        in_order = rows.astype(np.uint64) * ((2**64 - 1) // packing.rows)
        keys = in_order if seed is None else random_keys(rows, salt_of(seed, split))
        yield with_column(items, NUMBER, pa.array(slots)).append_column(KEY, pa.array(keys)), opens * size


def sorted_bucket(plan: ExportPlan, split: str, bucket: int) -> Iterator[pa.RecordBatch]:
    """In batches that never part documents with the same key."""
    for batches in Exchange(plan, DOCUMENTS, split).key_ranges(bucket):
        found = list(batches)
        if not found:
            continue
        documents = pa.concat_batches(found)
        del found
        keys = documents[KEY].to_numpy()
        order = np.lexsort((documents[NUMBER].to_numpy(), keys))
        edges = edges_of_equals(keys[order])
        sizes = np.add.reduceat(sizes_of(documents, plan.shape)[order], edges[:-1])
        for start, stop in batch_edges(sizes, plan.shape):
            yield documents.take(order[edges[start] : edges[stop]])
