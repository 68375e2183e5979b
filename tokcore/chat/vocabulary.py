"""What chat needs of a tokenizer: to parse the template's special tokens and no others, and each token's bytes."""

import abc
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.ragged import Ragged
from tokcore.core.runtime import engine_threads
from tokcore.encoders.engine import Engine
from tokcore.encoders.hf_engine import HuggingFaceEngine
from tokcore.encoders.hf_json import byte_level_steps, numbered_pieces
from tokcore.encoders.hf_reference import Reference
from tokcore.encoders.pieces import pattern_of
from tokcore.encoders.spelling import bytes_of

_ALIAS = "\U0010fffc{}\U0010fffc"

# Protobuf merges what is appended to a message. This sets normalizer_spec.add_dummy_prefix to false.
_NO_PREFIX = b"\x1a\x02\x18\x00"
_MARKUP = re.compile(r"<[^\s<>]+>|\[[^\s\[\]]+\]")


class Text(NamedTuple):
    text: str
    literals: Sequence[int] = ()  # Where special tokens start that are to stay text.


class Vocabulary(abc.ABC):
    special: Collection[str] = ()  # The special tokens, which stay text where a conversation spells them.
    markers: Collection[str] = ()  # Those, and any other tokens that are always taken whole.
    hungry: Sequence[int] = ()  # The ids of tokens that swallow the white space after them.
    spellings: Ragged  # The bytes that each id stands for.
    is_faithful = False  # Whether ids that spell as many bytes as an NFC text spell that text.

    @abc.abstractmethod
    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        """`array` holds the same texts."""

    def restarts_at(self, token: str) -> bool:
        """Whether a text may be cut just before this special token, and its two halves be tokenized apart."""
        return False


def _spellings_of(tokens: Sequence[bytes]) -> Ragged:
    return Ragged.from_bytes(pa.array(tokens, pa.large_binary()))


class ByteVocabulary(Vocabulary):
    is_faithful = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.spellings = _spellings_of([b"", *(bytes([byte]) for byte in range(256))])

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        return self._engine.encode_bare(array)


class HuggingFaceVocabulary(Vocabulary):
    """For any tokenizer that runs on the tokenizers library."""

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
        is_byte_level = bool(byte_level_steps(self._definition))
        prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
        tokens = [b""] * self._engine.vocab_size
        for piece, number in numbered_pieces(self._definition):
            tokens[number] = bytes_of(piece.removeprefix(prefix).removesuffix(suffix), is_byte_level)
        for each in self._added:
            tokens[self._engine.find_token(each["content"]) or 0] = each["content"].encode()
        return _spellings_of(tokens)

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        ids = self._engine.encode_in_slices(array)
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

    def restarts_at(self, token: str) -> bool:
        # The library first cuts a text at its added tokens, and then treats each stretch by itself.
        own = next(each for each in self._added if each["content"] == token)
        if self._recounts or any(own.get(flag) for flag in ("lstrip", "single_word", "normalized")):
            return False
        heads, others = tuple(token[:size] for size in range(1, len(token))), (each["content"] for each in self._added)
        return not any((other != token and token in other) or other[1:].endswith(heads) for other in others)

    def _miscounted(self, texts: Sequence[Text], ids: Ragged) -> set[int]:
        """The rows whose ids have more or fewer special tokens than their text spells."""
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


class SentencePieceVocabulary(Vocabulary):
    """For a SentencePiece .model, which is cut at its special tokens as transformers cuts Llama's."""

    def __init__(self, data: bytes, name: str, named: Collection[str], source: str) -> None:
        """The pieces that `source`, the template, spells as markup are special too: a .model does not mark them."""
        from tokcore.encoders.spm_model import open_model  # Only this family needs sentencepiece.

        self._model = model = open_model(data, name)
        pieces = [model.id_to_piece(number) for number in range(model.get_piece_size())]
        wanted = {*named, *_MARKUP.findall(source)}
        self._ids = {
            piece: number
            for number, piece in enumerate(pieces)
            if model.is_control(number) or model.is_unknown(number) or piece in wanted
        }
        self.special = self.markers = self._ids
        self.spellings, self._finder = _spellings_of(list(map(bytes_of, pieces))), pattern_of(self._ids)
        # A model that tidies white space, as T5's does, starts every stretch with one space whatever it is given.
        self._adds_space = model.normalize("a").startswith("▁") and model.normalize(" a") != model.normalize("a")
        if self._adds_space:
            self._model = open_model(data + _NO_PREFIX, name)

    def encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        rows = list(map(self._cut, texts))
        stretches = [part for row in rows for part in row if isinstance(part, str)]
        encoded = iter(self._model.encode(stretches, num_threads=engine_threads()) if stretches else ())
        return Ragged.from_lists(
            [[each for part in row for each in (next(encoded) if isinstance(part, str) else (part,))] for row in rows]
        )

    def _cut(self, each: Text) -> list[str | int]:
        """Stretches of text, and the ids of the special tokens between them."""
        text, literals, start = each.text, set(each.literals), 0
        parts: list[str | int] = []
        cuts: list[int] = []
        for found in [*self._finder.finditer(text), None]:
            if found and found.start() in literals:
                if self._ids[found[0]] in self._model.encode(found[0]):  # The model itself would find it.
                    cuts.append(found.start() + 1)
                continue
            stretches = [text[a:b] for a, b in pairwise([start, *cuts, found.start() if found else len(text)])]
            if self._adds_space and not start and stretches[0][:1] not in ("", " ", "▁"):
                stretches[0] = " " + stretches[0]
            parts += [*stretches, self._ids[found[0]]] if found else stretches
            start, cuts = found.end() if found else 0, []
        return parts
