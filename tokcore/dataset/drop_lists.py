"""The Parquet files that say which records were dropped, and why. A run and an export write them alike."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokcore import storage
from tokcore.shards.folder import PRIVATE, Folder, StoredFile, own_path

SCHEMA = pa.schema(
    {
        "source": pa.string(),  # The name of an input file.
        "line": pa.int64(),
        "reason": pa.string(),
        # Several records can begin on one line. These two find a record again, and check that it is the one.
        "place": pa.int64(),
        "text_bytes": pa.int32(),
        "evidence": pa.string(),  # What the verdict rests on, in words, if the reason has any to give.
    }
)
_ROW_GROUP = 1 << 16


class DropList(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What the manifest and a receipt say about one list."""

    file: StoredFile
    reasons: dict[str, int]
    # Of a run: the unit's bytes in its file, and the lines before it, which the list's line numbers count from.
    start: int = 0
    end: int | None = None
    line_offset: int = 0
    # Of an export: the number of the source dataset, and the path of its shard.
    # Of a run that read a dataset of text, `shard` is the name of that input.
    dataset: int | None = None
    shard: str | None = None

    def reasons_like(self, reason: str | None, known: Collection[str]) -> list[str]:
        """Those of its reasons that are `reason`, or may be."""
        return [each for each in self.reasons if reason is None or reason in alternatives(each, known)]


def alternatives(listed: str, known: Collection[str]) -> list[str]:
    """The ledger's reasons that a list's reason can stand for. In an older dataset it may join several."""
    return [listed] if listed in known else [each for each in known if f" or {each} or " in f" or {listed} or "]


def drops(count: int, **columns: object) -> pa.RecordBatch:
    """Rows for a list. A column that is not given is null, which takes no room."""
    return pa.record_batch([columns.get(each.name, pa.nulls(count, each.type)) for each in SCHEMA], schema=SCHEMA)


def reasons_in(rows: pa.RecordBatch | pa.Table) -> Counter[str]:
    return Counter({each["values"]: each["counts"] for each in pc.value_counts(rows["reason"]).to_pylist()})


class ParquetDraft:
    """One of a dataset's private Parquet files while it is written. There is none until it has a row."""

    def __init__(self, folder: Folder, schema: pa.Schema, **encodings: object) -> None:
        self._folder, self._schema = folder, schema
        self._how = {"compression": "zstd", "compression_level": 1, "write_statistics": False, **encodings}
        self._open: tuple[storage.Draft, pq.ParquetWriter] | None = None

    def write(self, rows: pa.Table | pa.RecordBatch) -> None:
        if self._open is None:
            draft = self._folder.draft()
            sink = pa.PythonFile(draft, mode="w")
            self._open = draft, pq.ParquetWriter(sink, self._schema, store_schema=False, **self._how)
        self._open[1].write(rows, _ROW_GROUP)

    def finish(self, stem: str) -> StoredFile | None:
        if self._open is None:
            return None
        draft, writer = self._open
        writer.close()
        return self._folder.stage(draft, own_path(f"{PRIVATE}/{stem}", draft.sha256) + ".parquet")

    def close(self) -> None:
        """Deletes whatever was not finished."""
        if self._open:
            draft, writer = self._open
            with contextlib.suppress(Exception):
                writer.close()
            writer.is_open = False  # Or else it would try again when it is collected.
            draft.discard()


class DropListWriter:
    """It makes no file until there is a drop. The bytes depend on the rows alone, and not on how they arrive."""

    def __init__(self, folder: Folder) -> None:
        numbers = {"line": "DELTA_BINARY_PACKED", "place": "DELTA_BINARY_PACKED", "text_bytes": "PLAIN"}
        self._draft = ParquetDraft(folder, SCHEMA, use_dictionary=["source", "reason"], column_encoding=numbers)
        self._waiting: list[pa.RecordBatch] = []
        self._reasons: Counter[str] = Counter()

    def write(self, rows: pa.RecordBatch) -> None:
        self._waiting.append(rows)
        waiting = sum(map(len, self._waiting))
        if waiting >= _ROW_GROUP:
            self._flush(waiting - waiting % _ROW_GROUP)

    def _flush(self, count: int) -> None:
        table = pa.Table.from_batches(self._waiting).combine_chunks()
        ready, self._waiting = table.slice(0, count), table.slice(count).to_batches()
        self._draft.write(ready)
        self._reasons += reasons_in(ready)

    def finish(self, stem: str) -> DropList | None:
        if waiting := sum(map(len, self._waiting)):
            self._flush(waiting)
        file = self._draft.finish(f"dropped/{stem}")
        return DropList(file, dict(sorted(self._reasons.items()))) if file else None

    def close(self) -> None:
        self._draft.close()


def read_list(folder: Folder, listed: DropList) -> Iterator[pa.RecordBatch]:
    """A list's rows, in which `line` counts from the start of the source file."""
    with folder.open(listed.file.path) as stream:
        for rows in pq.ParquetFile(stream).iter_batches(_ROW_GROUP, use_threads=False):
            yield rows.set_column(SCHEMA.get_field_index("line"), "line", pc.add(rows["line"], listed.line_offset))
