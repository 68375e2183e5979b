"""TFDS's three encoders for whole blocks. Tests hold each equal to its readable class in `tfds`."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, cut_bytes, offsets_of
from tokcore.encoders.engine import Engine, EngineSource, LoadedFile, Markers
from tokcore.encoders.tfds import UNDERSCORE, ByteTextEncoder, SubwordTextEncoder, Tokenizer, TokenTextEncoder

_OPEN, _CLOSE = 0xFE, 0xFF  # Put around reserved tokens. UTF-8 has neither.
_DROPPED, _WORD, _OTHER, _RESERVED = range(4)

LONGEST = 15  # Bytes. With its length, such a word fits into two 64-bit numbers.
_MASKS = np.array([(1 << 8 * min(max(size, 0), 8)) - 1 for size in range(-8, LONGEST + 2)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_Readable = TypeVar("_Readable", ByteTextEncoder, TokenTextEncoder, SubwordTextEncoder)


class Tokens(NamedTuple):
    data: np.ndarray  # Token i is data[starts[i] : ends[i]].
    starts: np.ndarray
    ends: np.ndarray
    offsets: np.ndarray  # Divide the tokens among the texts.

    def strings(self, which: np.ndarray | slice = slice(None)) -> pa.Array:
        return cut_bytes(self.data, self.starts[which], self.ends[which]).view(pa.large_string())


def lowercased(texts: pa.Array) -> pa.Array:
    """As `str.lower`. Beyond ASCII, Arrow has another Unicode version and no rule for a final sigma."""
    lowered, is_wide = pc.ascii_lower(texts), pc.invert(pc.string_is_ascii(texts))
    if not is_wide.true_count:
        return lowered
    wide = pa.array(list(map(str.lower, texts.filter(is_wide).to_pylist())), texts.type)
    return pc.replace_with_mask(lowered, is_wide, wide)


class _Bracketing:
    """Puts _OPEN and _CLOSE around reserved tokens. RE2, like Python, takes the leftmost and then the first listed."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self._pattern = "|".join("".join(f"\\x{byte:02x}" for byte in token.encode()) for token in reserved)
        self.is_possible = "" not in reserved
        try:
            self.apply(pa.array(["?"]))
        except pa.ArrowInvalid:  # Too many tokens for RE2.
            self.is_possible = False

    def apply(self, texts: pa.Array) -> tuple[Ragged, np.ndarray, np.ndarray]:
        """The texts' bytes with the brackets, and the places of each _OPEN and each _CLOSE."""
        if not self._pattern:
            return Ragged.from_bytes(texts), np.zeros(0, np.int64), np.zeros(0, np.int64)
        bracketed = b"%c\\0%c" % (_OPEN, _CLOSE)
        text = Ragged.from_bytes(pc.replace_substring_regex(texts.cast(pa.large_binary()), self._pattern, bracketed))
        brackets = np.flatnonzero(text.values >= _OPEN)
        return text, brackets[::2], brackets[1::2]


def _places_in(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Every index from each start up to its end."""
    packed = offsets_of(ends - starts)
    return np.repeat(starts - packed[:-1], ends - starts) + np.arange(packed[-1])


class Splitter:
    """Does what `Tokenizer.tokenize` does, in the UTF-8 bytes of many texts at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._bracketing = tokenizer, _Bracketing(tokenizer._reserved.tokens)

    def split(self, texts: pa.Array) -> Tokens:
        if not self._bracketing.is_possible:
            lists = pa.array(map(self._tokenizer.tokenize, texts.to_pylist()), pa.large_list(pa.large_string()))
            flat = Ragged.from_bytes(lists.flatten())
            return Tokens(flat.values, flat.offsets[:-1], flat.offsets[1:], lists.offsets.to_numpy())
        text, opens, closes = self._bracketing.apply(texts)
        kinds = _is_word(text.values).view(np.uint8)
        if not self._tokenizer.alphanum_only:
            kinds = _OTHER - kinds
        kinds[_places_in(opens, closes)] = _RESERVED
        kinds[opens] = kinds[closes] = _DROPPED
        is_edge = np.ones(len(kinds) + 1, bool)
        np.not_equal(kinds[1:], kinds[:-1], out=is_edge[1:-1])
        is_edge[text.offsets] = True
        is_kept = kinds != _DROPPED
        starts, ends = np.flatnonzero(is_edge[:-1] & is_kept), np.flatnonzero(is_edge[1:] & is_kept) + 1
        return Tokens(text.values, starts, ends, np.searchsorted(starts, text.offsets))


def _is_word(data: np.ndarray) -> np.ndarray:
    """Whether each byte belongs to a character that `\\w` matches."""
    # Subtraction wraps around, so one comparison tests a range.
    is_word = ((data | 0x20) - np.uint8(ord("a")) < 26) | (data - np.uint8(ord("0")) < 10) | (data == ord("_"))
    is_wide = data - np.uint8(0x80) < _OPEN - 0x80
    if is_wide.any():
        codes = np.frombuffer(data[is_wide].tobytes().decode().encode("utf-32-le"), "<u4")
        is_word[is_wide] = np.repeat(_alphanumerics()[codes], 2 + (codes > 0x7FF) + (codes > 0xFFFF))
    return is_word


@cache
def _alphanumerics() -> np.ndarray:
    """By code point. NumPy asks this Python's own Unicode tables, as `re` does."""
    return np.strings.isalnum(np.arange(0x110000, dtype=np.uint32).view("U1"))


class WordTable:
    """Looks up many short words at once. Arrow's index_in would hash the whole vocabulary again for every block.

    It is a hash table with linear probing, in arrays. Ids are above 0.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        words = Ragged.from_bytes(pa.array(list(ids), pa.large_string()))
        short = words.lengths <= LONGEST
        low, high = _keys(words.values, words.offsets[:-1][short], words.lengths[short])
        self._shift = np.uint64(62 - len(low).bit_length())  # At most a quarter full.
        # In the order of their slots, each word takes its own or the one after the previous word's.
        order = np.argsort(self._slots(low, high))
        steps = np.arange(len(order))
        places = np.maximum.accumulate(self._slots(low, high)[order] - steps) + steps
        size = max(1 << 64 - int(self._shift), places.max(initial=0) + 1) + 1  # The last stays empty, and ends a probe.
        self._low, self._high = np.zeros(size, np.uint64), np.zeros(size, np.uint64)
        self._ids = np.zeros(size, np.int32)
        self._low[places], self._high[places] = low[order], high[order]
        self._ids[places] = np.fromiter(ids.values(), np.int32, len(ids))[short][order]

    def _slots(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return ((low * _ODD[0] + high * _ODD[1]) >> self._shift).view(np.int64)

    def find(self, data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The id of each word `data[start:start + size]`, or 0 if it is unknown or longer than LONGEST."""
        low, high = _keys(data, starts, np.minimum(sizes, LONGEST + 1))
        slots = self._slots(low, high)
        ids = self._ids.take(slots)
        unsettled = np.flatnonzero(self._holds_another(slots, ids, low, high))
        while len(unsettled):
            slots[unsettled] = at = slots[unsettled] + 1
            ids[unsettled] = found = self._ids.take(at)
            unsettled = unsettled[self._holds_another(at, found, low[unsettled], high[unsettled])]
        return ids

    def _holds_another(self, slots: np.ndarray, ids: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return ((self._low.take(slots) != low) | (self._high.take(slots) != high)) & (ids != 0)


def _keys(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A word's first 8 bytes, and its next 7 with its size above them."""
    padded = np.concatenate([data, np.zeros(16, np.uint8)])
    eights = np.ndarray(len(padded) - 7, "<u8", padded.data, strides=(1,))  # The 8 bytes from each position.
    low, high = eights[starts] & _MASKS.take(sizes + 8), sizes.astype(np.uint64) << np.uint64(56)
    longer = np.flatnonzero(sizes > 8)
    high[longer] |= eights[starts[longer] + 8] & _MASKS.take(np.minimum(sizes[longer], LONGEST))
    return low, high


def _read(source: EngineSource, role: str) -> LoadedFile:
    if role not in source.files:
        name = source.files["*.tokens"].name
        raise UsageError(f"{name} needs {name}.tokenizer beside it. Copy that from where the vocabulary was saved.")
    return source.files[role]


class _TfdsEngine(Engine, Generic[_Readable]):
    markers = Markers(pad=0)

    def __init__(self, kind: type[_Readable], source: EngineSource) -> None:
        # A file's role is * and then its suffix.
        self._encoder: _Readable = kind._from_files("*", partial(_read, source))
        self.vocab_size = self._encoder.vocab_size

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode(ids)

    def find_token(self, text: str) -> int | None:
        """An entry of the vocabulary, or else a single byte."""
        ids = self._encoder.encode(text)
        return self._encoder._ids.get(text) or (ids[0] if len(ids) == 1 else None)


class TfdsByteEngine(_TfdsEngine[ByteTextEncoder]):
    def __init__(self, source: EngineSource) -> None:
        super().__init__(ByteTextEncoder, source)
        self._bracketing = _Bracketing(self._encoder.additional_tokens)
        self._tokens = pa.array(self._encoder.additional_tokens, pa.large_binary())

    def encode_bare(self, texts: pa.Array) -> Ragged:
        if not self._bracketing.is_possible:
            return Ragged.from_lists([self._encoder.encode(text) for text in texts.to_pylist()])
        text, opens, closes = self._bracketing.apply(texts)
        ids = np.add(text.values, len(self._tokens) + 1, dtype=np.int32)
        if not len(opens):
            return Ragged(ids, text.offsets)
        # A token's id takes the place of its opening bracket, and the rest of it goes.
        ids[opens] = pc.index_in(cut_bytes(text.values, opens + 1, closes), self._tokens).to_numpy() + 1
        gone = _places_in(opens + 1, closes + 1)
        return Ragged(np.delete(ids, gone), text.offsets - np.searchsorted(gone, text.offsets))


class TokenEngine(_TfdsEngine[TokenTextEncoder]):
    def __init__(self, source: EngineSource) -> None:
        super().__init__(TokenTextEncoder, source)
        self.markers = Markers(pad=0, unknown=range(len(self._encoder.tokens) + 1, self.vocab_size))
        self._splitter, self._table = Splitter(self._encoder.tokenizer), WordTable(self._encoder._ids)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        tokens = self._splitter.split(lowercased(texts) if self._encoder.lowercase else texts)
        sizes = tokens.ends - tokens.starts
        ids = self._table.find(tokens.data, tokens.starts, sizes)
        unsettled = np.flatnonzero(ids == 0)
        if len(self.markers.unknown) == 1:  # With one bucket, an unknown word needs no hash.
            ids[unsettled] = self.markers.unknown.start
            unsettled = unsettled[sizes[unsettled] > LONGEST]
        ids[unsettled] = self._look_up(tokens.strings(unsettled))
        return Ragged(ids, tokens.offsets)

    def _look_up(self, tokens: pa.Array) -> np.ndarray:
        distinct = tokens.dictionary_encode()
        return np.array(self._encoder._ids_of(distinct.dictionary.to_pylist()), np.int32)[distinct.indices.to_numpy()]

    def find_token(self, text: str) -> int | None:
        return self._encoder._ids.get(text.lower() if self._encoder.lowercase else text)


class SubwordEngine(_TfdsEngine[SubwordTextEncoder]):
    def __init__(self, source: EngineSource) -> None:
        super().__init__(SubwordTextEncoder, source)
        self._splitter = Splitter(self._encoder._tokenizer)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        tokens = self._splitter.split(texts)
        distinct, offsets = tokens.strings().dictionary_encode(), tokens.offsets
        words, numbers = distinct.dictionary.to_pylist(), distinct.indices.to_numpy()
        space, escape = (distinct.dictionary.index(token).as_py() for token in (" ", UNDERSCORE))
        is_later_space = np.append(numbers == space, False)
        is_later_space[offsets] = False
        kept = np.flatnonzero(~is_later_space[:-1] | (np.roll(numbers, 1) == escape))
        # A token is encoded once for the block, or twice if it comes both with and without a space after it.
        keys = 2 * numbers[kept] + is_later_space[kept + 1]
        is_used = np.bincount(keys) > 0
        used = np.flatnonzero(is_used).tolist()
        table = Ragged.from_lists([self._encoder._ids_of(words[key // 2], key % 2 == 1) for key in used])
        ids = Ragged.from_arrow(table.to_arrow().take((np.cumsum(is_used) - 1)[keys]))
        return Ragged(ids.values, ids.offsets[np.searchsorted(kept, offsets)])
