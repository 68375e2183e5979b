"""What a stage's function gets: one piece of the export, with its documents and its scratch files."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokcore.core.columns import LENGTH
from tokcore.core.stage import Scratch, Tick, Value
from tokcore.export.documents import NUMBER, names_of, origin_columns, read_piece, read_rows
from tokcore.export.plan import PIECES, ExportPlan, Piece


class Task:
    """A row is a document's place in the piece. A rank is its place in the whole export; see `Ranking`."""

    def __init__(self, plan: ExportPlan, split: str, number: int, tick: Tick = lambda tokens: None) -> None:
        self.plan, self.shape, self.options = plan, plan.shape, plan.options
        self.split, self.number, self.tick = split, number, tick
        self.is_earlier = plan.is_earlier(split, number)

    @cached_property
    def piece(self) -> Piece:
        return self.load(PIECES)

    @property
    def size(self) -> int:
        """In documents."""
        return self.plan.sizes[self.split][self.number]

    @property
    def place(self) -> int:
        return self.plan.ranking.places[self.split, self.number]

    @property
    def first_rank(self) -> int:
        return int(self.plan.ranking.firsts[self.place])

    def following(self) -> "Task":
        """That of the next piece, with which the last shard of this one may go on."""
        return Task(self.plan, self.split, self.number + 1, self.tick)

    def save(self, scratch: Scratch[Value], value: Value, *key: str) -> None:
        scratch.save(self.plan, value, *key, self.split, self.number)

    def load(self, scratch: Scratch[Value], *key: str) -> Value:
        return scratch.load(self.plan, *key, self.split, self.number)

    def read(self, columns: Sequence[str], rows: np.ndarray) -> Iterator[pa.RecordBatch]:
        """The documents in these rows, which ascend."""
        for documents in read_rows(self.piece, self.shape, columns, rows):
            yield documents
            self.tick(0)

    def rows_of(self, documents: pa.RecordBatch) -> np.ndarray:
        return documents[NUMBER].to_numpy() - self.piece.first

    def names(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Batches of these rows, with what evidence calls their documents."""
        for documents in self.read(origin_columns(self.shape), rows):
            yield self.rows_of(documents), names_of(documents, self.piece, self.split)

    def lengths(self) -> np.ndarray:
        batches = read_piece(self.piece, self.shape, [])
        return np.concatenate([documents[LENGTH].to_numpy() for documents in batches], dtype=np.int64)
