"""Takes strings from the top level of JSON objects, several times as fast as Arrow.

It gives up on whatever is unusual, and takes no line that Arrow would refuse. So the result is the same without it.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.jit import bits_at, bits_between, inlined, kernel, load64, lowest_bit, store64, u
from tokcore.core.ragged import offsets_of
from tokcore.core.utf8 import is_utf8

_GIVE_UP = -1  # In place of a position.
_MOST_DEPTH, _MOST_VALUES, _MOST_DIGITS, _MOST_EXPONENT_DIGITS = 60, 1 << 20, 40, 2
_LF, _TAB, _SPACE, _QUOTE, _BACKSLASH, _COLON, _COMMA = b'\n\t "\\:,'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _E, _U = b"-+.09eu"
_TRUE, _FALSE, _NULL = map(tuple, (b"true", b"false", b"null"))
_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[[*b'"\\/bfnrt']] = [*b'"\\/\b\f\n\r\t']
_HEX = np.full(256, -1, np.int64)
_HEX[[*b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


def strings_in(data: bytes, starts: ndarray, names: Sequence[str]) -> list[pa.Array] | None:
    """A column for each name, from the lines that begin at `starts`. `data` ends in LF."""
    if not is_utf8(np.frombuffer(data, np.uint8)):
        return None
    keys = [name.encode(errors="surrogatepass") for name in names]
    edges = offsets_of(np.array([len(key) for key in keys]))
    out = np.empty((len(names) + 1, len(data) + 64), np.uint8)  # The last row takes the strings that are not wanted.
    offsets = np.zeros((len(names), len(starts) + 1), np.int32)
    if not _scan(np.frombuffer(data, np.uint8), starts, np.frombuffer(b"".join(keys), np.uint8), edges, out, offsets):
        return None
    buffers = ((pa.py_buffer(ends), pa.py_buffer(text[: ends[-1]])) for ends, text in zip(offsets, out, strict=False))
    return [pa.StringArray.from_buffers(len(starts), *each) for each in buffers]


@kernel
def _scan(data: ndarray, starts: ndarray, keys: ndarray, edges: ndarray, out: ndarray, offsets: ndarray) -> bool:
    """No step passes an LF, so none leaves `data`."""
    for row in range(len(starts)):
        if data[starts[row]] != _OPEN_OBJECT:
            return False
        end = _record(data, starts[row], keys, edges, out, offsets, row)
        if end == _GIVE_UP or data[end] != _LF:
            return False
    return True


@inlined
def _record(data: ndarray, at: int, keys: ndarray, edges: ndarray, out: ndarray, offsets: ndarray, row: int) -> int:
    """Each turn reads a value with its key, and the brackets or the comma after it. `objects` has a bit a level."""
    unwanted = len(offsets)
    depth = objects = found = 0
    for _ in range(_MOST_VALUES):
        field = unwanted
        if objects & 1:
            at, size = _string(data, at, out[unwanted], np.int64(0))
            if at == _GIVE_UP:
                break
            at = _skip_blanks(data, at)
            if data[at] != _COLON:
                break
            at = _skip_blanks(data, at + 1)
            field = _field_named(out[unwanted], size, keys, edges) if depth == 1 else unwanted
        if field != unwanted:
            if found >> field & 1:
                break
            found |= 1 << field
            at, offsets[field, row + 1] = _string(data, at, out[field], np.int64(offsets[field, row]))
        elif data[at] == _QUOTE:
            at = _string(data, at, out[unwanted], np.int64(0))[0]
        elif data[at] == _OPEN_OBJECT or data[at] == _OPEN_LIST:
            depth, objects = depth + 1, objects << 1 | (data[at] == _OPEN_OBJECT)
            at = _skip_blanks(data, at + 1)
            if depth > _MOST_DEPTH:
                break
            if data[at] != _closer(objects):
                continue
        else:
            at = _word_or_number(data, at)
        if at == _GIVE_UP:
            break
        at = _skip_blanks(data, at)
        while data[at] == _closer(objects):
            at, depth, objects = _skip_blanks(data, at + 1), depth - 1, objects >> 1
            if not depth:
                return at if found + 1 == 1 << unwanted else _GIVE_UP
        if data[at] != _COMMA:
            break
        at = _skip_blanks(data, at + 1)
    return _GIVE_UP


@inlined
def _closer(objects: int) -> int:
    return _CLOSE_OBJECT if objects & 1 else _CLOSE_LIST


@inlined
def _skip_blanks(data: ndarray, at: int) -> int:
    while data[u(at)] == _SPACE or data[u(at)] == _TAB:
        at += 1
    return at


@inlined
def _field_named(key: ndarray, size: int, keys: ndarray, edges: ndarray) -> int:
    for field in range(len(edges) - 1):
        if edges[field + 1] - edges[field] == size:
            alike = 0
            while alike < size and key[alike] == keys[edges[field] + alike]:
                alike += 1
            if alike == size:
                return field
    return len(edges) - 1


@inlined
def _string(data: ndarray, at: int, out: ndarray, size: int) -> tuple[int, int]:
    """Writes it after the `size` bytes that `out` has. Gives the position after it, and the new size."""
    if data[at] != _QUOTE:
        return _GIVE_UP, size
    at, size = _copy_plain(data, at + 1, out, size)
    while data[u(at)] == _BACKSLASH:
        escaped = _ESCAPED[data[u(at + 1)]]
        if escaped:
            out[u(size)], at, size = escaped, at + 2, size + 1
        else:
            code, at = _escaped_character(data, at)
            if at == _GIVE_UP:
                return _GIVE_UP, size
            size = _write_character(code, out, size)
        at, size = _copy_plain(data, at, out, size)
    return at + 1 if data[at] == _QUOTE else _GIVE_UP, size


@inlined
def _copy_plain(data: ndarray, at: int, out: ndarray, size: int) -> tuple[int, int]:
    """Up to a quote, a backslash or a control character."""
    plain = 64
    while plain == 64:
        window = load64(data, at)
        store64(out, size, window)
        plain = lowest_bit(bits_at(window, _QUOTE) | bits_at(window, _BACKSLASH) | bits_between(window, 0, _SPACE - 1))
        at, size = at + plain, size + plain
    return at, size


@inlined
def _escaped_character(data: ndarray, at: int) -> tuple[int, int]:
    code = _code_unit(data, at)
    low = _code_unit(data, at + 6) if 0xD800 <= code < 0xDC00 else 0
    if 0xDC00 <= low < 0xE000:
        return 0x10000 + (code - 0xD800 << 10) + low - 0xDC00, at + 12
    return code, _GIVE_UP if code < 0 or 0xD800 <= code < 0xE000 else at + 6


@inlined
def _code_unit(data: ndarray, at: int) -> int:
    r"""The number in a \uXXXX, or a negative one."""
    if at + 6 >= len(data) or data[u(at)] != _BACKSLASH or data[u(at + 1)] != _U:
        return -1
    code = 0
    for step in range(2, 6):
        code = code << 4 | _HEX[data[u(at + step)]]
    return code


@inlined
def _write_character(code: int, out: ndarray, size: int) -> int:
    more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)  # UTF-8's bytes after the first.
    out[u(size)] = (0xFF80 >> more & 0xFF | code >> 6 * more) if more else code
    for step in range(1, more + 1):
        out[u(size + step)] = 0x80 | code >> 6 * (more - step) & 0x3F
    return size + more + 1


@inlined
def _word_or_number(data: ndarray, at: int) -> int:
    if _spells(data, at, _TRUE) or _spells(data, at, _NULL):
        return at + len(_TRUE)
    if _spells(data, at, _FALSE):
        return at + len(_FALSE)
    at += data[at] == _MINUS
    at = at + 1 if data[at] == _ZERO else _digits(data, at, _MOST_DIGITS)
    if at != _GIVE_UP and data[at] == _POINT:
        at = _digits(data, at + 1, _MOST_DIGITS)
    if at != _GIVE_UP and data[at] | 0x20 == _E:
        is_signed = data[at + 1] == _MINUS or data[at + 1] == _PLUS
        at = _digits(data, at + 1 + is_signed, _MOST_EXPONENT_DIGITS)
    return at


@inlined
def _spells(data: ndarray, at: int, word: tuple[int, ...]) -> bool:
    alike = 0
    while alike < len(word) and data[at + alike] == word[alike]:
        alike += 1
    return alike == len(word)


@inlined
def _digits(data: ndarray, at: int, most: int) -> int:
    end = at
    while _ZERO <= data[u(end)] <= _NINE:
        end += 1
    return end if 0 < end - at <= most else _GIVE_UP
