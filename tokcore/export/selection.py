"""Applies the selectors to each piece, lists what they drop, and says what the export took from each source."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.columns import LINE, SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import plural
from tokcore.core.ragged import places_in_rows
from tokcore.core.stage import Scratch
from tokcore.dataset.drop_lists import DropList, DropListWriter, drops, reasons_in
from tokcore.dataset.manifest import Manifest
from tokcore.export.documents import COPY_SHIFT, NUMBER, batch_edges, read_piece, sizes_of, with_column
from tokcore.export.line_cuts import cuts_of, lengths_left, without_cut_lines
from tokcore.export.plan import ExportPlan, Piece, ShardSlice
from tokcore.export.selectors import SELECTORS, selectors_of
from tokcore.export.selectors.cuts import was_asked_for
from tokcore.export.selectors.selector import epochs_of
from tokcore.export.standing import VERDICTS, all_verdicts, dropped_earlier, members
from tokcore.export.task import Task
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

    def figures(self, all_tokens: int) -> dict[str, Any]:
        """For the manifest."""
        figures = {
            "documents": self.documents,
            "dropped": self.losses.dropped,
            "tokens": self.tokens,
            "share": round(self.tokens / max(all_tokens, 1), 6),
            "epochs": round(self.tokens / max(self.available, 1), 6),
        }
        return figures | ({"cut_lines": self.cut_lines, "cut_bytes": self.cut_bytes} if self.cut_lines else {})

    @classmethod
    def of_figures(cls, figures: Mapping[str, Any]) -> "Taken":
        """For an export that is no mix, and so wrote all that was available."""
        tokens, cuts = figures["tokens"], (figures.get("cut_lines", 0), figures.get("cut_bytes", 0))
        return cls(figures["documents"], Counts(dropped=figures["dropped"]), tokens, tokens, *cuts)


def survivors(task: Task, reason: str) -> np.ndarray:
    """True for each of a piece's documents that the selectors before the one with this reason keep."""
    is_kept = members(task)
    before = list(takewhile(lambda each: each.reason != reason, selectors_of(task.options, task.plan.pieces)))
    if task.is_earlier:
        return is_kept & ~dropped_earlier(task, [each.reason for each in before])
    for selector in before:
        is_kept = is_kept & selector.keeps(task)
    return is_kept


def select(task: Task) -> tuple[Counts, dict[int, Taken]]:
    """Saves how many copies of each document the export takes. Each further copy counts as read again."""
    is_own, selectors = members(task), selectors_of(task.options, task.plan.pieces)
    copies, found, losses = is_own.astype(np.uint32), [], []
    for selector in selectors:
        wanted, verdicts = selector.judge(task)
        found.append(verdicts.filter(copies[verdicts["place"].to_numpy()] > 0))
        if not selector.samples:
            losses.append(found[-1])
        copies *= wanted
    verdicts = all_verdicts(found).sort_by("place")
    if selectors:
        task.save(VERDICTS, verdicts)
    task.save(_COPIES, copies.astype(np.min_scalar_type(copies.max())))
    changed = {"dedup_lines": int(copies[cuts_of(task).lines > 0].sum())}
    counts = Counts(read=int(copies.sum()) + len(verdicts), dropped=reasons_in(verdicts), changed=changed)
    return counts, _taken_by_source(task, is_own, copies, all_verdicts(losses))


def _taken_by_source(task: Task, is_own: np.ndarray, copies: np.ndarray, losses: pa.RecordBatch) -> dict[int, Taken]:
    tokens, cuts = lengths_left(task) * (task.split == TRAIN) * is_own, cuts_of(task)
    lost = losses["place"].to_numpy()
    is_left = np.bincount(lost, minlength=task.size) == 0
    return {
        source: Taken(
            int(is_own[rows].sum()),
            Counts(dropped=reasons_in(losses.filter((rows.start <= lost) & (lost < rows.stop)))),
            int(tokens[rows][is_left[rows]].sum()),
            int((tokens[rows] * copies[rows]).sum()),
            int(cuts.lines[rows][is_left[rows]].sum()),
            int(cuts.sizes[rows][is_left[rows]].sum()),
        )
        for source, rows, _ in task.piece.by_dataset()
    }


def selected_documents(task: Task, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """A piece as `select` left it, in its order."""
    copies = task.load(_COPIES)
    for documents in without_cut_lines(task, read_piece(task.piece, task.shape, columns, copies > 0)):
        wanted = copies[task.rows_of(documents)]
        yield from _repeated(task.plan, documents, wanted) if wanted.max() > 1 else [documents]


def _repeated(plan: ExportPlan, documents: pa.RecordBatch, copies: np.ndarray) -> Iterator[pa.RecordBatch]:
    rows = np.repeat(np.arange(len(documents)), copies)
    numbers = documents[NUMBER].to_numpy()[rows] + (places_in_rows(copies) << COPY_SHIFT)
    for start, stop in batch_edges(sizes_of(documents, plan.shape)[rows], plan.shape):
        yield with_column(documents.take(rows[start:stop]), NUMBER, pa.array(numbers[start:stop]))


# The lists of dropped documents. Each shard of a source gets one, however the pieces cut it.


def list_drops(task: Task) -> None:
    """A shard's list is written by the piece that has its first record."""
    verdicts, lists = task.load(VERDICTS), []
    for span, rows in task.piece.by_span():
        if span.start:
            continue
        with contextlib.closing(DropListWriter(task.plan.folder)) as writer:
            _write_drops(writer, task, span, rows.start, verdicts)
            later, part = task, span
            while part.stop < span.shard.records:
                later = later.following()
                part = later.piece.spans[0]
                _write_drops(writer, later, part, 0, later.load(VERDICTS))
            if listed := writer.finish(f"{task.split}-{task.piece.first + rows.start:013d}"):
                lists.append(msgspec.structs.replace(listed, dataset=span.dataset, shard=span.shard.path))
    task.save(_LISTS, lists)


def _write_drops(writer: DropListWriter, task: Task, span: ShardSlice, first: int, verdicts: pa.RecordBatch) -> None:
    """Those of a span that starts at the piece's row `first`. `verdicts` are those of the whole piece."""
    task.tick(0)
    verdicts = verdicts[slice(*np.searchsorted(verdicts["place"].to_numpy(), [first, first + span.records]))]
    if not len(verdicts):
        return
    is_dropped = np.bincount(verdicts["place"].to_numpy() - first, minlength=span.records) > 0
    origins = {name: column for name, column in (("source", SOURCE), ("line", LINE)) if column in task.shape.columns}
    for found in read_piece(Piece(span.start, [span]), task.shape, list(origins.values()), is_dropped):
        these, verdicts = verdicts[: len(found)], verdicts[len(found) :]
        known = {name: found[column] for name, column in origins.items()}
        known |= {"place": found[NUMBER], "reason": these["reason"], "evidence": these["evidence"]}
        writer.write(drops(len(found), **known))


def drop_lists(plan: ExportPlan) -> list[DropList]:
    if not selectors_of(plan.options, plan.pieces):
        return []
    tasks = sorted(plan.all_tasks(), key=lambda task: not plan.is_earlier(*task))
    return [listed for piece in plan.load_each(_LISTS, tasks) for listed in piece]


# What the manifest says of each source, and the warnings that follow from that.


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
