"""One call of a command: what it asks for, from a job file and flags or keywords, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from tokcore.core.counts import Counts, EngineUse, Verdicts
from tokcore.core.errors import UsageError, suggestion
from tokcore.core.options import Options, flag, option, options_of, overlaid, pick, read_job_file
from tokcore_beam.runners.base import RunnerOptions
from tokcore_beam.runners.beam_private import COMMON, beam_flags

if TYPE_CHECKING:
    from tokcore.tools.vocab import Summary

Status = Literal["committed", "submitted", "planned"]


class Display(Options, frozen=True, kw_only=True):
    """Printing"""

    json: Annotated[bool, option("print the result as one JSON object")] = False
    quiet: Annotated[bool, option("print no progress and no summary")] = False
    debug: Annotated[bool, option("show tracebacks and Beam's log")] = False


class Call(NamedTuple):
    options: Any
    display: Display
    running: RunnerOptions
    beam_arguments: list[str]


def make_call(
    request: type[Options], job_file: str | None, given: Mapping[str, Any], beam_given: Mapping[str, Sequence[str]]
) -> Call:
    """`given` is by option name, and may hold Beam's too. `beam_given` has flags for Beam as they were typed."""
    own = {each.name: each.flag for group in (request, RunnerOptions, Display) for each in options_of(group)}
    from_file = _flat(read_job_file(job_file, request), f"{job_file}: ") if job_file else {}
    values = overlaid(request, from_file, _flat(given, ""))
    for_beam = {name: values.pop(name) for name in list(values) if name not in own}
    if unknown := _unknown_to_beam([*for_beam, *beam_given]):
        name = unknown[0]
        if name in for_beam:
            where = f"{job_file}: unknown key" if name in from_file else "Unknown option"
            raise UsageError(f"{where} {name}.{_hint(name, own, beam_flags())}")
        raise UsageError(
            f"Unknown option {flag(name)}.{_hint(flag(name), own.values(), [f'--{n}' for n in beam_flags()])}"
        )
    arguments = [each for name in for_beam if name not in beam_given for each in _as_flags(name, for_beam[name])]
    arguments += [each for typed in beam_given.values() for each in typed]
    return Call(pick(request, values), pick(Display, values), pick(RunnerOptions, values), arguments)


def _flat(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    table = values.get("beam") or {}
    if not isinstance(table, Mapping):
        raise UsageError(f"{where}beam must be a table of Beam's options, such as the keys under a line [beam].")
    others = {name: value for name, value in values.items() if name != "beam"}
    return {name.replace("-", "_"): value for name, value in table.items()} | others


def _unknown_to_beam(names: list[str]) -> list[str]:
    known = COMMON if COMMON.issuperset(names) else beam_flags()
    return [name for name in names if name not in known]


def _hint(name: str, own: Collection[str], beams: Collection[str]) -> str:
    return suggestion(name, own, 0.75) or suggestion(name, beams, 0.8) or suggestion(name, own) or " See --help."


def _as_flags(key: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [argument for item in value for argument in _as_flags(key, item)]
    if isinstance(value, bool):
        return [f"--{key}"] if value else []
    return [f"--{key}={value}"]


@dataclass(frozen=True)
class Units:
    processed: int
    reused: int
    removed: int  # Published units that held a file, or a part of one, that is input no more.


@dataclass(frozen=True)
class RunResult:
    """What `run` returns. `--json` prints the same, with each field as a key."""

    status: Status
    output: str
    counts: Counts | None  # Of the whole dataset. This and `shards` are None unless the status is "committed".
    units: Units
    files: int
    skipped_files: int
    bytes_processed: int
    shards: int | None
    rejected_log: str | None
    job: str | None  # What a cluster calls the job that it still has.
    seconds: float
    warnings: list[str]
    engines: list[EngineUse] = field(default_factory=list)  # Of a local run whose tokenizer has more than one.
    version: int | None = None  # The one that is published now.
    kept_versions: int = 0  # How many older ones are kept, and the disk that they take.
    kept_bytes: int = 0
    holding_excluded: list[int] = field(default_factory=list)  # Those of them that hold records since excluded.
    verdicts: Verdicts | None = None  # Of pairs, or of labelled completions.


@dataclass(frozen=True)
class VocabularyResult:
    """What `train_tokenizer` returns. `--json` prints the same, with the summary's keys in place of `summary`."""

    status: str  # "written" or "submitted".
    output: str
    files: int
    job: str | None
    seconds: float
    summary: "Summary | None"  # None while a cluster still has the job.


@dataclass(frozen=True)
class ExportResult:
    """What `export` returns. `--json` prints the same, with each field as a key."""

    status: Status
    output: str
    up_to_date: bool
    reused_stages: list[str]  # Those that an interrupted export had finished.
    counts: Counts | None  # This and the next four are None unless the status is "committed".
    rows: int | None
    left_out: list[str] | None  # The kept fields that were not carried over.
    sources: list[dict[str, Any]] | None  # What was taken from each, as in the manifest.
    shards: int | None
    job: str | None
    seconds: float
    warnings: list[str]
    appended: int | None = None  # How many documents were added to a published export, once that is committed.
    scratch_bytes: int = 0  # The most scratch space that the work can take.
    version: int | None = None  # The one that is published now.
    kept_versions: int = 0  # How many older ones are kept, and the disk that they take.
    kept_bytes: int = 0
    holding_excluded: list[int] = field(default_factory=list)  # Those of them that hold records since excluded.
