"""The benchmarks' items as each worker holds them: tables in which to look up a document's words."""

import hashlib
from functools import cached_property

import msgspec
import numpy as np

from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.export.words import BASE, Lexicon, find_phrases, mark_phrases, runs_in

FEWEST_WORDS = 8  # Shorter runs turn up in any large corpus by chance.
COMPANION_WORDS = 4  # A question's companions are its item's other strings. Of a longer one, 4 words in a row count.

# The roles of a text, as bits. Each says when a document that has the whole text is dropped.
SURE = 1  # Always.
IF_RARE = 2  # If few other documents have it.
WITH_COMPANIONS = 4  # If more of the item's words are nearby.
ASKS = 8  # If an answer follows right behind it, even one in other words.
IS_MESSAGE = 16  # If it is a whole message.


class Items(msgspec.Struct, frozen=True, dict=True):
    """What the launcher sends to the workers.

    A text is a distinct string of the items, or a part of one. A run is `size` words in a row within one text.
    """

    lexicon: Lexicon
    names: list[str]  # Of the items.
    size: int  # The words in a run.
    words: bytes  # uint64, text after text.
    texts: bytes  # int64: for each, the first item that has it, its number of words, and its roles.
    starts_a_run: bytes  # For each word, whether a run that is evidence starts there.
    companions: bytes  # uint64, ascending: keys that pair each short question with words of its companions.
    topics: bytes  # The same for the longer words of each short question and of its answers.
    short: int  # The number of items whose question is too short to be evidence by itself.
    wordless: list[str]  # The names of those with nothing to look for.

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()

    @cached_property
    def index(self) -> "Index":
        return Index(self)


class _SortedHashes:
    """A sorted array with a filter in front, which rules out most hashes that are absent without a search."""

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
    """Finds the items' runs and whole texts among a document's words."""

    def __init__(self, items: Items) -> None:
        self.items, self.lengths, self.roles = np.frombuffer(items.texts, np.int64).reshape(3, -1)
        words = Ragged(np.frombuffer(items.words, np.uint64), offsets_of(self.lengths))
        self.size, self._word_count = items.size, len(words.values)
        self.companions = _SortedHashes(np.frombuffer(items.companions, np.uint64))
        self.topics = _SortedHashes(np.frombuffer(items.topics, np.uint64))

        (texts, starts), hashes = run_starts(words, self.size), runs_in(words, self.size).values
        used = np.searchsorted(starts, np.flatnonzero(np.frombuffer(items.starts_a_run, bool)))
        used = used[np.argsort(hashes[used], kind="stable")]
        self.runs, self.run_texts, self.run_starts = _SortedHashes(hashes[used]), texts[used], starts[used]

        texts = np.flatnonzero(self.roles)
        phrases, hashes = words.spans(words.offsets[texts], words.offsets[texts + 1]), np.empty(len(texts), np.uint64)
        self._beginnings = np.zeros(_table_size(len(phrases.values)), np.uint8)
        mark_phrases(phrases.values, phrases.offsets, self._beginnings, hashes)
        order = np.argsort(hashes, kind="stable")
        self._phrases, self._phrase_texts = _SortedHashes(hashes[order]), texts[order]

    def whole_texts(self, words: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where among all the `words` a text starts, which one it is, and its hash."""
        room = len(words.values) // 8
        while True:
            found = np.empty((room, 2), np.uint64)
            count = find_phrases(words.values, words.offsets, self._beginnings, found)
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
        """The items that have a run or a whole text with one of these hashes."""
        texts = self.run_texts[self.runs.entries(hashes)[1]], self._phrase_texts[self._phrases.entries(hashes)[1]]
        return np.unique(self.items[np.concatenate(texts)])


def run_starts(words: Ragged, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The row of each of `runs_in(words, size)`, and where it starts among all the words."""
    counts = np.maximum(words.lengths - size + 1, 0)
    rows = np.repeat(np.arange(len(words)), counts)
    return rows, words.offsets[rows] + places_in_rows(counts)


def covered_by(starts: np.ndarray, size: int, word_count: int) -> np.ndarray:
    """For each word, whether it is in one of the runs with these starts."""
    opened, closed = (np.bincount(each, minlength=word_count + 1) for each in (starts, starts + size))
    return np.cumsum(opened - closed)[:-1] > 0


def are_mostly(is_marked: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """For each run, whether most of its words are marked.

    To ask for all of them would let a stock phrase match, together with whatever word happens to follow it.
    """
    before = offsets_of(is_marked)
    return 2 * (before[starts + size] - before[starts]) > size


def paired(numbers: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """One key for a number, such as a text's, together with a hash."""
    return hashes + numbers.astype(np.uint64) * np.uint64(BASE)


def _table_size(entries: int) -> int:
    """At most one place in 16 is taken."""
    return 1 << min(entries.bit_length() + 4, 28)
