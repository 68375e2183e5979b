"""The tokenizers library, whose ids every faster engine must equal, behind one face for its two APIs: 0.2x and 1.x.

Its versions know different Unicodes, so the kernels ask the installed one what it does with each character. 1.x runs a
step only inside a whole tokenizer, so each such probe is a tiny tokenizer whose ids give the answer away.
"""

import hashlib
import re
import weakref
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers

from tokcore.core.ragged import Ragged
from tokcore.encoders import hf_json
from tokcore.encoders.engine import Markers, PairLayout, UnencodableText
from tokcore.encoders.hf_json import BYTE_LETTERS, Json

REFERENCE = f"tokenizers {tokenizers.__version__}"
COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # Whether this is 1.x.
_SHORT_TEXT = 400  # Characters. Below this a list of ids is cheaper to get than an array.
# What each kind of model says of text outside its vocabulary, when it has no unknown token to give.
_NO_UNKNOWN_TOKEN = re.compile(r"Missing \[UNK\] token|Unk token .* not found|`unk_id` is missing", re.DOTALL)

# Texts on which splitting rules and Unicode versions tend to differ.
_TEST_TEXTS = (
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

# Conversations need one tokenizer both with and without special tokens, and compiling it takes most of a second.
_compiled: weakref.WeakValueDictionary[bytes, "Reference"] = weakref.WeakValueDictionary()


class Reference:
    name = REFERENCE

    def __init__(self, definition: Json | str, parse_special_tokens: bool = False) -> None:
        text = definition if isinstance(definition, str) else msgspec.json.encode(definition).decode()
        if COMPILES:
            twin = _compiled.get(key := hashlib.sha256(text.encode()).digest())
            self.tokenizer: Any = twin.tokenizer if twin else tokenizers.Tokenizer.from_str(text).compile()
            self._how, _compiled[key] = {"encode_special_tokens": not parse_special_tokens}, self
        else:
            self.tokenizer, self._how = tokenizers.Tokenizer.from_str(text), {}
            self.tokenizer.encode_special_tokens = not parse_special_tokens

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

    def encode_marked(self, *texts: str) -> tuple[list[int], list[int]]:
        """The ids and token types of one text or a pair, with the markers."""
        inputs = (texts,) if COMPILES and len(texts) == 2 else texts
        encoding = self.tokenizer.encode(*inputs, add_special_tokens=True, **self._how)
        return encoding.ids, encoding.type_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)


def probes_for(definition: Json) -> list[str]:
    """The texts on which an engine must equal the reference before it is used."""
    added = [token["content"] for token in definition.get("added_tokens") or []]
    return [*_TEST_TEXTS, *(f"a {token} b{token}{token}c \n{token}\n" for token in added[:200] + added[200:][-200:])]


def layouts_of(post_processor: Json | None) -> Markers:
    """The markers that a post-processor puts around a text and a pair, learnt by trial.

    The trial has a vocabulary of its own, since the real one may lack any given text. The place of a text is where
    the ids change with it.
    """
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
    trial = Reference(hf_json.tokenizer(model, post_processor=post_processor))
    ids, _ = trial.encode_marked("a")
    places = _differences(ids, trial.encode_marked("b")[0])
    if len(places) != 1:
        raise ValueError("its post-processor changes the text's own ids")
    return Markers(tuple(ids[: places[0]]), tuple(ids[places[0] + 1 :]), _pair_layout(trial))


def _pair_layout(trial: Reference) -> PairLayout | None:
    try:
        ids, types = trial.encode_marked("a", "b")
        a, b = _differences(ids, trial.encode_marked("b", "a")[0])
    except Exception:  # The library has no layout for pairs, or it does not hold each text once.
        return None
    if (ids[a], ids[b]) != (0, 1):
        return None
    marker_types = tuple(kind for place, kind in enumerate(types) if place not in (a, b))
    return PairLayout(tuple(ids[:a]), tuple(ids[a + 1 : b]), tuple(ids[b + 1 :]), marker_types, (types[a], types[b]))


def _differences(ids: list[int], others: list[int]) -> list[int]:
    return np.flatnonzero(np.not_equal(ids, others)).tolist()


def normalizing(normalizer: Json) -> Reference:
    """A tokenizer whose ids are the bytes of the normalized text."""
    as_bytes = hf_json.byte_level(False, use_regex=False)
    return Reference(hf_json.tokenizer(_byte_model([]), normalizer=normalizer, pre_tokenizer=as_bytes))


class WordCounter:
    """Tells into how many words a pre-tokenizer cuts a `context`, such as "a{}a", with each character in it."""

    def __init__(self, pre_tokenizer: Json, context: str) -> None:
        model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
        self._context, self._tokenizer = context, Reference(hf_json.tokenizer(model, pre_tokenizer=pre_tokenizer))

    def count(self, characters: list[str]) -> np.ndarray:
        return self._tokenizer.encode_bare([self._context.format(each) for each in characters]).lengths


class JoinProbe:
    """Tells whether a byte-level pre-tokenizer keeps a character in one word with the text `before` it."""

    def __init__(self, pre_tokenizer: Json, before: str) -> None:
        last = BYTE_LETTERS[before.encode()[-1]]
        model = _byte_model([(last, each) for each in BYTE_LETTERS])
        self._before, self._tokenizer = before, Reference(hf_json.tokenizer(model, pre_tokenizer=pre_tokenizer))

    def joins(self, characters: list[str]) -> np.ndarray:
        ids = self._tokenizer.encode_bare([self._before + each for each in characters])
        return ids.sums(ids.values >= len(BYTE_LETTERS)) > 0


def _byte_model(merges: list[tuple[str, str]]) -> Json:
    tokens = [*BYTE_LETTERS, *map("".join, merges)]
    return {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": merges}
