"""How work is described, for every command and runner: stages, and the scratch files that they leave for each other.

`tokcore_beam.graph` turns stages into a Beam pipeline. `Stage.perform` is the same work as a plain loop.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

Value = TypeVar("Value")
Tick = Callable[[int], None]  # A task calls it with the amount that it has done. It raises if the work should stop.


def _do_nothing(*_: object) -> None:
    pass


class Stage(NamedTuple):
    """Tasks that any workers can do in any order, and a finish that one worker does when they are all done.

    `tasks()` gives a tuple of arguments for each task. `do(*task, tick)` does one, and may yield small results.
    `finish(results)` gets those of all tasks, in no order. Anything large goes into a `Scratch` file.

    A cluster may repeat any of these calls at any time, so each must write the same files every time. The functions are
    pickled, and are called from several threads. They may all take a plan as a first argument, which `given` supplies.
    """

    name: str
    do: Callable[..., Iterable[Any] | None]
    finish: Callable[..., None] | None = None
    tasks: Callable[..., Iterable[tuple[Any, ...]]] = methodcaller("tasks")  # By default, those that the plan lists.
    reads_tokens: bool = False  # Whether it ticks once for each token, and so counts in an export's progress.
    # Beam transforms between the tasks and the finish: `through(results, supervision)` gives the new results.
    # On the local runner, only a job's last stage may have them.
    through: Callable[[Any, Any], Any] | None = None
    frees: "tuple[Scratch[Any], ...]" = ()  # In an export: the large files that no later stage reads.

    @classmethod
    def without_tasks(cls, name: str, finish: Callable[..., None] | None = None) -> "Stage":
        return cls(name, _do_nothing, finish, tuple)

    def given(self, plan: object) -> "Stage":
        """Passes `plan` to each function as its first argument."""
        finish = partial(self.finish, plan) if self.finish else None
        return self._replace(do=partial(self.do, plan), finish=finish, tasks=partial(self.tasks, plan))

    def perform(self, tick: Tick = _do_nothing) -> None:
        """Does the whole stage in this thread."""
        assert not self.through, f"The stage {self.name} needs a pipeline."
        results = [result for task in self.tasks() for result in self.do(*task, tick) or ()]
        if self.finish:
            self.finish(results)

    def followed_by(self, later: Sequence["Stage"]) -> "Stage":
        """The worker that finishes this stage goes on to perform the `later` ones by itself."""
        return self._replace(finish=partial(_finish_and_perform, self.finish or _do_nothing, later))


def in_one_task(name: str, stages: Sequence[Stage]) -> Stage:
    """One stage that does the work of several, for work so small that sharing it would cost more than doing it."""
    return Stage(name, partial(_perform, stages), tasks=partial(list, [()]))


def _perform(stages: Sequence[Stage], tick: Tick = _do_nothing) -> None:
    for stage in stages:
        tick(0)
        stage.perform(tick)


def _finish_and_perform(finish: Callable[..., None], later: Sequence[Stage], results: Iterable[Any]) -> None:
    finish(results)
    _perform(later)


class Workspace(Protocol):
    """Where one job keeps its scratch files. Every worker can reach it."""

    def write_scratch(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all."""

    def read_scratch(self, name: str) -> bytes:
        """Raises FileNotFoundError if nobody has written it."""


class Scratch(Generic[Value]):
    """A kind of file that one stage writes and later ones read. A key, such as a task, tells those of one kind apart.

    It can hold whatever msgspec can, and also NumPy arrays and Arrow batches.

    >>> SUSPECTS = Scratch("suspects", np.ndarray)
    >>> SUSPECTS.save(plan, is_suspect, "train", 7)
    >>> SUSPECTS.load(plan, "train", 7)
    array([False, True])
    """

    def __init__(self, name: str, kind: type[Value]) -> None:
        self.name, self.kind = name, kind

    def name_of(self, *key: str | int) -> str:
        return "-".join([self.name, *map(str, key)])

    def save(self, workspace: Workspace, value: Value, *key: str | int) -> None:
        workspace.write_scratch(self.name_of(*key), msgspec.msgpack.encode(value, enc_hook=_encode_array))

    def load(self, workspace: Workspace, *key: str | int) -> Value:
        data = workspace.read_scratch(self.name_of(*key))
        return msgspec.msgpack.decode(data, type=self.kind, dec_hook=_decode_array)


def encode_rows(rows: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_batch(rows)
    return sink.getvalue()


def decode_rows(data: bytes | memoryview) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()


def _encode_array(value: Any) -> Any:
    if isinstance(value, pa.RecordBatch):
        return memoryview(encode_rows(value))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    raise TypeError(f"A scratch file cannot hold a {type(value).__name__}.")


def _decode_array(kind: type, encoded: Any) -> Any:
    if kind is pa.RecordBatch:
        return decode_rows(encoded)
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape)
