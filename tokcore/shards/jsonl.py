"""The formats `jsonl`, `jsonl.gz` and `jsonl.zst`: a line of JSON for each record of a dataset without tokens.

The lines are cut into frames, which are compressed one by one. Other tools read those as one stream. The sidecar says
where each record's frame begins, so tokcore's reader can fetch one frame alone.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import zstandard

from tokcore.core.columns import OFFSET
from tokcore.core.ragged import Ragged, offsets_of, slices_of
from tokcore.core.schema import stored_type
from tokcore.shards.files import RowGroups, ShardFile, damaged
from tokcore.shards.folder import Folder, Shard
from tokcore.shards.format import ShardFormat, Written
from tokcore.shards.reader import Contents, RandomAccess, ShardReader
from tokcore.shards.trainer_columns import for_trainers
from tokcore.shards.writer import ShardWriter

_FRAME_BYTES = 256 << 10  # Before compression. Reading one record parses its whole frame.
# JSON allows these inside a string, but Python's splitlines and JavaScript take them for line ends.
_OTHER_LINE_ENDS = "\x85\u2028\u2029"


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
    def _stream(self) -> BinaryIO:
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


PLAIN, GZIP, ZSTD = (
    ShardFormat(each, JsonlReader, Written.for_pytorch, loads_as="lines")
    for each in (JsonlWriter, GzipWriter, ZstdWriter)
)


# Arrow records as lines of JSON, and back. Whole columns are converted at once.


def lines_of(records: pa.RecordBatch) -> pa.Array:
    """An object and a line feed for each record. JSON has no NaN or infinity, so those become null."""
    lines = _object(dict(zip(records.schema.names, records.columns, strict=True)), end="}\n")
    data = Ragged.from_bytes(lines).values.tobytes()  # Python searches several times as fast as Arrow does.
    for character in _OTHER_LINE_ENDS:
        if character.encode() in data:
            lines = _escaped(lines, character)
    return lines


def _joined(*parts: pa.Array | str) -> pa.Array:
    """Null wherever a part is. Large strings, since escapes can make a text six times as long."""
    large = (pa.scalar(each, pa.large_string()) if isinstance(each, str) else each for each in (*parts, ""))
    return pc.binary_join_element_wise(*large)


def _object(columns: Mapping[str, pa.Array], end: str = "}") -> pa.Array:
    parts: list[pa.Array | str] = []
    for name, values in columns.items():
        parts += [f"{',' if parts else '{'}{json.dumps(name, ensure_ascii=False)}:", _values(values)]
    return _joined(*parts, end)


def _values(values: pa.Array) -> pa.Array:
    kind = values.type
    if isinstance(kind, pa.JsonType):
        written = _strict(values.storage.cast(pa.large_string()))
    elif pa.types.is_string(kind):
        written = _strings(values.cast(pa.large_string()))
    elif pa.types.is_floating(kind):
        written = pc.if_else(pc.is_finite(values), values, None).cast(pa.large_string())
        # Readers that guess a column's type would take 1 for an integer.
        written = pc.replace_substring_regex(written, r"^(-?[0-9]+)$", r"\1.0")
    elif pa.types.is_list(kind):
        offsets = offsets_of(pc.list_value_length(values).fill_null(0).to_numpy())
        items = pa.LargeListArray.from_arrays(offsets, _values(values.flatten()), mask=values.is_null())
        written = _joined("[", pc.binary_join(items, pa.scalar(",", pa.large_string())), "]")
    elif pa.types.is_struct(kind):
        written = pc.if_else(values.is_valid(), _object(dict(zip(kind.names, values.flatten(), strict=True))), None)
    else:
        written = values.cast(pa.large_string())
    return written.fill_null("null")


def _strings(texts: pa.Array) -> pa.Array:
    """Each character to escape costs a pass over the column, so only those that are there get one."""
    data = Ragged.from_bytes(texts).values
    found = np.bincount(data[(data < 0x20) | (data == ord('"')) | (data == ord("\\"))])
    for code in np.flatnonzero(found)[::-1]:  # The backslash comes first.
        texts = _escaped(texts, chr(code))
    return _joined('"', texts, '"')


def _escaped(texts: pa.Array, character: str) -> pa.Array:
    return pc.replace_substring(texts, character, json.dumps(character)[1:-1])


def _strict(values: pa.Array) -> pa.Array:
    """The text of a JSON field may have several lines, or Python's NaN. Those rare values are written anew."""
    is_odd = pc.match_substring_regex(values, r"NaN|Infinity|[\r\n]").fill_null(False)
    anew = [msgspec.json.encode(json.loads(each)) for each in values.filter(is_odd).to_pylist()]
    return pc.replace_with_mask(values, is_odd, pa.array(anew, values.type))


def columns_of(lines: bytes, types: Mapping[str, pa.DataType]) -> pa.Table:
    """The opposite of `lines_of`, for some of the columns. Damaged lines raise a ValueError."""
    plain = pa.schema({name: kind for name, kind in types.items() if kind == _without_json(kind)})
    columns = {}
    if plain:
        table = pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=plain, unexpected_field_behavior="ignore"),
        )
        columns = dict(zip(table.schema.names, table.columns, strict=True))
    if others := [name for name in types if name not in columns]:  # Arrow's parser cannot leave a value unparsed.
        records = msgspec.json.Decoder(dict).decode_lines(lines)
        for name in others:
            values = [_as_stored(each.get(name), types[name]) for each in records]
            columns[name] = pa.array(values, _without_json(types[name])).cast(types[name])
    return pa.table({name: columns[name] for name in types})


def _without_json(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_json(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_json(each.type)) for each in kind])
    return pa.string() if isinstance(kind, pa.JsonType) else kind


def _as_stored(value: Any, kind: pa.DataType) -> Any:
    """With JSON text wherever the type has it."""
    if value is None:
        return None
    if pa.types.is_list(kind):
        return [_as_stored(each, kind.value_type) for each in value]
    if pa.types.is_struct(kind):
        return {each.name: _as_stored(value.get(each.name), each.type) for each in kind}
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if isinstance(kind, pa.JsonType) else value
