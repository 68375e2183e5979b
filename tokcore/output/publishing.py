"""Makes a manifest the truth: move the shards in, write the manifest, sweep what it no longer lists."""

import contextlib
import os
import posixpath
from collections.abc import Iterable, Mapping

import msgspec

from tokcore import storage
from tokcore.encoders.spec import TokenizerFile
from tokcore.errors import DatasetError, plural
from tokcore.manifest import MANIFEST, Manifest, TokenizerRecord
from tokcore.output import lease
from tokcore.shards.entry import StoredFile
from tokcore.shards.folder import PRIVATE, WORK, Folder, is_signed, signed, staged

Listing = Mapping[str, storage.Stat]


def is_present(file: StoredFile, listing: Listing) -> bool:
    """Whether the file is whole, in its place or waiting for the commit."""
    return _is_at(file.path, file, listing) or _is_at(staged(file.path), file, listing)


def _is_at(path: str, file: StoredFile, listing: Listing) -> bool:
    return path in listing and listing[path].size == file.bytes


def store_tokenizer(folder: Folder, tokenizer: TokenizerRecord) -> tuple[TokenizerRecord, list[StoredFile]]:
    """Copies the tokenizer's files into the dataset, for workers and readers. Gives the record for the manifest."""
    home = signed(f"{PRIVATE}/tokenizer", tokenizer.sha256)
    stored = {}
    for role, data in tokenizer.spec.read_files().items():
        file = StoredFile(f"{home}/{role.replace('*', 'tokenizer')}", len(data), tokenizer.spec.files[role].sha256)
        if not storage.stat(folder.at(file.path)) or storage.sha256_of(folder.at(file.path)) != file.sha256:
            folder.write(file.path, data)
        stored[role] = file
    files = {role: TokenizerFile(file.path, file.sha256) for role, file in stored.items()}
    record = msgspec.structs.replace(tokenizer, spec=msgspec.structs.replace(tokenizer.spec, files=files))
    return record, list(stored.values())


def publish(folder: Folder, manifest: Manifest, run: str, replaced: Iterable[str] = ()) -> None:
    """Up to the one atomic write of the manifest, the old dataset is whole; after it, the new one is.

    `replaced` are paths that the old manifest lists and that carry no signature, so only it can vouch for them.
    """
    lease.require_held(folder, run)
    listing = storage.list_files(folder.root)
    listed = {MANIFEST}
    waiting = []
    for file in manifest.files():
        listed.add(file.path)
        if staged(file.path) != file.path and _is_at(staged(file.path), file, listing):
            waiting.append(file.path)
        elif not _is_at(file.path, file, listing):
            raise DatasetError(f"{folder.at(file.path)} vanished before the commit. Run the job again.")
    for _ in storage.for_each(
        folder.root, lambda path: storage.move(folder.at(staged(path)), folder.at(path)), waiting
    ):
        pass
    _sync_folders(folder, listed)
    lease.require_held(folder, run)
    data = manifest.to_json()
    unchanged = MANIFEST in listing and listing[MANIFEST].size == len(data)
    if not (unchanged and storage.read_bytes(folder.at(MANIFEST)) == data):
        folder.write(MANIFEST, data)
        storage.sync_folder(folder.root)
    sweep(folder, [path for path in {*filter(is_signed, listing), *replaced} if path not in listed])


def _sync_folders(folder: Folder, paths: Iterable[str]) -> None:
    parents = {posixpath.dirname(path) for path in paths}
    for parent in sorted(parents | {posixpath.dirname(each) for each in parents}, reverse=True):
        storage.sync_folder(folder.at(parent))


def sweep(folder: Folder, paths: list[str]) -> None:
    """Deletes files that are known to be tokcore's own, and the local folders that this leaves empty."""
    for _ in storage.for_each(folder.root, lambda path: storage.remove(folder.at(path)), paths):
        pass
    if not storage.is_remote(folder.root):
        parents = {folder.at(posixpath.dirname(path)) for path in paths if "/" in path}
        for parent in sorted(parents | {each for each, _, _ in os.walk(folder.at(WORK))}, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(parent)


def strangers_note(manifest: Manifest, listing: Iterable[str]) -> str | None:
    """A warning about other people's files in a split's folder, which a glob would take for shards."""
    splits, listed = set(manifest.splits), {file.path for file in manifest.files()}
    found = [path for path in listing if path.partition("/")[0] in splits and path not in listed]
    found = sorted(path for path in found if not posixpath.basename(path).startswith("."))
    if not found:
        return None
    return f"{plural(len(found), 'file')} among the shards, such as {found[0]}, is not tokcore's and was left alone."
