"""What chat needs of a tokenizer: to parse the template's special tokens and no others, and to say where tokens lie."""

import abc
import re
import threading
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.chat.template import Template
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.runtime import engine_threads
from tokcore.encoders.encoder import engine_for
from tokcore.encoders.engine import Engine
from tokcore.encoders.hf_engine import HuggingFaceEngine
from tokcore.encoders.hf_json import byte_level_steps, numbered_pieces
from tokcore.encoders.hf_reference import Reference
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.pieces import pattern_of
from tokcore.encoders.spec import TokenizerSpec
from tokcore.encoders.spelling import bytes_of

_ALIAS = "\U0010fffc{}\U0010fffc"
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = 32  # Any byte above it is called ink here.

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
    def _encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        """`array` holds the same texts."""

    def encode(self, texts: Sequence[Text]) -> Ragged:
        return self._encode(*_with_array(texts))

    def restarts_at(self, token: str) -> bool:
        """Whether a text may be cut just before this special token, and its two halves be tokenized apart."""
        return False

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.special)

    def after_last_special(self, text: str) -> str:
        """What follows the last special token, trimmed."""
        return text[max((found.end() for found in self.special_pattern.finditer(text)), default=0) :].strip()

    def encode_with_edges(
        self, texts: Sequence[Text], edges: Sequence[list[int]]
    ) -> tuple[Ragged, np.ndarray, list[int]]:
        """Also finds the tokens that overlap some stretches of each text.

        `edges` has each row's starts and ends by turns, in characters. Gives them all as places in `ids.values`, and
        the rows for which that is not certain. The engines give no offsets, so there are three ways to find them. Each
        is exact where it applies, and a row takes the first that does.
        """
        texts, array = _with_array(texts)
        ids, data = self._encode(texts, array), Ragged.from_bytes(array)
        rows = np.repeat(np.arange(len(texts)), np.fromiter(map(len, edges), np.int64, len(edges)))
        if not len(rows):
            return ids, rows, []
        in_bytes = np.fromiter(chain.from_iterable(map(_in_bytes, texts, edges)), np.int64, len(rows))
        starts = offsets_of(self.spellings.lengths[ids.values])  # Of each token, in the bytes that the ids spell.

        # 1. The ids spell the text itself.
        places, is_known = starts[ids.offsets[rows]] + in_bytes, np.zeros(len(texts), bool)
        if self.is_faithful:
            is_known = np.fromiter((unicodedata.is_normalized("NFC", text) for text, _ in texts), bool, len(texts))
            is_known &= np.diff(starts[ids.offsets]) == data.lengths

        # 2. They spell it but for white space, which prefix spaces add and some special tokens swallow.
        if not is_known[rows].all():
            is_alike, by_ink = self._by_ink(data, ids, starts, rows, data.offsets[rows] + in_bytes)
            places = np.where(is_known[rows], places, by_ink)
            is_known |= is_alike
        found = np.searchsorted(starts, places)
        found[::2] = np.searchsorted(starts, places[::2], "right") - 1

        # 3. The text up to each edge is tokenized by itself.
        unsure = []
        for row in np.unique(rows[~is_known[rows]]).tolist():
            own = self._by_prefixes(texts[row], ids.slice(row, row + 1), edges[row])
            found[rows == row] = ids.offsets[row] + np.array(own or 0)
            if not own:
                unsure.append(row)
        return ids, found.clip(ids.offsets[rows], ids.offsets[rows + 1]), unsure

    def _by_ink(
        self, data: Ragged, ids: Ragged, starts: np.ndarray, rows: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows' ids spell the same ink as their text, and where `places` lie in what they spell."""
        spelt = Ragged(self.spellings.take(ids.values).values, starts[ids.offsets])
        (text_at, text_ink), (spelt_at, spelt_ink) = _ink(data), _ink(spelt)
        is_alike = pc.equal(text_ink.to_bytes(), spelt_ink.to_bytes()).to_numpy(zero_copy_only=False)
        before = np.searchsorted(text_at[:-1], places) - text_ink.offsets[rows]
        text_left, text_right = _gap(data, text_at, text_ink, rows, before)
        left, right = _gap(spelt, spelt_at, spelt_ink, rows, before)
        is_swallowed = np.isin(np.append(ids.values, -1)[np.searchsorted(starts, left) - 1], self.hungry)
        # A prefix space stands first in its gap, and counts with the word after it.
        stays_left = (places == text_left) | (is_swallowed & (before > 0))
        return is_alike, np.where(stays_left, left, np.maximum(left, right - (text_right - places)))

    def _by_prefixes(self, whole: Text, ids: Ragged, edges: list[int]) -> list[int] | None:
        """None if cutting the text changes more than the one token at the cut."""
        found = []
        for number, edge in enumerate(edges):
            prefix = self.encode([Text(whole.text[:edge], [at for at in whole.literals if at < edge])])
            shared = int(shared_lengths(prefix, ids)[0])
            if (left_over := len(prefix.values) - shared) > 1:
                return None
            found.append(shared + left_over * (number % 2))
        return found


def vocabulary_for(
    spec: TokenizerSpec, options: EncodeOptions, special_tokens: Mapping[str, str], templates: list[Template]
) -> Vocabulary:
    engine = engine_for(spec, msgspec.structs.replace(options, parse_special_tokens=True))
    if spec.family == "bytes":
        return _ByteVocabulary(engine)
    for name, token in special_tokens.items():
        if token and any(name in each.names for each in templates) and engine.find_token(token) is None:
            raise UsageError(
                f"The chat template writes the {name} {token!r}, which is not a token of {spec.name}. "
                "Give the model's tokenizer.json, or a folder that holds it."
            )
    named = set(special_tokens.values())
    if spec.family == "sentencepiece":  # A .model does not mark the pieces that its template spells as markup.
        named.update(piece for each in templates for piece in _MARKUP.findall(each.source))
        return _SentencePieceVocabulary(spec.read_files()["*.model"], spec.name, named)
    if isinstance(engine, HuggingFaceEngine):
        return _HuggingFaceVocabulary(engine, named, protects=not options.parse_special_tokens)
    raise UsageError(f"{spec.name} cannot tokenize conversations. Use a Hugging Face or SentencePiece tokenizer.")


def shared_lengths(some: Ragged, others: Ragged) -> np.ndarray:
    """For each row, how many ids the two start with alike."""
    lengths = np.minimum(some.lengths, others.lengths)
    some, others = some.head(lengths), others.head(lengths)
    differences = np.append(np.flatnonzero(some.values != others.values), len(some.values))
    starts = some.offsets[:-1]
    return np.minimum(differences[np.searchsorted(differences, starts)] - starts, lengths)


def _with_array(texts: Sequence[Text]) -> tuple[Sequence[Text], pa.Array]:
    try:
        return texts, pa.array([each.text for each in texts], pa.large_string())
    except UnicodeEncodeError:  # JSON can spell half a character. One takes the place of each, so no edge moves.
        return _with_array([each._replace(text=_SURROGATE.sub("\ufffd", each.text)) for each in texts])


def _in_bytes(each: Text, edges: list[int]) -> list[int]:
    if each.text.isascii():
        return edges
    return list(accumulate(len(each.text[start:end].encode()) for start, end in pairwise([0, *edges])))


def _ink(data: Ragged) -> tuple[np.ndarray, Ragged]:
    """Where the ink is, with one place to spare, and each row's."""
    at = np.flatnonzero(data.values > _SPACE)
    return np.append(at, 0), Ragged(data.values[at], np.searchsorted(at, data.offsets))


def _gap(
    data: Ragged, at: np.ndarray, ink: Ragged, rows: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of the white space that follows `before` bytes of a row's ink."""
    nth = np.minimum(ink.offsets[rows] + before, ink.offsets[rows + 1])
    left = np.where(nth > ink.offsets[rows], at[nth - 1] + 1, data.offsets[rows])
    return left, np.where(nth < ink.offsets[rows + 1], at[nth], data.offsets[rows + 1])


def _spellings_of(tokens: Sequence[bytes]) -> Ragged:
    return Ragged.from_bytes(pa.array(tokens, pa.large_binary()))


class _ByteVocabulary(Vocabulary):
    is_faithful = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.spellings = _spellings_of([b"", *(bytes([byte]) for byte in range(256))])

    def _encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        return self._engine.encode_bare(array)


class _HuggingFaceVocabulary(Vocabulary):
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
        changes = {step.get("type") for step in normalizer.get("normalizers", [normalizer])} - {None, "NFC"}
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

    def _encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
        ids = self._engine.encode_in_slices(array)
        rows = {row for row, each in enumerate(texts) if each.literals}
        if self._recounts:
            rows |= self._miscounted(texts, ids)
        if not rows:
            return ids
        with self._loading:
            careful = self._careful
        redone = careful.encode_bare([self._with_aliases(texts[row]) for row in sorted(rows)])
        order = np.arange(len(ids))
        order[sorted(rows)] = len(ids) + np.arange(len(rows))
        return Ragged.stacked([ids, redone]).take(order)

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
        return Reference(self._definition | changed, parse_special_tokens=True)


def _pieces_of(merge: Any) -> tuple[str, ...]:
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right


class _SentencePieceVocabulary(Vocabulary):
    """For a SentencePiece .model, which is cut at its special tokens as transformers cuts Llama's."""

    def __init__(self, data: bytes, name: str, named: Collection[str]) -> None:
        from tokcore.encoders.spm_model import open_model  # Only this family needs sentencepiece.

        self._model = model = open_model(data, name)
        pieces = [model.id_to_piece(number) for number in range(model.get_piece_size())]
        self._ids = {
            piece: number
            for number, piece in enumerate(pieces)
            if model.is_control(number) or model.is_unknown(number) or piece in named
        }
        self.special = self.markers = self._ids
        self.spellings = _spellings_of(list(map(bytes_of, pieces)))
        # A model that tidies white space, as T5's does, starts every stretch with one space whatever it is given.
        self._adds_space = model.normalize("a").startswith("▁") and model.normalize(" a") != model.normalize("a")
        if self._adds_space:
            self._model = open_model(data + _NO_PREFIX, name)

    def _encode(self, texts: Sequence[Text], array: pa.Array) -> Ragged:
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
        for found in [*self.special_pattern.finditer(text), None]:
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
