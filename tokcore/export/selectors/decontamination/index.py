"""The benchmarks' items as each worker holds them, and the search of a batch of documents for them."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LENGTH
from tokcore.core.ragged import Ragged, offsets_of, places_in_rows
from tokcore.core.schema import unpadded_tokens
from tokcore.encoders.spelling import MARKER
from tokcore.export.documents import ids_of
from tokcore.export.keys import BASE
from tokcore.export.shape import Shape
from tokcore.export.words import HashedWords, Lexicon, find_phrases, hashes_of_rows, mark_phrases, runs_in

FEWEST_WORDS = 8  # Shorter runs turn up in any large corpus by chance.
COMPANION_WORDS = 4  # A question's companions are its item's other strings. Of a longer one, 4 words in a row count.

# The roles of a text, as bits. Each says when a document that has the whole text is dropped.
SURE = 1  # Always.
IF_RARE = 2  # If few other documents have it.
WITH_COMPANIONS = 4  # If more of the item's words are nearby.
ASKS = 8  # If an answer follows right behind it, even one in other words.
IS_MESSAGE = 16  # If it is a whole message.


class Items(msgspec.Struct, frozen=True, dict=True):
    """What the launcher sends to the workers. Its bytes count in an export's fingerprint.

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
        phrases, hashes = words.take(texts), np.empty(len(texts), np.uint64)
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


# The search.

_NEARLY_ALL = 0.85  # The share of a string's words that counts as the whole string.
_NEAR, _RIGHT_BEHIND = 40, 8  # In words.
_FEWEST_IN_A_QUESTION = 3
_ANSWER_WORDS, _FEWEST_TOPICS = 24, 2
_QUESTIONS_AT_ONCE = 2048
# These patterns are matched with the bytes of one word and of the punctuation after it.
_MARKER, _LINE_END = MARKER.decode(), r"\n"
_QUESTION_MARK = r"\?|\xef\xbc\x9f|\xd8\x9f"  # With the full-width and the Arabic one.
_SENTENCE_END = rf"[.!:)\n{_MARKER}]|{_QUESTION_MARK}"
_LABEL = r"(?i)^(?:{})[ *_]*(?:[:|\]>\n]|\xef\xbc\x9a|\xef\xbd\x9c)"  # With the full-width colon and bar.
_ASKER = _LABEL.format(r"q\d*|question|user|human|instruction|inst|prompt|input|problem|query")
_ANSWERER = _LABEL.format(r"a\d*|ans|answer|assistant|response|inst|output|solution")


class Matches(NamedTuple):
    """Each of the arrays has an entry for each match."""

    words: HashedWords
    rows: np.ndarray  # The document, in its batch.
    places: np.ndarray  # The word of the document at which the match starts.
    texts: np.ndarray  # The text of the items that it matches.
    hashes: np.ndarray  # The hash of its words.
    is_sure: bool  # If not, it may be a stock phrase.
    remark: str = ""

    def where(self, wanted: np.ndarray, remark: str = "") -> "Matches":
        chosen = self.rows[wanted], self.places[wanted], self.texts[wanted], self.hashes[wanted]
        return Matches(self.words, *chosen, self.is_sure, remark)

    def evidence(self, match: int, items: Items) -> str:
        text = self.texts[match]
        quote = self.words.quote(self.rows[match], self.places[match], min(items.index.lengths[text], items.size))
        return f'{items.names[items.index.items[text]]} has "{quote}"{self.remark}'


def matches_in(documents: pa.RecordBatch, shape: Shape, items: Items) -> tuple[list[Matches], np.ndarray]:
    """The matches, and for each document a hash of its words, or of its prompt's if it has one.

    Documents with equal hashes count once. So copies of a page, or answers to one prompt, do not make a stock phrase.
    """
    lengths = documents[LENGTH].to_numpy()
    ids = ids_of(documents, shape).head(lengths)
    words = items.lexicon.words_of(ids)
    is_prompt = np.zeros(len(words.starts), bool)  # For each word, whether it is in a prompt.
    if mask := shape.main.loss_mask:
        is_trained = Ragged.from_arrow(documents[mask]).head(lengths).values > 0
        changes = items.lexicon.speller.token_starts(ids)[np.flatnonzero(np.diff(is_trained, prepend=True))]
        is_prompt = np.searchsorted(changes, words.starts, side="right") % 2 == 1
    found = list(_matches(words, is_prompt, items.index))
    for sequence in shape.schema.further:
        answers = items.lexicon.words_of(unpadded_tokens(documents, sequence))
        found += _matches(answers, np.zeros(len(answers.starts), bool), items.index)
    identities, prompt_words = hashes_of_rows(words.hashes), words.hashes.sums(is_prompt)
    if prompt_words.any():
        prompts = hashes_of_rows(words.hashes.where(is_prompt))
        identities = np.where(prompt_words >= FEWEST_WORDS, prompts, identities)
    return [each for each in found if len(each.rows)], identities


def _matches(words: HashedWords, is_prompt: np.ndarray, index: Index) -> Iterator[Matches]:
    starts, texts, hashes = index.whole_texts(words.hashes)
    whole, roles = Matches(words, *_located(starts, words.hashes), texts, hashes, is_sure=True), index.roles[texts]
    yield whole.where(roles & SURE > 0)
    if len((short := whole.where(roles & IS_MESSAGE > 0)).rows):
        yield short.where(_are_messages(short, is_prompt, index), " as a whole message")
    short = whole.where(roles & WITH_COMPANIONS > 0)
    for start in range(0, len(short.rows), _QUESTIONS_AT_ONCE):
        some = short.where(np.arange(start, min(start + _QUESTIONS_AT_ONCE, len(short.rows))))
        yield some.where(_have_companions(some, index), " with more of its words nearby")
    yield from _runs(words, index)
    yield whole.where(roles & IF_RARE > 0)._replace(is_sure=False)


def _located(starts: np.ndarray, rows: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """The row of each start, and its place in that row."""
    found = np.searchsorted(rows.offsets, starts, side="right") - 1
    return found, starts - rows.offsets[found]


def _runs(words: HashedWords, index: Index) -> Iterator[Matches]:
    """The runs that the documents share with the items. They are sure only where they cover nearly all of a string."""
    own = runs_in(words.hashes, index.size)
    starts = index.runs.find(own.values)
    (rows, places), hashes = _located(starts, own), own.values[starts]
    firsts = np.unique(paired(rows, hashes), return_index=True)[1]
    which, runs = index.runs.entries(hashes[firsts])
    order = np.lexsort((index.run_starts[runs], rows[firsts[which]]))
    which, runs = firsts[which[order]], runs[order]
    found = Matches(words, rows[which], places[which], index.run_texts[runs], hashes[which], is_sure=True)
    is_first = (np.diff(found.rows, prepend=-1) != 0) | (np.diff(found.texts, prepend=-1) != 0)
    new_words = np.where(is_first, index.size, np.minimum(np.diff(index.run_starts[runs], prepend=0), index.size))
    covered = np.bincount(np.cumsum(is_first) - 1, new_words)
    yield found.where(np.flatnonzero(is_first)[covered >= _NEARLY_ALL * index.lengths[found.texts[is_first]]])
    yield found._replace(is_sure=False)


def _have(written: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(written, pattern).to_numpy(zero_copy_only=False)


def _are_messages(found: Matches, is_prompt: np.ndarray, index: Index) -> np.ndarray:
    """A message lies between special tokens or a document's ends, on a line of a prompt, after "Q:" or before "A:"."""
    words, rows, stops = found.words, found.rows, found.places + index.lengths[found.texts]
    before, last, after = (words.written(rows, each) for each in (found.places - 1, stops - 1, stops))
    following = words.hashes.offsets[rows] + stops
    in_prompt, is_labelled = is_prompt[following - 1], _have(before, _ASKER)
    begins = (found.places == 0) | _have(before, _MARKER) | is_labelled | (in_prompt & _have(before, _LINE_END))
    ends = (stops == words.hashes.lengths[rows]) | _have(last, _MARKER)
    ends |= (in_prompt & ~is_prompt.take(following, mode="clip")) | ((in_prompt | is_labelled) & _have(last, _LINE_END))
    return (begins & ends) | (_have(after, _ANSWERER) & (begins | _have(before, _SENTENCE_END)))


def _have_companions(found: Matches, index: Index) -> np.ndarray:
    """For each short question, whether an answer follows it or enough of its item's other words are nearby."""
    words, lengths = found.words.hashes, index.lengths[found.texts]
    firsts, ends = words.offsets[found.rows], words.offsets[found.rows + 1]
    starts = firsts + found.places
    before = words.spans(np.maximum(starts - _NEAR, firsts), starts)
    after = words.spans(starts + lengths, np.minimum(starts + lengths + _NEAR, ends))
    sides = Ragged.stacked([before, after])
    is_covered, is_answered = np.zeros(len(sides.values), bool), np.zeros(len(lengths), bool)
    for size in range(1, COMPANION_WORDS + 1):
        runs = runs_in(sides, size)
        hits = index.companions.find(paired(np.repeat(np.tile(found.texts, 2), runs.lengths), runs.values))
        rows, places = _located(hits, runs)
        is_answered[rows[(rows >= len(lengths)) & (places < _RIGHT_BEHIND)] - len(lengths)] = True
        once = np.unique(paired(rows % len(lengths), runs.values[hits]), return_index=True)[1]
        is_covered |= covered_by(sides.offsets[rows[once]] + places[once], size, len(is_covered))
    more = sides.sums(is_covered).reshape(2, -1).sum(axis=0)
    last = found.words.written(found.rows, found.places + lengths - 1)
    is_answered &= _have(last, _SENTENCE_END)
    is_question = (lengths > _FEWEST_IN_A_QUESTION) & _have(last, _QUESTION_MARK)
    is_answered |= is_question & _keep_to_the_topic(after, found.texts, index)
    is_answered &= (index.roles[found.texts] & ASKS > 0) & (lengths >= _FEWEST_IN_A_QUESTION)
    return is_answered | ((more > 0) & (lengths + more >= min(index.size, FEWEST_WORDS)))


def _keep_to_the_topic(after: Ragged, questions: np.ndarray, index: Index) -> np.ndarray:
    """Whether the words after each question take up some of its own longer words, or of its answers'."""
    after = after.head(np.minimum(after.lengths, _ANSWER_WORDS))
    rows = np.repeat(np.arange(len(after)), after.lengths)
    hits = index.topics.find(paired(questions[rows], after.values))
    once = hits[np.unique(paired(rows[hits], after.values[hits]), return_index=True)[1]]
    return np.bincount(rows[once], minlength=len(after)) >= _FEWEST_TOPICS
