"""Rows of ids with their loss masks."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tokcore.core.ragged import Ragged
from tokcore.encoders.chat.refusals import Refused


class Encoded(NamedTuple):
    ids: Ragged
    trained: Ragged  # int8: 1 for each id that has a loss.
    refused: dict[int, Refused]  # By row. Such a row is empty.
    left_out: dict[int, Counter[str]]  # By row, the parts that its template was allowed to leave out.


def mask_of(ids: Ragged, starts: np.ndarray, ends: np.ndarray) -> Ragged:
    """Marks `ids.values[start:end]` for each pair. The pairs are in order, and may overlap."""
    ends = np.maximum.accumulate(np.maximum(starts, ends))
    edges = np.column_stack([starts, ends]).reshape(-1)
    runs = np.diff(np.maximum.accumulate(edges), prepend=0, append=len(ids.values))
    return Ragged(np.repeat((np.arange(len(runs)) & 1).astype(np.int8), runs), ids.offsets)


def shared_lengths(some: Ragged, others: Ragged) -> np.ndarray:
    """For each row, how many ids the two start with alike."""
    lengths = np.minimum(some.lengths, others.lengths)
    some, others = some.head(lengths), others.head(lengths)
    differences = np.append(np.flatnonzero(some.values != others.values), len(some.values))
    starts = some.offsets[:-1]
    return np.minimum(differences[np.searchsorted(differences, starts)] - starts, lengths)
