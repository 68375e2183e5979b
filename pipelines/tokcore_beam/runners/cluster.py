"""Runs a pipeline on a cluster. Beam is imported only once there is work."""

import contextlib
import re
import sys
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokcore.core.errors import TokcoreError, UsageError, cause_of, printable, suggestion
from tokcore.dataset import lease
from tokcore.storage import without_secrets
from tokcore_beam import process
from tokcore_beam.runners.base import Progress, Runner, RunnerOptions
from tokcore_beam.runners.dataflow import Dataflow
from tokcore_beam.runners.flink import Flink
from tokcore_beam.runners.service import (
    ClusterSupervision,
    OutOfReach,
    ProgressCounter,
    Service,
    Submitted,
    follow,
    root_cause,
)
from tokcore_beam.runners.shipping import extras_for, ship
from tokcore_beam.work import Work

_SERVICES = {
    "DataflowRunner": Dataflow,
    "FlinkRunner": Flink,
    **dict.fromkeys(("PortableRunner", "SparkRunner", "PrismRunner", "DaskRunner"), Service),
}


class ClusterRunner(Runner):
    is_cluster = True

    def __init__(self, options: RunnerOptions, beam_arguments: Sequence[str], progress: Progress) -> None:
        name = _full_name(options.runner)
        self._service = _SERVICES.get(name.rpartition(".")[2], Service)(name, beam_arguments, options.workers)
        self.no_wait, self._progress = options.no_wait, progress
        self._extras: set[str] = set()

    def check(self, paths: Sequence[str]) -> None:
        self._service.check(paths)
        if self.no_wait and (reason := self._service.needs_launcher()):
            raise UsageError(f"--no-wait would end the job: {reason}, or leave --no-wait out.")
        self._extras |= extras_for(paths)

    def require(self, extras: Iterable[str]) -> None:
        self._extras.update(extras)

    def execute(self, work: Work) -> str | None:
        job, meter = None, ProgressCounter(work)
        try:
            # Beam reads the shipped files while it submits. A runner that starts its own workers may do so later.
            with tempfile.TemporaryDirectory(prefix="tokcore-") as shipment:
                job = self._submit(work, Path(shipment))
                if self.no_wait or job.starts_later:
                    return job.name
                with self._progress(work.size.bytes) as report:
                    follow(job, work, meter, report)
        except OutOfReach:
            raise  # The job may be alive, so it keeps the folder.
        except BaseException as error:
            try:
                if job:
                    _cancel(job, tell=isinstance(error, KeyboardInterrupt))
            finally:  # A job that has lost the folder cannot commit, and stops by itself.
                if work.hold:
                    with contextlib.suppress(TokcoreError):
                        lease.release(*work.hold)
            raise
        return None

    def _submit(self, work: Work, shipment: Path) -> Submitted:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        from tokcore_beam import graph

        service, run = self._service, work.hold.run if work.hold else uuid.uuid4().hex
        options = PipelineOptions(service.arguments(work, _job_name(work, run)))
        if service.installs_packages:
            ship(options, shipment, self._extras, pinned=not service.has_own_image)
        try:
            pipeline = beam.Pipeline(options=options)
        except (ValueError, ImportError, AttributeError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise UsageError(f"Cannot use --runner {service.name}: {reason}.") from error
        supervision = ClusterSupervision(work, limits_engines=service.installs_packages or process.is_ours())
        graph.build(pipeline, work.stages, supervision)
        if work.hold:
            lease.hand_to_cluster(*work.hold)
        try:
            return service.submit(pipeline)
        except TokcoreError:
            raise
        except Exception as error:
            cause = root_cause(without_secrets(str(error)) or type(error).__name__)
            raise TokcoreError(f"{service.name} did not take the job: {cause}. {service.cure}") from error


def _full_name(given: str) -> str:
    if "." in given:
        return given  # A class of the user's choice.
    for name in _SERVICES:
        if name.lower() in (given.lower(), given.lower() + "runner"):
            return name
    known = ["DirectRunner", *_SERVICES]
    raise UsageError(f"Unknown --runner {given}.{suggestion(given, known) or ' Use one of ' + ', '.join(known) + '.'}")


def _job_name(work: Work, run: str) -> str:
    """Within Dataflow's rule: at most 63 lower-case letters, digits and dashes."""
    output = work.hold.folder.root.rpartition("/")[2] if work.hold else ""
    return "-".join(["tokcore", *re.findall("[a-z0-9]+", output.lower()[:40]), run[:8]])


def _cancel(job: Submitted, tell: bool) -> None:
    try:
        note = f"Cancelled {job.name}." if job.cancel() and tell else None
    except Exception as error:
        note = f"Could not cancel {job.name}: {without_secrets(cause_of(error))}. {job.how_to_cancel}"
    if note:
        print(f"tokcore: {printable(note)}", file=sys.stderr)
