"""Writes a run of consecutive shards of one split."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import pyarrow as pa

from tokcore.core.columns import LENGTH
from tokcore.core.errors import DatasetError
from tokcore.core.ragged import Ragged, edges_of_equals, leading_ones, offsets_of
from tokcore.core.stage import Scratch
from tokcore.export.documents import NUMBER, cut, ids_of, sizes_of, tokens_in, with_column
from tokcore.export.exchange import KEY
from tokcore.export.layout import LAYOUTS, ShardLayout, sorted_bucket
from tokcore.export.packing import concatenated, rows_of
from tokcore.export.plan import ExportPlan
from tokcore.export.selection import selected_documents
from tokcore.export.task import Task
from tokcore.shards.folder import Shard

SHARDS = Scratch("shards", list[Shard])


def write_shards(task: Task) -> None:
    plan, shards = task.plan, []
    first = plan.appending.first_shards.get(task.split, 0) if plan.appending else 0
    for number, batches in groupby(_by_shard(task), itemgetter(0)):
        writer = plan.options.target.writer(plan.folder, plan.shape.schema, plan.dtype)
        try:
            for _, records in batches:
                writer.write(records)
                task.tick(tokens_in(records))
            shards.append(writer.finish(task.split, f"part-{first + number:06d}"))
        finally:
            writer.abandon()
    task.save(SHARDS, shards)


def _by_shard(task: Task) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The records of the task's shards, each batch with the number of its shard."""
    plan, layout = task.plan, LAYOUTS.load(task.plan, task.split)
    mine = layout.shards_of(task.number)
    edges = np.array(layout.shards[mine.start : mine.stop + 1])
    offset, batches = _records(plan, task.split, layout, edges)
    for records in batches:
        size = plan.options.pack  # The layout counts a packed row as full, padded or not.
        offsets = offset + (size * np.arange(len(records) + 1) if size else offsets_of(sizes_of(records, plan.shape)))
        places = np.searchsorted(edges, offsets[:-1], side="right") - 1
        for start, stop in pairwise(edges_of_equals(places).tolist()):
            if 0 <= places[start] < len(mine):
                yield mine[places[start]], records.slice(start, stop - start)
        offset = int(offsets[-1])
        if offset >= edges[-1]:
            return


def _records(
    plan: ExportPlan, split: str, layout: ShardLayout, edges: np.ndarray
) -> tuple[int, Iterator[pa.RecordBatch]]:
    """Finished records, from the first edge or before it to the split's end, and the position of the first."""
    options, shape, start = plan.options, plan.shape, int(edges[0])
    first = max(0, bisect_left(layout.segments, start) - 1)
    offset = layout.segments[first]
    batches = (batch for number in range(first, plan.pieces[split]) for batch in _segment(Task(plan, split, number)))
    if not (size := options.pack):
        return offset, _unpacked(plan, batches, offset, edges if layout.cuts_documents else None)
    if options.best_fit:
        return offset, (rows_of(items, edges_of_equals(items[KEY].to_numpy()), size, shape) for items in batches)
    return start, concatenated(batches, offset, start, size, shape)


def _segment(task: Task) -> Iterator[pa.RecordBatch]:
    if task.options.reorders:
        return sorted_bucket(task)
    return selected_documents(task, [task.shape.main.name, *task.shape.columns])


def _unpacked(
    plan: ExportPlan, batches: Iterator[pa.RecordBatch], offset: int, cuts: np.ndarray | None
) -> Iterator[pa.RecordBatch]:
    shape = plan.shape
    for documents in batches:
        if plan.options.target.eos_first:
            documents = _eos_first(documents, plan)
        if cuts is not None:
            documents = cut(documents, cuts - offset, shape)
        ids = ids_of(documents, shape)
        records = documents.select([name for name in documents.schema.names if name not in (KEY, NUMBER)])
        if shape.schema.sequences:
            records = with_column(records, shape.main.name, ids.to_arrow())
        elif text := shape.schema.text:
            records = records.append_column(text, records[shape.main.name].cast(pa.string()))
        if mask := shape.main.attention_mask:
            records = records.append_column(mask, leading_ones(records[LENGTH].to_numpy(), ids.lengths).to_arrow())
        yield records
        offset += int(ids.offsets[-1])


def _eos_first(documents: pa.RecordBatch, plan: ExportPlan) -> pa.RecordBatch:
    ids = ids_of(documents, plan.shape)
    if (ids.values[ids.offsets[1:] - 1] != plan.shape.eos_id).any():
        raise DatasetError("Some documents lack the end marker that the others have. Tokenize them again with --eos.")
    # Since all end alike, turning the whole batch by one gives each document the last token of its neighbour.
    return with_column(documents, plan.shape.main.name, Ragged(np.roll(ids.values, 1), ids.offsets).to_bytes())
