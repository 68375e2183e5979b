"""The commit: the one way in which a dataset's folder goes from one version to the next.

A version is the SHA-256 of manifest.json. A job begins a commit before its work, and proposes a manifest after it. Then
come three stages, which a cluster's workers share if the dataset is large, and which one worker performs otherwise:

    Survey  compares the folder with the proposal. It lists the files to move in, and retires those no longer needed.
    Move    moves the staged files to their places. Its finish writes the manifest.
    Sweep   deletes the retired files. Its finish removes the last scratch files and gives up the lease.

Until the manifest is written the old dataset is whole, and from then on the new one is. `fixed_names` is the exception.
"""

import contextlib
import hashlib
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.core.options import json_digest
from tokcore.core.stage import Scratch, Stage, Tick
from tokcore.dataset import fixed_names, lease, pages
from tokcore.dataset.inventory import Extent, HashedSet, Inventory, PathRange, cut_spans, whole_folder
from tokcore.dataset.manifest import LISTS, MANIFEST, Manifest, find_manifest
from tokcore.dataset.pages import Page, Paged, Pages, write_page
from tokcore.encoders.spec import TokenizerFile, TokenizerRecord
from tokcore.shards.folder import PRIVATE, WORK, Folder, StoredFile, is_own_path, own_path, staged

COMMITS = f"{WORK}/commit"  # Each commit's scratch files are in a folder whose path begins with this.
MOST_UNPAGED_SHARDS = 10_000
WORTH_SHARING = 4000  # Files. For fewer, the stages would cost a cluster more than they save.
_MOVES_A_TASK = 250
_DELETIONS_A_TASK = 2000
_LARGER_ALONE = 20  # One worker has no use for small tasks, and each costs a store a few requests.

# The commit's first file and its last. It is empty until every file is in place, and then names the new version.
_RECORD = Scratch("record", str)
_PROPOSAL = Scratch("proposal", bytes)  # The new manifest.json.
_SPANS = Scratch("spans", list[PathRange])
_MOVES = Scratch("moves", list[StoredFile])  # This and the next have a file for each task.
_RETIRED = Scratch("retired", list[str])


class Commit(msgspec.Struct, frozen=True):
    """A cluster may repeat any task, or the whole job, at any time. After the manifest, that changes nothing."""

    root: str
    run: str  # Holds the lease.
    parent: str | None  # The version that it replaces, or None for the folder's first.
    fingerprint: str  # Of the dataset that it will publish.
    is_shared: bool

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
        sweep = Stage("Sweep", self._delete_retired, self._close, self._retired_batches)
        if self.is_shared:
            return [*map(self._unless_published, [*work, survey, move]), sweep]
        *earlier, last = map(self._unless_published, [*work[:-1], work[-1].followed_by([survey, move])])
        return [*earlier, last.followed_by([sweep])]

    def stages_for(self, manifest: Manifest) -> list[Stage]:
        """For a job whose work is done already."""
        return self.stages_after([Stage.without_tasks("Propose", lambda _: self.propose(manifest))])

    def propose(
        self, manifest: Manifest, extents: Mapping[str, Sequence[Extent]] | None = None, more_cuts: Iterable[str] = ()
    ) -> None:
        """The first proposal stands, since files may have moved for it. `cut_spans` explains the other arguments."""
        folder = self.folder
        if storage.stat(folder.at(self._path(_SPANS.name))):
            return
        manifest = _paged_if_large(folder, manifest)
        json = b"".join(_manifest_json(manifest))
        self._require_parent_or(_version(json))
        spans = cut_spans(folder, manifest, extents or {}, more_cuts) if self.is_shared else [whole_folder(manifest)]
        _PROPOSAL.save(self, json)
        _SPANS.save(self, spans)

    def is_published(self) -> bool:
        """A fingerprint alone cannot tell, because --rebuild and a repair publish the same one again."""
        folder = self.folder
        try:
            version = _RECORD.load(self)
        except FileNotFoundError:  # It is deleted after the lease is given up, so the commit may have ended.
            published = None if lease.is_taken(folder) else find_manifest(folder)
            # The second half may stand for what a user's steps read, which no plan knows.
            return published is not None and published.fingerprint[:32] == self.fingerprint[:32]
        return bool(version) and version == version_of(folder)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        """Requires the lease, and renews it for as long as the body takes."""
        lease.require_held(self.folder, self.run)
        with lease.renewed(self.folder, self.run):
            yield

    # Stages that come before the manifest. When they are repeated after it, the files that they read may be gone.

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
        folder, home = self.folder, self._path("")
        with self.leased():
            listed = HashedSet(file.path for file in span.wanted(folder))  # A collision would only spare a stale file.

            def is_unlisted(path: str) -> bool:
                is_stale = path not in listed and span.holds(path) and not path.startswith(home)
                return is_stale and fixed_names.may_be_ours(path)

            inventory = Inventory(span.listing_with_staged(folder), is_unlisted)
            waiting = list(_find_waiting(folder, span.wanted(folder), inventory))
            retired = fixed_names.prepare_swap(folder, waiting, inventory.paths)
            self._save_batches(_MOVES, waiting, _MOVES_A_TASK)
            self._save_batches(_RETIRED, retired, _DELETIONS_A_TASK)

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
            _move_in(self.folder, _MOVES.load(self, batch))

    def _publish(self, _: object) -> None:
        json = _PROPOSAL.load(self)
        version = _version(json)
        current = self._require_parent_or(version)
        lease.require_held(self.folder, self.run)
        _RECORD.save(self, version)
        if current != version:  # An equal manifest is left alone, so that its time tells when the dataset last changed.
            _write_manifest(self.folder, json, self.run)

    def _require_parent_or(self, own: str) -> str | None:
        """Gives the folder's version. It is this commit's `own` if an earlier attempt got as far as the manifest."""
        if (current := version_of(self.folder)) not in (self.parent, own):
            raise DatasetError(
                f"The dataset in {self.root} has changed since this job began, so nothing was published. "
                "Check what else writes there, and run the job again."
            )
        return current

    # Sweep.

    def _retired_batches(self) -> list[tuple[str]]:
        self._require_published()
        storage.sync_folder(self.root)  # The old files must stay until the new manifest would survive a power cut.
        return self._batches(_RETIRED)

    def _delete_retired(self, batch: str, tick: Tick) -> None:
        """The only place where files of the old version are deleted."""
        try:
            paths = _RETIRED.load(self, batch)
        except FileNotFoundError:
            return  # An earlier attempt has closed the commit.
        lease.require_held(self.folder, self.run)  # Another run may have a use for these very files.
        _delete(self.folder, paths)

    def _close(self, _: object) -> None:
        folder, record = self.folder, self._path(_RECORD.name)
        self._require_published()
        if lease.is_held(folder, self.run):
            left = (f"{WORK}/{name}" for name, _ in storage.iter_files(folder.at(WORK)))
            _sweep(folder, [path for path in left if is_own_path(path) and path != record])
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


def _version(manifest_json: bytes) -> str:
    return hashlib.sha256(manifest_json).hexdigest()


def version_of(folder: Folder) -> str | None:
    """None if the folder holds no dataset."""
    try:
        return _version(storage.read_bytes(folder.at(MANIFEST)))
    except FileNotFoundError:
        return None


def is_unpublished_record(folder: Folder, path: str) -> bool:
    """Whether this file shows a commit that has begun, and whose manifest is not the folder's."""
    if not (path.startswith(COMMITS) and path.endswith(f"/{_RECORD.name}")):
        return False
    with contextlib.suppress(FileNotFoundError, ValueError):
        return msgspec.msgpack.decode(storage.read_bytes(folder.at(path))) != version_of(folder)
    return False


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


# Moving files in, and deleting them.


def _find_waiting(folder: Folder, files: Iterable[StoredFile], inventory: Inventory) -> Iterator[StoredFile]:
    """Those of `files` that have yet to be moved in. Requires the others to be in place, and syncs their folders."""
    parents = set()
    for file in files:
        if inventory.is_waiting(file):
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


def _move_in(folder: Folder, files: Sequence[StoredFile]) -> None:
    def move(file: StoredFile) -> None:
        try:
            storage.move(folder.at(staged(file.path)), folder.at(file.path))
        except FileNotFoundError:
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
    _sweep(folder, list(filter(fixed_names.may_be_ours, left)))


def _delete(folder: Folder, paths: Sequence[str]) -> None:
    """Deletes files that are known to be tokcore's own, and the local folders that this leaves empty."""
    storage.remove_all(folder.root, paths)
    _remove_if_empty(folder, {posixpath.dirname(path) for path in paths if "/" in path})


def _sweep(folder: Folder, paths: Sequence[str]) -> None:
    """The same, and any empty folders of unfinished work too."""
    _delete(folder, paths)
    _remove_if_empty(folder, (os.path.relpath(each, folder.root) for each, _, _ in os.walk(folder.at(WORK))))


def _remove_if_empty(folder: Folder, subfolders: Iterable[str]) -> None:
    if not storage.is_remote(folder.root):
        for each in sorted(subfolders, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder.at(each))


# Writing the manifest, as one file or with pages.


def _write_manifest(folder: Folder, json: bytes, run: str) -> None:
    with folder.draft() as draft:
        draft.write(json)
        lease.require_held(folder, run)
        draft.keep(folder.at(MANIFEST))


def is_too_long(shards: int) -> bool:
    """Whether a manifest of so many shards keeps its lists in pages."""
    return shards > MOST_UNPAGED_SHARDS


def _paged_if_large(folder: Folder, manifest: Manifest) -> Manifest:
    """Writes the pages of any list that has none yet."""
    if not manifest.pages and not is_too_long(len(manifest.shards)):
        return manifest
    lists = {name: _pages_of(folder, name, getattr(manifest, name)) for name in LISTS}
    return manifest.with_pages(folder, Pages(manifest.receipt_files, **lists))


def _pages_of(folder: Folder, name: str, entries: Sequence[Any]) -> list[Page]:
    if isinstance(entries, Paged) and entries.folder.root == folder.root:
        return entries.pages
    size = pages.PAGE_ENTRIES
    parts = (entries[start : start + size] for start in range(0, len(entries), size))
    return list(chain(*storage.for_each(folder.root, partial(write_page, folder, name), parts)))


def _manifest_json(manifest: Manifest) -> Iterator[bytes]:
    """Indented, but with a line for each file, shard or page."""
    empty: dict[str, Any] = {key: [] for key in (*LISTS, "by_input")}
    head = msgspec.to_builtins(msgspec.structs.replace(manifest, pages=None, **empty))
    head = {key: value for key, value in head.items() if key not in (*empty, "pages")}
    yield msgspec.json.format(msgspec.json.encode(head), indent=2).removesuffix(b"\n}")
    # A paged manifest lacks the keys, so that a script that expects them fails rather than find no shards.
    for key in ("by_input",) if manifest.pages else ("other_files", "drop_lists", "by_input", "inputs", "shards"):
        if (entries := getattr(manifest, key)) or key not in ("drop_lists", "by_input"):
            yield b","
            yield from _list_json(key, entries, b"\n  ")
    if manifest.pages:
        yield b',\n  "pages": {'
        for number, (key, entries) in enumerate(msgspec.structs.asdict(manifest.pages).items()):
            if number:
                yield b","
            yield from _list_json(key, entries, b"\n    ")
        yield b"\n  }"
    yield b"\n}\n"


def _list_json(key: str, entries: Sequence[Any], indent: bytes) -> Iterator[bytes]:
    yield indent + f'"{key}": ['.encode()
    for start in range(0, len(entries), 1000):
        lines = (indent + b"  " + msgspec.json.encode(entry) for entry in entries[start : start + 1000])
        yield (b"," if start else b"") + b",".join(lines)
    yield indent + b"]" if entries else b"]"
