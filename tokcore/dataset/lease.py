"""One run at a time in an output folder.

A file lock guards a local folder, and dies with its process. An object store has no such thing, and a cluster's job
can outlive its launcher, so each run also holds a lease that runs out unless it is renewed.
"""

import contextlib
import hashlib
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator

import msgspec

from tokcore import storage
from tokcore.core.errors import DatasetError, TokcoreError
from tokcore.dataset.manifest import MANIFEST
from tokcore.shards.folder import PRIVATE, WORK, Folder, own_path

LOCK = f"{PRIVATE}/lock"
LEASE = f"{PRIVATE}/lease.json"
_LAUNCHER_SECONDS = 120
_CLUSTER_SECONDS = 1200  # Long enough for a cluster to start its first worker.
_RENEW_SECONDS = 20

_changing = threading.Lock()  # So that this process's renewals never undo its hand-over or release.


class Lease(msgspec.Struct, frozen=True):
    run: str
    holder: str  # For messages.
    guard: str  # The file lock that the holder has. Whoever has that lock now knows that the holder is dead.
    expires: float
    on_cluster: bool = False


def require_ours(folder: Folder) -> None:
    """Refuses a folder that holds anything, unless tokcore has written there."""
    if storage.stat(folder.root):
        raise DatasetError(f"{folder.root} is a file. Give a folder as --output.")
    if storage.stat(folder.at(LOCK)) or storage.stat(folder.at(MANIFEST)):
        return  # Reading a manifest shows whether it is ours.
    if storage.is_remote(folder.root):
        names = {path.partition("/")[0] for path in storage.list_files(folder.root)}
    else:
        names = set(os.listdir(folder.root)) - {"lost+found"} if os.path.isdir(folder.root) else set()
    if names and PRIVATE not in names:
        raise DatasetError(
            f"{folder.root} is not empty and is not tokcore's: it holds {min(names)}. Give a new or empty --output."
        )


@contextlib.contextmanager
def hold(folder: Folder) -> Iterator[str]:
    """Takes the folder, or refuses if a live run has it. Gives this run's id."""
    with _guard(folder) as guard:
        run = uuid.uuid4().hex
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        _take(folder, Lease(run, holder, guard, time.time() + _LAUNCHER_SECONDS))
        try:
            with renewed(folder, run):
                yield run
        finally:
            with contextlib.suppress(TokcoreError):
                if (lease := _read(folder)) and not lease.on_cluster:
                    release(folder, run)


@contextlib.contextmanager
def _guard(folder: Folder) -> Iterator[str]:
    import filelock

    if storage.is_remote(folder.root):
        name = f"tokcore-{hashlib.sha256(folder.root.encode()).hexdigest()[:16]}.lock"
        path = os.path.join(tempfile.gettempdir(), name)
    else:
        path = folder.at(LOCK)
    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    with storage.explained("write", path):
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise _busy(folder, _read(folder)) from None
    try:
        # Containers can share a host name and a path, but hardly the lock file's inode as well.
        yield f"{socket.gethostname()}:{path}:{os.stat(path).st_ino}" if storage.is_remote(folder.root) else LOCK
    finally:
        lock.release()


def _take(folder: Folder, mine: Lease) -> None:
    other = _read(folder)
    if other and _lives(folder, other, mine.guard):
        minutes = max(1, round((other.expires - time.time()) / 60))
        raise _busy(folder, other, f"Wait for it. If it is dead, wait {minutes} min or delete {folder.at(LEASE)}")
    if not storage.is_remote(folder.root):
        _write(folder, mine)
        return
    if not storage.stat(folder.at(LOCK)):
        folder.write(LOCK, b"")  # Marks the folder as tokcore's.
    if storage.stat(folder.at(LEASE)):
        if _read(folder) != other:
            raise _busy(folder, _read(folder))
        storage.remove(folder.at(LEASE))
    with contextlib.suppress(FileExistsError):
        storage.create_object(folder.at(LEASE), msgspec.json.encode(mine))
    if (winner := _read(folder)) != mine:
        raise _busy(folder, winner)


def _lives(folder: Folder, lease: Lease, my_guard: str) -> bool:
    if lease.expires < time.time():
        return False
    if lease.on_cluster:
        return not storage.stat(folder.at(failure_path(lease.run)))
    return lease.guard != my_guard


class Busy(DatasetError):
    """Another run holds the folder."""


def _busy(folder: Folder, lease: Lease | None, cure: str = "Wait for it to end") -> DatasetError:
    who = f" ({'a cluster job from ' if lease.on_cluster else ''}{lease.holder})" if lease else ""
    return Busy(f"Another run{who} is writing to {folder.root}. {cure}.")


def _read(folder: Folder) -> Lease | None:
    try:
        return msgspec.json.decode(storage.read_bytes(folder.at(LEASE)), type=Lease)
    except (FileNotFoundError, ValueError):
        return None


def _write(folder: Folder, lease: Lease) -> None:
    folder.write(LEASE, msgspec.json.encode(lease))


def is_taken(folder: Folder) -> bool:
    """Whether any run has a lease, even one that has run out."""
    return _read(folder) is not None


def is_held(folder: Folder, run: str) -> bool:
    return (lease := _read(folder)) is not None and lease.run == run


def require_held(folder: Folder, run: str) -> Lease:
    lease = _read(folder)
    if lease is None or lease.run != run:
        raise DatasetError(f"Another run has taken over {folder.root}, so this one stops. Let that one finish.")
    return lease


def renew(folder: Folder, run: str) -> None:
    """Writes only when half the time is gone: thousands of workers call this, and a store limits writes."""
    with _changing:
        lease = require_held(folder, run)
        seconds = _CLUSTER_SECONDS if lease.on_cluster else _LAUNCHER_SECONDS
        if lease.expires - time.time() < seconds / 2:
            _write(folder, msgspec.structs.replace(lease, expires=time.time() + seconds))


def hand_to_cluster(folder: Folder, run: str) -> None:
    """From here on the lease outlives this process. Workers renew it, and the commit releases it."""
    with _changing:
        lease = require_held(folder, run)
        _write(folder, msgspec.structs.replace(lease, on_cluster=True, expires=time.time() + _CLUSTER_SECONDS))


def release(folder: Folder, run: str) -> None:
    with _changing:
        if is_held(folder, run):
            storage.remove(folder.at(LEASE))


@contextlib.contextmanager
def renewed(folder: Folder, run: str) -> Iterator[None]:
    """Renews the lease in the background while the body runs."""
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(TokcoreError, OSError):  # The commit checks the lease itself.
                renew(folder, run)

    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        done.set()
        renewing.join()


def failure_path(run: str) -> str:
    """Where a worker leaves the message that ended a run, for a launcher in another process."""
    return own_path(f"{WORK}/failure", run) + ".json"
