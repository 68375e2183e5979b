"""In an append, an earlier document matters only if a new one has the same key, such as its digest.

So the new documents go into an exchange first, and a table of bits then keeps nearly all earlier ones out of it.
"""

import numpy as np
import pyarrow as pa

from tokcore.core.stage import Scratch, Stage
from tokcore.export.exchange import KEY, Exchange, Ranking
from tokcore.export.plan import ExportPlan

_BITS_A_KEY = 64
_MOST_KEYS = 1 << 24  # One worker reads them all. With more, every earlier document is let through.
_SIEVES = Scratch("sieve", np.ndarray)


def then_for_earlier(stage: Stage) -> list[Stage]:
    """A stage for the new pieces, whose finish calls `make_sieve`, and the same work for the earlier ones."""
    return [stage, Stage(f"{stage.name}Earlier", stage.do, tasks=ExportPlan.earlier_tasks)]


def make_sieve(plan: ExportPlan, files: Scratch[pa.RecordBatch], keys_a_document: int) -> None:
    if not plan.appending:
        return
    keys = keys_a_document * sum(plan.sizes[split][number] for split, number in plan.tasks())
    bits = np.full(1, 0xFF, np.uint8)
    if keys <= _MOST_KEYS:
        bits, ranking = np.zeros(1 << (keys * _BITS_A_KEY // 8).bit_length(), np.uint8), Ranking(plan)
        for task in plan.tasks():
            for rows in Exchange(plan, files).written_by(ranking.place_of(*task)):
                np.bitwise_or.at(bits, *_places(bits, rows[KEY].to_numpy()))
    _SIEVES.save(plan, bits, files.name)


class Sieve:
    """For one piece's keys in one exchange."""

    def __init__(self, plan: ExportPlan, files: Scratch[pa.RecordBatch], split: str, number: int) -> None:
        self._bits = _SIEVES.load(plan, files.name) if plan.is_earlier(split, number) else None

    def passes(self, keys: np.ndarray) -> np.ndarray:
        """False only for a key of an earlier document that no new one has."""
        if self._bits is None:
            return np.ones(keys.shape, bool)
        places, bits = _places(self._bits, keys)
        return self._bits[places] & bits > 0


def _places(bits: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The byte of each key, and its bit there."""
    return (keys >> 3).view(np.int64) & len(bits) - 1, 1 << (keys.astype(np.uint8) & 7)
