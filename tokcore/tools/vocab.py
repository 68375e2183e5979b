"""Counts a corpus's words, for `tokcore train-tokenizer` and for `tokcore vocab`, which writes the commonest for TFDS.

Words are counted within each unit, into Arrow tables of `word` and `count`, and only those are shuffled. The words are
divided into shares, each of which one worker adds up. The commonest words of all shares make the vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.exchanges import BETWEEN_MESSAGES
from tokcore.core.columns import text_columns
from tokcore.core.counts import Counts, Reject
from tokcore.core.errors import InputError
from tokcore.core.ragged import Ragged
from tokcore.core.stage import Tick
from tokcore.core.units import Unit
from tokcore.encoders.kernels.tally import tally
from tokcore.encoders.tfds import Tokenizer, TokenTextEncoder
from tokcore.encoders.tfds_engines import Splitter, lowercased
from tokcore.run.options import RejectLimit
from tokcore.run.receipts import stopped_by
from tokcore.sources.reader import Reading, read_unit
from tokcore.steps.execution import RunnableStep
from tokcore.tools.options import VocabRequest

_SCHEMA = pa.schema([("word", pa.large_string()), ("count", pa.int64())])
SHARES = 16  # So many workers can add up counts at once, and each holds that part of the distinct words.
_LEAST_ROWS_TO_ADD = 1 << 15
_MOST_ROWS_HELD = 1 << 20  # By a task, before it hands them on.

Choice = Callable[[pa.Table], pa.Table]  # Keeps some of the counted words.


def table_of(words: pa.Array, counts: pa.Array | np.ndarray) -> pa.Table:
    return pa.table([words, counts], schema=_SCHEMA)


def count_plain_words(lowercase: bool, texts: pa.Array) -> pa.Table:
    counted = Splitter(Tokenizer()).split(lowercased(texts) if lowercase else texts).strings().value_counts()
    return table_of(*counted.flatten())


def _divide(counts: pa.Table) -> Iterator[pa.Table]:
    """A word goes to the same share on every machine: the sum of its bytes decides."""
    words = Ragged.from_bytes(counts["word"].combine_chunks())
    share_of = np.add.reduceat(words.values, words.offsets[:-1], dtype=np.int64) % SHARES
    return (counts.filter(share_of == share) for share in range(SHARES))


def _summed(counts: Sequence[pa.Table]) -> pa.Table:
    if len(counts) == 1:
        return counts[0]
    joined = pa.concat_tables([_SCHEMA.empty_table(), *counts])
    words, sums = tally(Ragged.from_bytes(joined["word"].combine_chunks()), joined["count"].to_numpy())
    return table_of(words.to_bytes().view(pa.large_string()), sums)


def commonest(size: int, counts: pa.Table) -> pa.Table:
    """Words that are equally common go in the order of their code points."""
    return counts.take(pc.sort_indices(counts, [("count", "descending"), ("word", "ascending")])[:size])


def _words_in(counts: pa.Table) -> int:
    return pc.sum(counts["count"], min_count=0).as_py()


class Summary(msgspec.Struct, frozen=True):
    read: int  # Records.
    dropped: dict[str, int]
    rejected: dict[str, int]
    words: int
    distinct: int
    kept: int  # Of the distinct words.
    covered: int  # Of all the words.
    vocab_size: int = 0


@dataclass
class WordCounts:
    tables: list[pa.Table] = field(default_factory=list)
    records: Counts = field(default_factory=Counts)
    example: tuple[Reject, Unit | None] | None = None
    # How many there were before only the commonest were kept. Until then, both are 0.
    words: int = 0
    distinct: int = 0

    @classmethod
    def of_all(cls, tallies: Iterable["WordCounts"]) -> "WordCounts":
        total = cls()
        for each in tallies:
            total.add(each)
        return total

    def add(self, other: "WordCounts") -> "WordCounts":
        self.tables += other.tables
        self.records += other.records
        self.example = self.example or other.example
        self.words += other.words
        self.distinct += other.distinct
        # Adding up costs as much as all the rows, so it waits until the new ones outnumber the old.
        if self.tables and sum(map(len, self.tables)) > 2 * len(self.tables[0]) + _LEAST_ROWS_TO_ADD:
            self.add_up()
        return self

    def add_up(self) -> "WordCounts":
        self.tables = [_summed(self.tables)]
        return self


class Counting(NamedTuple):
    reading: Reading
    steps: Sequence[RunnableStep]
    count: Callable[[pa.Array], pa.Table]
    max_rejects: str | int
    hides_rejects: bool


def count_unit(counting: Counting, unit: Unit, tick: Tick) -> Iterator[tuple[int, WordCounts]]:
    """Yields its counts, by share."""
    limit, held = RejectLimit(counting.max_rejects), WordCounts()
    for block in read_unit(unit, counting.reading):
        size = block.input_bytes
        for step in counting.steps:
            block = step(block, lambda: tick(0))
        held.records += block.counts
        if first := block.first_reject:
            held.example = held.example or (first.logged(counting.hides_rejects), unit)
            if limit.certainly_exceeded(held.records.total_rejected):
                raise stopped_by(*held.example, held.records.total_rejected, limit)
        held.tables += map(counting.count, _texts_in(block.records, counting.reading))
        if sum(map(len, held.tables)) > _MOST_ROWS_HELD:
            yield from _by_share(held)
            held = WordCounts()
        tick(size)
    yield from _by_share(held)


def _texts_in(records: pa.RecordBatch, reading: Reading) -> list[pa.Array]:
    """All that a run would hand to its tokenizer. A conversation gives each of its messages by itself."""
    columns = [records[name] for name in text_columns() if name in records.schema.names]
    if reading.options.reads_conversations:
        return [pc.split_pattern(each, BETWEEN_MESSAGES).flatten() for each in columns]
    return columns


def _by_share(held: WordCounts) -> Iterator[tuple[int, WordCounts]]:
    for share, table in enumerate(_divide(_summed(held.tables))):
        yield share, WordCounts([table]) if share else WordCounts([table], held.records, held.example)


def keep_best(choose: Choice, share: WordCounts) -> WordCounts:
    (counts,) = share.tables
    return WordCounts([choose(counts)], share.records, share.example, _words_in(counts), len(counts))


def gathered(shares: Iterable[WordCounts], max_rejects: str | int, choose: Choice) -> tuple[pa.Table, Summary]:
    """The words that are chosen from all the shares."""
    whole, limit = WordCounts.of_all(shares), RejectLimit(max_rejects)
    records = whole.records
    if whole.example and limit.exceeded(records.total_rejected, records.read):
        raise stopped_by(*whole.example, records.total_rejected, limit)
    best = choose(pa.concat_tables([_SCHEMA.empty_table(), *whole.tables]))
    if not best:
        cure = f"The steps dropped {records.total_dropped:,}" if records.dropped else "Check --input and --text-field"
        raise InputError(f"Found no word in {records.read:,} records. {cure}.")
    ledger = records.read, records.dropped, records.rejected
    return best, Summary(*ledger, whole.words, whole.distinct, kept=len(best), covered=_words_in(best))


def write_vocabulary(request: VocabRequest, shares: Iterable[WordCounts]) -> Summary:
    best, summary = gathered(shares, request.max_rejects, partial(commonest, request.size))
    encoder = TokenTextEncoder(best["word"].to_pylist(), request.oov_buckets, lowercase=request.lowercase)
    encoder.save_to_file(request.path.removesuffix(".tokens"))
    return msgspec.structs.replace(summary, vocab_size=encoder.vocab_size)
