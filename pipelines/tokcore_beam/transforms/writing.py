"""From blocks with ids to a dataset."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import apache_beam as beam
import msgspec
from apache_beam.transforms.window import GlobalWindows

from tokcore import storage
from tokcore.core.blocks import Block
from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, UsageError
from tokcore.core.options import build
from tokcore.dataset.lease import require_ours
from tokcore.dataset.manifest import find_manifest
from tokcore.encoders.options import EncodeOptions
from tokcore.run.committing import commit_unplanned
from tokcore.run.options import RejectLimit, WriteOptions, shrink_share
from tokcore.run.receipts import Receipt
from tokcore.run.recipe import Recipe
from tokcore.run.writer import Destination, UnitWriters
from tokcore.shards.folder import Folder
from tokcore.sources.options import ReadOptions
from tokcore.steps.options import WordLimits
from tokcore_beam.transforms.blocks import count
from tokcore_beam.transforms.flow import Gather
from tokcore_beam.transforms.supervision import UNSUPERVISED, Supervision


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
        self.folder = Folder(storage.absolute(output))
        self.options = build(WriteOptions, options)
        self.limit, self.max_shrink = RejectLimit(max_rejects), max_shrink
        shrink_share(max_shrink)
        require_ours(self.folder)
        if find_manifest(self.folder) and not overwrite:
            raise DatasetError(f"{self.folder.root} already holds a dataset. Pass overwrite=True to replace it.")

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        if blocks.element_type is str:
            raise UsageError("WriteShards got strings, which have no ids. Put Tokenize before it.")
        write = _WriteWithRecipe(Destination(self.folder, self.options, uuid.uuid4().hex, self.limit))
        written = blocks | "Write" >> beam.ParDo(write)
        return written | "Commit" >> Gather(
            partial(_commit, self.folder, self.limit, self.max_shrink), may_be_empty=True
        )


class WriteUnits(beam.DoFn):
    """Blocks in; a receipt a unit out, as JSON. A user's strings make one unit a bundle."""

    def __init__(self, destination: Destination, supervision: Supervision = UNSUPERVISED) -> None:
        self.destination, self.supervision = destination, supervision
        self.writers: UnitWriters | None = None

    def start_bundle(self) -> None:
        self.teardown()
        self.writers = UnitWriters(self.destination, self.supervision.add_rejects)

    def process(self, block: Block) -> Iterator[bytes]:
        assert self.writers
        with self.supervision.guard.watching():
            yield from map(self.emit, self.writers.add(block))
            self.supervision.advance(block.input_bytes)

    def finish_bundle(self) -> Iterator[Any]:
        assert self.writers
        with self.supervision.guard.watching(), contextlib.closing(self.writers):
            if not self.supervision.guard.stopped:
                yield from map(GlobalWindows.windowed_value, map(self.emit, self.writers.finish()))

    def teardown(self) -> None:
        if self.writers:
            self.writers.close()

    def emit(self, receipt: Receipt) -> bytes:
        count(Counts(written=receipt.counts.written, tokens=receipt.counts.tokens, padding=receipt.counts.padding))
        return msgspec.json.encode(receipt)


class _WriteWithRecipe(WriteUnits):
    """With no job behind the pipeline, only the blocks know what was done to them."""

    made_with: Mapping[str, Any] = {}
    edited = False

    def process(self, block: Block) -> Iterator[bytes]:
        if not isinstance(block, Block):
            raise UsageError(f"WriteShards got a {type(block).__name__}, which has no ids. Put Tokenize before it.")
        steps = [{**each, "filtering": None, "reading": None} for each in (self.made_with, block.recipe)]
        if self.made_with and steps[0] != steps[1]:
            raise _mixed_error()
        self.made_with, self.edited = block.recipe, self.edited or not block.is_vouched_for
        yield from super().process(block)

    def emit(self, receipt: Receipt) -> bytes:
        steps = {"reading": ReadOptions(), "filtering": {}, **self.made_with}
        groups = (steps["reading"], WordLimits(), steps["tokenizing"], self.destination.options)
        recipe = Recipe.of(steps["tokenizer"], *groups, **steps["filtering"], edited=self.edited)
        return msgspec.json.encode((recipe, msgspec.Raw(super().emit(receipt))))


def _mixed_error() -> UsageError:
    return UsageError("WriteShards got blocks from different Tokenize steps. Flatten first, then tokenize once.")


def _commit(folder: Folder, limit: RejectLimit, max_shrink: str | None, elements: Iterable[bytes]) -> str:
    written = [msgspec.json.decode(each, type=tuple[Recipe, Receipt]) for each in elements]
    shaping = EncodeOptions.__struct_fields__
    if len({(each.tokenizer.sha256, *map(each.options.get, shaping)) for each, _ in written}) > 1:
        raise _mixed_error()
    recipe = max((each for each, _ in written), key=lambda each: each.options["edited"], default=None)
    commit_unplanned(folder, recipe, [receipt for _, receipt in written], limit, max_shrink)
    return folder.root
