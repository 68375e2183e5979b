"""What a job hands to a runner, and what a runner hands to the job's graph. Does not import Beam."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from tokcore.core.runtime import EngineThreads
    from tokcore.core.stage import Stage
    from tokcore.shards.folder import Folder

# Every lane calls it with the same tasks, and gets only those that it was first to ask for.
Queue = Callable[[Iterable[Any]], Iterator[Any]]
# Every lane calls it with its own work and a finish. It returns once one lane has called that with all the results.
Meeting = Callable[[Callable[[], Iterable[Any]], Callable[..., None] | None], None]


class Size(NamedTuple):
    bytes: int  # In the measure that the tasks report their progress in.
    pieces: int  # How many workers it can keep busy.
    divisible: bool = False  # It is one stage that shuffles nothing, so several processes can each run its graph.
    holds_gil: bool = False  # Threads would only wait for each other.
    loaded_bytes: int = 0  # Of the steps' files, such as models, which each process loads for itself.


class Hold(NamedTuple):
    """A dataset's folder, and the id under which this run has its lease."""

    folder: "Folder"
    run: str


class Work(NamedTuple):
    size: Size
    stages: "Sequence[Stage]"  # The commit included.
    hold: Hold | None = None
    failure_note: str | None = None  # The file in which a cluster's worker leaves an error that no retry can cure.
    warm_up: "Callable[[EngineThreads | None], None] | None" = None  # Loading that need not wait for Beam.


NO_TASKS = Size(0, 0)  # Such work needs no runner, and Beam is not imported for it.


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
    """The threads of a local run, each of which takes the next task when it becomes free."""

    @property
    def count(self) -> int: ...

    def new_queue(self) -> Queue: ...

    def new_meeting(self) -> Meeting: ...


def _ignore(amount: int) -> None:
    pass


@dataclass(frozen=True)
class Supervision:
    """What a runner adds where Beam offers nothing: a way to stop, progress, and a queue of work.

    The defaults do nothing, and serve a user's own pipeline.
    """

    guard: Guard = field(default_factory=Guard)
    advance: Callable[[int], object] = _ignore  # Reports bytes done.
    add_rejects: Callable[[int], int] | None = None  # Adds to the count of all workers, and gives the sum.
    lanes: Lanes | None = None  # Without them, Beam spreads the work.
    engine_threads: "EngineThreads | None" = None  # Set where each worker must limit its own engine.
    cores: int = 1  # How many each task may keep busy.

    def tick(self, amount: int) -> None:
        self.advance(amount)
        self.guard.check()


UNSUPERVISED = Supervision()
