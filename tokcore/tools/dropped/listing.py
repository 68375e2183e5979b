"""Reads a dataset's lists of drops, and says which drops they lack."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokcore.core.errors import DatasetError, UsageError, plural, suggestion
from tokcore.dataset.drop_lists import DropList, read_list
from tokcore.dataset.manifest import Manifest
from tokcore.run.discretion import NoText
from tokcore.run.receipts import receipts_of
from tokcore.shards.folder import Folder
from tokcore.tools.dropped.texts import ExportedTexts, SourceTexts

_FILES_NAMED = 3


class Drop(msgspec.Struct, frozen=True):
    source: str | None  # The file's path. None in an export of a user's own strings.
    line: int | None
    reason: str
    text: str | None
    note: str | None = None  # Why there is no text.
    evidence: str | None = None


def require_reason(manifest: Manifest, reason: str) -> None:
    known = manifest.counts.dropped
    if reason in manifest.counts.rejected and reason not in known:
        raise UsageError(
            f"{reason} is a reason for rejects, not drops. tokcore inspect names the file that lists them."
        )
    if reason not in known:
        there = f"Its reasons are {', '.join(known)}." if known else "It dropped nothing."
        raise UsageError(f"The dataset dropped no record as {reason}.{suggestion(reason, known)} {there}")


def find_drops(
    folder: Folder, manifest: Manifest, reason: str | None, limit: int | None, reach: int | None = None
) -> Iterator[Drop]:
    """The first `limit` of each reason, in the input's order. No text is sought past `reach` bytes of a unit."""
    paths = {file.name: file.path for file in manifest.inputs}
    taken: Counter[str] = Counter()
    with closing(ExportedTexts(manifest) if manifest.export else SourceTexts(manifest, reach)) as texts:
        for listed in manifest.drop_lists:
            room = {
                each: listed.reasons[each] if limit is None else min(listed.reasons[each], limit - taken[each])
                for each in listed.reasons_like(reason, manifest.counts.dropped)
            }
            taken.update(room)
            for row in _first_rows(folder, listed, room):
                try:
                    text, note = texts.text_of(listed, row), None
                except NoText as why:
                    text, note = None, str(why)
                path = paths.get(row["source"], row["source"])
                yield Drop(path, row["line"], row["reason"], text, note, row["evidence"])


def _first_rows(folder: Folder, listed: DropList, room: dict[str, int]) -> Iterator[dict[str, Any]]:
    """At most `room` rows of each reason."""
    left = +Counter(room)
    if not left:
        return
    if fault := folder.fault_of(listed.file):
        cure = "Delete that file, and run the job again to repair it."
        raise DatasetError(f"{folder.at(listed.file.path)} is damaged: {fault}. {cure}")
    for rows in read_list(folder, listed):
        found = {reason: _rows_with(rows, reason)[:most] for reason, most in left.items()}
        yield from rows.take(np.sort(np.concatenate(list(found.values())))).to_pylist()
        left -= Counter({reason: len(each) for reason, each in found.items()})
        if not left:
            return


def _rows_with(rows: pa.RecordBatch, reason: str) -> np.ndarray:
    return pc.indices_nonzero(pc.equal(rows["reason"], reason)).to_numpy()


class Unlisted(msgspec.Struct, frozen=True):
    """The drops of which a dataset has only counts."""

    records: int
    files: list[str]  # Those that they came from, if that is known.
    note: str


def find_unlisted(folder: Folder, manifest: Manifest) -> Unlisted | None:
    total = manifest.counts.total_dropped
    lacking = total - sum(sum(each.reasons.values()) for each in manifest.drop_lists)
    if lacking <= 0:
        return None
    files = list(dict.fromkeys(_files_without_lists(folder, manifest)))
    part = f"its {plural(total, 'dropped record')}"
    if lacking < total:
        more = f" and {plural(len(files) - _FILES_NAMED, 'more file')}" if len(files) > _FILES_NAMED else ""
        part = f"{lacking:,} of {part}" + (f", from {', '.join(files[:_FILES_NAMED])}{more}" if files else "")
    why = {
        "run": "An earlier release of tokcore read that input. Run the job with --rebuild to list every drop.",
        "export": "An earlier release of tokcore wrote it. Export to a new folder to list every drop.",
    }.get(
        manifest.made_by, "Its pipeline was given strings in place of files, or ran on an earlier release of tokcore."
    )
    return Unlisted(lacking, files, f"This dataset has only counts for {part}. {why}")


def _files_without_lists(folder: Folder, manifest: Manifest) -> Iterator[str]:
    for receipt in receipts_of(folder, manifest):
        listed = sum(receipt.drops.reasons.values()) if receipt.drops else 0
        if receipt.unit and listed < receipt.counts.total_dropped:
            yield from (file.path for file in receipt.unit.files)
