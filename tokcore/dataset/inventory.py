"""What an output folder holds, from one listing, in little enough memory for ten million files.

A bucket's folder can also be cut into spans, which are ranges of paths, so that many workers each list one.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from tokcore import storage
from tokcore.core.errors import DatasetError, plural
from tokcore.dataset import pages
from tokcore.dataset.manifest import LISTS, Manifest, files_in
from tokcore.dataset.pages import Page, Paged
from tokcore.shards import shard_format
from tokcore.shards.folder import PRIVATE, STAGED, Folder, StoredFile, aside, staged

Listing = Iterable[tuple[str, storage.Stat]]
Extent = tuple[str, str]  # The first and the last path that a page lists in one folder.

_EXTENTS_A_SPAN = 4
_MOST_READS_AN_EXTENT = 8
_WITH_FILES = ("other_files", "drop_lists", "shards")


def listing_of(folder: Folder, home: str) -> Listing:
    """The files below `home`, by their paths in the folder."""
    return ((f"{home}/{name}", stat) for name, stat in storage.iter_files(folder.at(home)))


class HashedSet:
    """A set that keeps only a 64-bit hash of each member, in a tenth of a real one's memory."""

    def __init__(self, members: Iterable[Hashable]) -> None:
        self._hashes = array("q", map(hash, members))
        np.frombuffer(self._hashes, np.int64).sort()

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, member: Hashable) -> bool:
        wanted = hash(member)
        place = bisect_left(self._hashes, wanted)
        return place < len(self._hashes) and self._hashes[place] == wanted


class Inventory:
    def __init__(self, listing: Listing, remember: Callable[[str], bool]) -> None:
        """`paths` gets those that `remember` picks. Of the others, only a hash with their size is kept."""
        self.paths: list[str] = []

        def sized() -> Iterator[tuple[str, int]]:
            for path, found in listing:
                if remember(path):
                    self.paths.append(path)
                yield path, found.size

        self._files = HashedSet(sized())
        self.count = len(self._files)

    def is_in_place(self, file: StoredFile) -> bool:
        return (file.path, file.bytes) in self._files

    def is_waiting(self, file: StoredFile) -> bool:
        return (path := staged(file.path)) != file.path and (path, file.bytes) in self._files

    def is_aside(self, file: StoredFile) -> bool:
        return (aside(file.path), file.bytes) in self._files

    def has(self, file: StoredFile) -> bool:
        """Whether the file is whole, in its place or waiting for the commit."""
        return self.is_in_place(file) or self.is_waiting(file)


def require_no_foreign_shards(folder: Folder, format: str, foreign_files: Iterable[str]) -> None:
    """Of other people's files in the splits' folders, refuses those that a trainer's glob would take for shards."""
    suffixes = shard_format(format).writer.suffixes
    if found := sorted(path for path in foreign_files if path.endswith(suffixes)):
        others = f" and {plural(len(found) - 1, 'more file')}" if found[1:] else ""
        raise DatasetError(
            f"tokcore did not write {folder.at(found[0])}{others}, which a trainer would read along with the shards. "
            f"Nothing was published. Move {'them' if others else 'it'} out of that folder, and run the command again."
        )


class PathRange(msgspec.Struct):
    """A span: the paths from `start` to just before `end`, and where to find all the dataset's files among them."""

    start: str = ""
    end: str | None = None
    files: list[StoredFile] = []
    pages: dict[str, list[Page]] = {}  # By the list that they belong to.

    def holds(self, path: str) -> bool:
        return self.start <= path and (self.end is None or path < self.end)

    def wanted(self, folder: Folder) -> Iterator[StoredFile]:
        yield from self.files
        for name, own in self.pages.items():
            yield from (file for file in files_in(name, Paged(folder, own, LISTS[name])) if self.holds(file.path))

    def listing_with_staged(self, folder: Folder) -> Listing:
        """The staged files come first, so that one which is moved meanwhile is seen in one place or the other."""
        in_place = folder.listing(self.start, self.end)
        is_everything = not self.start and self.end is None
        is_private = self.start.startswith(f"{PRIVATE}/") and (self.end or "").startswith(f"{PRIVATE}/")
        if is_everything or is_private or not (self.files or self.pages):
            return in_place
        end = f"{STAGED}/{self.end}" if self.end else f"{STAGED}0"  # "0" follows "/".
        return chain(storage.iter_between(folder.root, f"{STAGED}/{self.start}", end), in_place)


def extents_of(name: str, entries: Iterable[Any]) -> list[Extent]:
    """Of one page of the list `name`."""
    by_folder: dict[str, list[str]] = {}
    for file in files_in(name, entries):
        by_folder.setdefault(file.path.rpartition("/")[0], []).append(file.path)
    return [(min(paths), max(paths)) for paths in by_folder.values()]


def whole_folder(manifest: Manifest) -> PathRange:
    """The one span that covers every path."""
    if manifest.pages is None:
        return PathRange(files=list(manifest.files()))
    lists = {name: getattr(manifest.pages, name) for name in _WITH_FILES}
    return PathRange(files=[*manifest.files_outside_lists(), *manifest.pages.files()], pages=lists)


def cut_spans(
    folder: Folder, manifest: Manifest, extents: Mapping[str, Sequence[Extent]], more_cuts: Iterable[str] = ()
) -> list[PathRange]:
    """Spans that cover every possible path once. `extents` is by the path of a page, and spares reading that page.

    `more_cuts` lie among files that the manifest does not list, if those are many.
    """
    whole = whole_folder(manifest)
    if not storage.lists_ranges(folder.root):  # A local folder cannot be listed in parts.
        return [whole]
    reaches = [
        (extent, name, page)
        for name, own in whole.pages.items()
        for page in own
        for extent in extents.get(page.path) or extents_of(name, Paged(folder, [page], LISTS[name]))
    ]
    cuts = _cuts([extent for extent, _, _ in reaches])
    cuts += sorted(file.path for file in whole.files)[:: _EXTENTS_A_SPAN * pages.PAGE_ENTRIES][1:]
    starts = ["", *sorted({*cuts, *map(staged, cuts), *more_cuts})]
    spans = [PathRange(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
    for file in whole.files:
        spans[bisect_right(starts, file.path) - 1].files.append(file)
    for (first, last), name, page in reaches:
        for span in spans[bisect_right(starts, first) - 1 : bisect_right(starts, last)]:
            if span.pages.setdefault(name, [])[-1:] != [page]:
                span.pages[name].append(page)
    return spans


def _cuts(extents: Sequence[Extent]) -> list[str]:
    """Names mostly sort as the input does. Where they do not, there are fewer spans, or each would read every page."""
    cuts = sorted(first for first, _ in extents)[::_EXTENTS_A_SPAN]
    while sum(bisect_right(cuts, b) - bisect_right(cuts, a) for a, b in extents) > _MOST_READS_AN_EXTENT * len(extents):
        cuts = cuts[::2]
    return cuts
