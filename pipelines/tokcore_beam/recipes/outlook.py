"""What a recipe would make, judged before any work from a sample of each source.

Each sample is kept as a small dataset. It stands in for its source when later sources are sampled, and when the export
is checked.
"""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tokcore.core.errors import TokcoreError, plural
from tokcore.core.runtime import EngineThreads
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.manifest import read_manifest
from tokcore.dataset.pages import size_of
from tokcore.export.options import ExportOptions, ExportRequest
from tokcore.export.selectors.mixing import largest_mix, shares_of, unit_of
from tokcore.run.splits import TRAIN
from tokcore.shards.folder import Folder
from tokcore.tools.estimates import Preview
from tokcore.tools.options import PreviewRequest
from tokcore.tools.preview import Rehearsal, preview
from tokcore_beam.jobs.call import Call
from tokcore_beam.jobs.export import ExportJob
from tokcore_beam.recipes.recipe import Recipe, RecipeJob, explained, read_recipe


@dataclass(frozen=True)
class Supply:
    """What a source has in train, and what the mix asks of it, in the mix's unit."""

    available: int
    is_estimate: bool
    asked_share: float
    needed: int
    enough: bool  # Within the epochs that the export allows.


@dataclass(frozen=True)
class MixOutlook:
    unit: str
    size: int  # That which was asked for, or else the largest that the weights allow.
    largest: int
    limited_by: str  # The source that has the least for its weight.
    enough: bool  # Of every source.
    before_drops: bool  # Whether the export's own drops will leave less.
    sources: dict[str, Supply]

    def paragraph(self) -> Paragraph:
        rows: list[Row] = []
        for name, each in self.sources.items():
            has = f"has {'about ' if each.is_estimate else ''}{plural(each.available, self.unit)} in train"
            use = f", which is {each.needed / each.available:.2f} epochs" if each.available else ""
            verdict = "enough" if each.enough else "not enough"
            rows.append((name, f"{verdict}: {has}, and its {each.asked_share:.1%} takes {each.needed:,}{use}"))
        cure = "" if self.enough else "; give a smaller budget, more max_epochs or other weights"
        rows.append(("limit", f"{self.limited_by} allows a mix of at most {plural(self.largest, self.unit)}{cure}"))
        if self.before_drops:
            rows.append(("note", "this is before the export drops any documents"))
        return Paragraph(f"A mix of {plural(self.size, self.unit)} {'can' if self.enough else 'cannot'} be met", rows)


@dataclass(frozen=True)
class RecipePreview(Summarised):
    sources: dict[str, Preview | None]  # None if no record of the sample reaches it.
    mix: MixOutlook | None  # None unless the export weighs the sources.

    def paragraphs(self) -> Iterator[Paragraph]:
        for name, found in self.sources.items():
            paragraphs = found.paragraphs() if found else [Paragraph("No record of the sample reaches it.")]
            yield from (each._replace(title=f"{name}: {each.title}") for each in paragraphs)
        if self.mix:
            yield self.mix.paragraph()


def preview_recipe(call: Call, threads: EngineThreads | None) -> RecipePreview:
    recipe = read_recipe(call)
    previews = rehearse(recipe, threads)
    return RecipePreview(previews, mix_outlook(recipe, previews))


def rehearse(
    recipe: Recipe,
    threads: EngineThreads | None = None,
    *,
    current: Collection[str] = (),
    runs_steps: bool = True,
    replaces: bool = True,
    **sampling: int,
) -> dict[str, Preview | None]:
    """Previews the sources but those whose datasets are `current`, and refuses an export that cannot be made of them.

    Unless it `replaces` the published export, it also refuses one with other options.
    """
    previews, scales = dict[str, Preview | None](), dict[str, float]()
    with tempfile.TemporaryDirectory(prefix="tokcore-") as scratch:
        sampled = [each for each in recipe.sources.values() if each.name not in current]
        stand_ins = {each.folder: f"{scratch}/{each.name}" for each in sampled}

        def has_records(job: RecipeJob) -> bool:
            return all(name in current or f"{scratch}/{name}" in scales for name in job.reads)

        try:
            for source in sampled:
                call, previews[source.name] = source.call_for(PreviewRequest), None
                if has_records(source):
                    inputs = tuple(stand_ins.get(each, each) for each in call.options.input)
                    request = replace(call.options, input=inputs, **sampling)
                    rehearsal = Rehearsal(stand_ins[source.folder], scales, runs_steps)
                    with explained(source.place):
                        previews[source.name] = preview(request, call.running.local_workers, threads, rehearsal)
            if (export := recipe.export) and has_records(export):
                request = export.call_for(ExportRequest).options
                with explained(export.place):
                    ExportJob(request).rehearse([stand_ins.get(each, each) for each in request.datasets], replaces)
        except TokcoreError as error:  # It should name the sources' datasets, and not their stand-ins.
            error.args = (str(error).replace(scratch, recipe.output),)
            raise
    return previews


def mix_outlook(recipe: Recipe, previews: Mapping[str, Preview | None]) -> MixOutlook | None:
    """A source that has no preview is taken as it is published."""
    if not recipe.export:
        return None
    options: ExportOptions = recipe.export.call_for(ExportRequest).options.exporting
    if not options.mixes or options.weights_by:
        return None
    parts = [recipe.sources[name] for name in recipe.export.reads]
    unit = unit_of(options, parts[0].has_tokens)
    found = [
        _estimated(previews[each.name], unit) if each.name in previews else _published(each, unit) for each in parts
    ]
    available = [amount for amount, _ in found]
    if not (options.weights or any(available)):
        return None
    largest, tightest = largest_mix(available, options)
    size, supplies = options.mix_size or largest, {}
    for part, (amount, is_estimate), share in zip(parts, found, shares_of(available, options), strict=True):
        enough = not share or (amount > 0 and size * share <= amount * options.epochs)
        supplies[part.name] = Supply(amount, is_estimate, float(share), int(size * share), enough)
    enough = all(each.enough for each in supplies.values())
    return MixOutlook(unit, size, largest, parts[tightest].name, enough, options.cleans, supplies)


def _estimated(found: Preview | None, unit: str) -> tuple[int, bool]:
    """The amount in train, and whether that is only an estimate."""
    if found is None or not found.counts.written:
        return 0, not (found and found.sample.is_whole)
    counts, records = found.counts, found.splits[TRAIN]
    in_all = _in_unit(unit, counts.written, counts.tokens, counts.trained)
    return in_all * records // counts.written, not found.sample.is_whole or records < counts.written


def _published(source: RecipeJob, unit: str) -> tuple[int, bool]:
    manifest = read_manifest(Folder(source.folder))
    shards, trained = manifest.splits[TRAIN], None
    if unit == "trained token" and manifest.counts.trained is not None:
        trained = sum(each.trained or 0 for each in shards)
    size = size_of(shards)
    return _in_unit(unit, size.records, size.tokens, trained), False


def _in_unit(unit: str, records: int, tokens: int, trained: int | None) -> int:
    """A source with no labels gets them from the export, for all its tokens."""
    if unit == "trained token" and trained is not None:
        return trained
    return records if unit == "record" else tokens
