"""Settings for a process that runs tokcore: its start-up, its memory and its logs."""

import builtins
import contextlib
import ctypes
import gc
import logging
import os
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from tokcore.steps.user_code import checkpoint, is_library

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_is_ours = False


def is_ours() -> bool:
    """False inside a user's program or notebook, where nothing that holds for the whole process may be changed."""
    return _is_ours


def take_over() -> None:
    """Call before NumPy is imported. A process that merely imports tokcore is left as it is."""
    global _is_ours  # noqa: PLW0603
    _is_ours = True
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and nothing here multiplies matrices.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # One allocator reuses what the other would hoard.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.set_threshold(200_000)  # Imports make many objects and free none.
    if sys.platform == "linux":
        # Or glibc returns every block's buffers to the kernel, which must then zero them for the next block.
        with contextlib.suppress(AttributeError, OSError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 16 << 20)
            mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def settle() -> None:
    """Call when loading is done. It does nothing in a process that is not tokcore's own."""
    if not _is_ours:
        return
    gc.freeze()  # Beam's objects and a large vocabulary stay for good, and no collection need walk through them.
    if sys.platform == "linux":
        # The workers' threads have heaps of their own, and would never reuse what loading has freed in this one.
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def not_importing(*names: str) -> Iterator[None]:
    """For a while, these modules seem not to be installed. It does nothing in a process that is not tokcore's own."""
    if not _is_ours:
        yield
        return
    finder = _Absent(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.names = ()  # It stays in the list, which another thread's import may be walking.


class _Absent:
    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in self.names:
            raise ModuleNotFoundError(f"This job does not load {name}", name=name)


@contextlib.contextmanager
def deferring(libraries: Mapping[str, Collection[str]]) -> Iterator[None]:
    """For a while, a module that imports one of its `libraries` gets a stand-in, and the real one once it calls that.

    Every other module gets the real one at once. It does nothing in a process that is not tokcore's own.
    """
    usual = builtins.__import__

    def deferred(name: str, globals: Any = None, *others: Any, **named: Any) -> Any:
        is_deferred = globals and name in libraries.get(globals.get("__name__"), ())
        return _Deferred(name) if is_deferred else usual(name, globals, *others, **named)

    builtins.__import__ = deferred if _is_ours else usual
    try:
        yield
    finally:
        builtins.__import__ = usual


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.endswith("Exception"):  # An `except` needs a class.
            return Exception
        return partial(self._call, name)

    def _call(self, name: str, /, *given: Any, **named: Any) -> Any:
        return getattr(import_module(self._module), name)(*given, **named)


# Shows what a user's step logs, and keeps Beam from printing its own log or configuring the caller's.


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(f"{record.levelname}: {self.format(record)}", file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_only_steps() -> None:
    """For a process that is tokcore's own: a step's log from INFO up, and its warnings, but no library's chatter."""
    handler = _ToStderr()
    handler.addFilter(_is_from_a_step)
    logging.basicConfig(level=logging.INFO, handlers=[handler], format="%(message)s")
    logging.captureWarnings(True)


def _is_from_a_step(record: logging.LogRecord) -> bool:
    return checkpoint.get() is not None or not is_library(record.pathname)


_stand_in = _ToStderr(logging.WARNING)
_stand_in.addFilter(lambda record: f"{os.sep}apache_beam{os.sep}" not in record.pathname)
_jobs_running = 0
_counting = threading.Lock()


@contextlib.contextmanager
def left_unconfigured() -> Iterator[None]:
    """Beam calls `logging.basicConfig`, which does nothing while there is a handler. So there is one, for the while."""
    global _jobs_running  # noqa: PLW0603
    with _counting:
        _jobs_running += 1
        if not logging.root.handlers:
            logging.root.addHandler(_stand_in)
    try:
        yield
    finally:
        with _counting:
            _jobs_running -= 1
            if not _jobs_running:
                logging.root.removeHandler(_stand_in)
