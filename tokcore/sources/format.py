"""What an input format provides, and the open file that its reader is given."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from tokcore.sources.batch import Batch
from tokcore.sources.fields import Fields
from tokcore.sources.lines import line_start
from tokcore.sources.options import ReadOptions
from tokcore.sources.streams import (
    HEAD_BYTES,
    InputStream,
    compression_of,
    decompress,
    encoding_of,
    peek,
    skip,
    suffix_of,
    to_utf8,
)


class OpenFile:
    """One file, of which the records that begin in the bytes `span` are wanted, in batches of about `batch_bytes`."""

    def __init__(
        self, stream: InputStream, name: str, span: range, options: ReadOptions, fields: Fields, batch_bytes: int
    ) -> None:
        self.stream, self.name, self.suffix, self.span = stream, name, suffix_of(name), span
        self.options, self.fields, self.batch_bytes = options, fields, batch_bytes
        self.max_bytes = options.max_record_bytes
        self.cores = 1  # How many its reader may keep busy.
        self._stored_head = stream.read_at(0, HEAD_BYTES)
        self.compression = compression_of(self._stored_head)

    @classmethod
    def whole(cls, stream: InputStream, name: str, options: ReadOptions, batch_bytes: int = HEAD_BYTES) -> "OpenFile":
        """For a caller that wants the file's format or its bytes, and no job's fields."""
        return cls(stream, name, range(stream.size), options, Fields(options, {}), batch_bytes)

    def anew(self, batch_bytes: int) -> "OpenFile":
        """The same file, for another pass. Passes share the stream, so an earlier one cannot go on afterwards."""
        return OpenFile(self.stream, self.name, self.span, self.options, self.fields, batch_bytes)

    @cached_property
    def _content(self) -> tuple[bytes, Iterator[bytes]]:
        if self.compression:
            return peek(decompress(self.stream, self.compression, self.batch_bytes), HEAD_BYTES)
        return self._stored_head, self.stream.between(0, self.stream.size, self.batch_bytes)

    @property
    def head(self) -> bytes:
        """The first bytes, decompressed."""
        return self._content[0]

    def chunks(self) -> Iterator[bytes]:
        """The whole file, decompressed. It can be read this way once."""
        return self._content[1]

    @cached_property
    def _encoding(self) -> tuple[str, int]:
        return encoding_of(self.head, self.options.encoding)

    @cached_property
    def text_head(self) -> bytes:
        """`head` as UTF-8, with no byte-order mark."""
        encoding, mark = self._encoding
        return b"".join(to_utf8([self.head[mark:]], encoding))[:HEAD_BYTES]

    def text(self) -> Iterator[bytes]:
        """`chunks` as UTF-8, with no byte-order mark."""
        encoding, mark = self._encoding
        return to_utf8(skip(self.chunks(), mark), encoding)

    @property
    def encoding(self) -> str:
        return self._encoding[0]

    @property
    def can_start_at_any_line(self) -> bool:
        is_like_ascii = self.encoding in ("utf-8", "ascii") or self.encoding.startswith(("iso8859-", "cp125"))
        return is_like_ascii and not self.compression

    def own_lines(self) -> range:
        """The bytes of the lines that begin in `span`. Line numbers count from the first of these."""
        start = line_start(self.stream, self.span.start, self.span.stop)
        stop = start if start == self.span.stop else line_start(self.stream, self.span.stop, self.stream.size)
        return range(start, stop)

    def text_in(self, span: range, scale: int = 1) -> Iterator[bytes]:
        """A part of a file that `can_start_at_any_line`, as UTF-8 in chunks of `scale` times the usual size."""
        encoding, mark = self._encoding
        return to_utf8(self.stream.between(max(span.start, mark), span.stop, self.batch_bytes * scale), encoding)


class InputFormat(NamedTuple):
    """A reader, and the ways to recognize and to split its files. Only `read` is required."""

    read: Callable[[OpenFile], Iterator[Batch]]
    suffixes: tuple[str, ...] = ()  # In lower case, with no dot.
    # Whether a file's first bytes prove this format, whatever its name and --input-format say.
    has_signature: Callable[[bytes], bool] = lambda head: False
    resembles: Callable[[OpenFile], bool] = lambda file: False  # Asked only where the name does not tell.
    # Whether `read` keeps to the file's `span`. If not, the file's first unit reads all of it.
    splits: Callable[[OpenFile], bool] = lambda file: False
    uncut_suffixes: tuple[str, ...] = ()  # The plan makes one unit of such a file. A change here redoes those files.
    needs_seeking: bool = False  # It cannot be read inside a compressed file, and numbers its records from its start.
    # For a format that splits only between groups of records: how many begin at each place. Empty if it is damaged.
    row_groups: Callable[[OpenFile], dict[int, int]] | None = None
    is_also_text: bool = False  # Then --input-format overrules its signature.
    # For a caller that wants every field. Empty for a format in which only the text matters.
    field_names: Callable[[OpenFile], list[str]] = lambda file: []
