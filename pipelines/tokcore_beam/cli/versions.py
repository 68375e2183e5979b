"""`tokcore versions`, with its actions list, diff, rollback, tag, untag, checkout and gc."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import tokcore
from tokcore.core.errors import UsageError, plural, size, suggestion
from tokcore.core.options import Name, Options, describe_change, flag, option
from tokcore.core.summary import Row
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import print_json, print_rows
from tokcore_beam.jobs.call import Call

if TYPE_CHECKING:
    from tokcore.tools.diff import VersionDiff
    from tokcore.tools.versions import KeptVersion

_MOST_FILES_SHOWN = 20


class Shown(NamedTuple):
    json: Any
    title: str
    rows: Sequence[Row] = ()


def _list(dataset: str) -> Shown:
    *older, newest = versions = tokcore.list_versions(dataset)
    kept = sum(each.bytes for each in older)
    title = f"{dataset} has {plural(len(versions), 'version')}. The newest takes {size(newest.bytes)}"
    title += f", and keeping the rest takes {size(kept)} more." if older else "."
    header = ("version", "time (UTC)", "records", "tokens", "shards", "disk", "")
    return Shown(
        {"versions": versions, "kept_bytes": kept}, title, [header, *(_row(each, newest) for each in versions)]
    )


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


def _diff(dataset: str, before: str | None = None, after: str | None = None) -> Shown:
    diff = tokcore.diff_versions(dataset, before, after)
    rows = _diff_rows(diff)
    title = f"{dataset}, from version {diff.before} to {diff.after}" if diff.before else f"{dataset}, its first version"
    return Shown(diff, title if rows else f"{title}: the same input, options and counts", rows)


def _diff_rows(diff: "VersionDiff") -> list[Row]:
    rows: list[Row] = []
    for label, names in vars(diff.inputs).items():
        rows += [(label, name) for name in names[:_MOST_FILES_SHOWN]]
        if names[_MOST_FILES_SHOWN:]:
            rows.append((label, f"and {len(names) - _MOST_FILES_SHOWN:,} more, which --json lists"))
    for path, each in diff.sources.items():
        before, after = ("no source" if one is None else f"version {one}" for one in (each.before, each.after))
        rows.append(("source", f"{path} was {before}, now {after}"))
    for name, each in diff.options.items():
        rows += [("option", text) for text in describe_change(_title_of(name), each.before, each.after)]
    for name, each in diff.counts.items():
        kind, _, reason = name.partition(".")
        rows.append((kind, f"{each.before:,}", "to", f"{each.after:,}", f"{each.after - each.before:+,}", reason))
    return rows


def _title_of(option: str) -> str:
    return {"steps": "the list of steps", "field_types": "the fields' types"}.get(option, flag(option))


def _rollback(dataset: str, version: str) -> Shown:
    number = tokcore.rollback(dataset, version)
    rows: list[Row] = [("note", "the next run publishes its input again, so mend that first")]
    title = f"{dataset} is at version {number}, which has the content of version {version}"
    return Shown({"status": "committed", "version": number}, title, rows)


def _tag(dataset: str, version: str, name: str, move: bool) -> Shown:
    number = tokcore.tag_version(dataset, version, name, move=move)
    title = f"{dataset}@{name} is version {number}, which is kept for as long as it has a tag"
    return Shown({"status": "tagged", "version": number, "tag": name}, title)


def _untag(dataset: str, name: str) -> Shown:
    number = tokcore.untag_version(dataset, name)
    title = f"Version {number} of {dataset} no longer has the tag {name}"
    return Shown({"status": "untagged", "version": number, "tag": name}, title)


def _checkout(dataset: str, output: str | None) -> Shown:
    if output is None:
        raise UsageError("Give the folder to make as --output.")
    number = tokcore.checkout(dataset, output)
    title = f"Wrote {output}, which holds version {number} whatever becomes of the dataset"
    return Shown({"status": "written", "version": number, "output": output}, title)


def _gc(dataset: str, keep_days: float | None, excluded: bool) -> Shown:
    cleared = tokcore.gc_versions(dataset, keep_days=keep_days, excluded=excluded)
    rows: list[Row] = [("removed", ", ".join(map(str, cleared.removed)))] if cleared.removed else []
    rows += [("untagged", ", ".join(cleared.untagged))] if cleared.untagged else []
    title = f"Cleared {plural(len(cleared.removed), 'version')} of {dataset}, which freed {size(cleared.freed_bytes)}"
    return Shown(cleared, title, [*rows, ("kept", ", ".join(map(str, cleared.kept)))])


class Action(NamedTuple):
    do: Callable[..., Shown]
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
    shown = action.do(*arguments, **{key: getattr(call.options, key) for key in action.options})
    if call.display.json:
        print_json(shown.json)
    elif action.only_shows or not call.display.quiet:
        print_rows(shown.title, shown.rows)


COMMAND = Command(VersionsOptions, main, ("words",), runs_a_pipeline=False)
