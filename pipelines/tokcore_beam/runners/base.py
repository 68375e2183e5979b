"""What every runner provides, and the options that choose one. Does not import Beam."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated

from tokcore.core.options import Name, Options, Positive, option
from tokcore.core.runtime import usable_cores
from tokcore_beam.work import Size, Work

# Given the total, it shows progress for as long as it is entered, and gives a function to report the amount done.
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]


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

    @property
    def local_workers(self) -> int:
        return self.workers or usable_cores()


class Runner(abc.ABC):
    no_wait = False
    is_cluster = False  # A cluster commits on its workers, and may repeat any work.

    def check(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Refuses, before any work, what cannot succeed with these inputs and outputs."""

    def require(self, extras: Iterable[str]) -> None:  # noqa: B027
        """The workers need these extras of tokcore."""

    def expect(self, size: Size | None = None) -> None:  # noqa: B027
        """Work is sure to come, so the runner may get ready meanwhile. Divisible work must give its rough size."""

    @abc.abstractmethod
    def execute(self, work: Work) -> str | None:
        """Runs the stages, and raises the first error. With --no-wait, gives the job's name."""

    def close(self) -> None:  # noqa: B027
        """Waits for whatever `expect` has started."""
