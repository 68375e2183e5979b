"""`tokcore export`: the stages that an earlier attempt has not finished, and then the commit."""

from collections.abc import Sequence
from functools import partial

import msgspec

from tokcore import storage
from tokcore.dataset import fixed_names
from tokcore.dataset.commit import delete_leftovers
from tokcore.dataset.manifest import MANIFEST, find_manifest
from tokcore.export.options import ExportRequest
from tokcore.export.outline import outline, prepare, require_same_export, shrink_guard, still_current
from tokcore.export.plan import LIMITS
from tokcore.export.selection import export_warnings
from tokcore.export.sources import open_sources, settled, shape_of
from tokcore.export.stages import plan_export, progress_of, ready_to_run, stages_of, write_plan
from tokcore.shards.folder import is_foreign_file
from tokcore_beam.jobs.call import ExportResult
from tokcore_beam.jobs.lifecycle import DatasetJob, Ending, warnings_about
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import NO_TASKS, Size, Work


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
        if not self.dry_run and not storage.stat(self.folder.at(MANIFEST)):
            runner.expect()
        self._notes = prepare(self.sources, self._options, self.shape)
        self._wanted = outline(self.sources, self._options, self.shape, self._notes)
        self.check_output()

    def plan(self, runner: Runner) -> Work | None:
        folder, options, wanted = self.folder, self._options, self._wanted
        published, contents = find_manifest(folder), dict(folder.listing())
        if not self.request.overwrite:
            require_same_export(folder, published, wanted, self.sources[0])
        shrink = shrink_guard(self.request, published, wanted, self.sources)
        shrink.require_within(sum(each.manifest.counts.written for each in self.sources))
        current = still_current(folder, published, wanted, contents)
        self._up_to_date = current is not None
        fixed_names.require_room(folder, wanted)
        self._foreign_files = sorted(filter(partial(is_foreign_file, wanted.splits), contents))
        if self.dry_run:
            return None
        if current:
            return Work(NO_TASKS, self.begin_commit(current.fingerprint).stages_for(current))
        runner.expect()
        folder = folder if published else folder.for_first_run()
        plan, pieces = plan_export(folder, self.sources, options, self.shape, wanted, LIMITS)
        plan = msgspec.structs.replace(plan, shrink=shrink)
        finished = progress_of(plan, contents)
        delete_leftovers(folder, contents, finished.files)
        write_plan(plan, pieces, self.sources, wanted, self._notes)
        stages = [stage for stage in stages_of(plan) if stage.name not in finished.stages]
        self._resumed = finished.stages
        tokens = sum(each.manifest.counts.tokens for each in self.sources)
        passes = sum(stage.reads_tokens for stage in stages)
        size = Size(passes * plan.token_bytes * tokens, 1 if plan.is_small else len(plan.tasks()))
        commit = self.begin_commit(plan.fingerprint, plan.files_to_commit if runner.is_cluster else None)
        return self.held(Work(size, ready_to_run(plan, stages, commit)))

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
