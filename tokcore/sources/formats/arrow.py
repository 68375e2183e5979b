"""Arrow IPC: the stream that `datasets` saves, and the file also called Feather 2. A record's line is its row."""

import re
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokcore.sources.batch import Batch, damaged
from tokcore.sources.fields import Fields
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats.columnar import MOST_ROWS, Columns, explaining_damage
from tokcore.sources.streams import ChunkReader, skip

_FILE_MAGIC = b"ARROW1\0\0"
_SIGNATURE = re.compile(rb"ARROW1\0|\xff\xff\xff\xff..\0\0", re.DOTALL)
_AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def read(file: OpenFile) -> Iterator[Batch]:
    number = 1
    with explaining_damage("Arrow"):
        for columns, rows in _stored_batches(file):
            _validate(rows)
            step = max(1, min(len(rows) * file.batch_bytes // (rows.get_total_buffer_size() + 1), MOST_ROWS))
            for start in range(0, len(rows), step):
                yield columns.records(rows.slice(start, step), number + start, file.max_bytes)
            number += len(rows)


def _field_names(file: OpenFile) -> list[str]:
    """Arrow's file format is its stream, between a magic number and an index."""
    skipped = len(_FILE_MAGIC) if file.head.startswith(_FILE_MAGIC) else 0
    with explaining_damage("Arrow"):
        return pa.ipc.open_stream(ChunkReader(skip(file.chunks(), skipped))).schema.names


def _stored_batches(file: OpenFile) -> Iterator[tuple[Columns, pa.RecordBatch]]:
    """The batches as they were written, with only the wanted columns."""
    if not file.head.startswith(_FILE_MAGIC):
        yield from _of_streams(ChunkReader(file.chunks()), file.fields)
    elif not file.compression:
        yield from _of_file(file.stream, file.fields)
    else:
        with tempfile.TemporaryFile() as unpacked:  # The index of the batches is at the end.
            unpacked.writelines(file.chunks())
            yield from _of_file(unpacked, file.fields)


def _of_file(source: Any, fields: Fields) -> Iterator[tuple[Columns, pa.RecordBatch]]:
    schema = pa.ipc.open_file(source).schema
    columns = Columns(schema, fields)
    wanted = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(map(schema.get_field_index, columns.outer)))
    reader = pa.ipc.open_file(source, options=wanted)
    for index in range(reader.num_record_batches):
        yield columns, reader.get_batch(index)


def _of_streams(source: ChunkReader, fields: Fields) -> Iterator[tuple[Columns, pa.RecordBatch]]:
    while source.has_more():  # Arrow would stop at the end of the first of several joined streams.
        reader = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        columns = Columns(reader.schema, fields)
        for rows in reader:
            yield columns, rows.select(columns.outer)
        if source.ran_out:  # Arrow takes a cut between two batches for the end.
            raise damaged("Arrow", "its stream has no end marker")


def _validate(rows: pa.RecordBatch) -> None:
    """Arrow trusts a file's offsets. Text is checked as bytes here, so that invalid UTF-8 rejects only its record."""
    rows.validate()
    for column in rows.columns:
        (column.view(_AS_BYTES[column.type]) if column.type in _AS_BYTES else column).validate(full=True)


FORMAT = InputFormat(
    read,
    ("arrow", "arrows", "feather"),
    has_signature=lambda head: bool(_SIGNATURE.match(head)),
    field_names=_field_names,
    uncut_suffixes=("arrow", "arrows", "feather"),
)
