"""Where a fine-tuning example may be cut: only after a whole answer, which is a run of trained tokens."""

import numpy as np

from tokcore.core.ragged import Ragged


def whole_answers(trained: Ragged, limit: int) -> np.ndarray:
    """The length to keep of each row of 0/1 masks, so that none is longer than `limit`.

    That is all of a row that fits. Of any other it is up to the end of the last answer that fits, or 0 if none does.
    """
    lengths, starts = trained.lengths, trained.offsets[:-1]
    too_long = lengths > limit
    if not too_long.any():
        return lengths
    # A row that is too long has a token after the limit, which tells whether an answer ends right at the limit.
    marks = trained.values != 0
    ends = np.concatenate([[0], np.flatnonzero(marks[:-1] & ~marks[1:]) + 1])
    last_end = ends[np.searchsorted(ends, starts + limit, side="right") - 1]
    return np.where(too_long, np.maximum(last_end - starts, 0), lengths)
