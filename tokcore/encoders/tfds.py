"""The text encoders of TensorFlow Datasets (`tfds.deprecated.text`) and their files, with no TensorFlow.

These classes take one text at a time. A pipeline uses `tfds_engines`, which gives the same ids for whole blocks.
"""

import abc
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from tokcore.core.errors import UsageError, cause_of
from tokcore.encoders.engine import LoadedFile, PathLike, UnencodableText, checked_ids, text_of
from tokcore.storage import write_file

__all__ = [
    "ByteTextEncoder",
    "SubwordTextEncoder",
    "TextEncoder",
    "TextEncoderConfig",
    "TokenTextEncoder",
    "Tokenizer",
]


_METADATA = "### Metadata: "

Text = str | bytes
Ids = Sequence[int] | np.ndarray
_Read = Callable[[str], LoadedFile]

_WORDS, _RUNS = re.compile(r"\w+"), re.compile(r"\w+|\W+")
_MIXED = re.compile(r"\w\W|\W\w")

_TOKEN_METADATA = {
    "oov_buckets": int,
    "oov_token": str,
    "lowercase": bool,
    "has_tokenizer": bool,
    "strip_vocab": bool,
    "decode_token_separator": str,
}

UNDERSCORE = "\\&undsc"  # Stands for the text's own underscores, since `_` in a subword is a following space.
_MOST_CACHED_TOKENS = 1 << 18
_LONGEST_CACHED_TOKEN = 64


def _parse_file(file: LoadedFile, kind: str, types: Mapping[str, Any] = {}) -> tuple[list[str], dict[str, Any]]:
    """TFDS's format is `### ClassName`, then `### Metadata: ` with JSON, then a token on each line.

    Gives the tokens, and the metadata, whose keys and values must fit `types`.
    """
    text = text_of(*file)
    if text.startswith(f"### {kind}\r\n"):  # Git or an editor has changed the line ends.
        text = text.replace("\r\n", "\n")
    header, *lines = text.split("\n")
    if header != f"### {kind}":
        raise UsageError(f"{file.name} does not start with `### {kind}`. Give a file that save_to_file wrote.")
    if len(lines) < 2 or lines.pop():
        raise UsageError(f"{file.name} is cut short: its last line has no line end. Fetch or save it again.")
    try:
        metadata = msgspec.convert(json.loads(lines[0].removeprefix(_METADATA)), dict[str, Any])
        if unknown := metadata.keys() - types.keys():
            raise ValueError(f"{min(unknown)} is no argument of {kind}")
        return lines[1:], {key: msgspec.convert(value, types[key], strict=False) for key, value in metadata.items()}
    except ValueError as error:
        raise UsageError(f"{file.name}, line 2: bad metadata ({cause_of(error)}). Save it again.") from None


def _format_file(kind: str, lines: Sequence[str], metadata: Mapping[str, Any]) -> bytes:
    for line in lines:
        if "\n" in line:
            raise UsageError(f"Cannot save the token {line!r}: its line feed would shift all later ids. Remove it.")
    head = [f"### {kind}", _METADATA + json.dumps(metadata, sort_keys=True)]
    return "\n".join([*head, *lines, ""]).encode()


class _Loadable(abc.ABC):
    @classmethod
    def load_from_file(cls, filename_prefix: PathLike) -> Self:
        return cls._from_files(os.fspath(filename_prefix), LoadedFile.at)

    @classmethod
    @abc.abstractmethod
    def _from_files(cls, prefix: str, read: _Read) -> Self:
        """An engine has its files in memory already, so it gives a `read` of its own."""


def _as_text(text: Text) -> str:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(f"Text is a str or UTF-8 bytes, not {type(text).__name__}.")
    return text if isinstance(text, str) else text.decode()


class TextEncoder(abc.ABC):
    """Id 0 is padding: `encode` never gives it, `decode` drops it, and `vocab_size` counts it."""

    @abc.abstractmethod
    def encode(self, s: Text) -> list[int]: ...

    @abc.abstractmethod
    def decode(self, ids: Ids) -> str: ...

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

    @abc.abstractmethod
    def save_to_file(self, filename_prefix: PathLike) -> None: ...

    @classmethod
    @abc.abstractmethod
    def load_from_file(cls, filename_prefix: PathLike) -> Self: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__} vocab_size={self.vocab_size}>"

    def _without_padding(self, ids: Ids) -> list[int]:
        return [number for number in checked_ids(ids, self.vocab_size) if number]


def _decode_with_bytes(ids: Sequence[int], tokens: Sequence[str]) -> str:
    """For a vocabulary of `tokens` from id 1, and then the 256 bytes."""
    first_byte = len(tokens) + 1
    parts = (tokens[number - 1].encode() if number < first_byte else bytes([number - first_byte]) for number in ids)
    return b"".join(parts).decode(errors="replace")


def _is_mixed(token: str) -> bool:
    return not token.isalnum() and bool(_MIXED.search(token))


class _Reserved:
    """Tokens that are found anywhere in a text. Of two at one place, the first listed wins."""

    def __init__(self, tokens: Iterable[Text] | None) -> None:
        self.tokens = [_as_text(token) for token in tokens or ()]
        if twice := [token for token, count in Counter(self.tokens).items() if count > 1]:
            raise UsageError(f"Duplicates found in tokens: {twice[:5]}. List each once.")
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self.tokens))})")

    def split(self, text: str) -> list[str]:
        """Plain text and reserved tokens by turns."""
        return self._pattern.split(text) if self.tokens else [text]


class Tokenizer(_Loadable):
    """Splits text into runs of word characters. With `alphanum_only` false, the other runs are kept too.

    Then `join(tokenize(s))` is `s`.
    """

    def __init__(self, alphanum_only: bool = True, reserved_tokens: Iterable[Text] | None = None) -> None:
        self._alphanum_only, self._reserved = alphanum_only, _Reserved(reserved_tokens)

    @property
    def alphanum_only(self) -> bool:
        return self._alphanum_only

    @property
    def reserved_tokens(self) -> set[str]:
        return set(self._reserved.tokens)

    def tokenize(self, s: Text) -> list[str]:
        find = (_WORDS if self._alphanum_only else _RUNS).findall
        tokens: list[str] = []
        for i, part in enumerate(self._reserved.split(_as_text(s))):
            tokens += [part] if i % 2 and part else find(part)
        return tokens

    def join(self, tokens: Iterable[str]) -> str:
        return (" " if self._alphanum_only else "").join(tokens)

    def save_to_file(self, filename_prefix: PathLike) -> None:
        metadata = {"alphanum_only": self._alphanum_only, "reserved_tokens": self._reserved.tokens}
        write_file(os.fspath(filename_prefix) + ".tokenizer", _format_file("Tokenizer", [], metadata))

    @classmethod
    def _from_files(cls, prefix: str, read: _Read) -> Self:
        types = {"alphanum_only": bool, "reserved_tokens": list[str] | None}
        return cls(**_parse_file(read(f"{prefix}.tokenizer"), "Tokenizer", types)[1])


class ByteTextEncoder(_Loadable, TextEncoder):
    """An id for each byte. n additional tokens take the ids 1 to n, and a byte is its value + n + 1."""

    def __init__(self, additional_tokens: Iterable[Text] | None = None) -> None:
        self._reserved = _Reserved(additional_tokens)
        self._ids = {token: number for number, token in enumerate(self._reserved.tokens, 1)}

    @property
    def additional_tokens(self) -> list[str]:
        return list(self._reserved.tokens)

    @property
    def vocab_size(self) -> int:
        return 1 + len(self._ids) + 256

    def encode(self, s: Text) -> list[int]:
        if isinstance(s, bytes) and not self._ids:  # They need not be UTF-8.
            return [byte + 1 for byte in s]
        ids, first_byte = [], len(self._ids) + 1
        for i, part in enumerate(self._reserved.split(_as_text(s))):
            ids += [self._ids[part]] if i % 2 and part else [byte + first_byte for byte in part.encode()]
        return ids

    def decode(self, ids: Ids) -> str:
        return _decode_with_bytes(self._without_padding(ids), self._reserved.tokens)

    def save_to_file(self, filename_prefix: PathLike) -> None:
        write_file(os.fspath(filename_prefix) + ".bytes", _format_file("ByteTextEncoder", self._reserved.tokens, {}))

    @classmethod
    def _from_files(cls, prefix: str, read: _Read) -> Self:
        return cls(_parse_file(read(f"{prefix}.bytes"), "ByteTextEncoder")[0])


class TokenTextEncoder(_Loadable, TextEncoder):
    """The entries of `vocab_list` take the ids from 1, and the buckets for unknown tokens follow.

    >>> TokenTextEncoder(["hello", "world"]).encode("hello, new world!")
    [1, 3, 2]
    """

    def __init__(
        self,
        vocab_list: Iterable[Text],
        oov_buckets: int = 1,
        oov_token: Text = "UNK",
        lowercase: bool = False,
        tokenizer: Tokenizer | None = None,
        strip_vocab: bool = True,
        decode_token_separator: str = " ",
    ) -> None:
        if oov_buckets < 0:
            raise UsageError(f"oov_buckets cannot be {oov_buckets}: give 0 or more.")
        tokens = [_as_text(token).strip() if strip_vocab else _as_text(token) for token in vocab_list]
        self._tokens = [token.lower() for token in tokens] if lowercase else tokens
        self._ids = {token: number for number, token in enumerate(self._tokens, 1)}
        self._buckets, self._oov_token, self._lowercase = oov_buckets, _as_text(oov_token), lowercase
        self._tokenizer = tokenizer or Tokenizer(reserved_tokens=[each for each in self._tokens if _is_mixed(each)])
        self._has_tokenizer, self._strips, self._separator = bool(tokenizer), strip_vocab, decode_token_separator

    @property
    def tokens(self) -> list[str]:
        return list(self._tokens)

    @property
    def oov_token(self) -> str:
        return self._oov_token

    @property
    def lowercase(self) -> bool:
        return self._lowercase

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def vocab_size(self) -> int:
        return 1 + len(self._tokens) + self._buckets

    def encode(self, s: Text) -> list[int]:
        text = _as_text(s).lower() if self._lowercase else _as_text(s)
        return self._ids_of(self._tokenizer.tokenize(text))

    def _ids_of(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token) or self._bucket_of(token) for token in tokens]

    def _bucket_of(self, token: str) -> int:
        if not self._buckets:
            raise UnencodableText(f"Out of vocabulary token {token[:60]!r}. Add it, or set oov_buckets to 1 or more.")
        digest = hashlib.md5(token.encode(), usedforsecurity=False).digest() if self._buckets > 1 else b""
        return 1 + len(self._tokens) + int.from_bytes(digest) % self._buckets

    def decode(self, ids: Ids) -> str:
        known = len(self._tokens)
        tokens = (self._tokens[n - 1] if n <= known else self._oov_token for n in self._without_padding(ids))
        return self._separator.join(tokens)

    def save_to_file(self, filename_prefix: PathLike) -> None:
        if type(self._tokenizer) is not Tokenizer:
            raise UsageError(
                f"A file cannot hold the code of {type(self._tokenizer).__name__}, so this encoder would load with "
                "other ids. Pickle it, or give it a plain Tokenizer."
            )
        path = os.fspath(filename_prefix) + ".tokens"
        metadata: dict[str, Any] = {
            "lowercase": self._lowercase,
            "oov_buckets": int(self._buckets),
            "oov_token": self._oov_token,
        }
        if self._has_tokenizer:
            metadata["has_tokenizer"] = True
        # TFDS never writes these two, but it passes them to its constructor if they are there.
        if not self._strips:
            metadata["strip_vocab"] = False
        if self._separator != " ":
            metadata["decode_token_separator"] = self._separator
        data = _format_file("TokenTextEncoder", self._tokens, metadata)
        if self._has_tokenizer:
            self._tokenizer.save_to_file(path)
        write_file(path, data)

    @classmethod
    def _from_files(cls, prefix: str, read: _Read) -> Self:
        file = read(f"{prefix}.tokens")
        tokens, options = _parse_file(file, "TokenTextEncoder", _TOKEN_METADATA)
        if options.pop("has_tokenizer", False):
            options["tokenizer"] = Tokenizer._from_files(f"{prefix}.tokens", read)
        try:
            return cls(tokens, **options)
        except UsageError as error:
            raise UsageError(f"{file.name}: {error}") from None


class SubwordTextEncoder(_Loadable, TextEncoder):
    """Takes the longest subword that fits, or else bytes. The subwords have the ids from 1, and the bytes follow."""

    def __init__(self, vocab_list: Iterable[Text] | None = None) -> None:
        self._subwords = [_as_text(subword) for subword in vocab_list or () if subword]
        self._first_byte = len(self._subwords) + 1
        self._ids = {subword: number for number, subword in enumerate(self._subwords, 1)}
        self._ids[UNDERSCORE] = self._first_byte + ord("_")
        self._longest = max(map(len, self._ids))
        self._spellings = [each[:-1] + " " if each.endswith("_") else each for each in self._subwords]
        self._tokenizer = Tokenizer(False, dict.fromkeys([UNDERSCORE, *filter(_is_mixed, self._subwords)]))
        self._cache: dict[tuple[str, bool], list[int]] = {}

    @property
    def subwords(self) -> list[str]:
        return list(self._subwords)

    @property
    def vocab_size(self) -> int:
        return self._first_byte + 256

    def encode(self, s: Text) -> list[int]:
        tokens, ids = self._tokenizer.tokenize(s), []
        for i, token in enumerate(tokens):
            # A lone space goes with the token before it. After a spelt-out escape, TFDS also encodes it by itself.
            if token != " " or i == 0 or tokens[i - 1] == UNDERSCORE:
                ids += self._ids_of(token, tokens[i + 1 : i + 2] == [" "])
        return ids

    def _ids_of(self, token: str, before_space: bool) -> list[int]:
        if (ids := self._cache.get((token, before_space))) is None:
            # Text that spells the escape is cut in two, so that it does not come back as an underscore.
            parts = [token[:2], token[2:]] if token == UNDERSCORE else [token.replace("_", UNDERSCORE)]
            if before_space:
                parts[-1] += "_"
            ids = [number for part in parts for number in self._match(part)]
            if len(self._cache) < _MOST_CACHED_TOKENS and len(token) <= _LONGEST_CACHED_TOKEN:
                self._cache[token, before_space] = ids
        return ids

    def _match(self, token: str) -> Iterator[int]:
        start = 0
        while start < len(token):
            for end in range(min(len(token), start + self._longest), start, -1):
                if number := self._ids.get(token[start:end]):
                    yield number
                    break
            else:
                yield from (self._first_byte + byte for byte in token[start].replace("_", " ").encode())
            start = end

    def decode(self, ids: Ids) -> str:
        return _decode_with_bytes(self._without_padding(ids), self._spellings)

    def save_to_file(self, filename_prefix: PathLike) -> None:
        lines = [f"'{subword}'" for subword in self._subwords]
        write_file(os.fspath(filename_prefix) + ".subwords", _format_file("SubwordTextEncoder", lines, {}))

    @classmethod
    def _from_files(cls, prefix: str, read: _Read) -> Self:
        return cls([line[1:-1] for line in _parse_file(read(f"{prefix}.subwords"), "SubwordTextEncoder")[0]])


class TextEncoderConfig:
    """Names an encoder, or the class and size of one that is yet to be made."""

    def __init__(
        self,
        encoder: TextEncoder | None = None,
        encoder_cls: type[TextEncoder] | None = None,
        vocab_size: int | None = None,
        name: str | None = None,
    ) -> None:
        if encoder and (encoder_cls or vocab_size):
            raise UsageError("If encoder is provided, encoder_cls and vocab_size must be None: it fixes both.")
        self.encoder = ByteTextEncoder() if encoder_cls is ByteTextEncoder else encoder
        self.encoder_cls = type(encoder) if encoder else encoder_cls
        self.vocab_size = encoder.vocab_size if encoder else vocab_size
        self.name = name
