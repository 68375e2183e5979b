"""Settles, before any work, which fields a job's steps add, so that every shard has the same columns.

A user's step shows its fields in a trial on the input's first records. The manifest records them, and later runs of the
same job take them from there.
"""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain as joined
from itertools import count, islice, zip_longest
from typing import Any

from tokcore.core.blocks import Block
from tokcore.core.columns import is_within
from tokcore.core.counts import Counts
from tokcore.core.errors import StepError
from tokcore.core.units import InputFile, Unit
from tokcore.run.chain import TextChain
from tokcore.sources.reader import Reading, missing_fields, plan_units, read_unit
from tokcore.steps.added_fields import inferred_type
from tokcore.steps.execution import RunnableStep
from tokcore.steps.step import Step, StepRecord, step_differences

# A trial ends when the step has kept enough records and each field has had a value, or else at one of the limits.
_ENOUGH_KEPT, _MOST_GIVEN = 100, 1000
_MOST_BLOCKS, _BLOCK_RECORDS, _BLOCK_BYTES = 800, 25, 1 << 16
_UNITS = 16


def settle_fields(
    chain: TextChain, files: Sequence[InputFile], recorded: Sequence[StepRecord], for_cluster: bool = False
) -> None:
    """Sets the `adds` of the chain's steps. `recorded` are the steps of the published dataset, if it is to be kept."""
    taken = set(chain.field_types)
    for place, step in enumerate(chain.listed):
        before, so_far = recorded[place : place + 1], chain.listed[: place + 1]
        is_recorded = not step_differences(before, [step.record])
        if step.settling == "trial":
            if is_recorded:
                step.adds = before[0].adds
            elif all(each.can_restart for each in so_far):
                step.adds = _tried(replace(chain, listed=so_far), files, for_cluster)
                for each in so_far:  # A step that drops what it has seen would otherwise drop the trial's records.
                    each.restart()
                gc.collect()  # Frees a model before it is loaded again.
        elif step.settling == "free_names":
            step.adds = (is_recorded and before[0].adds) or _with_free_names(chain, place, files, taken)
        taken |= step.adds.keys()


def _with_free_names(chain: TextChain, place: int, files: Sequence[InputFile], taken: set[str]) -> dict[str, str]:
    """A name that the user did not choose never hides an input field that the job keeps, or that a later step reads."""
    adds = chain.listed[place].adds
    later = {name for step in chain.listed[place + 1 :] for name in step.fields}
    asked = sorted(name for name in later if any(is_within(name, each) for each in adds))
    if len(missing_fields(files, chain.options, asked)) < len(asked):
        taken = taken | adds.keys()
    suffixes = joined([""], (f"_{number}" for number in count(2)))
    suffix = next(each for each in suffixes if taken.isdisjoint(name + each for name in adds))
    return {name + suffix: kind for name, kind in adds.items()}


def _tried(chain: TextChain, files: Sequence[InputFile], for_cluster: bool) -> dict[str, str]:
    """The fields that the chain's last listed step gives."""
    step: Step = chain.listed[-1]
    if missing_fields(files, chain.options, chain.input_fields):
        return {}  # The job is about to be refused for that.
    *earlier, tried = map(RunnableStep, chain.steps[: chain.steps.index(step) + 1])
    found: dict[str, list[Any]] = defaultdict(list)
    given = kept = 0
    # On a cluster, a step may need a file or a device that only the workers have.
    ignored = [StepError] if for_cluster else []
    with contextlib.suppress(*ignored), contextlib.ExitStack() as stack:
        for block in _first_blocks(plan_units(files), chain.reading, stack):
            for each in earlier:
                block = each(block)
            records, fields = tried.try_out(block)
            given, kept = given + len(block.records), kept + records
            for name, values in fields.items():
                found[name] += [each for each in values if each is not None]
            if given >= _MOST_GIVEN or (kept >= _ENOUGH_KEPT and all(found.values())):
                break
    return {name: inferred_type(values) for name, values in found.items()}


def _first_blocks(units: Sequence[Unit], reading: Reading, stack: contextlib.ExitStack) -> Iterator[Block]:
    """A few records at a time, in turn from the start of units all over the input."""
    spread = dict.fromkeys(units[(len(units) - 1) * number // (_UNITS - 1)] for number in range(_UNITS) if units)
    readers = [stack.enter_context(contextlib.closing(_small_blocks(unit, reading))) for unit in spread]
    return islice(filter(None, joined.from_iterable(zip_longest(*readers))), _MOST_BLOCKS)


def _small_blocks(unit: Unit, reading: Reading) -> Generator[Block, None, None]:
    for block in read_unit(unit, reading, _BLOCK_BYTES):
        for start in range(0, max(len(block.records), 1), _BLOCK_RECORDS):
            yield Block(block.records.slice(start, _BLOCK_RECORDS), Counts(), unit=unit)
