"""A byte of facts for each code point, learnt when the code point is first met."""

import sys
from collections.abc import Callable

import msgspec
import numpy as np
from numpy import ndarray

from tokcore.core.jit import kernel
from tokcore.core.ragged import Ragged
from tokcore.encoders.files import BYTE_CHARS
from tokcore.encoders.hf.reference import Reference
from tokcore.encoders.kernels.plan import Step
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


# Asks the installed tokenizers library what it does with characters, since its versions know different Unicodes.
#
# 1.x runs a step only inside a whole tokenizer. So each probe is a tiny tokenizer whose ids give the answer away.

BYTE_LETTERS = [BYTE_CHARS[byte] for byte in range(256)]
_BYTES_AS_THEY_ARE = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _tokenizer(normalizer: Step | None, pre_tokenizer: Step, model: Step) -> Reference:
    steps = {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model}
    return Reference(msgspec.json.encode({"version": "1.0", "added_tokens": [], **steps}).decode(), False)


def _byte_model(merges: list[tuple[str, str]]) -> Step:
    tokens = [*BYTE_LETTERS, *map("".join, merges)]
    return {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}


class NormalizerProbe:
    def __init__(self, normalizer: Step) -> None:
        self._tokenizer = _tokenizer(normalizer, _BYTES_AS_THEY_ARE, _byte_model([]))

    def normalize(self, texts: list[str]) -> Ragged:
        """The bytes of each normalized text, as int32."""
        return self._tokenizer.encode_bare(texts)


class WordCounter:
    def __init__(self, pre_tokenizer: Step) -> None:
        self._tokenizer = _tokenizer(None, pre_tokenizer, {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"})

    def count(self, texts: list[str]) -> ndarray:
        return self._tokenizer.encode_bare(texts).lengths


class JoinProbe:
    """Tells whether a byte-level pre-tokenizer keeps a character in one word with the text `before` it."""

    def __init__(self, pre_tokenizer: Step, before: str) -> None:
        self._before, last = before, BYTE_LETTERS[before.encode()[-1]]
        self._tokenizer = _tokenizer(None, pre_tokenizer, _byte_model([(last, each) for each in BYTE_LETTERS]))

    def joins(self, characters: list[str]) -> ndarray:
        ids = self._tokenizer.encode_bare([self._before + each for each in characters])
        return ids.sums(ids.values >= len(BYTE_LETTERS)) > 0
