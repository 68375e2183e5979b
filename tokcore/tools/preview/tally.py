"""Adds up weighted counts, and the time that work takes."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from tokcore.core.counts import Counts

_SLOWEST = 3  # Times the median pace. A block that is slower still was loading something, which a run does only once.


class Tally:
    def __init__(self) -> None:
        self._plain = Counts()  # It has every key, and knows which counts are None.
        self._totals: dict[tuple[str, ...], float] = defaultdict(float)

    def add(self, counts: Counts, weight: float) -> None:
        self._plain += counts
        for name, value in msgspec.structs.asdict(counts).items():
            if isinstance(value, tuple):
                continue
            for key, count in value.items() if isinstance(value, dict) else [("", value or 0)]:
                self._totals[name, key] += count * weight

    def counts(self) -> Counts:
        """Whole numbers, which add up as a ledger does. What the sample has at all is never rounded away."""

        def total(name: str, key: str, seen: Any) -> Any:
            if isinstance(seen, dict):
                return {each: total(name, each, count) for each, count in seen.items()}
            return seen if isinstance(seen, tuple) else seen and max(round(self._totals[name, key]), 1)

        counts = Counts(**{name: total(name, "", seen) for name, seen in msgspec.structs.asdict(self._plain).items()})
        return msgspec.structs.replace(counts, read=counts.written + counts.total_dropped + counts.total_rejected)


class Stopwatch:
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
