"""`tokcore verify`: checks a dataset against its manifest, and sample records against their sources."""

import os
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, islice
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.cleaned import Cleaning
from tokcore.chat.settings import Tuning
from tokcore.core.blocks import Block
from tokcore.core.columns import LENGTH, LINE, SOURCE
from tokcore.core.counts import Counts
from tokcore.core.errors import (
    DatasetError,
    StorageError,
    TokcoreError,
    UsageError,
    as_tokcore_errors,
    cause_of,
    plural,
    short,
)
from tokcore.core.options import build, overlaid, pick, read_job_file
from tokcore.core.ragged import Ragged
from tokcore.core.schema import Schema
from tokcore.core.summary import Paragraph, Summarised
from tokcore.core.units import Unit
from tokcore.dataset import fixed_names, lease
from tokcore.dataset.commit import has_unfinished_commit
from tokcore.dataset.drop_lists import DropList, read_list, reasons_in
from tokcore.dataset.history import read_history, recorded_history
from tokcore.dataset.inventory import HashedSet, Inventory
from tokcore.dataset.manifest import MANIFEST, Manifest, own_encoder, reader_of, schema_of
from tokcore.dataset.versions import Version, open_version
from tokcore.encoders.options import EncodeOptions
from tokcore.run.blueprint import steps_in
from tokcore.run.chain import Chain, TextChain
from tokcore.run.erasure import Stains, cure_for
from tokcore.run.field_trial import settle_fields
from tokcore.run.options import RunRequest, WriteOptions
from tokcore.run.receipts import receipts_of
from tokcore.run.tokenization import BlockTokenizer
from tokcore.shards.folder import PRIVATE, Folder, Shard, StoredFile, is_own_path
from tokcore.shards.reader import ShardReader
from tokcore.shards.trainer_columns import as_values
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import read_unit, settle_types
from tokcore.sources.stored import as_it_is_now
from tokcore.steps import BUILT_IN
from tokcore.steps.execution import RunnableStep
from tokcore.steps.loader import built_in_step, load_steps
from tokcore.steps.options import StepCall, StepOptions, WordLimits
from tokcore.steps.step import Step, step_differences
from tokcore.tools.inspection import batches_in
from tokcore.tools.ledger import contents
from tokcore.tools.options import VerifyRequest

_IDS_AT_ONCE = 4 << 20
_MOST_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class VerifyResult(Summarised):
    """It is true if the dataset is whole, so `assert tokcore.verify("out")` works."""

    status: Literal["verified", "failed"]
    faults: list[str]  # Each starts with the path of the file that has it.
    sampled: int  # How many records were made again.
    counts: Counts
    warnings: list[str]

    def __bool__(self) -> bool:
        return not self.faults


@as_tokcore_errors()
def verify(dataset: str | os.PathLike[str] | None = None, **options: Any) -> VerifyResult:
    """Checks a dataset, or the output of a job file. `options` are those of `tokcore verify`: sample, job and steps.

    Faults are in the result. A dataset that cannot be opened, or a wrong call, raises a TokcoreError.

    >>> verify("out", sample=100).status
    'verified'
    """
    return carry_out(build(VerifyRequest, {"dataset": dataset, **options}))


def carry_out(request: VerifyRequest) -> VerifyResult:
    dataset, given = _dataset_and_steps(request)
    folder, manifest, _ = version = open_version(dataset)
    steps = _steps_to_repeat(manifest, given) if request.sample and manifest.made_by == "run" else []
    faults, sampled, warnings = list(_find_faults(folder, manifest)), 0, list[str]()
    if request.sample and not faults:
        faults, sampled, warnings = _sample(folder, manifest, steps, min(request.sample, manifest.counts.written))
    stale_faults, stale_warnings = _find_stale(folder, manifest, are_files_whole=not faults)
    erased_faults, erased_warnings = ([], []) if faults else _find_excluded(version)
    faults, warnings = faults + stale_faults + erased_faults, warnings + stale_warnings + erased_warnings
    result = VerifyResult("failed" if faults else "verified", faults, sampled, manifest.counts, warnings)
    return result.summarised_by(partial(_paragraphs, result, version, bool(erased_faults)))


def _paragraphs(result: VerifyResult, version: Version, holds_excluded: bool) -> Iterator[Paragraph]:
    folder, manifest, number = version
    if result:
        same = "tokenized again gave the same ids" if manifest.tokenizer else "made again gave the same text"
        again = f"; {plural(result.sampled, 'record')} {same}" if result.sampled else ""
        yield Paragraph(f"{short(folder.root)} is whole: {contents(manifest)}{again}", [("version", str(number))])
        return
    cure = "Delete the files named above and run the job again, which rebuilds them."
    if result.sampled:
        cure = "Run the job again, and with --rebuild if it finds nothing to do."
    if number < recorded_history(folder).newest:
        cure = f"They are of version {number}, which has been replaced, so no run repairs them."
    if holds_excluded:
        cure = "Do not train on it until it is mended."
    yield from map(Paragraph, result.faults[:_MOST_FAULTS_SHOWN])
    yield Paragraph(f"{short(folder.root)} has {plural(len(result.faults), 'fault')}. {cure}")


def _dataset_and_steps(request: VerifyRequest) -> tuple[str, Sequence[StepCall] | None]:
    dataset, job = request.dataset, request.job
    if dataset and dataset.endswith(".toml") and not os.path.isdir(dataset):
        dataset, job = None, dataset
    values = read_job_file(job, RunRequest) if job else {}
    dataset = dataset or values.get("output")
    if not isinstance(dataset, str):
        raise UsageError("Give the dataset's folder or URL, or a job file that has an output.")
    given = {"steps": request.stepping.steps, "no_steps": request.no_steps}
    steps = pick(StepOptions, overlaid(StepOptions, values, given)).steps
    return dataset, steps if job or steps else None


# The dataset's files and counts, against its manifest.


def _find_faults(folder: Folder, manifest: Manifest) -> Iterator[str]:
    """Each fault starts with the path of the file that has it."""
    pages = list(manifest.pages.files()) if manifest.pages else []
    if faults := _file_faults(folder, pages):
        yield from faults  # With a page lost, nobody knows what else there should be.
        return
    yield from (f"{MANIFEST}: {fault}" for fault in _count_faults(manifest))
    checked_below = {file.path for shard in manifest.shards for file in shard.files}
    checked_below |= {each.file.path for each in manifest.drop_lists}
    others = islice(manifest.files(), len(pages), None)
    yield from _file_faults(folder, (file for file in others if file.path not in checked_below))
    for listed in manifest.drop_lists:
        yield from _file_faults(folder, [listed.file]) or _list_faults(folder, listed)
    for shard in manifest.shards:
        faults = _file_faults(folder, shard.files)
        try:
            yield from faults or (f"{shard.path}: {fault}" for fault in _content_faults(folder, manifest, shard))
        except (TokcoreError, pa.ArrowException, ValueError, KeyError, OSError) as error:
            yield f"{shard.path}: cannot be read ({cause_of(error)})"


def _count_faults(manifest: Manifest) -> Iterator[str]:
    counts, shards, files = manifest.counts, manifest.shards, manifest.inputs
    if not counts.adds_up:
        yield f"read is {counts.read:,}, which is not written + dropped + rejected"
    records = manifest.export["rows"] if manifest.export else counts.written
    if (held := sum(shard.records for shard in shards)) != records:
        yield f"the shards hold {held:,} records, not {records:,}"
    if (held := sum(shard.tokens for shard in shards)) != counts.tokens:
        yield f"the shards hold {held:,} {manifest.unit}s, not {counts.tokens:,}"
    if (held := sum(shard.trained or 0 for shard in shards)) != (counts.trained or 0):
        yield f"the shards hold {held:,} trained tokens, not {counts.trained or 0:,}"
    if len({shard.path for shard in shards}) < len(shards):
        yield "a shard is listed twice"
    # The lists may have fewer drops than the ledger, where an earlier release wrote a part, but never more.
    listed = sum((Counter(each.reasons) for each in manifest.drop_lists), Counter[str]())
    if listed.total() > counts.total_dropped or any(listed[reason] > most for reason, most in counts.dropped.items()):
        yield "its lists hold more drops than it counts"
    if files and all(file.records is not None for file in files) and manifest.made_by == "run":
        records, tokens = sum(file.records or 0 for file in files), sum(file.tokens or 0 for file in files)
        if (records, tokens) != (counts.written, counts.tokens):
            yield f"its inputs gave {records:,} records and {tokens:,} {manifest.unit}s, which are not its counts"


def _list_faults(folder: Folder, listed: DropList) -> Iterator[str]:
    try:
        if sum(map(reasons_in, read_list(folder, listed)), Counter[str]()) != Counter(listed.reasons):
            yield f"{listed.file.path}: it does not hold the drops that the manifest says"
    except (pa.ArrowException, KeyError, OSError) as error:
        yield f"{listed.file.path}: cannot be read ({cause_of(error)})"


def _file_faults(folder: Folder, files: Iterable[StoredFile]) -> list[str]:
    return [f"{file.path}: {fault}" for file in files if (fault := folder.fault_of(file))]


def _content_faults(folder: Folder, manifest: Manifest, shard: Shard) -> Iterator[str]:
    reader = reader_of(folder, manifest, shard)
    if faults := list(reader.faults()):
        yield from faults
        return
    tokens, trained, step = 0, 0, max(1, _IDS_AT_ONCE * shard.records // max(shard.bytes, shard.tokens, 1))
    schema = reader.schema
    # A format may keep only the length that the main attention mask follows from.
    wanted = {*schema.token_columns, LENGTH} - {schema.main.attention_mask} if schema.sequences else None
    for records in batches_in(reader, step, wanted):
        if fault := _records_fault(records, schema, manifest):
            yield fault
            return
        tokens += int(records[LENGTH].to_numpy().sum())
        trained += schema.trained_tokens(records) or 0
    if tokens != shard.tokens:
        yield f"it holds {tokens:,} {manifest.unit}s, not {shard.tokens:,}"
    if trained != (shard.trained or 0):
        yield f"it holds {trained:,} trained tokens, not {shard.trained or 0:,}"


def _records_fault(records: pa.RecordBatch, schema: Schema, manifest: Manifest) -> str | None:
    for sequence in schema.sequences:
        ids, vocab_size = Ragged.from_arrow(records[sequence.name]), manifest.own_tokenizer.vocab_size
        for name in sequence.among(records.schema.names):
            if name != sequence.name and (Ragged.from_arrow(records[name]).lengths != ids.lengths).any():
                return f"its {'loss mask' if name == sequence.loss_mask else name} does not fit its ids"
        if sequence.padded_to and (ids.lengths != sequence.padded_to).any():
            return f"its {sequence.name} are not all padded to {sequence.padded_to:,} tokens"
        values = ids.values if sequence.padding is None else ids.values[ids.values != sequence.padding]
        if len(values) and not 0 <= values.min() <= values.max() < vocab_size:
            return f"it has ids outside the vocabulary of {vocab_size:,}"
    if schema.sequences:
        misfits = records[LENGTH].to_numpy() > Ragged.from_arrow(records[schema.main.name]).lengths
    else:
        misfits = records[LENGTH].to_numpy() != Ragged.from_bytes(schema.content_of(records)).lengths
    return "its sidecar has lengths that its records do not" if misfits.any() else None


# Random records, against what their sources give now.


def _steps_to_repeat(manifest: Manifest, given: Sequence[StepCall] | None) -> list[Step]:
    """Refuses steps that only the dataset's job can supply, unless it is `given`. A manifest may come from anybody."""
    recorded = steps_in(manifest.options)
    if given is not None:
        steps, refusal = load_steps(given), "This job did not make the dataset: {}. Give the job as it was then."
    elif own := [each.use for each in recorded if each.use not in BUILT_IN or each.files]:
        raise UsageError(
            f"--sample must repeat the step {own[0]}, and tokcore never runs code or opens a file because a "
            "manifest names it. Give the job file with --job, or all the steps with --step."
        )
    else:
        steps = [built_in_step(StepCall(each.use, each.options, "")) for each in recorded]
        refusal = "--sample cannot repeat the steps: {}. Leave it out."
    if differences := step_differences(recorded, [step.record for step in steps]):
        raise UsageError(refusal.format("; ".join(differences)))
    return steps


def _sample(folder: Folder, manifest: Manifest, steps: Sequence[Step], count: int) -> tuple[list[str], int, list[str]]:
    """The faults, how many records were compared, and why none were."""
    edited = manifest.settings.edited if manifest.made_by == "pipeline" and manifest.inputs else False
    if edited:
        why = "a transform of the pipeline's own changed the records, and tokcore cannot repeat that."
    elif (faults := list(_sample_faults(folder, manifest, steps, count))) and edited is None:
        why = f"the manifest does not say whether its pipeline changed the records, and one differs ({faults[0]})."
    else:
        return faults, count, []
    return [], 0, [f"Skipped the sample: {why}"]


def _sample_faults(folder: Folder, manifest: Manifest, steps: Sequence[Step], count: int) -> Iterator[str]:
    """Reads `count` random records again from their sources, makes them as the job did, and compares."""
    if not manifest.receipt_files or not manifest.inputs or manifest.made_by == "export":
        raise UsageError("--sample needs a dataset that was made from files. Verify the source dataset instead.")
    job = _RepeatedJob(folder, manifest, steps)
    units = {shard.path: receipt.unit for receipt in receipts_of(folder, manifest) for shard in receipt.shards}
    starts = [0, *accumulate(shard.records for shard in manifest.shards)]
    chosen = sorted(random.sample(range(starts[-1]), min(count, starts[-1])))
    for index, numbers in groupby(chosen, lambda number: bisect_right(starts, number) - 1):
        shard, rows = manifest.shards[index], [number - starts[index] for number in numbers]
        if unit := units.get(shard.path):
            faults = _compare(job, reader_of(folder, manifest, shard), unit, rows)
            yield from (f"{shard.path}: {fault}" for fault in faults)


class _RepeatedJob:
    """The job that made a dataset, as its manifest records it."""

    def __init__(self, folder: Folder, manifest: Manifest, steps: Sequence[Step]) -> None:
        # Only `run` is sure to filter by words. A user's pipeline may have kept blank records.
        is_run, schema, options = manifest.made_by == "run", schema_of(folder, manifest), manifest.recorded(ReadOptions)
        types = settle_types(manifest.inputs, options, schema.field_types)
        limits = manifest.recorded(WordLimits) if is_run else WordLimits()
        chain = TextChain(options, types, steps, limits, WriteOptions(), cleaning=Cleaning.of(schema))
        self._finish: Callable[[Block], Iterator[Block]] = chain.as_stored
        if tokenizer := manifest.tokenizer:
            tokenizer.spec.require_same_engine()
            tuning, tokenizing = Tuning.recorded(manifest.options), manifest.recorded(EncodeOptions)
            chain = Chain(**vars(chain), tokenizer=tokenizer, tokenizing=tokenizing, tuning=tuning)
            self._finish = BlockTokenizer(own_encoder(folder, manifest), tuning)
        settle_fields(chain, manifest.inputs, steps_in(manifest.options))
        self._steps = [RunnableStep(step) for step in (chain.steps if is_run else chain.listed)]
        self._reading = chain.reading

    def records_on(self, unit: Unit, lines: pa.Array) -> Iterator[Block]:
        """The steps get whole blocks, as they did in the run."""
        for block in read_unit(unit, self._reading):
            if pc.is_in(block.records[LINE], lines).true_count:
                for step in self._steps:
                    block = step(block)
                yield from self._finish(block.keep(pc.is_in(block.records[LINE], lines)))


def _compare(job: _RepeatedJob, reader: ShardReader, unit: Unit, rows: list[int]) -> Iterator[str]:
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
        (record,) = _as_dicts(reader.read(row, row + 1))
        record[LINE] -= reader.shard.line_offset
        wanted[record[SOURCE], record[LINE]].append(record)
    lines = pa.array([line for _, line in wanted], pa.int64())
    for block in job.records_on(Unit(files, unit.start, unit.end), lines):
        for again in _as_dicts(block.records):
            candidates = wanted.get((again[SOURCE], again[LINE]), [])
            candidates[:] = [each for each in candidates if _differs(each, again)]
        if not any(wanted.values()):
            return
    paths = {file.name: file.path for file in files}
    for (source, line), left in wanted.items():
        if left:
            place = f"{paths.get(source, source)}, line {line + reader.shard.line_offset}"
            yield f"its record from {place} is not what that source gives now"


def _as_dicts(records: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    rows = zip(*map(as_values, records.columns), strict=True)
    return (dict(zip(records.schema.names, row, strict=True)) for row in rows)


def _differs(stored: dict[str, Any], again: dict[str, Any]) -> bool:
    """As JSON, since NaN is unequal to itself, and a shard of JSON Lines has null in its place."""
    encode = msgspec.json.encode
    return any(again.get(name) != value and encode(again.get(name)) != encode(value) for name, value in stored.items())


# What a trainer finds that reads the folder itself, by a glob or by fixed names. That must be the newest version.


def _find_stale(folder: Folder, manifest: Manifest, are_files_whole: bool) -> tuple[list[str], list[str]]:
    """Faults and warnings. A commit moves files before and after it writes the manifest, so those are no fault."""
    if read_history(folder)[0].newest != folder.version:
        return [], []
    try:
        faults = dict(_differences(folder, manifest, are_files_whole))
        is_unfinished = bool(faults) and (lease.is_taken(folder) or has_unfinished_commit(folder))
    except StorageError as error:
        return [], [f"Did not look for stale shards. {error}"]
    except DatasetError:  # A page is damaged, which is a fault already.
        return [], []
    if not faults or read_history(folder)[0].newest != folder.version:
        return [], []
    if is_unfinished:
        count = plural(len(faults), "file")
        return [], [f"An unfinished run has left {count} among the shards, such as {min(faults)}. Let a run finish."]
    return [f"{path}: {fault}" for path, fault in sorted(faults.items())], []


def _differences(folder: Folder, manifest: Manifest, are_files_whole: bool) -> Iterator[tuple[str, str]]:
    listed = HashedSet(file.path for file in manifest.files())
    found = Inventory(folder.listing(), lambda path: path not in listed and not path.startswith(f"{PRIVATE}/"))
    for path in filter(is_own_path, found.paths):
        yield path, "it is stale, and not in the manifest. Run the job again to delete it"
    if are_files_whole:  # They were read wherever they are, and a kept version may have the only copy.
        yield from ((file.path, "it is missing") for file in manifest.files() if not found.is_in_place(file))
    for name in fixed_names.misplaced(folder, manifest):
        yield name, f"it is missing, or differs from {manifest.fixed_names[name].path}"


def _find_excluded(version: Version) -> tuple[list[str], list[str]]:
    """Faults and warnings. It is no fault that a dataset's older versions hold records which it has excluded."""
    stains, root = Stains(), version.folder.root
    stain = stains.of(version)
    warnings = [f"Could not check what {path} has since excluded. {why}" for path, why in stains.unreachable.items()]
    warnings += [f"Could not check what {path} has since excluded, as it is gone." for path in stains.gone]
    if stain and stain.excluder != root and not stain.is_only_quoted:
        return [f"{MANIFEST}: the dataset {stain}. {cure_for(version, stain)}"], warnings
    return [], [*warnings, *([f"This version {stain}. {cure_for(version, stain)}."] if stain else [])]
