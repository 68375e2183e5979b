"""`tokcore preview`: takes a sample through a run's own chain, and scales what comes out to the whole input."""

import contextlib
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.chat.settings import settle_tuning
from tokcore.core.blocks import BLOCK_BYTES, Block
from tokcore.core.columns import LENGTH, LINE, PAIR, SOURCE, TEXT
from tokcore.core.counts import Counts, in_job
from tokcore.core.errors import StepError, UsageError
from tokcore.core.runtime import EngineThreads
from tokcore.core.schema import Schema, stored_type
from tokcore.core.units import InputFile, Unit
from tokcore.core.words import count_words
from tokcore.dataset.manifest import MANIFEST
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.loader import spec_for
from tokcore.encoders.options import NO_TOKENIZER, EncodeOptions
from tokcore.run.assembly import assemble
from tokcore.run.chain import Chain, TextChain, open_inputs, require_fields
from tokcore.run.discretion import Discretion, NoText, hides_rejects
from tokcore.run.field_trial import settle_fields
from tokcore.run.options import RejectLimit
from tokcore.run.parts import SectionTotals
from tokcore.run.receipts import Receipt
from tokcore.run.splits import TRAIN, divide, require_something_to_split
from tokcore.run.tokenization import BlockTokenizer
from tokcore.run.writer import counts_once_written
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.format import ShardSeries
from tokcore.sources.files import FoundInputs
from tokcore.sources.reader import Reading, missing_fields, none_has, plan_units, read_unit, settle_types
from tokcore.steps.execution import RunnableStep
from tokcore.steps.loader import load_steps
from tokcore.steps.options import WordLimits
from tokcore.steps.step import Apply, StepRecord
from tokcore.steps.where import values_in
from tokcore.tools.distributions import (
    NEIGHBOUR_CHARS,
    Fields,
    FieldSample,
    Near,
    Neighbour,
    Threshold,
    nearest,
    thresholds_of_steps,
)
from tokcore.tools.estimates import Estimate, Preview, Sampled, paragraphs_of
from tokcore.tools.inspection import spread
from tokcore.tools.options import PreviewRequest
from tokcore.tools.sample import EXAMPLES, Example, Sample, SampleBatch, batches_of, take_sample

_START_SECONDS = 1.5  # For a local run to import Beam, plan and commit.
_EXAMPLE_CHARS = 1000
_TIMED_UNITS, _TIMED_FILES, _TIMED_BLOCKS = 4, 32, 3
_SLOWEST = 3  # Times the median pace. A block that is slower still was loading something, which a run does only once.


class Rehearsal(NamedTuple):
    """In a recipe, a source's sample is kept as a small dataset, which stands in for the one that a run would make."""

    folder: str
    scales: dict[str, float]  # How many records each one of a stand-in stands for, by its folder. This one's is added.
    runs_steps: bool  # If not, the fields that they add have no values.


def _changing(counts: Counts, change: Callable[[float], float]) -> Counts:
    """With each figure changed, unless it is 0. While a sample is added up, its figures are fractions."""
    figures: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(counts).items():
        if isinstance(value, dict):
            figures[name] = {key: count and change(count) for key, count in value.items()}
        elif isinstance(value, int | float):
            figures[name] = value and change(value)
    return msgspec.structs.replace(counts, **figures)


class _Stopwatch:
    def __init__(self) -> None:
        self._laps: list[tuple[float, int, float]] = []

    @contextlib.contextmanager
    def timing(self, size: int, weight: float) -> Iterator[None]:
        """Counts CPU time, so that a busy machine does not matter."""
        start = time.process_time()
        yield
        self._laps.append(((time.process_time() - start) / max(size, 1), size, weight))

    @property
    def seconds(self) -> float:
        """For the whole input, on one core."""
        most = _SLOWEST * statistics.median([pace for pace, _, _ in self._laps] or [0])
        return sum(min(pace, most) * size * weight for pace, size, weight in self._laps)


class _Trial:
    """Takes the sample, once the steps have seen it, through one tokenizer, if any, and into scratch shards."""

    def __init__(self, encoder: FramedEncoder | None, chain: TextChain, folder: str, job_bytes: int, by: str) -> None:
        """`job_bytes` makes the tokenizer choose the engine that the run would. `by` is the column to compare by."""
        self.encoder, self._chain, self._by, writing = encoder, chain, by, chain.writing
        self._scratch, self._schema = Folder(folder, skips_staging=True), chain.schema
        new_writer = partial(shard_format(writing.format).writer, self._scratch, self._schema, writing.dtype)
        self._shards = cache(lambda split: ShardSeries(new_writer, split, "sample", ""))
        self._written, self._written_bytes = Counts(), 0  # What the scratch shards got.
        # The rest is scaled to the whole input.
        self.splits: dict[str, float] = dict.fromkeys((TRAIN, *writing.shares), 0.0)
        self._counts, self._stopwatch, self._totals = Counts(), _Stopwatch(), defaultdict[str, float](float)
        self._groups = defaultdict[str, np.ndarray](lambda: np.zeros(2))  # Bytes and tokens.
        self._finish: Callable[[Block], Iterator[Block]] = chain.as_stored
        self._uncut = None
        if encoder and isinstance(chain, Chain):
            self._finish = tokenizer = BlockTokenizer(encoder, chain.tuning, job_bytes)
            tokenizer.require_fit(chain.options)
            if encoder.options.max_length:  # Truncation would flatter a wasteful tokenizer.
                unlimited = msgspec.structs.replace(encoder.options, max_length=None, pad=False)
                self._uncut = BlockTokenizer(FramedEncoder(encoder.spec, unlimited), chain.tuning, job_bytes)

    def count(self, counts: Counts, weight: float) -> None:
        self._counts += _changing(counts, lambda count: count * weight)

    def add(self, block: Block, size: int, weight: float) -> list[Block]:
        """`size` is that of the block as it was read."""
        with self._stopwatch.timing(size, weight):
            results = list(self._finish(block))
            for result in results:
                self.count(counts := counts_once_written(result, self._schema), weight)
                self._written += Counts(counts.written, counts.written, counts.tokens, trained=counts.trained)
                self._written_bytes += result.records.nbytes
                self._totals["bytes"] += result.records.nbytes * weight
                for split, records in divide(result, self._chain.writing.shares):
                    self.splits[split] = self.splits.get(split, 0) + len(records) * weight
                    self._shards(split).write(records)
        for result in self._uncut(block) if self._uncut else results:
            self._measure(result, weight)
        return results

    def _measure(self, result: Block, weight: float) -> None:
        """Gathers the figures by which tokenizers are compared. A record's length leaves out its target."""
        records = result.records
        texts = [records[name] for name in (TEXT, PAIR) if name in records.schema.names]
        lengths = records[LENGTH].to_numpy()
        self._totals["words"] += sum(int(count_words(each).sum()) for each in texts) * weight
        self._totals["tokens"] += int(lengths.sum()) * weight
        self._totals["unknown"] += result.counts.unknown * weight
        if self.encoder and records:
            sizes = sum(pc.binary_length(each).to_numpy() for each in texts)
            groups = records[self._by].cast(pa.string()).fill_null("").dictionary_encode()
            sums = [np.bincount(groups.indices.to_numpy(), each) for each in (sizes, lengths)]
            for name, both in zip(groups.dictionary.to_pylist(), np.transpose(sums), strict=True):
                self._groups[name] += both * weight

    def estimate(self, shared_seconds: float, workers: int) -> Estimate:
        """`shared_seconds` are those of reading and of the steps."""
        counts = _changing(self._counts, lambda count: max(round(count), 1))  # What was seen is never rounded away.
        stored = sum(file.bytes for shard in self._finished() for file in shard.files)
        groups = sorted(self._groups.items(), key=lambda each: (-each[1][0], each[0]))  # The most text comes first.
        cpu_seconds = shared_seconds + self._stopwatch.seconds
        return Estimate(
            name=self.encoder.options.tokenizer if self.encoder else NO_TOKENIZER,
            vocab_size=self.encoder.vocab_size if self.encoder else None,
            counts=msgspec.structs.replace(counts, read=counts.written + counts.total_dropped + counts.total_rejected),
            output_bytes=round(stored * self._totals["bytes"] / max(self._written_bytes, 1)),
            tokens_per_word=_ratio(self._totals["tokens"], self._totals["words"]),
            unknown_rate=_ratio(self._totals["unknown"], self._totals["tokens"]),
            bytes_per_token=_ratio(*sum(self._groups.values(), np.zeros(2)).tolist()),
            bytes_per_token_by={name: float(size / tokens) for name, (size, tokens) in groups if tokens},
            cpu_seconds=cpu_seconds,
            seconds=_START_SECONDS + cpu_seconds / workers,
        )

    def _finished(self) -> list[Shard]:
        return [shard for split in self.splits for shard in self._shards(split).finish()]

    def stand_in(self, rehearsal: Rehearsal, estimate: Estimate) -> None:
        if self._written.written:
            totals = SectionTotals([Receipt("", None, self._written, 0, self._finished())])
            manifest = assemble(self._scratch, self._chain.blueprint(), [totals], RejectLimit(0), "", "pipeline")
            self._scratch.write(MANIFEST, msgspec.json.encode(manifest))
            rehearsal.scales[rehearsal.folder] = estimate.counts.written / self._written.written

    def close(self) -> None:
        for split in self.splits:
            self._shards(split).abandon()


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


class _FieldTrial:
    """Gathers the fields of the records that the steps keep, and all records that come close to a threshold."""

    def __init__(self, schema: Schema, asked: Sequence[tuple[str, float]], steps: Sequence[StepRecord]) -> None:
        self._sample, self._asked = FieldSample(schema), asked
        thresholds = self._sample.thresholds(asked, thresholds_of_steps(steps))
        self._found: dict[Threshold, list[Neighbour]] = {each: [] for each in thresholds}

    def add(self, batch: SampleBatch, block: Block) -> None:
        kept = self._sample.shortened(block.records)
        self._sample.add(kept, batch.weight)
        lost = [(each.reason, each.rows, each.numbers) for each in block.trail.dropped]
        for threshold, found in self._found.items():
            for reason, rows, fields in [("", block.records[LINE].to_numpy(), kept), *lost]:
                if threshold.field not in fields.schema.names:
                    continue
                for value, row in nearest(values_in(fields[threshold.field]), threshold.value):
                    read = batch.example(int(rows[row]), reason)
                    text = read.text if reason else block.texts[row].as_py()
                    found.append(Neighbour(value, read.source, read.line, text, reason or None))

    def finish(self, discretion: Discretion) -> Fields:
        def shown(each: Neighbour) -> Neighbour:
            text = _masked(discretion, each.dropped, each.text) if each.dropped else each.text
            return msgspec.structs.replace(each, text=text and text[:NEIGHBOUR_CHARS])

        thresholds = self._sample.thresholds(self._asked, self._found)  # Now that the strings are known.
        near = [Near.among(each, map(shown, self._found[each])) for each in thresholds]
        return Fields(self._sample.distributions(), near)


def preview(
    request: PreviewRequest, workers: int, threads: EngineThreads | None, rehearsal: Rehearsal | None = None
) -> Preview:
    """`workers` are those of the run to be. `threads` is a limit for the tokenizers, if this process may have one."""
    output = request.output and storage.absolute(request.output)
    inputs, reading = open_inputs(request.input, output, request.reading, keeps_text=not request.tokenizes)
    require_something_to_split(inputs, request.writing)
    request, files = request.with_reading(reading), inputs.files
    units, size = plan_units(files), sum(file.size for file in files)
    chains = _chains(request, files)
    _, chain = chains[0]
    step_records = [step.record for step in chain.listed]
    is_idle = rehearsal and not rehearsal.runs_steps
    with tempfile.TemporaryDirectory(prefix="tokcore-") as scratch, contextlib.ExitStack() as stack:
        trials: list[_Trial] = []
        for encoder, each in chains:
            folder = rehearsal.folder if rehearsal and not trials else f"{scratch}/{len(trials)}"
            trials.append(stack.enter_context(closing(_Trial(encoder, each, folder, size, request.by or SOURCE))))
        sample = take_sample(files, chain.reading, request.sample_bytes)
        sample = _traced(sample, inputs, rehearsal.scales if rehearsal else {})
        with in_job(size):
            for encoder in () if is_idle else filter(None, (trial.encoder for trial in trials)):
                encoder.warm_up(threads)
        hides, fields = hides_rejects(step_records), _FieldTrial(chain.schema, request.near, step_records)
        steps: list[Apply] = _idle_steps(chain) if is_idle else [RunnableStep(step) for step in chain.steps]
        examples, step_seconds = _try_out(sample, steps, trials, fields, hides)
        shared_seconds = step_seconds + (0 if is_idle else _reading_seconds(units, chain.reading, sample))
        workers = min(workers, len(units))
        estimates = [trial.estimate(shared_seconds, workers) for trial in trials]
        if rehearsal:
            trials[0].stand_in(rehearsal, estimates[0])
    discretion = Discretion(step_records, estimates[0].counts)
    records = sum(len(piece.block.records) for piece in sample.pieces)
    found = Preview(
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
        fields=fields.finish(discretion),
    )
    return found.summarised_by(partial(paragraphs_of, found, request))


def _chains(request: PreviewRequest, files: Sequence[InputFile]) -> list[tuple[FramedEncoder | None, TextChain]]:
    """The job with each of its tokenizers. They keep the field of --by, even if the job itself does not."""
    steps = load_steps(request.stepping.steps)
    texts = TextChain.of(request, files, steps, None)
    chains = [_with_tokenizer(request, texts, options) for options in request.tokenizing.each()]
    settle_fields(chains[0][1], files, [])
    require_fields(files, request, steps)
    if not (by := request.by):
        return chains
    if by not in chains[0][1].schema.value_types:
        if missing_fields(files, texts.options, [by]):
            raise UsageError(f"{none_has(files, by)} Check --by.")
        options = msgspec.structs.replace(texts.options, keep_field=(*texts.options.keep_field, by))
        types = settle_types(files, options, texts.field_types)
        chains = [(encoder, replace(chain, options=options, field_types=types)) for encoder, chain in chains]
    if pa.types.is_nested(stored_type(chains[0][1].schema.value_types[by])):
        raise UsageError(f"--by {by} holds lists or objects. Name a field with one value a record.")
    return chains


def _with_tokenizer(
    request: PreviewRequest, texts: TextChain, options: EncodeOptions
) -> tuple[FramedEncoder | None, TextChain]:
    if not request.tokenizes:
        return None, texts
    encoder = FramedEncoder(spec_for(options), options)
    tuning = settle_tuning(request.tuning, request.reading, options.tokenizer)
    return encoder, Chain(**vars(texts), tokenizer=encoder.record, tokenizing=options, tuning=tuning)


def _traced(sample: Sample, inputs: FoundInputs, scales: Mapping[str, float]) -> Sample:
    """For inputs that are datasets. A stand-in's records weigh as much as those they stand for, and lack true lines."""
    paths = {file.name: file.path for each in inputs.datasets for file in each.first_files()}
    pieces = []
    for piece in sample.pieces:
        for folder, scale in scales.items():
            if piece.block.unit and piece.block.unit.files[0].path.startswith(f"{folder}/"):
                piece = piece._replace(weight=piece.weight * scale, has_lines=False)
        pieces.append(piece._replace(paths=paths))
    return sample._replace(pieces=pieces)


def _idle_steps(chain: TextChain) -> list[Apply]:
    def with_empty_fields(block: Block) -> Block:
        for name, kind in (each for step in chain.listed for each in step.adds.items()):
            block = block.with_field(name, pa.nulls(len(block.records), stored_type(kind)))
        return block

    return [*map(RunnableStep, replace(chain, listed=(), filtering=WordLimits()).steps), with_empty_fields]


def _try_out(
    sample: Sample, steps: Sequence[Apply], trials: Sequence[_Trial], fields: _FieldTrial, hides: bool
) -> tuple[list[Example], float]:
    """Gives examples of what is lost with the first tokenizer, and the steps' CPU seconds for the whole input."""
    examples, stopwatch = [], _Stopwatch()
    for piece in sample.pieces:
        met = piece.block.counts  # By the reader.
        for trial in trials:
            trial.count(Counts(dropped=met.dropped, rejected=met.rejected, repaired=met.repaired), piece.weight)
        for each in (each.logged(hides) for each in piece.block.rejects[:EXAMPLES]):
            examples.append(piece.example(each.file, each.line, each.reason, each.excerpt, each.detail))
    for batch in batches_of(sample.pieces):
        size = batch.block.records.nbytes
        with stopwatch.timing(size, batch.weight):
            block = _after_steps(batch, steps)
        fields.add(batch, block)
        for trial in trials:
            results = trial.add(block, size, batch.weight)
            for result in results if trial is trials[0] else ():
                examples += batch.drops_in(result)
                for each in result.rejects:
                    examples.append(batch.example(each.line, each.reason, each.logged(hides).detail))
    return _a_few_of_each(examples), stopwatch.seconds


def _quotable(example: Example, discretion: Discretion, hides_rejects: bool) -> Example:
    text = None if example.detail and hides_rejects else _masked(discretion, example.reason, example.text)
    return msgspec.structs.replace(example, text=text)


def _masked(discretion: Discretion, reason: str, text: str | None) -> str | None:
    """The start of a record as it was read, unless a step may mask or exclude it."""
    with contextlib.suppress(NoText):
        discretion.require_quotable(reason)
        return discretion.masked(text or "")[:_EXAMPLE_CHARS]
    return None


def _after_steps(batch: SampleBatch, steps: Sequence[Apply]) -> Block:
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
    by_reason = groupby(sorted(examples, key=attrgetter("reason")), attrgetter("reason"))
    return [each for _, alike in by_reason for each in spread(list(alike), EXAMPLES)]


def _reading_seconds(units: Sequence[Unit], reading: Reading, sample: Sample) -> float:
    """Sampling reads in small bits, which is slow. So a few blocks are timed as a run would read them."""
    some = [msgspec.structs.replace(unit, files=unit.files[:_TIMED_FILES]) for unit in spread(units, _TIMED_UNITS)]
    clock, size = time.process_time, BLOCK_BYTES
    if reading.options.extractor:  # It works in other processes, and is slow to fill a block.
        clock, size = time.perf_counter, BLOCK_BYTES // 16
    start = clock()
    blocks = (block for unit in some for block in islice(read_unit(unit, reading, size), _TIMED_BLOCKS))
    timed = sum(block.records.nbytes for block in blocks)
    total = sum(piece.block.records.nbytes * piece.weight for piece in sample.pieces)
    return (clock() - start) * total / max(timed, 1)
