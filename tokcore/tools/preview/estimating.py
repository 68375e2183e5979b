"""Takes a sample through a run's own chain, and scales what comes out to the whole input."""

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

import msgspec

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.counts import Counts
from tokcore.core.engine_use import in_job
from tokcore.core.errors import StepError
from tokcore.core.units import Unit
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.resolving import resolve_tokenizer
from tokcore.encoders.threads import EngineThreads
from tokcore.run.chain import Chain, require_fields
from tokcore.run.discretion import Discretion, NoText, hides_rejects
from tokcore.run.tuning.settings import settle_tuning
from tokcore.shards.folder import Folder
from tokcore.sources.finding import find_files
from tokcore.sources.inferring import settle_types
from tokcore.sources.reading import Reading, plan_units, read_unit
from tokcore.steps.loading import load_steps
from tokcore.steps.running import RunnableStep
from tokcore.tools.inspecting import spread
from tokcore.tools.preview.batches import EXAMPLES, Batch, Example, batches_of, example_in
from tokcore.tools.preview.options import PreviewRequest
from tokcore.tools.preview.result import Estimate, Preview, Sampled
from tokcore.tools.preview.sampling import Sample, take_sample
from tokcore.tools.preview.tally import Stopwatch
from tokcore.tools.preview.trial import Trial

_START_SECONDS = 2.0  # For a local run to import Beam, plan and commit.
_EXAMPLE_CHARS = 1000
_TIMED_UNITS, _TIMED_FILES, _TIMED_BLOCKS = 4, 32, 3


def preview(request: PreviewRequest, workers: int, threads: EngineThreads | None) -> Preview:
    """`workers` are those of the run to be. `threads` is a limit for the tokenizers, if this process may have one."""
    files = find_files(request.input, request.output and storage.absolute(request.output)).files
    units, size = plan_units(files), sum(file.size for file in files)
    steps = load_steps(request.stepping.steps)
    require_fields(files, request, steps)
    with contextlib.ExitStack() as stack:
        trials = [_trial(request, options, size, stack) for options in request.tokenizing.each()]
        first, types = trials[0].encoder, settle_types(files, request.reading, {})
        chain = Chain(
            request.reading,
            types,
            steps,
            request.filtering,
            first.record,
            first.options,
            trials[0].tuning,
            request.writing,
        )
        sample = take_sample(files, chain.reading, request.sample_bytes)
        with in_job(size):
            for trial in trials:
                trial.encoder.warm_up(threads)
        records_of_steps = [step.record for step in steps]
        hides = hides_rejects(records_of_steps)
        examples, step_seconds = _try_out(sample, [RunnableStep(step) for step in chain.steps], trials, hides)
        shared_seconds = step_seconds + _reading_seconds(units, chain.reading, sample)
        workers = min(workers, len(units))
        estimates = [_estimate(trial, shared_seconds, workers) for trial in trials]
    discretion = Discretion(records_of_steps, estimates[0].counts)
    records = sum(len(piece.block.records) for piece in sample.pieces)
    return Preview(
        files=len(files),
        input_bytes=size,
        units=len(units),
        sample=Sampled(records, sample.is_whole, sample.unreached),
        counts=estimates[0].counts,
        splits={name: round(count) for name, count in trials[0].splits.items()},
        output_bytes=estimates[0].output_bytes,
        seconds=estimates[0].seconds,
        workers=workers,
        tokenizers=estimates,
        examples=[_quotable(each, discretion, hides) for each in examples],
    )


def _trial(request: PreviewRequest, options: EncodeOptions, size: int, stack: contextlib.ExitStack) -> Trial:
    encoder = FramedEncoder(resolve_tokenizer(options.tokenizer), options)
    tuning = settle_tuning(request.tuning, request.reading, options.tokenizer)
    scratch = Folder(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokcore-")))
    trial = stack.enter_context(contextlib.closing(Trial(encoder, tuning, request.writing, scratch, size)))
    trial.tokenizer.require_fit(request.reading)
    return trial


def _try_out(
    sample: Sample, steps: Sequence[RunnableStep], trials: Sequence[Trial], hides: bool
) -> tuple[list[Example], float]:
    """Gives examples of what is lost with the first tokenizer, and the steps' CPU seconds for the whole input."""
    examples, stopwatch = [], Stopwatch()
    for piece in sample.pieces:
        counts = piece.block.counts
        for trial in trials:
            trial.tally.add(Counts(rejected=counts.rejected, repaired=counts.repaired), piece.weight)
        for each in (each.logged(hides) for each in piece.block.rejects[:EXAMPLES]):
            examples.append(example_in(piece, each.file, each.line, each.reason, each.excerpt, each.detail))
    for batch in batches_of(sample.pieces):
        size = batch.block.records.nbytes
        with stopwatch.timing(size, batch.weight):
            block = _after_steps(batch, steps)
        for trial in trials:
            results = trial.add(block, size, batch.weight)
            for result in results if trial is trials[0] else ():
                examples += [*batch.drops_in(result), *(batch.rejected(each.logged(hides)) for each in result.rejects)]
    return _a_few_of_each(examples), stopwatch.seconds


def _quotable(example: Example, discretion: Discretion, hides_rejects: bool) -> Example:
    text = None
    if not (example.detail and hides_rejects):
        with contextlib.suppress(NoText):
            discretion.require_quotable(example.reason)
            text = discretion.masked(example.text or "")[:_EXAMPLE_CHARS]
    return msgspec.structs.replace(example, text=text)


def _after_steps(batch: Batch, steps: Sequence[RunnableStep]) -> Block:
    def apply(block: Block) -> Block:
        for step in steps:
            block = step(block)
        return block

    try:
        return apply(batch.block)
    except StepError as error:
        failure = error
    for piece in batch.pieces:  # These have their true lines, so the error can name the record.
        apply(piece.block)
    raise failure


def _a_few_of_each(examples: Iterable[Example]) -> list[Example]:
    by_reason = defaultdict(list)
    for each in examples:
        by_reason[each.reason].append(each)
    return [each for reason in sorted(by_reason) for each in spread(by_reason[reason], EXAMPLES)]


def _reading_seconds(units: Sequence[Unit], reading: Reading, sample: Sample) -> float:
    """Sampling reads in small bits, which is slow. So a few blocks are timed as a run would read them."""
    some = [msgspec.structs.replace(unit, files=unit.files[:_TIMED_FILES]) for unit in spread(units, _TIMED_UNITS)]
    start = time.process_time()
    blocks = (block for unit in some for block in islice(read_unit(unit, reading), _TIMED_BLOCKS))
    timed = sum(block.records.nbytes for block in blocks)
    total = sum(piece.block.records.nbytes * piece.weight for piece in sample.pieces)
    return (time.process_time() - start) * total / max(timed, 1)


def _estimate(trial: Trial, shared_seconds: float, workers: int) -> Estimate:
    cpu_seconds = shared_seconds + trial.stopwatch.seconds
    seconds = _START_SECONDS + cpu_seconds / workers
    return Estimate(trial.encoder.options.tokenizer, trial.encoder.vocab_size, *trial.finish(), cpu_seconds, seconds)
