"""What a run and an export say of what they wrote, or would write."""

import shlex
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from tokcore.core.counts import EngineUse
from tokcore.core.errors import duration, plural, short, size
from tokcore.core.summary import Paragraph, Row
from tokcore.dataset.manifest import Manifest
from tokcore.encoders.kernels import TOO_LITTLE
from tokcore.tools.ledger import contents, ledger_rows, summary_length_rows, tokenizer_row
from tokcore_beam.jobs.call import ExportResult, RunResult

if TYPE_CHECKING:
    from tokcore_beam.jobs.export import ExportJob
    from tokcore_beam.jobs.run import RunJob

_MOST_UNITS_SHOWN = 20
_UNITS = " (parts of the input)"
_LEAST_SHARE_SHOWN = 0.01


def summarised(job: "RunJob | ExportJob", result: Any) -> Any:
    paragraphs: Any = _run_paragraphs if isinstance(result, RunResult) else _export_paragraphs
    return result.summarised_by(partial(paragraphs, job, result))


def _run_paragraphs(job: "RunJob", result: RunResult) -> Iterator[Paragraph]:
    found, manifest, output = job.survey, job.manifest, short(job.folder.root)
    files, skipped, datasets = job.inputs
    passed_over = f"; skipped {plural(len(skipped), 'hidden or marker file')}" if skipped else ""
    read = "".join(f"; version {each.version.number} of {short(each.version.folder.root)}" for each in datasets)
    source = ("input", f"{plural(len(files), 'file')}, {size(sum(file.size for file in files))}{passed_over}{read}")
    todo, seconds = result.bytes_processed, result.seconds
    if manifest:
        title = f"Wrote {output}" if found.pending or found.removed else f"{output} is up to date"
        units = (
            "units",
            f"{len(found.pending):,} processed, {found.reused:,} reused, {found.removed:,} removed{_UNITS}",
        )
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
        yield Paragraph(
            f"{title}: {contents(manifest)}",
            [tokenizer_row(manifest), *rows, source, units, *version_rows(result), pace],
        )
        return
    doing = f"{len(found.pending):,} to process ({size(todo)})"
    units = ("units", f"{doing}, {found.reused:,} to reuse, {found.removed:,} to remove{_UNITS}")
    if result.job:
        yield Paragraph(f"Submitted {result.job}. It will publish {output} by itself.", [source, units])
    else:
        yield Paragraph(f"Plan for {output}. Nothing was written.", [source, units, *_pending_rows(job)])


def _engine_rows(uses: list[EngineUse]) -> list[Row]:
    total = sum(use.bytes for use in uses)
    shown = [use for use in uses if use.bytes >= total * _LEAST_SHARE_SHOWN]
    if all(use.why_slow == TOO_LITTLE for use in shown):
        return []  # Nobody has waited for it.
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


def _export_paragraphs(job: "ExportJob", result: ExportResult) -> Iterator[Paragraph]:
    from tokcore.export.advice import advice_for

    folder, manifest, output = job.folder, job.manifest, short(job.folder.root)
    if manifest:
        title = f"{output} is up to date" if result.up_to_date else f"Wrote {output}"
        if job.appended_to and not result.up_to_date:
            title = f"Appended to {output}"
        lengths = [] if manifest.packed_to else summary_length_rows(folder, manifest)
        rows = [
            *([] if result.up_to_date else _appended_rows(job.appended_to, manifest)),
            *ledger_rows(folder, manifest),
            *_fitting_rows(job, manifest),
            *lengths,
            *version_rows(result),
            ("time", duration(result.seconds)),
        ]
        if result.reused_stages:
            rows.append(("resumed", f"after {plural(len(result.reused_stages), 'stage')} of an earlier attempt"))
        yield Paragraph(f"{title}: {contents(manifest)}", rows)
        yield advice_for(folder, manifest)
        return
    rows = [("source", f"{short(each.folder.root)}: {contents(each.manifest)}") for each in job.sources]
    if result.job:
        yield Paragraph(f"Submitted {result.job}. It will publish {output} by itself.", rows)
    else:
        verdict = "is up to date" if result.up_to_date else f"would be made from {plural(len(rows), 'dataset')}"
        if job.appended_to:
            verdict = "would get the new documents of its sources"
        if job.need:
            rows.append(("disk", str(job.need)))
        yield Paragraph(f"{output} {verdict}. Nothing was written.", rows)


def _appended_rows(before: Manifest | None, now: Manifest) -> list[Row]:
    """The rows after it are of the whole export."""
    if before is None:
        return []
    read, written = now.counts.read - before.counts.read, now.counts.written - before.counts.written
    shards = plural(len(now.shards) - len(before.shards), "new shard")
    return [("appended", f"{written:,} of {plural(read, 'new document')}, in {shards}")]


def _fitting_rows(job: "ExportJob", manifest: Manifest) -> list[Row]:
    rows: list[Row] = []
    if added := [each.eos for each in job.shape.fittings if each.eos is not None]:
        rows.append(("EOS", f"id {added[0]} was added to the documents that had no end marker"))
    return rows


def version_rows(result: RunResult | ExportResult) -> list[Row]:
    kept = f"; keeping {plural(result.kept_versions, 'older version')} takes {size(result.kept_bytes)}"
    rows: list[Row] = [("version", f"{result.version}{kept if result.kept_versions else ''}")]
    if numbers := result.holding_excluded:
        *first, last = map(str, numbers)
        which = f"versions {', '.join(first)} and {last}" if first else f"version {last}"
        cure = f"tokcore versions gc {shlex.quote(short(result.output))} --excluded"
        rows.append(("to erase", f"excluded records remain in {which}; remove them with {cure}"))
    return rows
