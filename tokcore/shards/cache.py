"""What readers keep: blocks of remote files on disk, and opened or decoded things in memory."""

import contextlib
import hashlib
import os
import struct
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from tokcore import storage
from tokcore.core.errors import UsageError, cause_of

FILE_NAME = "tokcore-blocks-1.cache"
BLOCK = 64 << 10
LEAST_BYTES = 1_000_000
_HEADER = b"Blocks that tokcore.open_dataset has fetched. This file can be deleted at any time.\n"
_SEAL, _ENTRY = struct.Struct("<32sI"), struct.Struct("<QQ")
_WAYS = 256
_SLOT, _TABLE = _SEAL.size + BLOCK, _WAYS * _ENTRY.size
_SET = _TABLE + _WAYS * _SLOT


class BlockCache:
    """A local cache of blocks of remote files, which any number of processes can share.

    It is one file of equal slots, so it cannot outgrow its limit, and nothing is ever deleted. A slot holds a hash of
    its block's name and bytes. One that a crash or another process left half written fails that hash, and counts as a
    miss. That is why no process needs a lock.

    After the header come sets of up to 256 slots. A block's name picks its set, and a set begins with a table that has
    each slot's tag and the time at which it was filled.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._path = os.path.join(folder, FILE_NAME)
        sets, rest = divmod(limit - len(_HEADER), _SET)
        self._slots = sets * _WAYS + max(0, rest - _TABLE) // _SLOT
        self._has_warned = False
        with storage.explained("write", self._path), self._open() as file:
            if os.fstat(file.fileno()).st_size > limit:
                file.truncate(limit)

    def _open(self) -> BinaryIO:
        """For each read anew, so that no descriptor is held, and the file may be deleted meanwhile."""
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        with contextlib.ExitStack() as unless_ours:
            file = unless_ours.enter_context(open(os.open(self._path, flags, 0o666), "r+b", buffering=0))
            found = file.read(len(_HEADER))
            if not _HEADER.startswith(found):
                raise UsageError(f"{self._path} is not tokcore's cache. Move it away, or give another `cache` folder.")
            if found != _HEADER:
                _write(file, 0, _HEADER)
            unless_ours.pop_all()
            return file

    def read(self, name: str, size: int, begin: int, end: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Bytes `begin` to `end` of a file of `size` bytes. `name` must never stand for any other content."""
        keys = {at: hashlib.sha256(f"{at} {name}".encode()).digest() for at in range(begin - begin % BLOCK, end, BLOCK)}
        blocks: dict[int, bytes] = {}
        with contextlib.suppress(OSError), self._open() as file:
            blocks = {at: block for at, key in keys.items() if (block := self._get(file, key))}
        fetched: dict[int, bytes] = {}
        for missing, run in groupby(keys, lambda at: at not in blocks):
            if missing:
                starts = list(run)
                data = fetch(starts[0], min(starts[-1] + BLOCK, size))
                fetched |= {at: data[at - starts[0] : at - starts[0] + BLOCK] for at in starts}
        if fetched:
            self._store({keys[at]: block for at, block in fetched.items()})
        blocks |= fetched
        return b"".join(blocks[at][max(0, begin - at) : end - at] for at in keys)

    def _store(self, blocks: dict[bytes, bytes]) -> None:
        try:
            with self._open() as file:
                for key, block in blocks.items():
                    self._put(file, key, block)
        except OSError as error:  # A full disk is no reason to stop training.
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"Cannot write {self._path}: {cause_of(error)}. Reading on without it.", stacklevel=1)

    def _set_of(self, file: BinaryIO, key: bytes) -> tuple[int, int, np.ndarray]:
        """Where the block's set begins, the block's tag, and the set's table."""
        tag, choice = _ENTRY.unpack_from(key)
        number = choice % self._slots // _WAYS
        start, size = len(_HEADER) + number * _SET, min(_WAYS, self._slots - number * _WAYS) * _ENTRY.size
        return start, tag, np.frombuffer(_read(file, start, size).ljust(size, b"\0"), "<u8").reshape(-1, 2)

    def _get(self, file: BinaryIO, key: bytes) -> bytes | None:
        start, tag, table = self._set_of(file, key)
        for way in np.flatnonzero(table[:, 0] == tag).tolist():
            slot = _read(file, start + _TABLE + way * _SLOT, _SLOT).ljust(_SEAL.size)
            digest, size = _SEAL.unpack_from(slot)
            if hashlib.sha256(key + (block := slot[_SEAL.size : _SEAL.size + size])).digest() == digest:
                return block
        return None

    def _put(self, file: BinaryIO, key: bytes, block: bytes) -> None:
        start, tag, table = self._set_of(file, key)
        ways = np.flatnonzero(table[:, 0] == tag)
        if not len(ways):
            ways = np.flatnonzero(table[:, 1] == 0)
        if not len(ways):
            ways = np.argsort(table[:, 1])[: 1 + len(table) // 8]
        way = int(ways[tag % len(ways)])  # Not the first, or else writers at the same moment would all take one slot.
        _write(file, start + way * _ENTRY.size, _ENTRY.pack(tag, time.time_ns()))
        _write(file, start + _TABLE + way * _SLOT, _SEAL.pack(hashlib.sha256(key + block).digest(), len(block)) + block)


def _read(file: BinaryIO, at: int, size: int) -> bytes:
    file.seek(at)
    return file.read(size)


def _write(file: BinaryIO, at: int, data: bytes) -> None:
    file.seek(at)
    file.write(data)


class Budget:
    """A limit in bytes that several `Kept` share. The oldest entry goes first, so a hit needs no bookkeeping."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._entries: deque[tuple[weakref.ref[Kept], Hashable, int]] = deque()
        self._new_locks()
        if hasattr(os, "register_at_fork"):  # A forked worker must not wait for a thread that it does not have.
            os.register_at_fork(after_in_child=self._new_locks)

    def _new_locks(self) -> None:
        self._lock = threading.Lock()
        self._loading: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def lock_for(self, key: Hashable) -> Any:
        with self._lock:
            return self._loading.setdefault(key, threading.Lock())

    def charge(self, owner: "Kept", key: Hashable, size: int) -> None:
        with self._lock:
            self._entries.append((weakref.ref(owner), key, size))
            self.used += size
            while self.used > self.limit and len(self._entries) > 1:
                reference, oldest, freed = self._entries.popleft()
                self.used -= freed
                if (kept := reference()) is not None:
                    kept.pop(oldest, None)


class Kept(dict[Hashable, Any]):
    """A dict that loses its entries when the budget runs out. Use it as `kept.get(key) or kept.load(key, make)`."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def load(self, key: Hashable, make: Callable[[], tuple[Any, int]]) -> Any:
        """`make` gives the value and its bytes. Of several threads that want it, one makes it."""
        with self._budget.lock_for((id(self), key)):
            if (value := self.get(key)) is None:
                value, size = make()
                self[key] = value
                self._budget.charge(self, key, size)
            return value
