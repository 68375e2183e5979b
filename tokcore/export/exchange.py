"""How an export's tasks send rows to each other: through one file for each sender, and in bounded memory.

Every task has a bucket. A sender's file is a table of where its part for each bucket begins, and then the parts. A part
is a run of frames, and a frame is its length and one Arrow batch.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tokcore import storage
from tokcore.core.ragged import even_runs, offsets_of
from tokcore.core.stage import Scratch, Stage, decode_rows, encode_rows
from tokcore.export.plan import ExportPlan
from tokcore.export.task import Task

KEY = "_tokcore_key"  # A uint64, spread evenly over its range. Users do keep fields called _key.
RANK, _ASKER = "_tokcore_rank", "_asker"
_ANSWER_BYTES = 4 << 20

Batches = Iterable[pa.RecordBatch]
_Placer = Callable[[pa.RecordBatch], np.ndarray]  # Gives each row's bucket.
_Part = tuple[str, int, int]  # A file, and where the part starts and ends in it.


def by_key(count: int, rows: pa.RecordBatch) -> np.ndarray:
    """Which of `count` equal ranges holds each row's key."""
    return ((rows[KEY].to_numpy() >> 32) * count >> 32).astype(np.int64)


def joined(batches: Batches) -> pa.RecordBatch | None:
    found = list(batches)
    return pa.concat_batches(found) if found else None


class Exchange:
    """One task's end of an exchange. Every task sends once in one stage, and can receive in any later one."""

    def __init__(self, task: Task, files: Scratch[pa.RecordBatch], *, within_split: bool = False) -> None:
        self._task, self._plan, self._limits = task, task.plan, task.plan.limits
        self._name_of = partial(files.name_of, task.split if within_split else "all")
        self._own = task.number if within_split else task.place
        self.count = task.plan.pieces[task.split] if within_split else len(task.plan.ranking.tasks)

    def send(self, batches: Batches, place: _Placer) -> None:
        with self._spool() as spool, self._plan.folder.draft() as draft:
            spill = _Spill(spool, self._coalesced(batches), place, self.count)
            table = offsets_of(spill.sizes) + 8 * (self.count + 1)
            draft.write(table.astype("<i8").tobytes())
            for bucket in range(self.count):
                for frame in spill.frames(bucket):
                    draft.write(frame)
            draft.keep(self._path(self._own))

    def send_by_key(self, batches: Batches) -> None:
        """Rows with the same `KEY` meet in one bucket."""
        self.send(batches, partial(by_key, self.count))

    def send_by_rank(self, batches: Batches) -> None:
        """Each row goes to the piece that has the document with its `RANK`."""
        self.send(batches, lambda rows: self._plan.ranking.places_of(rows[RANK].to_numpy()))

    def send_to_new(self, batches: Batches) -> None:
        """The same for findings. An append judges only new documents, so it drops the rows about any others."""
        if first_new := self._plan.ranking.first_new:
            batches = (rows.filter(rows[RANK].to_numpy() >= first_new) for rows in batches)
        self.send_by_rank(batches)

    def sent(self) -> Iterator[pa.RecordBatch]:
        """This task's own rows, which can be read before the others have sent theirs."""
        return self._read([self._part(0, self.count, self._own)])

    def received(self) -> Iterator[pa.RecordBatch]:
        """In the order of the senders, and of each sender's rows."""
        return self._coalesced(self._read(self._parts()))

    def key_ranges(self) -> Iterator[Iterator[pa.RecordBatch]]:
        """What was sent by key, as ascending ranges of keys. Each fits in memory, unless very many rows share a key."""
        return map(self._coalesced, self._key_ranges())

    def whole_key_ranges(self) -> Iterator[pa.RecordBatch]:
        """The same with each range as one batch, and none empty."""
        return filter(None, map(joined, self._key_ranges()))

    def _key_ranges(self) -> Iterator[Iterator[pa.RecordBatch]]:
        parts = self._parts()
        count = sum(end - start for _, start, end in parts) // self._limits.memory_bytes + 1
        if count == 1:
            yield self._read(parts)
            return
        with self._spool() as spool:
            finer, before = partial(by_key, self.count * count), self._own * count
            spill = _Spill(spool, self._coalesced(self._read(parts)), lambda rows: finer(rows) - before, count)
            for number in range(count):
                yield (decode_rows(memoryview(frame)[8:]) for frame in spill.frames(number))
                self._task.tick(0)

    def _coalesced(self, batches: Batches) -> Iterator[pa.RecordBatch]:
        """Joins small batches, since each costs a frame in every bucket."""
        waiting: list[pa.RecordBatch] = []
        size = 0
        for batch in filter(len, batches):
            waiting.append(batch)
            size += batch.get_total_buffer_size()
            if size >= self._limits.memory_bytes // 2:
                rows, waiting, size = pa.concat_batches(waiting), [], 0
                yield rows
                self._task.tick(0)
        if waiting:
            yield pa.concat_batches(waiting)

    def _path(self, sender: int) -> str:
        return self._plan.location(self._name_of(sender))

    def _part(self, first: int, stop: int, sender: int) -> _Part:
        """What a sender has for the buckets from `first` to just before `stop`."""
        path = self._path(sender)
        table = np.frombuffer(storage.read_bytes(path, 8 * first, 8 * (stop + 1)), "<i8")
        return path, int(table[0]), int(table[-1])

    def _parts(self) -> list[_Part]:
        parts = storage.for_each(self._plan.root, partial(self._part, self._own, self._own + 1), range(self.count))
        return [(path, start, end) for path, start, end in parts if start < end]

    def _read(self, parts: list[_Part]) -> Iterator[pa.RecordBatch]:
        def prefetch(part: _Part) -> bytes:
            path, start, end = part
            return storage.read_bytes(path, start, end if end - start <= self._limits.prefetch_bytes else start + 8)

        for (path, start, end), head in zip(parts, storage.for_each(self._plan.root, prefetch, parts), strict=True):
            at_hand = memoryview(head)
            while start < end:
                size = int.from_bytes(at_hand[:8], "little")
                start, at_hand = start + 8, at_hand[8:]
                if not at_hand:  # One read gives this frame, and the length of the next.
                    at_hand = memoryview(storage.read_bytes(path, start, min(start + size + 8, end)))
                yield decode_rows(at_hand[:size])
                start, at_hand = start + size, at_hand[size:]

    def _spool(self) -> tempfile.SpooledTemporaryFile:
        return tempfile.SpooledTemporaryFile(self._limits.memory_bytes, dir=self._plan.temporary_folder)


class _Spill:
    """One worker's rows, grouped by bucket in a file of its own."""

    def __init__(self, file: tempfile.SpooledTemporaryFile, batches: Batches, place: _Placer, count: int) -> None:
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


class Inquiry:
    """Lets a piece ask about the documents of other pieces.

    Every piece asks in one stage, answers in the next, and reads its answers in a third.
    """

    def __init__(self, task: Task, answers: Scratch[pa.RecordBatch]) -> None:
        self._task, self._answers = task, Exchange(task, answers)
        self._questions = Exchange(task, Scratch(f"{answers.name}-asked", pa.RecordBatch))

    def ask(self, ranks: np.ndarray) -> None:
        """`ranks` are distinct and ascending."""
        askers = np.full(len(ranks), self._task.place, np.int32)
        self._questions.send_by_rank([pa.record_batch({RANK: ranks, _ASKER: askers})])

    def answer(self, look_up: Callable[[np.ndarray], Batches], room: float = math.inf) -> None:
        """Given the rows of this piece that were asked for, `look_up` gives an answer for each, in order.

        The questions that are left after `room` bytes of answers get none.
        """
        self._answers.send(self._replies(look_up, room), lambda rows: rows[_ASKER].to_numpy())

    def _replies(self, look_up: Callable[[np.ndarray], Batches], room: float) -> Iterator[pa.RecordBatch]:
        if not (questions := joined(self._questions.received())):
            return
        questions = questions.sort_by(RANK)
        ranks, askers = np.unique(questions[RANK].to_numpy(), return_counts=True)
        for found in look_up(ranks - self._task.first_rank):
            rows, askers = np.repeat(np.arange(len(found)), askers[: len(found)]), askers[len(found) :]
            for start, stop in even_runs(np.full(len(rows), found.nbytes // len(found) + 1), _ANSWER_BYTES):
                reply, to = found.take(rows[start:stop]), questions[start:stop]
                if (room := room - reply.nbytes) < 0:
                    return
                yield reply.append_column(RANK, to[RANK]).append_column(_ASKER, to[_ASKER])
            questions = questions[len(rows) :]

    def answers(self) -> Iterator[pa.RecordBatch]:
        """In the order of their ranks, which are in the column `RANK`."""
        return self._answers.received()


# In an append, an earlier document matters only if a new one has the same key, such as its digest. So the new documents
# go into an exchange first, and a table of bits, the sieve, then keeps nearly all earlier ones out of it.

_BITS_A_KEY = 64
_MOST_KEYS = 1 << 24  # One worker reads them all. With more, every earlier document is let through.
_SIEVES = Scratch("sieve", np.ndarray)


def then_for_earlier(stage: Stage) -> list[Stage]:
    """A stage for the new pieces, whose finish calls `make_sieve`, and the same work for the earlier ones."""
    return [stage, Stage(f"{stage.name}Earlier", stage.do, tasks=ExportPlan.earlier_tasks)]


def make_sieve(plan: ExportPlan, files: Scratch[pa.RecordBatch], keys_a_document: int) -> None:
    if not plan.appending:
        return
    tasks = [Task(plan, *key) for key in plan.tasks()]
    keys = keys_a_document * sum(task.size for task in tasks)
    bits = np.full(1, 0xFF, np.uint8)
    if keys <= _MOST_KEYS:
        bits = np.zeros(1 << (keys * _BITS_A_KEY // 8).bit_length(), np.uint8)
        for task in tasks:
            for rows in Exchange(task, files).sent():
                np.bitwise_or.at(bits, *_bit_of(bits, rows[KEY].to_numpy()))
    _SIEVES.save(plan, bits, files.name)


class Sieve:
    def __init__(self, task: Task, files: Scratch[pa.RecordBatch]) -> None:
        self._bits = _SIEVES.load(task.plan, files.name) if task.is_earlier else None

    def passes(self, keys: np.ndarray) -> np.ndarray:
        """False only for a key of an earlier document that no new one has."""
        if self._bits is None:
            return np.ones(keys.shape, bool)
        places, bits = _bit_of(self._bits, keys)
        return self._bits[places] & bits > 0


def _bit_of(bits: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The byte of each key, and its bit there."""
    return (keys >> 3).view(np.int64) & len(bits) - 1, 1 << (keys.astype(np.uint8) & 7)
