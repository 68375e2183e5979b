"""The options of `tokcore verify`."""

from typing import Annotated

from tokcore.core.options import Name, Options, Positive, option
from tokcore.steps.options import StepOptions


class VerifyRequest(Options, frozen=True, kw_only=True):
    """Verifying"""

    dataset: Annotated[Name | None, option("the dataset's folder or URL, or the job file that made it", "DIR")] = None
    sample: Annotated[Positive | None, option("also tokenize N random records again from their sources", "N")] = None
    job: Annotated[Name | None, option("the job file whose steps --sample is to run", "JOB.toml")] = None
    no_steps: Annotated[bool, option("leave out the job file's steps; without this, --step adds to them")] = False
    stepping: StepOptions
