"""The whole check, as one call."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokcore import storage
from tokcore.core.counts import Counts
from tokcore.core.errors import UsageError, as_tokcore_errors
from tokcore.core.options import build, overlaid, pick, read_job_file
from tokcore.dataset.manifest import Manifest, read_manifest
from tokcore.run.options import RunRequest
from tokcore.run.recipe import steps_in
from tokcore.shards.folder import Folder
from tokcore.steps.options import StepCall, StepOptions
from tokcore.tools.verify.files import find_faults
from tokcore.tools.verify.options import VerifyRequest
from tokcore.tools.verify.sample import sample_faults, steps_to_repeat
from tokcore.tools.verify.stale import find_stale


@dataclass(frozen=True)
class VerifyResult:
    """It is true if the dataset is whole, so `assert tokcore.verify("out")` works."""

    status: Literal["verified", "failed"]
    faults: list[str]  # Each starts with the path of the file that has it.
    sampled: int  # How many records were made again.
    counts: Counts
    warnings: list[str]

    def __bool__(self) -> bool:
        return not self.faults


class Verified(NamedTuple):
    result: VerifyResult
    folder: Folder
    manifest: Manifest


def verify(dataset: str | os.PathLike[str] | None = None, **options: Any) -> VerifyResult:
    """Checks a dataset, or the output of a job file. `options` are those of `tokcore verify`: sample, job and steps.

    Faults are in the result. A dataset that cannot be opened, or a wrong call, raises a TokcoreError.

    >>> verify("out", sample=100).status
    'verified'
    """
    with as_tokcore_errors():
        return carry_out(build(VerifyRequest, {"dataset": dataset, **options})).result


def carry_out(request: VerifyRequest) -> Verified:
    dataset, given = _dataset_and_steps(request)
    folder = Folder(storage.absolute(dataset))
    manifest = read_manifest(folder)
    faults, sampled, warnings = list(find_faults(folder, manifest)), 0, list[str]()
    if request.sample and not faults:
        faults, sampled, warnings = _sample(folder, manifest, given, min(request.sample, manifest.counts.written))
    stale_faults, stale_warnings = find_stale(folder, manifest)
    faults, warnings = faults + stale_faults, warnings + stale_warnings
    result = VerifyResult("failed" if faults else "verified", faults, sampled, manifest.counts, warnings)
    return Verified(result, folder, manifest)


def _sample(
    folder: Folder, manifest: Manifest, given: Sequence[StepCall] | None, count: int
) -> tuple[list[str], int, list[str]]:
    """The faults, how many records were compared, and why none were."""
    steps = steps_to_repeat(manifest, given) if manifest.made_by == "run" else []
    edited = manifest.options.get("edited") if manifest.made_by == "pipeline" and manifest.inputs else False
    if steps is None:
        names = ", ".join(each.use for each in steps_in(manifest.options))
        why = (
            f"the dataset was made with the steps {names}, and tokcore never runs code because a manifest names it. "
            "Give the job file with --job, or the steps with --step."
        )
    elif edited:
        why = "a transform of the pipeline's own changed the records, and tokcore cannot repeat that."
    elif (faults := list(sample_faults(folder, manifest, steps, count))) and edited is None:
        why = f"the manifest does not say whether its pipeline changed the records, and one differs ({faults[0]})."
    else:
        return faults, count, []
    return [], 0, [f"Skipped the sample: {why}"]


def _dataset_and_steps(request: VerifyRequest) -> tuple[str, Sequence[StepCall] | None]:
    dataset, job = request.dataset, request.job
    if dataset and dataset.endswith(".toml") and not os.path.isdir(dataset):
        dataset, job = None, dataset
    values = read_job_file(job, RunRequest) if job else {}
    dataset = dataset or values.get("output")
    if not isinstance(dataset, str):
        raise UsageError("Give the dataset's folder or URL, or a job file that has an output.")
    given = {"steps": request.stepping.steps, "no_steps": request.no_steps}
    steps = pick(StepOptions, overlaid(StepOptions, values, given)).steps
    return dataset, steps if job or steps else None
