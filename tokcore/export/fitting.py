"""What joining asks of each record: a plain document must end in a marker, and an example must fit in one row.

An example is a conversation, or a prompt with its completion. Records are fitted as they are read, so that every stage
of an export sees the same tokens.
"""

from collections.abc import Collection

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.answers import whole_answers
from tokcore.core.columns import IDS, LENGTH, SOURCE, TRAINED, per_token
from tokcore.core.ragged import Ragged, join_padded

# Two columns that can be asked for, if the source has a `Fitting`. An example that is too long is left as it is.
IS_CUT, IS_TOO_LONG = "_tokcore_is_cut", "_tokcore_is_too_long"
EVERY_FILE = ""


class Fitting(msgspec.Struct, frozen=True, omit_defaults=True):
    """For the records of one source."""

    row: int | None = None  # The most tokens that an example may have.
    examples: tuple[str, ...] = ()  # How the names of the input files that gave examples begin.
    eos: int | None = None  # What to add to each plain document.
    may_have_eos: bool = False  # A document's own text can end in that token, which is then not doubled.
    full_length: int | None = None  # A document of this length was truncated to fill whole rows, and gets no EOS.

    def needs(self, lengths: np.ndarray) -> list[str]:
        """The columns that `applied_to` must be given, for records of these lengths."""
        needed = {
            TRAINED: self._may_cut(lengths),
            SOURCE: self.examples not in ((), (EVERY_FILE,)),
            IDS: self.may_have_eos,
        }
        return [name for name, is_needed in needed.items() if is_needed]

    def applied_to(self, records: pa.RecordBatch, wanted: Collection[str]) -> pa.RecordBatch:
        """Those of the columns `wanted` that there are, without padding."""
        lengths, is_example = records[LENGTH].to_numpy().astype(np.int64), self._are_examples(records)
        kept, is_too_long = lengths, np.zeros(len(records), bool)
        if self.row and self._may_cut(lengths):
            whole = whole_answers(Ragged.from_arrow(records[TRAINED]).head(lengths), self.row)
            # Nothing comes before the first token, so an answer that ends there teaches nothing.
            is_too_long = is_example & (lengths > self.row) & (whole <= 1)
            kept = np.where(is_example & ~is_too_long, whole, lengths)
        added = (~is_example & self._lack_eos(records, lengths)).astype(np.int64)
        columns = {name: records[name] for name in records.schema.names if name in wanted}
        for name in per_token(columns):
            values = Ragged.from_arrow(records[name]).head(kept)
            columns[name] = join_padded([values], self.eos if name == IDS else 1, added).to_arrow()
        marks = {IS_CUT: kept < lengths, IS_TOO_LONG: is_too_long}
        return pa.record_batch(columns | marks | {LENGTH: pa.array(kept + added, pa.int32())})

    def _may_cut(self, lengths: np.ndarray) -> bool:
        return bool(self.row and lengths.max() > self.row)

    def _are_examples(self, records: pa.RecordBatch) -> np.ndarray:
        if self.examples in ((), (EVERY_FILE,)):
            return np.full(len(records), bool(self.examples))
        files = records[SOURCE].cast(pa.string())
        return np.any([pc.starts_with(files, each).to_numpy(zero_copy_only=False) for each in self.examples], axis=0)

    def _lack_eos(self, records: pa.RecordBatch, lengths: np.ndarray) -> np.ndarray:
        lacks = (lengths > 0) & (lengths != self.full_length) & (self.eos is not None)
        if self.may_have_eos:
            ids = Ragged.from_arrow(records[IDS])
            lacks[lacks] = ids.values[(ids.offsets[:-1] + lengths - 1)[lacks]] != self.eos
        return lacks
