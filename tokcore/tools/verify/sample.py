"""Makes random records again from their sources, and compares them with the dataset's."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.blocks import Block
from tokcore.core.columns import LINE, SOURCE
from tokcore.core.errors import UsageError
from tokcore.core.units import Unit
from tokcore.dataset.manifest import Manifest
from tokcore.dataset.opening import own_encoder, reader_of
from tokcore.encoders.options import EncodeOptions
from tokcore.run.chain import Chain
from tokcore.run.options import WriteOptions
from tokcore.run.receipts import receipts_of
from tokcore.run.recipe import steps_in
from tokcore.run.tokenizing import BlockTokenizer
from tokcore.run.tuning.settings import Tuning
from tokcore.shards.folder import Folder
from tokcore.shards.reader import ShardReader
from tokcore.sources.inferring import settle_types
from tokcore.sources.options import ReadOptions
from tokcore.sources.reading import Reading, read_unit
from tokcore.sources.shapes import SCALARS
from tokcore.sources.stored import as_it_is_now
from tokcore.steps import BUILT_IN
from tokcore.steps.loading import built_in_step, load_steps
from tokcore.steps.options import StepCall, WordLimits
from tokcore.steps.running import RunnableStep
from tokcore.steps.step import Step, step_differences


def steps_to_repeat(manifest: Manifest, given: Sequence[StepCall] | None) -> list[Step] | None:
    """None if the dataset has steps that only its job can supply. A manifest may come from anybody."""
    recorded = steps_in(manifest.options)
    if given is None:
        if not all(each.use in BUILT_IN and not each.files for each in recorded):
            return None
        steps = [built_in_step(StepCall(each.use, each.options, "")) for each in recorded]
        return None if step_differences(recorded, [step.record for step in steps]) else steps
    steps = load_steps(given)
    if differences := step_differences(recorded, [step.record for step in steps]):
        raise UsageError(f"This job did not make the dataset: {'; '.join(differences)}. Give the job as it was then.")
    return steps


def sample_faults(folder: Folder, manifest: Manifest, steps: Sequence[Step], count: int) -> Iterator[str]:
    """Reads `count` random records again from their sources, tokenizes them, and compares."""
    if not manifest.receipt_files or not manifest.inputs or manifest.made_by == "export":
        raise UsageError("--sample needs a dataset that was tokenized from files. Verify the source dataset instead.")
    manifest.tokenizer.spec.require_same_engine()
    chain = Chain(
        manifest.recorded(ReadOptions),
        manifest.options.get("field_types") or _stored_types(folder, manifest),
        steps,
        manifest.recorded(WordLimits) if manifest.made_by == "run" else WordLimits(),
        manifest.tokenizer,
        manifest.recorded(EncodeOptions),
        Tuning.recorded(manifest.options),
        WriteOptions(),
    )
    # Only `run` is sure to filter by words. A user's pipeline may have kept blank records.
    runnable = [RunnableStep(step) for step in (chain.steps if manifest.made_by == "run" else chain.listed)]
    remake = partial(_remake, chain.reading, runnable, BlockTokenizer(own_encoder(folder, manifest), chain.tuning))
    receipts = receipts_of(folder, manifest)
    units = {shard.path: receipt.unit for receipt in receipts for shard in receipt.shards}
    starts = [0, *accumulate(shard.records for shard in manifest.shards)]
    rows: dict[int, list[int]] = defaultdict(list)
    for number in sorted(random.sample(range(starts[-1]), min(count, starts[-1]))):
        index = bisect_right(starts, number) - 1
        rows[index].append(number - starts[index])
    for index, chosen in rows.items():
        shard = manifest.shards[index]
        if unit := units.get(shard.path):
            faults = _compare(remake, reader_of(folder, manifest, shard), unit, chosen)
            yield from (f"{shard.path}: {fault}" for fault in faults)


def _stored_types(folder: Folder, manifest: Manifest) -> dict[str, str]:
    """The manifest of a user's pipeline does not have the fields' types, but its shards do."""
    kinds = {kind: name for name, kind in SCALARS.items()}
    schema = reader_of(folder, manifest, manifest.shards[0]).read(0, 1).schema
    stored = {field.name: kinds[field.type] for field in schema if field.type in kinds}
    return settle_types(manifest.inputs, manifest.recorded(ReadOptions), stored)


def _remake(
    reading: Reading, steps: Sequence[RunnableStep], tokenize: BlockTokenizer, unit: Unit, lines: pa.Array
) -> Iterator[Block]:
    """The records on `lines`. The steps get whole blocks, as they did in the run."""
    for block in read_unit(unit, reading):
        if pc.is_in(block.records[LINE], lines).true_count:
            for step in steps:
                block = step(block)
            yield from tokenize(block.keep(pc.is_in(block.records[LINE], lines)))


def _compare(
    remake: Callable[[Unit, pa.Array], Iterator[Block]], reader: ShardReader, unit: Unit, rows: list[int]
) -> Iterator[str]:
    # A source that was only touched or copied is still worth comparing.
    found = [as_it_is_now(file) for file in unit.files]
    for file, now in zip(unit.files, found, strict=True):
        if now is None or now.size != file.size:
            yield f"its source {file.path} {'has changed' if now else 'is gone'}"
            return
    files = tuple(filter(None, found))
    # Several records can begin on one line, as in a JSON array, so a line may have several candidates.
    wanted: dict[tuple[str, int], list[dict]] = defaultdict(list)
    for row in rows:
        record = reader.read(row, row + 1).to_pylist()[0]
        record[LINE] -= reader.shard.line_offset
        wanted[record[SOURCE], record[LINE]].append(record)
    lines = pa.array([line for _, line in wanted], pa.int64())
    for block in remake(Unit(files, unit.start, unit.end), lines):
        for again in block.records.to_pylist():
            candidates = wanted.get((again[SOURCE], again[LINE]), [])
            candidates[:] = [each for each in candidates if any(again.get(k) != v for k, v in each.items())]
        if not any(wanted.values()):
            return
    paths = {file.name: file.path for file in files}
    for (source, line), left in wanted.items():
        if left:
            place = f"{paths[source]}, line {line + reader.shard.line_offset}"
            yield f"its record from {place} is not what that source gives now"
