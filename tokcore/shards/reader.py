"""What the readers of all formats share: a shard and its sidecar, read as the records that were written."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import IDS, LINE, OFFSET, ORIGINS, SOURCE
from tokcore.core.errors import DatasetError
from tokcore.core.ragged import Ragged, bits_of
from tokcore.core.schema import Schema, Shown
from tokcore.shards.cache import BlockCache, Budget, Kept
from tokcore.shards.files import IdFile, RowGroups, ShardFile, TableReader, damaged
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.trainer_columns import DecodedTable

DECODED = Budget(256 << 20)
_ORIGINS_AT_ONCE = 1 << 16


class RandomAccess(NamedTuple):
    """Given to a reader that is to read single records. It then fetches no more of a remote file than it needs."""

    groups: Kept  # Decoded row groups. They outlast the reader, since opening a shard is quicker than decoding it.
    cache: BlockCache | None = None


class Contents(NamedTuple):
    """What a manifest says that every shard holds."""

    schema: Schema | None  # If it has none, each shard's own columns tell.
    dtype: str
    width: int  # Ids a token.


class ShardReader:
    """Reads one shard. A format adds the columns that it keeps outside Parquet files.

    `read` is for one thread at a time. `record`, `ids_of` and `fetch_ids` are safe for several, and across a fork.
    """

    has_id_file = False  # Whether the main file holds bare ids. The format then says with `ids_of` where they lie.
    hidden: tuple[str, ...] = (OFFSET,)  # Columns of its tables that are no part of a record.

    def __init__(self, folder: Folder, shard: Shard, contents: Contents, access: RandomAccess | None = None) -> None:
        self.folder, self.shard, self.contents = folder, shard, contents
        self.decoded_groups, cache = access or RandomAccess(Kept(DECODED))
        unchecked = access and not cache and storage.is_remote(folder.root)  # A cache needs each object's version.
        self.files = {file.path: ShardFile(folder, file, cache, check_first=not unchecked) for file in shard.files}
        self.tables: list[RowGroups] = [
            TableReader(self.files[path], in_bulk=not access) for path in self.table_paths()
        ]
        self.schema = contents.schema or Schema.of_columns(self.types)

    def table_paths(self) -> list[str]:
        """The shard's Parquet files, each with a row for every record."""
        return [self.shard.sidecar.path] if self.shard.sidecar else []

    def file(self, suffix: str) -> ShardFile:
        """One of the files that the format's writer made."""
        for path, file in self.files.items():
            if path.endswith(suffix):
                return file
        raise DatasetError(f"{self.folder.at(self.shard.path)} has no {suffix} file beside it in the manifest.")

    @property
    def types(self) -> dict[str, pa.DataType]:
        """The stored columns, in their order. One that a format keeps outside its tables may have the type null."""
        found = {name: kind for table in self.tables for name, kind in table.types.items() if name not in self.hidden}
        return {IDS: pa.null(), **found} if self.has_id_file else found

    @cached_property
    def id_file(self) -> IdFile:
        return IdFile(self.files[self.shard.path], self.contents.dtype, self.contents.width)

    @cached_property
    def columns(self) -> list[str]:
        """Those that `read` gives. What a shard holds only for other readers, such as labels, is left out."""
        shown = self.schema.for_trainers
        return [name for name in self.types if name not in shown or shown[name].source == name]

    @cached_property
    def trainers_columns(self) -> list[str]:
        """Those that `for_trainers` needs."""
        return [name for each in self.schema.for_trainers.values() for name in (each.source, each.tokens) if name]

    def fetch(self, start: int, stop: int, names: Collection[str]) -> dict[str, pa.Array]:
        """At least the columns `names` of the records from `start` to `stop`."""
        found: dict[str, pa.Array] = {}
        for table in self.tables:
            found |= table.rows(start, stop, [name for name in table.types if name in names])
        return found

    def read(self, start: int, stop: int, columns: Collection[str] | None = None) -> pa.RecordBatch:
        """Records `start` to `stop`, which must be at least one. `_line` is the true line in the source."""
        names = [name for name in self.columns if columns is None or name in columns]
        found = self.fetch(start, stop, names)
        for name in found.keys() & self.schema.loss_masks:
            found[name] = bits_of(Ragged.from_arrow(found[name])).to_arrow()
        if LINE in found:
            found[LINE] = pc.add(found[LINE], self.shard.line_offset)
        return pa.record_batch({name: found[name] for name in names})

    def origins(self, start: int, stop: int) -> pa.RecordBatch | None:
        """The `source`, `line` and `row` of each document in these records. None if they were a user's own strings."""
        if ORIGINS not in self.columns and SOURCE not in self.columns:
            return None
        found, rows = self.read(start, stop, (ORIGINS, SOURCE, LINE)), np.arange(start, stop)
        if ORIGINS in self.columns:
            (sources, lines), rows = found[ORIGINS].flatten().flatten(), rows.repeat(found[ORIGINS].value_lengths())
        else:
            sources, lines = found[SOURCE], found[LINE]
        return pa.record_batch({"source": sources.cast(pa.string()), "line": lines, "row": rows})

    def all_origins(self) -> Iterator[pa.RecordBatch | None]:
        for start in range(0, self.shard.records, _ORIGINS_AT_ONCE):
            yield self.origins(start, min(start + _ORIGINS_AT_ONCE, self.shard.records))

    def shown(self) -> dict[str, Shown]:
        """How each column of a single record is made from this format's tables."""
        return self.schema.for_trainers

    @cached_property
    def _decoded(self) -> list[DecodedTable]:
        """The tables that a single record needs. Each column comes from the first that has its source."""
        left = {name: each for name, each in self.shown().items() if not (self.has_id_file and name == IDS)}
        found = []
        for table in self.tables:
            if given := {name: left.pop(name) for name, each in list(left.items()) if each.source in table.types}:
                found.append(DecodedTable(table, given, self.decoded_groups))
        if left:
            raise damaged(self.folder.at(self.shard.path))
        return found

    @cached_property
    def _blank_record(self) -> dict[str, Any]:
        return dict.fromkeys(self.schema.for_trainers)

    def ids_of(self, row: int) -> np.ndarray | None:
        """A record's ids from the `id_file`, if there is one."""
        return None

    def fetch_ids(self, start: int, stop: int) -> Callable[[int], np.ndarray | None]:
        """An `ids_of` for the rows from `start` to `stop`, which fetches them all in one range."""
        return self.ids_of

    def record(self, row: int, ids: np.ndarray | None = None) -> dict[str, Any]:
        """One record as a trainer gets it. Give its `ids` if they have been fetched already."""
        record = self._blank_record.copy()
        if self.has_id_file:
            record[IDS] = self.ids_of(row) if ids is None else ids
        for table in self._decoded:
            getters, place = table.at(row)
            for name, get in getters.items():
                record[name] = get(place, record)
        if self.schema.parts:
            record.pop(IDS, None)  # Trainers get only the parts.
        return record

    def faults(self) -> Iterator[str]:
        """What is wrong with the structure of the files, for `tokcore verify`."""
        if not self.shard.records or any(len(table) != self.shard.records for table in self.tables):
            yield f"it does not hold {self.shard.records:,} records"
        held = Schema.of_columns(self.types, parts=self.schema.parts)
        wanted, found = _described(self.schema), _described(held)
        for name in wanted | found:
            if wanted.get(name) != found.get(name):
                yield f"its column {name} is {found.get(name, 'missing')}, and {wanted.get(name, 'not')} in the schema"


def _described(schema: Schema) -> dict[str, str]:
    """The type of each column that trainers see."""
    types = schema.value_types
    return {name: types.get(name, "an array") for name in schema.for_trainers}
