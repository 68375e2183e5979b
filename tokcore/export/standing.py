"""The standing of each document in an append: whether it is new, and if not, what an earlier export made of it.

A source shard that the published export took has only earlier documents, and its list of drops gives their verdicts.
If such a shard is gone, its documents are sought by their identities in the shards that have come since. Those then lie
both in a piece of earlier documents and in one of new documents, and each piece has its own as members.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import DatasetError, plural
from tokcore.core.ragged import places_in_rows
from tokcore.core.stage import Scratch, Stage
from tokcore.dataset.drop_lists import DropList, read_list
from tokcore.export.exchange import KEY, RANK, Exchange
from tokcore.export.facts import blocks_of, facts_again, read_kept, stem_of
from tokcore.export.identity import IDENTITY, hashes_of_names, mixed
from tokcore.export.keys import salt_of
from tokcore.export.plan import ExportPlan
from tokcore.export.task import Task
from tokcore.shards.folder import Folder, StoredFile

_CONTENT, _SIDE, _DATASET, _FILE, _LINE = "_content", "_side", "_dataset", "_file", "_line"
_GONE, _EARLIER, _NEW = range(3)  # The sides: where a row's document is.
_Loss = tuple[int, int, int, int]  # A source, the line and the file's hash of one document, and how many it has lost.
_VERDICT = pa.schema({"place": pa.int64(), "reason": pa.string(), "evidence": pa.string()})
_RECORD_NUMBER = r" \(\S+ record \d+ of [^/]*\)$"  # See `names_of`.


class AppendRefused(DatasetError):
    """No later attempt at the same append can succeed."""


def cannot_append(root: str, cause: str, cure: str = "Leave out --append to export everything again.") -> AppendRefused:
    return AppendRefused(f"Cannot append to {root}: {cause}. Nothing was published. {cure}")


def require_whole(folder: Folder, file: StoredFile) -> None:
    if fault := folder.fault_of(file):
        raise cannot_append(folder.root, f"its file {file.path} is damaged, since {fault}")


class TakenShard(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A source's shard that the published export took."""

    dataset: int
    split: str
    path: str
    key: str
    first: int  # The number of its first record, in its source's split.
    records: int
    # The export's facts about it and its lists of drops. An append looks these up for a shard that is gone.
    kept: tuple[StoredFile, ...] = ()
    drops: tuple[DropList, ...] = ()


GONE_SHARDS = Scratch("gone-shards", list[TakenShard])  # Those that their source no longer has.
FILE_NAMES = Scratch("file-names", list[list[str]])  # By source, of the input files that the published export has.
VERDICTS = Scratch("verdicts", pa.RecordBatch)  # On all that a piece drops, in order.
_IDENTITIES = Scratch("identities", pa.RecordBatch)  # An exchange, to the bucket of each identity.
_MATCHES = Scratch("matches", pa.RecordBatch)  # An exchange, back to the pieces that have an earlier document.
_MEMBERS = Scratch("members", np.ndarray)


def verdicts_on(rows: Any, reasons: Any, evidence: Any = None) -> pa.RecordBatch:
    """Why these rows of a piece are dropped. One reason, or one piece of evidence, can stand for all of them."""
    said = [pa.repeat(each, len(rows)) if isinstance(each, str | None) else each for each in (reasons, evidence)]
    return pa.record_batch([rows, *said], schema=_VERDICT)


def all_verdicts(parts: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.concat_batches([verdicts_on([], [], []), *parts])


def members(task: Task) -> np.ndarray:
    """For each document of a piece, whether it is the piece's own: an earlier one or a new one, as the piece is."""
    if task.plan.appending and task.plan.appending.seeks_documents:
        return task.load(_MEMBERS)
    return np.ones(task.size, bool)


def dropped_earlier(task: Task, reasons: Collection[str] | None = None) -> np.ndarray:
    """For each document of a piece, whether an earlier export dropped it, for one of these reasons or for any."""
    is_dropped = np.zeros(task.size, bool)
    if task.is_earlier:
        verdicts = task.load(VERDICTS)
        if reasons is not None:
            selectors = pc.replace_substring_regex(verdicts["reason"], ":.*", "")  # A finer reason starts with theirs.
            verdicts = verdicts.filter(pc.is_in(selectors, pa.array(reasons, pa.string())))
        is_dropped[verdicts["place"].to_numpy()] = True
    return is_dropped


def published(task: Task) -> np.ndarray:
    """For each document of a piece, whether the published shards hold it."""
    return task.is_earlier & members(task) & ~dropped_earlier(task)


def stages_of_append(plan: ExportPlan) -> list[Stage]:
    if not plan.appending:
        return []
    everywhere = ExportPlan.all_tasks
    seeking = [
        Stage("SendIdentities", send_identities, tasks=everywhere),
        Stage("MatchIdentities", match_identities, refuse_losses, everywhere, frees=(_IDENTITIES,)),
    ]
    return [*(seeking if plan.appending.seeks_documents else ()), Stage("Recall", recall_piece, tasks=everywhere)]


def _listed_drops(folder: Folder, lists: Iterable[DropList], start: int, stop: int) -> pa.RecordBatch:
    """The verdicts on a shard's records from `start` to `stop`, by their places in the shard."""
    found = []
    for listed in lists:
        require_whole(folder, listed.file)
        for rows in read_list(folder, listed):
            places = rows["place"].to_numpy()
            found.append(rows.select(_VERDICT.names).filter((start <= places) & (places < stop)))
    return all_verdicts(found)


def send_identities(task: Task) -> None:
    """Each piece sends those of its own shards that are not known, and of a share of the shards that are gone."""
    exchange, gone = Exchange(task, _IDENTITIES), GONE_SHARDS.load(task.plan)

    def keyed() -> Iterator[pa.RecordBatch]:
        for shard in gone[len(gone) * task.place // exchange.count : len(gone) * (task.place + 1) // exchange.count]:
            yield from _gone_rows(task.plan, shard)
            task.tick(0)
        blocks, side = facts_again(task, IDENTITY.name), _EARLIER if task.is_earlier else _NEW
        for span, rows in task.piece.by_span():
            for _ in blocks_of(0, span.shard.records) if span.start == 0 else ():
                facts = next(blocks)
                if not span.is_known:
                    ranks = facts[:, 0].view(np.int64) + task.first_rank + rows.start
                    yield _keyed(facts, span.dataset, task.split, side, ranks, verdicts_on(ranks, None))
                task.tick(0)

    exchange.send_by_key(keyed())


def _gone_rows(plan: ExportPlan, shard: TakenShard) -> Iterator[pa.RecordBatch]:
    for block, _, _ in blocks_of(0, shard.records):
        file = next((each for each in shard.kept if each.path.startswith(stem_of(shard.key, IDENTITY, block))), None)
        if file is None or (facts := read_kept(plan.folder, file, IDENTITY.width)) is None:
            cause = "has replaced a shard, and the export's record of that one is damaged"
            raise cannot_append(plan.root, f"{plan.sources[shard.dataset]} {cause}")
        listed = _listed_drops(plan.folder, shard.drops, block, block + len(facts))
        verdicts = listed.take(pc.index_in(facts[:, 0].view(np.int64), listed["place"]))
        yield _keyed(facts, shard.dataset, shard.split, _GONE, np.zeros(len(facts), np.int64), verdicts)


def _keyed(
    facts: np.ndarray, dataset: int, split: str, side: int, ranks: np.ndarray, verdicts: pa.RecordBatch
) -> pa.RecordBatch:
    _, files, lines, contents = facts.T
    return pa.record_batch(
        {
            KEY: mixed(mixed(files + np.uint64(salt_of(dataset, split)), lines), contents),
            _CONTENT: contents,
            _SIDE: np.full(len(facts), side, np.int8),
            RANK: ranks,
            _DATASET: np.full(len(facts), dataset, np.int32),
            _FILE: files,
            _LINE: lines,
            "reason": verdicts["reason"],
            "evidence": verdicts["evidence"],
        }
    )


def match_identities(task: Task) -> list[_Loss]:
    """Pairs the documents of the shards that are gone with those that have their identities now, and gives the rest."""
    losses: list[_Loss] = []

    def matches() -> Iterator[pa.RecordBatch]:
        for rows in Exchange(task, _IDENTITIES).whole_key_ranges():
            for side in (_EARLIER, _NEW):
                gone, now, lost = _paired(rows, side)
                yield rows.select(["reason", "evidence"]).take(gone).append_column(RANK, rows[RANK].take(now))
            left = rows.take(lost).select([_DATASET, _LINE, _FILE])
            left = left.sort_by([(name, "ascending") for name in left.schema.names])
            _, firsts, counts = np.unique(left[_DATASET].to_numpy(), return_index=True, return_counts=True)
            for row, count in zip(left.take(firsts).to_pylist(), counts.tolist(), strict=True):
                losses.append((row[_DATASET], row[_LINE], row[_FILE], count))

    Exchange(task, _MATCHES).send_by_rank(matches())
    return losses


def _paired(rows: pa.RecordBatch, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of gone shards that have a partner on this side, those partners, and the rows that have none.

    Several equal documents can begin on one line. The first of them pairs with the first, and so on.
    """
    keys, contents, sides = (rows[name].to_numpy() for name in (KEY, _CONTENT, _SIDE))
    order = np.flatnonzero((sides == _GONE) | (sides == side))
    order = order[np.lexsort((sides[order], contents[order], keys[order]))]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(keys[order]) != 0) | (np.diff(contents[order]) != 0)
    groups, is_gone = np.cumsum(is_first) - 1, sides[order] == _GONE
    sizes = np.bincount(groups)
    gone = np.bincount(groups[is_gone], minlength=len(sizes))[groups]
    is_found = is_gone & (places_in_rows(sizes) < sizes[groups] - gone)
    found = np.flatnonzero(is_found)
    return order[found], order[found + gone[found]], order[is_gone & ~is_found]


def refuse_losses(plan: ExportPlan, results: Iterable[_Loss]) -> None:
    if losses := sorted(results):
        dataset, line, file, _ = losses[0]
        names = FILE_NAMES.load(plan)[dataset]
        places = np.flatnonzero(hashes_of_names(pa.array(names, pa.string())) == np.uint64(file))
        example = f", such as that of {names[places[0]]}, line {line}" if len(places) else ""
        raise lost_documents(plan.root, plan.sources[dataset], sum(n for of, *_, n in losses if of == dataset), example)


def lost_documents(root: str, source: str, count: int, detail: str) -> AppendRefused:
    cause = f"{source} has lost, changed or excluded {plural(count, 'document')} that it had when it was exported"
    return cannot_append(root, f"{cause}{detail}, and an append can take nothing back")


def recall_piece(task: Task) -> None:
    """Saves which documents are the piece's own, and the verdicts on those that are not new."""
    appending, is_old, found = task.plan.appending, np.zeros(task.size, bool), []
    assert appending
    for span, rows in task.piece.by_span():
        if span.is_known:
            is_old[rows] = True
            listed = _listed_drops(task.plan.folder, span.drops, span.start, span.stop)
            places = listed["place"].to_numpy() - span.start + rows.start
            found.append(verdicts_on(places, listed["reason"], listed["evidence"]))
            task.tick(0)
    if appending.seeks_documents:
        for matches in Exchange(task, _MATCHES).received():
            places = matches[RANK].to_numpy() - task.first_rank
            is_old[places] = True
            reasons = matches["reason"]
            found.append(verdicts_on(places, reasons, matches["evidence"]).filter(reasons.is_valid()))
        task.save(_MEMBERS, is_old == task.is_earlier)
    if task.is_earlier:
        places, reasons, evidence = all_verdicts(found).sort_by("place").columns
        if appending.renumbers:  # A twin's file and line still hold, but its number in its source may not.
            evidence = pc.replace_substring_regex(evidence, _RECORD_NUMBER, "")
        task.save(VERDICTS, verdicts_on(places, reasons, evidence))
