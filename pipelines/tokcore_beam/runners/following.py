"""Follows a cluster's job to its end: its progress, and one clear message if it fails."""

import contextlib
import re
import time
from collections.abc import Callable

from tokcore import storage
from tokcore.core.errors import TokcoreError, cause_of
from tokcore.run.receipts import LOOSE
from tokcore_beam.runners.base import Work
from tokcore_beam.runners.cluster_workers import failure_left_by_worker
from tokcore_beam.runners.service import Ending, Submitted

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 10
_PATIENCE_SECONDS = 120  # With a cluster that does not answer, as while its master fails over.
_ANY_ERROR = re.compile(r"^(?:Caused by: )?((?:[\w$]+\.)*[\w$]*(?:Error|Exception): .+)$", re.MULTILINE)


class OutOfReach(TokcoreError):
    """The cluster does not answer, and may still be running the job."""


class Meter:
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


def follow(job: Submitted, work: Work, meter: Meter, report: Callable[[int], None]) -> None:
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


def explain(name: str, ending: Ending) -> TokcoreError:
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
