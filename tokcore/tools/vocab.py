"""`tokcore vocab`: counts a corpus's words, and writes the commonest for TFDS's token encoder.

Words are counted within each block, into Arrow tables of `word` and `count`, and only those are shuffled. The words are
divided into shares, each of which one worker adds up. The commonest words of all shares make the vocabulary.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import PAIR, TEXT
from tokcore.core.counts import Counts, Reject
from tokcore.core.errors import InputError
from tokcore.core.ragged import Ragged
from tokcore.core.stage import Tick
from tokcore.core.units import Unit
from tokcore.encoders.tfds import Tokenizer, TokenTextEncoder
from tokcore.encoders.tfds_engines import Splitter, lowercased
from tokcore.run.options import RejectLimit
from tokcore.run.receipts import stopped_by
from tokcore.sources.reader import Reading, read_unit
from tokcore.tools.options import VocabRequest

_SCHEMA = pa.schema([("word", pa.large_string()), ("count", pa.int64())])
_SHARES = 16  # So many workers can add up counts at once, and each holds that part of the distinct words.
_LEAST_ROWS_TO_ADD = 1 << 15


def _count_words_in(texts: pa.Array, lowercase: bool) -> pa.Table:
    counted = Splitter(Tokenizer()).split(lowercased(texts) if lowercase else texts).strings().value_counts()
    return pa.table(counted.flatten(), schema=_SCHEMA)


def _divide(counts: pa.Table, shares: int) -> Iterator[pa.Table]:
    """A word goes to the same share on every machine: the sum of its bytes decides."""
    words = Ragged.from_bytes(counts["word"].combine_chunks())
    share_of = np.add.reduceat(words.values, words.offsets[:-1], dtype=np.int64) % shares
    return (counts.filter(share_of == share) for share in range(shares))


def _summed(counts: Sequence[pa.Table]) -> pa.Table:
    if len(counts) == 1:
        return counts[0]
    groups = pa.concat_tables([_SCHEMA.empty_table(), *counts]).group_by("word", use_threads=False)
    totals = groups.aggregate([("count", "sum")])
    return pa.table([totals["word"], totals["count_sum"]], schema=_SCHEMA)


def _commonest(counts: pa.Table, size: int) -> pa.Table:
    """Words that are equally common go in the order of their code points."""
    return counts.take(pc.sort_indices(counts, [("count", "descending"), ("word", "ascending")])[:size])


def _words_in(counts: pa.Table) -> int:
    return pc.sum(counts["count"], min_count=0).as_py()


class Summary(msgspec.Struct, frozen=True):
    read: int  # Records.
    rejected: dict[str, int]
    words: int
    distinct: int
    kept: int  # Of the distinct words.
    covered: int  # Of all the words.
    vocab_size: int


@dataclass
class WordCounts:
    tables: list[pa.Table] = field(default_factory=list)
    records: Counts = field(default_factory=Counts)
    example: tuple[Reject, Unit | None] | None = None

    @classmethod
    def of_all(cls, tallies: Iterable["WordCounts"]) -> "WordCounts":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    def add(self, other: "WordCounts") -> "WordCounts":
        self.tables += other.tables
        self.records += other.records
        self.example = self.example or other.example
        # Adding up costs as much as all the rows, so it waits until the new ones outnumber the old.
        if self.tables and sum(map(len, self.tables)) > 2 * len(self.tables[0]) + _LEAST_ROWS_TO_ADD:
            self.add_up()
        return self

    def add_up(self) -> "WordCounts":
        self.tables = [_summed(self.tables)]
        return self


class Best(NamedTuple):
    tally: WordCounts  # With only the commonest words of one share.
    words: int
    distinct: int


def count_unit(request: VocabRequest, reading: Reading, unit: Unit, tick: Tick) -> Iterator[tuple[int, WordCounts]]:
    """Yields each block's counts, by share."""
    for block in read_unit(unit, reading):
        yield from _count_block(request, block)
        tick(block.input_bytes)


def _count_block(request: VocabRequest, block: Block) -> Iterator[tuple[int, WordCounts]]:
    limit, first = RejectLimit(request.max_rejects), block.first_reject
    example = (first, block.unit) if first else None
    if example and limit.certainly_exceeded(len(block.rejects)):
        raise stopped_by(*example, len(block.rejects), limit)
    columns = [block.records[name] for name in (TEXT, PAIR) if name in block.records.schema.names]
    counts = _summed([_count_words_in(texts, request.lowercase) for texts in columns])
    for share, table in enumerate(_divide(counts, _SHARES)):
        yield share, WordCounts([table]) if share else WordCounts([table], block.counts, example)


def keep_commonest(size: int, tally: WordCounts) -> Best:
    (counts,) = tally.tables
    best = WordCounts([_commonest(counts, size)], tally.records, tally.example)
    return Best(best, _words_in(counts), len(counts))


def write_vocabulary(request: VocabRequest, found: Iterable[Best]) -> Summary:
    shares, limit = list(found), RejectLimit(request.max_rejects)
    whole = WordCounts.of_all(share.tally for share in shares)
    if whole.example and limit.exceeded(whole.records.total_rejected, whole.records.read):
        raise stopped_by(*whole.example, whole.records.total_rejected, limit)
    best = _commonest(pa.concat_tables(whole.tables), request.size)
    if not best:
        raise InputError(f"Found no word in {whole.records.read:,} records. Check --input and --text-field.")
    encoder = TokenTextEncoder(best["word"].to_pylist(), request.oov_buckets, lowercase=request.lowercase)
    encoder.save_to_file(request.path.removesuffix(".tokens"))
    return Summary(
        read=whole.records.read,
        rejected=whole.records.rejected,
        words=sum(share.words for share in shares),
        distinct=sum(share.distinct for share in shares),
        kept=len(best),
        covered=_words_in(best),
        vocab_size=encoder.vocab_size,
    )
