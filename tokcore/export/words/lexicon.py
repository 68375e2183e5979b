"""Shards hold ids, and the same words get other ids in another case or on other lines. So ids are spelt out again."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, cut_bytes, offsets_of
from tokcore.dataset.opening import own_encoder
from tokcore.encoders.engine import Engine
from tokcore.encoders.spelling import spellings
from tokcore.export.sources import SourceDataset
from tokcore.export.words import kernels
from tokcore.export.words.characters import character_table

MARKER = b"\x1e"  # How a special token is spelt. It parts words as a space does, and shows where a message ends.


class Words(NamedTuple):
    hashes: Ragged  # uint64, a row for each text.
    starts: np.ndarray  # Of each word, in `text.values`.
    text: Ragged
    token_starts: np.ndarray  # Of each token, likewise.

    def written(self, rows: np.ndarray, places: np.ndarray) -> pa.Array:
        """One word of each of these rows, with the punctuation after it. Nothing, for a place outside the row."""
        words, stops = self.hashes.offsets[rows] + places, self.hashes.offsets[rows + 1]
        starts = self.starts.take(words, mode="clip")
        ends = np.where(words + 1 < stops, self.starts.take(words + 1, mode="clip"), self.text.offsets[rows + 1])
        return cut_bytes(self.text.values, starts, np.where((places >= 0) & (words < stops), ends, starts))

    def quote(self, row: int, first: int, count: int) -> str:
        """Some of a row's words as they are written, with the punctuation after each."""
        start = self.hashes.offsets[row] + first
        end = self.starts[start + count] if start + count < self.hashes.offsets[row + 1] else self.text.offsets[row + 1]
        return " ".join(self.text.values[self.starts[start] : end].tobytes().decode(errors="replace").split())


class Lexicon(msgspec.Struct, frozen=True, dict=True):
    """Made once for an export, so that all its workers fold characters alike, whatever their Python."""

    tokens: list[bytes]
    characters: bytes

    @classmethod
    def of(cls, engine: Engine) -> "Lexicon":
        def is_special(token: int) -> bool:
            return token not in engine.markers.unknown and bool(engine.decode([token]).strip())

        tokens = [MARKER if each == b" " and is_special(n) else each for n, each in enumerate(spellings(engine))]
        return cls(tokens, character_table())

    @cached_property
    def is_marker(self) -> np.ndarray:
        """By id."""
        return np.array([each == MARKER for each in self.tokens])

    @cached_property
    def _tokens(self) -> pa.Array:
        return pa.array(self.tokens, pa.large_binary())

    def words_of(self, ids: Ragged, with_signs: bool = False) -> Words:
        """`with_signs` makes a word of each sign in a formula or in code."""
        spelt = Ragged.from_bytes(self._tokens.take(ids.values))
        text = Ragged(fixed(spelt.values), spelt.offsets[ids.offsets])
        most = len(text.values)  # Each byte can be a word. What stays untouched of these arrays takes no memory.
        hashes, starts, offsets = np.empty(most, np.uint64), np.empty(most, np.int64), np.zeros(len(ids) + 1, np.int64)
        table = np.frombuffer(self.characters, np.uint64).reshape(-1, 3)
        kernels.hash_words(text.values, text.offsets, table, with_signs, hashes, starts, offsets)
        return Words(Ragged(hashes[: offsets[-1]], offsets), starts[: offsets[-1]], text, spelt.offsets)


def engine_of(sources: Sequence[SourceDataset], flag: str) -> Engine:
    folder, manifest, _ = sources[0]
    if manifest.width > 1:
        raise UsageError(
            f"{flag} cannot read the rows of characters in {folder.root}. Use another tokenizer than ELMo."
        )
    return own_encoder(folder, manifest).engine


def fixed(values: np.ndarray) -> np.ndarray:
    """Read-only and contiguous, as Arrow's arrays are. numba would compile a kernel again for any other kind."""
    view = np.ascontiguousarray(values).view()
    view.flags.writeable = False
    return view


def runs_in(words: Ragged, size: int) -> Ragged:
    """A hash for each run of `size` words. A row with fewer words has none."""
    offsets = offsets_of(np.maximum(words.lengths - size + 1, 0))
    hashes = np.empty(offsets[-1], np.uint64)
    kernels.hash_runs(fixed(words.values), words.offsets, size, hashes)
    return Ragged(hashes, offsets)


def hashes_of_rows(*columns: Ragged) -> np.ndarray:
    """One hash for all that a row has in these columns of numbers."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for each in columns:
        kernels.hash_rows(fixed(each.values.astype(np.uint64, copy=False)), each.offsets, hashes)
    return hashes


def distinct(values: np.ndarray) -> np.ndarray:
    """Sorted. `np.unique` takes several times as long."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]
