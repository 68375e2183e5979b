"""From blocks of text to blocks with ids."""

import os
import re
from collections.abc import Iterator
from functools import partial

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.options.pipeline_options import GoogleCloudOptions

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.engine_use import in_job
from tokcore.core.options import build
from tokcore.core.per_process import PerProcess
from tokcore.dataset.publishing import store_tokenizer
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.resolving import resolve_tokenizer
from tokcore.encoders.spec import TokenizerSpec
from tokcore.encoders.threads import EngineThreads
from tokcore.run.options import TokenizeOptions
from tokcore.run.tokenizing import BlockTokenizer
from tokcore.run.tuning.settings import PLAIN, Tuning
from tokcore.shards.folder import Folder
from tokcore_beam.transforms.blocks import as_blocks, count
from tokcore_beam.transforms.flow import ForEach
from tokcore_beam.transforms.supervision import UNSUPERVISED, Supervision


class Tokenize(beam.PTransform):
    """Adds the column `input_ids`. Takes strings or blocks; `options` are the tokenizing options of `tokcore run`.

    If the pipeline has a `temp_location`, the tokenizer's files are copied there for the workers.
    """

    def __init__(self, tokenizer: str | os.PathLike[str], **options: str | int | bool | None) -> None:
        super().__init__()
        self.options = build(TokenizeOptions, {"tokenizer": tokenizer, **options})
        self.tokenizer = FramedEncoder(resolve_tokenizer(self.options.tokenizer), self.options).record

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        spec = self.tokenizer.spec
        if shared := elements.pipeline.options.view_as(GoogleCloudOptions).temp_location:
            folder = Folder(storage.absolute(shared))
            spec = store_tokenizer(folder, self.tokenizer)[0].spec_in(folder.root)
        return as_blocks(elements) | tokenize_blocks(spec, self.options)


def tokenize_blocks(
    spec: TokenizerSpec,
    options: EncodeOptions,
    tuning: Tuning = PLAIN,
    supervision: Supervision = UNSUPERVISED,
    job_bytes: int = 0,
) -> beam.PTransform:
    """For a tokenizer whose files are already where the workers can read them."""
    tokenizer = PerProcess(partial(_load, spec, options, tuning, supervision.engine_threads, job_bytes))
    # A job on a cluster commits on a worker, so only counters can show its engines.
    return ForEach(partial(_tokenize, tokenizer, job_bytes > 0), supervision, Block)


def _load(
    spec: TokenizerSpec, options: EncodeOptions, tuning: Tuning, threads: EngineThreads | None, job_bytes: int
) -> BlockTokenizer:
    spec.require_same_engine()
    encoder = FramedEncoder(spec, options)
    if threads:
        with in_job(job_bytes):
            encoder.warm_up(threads)
    return BlockTokenizer(encoder, tuning, job_bytes)


def _tokenize(tokenizer: PerProcess[BlockTokenizer], counts_engines: bool, block: Block) -> Iterator[Block]:
    for part in tokenizer.get()(block):
        count(part.counts, block.counts)
        for use in part.engines if counts_engines else ():
            Metrics.counter("tokcore.engines", re.sub(r"\W+", "_", use.name)).inc(use.bytes)
        yield part.vouched_for(block.is_vouched_for)
