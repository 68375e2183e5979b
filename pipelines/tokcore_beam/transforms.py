"""The Beam transforms that read, filter, tokenize and write blocks. They only wire together functions of tokcore.

`ReadBlocks`, `FilterByWords`, `Tokenize` and `WriteShards` are for a user's own pipeline. `process_units` joins the
same parts for `tokcore run`.
"""

import contextlib
import os
import pickle
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import GoogleCloudOptions
from apache_beam.transforms.window import GlobalWindows

from tokcore import storage
from tokcore.chat.exchanges import JoinInput
from tokcore.chat.settings import PLAIN, Tuning
from tokcore.core.blocks import BLOCK_BYTES, Block, block_of_strings
from tokcore.core.counts import Counts, in_job
from tokcore.core.errors import DatasetError, UsageError
from tokcore.core.options import build, flatten, that_are_set
from tokcore.core.runtime import EngineThreads, PerProcess
from tokcore.core.units import Unit
from tokcore.dataset.commit import store_tokenizer
from tokcore.dataset.inventory import require_no_foreign_shards
from tokcore.dataset.lease import require_ours
from tokcore.dataset.manifest import find_manifest
from tokcore.dataset.versions import output_folder
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.loader import spec_for
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerSpec
from tokcore.run.assembly import commit_unplanned
from tokcore.run.blueprint import Blueprint
from tokcore.run.chain import Chain, TextChain, open_inputs
from tokcore.run.discretion import hides_rejects
from tokcore.run.options import RejectLimit, TokenizeOptions, WriteOptions, shrink_share
from tokcore.run.plan import RunPlan
from tokcore.run.receipts import Receipt
from tokcore.run.splits import TRAIN
from tokcore.run.tokenization import BlockTokenizer
from tokcore.run.writer import Destination, UnitWriters
from tokcore.shards.folder import Folder, is_foreign_file
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, plan_reading, plan_units, read_unit
from tokcore.steps.execution import RunnableStep
from tokcore.steps.options import WordLimits
from tokcore.steps.step import Step
from tokcore.steps.words import WordFilter
from tokcore_beam.graph import AsBatches, Gather, Spread, for_each
from tokcore_beam.work import UNSUPERVISED, Supervision

_NOTHING = Counts()


class BlockCoder(beam.coders.Coder):
    """Beam would pickle nearly every block between fused steps, only to learn its size."""

    def encode(self, block: Block) -> bytes:
        return pickle.dumps(block, pickle.HIGHEST_PROTOCOL)

    def decode(self, encoded: bytes) -> Block:
        return pickle.loads(encoded)

    def estimate_size(self, block: Block) -> int:
        return block.records.get_total_buffer_size()

    def to_type_hint(self) -> type:
        return Block


beam.coders.registry.register_coder(Block, BlockCoder)


def _count(after: Counts, before: Counts = _NOTHING) -> None:
    """Adds what one step has counted to the Beam counters in the namespace `tokcore`."""
    earlier = _by_counter(before)
    for name, value in _by_counter(after).items():
        if value > earlier.get(name, 0):
            Metrics.counter("tokcore", name).inc(value - earlier.get(name, 0))


def _by_counter(counts: Counts) -> dict[str, int]:
    plain = {name: getattr(counts, name) for name in ("read", "written", "tokens", "repaired", "truncated", "padding")}
    dropped = {f"dropped_{reason}": value for reason, value in counts.dropped.items()}
    return plain | dropped | {f"rejected_{reason}": value for reason, value in counts.rejected.items()}


class _BatchStrings(beam.DoFn):
    """Makes blocks of a user's own strings."""

    def start_bundle(self) -> None:
        self.texts: list[str] = []
        self.size = 0

    def process(self, element: Any) -> Iterator[Block]:
        if isinstance(element, Block):
            yield element
            return
        if not isinstance(element, str):
            raise UsageError(f"tokcore's transforms take strings, not {type(element).__name__}. Map to the text first.")
        self.texts.append(element)
        self.size += len(element) + 8
        if self.size >= BLOCK_BYTES:
            yield self._flush()

    def finish_bundle(self) -> Iterator[Any]:
        if self.texts:
            yield GlobalWindows.windowed_value(self._flush())

    def _flush(self) -> Block:
        block = block_of_strings(self.texts)
        self.start_bundle()
        _count(block.counts)
        return block


def _as_blocks(elements: beam.PCollection) -> beam.PCollection:
    if elements.element_type is Block:
        return elements
    if not elements.is_bounded or not isinstance(elements.windowing.windowfn, GlobalWindows):
        raise UsageError("tokcore's transforms need a bounded PCollection in the global window.")
    return elements | "BatchStrings" >> beam.ParDo(_BatchStrings()).with_output_types(Block)


# From files to blocks.


class ReadBlocks(beam.PTransform):
    """Reads files, folders or globs as blocks. `options` are the reading options of `tokcore run`.

    The files are listed now, and the list is part of the graph.
    """

    def __init__(self, input: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], **options: Any) -> None:
        super().__init__()
        given = [input] if isinstance(input, str | os.PathLike) else input
        (files, *_), chosen = open_inputs([os.fspath(each) for each in given], None, build(ReadOptions, options))
        if chosen.reads_conversations or chosen.word_label_field:
            raise UsageError("ReadBlocks does not read conversations, prompts or tags. Use tokcore_beam.run for those.")
        self.reading = plan_reading(files, chosen, {})
        self.units = plan_units(files)

    def expand(self, pipeline: beam.pvalue.PBegin) -> beam.PCollection:
        units = pipeline | beam.Impulse() | "ReadUnits" >> Spread(self.units.copy)
        blocks = units | "Read" >> _read_units(self.reading)
        if self.reading.options.fields_beside:
            blocks |= "JoinInput" >> for_each(partial(_join_input, RunnableStep(JoinInput())), output_type=Block)
        return blocks


def _join_input(step: RunnableStep, block: Block) -> Iterator[Block]:
    """`verify` repeats no step for a user's pipeline, so a text that has grown counts as edited."""
    joined = step(block)
    yield joined.marked_unedited(joined.texts.equals(block.texts))


def _read_units(reading: Reading, supervision: Supervision = UNSUPERVISED) -> beam.PTransform:
    """From a PCollection of units to their blocks."""
    reading = msgspec.structs.replace(reading, cores=supervision.cores)
    return for_each(partial(_read, reading=reading), supervision, Block)


def _read(unit: Unit, reading: Reading) -> Iterator[Block]:
    for block in read_unit(unit, reading):
        _count(block.counts)
        yield block.marked_unedited()


# From blocks to fewer or changed records.


class FilterByWords(beam.PTransform):
    """Drops blank records and those outside the limits, and counts them by reason. Takes strings or blocks."""

    def __init__(
        self, *, min_words: int | None = None, max_words: int | None = None, max_word_chars: int | None = None
    ) -> None:
        super().__init__()
        self.limits = build(
            WordLimits, {"min_words": min_words, "max_words": max_words, "max_word_chars": max_word_chars}
        )

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        filtered = _as_blocks(elements) | "Filter" >> _apply_step(WordFilter(self.limits))
        return filtered | "Note" >> beam.Map(_note_limits, self.limits).with_output_types(Block)


def _note_limits(block: Block, limits: WordLimits) -> Block:
    """After several filters the manifest has the strictest of each limit."""
    noted = dict(block.history.options.get("filtering", {}))
    for name, limit in that_are_set(flatten(limits)).items():
        noted[name] = (max if name == "min_words" else min)(limit, noted.get(name, limit))
    return block.made_with(filtering=noted)


def _apply_step(step: Step, supervision: Supervision = UNSUPERVISED) -> beam.PTransform:
    return for_each(partial(_apply, RunnableStep(step), supervision), supervision, Block)


def _apply(step: RunnableStep, supervision: Supervision, block: Block) -> Iterator[Block]:
    result = step(block, supervision.check)
    _count(result.counts, block.counts)
    yield result


# From blocks of text to blocks with ids.


class Tokenize(beam.PTransform):
    """Adds the column `input_ids`. Takes strings or blocks; `options` are the tokenizing options of `tokcore run`.

    If the pipeline has a `temp_location`, the tokenizer's files are copied there for the workers.
    """

    def __init__(self, tokenizer: str | os.PathLike[str], **options: str | int | bool | None) -> None:
        super().__init__()
        self.options = build(TokenizeOptions, {"tokenizer": tokenizer, **options})
        self.tokenizer = FramedEncoder(spec_for(self.options), self.options).record

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        spec = self.tokenizer.spec
        if shared := elements.pipeline.options.view_as(GoogleCloudOptions).temp_location:
            folder = Folder(storage.absolute(shared))
            spec = store_tokenizer(folder, self.tokenizer)[0].spec_in(folder.root)
        return _as_blocks(elements) | "Encode" >> _tokenize_blocks(spec, self.options)


def _tokenize_blocks(
    spec: TokenizerSpec,
    options: EncodeOptions,
    tuning: Tuning = PLAIN,
    supervision: Supervision = UNSUPERVISED,
    job_bytes: int = 0,
) -> beam.PTransform:
    """For a tokenizer whose files are already where the workers can read them."""
    tokenizer = PerProcess(partial(_load, spec, options, tuning, supervision.engine_threads, job_bytes))
    # A job on a cluster commits on a worker, so only counters can show its engines.
    return for_each(partial(_tokenize, tokenizer, job_bytes > 0), supervision, Block)


def _load(
    spec: TokenizerSpec, options: EncodeOptions, tuning: Tuning, threads: EngineThreads | None, job_bytes: int
) -> BlockTokenizer:
    spec.require_same_engine()
    encoder = FramedEncoder(spec, options)
    if threads:
        with in_job(0 if tuning.chat else job_bytes):  # Conversations get an engine, and so a kernel, of their own.
            encoder.warm_up(threads)
    return BlockTokenizer(encoder, tuning, job_bytes)


def _tokenize(tokenizer: PerProcess[BlockTokenizer], counts_engines: bool, block: Block) -> Iterator[Block]:
    for part in tokenizer.get()(block):
        _count(part.counts, block.counts)
        for use in part.history.engines if counts_engines else ():
            Metrics.counter("tokcore.engines", re.sub(r"\W+", "_", use.name)).inc(use.bytes)
        yield part.marked_unedited(block.is_unedited)


# From blocks with ids to a dataset.


class WriteShards(beam.PTransform):
    """Writes tokenized blocks as a dataset, and publishes it when all are written.

    `options` are the writing options of `tokcore run`. The result has one element: the dataset's folder.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        max_rejects: int | str = 0,
        overwrite: bool = False,
        max_shrink: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.folder = output_folder(output)
        self.options = build(WriteOptions, options)
        self.limit, self.max_shrink, self.overwrite = RejectLimit(max_rejects), max_shrink, overwrite
        shrink_share(max_shrink)
        require_ours(self.folder)
        if find_manifest(self.folder) and not overwrite:
            raise DatasetError(f"{self.folder.root} already holds a dataset. Pass overwrite=True to replace it.")
        splits = {TRAIN, *self.options.shares}
        foreign = (path for path, _ in self.folder.listing() if is_foreign_file(splits, path))
        require_no_foreign_shards(self.folder, self.options.format, foreign)

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        if blocks.element_type is str:
            raise UsageError("WriteShards got strings, which have no ids. Put Tokenize before it.")
        write = _WriteWithBlueprint(Destination(self.folder, self.options, uuid.uuid4().hex, self.limit))
        written = blocks | "Write" >> beam.ParDo(write)
        return (
            written
            | AsBatches()
            | "Commit" >> Gather(partial(_commit, self.folder, self.limit, self.max_shrink, self.overwrite))
        )


class _WriteUnits(beam.DoFn):
    """Blocks in; a receipt a unit out, as JSON. A user's strings make one unit a bundle."""

    def __init__(self, destination: Destination, supervision: Supervision = UNSUPERVISED) -> None:
        self.destination, self.supervision = destination, supervision
        self.writers: UnitWriters | None = None

    def start_bundle(self) -> None:
        self.teardown()
        self.writers = UnitWriters(self.destination, self.supervision.add_rejects)

    def process(self, block: Block) -> Iterator[bytes]:
        assert self.writers
        with self.supervision.watching():
            yield from map(self.emit, self.writers.add(block))
            self.supervision.advance(block.input_bytes)

    def finish_bundle(self) -> Iterator[Any]:
        assert self.writers
        with self.supervision.watching(), contextlib.closing(self.writers):
            if not self.supervision.stopped:
                yield from map(GlobalWindows.windowed_value, map(self.emit, self.writers.finish()))

    def teardown(self) -> None:
        if self.writers:
            self.writers.close()

    def emit(self, receipt: Receipt) -> bytes:
        _count(Counts(written=receipt.counts.written, tokens=receipt.counts.tokens, padding=receipt.counts.padding))
        return msgspec.json.encode(receipt)


class _WriteWithBlueprint(_WriteUnits):
    """With no job behind the pipeline, only the blocks know what was done to them."""

    made_with: Mapping[str, Any] = {}
    edited = False

    def process(self, block: Block) -> Iterator[bytes]:
        if not isinstance(block, Block):
            raise UsageError(f"WriteShards got a {type(block).__name__}, which has no ids. Put Tokenize before it.")
        steps = [{**each, "filtering": None, "reading": None} for each in (self.made_with, block.history.options)]
        if self.made_with and steps[0] != steps[1]:
            raise _mixed_error()
        self.made_with, self.edited = block.history.options, self.edited or not block.is_unedited
        yield from super().process(block)

    def emit(self, receipt: Receipt) -> bytes:
        steps = {"reading": ReadOptions(), "filtering": {}, **self.made_with}
        groups = (steps["reading"], WordLimits(), steps["tokenizing"], self.destination.options)
        blueprint = Blueprint.of(steps["tokenizer"], *groups, **steps["filtering"], edited=self.edited)
        return msgspec.json.encode((blueprint, msgspec.Raw(super().emit(receipt))))


def _mixed_error() -> UsageError:
    return UsageError("WriteShards got blocks from different Tokenize steps. Flatten first, then tokenize once.")


def _commit(
    folder: Folder, limit: RejectLimit, max_shrink: str | None, overwrite: bool, elements: Iterable[bytes]
) -> str:
    written = [msgspec.json.decode(each, type=tuple[Blueprint, Receipt]) for each in elements]
    shaping = EncodeOptions.__struct_fields__
    kinds = [(each.tokenizer and each.tokenizer.sha256, *map(each.options.get, shaping)) for each, _ in written]
    if any(kind != kinds[0] for kind in kinds):
        raise _mixed_error()
    blueprint = max((each for each, _ in written), key=lambda each: each.options["edited"], default=None)
    commit_unplanned(folder, blueprint, [receipt for _, receipt in written], limit, max_shrink, overwrite)
    return folder.root


# What the commands' stages pass their results through.


def process_units(
    plan: RunPlan, chain: TextChain, job_bytes: int, units: beam.PCollection, supervision: Supervision
) -> beam.PCollection:
    """From units to their receipts. Beam fuses these steps, so text and tokens never cross a shuffle."""
    blocks = units | "ReadBlocks" >> _read_units(chain.reading, supervision)
    for number, step in enumerate(chain.steps, 1):
        blocks |= f"Step {number} {step.name}" >> _apply_step(step, supervision)
    if isinstance(chain, Chain):
        spec = chain.tokenizer.spec
        blocks |= "Tokenize" >> _tokenize_blocks(spec, chain.tokenizing, chain.tuning, supervision, job_bytes)
    else:
        blocks |= "Measure" >> for_each(replace(chain, listed=()).as_stored, supervision, Block)
    limit = RejectLimit(plan.max_rejects)
    hides = hides_rejects([step.record for step in chain.listed])
    destination = Destination(
        plan.folder, chain.writing, plan.blueprint.with_lists, limit, plan.rejected_already, hides, chain.schema
    )
    return blocks | "WriteShards" >> beam.ParDo(_WriteUnits(destination, supervision))


def add_up_by_key(
    kind: type, then: Callable[[Any], Any], tallies: beam.PCollection, supervision: Supervision
) -> beam.PCollection:
    """Gives what `then` makes of each key's total. `kind` has the methods of `tokcore.tools.vocab.WordCounts`."""
    totals = tallies | "AddUp" >> beam.CombinePerKey(_AddTallies(kind))
    return totals | "UseTotals" >> for_each(lambda total: [then(total[1])], supervision)


class _AddTallies(beam.CombineFn):
    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def create_accumulator(self) -> Any:
        return self.kind()

    def add_input(self, total: Any, tally: Any) -> Any:
        return total.add(tally)

    def merge_accumulators(self, tallies: Iterable[Any]) -> Any:
        return self.kind.of_all(tallies)

    def compact(self, total: Any) -> Any:
        return total.add_up()

    def extract_output(self, total: Any) -> Any:
        return total.add_up()
