"""One face on the two APIs of the tokenizers library, 0.2x and 1.x."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from tokcore.core.ragged import Ragged
from tokcore.encoders.engine import UnencodableText

REFERENCE = f"tokenizers {tokenizers.__version__}"
COMPILES = hasattr(tokenizers.Tokenizer, "compile")
_SHORT_TEXT = 400  # Characters. Below this a list of ids is cheaper to get than an array.
# What each kind of model says of text outside its vocabulary, when it has no unknown token to give.
_NO_UNKNOWN_TOKEN = re.compile(r"Missing \[UNK\] token|Unk token .* not found|`unk_id` is missing", re.DOTALL)


class Reference:
    def __init__(self, definition: str, parse_special_tokens: bool) -> None:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
        if COMPILES:
            self.tokenizer = tokenizer.compile()
            self._how = {"encode_special_tokens": not parse_special_tokens}
        else:
            tokenizer.encode_special_tokens = not parse_special_tokens
            self.tokenizer, self._how = tokenizer, {}

    def encode_bare(self, texts: list[str]) -> Ragged:
        try:
            return self._encode_batch(texts)
        except Exception as error:  # tokenizers has no classes for its errors.
            if _NO_UNKNOWN_TOKEN.search(str(error)):
                raise UnencodableText(str(error)) from error
            raise

    def _encode_batch(self, texts: list[str]) -> Ragged:
        if not COMPILES:
            return Ragged.from_lists([e.ids for e in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)])
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False, **self._how)
        if sum(map(len, texts)) < _SHORT_TEXT * len(texts):
            return Ragged.from_lists([each.ids for each in encodings])
        return Ragged.from_arrays([np.from_dlpack(each.ids_dlpack) for each in encodings])

    def encode_one(self, *texts: str, markers: bool) -> tuple[list[int], list[int]]:
        """The ids and token types of one text or a pair."""
        inputs = (texts,) if COMPILES and len(texts) == 2 else texts
        encoding = self.tokenizer.encode(*inputs, add_special_tokens=markers, **self._how)
        return encoding.ids, encoding.type_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)


# The texts on which an engine must equal the reference before it is used.

# Where splitting rules and Unicode versions tend to differ.
_PROBES = (
    "Hello, world! It's 1234567.89; I'LL say they'Re snake_case/camelCase...\r\n\r\n\tdef f(x):\n        return x  ",
    "",
    " ",
    "\n\n a \n \n",
    "naïve e\u0301 ﬁn ǅ İß ٣٤٥ ²½ Ⅷ 中文、かな 한국어 हिन्दी ไทย Привет 👩\u200d👩\u200d👧 \ufeff\ufffd",
    "a\x00b\x0b\x1c\x1f\x7f\x85c\xa0 d\u180e e\u2003\u2028 f\u3000\u200bg 'ſ 'K",
    "a\u0870b\U00011f04c\U0001e5d0d\U00010940e\U000323b0f\ua7ce 1\U00011de0 \U00011935\U00011930 a\u1dfa\u0334",
    "a\U0001246f's 1\U00012475  \U00012475",  # Digits only in the newest Unicode.
    # Every byte that UTF-8 has, since a vocabulary may lack some.
    "".join(map(chr, [*range(0x801), *range(0x1000, 0x10000, 0x1000), 0x10000, *range(0x40000, 0x110000, 0x40000)])),
    "=" * 300 + " " * 300 + "ab" * 300,
)


def probes_for(definition: dict[str, Any]) -> list[str]:
    added = [token["content"] for token in definition.get("added_tokens") or []]
    return [*_PROBES, *(f"a {token} b{token}{token}c \n{token}\n" for token in added[:200] + added[200:][-200:])]
