"""`tokcore export`: the stages that an earlier attempt has not finished, and then the commit."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tokcore import storage
from tokcore.core.errors import duration, plural, short
from tokcore.core.summary import Paragraph, Row
from tokcore.dataset import fixed_names
from tokcore.dataset.commit import Commit, delete_leftovers
from tokcore.dataset.inventory import require_no_foreign_shards
from tokcore.dataset.manifest import MANIFEST, Manifest, find_manifest
from tokcore.export import appending
from tokcore.export.facts import published_facts
from tokcore.export.options import ExportRequest
from tokcore.export.outline import export_differences, outline, prepare, shrink_guard, still_current
from tokcore.export.plan import LIMITS, UNGUARDED, source_shards
from tokcore.export.room import Need, need_of
from tokcore.export.selection import export_warnings
from tokcore.export.shape import settled, shape_of
from tokcore.export.sources import open_sources
from tokcore.export.stages import plan_export, progress_of, ready_to_run, stages_of, write_plan
from tokcore.export.standing import AppendRefused, cannot_append
from tokcore.run.blueprint import refuse_replacing
from tokcore.shards.folder import WORK, is_foreign_file
from tokcore.tools.ledger import contents, ledger_rows, summary_length_rows
from tokcore_beam.jobs.lifecycle import DatasetJob
from tokcore_beam.jobs.results import ExportResult, submitted_title, version_rows
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import NO_TASKS, Size, Work


class ExportJob(DatasetJob[ExportResult]):
    verb = "Exporting"

    def __init__(self, request: ExportRequest) -> None:
        super().__init__(request.output, request.dry_run)
        self.request = request
        self._resumed: list[str] = []
        self._commit: Commit | None = None
        self._need: Need | None = None  # None if there is nothing to do.
        self._appended_to: Manifest | None = None

    def paths(self) -> Sequence[str]:
        return [*self.request.datasets, self.request.output]

    def check(self, runner: Runner) -> None:
        self._sources = open_sources(self.request.datasets, self.folder)
        if self.request.append:
            self._sources = appending.in_published_order(self._sources, find_manifest(self.folder))
        self._settle()
        if not self.dry_run and not storage.stat(self.folder.at(MANIFEST)):
            runner.expect()
        self._notes = prepare(self._sources, self._options, self._shape)
        self._wanted = outline(self._sources, self._options, self._shape, self._notes)
        self.check_output()

    def _settle(self) -> None:
        self._options = settled(self.request.exporting, self._sources)
        # On the first night too, or a schedule would fail only when nobody is watching.
        if self.request.append and (obstacle := appending.obstacle_to_appending(self._options)):
            raise cannot_append(self.folder.root, obstacle)
        self._shape = shape_of(self._sources, self._options)

    def rehearse(self, samples: Sequence[str], may_replace: bool) -> None:
        """Refuses what `check` and `plan` would, with samples in place of the sources that are yet to be made."""
        folder = self.folder
        self._sources = sources = open_sources(samples, folder)
        self._settle()
        # Samples say nothing of whether a mix can be met. With dedup, `prepare` checks all of a mix but its size.
        notes = prepare(sources, replace(self._options, dedup=True), self._shape)
        if not (may_replace or self.request.overwrite or self.request.append) and (published := find_manifest(folder)):
            wanted = outline(sources, self._options, self._shape, notes)
            refuse_replacing(folder, export_differences(folder, published, wanted, sources[0]))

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
        folder, sources, wanted = self.folder, self._sources, self._wanted
        published, listed = find_manifest(folder), dict(folder.listing())
        if published and self.request.append:
            wanted = appending.as_appended(folder, published, wanted, sources[0])
        elif published and not self.request.overwrite:
            refuse_replacing(folder, export_differences(folder, published, wanted, sources[0]))
        appends = wanted is not self._wanted  # An append refuses any loss, and so needs no guard.
        shrink = UNGUARDED if appends else shrink_guard(self.request, published, wanted, sources)
        shrink.require_within(sum(each.manifest.counts.written for each in sources))
        current = still_current(folder, published, wanted, listed)
        self._up_to_date = current is not None
        fixed_names.require_room(folder, wanted)
        self.foreign_files = sorted(filter(partial(is_foreign_file, wanted.splits), listed))
        require_no_foreign_shards(folder, wanted.format, self.foreign_files)
        if current:
            return None if self.dry_run else Work(NO_TASKS, self.begin_commit(current.fingerprint).stages_for(current))
        kept, earlier = published_facts(published, listed), None
        if published and appends:
            appending.require_appendable(folder, published, wanted, sources, listed)
            shards = source_shards(sources, kept)
            earlier = appending.find_earlier(folder, published, shards, sources, kept, self._options)
            self._appended_to = published
        folder = folder if published else folder.for_first_run()
        plan, pieces = plan_export(folder, sources, self._options, self._shape, wanted, LIMITS, kept, earlier)
        plan = replace(plan, shrink=shrink)
        self._need = need_of(plan, pieces, sources, self._notes.values())
        left_over = sum(found.size for path, found in listed.items() if path.startswith(f"{WORK}/"))
        plan.require_room(sum(self._need) - left_over, self._need)
        if self.dry_run:
            return None
        runner.expect()
        finished = progress_of(plan, listed)
        delete_leftovers(folder, listed, finished.files)
        write_plan(plan, pieces, sources, wanted, self._notes)
        if earlier:
            appending.write_earlier(plan, earlier, sources)
        stages = [stage for stage in stages_of(plan) if stage.name not in finished.stages]
        self._resumed = finished.stages
        spans = (span for split, number in plan.tasks() for span in pieces[split][number].spans)
        tokens = sum(span.shard.tokens for span in spans if not span.start)
        passes = sum(stage.reads_tokens for stage in stages)
        size = Size(passes * plan.token_bytes * tokens, 1 if plan.is_small else len(plan.all_tasks()))
        self._commit = self.begin_commit(plan.fingerprint, plan.files_to_commit if runner.is_cluster else None)
        return self.held(Work(size, ready_to_run(plan, stages, self._commit)))

    def warnings(self, manifest: Manifest | None) -> list[str]:
        return [*(export_warnings(manifest) if manifest else ()), *super().warnings(manifest)]

    def result_for(self, manifest: Manifest | None, shared: dict[str, Any]) -> ExportResult:
        export, before = (manifest and manifest.export) or {}, self._appended_to
        # A source can be written again with nothing new in it.
        is_same = bool(manifest and before and manifest.counts.read == before.counts.read)
        result = ExportResult(
            **shared,
            up_to_date=self._up_to_date or is_same,
            reused_stages=self._resumed,
            scratch_bytes=self._need.scratch if self._need else 0,
            rows=export.get("rows"),
            left_out=export.get("left_out"),
            sources=export.get("sources"),
            appended=manifest.counts.written - before.counts.written if manifest and before else None,
        )
        return result.summarised_by(
            partial(self._written, result, manifest) if manifest else partial(self._due, result)
        )

    def _written(self, result: ExportResult, manifest: Manifest) -> Iterator[Paragraph]:
        from tokcore.export.advice import advice_for

        folder, output, rows = self.folder, short(result.output), list[Row]()
        title = f"{output} is up to date" if result.up_to_date else f"Wrote {output}"
        if (before := self._appended_to) and not result.up_to_date:
            title = f"Appended to {output}"
            documents = plural(manifest.counts.read - before.counts.read, "new document")
            shards = plural(len(manifest.shards) - len(before.shards), "new shard")
            rows.append(("appended", f"{result.appended:,} of {documents}, in {shards}"))
        rows += ledger_rows(folder, manifest)
        if added := [each.eos for each in self._shape.fittings if each.eos is not None]:
            rows.append(("EOS", f"id {added[0]} was added to the documents that had no end marker"))
        if not manifest.packed_to:
            rows += summary_length_rows(folder, manifest)
        rows += [*version_rows(result), ("time", duration(result.seconds))]
        if result.reused_stages:
            rows.append(("resumed", f"after {plural(len(result.reused_stages), 'stage')} of an earlier attempt"))
        yield Paragraph(f"{title}: {contents(manifest)}", rows)
        yield advice_for(folder, manifest)

    def _due(self, result: ExportResult) -> Iterator[Paragraph]:
        """For a dry run, or a job that is left with a cluster."""
        rows = [("source", f"{short(each.folder.root)}: {contents(each.manifest)}") for each in self._sources]
        if result.job:
            yield Paragraph(submitted_title(result), rows)
            return
        verdict = "is up to date" if result.up_to_date else f"would be made from {plural(len(rows), 'dataset')}"
        if self._appended_to:
            verdict = "would get the new documents of its sources"
        if self._need:
            rows.append(("disk", str(self._need)))
        yield Paragraph(f"{short(result.output)} {verdict}. Nothing was written.", rows)
