"""The commands that run a pipeline, and `preview`, for Python. The command line goes through `carry_out` as well."""

import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tokcore.core.errors import as_tokcore_errors
from tokcore.core.options import Options
from tokcore.core.runtime import EngineThreads
from tokcore.export.options import ExportRequest
from tokcore.run.options import RunRequest
from tokcore.tools.options import BuildRequest, PreviewRequest, TrainRequest, VocabRequest
from tokcore_beam import process
from tokcore_beam.jobs.call import Call, make_call
from tokcore_beam.jobs.results import ExportResult, RunResult, VocabularyResult
from tokcore_beam.runners.base import Progress, no_progress

if TYPE_CHECKING:
    from tokcore.tools.estimates import Preview
    from tokcore_beam.recipes.outlook import RecipePreview
    from tokcore_beam.recipes.results import BuildResult

JobFile = str | os.PathLike[str] | None


def build(recipe: str | os.PathLike[str], /, **options: Any) -> "BuildResult":
    """Does what `tokcore build` does. `options` are its flags, with _ for -.

    >>> build("recipe.toml").sources["web"].share
    0.7
    """
    return _from_python(BuildRequest, None, {"recipe": recipe, **options})


def run(job_file: JobFile = None, /, **options: Any) -> RunResult:
    """Does what `tokcore run` does. `options` are its flags, with _ for -, and they override the job file.

    A step is a function, a string as for --step, or a dict such as {"use": scrub, "mark": "X"}.

    >>> run(input="corpus", output="out", tokenizer="gpt2", eos=True, steps=[scrub]).counts.written
    12
    """
    return _from_python(RunRequest, job_file, options)


def export(job_file: JobFile = None, /, **options: Any) -> ExportResult:
    """Does what `tokcore export` does. `options` are its flags, with _ for -, and they override the job file.

    >>> export(datasets=["out"], output="packed", pack=2048).rows
    1
    """
    return _from_python(ExportRequest, job_file, options)


def train_tokenizer(job_file: JobFile = None, /, **options: Any) -> VocabularyResult:
    """Does what `tokcore train-tokenizer` does. `options` are its flags, as for `run`.

    >>> train_tokenizer(input="corpus", output="mine", vocab_size=300).summary.vocab_size
    300
    """
    return _from_python(TrainRequest, job_file, options)


def preview(job_file: JobFile = None, /, **options: Any) -> "Preview | RecipePreview":
    """Does what `tokcore preview` does, for a job file or a recipe. `options` are its flags, as for `run`.

    >>> preview(input="corpus", tokenizer="gpt2").counts.written
    12
    """
    return _from_python(PreviewRequest, job_file, options)


def _from_python(request: type[Options], job_file: JobFile, options: dict[str, Any]) -> Any:
    with process.left_unconfigured(), as_tokcore_errors():  # Checking one of Beam's rarer options imports Beam.
        call = make_call(request, None if job_file is None else os.fspath(job_file), options, {})
        result = carry_out_preview(call) if request is PreviewRequest else carry_out(call, lambda _: no_progress)
    logger = logging.getLogger("tokcore")
    # Only for a caller who has set logging up. With no handler, Python would print them.
    for warning in getattr(result, "warnings", ()) if logger.hasHandlers() else ():
        logger.warning(warning)
    return result


def carry_out(call: Call, progress: Callable[[str], Progress]) -> Any:
    """`progress` is given a verb. Each job is imported only here, so that no command waits for another's modules."""
    from tokcore_beam.jobs.lifecycle import perform

    match request := call.options:
        case BuildRequest():
            from tokcore_beam.recipes.build import build_recipe

            return build_recipe(call, progress)
        case RunRequest():
            from tokcore_beam.jobs.run import RunJob

            run = RunJob(request)
            return perform(run, call, progress(run.verb))
        case ExportRequest():
            from tokcore_beam.jobs.export import ExportJob

            return perform(ExportJob(request), call, progress(ExportJob.verb))
    from tokcore_beam.jobs.tools import TrainJob, VocabJob

    job = VocabJob(request) if isinstance(request, VocabRequest) else TrainJob(request)
    return perform(job, call, progress("Counting"))


def carry_out_preview(call: Call) -> "Preview | RecipePreview":
    # One thread, since the CPU time that idle threads spend waiting would count as work.
    threads = EngineThreads(1, 1) if process.is_ours() else None
    if isinstance(call.options, BuildRequest):
        from tokcore_beam.recipes.outlook import preview_recipe

        return preview_recipe(call, threads)
    from tokcore.tools.preview import preview

    return preview(call.options, call.running.local_workers, threads)
