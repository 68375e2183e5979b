"""Whether what a user's steps read for an earlier unit is still as it was."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

import msgspec

from tokcore.core.notes import Notes, Read
from tokcore.run.receipts import Receipt
from tokcore.steps.function.step import FunctionStep
from tokcore.steps.function.watching import COMPARED, as_written, shown_name, state_of
from tokcore.steps.step import Step


class StepReads:
    def __init__(self, steps: Sequence[Step], published: Callable[[], Iterable[Receipt]]) -> None:
        self._steps = [step for step in steps if isinstance(step, FunctionStep)]
        self._published = published
        self._state_of, self._change_in = cache(state_of), cache(self._first_change)
        self.changes: set[str] = set()  # Why units are done again, as phrases.

    def still_hold(self, receipt: Receipt) -> bool:
        if change := self._steps and self._change_in(receipt.notes.reads):
            self.changes.add(change)
        return not change

    @cached_property
    def _written(self) -> set[Read]:
        """By any unit, since a step may write its log for only a few records."""
        return {read for receipt in self._published() for read in receipt.notes.reads if read.kind == "wrote"}

    def _first_change(self, reads: tuple[Read, ...]) -> str | None:
        return next((f"{step.use} {change}" for step in self._steps for change in self._changes(step, reads)), None)

    def _changes(self, step: FunctionStep, reads: tuple[Read, ...]) -> Iterable[str]:
        own = [read for read in reads if read.step == step.key]
        if not own:
            yield "ran under a version of tokcore that did not note what it reads"
        for read in own:
            if step.assume_stable and read.kind in ("unknown", "variable"):
                continue
            if read.kind == "unknown":
                yield f"{read.name}, so its results may differ. If they cannot, give it assume_stable=true"
            elif read.kind in COMPARED and self._state_of(read.kind, read.name, step.folder) != read.state:
                yield f"reads {shown_name(read)}, which has changed"
        for read in sorted({read for read in own if read.kind == "named"} ^ set(step.named)):
            if (written := as_written(step.key, read.name)) not in own and written not in self._written:
                yield f"names {shown_name(read)}, which has changed"


def fingerprint_with(planned: str, notes: Notes) -> str:
    """What the steps read is known only after the work. The first half stays, for a commit to know its manifest by."""
    known = set(notes.reads)
    reads = [read for read in notes.reads if read.state and as_written(read.step, read.name) not in known]
    return planned[:32] + hashlib.sha256(msgspec.json.encode(reads)).hexdigest()[:32] if reads else planned
