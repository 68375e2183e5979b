"""What the jobs return, and the rows that the summaries of a run and an export share."""

import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tokcore.core.counts import Counts, EngineUse, Verdicts
from tokcore.core.errors import plural, short, size
from tokcore.core.summary import Row, Summarised

if TYPE_CHECKING:
    from tokcore.tools.vocab import Summary

Status = Literal["committed", "submitted", "planned"]


@dataclass(frozen=True, kw_only=True)
class DatasetResult(Summarised):
    """`--json` prints a result with each field as a key."""

    status: Status
    output: str
    job: str | None  # What a cluster calls the job that it still has.
    seconds: float
    warnings: list[str]
    # The rest is of the whole published dataset, and is known only if the status is "committed".
    counts: Counts | None = None
    shards: int | None = None
    version: int | None = None
    kept_versions: int = 0  # How many older ones are kept, and the disk that they take.
    kept_bytes: int = 0
    holding_excluded: list[int] = field(default_factory=list)  # Those of them that hold records since excluded.


@dataclass(frozen=True)
class Units:
    processed: int
    reused: int
    removed: int  # Published units that held a file, or a part of one, that is input no more.

    @property
    def have_changed(self) -> bool:
        return bool(self.processed or self.removed)


@dataclass(frozen=True, kw_only=True)
class RunResult(DatasetResult):
    """What `run` returns."""

    units: Units
    files: int
    skipped_files: int
    bytes_processed: int
    rejected_log: str | None
    engines: list[EngineUse]  # Of a local run whose tokenizer has more than one.
    verdicts: Verdicts | None  # Of pairs, or of labelled completions.


@dataclass(frozen=True, kw_only=True)
class ExportResult(DatasetResult):
    """What `export` returns."""

    up_to_date: bool
    reused_stages: list[str]  # Those that an interrupted export had finished.
    scratch_bytes: int  # The most scratch space that the work can take.
    rows: int | None  # This and the rest are None unless the status is "committed".
    left_out: list[str] | None  # The kept fields that were not carried over.
    sources: list[dict[str, Any]] | None  # What was taken from each, as in the manifest.
    appended: int | None  # How many documents were added to a published export.


@dataclass(frozen=True)
class VocabularyResult(Summarised):
    """What `train_tokenizer` returns. `--json` prints the same, with the summary's keys in place of `summary`."""

    status: str  # "written" or "submitted".
    output: str
    files: int
    job: str | None
    seconds: float
    summary: "Summary | None"  # None while a cluster still has the job.


def submitted_title(result: DatasetResult) -> str:
    return f"Submitted {result.job}. It will publish {short(result.output)} by itself."


def version_rows(result: DatasetResult) -> list[Row]:
    kept = f"; keeping {plural(result.kept_versions, 'older version')} takes {size(result.kept_bytes)}"
    return [("version", f"{result.version}{kept if result.kept_versions else ''}"), *erasure_rows(result)]


def erasure_rows(result: DatasetResult) -> list[Row]:
    if not result.holding_excluded:
        return []
    *first, last = map(str, result.holding_excluded)
    which = f"versions {', '.join(first)} and {last}" if first else f"version {last}"
    cure = f"tokcore versions gc {shlex.quote(short(result.output))} --excluded"
    return [("to erase", f"excluded records remain in {which}; remove them with {cure}")]
