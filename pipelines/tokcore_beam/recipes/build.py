"""`tokcore build`: checks a whole recipe, runs each source, and then exports them."""

import contextlib
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from tokcore import storage
from tokcore.core.errors import StepError, TokcoreError, short
from tokcore.core.options import flatten
from tokcore.dataset.lease import Busy
from tokcore.dataset.manifest import MANIFEST, find_manifest
from tokcore.dataset.versions import open_in
from tokcore.encoders.loader import spec_for
from tokcore.export.options import ExportRequest
from tokcore.run.erasure import Stained
from tokcore.run.options import RunRequest
from tokcore.shards.folder import Folder
from tokcore_beam.jobs.call import Call
from tokcore_beam.jobs.export import ExportJob
from tokcore_beam.jobs.lifecycle import choose_runner, perform, sparing_pandas
from tokcore_beam.jobs.results import RunResult
from tokcore_beam.jobs.run import RunJob
from tokcore_beam.recipes.outlook import mix_outlook, rehearse
from tokcore_beam.recipes.recipe import Recipe, RecipeJob, explained, read_recipe
from tokcore_beam.recipes.results import BuildResult, built, planned
from tokcore_beam.runners.base import Progress, no_progress

_CHECK_BYTES, _DRY_RUN_BYTES = 64 << 10, 4 << 20  # Of each source's sample.


def build_recipe(call: Call, progress: Callable[[str], Progress]) -> BuildResult:
    build = _Build(read_recipe(call), progress)
    with sparing_pandas(build.runs_users_code):
        build.check()
        return build.plan() if build.is_dry_run else build.make()


class _Build:
    def __init__(self, recipe: Recipe, progress: Callable[[str], Progress]) -> None:
        self._recipe, self._progress, self._started = recipe, progress, time.monotonic()
        self._find_spec = cache(spec_for)  # All sources get one revision of a model, however long the build takes.
        self._calls = {name: each.call_for(RunRequest) for name, each in recipe.sources.items()}
        self.runs_users_code = any(each.options.stepping.has_users_code for each in self._calls.values())
        self.is_dry_run = any(each.options.dry_run for each in self._calls.values())
        if recipe.export:
            self._calls[recipe.export.name] = recipe.export.call_for(ExportRequest)

    @property
    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def _job(self, part: RecipeJob) -> RunJob | ExportJob:
        request = self._calls[part.name].options
        job = RunJob(request, self._find_spec) if isinstance(request, RunRequest) else ExportJob(request)
        job.runs_users_code = self.runs_users_code  # What one job hides from Arrow stays hidden for the next.
        return job

    def _perform(self, part: RecipeJob) -> Any:
        job: Any = self._job(part)
        verb = job.verb if part is self._recipe.export else f"{job.verb} {part.name}"
        with explained(part.place):
            return perform(job, self._calls[part.name], self._progress(verb))

    def check(self) -> None:
        """Refuses what any of the jobs would, as far as that can be known before the first has run."""
        recipe, known = self._recipe, set[str]()  # The jobs whose datasets have the columns that they will have.
        for part in recipe.jobs:
            call, job = self._calls[part.name], self._job(part)
            runner = choose_runner(call.running, call.beam_arguments, no_progress)
            curable = [Stained] if part.reads else []  # By tonight's run of the source that it reads.
            with explained(part.place), contextlib.closing(runner), contextlib.suppress(*curable):
                runner.check(job.paths())
                job.check_output()
                if isinstance(job, RunJob) and known.issuperset(part.reads):
                    job.check(runner)
                    job.foresee_refusal()
            if _is_published(part) and not call.options.overwrite:
                known.add(part.name)
        if self._needs_samples(known):
            with contextlib.suppress(StepError):  # The source's own run will say so, and the others go on.
                rehearse(recipe, runs_steps=False, replaces=False, sample_bytes=_CHECK_BYTES)

    def _needs_samples(self, known: set[str]) -> bool:
        """Whether a job is left unchecked. An export with last night's sources and options passed the checks then."""
        export = self._recipe.export
        if export is None:
            return not all(known.issuperset(each.reads) for each in self._recipe.sources.values())
        if known != self._calls.keys():
            return True
        manifest, options = find_manifest(Folder(export.folder)), flatten(self._calls[export.name].options.exporting)
        about = (manifest and manifest.export) or {"sources": [], "options": {}}
        settled = {name: options[name] or about["options"].get(name) for name in ("format", "pack_mode")}
        paths = [each["path"] for each in about["sources"]]
        return paths != export.values["datasets"] or options | settled != about["options"]

    def plan(self) -> BuildResult:
        recipe, plans, current = self._recipe, dict[str, RunResult](), set[str]()
        for name, source in recipe.sources.items():
            if current.issuperset(source.reads):
                plans[name] = self._perform(source)
                if not plans[name].units.have_changed:
                    current.add(name)
        export, mix, plan_of_export = recipe.export, None, None
        if export and self._calls[export.name].options.exporting.mixes:
            mix = mix_outlook(recipe, rehearse(recipe, current=current, sample_bytes=_DRY_RUN_BYTES))
        if export and current.issuperset(export.reads) and (mix is None or mix.enough):
            plan_of_export = self._perform(export)
        return planned(recipe, plans, plan_of_export, mix, self._seconds)

    def make(self) -> BuildResult:
        recipe, results, failures = self._recipe, dict[str, RunResult](), list[TokcoreError]()
        before = {job.name: open_in(Folder(job.folder)).number if _is_published(job) else None for job in recipe.jobs}
        for name, source in recipe.sources.items():
            try:
                if all(each in results for each in source.reads):
                    results[name] = self._perform(source)
            except TokcoreError as error:
                failures.append(error)
                if isinstance(error, Busy):  # Two builds that went on would keep getting in each other's way.
                    break
        if failures:
            raise _failure(recipe, failures, [*results])
        export = self._perform(recipe.export) if recipe.export else None
        return built(recipe, results, export, before, self._seconds)


def _is_published(job: RecipeJob) -> bool:
    return bool(storage.stat(Folder(job.folder).at(MANIFEST)))


def _failure(recipe: Recipe, errors: list[TokcoreError], finished: list[str]) -> TokcoreError:
    """The first error, which now tells of the others too."""
    untouched = [f"{short(recipe.export.folder)} was left as it was."] if recipe.export else []
    kept = [f"These sources are finished, and are kept for the next try: {', '.join(finished)}."] if finished else []
    errors[0].args = (" ".join([*map(str, errors), *untouched, *kept]),)
    return errors[0]
