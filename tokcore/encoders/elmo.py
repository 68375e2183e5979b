"""ELMo's characters: a word is a row of 50 ids."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from tokcore.core.errors import UsageError
from tokcore.core.ragged import Ragged, offsets_of
from tokcore.core.words import word_spans
from tokcore.encoders.engine import Engine, EngineSource, Markers

__all__ = ["batch_to_ids"]

WIDTH = 50
BEGIN_WORD, _END_WORD, PADDING = 259, 260, 261
_SENTENCE_MARKS = {b"<S>": 257, b"</S>": 258}
_SPELLINGS = {number: word for word, number in _SENTENCE_MARKS.items()} | {b + 1: bytes([b]) for b in range(256)}


def batch_to_ids(batch: Iterable[Sequence[str]]) -> np.ndarray:
    """As allennlp's: int64 of shape [sentences, most words, 50], with rows of 0 after a shorter sentence.

    >>> batch_to_ids([["Hi"]])[0, 0, :5].tolist()
    [259, 73, 106, 260, 261]
    """
    sentences = list(batch)
    if any(isinstance(sentence, str) for sentence in sentences):
        raise TypeError("batch_to_ids takes a list of words for each sentence. Split each sentence first.")
    counts = np.array([len(sentence) for sentence in sentences], np.int64)
    ids = np.zeros((len(sentences), counts.max(initial=0), WIDTH), np.int64)
    ids[np.arange(ids.shape[1]) < counts[:, None]] = rows_of([word for sentence in sentences for word in sentence])
    return ids


def rows_of(words: Sequence[str]) -> np.ndarray:
    text = Ragged.from_bytes(pa.array([word.encode(errors="ignore") for word in words], pa.large_binary()))
    return _rows(text, text.offsets[:-1], text.offsets[1:])


def _rows(text: Ragged, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A row for each word `text.values[start:end]`."""
    sizes = np.minimum(ends - starts, WIDTH - 2)
    rows = np.full((len(starts), WIDTH), PADDING, np.int32)
    flat, firsts, packed = rows.reshape(-1), np.arange(1, rows.size, WIDTH), offsets_of(sizes)
    places = np.repeat(firsts - packed[:-1], sizes) + np.arange(packed[-1])
    flat[places] = np.add(text.spans(starts, starts + sizes).values, 1, dtype=np.int32)
    flat[firsts + sizes] = _END_WORD
    rows[:, 0] = BEGIN_WORD
    suspects = np.flatnonzero(rows[:, 1] == ord("<") + 1)
    for word, number in _SENTENCE_MARKS.items():
        spelt = [*(byte + 1 for byte in word), _END_WORD]
        marks = suspects[(rows[suspects, 1 : len(spelt) + 1] == spelt).all(axis=1)]
        rows[marks, 1:6] = number, _END_WORD, PADDING, PADDING, PADDING
    return rows


class ElmoEngine(Engine):
    vocab_size = PADDING + 1
    width = WIDTH
    restarts_at_gaps = True

    def __init__(self, source: EngineSource | None = None) -> None:
        """It needs no files."""
        self.markers = Markers(eos=self.find_token("</S>"), pad=(PADDING,) * WIDTH)

    def encode_bare(self, texts: pa.Array) -> Ragged:
        text = Ragged.from_bytes(texts)
        starts, ends, offsets = word_spans(text)
        return Ragged(_rows(text, starts, ends), offsets)

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) % WIDTH:
            raise UsageError(f"An ELMo word is {WIDTH} ids, and {len(ids)} is no multiple of that. Give whole rows.")
        rows = (ids[start : start + WIDTH] for start in range(0, len(ids), WIDTH))
        words = (b"".join(_SPELLINGS.get(each, b"") for each in row) for row in rows if row[0] == BEGIN_WORD)
        return b" ".join(words).decode(errors="replace")

    def find_token(self, text: str) -> tuple[int, ...] | None:
        return tuple(rows_of([text])[0].tolist()) if text.split() == [text] else None
