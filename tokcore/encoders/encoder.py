"""The Encoder protocol, and its one implementation: a family's engine with markers around its ids.

This is the one place where markers, truncation and padding are applied, for every family.
"""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tokcore.core.columns import IDS, INPUT, MASK, TYPE_IDS
from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, join_padded, join_rows
from tokcore.core.runtime import EngineThreads, starting_engines
from tokcore.encoders.engine import Engine, PairLayout, Token, as_strings, checked_ids
from tokcore.encoders.long_texts import encode_beginnings, has_long
from tokcore.encoders.options import EncodeOptions
from tokcore.encoders.spec import FAMILIES, TokenizerRecord, TokenizerSpec

_MOST_ENGINES = 8
_engines: dict[tuple[str, bool, bool], Engine] = {}
_loading = threading.Lock()

_Parts = Sequence[Ragged | np.ndarray]


class Encoder(Protocol):
    """Turns text into ids and back. Safe to share between threads, and cheap to pickle."""

    @property
    def vocab_size(self) -> int:
        """One more than the highest id."""

    def encode(self, text: str) -> list[Any]:
        """The ids, with the markers that the tokenizer adds. With GPT-2, "Hello world" is [15496, 995]."""

    def encode_batch(self, texts: Sequence[str] | pa.Array | pa.ChunkedArray) -> pa.Array:
        """An Arrow list array with a row of int32 ids for each text."""

    def decode(self, ids: Sequence[Any] | np.ndarray) -> str:
        """The text, special tokens included. An id outside the vocabulary is a ValueError."""


class Framed(NamedTuple):
    columns: dict[str, Ragged]  # The ids, and any other per-token columns.
    lengths: np.ndarray  # Without padding.
    truncated: np.ndarray  # True for each record that was cut.

    @property
    def ids(self) -> Ragged:
        return self.columns[IDS]


class FramedEncoder:
    """The Encoder that tokcore makes. A pipeline calls `frame`, which also gives lengths and other columns."""

    def __init__(self, spec: TokenizerSpec, options: EncodeOptions) -> None:
        self.spec, self.options, self.engine = spec, options, engine_for(spec, options)
        self.framing = Framing(self.engine, options, spec.name)

    def __repr__(self) -> str:
        return f"<tokcore encoder {self.spec.name}, {self.vocab_size:,} ids>"

    def __reduce__(self) -> tuple[Any, ...]:
        return FramedEncoder, (self.spec, self.options)

    @property
    def vocab_size(self) -> int:
        return self.engine.vocab_size

    @cached_property
    def record(self) -> TokenizerRecord:
        return TokenizerRecord(
            spec=self.spec,
            sha256=self.spec.sha256,
            vocab_size=self.vocab_size,
            width=self.engine.width,
            eos_id=self.framing.eos,
            pad_id=self.framing.pad,
            accelerator=self.engine.accelerator,
        )

    def warm_up(self, limit: EngineThreads | None) -> None:
        """Has the engine load its accelerator and start its threads. With no `limit`, it starts as many as it likes."""
        # A tokenizer may refuse this text, but by then it has started.
        with starting_engines(limit) if limit else contextlib.nullcontext(), contextlib.suppress(Exception):
            self.frame(pa.repeat("warm up " * 512, 16))

    def frame(self, texts: pa.Array, pairs: pa.Array | None = None) -> Framed:
        first = self._enough(texts)
        if pairs is None:
            return self.framing.single(first)
        second, limit = self._enough(pairs), self.options.max_length
        # Where both texts pass the limit, the longer keeps an odd token, so only their whole lengths can decide.
        if limit and (np.minimum(first.lengths, second.lengths) > limit).any() and any(map(has_long, (texts, pairs))):
            first, second = self.engine.encode_in_slices(texts), self.engine.encode_in_slices(pairs)
        return self.framing.pair(first, second)

    def _enough(self, texts: pa.Array) -> Ragged:
        """All the ids that truncation keeps, and enough beyond them to show that it cut some."""
        limit = self.options.max_length
        if limit and has_long(texts) and self.engine.restarts_at_gaps:
            return encode_beginnings(self.engine.encode_in_slices, texts, limit + 2)
        return self.engine.encode_in_slices(texts)

    def encode(self, text: str) -> list[Any]:
        return self.frame(as_strings([text])).ids.values.tolist()

    def encode_batch(self, texts: Sequence[str] | pa.Array | pa.ChunkedArray) -> pa.Array:
        return self.frame(as_strings(texts)).ids.to_arrow()

    def decode(self, ids: Sequence[Any] | np.ndarray) -> str:
        return self.engine.decode(checked_ids(ids, self.vocab_size))


def engine_for(spec: TokenizerSpec, options: EncodeOptions) -> Engine:
    """Loads each tokenizer once in a process, however many threads and transforms ask for it."""
    family = FAMILIES[spec.family]
    if options.add_prefix_space and not family.takes_prefix_space:
        raise UsageError(f"--add-prefix-space is for byte-level BPE, which {spec.name} is not. Leave it out.")
    key = (spec.key, options.parse_special_tokens, options.add_prefix_space)
    with _loading:
        engine = _engines.pop(key, None) or family.load(spec.source(*key[1:]))
        _engines[key] = engine
        if len(_engines) > _MOST_ENGINES:
            del _engines[next(iter(_engines))]
    return engine


class Framing:
    """Puts markers around bare ids, truncates them and pads them, as the options say."""

    def __init__(self, engine: Engine, options: EncodeOptions, name: str) -> None:
        markers = engine.markers
        self.eos = _chosen(engine, options.eos_token, markers.eos, "--eos-token", name)
        self.pad = _chosen(engine, options.pad_token, markers.pad, "--pad-token", name)
        if options.eos and self.eos is None:
            raise UsageError(
                f"The tokenizer {name} states no EOS token. Name one with --eos-token, or leave out --eos."
            )
        if options.pad and self.pad is None:
            raise UsageError(f"The tokenizer {name} states no pad token. Name one with --pad-token, such as its EOS.")
        self._options, self._name = options, name
        self._before, after, self._pair = markers.before, markers.after, markers.pair
        if options.no_special_tokens:
            self._before, after = (), ()
            self._pair = self._pair and PairLayout(text_types=self._pair.text_types)
        self._after = after + self._missing_eos(after)
        if self._pair and (eos := self._missing_eos(self._pair.after)):
            types = (*self._pair.marker_types, self._pair.text_types[1])
            self._pair = self._pair._replace(after=self._pair.after + eos, marker_types=types)
        self._room = self._room_beside(len(self._before) + len(self._after))

    def _missing_eos(self, after: tuple[Token, ...]) -> tuple[Token, ...]:
        return (self.eos,) if self._options.eos and self.eos is not None and after[-1:] != (self.eos,) else ()

    def _room_beside(self, markers: int) -> int | None:
        """The tokens that --max-length leaves for text beside so many markers. None if there is no limit."""
        limit = self._options.max_length
        if limit and limit <= markers:
            raise UsageError(
                f"--max-length {limit} leaves no room for text beside the {markers} markers that {self._name} adds. "
                f"Give at least {markers + 1}."
            )
        return limit and limit - markers

    def pair_layout(self) -> tuple[PairLayout, int | None]:
        """The layout, and the room for both texts. Refuses if pairs cannot be made."""
        if self._pair is None:
            raise UsageError(f"The tokenizer {self._name} has no layout for pairs. Leave out --pair-field.")
        return self._pair, self._room_beside(len(self._pair.marker_types))

    def single(self, bare: Ragged, columns: Mapping[str, Ragged] = {}) -> Framed:
        """`columns` have a value for each of the bare ids. The markers get the column's padding."""
        lengths = self._without_own_eos(bare, self._after)
        kept = np.minimum(lengths, self._room) if self._room else lengths
        total = kept + len(self._before) + len(self._after)
        parts: dict[str, _Parts] = {IDS: [_array(self._before), bare.head(kept), _array(self._after)]}
        for name, values in columns.items():
            before, after = (np.full(len(each), INPUT.padding_of(name, None)) for each in (self._before, self._after))
            parts[name] = [before, values.head(kept), after]
        return self.joined(parts, total, kept < lengths)

    def pair(self, first: Ragged, second: Ragged) -> Framed:
        layout, room = self.pair_layout()
        whole = first.lengths, self._without_own_eos(second, layout.after)
        a, b = _longest_first(*whole, room) if room else whole
        total = a + b + len(layout.marker_types)
        before, between, after = _array(layout.before), _array(layout.between), _array(layout.after)
        marks = np.split(np.array(layout.marker_types, np.int8), [len(before), len(before) + len(between)])
        types_a, types_b = (Ragged.filled(np.int8(t), n) for t, n in zip(layout.text_types, (a, b), strict=True))
        parts: dict[str, _Parts] = {
            IDS: [before, first.head(a), between, second.head(b), after],
            TYPE_IDS: [marks[0], types_a, marks[1], types_b, marks[2]],
        }
        return self.joined(parts, total, a + b < whole[0] + whole[1])

    def joined(self, parts: Mapping[str, _Parts], lengths: np.ndarray, truncated: np.ndarray) -> Framed:
        """Joins each column's parts, and pads all the columns alike."""
        limit = self._options.max_length
        if self._options.pad and limit:
            parts = {**parts, MASK: [Ragged.filled(np.int8(1), lengths)]}
            columns = {
                name: join_padded(each, INPUT.padding_of(name, self.pad), limit - lengths)
                for name, each in parts.items()
            }
        else:
            columns = {name: join_rows(each) for name, each in parts.items()}
        return Framed(columns, lengths, truncated)

    def _without_own_eos(self, bare: Ragged, after: tuple[Token, ...]) -> np.ndarray:
        """Each text's length, without a last EOS that the text spells itself, so that --eos never doubles it."""
        lengths = bare.lengths
        if not self._options.eos or after != (self.eos,) or not len(bare.values):
            return lengths
        is_eos = bare.values[bare.offsets[1:] - 1] == np.array(self.eos)
        return lengths - (is_eos.reshape(len(bare), -1).all(axis=1) & (lengths > 0))


def _array(tokens: tuple[Token, ...]) -> np.ndarray:
    return np.array(tokens, np.int32)


def _chosen(engine: Engine, text: str | None, own: Token | None, flag: str, name: str) -> Token | None:
    """The token that the user spelt after `flag`, or else the tokenizer's own."""
    if text is None:
        return own
    if (token := engine.find_token(text)) is None:
        raise UsageError(f"{flag} {text!r} is not a token of {name}. Spell it as its vocabulary does.")
    return token


def _longest_first(a: np.ndarray, b: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """As transformers does: the longer text gives way first. An odd token stays with the longer, or else the second."""
    shorter = np.minimum(np.minimum(a, b), room // 2)
    longer = np.minimum(np.maximum(a, b), room - shorter)
    return np.where(a > b, longer, shorter), np.where(a > b, shorter, longer)
