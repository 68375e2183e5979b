"""Which flags Beam knows. It ignores any others with a mere warning, so tokcore checks."""

# So that a rerun with nothing to do need not import Beam to learn that these exist. A test holds them to Beam's.
COMMON = frozenset(
    """project region temp_location staging_location job_name machine_type num_workers max_num_workers disk_size_gb
    service_account_email network subnetwork sdk_container_image experiments labels flink_master flink_version
    flink_job_server_jar job_endpoint artifact_endpoint environment_type environment_config parallelism""".split()  # noqa: SIM905
)


def beam_flags() -> set[str]:
    """Without their leading dashes."""
    from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser

    names = set()
    for group in PipelineOptions.__subclasses__():
        parser = _BeamArgumentParser(add_help=False)
        group._add_argparse_args(parser)
        names |= {flag.lstrip("-") for action in parser._actions for flag in action.option_strings}
    return names
