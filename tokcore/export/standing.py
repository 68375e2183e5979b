"""The standing of each document in an append: whether it is new, and if not, what an earlier export made of it.

A source shard that the published export took has only earlier documents, and its list of drops gives their verdicts.
If such a shard is gone, its documents are sought by their identities in the shards that have come since. Those then lie
both in a piece of earlier documents and in one of new documents, and each piece has its own as members.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import DatasetError, plural
from tokcore.core.ragged import places_in_rows
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.dataset.drop_lists import DropList, drops, read_list
from tokcore.export.epochs import salt_of
from tokcore.export.exchange import KEY, RANK, Exchange, Ranking, by_key
from tokcore.export.facts import blocks_of, facts_again, read_kept, stem_of
from tokcore.export.identity import NAME, hashes_of_names, identity, mixed
from tokcore.export.plan import ExportPlan
from tokcore.shards.folder import Folder, StoredFile

_CONTENT, _SIDE, _DATASET, _FILE, _LINE = "_content", "_side", "_dataset", "_file", "_line"
_GONE, _EARLIER, _NEW = range(3)  # The sides: where a row's document is.
_Loss = tuple[int, int, int, int]  # A source, the line and the file's hash of one document, and how many it has lost.
_RECORD_NUMBER = r" \(\S+ record \d+ of [^/]*\)$"  # See `names_of`.


class AppendRefused(DatasetError):
    """No later attempt at the same append can succeed."""


def cannot_append(root: str, cause: str, cure: str = "Leave out --append to export everything again.") -> AppendRefused:
    return AppendRefused(f"Cannot append to {root}: {cause}. Nothing was published. {cure}")


class GoneShard(msgspec.Struct, frozen=True):
    """One that the published export took, and that its source no longer has."""

    dataset: int
    split: str
    key: str
    records: int
    kept: tuple[StoredFile, ...]
    drops: tuple[DropList, ...]


GONE_SHARDS = Scratch("gone-shards", list[GoneShard])
FILE_NAMES = Scratch("file-names", list[list[str]])  # By source, of the input files that the published export has.
VERDICTS = Scratch("verdicts", pa.RecordBatch)  # Rows of a drop list, which have only their place in the piece so far.
_IDENTITIES = Scratch("identities", pa.RecordBatch)  # An exchange, to the bucket of each identity.
_MATCHES = Scratch("matches", pa.RecordBatch)  # An exchange, back to the pieces that have an earlier document.
_MEMBERS = Scratch("members", np.ndarray)


def members(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """For each document of a piece, whether it is the piece's own: an earlier one or a new one, as the piece is."""
    if plan.appending and plan.appending.seeks_documents:
        return _MEMBERS.load(plan, split, number)
    return np.ones(plan.sizes[split][number], bool)


def dropped_earlier(plan: ExportPlan, split: str, number: int, reasons: Collection[str] | None = None) -> np.ndarray:
    """For each document of a piece, whether an earlier export dropped it, for one of these reasons or for any."""
    is_dropped = np.zeros(plan.sizes[split][number], bool)
    if plan.is_earlier(split, number):
        verdicts = VERDICTS.load(plan, split, number)
        if reasons is not None:
            selectors = pc.replace_substring_regex(verdicts["reason"], ":.*", "")  # A finer reason starts with theirs.
            verdicts = verdicts.filter(pc.is_in(selectors, pa.array(reasons, pa.string())))
        is_dropped[verdicts["place"].to_numpy()] = True
    return is_dropped


def published(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """For each document of a piece, whether the published shards hold it."""
    return plan.is_earlier(split, number) & members(plan, split, number) & ~dropped_earlier(plan, split, number)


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
    """Those of a shard's records from `start` to `stop`."""
    found = [drops(0)]
    for listed in lists:
        if fault := folder.fault_of(listed.file):
            raise cannot_append(folder.root, f"its file {listed.file.path} is damaged, since {fault}")
        for rows in read_list(folder, listed):
            places = rows["place"].to_numpy()
            found.append(rows.filter((start <= places) & (places < stop)))
    return pa.concat_batches(found)


def send_identities(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Each piece sends those of its own shards that are not known, and of a share of the shards that are gone."""
    ranking, exchange, gone = Ranking(plan), Exchange(plan, _IDENTITIES), GONE_SHARDS.load(plan)
    place, piece = ranking.place_of(split, number), plan.piece(split, number)

    def rows() -> Iterator[pa.RecordBatch]:
        for shard in gone[len(gone) * place // exchange.count : len(gone) * (place + 1) // exchange.count]:
            yield from _gone_rows(plan, shard)
            tick(0)
        blocks, first = facts_again(plan, NAME, split, number), ranking.first_of(split, number)
        side = _EARLIER if plan.is_earlier(split, number) else _NEW
        for span in piece.spans:
            for _ in blocks_of(0, span.shard.records) if span.start == 0 else ():
                facts = next(blocks)
                if not span.is_known:
                    ranks = facts[:, 0].view(np.int64) + first
                    yield _keyed(facts, span.dataset, split, side, ranks, drops(len(facts)))
                tick(0)
            first += span.stop - span.start

    exchange.write(place, rows(), partial(by_key, exchange.count))


def _gone_rows(plan: ExportPlan, shard: GoneShard) -> Iterator[pa.RecordBatch]:
    fact = identity(plan.shape)
    for block, _, _ in blocks_of(0, shard.records):
        file = next((each for each in shard.kept if each.path.startswith(stem_of(shard.key, fact, block))), None)
        if file is None or (facts := read_kept(plan.folder, file, fact.width)) is None:
            cause = (
                f"{plan.sources[shard.dataset]} has replaced a shard, and the export's record of that one is damaged"
            )
            raise cannot_append(plan.root, cause)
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


def match_identities(plan: ExportPlan, split: str, number: int, tick: Tick) -> list[_Loss]:
    """Pairs the documents of the shards that are gone with those that have their identities now, and gives the rest."""
    ranking, identities = Ranking(plan), Exchange(plan, _IDENTITIES)
    bucket, losses = ranking.place_of(split, number), list[_Loss]()

    def matches() -> Iterator[pa.RecordBatch]:
        for batches in identities.key_ranges(bucket):
            if found := list(batches):
                rows = pa.concat_batches(found)
                for side in (_EARLIER, _NEW):
                    gone, now, lost = _paired(rows, side)
                    yield rows.select(["reason", "evidence"]).take(gone).append_column(RANK, rows[RANK].take(now))
                left = rows.take(lost).select([_DATASET, _LINE, _FILE])
                left = left.sort_by([(name, "ascending") for name in left.schema.names])
                _, firsts, counts = np.unique(left[_DATASET].to_numpy(), return_index=True, return_counts=True)
                for row, count in zip(left.take(firsts).to_pylist(), counts.tolist(), strict=True):
                    losses.append((row[_DATASET], row[_LINE], row[_FILE], count))
            tick(0)

    Exchange(plan, _MATCHES).write(bucket, matches(), ranking.homes_of)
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


def recall_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Saves which documents are the piece's own, and the verdicts on those that are not new."""
    assert plan.appending
    piece, ranking = plan.piece(split, number), Ranking(plan)
    is_old, verdicts, before = np.zeros(len(piece), bool), [drops(0)], 0

    def add(places: np.ndarray, rows: pa.RecordBatch) -> None:
        found = drops(len(rows), place=places, reason=rows["reason"], evidence=rows["evidence"])
        verdicts.append(found.filter(found["reason"].is_valid()))
        tick(0)

    for span in piece.spans:
        if span.is_known:
            is_old[before : before + span.stop - span.start] = True
            listed = _listed_drops(plan.folder, span.drops, span.start, span.stop)
            add(listed["place"].to_numpy() - span.start + before, listed)
        before += span.stop - span.start
    if plan.appending.seeks_documents:
        for rows in Exchange(plan, _MATCHES).read(ranking.place_of(split, number)):
            places = rows[RANK].to_numpy() - ranking.first_of(split, number)
            is_old[places] = True
            add(places, rows)
        _MEMBERS.save(plan, is_old == plan.is_earlier(split, number), split, number)
    if plan.is_earlier(split, number):
        found = pa.concat_batches(verdicts).sort_by("place")
        if plan.appending.renumbers:  # A twin's file and line still hold, but its number in its source may not.
            evidence = pc.replace_substring_regex(found["evidence"], _RECORD_NUMBER, "")
            found = drops(len(found), place=found["place"], reason=found["reason"], evidence=evidence)
        VERDICTS.save(plan, found, split, number)
