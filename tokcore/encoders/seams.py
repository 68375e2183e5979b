"""Cuts a huge text into windows, so that what an engine needs while it works does not grow with the record."""

from collections.abc import Callable, Iterator

import numpy as np

WINDOW_BYTES = 1 << 20
HUGE_TEXT = 4 << 20  # Bytes. Ordinary batches are smaller, and are not cut.
_STRIDE = 1 << 10


def windows_of(text: np.ndarray, is_seam: Callable[[str], bool]) -> Iterator[tuple[int, int]]:
    """The start and stop of each, in UTF-8 `text`. `is_seam` tells whether one may end between two characters."""
    start = 0
    while start < len(text):
        stop = _next_seam(text, start + WINDOW_BYTES, is_seam)
        yield start, stop
        start = stop


def _next_seam(text: np.ndarray, at: int, is_seam: Callable[[str], bool]) -> int:
    while at < len(text):
        if text[at] & 0xC0 == 0x80:  # Inside a character.
            at += 1
            continue
        stretch = text[at : at + _STRIDE].tobytes().decode(errors="ignore")
        # A text with no seam mostly repeats itself, so each pair is judged once.
        for pair in dict.fromkeys(map(str.__add__, stretch, stretch[1:])):
            if is_seam(pair):
                return at + len(stretch[: stretch.index(pair) + 1].encode())
        at += _STRIDE
    return len(text)
