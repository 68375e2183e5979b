"""Refuses a job that would lose much of the published dataset, as when a mounted folder comes up empty."""

import contextlib
from collections.abc import Sequence, Set
from itertools import islice
from typing import NamedTuple

from tokcore import storage
from tokcore.core.errors import DatasetError, InputError
from tokcore.core.units import InputFile, Unit
from tokcore.dataset.manifest import Manifest
from tokcore.run.options import DEFAULT_SHRINK, shrink_share
from tokcore.run.receipts import receipts_of
from tokcore.shards.folder import Folder
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, read_unit

_LOOK_UPS = 16
_CUTS_RECORDS = ("input_format", "records", "separator")


class ShrinkGuard(NamedTuple):
    """What the published dataset has. A count of 0 is not guarded."""

    read: int = 0
    written: int = 0
    limit: str | None = None  # --max-shrink
    hint: str = ""  # A sentence on what is missing, if that is known.

    def allows_reading(self, read: int) -> bool:
        return self._allows(self.read, read)

    def require_within(self, read: int, written: int | None = None) -> None:
        """`written` is None in a dry run, which does not know it."""
        for verb, before, now in (("read", self.read, read), ("written", self.written, written)):
            if now is not None and not self._allows(before, now):
                raise InputError(
                    f"The dataset would shrink from {before:,} records to {now:,}, by {100 - 100 * now / before:.4g}% "
                    f"of those {verb}, which is over --max-shrink {self.limit or DEFAULT_SHRINK}. {self.hint}Nothing "
                    "was published. Check that all the input is there, or give a higher --max-shrink for this run."
                )

    def _allows(self, before: int, now: int) -> bool:
        return before - now <= shrink_share(self.limit) * before


class Input(NamedTuple):
    files: Sequence[InputFile]
    reading: ReadOptions
    given: Sequence[str] = ()  # The paths as the user named them.


def guard_for(
    published: Manifest | None, now: Input, limit: str | None, overwrite: bool, same_recipe: bool
) -> ShrinkGuard:
    """Other options may write fewer records on purpose, and other input may have fewer."""
    if published is None:
        return ShrinkGuard()
    sizes = {file.path: file.size for file in now.files}
    lost: list[str] = []
    with contextlib.suppress(DatasetError):  # A run repairs a damaged page of the manifest. The counts still hold.
        lost += islice((file.path for file in published.inputs if sizes.get(file.path, -1) < file.size), _LOOK_UPS)
        if overwrite and not limit and not _reads_the_same(published, now, sizes.keys(), lost):
            return ShrinkGuard()
    hint = "".join(
        f"{path} is {'smaller than it was' if path in sizes else 'no longer among the input'}. " for path in lost[:1]
    )
    return ShrinkGuard(published.counts.read, published.counts.written if same_recipe or limit else 0, limit, hint)


def _reads_the_same(published: Manifest, now: Input, paths: Set[str], lost: list[str]) -> bool:
    """Whether the job names the same input as before, so that fewer records are a loss and not the user's choice.

    A shell expands a glob to the files that are left. So only a file that still exists and is left out shows a choice.
    """
    if published.export or any(path not in paths and storage.stat(path) for path in lost):
        return False
    before = published.recorded(ReadOptions)
    if any(getattr(before, name) != getattr(now.reading, name) for name in _CUTS_RECORDS):
        return False
    given = set(map(storage.absolute, now.given))
    return any(each.path in given for each in published.by_input) or any(f.path in paths for f in published.inputs)


def foresee(guard: ShrinkGuard, folder: Folder, published: Manifest, units: Sequence[Unit], reading: Reading) -> None:
    """For a dry run. Where a file is gone or smaller, it counts the changed units' records until there are enough."""
    if not guard.hint:
        return
    known = {each.unit.key(): each.counts.read for each in receipts_of(folder, published) if each.unit}
    read = sum(known.get(unit.key(), 0) for unit in units)
    blocks = (block for unit in units if unit.key() not in known for block in read_unit(unit, reading))
    while not guard.allows_reading(read) and (block := next(blocks, None)):
        read += block.counts.read
    guard.require_within(read)
