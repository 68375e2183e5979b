"""`tokcore versions`: lists a dataset's versions, and rolls back to, tags, checks out and clears them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, UsageError, as_tokcore_errors, plural, printable, size
from tokcore.core.summary import Paragraph, Summarised
from tokcore.dataset import fixed_names, lease, retention
from tokcore.dataset.commit import Commit, delete_leftovers, has_unfinished_commit, retire
from tokcore.dataset.history import (
    Entry,
    History,
    next_entry,
    read_history,
    record_published,
    recorded_history,
    time_of,
)
from tokcore.dataset.id_lists import CHECKED_OUT_FROM
from tokcore.dataset.inventory import HashedSet, Inventory, require_no_foreign_shards
from tokcore.dataset.manifest import MANIFEST, manifest_digest, no_dataset, parse_manifest, read_manifest
from tokcore.dataset.manifest_writer import json_of
from tokcore.dataset.versions import (
    KEEP_DAYS,
    NAME,
    Version,
    find_entry,
    open_in,
    open_version,
    output_folder,
    real_path,
    split_address,
)
from tokcore.run.erasure import Exclusions, require_unstained, stained_versions
from tokcore.shards.folder import WORK, Folder, StoredFile, is_foreign_file, is_own_path, lasting_path, staged

Address = str | os.PathLike[str]


@dataclass(frozen=True)
class KeptVersion:
    """Times are in UTC, as in 2025-01-31T02:00:00Z."""

    version: int
    time: str
    parent: int | None
    same_as: int | None  # An earlier version with the same content, as after a rollback.
    tags: list[str]
    records: int
    tokens: int
    shards: int
    bytes: int  # Of the newest, all its files. Of another, those that no later version has.
    kept_until: str | None  # None for the newest, and for one with a tag.
    holds_excluded: bool  # Whether it holds records that an `exclude` list has named since, or may.


@dataclass(frozen=True)
class Cleared(Summarised):
    removed: list[int]
    kept: list[int]
    freed_bytes: int
    untagged: list[str]  # The tags that went with their versions.


@as_tokcore_errors()
def list_versions(dataset: Address) -> list[KeptVersion]:
    """The kept versions, the oldest first.

    >>> [each.version for each in list_versions("out")]
    [1, 2]
    """
    folder = _whole(dataset)
    history, _ = read_history(folder)
    sizes = dict.fromkeys(history.versions, 0)
    for entry in history.entries:
        sizes[entry.version] += entry.bytes
    sizes[history.newest] += sum(file.bytes for file in open_in(folder, history.newest).manifest.files())
    stained, kept = stained_versions(folder), []
    for number, entry in history.versions.items():
        tags, made = history.tags_of(number), _as_date(time_of(folder, entry))
        until = None if tags or not entry.replaced else _as_date(entry.replaced + KEEP_DAYS * retention.DAY)
        figures = entry.records, entry.tokens, entry.shards, sizes[number]
        kept.append(KeptVersion(number, made, entry.parent, entry.same_as, tags, *figures, until, number in stained))
    return kept


def _as_date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@as_tokcore_errors()
def rollback(dataset: Address, version: int | str) -> int:
    """Publishes a kept version's content as a new version, and gives its number.

    If the newest version has that content already, it stays the newest.
    """
    with _holding(dataset) as (folder, run):
        old = open_in(folder, version)
        _require_restorable(folder, old)
        require_unstained(old, "Nothing was changed", restores=True)
        is_newest = old.number == read_history(folder)[0].newest
        json = old.json() if is_newest else _json_to_publish(old)
        commit = Commit.begin(folder, run, manifest_digest(folder), old.manifest.fingerprint)
        for stage in msgspec.structs.replace(commit, restores=True).stages_for(parse_manifest(folder, json), json):
            stage.perform()
        return read_history(folder)[0].newest


def _json_to_publish(old: Version) -> bytes:
    return json_of(fixed_names.with_lasting_paths(old.manifest)) if old.folder.renamed else old.json()


def _require_restorable(folder: Folder, old: Version) -> None:
    splits = old.manifest.splits
    found = Inventory(storage.iter_files(folder.root), lambda path: is_foreign_file(splits, path))
    require_no_foreign_shards(folder, old.manifest.format, found.paths)
    for file in old.manifest.files():
        kept = msgspec.structs.replace(file, path=lasting_path(file))
        if not any(found.is_in_place(each) or found.is_aside(each) for each in (file, kept)):
            raise DatasetError(
                f"Version {old.number} of {folder.root} is damaged: {file.path} is missing or cut short. "
                "Nothing was changed. Roll back to another version."
            )


@as_tokcore_errors()
def tag_version(dataset: Address, version: int | str, name: str, *, move: bool = False) -> int:
    """Names a version, which is then never cleared, and gives its number. `move` takes the tag from another one."""
    if not isinstance(name, str) or not NAME.fullmatch(name) or name.isdigit() or name.endswith(".toml"):
        raise UsageError(
            f"{printable(str(name))} cannot be a tag. Begin with a letter or a digit, go on with up to 99 of those, _, "
            ". and -, and do not give a plain number or a job file's name."
        )
    with _holding(dataset) as (folder, _):
        history = record_published(folder)
        number = find_entry(folder, history, version).version
        if history.tags.get(name, number) != number and not move:
            raise DatasetError(
                f"Version {history.tags[name]} of {folder.root} has the tag {name} already. Give --move to take it "
                "from that version, which may then be cleared, or choose another name."
            )
        history.tags[name] = number
        history.save(folder)
        return number


@as_tokcore_errors()
def untag_version(dataset: Address, name: str) -> int:
    """Removes a tag, and gives the number of the version that had it."""
    with _holding(dataset) as (folder, _):
        history = record_published(folder)
        if name not in history.tags:
            raise DatasetError(f"{folder.root} has no tag {printable(str(name))}. See tokcore versions list.")
        number = history.tags.pop(name)
        history.save(folder)
        return number


@as_tokcore_errors()
def checkout(dataset: Address, output: Address, *, version: int | str | None = None) -> int:
    """Makes one version a dataset of its own, which no run changes, and gives its number.

    The files are hard links where they can be, and otherwise copies.
    """
    source, target = open_version(dataset, version), output_folder(output)
    here, there = real_path(source.folder.root), real_path(target.root)
    if f"{there}/".startswith(f"{here}/"):
        raise UsageError(f"--output would write into {source.folder.root}. Give a folder outside it.")
    require_unstained(source, "Nothing was checked out")
    lease.require_ours(target)
    json = _json_to_publish(source)
    if not source.folder.renamed:  # A run may have amended the manifest just now.
        source = source._replace(manifest=parse_manifest(source.folder, json))
    entry = next_entry(target, History(), json)
    _require_vacant(target, entry)
    with lease.hold(target) as run:
        _require_vacant(target, entry)
        commit = Commit.begin(target, run, manifest_digest(target), source.manifest.fingerprint)
        store = here if storage.is_remote(here) else there
        for _ in storage.for_each(store, partial(_copy, source.folder, target), source.manifest.files()):
            pass
        # It keeps its number, so that a trainer's saved state fits both folders.
        entry.version, entry.time = source.number, time_of(source.folder, source.entry())
        History([entry]).save(target)
        target.write(CHECKED_OUT_FROM, Exclusions(source.folder.root).folder.root.encode())
        for stage in commit.stages_for(parse_manifest(target, json), json):
            stage.perform()
    return source.number


def _require_vacant(target: Folder, entry: Entry) -> None:
    """The same checkout may be repeated, as after a kill."""
    held = {manifest_digest(target), *(each.manifest for each in recorded_history(target).entries)}
    if held - {None, entry.manifest}:
        raise DatasetError(f"{target.root} holds another dataset or version. Give a new or empty --output.")


def _copy(source: Folder, target: Folder, file: StoredFile) -> None:
    path = lasting_path(file) if target.for_first_run().skips_staging else staged(lasting_path(file))
    try:
        source.reach(file.path, lambda place: target.copy(place, path))
    except FileNotFoundError:
        missing = source.at(file.path)
        raise DatasetError(f"{missing} is missing, so nothing was checked out. See tokcore verify.") from None


@as_tokcore_errors()
def gc_versions(dataset: Address, *, keep_days: float | None = None, excluded: bool = False) -> Cleared:
    """Clears the versions that were replaced over `keep_days` ago, 7 by default, unless they have a tag.

    With `excluded` it clears instead all that hold excluded records, and whatever an unfinished job has left.
    Without it, what an interrupted run has finished stays for its next attempt.
    """
    if excluded and keep_days is not None:
        raise UsageError("--excluded clears versions whatever their age. Leave out --keep-days, or run gc twice.")
    days = KEEP_DAYS if keep_days is None else keep_days
    if isinstance(days, bool) or not isinstance(days, int | float) or not days >= 0:
        raise UsageError(f"--keep-days takes a number of days from 0 up, not {days!r}.")
    with _holding(dataset) as (folder, _):
        history = record_published(folder)
        before, tags = list(history.versions), set(history.tags)
        fixed_names.put_in_place(folder, history)
        if has_unfinished_commit(folder):  # It may have left older versions' files among the newest's.
            needs = [needed for _, needed in retention.needs_of(folder, history)]
            retire(folder, [path for path in _unlisted_files(folder) if any(path in needed for needed in needs)])
        chosen = _stained_entries(folder, history) if excluded else retention.expired(history, days)
        unneeded = retention.forget(folder, history, [each for each in chosen if each != history.entries[-1]])
        retire(folder, list(unneeded))
    if excluded:
        consequence = "The newest version cannot be cleared, but the older ones were"
        require_unstained(open_in(folder), consequence, restores=True)
    kept = list(history.versions)
    removed = [number for number in before if number not in kept]
    cleared = Cleared(removed, kept, sum(unneeded.values()), sorted(tags - history.tags.keys()))
    return cleared.summarised_by(partial(_cleared_paragraphs, cleared, dataset))


def _cleared_paragraphs(cleared: Cleared, dataset: Address) -> Iterator[Paragraph]:
    title = f"Cleared {plural(len(cleared.removed), 'version')} of {dataset}, which freed {size(cleared.freed_bytes)}"
    lists = ("removed", cleared.removed), ("untagged", cleared.untagged), ("kept", cleared.kept)
    yield Paragraph(title, [(label, ", ".join(map(str, items))) for label, items in lists if items])


def _stained_entries(folder: Folder, history: History) -> list[Entry]:
    """It also retires what failed jobs have left, since no version says which records that holds."""
    left = list(_unlisted_files(folder))
    delete_leftovers(folder, left)
    retire(folder, [path for path in left if not path.startswith(f"{WORK}/")])
    stained = set(stained_versions(folder)) - {history.newest}
    return [each for each in history.entries if each.version in stained]


def _unlisted_files(folder: Folder) -> Iterator[str]:
    """Those of tokcore's own that the newest version does not have."""
    listed = HashedSet(file.path for file in read_manifest(folder).files())
    return (path for path, _ in folder.listing() if path not in listed and is_own_path(path))


def _whole(dataset: Address) -> Folder:
    folder, name = split_address(dataset)
    if name is not None:
        raise UsageError(f"This is for a whole dataset, so give {folder.root} without @{name}.")
    if not storage.stat(folder.at(MANIFEST)):
        raise no_dataset(folder)
    return folder


@contextlib.contextmanager
def _holding(dataset: Address) -> Iterator[tuple[Folder, str]]:
    """Keeps runs away, and is refused while one is writing."""
    folder = _whole(dataset)
    read_history(folder)  # A foreign or damaged manifest is refused before anything is put beside it.
    with lease.hold(folder) as run:
        try:
            yield folder, run
        finally:
            delete_leftovers(folder, ())  # Only the empty folder that drafts were in.
