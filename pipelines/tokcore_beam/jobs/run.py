"""`tokcore run`: one stage with a task for each unit that has changed, and then the commit."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tokcore import storage
from tokcore.chat.settings import settle_tuning
from tokcore.chat.verdicts import verdicts_in
from tokcore.core.counts import EngineUse, in_job
from tokcore.core.errors import duration, plural, short, size
from tokcore.core.runtime import EngineThreads
from tokcore.core.stage import Stage, Tick
from tokcore.core.summary import Paragraph, Row
from tokcore.core.units import Unit
from tokcore.dataset.first_files import store_first_files
from tokcore.dataset.inventory import require_no_foreign_shards
from tokcore.dataset.manifest import MANIFEST, Manifest, find_manifest
from tokcore.encoders.encoder import FramedEncoder
from tokcore.encoders.kernels import TOO_LITTLE
from tokcore.encoders.loader import spec_for
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import TokenizerSpec
from tokcore.run.assembly import stages_of_run
from tokcore.run.blueprint import list_hashes, steps_in
from tokcore.run.chain import Chain, TextChain, open_inputs, require_fields
from tokcore.run.erasure import upstream_behind
from tokcore.run.field_trial import settle_fields
from tokcore.run.options import RejectLimit, RunRequest
from tokcore.run.plan import (
    RunPlan,
    is_finished,
    pending_units,
    require_rejects_within,
    require_same_blueprint,
    write_plan,
)
from tokcore.run.receipts import engines_in
from tokcore.run.reuse import Published, Surveyor, Wanted
from tokcore.run.shrinkage import Input, foresee, guard_for
from tokcore.run.splits import require_something_to_split
from tokcore.run.tokenization import BlockTokenizer
from tokcore.run.writer import files_by_path
from tokcore.sources.extraction import extras_of
from tokcore.sources.reader import plan_units
from tokcore.steps.loader import load_steps
from tokcore.tools.ledger import contents, ledger_rows, summary_length_rows, tokenizer_row
from tokcore_beam.jobs.lifecycle import DatasetJob
from tokcore_beam.jobs.results import RunResult, Units, submitted_title, version_rows
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import NO_TASKS, Size, Supervision, Work

_WORTH_WARMING_UP = 1 << 20  # Bytes of input.
_MOST_UNITS_SHOWN = 20
_LEAST_SHARE_SHOWN = 0.01  # Of the text, for an engine.
_UNITS = " (parts of the input)"


class RunJob(DatasetJob[RunResult]):
    def __init__(self, request: RunRequest, find_spec: Callable[[EncodeOptions], TokenizerSpec] = spec_for) -> None:
        super().__init__(request.output, request.dry_run)
        self.request, self._find_spec = request, find_spec
        self.verb = "Tokenizing" if request.tokenizes else "Cleaning"
        self._engines: list[EngineUse] = []
        self.runs_users_code = request.stepping.has_users_code

    def paths(self) -> Sequence[str]:
        return [*self.request.input, self.request.output]

    def check(self, runner: Runner) -> None:
        request = self.request
        self.inputs, reading = open_inputs(request.input, self.folder.root, request.reading, not request.tokenizes)
        require_something_to_split(self.inputs, request.writing)
        self.request = request = request.with_reading(reading)
        runner.require(extras_of(reading.extractor))
        is_new = self.check_output()
        self._steps = load_steps(request.stepping.steps)
        runner.require(extra for step in self._steps for extra in step.extras)
        # A user's code, which a trial calls, may import a library while Beam does so too.
        if is_new and not self.dry_run and not self.runs_users_code:
            runner.expect(self._size_of(plan_units(self.inputs.files)))
        if request.tokenizes:
            self._load_tokenizer()
        self._settle_fields(runner)

    def _load_tokenizer(self) -> None:
        request = self.request
        self._encoder = FramedEncoder(self._find_spec(request.tokenizing), request.tokenizing)
        self._tuning = settle_tuning(request.tuning, request.reading, request.tokenizing.tokenizer)
        BlockTokenizer(self._encoder, self._tuning).require_fit(request.reading)

    def _settle_fields(self, runner: Runner) -> None:
        """A rerun keeps the fields that it has. A rare one could miss the sample as the input grows."""
        is_rerun = not self.request.overwrite and storage.stat(self.folder.at(MANIFEST))
        if any(step.settling for step in self._steps):
            published = find_manifest(self.folder) if is_rerun else None
            recorded = steps_in(published.options) if published else []
            settle_fields(self._chain(published), self.inputs.files, recorded, runner.is_cluster)
        if not is_rerun:
            require_fields(self.inputs.files, self.request, self._steps)

    def foresee_refusal(self) -> None:
        """After `check`. `plan` does the same once it holds the output."""
        if not self.request.overwrite and (published := find_manifest(self.folder)):
            require_same_blueprint(self.folder, published, self._chain(published).blueprint())

    def plan(self, runner: Runner) -> Work | None:
        request, published = self.request, find_manifest(self.folder)
        chain = self._chain(None if request.overwrite else published)
        blueprint = chain.blueprint()
        if not request.overwrite:
            require_same_blueprint(self.folder, published, blueprint)
        same_blueprint = bool(published and published.made_by == "run" and not blueprint.differences(published))
        given = self.inputs.without_versions(request.input)
        upstream = upstream_behind(self.inputs.datasets)
        now = Input(self.inputs.files, request.reading, given, list_hashes(blueprint.options), upstream)
        shrink = guard_for(published, now, request.max_shrink, request.overwrite, same_blueprint)
        if self.dry_run and published:
            foresee(shrink, self.folder, published, self.inputs.files, chain.reading)
        folder = self.folder if published else self.folder.for_first_run()
        surveyor = Surveyor(self.folder, Published.of(published), not request.rebuild, self.dry_run, runner.is_cluster)
        del published  # It can take gigabytes.
        wanted = Wanted(self.inputs.files, blueprint, self._steps, files_by_path(given, self.inputs.files))
        self.survey = surveyor.survey(wanted)
        self.foreign_files = self.survey.foreign_files
        require_no_foreign_shards(self.folder, blueprint.options["format"], self.foreign_files)
        if self.dry_run:
            return None
        require_rejects_within(self.folder, self.survey, RejectLimit(request.max_rejects))
        plan = write_plan(folder, wanted, self.survey, request.max_rejects, shrink)
        if datasets := self.inputs.datasets:
            files = (file for dataset in datasets for file in dataset.first_files())
            plan = replace(plan, first_files=store_first_files(folder, files), upstream=upstream)
        if not self.survey.pending:
            commit = self.begin_commit(plan.fingerprint)
            return Work(NO_TASKS, stages_of_run(plan, commit, Stage.without_tasks("Units")))
        return self._work_for(plan, chain.stored_in(self.folder), runner)

    def _work_for(self, plan: RunPlan, chain: TextChain, runner: Runner) -> Work:
        todo = self._size_of(self.survey.pending)
        if isinstance(chain, Chain):
            plan = plan.with_tokenizer(chain.tokenizer)
        units = Stage(
            "Units",
            partial(_unless_finished, plan, runner.is_cluster),
            tasks=lambda: zip(pending_units(plan)),
            through=partial(_process, plan, chain, todo.bytes),
        )
        commit = self.begin_commit(plan.fingerprint, plan.files_to_commit if runner.is_cluster else None)
        *earlier, last = stages_of_run(plan, commit, units, self.survey.undecided)
        if last.finish and not runner.is_cluster:
            last = last._replace(finish=partial(_finish_noting_engines, last.finish, self._engines))
        warms_up = self.request.tokenizes and todo.bytes > _WORTH_WARMING_UP
        return self.held(Work(todo, [*earlier, last], warm_up=partial(self._warm_up, todo.bytes) if warms_up else None))

    def _warm_up(self, job_bytes: int, threads: EngineThreads | None) -> None:
        with in_job(job_bytes):
            self._encoder.warm_up(threads)

    def _chain(self, published: Manifest | None) -> TextChain:
        request = self.request
        texts = TextChain.of(request, self.inputs.files, self._steps, published)
        if not request.tokenizes:
            return texts
        return Chain(**vars(texts), tokenizer=self._encoder.record, tokenizing=request.tokenizing, tuning=self._tuning)

    def _size_of(self, units: Sequence[Unit]) -> Size:
        reading = self.request.reading
        holds_gil = (
            reading.reads_conversations or bool(reading.word_label_field) or any(step.holds_gil for step in self._steps)
        )
        files = {file.sha256: storage.stat(file.path) for step in self._steps for file in step.files.values()}
        loaded = sum(each.size for each in files.values() if each)
        return Size(sum(unit.size for unit in units), len(units), True, holds_gil, loaded)

    def result_for(self, manifest: Manifest | None, shared: dict[str, Any]) -> RunResult:
        found, log = self.survey, manifest and manifest.rejected_log
        result = RunResult(
            **shared,
            units=Units(len(found.pending), found.reused, found.removed),
            files=len(self.inputs.files),
            skipped_files=len(self.inputs.skipped),
            bytes_processed=sum(unit.size for unit in found.pending),
            rejected_log=self.folder.at(log.path) if log else None,
            engines=self._engines,
            verdicts=verdicts_in(self.folder, manifest) if manifest else None,
        )
        return result.summarised_by(
            partial(self._written, result, manifest) if manifest else partial(self._due, result)
        )

    def _written(self, result: RunResult, manifest: Manifest) -> Iterator[Paragraph]:
        found, units, output, done = self.survey, result.units, short(result.output), result.bytes_processed
        rows = [tokenizer_row(manifest), *_engine_rows(result.engines), *ledger_rows(self.folder, manifest)]
        for use in manifest.excluded or ():
            matched = f"{use.matched:,} of {plural(use.listed, 'listed id')}"
            rows.append(("excluded", f"{matched} matched a record's {use.field}"))
        rows += [("redone", f"since the step {each}") for each in found.changed_reads]
        if found.hashed:
            amount = f"{plural(len(found.hashed), 'file')} ({size(sum(file.size for file in found.hashed))})"
            rows.append(("compared", f"{amount} by content, for having moved or been touched"))
        if units.processed:
            rows += summary_length_rows(self.folder, manifest)
        rows += [
            self._input_row(),
            ("units", f"{units.processed:,} processed, {units.reused:,} reused, {units.removed:,} removed{_UNITS}"),
            *version_rows(result),
            ("time", duration(result.seconds) + (f", {size(done / result.seconds)}/s" if done >= 1e6 else "")),
        ]
        title = f"Wrote {output}" if units.have_changed else f"{output} is up to date"
        yield Paragraph(f"{title}: {contents(manifest)}", rows)

    def _due(self, result: RunResult) -> Iterator[Paragraph]:
        """For a dry run, or a job that is left with a cluster."""
        units = result.units
        doing = f"{units.processed:,} to process ({size(result.bytes_processed)})"
        rows = [
            self._input_row(),
            ("units", f"{doing}, {units.reused:,} to reuse, {units.removed:,} to remove{_UNITS}"),
        ]
        if result.job:
            yield Paragraph(submitted_title(result), rows)
        else:
            rows += _pending_rows(self.survey.pending)
            yield Paragraph(f"Plan for {short(result.output)}. Nothing was written.", rows)

    def _input_row(self) -> Row:
        files, skipped, datasets = self.inputs
        facts = [f"{plural(len(files), 'file')}, {size(sum(file.size for file in files))}"]
        if skipped:
            facts.append(f"skipped {plural(len(skipped), 'hidden or marker file')}")
        facts += [f"version {each.version.number} of {short(each.version.folder.root)}" for each in datasets]
        return "input", "; ".join(facts)


def _engine_rows(uses: list[EngineUse]) -> Iterator[Row]:
    total = sum(use.bytes for use in uses)
    shown = [use for use in uses if use.bytes >= total * _LEAST_SHARE_SHOWN]
    if any(use.why_slow != TOO_LITTLE for use in shown):  # Otherwise nobody has waited for it.
        for use in shown:
            share = f", for {use.bytes / total:.0%} of the text" if len(shown) > 1 else ""
            yield "engine", use.name + share + (f"; a slow one, since {use.why_slow}" if use.why_slow else "")


def _pending_rows(pending: Sequence[Unit]) -> Iterator[Row]:
    for unit in pending[:_MOST_UNITS_SHOWN]:
        others = f" and {plural(len(unit.files) - 1, 'more small file')}" if len(unit.files) > 1 else ""
        part = f", bytes {unit.start:,} to {unit.end:,}" if unit.end else ""
        yield "process", f"{short(unit.files[0].path)}{others}{part}"
    if len(pending) > _MOST_UNITS_SHOWN:
        yield "", f"and {len(pending) - _MOST_UNITS_SHOWN:,} more"


def _unless_finished(plan: RunPlan, may_be_repeated: bool, unit: Unit, tick: Tick) -> Iterator[Unit]:
    """After a failure Flink repeats a slot's whole share. The commit finds the earlier receipts in storage."""
    if not (may_be_repeated and is_finished(plan, unit)):
        yield unit


def _process(plan: RunPlan, chain: TextChain, job_bytes: int, units: Any, supervision: Supervision) -> Any:
    from tokcore_beam.transforms import process_units  # It imports Beam.

    return process_units(plan, chain, job_bytes, units, supervision)


def _finish_noting_engines(finish: Callable[..., None], engines: list[EngineUse], receipts: Sequence[bytes]) -> None:
    """A local run finishes in the launcher, so its summary can say which engines the receipts name."""
    finish(receipts)
    engines += engines_in(receipts)
