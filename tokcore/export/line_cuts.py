"""The lines that --dedup-lines takes out of a piece's documents. A mix and the shards see the texts without them."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LENGTH
from tokcore.core.ragged import offsets_of, places_in_rows
from tokcore.core.stage import Scratch
from tokcore.export.documents import with_column
from tokcore.export.task import Task


class LineCuts(msgspec.Struct, frozen=True):
    lines: np.ndarray  # For each document, how many it loses.
    sizes: np.ndarray  # Likewise in bytes, with a line end for each line.
    places: np.ndarray  # For each lost line, in the order of the documents, its number in its document.


LINE_CUTS = Scratch("line-cuts", LineCuts)


def cuts_of(task: Task) -> LineCuts:
    if task.options.dedup_lines:
        return task.load(LINE_CUTS)
    nothing = np.zeros(task.size, np.int8)
    return LineCuts(nothing, nothing, nothing[:0])


def lengths_left(task: Task) -> np.ndarray:
    return np.maximum(task.lengths() - cuts_of(task).sizes, 0)


def without_cut_lines(task: Task, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """`batches` have documents of the piece, with or without their texts."""
    cuts, name = cuts_of(task), task.shape.main.name
    edges = offsets_of(cuts.lines)
    for documents in batches:
        rows = task.rows_of(documents)
        if (counts := cuts.lines[rows].astype(np.int64)).any():
            lengths = np.maximum(documents[LENGTH].to_numpy() - cuts.sizes[rows], 0)
            documents = with_column(documents, LENGTH, pa.array(lengths, documents[LENGTH].type))
            if name in documents.schema.names:
                places = cuts.places[np.repeat(edges[rows], counts) + places_in_rows(counts)]
                texts = _without(documents[name], counts, places)
                documents = with_column(documents, name, texts)
        yield documents


def _without(texts: pa.Array, counts: np.ndarray, places: np.ndarray) -> pa.Array:
    lines = pc.split_pattern(texts, "\n")
    offsets, stays = lines.offsets.to_numpy(), np.ones(len(lines.values), bool)
    stays[np.repeat(offsets[:-1], counts) + places] = False
    left = pa.LargeListArray.from_arrays(offsets - offsets_of(counts), lines.values.filter(stays))
    return pc.binary_join(left, pa.scalar(b"\n", texts.type))
