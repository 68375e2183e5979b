"""The base of the GPT-2 and Reformer classes, whose methods have the names that transformers gave them."""

import abc
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tokcore.core.blocks import mend_surrogates
from tokcore.core.errors import UsageError
from tokcore.encoders.engine import checked_ids


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Its `split` gives plain text and the tokens by turns. Of two tokens at one place, the longer wins."""
    longest_first = sorted(set(tokens), key=lambda token: (-len(token), token))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class PieceTokenizer(abc.ABC):
    def __init__(
        self, vocab: dict[str, int], named: dict[str, str | None], others: Iterable[str], parse_special_tokens: bool
    ) -> None:
        """`named` holds the special tokens that have a role, such as "eos"."""
        self._ids, self._tokens = vocab, {number: token for token, number in vocab.items()}
        self._id_limit = max(self._tokens) + 1
        self.unk_token, self.bos_token, self.eos_token, self.pad_token = map(named.get, ("unk", "bos", "eos", "pad"))
        self._special = {token for token in (*named.values(), *others) if token}
        self._parsed = pattern_of(self._special & vocab.keys() if parse_special_tokens else ())

    @abc.abstractmethod
    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str: ...

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def unk_token_id(self) -> int | None:
        """None if the vocabulary lacks the token. So too for the other three."""
        return self._ids.get(self.unk_token or "")

    @property
    def bos_token_id(self) -> int | None:
        return self._ids.get(self.bos_token or "")

    @property
    def eos_token_id(self) -> int | None:
        return self._ids.get(self.eos_token or "")

    @property
    def pad_token_id(self) -> int | None:
        return self._ids.get(self.pad_token or "")

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An id for a token, or a list for a list."""
        return self._id_of(tokens) if isinstance(tokens, str) else [self._id_of(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Sequence[int] | np.ndarray) -> Any:
        """A token for an id, or a list for a list."""
        tokens = self._tokens_of(ids)
        return tokens if np.ndim(ids) else tokens[0]

    def decode(self, ids: int | Sequence[int] | np.ndarray, skip_special_tokens: bool = False) -> str:
        skipped = self._special if skip_special_tokens else ()
        return self.convert_tokens_to_string([token for token in self._tokens_of(ids) if token not in skipped])

    def _tokens_of(self, ids: int | Sequence[int] | np.ndarray) -> list[str]:
        try:
            return [self._tokens[number] for number in checked_ids(ids, self._id_limit)]
        except KeyError as error:
            raise UsageError(f"The vocabulary has no token with id {error.args[0]}.") from None

    def _id_of(self, token: str) -> int:
        number = self._ids.get(token, None if token in self._special else self._unknown_id)
        if number is None:
            raise UsageError(f"The vocabulary has no token {token!r}. Use one that get_vocab() lists.")
        return number

    @property
    def _unknown_id(self) -> int | None:
        return self.unk_token_id

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        """The text cut at the special tokens that are parsed, and whether each part is one."""
        if not isinstance(text, str):
            raise TypeError(f"A tokenizer takes a str, not {type(text).__name__}.")
        return [(part, i % 2 == 1) for i, part in enumerate(self._parsed.split(mend_surrogates(text))) if part]
