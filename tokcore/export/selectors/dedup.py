"""Drops from train what a held-out split has too. --dedup also drops what repeats an earlier document of its split.

Only the SHA-256 digests and the origins of documents and prompts travel between tasks, each to its digest's bucket.
A bucket gets them in the order of their ranks. In an append, the published documents of train therefore come before
the new held-out ones, and a newcomer that repeats one is dropped from its held-out split.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import IDS, LABEL, LENGTH, TRAINED
from tokcore.core.ragged import Ragged, runs_of
from tokcore.core.schema import END_OF_STRING, Schema
from tokcore.core.stage import Scratch, Stage
from tokcore.export.documents import ids_of
from tokcore.export.exchange import KEY, RANK, Exchange, Sieve, joined, make_sieve, then_for_earlier
from tokcore.export.facts import Fact, facts_of
from tokcore.export.options import ExportOptions
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.selector import Load, ScratchUse, Selector, can_leak, prepared
from tokcore.export.shape import Shape
from tokcore.export.sources import SourceDataset
from tokcore.export.standing import all_verdicts, dropped_earlier, published, verdicts_on
from tokcore.export.task import Task
from tokcore.run.splits import TRAIN

_HELD_OUT_REASON, _DUPLICATE_REASON = "held_out", "duplicate"
_DIGEST, _REST, _SPLIT, _DATASET = "_digest", "_rest", "_split", "_dataset"
_ORIGIN, _TWIN, _KIND = "_origin", "_twin", "_kind"
_CLAIMS = "_claims"  # Whether a document keeps its repeats out of the other side: train, or the held-out splits.
_SHOW_PROMPTS = (TRAINED, "prompt", "messages")
_IN_TRAIN = 0  # The number of that split.
_HELD_OUT_IDS, _HELD_OUT_PROMPT, _DUPLICATE = range(3)  # Of several kinds of repeat, the first is the evidence.
_WORDS = 4  # Of 64 bits, in a digest.

# The exchanges. The first two go to the bucket of each digest, and the third back to the piece of each document.
_DIGESTS = Scratch("digests", pa.RecordBatch)
_PROMPTS = Scratch("prompts", pa.RecordBatch)
_REPEATS = Scratch("repeats", pa.RecordBatch)


def _split_by_prompt(plan: ExportPlan) -> list[int]:
    return prepared(plan, _HELD_OUT_REASON, list[int]) if can_leak(plan.pieces) else []


def digest_piece(task: Task, survivors: np.ndarray) -> None:
    shape, rows = task.shape, np.flatnonzero(survivors)
    others = []  # A duplicate must agree in these columns too. To leak, equal ids are enough.
    if task.options.dedup:
        others = [name for name in shape.columns if name in shape.schema.token_columns]
        if shape.has_label:
            others.append(LABEL)
    fact = Fact(_DIGESTS.name, _WORDS * (2 if others else 1), depends_on=others)
    digests = facts_of(task, fact, rows, [IDS, *others], partial(_digests, others))
    Exchange(task, _DIGESTS).send_by_key(_keyed(task, _DIGESTS, digests))
    if sources := _split_by_prompt(task.plan):
        fact = Fact(_PROMPTS.name, _WORDS, shows_progress=False)
        columns = [IDS, _prompt_column(shape.schema) or TRAINED]
        digests = facts_of(task, fact, rows, columns, partial(_prompt_digests, shape))
        prompts = _keyed(task, _PROMPTS, (each[each[:, 1:].any(axis=1)] for each in digests))
        if task.split != TRAIN:
            prompts = (each.filter(np.isin(each[_DATASET], sources)) for each in prompts)
        Exchange(task, _PROMPTS).send_by_key(prompts)


def make_sieves(plan: ExportPlan, _: object) -> None:
    for files in (_DIGESTS, _PROMPTS) if _split_by_prompt(plan) else (_DIGESTS,):
        make_sieve(plan, files, 1)


def _digests(others: list[str], documents: pa.RecordBatch) -> np.ndarray:
    """One of the ids, and if there are other columns, one of those together with the ids."""
    digests = [sha256_of_each(_joined(documents[LENGTH].cast(pa.string()), documents[IDS]))]
    if others:
        digests.append(sha256_of_each(_joined(digests[0], *(_as_bytes(documents, name) for name in others))))
    return np.hstack(list(map(as_words, digests)))


def _prompt_digests(shape: Shape, documents: pa.RecordBatch) -> np.ndarray:
    """A record that has no prompt gets zeros."""
    sizes = _prompt_sizes(documents, shape.schema)
    return as_words(sha256_of_each(ids_of(documents, shape).head(sizes).to_bytes())) * (sizes > 0)[:, None]


def _prompt_column(schema: Schema) -> str | None:
    """The column that shows where a record's prompt ends."""
    return next((name for name in (*schema.loss_masks, *schema.content_columns) if name in _SHOW_PROMPTS), None)


def _prompt_sizes(documents: pa.RecordBatch, schema: Schema) -> np.ndarray:
    """A prompt is what comes before the first trained token, or without tokens before the first answer."""
    if schema.sequences:
        runs = runs_of(Ragged.from_arrow(documents[TRAINED]).head(documents[LENGTH].to_numpy()))
        return np.where(runs.lengths > 1, runs.values[runs.offsets[:-1]], 0)
    if _prompt_column(schema) == "prompt":
        return pc.binary_length(schema.content_of(documents, ["prompt"])).to_numpy()
    return pc.find_substring(documents[IDS], f"{END_OF_STRING}assistant{END_OF_STRING}").to_numpy().clip(0)


def _keyed(task: Task, files: Scratch[pa.RecordBatch], digests: Iterable[np.ndarray]) -> Iterator[pa.RecordBatch]:
    """Rows for an exchange, from a piece's digests."""
    is_train, spans, sieve = task.split == TRAIN, task.piece.spans, Sieve(task, files)
    datasets = np.repeat(np.array([each.dataset for each in spans], np.int32), [each.records for each in spans])
    claims = published(task) if is_train else ~dropped_earlier(task, [_HELD_OUT_REASON])
    code = _IN_TRAIN if is_train else 1 + list(task.plan.pieces).index(task.split)
    for found in filter(len, (each[sieve.passes(each[:, 1])] for each in digests)):
        rows = found[:, 0].astype(np.int64)
        origins = pa.nulls(len(rows), pa.string())
        if task.options.dedup or task.is_earlier or not is_train:  # Or else no document can be named as its repeat.
            origins = pa.concat_arrays([names for _, names in task.names(rows)])
        columns = {
            KEY: found[:, 1],
            _DIGEST: _from_words(found[:, 1 : 1 + _WORDS]),
            RANK: rows + task.first_rank,
            _SPLIT: np.full(len(rows), code, np.uint16),
            _DATASET: datasets[rows],
            _CLAIMS: claims[rows],
            _ORIGIN: origins,
        }
        rest = found[:, 1 + _WORDS :]
        yield pa.record_batch(columns | {_REST: _from_words(rest)} if rest.size else columns)


def as_words(digests: pa.Array) -> np.ndarray:
    words = np.frombuffer(digests.buffers()[1], "<u8", _WORDS * len(digests), 8 * _WORDS * digests.offset)
    return words.reshape(-1, _WORDS)


def _from_words(words: np.ndarray) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(8 * _WORDS), len(words), [None, pa.py_buffer(words.tobytes())])


def _as_bytes(documents: pa.RecordBatch, name: str) -> pa.Array:
    values = documents[name]
    if name != LABEL:
        return Ragged.from_arrow(values).to_bytes()
    is_plain = pa.types.is_integer(values.type) and not values.null_count
    return values.cast(pa.string()) if is_plain else pa.array(map(repr, values.to_pylist()), pa.large_string())


def _joined(*parts: pa.Array) -> pa.Array:
    """Equal lengths of ids mean equal lengths of every per-token column, so no part can run into the next."""
    binary = pa.large_binary()
    return pc.binary_join_element_wise(*(part.cast(binary) for part in parts), pa.scalar(b":", binary))


def sha256_of_each(contents: pa.Array) -> pa.Array:
    # Arrow has no cryptographic hash, and a weaker one would let different documents pass as equal.
    data = b"".join([hashlib.sha256(each).digest() for each in contents.to_pylist()])
    return pa.Array.from_buffers(pa.binary(32), len(contents), [None, pa.py_buffer(data)])


def find_repeats(task: Task) -> None:
    """Finds the repeats in a bucket of digests, and sends each back to its piece."""
    prompts = _repeated_prompts(task) if _split_by_prompt(task.plan) else ()
    Exchange(task, _REPEATS).send_to_new(chain(_repeated_ids(task), prompts))


def _repeats(rows: pa.RecordBatch, twins: pa.Array, kind: int) -> pa.RecordBatch:
    """Those of the rows that have a twin."""
    found = pa.record_batch({RANK: rows[RANK], _TWIN: twins, _KIND: np.full(len(rows), kind, np.int8)})
    return found.filter(twins.is_valid())


def _are_train(rows: pa.RecordBatch) -> np.ndarray:
    return rows[_SPLIT].to_numpy() == _IN_TRAIN


def _repeated_ids(task: Task) -> Iterator[pa.RecordBatch]:
    for batches in Exchange(task, _DIGESTS).key_ranges():
        seen, claimed, is_trains = Firsts(), Firsts(), np.zeros(0, bool)
        for rows in batches:
            if can_leak(task.plan.pieces):
                claims = rows.filter(rows[_CLAIMS])
                is_repeat, _ = claimed.add(claims[_DIGEST], claims[_ORIGIN])
                is_trains = np.append(is_trains, _are_train(claims)[~is_repeat])
                places = pc.index_in(rows[_DIGEST], claimed.digests)
                leaks = pc.not_equal(pa.array(is_trains).take(places), _are_train(rows))
                yield _repeats(rows.filter(leaks), claimed.origins.take(places.filter(leaks)), _HELD_OUT_IDS)
            if task.options.dedup:
                words = as_words(rows[_REST if _REST in rows.schema.names else _DIGEST]).copy()
                words[:, -1] ^= rows[_SPLIT].to_numpy()  # So that only those of one split are equal.
                is_repeat, in_seen = seen.add(_from_words(words), rows[_ORIGIN])
                yield _repeats(rows.filter(is_repeat), seen.origins.take(in_seen[is_repeat]), _DUPLICATE)


def _repeated_prompts(task: Task) -> Iterator[pa.RecordBatch]:
    """A prompt is not held out if its own source trains on it too.

    Otherwise all conversations that open with the assistant's greeting would go: their prompt is just the system's.
    Each range of keys is read three times: for the held-out prompts, for those that train has, and to judge them all.
    """
    for first, second, third in zip(*(Exchange(task, _PROMPTS).key_ranges() for _ in range(3)), strict=True):
        held_out, in_shards, owners = Firsts(), Firsts(), np.zeros(0, np.int32)
        for rows in first:
            claims = rows.filter(pc.and_(rows[_CLAIMS], ~_are_train(rows)))
            is_repeat, _ = held_out.add(claims[_DIGEST], claims[_ORIGIN])
            owners = np.append(owners, claims[_DATASET].to_numpy()[~is_repeat])
        is_trained = np.zeros(len(owners), bool)
        for rows in second:
            found = pc.index_in(rows[_DIGEST], held_out.digests)
            is_met = pc.and_(found.is_valid(), _are_train(rows))
            places, train = found.filter(is_met).to_numpy(), rows.filter(is_met)
            is_trained[places[owners[places] == train[_DATASET].to_numpy()]] = True
            train = train.filter(train[_CLAIMS])
            in_shards.add(train[_DIGEST], train[_ORIGIN])
        digests, origins = held_out.digests.filter(~is_trained), held_out.origins.filter(~is_trained)
        rivals = in_shards.origins.take(pc.index_in(digests, in_shards.digests))  # The published ones win.
        origins = pc.if_else(rivals.is_valid(), None, origins)
        for rows in third:
            places = pc.index_in(rows[_DIGEST], digests)
            twins = pc.if_else(_are_train(rows), origins.take(places), rivals.take(places))
            yield _repeats(rows, twins, _HELD_OUT_PROMPT)


class Firsts:
    """Each distinct digest so far, with the origin of the first document that had it."""

    def __init__(self, origin_type: pa.DataType | None = None) -> None:
        self.digests, self.origins = pa.array([], pa.binary(32)), pa.array([], origin_type or pa.string())

    def add(self, digests: pa.Array, origins: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Gives whether each was seen before, and its place among the distinct ones."""
        # Codes are given out in order, so a digest is new where its code is the highest so far.
        coded, known = pa.concat_arrays([self.digests, digests]).dictionary_encode(), len(self.digests)
        codes = coded.indices.to_numpy()[known:]
        is_repeat = codes <= np.maximum.accumulate(np.concatenate([[known - 1], codes]))[:-1]
        self.digests, self.origins = coded.dictionary, pa.concat_arrays([self.origins, origins.filter(~is_repeat)])
        return is_repeat, codes


def _drops(reason: str, task: Task) -> pa.RecordBatch:
    """The piece's documents that would leak, or else those that repeat an earlier one of their split."""
    batches = Exchange(task, _REPEATS).received()
    own = (rows.filter((rows[_KIND].to_numpy() == _DUPLICATE) == (reason == _DUPLICATE_REASON)) for rows in batches)
    if not (repeats := joined(own)):
        return all_verdicts([])
    repeats = repeats.sort_by(_KIND)
    ranks, firsts = np.unique(repeats[RANK].to_numpy(), return_index=True)
    repeats = repeats.take(firsts)
    verbs = pc.if_else(pc.equal(repeats[_KIND], _HELD_OUT_PROMPT), "has the prompt of", "repeats")
    return verdicts_on(ranks - task.first_rank, reason, pc.binary_join_element_wise(verbs, repeats[_TWIN], " "))


def _sources_split_by_prompt(sources: Sequence[SourceDataset], options: ExportOptions, shape: Shape) -> list[int]:
    """The sources whose held-out prompts the others must not train on: those that were split by their prompts."""
    if sum(bool(_prompt_column(each.schema)) for each in sources) < 2:
        return []
    return [n for n, each in enumerate(sources) if _prompt_column(each.schema) and not each.manifest.settings.split_by]


def _scratch(plan: ExportPlan, load: Load) -> ScratchUse:
    """A document has two digests at most, and one for its prompt. Each can make a repeat, which names its twin."""
    schema = plan.shape.schema
    has_prompts = bool(_prompt_column(schema))
    digests = 1 + (len(schema.token_columns) > 1 or plan.shape.has_label) + has_prompts
    repeats = load.new_documents * (1 + has_prompts + plan.options.dedup) * (16 + load.name_bytes)
    sent = load.documents * digests * (60 + load.name_bytes)
    return ScratchUse(load.documents * digests * 40, sent, 3, repeats)


DUPLICATE = Selector(
    _DUPLICATE_REASON,
    lambda options: options.dedup,
    drops=partial(_drops, _DUPLICATE_REASON),
    stages=[
        *then_for_earlier(Stage("Digest", digest_piece, make_sieves, reads_tokens=True)),
        Stage("FindRepeats", find_repeats, tasks=ExportPlan.all_tasks, frees=(_DIGESTS, _PROMPTS)),
    ],
    facts=(_DIGESTS.name, _PROMPTS.name),
    scratch=_scratch,
    appends=True,
)
# It shares those stages. Even one source can leak, since truncation, a step or the tokenizer can make two texts equal.
HELD_OUT = DUPLICATE._replace(
    reason=_HELD_OUT_REASON,
    is_wanted=lambda options: True,
    drops=partial(_drops, _HELD_OUT_REASON),
    prepare=_sources_split_by_prompt,
    needs_held_out=True,
)
