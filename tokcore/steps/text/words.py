"""The words and sentences of texts. A punctuation mark is a word too."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy import ndarray as Array

from tokcore.core.compiling import kernel, u
from tokcore.steps.text.characters import ENDS_SENTENCE, NOT_PUNCTUATION, SPACE, TRAILING
from tokcore.steps.text.english import tables
from tokcore.steps.text.spans import Spans, Texts
from tokcore.steps.text.splitting import find_cuts

_WORTH_HANDING_ON = 0.6  # Of the words. With fewer left, splitting them again is quicker than judging them all.
_handed_on = threading.local()


class Split(NamedTuple):
    """The words of some texts, which may lie among those of others that an earlier step has dropped."""

    words: Spans
    rows: Array  # Which of `words.texts` are the ones asked for.

    def select(self, faults: Mapping[str, Array]) -> dict[str, Array]:
        return {rule: fault[self.rows] for rule, fault in faults.items()}

    def hand_on(self, faults: Mapping[str, Array], kept: pa.Array) -> None:
        """Spares the next step on this thread the splitting, if it gets `kept`, the texts that have no fault."""
        rows = self.rows[~np.any(list(faults.values()), axis=0)[self.rows]]
        if self.words.counts[rows].sum() > _WORTH_HANDING_ON * len(self.words.starts):
            _handed_on.known = kept, Split(self.words, rows)


def split(strings: pa.Array) -> Split:
    known, _handed_on.known = getattr(_handed_on, "known", None), None
    return known[1] if known and known[0].equals(strings) else Split(words_of(strings), np.arange(len(strings)))


def words_of(strings: pa.Array) -> Spans:
    texts = Texts(strings)
    cuts = np.zeros(len(texts.data) + 1, bool)
    find_cuts(texts.data, texts.kinds, texts.offsets, tables(), cuts)
    cuts[texts.offsets] = True
    # Memory that is not used costs nothing.
    starts, ends = np.empty(len(cuts), np.int64), np.empty(len(cuts), np.int64)
    count = _edges(texts.kinds, cuts, starts, ends)
    return Spans(texts, starts[:count], ends[:count], np.searchsorted(starts[:count], texts.offsets))


def contents_of(words: Spans) -> tuple[Array, Array]:
    """For each word, all the kinds of character that it has, and its length in characters."""
    kinds, lengths = np.empty(len(words.starts), np.uint16), np.empty(len(words.starts), np.int64)
    _contents(words.texts.kinds, words.starts, words.ends, kinds, lengths)
    return kinds, lengths


def count_sentences(strings: pa.Array) -> Array:
    """A sentence starts with the text, and with the first word after a full stop or the like that is no punctuation."""
    words = words_of(strings)
    kinds, lengths = contents_of(words)
    is_stop = ((kinds & ENDS_SENTENCE) != 0) & (lengths == 1)
    matters = is_stop | ((kinds & NOT_PUNCTUATION) != 0)
    rows, is_stop = words.rows[matters], is_stop[matters]
    starts = is_stop[:-1] & ~is_stop[1:] & (rows[:-1] == rows[1:])
    return 1 + np.bincount(rows[1:][starts], minlength=len(strings))


def count_distinct(words: Spans, among: pa.Array, enough: int) -> Array:
    """How many of the distinct strings `among` each text has as a word. It stops counting at `enough`."""
    sought, counts, last_seen_in = Texts(among), np.zeros(len(words.texts), np.int64), np.full(len(among), -1)
    spans = words.starts, words.ends, words.offsets
    _count_distinct(words.texts.data, spans, sought.data, sought.offsets, enough, last_seen_in, counts)
    return counts


@kernel
def _edges(kinds: Array, cuts: Array, starts: Array, ends: Array) -> int:
    """It writes at every byte and moves on only at an edge, since the processor could not foresee a branch."""
    begun, ended, was_word = 0, 0, False
    for at in range(len(kinds)):
        is_word, is_cut = not kinds[u(at)] & SPACE, cuts[u(at)]
        starts[u(begun)] = ends[u(ended)] = at
        begun += is_word & (is_cut | (not was_word))
        ended += was_word & (is_cut | (not is_word))
        was_word = is_word
    ends[ended] = len(kinds)
    return begun


@kernel
def _contents(kinds: Array, starts: Array, ends: Array, unions: Array, lengths: Array) -> None:
    for word in range(len(starts)):
        union, length, at = 0, 0, starts[word]
        while at < ends[word]:
            union |= kinds[u(at)]
            length += not kinds[u(at)] & TRAILING
            at += 1
        unions[word], lengths[word] = union, length


@kernel
def _count_distinct(
    data: Array, words: tuple[Array, ...], sought: Array, edges: Array, enough: int, last_seen_in: Array, counts: Array
) -> None:
    starts, ends, offsets = words
    for row in range(len(counts)):
        for word in range(offsets[row], offsets[row + 1]):
            if counts[row] >= enough:
                break
            size = ends[word] - starts[word]
            for each in range(len(last_seen_in)):
                if last_seen_in[each] != row and edges[each + 1] - edges[each] == size:
                    same = 0
                    while same < size and data[starts[word] + same] == sought[edges[each] + same]:
                        same += 1
                    if same == size:
                        last_seen_in[each] = row
                        counts[row] += 1
