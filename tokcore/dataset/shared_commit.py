"""Publishing in stages that a cluster's workers share. Any task may run twice, and even after a later stage."""

import contextlib
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

import msgspec

from tokcore import storage
from tokcore.core.errors import TokcoreError
from tokcore.dataset import lease
from tokcore.dataset.fixed_names import claim, claims_in, find_our_files, is_fixed_name
from tokcore.dataset.inventory import Hashes, Inventory
from tokcore.dataset.manifest import Manifest, find_manifest
from tokcore.dataset.paging import manifest_json, paged_if_large
from tokcore.dataset.publishing import delete, find_waiting, may_be_ours, move_in, publish, replace_manifest, sweep
from tokcore.dataset.spans import Extent, Span, cut_spans
from tokcore.shards.entry import StoredFile
from tokcore.shards.folder import WORK, Folder, is_own_path, own_path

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

    def spans(self) -> Iterator[Span]:
        path = self.folder.at(self._work_file("spans"))
        if storage.stat(path) or not self.is_published():  # Or else `finish` has run.
            yield from map(msgspec.json.Decoder(Span).decode, storage.read_lines(path))

    def find_moves(self, span: Span) -> Iterator[list[StoredFile]]:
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

    def find_stale(self, span: Span) -> Iterator[list[str]]:
        """It leaves the commit's own files, and claims, to `finish`."""
        folder = self.folder
        if storage.stat(folder.at(self.plan)):
            raise TokcoreError(f"The manifest of {self.root} is not written yet, so nothing there is stale.")
        listed = Hashes(file.path for file in span.wanted(folder))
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
