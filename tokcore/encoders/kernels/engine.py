"""Runs a tokenizer as a row of kernels, and compares a little of every batch with the reference."""

import os
import queue
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy import ndarray

from tokcore.core.counts import record_use
from tokcore.core.errors import TokcoreError, cause_of
from tokcore.core.ragged import Ragged, slices_of
from tokcore.core.runtime import engine_threads
from tokcore.core.utf8 import is_utf8
from tokcore.encoders import kernels
from tokcore.encoders.hf_json import METASPACE
from tokcore.encoders.kernels import BYTES_FOR_A_KERNEL, SWITCH, Plan, Prefix, UnsupportedError, require
from tokcore.encoders.kernels.bpe import ByteLevelBpe, MetaspaceBpe
from tokcore.encoders.kernels.cache import ID_BITS, Caches, WordCache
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

# Places in a text are 32-bit numbers, and normalizing can make a text eleven times as long.
_MOST_BYTES = 1 << 27
_WORTH_A_THREAD = 1 << 18  # Bytes.
_MOST_THREADS = 4  # For one call. Each has caches of its own.


class Library(Protocol):
    """The reference, whose ids a kernel must equal."""

    name: str

    def encode_bare(self, texts: list[str]) -> Ragged: ...


class KernelMismatch(TokcoreError):
    """The fault is tokcore's, so it is never counted against a record."""


def _excerpt_of(records: Ragged) -> ndarray:
    """A few words from anywhere in the batch. They are checked even where all the records are too long for that."""
    start = _random.randrange(max(len(records.values) - _EXCERPT_BYTES, 0) + 1)
    whole_characters = records.values[start : start + _EXCERPT_BYTES].tobytes().decode(errors="ignore")
    return np.frombuffer(whole_characters.encode(), np.uint8)


class _KernelModel(Protocol):
    def cut(self, texts: Ragged) -> WordBounds:
        """A text's ids must be those of its chunks, one after another."""

    def encode(self, chunks: Ragged) -> Ragged:
        """A chunk's ids depend on its bytes alone."""


_MODELS: dict[str, Callable[[Plan], _KernelModel]] = {
    kernels.WORDPIECE: WordPiece,
    kernels.UNIGRAM: Unigram,
    kernels.BYTE_LEVEL: ByteLevelBpe,
    kernels.METASPACE_BPE: MetaspaceBpe,
}


class Stages(Protocol):
    """The kernels of one tokenizer. Safe to share between threads."""

    name: str

    def encode(self, records: Ragged, caches: Caches) -> tuple[Ragged, ndarray]:
        """The ids, and the numbers of the records whose ids are wrong and must come from the reference."""


class TokenizersStages:
    """Those of a tokenizer.json, in the reference's own order."""

    def __init__(self, plan: Plan, parse_special_tokens: bool, id_of: Callable[[str], int]) -> None:
        self._plan, self.name = plan, plan.family
        vocab = plan.model["vocab"]
        require((max(vocab.values()) if isinstance(vocab, dict) else len(vocab)) >> ID_BITS == 0, "ids this high")
        self._normalizer = Normalizer(plan.normalizer) if plan.normalizer else None
        self._spacer, self._model = Spacer(plan), _MODELS[plan.family](plan)
        self._raw_tokens, self._normalized_tokens = map(AddedTokenFinder, self._token_ids(parse_special_tokens, id_of))

    def encode(self, records: Ragged, caches: Caches) -> tuple[Ragged, ndarray]:
        parts = self._raw_tokens.split(Parts.whole(records))
        parts = self._normalized_tokens.split(parts._replace(texts=self._normalize(parts.texts, caches.spans)))
        chunks = self._model.cut(self._spacer.apply(parts.texts, parts.firsts[:-1]))
        return parts.joined(caches.words.encode(chunks, self._model.encode)), parts.handed_over()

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

    def __init__(self, stages: Stages, reference: Library, cache_bits: int = _CACHE_BITS) -> None:
        self._name, self._stages, self._cache_bits = f"tokcore's {stages.name} kernel", stages, cache_bits
        self._reference = reference
        self._allowance = 0  # Bytes that may be checked. Threads that race for it change only the sample's size.
        # A thread borrows caches for one call. It gets the ones used last, so the others are made only if needed.
        self._idle: queue.LifoQueue[Caches | None] = queue.LifoQueue()
        for _ in range(os.cpu_count() or 1):
            self._idle.put(None)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        size = len(Ragged.from_bytes(texts).values)
        threads = max(1, min(engine_threads(), _MOST_THREADS, size // _WORTH_A_THREAD))
        parts = slices_of(texts, min(size // threads + 1, BYTES_FOR_A_KERNEL))
        if threads == 1:
            return Ragged.stacked([*map(self._encode, parts)])
        with ThreadPoolExecutor(threads) as pool:
            pending = [pool.submit(copy_context().run, self._encode, part) for part in parts]
            return Ragged.stacked([each.result() for each in pending])

    def encode_unchecked(self, texts: pa.Array) -> Ragged:
        """For a caller that has valid strings, and that compares all the ids with the reference itself."""
        records = Ragged.from_bytes(texts)
        return self._completed(records, *self._through_stages(records))

    def _encode(self, texts: pa.Array) -> Ragged:
        records = Ragged.from_bytes(texts)
        size = len(records.values)
        if size > _MOST_BYTES or not _are_utf8(records):
            record_use(self._reference.name, size, f"no kernel takes a record of over {_MOST_BYTES >> 20} MiB")
            return self._reference.encode_bare(texts.to_pylist())
        text = np.concatenate([records.values, _excerpt_of(records)])  # The excerpt is one more record.
        records = Ragged(text, np.append(records.offsets, len(text)))
        ids, handed_over = self._through_stages(records)
        ids = self._completed(records, ids, handed_over)
        self._spot_check(records, ids)
        handed_bytes = int(records.lengths[handed_over[handed_over < len(texts)]].sum()) if len(handed_over) else 0
        record_use(self._name, size - handed_bytes)
        record_use(self._reference.name, handed_bytes, "those records have an added token that no kernel takes")
        return ids.slice(0, len(texts))

    def _spot_check(self, records: Ragged, ids: Ragged) -> None:
        """Compares the last record, which is the excerpt, and as many others as the allowance covers."""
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
                    f"{self._name} and {self._reference.name} give different ids for "
                    f"the text {texts[place][:200]!r}. That is a fault in tokcore: please report it. Meanwhile set "
                    f"{SWITCH}=1, and run again with --rebuild."
                )

    def _through_stages(self, records: Ragged) -> tuple[Ragged, ndarray]:
        caches = self._idle.get()
        try:
            return self._stages.encode(records, caches := caches or Caches.of_size(self._cache_bits))
        finally:
            self._idle.put(caches)

    def _completed(self, records: Ragged, ids: Ragged, rows: np.ndarray) -> Ragged:
        """With the reference's ids for the records in `rows`."""
        if not len(rows):
            return ids
        right = self._reference.encode_bare(strings_at(records, rows.tolist()))
        firsts = np.searchsorted(rows, np.arange(len(ids) + 1))
        return splice(ids, ids.offsets[rows], ids.offsets[rows + 1], firsts, right, np.arange(len(rows)))


def tried(stages: Callable[[], Stages], reference: Library, probes: list[str]) -> tuple[KernelEngine | None, str]:
    """An engine that agrees with the reference on the probes, or else why there is none."""
    try:
        engine = KernelEngine(stages(), reference)
        if engine.encode_unchecked(pa.array(probes)).to_arrow() == reference.encode_bare(probes).to_arrow():
            return engine, ""
        return None, f"the kernel differs from {reference.name} on a test text"
    except UnsupportedError as error:
        return None, f"no kernel takes {error}"
    except Exception as error:  # The reference gives the same ids, so a numba that does not work costs only time.
        return None, f"the kernel did not load ({cause_of(error)})"


def _are_utf8(records: Ragged) -> bool:
    """The kernels rely on it to stay inside their buffers, and Arrow lets a program build strings of any bytes."""
    first_bytes = records.values[records.offsets[:-1][records.lengths > 0]]
    return bool(is_utf8(records.values)) and not (first_bytes & 0xC0 == 0x80).any()
