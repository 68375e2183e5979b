"""What a job hands to a runner, and what a runner hands to the graph. Does not import Beam."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    from tokcore.core.runtime import EngineThreads

Item = TypeVar("Item")


class Guard:
    """Stands around all the work of tokcore's transforms. Safe to share between threads."""

    @property
    def stopped(self) -> bool:
        """Whether the run has failed, so that results which are still arriving are incomplete."""
        return False

    def check(self) -> None:
        """Called between blocks. Raises if this worker should stop."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Passes an error inside it on to the launcher."""
        return contextlib.nullcontext()


class Lanes(Protocol):
    """The threads of a local run, each of which takes the next item when it becomes free."""

    @property
    def count(self) -> int: ...

    def new_queue(self) -> Callable[[Iterable[Item]], Iterator[Item]]:
        """Every lane calls the result with the same items, and gets only those that it was first to ask for."""


def _ignore(amount: int) -> None:
    pass


@dataclass(frozen=True)
class Supervision:
    guard: Guard = field(default_factory=Guard)
    advance: Callable[[int], object] = _ignore  # Reports bytes done.
    add_rejects: Callable[[int], int] | None = None  # Adds to the count of all workers, and gives the sum.
    lanes: Lanes | None = None  # Without them, Beam spreads the work.
    repeats_work: bool = False  # Whether finished work may be handed out again after a failure.
    engine_threads: "EngineThreads | None" = None  # Set where each worker must limit its own engine.


UNSUPERVISED = Supervision()
