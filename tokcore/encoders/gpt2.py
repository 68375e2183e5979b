"""GPT-2's byte-level BPE: a readable implementation, and the same interface on the engine that pipelines use."""

import json
import os
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import regex

from tokcore.encoders.engine import Engine, EngineSource, LoadedFile, PathLike, UncorrectedTokenizer, as_strings
from tokcore.encoders.hf_engine import HuggingFaceEngine
from tokcore.encoders.hf_json import BYTE_CHARS, GPT2
from tokcore.encoders.pieces import PieceTokenizer
from tokcore.encoders.vocab_files import read_bpe
from tokcore.storage import write_file

__all__ = ["GPT2Tokenizer", "GPT2TokenizerFast"]

_WORD = regex.compile(GPT2)
_CHAR_BYTES = {char: bytes([byte]) for byte, char in BYTE_CHARS.items()}
_END = "<|endoftext|>"
_MOST_CACHED_WORDS = 100_000


class GPT2Tokenizer(PieceTokenizer):
    """Lossless, and adds no markers.

    >>> GPT2Tokenizer("vocab.json", "merges.txt").encode("Hello world")
    [15496, 995]
    """

    def __init__(
        self,
        vocab_file: PathLike,
        merges_file: PathLike,
        errors: str = "replace",
        unk_token: str | None = _END,
        bos_token: str | None = _END,
        eos_token: str | None = _END,
        *,
        add_prefix_space: bool = False,
        parse_special_tokens: bool = False,
    ) -> None:
        self._name = os.fspath(vocab_file)
        self._bpe = read_bpe(LoadedFile.at(vocab_file), LoadedFile.at(merges_file))
        named = {"unk": unk_token, "bos": bos_token, "eos": eos_token}
        super().__init__(self._bpe.vocab, named, (), parse_special_tokens)
        self.errors, self.add_prefix_space = errors, add_prefix_space
        self._ranks = {pair: rank for rank, pair in enumerate(self._bpe.merges)}
        self._cache: dict[str, list[str]] = {}

    @property
    def vocab_size(self) -> int:
        return len(self)

    def encode(self, text: str, *, add_prefix_space: bool | None = None) -> list[int]:
        return self.convert_tokens_to_ids(self.tokenize(text, add_prefix_space=add_prefix_space))

    def tokenize(self, text: str, *, add_prefix_space: bool | None = None) -> list[str]:
        tokens = []
        for part, is_special in self._parts(text):
            tokens += [part] if is_special else self._tokenize(self._prefix(part, add_prefix_space) + part)
        return tokens

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return b"".join(map(self._bytes_of, tokens)).decode(errors=self.errors)

    def save_vocabulary(self, save_directory: PathLike) -> tuple[str, str]:
        """Writes vocab.json and merges.txt, and gives their paths."""
        vocab = json.dumps(self._bpe.vocab, ensure_ascii=False)
        merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in self._bpe.merges)
        return (
            write_file(os.path.join(save_directory, "vocab.json"), vocab.encode()),
            write_file(os.path.join(save_directory, "merges.txt"), merges.encode()),
        )

    def _prefix(self, part: str, wanted: bool | None) -> str:
        return " " if (self.add_prefix_space if wanted is None else wanted) and not part.startswith(" ") else ""

    def _bytes_of(self, token: str) -> bytes:
        if token in self._special:
            return token.encode()
        return b"".join(_CHAR_BYTES.get(char) or char.encode() for char in token)

    def _tokenize(self, text: str) -> list[str]:
        tokens = []
        for word in _WORD.findall(text):
            if (merged := self._cache.get(word)) is None:
                merged = self._merge([BYTE_CHARS[byte] for byte in word.encode()])
                if len(self._cache) < _MOST_CACHED_WORDS:
                    self._cache[word] = merged
            tokens += merged
        return tokens

    def _merge(self, tokens: list[str]) -> list[str]:
        """Joins the pair of the lowest rank, wherever it occurs, until no pair has a rank."""
        while ranked := [pair for pair in pairwise(tokens) if pair in self._ranks]:
            best = min(ranked, key=self._ranks.__getitem__)
            merged = tokens[:1]
            for token in tokens[1:]:
                if (merged[-1], token) == best:
                    merged[-1] += token
                else:
                    merged.append(token)
            tokens = merged
        return tokens


class GPT2TokenizerFast(GPT2Tokenizer):
    """Takes the arguments of `GPT2Tokenizer`, and `trim_offsets`."""

    def __init__(self, *arguments: Any, trim_offsets: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.trim_offsets = trim_offsets

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and where each token starts and ends in `text`. Tokens that share a character each span it.

        >>> GPT2TokenizerFast("vocab.json", "merges.txt").encode_with_offsets("Hello world")
        ([15496, 995], [(0, 5), (6, 11)])
        """
        tokens, offsets, done = [], [], 0
        for part, is_special in self._parts(text):
            prefix = "" if is_special else self._prefix(part, None)
            found = [part] if is_special else self._tokenize(prefix + part)
            sizes = [len(part.encode())] if is_special else [len(token) for token in found]
            if not is_special and sum(sizes) != len((prefix + part).encode()):
                sizes = [1 if token == self.unk_token else len(token) for token in found]
            tokens += found
            offsets += [(done + start, done + end) for start, end in self._spans(part, sizes, len(prefix))]
            done += len(part)
        return self.convert_tokens_to_ids(tokens), offsets

    def _spans(self, text: str, sizes: list[int], prefix: int) -> Iterable[tuple[int, int]]:
        """In characters, for tokens of `sizes` bytes. The first `prefix` bytes are not in the text."""
        char_of_byte = (np.cumsum(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80) - 1).tolist()
        for first, after in pairwise([0, *(np.cumsum(sizes) - prefix).tolist()]):
            start, end = (char_of_byte[first], char_of_byte[after - 1] + 1) if after else (0, 0)
            if self.trim_offsets:
                start = end - len(text[start:end].lstrip(" "))
                end = start + len(text[start:end].rstrip(" "))
            yield start, end

    @cached_property
    def _engine(self) -> Engine:
        lacks_bytes = not _CHAR_BYTES.keys() <= self._ids.keys()
        unknown = self.unk_token if lacks_bytes and self.unk_token in self._ids else None
        return HuggingFaceEngine(UncorrectedTokenizer(self._bpe.definition(unknown=unknown)), EngineSource(self._name))

    def _tokenize(self, text: str) -> list[str]:
        return [self._tokens[number] for number in self._engine.encode_bare(as_strings([text])).values.tolist()]
