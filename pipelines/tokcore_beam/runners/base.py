"""What a job hands to a runner, and what every runner provides. Does not import Beam."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from tokcore.core.options import Name, Options, Positive, option
from tokcore_beam.work import Supervision

if TYPE_CHECKING:
    from tokcore.core.runtime import EngineThreads
    from tokcore.shards.folder import Folder

# Given the total, it shows progress for as long as it is entered, and gives a function to report the amount done.
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]
# Adds a job's transforms to a pipeline, and gives the PCollection of their results.
Graph = Callable[[Any, Supervision], Any]


@contextlib.contextmanager
def no_progress(total: int) -> Iterator[Callable[[int], None]]:
    yield lambda done: None


class RunnerOptions(Options, frozen=True, kw_only=True):
    """Running (Beam's own options work too; whatever follows -- goes to Beam unchecked)"""

    workers: Annotated[Positive | None, option("how many workers; by default one a core", "N")] = None
    runner: Annotated[Name, option("DirectRunner is this machine; or FlinkRunner, DataflowRunner", "NAME")] = (
        "DirectRunner"
    )
    no_wait: Annotated[bool, option("exit once a cluster has taken the job, which then commits by itself")] = False


class Size(NamedTuple):
    bytes: int  # In the measure that the graph reports its progress in.
    pieces: int  # How many workers it can keep busy.
    divisible: bool = False  # The graph is one Spread and work on each item, so several processes can each run it.
    holds_gil: bool = False  # Threads would only wait for each other.


class Hold(NamedTuple):
    """A dataset's folder, and the id under which this run has its lease."""

    folder: "Folder"
    run: str


class Round(NamedTuple):
    """Items that any workers can do, and what one of them does once all are done. The functions can be pickled."""

    name: str
    items: Callable[[], Sequence[Any]]
    do: Callable[[Supervision, Any], None]
    finish: Callable[[], None]


class Work(NamedTuple):
    size: Size
    graph: Graph
    commit: Callable[[Iterable[Any]], None]  # Given the graph's results, once all of it has succeeded. May run twice.
    hold: Hold | None = None
    failure_note: str | None = None  # The file in which a cluster's worker leaves an error that no retry can cure.
    warm_up: "Callable[[EngineThreads | None], None] | None" = None  # Loading that need not wait for Beam.
    rounds: Sequence[Round] = ()  # If the graph is just these, one after the other.

    @classmethod
    def only(cls, commit: Callable[[Iterable[Any]], None]) -> "Work":
        """Nothing to do but a commit."""
        return cls(Size(0, 0), lambda pipeline, supervision: None, commit)


class Runner(abc.ABC):
    no_wait = False

    def check(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Refuses, before any work, what cannot succeed with these inputs and outputs."""

    def require(self, extras: Iterable[str]) -> None:  # noqa: B027
        """The workers need these extras of tokcore."""

    def expect(self, size: Size) -> None:  # noqa: B027
        """Work of about this size is sure to come, so the runner may get ready meanwhile."""

    @abc.abstractmethod
    def execute(self, work: Work) -> str | None:
        """Runs the graph and then the commit, and raises the first error. With --no-wait, gives the job's name."""

    def close(self) -> None:  # noqa: B027
        """Waits for whatever `expect` has started."""
