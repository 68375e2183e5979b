"""Tells which words of a benchmark are no evidence: those that many items share, and those with no variety."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.export.words.lexicon import runs_in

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
