"""The graph of `tokcore export`. Tokens travel through files; Beam shuffles only the numbers of tasks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import apache_beam as beam

from tokcore.dataset.commit import SharedCommit
from tokcore.export.plan import ExportPlan
from tokcore.export.stages import is_worth_sharing, prepare_commit, shared_commit_of
from tokcore_beam.graph import ForEach, Gather, Publish, Spread
from tokcore_beam.runners.base import Round
from tokcore_beam.work import Supervision


def build(
    pipeline: beam.Pipeline, supervision: Supervision, plan: ExportPlan, rounds: Sequence[Round]
) -> beam.PCollection:
    """A large export goes on to its commit."""
    done, commit = pipeline, shared_commit_of(plan)
    for each in rounds:
        done = (
            done
            | f"List{each.name}" >> Spread(partial(_unless_published, commit, each.items), supervision)
            | each.name >> ForEach(partial(_do, each, supervision), supervision)
            | f"Finish{each.name}" >> Gather(partial(_finish, each), supervision)
        )
    if not is_worth_sharing(plan):
        return done
    prepared = done | "Assemble" >> Gather(lambda _: prepare_commit(plan), supervision, may_be_empty=True)
    return prepared | "Publish" >> Publish(commit, supervision)


def _unless_published(commit: SharedCommit, items: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """A cluster may start the job again during the sweep, when the stages' files are gone."""
    return () if commit.is_published() else items()


def _do(each: Round, supervision: Supervision, item: Any) -> list[int]:
    each.do(supervision, item)
    return [1]


def _finish(each: Round, done: Iterable[int]) -> int:
    each.finish()
    return 1
