"""Applies the selectors to a piece, counts what they drop, and reads the documents that are left."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np
import pyarrow as pa

from tokcore.core.counts import Counts
from tokcore.core.ragged import places_in_rows
from tokcore.export.by_source import Taken, taken_from
from tokcore.export.documents import NUMBER, batch_edges, lengths_of, read_piece, sizes_of, with_column
from tokcore.export.dropping import save_verdicts, verdicts_on
from tokcore.export.epochs import COPY_SHIFT
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors import selectors_of
from tokcore.run.splits import TRAIN


def save_survivors(plan: ExportPlan, reason: str, split: str, number: int) -> None:
    is_kept = np.ones(plan.sizes[split][number], bool)
    for selector in takewhile(lambda each: each.reason != reason, selectors_of(plan.options, plan.pieces)):
        is_kept &= selector.copies(plan, split, number) > 0
    plan.save(is_kept.tobytes(), f"before-{reason}", split, number)


def select(plan: ExportPlan, split: str, number: int) -> tuple[Counts, dict[int, Taken]]:
    """Saves how many copies of each document the export takes. Each further copy counts as read again."""
    piece = plan.piece(split, number)
    copies, dropped = np.ones(len(piece), np.uint32), Counts()
    verdicts = []
    losses: dict[str, np.ndarray] = {}
    for selector in selectors_of(plan.options, plan.pieces):
        wanted = selector.copies(plan, split, number).astype(np.uint32)
        is_dropped = (copies > 0) & (wanted == 0)
        copies *= wanted
        losses |= {} if selector.samples else {selector.reason: is_dropped}
        if len(rows := np.flatnonzero(is_dropped)):
            dropped += Counts(dropped={selector.reason: len(rows)})
            evidence = selector.evidence(plan, split, number, rows) if selector.evidence else None
            verdicts.append(verdicts_on(rows, selector.reason, evidence))
    save_verdicts(plan, split, number, verdicts)
    narrow = copies.astype(np.min_scalar_type(copies.max()))
    plan.save((narrow.dtype.str, narrow.tobytes()), "copies", split, number)
    tokens = lengths_of(piece, plan.shape) * (split == TRAIN)
    return dropped + Counts(read=int(copies.sum()) + dropped.total_dropped), taken_from(piece, tokens, copies, losses)


def selected_documents(plan: ExportPlan, split: str, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """A piece as `select` left it, in its order."""
    piece, (dtype, saved) = plan.piece(split, number), plan.load(tuple[str, bytes], "copies", split, number)
    copies = np.frombuffer(saved, dtype)
    for documents in read_piece(piece, plan.shape, columns):
        wanted = copies[documents[NUMBER].to_numpy() - piece.first]
        if wanted.max() > 1:
            yield from _repeated(plan, documents, wanted)
        elif wanted.any():
            yield documents if wanted.all() else documents.filter(wanted > 0)


def _repeated(plan: ExportPlan, documents: pa.RecordBatch, copies: np.ndarray) -> Iterator[pa.RecordBatch]:
    rows = np.repeat(np.arange(len(documents)), copies)
    numbers = documents[NUMBER].to_numpy()[rows] + (places_in_rows(copies) << COPY_SHIFT)
    for start, stop in batch_edges(sizes_of(documents, plan.shape)[rows], plan.shape):
        yield with_column(documents.take(rows[start:stop]), NUMBER, pa.array(numbers[start:stop]))
