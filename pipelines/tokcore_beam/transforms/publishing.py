"""The stages in which a cluster's workers share a commit. Beam shuffles only names of files."""

from collections.abc import Callable
from functools import partial
from typing import Any

import apache_beam as beam

from tokcore.dataset.commit import SharedCommit
from tokcore_beam.transforms.flow import ForEach, Gather, Spread
from tokcore_beam.transforms.supervision import Supervision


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
