"""Lists the documents that selectors drop. Each shard of a source gets one list, however the pieces cut it."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import LINE, SOURCE
from tokcore.dataset.drop_lists import SCHEMA, DropList, DropListWriter, drops
from tokcore.export.documents import NUMBER, read_piece
from tokcore.export.plan import ExportPlan, Piece, Span
from tokcore.export.selectors import selectors_of
from tokcore.export.stage import Tick


def verdicts_on(rows: np.ndarray, reason: str, evidence: pa.Array | None) -> pa.RecordBatch:
    """Rows for a list, which have as yet only their place in the piece."""
    given = {} if evidence is None else {"evidence": evidence}
    return drops(len(rows), place=rows, reason=pa.repeat(reason, len(rows)), **given)


def save_verdicts(plan: ExportPlan, split: str, number: int, verdicts: Sequence[pa.RecordBatch]) -> None:
    if selectors_of(plan.options, plan.pieces):
        saved = pa.concat_batches(verdicts).sort_by("place").serialize().to_pybytes() if verdicts else b""
        plan.save(saved, "verdicts", split, number)


def list_drops(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """A shard's list is written by the piece that has its first record."""
    piece, lists = plan.piece(split, number), []
    firsts = accumulate((span.stop - span.start for span in piece.spans), initial=piece.first)
    for span, rows, first in zip(piece.spans, _drops_by_span(plan, split, number), firsts, strict=False):
        if span.start:
            continue
        with contextlib.closing(DropListWriter(plan.folder)) as writer:
            for each in rows:
                writer.write(each)
            later, done = number, span.stop
            while done < span.shard.records:
                later += 1
                for each in next(_drops_by_span(plan, split, later)):
                    writer.write(each)
                done = plan.piece(split, later).spans[0].stop
                tick(0)
            if listed := writer.finish(f"{split}-{first:013d}"):
                lists.append(msgspec.structs.replace(listed, dataset=span.dataset, shard=span.shard.path))
        tick(0)
    plan.save(lists, "lists", split, number)


def _drops_by_span(plan: ExportPlan, split: str, number: int) -> Iterator[Iterator[pa.RecordBatch]]:
    saved = plan.load(bytes, "verdicts", split, number)
    verdicts = pa.ipc.read_record_batch(pa.py_buffer(saved), SCHEMA) if saved else drops(0)
    places, before = verdicts["place"].to_numpy(), 0
    for span in plan.piece(split, number).spans:
        after = before + span.stop - span.start
        start, stop = np.searchsorted(places, [before, after])
        yield _with_origins(plan, span, verdicts[start:stop], places[start:stop] - before + span.start)
        before = after


def _with_origins(plan: ExportPlan, span: Span, verdicts: pa.RecordBatch, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
    """`rows` are the documents' numbers in the span's shard."""
    if not len(rows):
        return
    origins = {name: column for name, column in (("source", SOURCE), ("line", LINE)) if column in plan.shape.columns}
    for documents in read_piece(Piece(span.start, [span]), plan.shape, list(origins.values())):
        first = documents[NUMBER][0].as_py()
        start, stop = np.searchsorted(rows, [first, first + len(documents)])
        found, these = documents.take(rows[start:stop] - first), verdicts[start:stop]
        known = {name: found[column] for name, column in origins.items()}
        yield drops(len(found), place=found[NUMBER], reason=these["reason"], evidence=these["evidence"], **known)


def drop_lists(plan: ExportPlan) -> list[DropList]:
    if not selectors_of(plan.options, plan.pieces):
        return []
    pieces = (plan.load_each(list[DropList], "lists", split, count) for split, count in plan.pieces.items())
    return [listed for split in pieces for piece in split for listed in piece]
