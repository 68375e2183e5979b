"""Turns stages into Beam, for every command and every runner.

A stage deals its tasks out, does them, and gathers their results for its finish. On a cluster, shuffles do the dealing
and the gathering. Only tasks and small results cross them: text and tokens travel in files, or stay in one fused step.

Beam's local runner deals elements out in turn, whatever they cost, and takes a tenth of a second for each shuffle. So
there each thread gets one element, its lane, which goes through all the stages. The lanes take tasks as they become
free, and wait for each other in memory.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import apache_beam as beam

from tokcore.core.stage import Stage
from tokcore_beam.work import UNSUPERVISED, Guard, Meeting, Queue, Supervision


def build(
    pipeline: beam.Pipeline,
    stages: Sequence[Stage],
    supervision: Supervision,
    collect: Callable[[Any], None] | None = None,
) -> None:
    """With `collect`, the last stage is left for the caller to finish, and each of its results is passed to that."""
    start, lanes = pipeline | "Start" >> beam.Impulse(), supervision.lanes
    if lanes and (count := lanes.count) > 1:
        start = start | "Lanes" >> beam.FlatMap(lambda _: [(lane, None) for lane in range(count)]) | beam.GroupByKey()
    for stage in stages:
        is_last, do = stage is stages[-1], partial(_do, stage.do, supervision)
        if lanes:
            share = partial(_share_of, stage.tasks, lanes.new_queue(), do)
            if not is_last:
                assert not stage.through, "Only the last stage can have transforms of its own on the local runner."
                start |= stage.name >> for_each(partial(_meet, lanes.new_meeting(), share, stage.finish), supervision)
                continue
            results = start | stage.name >> for_each(share, supervision)
        else:
            tasks = start | f"List{stage.name}" >> Spread(stage.tasks, supervision)
            results = tasks | stage.name >> for_each(do, supervision)
        if stage.through:
            results = stage.through(results, supervision)
        if collect and is_last:
            _ = results | "Collect" >> beam.Map(collect)
        else:
            start = results | f"Finish{stage.name}" >> Gather(stage.finish, supervision)


def _do(do: Callable[..., Iterable[Any] | None], supervision: Supervision, task: tuple[Any, ...]) -> Iterable[Any]:
    supervision.guard.check()
    return do(*task, supervision.tick) or ()


def _share_of(
    tasks: Callable[[], Iterable[Any]], queue: Queue, do: Callable[[Any], Iterable[Any]], _: object
) -> Iterator[Any]:
    """The results of the tasks that one lane takes."""
    return chain.from_iterable(map(do, queue(tasks())))


def _meet(
    meeting: Meeting, share: Callable[[Any], Iterable[Any]], finish: Callable[..., None] | None, lane: Any
) -> list[Any]:
    meeting(lambda: share(lane), finish)
    return [lane]


class _Guarded(beam.DoFn):
    def __init__(self, function: Callable[[Any], Iterable[Any]], guard: Guard, checks: bool = True) -> None:
        self.function, self.guard, self.checks = function, guard, checks

    def process(self, element: Any) -> Iterator[Any]:
        with self.guard.watching():
            for result in self.function(element):
                if self.checks:
                    self.guard.check()
                yield result


def for_each(
    function: Callable[[Any], Iterable[Any]], supervision: Supervision = UNSUPERVISED, output_type: Any = Any
) -> beam.PTransform:
    """A FlatMap that reports its error to the launcher, and that stops when another worker has failed."""
    return beam.ParDo(_Guarded(function, supervision.guard)).with_output_types(output_type)


class Spread(beam.PTransform):
    """Calls `items` on a worker, once the input has its one element, and spreads what it yields over all the workers.

    The graph holds the function, never the items.
    """

    def __init__(self, items: Callable[[], Iterable[Any]], supervision: Supervision = UNSUPERVISED) -> None:
        super().__init__()
        self.items, self.supervision = items, supervision

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        items = self.items
        return start | "List" >> for_each(lambda _: items(), self.supervision) | beam.Reshuffle()


class Gather(beam.PTransform):
    """Waits for all the elements, even if there are none, and gives one: what `function` makes of them on one worker.

    With no function it only waits, and the elements are dropped where they are.
    """

    def __init__(
        self, function: Callable[[Iterable[Any]], Any] | None, supervision: Supervision = UNSUPERVISED
    ) -> None:
        super().__init__()
        self.function, self.guard = function, supervision.guard

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        function, guard, is_wanted = self.function, self.guard, self.function is not None
        key = beam.FlatMap(lambda element: [(0, [element])] if is_wanted else []).with_output_types(tuple[int, Any])
        nothing = elements.pipeline | beam.Impulse() | beam.Map(lambda _: (0, [])).with_output_types(tuple[int, Any])

        def call(group: tuple[int, Iterable[list[Any]]]) -> Iterator[Any]:
            if not guard.stopped:
                yield function(chain.from_iterable(group[1])) if function else None

        # No check afterwards: a commit gives up the lease, and its worker would take that for the loss of it.
        do = beam.ParDo(_Guarded(call, guard, checks=False)).with_output_types(Any)
        return (elements | "Key" >> key, nothing) | beam.Flatten() | beam.GroupByKey() | "Call" >> do
