"""Notices input that spells special tokens, such as chats that were rendered already, where they would stay text."""

import re
from collections import Counter
from functools import lru_cache

import numpy as np
import pyarrow as pa

from tokcore.core.columns import COMPLETION, PAIR, TARGET_TEXT, TEXT
from tokcore.core.counts import Counts
from tokcore.core.errors import InputError, printable
from tokcore.encoders.encoder import FramedEncoder

_LIKE_A_TOKEN = re.compile(r"<[^<>\s]{1,60}>|\[[^\[\]\s]{1,40}\]")
_RECORDS, _CHARS = 16, 2000  # Of each block, and at each end of a text.


class SpeltTokens:
    def __init__(self, encoder: FramedEncoder) -> None:
        self._encoder = encoder
        self._is_special = lru_cache(4096)(self._stays_text)

    def count(self, records: pa.RecordBatch) -> dict[str, int]:
        """About how many of the records spell one, by the first that they spell."""
        if self._encoder.options.parse_special_tokens or not self._encoder.spec.files or not records:
            return {}
        rows = np.linspace(0, len(records) - 1, min(len(records), _RECORDS)).astype(np.int64)
        columns = [
            records[name].take(rows).to_pylist() for name in (TEXT, PAIR, TARGET_TEXT) if name in records.schema.names
        ]
        is_completion = COMPLETION in records.schema.names
        found = Counter(filter(None, (self._first_in(texts, is_completion) for texts in zip(*columns, strict=True))))
        return {token: round(count * len(records) / len(rows)) for token, count in found.items()}

    def _first_in(self, texts: tuple[str, ...], is_completion: bool) -> str | None:
        ends = " ".join(text if len(text) <= 2 * _CHARS else f"{text[:_CHARS]} {text[-_CHARS:]}" for text in texts)
        tokens = list(filter(self._is_special, _LIKE_A_TOKEN.findall(ends)))
        if is_completion and tokens and ends.endswith(tokens[-1]) and self._is_eos(tokens[-1]):
            tokens.pop()  # It becomes the EOS that ends every completion.
        return tokens[0] if tokens else None

    def _is_eos(self, token: str) -> bool:
        return self._encoder.engine.find_token(token) == self._encoder.framing.eos

    def _stays_text(self, text: str) -> bool:
        engine = self._encoder.engine
        token = engine.find_token(text)
        return isinstance(token, int) and token not in engine.encode_bare(pa.array([text])).values


def commonly_spelt(counts: Counts) -> str | None:
    """The commonest token, if most of the written records spell one."""
    if 2 * sum(counts.spelt.values()) <= counts.written:
        return None
    return printable(max(counts.spelt, key=counts.spelt.__getitem__))


def require_decision(counts: Counts, parse_special_tokens: bool | None) -> None:
    if parse_special_tokens is None and (token := commonly_spelt(counts)):
        raise InputError(
            f"Most records spell a special token, such as {token}, which would be cut up like any other text. Nothing "
            "was published. Give --parse-special-tokens to make it the token, or --no-parse-special-tokens to keep "
            "it text."
        )
