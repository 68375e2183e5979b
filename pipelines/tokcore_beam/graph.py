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
from tokcore_beam.work import UNSUPERVISED, Lanes, Supervision


def build(
    pipeline: beam.Pipeline,
    stages: Sequence[Stage],
    supervision: Supervision,
    collect: Callable[[Any], None] | None = None,
) -> None:
    """With `collect`, the last stage is left for the caller to finish, and each of its results is passed to that."""
    start = pipeline | "Start" >> beam.Impulse()
    if supervision.lanes and (count := supervision.lanes.count) > 1:
        start = start | "Lanes" >> beam.FlatMap(lambda _: [(lane, None) for lane in range(count)]) | beam.GroupByKey()
    *earlier, last = stages
    for stage in earlier:
        start = _whole_stage(start, stage, supervision)
    if collect:
        _ = _results_of(start, last, supervision) | "Collect" >> beam.Map(collect)
    else:
        _whole_stage(start, last, supervision)


def _whole_stage(start: beam.PCollection, stage: Stage, supervision: Supervision) -> beam.PCollection:
    """Gives what the next stage starts from, once this one is finished."""
    name, tasks, do = stage.name, stage.tasks, partial(supervision.do_task, stage.do)
    if supervision.lanes:
        assert not stage.through, "On the local runner, only the last stage can have transforms of its own."
        return start | name >> for_each(partial(_in_lane, supervision.lanes, stage, supervision), supervision)
    if stage.through:
        batches = _results_of(start, stage, supervision) | f"Batch{name}" >> AsBatches(keep=bool(stage.finish))
    else:
        # One more task, which does nothing, lets a stage with no tasks finish. `AsBatches` would give each stage a root
        # of its own, and Flink runs out of network buffers when it starts twenty of those at once.
        spread = start | f"List{name}" >> Spread(lambda: chain(tasks(), [None]), supervision)
        batches = spread | name >> for_each(lambda task: [[] if task is None else list(do(task))], supervision)
    return batches | f"Finish{name}" >> Gather(stage.finish, supervision)


def _in_lane(lanes: Lanes, stage: Stage, supervision: Supervision, lane: Any) -> Iterator[Any]:
    lanes.perform(stage, supervision)
    yield lane


def _results_of(start: beam.PCollection, stage: Stage, supervision: Supervision) -> beam.PCollection:
    if lanes := supervision.lanes:
        bare = stage._replace(finish=None, through=None)  # The rest need not be pickled.
        results = start | stage.name >> for_each(lambda _: lanes.share_of(bare, supervision), supervision)
    else:
        tasks = start | f"List{stage.name}" >> Spread(stage.tasks, supervision)
        results = tasks | stage.name >> for_each(partial(supervision.do_task, stage.do), supervision)
    return stage.through(results, supervision) if stage.through else results


class _Supervised(beam.DoFn):
    def __init__(self, function: Callable[[Any], Iterable[Any]], supervision: Supervision, checks: bool = True) -> None:
        self.function, self.supervision, self.checks = function, supervision, checks

    def process(self, element: Any) -> Iterator[Any]:
        with self.supervision.watching():
            for result in self.function(element):
                if self.checks:
                    self.supervision.check()
                yield result


def for_each(
    function: Callable[[Any], Iterable[Any]], supervision: Supervision = UNSUPERVISED, output_type: Any = Any
) -> beam.PTransform:
    """A FlatMap that reports its error to the launcher, and that stops when another worker has failed."""
    return beam.ParDo(_Supervised(function, supervision)).with_output_types(output_type)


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


class AsBatches(beam.PTransform):
    """Makes any elements fit for `Gather`, even if there are none. Without `keep`, they are dropped where they are."""

    def __init__(self, keep: bool = True) -> None:
        super().__init__()
        self.keep = keep

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        keep = self.keep
        own = elements | "Own" >> beam.FlatMap(lambda element: [[element]] if keep else []).with_output_types(Any)
        empty = elements.pipeline | beam.Impulse() | "Empty" >> beam.Map(lambda _: []).with_output_types(Any)
        return (own, empty) | beam.Flatten()


class Gather(beam.PTransform):
    """Waits for its input, one or more lists, and gives what `function` makes of all their items, on one worker."""

    def __init__(
        self, function: Callable[[Iterable[Any]], Any] | None, supervision: Supervision = UNSUPERVISED
    ) -> None:
        super().__init__()
        self.function, self.supervision = function, supervision

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        function = self.function

        def call(group: tuple[int, Iterable[list[Any]]]) -> list[Any]:
            return [function(chain.from_iterable(group[1])) if function else None]

        keyed = batches | "Key" >> beam.Map(lambda batch: (0, batch)).with_output_types(tuple[int, Any])
        # No check afterwards: a commit gives up the lease, and its worker would take that for the loss of it.
        do = beam.ParDo(_Supervised(call, self.supervision, checks=False)).with_output_types(Any)
        return keyed | beam.GroupByKey() | "Call" >> do
