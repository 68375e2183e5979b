"""The files that a dataset's records were first read from, which their `_source` names.

They are its inputs, unless it read a dataset of text. Then it keeps that dataset's list of them in a file of its own.
"""

from collections.abc import Iterable, Iterator

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.dataset.manifest import CountedFile, Manifest
from tokcore.shards.folder import PRIVATE, Folder, StoredFile

_STEM = f"{PRIVATE}/first-files"


def store_first_files(folder: Folder, files: Iterable[CountedFile]) -> StoredFile:
    """It goes among the manifest's `other_files`."""
    return folder.write_lines(_STEM, map(msgspec.json.encode, files))


def first_files(folder: Folder, manifest: Manifest) -> Iterator[CountedFile]:
    has_shards = False
    for file in manifest.inputs:
        if file.shard:
            has_shards = True
        else:
            yield file
    if has_shards and (stored := next((each for each in manifest.other_files if each.path.startswith(_STEM)), None)):
        yield from read_first_files(folder, stored)


def paths_by_name(folder: Folder, manifest: Manifest) -> dict[str, str]:
    return {file.name: file.path for file in first_files(folder, manifest)}


def read_first_files(folder: Folder, stored: StoredFile) -> list[CountedFile]:
    try:
        return msgspec.json.Decoder(CountedFile).decode_lines(folder.reach(stored.path, storage.read_bytes))
    except (FileNotFoundError, ValueError) as error:
        raise DatasetError(
            f"{folder.at(stored.path)} is missing or damaged. Run the job again to repair it."
        ) from error
