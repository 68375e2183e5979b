"""The commit: the one way in which a dataset's folder goes from one manifest to the next.

A job begins a commit before its work, and proposes a manifest after it. Then come four stages, which a cluster's
workers share if the dataset is large, and which one worker performs otherwise:

    Survey  compares the folder with the proposal. It lists the files to move in, and retires those no longer needed.
    Move    moves the staged files to their places. Its finish writes the manifest, and adds it to the `history`.
    Sweep   moves the retired files aside. Its finish makes the `fixed_names`, and forgets the expired versions.
    Clear   deletes what only those needed. Its finish removes the last scratch files and gives up the lease.

Until the manifest is written the old dataset is whole, and from then on the new one is.
"""

import contextlib
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import filterfalse
from pathlib import PurePosixPath
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.core.options import json_digest
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.dataset import fixed_names, lease, retention
from tokcore.dataset.card import with_card
from tokcore.dataset.history import record_published
from tokcore.dataset.inventory import (
    Extent,
    HashedSet,
    Inventory,
    PathRange,
    cut_spans,
    listing_of,
    require_no_foreign_shards,
    whole_folder,
)
from tokcore.dataset.manifest import MANIFEST, Manifest, digest_of, find_manifest, manifest_digest
from tokcore.dataset.manifest_writer import json_of, paged_if_large
from tokcore.dataset.versions import PinnedFolder
from tokcore.encoders.spec import TokenizerFile, TokenizerRecord
from tokcore.shards.folder import (
    PRIVATE,
    VERSIONS,
    WORK,
    Folder,
    StoredFile,
    aside,
    is_foreign_file,
    is_own_path,
    own_path,
    staged,
)

COMMITS = f"{WORK}/commit"  # Each commit's scratch files are in a folder whose path begins with this.
WORTH_SHARING = 4000  # Files. For fewer, the stages would cost a cluster more than they save.
_MOVES_A_TASK = 250
_DELETIONS_A_TASK = 2000
_LARGER_ALONE = 20  # One worker has no use for small tasks, and each costs a store a few requests.

# The commit's first file and its last. It is empty until every file is in place, and then has the manifest's digest.
_RECORD = Scratch("record", str)
_PROPOSAL = Scratch("proposal", bytes)  # The new manifest.json.
_GLOBS = Scratch("globs", tuple[str, list[str]])  # Its format and its splits.
_SPANS = Scratch("spans", list[PathRange])
_MOVES = Scratch("moves", list[StoredFile])  # This and the next two have a file for each task.
_RETIRED = Scratch("retired", list[str])
_UNNEEDED = Scratch("unneeded", list[str])


class Commit(msgspec.Struct, frozen=True):
    """A cluster may repeat any task, or the whole job, at any time. After the manifest, that changes nothing."""

    root: str
    run: str  # Holds the lease.
    parent: str | None  # The digest of the manifest that it replaces, or None for the folder's first.
    fingerprint: str  # Of the dataset that it will publish.
    is_shared: bool
    restores: bool = False  # It publishes a kept version again, whose files are aside.

    @classmethod
    def begin(cls, folder: Folder, run: str, parent: str | None, fingerprint: str, is_shared: bool = False) -> "Commit":
        commit = cls(folder.root, run, parent, fingerprint, is_shared)
        _RECORD.save(commit, "")
        return commit

    @property
    def folder(self) -> Folder:
        return Folder(self.root)

    def stages_after(self, work: Sequence[Stage]) -> list[Stage]:
        """All of a job's stages. The finish of the last stage of its `work` must call `propose`."""
        survey = Stage("Survey", self._survey, tasks=self._spans)
        move = Stage("Move", self._move, self._publish, partial(self._batches, _MOVES))
        sweep = Stage("Sweep", partial(self._take_away, _RETIRED), self._expire, self._retired_batches)
        clear = Stage("Clear", partial(self._take_away, _UNNEEDED), self._close, partial(self._batches, _UNNEEDED))
        if self.is_shared:
            return [*map(self._unless_published, [*work, survey, move]), sweep, clear]
        *earlier, last = map(self._unless_published, [*work[:-1], work[-1].followed_by([survey, move])])
        return [*earlier, last.followed_by([sweep, clear])]

    def stages_for(self, manifest: Manifest, json: bytes | None = None) -> list[Stage]:
        """For a job whose work is done already. A manifest that was published before comes with its `json`."""
        return self.stages_after([Stage.without_tasks("Propose", lambda _: self.propose(manifest, json=json))])

    def propose(
        self,
        manifest: Manifest,
        extents: Mapping[str, Sequence[Extent]] | None = None,
        more_cuts: Iterable[str] = (),
        json: bytes | None = None,
    ) -> None:
        """The first proposal stands, since files may have moved for it. `cut_spans` explains the other arguments."""
        folder = self.folder
        if storage.stat(folder.at(self._path(_SPANS.name))):
            return
        if json is None:
            manifest = with_card(folder, paged_if_large(folder, manifest))
            json = json_of(manifest)
        self._require_parent_or(digest_of(json))
        fixed_names.require_room(folder, manifest)
        spans = cut_spans(folder, manifest, extents or {}, more_cuts) if self.is_shared else [whole_folder(manifest)]
        _PROPOSAL.save(self, json)
        _GLOBS.save(self, (manifest.format, list(manifest.splits)))
        _SPANS.save(self, spans)

    def abandon(self) -> None:
        """For a job that has proposed nothing, and whose working files no later attempt has a use for."""
        storage.remove(self.folder.at(self._path(_RECORD.name)))
        delete_leftovers(self.folder, _working_files(self.folder))

    def is_published(self) -> bool:
        """A fingerprint alone cannot tell, because --rebuild and a repair publish the same one again."""
        folder = self.folder
        try:
            digest = _RECORD.load(self)
        except FileNotFoundError:  # It is deleted after the lease is given up, so the commit may have ended.
            published = None if lease.is_taken(folder) else find_manifest(folder)
            # A plan knows only the first half. The second stands for what the work has read.
            return published is not None and published.fingerprint[:32] == self.fingerprint[:32]
        return bool(digest) and digest == manifest_digest(folder)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Requires the lease, and renews it for as long as the body takes."""
        lease.require_held(self.folder, self.run)
        with lease.renewed(self.folder, self.run):
            yield

    # A cluster may repeat an early stage after the manifest is written, when the files that it reads are gone.

    def _unless_published(self, stage: Stage) -> Stage:
        return stage._replace(
            tasks=partial(self._list_tasks, stage.tasks),
            do=partial(self._do_task, stage.do),
            finish=partial(self._finish, stage.finish) if stage.finish else None,
        )

    @contextlib.contextmanager
    def _ignoring_errors_once_published(self) -> Iterator[None]:
        try:
            yield
        except (TokcoreError, FileNotFoundError) as error:
            if self.is_published():
                return
            if isinstance(error, FileNotFoundError) and WORK in str(error):
                raise DatasetError(
                    f"Working files vanished from {self.root} before the commit. Run the job again."
                ) from error
            raise

    def _list_tasks(self, tasks: Callable[[], Iterable[tuple[Any, ...]]]) -> Iterator[tuple[Any, ...]]:
        if not self.is_published():
            with self._ignoring_errors_once_published():
                yield from tasks()

    def _do_task(self, do: Callable[..., Iterable[Any] | None], *arguments: Any) -> Iterator[Any]:
        with self._ignoring_errors_once_published():
            yield from do(*arguments) or ()

    def _finish(self, finish: Callable[..., None], results: Iterable[Any]) -> None:
        if not self.is_published():
            with self._ignoring_errors_once_published(), self.leased():
                finish(results)

    # Survey.

    def _spans(self) -> Iterable[tuple[PathRange]]:
        return zip(_SPANS.load(self))

    def _survey(self, span: PathRange, tick: Tick) -> None:
        folder, home = PinnedFolder(self.root) if self.restores else self.folder, self._path("")
        with self.leased():
            listed = HashedSet(file.path for file in span.wanted(folder))  # A collision would only spare a stale file.

            def is_unlisted(path: str) -> bool:
                is_stale = path not in listed and span.holds(path) and not path.startswith((home, f"{VERSIONS}/"))
                return is_stale and is_own_path(path)

            listing = storage.iter_files(self.root) if self.restores else span.listing_with_staged(folder)
            format, splits = _GLOBS.load(self)
            inventory = Inventory(listing, lambda path: is_unlisted(path) or is_foreign_file(splits, path))
            # A job has refused these before its work, unless they came since or its dataset is too large to list.
            require_no_foreign_shards(folder, format, filterfalse(is_unlisted, inventory.paths))
            retired = list(filter(is_unlisted, inventory.paths))
            waiting = list(_find_waiting(folder, span.wanted(folder), inventory))
            scratch = list(filterfalse(_is_worth_keeping, retired))
            if self.restores:  # A store moves a file by copying it, so the one that is aside must be deleted.
                scratch += (aside(file.path) for file in waiting)
            self._save_batches(_MOVES, waiting, _MOVES_A_TASK)
            self._save_batches(_RETIRED, list(filter(_is_worth_keeping, retired)), _MOVES_A_TASK)
            self._save_batches(_RETIRED, scratch, _DELETIONS_A_TASK)

    def _save_batches(self, scratch: Scratch[list[Any]], items: list[Any], size: int) -> None:
        """Each is named after its content, so that a repeated survey cannot replace a batch with another."""
        if not self.is_shared:
            size *= _LARGER_ALONE
        batches = (items[start : start + size] for start in range(0, len(items), size))
        list(storage.for_each(self.root, lambda batch: scratch.save(self, batch, json_digest(batch)[:32]), batches))

    def _batches(self, scratch: Scratch[Any]) -> list[tuple[str]]:
        names = (name.partition("-") for name, _ in storage.iter_files(self.folder.at(self._home)))
        return sorted((key,) for kind, _, key in names if kind == scratch.name)

    # Move.

    def _move(self, batch: str, tick: Tick) -> None:
        with self.leased():
            _move_in(self.folder, _MOVES.load(self, batch), self.restores)

    def _publish(self, _: object) -> None:
        folder, json = self.folder, _PROPOSAL.load(self)
        digest = digest_of(json)
        current = self._require_parent_or(digest)
        lease.require_held(folder, self.run)
        if current not in (None, digest):
            fixed_names.keep_aside(folder, record_published(folder))
        _RECORD.save(self, digest)
        if current != digest:  # An equal manifest is left alone, so that its time tells when the dataset last changed.
            _write_manifest(folder, json, self.run)
            storage.sync_folder(self.root)
            record_published(folder, is_fresh=True)

    def _require_parent_or(self, own: str) -> str | None:
        """Gives the manifest's digest. It is this commit's `own` if an earlier attempt got as far as writing it."""
        if (current := manifest_digest(self.folder)) not in (self.parent, own):
            raise DatasetError(
                f"The dataset in {self.root} has changed since this job began, so nothing was published. "
                "Check what else writes there, and run the job again."
            )
        return current

    # Sweep and Clear.

    def _retired_batches(self) -> list[tuple[str]]:
        self._require_published()
        storage.sync_folder(self.root)  # The old files must stay until the new manifest would survive a power cut.
        return self._batches(_RETIRED)

    def _take_away(self, scratch: Scratch[list[str]], batch: str, tick: Tick) -> None:
        try:
            paths = scratch.load(self, batch)
        except FileNotFoundError:
            return  # An earlier attempt has closed the commit.
        with self.leased():  # Another run may have a use for these very files.
            retire(self.folder, paths)

    def _expire(self, _: object) -> None:
        self._require_published()
        if lease.is_taken(folder := self.folder):  # Or else an earlier attempt has closed the commit.
            with self.leased():
                history = record_published(folder)
                fixed_names.put_in_place(folder, history)
                unneeded = retention.forget(folder, history, retention.expired(history))
                self._save_batches(_UNNEEDED, list(unneeded), _DELETIONS_A_TASK)

    def _close(self, _: object) -> None:
        folder, record = self.folder, self._path(_RECORD.name)
        self._require_published()
        if lease.is_held(folder, self.run):
            _sweep(folder, [path for path in _working_files(folder) if is_own_path(path) and path != record])
            lease.release(folder, self.run)
        storage.remove(folder.at(record))
        _remove_if_empty(folder, [self._home, WORK])

    def _require_published(self) -> None:
        if not self.is_published():
            lease.require_held(self.folder, self.run)
            raise DatasetError(f"The manifest in {self.root} is not this job's, so nothing was deleted. Run it again.")

    # The commit is the `Workspace` of its own scratch files.

    @property
    def _home(self) -> str:
        return own_path(COMMITS, self.run)

    def _path(self, name: str) -> str:
        return f"{self._home}/{name}"

    def write_scratch(self, name: str, data: bytes) -> None:
        self.folder.write(self._path(name), data)

    def read_scratch(self, name: str) -> bytes:
        return storage.read_bytes(self.folder.at(self._path(name)))


def _working_files(folder: Folder) -> Iterator[str]:
    return (path for path, _ in listing_of(folder, WORK))


def _is_of_kind(scratch: Scratch[Any], path: str) -> bool:
    """Whether it is that scratch file of any commit."""
    return path.startswith(COMMITS) and path.endswith(f"/{scratch.name}")


def has_unfinished_commit(folder: Folder) -> bool:
    """Whether one has begun and not ended. Its record stays until a later commit has put the folder in order."""
    return any(_is_of_kind(_RECORD, path) for path in _working_files(folder))


def has_failed_proposal(folder: Folder) -> bool:
    """Whether an unfinished commit got as far as to compare the folder with its manifest."""
    return any(_is_of_kind(_PROPOSAL, path) for path in _working_files(folder))


def store_tokenizer(folder: Folder, tokenizer: TokenizerRecord) -> tuple[TokenizerRecord, list[StoredFile]]:
    """Copies the tokenizer's files into the dataset, for workers and readers. Gives the record for the manifest."""
    home = own_path(f"{PRIVATE}/tokenizer", tokenizer.sha256)
    stored = {}
    for role, data in tokenizer.spec.read_files().items():
        file = StoredFile(f"{home}/{role.replace('*', 'tokenizer')}", len(data), tokenizer.spec.files[role].sha256)
        if not storage.stat(folder.at(file.path)) or storage.sha256_of(folder.at(file.path)) != file.sha256:
            folder.write(file.path, data)
        stored[role] = file
    files = {role: TokenizerFile(file.path, file.sha256) for role, file in stored.items()}
    record = msgspec.structs.replace(tokenizer, spec=msgspec.structs.replace(tokenizer.spec, files=files))
    return record, list(stored.values())


# Moving files in and aside, and deleting them.


def _find_waiting(folder: Folder, files: Iterable[StoredFile], inventory: Inventory) -> Iterator[StoredFile]:
    """Those of `files` that have yet to be moved in. Requires the others to be in place, and syncs their folders."""
    parents = set()
    for file in files:
        if inventory.is_waiting(file) or (inventory.is_aside(file) and not inventory.is_in_place(file)):
            yield file
            continue
        if not inventory.is_in_place(file):
            _require_in_place(folder, file)  # A second attempt may have moved it while the folder was listed.
        parents.add(file.path.rpartition("/")[0])
    _sync(folder, parents)


def _require_in_place(folder: Folder, file: StoredFile) -> None:
    found = storage.stat(folder.at(file.path))
    if found is None or found.size != file.bytes:
        raise DatasetError(f"{folder.at(file.path)} vanished before the commit. Run the job again.")


def _move_in(folder: Folder, files: Sequence[StoredFile], restores: bool = False) -> None:
    def move(file: StoredFile) -> None:
        for source in (aside, staged) if restores else (staged,):
            with contextlib.suppress(FileNotFoundError):
                storage.move(folder.at(source(file.path)), folder.at(file.path))
                return
        _require_in_place(folder, file)  # An earlier attempt has moved it.

    for _ in storage.for_each(folder.root, move, files):
        pass
    _sync(folder, {posixpath.dirname(file.path) for file in files})


def _sync(folder: Folder, parents: set[str]) -> None:
    for parent in sorted(parents | set(map(posixpath.dirname, parents)), reverse=True):
        storage.sync_folder(folder.at(parent))


def delete_leftovers(folder: Folder, paths: Iterable[str], spared: Collection[str] = ()) -> None:
    """Deletes those of `paths` that are working files of dead runs. The caller holds the lease."""
    left = (path for path in paths if path.startswith(f"{WORK}/") and path not in spared)
    _sweep(folder, [path for path in left if is_own_path(path) and not _is_of_kind(_RECORD, path)])


def _is_worth_keeping(path: str) -> bool:
    return not path.startswith((f"{WORK}/", f"{VERSIONS}/"))


def retire(folder: Folder, paths: Sequence[str]) -> None:
    """Moves tokcore's own files aside. Working files, and those that are aside already, are deleted."""

    def move(path: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # An earlier attempt has moved it.
            storage.move(folder.at(path), folder.at(aside(path)))

    for _ in storage.for_each(folder.root, move, filter(_is_worth_keeping, paths)):
        pass
    _delete(folder, paths)


def _delete(folder: Folder, paths: Sequence[str]) -> None:
    """Deletes files that are known to be tokcore's own, and the local folders that this leaves empty."""
    storage.remove_all(folder.root, paths)
    parents = set(map(posixpath.dirname, paths))
    _remove_if_empty(folder, {str(above) for each in parents for above in PurePosixPath(each, "file").parents[:-1]})


def _sweep(folder: Folder, paths: Sequence[str]) -> None:
    """The same, and any empty folders of unfinished work too."""
    _delete(folder, paths)
    _remove_if_empty(folder, (os.path.relpath(each, folder.root) for each, _, _ in os.walk(folder.at(WORK))))


def _remove_if_empty(folder: Folder, subfolders: Iterable[str]) -> None:
    if not storage.is_remote(folder.root):
        for each in sorted(subfolders, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder.at(each))


def _write_manifest(folder: Folder, json: bytes, run: str) -> None:
    with folder.draft() as draft:
        draft.write(json)
        lease.require_held(folder, run)
        draft.keep(folder.at(MANIFEST))
