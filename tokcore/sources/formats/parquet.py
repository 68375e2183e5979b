"""Parquet. Only the wanted columns are read, a few pages at a time. A record's line is its row number in the file."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats.columnar import MOST_ROWS, Columns, explaining_damage

_BUFFER_BYTES = 1 << 20
_FIRST_ROWS = 4


def _has_signature(head: bytes) -> bool:
    return head.startswith((b"PAR1\x15", b"PAR1\0"))  # A page header or a footer follows the magic.


def _open(opened: OpenFile) -> pq.ParquetFile:
    return pq.ParquetFile(opened.stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)


def read(opened: OpenFile) -> Iterator[Batch]:
    """Reads the row groups that begin in the file's span."""
    with explaining_damage("Parquet"):
        file = _open(opened)
        columns, number = Columns(file.schema_arrow, opened.fields), 1
        groups = _groups_of(file, opened.stream.size)
        if sum(count for _, count in groups) != file.metadata.num_rows:
            raise OSError("its row groups do not add up")
        for index, (offset, count) in enumerate(groups):
            if count and offset in opened.span:
                done = 0
                for rows in _read_group(file, index, columns.stored, opened.batch_bytes):
                    yield columns.records(rows, number + done, opened.max_bytes)
                    done += len(rows)
                if done != count:
                    raise OSError(f"a row group has {done} of its {count} rows")
            number += count


def _field_names(opened: OpenFile) -> list[str]:
    with explaining_damage("Parquet"):
        return _open(opened).schema_arrow.names


def _rows_by_offset(opened: OpenFile) -> dict[int, int]:
    found: Counter[int] = Counter()
    with contextlib.suppress(Unreadable), explaining_damage("Parquet"):
        for offset, count in _groups_of(_open(opened), opened.stream.size):
            found[offset] += count
    return found


def _groups_of(file: pq.ParquetFile, file_size: int) -> list[tuple[int, int]]:
    """Where each row group begins, going by its share of the bytes, and how many rows it has.

    The true offsets are with the columns' metadata, and pyarrow aborts the process if asked for any that is damaged.
    """
    groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    *starts, total = accumulate((max(group.total_byte_size, 1) for group in groups), initial=0)
    return [(start * file_size // total, group.num_rows) for start, group in zip(starts, groups, strict=True)]


def _read_group(file: pq.ParquetFile, index: int, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
    """The footer does not tell how large rows are once a dictionary is expanded, so each batch sizes the next."""
    for rows in file.iter_batches(_FIRST_ROWS, [index], columns, use_threads=False):
        yield rows
        file.reader.set_batch_size(max(1, min(len(rows) * size // (rows.nbytes + 1), 4 * len(rows), MOST_ROWS)))


FORMAT = InputFormat(
    read,
    ("parquet", "pq"),
    _has_signature,
    splits=lambda file: True,
    needs_seeking=True,
    row_groups=_rows_by_offset,
    field_names=_field_names,
)
