"""Refuses a job that would lose much of the published dataset, as when a mounted folder comes up empty."""

import contextlib
from collections.abc import Mapping, Sequence, Set
from itertools import islice
from typing import NamedTuple

from tokcore import storage
from tokcore.core.errors import DatasetError, InputError, plural
from tokcore.core.units import InputFile
from tokcore.dataset.manifest import Manifest, Upstream
from tokcore.run.blueprint import EXCLUDE, list_hashes
from tokcore.run.options import DEFAULT_SHRINK, shrink_share
from tokcore.run.receipts import receipts_of
from tokcore.shards.folder import Folder
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import Reading, plan_units, read_unit

_LOOK_UPS = 16
_MOST_EXCLUDED = "50%"  # A new list that takes more is probably the wrong file.
_CUTS_RECORDS = ("input_format", "records", "separator")


class ShrinkGuard(NamedTuple):
    """What the published dataset has. A count of 0 is not guarded."""

    read: int = 0
    written: int = 0
    limit: str | None = None  # --max-shrink
    hint: str = ""  # A sentence on what is missing, if that is known.
    excluded: int | None = None  # The records that `exclude` has dropped, if its list has changed since.

    def without_erased(self, published: Manifest, upstream: Sequence[Upstream]) -> "ShrinkGuard":
        """What a dataset upstream has since excluded is no loss. That dataset's own guard has judged its list."""
        before = {(each.path, each.prefix): each for each in published.upstream or ()}
        pairs = ((before.get((now.path, now.prefix), now), now) for now in upstream)
        erased = 0 if self.limit else sum(max(b.excluded - a.excluded, 0) for a, b in pairs if a.lists != b.lists)
        return self._replace(read=max(self.read - erased, 0), written=max(self.written - erased, 0))

    def allows_reading(self, read: int) -> bool:
        return self._allows(self.read, read)

    def require_within(self, read: int, written: int | None = None, excluded: int = 0) -> None:
        """`written` is None in a dry run, which does not know it. What a new list has `excluded` was asked for."""
        if written is not None and self.excluded is not None and (more := excluded - self.excluded) > 0:
            limit = self.limit or _MOST_EXCLUDED
            if self.written and more > shrink_share(limit) * self.written:
                raise InputError(
                    f"The new list of the step exclude would drop {plural(more, 'more record')}, where the dataset "
                    f"has {self.written:,}. That is over {limit}, so nothing was published. Check that it is the "
                    "right list, and give a higher --max-shrink for this run."
                )
            written += 0 if self.limit else more
        for verb, before, now in (("read", self.read, read), ("written", self.written, written)):
            if now is not None and not self._allows(before, now):
                raise InputError(
                    f"The dataset would shrink from {before:,} records to {now:,}, by {100 - 100 * now / before:.4g}% "
                    f"of those {verb}, which is over --max-shrink {self.limit or DEFAULT_SHRINK}. {self.hint}Nothing "
                    "was published. Check that all the input is there, or give a higher --max-shrink for this run."
                )

    def _allows(self, before: int, now: int) -> bool:
        return before - now <= shrink_share(self.limit) * before


def excluded_in(dropped: Mapping[str, int]) -> int:
    return sum(count for reason, count in dropped.items() if reason.startswith(f"{EXCLUDE}:"))


class Input(NamedTuple):
    files: Sequence[InputFile]
    reading: ReadOptions
    given: Sequence[str] = ()  # The paths as the user named them.
    lists: Sequence[str] = ()  # The hash of each `exclude` step's list.
    upstream: Sequence[Upstream] = ()


def guard_for(
    published: Manifest | None, now: Input, limit: str | None, overwrite: bool, same_blueprint: bool
) -> ShrinkGuard:
    """It lets pass what the user chose: other options may write fewer records, and other input may have fewer."""
    if published is None:
        return ShrinkGuard()
    sizes = {file.path: file.size for file in now.files}
    lost, hint = list[str](), ""
    with contextlib.suppress(DatasetError):  # A run repairs a damaged page of the manifest. The counts still hold.
        lost += islice((file.path for file in published.inputs if sizes.get(file.path, -1) < file.size), _LOOK_UPS)
        if overwrite and not limit and not _reads_the_same(published, now, sizes.keys(), lost):
            return ShrinkGuard()
        hint = _hint(published, now) if lost else ""
    has_new_list = list_hashes(published.options) != list(now.lists)
    written = published.counts.written if limit or (same_blueprint and not (overwrite and has_new_list)) else 0
    excluded = excluded_in(published.counts.dropped) if same_blueprint and has_new_list else None
    return ShrinkGuard(published.counts.read, written, limit, hint, excluded).without_erased(published, now.upstream)


def _hint(published: Manifest, now: Input) -> str:
    """It goes by names, since a file that has only moved is not lost."""
    sizes = {file.name: file.size for file in now.files}
    for file in published.inputs:
        if sizes.get(file.name, -1) < file.size:
            return f"{file.path} is {'smaller than it was' if file.name in sizes else 'no longer among the input'}. "
    return ""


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


def foresee(
    guard: ShrinkGuard, folder: Folder, published: Manifest, files: Sequence[InputFile], reading: Reading
) -> None:
    """For a dry run. Where a file is gone or smaller, it counts the changed units' records until there are enough."""
    if not guard.hint:
        return
    units = plan_units(files)
    known = {each.unit.slot(): each.counts.read for each in receipts_of(folder, published) if each.unit}
    read = sum(known.get(unit.slot(), 0) for unit in units)
    blocks = (block for unit in units if unit.slot() not in known for block in read_unit(unit, reading))
    while not guard.allows_reading(read) and (block := next(blocks, None)):
        read += block.counts.read
    guard.require_within(read)
