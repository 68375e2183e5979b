"""What a build gives: for each source what it holds, what has changed tonight, and its share of the mix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tokcore.core.counts import Counts
from tokcore.core.errors import DatasetError, duration, plural, short, size
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.versions import open_version
from tokcore.export.advice import advice_for
from tokcore.export.selectors.selector import epochs_of
from tokcore.tools.diff import diff_versions
from tokcore.tools.ledger import contents, ledger_rows
from tokcore_beam.jobs.results import DatasetResult, ExportResult, RunResult, Status, Units, erasure_rows
from tokcore_beam.recipes.outlook import MixOutlook
from tokcore_beam.recipes.recipe import EXPORT, Recipe


@dataclass(frozen=True)
class Difference:
    """Since the version that there was when the build began."""

    since: int | None  # None if there was no dataset.
    files: dict[str, int]  # How many were added, changed and removed.
    counts: dict[str, int]  # How far each has grown, by names such as "written" and "dropped.too_few_words".

    def of(self, name: str) -> str:
        return f"{self.counts[name]:+,}" if self.since and name in self.counts else ""


@dataclass(frozen=True)
class SourceResult:
    output: str
    units: Units | None  # In a dry run, None for a source that must wait for another.
    bytes_processed: int | None
    version: int | None = None  # In a dry run, this and the rest are None.
    counts: Counts | None = None
    rejected_log: str | None = None
    change: Difference | None = None  # Also None if nothing has changed.
    asked_share: float | None = None  # Of train, if the export has weights for the sources.
    share: float | None = None  # This and the rest are None if it is not exported.
    epochs: float | None = None
    dropped_by_export: dict[str, int] | None = None  # Without the documents that the mix did not need.


@dataclass(frozen=True)
class BuildResult(Summarised):
    """What `build` returns. `--json` prints the same, with each field as a key."""

    status: Status
    output: str
    up_to_date: bool
    sources: dict[str, SourceResult]
    export: ExportResult | None  # None if the recipe has none, and in a dry run unless the sources are up to date.
    seconds: float
    export_change: Difference | None = None
    mix: MixOutlook | None = None  # In a dry run.
    warnings: list[str] = field(default_factory=list)


def built(
    recipe: Recipe,
    runs: Mapping[str, RunResult],
    export: ExportResult | None,
    before: Mapping[str, int | None],
    seconds: float,
) -> BuildResult:
    """`before` has the version that each source, and the export, had when the build began."""
    shares = _shares(open_version(export.output, export.version).manifest.export or {}) if export else {}
    sources = {}
    for name, run in runs.items():
        about = run.version, run.counts, run.rejected_log, _change(run, before[name])
        sources[name] = SourceResult(run.output, run.units, run.bytes_processed, *about, **shares.get(run.output, {}))
    change = _change(export, before[EXPORT]) if export else None
    up_to_date = not (change or any(each.change for each in sources.values()))
    warnings = [*(warning for each in runs.values() for warning in each.warnings), *(export.warnings if export else ())]
    result = BuildResult("committed", recipe.output, up_to_date, sources, export, seconds, change, warnings=warnings)
    return result.summarised_by(partial(_built_paragraphs, result, runs))


def _change(result: DatasetResult, before: int | None) -> Difference | None:
    if result.version == before:
        return None
    try:
        diff = diff_versions(result.output, before, result.version)
    except DatasetError:  # A gc has cleared that version meanwhile.
        return Difference(before, {}, {})
    files = {kind: len(names) for kind, names in vars(diff.inputs).items()}
    return Difference(before, files, {name: each.after - each.before for name, each in diff.counts.items()})


def _shares(export: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The last fields of each exported source's result, by its folder."""
    weighs_sources, shares = export["options"]["weights"] and not export["options"]["weights_by"], {}
    for number, source in enumerate(export["sources"]):
        taken = export["mix"]["parts"][number] if weighs_sources else source
        shares[source["path"]] = {
            "asked_share": export["wanted_shares"][number] if weighs_sources else None,
            "share": taken["share"],
            "epochs": taken["epochs"],
            "dropped_by_export": source["dropped"],
        }
    return shares


def _built_paragraphs(result: BuildResult, runs: Mapping[str, RunResult]) -> Iterator[Paragraph]:
    output = short(result.output)
    yield Paragraph(f"{output} is up to date" if result.up_to_date else f"Built {output} in {duration(result.seconds)}")
    for name, each in result.sources.items():
        rows = [*_count_rows(each), *_share_rows(each), *erasure_rows(runs[name])]
        yield Paragraph(f"{name}, version {each.version}: {_what_changed(each.change)}", rows)
    if result.export:
        yield from _export_paragraphs(result.export, result.export_change)


def _export_paragraphs(export: ExportResult, change: Difference | None) -> Iterator[Paragraph]:
    folder, manifest, _ = open_version(export.output, export.version)
    news, rows = "new" if change else "no change", list[Row]()
    if change and change.since:
        news = "made again" if export.appended is None else "appended to"
        rows.append(("change", f"{change.of('written') or 0} records, {change.of('tokens') or 0} {manifest.unit}s"))
    rows += [*ledger_rows(folder, manifest, with_sources=False), *erasure_rows(export)]
    yield Paragraph(f"{EXPORT}, version {export.version}: {news}; {contents(manifest)}", rows)
    if change and not change.since:
        yield advice_for(folder, manifest)


def _what_changed(change: Difference | None) -> str:
    if change is None:
        return "no change"
    files = ", ".join(f"{plural(count, 'file')} {kind}" for kind, count in change.files.items() if count)
    return files or "made again from the same files"


def _count_rows(source: SourceResult) -> Iterator[Row]:
    counts, change = source.counts or Counts(), source.change or Difference(None, {}, {})
    yield "read", f"{counts.read:,}", change.of("read"), ""
    for kind, reasons in (("dropped", counts.dropped), ("rejected", counts.rejected)):
        gone = {name.partition(".")[2]: 0 for name in change.counts if name.startswith(f"{kind}.")}
        log = f"; listed in {short(source.rejected_log)}" if kind == "rejected" and source.rejected_log else ""
        for number, (reason, count) in enumerate(sorted((gone | reasons).items(), key=lambda each: -each[1])):
            yield "" if number else kind, f"{count:,}", change.of(f"{kind}.{reason}"), reason + ("" if number else log)
    yield "written", f"{counts.written:,}", change.of("written"), ""


def _share_rows(source: SourceResult) -> Iterator[Row]:
    if source.share is not None:
        asked = "" if source.asked_share is None else f", where {source.asked_share:.1%} was asked for"
        yield "share", f"{source.share:.1%} of train{asked}; that is {epochs_of(vars(source))}"
    if lost := Counts(dropped=source.dropped_by_export or {}).losses():
        yield "in export", lost


def planned(
    recipe: Recipe, plans: Mapping[str, RunResult], export: ExportResult | None, mix: MixOutlook | None, seconds: float
) -> BuildResult:
    sources = {name: SourceResult(each.folder, None, None) for name, each in recipe.sources.items()}
    sources |= {name: SourceResult(each.output, each.units, each.bytes_processed) for name, each in plans.items()}
    has_work = any(not each.units or each.units.have_changed for each in sources.values())
    up_to_date = not has_work and (not recipe.export or bool(export and export.up_to_date))
    result = BuildResult("planned", recipe.output, up_to_date, sources, export, seconds, mix=mix)
    return result.summarised_by(partial(_planned_paragraphs, result, recipe))


def _planned_paragraphs(result: BuildResult, recipe: Recipe) -> Iterator[Paragraph]:
    rows: list[Row] = []
    for name, each in result.sources.items():
        if each.units is None:
            rows.append((name, f"would read what is new in {', '.join(recipe.sources[name].reads)}"))
        elif each.units.have_changed:
            removed = ", and leave out the files that are gone" if each.units.removed else ""
            rows.append((name, f"would process {size(each.bytes_processed or 0)} of input{removed}"))
        else:
            rows.append((name, "is up to date"))
    if result.export and result.export.up_to_date:
        rows.append((EXPORT, "is up to date"))
    elif recipe.export:
        rows.append((EXPORT, "would be refused" if result.mix and not result.mix.enough else "would be made"))
    yield Paragraph(f"Plan for {short(result.output)}. Nothing was written.", rows)
    if result.mix:
        yield result.mix.paragraph()
