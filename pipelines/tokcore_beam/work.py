"""What a job hands to a runner, and what a runner hands to the job's graph. Does not import Beam."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from tokcore.core.runtime import EngineThreads
    from tokcore.core.stage import Stage
    from tokcore.shards.folder import Folder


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


class Lanes(Protocol):
    """The threads of a local run. Each makes the same calls, and takes the next task when it becomes free."""

    count: int

    def perform(self, stage: "Stage", supervision: "Supervision") -> None:
        """Does this lane's share of a stage, and returns once one of the lanes has finished it."""

    def share_of(self, last: "Stage", supervision: "Supervision") -> Iterator[Any]:
        """The results of the tasks that this lane takes of the last stage."""


class Supervision:
    """What a runner adds around all of tokcore's transforms: a way to stop, to report errors, and to show progress.

    This one does nothing, and serves a user's own pipeline. Any is pickled, and is called from several threads.
    """

    lanes: Lanes | None = None  # Without them, Beam spreads the work.
    engine_threads: "EngineThreads | None" = None  # Set where each worker must limit its own engine.
    cores = 1  # How many each task may keep busy.
    add_rejects: Callable[[int], int] | None = None  # Adds to the count of all workers, and gives the sum.

    @property
    def stopped(self) -> bool:
        """Whether the run has failed, so that results which are still arriving are incomplete."""
        return False

    def check(self) -> None:
        """Called between blocks. Raises if this worker should stop."""

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Passes an error inside it on to the launcher."""
        return contextlib.nullcontext()

    def advance(self, amount: int) -> None:
        """Reports bytes done."""

    def tick(self, amount: int) -> None:
        self.advance(amount)
        self.check()

    def do_task(self, do: Callable[..., Iterable[Any] | None], task: tuple[Any, ...]) -> Iterable[Any]:
        """`do` is a stage's."""
        self.check()
        return do(*task, self.tick) or ()


UNSUPERVISED = Supervision()
