"""The graph of `tokcore elmo`: select lines, number them, and then write a file for each."""

from collections.abc import Iterator
from functools import partial

import apache_beam as beam

from tokcore.core.units import Unit
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading
from tokcore.tools.elmo import KeptLines, Script
from tokcore_beam.graph import ForEach, Gather, Spread
from tokcore_beam.transforms import read_units
from tokcore_beam.work import Supervision


def build(pipeline: beam.Pipeline, supervision: Supervision, script: Script, units: list[Unit]) -> beam.PCollection:
    return (
        pipeline
        | "ReadUnits" >> Spread(units.copy, supervision)
        | "ReadBlocks" >> read_units(Reading(ReadOptions(input_format="text")), supervision)
        | "SelectLines" >> ForEach(script.select, supervision)
        | "NumberLines" >> Gather(script.number, supervision)
        | "ListParts" >> Spread(script.parts, supervision)
        | "WriteBins" >> ForEach(partial(_write_bins, script, supervision), supervision)
    )


def _write_bins(script: Script, supervision: Supervision, part: KeptLines) -> Iterator[int]:
    yield from script.write_bins(part)
    supervision.advance(part.input_bytes)
