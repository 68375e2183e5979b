"""Deals one worker's blocks to the writers of their units, and stops the run once it has too many rejects."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from tokcore.core.blocks import Block
from tokcore.core.columns import DRAW, IDS
from tokcore.core.counts import Counts
from tokcore.core.units import Unit
from tokcore.run.options import RejectLimit, WriteOptions
from tokcore.run.receipts import Receipt
from tokcore.run.rejects import stopped_by
from tokcore.run.splits import spread_of, with_draws
from tokcore.run.writing import UnitWriter
from tokcore.shards.folder import Folder


class Destination(NamedTuple):
    folder: Folder
    options: WriteOptions
    definition: str
    limit: RejectLimit
    rejected_already: int = 0  # In the units that are reused.
    hides_rejects: bool = True  # Whether they are logged without their text, which a step might have masked.


class UnitWriters:
    """For one thread. A unit's files are synced or uploaded on a second one, while the first goes on to the next."""

    def __init__(self, destination: Destination, add_rejects: Callable[[int], int] | None = None) -> None:
        """`add_rejects` adds to a count that all workers share, and gives the sum. Without it, only these count."""
        self._destination, self._add_rejects = destination, add_rejects
        self._rejected = 0
        self._open: dict[Unit | None, UnitWriter] = {}
        self._background = ThreadPoolExecutor(1)
        self._finishing: Future[Receipt] | None = None

    def add(self, block: Block) -> Iterator[Receipt]:
        """Yields the receipts that have become ready."""
        if block.unit not in self._open:
            folder, options, definition, *_ = self._destination
            self._open[block.unit] = UnitWriter(folder, options, block.unit, definition)
        if self._destination.options.split and IDS in block.records.schema.names:
            block = self._with_spread(block)
        if block.rejects:
            block = replace(block, rejects=[each.logged(self._destination.hides_rejects) for each in block.rejects])
        was_last = self._open[block.unit].add(block)
        self._count_rejects(block)
        if was_last:
            yield from self._finish(block.unit)

    def finish(self) -> Iterator[Receipt]:
        """Only a user's own strings may be open still, since they have no last block."""
        for unit, writer in list(self._open.items()):
            if unit:
                raise writer.gap_error()
            yield from self._finish(unit)
        yield from self._collect()

    def close(self) -> None:
        """Waits for the unit that is being finished, and deletes the drafts of any other."""
        self._background.shutdown()
        while self._open:
            self._open.popitem()[1].close()

    def _with_spread(self, block: Block) -> Block:
        if DRAW not in block.records.schema.names:  # A user's own pipeline is split by the text that arrives here.
            block = with_draws(block, self._destination.options)
        return replace(block, counts=block.counts + Counts(spread=spread_of(block.records)))

    def _count_rejects(self, block: Block) -> None:
        if first := block.first_reject:
            self._rejected += len(block.rejects)
            in_this_run = self._add_rejects(len(block.rejects)) if self._add_rejects else self._rejected
            rejected, limit = self._destination.rejected_already + in_this_run, self._destination.limit
            if limit.certainly_exceeded(rejected):
                raise stopped_by(first, block.unit, rejected, limit)

    def _finish(self, unit: Unit | None) -> Iterator[Receipt]:
        yield from self._collect()
        self._finishing = self._background.submit(_finished, self._open.pop(unit))

    def _collect(self) -> Iterator[Receipt]:
        finishing, self._finishing = self._finishing, None
        if finishing:
            yield finishing.result()


def _finished(writer: UnitWriter) -> Receipt:
    with contextlib.closing(writer):
        return writer.finish()
