"""What a recipe would make, judged before any work from a sample of each source.

Each sample is kept as a small dataset. It stands in for its source when later sources are sampled, and when the export
is checked.
"""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from tokcore import storage
from tokcore.core.errors import TokcoreError, plural
from tokcore.core.runtime import EngineThreads, usable_cores
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.manifest import MANIFEST, find_manifest, read_manifest
from tokcore.dataset.pages import size_of
from tokcore.encoders.options import NO_TOKENIZER
from tokcore.export.options import ExportOptions, ExportRequest
from tokcore.export.outline import export_differences, outline, prepare
from tokcore.export.selectors.mixing import largest_mix, shares_of, unit_of
from tokcore.export.shape import settled, shape_of
from tokcore.export.sources import open_sources
from tokcore.run.blueprint import refuse_replacing
from tokcore.run.splits import TRAIN
from tokcore.shards.folder import Folder
from tokcore.tools.estimates import Preview
from tokcore.tools.options import PreviewRequest
from tokcore.tools.preview import Rehearsal, preview
from tokcore_beam.jobs.call import Call
from tokcore_beam.jobs.export import require_appendable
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
        rows += [("note", "this is before the export drops any documents")] if self.before_drops else []
        return Paragraph(f"A mix of {plural(self.size, self.unit)} {'can' if self.enough else 'cannot'} be met", rows)


@dataclass(frozen=True)
class RecipePreview(Summarised):
    sources: dict[str, Preview | None]  # None if no record of the sample reaches it.
    mix: MixOutlook | None  # None unless the export weighs the sources.

    def paragraphs(self) -> Iterator[Paragraph]:
        for name, found in self.sources.items():
            paragraphs = found.paragraphs() if found else [Paragraph("No record of the sample reaches it.")]
            yield from (each._replace(title=f"{name}: {each.title}") for each in paragraphs)
        yield from [self.mix.paragraph()] if self.mix else ()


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
        others = {each.folder: f"{scratch}/{name}" for name, each in recipe.sources.items() if name not in current}

        def has_records(part: RecipeJob) -> bool:
            return all(name in current or f"{scratch}/{name}" in scales for name in part.reads)

        for source in (each for each in recipe.sources.values() if each.folder in others):
            inputs = [others.get(each, each) for each in source.call_for(PreviewRequest).options.input]
            call = source.call_for(PreviewRequest, input=inputs, **sampling)
            rehearsal, workers = Rehearsal(others[source.folder], scales, runs_steps), call.running.workers
            with explained(source.place), _naming(recipe.output, scratch):
                is_reached = has_records(source)
                previews[source.name] = (
                    preview(call.options, workers or usable_cores(), threads, rehearsal) if is_reached else None
                )
        if (export := recipe.export) and has_records(export):
            request = export.call_for(
                ExportRequest, datasets=[others.get(each, each) for each in export.values["datasets"]]
            ).options
            with explained(export.place), _naming(recipe.output, scratch):
                _require_exportable(request, replaces or request.overwrite)
    return previews


@contextlib.contextmanager
def _naming(output: str, scratch: str) -> Iterator[None]:
    """An error names the sources' datasets, and not their stand-ins."""
    try:
        yield
    except TokcoreError as error:
        error.args = (str(error).replace(scratch, output),)
        raise


def _require_exportable(request: ExportRequest, replaces: bool) -> None:
    folder = Folder(storage.absolute(request.output))
    sources = open_sources(request.datasets, folder)
    options = settled(request.exporting, sources)
    require_appendable(request, options)
    shape = shape_of(sources, options)
    # Samples say nothing of whether the mix can be met.
    notes = prepare(
        sources,
        msgspec.structs.replace(
            options,
            weights=options.weights if options.weights_by else (),
            tokens=None,
            budget=None,
            max_epochs=None,
            weights_unit=None,
        ),
        shape,
    )
    if not (replaces or request.append) and (published := find_manifest(folder)):
        refuse_replacing(
            folder, export_differences(folder, published, outline(sources, options, shape, notes), sources[0])
        )


def mix_outlook(recipe: Recipe, previews: Mapping[str, Preview | None]) -> MixOutlook | None:
    """A source that has no preview is taken as it is published."""
    if not recipe.export:
        return None
    options: ExportOptions = recipe.export.call_for(ExportRequest).options.exporting
    parts = [recipe.sources[name] for name in recipe.export.reads]
    unit = unit_of(options, parts[0].values.get("tokenizer") != NO_TOKENIZER)
    found = [
        _estimated(previews[each.name], unit) if each.name in previews else _published(each, unit) for each in parts
    ]
    available = [amount for amount, _ in found]
    if not options.mixes or options.weights_by or not (options.weights or any(available)):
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
    in_all = {"record": counts.written, "trained token": counts.trained or 0}.get(unit, counts.tokens)
    return in_all * records // counts.written, not found.sample.is_whole or records < counts.written


def _published(part: RecipeJob, unit: str) -> tuple[int, bool]:
    shards = read_manifest(Folder(part.folder)).splits[TRAIN]
    if unit == "trained token":
        return sum(each.trained or 0 for each in shards), False
    return size_of(shards).records if unit == "record" else size_of(shards).tokens, False


def is_published(part: RecipeJob) -> bool:
    return bool(storage.stat(Folder(part.folder).at(MANIFEST)))
