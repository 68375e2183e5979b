"""Which versions are kept, which files they need, and the disk that those take.

A file that a commit replaces is moved `aside`, and is deleted when no kept version lists it. Reading every manifest
to learn that would cost as many times the dataset as there are versions. So each version gets a list, made once, of
the files that the next kept one lacks. The newest manifest and those lists name all that is needed.
"""

import time
from collections.abc import Collection, Iterator
from itertools import chain, pairwise

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.core.options import json_digest
from tokcore.dataset.history import Entry, History, kept_manifest
from tokcore.dataset.inventory import HashedSet, PathRange, whole_folder
from tokcore.dataset.versions import KEEP_DAYS, PinnedFolder
from tokcore.shards.folder import VERSIONS, Folder, StoredFile, aside, is_own_path, lasting_path, own_path

DAY = 24 * 3600
_PAGES_AT_ONCE = 16


def expired(history: History, keep_days: float = KEEP_DAYS) -> list[Entry]:
    """The days count from when a version was replaced, since a trainer may have opened it until then."""
    tagged = [history.versions[number] for number in history.tags.values()]
    limit = time.time() - keep_days * DAY
    return [each for each in history.entries[:-1] if each.replaced and each.replaced <= limit and each not in tagged]


def forget(folder: Folder, history: History, leaving: Collection[Entry]) -> dict[str, int]:
    """Takes entries out of the history, and gives the files that nothing needs any more, with their sizes.

    The caller holds the lease, and deletes them. If it dies first, the next call finds them again.
    """
    before = msgspec.json.encode(history)
    history.entries = [each for each in history.entries if each not in leaving]
    history.tags = {name: number for name, number in history.tags.items() if number in history.versions}
    needs = needs_of(folder, history)
    unneeded = {}
    for entry in history.entries:
        entry.bytes = 0
    for name, found in storage.iter_files(folder.at(VERSIONS)):
        if holder := next((entry for entry, needed in needs if name in needed), None):
            holder.bytes += found.size
        elif is_own_path(name):
            unneeded[aside(name)] = found.size
    if msgspec.json.encode(history) != before:
        history.save(folder)
    return unneeded


def needs_of(folder: Folder, history: History) -> list[tuple[Entry, HashedSet]]:
    """For each entry, the newest first, the files that are kept for it. A collision would only spare a file."""
    newest = history.entries[-1]
    needs = [(older, HashedSet(_kept_for(folder, older, newer))) for older, newer in pairwise(history.entries)]
    return [(newest, HashedSet([newest.manifest_name])), *reversed(needs)]


def _kept_for(folder: Folder, older: Entry, newer: Entry) -> Iterator[str]:
    """The files of `older` that `newer` lacks, and the two that say so. The first call writes their list."""
    name = own_path("replaced", json_digest((older.manifest, newer.manifest))) + ".jsonl"
    if not storage.stat(folder.at(aside(name))):
        old, new = _span_of(folder, older), _span_of(folder, newer)
        held = HashedSet(map(lasting_path, _files_apart(folder, new, old)))
        with folder.draft() as draft:
            for path in map(lasting_path, _files_apart(folder, old, new)):
                if path not in held:
                    draft.write(msgspec.json.encode(path) + b"\n")
            draft.keep(folder.at(aside(name)))
    yield from (name, older.manifest_name)
    yield from map(msgspec.json.Decoder(str).decode, storage.read_lines(folder.at(aside(name))))


def _span_of(folder: Folder, entry: Entry) -> PathRange:
    manifest = kept_manifest(folder, entry)
    return whole_folder(manifest) if manifest else PathRange()


def _files_apart(folder: Folder, span: PathRange, other: PathRange) -> Iterator[StoredFile]:
    """Those of `span`, but for what the pages list that `other` has too. Such pages are not read."""

    def files_in(part: PathRange) -> list[StoredFile]:
        try:
            return list(part.wanted(PinnedFolder(folder.root)))
        except DatasetError:  # A version that has lost a page must not stop every later run.
            return []

    yield from span.files
    shared = {page.path for pages in other.pages.values() for page in pages}
    parts = [
        PathRange(pages={name: [page]})
        for name, pages in span.pages.items()
        for page in pages
        if page.path not in shared
    ]
    for start in range(0, len(parts), _PAGES_AT_ONCE):
        yield from chain(*storage.for_each(folder.root, files_in, parts[start : start + _PAGES_AT_ONCE]))
