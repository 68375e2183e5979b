"""What a format's reader yields, and what it raises for a file that it cannot read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from tokcore.core.counts import Reject


class Batch(NamedTuple):
    records: pa.RecordBatch | None  # `_line` and `_text`, then the pair, label and kept fields, if any.
    rejects: Sequence[Reject] = ()
    lines: int = 0  # How many lines of the file it covers.
    repaired: int = 0  # How many of its records had a lone surrogate replaced.
    dropped: Mapping[int, str] = {}  # By line, the reason for each of its records that is to be dropped at once.
    sources: pa.Array | None = None  # For a dataset of text: the name of each record's first file.


class Unreadable(Exception):
    """The whole file is at fault. The caller puts the file's name before the message."""


class MissingColumn(Unreadable):
    """The cure names flags. A caller that has no flags can put its own cure after `finding`."""

    def __init__(self, finding: str, cure: str) -> None:
        super().__init__(f"{finding} {cure}")
        self.finding = finding


def damaged(kind: str, cause: str) -> Unreadable:
    return Unreadable(f"is a truncated or damaged {kind} file ({cause}). Fetch it again, or remove it.")
