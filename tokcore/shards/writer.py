"""What the writers of all formats share. A shard's files wait in the staging area until a commit moves them in."""

import abc
import hashlib

import pyarrow as pa
import pyarrow.compute as pc

from tokcore import storage
from tokcore.core.columns import IDS, LENGTH, column
from tokcore.core.ragged import Ragged, runs_of
from tokcore.shards.files import narrowed
from tokcore.shards.folder import PRIVATE, Folder, Shard, own_path
from tokcore.shards.for_trainers import trained_tokens
from tokcore.shards.tables import TableWriter

# The files that a shard can have. Their hashes go into its name in the alphabetical order of these words.
MAIN, INDEX, SIDECAR = "ids", "index", "sidecar"


class ShardWriter(abc.ABC):
    """Writes one shard, from one thread at a time."""

    suffix = ".bin"

    def __init__(self, folder: Folder, dtype: str) -> None:
        self.folder, self.dtype = folder, dtype
        self._drafts: dict[str, storage.Draft] = {}
        self._tables: dict[str, TableWriter] = {}
        self.records = self.tokens = self.id_bytes = 0
        self._trained: int | None = None

    @abc.abstractmethod
    def add(self, ids: Ragged, others: pa.RecordBatch) -> None:
        """Stores some records through `draft` and `write_table`. `others` has `_length`, and all else to keep."""

    def complete(self) -> None:  # noqa: B027
        """Writes whatever has to wait for the last record."""

    def path(self, split: str, stem: str, digest: str) -> str:
        return own_path(f"{split}/{stem}", digest) + self.suffix

    def write(self, records: pa.RecordBatch) -> None:
        ids = narrowed(Ragged.from_arrow(records[IDS]), self.dtype)
        self.add(ids, records.select([name for name in records.schema.names if column(name).stored and name != IDS]))
        if (trained := trained_tokens(records)) is not None:
            self._trained = (self._trained or 0) + trained
        self.records += len(records)
        self.tokens += pc.sum(records[LENGTH], min_count=0).as_py()
        self.id_bytes += ids.values.nbytes

    def draft(self, role: str) -> storage.Draft:
        if role not in self._drafts:
            self._drafts[role] = self.folder.draft()
        return self._drafts[role]

    def write_table(self, role: str, records: pa.RecordBatch) -> None:
        for place, name in enumerate(records.schema.names):
            if column(name).as_runs:
                records = records.set_column(place, name, runs_of(Ragged.from_arrow(records[name])).to_arrow())
        if records.num_columns:
            if role not in self._tables:
                self._tables[role] = TableWriter(self.draft(role), records.schema)
            self._tables[role].write(records)

    def finish(self, split: str, stem: str, identity: str = "") -> Shard:
        """The hash in the names covers all the shard's files, and `identity`, which tells equal shards apart."""
        for table in self._tables.values():
            table.close()
        self.complete()
        hashes = [self._drafts[role].sha256 for role in sorted(self._drafts)]
        digest = hashlib.sha256("".join([identity, *hashes]).encode()).hexdigest()
        paths = {
            INDEX: own_path(f"{split}/{stem}", digest) + ".idx",
            SIDECAR: own_path(f"{PRIVATE}/sidecars/{split}/{stem}", digest) + ".parquet",
            MAIN: self.path(split, stem, digest),
        }
        files = {role: self.folder.stage(draft, paths[role]) for role, draft in self._drafts.items()}
        main, index, sidecar = files[MAIN], files.get(INDEX), files.get(SIDECAR)
        counts = self.records, self.tokens
        return Shard(main.path, split, *counts, main.bytes, main.sha256, index, sidecar, trained=self._trained)

    def abandon(self) -> None:
        for table in self._tables.values():
            table.abandon()
        for draft in self._drafts.values():
            draft.discard()
