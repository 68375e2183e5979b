"""Encodes a huge text a window at a time, with the ids that sentencepiece gives the whole.

The library takes up to fifty times a text's size. Windows end between two characters that no piece has side by side.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from sentencepiece import SentencePieceProcessor

from tokcore.encoders.kernels.plan import are_switched_off
from tokcore.encoders.seams import windows_of
from tokcore.encoders.spm_proto import BPE, UNIGRAM, parse_model

if TYPE_CHECKING:
    from tokcore.encoders.kernels.spm_unigram import UnigramSearch


class _Differs(Exception):
    """This version of the library searches otherwise than the kernel."""


class WindowedModel:
    def __init__(self, model: SentencePieceProcessor) -> None:
        self._model, self._stated = model, parse_model(model.serialized_model_proto())
        spellings = [piece.spelling for piece in self._stated.pieces]
        self._neighbours = {each[at : at + 2] for each in spellings for at in range(len(each) - 1)}
        steps = self._stated.normalizer
        steps.charsmap, steps.adds_space, steps.trims_spaces = b"", False, False
        self._stated.ClearField("self_test")
        self._of_normalized = SentencePieceProcessor(model_proto=self._stated.SerializeToString())

    @cached_property
    def _search(self) -> "UnigramSearch | None":
        if self._stated.trainer.model_type != UNIGRAM or are_switched_off():
            return None
        try:
            from tokcore.encoders.kernels.spm_unigram import UnigramSearch

            return UnigramSearch(self._stated, self._model.unk_id())
        except Exception:  # The library gives the same ids, so a numba that does not work costs only memory.
            return None

    def encode(self, text: bytes | str) -> np.ndarray:
        if self._stated.trainer.model_type == BPE or self._search:
            with contextlib.suppress(_Differs):
                return np.concatenate([np.zeros(0, np.int32), *self._in_windows(text)])
        return self._model.encode(text, out_type="numpy")

    def _in_windows(self, text: bytes | str) -> Iterator[np.ndarray]:
        normalized = np.frombuffer(self._model.normalize(text.encode() if isinstance(text, str) else text), np.uint8)
        unknown, so_far, previous = self._model.unk_id(), 0.0, None
        for start, stop in windows_of(normalized, lambda pair: pair not in self._neighbours):
            window = normalized[start:stop].tobytes()
            ids = self._of_normalized.encode(window, out_type="numpy")
            if self._search:
                if not np.array_equal(self._search.encode(window, 0.0)[0], ids):
                    raise _Differs
                ids, so_far = self._search.encode(window, so_far)
            yield ids[1:] if previous == ids[0] == unknown else ids  # A run of unknown characters is one token.
            previous = ids[-1]
