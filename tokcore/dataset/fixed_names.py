"""Files whose names somebody else dictates, such as nanoGPT's train.bin.

Each is a link to, or a copy of, a file of the dataset, and is made after the manifest is written. Such a name has no
check digits. So the file is tokcore's only if its content is what a kept version had under that name.
"""

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.dataset.history import History, read_history, recorded_history
from tokcore.dataset.manifest import MANIFEST, Manifest, digest_of, read_manifest
from tokcore.shards import shard_format
from tokcore.shards.folder import Folder, StoredFile, aside, lasting_path

_LEAST_LINKED_BYTES = 1 << 20  # A smaller file is copied, so that editing it cannot damage the dataset.


def store(folder: Folder, name: str, data: bytes) -> StoredFile:
    """Writes a private file. Put it into the manifest's `fixed_names`, and the commit copies it to `name`."""
    return folder.write(lasting_path(StoredFile(name, len(data), digest_of(data))), data)


def required_by(manifest: Manifest) -> list[str]:
    """The names that the format's trainer reads. Under any other name, somebody else's file is simply left alone."""
    format = shard_format(manifest.format)
    if not format.fixed_name:
        return []
    return [*map(format.fixed_name, manifest.splits), *format.other_files(manifest.own_tokenizer.vocab_size)]


def require_room(folder: Folder, wanted: Manifest) -> None:
    """Refuses, before any work, if somebody else's file has a name that the dataset needs."""
    taken = [name for name in required_by(wanted) if storage.stat(folder.at(name))]
    history = read_history(folder)[0] if taken and storage.stat(folder.at(MANIFEST)) else recorded_history(folder)
    for name in taken:
        if not _our_digest(folder, history, name):
            raise DatasetError(
                f"{folder.at(name)} is not a file that tokcore wrote, or it was changed since. "
                "Move it away, or give another --output."
            )


def put_in_place(folder: Folder, history: History) -> None:
    """Makes the fixed names those of the published manifest. The caller holds the lease."""
    wanted, placed = _published(folder, history), {}
    for name in sorted({name for entry in history.entries for name in entry.fixed_names}):
        path, file = folder.at(name), wanted.get(name)
        ours = _our_digest(folder, history, name)
        if not ours and storage.stat(path):
            continue
        if file is None:
            storage.remove(path)
            continue
        if ours != file.sha256 and file.path != name:
            folder.copy(folder.at(file.path), name, may_link=file.bytes >= _LEAST_LINKED_BYTES)
        if found := storage.stat(path):
            placed[name] = file.sha256, found
    if placed != history.placed:
        storage.sync_folder(folder.root)
        history.placed = placed
        history.save(folder)


def misplaced(folder: Folder, manifest: Manifest) -> list[str]:
    """The names under which the trainer would not find this manifest's files. It reads them whole."""
    files = ((name, manifest.fixed_names.get(name)) for name in required_by(manifest))
    plain = Folder(folder.root)
    return [name for name, file in files if file and plain.fault_of(msgspec.structs.replace(file, path=name))]


def _published(folder: Folder, history: History) -> dict[str, StoredFile]:
    return read_manifest(folder).with_fixed_names if history.entries[-1].fixed_names else {}


def _our_digest(folder: Folder, history: History, name: str) -> str | None:
    """The file's SHA-256, or None unless it is there and is tokcore's."""
    if (found := storage.stat(folder.at(name))) is None:
        return None
    digest, then = history.placed.get(name, (None, None))
    if found != then:
        digest = storage.sha256_of(folder.at(name))
    return digest if any(entry.fixed_names.get(name) == digest for entry in history.entries) else None


# An older dataset has such files under their fixed names alone.


def keep_aside(folder: Folder, history: History) -> None:
    """Gives each a lasting name, before a commit passes its fixed name on."""
    for name, file in _published(folder, history).items():
        if name == file.path and _our_digest(folder, history, name) == file.sha256:
            folder.copy(folder.at(file.path), aside(lasting_path(file)))


def with_lasting_paths(manifest: Manifest) -> Manifest:
    """The manifest as it can be published again."""
    names = {
        name: msgspec.structs.replace(file, path=lasting_path(file)) for name, file in manifest.with_fixed_names.items()
    }
    return msgspec.structs.replace(
        manifest,
        shards=[msgspec.structs.replace(shard, path=lasting_path(shard.files[0])) for shard in manifest.shards],
        other_files=[file for file in manifest.other_files if file.path not in names],
        fixed_names=names,
    )
