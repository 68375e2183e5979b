"""The selectors that drop a document for its length."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LENGTH
from tokcore.export.documents import read_piece
from tokcore.export.selectors.selector import Selector
from tokcore.export.sources import IS_TOO_LONG
from tokcore.export.standing import all_verdicts, verdicts_on
from tokcore.export.task import Task


def _empty(task: Task) -> pa.RecordBatch:
    """Where documents are joined, one with no tokens would vanish without being counted."""
    return verdicts_on(np.flatnonzero(task.lengths() == 0), NO_TOKENS.reason)


def _too_long(task: Task) -> pa.RecordBatch:
    """The examples that are longer than a packed row, if not even their first answer fits in one."""
    found = []
    for documents in read_piece(task.piece, task.shape, [IS_TOO_LONG]) if task.shape.cuts_examples else ():
        long = documents.filter(documents[IS_TOO_LONG])
        ending = f"tokens, and no answer ends within {task.options.pack}"
        evidence = pc.binary_join_element_wise("has", long[LENGTH].cast(pa.string()), ending, " ")
        found.append(verdicts_on(task.rows_of(long), TOO_LONG.reason, evidence))
    return all_verdicts(found)


NO_TOKENS: Selector = Selector("no_tokens", lambda options: options.joins, drops=_empty)
TOO_LONG: Selector = Selector("too_long", lambda options: options.best_fit, drops=_too_long)
