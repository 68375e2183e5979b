"""What the readers of all formats share: a shard and its sidecar, read as the records that were written."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import IDS, LINE, column
from tokcore.core.ragged import Ragged, bits_of
from tokcore.shards.cache import BlockCache, Budget, Kept
from tokcore.shards.files import ShardFile
from tokcore.shards.folder import Folder, Shard, is_own_path
from tokcore.shards.for_trainers import derived_from, needed_for_trainers, sources_for_trainers
from tokcore.shards.tables import DecodedTable, TableReader

DECODED = Budget(256 << 20)


class RandomAccess(NamedTuple):
    """Given to a reader that is to read single records. It then fetches no more of a remote file than it needs."""

    groups: Kept  # Decoded row groups. They outlast the reader, since opening a shard is quicker than decoding it.
    cache: BlockCache | None = None


class ShardReader:
    """Reads one shard. A format adds the columns that it keeps outside Parquet files.

    `read` is for one thread at a time. `record`, `ids_of` and `fetch_ids` are safe for several, and across a fork.
    """

    def __init__(
        self, folder: Folder, shard: Shard, dtype: str, width: int, access: RandomAccess | None = None
    ) -> None:
        self.folder, self.shard, self.dtype, self.width = folder, shard, dtype, width
        self._groups, cache = access or RandomAccess(Kept(DECODED))
        # A cache needs each object's version. A shard with a fixed name is known only by the sidecar beside it.
        unchecked = access and not cache and storage.is_remote(folder.root) and is_own_path(shard.path)
        self.files = {file.path: ShardFile(folder, file, cache, check_first=not unchecked) for file in shard.files}
        self.tables = [TableReader(self.files[path], in_bulk=not access) for path in self.table_paths()]

    def table_paths(self) -> list[str]:
        """The shard's Parquet files, each with a row for every record."""
        return [self.shard.sidecar.path] if self.shard.sidecar else []

    @property
    def in_tables(self) -> list[str]:
        return [name for table in self.tables for name in table.names]

    @cached_property
    def columns(self) -> list[str]:
        return self.in_tables

    @cached_property
    def trainers_columns(self) -> list[str]:
        return needed_for_trainers(self.columns)

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        """At least the columns `names` of the records from `start` to `stop`."""
        found: dict[str, pa.Array] = {}
        for table in self.tables:
            found |= table.rows(start, stop, [name for name in table.names if name in names])
        return found

    def read(self, start: int, stop: int, columns: Collection[str] | None = None) -> pa.RecordBatch:
        """Records `start` to `stop`, which must be at least one. `_line` is the true line in the source."""
        names = [name for name in self.columns if columns is None or name in columns]
        found = self.fetch(start, stop, names)
        found |= {name: bits_of(Ragged.from_arrow(found[name])).to_arrow() for name in names if column(name).as_runs}
        if LINE in found:
            found[LINE] = pc.add(found[LINE], self.shard.line_offset)
        return pa.record_batch({name: found[name] for name in names})

    def is_array(self, name: str) -> bool:
        return column(name).is_array or name in derived_from(self.columns)

    @cached_property
    def sources(self) -> dict[str, str]:
        """Each column of a record, in order, and the stored column that it is made from."""
        return sources_for_trainers(self.columns)

    def own_columns(self) -> list[str]:
        """Those of the first table that `ids_of` looks up with `value`."""
        return [IDS]

    @cached_property
    def _decoded(self) -> list[tuple[DecodedTable, list[str]]]:
        """The tables that a record needs, each with the columns, other than the ids, that it gives."""
        found = []
        for table in self.tables:
            sources = {name: each for name, each in self.sources.items() if each in table.names and name != IDS}
            own = {name: name for name in self.own_columns() if table is self.tables[0]}
            if sources or own:
                found.append((DecodedTable(table, own | sources, self._groups), list(sources)))
        return found

    @cached_property
    def _blank_record(self) -> dict[str, Any]:
        return dict.fromkeys(self.sources)

    def value(self, name: str, row: int) -> Any:
        getters, place = self._decoded[0][0].at(row)
        return getters[name](place, None)

    def ids_of(self, row: int) -> np.ndarray:
        return self.value(IDS, row)

    def fetch_ids(self, start: int, stop: int) -> Callable[[int], np.ndarray]:
        """An `ids_of` for the rows from `start` to `stop`, which fetches them all in one range if the format can."""
        return self.ids_of

    def record(self, row: int, ids: np.ndarray | None = None) -> dict[str, Any]:
        """One record as a trainer gets it. Give its `ids` if they have been fetched already."""
        record = self._blank_record.copy()
        record[IDS] = ids = self.ids_of(row) if ids is None else ids
        for table, names in self._decoded:
            getters, place = table.at(row)
            for name in names:
                record[name] = getters[name](place, ids)
        return record

    def faults(self) -> Iterator[str]:
        """What is wrong with the structure of the files, for `tokcore verify`."""
        if not self.shard.records or any(len(table) != self.shard.records for table in self.tables):
            yield f"it does not hold {self.shard.records:,} records"
