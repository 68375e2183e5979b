"""Sets a step up once a process, applies it to blocks, and holds it to the ledger."""

import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.counts import Counts
from tokcore.core.errors import StepError
from tokcore.core.per_process import PerProcess
from tokcore.steps.context import checkpoint
from tokcore.steps.reach import with_others_masked
from tokcore.steps.step import Apply, BuiltInStep, Step


class RunnableStep:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._apply = PerProcess(partial(_set_up, step))

    def __call__(self, block: Block, check: Callable[[], None] = lambda: None) -> Block:
        outside = checkpoint.set(check)
        try:
            result = self._applied(replace(block, step=self.step.name))
            if self.step.reach != "text" and self.step.name in result.trail.changed:  # It has given texts back.
                result = with_others_masked(self.step, self._applied, block, result)
        finally:
            checkpoint.reset(outside)
        if self.step.name in result.trail.changed and not isinstance(self.step, BuiltInStep):
            result = replace(result, counts=result.counts + Counts(rewriters=(self.step.name,)))
        return replace(result, step=block.step)

    def _applied(self, block: Block) -> Block:
        result = self._apply.get()(block)
        if _accounted_for(result) != _accounted_for(block) or (result.unit, result.number) != (
            block.unit,
            block.number,
        ):
            raise StepError(
                f"The step {self.step.use} added or removed records uncounted. "
                "Change a block only with its methods keep and with_texts."
            )
        return result


def _accounted_for(block: Block) -> int:
    return len(block.records) + block.counts.total_dropped + block.counts.total_rejected


def _set_up(step: Step) -> Apply:
    files = {name: file for name, file in step.files.items() if not file.is_private}  # Those it reads itself.
    if not any(storage.is_remote(file.path) for file in files.values()):
        return step.set_up({name: file.path for name, file in files.items()})
    scratch = tempfile.TemporaryDirectory(prefix="tokcore-")
    weakref.finalize(step, scratch.cleanup)
    return step.set_up({name: file.on_disk(scratch.name) for name, file in files.items()})
