"""Google Cloud Dataflow."""

import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.storage import hub
from tokcore_beam.runners.service import FinalState, Service, Submitted, counted_bytes, job_name_of
from tokcore_beam.work import Work

_ENDINGS = ("DONE", "FAILED", "CANCELLED", "DRAINED", "UPDATED")
_REQUIRED = {"project": "PROJECT", "region": "REGION", "temp_location": "gs://BUCKET/temp"}
# Beam reaches the service through one of these, by its version. gcsfs brings the package above the first.
_CLIENTS = ("google.cloud.dataflow", "apitools")
_SETS_UP_WORKERS = ("sdk_container_image", "worker_harness_container_image", "setup_file", "extra_package")
_DISK_GB, _DISK_GB_A_CORE = 50, 2  # The service's own 25 GB also hold the system and the image.


class Dataflow(Service):
    cure = "Check --project, --region and your credentials (gcloud auth application-default login)."

    def check(self, paths: Sequence[str]) -> None:
        for path in paths:
            if not storage.is_remote(path):
                raise UsageError(
                    f"Dataflow's workers cannot reach {path}, which is on this machine. "
                    "Give gs:// URLs; `gcloud storage cp -r` copies input to a bucket."
                )
        given = {"region": os.environ.get("CLOUDSDK_COMPUTE_REGION"), **self.given}
        if missing := [f"--{name} {example}" for name, example in _REQUIRED.items() if not given.get(name)]:
            raise UsageError(f"Dataflow needs {' '.join(missing)}, as flags or under [beam] in the job file.")
        for name in ("temp_location", "staging_location"):
            # Beam would quietly use the other one, or create a bucket.
            if name in self.given and not re.fullmatch(r"gs://[^/]+/.*", self.given[name]):
                raise UsageError(f"--{name} {self.given[name]} is no folder in a bucket. Give gs://BUCKET/FOLDER.")
        self.refuse_twice("num_workers")
        if not (find_spec("gcsfs") and any(map(find_spec, _CLIENTS))):
            raise UsageError(
                "Dataflow needs the `dataflow` extra, tokcore[dataflow]: "
                "install it with `pip install '.[dataflow]'` in tokcore's checkout."
            )
        if not any(name.startswith(_SETS_UP_WORKERS) for name in self.given):
            for path in paths:
                if lacking := _lacking_on_workers(path):
                    raise UsageError(
                        f"Dataflow's workers cannot reach {path}: they do not get this machine's {lacking}. "
                        "Use a gs:// bucket that their service account can reach, or give an --sdk_container_image "
                        "that has the settings; see docs/clusters.md."
                    )

    def needs_launcher(self) -> None:
        return None

    def defaults(self, work: Work) -> dict[str, object]:
        machine = self.given.get("machine_type") or self.given.get("worker_machine_type", "")
        cores = int(match[1]) if (match := re.search(r"-(\d+)\b", machine)) else 1
        disk = _DISK_GB + _DISK_GB_A_CORE * cores
        return {"num_workers": self.workers, "max_num_workers": self.workers, "disk_size_gb": disk}

    def submit(self, pipeline: Any) -> Submitted:
        from apache_beam.options.pipeline_options import GoogleCloudOptions

        result, cloud = pipeline.run(), pipeline.options.view_as(GoogleCloudOptions)
        if not getattr(result, "has_job", False) and not cloud.template_location:
            raise UsageError("Beam's --dry_run built the job and submitted nothing. Leave it out to run the job.")
        if cloud.template_location:
            return _Template(cloud.template_location)
        return _DataflowJob(job_name_of(pipeline), result, pipeline.runner.dataflow_client, cloud.project, cloud.region)


def _lacking_on_workers(path: str) -> str | None:
    """Nothing is passed on to them, since whoever can view a job can read its graph and options."""
    from fsspec.config import conf

    service = storage.service_of(path)
    if service == "s3":
        return "AWS credentials and settings"
    if service == "gcs":
        settings = conf.get("gs", {}) | conf.get("gcs", {})
        return next(
            (f"fsspec setting {name}" for name in ("requester_pays", "endpoint_url") if settings.get(name)), None
        )
    return "Hugging Face token, and the repository is private or gated" if hub.needs_own_token(path) else None


class _Template(Submitted):
    """A Flex Template's launcher only writes the job down. The service starts it once the launcher has exited."""

    starts_later = True

    def __init__(self, location: str) -> None:
        self.name = f"the Dataflow job in {location}"


class _DataflowJob(Submitted):
    def __init__(self, name: str, result: Any, client: Any, project: str, region: str) -> None:
        self._result, self._client, self._id = result, client, result.job_id()
        page = f"https://console.cloud.google.com/dataflow/jobs/{region}/{self._id}?project={project}"
        self.name = f"Dataflow job {name} ({page})"
        self.how_to_cancel = f"To stop it: gcloud dataflow jobs cancel {self._id} --project {project} --region {region}"

    def ending(self) -> FinalState | None:
        state = self._result.state
        if state not in _ENDINGS:
            return None
        if state != "FAILED":
            return FinalState(state)
        messages, _ = self._client.list_messages(self._id, minimum_importance="JOB_MESSAGE_ERROR")
        return FinalState(state, "\n".join(message.message_text for message in messages))

    def cancel(self) -> bool:
        if self._result.state in _ENDINGS:
            return False
        self._result.cancel()
        return True

    def bytes_done(self) -> int:
        return counted_bytes(self._result)
