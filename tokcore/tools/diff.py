"""`tokcore versions diff`: how two versions of a dataset differ in their input, options and counts."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tokcore.core.errors import UsageError, as_tokcore_errors
from tokcore.core.options import describe_change, flag, that_are_set
from tokcore.core.summary import Paragraph, Row, Summarised
from tokcore.dataset.manifest import CountedFile, Manifest
from tokcore.dataset.pages import size_of
from tokcore.dataset.versions import open_in, split_address

_MOST_FILES_SHOWN = 20
_TITLES = {"steps": "the list of steps", "field_types": "the fields' types"}  # Other options go by their flags.


@dataclass(frozen=True)
class Change:
    before: Any
    after: Any


@dataclass(frozen=True)
class Inputs:
    """Input files, by name."""

    added: list[str]
    removed: list[str]
    changed: list[str]


@dataclass(frozen=True)
class VersionDiff(Summarised):
    """Each table has only what differs."""

    before: int | None  # None if `after` is the first version.
    after: int
    inputs: Inputs
    sources: dict[str, Change]  # Of an export: the version of each dataset, by its path.
    options: dict[str, Change]
    counts: dict[str, Change]  # By names such as "written", "dropped.too_few_words" and "split.train".


class _Facts(NamedTuple):
    inputs: Mapping[str, CountedFile] = {}
    sources: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    counts: Mapping[str, int] = {}


@as_tokcore_errors()
def diff_versions(
    dataset: str | os.PathLike[str], before: int | str | None = None, after: int | str | None = None
) -> VersionDiff:
    """`after` is by default the newest version, and `before` the one that `after` replaced.

    >>> diff_versions("out").inputs.added
    ['monday.txt']
    """
    folder, named = split_address(dataset)
    if named is not None and after is not None:
        raise UsageError(f"Give {folder.root} without @{named}, and then the two versions.")
    new = open_in(folder, named if after is None else after)
    before = new.entry().parent if before is None else before
    old = None if before is None else open_in(folder, before)
    then, now = _facts(old.manifest) if old else _Facts(), _facts(new.manifest)
    inputs = Inputs(
        added=[name for name in now.inputs if name not in then.inputs],
        removed=[name for name in then.inputs if name not in now.inputs],
        changed=[name for name, file in now.inputs.items() if name in then.inputs and _differ(then.inputs[name], file)],
    )
    options = _changes(then.options, now.options) if old else {}
    options.pop("tokenizer", None)  # It counts by its content, and not by where it lies.
    if old and len({each.manifest.tokenizer and each.manifest.tokenizer.sha256 for each in (old, new)}) > 1:
        options["tokenizer"] = Change(_tokenizer_of(old.manifest), _tokenizer_of(new.manifest))
    sources, counts = _changes(then.sources, now.sources), _changes(then.counts, now.counts, missing=0)
    diff = VersionDiff(old.number if old else None, new.number, inputs, sources, options, counts)
    return diff.summarised_by(partial(_paragraphs, diff, dataset))


def _paragraphs(diff: VersionDiff, dataset: str | os.PathLike[str]) -> Iterator[Paragraph]:
    rows: list[Row] = []
    for label, names in vars(diff.inputs).items():
        rows += [(label, name) for name in names[:_MOST_FILES_SHOWN]]
        if rest := names[_MOST_FILES_SHOWN:]:
            rows.append((label, f"and {len(rest):,} more, which --json lists"))
    for path, each in diff.sources.items():
        before, after = ("no source" if one is None else f"version {one}" for one in (each.before, each.after))
        rows.append(("source", f"{path} was {before}, now {after}"))
    for name, each in diff.options.items():
        rows += [("option", text) for text in describe_change(_TITLES.get(name, flag(name)), each.before, each.after)]
    for name, each in diff.counts.items():
        kind, _, reason = name.partition(".")
        rows.append((kind, f"{each.before:,}", "to", f"{each.after:,}", f"{each.after - each.before:+,}", reason))
    title = f"{dataset}, from version {diff.before} to {diff.after}" if diff.before else f"{dataset}, its first version"
    yield Paragraph(title if rows else f"{title}: the same input, options and counts", rows)


def _tokenizer_of(manifest: Manifest) -> str | None:
    return f"{manifest.tokenizer.spec.name} ({manifest.tokenizer.sha256[:8]})" if manifest.tokenizer else None


def _facts(manifest: Manifest) -> _Facts:
    export, counts = manifest.export or {}, dict[str, int]()
    for name, value in msgspec.to_builtins(manifest.counts).items():
        if isinstance(value, dict):
            counts |= {f"{name}.{reason}": count for reason, count in value.items()}
        elif isinstance(value, int):
            counts[name] = value
    if len(splits := manifest.splits) > 1:
        counts |= {f"split.{name}": size_of(shards).records for name, shards in splits.items()}
    return _Facts(
        inputs={file.name: file for file in manifest.inputs},
        sources={each["path"]: each.get("version", "unknown") for each in export.get("sources", ())},
        options=that_are_set(manifest.options | that_are_set(export.get("options", {}))),
        counts=counts | {"shards": len(manifest.shards)},
    )


def _changes(before: Mapping[str, Any], after: Mapping[str, Any], missing: int | None = None) -> dict[str, Change]:
    pairs = {name: Change(before.get(name, missing), after.get(name, missing)) for name in {**after, **before}}
    return {name: each for name, each in pairs.items() if each.before != each.after}


def _differ(before: CountedFile, after: CountedFile) -> bool:
    if before.content and after.content:
        return before.content != after.content
    if before.content or after.content:  # An older dataset knows a local file only by its size and time.
        return before.size != after.size or before.tokens not in (None, after.tokens)
    return (before.size, before.version) != (after.size, after.version)
