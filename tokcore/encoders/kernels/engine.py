"""Runs a tokenizer as a row of kernels, and compares a little of every batch with the reference."""

import os
import queue
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.counts import record_use
from tokcore.core.errors import TokcoreError
from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.core.utf8 import is_utf8
from tokcore.encoders.hf_json import METASPACE
from tokcore.encoders.hf_reference import REFERENCE, Reference
from tokcore.encoders.kernels import BYTE_LEVEL, METASPACE_BPE, SWITCH, UNIGRAM, WORDPIECE, Plan, Prefix, require
from tokcore.encoders.kernels.bpe import ByteLevelBpe, MetaspaceBpe
from tokcore.encoders.kernels.cache import ID_BITS, WordCache
from tokcore.encoders.kernels.normalizers import Normalizer, Spacer, tidy
from tokcore.encoders.kernels.rows import WordBounds, from_strings, splice, strings_at, to_arrow
from tokcore.encoders.kernels.trie import AS_TEXT, HAND_OVER, AddedTokenFinder, Parts
from tokcore.encoders.kernels.unigram import Unigram
from tokcore.encoders.kernels.wordpiece import WordPiece

_EXCERPT_BYTES = 128
_ONE_IN = 2000  # One byte in so many is checked. The reference can be fifty times slower than a kernel.
_MOST_RECORDS = 16
_random = random.Random(0)  # Not the module's own, which a user's program may have seeded.

_CACHE_BITS = 19  # 48 MiB of words for each thread, and an eighth of that for the normalizer's spans.
_MOST_GROWTH = 4  # A span that the normalizer makes longer than this many times is not cached.

# Places in a text are 32-bit numbers, and normalizing can make a text eleven times as long.
_MOST_BYTES = 1 << 27
_BYTES_A_PASS = 1 << 20
_WORTH_A_THREAD = 1 << 18  # Bytes.
_MOST_THREADS = 4  # For one call. Each has caches of its own.


class KernelMismatch(TokcoreError):
    """The fault is tokcore's, so it is never counted against a record."""


def _excerpt_of(records: Ragged) -> ndarray:
    """A few words from anywhere in the batch. They are checked even where all the records are too long for that."""
    start = _random.randrange(max(len(records.values) - _EXCERPT_BYTES, 0) + 1)
    whole_characters = records.values[start : start + _EXCERPT_BYTES].tobytes().decode(errors="ignore")
    return np.frombuffer(whole_characters.encode(), np.uint8)


class _SpotCheck:
    """Compares a little of every batch with the reference, so that a fault of a kernel stops the job."""

    def __init__(self, reference: Reference, name: str) -> None:
        self._reference, self._name = reference, name
        self._allowance = 0  # Bytes that may be checked. Threads that race for it change only the sample's size.

    def check(self, records: Ragged, ids: Ragged) -> None:
        """Checks the last record, which is the excerpt, and as many others as the allowance covers."""
        rows = [len(records) - 1]
        self._allowance += len(records.values) // _ONE_IN
        for row in _random.choices(range(len(records)), k=_MOST_RECORDS):
            size = int(records.offsets[row + 1] - records.offsets[row])
            if size > self._allowance:
                break
            self._allowance -= size
            rows.append(row)
        texts = strings_at(records, rows)
        expected = self._reference.encode_bare(texts)
        for place, row in enumerate(rows):
            if not np.array_equal(ids.slice(row, row + 1).values, expected.slice(place, place + 1).values):
                raise KernelMismatch(
                    f"{self._name} and {REFERENCE} give different ids for "
                    f"the text {texts[place][:200]!r}. That is a fault in tokcore: please report it. Meanwhile set "
                    f"{SWITCH}=1, and run again with --rebuild."
                )


class _KernelModel(Protocol):
    def cut(self, texts: Ragged) -> WordBounds:
        """A text's ids must be those of its chunks, one after another."""

    def encode(self, chunks: Ragged) -> Ragged:
        """A chunk's ids depend on its bytes alone."""


_MODELS: dict[str, Callable[[Plan], _KernelModel]] = {
    WORDPIECE: WordPiece,
    UNIGRAM: Unigram,
    BYTE_LEVEL: ByteLevelBpe,
    METASPACE_BPE: MetaspaceBpe,
}


class _Caches(NamedTuple):
    words: WordCache
    spans: WordCache


class _Stages:
    """The kernels of one tokenizer, in the reference's own order. Safe to share between threads."""

    def __init__(
        self, plan: Plan, parse_special_tokens: bool, id_of: Callable[[str], int], cache_bits: int = _CACHE_BITS
    ) -> None:
        self._plan, self._cache_bits = plan, cache_bits
        vocab = plan.model["vocab"]
        require((max(vocab.values()) if isinstance(vocab, dict) else len(vocab)) >> ID_BITS == 0, "ids this high")
        self._normalizer = Normalizer(plan.normalizer) if plan.normalizer else None
        self._spacer, self._model = Spacer(plan), _MODELS[plan.family](plan)
        self._raw_tokens, self._normalized_tokens = map(AddedTokenFinder, self._token_ids(parse_special_tokens, id_of))
        # A thread borrows caches for one call. It gets the ones used last, so the others are made only if needed.
        self._idle: queue.LifoQueue[_Caches | None] = queue.LifoQueue()
        for _ in range(os.cpu_count() or 1):
            self._idle.put(None)

    def encode(self, records: Ragged) -> tuple[Ragged, ndarray]:
        """The ids, and the numbers of the records whose ids are wrong and must come from the reference."""
        caches = self._idle.get()
        try:
            caches = caches or _Caches(WordCache(self._cache_bits), WordCache(self._cache_bits - 3, _MOST_GROWTH))
            parts = self._raw_tokens.split(Parts.whole(records))
            parts = self._normalized_tokens.split(parts._replace(texts=self._normalize(parts.texts, caches.spans)))
            words = self._model.cut(self._spacer.apply(parts.texts, parts.firsts[:-1]))
            return parts.joined(caches.words.encode(words, self._model.encode)), parts.handed_over()
        finally:
            self._idle.put(caches)

    def _normalize(self, texts: Ragged, cache: WordCache) -> Ragged:
        if self._normalizer:
            texts = self._normalizer.normalize(texts, cache)
        for step in self._plan.tidying:
            texts = tidy(texts, step)
        return texts

    def _token_ids(self, parse: bool, id_of: Callable[[str], int]) -> tuple[dict[str, int], dict[str, int]]:
        """The added tokens that are looked for before normalizing, and those that are looked for after."""
        plan, raw, normalized = self._plan, dict[str, int](), dict[str, int]()
        for token in plan.added_tokens:
            content = token["content"]
            require(content not in raw and content not in normalized, "an added token that is listed twice")
            looks_around = token.get("lstrip") or token.get("rstrip") or token.get("single_word")
            number = AS_TEXT if token["special"] and not parse else HAND_OVER if looks_around else id_of(content)
            (normalized if token["normalized"] else raw)[content] = number

        # The reference normalizes these tokens too. If that changes any, a record that may hold one is handed over.
        changed = to_arrow(self._normalize(from_strings(list(normalized)), WordCache(1))).to_pylist()
        has_spaces = plan.marks_in_normalizer and any(" " in each or METASPACE in each for each in normalized)
        if changed != list(normalized) or has_spaces or plan.prefix is Prefix.ALWAYS:
            pairs = zip(normalized.items(), changed, strict=True)
            spellings = [each for (content, number), new in pairs if number != AS_TEXT for each in (content, new)]
            require(all(spellings) and not (spellings and has_spaces), "added tokens with whitespace to normalize")
            normalized = dict.fromkeys(spellings, HAND_OVER)
        return raw, normalized


class KernelEngine:
    """Spreads a batch over threads, and leaves to the reference what no kernel takes. Safe to share between threads."""

    def __init__(
        self, plan: Plan, parse_special_tokens: bool, reference: Reference, cache_bits: int = _CACHE_BITS
    ) -> None:
        self._name = f"tokcore's {plan.family} kernel"
        self._reference, self._sampler = reference, _SpotCheck(reference, self._name)
        self._stages = _Stages(plan, parse_special_tokens, reference.tokenizer.token_to_id, cache_bits)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        size = len(Ragged.from_bytes(texts).values)
        threads = max(1, min(engine_threads(), _MOST_THREADS, size // _WORTH_A_THREAD))
        parts = slices_of(texts, min(size // threads + 1, _BYTES_A_PASS))
        if threads == 1:
            return Ragged.stacked([*map(self._encode, parts)])
        with ThreadPoolExecutor(threads) as pool:
            pending = [pool.submit(copy_context().run, self._encode, part) for part in parts]
            return Ragged.stacked([each.result() for each in pending])

    def encode_unchecked(self, texts: pa.Array) -> Ragged:
        """For a caller that has valid strings, and that compares all the ids with the reference itself."""
        records = Ragged.from_bytes(texts)
        return self._completed(records, *self._stages.encode(records))

    def _encode(self, texts: pa.Array) -> Ragged:
        records = Ragged.from_bytes(texts)
        size = len(records.values)
        if size > _MOST_BYTES or not _are_utf8(records):
            record_use(REFERENCE, size, f"no kernel takes a record of over {_MOST_BYTES >> 20} MiB")
            return self._reference.encode_bare(texts.to_pylist())
        text = np.concatenate([records.values, _excerpt_of(records)])  # The excerpt is one more record.
        records = Ragged(text, np.append(records.offsets, len(text)))
        ids, handed_over = self._stages.encode(records)
        ids = self._completed(records, ids, handed_over)
        self._sampler.check(records, ids)
        handed_bytes = int(records.lengths[handed_over[handed_over < len(texts)]].sum()) if len(handed_over) else 0
        record_use(self._name, size - handed_bytes)
        record_use(REFERENCE, handed_bytes, "those records have an added token that no kernel takes")
        return ids.slice(0, len(texts))

    def _completed(self, records: Ragged, ids: Ragged, rows: np.ndarray) -> Ragged:
        """With the reference's ids for the records in `rows`."""
        if not len(rows):
            return ids
        right = self._reference.encode_bare(strings_at(records, rows.tolist()))
        firsts = np.searchsorted(rows, np.arange(len(ids) + 1))
        return splice(ids, ids.offsets[rows], ids.offsets[rows + 1], firsts, right, np.arange(len(rows)))


def _are_utf8(records: Ragged) -> bool:
    """The kernels rely on it to stay inside their buffers, and Arrow lets a program build strings of any bytes."""
    first_bytes = records.values[records.offsets[:-1][records.lengths > 0]]
    return bool(is_utf8(records.values)) and not (first_bytes & 0xC0 == 0x80).any()
