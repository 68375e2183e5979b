"""Searches a batch of documents for the benchmarks' items."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.columns import LENGTH
from tokcore.core.ragged import Ragged
from tokcore.core.schema import unpadded_tokens
from tokcore.encoders.spelling import MARKER
from tokcore.export.documents import ids_of
from tokcore.export.selectors.decontamination.index import (
    ASKS,
    COMPANION_WORDS,
    FEWEST_WORDS,
    IF_RARE,
    IS_MESSAGE,
    SURE,
    WITH_COMPANIONS,
    Index,
    Items,
    covered_by,
    paired,
)
from tokcore.export.shape import Shape
from tokcore.export.words import HashedWords, hashes_of_rows, runs_in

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
    starts, firsts, ends = (
        words.offsets[found.rows] + found.places,
        words.offsets[found.rows],
        words.offsets[found.rows + 1],
    )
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
    is_answered |= (
        (lengths > _FEWEST_IN_A_QUESTION) & _have(last, _QUESTION_MARK) & _keep_to_the_topic(after, found.texts, index)
    )
    is_answered &= (index.roles[found.texts] & ASKS > 0) & (lengths >= _FEWEST_IN_A_QUESTION)
    return is_answered | ((more > 0) & (lengths + more >= min(index.size, FEWEST_WORDS)))


def _keep_to_the_topic(after: Ragged, questions: np.ndarray, index: Index) -> np.ndarray:
    """Whether the words after each question take up some of its own longer words, or of its answers'."""
    after = after.head(np.minimum(after.lengths, _ANSWER_WORDS))
    rows = np.repeat(np.arange(len(after)), after.lengths)
    hits = index.topics.find(paired(questions[rows], after.values))
    once = hits[np.unique(paired(rows[hits], after.values[hits]), return_index=True)[1]]
    return np.bincount(rows[once], minlength=len(after)) >= _FEWEST_TOPICS
