"""A file that a step reads, such as a word list or a model, and its way to the workers."""

import hashlib
import os
import posixpath
import re
import shutil
import uuid
from typing import NamedTuple

import numpy as np

from tokcore import storage
from tokcore.core.errors import InputError, UsageError
from tokcore.shards.folder import WORK, Folder, own_path


class StepFile(NamedTuple):
    path: str
    sha256: str
    is_private: bool = False  # Then its copy in the output is encrypted, since a failed run leaves that there.
    key: bytes = b""  # Of such a copy. It travels with the job, and is never stored.

    @classmethod
    def at(cls, given: str, folder: str) -> "StepFile":
        path = storage.absolute(given if "://" in given else os.path.join(folder, os.path.expanduser(given)))
        if not storage.stat(path):
            raise UsageError(f"There is no file {path}. Check the path.")
        return cls(path, storage.sha256_of(path))

    @property
    def _name(self) -> str:
        return re.sub(r"[^\w.-]", "_", posixpath.basename(self.path), flags=re.ASCII)

    def stored_in(self, folder: Folder) -> "StepFile":
        """A copy among the run's working files, where every worker can read it. The commit sweeps it."""
        if self.is_private:
            key = os.urandom(32)
            # Under a name of its own, since two steps may share a file but not a key.
            target = f"{own_path(f'{WORK}/step', uuid.uuid4().hex)}/private"
            folder.write(target, _xor(self.read(), key))
            return StepFile(folder.at(target), self.sha256, True, key)
        target = f"{own_path(f'{WORK}/step', self.sha256)}/{self._name}"
        with folder.draft() as draft, storage.open_read(self.path) as file:
            shutil.copyfileobj(file, draft, 1 << 20)
            if draft.sha256 != self.sha256:
                raise self._changed()
            draft.keep(folder.at(target))
        return StepFile(folder.at(target), self.sha256)

    def read(self) -> bytes:
        data = storage.read_bytes(self.path)
        data = _xor(data, self.key) if self.key else data
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise self._changed()
        return data

    def _changed(self) -> InputError:
        return InputError(f"{self.path} changed while it was read. Run again once it is complete.")

    def on_disk(self, scratch: str) -> str:
        """Its own path if that is local, and otherwise that of a copy in the folder `scratch`."""
        if not storage.is_remote(self.path):
            return self.path
        target = os.path.join(scratch, f"{self.sha256[:12]}-{self._name}")
        with storage.explained("read", self.path):
            storage.filesystem(self.path).get_file(self.path, target)
        return target


def _xor(data: bytes, key: bytes) -> bytes:
    """SHAKE-256 of a key that is used once is a stream cipher, and the standard library has no other."""
    stream = hashlib.shake_256(key).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()
