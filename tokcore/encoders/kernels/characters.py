"""A byte of facts for each code point, learnt when the code point is first met."""

import sys
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from tokcore.core.compiling import kernel
from tokcore.encoders.kernels.rows import character_at

UNSEEN = 0
MET_UNSEEN = -1  # What a kernel returns, in place of a count, as soon as it meets an unseen code point.
_GROUP = 32  # Code points that are learnt together, since a text that has one will soon have its neighbours.


class CharacterTable:
    """Threads may share it: an entry changes once, from UNSEEN to a value that depends on its code point alone."""

    def __init__(self, learn: Callable[[list[str]], ndarray]) -> None:
        self._learn = learn
        self.kinds = np.zeros(sys.maxunicode + 1, np.uint8)
        self._fill(np.arange(128))

    def run(self, text: ndarray, attempt: Callable[[], int]) -> int:
        """Gives the count of `attempt`, a kernel's call that reads the table for the characters of `text`."""
        if (count := attempt()) == MET_UNSEEN:
            groups = np.zeros(len(self.kinds) // _GROUP, bool)
            _mark_unseen(text, self.kinds, groups)
            self._fill((np.flatnonzero(groups)[:, None] * _GROUP + np.arange(_GROUP)).reshape(-1))
            count = attempt()
        return count

    def _fill(self, codes: ndarray) -> None:
        if len(codes):
            self.kinds[codes] = self._learn([chr(code) for code in codes.tolist()])


@kernel
def _mark_unseen(text: ndarray, kinds: ndarray, groups: ndarray) -> None:
    at = 0
    while at < len(text):
        code, size = character_at(text, at)
        if size > 1 and kinds[code] == UNSEEN:
            groups[code // _GROUP] = True
        at += size
