"""Flink. The job goes to the cluster as one jar, so that it needs nothing more from the launcher."""

import base64
import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokcore.core.errors import TokcoreError, UsageError
from tokcore.storage import without_secrets
from tokcore_beam.runners.beam_private import FLINK_METRICS, take_flink_job_id
from tokcore_beam.runners.service import PROGRESS_COUNTER, FinalState, OutOfReach, Service, Submitted, job_name_of
from tokcore_beam.work import Work

_ENDINGS = {"FINISHED": "DONE", "FAILED": "FAILED", "CANCELED": "CANCELLED"}
_TIMEOUT_SECONDS = 30
# By a sign in a failed job's log. Both are settings of the cluster.
_ADVICE = {
    "NoRestartBackoff": "Flink tried only once: set restart-strategy.type in its config.yaml.",
    "NoResourceAvailable": "Flink had too few slots: give fewer --workers, or on Flink 2 set jobmanager.scheduler: "
    "adaptive in its config.yaml.",
}


class Flink(Service):
    cure = "Check that --flink_job_server_jar is Beam's job server for the cluster's version of Flink."

    @property
    def _master(self) -> str | None:
        """None where a job server stands between, or Beam starts a small Flink of its own."""
        master = self.given.get("flink_master", "[auto]").strip().rstrip("/")
        if master in ("[auto]", "[local]") or "job_endpoint" in self.given:
            return None
        return master if "://" in master else f"http://{master}"

    def check(self, paths: Sequence[str]) -> None:
        super().check(paths)
        jar = self.given.get("flink_job_server_jar")
        if jar and "://" not in jar and not os.path.isfile(jar):
            raise UsageError(f"There is no file {jar}. Mend --flink_job_server_jar, or leave it to Beam to download.")

    def needs_launcher(self) -> str | None:
        if self._master:
            return None if self.installs_packages else super().needs_launcher()
        if "job_endpoint" in self.given:
            return super().needs_launcher()
        return "Flink would run within this process. Give the --flink_master of a cluster"

    def defaults(self, work: Work) -> dict[str, object]:
        slots, managers, version = _overview(self._master) if self._master else (0, 0, self.given.get("flink_version"))
        is_stream = version and not version.startswith("1.")  # On Flink 2, Beam runs any Python job as a stream.
        return {
            "parallelism": self.workers or min(slots, work.size.pieces) or None,
            # Or a TaskManager's slots would share one Python process, and its GIL. With 0, Beam goes by the cores.
            "sdk_worker_parallelism": math.ceil(slots / managers) if managers else 0,
            "flink_submit_uber_jar": True if self._master else None,
            # A failure then repeats one task and not all, and a job goes on with fewer slots than it began with.
            "execution_mode_for_batch": None if is_stream else "BATCH_FORCED",
        }

    def submit(self, pipeline: Any) -> Submitted:
        if not self._master:
            return super().submit(pipeline)
        name = job_name_of(pipeline)
        return _FlinkJob(name, self._master, take_flink_job_id(pipeline.run()) or _newest_job(self._master, name))


def _overview(master: str) -> tuple[int, int, str | None]:
    """How many slots and TaskManagers the cluster has, and its version."""
    try:
        overview = _call(f"{master}/v1/overview")
        return int(overview["slots-total"]), int(overview.get("taskmanagers", 0)), overview.get("flink-version")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TokcoreError(
            f"No Flink answers at {without_secrets(master)}. "
            "Give the JobManager's REST address, often port 8081, as --flink_master."
        ) from error


def _newest_job(master: str, name: str) -> str:
    try:
        named = [job for job in _call(f"{master}/v1/jobs/overview")["jobs"] if job["name"] == name]
        return max(named, key=lambda job: job["start-time"])["jid"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OutOfReach(
            f"Flink took the job {name}, but tokcore cannot follow it. "
            f"It will finish by itself; see {without_secrets(master)}."
        ) from error


class _FlinkJob(Submitted):
    def __init__(self, name: str, master: str, job_id: str) -> None:
        self.name = f"Flink job {name} ({job_id})"
        self.how_to_cancel = f"To stop it: flink cancel {job_id}"
        self._url = f"{master}/v1/jobs/{job_id}"

    def ending(self) -> FinalState | None:
        state = _ENDINGS.get(_call(f"{self._url}/status")["status"])
        if state != "FAILED":
            return FinalState(state) if state else None
        failures = _call(f"{self._url}/exceptions")["exceptionHistory"]["entries"]
        log = failures[0]["stacktrace"] if failures else ""
        return FinalState(state, log, " ".join(advice for sign, advice in _ADVICE.items() if sign in log))

    def cancel(self) -> bool:
        if self.ending():
            return False
        _call(f"{self._url}?mode=cancel", "PATCH")
        return True

    def bytes_done(self) -> int:
        return counters_in(_call(f"{self._url}/accumulators"))[PROGRESS_COUNTER]


def counters_in(accumulators: Any) -> Counter[str]:
    """tokcore's counters, from the accumulator in which Beam keeps the metrics of a job's finished tasks."""
    from apache_beam.coders import VarIntCoder

    counters: Counter[str] = Counter()
    for accumulator in accumulators["user-task-accumulators"]:
        if accumulator["name"] == FLINK_METRICS:
            for metric in json.loads(accumulator["value"])["metrics"].get("attempted", ()):
                if metric["labels"].get("NAMESPACE") == "tokcore":
                    counters[metric["labels"]["NAME"]] += VarIntCoder().decode(base64.b64decode(metric["payload"]))
    return counters


def _call(url: str, method: str = "GET") -> Any:
    import requests

    response = requests.request(method, url, timeout=_TIMEOUT_SECONDS)
    response.raise_for_status()
    return response.json()
