"""The graph of `tokcore vocab`. Words are counted within each block, and only counts are shuffled."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam

from tokcore.core.blocks import Block
from tokcore.core.units import Unit
from tokcore.sources.reader import Reading
from tokcore.tools.options import VocabRequest
from tokcore.tools.vocab import WordCounts, count_block, keep_commonest
from tokcore_beam.graph import ForEach, Spread
from tokcore_beam.transforms import read_units
from tokcore_beam.work import Supervision


class _AddTallies(beam.CombineFn):
    def create_accumulator(self) -> WordCounts:
        return WordCounts()

    def add_input(self, total: WordCounts, tally: WordCounts) -> WordCounts:
        return total.add(tally)

    def merge_accumulators(self, tallies: Iterable[WordCounts]) -> WordCounts:
        return WordCounts.of_all(tallies)

    def compact(self, total: WordCounts) -> WordCounts:
        return total.add_up()

    def extract_output(self, total: WordCounts) -> WordCounts:
        return total.add_up()


def build(
    pipeline: beam.Pipeline, supervision: Supervision, request: VocabRequest, units: list[Unit], reading: Reading
) -> beam.PCollection:
    """Gives the commonest words of each share."""
    return (
        pipeline
        | "ReadUnits" >> Spread(units.copy, supervision)
        | "ReadBlocks" >> read_units(reading, supervision)
        | "CountWords" >> ForEach(partial(_count, request, supervision), supervision, tuple[int, Any])
        | "AddUp" >> beam.CombinePerKey(_AddTallies())
        | "KeepCommonest" >> ForEach(lambda share: [keep_commonest(request.size, share[1])], supervision)
    )


def _count(request: VocabRequest, supervision: Supervision, block: Block) -> Iterator[tuple[int, WordCounts]]:
    yield from count_block(request, block)
    supervision.advance(block.input_bytes)
