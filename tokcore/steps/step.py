"""What a step provides, and what the manifest records of it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal

import msgspec

from tokcore.core.blocks import Block
from tokcore.core.options import Group, Options, describe_change, flatten, options_of, that_are_set
from tokcore.sources.reading import lines_before
from tokcore.steps.files import StepFile

Apply = Callable[[Block], Block]


class StepRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that decides what a step does. It is part of the dataset's definition."""

    use: str
    options: dict[str, Any] = {}
    fields: tuple[str, ...] = ()
    code: str = ""  # The SHA-256 of a user's code, or a built-in step's version.
    files: dict[str, str] = {}  # Each one's SHA-256, by the option that names it.


class Step(abc.ABC):
    """A step pickles small, since it travels to every worker. `set_up` loads what is large."""

    use: str  # What messages and the manifest call it.
    name: str  # What its drops are counted under, unless it gives a reason.
    fields: Sequence[str] = ()  # The input fields that it needs beside the text.
    rare_fields: Sequence[str] = ()  # More that it looks at, and that no record need have.
    files: Mapping[str, StepFile] = {}  # By option. Their content counts in the definition, and they travel.
    extras: Sequence[str] = ()  # Those of tokcore's that it needs. A cluster's workers get them too.
    holds_gil = False  # If so, a local run prefers processes to threads.
    # Whether what it rewrites is rewritten in a record's other strings too. With None, `reach.py` finds that out.
    reach: Literal["text", "all"] | None = "text"

    @abc.abstractmethod
    def set_up(self, files: Mapping[str, str]) -> Apply:
        """Called once in each process, with a local path for each file. Several threads call the result at once."""

    def settings(self) -> dict[str, Any]:
        """Its options, but for the files, as JSON would hold them."""
        return {}

    def fingerprint(self) -> str:
        """It must change whenever the same options could give another result."""
        return ""

    @property
    def record(self) -> StepRecord:
        files = {name: file.sha256 for name, file in self.files.items()}
        return StepRecord(self.use, self.settings(), tuple(self.fields), self.fingerprint(), files)


class BuiltInStep(Step, Generic[Group]):
    """A step of tokcore's own. An option with `path="always"` names one of its files."""

    options_type: ClassVar[type[Options]]
    version = ""  # Give it a new one whenever the same options could give another result.
    hides: ClassVar[Literal["nothing", "text", "records"]] = "nothing"  # What no log or report may then show.

    def __init__(self, options: Group, folder: str = "") -> None:
        self.options = options
        paths = {each.name: getattr(options, each.name) for each in options_of(self.options_type) if each.path}
        self.files = {name: StepFile.at(path, folder) for name, path in paths.items() if path}

    @property
    def use(self) -> str:  # type: ignore[override]
        return self.name

    def settings(self) -> dict[str, Any]:
        values = flatten(self.options)
        # An option that is on by default must be recorded when it is off.
        recorded = {*that_are_set(values), *(each.name for each in options_of(self.options_type) if each.default)}
        return {name: value for name, value in values.items() if name in recorded and name not in self.files}

    def fingerprint(self) -> str:
        return self.version

    def drop(self, block: Block, faults: Mapping[str, Any]) -> Block:
        """Drops each record under the first rule that it breaks, with the reason STEP:RULE."""
        return block.drop({f"{self.name}:{rule}": fault for rule, fault in faults.items()})


def place_of(block: Block, row: int) -> str:
    """A record's file and line. It may read the file, so it is for error messages only."""
    path, line = block.origin(row)
    return f"{path}, line {line + (lines_before(block.unit) if block.unit else 0)}"


def step_differences(old: Sequence[StepRecord], new: Sequence[StepRecord]) -> list[str]:
    before, now = (", ".join(each.use for each in records) or "none" for records in (old, new))
    if before != now:
        return [f"the steps were {before}, now {now}"]
    found = []
    for was, step in zip(old, new, strict=True):
        for name in dict.fromkeys([*step.options, *was.options]):
            found += describe_change(
                f"the option {name} of the step {step.use}", was.options.get(name), step.options.get(name)
            )
        found += describe_change(
            f"fields= of the step {step.use}", ",".join(was.fields) or None, ",".join(step.fields) or None
        )
        changed = ["code"] * (was.code != step.code)
        changed += [f"file {name}" for name in was.files | step.files if was.files.get(name) != step.files.get(name)]
        found += [f"the {part} of the step {step.use} has changed" for part in changed]
    return found
