"""How much disk an export needs, which is worked out from the sources' manifests and checked before any work."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tokcore.core.errors import size
from tokcore.export.plan import ExportPlan, Piece, ShardSlice
from tokcore.export.selectors import selectors_of
from tokcore.export.selectors.selector import Load
from tokcore.export.sources import SourceDataset
from tokcore.run.splits import TRAIN
from tokcore.shards import shard_format
from tokcore.shards.files import DTYPES

# Bytes, each rounded up from the columns that are written.
_SORTED_DOCUMENT = 56  # Its key, number, length, line and offsets.
_WRITTEN_DOCUMENT = 32  # Its entries in an index and a sidecar.
_NOTED_DOCUMENT = 48  # Its identity, its copies and its marks.
_SIFTED_DOCUMENT, _MOST_SIFTED = 288, 768 << 20  # Its keys in an append's sieves, and the largest those can be.
_VERDICT = 64  # Without its evidence.
_NAME = 64  # The words and numbers around the names of a document's file and source.
_FRAME = 1024  # An Arrow batch with nothing in it.
_LISTED = 1024  # A shard's or an input file's entries in the plan and the manifest.
_PIECE = 48 << 10  # A piece's small files.
_PACKED_FIELDS = 4  # How many times smaller a sidecar is taken to be than its fields.


class Need(NamedTuple):
    """In bytes, on the output's disk. The published export stays until the new one is whole."""

    scratch: int  # At most, at any one time.
    shards: int  # Roughly, with the files that go with them.

    def __str__(self) -> str:
        return f"up to {size(self.scratch)} of scratch space, and about {size(self.shards)} for new shards"


def need_of(
    plan: ExportPlan, pieces: Mapping[str, Sequence[Piece]], sources: Sequence[SourceDataset], notes: Iterable[bytes]
) -> Need:
    shape, options = plan.shape, plan.options
    every = [span for split, number in plan.all_tasks() for span in pieces[split][number].spans]
    new = [span for split, number in plan.tasks() for span in pieces[split][number].spans]
    file_name = max((len(file.name.encode()) for each in sources for file in each.first_files), default=0) + 8
    name = file_name + max(len(os.path.basename(root).encode()) for root in plan.sources) + _NAME
    load = Load(_documents(every), _documents(new), _tokens(plan, every), name)

    copies, fields = _copies(plan, new), [_field_bytes(plan, each) for each in sources]
    tokens = sum(_tokens(plan, [span]) * copies[span.shard.split] for span in new)
    documents: float = sum(span.records * math.ceil(copies[span.shard.split]) for span in new)
    documents = min(documents, tokens + load.new_documents) + (tokens / options.pack if options.pack else 0)
    others = sum(span.records * fields[span.dataset] * copies[span.shard.split] for span in new)
    marks = sum(name in shape.main.names for name in shape.columns)  # Masks and token types take a byte a token.
    sorting = tokens * (DTYPES[shape.dtype].itemsize * shape.width + marks) + others
    sorting = options.reorders * (sorting + documents * (_SORTED_DOCUMENT + file_name + 8 * marks))
    shards = tokens * plan.token_bytes + others + documents * _WRITTEN_DOCUMENT

    selectors = selectors_of(options, plan.pieces)
    wants = [scratch(plan, load) for scratch in {each.scratch for each in selectors if each.scratch}]
    lasting: float = load.documents * (_NOTED_DOCUMENT + bool(selectors) * (_VERDICT + name))
    lasting += sum(each.lasting for each in wants) + max((each.on_drops for each in wants), default=0)
    passing = max([sorting, *(each.passing for each in wants)])  # Each is deleted before the next is written.
    count = len(plan.all_tasks())
    exchanges = options.reorders + sum(each.exchanges for each in wants) + 2 * bool(plan.appending)
    frames = count * (exchanges * count + 2 * passing // plan.limits.memory_bytes) * _FRAME
    # Each worker has a piece or a bucket in a file of its own, unless that fits in memory.
    spilt = max([passing * (passing > count * plan.limits.memory_bytes // 2), *(each.in_workers for each in wants)])
    spilt *= min(1, (os.cpu_count() or 1) / count)
    listed = len(every) + sum(len(each.first_files) for each in sources)
    plans = sum(map(len, notes)) + listed * _LISTED + count * _PIECE
    sieves = bool(plan.appending) * min(load.new_documents * _SIFTED_DOCUMENT, _MOST_SIFTED)
    return Need(int(lasting + passing + frames + spilt + plans + sieves), int(shards))


def _documents(spans: Iterable[ShardSlice]) -> int:
    return sum(span.records for span in spans)


def _tokens(plan: ExportPlan, spans: Iterable[ShardSlice]) -> float:
    """With their padding, or with an EOS each."""
    padded = plan.shape.padded_to
    return sum(span.records * (padded or span.shard.tokens / span.shard.records + 1) for span in spans)


def _copies(plan: ExportPlan, spans: Sequence[ShardSlice]) -> dict[str, float]:
    """By split, the most that is written of it, as a share."""
    options, train = plan.options, _tokens(plan, (span for span in spans if span.shard.split == TRAIN))
    most, tokens = options.max_epochs or 1, options.mix_size if options.weighs_lengths else 0
    return dict.fromkeys(plan.pieces, 1.0) | {TRAIN: min(most, tokens / train) if tokens and train else most}


def _field_bytes(plan: ExportPlan, source: SourceDataset) -> float:
    """Of a record's kept fields and further sequences. No manifest has this, so it is judged with a wide margin."""
    schema, manifest = plan.shape.schema, source.manifest
    further = [name for each in schema.further for name in each.names]
    names = [name for name in source.sample.schema.names if name in (*schema.field_types, *further)]
    if not names:
        return 0
    in_tables = sum(file.bytes for shard in manifest.shards for file in shard.files if file.path.endswith(".parquet"))
    sampled = source.sample.select(names).nbytes / len(source.sample)
    # Otherwise the tables hold the ids too, and say little of the fields.
    is_apart = not shard_format(manifest.format).loads_as
    return max(2 * sampled, is_apart * _PACKED_FIELDS * in_tables / manifest.counts.written)
