"""Files whose names a trainer dictates: nanoGPT wants train.bin, val.bin and meta.pkl.

Every other file has check digits in its name, which show that tokcore wrote it. These have none, and a new one takes
the old one's place before the manifest is written. So such a file is tokcore's only if its content is what the manifest
says, or what a claim says. A claim is an empty file, named after a file and its hash, that a commit leaves beforehand.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.dataset.manifest import Manifest, find_manifest
from tokcore.shards import shard_format
from tokcore.shards.folder import STAGED, WORK, Folder, StoredFile, is_own_path, own_path

_CLAIMS = f"{WORK}/claims"
_FIXED_NAME = re.compile(rf"({STAGED}/)?[\w-]+\.(bin|pkl)")


def may_be_ours(path: str) -> bool:
    """Whether tokcore may have written it. Claims are left out, since they must outlast the files that they name."""
    return not path.startswith(f"{_CLAIMS}/") and (is_own_path(path) or bool(_FIXED_NAME.fullmatch(path)))


def require_room(folder: Folder, wanted: Manifest) -> None:
    """Refuses, before any work, if somebody else's file has a name that the dataset needs."""
    format = shard_format(wanted.format)
    if format.fixed_name:
        names = [*map(format.fixed_name, wanted.splits), *format.other_files(wanted.own_tokenizer.vocab_size)]
        _require_free(folder, names, _our_files(folder, names))


def prepare_swap(folder: Folder, arriving: Sequence[StoredFile], unlisted: Sequence[str]) -> list[str]:
    """Claims the files that a commit is about to move in or to retire. Gives `unlisted` without anybody else's."""
    new = {file.path: file.sha256 for file in arriving if _is_fixed_name(file.path)}
    old = set(filter(_is_fixed_name, unlisted))
    ours = _our_files(folder, old | set(new)) if old or new else {}
    _require_free(folder, new, ours)
    for name, sha256 in (ours | new).items():
        folder.write(_claim_path(name, sha256), b"")
    return [path for path in unlisted if path in ours or path not in old]


def is_swapping(folder: Folder, format: str) -> bool:
    """Whether a commit has begun to swap such files, and not finished. A folder that cannot be listed might be."""
    if not shard_format(format).fixed_name:
        return False
    try:
        return bool(storage.list_files(folder.at(_CLAIMS)))
    except TokcoreError:
        return True


@contextlib.contextmanager
def warning_of_half_swaps(folder: Folder, format: str) -> Iterator[None]:
    """Adds a note to an error or an interruption that leaves the files half swapped."""
    try:
        yield
    except BaseException as error:
        if is_swapping(folder, format):
            error.add_note(
                f"The .bin files in {folder.root} were being swapped, and may not match each other or the manifest. "
                "Run the same command before you train on them."
            )
        raise


def _is_fixed_name(path: str) -> bool:
    return "/" not in path and bool(_FIXED_NAME.fullmatch(path))


def _claim_path(name: str, sha256: str) -> str:
    return own_path(f"{_CLAIMS}/{name}", sha256) + ".tmp"


def _our_files(folder: Folder, names: Collection[str]) -> dict[str, str]:
    """Those of these files that are still as tokcore wrote them, each with its SHA-256."""
    claims = {f"{_CLAIMS}/{name}" for name in storage.list_files(folder.at(_CLAIMS))}
    if (published := find_manifest(folder)) and shard_format(published.format).fixed_name:
        claims |= {_claim_path(file.path, file.sha256) for file in published.files() if file.path in names}
    claimed = {claim.removeprefix(f"{_CLAIMS}/").rpartition("-")[0] for claim in claims}
    present = [name for name in sorted(claimed.intersection(names)) if storage.stat(folder.at(name))]
    hashes = {name: storage.sha256_of(folder.at(name)) for name in present}
    return {name: sha256 for name, sha256 in hashes.items() if _claim_path(name, sha256) in claims}


def _require_free(folder: Folder, names: Iterable[str], ours: Collection[str]) -> None:
    for name in names:
        if name not in ours and storage.stat(folder.at(name)):
            raise DatasetError(
                f"{folder.at(name)} is not a file that tokcore wrote, or it was changed since. "
                "Move it away, or give another --output."
            )
