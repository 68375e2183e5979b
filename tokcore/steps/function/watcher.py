"""Notes what a user's code reads besides its arguments, so that a rerun can tell whether its work still stands.

The kinds of `Read`:
    file      a file that Python opened for the step, or tried to
    glob      the names that a pattern or a folder gave it
    variable  an environment variable that its own code asked for
    named     a file that its strings name. Python does not report what a native library opens
    wrote     a file that it wrote, such as a log, which then does not count as named
    unknown   something that cannot be compared, such as a server's answer
"""

import contextlib
import glob
import hashlib
import os
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from functools import cache
from importlib.util import source_from_cache
from types import FrameType
from typing import Any

from tokcore.core import jit
from tokcore.core.counts import Read
from tokcore.steps.user_code import is_library

COMPARED = ("file", "glob", "variable")  # The kinds that have a state.
MOST_READS = 500  # Each receipt lists them all.
_MOST_WRITTEN = 20
_LARGEST_HASHED = 256 << 20  # A larger file is known by its size and time.
_BESIDE = f"<step>{os.sep}"  # Stands for the step's folder, so that a fresh checkout elsewhere changes nothing.
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/run/")
_COMPILED = (".nbi", ".nbc", jit.SUFFIX)  # numba's cache, and tokcore's.
_GLOBS = ("glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob")
_EVENTS = frozenset(
    {"open", "sqlite3.connect", "os.listdir", "os.scandir", *_GLOBS, "tempfile.mkstemp", "tempfile.mkdtemp"}
    | {"socket.connect", "subprocess.Popen", "os.system"}
)

_active: ContextVar["Watcher | None"] = ContextVar("watcher", default=None)
_installing = threading.Lock()


def short_name(path: str, folder: str) -> str:
    inside = os.path.join(folder, "")
    return _BESIDE + path.removeprefix(inside) if path.startswith(inside) else path


def shown_name(read: Read) -> str:
    return read.name.removeprefix(_BESIDE)


def as_written(step: str, name: str) -> Read:
    """By a hash, since the step may name its output after a record."""
    return Read(step, "wrote", hashlib.sha256(os.fsencode(name)).hexdigest()[:16])


def state_of(kind: str, name: str, folder: str) -> str:
    if kind == "variable":
        value = os.environ.get(name)
        if value is None:
            return ""
        # A slow hash, since the value may be a password.
        return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), 20_000).hex()
    root = folder if name.startswith(_BESIDE) else ""
    if kind == "glob":
        found = glob.glob(name.removeprefix(_BESIDE), root_dir=root or None, recursive=True)
        return hashlib.sha256(os.fsencode("\0".join(sorted(found)))).hexdigest()
    path = os.path.join(root, name.removeprefix(_BESIDE))
    if os.path.isfile(path):  # Reading a pipe would take the step's data.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found_as = os.fstat(file.fileno())
            if found_as.st_size > _LARGEST_HASHED:
                return f"{found_as.st_size}-{found_as.st_mtime_ns}"
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


class Watcher:
    """One for a step in each process. It forgets nothing, since the step may keep what it read for later units."""

    def __init__(self, step: str, folder: str, modules: Collection[str]) -> None:
        self._step, self._folder, self._modules = step, folder, modules
        self._reads: dict[tuple[str, str], Read] = {}
        self._written = 0
        self._variables: set[str] = set()
        self._temporary: deque[str] = deque(maxlen=256)
        self._noting = threading.RLock()
        self.passed: set[str] = set()  # The files that it is given, which the definition covers.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _installing:
            _install()
        outside = _active.set(self)
        try:
            yield
        finally:
            _active.reset(outside)

    def reads(self) -> tuple[Read, ...]:
        with self._noting:
            # As they are by now, since the step may have given one a default, which it will have done in a rerun too.
            for name in tuple(self._variables):
                self._note("variable", name)
                if os.path.isfile(path := os.environ.get(name, "")):
                    self._note_file(path, is_written=False)
            return tuple(self._reads.values())

    def asked_for(self, variable: str, frame: FrameType | None) -> None:
        if variable not in self._variables and self._is_direct(frame, ("os", "collections.abc", "_collections_abc")):
            self._variables.add(variable)

    def heard(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event in ("subprocess.Popen", "os.system"):
            if self._is_direct(frame, ("os", "subprocess")):
                self._note("unknown", "runs another program")
        elif event == "socket.connect":
            if not self._is_in_import(frame):
                self._note("unknown", "uses the network")
        elif isinstance(given := arguments[0] or ".", str | bytes | os.PathLike):
            self._heard_of(os.fsdecode(given), event, arguments, frame)

    def _heard_of(self, path: str, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event.startswith("tempfile."):
            self._temporary.append(path)
        elif event == "open":
            if path.endswith(".pyc"):
                with contextlib.suppress(ValueError):
                    path = source_from_cache(path)
            if path.endswith(".py") or not self._is_in_import(frame):
                self._note_file(path, is_written=bool(arguments[2] & (os.O_WRONLY | os.O_TRUNC)))
        elif event == "sqlite3.connect":
            self._note_file(path.removeprefix("file:").partition("?")[0], is_written=False)
        elif self._is_direct(frame, ("os", "pathlib", "glob")) and self._is_outside(path):
            if event == "glob.glob":
                self._note("glob", short_name(path, self._folder))
            elif event in _GLOBS or not _is_in_glob(frame):
                pattern = f"**/{arguments[1]}" if event.endswith("rglob") else arguments[1] if event in _GLOBS else "*"
                folder = short_name(os.path.join(path, ""), self._folder)
                self._note("glob", glob.escape(folder) + str(pattern))

    def _note_file(self, path: str, is_written: bool) -> None:
        if is_written:
            note = as_written(self._step, short_name(os.path.abspath(path), self._folder))
            if self._written < _MOST_WRITTEN and (note.kind, note.name) not in self._reads and self._is_outside(path):
                self._written += 1
                self._note(note.kind, note.name)
        elif ("file", name := short_name(path, self._folder)) not in self._reads and self._is_outside(path):
            self._note("file", name)

    def _is_outside(self, path: str) -> bool:
        """Whether it is neither code, which is hashed or pinned, nor the system's, nor the step's own scratch."""
        if path in self.passed or path in self._modules or path.endswith(_COMPILED):
            return False
        if path.startswith((*_SYSTEM, *self._temporary)):
            return False
        return not is_library.__wrapped__(path) or (is_library(self._folder) and path.startswith(self._folder))

    def _note(self, kind: Any, name: str) -> None:
        name = name.encode(errors="backslashreplace").decode()
        with self._noting:
            if len(self._reads) >= MOST_READS and (kind, name) not in self._reads:
                kind, name = "unknown", f"reads over {MOST_READS} files"
            if (kind, name) not in self._reads:
                state = state_of(kind, name, self._folder) if kind in COMPARED else ""
                self._reads[kind, name] = Read(self._step, kind, name, state)

    def _is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename in self._modules or not is_library(frame.f_code.co_filename)

    def _is_direct(self, frame: FrameType | None, through: Collection[str]) -> bool:
        """Whether the step's own code made the call. Libraries look around in ways that change no result."""
        callers = (each for each in _stack(frame) if _module_of(each) not in through)
        return (caller := next(callers, None)) is not None and self._is_own(caller)

    def _is_in_import(self, frame: FrameType | None) -> bool:
        """Whether a library is being imported."""
        for each in _stack(frame):
            if self._is_own(each):
                return False
            if each.f_code.co_filename.startswith("<frozen importlib"):
                return True
        return False


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__", "")
    return "pathlib" if name.startswith("pathlib.") else name


def _is_in_glob(frame: FrameType | None) -> bool:
    """A pattern's own matches are noted, and not all else that lies in the folders that it lists."""
    return any(
        _module_of(each) == "glob" or (_module_of(each) == "pathlib" and "glob" in each.f_code.co_name)
        for each in _stack(frame)
    )


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (watcher := _active.get()):
        outside = _active.set(None)  # Hashing a file opens it too.
        try:
            watcher.heard(event, arguments, sys._getframe().f_back)
        finally:
            _active.reset(outside)


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    """Reading a variable raises no audit event."""

    def __getitem__(self, key: str) -> str:
        if watcher := _active.get():
            watcher.asked_for(key, sys._getframe().f_back)
        return super().__getitem__(key)


@cache
def _install() -> None:
    """For the life of the process, since an audit hook cannot be removed. Outside a step both do nothing."""
    sys.addaudithook(_hear)
    if type(os.environ) in _WatchedEnvironment.__bases__:
        os.environ.__class__ = _WatchedEnvironment
