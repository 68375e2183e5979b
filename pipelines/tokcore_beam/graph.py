"""Turns stages into Beam, for every command and every runner."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import apache_beam as beam

from tokcore.dataset.commit import SharedCommit
from tokcore_beam.work import UNSUPERVISED, Guard, Supervision

# The three shapes that tokcore's graphs are made of: spread items out, work on each, and gather the results.


class _Guarded(beam.DoFn):
    def __init__(self, function: Callable[[Any], Iterable[Any] | None], guard: Guard, checks: bool = True) -> None:
        self.function, self.guard, self.checks = function, guard, checks

    def process(self, element: Any) -> Iterator[Any]:
        with self.guard.watching():
            for result in self.function(element) or ():
                if self.checks:
                    self.guard.check()
                yield result


class ForEach(beam.PTransform):
    """A FlatMap that reports its error to the launcher, and that stops when another worker has failed."""

    def __init__(
        self,
        function: Callable[[Any], Iterable[Any] | None],
        supervision: Supervision = UNSUPERVISED,
        output_type: Any = Any,
    ) -> None:
        super().__init__()
        self.do, self.output_type = _Guarded(function, supervision.guard), output_type

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return elements | "Do" >> beam.ParDo(self.do).with_output_types(self.output_type)


class Spread(beam.PTransform):
    """Calls `items` on a worker, once the input has an element, and spreads what it yields over all the workers.

    The graph holds the function, never the items. The input is the pipeline itself, or the result of `Gather`.
    """

    def __init__(self, items: Callable[[], Iterable[Any]], supervision: Supervision = UNSUPERVISED) -> None:
        super().__init__()
        self.items, self.supervision = items, supervision

    def expand(self, start: Any) -> beam.PCollection:
        items, lanes = self.items, self.supervision.lanes
        if not isinstance(start, beam.PCollection):
            start = start | beam.Create([None], reshuffle=False)
        if not lanes:
            return start | "List" >> ForEach(lambda _: items(), self.supervision) | beam.Reshuffle()
        # The local runner deals elements out in turn, whatever they cost. So each thread gets one element, and then
        # takes items from a queue as it becomes free.
        count, queue = lanes.count, lanes.new_queue()
        one_each = start | "Lanes" >> beam.FlatMap(lambda _: [(lane, None) for lane in range(count)])
        return one_each | beam.GroupByKey() | "Claim" >> ForEach(lambda _: queue(items()), self.supervision)


class Gather(beam.PTransform):
    """Calls `function` once, on one worker, with all the elements. Unless `may_be_empty`, there must be some."""

    def __init__(
        self,
        function: Callable[[Iterable[Any]], Any],
        supervision: Supervision = UNSUPERVISED,
        may_be_empty: bool = False,
    ) -> None:
        super().__init__()
        self.function, self.guard, self.may_be_empty = function, supervision.guard, may_be_empty

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        function, guard = self.function, self.guard
        keyed = elements | "Key" >> beam.Map(lambda element: (0, [element])).with_output_types(tuple[int, Any])
        if self.may_be_empty:
            nothing = (
                elements.pipeline | beam.Impulse() | beam.Map(lambda _: (0, [])).with_output_types(tuple[int, Any])
            )
            keyed = (keyed, nothing) | beam.Flatten()

        def call(group: tuple[int, Iterable[list[Any]]]) -> list[Any]:
            return [] if guard.stopped else [function(chain.from_iterable(group[1]))]

        # No check afterwards: a commit gives up the lease, and its worker would take that for the loss of it.
        do = _Guarded(call, guard, checks=False)
        return keyed | beam.GroupByKey() | "Call" >> beam.ParDo(do).with_output_types(Any)


# The stages in which a cluster's workers share a commit. Beam shuffles only names of files.


class Publish(beam.PTransform):
    """Follows the `Gather` that has called `commit.prepare`. The runner's commit must call `commit.finish`."""

    def __init__(self, commit: SharedCommit, supervision: Supervision) -> None:
        super().__init__()
        self.commit, self.supervision = commit, supervision

    def expand(self, prepared: beam.PCollection) -> beam.PCollection:
        commit = self.commit
        moved = self._in_every_span(prepared, "Move", commit.find_moves, commit.move)
        published = moved | "WriteManifest" >> Gather(partial(_call, commit.publish), self.supervision, True)
        return self._in_every_span(published, "Sweep", commit.find_stale, commit.delete)

    def _in_every_span(
        self, start: beam.PCollection, name: str, find: Callable[[Any], Any], do: Callable[[Any], None]
    ) -> beam.PCollection:
        """One span may give far more work than another, so the work is dealt out anew."""
        return (
            start
            | f"Spans to {name}" >> Spread(self.commit.spans, self.supervision)
            | f"Find what to {name}" >> ForEach(find, self.supervision)
            | f"Deal out {name}" >> beam.Reshuffle()
            | name >> ForEach(do, self.supervision)
        )


def _call(function: Callable[[], None], _: object) -> None:
    function()
