"""The Flex Template's entry point: turns the service's `--name=value` arguments into a call of `tokcore run`."""

import shlex
import sys

from tokcore import storage
from tokcore.core.options import options_of
from tokcore_beam.cli.commands import RUN
from tokcore_beam.cli.main import main

OWN = {each.name: each for group in RUN.groups for each in options_of(group)}


def separate(arguments: list[str]) -> tuple[list[str], list[str]]:
    """tokcore's arguments and Beam's. The service adds flags of its own, so Beam's go unchecked."""
    own, for_beam = [], []
    for argument in arguments:
        name, equals, value = argument.removeprefix("--").partition("=")
        option = OWN.get(name.replace("-", "_"))
        if option is None:
            for_beam.append(argument)
        elif equals and not value:
            continue  # A field left blank in the console.
        elif option.kind is bool and value.lower() in ("true", "false"):
            own += [f"--{name}"] * (value.lower() == "true")
        elif option.is_list:
            own += [f"{option.flag}={item}" for item in shlex.split(value)]
        else:
            own.append(argument)
    return own, for_beam


def write_empty_job(for_beam: list[str]) -> None:
    """A launch that leaves no job counts as failed, even if the dataset was up to date."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    pipeline = beam.Pipeline("DataflowRunner", PipelineOptions(for_beam, num_workers=1, save_main_session=False))
    _ = pipeline | "NothingToDo" >> beam.Impulse() | beam.Map(len)
    pipeline.run()


def launch(arguments: list[str]) -> int:
    own, for_beam = separate(arguments)
    code = main(["run", "--runner=DataflowRunner", *own, "--", *for_beam])
    templates = [each.partition("=")[2] for each in for_beam if each.startswith("--template_location=")]
    if code == 0 and templates and not storage.stat(templates[-1]):
        write_empty_job(for_beam)
    return code


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]))
