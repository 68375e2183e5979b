"""An input file as a stream of bytes: read, decompressed and turned into UTF-8.

A stream is an iterator of chunks. Their sizes depend on the bytes alone, so that every run cuts the same batches.
"""

import bz2
import codecs
import contextlib
import hashlib
import io
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from zlib_ng import zlib_ng

from tokcore import storage
from tokcore.core.counts import Reject, reject
from tokcore.core.errors import cause_of
from tokcore.sources.batch import Unreadable, damaged

HEAD_BYTES = 1 << 16  # A file's format is detected from this many of its first bytes.
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd begins with a skippable frame.
}
_INFLATERS: dict[str, Callable[[], Any]] = {
    "gzip": partial(zlib_ng.decompressobj, wbits=31),  # zlib-ng is twice as fast as zlib.
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_READ_BYTES = 1 << 18
_ZSTD_FEED_BYTES = 1 << 10  # zstandard cannot limit its output, and this much inflates to 32 MiB at most.
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$")
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's.
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_STAY_INVALID = "tokcore.stay_invalid"
codecs.register_error(_STAY_INVALID, lambda error: ("\udcff", error.end))


class InputStream(io.RawIOBase):
    """An open input file. Its reads are full-sized, and its errors name it. Whoever opened `stream` closes it.

    It hashes the bytes `to_hash` as reads pass over them, as far as those leave no gap. `unhashed` is what is left.
    """

    def __init__(self, stream: BinaryIO | storage.RangedFile, path: str, size: int, to_hash: range = range(0)) -> None:
        self._stream, self._path, self.size = stream, path, size
        self.hash, self.unhashed = hashlib.sha256(), to_hash

    def close(self) -> None:
        """Arrow closes what it has read, but another pass may follow."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        position = self.tell()
        size = min(self.size if size < 0 else size, max(self.size - position, 0))
        with storage.explained("read", self._path):
            data = self._stream.read(size)
            while len(data) < size:
                if not (more := self._stream.read(size - len(data))):
                    raise OSError("it ends before its stated size")
                data += more
        if self.unhashed and position <= self.unhashed.start < position + len(data):
            new = memoryview(data)[self.unhashed.start - position : self.unhashed.stop - position]
            self.hash.update(new)
            self.unhashed = self.unhashed[len(new) :]
        return data

    def read_at(self, position: int, size: int) -> bytes:
        self.seek(position)
        return self.read(size)

    def between(self, start: int, end: int, size: int) -> Iterator[bytes]:
        for position in range(start, end, size):
            yield self.read_at(position, min(size, end - position))


class ChunkReader:
    """Chunks as a file that is read once from its start.

    io.BufferedReader would allocate all that a read asks for, and a damaged file can state any length.
    """

    closed = False  # Arrow asks.

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._chunk, self._position = filter(None, chunks), b"", 0
        self.ran_out = False  # Whether a read has asked for more than was left.

    def has_more(self) -> bool:
        if self._position == len(self._chunk):
            self._chunk, self._position = next(self._chunks, b""), 0
        return bool(self._chunk)

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and self.has_more():
            parts.append(part := self._chunk[self._position : self._position + size])
            self._position, size = self._position + len(part), size - len(part)
        self.ran_out |= size > 0
        return b"".join(parts)

    def readline(self, limit: int) -> bytes:
        """Up to and with the next LF, but at most `limit` bytes."""
        line = b""
        while len(line) < limit and not line.endswith(b"\n") and self.has_more():
            start = self._position
            self._position = min(self._chunk.find(b"\n", start) + 1 or len(self._chunk), start + limit - len(line))
            line += self._chunk[start : self._position]
        return line


def peek(chunks: Iterator[bytes], size: int) -> tuple[bytes, Iterator[bytes]]:
    """The first `size` bytes, and the whole stream again."""
    seen, length = [], 0
    while length < size and (chunk := next(chunks, None)) is not None:
        seen.append(chunk)
        length += len(chunk)
    return b"".join(chunk[:size] for chunk in seen)[:size], chain(seen, chunks)


def skip(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(count - len(chunk), 0)


def evenly(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Chunks of exactly `size`, but for the last, however a library happens to portion its output."""
    held: list[memoryview] = []
    room = size
    for piece in pieces:
        view = memoryview(piece)
        while len(view) >= room:
            yield piece if not held and len(piece) == len(view) == size else b"".join([*held, view[:room]])
            view, held, room = view[room:], [], size
        if view:
            held.append(view)
            room -= len(view)
    if held:
        yield b"".join(held)


# Decompression, in bounded memory. Any cut or damage is noticed.


def suffix_of(name: str) -> str:
    """In lower case, and without that of the compression."""
    _, dot, suffix = _COMPRESSION_SUFFIX.sub("", name.rpartition("/")[2].lower()).rpartition(".")
    return suffix if dot else ""


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def decompress(source: InputStream, compression: str, size: int) -> Iterator[bytes]:
    packed = source.between(0, source.size, _READ_BYTES)
    pieces = _zstd(source, size) if compression == "zstd" else _members(packed, _INFLATERS[compression], size)
    try:
        yield from evenly(pieces, size)
    except (OSError, EOFError, zlib_ng.error, lzma.LZMAError, pa.ArrowException) as error:  # type: ignore[misc]
        raise damaged(compression, cause_of(error)) from error


def _members(packed: Iterable[bytes], new_inflater: Callable[[], Any], size: int) -> Iterator[bytes]:
    """bz2.open and lzma.open would take a damaged later member for trailing junk, and stop without a word."""
    inflater = None
    for data in packed:
        while inflater or (data := data.lstrip(b"\0")):  # Members may be padded with zeros.
            inflater = inflater or new_inflater()
            piece = inflater.decompress(data, size)
            yield piece
            if inflater.eof:
                data, inflater = inflater.unused_data, None
            elif len(piece) >= size:
                data = getattr(inflater, "unconsumed_tail", b"")  # zlib gives back the input that the others keep.
            else:
                break
    if inflater:
        raise EOFError("it ends too soon")


def _zstd(source: InputStream, size: int) -> Iterator[bytes]:
    done = 0
    source.seek(0)
    try:
        stream = pa.CompressedInputStream(pa.PythonFile(source, "r"), "zstd")
        while piece := stream.read(size):
            yield piece
            done += len(piece)
    except OSError as error:
        if "too much memory" not in str(error):  # Arrow takes no window over 128 MiB.
            raise
        packed = evenly(source.between(0, source.size, _READ_BYTES), _ZSTD_FEED_BYTES)
        yield from skip(_members(packed, _LongZstd, size), done)


class _LongZstd:
    """zstandard, which takes any window, behind the interface of the other inflaters."""

    def __init__(self) -> None:
        import zstandard

        self._zstd = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
        self._error = zstandard.ZstdError

    def decompress(self, data: bytes, max_length: int) -> bytes:
        try:
            piece = self._zstd.decompress(data)
        except self._error as error:
            raise OSError(str(error)) from error
        self.eof, self.unused_data = self._zstd.eof, self._zstd.unused_data
        return piece


# Encodings. Bytes that are invalid stay invalid in UTF-8, so that only their record is rejected.


def encoding_of(head: bytes, given: str) -> tuple[str, int]:
    """The encoding, and the length of the byte-order mark."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    if given in ("utf-16", "utf-32"):
        width = 2 if given == "utf-16" else 4
        return given + ("-be" if head[::width].count(0) > head[width - 1 :: width].count(0) else "-le"), 0
    return given, 0


def to_utf8(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    if encoding == "utf-8":
        yield from chunks
        return
    try:
        for text in codecs.iterdecode(chunks, encoding, _STAY_INVALID):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise Unreadable(f"cannot be read as {encoding} ({cause_of(error)}). Give another --encoding.") from error


def as_strings(raw: pa.Array) -> pa.Array:
    """Binary values as strings, with null for each that is not UTF-8."""
    try:
        return raw.cast(pa.string())
    except pa.ArrowInvalid:
        valid = np.array([value is None or is_utf8(value) for value in raw.to_pylist()])
        return raw.take(pa.array(np.arange(len(raw)), mask=~valid)).cast(pa.string())


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def invalid_encoding(number: int, record: bytes) -> Reject:
    detail = "not valid UTF-8, or not valid in the encoding given. Name the file's own with --encoding, such as cp1252."
    with contextlib.suppress(UnicodeDecodeError):
        if codecs.utf_8_decode(record, "strict", False)[1] < len(record):  # All is valid but an unfinished character.
            detail += " If this is its last record, the file looks cut instead: it ends inside a character."
    return reject(number, "invalid_encoding", detail, record)
