"""sentencepiece's normalizer: it replaces the longest text that its table has, again and again, and tidies spaces.

The table is a trie in the layout of the library Darts, followed by the replacements, each of which ends in NUL.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from tokcore.core.jit import inlined, kernel, u
from tokcore.core.ragged import Ragged
from tokcore.core.utf8 import character_at, is_utf8
from tokcore.encoders.hf_json import METASPACE
from tokcore.encoders.kernels import require

_SPACE, _MARKER = ord(" "), tuple(METASPACE.encode())
_LABEL, _HAS_VALUE, _VALUE = 0x800000FF, 0x100, 0x7FFFFFFF  # Parts of a unit of the trie.
_LONGEST_REPLACEMENT = 64
_NONE = -1


class Charsmap:
    """It writes the marker ▁ as a space."""

    def __init__(self, steps: Any) -> None:
        """`steps` is the model's normalizer."""
        require(steps.escapes_spaces, "a model that keeps real spaces")
        blob, self._switches = steps.charsmap, (steps.adds_space, steps.trims_spaces)
        size = int.from_bytes(blob[:4], "little")
        self._trie = np.frombuffer(blob[4 : 4 + size] or bytes(4), "<u4").astype(np.int64)
        self._replacements = np.frombuffer(blob[4 + size :] + b"\0", np.uint8)
        self._growth = max(int(np.diff(np.flatnonzero(self._replacements == 0), prepend=-1).max()), 1)
        require(self._growth <= _LONGEST_REPLACEMENT and is_utf8(self._replacements), "this table of characters")
        self._ascii = np.zeros(256, np.uint8)
        _tabulate_ascii(self._trie, self._replacements, np.zeros(2, np.uint8), self._ascii)

    def normalize(self, texts: Ragged) -> Ragged:
        out, ends = np.empty(len(texts.values) * self._growth + len(texts) + 1, np.uint8), np.zeros_like(texts.offsets)
        _normalize(texts.values, texts.offsets, self._trie, self._replacements, self._ascii, *self._switches, out, ends)
        return Ragged(out[: ends[-1]], ends)


@inlined
def _offset(unit: int) -> int:
    return unit >> 10 << ((unit & 0x200) >> 6)


@inlined
def _longest_key(trie: ndarray, text: ndarray, start: int, stop: int) -> tuple[int, int, bool]:
    """Its replacement's place and its end, and whether a key could go on beyond `stop`."""
    found, end, node = _NONE, start, _offset(trie[0])
    for at in range(start, stop):
        node ^= text[u(at)]
        if node >= len(trie) or trie[u(node)] & _LABEL != text[u(at)] or not text[u(at)]:
            return found, end, False
        unit = trie[u(node)]
        node ^= _offset(unit)
        if unit & _HAS_VALUE and node < len(trie):
            found, end = trie[u(node)] & _VALUE, at + 1
    return found, end, True


@kernel
def _tabulate_ascii(trie: ndarray, replacements: ndarray, pair: ndarray, table: ndarray) -> None:
    """What each ASCII character becomes when another follows it. It stays 0 unless that is always one and the same."""
    for code in range(1, 128):
        pair[0] = code
        found = min(_longest_key(trie, pair, 0, 1)[0], len(replacements) - 2)
        if found == _NONE or replacements[found + 1] == 0:
            table[code] = code if found == _NONE else replacements[found]
        for other in range(128):
            pair[1] = other
            if _longest_key(trie, pair, 0, 2)[2]:
                table[code] = 0


@kernel
def _normalize(
    text: ndarray,
    offsets: ndarray,
    trie: ndarray,
    replacements: ndarray,
    table: ndarray,
    adds_space: bool,
    trims: bool,
    out: ndarray,
    ends: ndarray,
) -> None:
    size = 0
    for row in range(len(offsets) - 1):
        at, stop, after_space = offsets[row], offsets[row + 1], trims
        out[size] = _SPACE
        size += adds_space and at < stop
        while at < stop:
            byte = table[text[u(at)]]
            if byte and at + 1 < stop and text[u(at + 1)] < 0x80:
                out[u(size)], is_space = byte, byte == _SPACE
                at, size, after_space = at + 1, size + 1 - (after_space & is_space), trims & is_space
                continue
            first, end, _ = _longest_key(trie, text, at, stop)
            if 0 <= first < len(replacements) and (end == stop or text[u(end)] & 0xC0 != 0x80):
                source, last = replacements, first
                while replacements[u(last)]:
                    last += 1
            else:
                source, first, end = text, at, at + character_at(text, at)[1]
                last = end
            while after_space and first < last and source[u(first)] == _SPACE:
                first += 1
            while first < last:
                is_marker = source[u(first)] == _MARKER[0] and (source[first + 1], source[first + 2]) == _MARKER[1:]
                out[u(size)], after_space = _SPACE if is_marker else source[u(first)], source[u(first)] == _SPACE
                first, size = first + 1 + 2 * is_marker, size + 1
            at, after_space = end, after_space & trims
        while trims and size > ends[row] and out[size - 1] == _SPACE:
            size -= 1
        ends[row + 1] = size
