"""`tokcore run`, and its summary of what it wrote or would write."""

from typing import TYPE_CHECKING

from tokcore.core.counts import EngineUse
from tokcore.core.errors import plural, size
from tokcore.run.options import RunRequest
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import (
    Row,
    contents,
    duration,
    ledger_rows,
    perform,
    print_json,
    print_rows,
    print_warnings,
    short,
    summary_length_rows,
    tokenizer_row,
)
from tokcore_beam.cli.versions import version_rows
from tokcore_beam.jobs.call import Call, RunResult

if TYPE_CHECKING:
    from tokcore_beam.jobs.run import RunJob

_MOST_UNITS_SHOWN = 20
_LEAST_SHARE_SHOWN = 0.01


def main(call: Call) -> None:
    from tokcore_beam.jobs.run import RunJob

    job = RunJob(call.options)
    result = perform(job, call, "Tokenizing" if job.request.tokenizes else "Cleaning")
    print_warnings(result.warnings)
    if call.display.json:
        print_json(result)
    elif not call.display.quiet or job.dry_run:
        _print_summary(job, result)


def _print_summary(job: "RunJob", result: RunResult) -> None:
    found, manifest, output = job.survey, job.manifest, short(job.folder.root)
    files, skipped, datasets = job.inputs
    passed_over = f"; skipped {plural(len(skipped), 'hidden or marker file')}" if skipped else ""
    read = "".join(f"; version {each.version.number} of {short(each.version.folder.root)}" for each in datasets)
    source = ("input", f"{plural(len(files), 'file')}, {size(sum(file.size for file in files))}{passed_over}{read}")
    todo, seconds = result.bytes_processed, result.seconds
    if manifest:
        title = f"Wrote {output}" if found.pending or found.removed else f"{output} is up to date"
        units = ("units", f"{len(found.pending):,} processed, {found.reused:,} reused, {found.removed:,} removed")
        pace = ("time", duration(seconds) + (f", {size(todo / seconds)}/s" if todo >= 1e6 else ""))
        rows = _engine_rows(result.engines) + ledger_rows(job.folder, manifest)
        for use in manifest.excluded or ():
            matched = f"{use.matched:,} of {plural(use.listed, 'listed id')}"
            rows.append(("excluded", f"{matched} matched a record's {use.field}"))
        rows += [("redone", f"since the step {each}") for each in found.changed_reads]
        if hashed := found.hashed:
            amount = f"{plural(len(hashed), 'file')} ({size(sum(file.size for file in hashed))})"
            rows.append(("compared", f"{amount} by content, for having moved or been touched"))
        if found.pending:
            rows += summary_length_rows(job.folder, manifest)
        print_rows(
            f"{title}: {contents(manifest)}",
            [tokenizer_row(manifest), *rows, source, units, *version_rows(result), pace],
        )
        return
    doing = f"{len(found.pending):,} to process ({size(todo)})"
    units = ("units", f"{doing}, {found.reused:,} to reuse, {found.removed:,} to remove")
    if result.job:
        print_rows(f"Submitted {result.job}. It will publish {output} by itself.", [source, units])
    else:
        print_rows(f"Plan for {output}. Nothing was written.", [source, units, *_pending_rows(job)])


def _engine_rows(uses: list[EngineUse]) -> list[Row]:
    total = sum(use.bytes for use in uses)
    shown = [use for use in uses if use.bytes >= total * _LEAST_SHARE_SHOWN]
    rows: list[Row] = []
    for use in shown:
        share = f", for {use.bytes / total:.0%} of the text" if len(shown) > 1 else ""
        rows.append(("engine", use.name + share + (f"; a slow one, since {use.why_slow}" if use.why_slow else "")))
    return rows


def _pending_rows(job: "RunJob") -> list[Row]:
    pending = job.survey.pending
    rows: list[Row] = []
    for unit in pending[:_MOST_UNITS_SHOWN]:
        others = f" and {plural(len(unit.files) - 1, 'more small file')}" if len(unit.files) > 1 else ""
        part = f", bytes {unit.start:,} to {unit.end:,}" if unit.end else ""
        rows.append(("process", f"{short(unit.files[0].path)}{others}{part}"))
    if more := len(pending) - len(rows):
        rows.append(("", f"and {more:,} more"))
    return rows


COMMAND = Command(RunRequest, main)
