"""The benchmarks' items as each worker holds them: tables in which to look up a document's words."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.export.words import BASE, Lexicon, find_phrases, fixed, mark_phrases, runs_in

# Tells which words of a benchmark are no evidence: those that many items share, and those with no variety.

FEWEST_WORDS = 8  # Shorter runs turn up in any large corpus by chance.
_MANY, _SEVERAL = 10, 3
_MANY_ROWS = 50  # A question has a row for each of its answers, and a passage one for each of its questions.
_SENTENCE_END = re.compile(r"(?<=[.?!:]\s)|(?<=[\n。？！：])")
_RECITED = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen twenty january february march april may june july august september october november december
jan feb mar apr jun jul aug sep oct nov dec monday tuesday wednesday thursday friday saturday sunday mon tue wed thu fri
sat sun a b c d e f g h i j k l m n o p q r s t u v w x y z"""
_NUMBERS, _SMALL_STEP = 10_000, 10


class Owners(NamedTuple):
    """Of a benchmark's distinct strings."""

    items: np.ndarray  # The first item that has each,
    peers: np.ndarray  # and the number of items in that one's file.

    def share(self, keys: np.ndarray, strings: np.ndarray) -> np.ndarray:
        """For each of the `keys`, which these `strings` have: whether many have it, or a good part of a small file."""
        if not len(keys):
            return np.zeros(0, bool)
        order = np.lexsort((strings, keys))
        keys, strings = keys[order], strings[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        groups = np.cumsum(is_first) - 1
        in_strings, in_items = (
            np.bincount(groups, is_first | (each != np.roll(each, 1))) for each in (strings, self.items[strings])
        )
        is_shared = np.empty(len(keys), bool)
        is_shared[order] = ((in_strings > _MANY) | _are_a_good_part(in_items, self.peers[strings[is_first]]))[groups]
        return is_shared


def _are_a_good_part(items: np.ndarray, peers: np.ndarray) -> np.ndarray:
    return (items >= _SEVERAL) & (4 * items >= peers)


def shared_strings(
    items: Sequence[Sequence[int]], owners: Owners, is_short: np.ndarray, asks: np.ndarray
) -> np.ndarray:
    """Marks such strings as an instruction, a category or "None of the above". Each item lists its strings' numbers."""
    times, in_items = (
        np.bincount(np.fromiter(chain.from_iterable(each), np.int64), minlength=len(asks))
        for each in (items, map(set, items))
    )
    return (times > _MANY_ROWS) | (is_short & (in_items > _MANY)) | (~asks & _are_a_good_part(in_items, owners.peers))


def without_templates(strings: Sequence[str], owners: Owners) -> Iterator[str]:
    """Each string without the shared sentences at its ends, such as an instruction, worked examples and "Answer:"."""
    sentences = [_SENTENCE_END.split(each) for each in strings]
    counts = np.array(list(map(len, sentences)))
    flat = pa.array((each.strip() for each in chain.from_iterable(sentences)), pa.large_string())
    is_own = ~owners.share(flat.dictionary_encode().indices.to_numpy(), np.repeat(np.arange(len(counts)), counts))
    is_own &= Ragged.from_bytes(flat).lengths > 0
    for parts, start in zip(sentences, offsets_of(counts), strict=False):
        own = np.flatnonzero(is_own[start : start + len(parts)])
        yield "".join(parts[own[0] : own[-1] + 1]).strip() if len(own) else ""


def run_starts(words: Ragged, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The row of each of `runs_in(words, size)`, and where it starts among all the words."""
    counts = np.maximum(words.lengths - size + 1, 0)
    rows = np.repeat(np.arange(len(words)), counts)
    return rows, words.offsets[rows] + places_in_rows(counts)


def shared_words(words: Ragged, owners: Owners, size: int) -> np.ndarray:
    rows, starts = run_starts(words, size)
    return covered_by(starts[owners.share(runs_in(words, size).values, rows)], size, len(words.values))


def covered_by(starts: np.ndarray, size: int, word_count: int) -> np.ndarray:
    opened, closed = (np.bincount(each, minlength=word_count + 1) for each in (starts, starts + size))
    return np.cumsum(opened - closed)[:-1] > 0


def are_mostly(is_marked: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """Of runs. Or else a stock phrase would match, together with whatever word happens to follow it."""
    before = offsets_of(is_marked)
    return 2 * (before[starts + size] - before[starts]) > size


class Variety:
    """A word adds to a run's variety if it is new there, and is not one of those that people count or recite."""

    _LONGEST = 13  # A longer run needs no more such words than one of this size.

    def __init__(self, words: Ragged, words_of: Callable[[Sequence[str]], Ragged]) -> None:
        self._words, order = words, np.argsort(words.values, kind="stable")
        is_again = words.values[order[1:]] == words.values[order[:-1]]
        self._new_for = np.full(len(order), len(order) + 1)  # How far back its last occurrence is.
        self._new_for[order[1:][is_again]] = np.diff(order)[is_again]
        self._new_for[_are_recited(words.values, words_of)] = 0

    def of_runs(self, starts: np.ndarray, size: int) -> np.ndarray:
        new = sum((self._new_for[starts + place] > place for place in range(size)), np.zeros_like(starts))
        return 3 * new > min(size, self._LONGEST)

    def of_rows(self) -> np.ndarray:
        lengths = self._words.lengths
        return 3 * self._words.sums(self._new_for > places_in_rows(lengths)) > np.minimum(lengths, self._LONGEST)


def _are_recited(words: np.ndarray, words_of: Callable[[Sequence[str]], Ragged]) -> np.ndarray:
    """Digits, letters, days and months, and numbers that follow from those before them."""
    known = words_of([*map(str, range(_NUMBERS)), *_RECITED.split()])
    values = np.append(np.arange(_NUMBERS), np.zeros(len(known) - _NUMBERS))[known.lengths == 1]
    hashes = known.values[known.offsets[:-1][known.lengths == 1]]
    places = pc.index_in(words, pa.array(hashes)).fill_null(-1).to_numpy()
    number = np.append(values, np.nan)[places]
    last, earlier = np.roll(number, 1), np.roll(number, 2)
    follows = (abs(number - last) <= _SMALL_STEP) | (number - last == last - earlier) | (number == 2 * last)
    return (number < 10) | follows | (number == last + earlier)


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


class SortedHashes:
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
        self.companions = SortedHashes(np.frombuffer(items.companions, np.uint64))
        self.topics = SortedHashes(np.frombuffer(items.topics, np.uint64))

        (texts, starts), hashes = run_starts(words, self.size), runs_in(words, self.size).values
        used = np.searchsorted(starts, np.flatnonzero(np.frombuffer(items.starts_a_run, bool)))
        used = used[np.argsort(hashes[used], kind="stable")]
        self.runs, self.run_texts, self.run_starts = SortedHashes(hashes[used]), texts[used], starts[used]

        texts = np.flatnonzero(self.roles)
        phrases, hashes = words.spans(words.offsets[texts], words.offsets[texts + 1]), np.empty(len(texts), np.uint64)
        self._beginnings = np.zeros(_table_size(len(phrases.values)), np.uint8)
        mark_phrases(fixed(phrases.values), phrases.offsets, self._beginnings, hashes)
        order = np.argsort(hashes, kind="stable")
        self._phrases, self._phrase_texts = SortedHashes(hashes[order]), texts[order]

    def whole_texts(self, words: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where among all the `words` a text starts, which one it is, and its hash."""
        room = len(words.values) // 8
        while True:
            found = np.empty((room, 2), np.uint64)
            count = find_phrases(fixed(words.values), words.offsets, self._beginnings, found)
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
