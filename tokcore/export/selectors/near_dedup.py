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
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.export.documents import NUMBER, names_of, origin_columns, read_rows
from tokcore.export.exchange import KEY, RANK, Exchange, Inquiry, Ranking, by_key
from tokcore.export.facts import Fact, facts_of, numbered
from tokcore.export.plan import ExportPlan, Piece
from tokcore.export.selectors.selector import Load, ScratchUse, Selector, all_but, entries_for, prepared, survivors
from tokcore.export.selectors.shingles import BANDS, Shingler, band_keys, fill_similarities, sets_of, shingler_for
from tokcore.export.sieve import Sieve, make_sieve, then_for_earlier
from tokcore.export.standing import published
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
_COPIES = Scratch("copies-of-originals", pa.RecordBatch)  # The similar pairs whose twin is an original.
_CHAINED = Scratch("chained", pa.RecordBatch)  # The similar pairs of the other documents.
_CHAIN_LINKS = Scratch("chain-links", pa.RecordBatch)  # Only the numbers of those.
_CHAIN_DROPS = Scratch("chain-drops", np.ndarray)  # For each of those, whether it drops its document.


# First, find the pairs that are worth comparing: documents whose MinHash signatures agree in a band.


def sign_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    shingler, ranking, exchange = prepared(plan, REASON, Shingler), Ranking(plan), Exchange(plan, _BAND_KEYS)
    threshold, is_kept = plan.options.similarity, survivors(plan, REASON, split, number)
    # What an earlier export dropped is nobody's twin.
    can_pair = published(plan, split, number) if plan.is_earlier(split, number) else is_kept

    def signed(piece: Piece, rows: np.ndarray) -> Iterator[np.ndarray]:
        for documents in read_rows(piece, plan.shape, shingler.columns, rows):
            yield numbered(documents, band_keys(shingler.parts_of(documents), threshold))
            tick(0)

    def keyed() -> Iterator[pa.RecordBatch]:
        about = shingler.lexicon.sha256, shingler.has_masks, shingler.has_bare_turns, threshold
        fact, sieve = Fact(_BAND_KEYS.name, BANDS, signed, about), Sieve(plan, _BAND_KEYS, split, number)
        for facts in facts_of(plan, fact, split, number, np.flatnonzero(is_kept), tick):
            rows, bands = np.nonzero(sieve.passes(facts[:, 1:]) & can_pair[facts[:, :1]])
            ranks = facts[rows, 0].view(np.int64) + ranking.first_of(split, number)
            yield pa.record_batch({KEY: facts[rows, 1 + bands], RANK: ranks})

    exchange.write(ranking.place_of(split, number), keyed(), partial(by_key, exchange.count))


def sift_bands(plan: ExportPlan, _: object) -> None:
    make_sieve(plan, _BAND_KEYS, BANDS)


def _rank_type(documents: int) -> np.dtype:
    """Links can be the largest of the scratch files, and hold only ranks."""
    return np.dtype(np.int32 if documents < 2**31 else np.int64)


def link_bucket(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    ranking, bands = Ranking(plan), Exchange(plan, _BAND_KEYS)
    bucket = ranking.place_of(split, number)

    def links() -> Iterator[pa.RecordBatch]:
        for batches in bands.key_ranges(bucket):
            keys, ranks = np.zeros(0, np.uint64), np.zeros(0, _rank_type(ranking.firsts[-1]))
            for rows in bands.coalesced(batches):
                keys, ranks, found = _linked(keys, ranks, rows)
                yield found.filter(found[RANK].to_numpy() >= ranking.first_new)
                tick(0)

    Exchange(plan, _LINKS).write(bucket, links(), ranking.homes_of)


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


def gather_pairs(plan: ExportPlan, split: str, number: int, tick: Tick) -> list[int]:
    """Saves the piece's pairs once each, and asks for the shingles of their twins. Gives their number."""
    ranking, links, size = Ranking(plan), Exchange(plan, _LINKS), plan.sizes[split][number]
    first = ranking.first_of(split, number)
    found = [np.zeros(0, np.int64)]
    for rows in links.coalesced(links.read(ranking.place_of(split, number))):
        twins, ranks = rows[_TWINS].flatten().to_numpy().reshape(len(rows), -1), rows[RANK].to_numpy()[:, None]
        is_pair = twins < ranks
        if split != TRAIN:  # Held-out splits are not compared with each other. Train comes first only in an append.
            is_pair &= ranking.are_in(split, twins) | ranking.are_in(TRAIN, twins)
        found.append(distinct((twins.astype(np.int64) * size + ranks - first)[is_pair]))
        if sum(map(len, found)) > 2 * len(found[0]):
            found = [distinct(np.concatenate(found))]
        tick(0)
    pairs = distinct(np.concatenate(found))
    _PAIRS.save(plan, pairs, split, number)
    Inquiry(plan, _SHINGLES, split, number).ask(distinct(pairs // size))
    return [len(pairs)]


def require_room_for_pairs(plan: ExportPlan, counts: Iterable[int]) -> None:
    """Nothing can tell beforehand how many pairs there are. `_scratch` leaves room for a few a document."""
    needed = sum(counts) * (_PAIR_BYTES + _NAMES_A_PAIR * _USUAL_NAME)
    plan.require_room(needed, f"up to {shown_size(needed)} more of scratch space to compare similar documents")


def _pairs_of(plan: ExportPlan, split: str, number: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the rank of the earlier document, ascending, and the row of the later one in this piece."""
    return np.divmod(_PAIRS.load(plan, split, number), plan.sizes[split][number])


# Next, work out how similar the two documents of each pair really are.


def _shingled(plan: ExportPlan, split: str, number: int, tick: Tick, rows: np.ndarray) -> Iterator[pa.RecordBatch]:
    shingler, labels = prepared(plan, REASON, Shingler), [LABEL] if plan.shape.has_label else []
    for documents in read_rows(plan.piece(split, number), plan.shape, [*shingler.columns, *labels], rows):
        sets = sets_of(shingler.parts_of(documents)).to_arrow()
        yield pa.record_batch({_SET: sets} | {name: _comparable(documents[name]) for name in labels})
        tick(0)


def _comparable(labels: pa.Array) -> pa.Array:
    """Arrow does not compare lists, which a text with several classes has."""
    return Ragged.from_arrow(labels).to_bytes() if pa.types.is_list(labels.type) else labels


def send_shingles(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    tokens = sum(
        each.shard.tokens * (each.stop - each.start) / each.shard.records for each in plan.piece(split, number).spans
    )
    Inquiry(plan, _SHINGLES, split, number).answer(
        partial(_shingled, plan, split, number, tick), tokens * _SENT_A_TOKEN
    )


def _shingles_of(plan: ExportPlan, split: str, number: int, twins: np.ndarray, tick: Tick) -> Iterator[pa.RecordBatch]:
    """Those that were sent, and then the others, which are read from the sources. Each batch is in order of rank."""
    ranking, is_left = Ranking(plan), np.ones(len(twins), bool)
    for answers in Inquiry(plan, _SHINGLES, split, number).answers():
        is_left[np.searchsorted(twins, answers[RANK].to_numpy())] = False
        yield answers
    left = twins[is_left]
    for home, first, end in zip(ranking.tasks, ranking.firsts, ranking.firsts[1:], strict=False):
        ranks = left[slice(*np.searchsorted(left, [first, end]))]
        for sets in _shingled(plan, *home, tick, ranks - first) if len(ranks) else ():
            yield sets.append_column(RANK, pa.array(ranks[: len(sets)]))
            ranks = ranks[len(sets) :]


def compare_pairs(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Saves the pairs that are similar, and asks what becomes of their twins."""
    twins, rows = _pairs_of(plan, split, number)
    similarities = np.zeros(len(rows))
    if len(rows):
        with tempfile.TemporaryFile(dir=plan.temporary_folder) as file:
            own_rows = distinct(rows)
            own, labels = _spooled(_shingled(plan, split, number, tick, own_rows), file)
            mine, same_split = np.searchsorted(own_rows, rows), Ranking(plan).are_in(split, twins)
            for answers in _shingles_of(plan, split, number, distinct(twins), tick):
                ranks, other = answers[RANK].to_numpy(), Ragged.from_arrow(answers[_SET])
                starts, stops = np.searchsorted(twins, ranks), np.searchsorted(twins, ranks, side="right")
                theirs = np.repeat(np.arange(len(ranks)), stops - starts)
                these, found = starts[theirs] + places_in_rows(stops - starts), np.zeros(len(theirs))
                fill_similarities(own.values, _spans(own, mine[these]), other.values, _spans(other, theirs), found)
                if labels:  # As with --dedup, another label makes another record, unless the text is held out.
                    differs = pc.not_equal(labels.take(mine[these]), answers[LABEL].take(theirs))
                    found[differs.to_numpy(zero_copy_only=False) & same_split[these]] = 0
                similarities[these] = found
                tick(0)
    is_similar = similarities >= plan.options.similarity
    similar = pa.record_batch({"row": rows, "twin": twins, "similarity": similarities}).filter(is_similar)
    _SIMILAR.save(plan, similar, split, number)
    Inquiry(plan, _ORIGINALS, split, number).ask(distinct(twins[is_similar]))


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


def mark_originals(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """An original is similar to no earlier document, and so is sure to be kept."""
    piece, is_original = plan.piece(split, number), all_but(_SIMILAR.load, plan, split, number)

    def fates(rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        for documents in read_rows(piece, plan.shape, origin_columns(plan.shape), rows):
            originals = is_original[documents[NUMBER].to_numpy() - piece.first]
            yield pa.record_batch({_IS_ORIGINAL: originals, _NAME: names_of(documents, piece, split)})
            tick(0)

    Inquiry(plan, _ORIGINALS, split, number).answer(fates)


def settle_piece(plan: ExportPlan, split: str, number: int, tick: Tick) -> None:
    """Drops the copies of originals. The other documents with twins lie further along a chain."""
    similar = _SIMILAR.load(plan, split, number).sort_by([("row", "ascending"), ("twin", "ascending")])
    copies = chained = similar.append_column(_NAME, pa.nulls(len(similar), pa.string()))
    if answers := list(Inquiry(plan, _ORIGINALS, split, number).answers()):
        fates, rows = pa.concat_batches(answers), similar["row"].to_numpy()
        told = np.searchsorted(fates[RANK].to_numpy(), similar["twin"].to_numpy())
        to_originals = np.flatnonzero(fates[_IS_ORIGINAL].to_numpy(zero_copy_only=False)[told])
        firsts = to_originals[np.unique(rows[to_originals], return_index=True)[1]]
        copies, chained = (
            similar.take(pairs).append_column(_NAME, fates[_NAME].take(told[pairs]))
            for pairs in (firsts, np.flatnonzero(~np.isin(rows, rows[firsts])))
        )
    _COPIES.save(plan, copies, split, number)
    _CHAINED.save(plan, chained, split, number)
    _CHAIN_LINKS.save(plan, chained.select(["row", "twin"]), split, number)
    tick(0)


def settle_chains(plan: ExportPlan, _: object) -> None:
    """In a chain, each verdict depends on earlier ones, so one worker gives them all. It reads only pairs of ranks."""
    ranking, kept, count = Ranking(plan), np.zeros(0, np.int64), 0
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


def _dropped(plan: ExportPlan, split: str, number: int) -> pa.RecordBatch:
    """A pair for each dropped document, with a twin that is kept."""
    chained = _CHAINED.load(plan, split, number)
    if len(chained):
        chained = chained.filter(_CHAIN_DROPS.load(plan, split, number))
    return pa.concat_batches([_COPIES.load(plan, split, number), chained])


def _kept_twins(plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    pairs = entries_for(rows, _dropped(plan, split, number))
    percent = pa.array((pairs["similarity"].to_numpy() * 100 + 1e-9).astype(np.int64)).cast(pa.string())
    return pc.binary_join_element_wise(percent, "% similar to ", pairs[_NAME], "")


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
    partial(all_but, _dropped),
    stages=[*then_for_earlier(_SIGN), *(each._replace(tasks=ExportPlan.all_tasks) for each in _STAGES)],
    evidence=_kept_twins,
    prepare=shingler_for,
    sees_survivors=True,
    facts=[_BAND_KEYS.name],
    scratch=_scratch,
    appends=True,
)
