"""Reads a recipe, and makes of it the call of a run for each source, and that of an export."""

import contextlib
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tokcore import storage
from tokcore.chat.options import TuningOptions
from tokcore.core.columns import LABEL
from tokcore.core.errors import TokcoreError, UsageError, short, suggestion
from tokcore.core.options import Options, job_values, overlaid, read_toml
from tokcore.dataset.versions import NAME
from tokcore.encoders.options import NO_TOKENIZER
from tokcore.export.options import ExportRequest
from tokcore.run.options import WITHOUT_A_TOKENIZER, RunRequest, TokenizeOptions
from tokcore.shards import TEXT_FORMATS, TOKEN_FORMATS
from tokcore.sources.options import ReadOptions
from tokcore.tools.options import BuildRequest
from tokcore_beam.jobs.call import (
    Call,
    Display,
    call_of,
    emptying_switches,
    names_in,
    require_known,
    with_beams,
    without,
)
from tokcore_beam.runners.base import RunnerOptions

EXPORT = "export"
_OF_RUNS, _OF_EXPORTS, _OF_ANY_JOB = names_in(RunRequest), names_in(ExportRequest), names_in(RunnerOptions, Display)
# Shared options that a source does without: the first if it writes text, and the second if it reads other sources.
_FOR_TOKENS = (names_in(TokenizeOptions, TuningOptions) - WITHOUT_A_TOKENIZER) | {"dtype"}
_FOR_FILES = names_in(ReadOptions) - {"keep_field", "max_record_bytes"}
_NOT_FOR_THE_EXPORT = (_OF_RUNS - {"overwrite", "max_shrink", "dry_run", "format"}) | emptying_switches(RunRequest)


class RecipeJob(NamedTuple):
    """A source, or the export."""

    name: str
    place: str  # In the file, for messages.
    values: dict[str, Any]  # Its own keys, with those that it shares.
    call: Call  # Of the whole recipe.
    reads: tuple[str, ...] = ()  # Sources.
    had_shared_steps: bool = False  # Whether its records have been through those, here or in a source that it reads.

    @property
    def folder(self) -> str:
        return self.values["output"]

    @property
    def has_tokens(self) -> bool:
        return self.values.get("tokenizer") != NO_TOKENIZER

    def call_for(self, request: type[Options]) -> Call:
        known = (names_in(request) | _OF_ANY_JOB) - {"output"}
        given = {name: value for name, value in self.call.given.items() if name in known}
        with explained(self.place):
            call = call_of(request, self.values, given, {})
        return call._replace(beam_arguments=[*call.beam_arguments, *self.call.beam_arguments])


class _Input(NamedTuple):
    path: Any  # As the file has it, which may be no string.
    source: str | None  # That of the recipe which it names.


class Recipe(NamedTuple):
    output: str
    sources: dict[str, RecipeJob]  # Each after those that it reads.
    export: RecipeJob | None

    @property
    def jobs(self) -> list[RecipeJob]:
        """In the order in which they run."""
        return [*self.sources.values(), *filter(None, [self.export])]


@contextlib.contextmanager
def explained(place: str) -> Iterator[None]:
    """Says where in the recipe an error comes from."""
    try:
        yield
    except TokcoreError as error:
        error.args = (f"{place}: {error}",)
        raise


def read_recipe(call: Call) -> Recipe:
    request: BuildRequest = call.options
    path, keys = request.recipe, read_toml(request.recipe)
    tables = keys.get("sources")
    if not (tables and isinstance(tables, dict) and all(isinstance(each, dict) for each in tables.values())):
        slip = next((f" It has {key}." for key in keys if key != "sources" and suggestion(key, ["sources"], 0.8)), "")
        raise UsageError(f"{path} has no table such as [sources.web].{slip} A single job's file is for tokcore run.")
    shared = _values(without(keys, ["sources", EXPORT]), path, path, RunRequest, ["sources", EXPORT])
    if not isinstance(shared.get("output", request.output), str) or shared.get("output") == "":
        raise UsageError(f'{path} needs the folder that its datasets go into, as in output = "out", above its tables.')
    if call.running.no_wait or shared.get("no_wait"):
        raise UsageError("A build must see each of its jobs to the end. Leave out --no-wait.")
    output, own = storage.absolute(request.output or shared["output"]), dict[str, dict[str, Any]]()
    for name, table in tables.items():
        if not NAME.fullmatch(name) or name.lower() in (EXPORT, *map(str.lower, own)):
            raise UsageError(
                f"{path}: a source cannot be called {name!r}. Give each its own name of letters or digits."
            )
        own[name] = _values(table, path, f"{path}, [sources.{name}]", RunRequest, ["weight"])
    weights = {name: values.pop("weight", None) for name, values in own.items()}
    inputs = {name: list(_inputs(shared | own[name], own, output)) for name in own}
    sources: dict[str, RecipeJob] = {}
    for name in _in_order(inputs, path):
        place = f"{path}, [sources.{name}]"
        reads = [sources[each.source] for each in inputs[name] if each.source]
        with explained(place):
            _require_apart([each.path for each in inputs[name] if not each.source], output)
            values = _with_shared(own[name], shared, reads, reads_files=len(reads) < len(inputs[name]))
        values |= {"output": f"{output}/{name}", "input": [each.path for each in inputs[name]] or None}
        had_steps = not own[name].get("no_steps") or any(each.had_shared_steps for each in reads)
        sources[name] = RecipeJob(name, place, values, call, tuple(each.name for each in reads), had_steps)
    if EXPORT not in keys and all(each is None for each in weights.values()):
        return Recipe(output, sources, None)
    return Recipe(output, sources, _export(keys.get(EXPORT, {}), shared, sources, weights, f"{output}/{EXPORT}", call))


def _values(keys: Any, path: str, place: str, request: type[Options], others: Collection[str]) -> dict[str, Any]:
    """Of one table. `others` are the keys that it may have beside the request's options."""
    if not isinstance(keys, dict):
        raise UsageError(f"{place} must be a table.")
    with explained(place):
        values = with_beams(job_values(keys, path, request), "")
    known = names_in(request) | _OF_ANY_JOB | {*others}
    homes = dict.fromkeys(_OF_EXPORTS - known, "under [export]") | dict.fromkeys(_OF_RUNS - known, "with the sources")
    homes |= dict.fromkeys({"weight"} - known, "in a source's own table")
    homes |= dict.fromkeys(names_in(Display), "on the command line")
    if place != path:
        homes |= dict.fromkeys(["output", "dry_run", "no_wait"], "at the top, above the tables")
    if name := min(values.keys() & homes.keys(), default=None):
        hint = suggestion(name, others, 0.9) or f" Put it {homes[name]}."
        raise UsageError(f"{place}: {name} does not belong here.{hint}")
    require_known(values, known, f"{place}: unknown key", request)
    return values


def _inputs(values: Mapping[str, Any], names: Collection[str], output: str) -> Iterator[_Input]:
    """A source's folder, or a version or a part of it, follows the datasets to where --output puts them."""
    roots = (storage.absolute(values.get("output") or output), output)
    inside = re.compile(f"(?:{'|'.join(map(re.escape, roots))})/({'|'.join(map(re.escape, names))})([@/].*)?")
    given = values.get("input") or []
    for path in given if isinstance(given, list) else [given]:
        if path and isinstance(path, str) and (match := inside.fullmatch(storage.absolute(path))):
            yield _Input(f"{output}/{match[1]}{match[2] or ''}", match[1])
        else:
            yield _Input(path, None)


def _require_apart(paths: list[Any], output: str) -> None:
    """On the first night too, when the datasets are not yet there to be found."""
    folder = PurePosixPath(output)
    for path in filter(lambda each: each and isinstance(each, str), paths):
        searched = storage.absolute(path).partition("/**")[0] or "/"
        if folder.is_relative_to(searched) or any(each.match(searched) for each in (folder, *folder.parents)):
            raise UsageError(
                f"its input would take in the datasets that the recipe writes to {short(output)}. "
                "Narrow the input, or put the output elsewhere."
            )


def _in_order(inputs: Mapping[str, list[_Input]], path: str) -> list[str]:
    order = graphlib.TopologicalSorter(dict.fromkeys(inputs, ()))
    for name, listed in inputs.items():
        order.add(name, *(each.source for each in listed if each.source))
    try:
        return list(order.static_order())
    except graphlib.CycleError as error:
        circle = " is read by ".join(error.args[1])
        raise UsageError(f"{path}: the sources read each other in a circle: {circle}. Check their input.") from None


def _with_shared(
    own: dict[str, Any], shared: dict[str, Any], reads: list[RecipeJob], reads_files: bool
) -> dict[str, Any]:
    for each in reads:
        if each.has_tokens:
            raise UsageError(f'It reads the source {each.name}, which needs tokenizer = "none" to hold text.')
    if (shared | own).get("tokenizer") == NO_TOKENIZER:
        shared = _with_format_among(TEXT_FORMATS, without(shared, _FOR_TOKENS))
    if reads and not reads_files:
        shared = without(shared, _FOR_FILES) | ({"label_field": LABEL} if shared.get("label_field") else {})
    # A record goes through the shared steps once. A step may well do harm if it comes twice.
    has_run = [each.had_shared_steps for each in reads]
    if shared.get("steps") and any(has_run) and not own.get("no_steps"):
        if reads_files or not all(has_run):
            raise UsageError("Only some of its input has been through the shared steps. Give the rest its own source.")
        shared = without(shared, ["steps"])
    return overlaid(RunRequest, shared, own)


def _with_format_among(formats: Collection[str], shared: dict[str, Any]) -> dict[str, Any]:
    """A job does without a shared format that cannot hold its records."""
    return shared if shared.get("format") in formats else without(shared, ["format"])


def _export(
    keys: Any,
    shared: dict[str, Any],
    sources: Mapping[str, RecipeJob],
    weights: Mapping[str, Any],
    folder: str,
    call: Call,
) -> RecipeJob:
    """A source that another reads is only a step on the way, unless it has a weight."""
    path, read = call.options.recipe, {name for each in sources.values() for name in each.reads}
    place = f"{path}, [{EXPORT}]"
    own = _values(keys, path, place, ExportRequest, [])
    names = tuple(name for name, weight in weights.items() if name not in read or weight is not None)
    if "datasets" in own:
        raise UsageError(f"{place}: its datasets are the recipe's sources. Leave out datasets.")
    if any(weights[name] is not None for name in names):
        for name in names:
            if type(weights[name]) not in (int, float) or not weights[name] >= 0:
                raise UsageError(
                    f"{sources[name].place}: give it a number from 0 up as its weight, with no quotes. If one exported "
                    "source has a weight, all need one."
                )
        if "weights" in own:
            raise UsageError(f"{place}: it has weights, and so do the sources. Leave out one or the other.")
        own["weights"] = [weights[name] for name in names]
    formats = TOKEN_FORMATS if all(sources[name].has_tokens for name in names) else TEXT_FORMATS
    shared = _with_format_among(formats, without(shared, _NOT_FOR_THE_EXPORT))
    if own.get("append"):  # It wins over a shared overwrite, but the command's --overwrite wins over it.
        shared.pop("overwrite", None)
    if call.options.overwrite:
        own.pop("append", None)
    values = shared | own | {"output": folder, "datasets": [sources[name].folder for name in names]}
    return RecipeJob(EXPORT, place, values, call, names)
