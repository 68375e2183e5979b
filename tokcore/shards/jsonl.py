"""The formats `jsonl`, `jsonl.gz` and `jsonl.zst`: a line of JSON for each record of a dataset without tokens.

The lines are cut into frames, which are compressed one by one. Other tools read those as one stream. The sidecar says
where each record's frame begins, so tokcore's reader can fetch one frame alone.
"""

import zlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import zstandard

from tokcore import storage
from tokcore.core.columns import OFFSET
from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.schema import stored_type
from tokcore.shards.files import RowGroups, ShardFile, damaged
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.format import ShardFormat, Written
from tokcore.shards.json_lines import columns_of, lines_of
from tokcore.shards.reader import Contents, RandomAccess, ShardReader
from tokcore.shards.trainer_columns import for_trainers
from tokcore.shards.writer import ShardWriter

_FRAME_BYTES = 256 << 10  # Before compression. Reading one record parses its whole frame.


class _Codec(NamedTuple):
    compress: Callable[[memoryview], bytes]
    decompress: Callable[[bytes], bytes]


# By suffix. A compressor of zstandard is for one thread, so each frame gets its own.
_CODECS = {
    "jsonl": _Codec(bytes, bytes),
    "gz": _Codec(partial(zlib.compress, level=4, wbits=31), partial(zlib.decompress, wbits=31)),
    "zst": _Codec(lambda data: zstandard.ZstdCompressor(write_checksum=True).compress(data), zstandard.decompress),
}


def _codec_of(path: str) -> _Codec:
    return _CODECS[path.rpartition(".")[2]]


class JsonlWriter(ShardWriter):
    suffixes = (".jsonl",)

    def add(self, records: pa.RecordBatch) -> None:
        shown, draft = for_trainers(records, self.schema), self.draft(self.suffixes[0])
        frames, starts = slices_of(lines_of(shown), _FRAME_BYTES), []
        for frame in frames:
            starts.append(draft.size)
            draft.write(_codec_of(self.suffixes[0]).compress(Ragged.from_bytes(frame).values.data))
        offsets = pa.array(np.repeat(starts, list(map(len, frames))), pa.int64())
        self.write_sidecar(records.drop_columns(shown.schema.names).append_column(OFFSET, offsets))


class GzipWriter(JsonlWriter):
    suffixes = (".jsonl.gz",)


class ZstdWriter(JsonlWriter):
    suffixes = (".jsonl.zst",)


class _Frames(RowGroups):
    """A shard's lines as a table, in which each frame is a row group."""

    def __init__(self, file: ShardFile, sidecar: RowGroups, types: dict[str, pa.DataType]) -> None:
        if OFFSET not in sidecar.types:
            raise damaged(sidecar.path)
        groups = [sidecar.group(index, [OFFSET])[OFFSET] for index in range(len(sidecar.starts) - 1)]
        offsets, rows = np.unique(pa.concat_arrays(groups).to_numpy(), return_index=True)
        super().__init__(file, [*rows.tolist(), len(sidecar)], types, footer_bytes=8 * len(rows))
        self._edges = [*offsets.tolist(), file.size]

    def _read_group(self, index: int, columns: list[str]) -> pa.Table:
        return self._parsed(bytes(self._source.read(*self._edges[index : index + 2])), index, columns)

    def _read_in_bulk(self, index: int, columns: list[str]) -> pa.Table:
        if self._source.mapped is not None:
            return self._read_group(index, columns)
        start, end = self._edges[index : index + 2]
        self._stream.seek(start)
        return self._parsed(self._stream.read(end - start), index, columns)

    @cached_property
    def _stream(self) -> BinaryIO | storage.RangedFile:
        """It fetches many frames at once."""
        return self._source.open()

    def _parsed(self, frame: bytes, index: int, columns: list[str]) -> pa.Table:
        try:
            table = columns_of(_codec_of(self.path).decompress(frame), {name: self.types[name] for name in columns})
        except (ValueError, zlib.error, zstandard.ZstdError) as error:
            raise damaged(self.path) from error
        if len(table) != self.starts[index + 1] - self.starts[index]:
            raise damaged(self.path)
        return table


class JsonlReader(ShardReader):
    def __init__(self, folder: Folder, shard: Shard, contents: Contents, access: RandomAccess | None = None) -> None:
        super().__init__(folder, shard, contents, access)
        types = {name: stored_type(kind) for name, kind in self.schema.value_types.items()}
        self.tables.insert(0, _Frames(self.files[shard.path], self.tables[0], types))

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {name: kind for name, kind in super().types.items() if name != OFFSET}


PLAIN, GZIP, ZSTD = (
    ShardFormat(each, JsonlReader, Written.for_pytorch, loads_as="lines")
    for each in (JsonlWriter, GzipWriter, ZstdWriter)
)
