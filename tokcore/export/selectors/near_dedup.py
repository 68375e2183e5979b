"""--near-dedup: drops a document whose words are nearly those of an earlier one. docs/exporting.md has the rules.

A document is compared by its `shingles`. MinHash signatures find the pairs that are worth comparing, and each such pair
is then compared exactly. Of a pair, the earlier is called the twin.
"""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LABEL
from tokcore.core.errors import size as shown_size
from tokcore.core.jit import kernel
from tokcore.core.ragged import Ragged, edges_of_equals, offsets_of, places_in_rows
from tokcore.core.stage import Scratch, Stage
from tokcore.export.exchange import KEY, RANK, Exchange, Inquiry, Sieve, joined, make_sieve, then_for_earlier
from tokcore.export.facts import Fact, facts_of
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.selector import Load, ScratchUse, Selector, prepared
from tokcore.export.selectors.shingles import BANDS, Shingler, band_keys, fill_similarities, sets_of, shingler_for
from tokcore.export.standing import published, verdicts_on
from tokcore.export.task import Task
from tokcore.export.words import distinct
from tokcore.run.splits import TRAIN

REASON = "near_duplicate"

# A document is paired only with the first 2 and the latest 4 of the earlier documents that share a band's key.
# Otherwise a million documents that are alike would make 10^12 pairs.
_FIRST, _LATEST = 2, 4

# Bytes of scratch space. A piece sends only so many for the shingles of each of its tokens, which bounds their files.
_SENT_A_TOKEN = 4
_PAIR_BYTES, _NAMES_A_PAIR, _USUAL_NAME = 120, 2, 100

_TWINS, _SET, _IS_ORIGINAL, _NAME = "_twins", "_shingles", "is_original", "name"

_BAND_KEYS = Scratch("bands", pa.RecordBatch)  # An exchange of each document's keys, one for each band.
_LINKS = Scratch("links", pa.RecordBatch)  # An exchange of the twins that each document has by one key.
_PAIRS = Scratch("pairs", np.ndarray)  # A piece's distinct pairs, each as one number.
_SHINGLES = Scratch("shingles", pa.RecordBatch)  # An inquiry for the twins' shingles.
_SIMILAR = Scratch("similar", pa.RecordBatch)  # The pairs that reach the threshold.
_ORIGINALS = Scratch("originals", pa.RecordBatch)  # An inquiry for the twins' names, and whether they are originals.
# The similar pairs, with their twins' names: one for each copy of an original, and all those of the other documents.
_SETTLED = Scratch("settled", tuple[pa.RecordBatch, pa.RecordBatch])
_CHAIN_LINKS = Scratch("chain-links", pa.RecordBatch)  # Only the numbers of the latter.
_CHAIN_DROPS = Scratch("chain-drops", np.ndarray)  # For each of those, whether it drops its document.


# First, find the pairs that are worth comparing: documents whose MinHash signatures agree in a band.


def sign_piece(task: Task, survivors: np.ndarray) -> None:
    shingler, threshold = prepared(task.plan, REASON, Shingler), task.options.similarity
    settings = shingler.lexicon.sha256, shingler.has_masks, shingler.has_bare_turns, threshold
    fact = Fact(_BAND_KEYS.name, BANDS, depends_on=settings)
    can_pair = published(task) if task.is_earlier else survivors  # What an earlier export dropped is nobody's twin.
    sieve = Sieve(task, _BAND_KEYS)

    def signed(documents: pa.RecordBatch) -> np.ndarray:
        return band_keys(shingler.parts_of(documents), threshold)

    def keyed(facts: np.ndarray) -> pa.RecordBatch:
        rows, bands = np.nonzero(sieve.passes(facts[:, 1:]) & can_pair[facts[:, :1]])
        return pa.record_batch({KEY: facts[rows, 1 + bands], RANK: facts[rows, 0].view(np.int64) + task.first_rank})

    signatures = facts_of(task, fact, np.flatnonzero(survivors), shingler.columns, signed)
    Exchange(task, _BAND_KEYS).send_by_key(map(keyed, signatures))


def sift_bands(plan: ExportPlan, _: object) -> None:
    make_sieve(plan, _BAND_KEYS, BANDS)


def _rank_type(documents: int) -> np.dtype:
    """Links can be the largest of the scratch files, and hold only ranks."""
    return np.dtype(np.int32 if documents < 2**31 else np.int64)


def link_bucket(task: Task) -> None:
    def links() -> Iterator[pa.RecordBatch]:
        for batches in Exchange(task, _BAND_KEYS).key_ranges():
            keys, ranks = np.zeros(0, np.uint64), np.zeros(0, _rank_type(task.plan.ranking.firsts[-1]))
            for rows in batches:
                keys, ranks, found = _linked(keys, ranks, rows)
                yield found

    Exchange(task, _LINKS).send_to_new(links())


def _linked(keys: np.ndarray, ranks: np.ndarray, rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, pa.RecordBatch]:
    """Gives `rows` their twins. `keys` and `ranks` are the earlier rows that later ones can still meet."""
    earlier = len(keys)
    keys, ranks = np.append(keys, rows[KEY].to_numpy()), np.append(ranks, rows[RANK].to_numpy().astype(ranks.dtype))
    order = np.argsort(keys, kind="stable")
    keys, ranks = keys[order], ranks[order]
    sizes = np.diff(edges_of_equals(keys))
    places = places_in_rows(sizes)
    new = np.flatnonzero((places > 0) & (order >= earlier))[:, None]
    # Where a key has fewer earlier documents, one of them is named several times.
    steps = np.hstack([np.maximum(places[new] - np.arange(_FIRST), 1), np.minimum(places[new], np.arange(_LATEST) + 1)])
    twins = pa.FixedSizeListArray.from_arrays(ranks[new - steps].reshape(-1), _FIRST + _LATEST)
    stays = (places < _FIRST) | (places >= np.repeat(sizes, sizes) - _LATEST)
    return keys[stays], ranks[stays], pa.record_batch({RANK: ranks[new[:, 0]], _TWINS: twins})


def gather_pairs(task: Task) -> list[int]:
    """Saves the piece's pairs once each, and asks for the shingles of their twins. Gives their number."""
    ranking, found = task.plan.ranking, [np.zeros(0, np.int64)]
    for rows in Exchange(task, _LINKS).received():
        twins, ranks = rows[_TWINS].flatten().to_numpy().reshape(len(rows), -1), rows[RANK].to_numpy()[:, None]
        is_pair = twins < ranks
        if task.split != TRAIN:  # Held-out splits are not compared with each other. Train is first only in an append.
            is_pair &= ranking.are_in(task.split, twins) | ranking.are_in(TRAIN, twins)
        found.append(distinct((twins.astype(np.int64) * task.size + ranks - task.first_rank)[is_pair]))
        if sum(map(len, found)) > 2 * len(found[0]):
            found = [distinct(np.concatenate(found))]
    pairs = distinct(np.concatenate(found))
    task.save(_PAIRS, pairs)
    Inquiry(task, _SHINGLES).ask(distinct(pairs // task.size))
    return [len(pairs)]


def require_room_for_pairs(plan: ExportPlan, counts: Iterable[int]) -> None:
    """Nothing can tell beforehand how many pairs there are. `_scratch` leaves room for a few a document."""
    needed = sum(counts) * (_PAIR_BYTES + _NAMES_A_PAIR * _USUAL_NAME)
    plan.require_room(needed, f"up to {shown_size(needed)} more of scratch space to compare similar documents")


# Next, work out how similar the two documents of each pair really are.


def _shingled(task: Task, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
    shingler, labels = prepared(task.plan, REASON, Shingler), [LABEL] if task.shape.has_label else []
    for documents in task.read([*shingler.columns, *labels], rows):
        sets = sets_of(shingler.parts_of(documents)).to_arrow()
        yield pa.record_batch({_SET: sets} | {name: _comparable(documents[name]) for name in labels})


def _comparable(labels: pa.Array) -> pa.Array:
    """Arrow does not compare lists, which a text with several classes has."""
    return Ragged.from_arrow(labels).to_bytes() if pa.types.is_list(labels.type) else labels


def send_shingles(task: Task) -> None:
    tokens = sum(each.shard.tokens * each.records / each.shard.records for each in task.piece.spans)
    Inquiry(task, _SHINGLES).answer(partial(_shingled, task), tokens * _SENT_A_TOKEN)


def _shingles_of(task: Task, twins: np.ndarray) -> Iterator[pa.RecordBatch]:
    """Those that were sent, and then the others, which are read from the sources. Each batch is in order of rank."""
    ranking, is_left = task.plan.ranking, np.ones(len(twins), bool)
    for answers in Inquiry(task, _SHINGLES).answers():
        is_left[np.searchsorted(twins, answers[RANK].to_numpy())] = False
        yield answers
    left = twins[is_left]
    for place, first in zip(*np.unique(ranking.places_of(left), return_index=True), strict=True):
        split, number = ranking.tasks[place]
        home = Task(task.plan, split, number, task.tick)
        ranks = left[first : np.searchsorted(left, home.first_rank + home.size)]
        for sets in _shingled(home, ranks - home.first_rank):
            yield sets.append_column(RANK, pa.array(ranks[: len(sets)]))
            ranks = ranks[len(sets) :]


def compare_pairs(task: Task) -> None:
    """Saves the pairs that are similar, and asks what becomes of their twins."""
    twins, rows = np.divmod(task.load(_PAIRS), task.size)
    similarities = _similarities(task, twins, rows) if len(rows) else np.zeros(0)
    is_similar = similarities >= task.options.similarity
    task.save(_SIMILAR, pa.record_batch({"row": rows, "twin": twins, "similarity": similarities}).filter(is_similar))
    Inquiry(task, _ORIGINALS).ask(distinct(twins[is_similar]))


def _similarities(task: Task, twins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each pair, `twins` has the rank of the earlier document, ascending, and `rows` the row of the later one."""
    similarities, own_rows = np.zeros(len(rows)), distinct(rows)
    mine, same_split = np.searchsorted(own_rows, rows), task.plan.ranking.are_in(task.split, twins)
    with tempfile.TemporaryFile(dir=task.plan.temporary_folder) as file:
        own, labels = _spooled(_shingled(task, own_rows), file)
        for answers in _shingles_of(task, distinct(twins)):
            ranks, other = answers[RANK].to_numpy(), Ragged.from_arrow(answers[_SET])
            starts, stops = np.searchsorted(twins, ranks), np.searchsorted(twins, ranks, side="right")
            theirs = np.repeat(np.arange(len(ranks)), stops - starts)
            these, found = starts[theirs] + places_in_rows(stops - starts), np.zeros(len(theirs))
            fill_similarities(own.values, _spans(own, mine[these]), other.values, _spans(other, theirs), found)
            if labels:  # As with --dedup, another label makes another record, unless the text is held out.
                differs = pc.not_equal(labels.take(mine[these]), answers[LABEL].take(theirs))
                found[differs.to_numpy(zero_copy_only=False) & same_split[these]] = 0
            similarities[these] = found
    return similarities


def _spooled(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> tuple[Ragged, pa.Array | None]:
    """The shingles go to a file, since a piece of a large export would not fit in memory."""
    lengths, labels = [], []
    with storage.explained("write", "a temporary file"):
        for batch in batches:
            sets = Ragged.from_arrow(batch[_SET])
            file.write(sets.values.data)
            lengths.append(sets.lengths)
            if LABEL in batch.schema.names:
                labels.append(batch[LABEL])
        file.flush()
    values = np.asarray(np.memmap(file, np.uint64, "r"))
    return Ragged(values, offsets_of(np.concatenate(lengths))), pa.concat_arrays(labels) if labels else None


def _spans(sets: Ragged, rows: np.ndarray) -> np.ndarray:
    return np.column_stack([sets.offsets[rows], sets.offsets[rows + 1]])


# Last, drop a document only if it is similar to an earlier one that is kept. Otherwise a long chain of small edits
# would lose all but its first document, however different the last one is.


def mark_originals(task: Task) -> None:
    """An original is similar to no earlier document, and so is sure to be kept."""
    is_original = np.bincount(task.load(_SIMILAR)["row"].to_numpy(), minlength=task.size) == 0

    def fates(asked: np.ndarray) -> Iterator[pa.RecordBatch]:
        for rows, names in task.names(asked):
            yield pa.record_batch({_IS_ORIGINAL: is_original[rows], _NAME: names})

    Inquiry(task, _ORIGINALS).answer(fates)


def settle_piece(task: Task) -> None:
    """Drops the copies of originals. The other documents with twins lie further along a chain."""
    similar = task.load(_SIMILAR).sort_by([("row", "ascending"), ("twin", "ascending")])
    copies = chained = similar.append_column(_NAME, pa.nulls(len(similar), pa.string()))
    if fates := joined(Inquiry(task, _ORIGINALS).answers()):
        rows, told = similar["row"].to_numpy(), np.searchsorted(fates[RANK].to_numpy(), similar["twin"].to_numpy())
        to_originals = np.flatnonzero(fates[_IS_ORIGINAL].to_numpy(zero_copy_only=False)[told])
        firsts = to_originals[np.unique(rows[to_originals], return_index=True)[1]]
        copies, chained = (
            similar.take(pairs).append_column(_NAME, fates[_NAME].take(told[pairs]))
            for pairs in (firsts, np.flatnonzero(~np.isin(rows, rows[firsts])))
        )
    task.save(_SETTLED, (copies, chained))
    task.save(_CHAIN_LINKS, chained.select(["row", "twin"]))


def settle_chains(plan: ExportPlan, _: object) -> None:
    """In a chain, each verdict depends on earlier ones, so one worker gives them all. It reads only pairs of ranks."""
    ranking, kept, count = plan.ranking, np.zeros(0, np.int64), 0
    notes = plan.load_each(_CHAIN_LINKS, ranking.tasks)
    for task, first, links in zip(ranking.tasks, ranking.firsts, notes, strict=False):
        if len(links):
            kept = kept if count + len(links) <= len(kept) else np.resize(kept, 2 * count + len(links))
            drops, twins = np.zeros(len(links), bool), links["twin"].to_numpy()
            count = _follow_chains(links["row"].to_numpy() + first, twins, kept, count, drops)
            _CHAIN_DROPS.save(plan, drops, *task)


@kernel
def _follow_chains(documents: np.ndarray, twins: np.ndarray, kept: np.ndarray, count: int, drops: np.ndarray) -> int:
    """Goes through pairs in order of their documents, and marks each document's first pair whose twin is kept.

    A document with no such pair joins `kept[:count]`, which is ascending. Gives the new count.
    """
    is_dropped = False
    for pair in range(len(documents)):
        low, high = 0, count
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if kept[middle] < twins[pair] else (low, middle)
        if not is_dropped and low < count and kept[low] == twins[pair]:
            drops[pair] = is_dropped = True
        if pair + 1 == len(documents) or documents[pair + 1] != documents[pair]:
            if not is_dropped:
                kept[count], count = documents[pair], count + 1
            is_dropped = False
    return count


def _drops(task: Task) -> pa.RecordBatch:
    """The evidence names a twin that is kept."""
    pairs, chained = task.load(_SETTLED)
    if len(chained):
        pairs = pa.concat_batches([pairs, chained.filter(task.load(_CHAIN_DROPS))])
    percent = pa.array((pairs["similarity"].to_numpy() * 100 + 1e-9).astype(np.int64)).cast(pa.string())
    return verdicts_on(pairs["row"], REASON, pc.binary_join_element_wise(percent, "% similar to ", pairs[_NAME], ""))


def _scratch(plan: ExportPlan, load: Load) -> ScratchUse:
    """The shingles take the place of the band keys. A word is at least a token, as a rule, and its shingle 8 bytes."""
    keys, link = load.documents * BANDS * 16, _rank_type(load.documents).itemsize * (1 + _FIRST + _LATEST)
    passing = max(keys, load.tokens * _SENT_A_TOKEN) + load.new_documents * BANDS * link
    pairs = load.new_documents * (_PAIR_BYTES + _NAMES_A_PAIR * load.name_bytes)
    return ScratchUse(load.documents * (1 + BANDS) * 8, passing, 6, pairs, in_workers=8 * load.tokens)


_SIGN = Stage("Sign", sign_piece, sift_bands, reads_tokens=True)
_STAGES = [
    Stage("LinkBands", link_bucket, frees=(_BAND_KEYS,)),
    Stage("GatherPairs", gather_pairs, require_room_for_pairs, frees=(_LINKS,)),
    Stage("SendShingles", send_shingles),
    Stage("ComparePairs", compare_pairs, frees=(_SHINGLES, _PAIRS)),
    Stage("MarkOriginals", mark_originals),
    Stage("Settle", settle_piece, settle_chains, frees=(_ORIGINALS, _SIMILAR, _CHAIN_LINKS)),
]
SELECTOR: Selector = Selector(
    REASON,
    lambda options: options.near_dedup,
    drops=_drops,
    stages=[*then_for_earlier(_SIGN), *(each._replace(tasks=ExportPlan.all_tasks) for each in _STAGES)],
    prepare=shingler_for,
    facts=[_BAND_KEYS.name],
    scratch=_scratch,
    appends=True,
)
