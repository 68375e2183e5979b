"""`tokcore versions`, with its actions list, diff, rollback, tag, untag, checkout and gc."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NamedTuple

import tokcore
from tokcore.core.errors import UsageError, plural, size, suggestion
from tokcore.core.options import Name, Options, flag, option
from tokcore.core.summary import Row, Summarised
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import Outcome, show
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.tools.versions import KeptVersion


def _list(dataset: str) -> Outcome:
    *older, newest = versions = tokcore.list_versions(dataset)
    kept = sum(each.bytes for each in older)
    title = f"{dataset} has {plural(len(versions), 'version')}. The newest takes {size(newest.bytes)}"
    title += f", and keeping the rest takes {size(kept)} more." if older else "."
    header = ("version", "time (UTC)", "records", "tokens", "shards", "disk", "")
    return Outcome(title, header, *(_row(each, newest) for each in versions), versions=versions, kept_bytes=kept)


def _row(each: "KeptVersion", newest: "KeptVersion") -> Row:
    notes = [f"tag {name}" for name in each.tags]
    if each.same_as:
        notes.append(f"same as {each.same_as}")
    if each.holds_excluded:
        notes.append("holds excluded records")
    if each is newest:
        notes.append("newest")
    elif each.kept_until:
        notes.append(f"kept until {_minutes(each.kept_until)}")
    figures = (f"{count:,}" for count in (each.records, each.tokens, each.shards))
    return str(each.version), _minutes(each.time), *figures, size(each.bytes), ", ".join(notes)


def _minutes(time: str) -> str:
    return time[:16].replace("T", " ")


def _diff(dataset: str, *versions: str) -> Summarised:
    return tokcore.diff_versions(dataset, *versions)


def _rollback(dataset: str, version: str) -> Outcome:
    number = tokcore.rollback(dataset, version)
    title = f"{dataset} is at version {number}, which has the content of version {version}"
    note = ("note", "the next run publishes its input again, so mend that first")
    return Outcome(title, note, status="committed", version=number)


def _tag(dataset: str, version: str, name: str, move: bool) -> Outcome:
    number = tokcore.tag_version(dataset, version, name, move=move)
    title = f"{dataset}@{name} is version {number}, which is kept for as long as it has a tag"
    return Outcome(title, status="tagged", version=number, tag=name)


def _untag(dataset: str, name: str) -> Outcome:
    number = tokcore.untag_version(dataset, name)
    title = f"Version {number} of {dataset} no longer has the tag {name}"
    return Outcome(title, status="untagged", version=number, tag=name)


def _checkout(dataset: str, output: str | None) -> Outcome:
    if output is None:
        raise UsageError("Give the folder to make as --output.")
    number = tokcore.checkout(dataset, output)
    title = f"Wrote {output}, which holds version {number} whatever becomes of the dataset"
    return Outcome(title, status="written", version=number, output=output)


def _gc(dataset: str, keep_days: float | None, excluded: bool) -> Summarised:
    return tokcore.gc_versions(dataset, keep_days=keep_days, excluded=excluded)


class Action(NamedTuple):
    do: Callable[..., Summarised]
    usage: str
    arguments: range  # How many it takes.
    options: tuple[str, ...] = ()
    only_shows: bool = False  # So --quiet does not silence it.


_ACTIONS = {
    "list": Action(_list, "list DIR", range(1, 2), only_shows=True),
    "diff": Action(_diff, "diff DIR [A B]", range(1, 4), only_shows=True),
    "rollback": Action(_rollback, "rollback DIR N", range(2, 3)),
    "tag": Action(_tag, "tag DIR N NAME", range(3, 4), ("move",)),
    "untag": Action(_untag, "untag DIR NAME", range(2, 3)),
    "checkout": Action(_checkout, "checkout DIR@N --output FOLDER", range(1, 2), ("output",)),
    "gc": Action(_gc, "gc DIR", range(1, 2), ("keep_days", "excluded")),
}


class VersionsOptions(Options, frozen=True, kw_only=True):
    """Versions (wherever a number is asked for, a tag will do)"""

    words: Annotated[
        tuple[Name, ...], option("one of: " + "; ".join(each.usage for each in _ACTIONS.values()), "ACTION")
    ]
    output: Annotated[Name | None, option("for checkout: a new folder or URL", "FOLDER")] = None
    keep_days: Annotated[
        float | None, option("for gc: keep the versions that were replaced in the last D days; 7 by default", "D")
    ] = None
    excluded: Annotated[
        bool, option("for gc: clear the versions that hold records which are now excluded, even those with a tag")
    ] = False
    move: Annotated[bool, option("for tag: take the tag from the version that has it")] = False


def main(call: Call) -> None:
    name, *arguments = call.options.words
    if name not in _ACTIONS:
        raise UsageError(f"Unknown action {name}.{suggestion(name, _ACTIONS)} See tokcore versions --help.")
    action = _ACTIONS[name]
    if len(arguments) not in action.arguments:
        raise UsageError(f"Give it as: tokcore versions {action.usage}.")
    for other, each in _ACTIONS.items():
        for key in set(each.options) - set(action.options):
            if (value := getattr(call.options, key)) is not None and value is not False:
                raise UsageError(f"{flag(key)} is for tokcore versions {other}. Leave it out.")
    result = action.do(*arguments, **{key: getattr(call.options, key) for key in action.options})
    show(result, call, even_if_quiet=action.only_shows)


COMMAND = Command(VersionsOptions, main, ("words",), runs_a_pipeline=False)
