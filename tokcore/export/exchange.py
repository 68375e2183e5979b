"""How an export's tasks send rows to each other: through one file for each writer, and in bounded memory.

A writer deals its rows into buckets. Its file is a table of where each bucket's part ends and what it weighs, and then
the parts. A part is a run of frames, and a frame is its length and one Arrow batch.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.ragged import even_runs, offsets_of
from tokcore.core.stage import Scratch, decode_rows, encode_rows
from tokcore.export.plan import ExportPlan
from tokcore.run.splits import TRAIN

KEY = "_tokcore_key"  # A uint64, spread evenly over its range. Users do keep fields called _key.
RANK, _ASKER = "_tokcore_rank", "_asker"
_ANSWER_BYTES = 4 << 20

Placer = Callable[[pa.RecordBatch], np.ndarray]


def by_key(count: int, rows: pa.RecordBatch) -> np.ndarray:
    """Which of `count` equal ranges holds each row's key."""
    return ((rows[KEY].to_numpy() >> 32) * count >> 32).astype(np.int64)


@dataclass(frozen=True)
class Exchange:
    plan: ExportPlan
    files: Scratch[pa.RecordBatch]
    split: str | None = None  # None for one among the pieces of all splits.

    @cached_property
    def count(self) -> int:
        """Of buckets, and of writers."""
        return self.plan.pieces[self.split] if self.split else len(self.plan.all_tasks())

    def write(
        self, writer: int, batches: Iterable[pa.RecordBatch], place: Placer, weights: np.ndarray | None = None
    ) -> None:
        """`weights` has a number a bucket, and is read once `batches` has ended."""
        folder = self.plan.folder
        with self._spool() as spool, folder.draft() as draft:
            spill = _Spill(spool, self.coalesced(batches), place, self.count)
            table = np.zeros((self.count + 1, 2), "<i8")
            table[:, 0] = offsets_of(spill.sizes) + table.nbytes
            table[:-1, 1] = 0 if weights is None else weights
            draft.write(table.tobytes())
            for bucket in range(self.count):
                for frame in spill.frames(bucket):
                    draft.write(frame)
            draft.keep(self._path(writer))

    def weights(self) -> np.ndarray:
        return sum((table[:-1, 1] for table in self._tables(0, self.count)), np.zeros(self.count, np.int64))

    def read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """In the order of the writers, and of each writer's rows."""
        return self._read(self._parts(bucket))

    def written_by(self, writer: int) -> Iterator[pa.RecordBatch]:
        """One writer's rows for all the buckets, which need not wait for the other writers."""
        ends = np.frombuffer(storage.read_bytes(path := self._path(writer), 0, 16 * (self.count + 1)), "<i8")[::2]
        return self._read([(path, int(ends[0]), int(ends[-1]))])

    def key_ranges(self, bucket: int) -> Iterator[Iterator[pa.RecordBatch]]:
        """A bucket that was filled `by_key`, as ascending ranges of keys that each fit in memory."""
        parts = self._parts(bucket)
        count = sum(end - start for _, start, end in parts) // self.plan.limits.memory_bytes + 1
        if count == 1:
            yield self._read(parts)
            return
        with self._spool() as spool:
            finer = partial(by_key, self.count * count)
            spill = _Spill(spool, self.coalesced(self._read(parts)), lambda rows: finer(rows) - bucket * count, count)
            for number in range(count):
                yield (decode_rows(memoryview(frame)[8:]) for frame in spill.frames(number))

    def coalesced(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Joins small batches, since each costs a frame in every bucket."""
        waiting: list[pa.RecordBatch] = []
        size = 0
        for batch in filter(len, batches):
            waiting.append(batch)
            size += batch.get_total_buffer_size()
            if size >= self.plan.limits.memory_bytes // 2:
                joined, waiting, size = pa.concat_batches(waiting), [], 0
                yield joined
        if waiting:
            yield pa.concat_batches(waiting)

    def _path(self, writer: int) -> str:
        return self.plan.folder.at(self.plan.path(self.files.name_of(self.split or "all", writer)))

    def _tables(self, first: int, last: int) -> Iterator[np.ndarray]:
        def rows(writer: int) -> np.ndarray:
            data = storage.read_bytes(self._path(writer), 16 * first, 16 * (last + 1))
            return np.frombuffer(data, "<i8").reshape(-1, 2)

        return storage.for_each(self.plan.root, rows, range(self.count))

    def _parts(self, bucket: int) -> list[tuple[str, int, int]]:
        edges = (table[:, 0].tolist() for table in self._tables(bucket, bucket + 1))
        return [(self._path(writer), start, end) for writer, (start, end) in enumerate(edges) if start < end]

    def _read(self, parts: list[tuple[str, int, int]]) -> Iterator[pa.RecordBatch]:
        def prefetch(part: tuple[str, int, int]) -> bytes:
            path, start, end = part
            return storage.read_bytes(path, start, end if end - start <= self.plan.limits.prefetch_bytes else start + 8)

        for (path, start, end), head in zip(parts, storage.for_each(self.plan.root, prefetch, parts), strict=True):
            at_hand = memoryview(head)
            while start < end:
                size = int.from_bytes(at_hand[:8], "little")
                start, at_hand = start + 8, at_hand[8:]
                if not at_hand:  # One read gives this frame, and the length of the next.
                    at_hand = memoryview(storage.read_bytes(path, start, min(start + size + 8, end)))
                yield decode_rows(at_hand[:size])
                start, at_hand = start + size, at_hand[size:]

    def _spool(self) -> tempfile.SpooledTemporaryFile:
        return tempfile.SpooledTemporaryFile(self.plan.limits.memory_bytes, dir=self.plan.temporary_folder)


class _Spill:
    """One worker's rows, grouped by bucket in a file of its own."""

    def __init__(
        self, file: tempfile.SpooledTemporaryFile, batches: Iterable[pa.RecordBatch], place: Placer, count: int
    ) -> None:
        self._file = file
        self._runs: list[np.ndarray] = []  # Where each bucket's frame starts.
        self.sizes = np.zeros(count, np.int64)
        for rows in batches:
            places, sizes, start = place(rows), np.zeros(count, np.int64), file.tell()
            order, edges = np.argsort(places, kind="stable"), offsets_of(np.bincount(places, minlength=count))
            for bucket in np.flatnonzero(np.diff(edges)):
                frame = encode_rows(rows.take(order[edges[bucket] : edges[bucket + 1]]))
                with storage.explained("write", "a temporary file"):
                    sizes[bucket] = file.write(len(frame).to_bytes(8, "little")) + file.write(frame)
            self._runs.append(start + offsets_of(sizes))
            self.sizes += sizes

    def frames(self, bucket: int) -> Iterator[bytes]:
        for run in self._runs:
            if size := int(run[bucket + 1] - run[bucket]):
                self._file.seek(int(run[bucket]))
                yield self._file.read(size)


class Ranking:
    """Numbers the documents of all splits as one series, their ranks, and the pieces as another, their places.

    The lower rank wins. So in an append the earlier documents come first, and otherwise those that are held out.
    """

    def __init__(self, plan: ExportPlan) -> None:
        self.tasks = sorted(plan.all_tasks(), key=lambda task: (not plan.is_earlier(*task), task[0] == TRAIN))
        self.firsts = offsets_of(np.array([plan.sizes[split][number] for split, number in self.tasks]))
        self.first_new = int(self.firsts[len(self.tasks) - len(plan.tasks())])

    def place_of(self, split: str, number: int) -> int:
        return self.tasks.index((split, number))

    def first_of(self, split: str, number: int) -> int:
        return int(self.firsts[self.place_of(split, number)])

    def homes_of(self, rows: pa.RecordBatch) -> np.ndarray:
        """The place of the piece that has each row's document."""
        return self.places_of(rows[RANK].to_numpy())

    def places_of(self, ranks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.firsts, ranks, side="right") - 1

    def are_in(self, split: str, ranks: np.ndarray) -> np.ndarray:
        return np.array([own == split for own, _ in self.tasks])[self.places_of(ranks)]


class Inquiry:
    """Lets a piece ask for facts about the documents of other pieces.

    Every piece asks in one stage, answers in the next, and reads its answers in a third.
    """

    def __init__(self, plan: ExportPlan, answers: Scratch[pa.RecordBatch], split: str, number: int) -> None:
        self._ranking = Ranking(plan)
        self._place = self._ranking.place_of(split, number)
        self._questions = Exchange(plan, Scratch(f"{answers.name}-asked", pa.RecordBatch))
        self._answers = Exchange(plan, answers)

    def ask(self, ranks: np.ndarray) -> None:
        """`ranks` are distinct and ascending."""
        rows = pa.record_batch({RANK: ranks, _ASKER: np.full(len(ranks), self._place, np.int32)})
        self._questions.write(self._place, [rows], self._ranking.homes_of)

    def answer(self, facts: Callable[[np.ndarray], Iterable[pa.RecordBatch]], room: float = math.inf) -> None:
        """Given the rows of this piece that were asked for, `facts` gives a row for each, in order.

        The questions that are left after `room` bytes of answers get none.
        """
        asked = list(self._questions.read(self._place))
        batches = self._replies(pa.concat_batches(asked).sort_by(RANK), facts, room) if asked else ()
        self._answers.write(self._place, batches, lambda rows: rows[_ASKER].to_numpy())

    def _replies(
        self, questions: pa.RecordBatch, facts: Callable[[np.ndarray], Iterable[pa.RecordBatch]], room: float
    ) -> Iterator[pa.RecordBatch]:
        ranks, askers = np.unique(questions[RANK].to_numpy(), return_counts=True)
        done = replied = 0
        for found in facts(ranks - self._ranking.firsts[self._place]):
            rows = np.repeat(np.arange(len(found)), askers[done : done + len(found)])
            for start, stop in even_runs(np.full(len(rows), found.nbytes // len(found) + 1), _ANSWER_BYTES):
                reply, to = found.take(rows[start:stop]), questions[replied + start : replied + stop]
                if (room := room - reply.nbytes) < 0:
                    return
                yield reply.append_column(RANK, to[RANK]).append_column(_ASKER, to[_ASKER])
            done, replied = done + len(found), replied + len(rows)

    def answers(self) -> Iterator[pa.RecordBatch]:
        """In the order of their ranks, which are in the column `RANK`."""
        return self._answers.coalesced(self._answers.read(self._place))
