"""The commit, which makes a manifest the truth of its folder."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.dataset import lease, pages
from tokcore.dataset.fixed_names import claim, claims_in, find_our_files, is_fixed_name, our_files
from tokcore.dataset.inventory import Extent, HashedSet, Inventory, PathRange, cut_spans
from tokcore.dataset.manifest import LISTS, MANIFEST, Manifest, find_manifest
from tokcore.dataset.pages import Page, Paged, Pages, write_page
from tokcore.encoders.spec import TokenizerFile, TokenizerRecord
from tokcore.shards.folder import PRIVATE, STAGED, WORK, Folder, StoredFile, is_own_path, own_path, staged

# Decides between a manifest of one file and a paged one, and gives the bytes of either.

MOST_UNPAGED_SHARDS = 10_000


def is_too_long(shards: int) -> bool:
    return shards > MOST_UNPAGED_SHARDS


def paged_if_large(folder: Folder, manifest: Manifest) -> Manifest:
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


def manifest_json(manifest: Manifest) -> Iterator[bytes]:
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
            yield b"," * bool(number)
            yield from _list_json(key, entries, b"\n    ")
        yield b"\n  }"
    yield b"\n}\n"


def _list_json(key: str, entries: Sequence[Any], indent: bytes) -> Iterator[bytes]:
    yield indent + f'"{key}": ['.encode()
    for start in range(0, len(entries), 1000):
        lines = (indent + b"  " + msgspec.json.encode(entry) for entry in entries[start : start + 1000])
        yield b"," * bool(start) + b",".join(lines)
    yield indent + b"]" if entries else b"]"


# Makes a manifest the truth: move the shards in, write the manifest, sweep what it no longer lists.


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


def publish(folder: Folder, manifest: Manifest, run: str) -> None:
    """Up to the one atomic write of the manifest, the old dataset is whole; after it, the new one is.

    Files with fixed names are the exception, since the new ones take the old ones' place. All of this is done in one
    process. `SharedCommit` has a cluster's workers do the same.
    """
    lease.require_held(folder, run)
    manifest = paged_if_large(folder, manifest)
    listed = HashedSet(file.path for file in manifest.files())  # A collision would only spare a stale file.
    inventory = Inventory(storage.iter_files(folder.root), lambda path: path not in listed and may_be_ours(path))
    waiting = list(find_waiting(folder, manifest.files(), inventory))
    unlisted = [path for path in inventory.paths if is_fixed_name(path)]
    replaced = our_files(folder, find_manifest(folder), [*unlisted, *claims_in(inventory.paths)]) if unlisted else {}
    claims = claim(folder, replaced | {file.path: file.sha256 for file in waiting if is_fixed_name(file.path)})
    move_in(folder, waiting)
    replace_manifest(folder, manifest_json(manifest), run, replaced)
    # The plan goes first: a commit that is executed again knows by its absence that the manifest is written.
    storage.remove_all(folder.root, [path for path in inventory.paths if posixpath.dirname(path) == WORK])
    stale = (path for path in inventory.paths if posixpath.dirname(path) != WORK and not is_fixed_name(path))
    sweep(folder, list(dict.fromkeys([*stale, *claims])))


def may_be_ours(path: str) -> bool:
    return is_own_path(path) or is_fixed_name(path.removeprefix(f"{STAGED}/"))


def find_waiting(folder: Folder, files: Iterable[StoredFile], inventory: Inventory) -> Iterator[StoredFile]:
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


def move_in(folder: Folder, files: Sequence[StoredFile]) -> None:
    def move(file: StoredFile) -> None:
        try:
            storage.move(folder.at(staged(file.path)), folder.at(file.path))
        except FileNotFoundError:
            _require_in_place(folder, file)  # By an earlier attempt.

    for _ in storage.for_each(folder.root, move, files):
        pass
    _sync(folder, {posixpath.dirname(file.path) for file in files})


def _sync(folder: Folder, parents: set[str]) -> None:
    for parent in sorted(parents | set(map(posixpath.dirname, parents)), reverse=True):
        storage.sync_folder(folder.at(parent))


def replace_manifest(folder: Folder, json: Iterable[bytes], run: str, replaced: Mapping[str, str]) -> None:
    """`replaced` are the old dataset's files with fixed names. They must go before the claims that vouch for them."""
    _write_manifest(folder, json, run)
    storage.remove_all(folder.root, replaced)


def _write_manifest(folder: Folder, json: Iterable[bytes], run: str) -> None:
    """An equal one is left alone, so that its modification time tells when the dataset last changed."""
    path = folder.at(MANIFEST)
    with folder.draft() as draft:
        for piece in json:
            draft.write(piece)
        lease.require_held(folder, run)
        published = storage.stat(path)
        if not published or published.size != draft.size or storage.sha256_of(path) != draft.sha256:
            draft.keep(path)
    storage.sync_folder(folder.root)


def delete(folder: Folder, paths: Sequence[str]) -> None:
    """Deletes files that are known to be tokcore's own, and the local folders that this leaves empty."""
    storage.remove_all(folder.root, paths)
    if not storage.is_remote(folder.root):
        _remove_if_empty({folder.at(posixpath.dirname(path)) for path in paths if "/" in path})


def sweep(folder: Folder, paths: Sequence[str]) -> None:
    """The same, and any empty folders of unfinished work too."""
    delete(folder, paths)
    if not storage.is_remote(folder.root):
        _remove_if_empty(each for each, _, _ in os.walk(folder.at(WORK)))


def _remove_if_empty(folders: Iterable[str]) -> None:
    for each in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(each)


# Publishing in stages that a cluster's workers share. Any task may run twice, and even after a later stage.

WORTH_SHARING = 4000  # Files. For fewer, the stages would cost a cluster more than they save.
_MOVES_A_TASK = 250
_DELETIONS_A_TASK = 2000

Item = TypeVar("Item")


class SharedCommit(msgspec.Struct, frozen=True):
    """The stages are these methods, in this order. It is not for a format whose files have fixed names.

    One worker calls `prepare`. For each of the `spans`, any worker calls `find_moves`, and any does each `move`. One
    calls `publish`. The same follows with `find_stale` and `delete`. One calls `finish`.
    """

    root: str
    run: str
    fingerprint: str
    plan: str  # A file of the job's plan. It is deleted as soon as the manifest is written, and so tells that it is.

    @property
    def folder(self) -> Folder:
        return Folder(self.root)

    def _work_file(self, name: str) -> str:
        return own_path(f"{WORK}/{name}", self.run) + ".jsonl"

    def is_published(self) -> bool:
        return not storage.stat(self.folder.at(self.plan)) and self._published() is not None

    def _published(self) -> Manifest | None:
        published = find_manifest(self.folder)
        # The second half may stand for what a user's steps read, which no plan knows.
        return published if published and published.fingerprint[:32] == self.fingerprint[:32] else None

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        lease.require_held(self.folder, self.run)
        with lease.renewed(self.folder, self.run):
            yield

    @contextlib.contextmanager
    def forgiving_late(self) -> Iterator[None]:
        """Around work that comes before publishing. A late second attempt finds its files swept, which is no fault."""
        try:
            yield
        except (TokcoreError, FileNotFoundError):
            if not self.is_published():
                raise

    def prepare(
        self, manifest: Manifest, extents: Mapping[str, Sequence[Extent]] | None = None, more_cuts: Iterable[str] = ()
    ) -> None:
        folder = self.folder
        manifest = paged_if_large(folder, manifest)
        spans = cut_spans(folder, manifest, extents or {}, more_cuts)
        folder.write(self._work_file("manifest"), b"".join(manifest_json(manifest)))
        folder.write(self._work_file("spans"), msgspec.json.Encoder().encode_lines(spans))

    def spans(self) -> Iterator[PathRange]:
        path = self.folder.at(self._work_file("spans"))
        if storage.stat(path) or not self.is_published():  # Or else `finish` has run.
            yield from map(msgspec.json.Decoder(PathRange).decode, storage.read_lines(path))

    def find_moves(self, span: PathRange) -> Iterator[list[StoredFile]]:
        if span.files or span.pages:
            with self.forgiving_late(), self.leased():
                inventory = Inventory(span.listing_with_staged(self.folder), lambda _: False)
                yield from _batches(find_waiting(self.folder, span.wanted(self.folder), inventory), _MOVES_A_TASK)

    def move(self, files: Sequence[StoredFile]) -> None:
        with self.forgiving_late(), self.leased():
            move_in(self.folder, files)

    def publish(self) -> None:
        folder = self.folder
        if self.is_published():
            return
        with self.forgiving_late(), self.leased():
            replaced = find_our_files(folder, find_manifest(folder))
            claim(folder, replaced)
            replace_manifest(folder, [storage.read_bytes(folder.at(self._work_file("manifest")))], self.run, replaced)
            storage.remove(folder.at(self.plan))

    def find_stale(self, span: PathRange) -> Iterator[list[str]]:
        """It leaves the commit's own files, and claims, to `finish`."""
        folder = self.folder
        if storage.stat(folder.at(self.plan)):
            raise TokcoreError(f"The manifest of {self.root} is not written yet, so nothing there is stale.")
        listed = HashedSet(file.path for file in span.wanted(folder))
        unlisted = (path for path, _ in span.listing(folder) if path not in listed and may_be_ours(path))
        stale = (p for p in unlisted if not (is_fixed_name(p) or posixpath.dirname(p) == WORK or claims_in([p])))
        with self.leased():
            yield from _batches(stale, _DELETIONS_A_TASK)

    def delete(self, paths: Sequence[str]) -> None:
        lease.require_held(self.folder, self.run)  # Another run may have a use for these very files.
        delete(self.folder, paths)

    def finish(self) -> bool:
        """Cleans up if the manifest is written, and gives whether it is. A commit by one worker begins with this."""
        folder = self.folder
        if storage.stat(folder.at(self.plan)) or not (published := self._published()):
            return False
        if not lease.is_held(folder, self.run):
            return True  # An earlier attempt gave the lease up, which is the last thing that it does.
        if storage.stat(folder.at(spans := self._work_file("spans"))):
            left = (f"{WORK}/{name}" for name, _ in storage.iter_files(folder.at(WORK)))
            delete(folder, [path for path in left if is_own_path(path) and path != spans])
            sweep(folder, [spans])
        else:  # An attempt by one worker may have died while it swept.
            with self.leased():
                publish(folder, published, self.run)
        return True


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    pending = iter(items)
    while batch := list(islice(pending, size)):
        yield batch
