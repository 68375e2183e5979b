"""Facts about documents that follow from their source shard alone, such as digests, kept for the next export.

They are files of the export like any other: the manifest lists each with its hash, and a commit retires those that the
new manifest leaves out. An export keeps exactly the facts that it used, so its files do not show which were reused.
A file that is missing or damaged is made again from the source.
"""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import zstandard

from tokcore import storage
from tokcore.core.errors import DatasetError
from tokcore.core.options import json_digest
from tokcore.core.stage import Scratch, Tick
from tokcore.dataset.manifest import Manifest
from tokcore.export.documents import NUMBER, check_shard
from tokcore.export.plan import KEPT, ExportPlan, Piece, ShardSlice, key_of
from tokcore.shards.folder import Folder, StoredFile, own_path

BLOCK_RECORDS = 1 << 16  # Of a shard, in one file.


class Fact(NamedTuple):
    """Facts are rows of uint64, in the order of their documents. The first column numbers the document."""

    name: str
    width: int  # Without that column.
    # Given a piece and some of its rows: one row or more for each of those documents, as `numbered` makes them.
    compute: Callable[[Piece, np.ndarray], Iterable[np.ndarray]]
    depends_on: Any = None  # Whatever shapes it, beside the shard, the export's shape and tokcore's code.
    is_of_shard_alone: bool = False  # Whether even those last two do not.


class _Part(msgspec.Struct):
    """The facts of one block's records, as far as one piece has them."""

    stem: str  # Of the block's file.
    begins: bool
    ends: bool
    width: int
    where: StoredFile | tuple[int, int]  # A kept file that has just these facts, or bytes of the piece's scratch file.


_PARTS = Scratch("facts", list[_Part])
_DATA = Scratch("facts-data", bytes)
_FILES = Scratch("kept", list[StoredFile])


def numbered(documents: pa.RecordBatch, *columns: np.ndarray) -> np.ndarray:
    return np.column_stack([each.astype(np.uint64, copy=False) for each in (documents[NUMBER].to_numpy(), *columns)])


def facts_of(
    plan: ExportPlan, fact: Fact, split: str, number: int, rows: np.ndarray, tick: Tick
) -> Iterator[np.ndarray]:
    """The facts of these rows of a piece, with the row in the first column. Read to the end, or none are kept."""
    return facts_of_spans(plan, fact, split, number, plan.piece(split, number).spans, rows, tick)


def facts_of_spans(
    plan: ExportPlan, fact: Fact, split: str, number: int, spans: list[ShardSlice], rows: np.ndarray, tick: Tick
) -> Iterator[np.ndarray]:
    """The same for a task that takes other spans than its piece's. `rows` count through them."""
    parts, before, is_new = [], 0, not plan.is_earlier(split, number)
    with plan.folder.draft() as draft:
        for span in spans:
            is_checked = not span.is_known
            for block, start, stop in blocks_of(span.start, span.stop):
                stem, shift = _stem(plan, fact, span, block), before - span.start
                places = rows[slice(*np.searchsorted(rows, [start + shift, stop + shift]))] - shift
                facts, file = _recalled(plan.folder, span.kept, stem, fact.width, places)
                if len(missing := places[~np.isin(places, facts[:, 0])]):
                    if not is_checked:  # An append does not check the shards that it has no need to read.
                        check_shard(span)
                        is_checked = True
                    made = fact.compute(Piece(span.start, [span]), missing - span.start)
                    facts, file = _in_order([facts, *made]), None
                begins, ends = start == block, stop in (block + BLOCK_RECORDS, span.shard.records)
                where: StoredFile | tuple[int, int] | None = file if begins and ends else None
                where = where or (draft.size, draft.size + draft.write(facts.tobytes()))
                parts.append(_Part(stem, begins, ends, fact.width, where))
                if len(facts):
                    facts[:, 0] = facts[:, 0].view(np.int64) + shift
                    yield facts
                tick(is_new * span.shard.tokens * (stop - start) // span.shard.records)
            before += span.stop - span.start
        if draft.size:
            draft.keep(plan.folder.at(plan.path(_DATA.name_of(fact.name, split, number))))
    _PARTS.save(plan, parts, fact.name, split, number)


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
    """What is kept of these places, and the file if one has just that."""
    found, whole = np.zeros((0, 1 + width), np.uint64), None
    for file in kept:  # An append can leave two for a block: one of its earlier documents and one of its new ones.
        if file.path.startswith(stem) and (facts := read_kept(folder, file, width)) is not None:
            owners = facts[:, 0].view(np.int64)
            is_wanted = np.isin(owners, places) & ~np.isin(owners, found[:, 0])
            if is_wanted.all() and not len(found):
                found, whole = facts, file
            elif is_wanted.any():
                found, whole = _in_order([found, facts[is_wanted]]), None
    return found, whole


def _in_order(parts: list[np.ndarray]) -> np.ndarray:
    facts = np.concatenate(parts)
    return facts[np.argsort(facts[:, 0], kind="stable")] if len(parts[0]) else facts


def read_kept(folder: Folder, file: StoredFile, width: int) -> np.ndarray | None:
    """None unless the file is what the manifest says. It holds one column after the other, which compresses well."""
    with contextlib.suppress(FileNotFoundError):
        data = storage.read_bytes(folder.at(file.path))
        if hashlib.sha256(data).hexdigest() == file.sha256:
            return np.frombuffer(zstandard.decompress(data), "<u8").reshape(1 + width, -1).T.copy()
    return None


def _read_part(plan: ExportPlan, name: str, split: str, number: int, part: _Part) -> np.ndarray:
    if isinstance(part.where, StoredFile):
        if (facts := read_kept(plan.folder, part.where, part.width)) is None:
            raise FileNotFoundError(plan.folder.at(part.where.path))
        return facts
    start, end = part.where
    path = plan.folder.at(plan.path(_DATA.name_of(name, split, number)))
    return np.frombuffer(storage.read_bytes(path, start, end) if start < end else b"", np.uint64).reshape(
        -1, 1 + part.width
    )


def facts_again(plan: ExportPlan, name: str, split: str, number: int) -> Iterator[np.ndarray]:
    """What a task got in an earlier stage, but with each document's place in its shard in the first column."""
    return (_read_part(plan, name, split, number, part) for part in _PARTS.load(plan, name, split, number))


def keep_facts(plan: ExportPlan, names: Iterable[str], split: str, number: int, tick: Tick) -> None:
    """A block's file is written by the piece that has its first record."""
    files = []
    for name in names:
        try:
            parts = _PARTS.load(plan, name, split, number)
        except FileNotFoundError:  # These sources gave its selector no use for it.
            continue
        for part in parts:
            if isinstance(part.where, StoredFile):
                files.append(part.where)
            elif part.begins:
                found, last, later = [_read_part(plan, name, split, number, part)], part, number
                while not last.ends:
                    later += 1
                    last = _PARTS.load(plan, name, split, later)[0]
                    found.append(_read_part(plan, name, split, later, last))
                if len(facts := np.concatenate(found)):
                    files.append(_stored(plan.folder, part.stem, facts))
            tick(0)
    _FILES.save(plan, files, split, number)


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
