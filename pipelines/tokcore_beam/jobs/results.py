"""What `run` and `export` return. `--json` prints the same, with each field as a key."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokcore.core.counts import Counts, EngineUse

Status = Literal["committed", "submitted", "planned"]


@dataclass(frozen=True)
class Units:
    processed: int
    reused: int
    removed: int  # Published units that held a file, or a part of one, that is input no more.


@dataclass(frozen=True)
class RunResult:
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


@dataclass(frozen=True)
class ExportResult:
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
