"""The life of every command that runs a pipeline: check, hold the output, plan the stages, execute, give a result."""

import abc
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tokcore import storage
from tokcore.core.errors import StorageError, UsageError, as_tokcore_errors, plural
from tokcore.dataset import commit, lease
from tokcore.dataset.history import recorded_history
from tokcore.dataset.manifest import Manifest, find_manifest, manifest_digest, read_manifest
from tokcore.dataset.versions import output_folder
from tokcore.run.erasure import stained_versions
from tokcore_beam import process
from tokcore_beam.jobs.call import Call
from tokcore_beam.jobs.results import Status
from tokcore_beam.runners.base import Progress, Runner, RunnerOptions, no_progress
from tokcore_beam.runners.local import LocalRunner
from tokcore_beam.work import Hold, Work

Result = TypeVar("Result")
_LOCAL_NAMES = ("direct", "fnapi", "switchingdirect", "local")


class Ending(NamedTuple):
    status: Status
    job: str | None  # What the cluster calls it, if it is still there.
    seconds: float


class Job(abc.ABC, Generic[Result]):
    """One call of one command. `perform` calls these methods once each, in this order."""

    runs_users_code = False

    @abc.abstractmethod
    def paths(self) -> Sequence[str]:
        """Its inputs and outputs, which the runner's workers must be able to reach."""

    @abc.abstractmethod
    def check(self, runner: Runner) -> None:
        """Refuses whatever can be refused before anything is written."""

    def hold(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other runs away from the output."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def plan(self, runner: Runner) -> Work | None:
        """None for a dry run."""

    @abc.abstractmethod
    def result(self, ending: Ending) -> Result: ...


def perform(job: Job[Result], call: Call, progress: Progress = no_progress) -> Result:
    with process.left_unconfigured(), sparing_pandas(job.runs_users_code), as_tokcore_errors():
        runner, started = choose_runner(call.running, call.beam_arguments, progress), time.monotonic()
        with contextlib.closing(runner):
            runner.check(job.paths())
            job.check(runner)
            with job.hold():
                status, name = _execute(job.plan(runner), runner)
                return job.result(Ending(status, name, round(time.monotonic() - started, 2)))


def sparing_pandas(runs_users_code: bool) -> contextlib.AbstractContextManager[None]:
    """Beam and Arrow import pandas if they can, which adds a quarter to a short run. Only a user's step may need it."""
    return contextlib.nullcontext() if runs_users_code else process.not_importing("pandas")


def _execute(work: Work | None, runner: Runner) -> tuple[Status, str | None]:
    """Also gives the job's name, if it is left with a cluster."""
    if work is None:
        return "planned", None
    if not work.size.pieces:
        for stage in work.stages:
            stage.perform()
    elif name := runner.execute(work):
        return "submitted", name
    return "committed", None


def choose_runner(options: RunnerOptions, beam_arguments: Sequence[str], progress: Progress) -> Runner:
    if options.runner.lower().removesuffix("runner") not in _LOCAL_NAMES:
        from tokcore_beam.runners.cluster import ClusterRunner

        return ClusterRunner(options, beam_arguments, progress)
    if options.no_wait:
        raise UsageError("--no-wait needs a cluster to leave the job with. Give --runner, or leave it out.")
    return LocalRunner(options.local_workers, beam_arguments, progress)


class DatasetJob(Job[Result]):
    """A job whose output is a dataset's folder, which it holds by a lease."""

    def __init__(self, output: str, dry_run: bool) -> None:
        self.folder, self.dry_run = output_folder(output), dry_run
        self.run = ""
        self._parent: str | None = None  # The digest of the manifest that the job is planned against.
        self.foreign_files: Sequence[str] = ()  # Among the shards. `plan` finds them.

    def check_output(self) -> bool:
        """Refuses a folder that is somebody else's. Gives whether tokcore has yet to write there."""
        lease.require_ours(self.folder)
        is_new = not storage.stat(self.folder.at(lease.LOCK))
        if is_new:
            find_manifest(self.folder)  # A foreign or damaged one is refused before anything is put beside it.
        return is_new

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if self.dry_run:
            yield
            return
        with lease.hold(self.folder) as self.run:
            self._parent = manifest_digest(self.folder)
            try:
                yield
            except StorageError as error:
                with contextlib.suppress(StorageError):
                    if manifest_digest(self.folder) != self._parent:
                        error.args = (f"{error} The new version is published, and only the tidying up is left.",)
                raise

    def begin_commit(self, fingerprint: str, files_on_cluster: int | None = None) -> commit.Commit:
        """A job for a cluster says roughly how many files it has. The workers share the commit if those are many."""
        is_shared = files_on_cluster is not None and files_on_cluster >= commit.WORTH_SHARING
        return commit.Commit.begin(self.folder, self.run, self._parent, fingerprint, is_shared)

    def held(self, work: Work) -> Work:
        note = self.folder.at(lease.failure_path(self.run))
        return work._replace(hold=Hold(self.folder, self.run), failure_note=note)

    def result(self, ending: Ending) -> Result:
        manifest = read_manifest(self.folder) if ending.status == "committed" else None
        shared = {**ending._asdict(), "output": self.folder.root, "warnings": self.warnings(manifest)}
        if manifest:
            history = recorded_history(self.folder)
            kept = len(history.versions) - 1
            shared |= {
                "counts": manifest.counts,
                "shards": len(manifest.shards),
                "version": history.newest,
                "kept_versions": kept,
                "kept_bytes": sum(entry.bytes for entry in history.entries if entry.version != history.newest),
                "holding_excluded": stained_versions(self.folder) if kept else [],
            }
        return self.result_for(manifest, shared)

    @abc.abstractmethod
    def result_for(self, manifest: Manifest | None, shared: dict[str, Any]) -> Result:
        """`shared` has the fields of a `DatasetResult`. Only a job that has committed has a manifest."""

    def warnings(self, manifest: Manifest | None) -> list[str]:
        if not (files := self.foreign_files):
            return []
        return [f"Left {plural(len(files), 'file')} among the shards that tokcore did not write, such as {files[0]}."]
