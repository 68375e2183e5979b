"""The benchmarks' items as each worker holds them: tables in which to look up a document's words."""

from functools import cached_property

import msgspec
import numpy as np

from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.export.selectors.decontamination.boilerplate import are_mostly, covered_by, run_starts
from tokcore.export.words import kernels
from tokcore.export.words.characters import BASE
from tokcore.export.words.lexicon import Lexicon, fixed, runs_in

# What it takes for a document that has the whole of a text to be dropped.
SURE = 1  # Nothing more.
IF_RARE = 2  # That few other documents have it.
WITH_COMPANIONS = 4  # More of the item's words nearby.
ASKS = 8  # Or only an answer right behind it, which may be in other words.
IS_MESSAGE = 16  # Or that it is a whole message.

COMPANION_WORDS = 4  # Of a longer answer, so many words in a row are enough.


class Items(msgspec.Struct, frozen=True, dict=True):
    """A text is a distinct string of the items, or a part of one. A run never reaches from one into the next."""

    lexicon: Lexicon
    names: list[str]  # Of the items.
    size: int  # Of a run.
    words: bytes  # uint64, text after text.
    texts: bytes  # int64: for each, the first item that has it, its number of words, and its roles.
    starts_a_run: bytes  # For each word, whether a run that is evidence starts there.
    companions: bytes  # uint64, ascending.
    topics: bytes  # Likewise, for the longer words of each short question and of its answers.
    short: int  # Items whose question is not enough by itself.
    wordless: list[str]  # The names of those with nothing to look for.

    @cached_property
    def index(self) -> "Index":
        return Index(self)


def paired(numbers: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """One key for a number, such as a text's, together with a hash."""
    return hashes + numbers.astype(np.uint64) * np.uint64(BASE)


def _table_size(entries: int) -> int:
    """At most one place in 16 is taken."""
    return 1 << min(entries.bit_length() + 4, 28)


class Hashes:
    """Ascending. Nearly all that is looked for is not there, and one look at a table shows that for most."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.values, self._is_taken = hashes, np.zeros(_table_size(len(hashes)), bool)
        self._is_taken[self._slots(hashes)] = True

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return hashes.view(np.int64) & (len(self._is_taken) - 1)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """The places of those `hashes` that are here."""
        places = np.flatnonzero(self._is_taken[self._slots(hashes)])
        return places[self.values.take(np.searchsorted(self.values, hashes[places]), mode="clip") == hashes[places]]

    def entries(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair of a place in `hashes` and an equal entry."""
        firsts = np.searchsorted(self.values, hashes)
        counts = np.searchsorted(self.values, hashes, side="right") - firsts
        return np.repeat(np.arange(len(hashes)), counts), np.repeat(firsts, counts) + places_in_rows(counts)


class Index:
    def __init__(self, items: Items) -> None:
        self.items, self.lengths, self.roles = np.frombuffer(items.texts, np.int64).reshape(3, -1)
        words = Ragged(np.frombuffer(items.words, np.uint64), offsets_of(self.lengths))
        self.size, self._word_count = items.size, len(words.values)
        self.companions = Hashes(np.frombuffer(items.companions, np.uint64))
        self.topics = Hashes(np.frombuffer(items.topics, np.uint64))

        (texts, starts), hashes = run_starts(words, self.size), runs_in(words, self.size).values
        used = np.searchsorted(starts, np.flatnonzero(np.frombuffer(items.starts_a_run, bool)))
        used = used[np.argsort(hashes[used], kind="stable")]
        self.runs, self.run_texts, self.run_starts = Hashes(hashes[used]), texts[used], starts[used]

        texts = np.flatnonzero(self.roles)
        phrases, hashes = words.spans(words.offsets[texts], words.offsets[texts + 1]), np.empty(len(texts), np.uint64)
        self._beginnings = np.zeros(_table_size(len(phrases.values)), np.uint8)
        kernels.mark_phrases(fixed(phrases.values), phrases.offsets, self._beginnings, hashes)
        order = np.argsort(hashes, kind="stable")
        self._phrases, self._phrase_texts = Hashes(hashes[order]), texts[order]

    def whole_texts(self, words: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where among all the `words` a text starts, which one it is, and its hash."""
        room = len(words.values) // 8
        while True:
            found = np.empty((room, 2), np.uint64)
            count = kernels.find_phrases(fixed(words.values), words.offsets, self._beginnings, found)
            if count <= room:
                break
            room = count
        places, entries = self._phrases.entries(found[:count, 1])
        return found[places, 0].astype(np.int64), self._phrase_texts[entries], found[places, 1]

    def stock_phrases(self, common: np.ndarray) -> np.ndarray:
        """These hashes, and those of the runs that have most of their words in a run with one of them."""
        is_common = covered_by(self.run_starts[np.isin(self.runs.values, common)], self.size, self._word_count)
        return np.union1d(common, self.runs.values[are_mostly(is_common, self.run_starts, self.size)])

    def items_with(self, hashes: np.ndarray) -> np.ndarray:
        texts = self.run_texts[self.runs.entries(hashes)[1]], self._phrase_texts[self._phrases.entries(hashes)[1]]
        return np.unique(self.items[np.concatenate(texts)])
