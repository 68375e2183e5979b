"""Every use of a name that Beam does not promise to keep. Check this file before raising the bound on Beam."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from tokcore_beam import process

FLINK_METRICS = "__metricscontainers"  # The accumulator in which Beam keeps a Flink job's metrics.
# Connectors that Beam imports if it can, and does without if it cannot. They take much of its start-up.
_CONNECTORS = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.azure.blobstoragefilesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.hadoopfilesystem",
    "bson",
    "pymongo",
)
# By module of Beam's, libraries that it insists on and that tokcore's local pipelines never call. They take
# a third of its start-up.
_UNUSED = {
    "apache_beam.internal.http_client": ("httplib2",),
    "apache_beam.transforms.util": ("cryptography.fernet",),
    "apache_beam.typehints.typehints": ("beartype.door", "beartype.roar"),
}


# Beam ignores a flag that it does not know with a mere warning, so tokcore checks. These are its commonest flags, so
# that a rerun with nothing to do need not import Beam for that. Each takes a value. A test holds them to Beam's.
COMMON = frozenset(
    """project region temp_location staging_location job_name machine_type num_workers max_num_workers disk_size_gb
    service_account_email network subnetwork sdk_container_image experiments labels flink_master flink_version
    flink_job_server_jar job_endpoint artifact_endpoint environment_type environment_config parallelism""".split()  # noqa: SIM905
)


def import_beam_for_a_local_run() -> None:
    """All its files go through tokcore's own storage layer. A step can still import a connector afterwards."""
    with process.not_importing(*_CONNECTORS), process.deferring(_UNUSED):
        import_module("apache_beam.runners.portability.fn_api_runner")


def beam_flags() -> set[str]:
    """All the flags that Beam knows, without their leading dashes."""
    return {flag.lstrip("-") for action in _flag_actions() for flag in action.option_strings}


def beam_switches() -> set[str]:
    """Those of `beam_flags` that take no value."""
    return {flag.lstrip("-") for action in _flag_actions() if action.nargs == 0 for flag in action.option_strings}


def is_switch(name: str) -> bool:
    """Whether the word after this flag is something other than its value."""
    return name not in COMMON and name in beam_switches()


def _flag_actions() -> Iterator[Any]:
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    for group in PipelineOptions.__subclasses__():
        parser = _BeamArgumentParser(add_help=False)
        group._add_argparse_args(parser)
        yield from parser._actions


def take_flink_job_id(result: Any) -> str | None:
    """Beam's own handle cannot cancel, notices the end up to a minute late, and would leave the jar on the master.

    The job runs by now, so a name that Beam has changed must not raise.
    """
    job_id = None
    with contextlib.suppress(Exception):
        handle = result._job_service._jobs[result._job_id]
        job_id = getattr(handle, "_flink_job_id", None)
        handle.delete_jar()
    return job_id


def forget_metrics(result: Any) -> None:
    """A portable runner's result would keep its first answer for ever."""
    result._metrics = None
