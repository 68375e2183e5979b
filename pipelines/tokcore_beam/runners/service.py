"""What tokcore needs of a cluster, and how any of Beam's runners gives it. Flink and Dataflow refine this.

A `Service` takes a job, `follow` waits for its end, and the workers report to the launcher through its
`ClusterSupervision`.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, InputError, StepError, StorageError, TokcoreError, UsageError, cause_of
from tokcore.core.runtime import EngineThreads, PerProcess
from tokcore.dataset import lease
from tokcore.run.receipts import LOOSE
from tokcore_beam.runners.beam_private import forget_metrics
from tokcore_beam.work import Supervision, Work

PROGRESS_COUNTER = "input_bytes"
_LEASE_CHECK_SECONDS = 60
_KINDS = {kind.__name__: kind for kind in (DatasetError, InputError, StepError, UsageError)}
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_PATIENCE_SECONDS = 120  # With a cluster that does not answer, as while its master fails over.
_ANY_ERROR = re.compile(r"^(?:Caused by: )?((?:[\w$]+\.)*[\w$]*(?:Error|Exception): .+)$", re.MULTILINE)


class FinalState(NamedTuple):
    state: str  # DONE is the one good state.
    log: str = ""  # What the cluster gives as the reason; often a traceback.
    advice: str = ""


class Submitted:
    """A job that a cluster has taken."""

    name: str
    how_to_cancel = "Cancel it on the cluster."
    starts_later = False  # A template: there is nothing to wait for.

    def ending(self) -> FinalState | None:
        """None while the job runs."""
        raise NotImplementedError

    def cancel(self) -> bool:
        """False if it had ended already."""
        raise NotImplementedError

    def bytes_done(self) -> int:
        """By the workers' own counter. May raise, as few runners give metrics while a job runs."""
        raise NotImplementedError


class Service:
    cure = "--debug shows Beam's log."

    def __init__(self, name: str, beam_arguments: Sequence[str], workers: int | None) -> None:
        self.name, self.workers = name, workers
        self.given = _values_of(beam_arguments)
        self._beam_arguments = beam_arguments

    def check(self, paths: Sequence[str]) -> None:
        if self.name == "PortableRunner" and not self.given.get("job_endpoint"):
            raise UsageError("PortableRunner needs --job_endpoint HOST:PORT, the address of a Beam job service.")
        self.refuse_twice("parallelism")

    def refuse_twice(self, flag: str) -> None:
        if self.workers and self.given.get(flag, str(self.workers)) != str(self.workers):
            raise UsageError(f"--workers sets --{flag} on {self.name}, and the two differ. Give one of them.")

    def needs_launcher(self) -> str | None:
        """Why a job would not outlive this process, and the cure."""
        if self.given.get("environment_type", "").upper() == "LOOPBACK":
            return "LOOPBACK workers live in this process. Give another --environment_type"
        if self.given.get("job_endpoint", "embed") == "embed":
            return f"{self.name} runs it from this process. Give the --job_endpoint of a job service"
        return None

    @property
    def installs_packages(self) -> bool:
        return self.given.get("environment_type", "").upper() != "LOOPBACK" and self.name != "DaskRunner"

    @property
    def has_own_image(self) -> bool:
        if self.given.get("environment_type", "DOCKER").upper() == "DOCKER" and "environment_config" in self.given:
            return True
        return "sdk_container_image" in self.given

    def defaults(self, work: Work) -> dict[str, object]:
        """Flags for Beam, where the user gave none. True is a bare flag."""
        return {"parallelism": self.workers}

    def arguments(self, work: Work, job_name: str) -> list[str]:
        defaults = {"job_name": job_name, **self.defaults(work)}
        ours = {name: value for name, value in defaults.items() if value is not None and name not in self.given}
        return [
            *(f"--{name}" if value is True else f"--{name}={value}" for name, value in ours.items()),
            *self._beam_arguments,
            f"--runner={self.name}",
            # Or Beam stages the output of `pip freeze`, with any tokens in its URLs.
            "--experiments=disable_logging_submission_environment",
        ]

    def submit(self, pipeline: Any) -> Submitted:
        import grpc

        try:
            result = pipeline.run()
        except grpc.FutureTimeoutError as error:
            where = self.given.get("job_endpoint", "this machine")
            raise UsageError(f"No Beam job service answers at {where}. Start one, or mend --job_endpoint.") from error
        return _BeamJob(f"job {job_name_of(pipeline)}", result)


class _BeamJob(Submitted):
    def __init__(self, name: str, result: Any) -> None:
        self.name, self._result = name, result
        self._ending: FinalState | None = None
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        try:
            self._ending = FinalState(str(self._result.wait_until_finish()))
        except Exception as error:
            self._ending = FinalState("CANCELLED" if self._state() == "CANCELLED" else "FAILED", str(error))

    def _state(self) -> str | None:
        with contextlib.suppress(Exception):  # A job service of Beam's own making is gone once its job has ended.
            return self._result.state
        return None

    def ending(self) -> FinalState | None:
        return self._ending

    def cancel(self) -> bool:
        if self._ending:
            return False
        self._result.cancel()
        return True

    def bytes_done(self) -> int:
        forget_metrics(self._result)
        return counted_bytes(self._result)


def job_name_of(pipeline: Any) -> str:
    from apache_beam.options.pipeline_options import GoogleCloudOptions

    return pipeline.options.view_as(GoogleCloudOptions).job_name


def counted_bytes(result: Any) -> int:
    from apache_beam.metrics import MetricsFilter

    counters = result.metrics().query(MetricsFilter().with_namespace("tokcore").with_name(PROGRESS_COUNTER))
    return sum(each.attempted or each.committed or 0 for each in counters["counters"])


def _values_of(arguments: Sequence[str]) -> dict[str, str]:
    """The last value of each flag, read without Beam. A bare flag's is empty."""
    values = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            values[name] = value if equals or following.startswith("--") else following
    return values


# What the workers do for their launcher: renew its lease, count progress, and leave it their errors.


class _Failure(msgspec.Struct):
    kind: str
    message: str
    notes: list[str]


class _LastRenewal:
    at = float("-inf")


class ClusterSupervision(Supervision):
    """A worker does not stop for another's error: the cluster retries, and may then succeed."""

    def __init__(self, work: Work, limits_engines: bool = False) -> None:
        self._hold, self._failure_note = work.hold, work.failure_note
        self._renewal = PerProcess(_LastRenewal)
        # A cluster runs a worker on each core already, so a batch gets one thread.
        self.engine_threads = EngineThreads(a_call=1, in_all=0) if limits_engines else None

    def advance(self, amount: int) -> None:
        from apache_beam.metrics import Metrics

        Metrics.counter("tokcore", PROGRESS_COUNTER).inc(amount)

    def check(self) -> None:
        last = self._renewal.get()
        if self._hold and time.monotonic() - last.at > _LEASE_CHECK_SECONDS:
            lease.renew(*self._hold)
            last.at = time.monotonic()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except TokcoreError as error:
            if self._failure_note and not isinstance(error, StorageError):  # A store may answer the next time.
                with contextlib.suppress(TokcoreError):
                    if self._hold:
                        lease.require_held(*self._hold)
                    failure = _Failure(type(error).__name__, str(error), getattr(error, "__notes__", []))
                    storage.write_file(self._failure_note, msgspec.json.encode(failure))
            raise


def failure_left_by_worker(work: Work) -> TokcoreError | None:
    if not work.failure_note:
        return None
    try:
        failure = msgspec.json.decode(storage.read_bytes(work.failure_note), type=_Failure)
    except (FileNotFoundError, StorageError, ValueError):
        return None
    error = _KINDS.get(failure.kind, TokcoreError)(failure.message)
    for note in failure.notes:
        error.add_note(note)
    return error


# Follows a cluster's job to its end: its progress, and one clear message if it fails.


class OutOfReach(TokcoreError):
    """The cluster does not answer, and may still be running the job."""


class ProgressCounter:
    """Progress by the receipts that are new since it was made, or else by the job's counter."""

    def __init__(self, work: Work) -> None:
        self._work, self._done, self._due = work, 0, 0.0
        self._receipts_before = self._receipts()

    def _receipts(self) -> int:
        return len(storage.list_files(self._work.hold.folder.at(LOOSE))) if self._work.hold else 0

    def read(self, job: Submitted) -> int:
        if (started := time.monotonic()) >= self._due:
            with contextlib.suppress(Exception):  # No job should end for want of a progress bar.
                new = self._receipts() - self._receipts_before
                done = self._work.size.bytes * new // self._work.size.pieces if new > 0 else job.bytes_done()
                self._done = max(self._done, done)  # The commit sweeps the receipts, and a retry resets counters.
            # Listing a million receipts takes minutes, so looking gets a tenth of the time.
            self._due = started + 10 * (time.monotonic() - started)
        return self._done


def follow(job: Submitted, work: Work, meter: ProgressCounter, report: Callable[[int], None]) -> None:
    """Returns if the job succeeds."""
    started = answered = time.monotonic()
    while True:
        ending = None
        try:
            ending, answered = job.ending(), time.monotonic()
        except Exception as error:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise OutOfReach(
                    f"Lost sight of {job.name}: {storage.without_secrets(cause_of(error))}. "
                    f"If it lives, it will finish by itself. {job.how_to_cancel}"
                ) from error
        if ending and ending.state == "DONE":
            return report(work.size.bytes)
        # A worker leaves a message only for what no retry can cure.
        if failure := failure_left_by_worker(work):
            raise failure
        if ending:
            raise explain(job.name, ending)
        report(meter.read(job))
        time.sleep(min(max(_SHORTEST_PAUSE, (time.monotonic() - started) / 30), _LONGEST_PAUSE))


def explain(name: str, ending: FinalState) -> TokcoreError:
    """For a failure that left no note: shows the cause from among the cluster's Java and Python tracebacks."""
    if ending.state != "FAILED":
        return TokcoreError(f"The cluster reports {name} as {ending.state.lower()}. Run the same command to go on.")
    if re.search(r"No module named '(tokcore|tokcore_beam)'", ending.log):
        return TokcoreError(
            f"The workers of {name} lack tokcore. Install it in the worker pool's Python, "
            "or start the pool from Beam's container image, which installs what a job brings."
        )
    cause, advice = root_cause(ending.log), ending.advice or "See its log."
    return TokcoreError(f"The cluster failed {name}: {cause}. {advice} Run the same command to go on.")


def root_cause(log: str) -> str:
    found = _ANY_ERROR.findall(log.replace("\\n", "\n"))  # Flink's answers hold their traceback as JSON.
    return cause_of(Exception(found[-1] if found else log.strip() or "no reason was given"))
