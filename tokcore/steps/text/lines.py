"""Cuts texts into lines and paragraphs, and finds those that repeat."""

import numpy as np
import pyarrow.compute as pc

from tokcore.core.ragged import offsets_of
from tokcore.steps.text.characters import LINE_END, TRAILING
from tokcore.steps.text.spans import Spans, Texts


def split_lines(texts: Texts) -> Spans:
    """As `str.splitlines` does."""
    at = np.flatnonzero(texts.data.view(np.int8) < ord(" "))  # Control characters, and all that is not ASCII.
    at = at[texts.kinds[at] & LINE_END != 0]
    byte = texts.data[at]
    belongs = ((texts.kinds[at[1:]] & TRAILING) != 0) | ((byte[:-1] == ord("\r")) & (byte[1:] == ord("\n")))
    lines = _between(texts.whole, *_runs(texts, at, belongs))
    wanted, last = np.ones(len(lines.starts), bool), lines.offsets[1:] - 1
    wanted[last] = lines.starts[last] < lines.ends[last]
    return lines.where(wanted)


def split_at_newlines(whole: Spans, at_least: int) -> Spans:
    """As `re.split` does at runs of so many newlines. `whole` has one span a text."""
    texts = whole.texts
    starts, ends = _runs(texts, texts.newlines, True)
    rows = np.repeat(np.arange(len(texts)), np.diff(np.searchsorted(starts, texts.offsets)))
    wanted = (ends - starts >= at_least) & (starts >= whole.starts[rows]) & (ends <= whole.ends[rows])
    return _between(whole, starts[wanted], ends[wanted])


def are_repeats(spans: Spans) -> np.ndarray:
    """Whether an earlier span of the same text is equal to each."""
    sizes = spans.ends - spans.starts
    looks, filled = (spans.rows << 32 | sizes) << 8, sizes > 0
    looks[filled] |= spans.texts.data[(spans.starts + sizes // 2)[filled]]
    # Most spans differ from the others of their text in size or in their middle byte, and need no closer look.
    repeats = _are_shared(looks)
    suspects = spans.where(repeats)
    codes = pc.dictionary_encode(suspects.strings).indices.to_numpy()
    firsts = np.unique(suspects.rows * len(codes) + codes, return_index=True)[1]
    repeats[np.flatnonzero(repeats)[firsts]] = False
    return repeats


def _are_shared(numbers: np.ndarray) -> np.ndarray:
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return counts[places] > 1


def _runs(texts: Texts, at: np.ndarray, belongs: np.ndarray | bool) -> tuple[np.ndarray, np.ndarray]:
    """Joins each byte to the one before it, if they are neighbours in one text and it `belongs` to that one."""
    is_edge = np.ones(len(at) + 1, bool)
    is_edge[1:-1] = ~(belongs & (np.diff(at) == 1))
    is_edge[np.searchsorted(at, texts.offsets)] = True
    return at[is_edge[:-1]], at[is_edge[1:]] + 1


def _between(whole: Spans, gap_starts: np.ndarray, gap_ends: np.ndarray) -> Spans:
    gaps_before = np.searchsorted(gap_starts, whole.texts.offsets)
    starts = np.insert(gap_ends, gaps_before[:-1], whole.starts)
    ends = np.insert(gap_starts, gaps_before[1:], whole.ends)
    return Spans(whole.texts, starts, ends, offsets_of(np.diff(gaps_before) + 1))
