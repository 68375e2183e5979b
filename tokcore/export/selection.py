"""Applies the selectors to each piece, lists what they drop, and says what the export took from each source."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, takewhile
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LINE, SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import plural
from tokcore.core.ragged import places_in_rows
from tokcore.core.stage import Scratch, Tick
from tokcore.dataset.drop_lists import DropList, DropListWriter, drops, reasons_in
from tokcore.dataset.manifest import Manifest
from tokcore.export.documents import NUMBER, batch_edges, read_piece, sizes_of, with_column
from tokcore.export.epochs import COPY_SHIFT
from tokcore.export.line_cuts import LineCuts, cuts_of, lengths_left, without_cut_lines
from tokcore.export.plan import ExportPlan, Piece, ShardSlice
from tokcore.export.selectors import SELECTORS, selectors_of
from tokcore.export.selectors.cuts import was_asked_for
from tokcore.export.selectors.selector import epochs_of, survivors_before
from tokcore.export.standing import VERDICTS, dropped_earlier, members
from tokcore.run.splits import TRAIN

_COPIES = Scratch("copies", np.ndarray)  # How many the export takes of each of a piece's documents.
_LISTS = Scratch("lists", list[DropList])


class Taken(msgspec.Struct, frozen=True):
    """What an export took from one source."""

    documents: int = 0
    losses: Counts = Counts()  # The drops, but for those of sampling.
    available: int = 0  # Tokens of train that were left after the losses.
    tokens: int = 0  # Those of train that were written.
    cut_lines: int = 0  # What --dedup-lines took out of the documents that were left after the losses.
    cut_bytes: int = 0

    def __add__(self, other: "Taken") -> "Taken":
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return Taken(*(mine + theirs for mine, theirs in pairs))


def save_survivors(plan: ExportPlan, reason: str, split: str, number: int) -> None:
    is_kept = members(plan, split, number)
    before = list(takewhile(lambda each: each.reason != reason, selectors_of(plan.options, plan.pieces)))
    if plan.is_earlier(split, number):
        is_kept = is_kept & ~dropped_earlier(plan, split, number, [each.reason for each in before])
    else:
        for selector in before:
            is_kept = is_kept & (selector.copies(plan, split, number) > 0)
    survivors_before(reason).save(plan, is_kept, split, number)


def select(plan: ExportPlan, split: str, number: int) -> tuple[Counts, dict[int, Taken]]:
    """Saves how many copies of each document the export takes. Each further copy counts as read again."""
    piece = plan.piece(split, number)
    is_own = members(plan, split, number)
    copies, dropped = is_own.astype(np.uint32), Counts()
    verdicts = []
    losses: dict[str, np.ndarray] = {}
    selectors = selectors_of(plan.options, plan.pieces)
    for selector in selectors:
        wanted = selector.copies(plan, split, number).astype(np.uint32)
        is_dropped = (copies > 0) & (wanted == 0)
        copies *= wanted
        if len(rows := np.flatnonzero(is_dropped)):
            reasons = (
                selector.reasons(plan, split, number, rows)
                if selector.reasons
                else pa.repeat(selector.reason, len(rows))
            )
            evidence = {"evidence": selector.evidence(plan, split, number, rows)} if selector.evidence else {}
            verdicts.append(drops(len(rows), place=rows, reason=reasons, **evidence))
            dropped += Counts(dropped=reasons_in(verdicts[-1]))
            for reason in () if selector.samples else reasons.unique().to_pylist():
                losses[reason] = np.bincount(rows[np.asarray(pc.equal(reasons, reason))], minlength=len(piece)) > 0
    if selectors:
        VERDICTS.save(plan, pa.concat_batches([drops(0), *verdicts]).sort_by("place"), split, number)
    _COPIES.save(plan, copies.astype(np.min_scalar_type(copies.max())), split, number)
    tokens, cuts = lengths_left(plan, split, number) * (split == TRAIN) * is_own, cuts_of(plan, split, number)
    changed = {"dedup_lines": int(copies[cuts.lines > 0].sum())}
    counts = dropped + Counts(read=int(copies.sum()) + dropped.total_dropped, changed=changed)
    return counts, _taken_from(piece, is_own, tokens, copies, losses, cuts)


def selected_documents(plan: ExportPlan, split: str, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """A piece as `select` left it, in its order."""
    piece, copies = plan.piece(split, number), _COPIES.load(plan, split, number)
    for documents in without_cut_lines(plan, split, number, read_piece(piece, plan.shape, columns, copies > 0)):
        wanted = copies[documents[NUMBER].to_numpy() - piece.first]
        yield from _repeated(plan, documents, wanted) if wanted.max() > 1 else [documents]


def _repeated(plan: ExportPlan, documents: pa.RecordBatch, copies: np.ndarray) -> Iterator[pa.RecordBatch]:
    rows = np.repeat(np.arange(len(documents)), copies)
    numbers = documents[NUMBER].to_numpy()[rows] + (places_in_rows(copies) << COPY_SHIFT)
    for start, stop in batch_edges(sizes_of(documents, plan.shape)[rows], plan.shape):
        yield with_column(documents.take(rows[start:stop]), NUMBER, pa.array(numbers[start:stop]))


def _taken_from(
    piece: Piece,
    is_own: np.ndarray,
    tokens: np.ndarray,
    copies: np.ndarray,
    losses: Mapping[str, np.ndarray],
    cuts: LineCuts,
) -> dict[int, Taken]:
    """By source. Each array has an entry for each of the piece's documents."""
    is_left = ~np.any([np.zeros(len(tokens), bool), *losses.values()], axis=0)
    return {
        source: Taken(
            int(is_own[rows].sum()),
            Counts(dropped={reason: int(is_lost[rows].sum()) for reason, is_lost in losses.items()}),
            int(tokens[rows][is_left[rows]].sum()),
            int((tokens[rows] * copies[rows]).sum()),
            int(cuts.lines[rows][is_left[rows]].sum()),
            int(cuts.sizes[rows][is_left[rows]].sum()),
        )
        for source, rows, _ in piece.by_dataset()
    }


# The lists of dropped documents. Each shard of a source gets one, however the pieces cut it.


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
    _LISTS.save(plan, lists, split, number)


def _drops_by_span(plan: ExportPlan, split: str, number: int) -> Iterator[Iterator[pa.RecordBatch]]:
    verdicts = VERDICTS.load(plan, split, number)
    places, before = verdicts["place"].to_numpy(), 0
    for span in plan.piece(split, number).spans:
        after = before + span.stop - span.start
        start, stop = np.searchsorted(places, [before, after])
        yield _with_origins(plan, span, verdicts[start:stop], places[start:stop] - before + span.start)
        before = after


def _with_origins(
    plan: ExportPlan, span: ShardSlice, verdicts: pa.RecordBatch, rows: np.ndarray
) -> Iterator[pa.RecordBatch]:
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
    tasks = sorted(plan.all_tasks(), key=lambda task: not plan.is_earlier(*task))
    return [listed for piece in plan.load_each(_LISTS, tasks) for listed in piece]


# What the manifest says of each source, and the warnings that follow from that.


def source_figures(taken: Sequence[Taken]) -> list[dict[str, Any]]:
    """For the manifest."""
    total = sum(each.tokens for each in taken)
    return [
        {
            "documents": each.documents,
            "dropped": each.losses.dropped,
            "tokens": each.tokens,
            "share": round(each.tokens / max(total, 1), 6),
            "epochs": round(each.tokens / max(each.available, 1), 6),
        }
        | ({"cut_lines": each.cut_lines, "cut_bytes": each.cut_bytes} if each.cut_lines else {})
        for each in taken
    ]


def figured_sources(manifest: Manifest) -> list[dict[str, Any]]:
    """Empty for a stored export whose manifest has no such figures."""
    return [each for each in (manifest.export or {}).get("sources", []) if "epochs" in each]


def source_summaries(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Each source's path, and what it gave. Of a single one that is not sampled, the ledger says all."""
    sources = figured_sources(manifest)
    for each in sources if len(sources) > 1 or "wanted_shares" in (manifest.export or {}) else ():
        lost = Counts(dropped=each["dropped"]).losses()
        taken = f"{plural(each['tokens'], manifest.unit)}, {each['share']:.1%} of train, {epochs_of(each)}"
        yield each["path"], taken + (f"; {lost}" if lost else "")


def selector_summaries(manifest: Manifest, shown: Callable[[str], str] = str) -> Iterator[tuple[str, str]]:
    """Lines with a label. `shown` shortens a source's path."""
    for selector in SELECTORS if manifest.export else ():
        yield from selector.summary(manifest.export or {}, shown) if selector.summary else ()


def export_warnings(manifest: Manifest, shown: Callable[[str], str] = str) -> Iterator[str]:
    for source in figured_sources(manifest):
        losses = Counts(dropped={reason: n for reason, n in source["dropped"].items() if not was_asked_for(reason)})
        documents = source["documents"] - sum(source["dropped"].values()) + losses.total_dropped
        if 2 * losses.total_dropped > documents:
            left = " that were not cut" if documents < source["documents"] else ""
            yield (
                f"Warning: {shown(source['path'])} lost over half of its {documents:,} documents{left}: "
                f"{losses.losses()}. tokcore inspect --dropped shows them."
            )
    for selector in SELECTORS:
        yield from selector.warnings(manifest.export or {}) if selector.warnings else ()
