"""What the threads of one process share: objects that are slow to make, and the cores."""

import contextlib
import os
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

_ITEMS_AHEAD = 4  # So that neither thread waits for the other's slow item.

_alive: weakref.WeakValueDictionary[str, "PerProcess[Any]"] = weakref.WeakValueDictionary()
_finding = threading.Lock()
_limit: "EngineThreads | None" = None
_starting = threading.Lock()


class PerProcess(Generic[Value]):
    """Shares one object among the threads of a process, although Beam pickles whatever it hands to them.

    It calls `make` once in each process, on first use. Unpickling gives that process's one instance, while it lives.
    """

    def __init__(self, make: Callable[[], Value] | None, token: str | None = None) -> None:
        self._make, self._token = make, token or uuid.uuid4().hex
        self._made: list[Value] = []
        self._making = threading.Lock()
        _alive[self._token] = self

    @classmethod
    def holding(cls, value: Value) -> "PerProcess[Value]":
        """For a value that exists only in this process."""
        shared = cls(None)
        shared._made.append(value)
        return shared

    def get(self) -> Value:
        if not self._made:
            with self._making:
                if not self._made:
                    assert self._make, "This value stayed behind in another process."
                    self._made.append(self._make())
        return self._made[0]

    def forget(self) -> None:
        """The next `get` makes a new one."""
        self._made.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._make, self._token)


def _find(make: Callable[[], Value] | None, token: str) -> PerProcess[Value]:
    with _finding:
        return _alive.get(token) or PerProcess(make, token)


def read_ahead(items: Generator[Value, None, None]) -> Iterator[Value]:
    """The same items, but a second thread makes the next few while the caller works on one. No item may be None."""
    context: Any = copy_context()
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(context.run, next, items, None) for _ in range(_ITEMS_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(context.run, next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        context.run(items.close)


def usable_cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return min(cores, -(-quota // period))


class EngineThreads(NamedTuple):
    """A limit for the tokenizers' libraries, which would each start a thread for every core on top of the workers."""

    a_call: int  # Threads for one worker's batch, the worker's own included.
    in_all: int  # Threads for this process. 0 means one for each core.


def engine_threads() -> int:
    """How many threads one call to an engine may use."""
    return _limit.a_call if _limit else os.cpu_count() or 1


@contextlib.contextmanager
def starting_engines(limit: EngineThreads) -> Iterator[None]:
    """An engine whose first batch is encoded inside this keeps to `limit` for as long as the process lives.

    So it is only for a process that does nothing but tokcore's work. fastokens and tokenizers 0.2x take their limit
    from the environment alone, and read it once. It is put back afterwards, so that no step's libraries inherit it.
    """
    global _limit
    import tokenizers

    wanted = {"FASTOKENS_BPE_THREADS": str(limit.a_call), "RAYON_NUM_THREADS": str(limit.in_all)}
    with _starting:
        _limit, added = limit, [name for name in wanted if name not in os.environ]
        if hasattr(tokenizers, "set_max_threads"):
            tokenizers.set_max_threads(limit.a_call)
        os.environ.update({name: wanted[name] for name in added})
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
