"""`run`, `export` and `train_tokenizer` for Python. The command line goes through `perform` as well."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from tokcore.core.errors import UsageError, as_tokcore_errors
from tokcore.core.options import Options
from tokcore.export.options import ExportRequest
from tokcore.run.options import RunRequest
from tokcore.tools.options import TrainRequest
from tokcore_beam import process
from tokcore_beam.jobs.call import Call, ExportResult, RunResult, VocabularyResult, make_call
from tokcore_beam.jobs.export import ExportJob
from tokcore_beam.jobs.lifecycle import Job, Result, carry_out
from tokcore_beam.jobs.run import RunJob
from tokcore_beam.runners.base import Progress, Runner, RunnerOptions, no_progress
from tokcore_beam.runners.local import LocalRunner, usable_cores

_LOCAL_NAMES = ("direct", "fnapi", "switchingdirect", "local")


def run(job_file: str | os.PathLike[str] | None = None, /, **options: Any) -> RunResult:
    """Does what `tokcore run` does. `options` are its flags, with _ for -, and they override the job file.

    A step is a function, a string as for --step, or a dict such as {"use": scrub, "mark": "X"}.

    >>> run(input="corpus", output="out", tokenizer="gpt2", eos=True, steps=[scrub]).counts.written
    12
    """
    call = _call(RunRequest, job_file, options)
    result = perform(RunJob(call.options), call)
    _log(result.warnings)
    return result


def export(job_file: str | os.PathLike[str] | None = None, /, **options: Any) -> ExportResult:
    """Does what `tokcore export` does. `options` are its flags, with _ for -, and they override the job file.

    >>> export(datasets=["out"], output="packed", pack=2048).rows
    1
    """
    call = _call(ExportRequest, job_file, options)
    result = perform(ExportJob(call.options), call)
    _log(result.warnings)
    return result


def train_tokenizer(job_file: str | os.PathLike[str] | None = None, /, **options: Any) -> VocabularyResult:
    """Does what `tokcore train-tokenizer` does. `options` are its flags, as for `run`.

    >>> train_tokenizer(input="corpus", output="mine", vocab_size=300).summary.vocab_size
    300
    """
    from tokcore_beam.jobs.tools import TrainJob

    call = _call(TrainRequest, job_file, options)
    return perform(TrainJob(call.options), call)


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


def _call(request: type[Options], job_file: str | os.PathLike[str] | None, options: dict[str, Any]) -> Call:
    with process.left_unconfigured():  # Checking one of Beam's rarer options imports Beam.
        return make_call(request, None if job_file is None else os.fspath(job_file), options, {})


def _log(warnings: list[str]) -> None:
    """Only for a caller who has set logging up. With no handler, Python would print them."""
    logger = logging.getLogger("tokcore")
    for warning in warnings if logger.hasHandlers() else ():
        logger.warning(warning)
