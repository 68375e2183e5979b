"""UTF-8, for kernels: whether bytes are valid, and the character at a place."""

from typing import Any

import numpy as np
from numpy import ndarray

from tokcore.core.jit import bits_at, bits_between, inlined, kernel, load64, u


@kernel
def is_utf8(text: ndarray) -> bool:
    """Each window judges its bytes from the fourth on, since the three before a byte decide what it may be."""
    faults, judged = u(0), ~u(0)
    for at in range(0, len(text), 61):
        window = load64(text, at)
        if bits_between(window, 0x80, 0xFF):
            follows = bits_between(window, 0xC2, 0xF4) << u(1) | bits_between(window, 0xE0, 0xF4) << u(2)
            wrong = (follows | bits_between(window, 0xF0, 0xF4) << u(3)) ^ bits_between(window, 0x80, 0xBF)
            wrong |= bits_between(window, 0xC0, 0xC1) | bits_between(window, 0xF5, 0xFF)
            # Spellings that are longer than they need be, surrogates, and what lies beyond U+10FFFF.
            wrong |= bits_at(window, 0xE0) << u(1) & bits_between(window, 0x80, 0x9F)
            wrong |= bits_at(window, 0xF0) << u(1) & bits_between(window, 0x80, 0x8F)
            wrong |= bits_at(window, 0xED) << u(1) & bits_between(window, 0xA0, 0xBF)
            wrong |= bits_at(window, 0xF4) << u(1) & bits_between(window, 0x90, 0xBF)
            faults |= wrong & judged
        judged = ~u(7)
    return faults == u(0)


@inlined
def character_at(text: ndarray, at: int) -> tuple[int, int]:
    """The code point and its size in bytes. The text must be valid, or this may read beyond it."""
    first: Any = np.int64(text[u(at)])
    if first < 0x80:
        return first, 1
    second = text[u(at + 1)] & 0x3F
    if first < 0xE0:
        return (first & 0x1F) << 6 | second, 2
    third = text[u(at + 2)] & 0x3F
    if first < 0xF0:
        return (first & 0x0F) << 12 | second << 6 | third, 3
    return (first & 0x07) << 18 | second << 12 | third << 6 | text[u(at + 3)] & 0x3F, 4
