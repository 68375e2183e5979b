"""A large dataset keeps the lists of its manifest in pages: JSON Lines files, each read only when it is needed."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, TypeVar, overload

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, cause_of
from tokcore.shards.folder import PRIVATE, Folder, Shard, StoredFile, own_path

PAGES = f"{PRIVATE}/pages"
PAGE_ENTRIES = 1000  # On average.
_PAGES_KEPT = 32
_PAGES_AT_ONCE = 8

Entry = TypeVar("Entry")


class SplitSize(msgspec.Struct, frozen=True, gc=False):
    records: int = 0
    tokens: int = 0
    shards: int = 0


class Page(StoredFile, frozen=True, gc=False, omit_defaults=True):
    entries: int
    # Of a page of shards: enough to find the page of a record without reading any.
    splits: dict[str, SplitSize] = msgspec.field(default_factory=dict)


class Pages(msgspec.Struct, frozen=True):
    """The pages of each list, in order."""

    receipts: list[StoredFile] = []
    other_files: list[Page] = []
    drop_lists: list[Page] = []
    inputs: list[Page] = []
    shards: list[Page] = []
    sections: list[StoredFile] = []  # Of a run: an index of what each section adds up to, and the files that it names.

    def files(self) -> Iterator[StoredFile]:
        return chain(*msgspec.structs.astuple(self))

    @classmethod
    def joined(cls, parts: Iterable["Pages"]) -> "Pages":
        return cls(*(list(chain(*lists)) for lists in zip(*map(msgspec.structs.astuple, parts), strict=True)))


@dataclass(init=False)
class Paged(Sequence[Entry]):
    """One list. With a `split`, it has only the shards of that split.

    As JSON it is just these two fields, so a fingerprint can cover the entries with no page read.
    """

    pages: list[Page]
    split: str | None

    def __init__(self, folder: Folder, pages: Sequence[Page], kind: type[Entry], split: str | None = None) -> None:
        self.folder, self._kind, self.split = folder, kind, split
        self.pages = [page for page in pages if split is None or split in page.splits]
        lengths = (page.entries if split is None else page.splits[split].shards for page in self.pages)
        self.starts = [0, *accumulate(lengths)]
        self._kept: dict[int, list[Entry]] = {}

    def __len__(self) -> int:
        return self.starts[-1]

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        number = bisect_right(self.starts, index) - 1
        return self.page(number)[index - self.starts[number]]

    def __iter__(self) -> Iterator[Entry]:
        for start in range(0, len(self.pages), _PAGES_AT_ONCE):
            pages = self.pages[start : start + _PAGES_AT_ONCE]
            yield from chain(*storage.for_each(self.folder.root, self._read, pages))

    def page(self, number: int) -> list[Entry]:
        if (entries := self._kept.get(number)) is None:
            entries = self._read(self.pages[number])
            # Replaced and never changed, so that threads and forked processes need no lock.
            self._kept = dict([*self._kept.items(), (number, entries)][-_PAGES_KEPT:])
        return entries

    def _read(self, page: Page) -> list[Entry]:
        try:
            data = self.folder.reach(page.path, storage.read_bytes)
            if hashlib.sha256(data).hexdigest() != page.sha256:
                raise ValueError("its SHA-256 is not the manifest's")
            entries: list[Any] = msgspec.json.Decoder(self._kind).decode_lines(data)
            if len(entries) != page.entries or page.splits != (split_sizes(entries) if self._kind is Shard else {}):
                raise ValueError("it does not hold what the manifest says")
        except FileNotFoundError:
            raise DatasetError(f"{self.folder.at(page.path)} is missing. Run its job again.") from None
        except ValueError as error:
            raise DatasetError(
                f"{self.folder.at(page.path)} is damaged: {cause_of(error)}. Delete that file and run the job again."
            ) from error
        return entries if self.split is None else [each for each in entries if each.split == self.split]


def split_sizes(shards: Iterable[Shard]) -> dict[str, SplitSize]:
    sums: dict[str, tuple[int, int, int]] = {}
    for shard in shards:
        records, tokens, count = sums.get(shard.split, (0, 0, 0))
        sums[shard.split] = records + shard.records, tokens + shard.tokens, count + 1
    return {split: SplitSize(*each) for split, each in sums.items()}


def size_of(shards: Sequence[Shard]) -> SplitSize:
    """It reads no page."""
    if isinstance(shards, Paged):
        sizes = [size for page in shards.pages for name, size in page.splits.items() if shards.split in (None, name)]
    else:
        sizes = list(split_sizes(shards).values())
    return SplitSize(sum(each.records for each in sizes), sum(each.tokens for each in sizes), len(shards))


def write_page(folder: Folder, name: str, entries: Sequence[Any]) -> list[Page]:
    """`name` is the manifest's key. No entries make no page."""
    if not entries:
        return []
    file = store_page(folder, name, msgspec.json.Encoder().encode_lines(entries))
    return [Page(file.path, file.bytes, file.sha256, len(entries), split_sizes(entries) if name == "shards" else {})]


def store_page(folder: Folder, name: str, data: bytes) -> StoredFile:
    """A rerun finds most of its pages there already, and writes only the others."""
    sha256 = hashlib.sha256(data).hexdigest()
    file = StoredFile(own_path(f"{PAGES}/{name}", sha256) + ".jsonl", len(data), sha256)
    return folder.write(file.path, data) if folder.fault_of(file) else file
