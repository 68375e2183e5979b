"""The life of every command that runs a pipeline: check, hold the output, plan the stages, execute, give a result."""

import abc
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from tokcore import storage
from tokcore.core.errors import StorageError, UsageError, as_tokcore_errors, plural
from tokcore.core.runtime import usable_cores
from tokcore.dataset import commit, lease
from tokcore.dataset.history import recorded_history
from tokcore.dataset.manifest import Manifest, find_manifest, manifest_digest, read_manifest
from tokcore.dataset.versions import output_folder
from tokcore.run.erasure import stained_versions
from tokcore_beam import process
from tokcore_beam.jobs.call import Call, Status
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
    """One call of one command. `carry_out` calls these methods once each, in this order."""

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
    # Beam and pyarrow import pandas if they can, which adds a quarter to a short run. Only a user's step could need it.
    unused = () if job.runs_users_code else ("pandas",)
    with process.left_unconfigured(), process.not_importing(*unused), as_tokcore_errors():
        return carry_out(job, choose_runner(call.running, call.beam_arguments, progress))


def choose_runner(options: RunnerOptions, beam_arguments: Sequence[str], progress: Progress) -> Runner:
    if options.runner.lower().removesuffix("runner") not in _LOCAL_NAMES:
        from tokcore_beam.runners.cluster import ClusterRunner

        return ClusterRunner(options, beam_arguments, progress)
    if options.no_wait:
        raise UsageError("--no-wait needs a cluster to leave the job with. Give --runner, or leave it out.")
    return LocalRunner(options.workers or usable_cores(), beam_arguments, progress)


def carry_out(job: Job[Result], runner: Runner) -> Result:
    started = time.monotonic()
    with contextlib.closing(runner):
        runner.check(job.paths())
        job.check(runner)
        with job.hold():
            work, submitted = job.plan(runner), None
            if work and work.size.pieces:
                submitted = runner.execute(work)
            elif work:
                for stage in work.stages:
                    stage.perform()
            status: Status = "planned" if work is None else "submitted" if submitted else "committed"
            return job.result(Ending(status, submitted, round(time.monotonic() - started, 2)))


class DatasetJob(Job[Result]):
    """A job whose output is a dataset's folder, which it holds by a lease."""

    def __init__(self, output: str, dry_run: bool) -> None:
        self.folder, self.dry_run = output_folder(output), dry_run
        self.run = ""
        self._parent: str | None = None  # The digest of the manifest that the job is planned against.
        self.manifest: Manifest | None = None  # None after a dry run, and while a cluster still has the job.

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
        return work._replace(
            hold=Hold(self.folder, self.run), failure_note=self.folder.at(lease.failure_path(self.run))
        )

    def published(self, ending: Ending) -> Manifest | None:
        self.manifest = read_manifest(self.folder) if ending.status == "committed" else None
        return self.manifest

    def versions(self, ending: Ending) -> dict[str, Any]:
        """What every result says about them."""
        if ending.status != "committed":
            return {}
        history = recorded_history(self.folder)
        kept_bytes = sum(entry.bytes for entry in history.entries if entry.version != history.newest)
        kept = {"kept_versions": len(history.versions) - 1, "kept_bytes": kept_bytes}
        holding = stained_versions(self.folder) if kept["kept_versions"] else []
        return {"version": history.newest, **kept, "holding_excluded": holding}


def warnings_about(foreign_files: Sequence[str]) -> list[str]:
    count = plural(len(foreign_files), "file")
    return [f"Left {count} among the shards that tokcore did not write, such as {name}." for name in foreign_files[:1]]
