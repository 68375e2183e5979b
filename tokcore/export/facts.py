"""Facts about documents that follow from their source shard alone, such as digests, kept for the next export.

They are files of the export like any other: the manifest lists each with its hash, and a commit retires those that the
new manifest leaves out. An export keeps exactly the facts that it used, so its files do not show which were reused.
A file that is missing or damaged is made again from the source.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import zstandard

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.core.options import json_digest
from tokcore.core.stage import Scratch
from tokcore.dataset.manifest import Manifest
from tokcore.export.documents import NUMBER, check_shard, read_rows
from tokcore.export.plan import KEPT, ExportPlan, Piece, ShardSlice, key_of
from tokcore.export.task import Task
from tokcore.shards.folder import Folder, StoredFile, own_path

BLOCK_RECORDS = 1 << 16  # Of a shard, in one file.
_MISSING = 2**64 - 1  # In place of a document's number.


class Fact(NamedTuple):
    """Facts are a row of uint64 for each document, in order. The first column numbers the document."""

    name: str
    width: int  # Without that column.
    depends_on: Any = None  # Whatever shapes it, beside the shard, the export's shape and tokcore's code.
    is_of_shard_alone: bool = False  # Whether even those last two do not.
    shows_progress: bool = True  # A stage counts its tokens once, however many facts it needs.


class _Part(msgspec.Struct):
    """The facts of one block's records, as far as one piece has them."""

    stem: str  # Of the block's file.
    begins: bool
    ends: bool
    width: int
    where: StoredFile | tuple[int, int]  # A kept file that has just these facts, or bytes of the piece's scratch file.


_PARTS = Scratch("facts", list[_Part])
_FILES = Scratch("kept", list[StoredFile])


def facts_of(
    task: Task, fact: Fact, rows: np.ndarray, columns: Sequence[str], compute: Callable[[pa.RecordBatch], np.ndarray]
) -> Iterator[np.ndarray]:
    """The facts of these rows of a piece, with the row in the first column. Read to the end, or none are kept.

    `compute` gives the other columns for a batch of the documents whose facts were not kept, read with `columns`.
    """

    def computed(span: ShardSlice, places: np.ndarray) -> Iterator[np.ndarray]:
        for documents in read_rows(Piece(span.start, [span]), task.shape, columns, places - span.start):
            yield np.column_stack([documents[NUMBER].to_numpy().view(np.uint64), compute(documents).astype(np.uint64)])
            task.tick(0)

    return facts_in(task, fact, task.piece, rows, computed)


def facts_in(
    task: Task, fact: Fact, piece: Piece, rows: np.ndarray, compute: Callable[[ShardSlice, np.ndarray], Iterable[Any]]
) -> Iterator[np.ndarray]:
    """`facts_of` for any piece. `compute` gets places in a shard, and gives facts that are numbered by those."""
    plan, parts = task.plan, []
    with plan.folder.draft() as draft:
        for span, own in piece.by_span():
            is_checked, shift = not span.is_known, own.start - span.start
            for block, start, stop in blocks_of(span.start, span.stop):
                stem = _stem(plan, fact, span, block)
                places = rows[slice(*np.searchsorted(rows, [start + shift, stop + shift]))] - shift
                facts, file = _recalled(plan.folder, span.kept, stem, fact.width, places)
                if len(missing := np.flatnonzero(facts[:, 0] == _MISSING)):
                    if not is_checked:  # An append does not check the shards that it has no need to read.
                        check_shard(span)
                        is_checked = True
                    facts[missing] = np.concatenate(list(compute(span, places[missing])))
                begins, ends = start == block, stop in (block + BLOCK_RECORDS, span.shard.records)
                where = file if file and begins and ends else (draft.size, draft.size + draft.write(facts.tobytes()))
                parts.append(_Part(stem, begins, ends, fact.width, where))
                if len(facts):
                    facts[:, 0] = places + shift
                    yield facts
                counts = fact.shows_progress and not task.is_earlier
                task.tick(span.shard.tokens * (stop - start) // span.shard.records if counts else 0)
        if draft.size:
            draft.keep(_data_file(task, fact.name))
    task.save(_PARTS, parts, fact.name)


def _data_file(task: Task, name: str) -> str:
    return task.plan.location(f"facts-data-{name}-{task.split}-{task.number}")


def blocks_of(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """For each block that has some of these records of a shard: its first record, and where those start and stop."""
    firsts = range(start - start % BLOCK_RECORDS, stop + BLOCK_RECORDS, BLOCK_RECORDS)
    return ((first, max(first, start), min(end, stop)) for first, end in pairwise(firsts))


def _stem(plan: ExportPlan, fact: Fact, span: ShardSlice, block: int) -> str:
    shape, own = plan.shape, slice(span.dataset, span.dataset + 1)
    shape = msgspec.structs.replace(shape, source_schemas=shape.source_schemas[own], fittings=shape.fittings[own])
    return stem_of(key_of(span.shard), fact, block, () if fact.is_of_shard_alone else (plan.code, shape))


def stem_of(shard_key: str, fact: Fact, block: int, context: tuple[Any, ...] = ()) -> str:
    return f"{KEPT}/{shard_key}-{fact.name}-{json_digest((fact.depends_on, *context))[:16]}-{block:09d}"


def _recalled(
    folder: Folder, kept: Iterable[StoredFile], stem: str, width: int, places: np.ndarray
) -> tuple[np.ndarray, StoredFile | None]:
    """A row for each place, which is `_MISSING` unless it was kept, and the file if one has just these rows."""
    facts = np.full((len(places), 1 + width), _MISSING, np.uint64)
    for file in kept:  # An append can leave two for a block: one of its earlier documents and one of its new ones.
        if file.path.startswith(stem) and (found := read_kept(folder, file, width)) is not None:
            owners = found[:, 0].view(np.int64)
            if np.array_equal(owners, places):
                return found, file
            facts[np.isin(places, owners)] = found[np.isin(owners, places)]
    return facts, None


def read_kept(folder: Folder, file: StoredFile, width: int) -> np.ndarray | None:
    """None unless the file is what the manifest says. It holds one column after the other, which compresses well."""
    with contextlib.suppress(FileNotFoundError):
        data = storage.read_bytes(folder.at(file.path))
        if hashlib.sha256(data).hexdigest() == file.sha256:
            return np.frombuffer(zstandard.decompress(data), "<u8").reshape(1 + width, -1).T.copy()
    return None


def _read_part(task: Task, name: str, part: _Part) -> np.ndarray:
    if isinstance(part.where, StoredFile):
        if (facts := read_kept(task.plan.folder, part.where, part.width)) is None:
            raise FileNotFoundError(task.plan.folder.at(part.where.path))
        return facts
    start, end = part.where
    data = storage.read_bytes(_data_file(task, name), start, end) if start < end else b""
    return np.frombuffer(data, np.uint64).reshape(-1, 1 + part.width)


def facts_again(task: Task, name: str) -> Iterator[np.ndarray]:
    """What a task got in an earlier stage, but with each document's place in its shard in the first column."""
    return (_read_part(task, name, part) for part in task.load(_PARTS, name))


def keep_facts(task: Task, names: Iterable[str]) -> None:
    """A block's file is written by the piece that has its first record."""
    files = []
    for name in names:
        try:
            parts = task.load(_PARTS, name)
        except FileNotFoundError:  # These sources gave its selector no use for it.
            continue
        for part in parts:
            if isinstance(part.where, StoredFile):
                files.append(part.where)
            elif part.begins and len(facts := _whole_block(task, name, part)):
                files.append(_stored(task.plan.folder, part.stem, facts))
            task.tick(0)
    task.save(_FILES, files)


def _whole_block(task: Task, name: str, part: _Part) -> np.ndarray:
    found = [_read_part(task, name, part)]
    while not part.ends:
        task = task.following()
        part = task.load(_PARTS, name)[0]
        found.append(_read_part(task, name, part))
    return np.concatenate(found)


def _stored(folder: Folder, stem: str, facts: np.ndarray) -> StoredFile:
    data = zstandard.compress(facts.T.astype("<u8", order="C").tobytes(), 1)
    sha256 = hashlib.sha256(data).hexdigest()
    file = StoredFile(own_path(stem, sha256) + ".bin", len(data), sha256)
    return folder.write(file.path, data) if folder.fault_of(file) else file


def kept_files(plan: ExportPlan) -> list[StoredFile]:
    """For the manifest."""
    files = {file for piece in plan.load_each(_FILES, plan.all_tasks()) for file in piece}
    return sorted(files, key=lambda file: file.path)


def published_facts(
    published: Manifest | None, contents: Mapping[str, storage.Stat]
) -> dict[str, tuple[StoredFile, ...]]:
    """The files of the published export that are still there, by the key of their shard."""
    kept: dict[str, tuple[StoredFile, ...]] = defaultdict(tuple)
    with contextlib.suppress(DatasetError):  # The export repairs a damaged page of the manifest.
        for file in published.other_files if published else ():
            if file.path.startswith(f"{KEPT}/") and file.path in contents and contents[file.path].size == file.bytes:
                kept[file.path.removeprefix(f"{KEPT}/").partition("-")[0]] += (file,)
    return dict(kept)
