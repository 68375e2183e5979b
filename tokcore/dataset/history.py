"""A dataset's history: the numbers, times and tags of its kept versions, in one file beside the manifest.

manifest.json alone decides what is published. A commit records the old manifest before it writes the new one, and the
new one afterwards. So the file lacks at most the newest manifest, as it does after a kill or in an older dataset, and
`read_history` then adds that entry by itself.
"""

import time
from typing import Any

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, StorageError, cause_of
from tokcore.core.options import that_are_set
from tokcore.dataset.manifest import (
    MANIFEST,
    Manifest,
    digest_of,
    manifest_json,
    no_dataset,
    parse_manifest,
    read_if_intact,
)
from tokcore.shards.folder import VERSIONS, Folder, aside, own_path, require_inside

HISTORY = f"{VERSIONS}/history.json"


class Entry(msgspec.Struct, kw_only=True):
    """One published manifest. Where only facts such as the input's paths changed, several have the same version."""

    version: int
    parent: int | None  # The version that it replaced.
    same_as: int | None  # An earlier version with the very same manifest, as after a rollback.
    time: float | None  # When the version was published, in seconds since 1970. None until it is recorded.
    replaced: float | None = None
    manifest: str  # Its SHA-256.
    records: int
    tokens: int
    shards: int
    bytes: int = 0  # Of the files that are kept for it, and for no later version.
    fixed_names: dict[str, str] = {}  # The SHA-256 of each such file.

    def __post_init__(self) -> None:
        for name in (self.manifest_name, *self.fixed_names):
            require_inside(name)

    @property
    def manifest_name(self) -> str:
        """Of the manifest's copy, which is kept `aside` from the start."""
        return own_path("manifest", self.manifest) + ".json"


class History(msgspec.Struct):
    entries: list[Entry] = []  # The oldest first.
    tags: dict[str, int] = {}
    # For each file with a fixed name, its SHA-256 and its `Stat` when it was put there, which spare reading it.
    placed: dict[str, tuple[str, storage.Stat]] = {}

    @property
    def newest(self) -> int:
        return self.entries[-1].version if self.entries else 0

    @property
    def versions(self) -> dict[int, Entry]:
        """The last entry of each, which is the one that readers get."""
        return {entry.version: entry for entry in self.entries}

    def tags_of(self, version: int) -> list[str]:
        return sorted(name for name, number in self.tags.items() if number == version)

    def save(self, folder: Folder) -> None:
        """The caller holds the lease."""
        folder.write(HISTORY, msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        storage.sync_folder(folder.at(VERSIONS))


def recorded_history(folder: Folder, to_change: bool = False) -> History:
    """As the file has it, so perhaps without the newest version."""
    path = folder.at(HISTORY)
    try:
        return msgspec.json.decode(storage.read_bytes(path), type=History)
    except (FileNotFoundError, StorageError) as error:
        # A writer who took a refusal for no history would clear every kept version.
        if isinstance(error, FileNotFoundError) or (storage.may_be_missing(error) and not to_change):
            return History()
        raise
    except ValueError as error:
        raise DatasetError(
            f"{path} is damaged: {cause_of(error)}. Restore it, or delete it and lose all versions but the newest."
        ) from error


def read_history(folder: Folder, to_change: bool = False) -> tuple[History, bytes]:
    """The history, whose last entry is the published manifest, and that manifest's JSON. It writes nothing."""
    history = recorded_history(folder, to_change)
    while True:
        if (json := manifest_json(folder)) is None:
            raise no_dataset(folder)
        if history.entries and history.entries[-1].manifest == digest_of(json):
            return history, json
        before, history = history, recorded_history(folder, to_change)
        if history == before:  # Or else a commit came between the two reads.
            history.entries.append(next_entry(folder, history, json))
            return history, json


def next_entry(folder: Folder, history: History, json: bytes) -> Entry:
    manifest, digest = parse_manifest(folder, json), digest_of(json)
    fixed_names = {name: file.sha256 for name, file in manifest.with_fixed_names.items()}
    before = kept_manifest(folder, history.entries[-1]) if history.entries else None
    if before and _content(before) == _content(manifest):
        return msgspec.structs.replace(history.entries[-1], manifest=digest, fixed_names=fixed_names)
    return Entry(
        version=history.newest + 1,
        parent=history.newest or None,
        same_as=next((each.version for each in history.entries if each.manifest == digest), None),
        time=None,
        manifest=digest,
        records=manifest.counts.written,
        tokens=manifest.counts.tokens,
        shards=len(manifest.shards),
        fixed_names=fixed_names,
    )


def _content(manifest: Manifest) -> tuple[Any, ...]:
    """What tells two versions apart. Where the input and the tokenizer lie, and their files' times, do not."""
    options = that_are_set(manifest.options | {"tokenizer": manifest.tokenizer and manifest.tokenizer.sha256})
    return manifest.shards, manifest.counts, options, that_are_set((manifest.export or {}).get("options", {}))


def kept_json(folder: Folder, entry: Entry) -> bytes | None:
    """None if the copy of its manifest is gone or damaged."""
    return read_if_intact(Folder(folder.root), aside(entry.manifest_name), entry.manifest)


def kept_manifest(folder: Folder, entry: Entry) -> Manifest | None:
    json = kept_json(folder, entry)
    return None if json is None else parse_manifest(folder, json)


def time_of(folder: Folder, entry: Entry) -> float:
    return entry.time or storage.modified(folder.at(MANIFEST))


def record_published(folder: Folder, is_fresh: bool = False) -> History:
    """Adds the published manifest to the history, unless it is there. The caller holds the lease."""
    history, json = read_history(folder, to_change=True)
    *earlier, entry = history.entries
    if not storage.stat(folder.at(aside(entry.manifest_name))):
        folder.write(aside(entry.manifest_name), json)
    if entry.time is None or (earlier and earlier[-1].replaced is None):
        entry.time = entry.time or (time.time() if is_fresh else time_of(folder, entry))
        if earlier:
            earlier[-1].replaced = time.time()
        history.save(folder)
    return history
