"""`tokcore export`: the stages that an earlier attempt has not finished, and then the commit."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from tokcore import storage
from tokcore.dataset import fixed_names
from tokcore.dataset.commit import Commit, delete_leftovers
from tokcore.dataset.inventory import require_no_foreign_shards
from tokcore.dataset.manifest import MANIFEST, Manifest, find_manifest
from tokcore.export import appending
from tokcore.export.facts import published_facts
from tokcore.export.options import ExportOptions, ExportRequest
from tokcore.export.outline import (
    export_differences,
    outline,
    prepare,
    shrink_guard,
    still_current,
)
from tokcore.export.plan import LIMITS, UNGUARDED, source_shards
from tokcore.export.room import Need, need_of
from tokcore.export.selection import export_warnings
from tokcore.export.shape import settled, shape_of
from tokcore.export.sources import open_sources
from tokcore.export.stages import plan_export, progress_of, ready_to_run, stages_of, write_plan
from tokcore.export.standing import AppendRefused, cannot_append
from tokcore.run.blueprint import refuse_replacing
from tokcore.shards.folder import WORK, is_foreign_file
from tokcore_beam.jobs.call import ExportResult
from tokcore_beam.jobs.lifecycle import DatasetJob, Ending, warnings_about
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import NO_TASKS, Size, Work


def require_appendable(request: ExportRequest, options: ExportOptions) -> None:
    """On the first night too, or a schedule would fail only when nobody is watching."""
    if request.append and (obstacle := appending.obstacle_to_appending(options)):
        raise cannot_append(storage.absolute(request.output), obstacle)


class ExportJob(DatasetJob[ExportResult]):
    def __init__(self, request: ExportRequest) -> None:
        super().__init__(request.output, request.dry_run)
        self.request = request
        self._resumed: list[str] = []
        self._commit: Commit | None = None
        self.need: Need | None = None  # None if there is nothing to do.
        self.appended_to: Manifest | None = None

    def paths(self) -> Sequence[str]:
        return [*self.request.datasets, self.request.output]

    def check(self, runner: Runner) -> None:
        self.sources = open_sources(self.request.datasets, self.folder)
        if self.request.append:
            self.sources = appending.in_published_order(self.sources, find_manifest(self.folder))
        self._options = settled(self.request.exporting, self.sources)
        require_appendable(self.request, self._options)
        self.shape = shape_of(self.sources, self._options)
        if not self.dry_run and not storage.stat(self.folder.at(MANIFEST)):
            runner.expect()
        self._notes = prepare(self.sources, self._options, self.shape)
        self._wanted = outline(self.sources, self._options, self.shape, self._notes)
        self.check_output()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        with super().hold():
            try:
                yield
            except AppendRefused:
                if self._commit:
                    self._commit.abandon()
                raise

    def plan(self, runner: Runner) -> Work | None:
        folder, options, wanted = self.folder, self._options, self._wanted
        published, contents = find_manifest(folder), dict(folder.listing())
        if published and self.request.append:
            wanted = appending.as_appended(folder, published, wanted, self.sources[0])
        elif published and not self.request.overwrite:
            refuse_replacing(folder, export_differences(folder, published, wanted, self.sources[0]))
        appends = wanted is not self._wanted  # An append refuses any loss, and so needs no guard.
        shrink = UNGUARDED if appends else shrink_guard(self.request, published, wanted, self.sources)
        shrink.require_within(sum(each.manifest.counts.written for each in self.sources))
        current = still_current(folder, published, wanted, contents)
        self._up_to_date = current is not None
        fixed_names.require_room(folder, wanted)
        self._foreign_files = sorted(filter(partial(is_foreign_file, wanted.splits), contents))
        require_no_foreign_shards(folder, wanted.format, self._foreign_files)
        if current:
            return None if self.dry_run else Work(NO_TASKS, self.begin_commit(current.fingerprint).stages_for(current))
        kept, earlier = published_facts(published, contents), None
        if published and appends:
            appending.require_appendable(folder, published, wanted, self.sources, contents)
            shards = source_shards(self.sources, kept)
            earlier = appending.find_earlier(folder, published, shards, self.sources, kept, options)
            self.appended_to = published
        folder = folder if published else folder.for_first_run()
        plan, pieces = plan_export(folder, self.sources, options, self.shape, wanted, LIMITS, kept, earlier)
        plan = msgspec.structs.replace(plan, shrink=shrink)
        self.need = need_of(plan, pieces, self.sources, self._notes.values())
        left_over = sum(found.size for path, found in contents.items() if path.startswith(f"{WORK}/"))
        plan.require_room(sum(self.need) - left_over, self.need)
        if self.dry_run:
            return None
        runner.expect()
        finished = progress_of(plan, contents)
        delete_leftovers(folder, contents, finished.files)
        write_plan(plan, pieces, self.sources, wanted, self._notes)
        if earlier:
            appending.write_earlier(plan, earlier, self.sources)
        stages = [stage for stage in stages_of(plan) if stage.name not in finished.stages]
        self._resumed = finished.stages
        tokens = sum(
            span.shard.tokens for task in plan.tasks() for span in pieces[task[0]][task[1]].spans if not span.start
        )
        passes = sum(stage.reads_tokens for stage in stages)
        size = Size(passes * plan.token_bytes * tokens, 1 if plan.is_small else len(plan.all_tasks()))
        self._commit = self.begin_commit(plan.fingerprint, plan.files_to_commit if runner.is_cluster else None)
        return self.held(Work(size, ready_to_run(plan, stages, self._commit)))

    def result(self, ending: Ending) -> ExportResult:
        manifest = self.published(ending)
        export = (manifest and manifest.export) or {}
        before = self.appended_to
        # A source can be written again with nothing new in it.
        is_same = bool(manifest and before and manifest.counts.read == before.counts.read)
        return ExportResult(
            status=ending.status,
            output=self.folder.root,
            up_to_date=self._up_to_date or is_same,
            reused_stages=self._resumed,
            counts=manifest.counts if manifest else None,
            rows=export.get("rows"),
            left_out=export.get("left_out"),
            sources=export.get("sources"),
            shards=len(manifest.shards) if manifest else None,
            job=ending.job,
            seconds=ending.seconds,
            warnings=[*(export_warnings(manifest) if manifest else ()), *warnings_about(self._foreign_files)],
            appended=manifest.counts.written - before.counts.written if manifest and before else None,
            scratch_bytes=self.need.scratch if self.need else 0,
            **self.versions(ending),
        )
