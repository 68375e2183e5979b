"""Opens an input file, detects its format from its name and first bytes, and hands it to that format's reader."""

import re
from collections.abc import Generator
from functools import cache
from pkgutil import resolve_name

from tokcore.sources.batch import Batch, Unreadable
from tokcore.sources.fields import Fields
from tokcore.sources.format import InputFormat, OpenFile
from tokcore.sources.formats import FORMATS, text
from tokcore.sources.options import ReadOptions
from tokcore.sources.stored import StoredInput
from tokcore.sources.streams import compression_of
from tokcore.sources.text_datasets import read_shard

_USUAL_TEXT_FIELD = ReadOptions().text_field
_COMPRESSED = ("gz", "bz2", "xz", "zst", "zstd")
_UNPACK, _CONVERT = "Unpack it first.", "Save its text as JSON Lines, CSV or Parquet, or leave it out of --input."
# Files that are given as input by mistake: their first bytes, what they are, and the cure.
_FOREIGN = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`."),
    (rb"PK\x03\x04.*(\[Content_Types\]\.xml|opendocument|xl/work)", "an Excel or other office file (a zip)", _CONVERT),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive", _UNPACK),
    (rb".{257}ustar(\0| {2}\0)", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07", "a 7z or RAR archive", _UNPACK),
    (rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x1f\x9d", "compressed with LZ4, Snappy or compress", _UNPACK),
    (rb"filedesc://", "an ARC file", "Convert it to WARC, as with `warcio recompress`."),
    (rb"%PDF-\d", "a PDF", _CONVERT),
    (rb"\xd0\xcf\x11\xe0", "an Excel or other office file", _CONVERT),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{0,8}[\0\x80-\xff]", "an image", _CONVERT),
    (rb"FEA1\0", "a Feather 1 file", "Save it again as Feather 2 or Parquet."),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"\x93NUMPY|\x80[\x02-\x05][\x95}\]c(]", "a binary NumPy or pickle file", _CONVERT),
    (rb"\x7fELF|Obj\x01|MMIDIDX\0", "a binary file", _CONVERT),
]
_ANY_FOREIGN = re.compile(b"|".join(magic for magic, _, _ in _FOREIGN), re.DOTALL)
_NOT_CONTROLS = bytes([*range(9, 14), 27, *range(32, 256)])
_load = cache(resolve_name)


def read_file(
    stored: StoredInput, options: ReadOptions, fields: Fields, size: int, cores: int = 1
) -> Generator[tuple[Batch, int], None, None]:
    """The records that begin in its span, in batches of about `size` bytes, each with the position reached."""
    if stored.file.shard:
        yield from read_shard(stored.file, stored.span, options, fields, size)
        return
    with stored.open_as_planned() as source:
        file = OpenFile(source, stored.file.name, stored.span, options, fields, size)
        file.cores = cores
        is_first_unit = not file.span.start  # It reads the whole of a file that cannot be split.
        if file.compression and not is_first_unit:
            return
        format = format_of(file)
        if format and (is_first_unit or format.splits(file)):
            for batch in format.read(file):
                yield batch, source.tell()


def _input_formats() -> dict[str, InputFormat]:
    return {name: _load(home) for name, home in FORMATS.items()}


def format_of(file: OpenFile) -> InputFormat | None:
    """None for a file with nothing in it."""
    proven, options = format_with_signature(file.head), file.options
    if file.compression and (compression_of(file.head) or (proven and proven.needs_seeking)):
        raise Unreadable(f"is a compressed or Parquet file inside a {file.compression} file. Decompress it first.")
    if proven and not (proven.is_also_text and options.input_format):
        return proven
    _refuse_foreign(file.head)
    if not file.text_head:
        return None
    if options.input_format:
        return _input_formats()[options.input_format]
    _refuse_binary(file.text_head[:8192])
    named = format_with_suffix(file.suffix)
    # People save tables and JSON as .txt too, so that name gives way when the options ask for fields.
    if named is text.FORMAT:
        names = [field.name for field in file.fields.all]
        is_in_doubt = names != [_USUAL_TEXT_FIELD] or bool(options.columns or options.text_template)
    else:
        is_in_doubt = named is None and options.records == "line" and not options.separator
    if is_in_doubt:
        named = next((each for each in _input_formats().values() if each.resembles(file)), None)
    return named or text.FORMAT


def format_with_signature(head: bytes) -> InputFormat | None:
    return next((each for each in _input_formats().values() if each.has_signature(head)), None)


def format_with_suffix(suffix: str) -> InputFormat | None:
    return next((each for each in _input_formats().values() if suffix in each.suffixes), None)


def may_split(name: str) -> bool:
    """By the name alone, so that planning opens no file. It only saves empty units: readers cope with any cut."""
    uncut = [*_COMPRESSED, *(suffix for each in _input_formats().values() for suffix in each.uncut_suffixes)]
    return not name.lower().endswith(tuple(f".{suffix}" for suffix in uncut))


def _refuse_foreign(head: bytes) -> None:
    if _ANY_FOREIGN.match(head):
        what, cure = next((what, cure) for magic, what, cure in _FOREIGN if re.match(magic, head, re.DOTALL))
        raise Unreadable(f"is {what}. {cure}")


def _refuse_binary(head: bytes) -> None:
    controls = len(head.translate(None, _NOT_CONTROLS))
    if controls < 3 or 20 * controls < len(head):
        return
    even, odd = head[::2].count(0), head[1::2].count(0)
    if 8 * min(even, odd) < max(even, odd) > len(head) // 16:
        raise Unreadable("looks like UTF-16 with no byte-order mark. Give --encoding utf-16.")
    raise Unreadable("is a binary file, not text. Leave it out of --input, or force it with --input-format.")
