"""The selectors that drop a document for its length."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.export.documents import lengths_of, read_piece
from tokcore.export.plan import ExportPlan
from tokcore.export.selectors.selector import Selector
from tokcore.export.sources import IS_TOO_LONG


def _has_tokens(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """Where documents are joined, one with no tokens would vanish without being counted."""
    return lengths_of(plan.piece(split, number), plan.shape) > 0


def _can_fit(plan: ExportPlan, split: str, number: int) -> np.ndarray:
    """False for an example that is longer than a packed row, if not even its first answer fits in one."""
    if not plan.shape.cuts_examples:
        return np.ones(plan.sizes[split][number], bool)
    batches = read_piece(plan.piece(split, number), plan.shape, [IS_TOO_LONG])
    return ~np.concatenate([documents[IS_TOO_LONG].to_numpy(zero_copy_only=False) for documents in batches])


def _evidence(plan: ExportPlan, split: str, number: int, rows: np.ndarray) -> pa.Array:
    lengths = pa.array(lengths_of(plan.piece(split, number), plan.shape)[rows]).cast(pa.string())
    return pc.binary_join_element_wise("has", lengths, f"tokens, and no answer ends within {plan.options.pack}", " ")


NO_TOKENS = Selector("no_tokens", lambda options: options.joins, _has_tokens)
TOO_LONG = Selector("too_long", lambda options: options.best_fit, _can_fit, evidence=_evidence)
