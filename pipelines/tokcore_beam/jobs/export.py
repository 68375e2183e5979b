"""`tokcore export`."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from tokcore import storage
from tokcore.dataset.commit import publish
from tokcore.dataset.fixed_names import is_swapping, require_room
from tokcore.dataset.manifest import find_manifest
from tokcore.export.options import ExportRequest
from tokcore.export.outline import (
    outline,
    plan_export,
    prepare,
    require_same_export,
    shrink_guard,
    still_current,
    sweep_leftovers,
    write_plan,
)
from tokcore.export.plan import LIMITS, ExportPlan, Task
from tokcore.export.selection import export_warnings
from tokcore.export.sources import open_sources, settled, shape_of
from tokcore.export.stage import Stage
from tokcore.export.stages import commit, note_finished, progress_of, stages_of
from tokcore.shards.folder import is_foreign_file
from tokcore_beam.jobs.call import ExportResult
from tokcore_beam.jobs.lifecycle import DatasetJob, Ending, warnings_about
from tokcore_beam.runners.base import Round, Runner, Size, Work
from tokcore_beam.work import Supervision


class ExportJob(DatasetJob[ExportResult]):
    def __init__(self, request: ExportRequest) -> None:
        super().__init__(request.output, request.dry_run)
        self.request = request
        self._resumed: list[str] = []

    def paths(self) -> Sequence[str]:
        return [*self.request.datasets, self.request.output]

    def check(self, runner: Runner) -> None:
        self.sources = open_sources(self.request.datasets, self.folder)
        self._options = settled(self.request.exporting, self.sources)
        self.shape = shape_of(self.sources, self._options)
        self._notes = prepare(self.sources, self._options, self.shape)
        self._wanted = outline(self.sources, self._options, self.shape, self._notes)
        self.check_output()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with super().hold():
            try:
                yield
            except BaseException as error:
                if self.request.exporting.target.fixed_name and not self.dry_run and is_swapping(self.folder):
                    error.add_note(
                        f"The .bin files in {self.folder.root} were being swapped, and may not match each other or "
                        "the manifest. Run the same command before you train on them."
                    )
                raise

    def plan(self) -> Work | None:
        folder, options, wanted = self.folder, self._options, self._wanted
        published, contents = find_manifest(folder), storage.list_files(folder.root)
        if not self.request.overwrite:
            require_same_export(folder, published, wanted, self.sources[0])
        shrink = shrink_guard(self.request, published, wanted, self.sources)
        shrink.require_within(sum(each.manifest.counts.written for each in self.sources))
        current = still_current(published, wanted, contents)
        self._up_to_date = current is not None
        if not current:
            require_room(folder, wanted, published, contents)
        self._foreign_files = sorted(filter(partial(is_foreign_file, wanted.splits), contents))
        if self.dry_run:
            return None
        if current:
            sweep_leftovers(folder, contents)
            return Work.only(lambda _: publish(folder, current, self.run))  # Sweeps what a crash may have left.
        folder = folder if published else folder.for_first_run()
        plan, pieces = plan_export(folder, self.run, self.sources, options, self.shape, wanted, LIMITS)
        plan = msgspec.structs.replace(plan, shrink=shrink)
        finished = progress_of(plan, contents)
        sweep_leftovers(folder, contents, finished.files)
        write_plan(plan, pieces, self.sources, wanted, self._notes)
        stages = [stage for stage in stages_of(plan) if stage.name not in finished.stages]
        self._resumed = finished.stages
        rounds = [
            Round(s.name, partial(s.tasks, plan), partial(_do, s, plan), partial(_finish, s, plan)) for s in stages
        ]
        tokens = sum(each.manifest.counts.tokens for each in self.sources)
        size = Size(sum(stage.reads_tokens for stage in stages) * plan.token_bytes * tokens, len(plan.tasks()))
        return self.held(Work(size, partial(_graph, plan, rounds), lambda _: commit(plan), rounds=rounds))

    def result(self, ending: Ending) -> ExportResult:
        manifest = self.published(ending)
        export = (manifest and manifest.export) or {}
        return ExportResult(
            status=ending.status,
            output=self.folder.root,
            up_to_date=self._up_to_date,
            reused_stages=self._resumed,
            counts=manifest.counts if manifest else None,
            rows=export.get("rows"),
            left_out=export.get("left_out"),
            sources=export.get("sources"),
            shards=len(manifest.shards) if manifest else None,
            job=ending.job,
            seconds=ending.seconds,
            warnings=[*(export_warnings(manifest) if manifest else ()), *warnings_about(self._foreign_files)],
        )


def _do(stage: Stage, plan: ExportPlan, supervision: Supervision, task: Task) -> None:
    def tick(tokens: int) -> None:
        supervision.advance(tokens * plan.token_bytes)
        supervision.guard.check()

    stage.do(plan, *task, tick)


def _finish(stage: Stage, plan: ExportPlan) -> None:
    if stage.finish:
        stage.finish(plan)
    note_finished(plan, stage)


def _graph(plan: ExportPlan, rounds: Sequence[Round], pipeline: Any, supervision: Supervision) -> Any:
    from tokcore_beam.jobs import export_graph  # It imports Beam.

    return export_graph.build(pipeline, supervision, plan, rounds)
