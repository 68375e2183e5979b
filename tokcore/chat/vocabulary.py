"""What chat needs of a tokenizer: to parse the template's special tokens and no others, and each token's bytes."""

import abc
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.encoders.engine import Engine
from tokcore.encoders.hf.accelerators import byte_level_steps
from tokcore.encoders.hf.engine import HuggingFaceEngine
from tokcore.encoders.hf.reference import Reference
from tokcore.encoders.pieces import pattern_of
from tokcore.encoders.spelling import bytes_of

_BYTES_A_THREAD = 1 << 18


class Text(NamedTuple):
    text: str
    literals: Sequence[int] = ()  # Where special tokens start that are to stay text.


class Vocabulary(abc.ABC):
    special: Collection[str] = ()  # What a conversation may not forge.
    markers: Collection[str] = ()  # Those, and any other tokens that are always taken whole.
    hungry: Sequence[int] = ()  # The ids of tokens that swallow the white space after them.
    spellings: Ragged  # The bytes that each id stands for.
    is_faithful = False  # Whether ids that spell as many bytes as an NFC text spell that text.

    @abc.abstractmethod
    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        """`array` holds the same texts."""


def in_slices(engine: Engine, texts: pa.Array) -> Ragged:
    return Ragged.stacked([engine.encode_bare(part) for part in slices_of(texts, _BYTES_A_THREAD * engine_threads())])


def spellings_of(tokens: Sequence[bytes]) -> Ragged:
    return Ragged.from_bytes(pa.array(tokens, pa.large_binary()))


class ByteVocabulary(Vocabulary):
    is_faithful = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.spellings = spellings_of([b"", *(bytes([byte]) for byte in range(256))])

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        return self._engine.encode_bare(array)


# Chat with any tokenizer that runs on the tokenizers library.

_ALIAS = "\U0010fffc{}\U0010fffc"


class HuggingFaceVocabulary(Vocabulary):
    def __init__(self, engine: HuggingFaceEngine, named: Collection[str], protects: bool) -> None:
        """`engine` parses special tokens. `named` are special even if tokenizer.json does not say so."""
        self._engine, self._definition = engine, engine.definition
        self._added = added = self._definition.get("added_tokens") or []
        special = [each for each in added if (each.get("special") or each["content"] in named) and each["content"][1:]]
        self.special = self._ids = {each["content"]: engine.find_token(each["content"]) for each in special}
        self.markers = [each["content"] for each in added if each["content"].strip()]
        self.hungry = [each["id"] for each in added if each.get("rstrip")]
        self._finder, self._loading = pattern_of(each["content"] for each in added), threading.Lock()
        normalizer, steps = self._definition.get("normalizer") or {}, byte_level_steps(self._definition)
        changes = [
            step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") not in (None, "NFC")
        ]
        self.is_faithful = bool(steps) and not changes and not any(step.get("add_prefix_space") for step in steps)
        # A normalizer can turn other text into a special token, such as [sep], or <s> in full-width letters.
        model = self._definition["model"]
        is_piece = isinstance(model["vocab"], list) or model.get("type") == "WordLevel"  # Unigram's is a list.
        self._recounts = protects and bool(changes) and (is_piece or any(each.get("normalized") for each in special))

    @cached_property
    def spellings(self) -> Ragged:  # type: ignore[override]
        model = self._definition["model"]
        vocab = model["vocab"]
        pieces = vocab.items() if isinstance(vocab, dict) else ((piece, at) for at, (piece, _) in enumerate(vocab))
        is_byte_level = bool(byte_level_steps(self._definition))
        prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        tokens = [b""] * self._engine.vocab_size
        for piece, number in pieces:
            tokens[number] = bytes_of(piece.removeprefix(prefix).removesuffix(suffix), is_byte_level)
        for each in self._added:
            tokens[self._engine.find_token(each["content"]) or 0] = each["content"].encode()
        return spellings_of(tokens)

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        ids = in_slices(self._engine, array)
        rows = {row for row, each in enumerate(texts) if each.literals}
        if self._recounts:
            rows |= self._miscounted(texts, ids)
        if not rows:
            return ids
        with self._loading:
            careful = self._careful
        redone = careful.encode_bare([self._with_aliases(texts[row]) for row in sorted(rows)])
        both, order = Ragged.stacked([ids, redone]), np.arange(len(ids))
        order[sorted(rows)] = len(ids) + np.arange(len(rows))
        return both.spans(both.offsets[order], both.offsets[order + 1])

    def _miscounted(self, texts: Sequence[Text], ids: Ragged) -> set[int]:
        counted = {token: number for token, number in self._ids.items() if number not in self._engine.markers.unknown}
        found = ids.sums(np.isin(ids.values, np.array(list(counted.values()))))
        spelt = [sum(token in counted for token in self._finder.findall(each.text)) for each in texts]
        return set(np.flatnonzero(found != spelt).tolist())

    def _with_aliases(self, each: Text) -> str:
        literals = set(each.literals)

        def alias(found: re.Match[str]) -> str:
            return found[0] if found.start() in literals else self._aliases.get(found[0], found[0])

        # No tokenizer has a use for this noncharacter, and with it a text could spell an alias.
        return self._finder.sub(alias, each.text.replace(_ALIAS[0], "\ufffd"))

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {token: _ALIAS.format(number) for number, token in enumerate(self.special)}

    @cached_property
    def _careful(self) -> Reference:
        """The same tokenizer with its special tokens under other names, so their own names are ordinary text."""
        names, model = self._aliases, dict(self._definition["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        else:
            model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [merge for merge in model["merges"] if names.keys().isdisjoint(_pieces_of(merge))]
        added = [
            each | {"content": names[each["content"]], "normalized": False} if each["content"] in names else each
            for each in self._added
        ]
        changed = {"model": model, "added_tokens": added, "post_processor": None}
        return Reference(msgspec.json.encode(self._definition | changed).decode(), True)


def _pieces_of(merge: Any) -> tuple[str, ...]:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right
