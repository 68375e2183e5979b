"""One split's shards: which one holds a record, the readers that this process has open, and reading ahead."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.options import json_digest
from tokcore.core.schema import Schema
from tokcore.dataset.first_files import paths_by_name
from tokcore.dataset.manifest import Manifest
from tokcore.dataset.order import Order
from tokcore.dataset.pages import Paged, SplitSize
from tokcore.shards import shard_format
from tokcore.shards.cache import BlockCache, Budget, Kept
from tokcore.shards.files import damaged
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.reader import DECODED, RandomAccess, ShardReader
from tokcore.shards.trainer_columns import for_trainers

# So at most 8,192 shards are open. Each holds up to three memory maps, of the 65,530 that Linux allows a process.
OPEN, _READER_BYTES = Budget(512 << 20), 64 << 10
_MAPPED_PER_BYTE = 512  # The kernel's page tables take 8 bytes for each 4 KiB that have been read.
_PARSED_PER_BYTE = 10  # What a Parquet footer grows by when it is parsed.
_PICKED_AT_ONCE = 4 << 20  # Bytes of a shard, or tokens if it is compressed.

RANGE_BYTES = 8 << 20
_RANGE_RECORDS = 1 << 19  # Or else a range of tiny records would need far more of the index than of the ids.
_GROWTH = 16  # The next range is this many times what has been read in order, so a short look stays cheap.
# Reading in order may step over records, as ranks and a DataLoader's workers do. Up to these limits, fetching
# those too is quicker than another request.
_MOST_STRIDE, _MOST_SKIPPED_BYTES = 16, 256 << 10


class ShardIndex:
    """All that the reader knows of a split's shards. They count from 0, in the order of their records."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str) -> None:
        shards = self._shards = manifest.splits.get(split, [])
        self._paged = shards if isinstance(shards, Paged) else None
        parts = shards if self._paged is None else [page.splits[split] for page in self._paged.pages]
        self._starts = _starts_of(parts)  # The first record of each page, or with no pages of each shard.
        self._starts_in_page: dict[int, array[int]] = {}
        self.records = self._starts[-1]

    @cached_property
    def identity(self) -> str:
        """Checkpoints hold this, so for the same shards it must be the same in every release."""
        return json_digest(self._shards)

    def locate(self, record: int) -> tuple[int, int]:
        """The number of the shard that holds a record, and the record's row in it. Every read calls this."""
        number = bisect_right(self._starts, record) - 1
        record -= self._starts[number]
        if self._paged is None:
            return number, record
        if (starts := self._starts_in_page.get(number)) is None:
            starts = self._starts_in_page[number] = array("q", _starts_of(self._paged.page(number)))
        within = bisect_right(starts, record) - 1
        return self._paged.starts[number] + within, record - starts[within]

    def entry(self, number: int) -> Shard:
        return self._shards[number]


def _starts_of(parts: Iterable[Shard | SplitSize]) -> list[int]:
    return [0, *accumulate(each.records for each in parts)]


class OpenShards:
    """Safe for several threads, and across a fork."""

    def __init__(self, folder: Folder, manifest: Manifest, split: str, cache: tuple[str, int] | None) -> None:
        self.folder, self.manifest, self.index = folder, manifest, ShardIndex(folder, manifest, split)
        self.is_remote = storage.is_remote(folder.root)
        self._format, self._contents = shard_format(manifest.format), manifest.contents
        self.rows_are_padded = bool(manifest.packed_to and not (manifest.export or {})["options"].get("no_pad"))
        # Any id would do, since neither attention nor the loss sees padding.
        markers = (manifest.tokenizer.pad_id, manifest.tokenizer.eos_id) if manifest.tokenizer else ()
        self.pad_id = next((each for each in markers if isinstance(each, int)), 0)
        self._access = RandomAccess(Kept(DECODED), BlockCache(*cache) if cache and self.is_remote else None)
        self._readers = Kept(OPEN)

    def record(self, number: int) -> dict[str, Any]:
        shard, row = self.index.locate(number)
        return self.reader(shard).record(row)

    def origins(self, number: int) -> list[dict[str, Any]]:
        shard, row = self.index.locate(number)
        if (found := self._open(shard).origins(row, row + 1)) is None:
            return []
        names, lines = found["source"].to_pylist(), found["line"].to_pylist()
        return [{"source": self._paths.get(name, name), "line": line} for name, line in zip(names, lines, strict=True)]

    @cached_property
    def _paths(self) -> dict[str, str]:
        return paths_by_name(self.folder, self.manifest)

    def schema_at(self, number: int) -> Schema:
        """That of a record. In an older dataset only its shard can tell."""
        return self._contents.schema or self.reader(self.index.locate(number)[0]).schema

    @property
    def schema(self) -> Schema:
        return self.schema_at(0) if self.index.records else self._contents.schema or Schema()

    def reader(self, shard: int) -> ShardReader:
        return self._readers.get(shard) or self._readers.load(shard, lambda: self._open_and_weigh(shard))

    def stretches(self, rows: range, size: int) -> Iterator[tuple[pa.RecordBatch, Schema]]:
        """Consecutive records as a trainer gets them, `size` at a time."""
        reader_of = lru_cache(1)(self._open)  # Readers of its own, since `read` keeps a row group in them.
        for start in rows[::size]:
            stop, parts = min(start + size, rows.stop), []
            while start < stop:
                shard, row = self.index.locate(start)
                reader = reader_of(shard)
                parts.append(reader.read(row, min(row + stop - start, reader.shard.records), reader.trainers_columns))
                start += len(parts[-1])
            yield for_trainers(parts[0] if len(parts) == 1 else pa.concat_batches(parts), reader.schema), reader.schema

    def picked(self, numbers: range | np.ndarray) -> Iterator[pa.RecordBatch]:
        """The records with these ascending numbers as a trainer gets them, a few megabytes at a time."""
        done, reader_of = 0, lru_cache(1)(self._open)
        while done < len(numbers):
            first = int(numbers[done])
            shard, row = self.index.locate(first)
            reader = reader_of(shard)
            entry = reader.shard
            most = max(1, _PICKED_AT_ONCE * entry.records // max(entry.bytes, entry.tokens, 1))
            part = numbers[done : bisect_left(numbers, first + min(most, entry.records - row), done)]
            rows = np.arange(0, part.stop - first, part.step) if isinstance(part, range) else part - first
            records = reader.read(row, row + int(rows[-1]) + 1, reader.trainers_columns)
            yield for_trainers(records if len(records) == len(rows) else records.take(rows), reader.schema)
            done += len(rows)

    def _open_and_weigh(self, shard: int) -> tuple[ShardReader, int]:
        reader = self._open(shard, self._access)
        mapped = 0 if self.is_remote else sum(file.size for file in reader.files.values())
        footers = sum(table.footer_bytes for table in reader.tables)
        return reader, max(_READER_BYTES, mapped // _MAPPED_PER_BYTE + footers * _PARSED_PER_BYTE)

    def _open(self, shard: int, access: RandomAccess | None = None) -> ShardReader:
        entry = self.index.entry(shard)
        try:
            return self._format.reader(self.folder, entry, self._contents, access)
        except (OSError, pa.ArrowInvalid) as error:
            if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
                raise  # The machine's fault, not the file's.
            raise damaged(entry.path) from error


class _Range(NamedTuple):
    shard: int
    rows: range
    ids_of: Callable[[int], np.ndarray | None]


class Fetcher:
    """Reads a view's records from an object store: in large ranges if they come in order, and else many at once.

    Threads may share one. At worst they spoil its guess at what comes next.
    """

    def __init__(self, shards: OpenShards, order: Order) -> None:
        self._shards = shards
        # Reading ahead stops at the view's ends.
        self._ends = sorted((order.rows[0], order.rows[-1])) if order.rows and not order.shuffles else None
        self._range: _Range | None = None
        self._first = self._jump = self._equal_jumps = 0

    def records(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        if not numbers:
            return []
        step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
        in_order = step and list(numbers) == list(range(numbers[0], numbers[0] + step * len(numbers), step))
        if not in_order or not self._is_close(numbers[0], 1, abs(step)):
            return list(storage.for_each(self._shards.folder.root, self._shards.record, numbers))
        reach = self._reach(numbers)
        return [self._record(number, reach) for number in numbers]

    def _bytes_a_record(self, shard: int) -> float:
        entry = self._shards.index.entry(shard)
        return max(1.0, entry.bytes / entry.records)

    def _is_close(self, near: int, wanted: int, among: int) -> bool:
        skipped = (among - wanted) * self._bytes_a_record(self._shards.index.locate(near)[0])
        return among <= _MOST_STRIDE * wanted and skipped <= _MOST_SKIPPED_BYTES

    def _reach(self, numbers: Sequence[int]) -> int:
        """The furthest record that is worth fetching now. Calls that begin equally far apart are taken to go on so."""
        jump = numbers[0] - self._first
        self._equal_jumps = self._equal_jumps + 1 if jump == self._jump else 0
        self._first, self._jump = numbers[0], jump
        span = abs(numbers[-1] - numbers[0]) + 1
        turns_back = jump * (numbers[-1] - numbers[0]) < 0
        if not self._ends or turns_back or abs(jump) > _MOST_STRIDE * len(numbers):
            return numbers[-1]
        if not self._is_close(numbers[0], span, abs(jump)):
            return numbers[-1]
        return min(max(numbers[-1] + jump * self._equal_jumps * _GROWTH, self._ends[0]), self._ends[1])

    def _record(self, number: int, reach: int) -> dict[str, Any]:
        shard, row = self._shards.index.locate(number)
        reader, held = self._shards.reader(shard), self._range
        if held is None or held.shard != shard or row not in held.rows:
            most = min(_RANGE_RECORDS, int(RANGE_BYTES / self._bytes_a_record(shard)))
            low, high = sorted((row, row + min(max(reach - number, -most), most)))
            rows = range(max(low, 0), min(high + 1, reader.shard.records))
            held = self._range = _Range(shard, rows, reader.fetch_ids(rows.start, rows.stop))
        return reader.record(row, held.ids_of(row))
