"""What may be quoted of a job's input. Whatever a step masks or excludes is in no log, list or report.

Everything that shows a record's text as it was read asks here first.
"""

from collections.abc import Sequence
from pkgutil import resolve_name

from tokcore.core.blocks import block_of_strings
from tokcore.core.counts import Counts
from tokcore.steps import BUILT_IN
from tokcore.steps.loader import built_in_step
from tokcore.steps.options import StepCall
from tokcore.steps.step import StepRecord


class NoText(Exception):
    """The message says why."""


def hides_rejects(steps: Sequence[StepRecord]) -> bool:
    """No step has seen a rejected record, and a user's own may mask anything."""
    return any(_hides(step) != "nothing" for step in steps)


def _hides(step: StepRecord) -> str | None:
    """None for a user's own step."""
    return resolve_name(BUILT_IN[step.use]).hides if step.use in BUILT_IN else None


def early_filters(steps: Sequence[StepRecord]) -> list[StepRecord]:
    """The steps that can drop a record before an `exclude` step has seen it."""
    last = max((place for place, step in enumerate(steps) if _hides(step) == "records"), default=0)
    return [step for step in steps[:last] if _hides(step) in (None, "nothing")]


class Discretion:
    """For the records that a job's steps dropped."""

    def __init__(self, steps: Sequence[StepRecord], counts: Counts, is_edited: bool = False) -> None:
        """`is_edited` is for a pipeline in which a transform of the user's changed the records."""
        self._excluders = [step.use for step in steps if _hides(step) == "records"]
        masks = (step for step in steps if _hides(step) == "text")
        self._masks = [built_in_step(StepCall(step.use, step.options, "")).set_up({}) for step in masks]
        self._why_not = "the pipeline changed its records, and may mask something in it" if is_edited else None
        if early := early_filters(steps):
            excluder = self._excluders[-1]
            self._why_not = f"it may be one that {excluder} would have dropped; put that step before {early[0].use}"
        # tokcore never runs code that a manifest names, so it cannot mask as a user's step would.
        if rewriters := {*counts.changed, *counts.rewriters} - BUILT_IN.keys():
            self._why_not = f"the step {max(rewriters)} rewrites texts, and may mask something in it"

    def require_quotable(self, reason: str) -> None:
        if reason.partition(":")[0] in self._excluders:
            raise NoText("an excluded record is never quoted")
        if self._why_not:
            raise NoText(self._why_not)

    def masked(self, text: str) -> str:
        block = block_of_strings([text])
        for mask in self._masks:
            block = mask(block)
        return block.texts[0].as_py()
