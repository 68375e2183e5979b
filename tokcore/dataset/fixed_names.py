"""nanoGPT wants train.bin, val.bin and meta.pkl.

Such a name has no check digits, so only the content shows who wrote it.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.dataset.manifest import Manifest
from tokcore.shards import shard_format
from tokcore.shards.folder import STAGED, WORK, Folder, is_own_path, own_path

_CLAIMS = f"{WORK}/claims"

FolderContents = Mapping[str, storage.Stat]


def _claim_path(name: str, sha256: str) -> str:
    return own_path(f"{_CLAIMS}/{name}", sha256) + ".tmp"


def claims_in(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.startswith(f"{_CLAIMS}/") and is_own_path(path)]


def staged_in(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if re.fullmatch(rf"{STAGED}/[\w-]+\.(bin|pkl)", path)]


def is_fixed_name(path: str) -> bool:
    return "/" not in path and path.endswith((".bin", ".pkl"))


def claim(folder: Folder, hashes: Mapping[str, str]) -> list[str]:
    """Vouches for files that a commit is about to move in or to leave behind, in case it dies. Gives the claims."""
    return [folder.write(_claim_path(name, sha256), b"").path for name, sha256 in hashes.items()]


def is_swapping(folder: Folder) -> bool:
    """Whether a commit has begun to swap such files, and not finished."""
    with contextlib.suppress(TokcoreError):
        return bool(storage.list_files(folder.at(_CLAIMS)))
    return True


def our_files(folder: Folder, published: Manifest | None, paths: Collection[str]) -> dict[str, str]:
    """Those of `paths` that have a fixed name and are still as tokcore wrote them, each with its SHA-256."""
    vouched = _vouched(published, paths)
    names = set(map(_claimed_name, vouched)).intersection(paths)
    hashes = {name: storage.sha256_of(folder.at(name)) for name in sorted(names)}
    return {name: sha256 for name, sha256 in hashes.items() if _claim_path(name, sha256) in vouched}


def find_our_files(folder: Folder, published: Manifest | None) -> dict[str, str]:
    """The same, with no listing of the whole folder."""
    claims = [f"{_CLAIMS}/{name}" for name in storage.list_files(folder.at(_CLAIMS))]
    present = [name for name in map(_claimed_name, _vouched(published, claims)) if storage.stat(folder.at(name))]
    return our_files(folder, published, [*claims, *present])


def _vouched(published: Manifest | None, paths: Iterable[str]) -> set[str]:
    files = published.files() if published and shard_format(published.format).fixed_name else ()
    return {*claims_in(paths), *(_claim_path(file.path, file.sha256) for file in files if is_fixed_name(file.path))}


def _claimed_name(claim: str) -> str:
    return claim.removeprefix(f"{_CLAIMS}/").rpartition("-")[0]


def require_room(folder: Folder, wanted: Manifest, published: Manifest | None, listing: FolderContents) -> None:
    format = shard_format(wanted.format)
    if not format.fixed_name:
        return
    ours = our_files(folder, published, listing)
    for name in [*map(format.fixed_name, wanted.splits), *format.other_files(wanted.tokenizer.vocab_size)]:
        if name in listing and name not in ours:
            raise DatasetError(
                f"{folder.at(name)} is not a file that tokcore wrote, or it was changed since. "
                "Move it away, or give another --output."
            )
