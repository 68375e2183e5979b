"""One call of a command: what it asks for, from a job file and flags or keywords."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from tokcore.core.errors import UsageError, suggestion
from tokcore.core.options import Options, flag, is_recipe, option, options_of, overlaid, pick, read_job_file, read_toml
from tokcore.tools.options import BuildRequest, PreviewRequest
from tokcore_beam.runners.base import RunnerOptions
from tokcore_beam.runners.beam_private import COMMON, beam_flags


class Display(Options, frozen=True, kw_only=True):
    """Printing (every command takes these)"""

    json: Annotated[bool, option("print the result as one JSON object")] = False
    quiet: Annotated[bool, option("print no progress and no summary")] = False
    debug: Annotated[bool, option("show tracebacks and Beam's log")] = False


class Call(NamedTuple):
    options: Any
    display: Display
    running: RunnerOptions
    beam_arguments: list[str]
    given: Mapping[str, Any] = {}  # tokcore's own flags or keywords, which a recipe passes on to its jobs.


def make_call(
    request: type[Options], job_file: str | None, given: Mapping[str, Any], beam_given: Mapping[str, Sequence[str]]
) -> Call:
    """`given` is by option name, and may hold Beam's too. `beam_given` has flags for Beam as they were typed."""
    if job_file and request is PreviewRequest and is_recipe(read_toml(job_file)):
        of_sources = {name: given[name] for name in given.keys() & names_in(request) - {"output"}}
        call = make_call(BuildRequest, None, {"recipe": job_file, **without(given, of_sources)}, beam_given)
        return call._replace(given={**call.given, **of_sources})
    from_file = with_beams(read_job_file(job_file, request), f"{job_file}: ") if job_file else {}
    require_known(from_file, names_in(request, RunnerOptions, Display), f"{job_file}: unknown key", request)
    return call_of(request, from_file, given, beam_given)


def call_of(
    request: type[Options],
    from_file: Mapping[str, Any],
    given: Mapping[str, Any],
    beam_given: Mapping[str, Sequence[str]],
) -> Call:
    own = {each.name: each.flag for group in (request, RunnerOptions, Display) for each in options_of(group)}
    given = with_beams(given, "")
    require_known(given, own, "Unknown option", request)
    if name := _unknown_to_beam(beam_given):
        hint = _hint(flag(name), own.values(), [f"--{each}" for each in beam_flags()])
        raise UsageError(f"Unknown option {flag(name)}.{hint}")
    values = overlaid(request, from_file, given)
    for_beam = {name: values.pop(name) for name in list(values) if name not in own}
    arguments = [each for name in for_beam if name not in beam_given for each in _as_flags(name, for_beam[name])]
    arguments += [each for typed in beam_given.values() for each in typed]
    groups = pick(request, values), pick(Display, values), pick(RunnerOptions, values)
    return Call(*groups, arguments, without(given, for_beam))


def names_in(*groups: type[Options]) -> set[str]:
    return {each.name for group in groups for each in options_of(group)}


def without(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def require_known(values: Mapping[str, Any], own: Collection[str], complaint: str, request: type[Options]) -> None:
    """Any name but those in `own` must be one of Beam's, or else empty one of the request's lists."""
    if (name := _unknown_to_beam(without(values, {*own, *emptying_switches(request)}))) is not None:
        raise UsageError(f"{complaint} {name}.{_hint(name, own, beam_flags())}")


def emptying_switches(request: type[Options]) -> set[str]:
    """Such as no_steps, which leaves out the steps that a job would otherwise add to."""
    return {f"no_{each.name}" for each in options_of(request) if each.adds}


def with_beams(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """With the keys of the table `beam` among the others."""
    table = values.get("beam") or {}
    if not isinstance(table, Mapping):
        raise UsageError(f"{where}beam must be a table of Beam's options, such as the keys under a line [beam].")
    return {name.replace("-", "_"): value for name, value in table.items()} | without(values, ["beam"])


def _unknown_to_beam(names: Collection[str]) -> str | None:
    """The first such name. Beam is imported only for one that is not among its commonest."""
    known = COMMON if COMMON.issuperset(names) else beam_flags()
    return next((name for name in names if name not in known), None)


def _hint(name: str, own: Collection[str], beams: Collection[str]) -> str:
    return suggestion(name, own, 0.75) or suggestion(name, beams, 0.8) or suggestion(name, own) or " See --help."


def _as_flags(key: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [argument for item in value for argument in _as_flags(key, item)]
    if value is False:  # A switch that is on by default, such as use_public_ips, has a flag that turns it off.
        return [f"--no_{key}"] if f"no_{key}" in beam_flags() else []
    if value is True:
        return [f"--{key}"]
    return [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}"]
