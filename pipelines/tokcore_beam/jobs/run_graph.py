"""The graph of `tokcore run`. Text and tokens stay within one fused stage; only units and receipts are shuffled."""

from functools import partial

import apache_beam as beam

from tokcore.core.units import Unit
from tokcore.dataset import commit
from tokcore.run.assembly import prepare_commit, save_section
from tokcore.run.chain import Chain
from tokcore.run.discretion import hides_rejects
from tokcore.run.options import RejectLimit
from tokcore.run.plan import RunPlan, is_finished, pending_units, sections_of
from tokcore.run.writer import Destination
from tokcore_beam.graph import ForEach, Gather, Publish, Spread
from tokcore_beam.transforms import WriteUnits, apply_step, read_units, tokenize_blocks
from tokcore_beam.work import Supervision


def build(
    pipeline: beam.Pipeline,
    supervision: Supervision,
    plan: RunPlan,
    chain: Chain,
    job_bytes: int,
) -> beam.PCollection:
    """From the plan to a receipt for each unit that is processed. On a cluster, a large job goes on to its commit."""
    units = pipeline | "ReadUnits" >> Spread(partial(pending_units, plan), supervision)
    if supervision.repeats_work:
        units |= "SkipFinished" >> ForEach(partial(_unless_finished, plan), supervision)
    blocks = units | "ReadBlocks" >> read_units(chain.reading, supervision)
    for number, step in enumerate(chain.steps, 1):
        blocks |= f"Step {number} {step.name}" >> apply_step(step, supervision)
    blocks |= "Tokenize" >> tokenize_blocks(
        chain.tokenizer.spec, chain.tokenizing, chain.tuning, supervision, job_bytes
    )
    limit = RejectLimit(plan.max_rejects)
    hides = hides_rejects([step.record for step in chain.listed])
    destination = Destination(
        plan.folder, chain.writing, plan.recipe.definition, limit, plan.rejected_already, hides, chain.schema
    )
    receipts = blocks | "WriteShards" >> beam.ParDo(WriteUnits(destination, supervision))
    if not supervision.repeats_work or plan.files_to_commit < commit.WORTH_SHARING:
        return receipts
    return (
        receipts
        # Each section's task reads its own from storage, so that they need not all pass through one worker.
        | "DropReceipts" >> beam.FlatMap(lambda _: ())
        | "AwaitUnits" >> Gather(lambda _: None, supervision, may_be_empty=True)
        | "ReadSections" >> Spread(partial(sections_of, plan), supervision)
        | "GatherReceipts" >> ForEach(partial(save_section, plan), supervision)
        | "Assemble" >> Gather(partial(prepare_commit, plan), supervision, may_be_empty=True)
        | "Publish" >> Publish(plan.shared_commit, supervision)
    )


def _unless_finished(plan: RunPlan, unit: Unit) -> list[Unit]:
    """After a failure Flink repeats a slot's whole share. The commit finds the earlier receipts in storage."""
    return [] if is_finished(plan, unit) else [unit]
