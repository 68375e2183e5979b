"""The graph of `tokcore run`. Text and tokens stay within one fused stage; only units and receipts are shuffled."""

from collections.abc import Iterable
from functools import partial

import apache_beam as beam

from tokcore.encoders.spec import TokenizerSpec
from tokcore.job import Job, RejectLimit
from tokcore.options import flatten
from tokcore.output import lease
from tokcore.output.planning import Plan, commit, pending_units
from tokcore.sources.reading import Reading
from tokcore_beam.transforms.filtering import FilterByWords
from tokcore_beam.transforms.reading import read_units
from tokcore_beam.transforms.steps import Gather, Spread
from tokcore_beam.transforms.tokenizing import tokenize_blocks
from tokcore_beam.transforms.writing import WriteUnits
from tokcore_beam.watch import Watch, watch_of


def write_units(
    pipeline: beam.Pipeline, job: Job, plan: Plan, reading: Reading, tokenizer: TokenizerSpec
) -> beam.PCollection:
    """From the plan to a receipt for each of its pending units."""
    watch, limit = watch_of(pipeline), RejectLimit(plan.max_rejects)
    write = WriteUnits(plan.folder, job.writing, plan.recipe.definition, limit, plan.rejected_already, watch)
    return (
        pipeline
        | "ReadUnits" >> Spread(partial(pending_units, plan))
        | "ReadBlocks" >> read_units(reading)
        | FilterByWords(**flatten(job.filtering))
        | "Tokenize" >> tokenize_blocks(tokenizer, job.tokenizing)
        | "WriteShards" >> beam.ParDo(write)
    )


def build(pipeline: beam.Pipeline, job: Job, plan: Plan, reading: Reading, tokenizer: TokenizerSpec) -> None:
    receipts = write_units(pipeline, job, plan, reading, tokenizer)
    _ = receipts | "Commit" >> Gather(partial(_commit, plan, watch_of(pipeline)))


def _commit(plan: Plan, watch: Watch, receipts: Iterable[bytes]) -> None:
    commit(plan, receipts)
    if watch.leased:
        lease.release(plan.folder, plan.run)
