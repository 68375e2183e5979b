"""What the writers of all formats share. A shard's files wait in the staging area until a commit moves them in."""

import abc
import hashlib

import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import LENGTH
from tokcore.core.ragged import Ragged, runs_of
from tokcore.core.schema import Schema
from tokcore.shards.files import TableWriter, narrowed
from tokcore.shards.folder import PRIVATE, Folder, Shard, own_path

_SIDECAR = "sidecar"


class ShardWriter(abc.ABC):
    """Writes one shard, from one thread at a time."""

    suffixes: tuple[str, ...] = (".bin",)  # Of a shard's files, which share a name. The main one comes first.
    only_dtype: str | None = None  # Of the ids, if the format leaves no choice.

    def __init__(self, folder: Folder, schema: Schema, dtype: str) -> None:
        self.folder, self.schema, self.dtype = folder, schema, dtype
        self._drafts: dict[str, storage.Draft] = {}
        self._tables: dict[str, TableWriter] = {}
        self.records = self.tokens = self.id_bytes = 0
        self._trained: int | None = None

    @abc.abstractmethod
    def add(self, records: pa.RecordBatch) -> None:
        """Stores records through `draft` and `write_table`, and all their other columns with `write_sidecar`."""

    def complete(self) -> None:  # noqa: B027
        """Writes whatever has to wait for the last record."""

    def path(self, split: str, stem: str, digest: str, suffix: str) -> str:
        return own_path(f"{split}/{stem}", digest, self.suffixes) + suffix

    def write(self, records: pa.RecordBatch) -> None:
        records = self.schema.stored(records)
        tokens = id_bytes = pc.sum(records[LENGTH], min_count=0).as_py()  # Without tokens, a length is in bytes.
        if self.schema.sequences:
            name = self.schema.main.name
            ids = narrowed(Ragged.from_arrow(records[name]), self.dtype)
            records = records.set_column(records.schema.get_field_index(name), name, ids.to_arrow())
            id_bytes = ids.values.nbytes
        self.add(records)
        if (trained := self.schema.trained_tokens(records)) is not None:
            self._trained = (self._trained or 0) + trained
        self.records += len(records)
        self.tokens += tokens
        self.id_bytes += id_bytes

    def ids_and_others(self, records: pa.RecordBatch) -> tuple[Ragged, pa.RecordBatch]:
        """For a format that keeps the main ids in a file of their own."""
        name = self.schema.main.name
        return Ragged.from_arrow(records[name]), records.drop_columns(name)

    def draft(self, suffix: str) -> storage.Draft:
        if suffix not in self._drafts:
            self._drafts[suffix] = self.folder.draft()
        return self._drafts[suffix]

    def write_table(self, suffix: str, records: pa.RecordBatch) -> None:
        """Adds rows to one of the shard's files, as Parquet."""
        if records.num_columns:
            if suffix not in self._tables:
                self._tables[suffix] = TableWriter(self.draft(suffix), records.schema, self.schema.content_columns)
            self._tables[suffix].write(records)

    def write_sidecar(self, records: pa.RecordBatch) -> None:
        """The sidecar is a Parquet file among tokcore's own, for the columns that the format has no place for."""
        for place, name in enumerate(records.schema.names):
            if name in self.schema.loss_masks:
                records = records.set_column(place, name, runs_of(Ragged.from_arrow(records[name])).to_arrow())
        self.write_table(_SIDECAR, records)

    def finish(self, split: str, stem: str, identity: str = "") -> Shard:
        """The hash in the names covers all the shard's files, and `identity`, which tells equal shards apart."""
        for table in self._tables.values():
            table.close()
        self.complete()
        drafts = {key: self._drafts[key] for key in (*self.suffixes, _SIDECAR) if key in self._drafts}
        digest = hashlib.sha256("".join([identity, *(each.sha256 for each in drafts.values())]).encode()).hexdigest()
        sidecar = None
        if (draft := drafts.pop(_SIDECAR, None)) is not None:
            sidecar = self.folder.stage(draft, own_path(f"{PRIVATE}/sidecars/{split}/{stem}", digest) + ".parquet")
        main, *beside = (self.folder.stage(each, self.path(split, stem, digest, key)) for key, each in drafts.items())
        figures = self.records, self.tokens, main.bytes, main.sha256
        return Shard(main.path, split, *figures, sidecar=sidecar, trained=self._trained, beside=tuple(beside))

    def abandon(self) -> None:
        for table in self._tables.values():
            table.abandon()
        for draft in self._drafts.values():
            draft.discard()
