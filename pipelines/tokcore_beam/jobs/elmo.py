"""`tokcore elmo`: checks the script's paths, and keeps other runs away from them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from filelock import FileLock, Timeout

from tokcore import storage
from tokcore.core.errors import DatasetError, UsageError
from tokcore.sources.reader import plan_units
from tokcore.tools.elmo import Script, WrittenFiles, find_shards, notes_folder
from tokcore.tools.options import ElmoRequest
from tokcore_beam.jobs.lifecycle import Ending, Job
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import Size, Work

_PIECE_BYTES = 1 << 12  # Each kept line becomes a file, so even this little input keeps a worker busy.


class ElmoResult(NamedTuple):
    script: Script
    written: WrittenFiles
    seconds: float


class ElmoJob(Job[ElmoResult]):
    def __init__(self, request: ElmoRequest) -> None:
        self.request = request
        self._save_path, self._bin_path = storage.absolute(request.save_path), storage.absolute(request.bin_path)

    def paths(self) -> Sequence[str]:
        return [self.request.file_path, self._save_path, self._bin_path]

    def check(self, runner: Runner) -> None:
        request, save_path, bin_path = self.request, self._save_path, self._bin_path
        if storage.is_remote(save_path) or storage.is_remote(bin_path):
            raise UsageError(
                "--save_path and --bin_path must be on a disk. For a store, use tokcore run --tokenizer elmo."
            )
        shards = find_shards(request.file_path, request.file_num)
        if os.path.isdir(save_path) or os.path.realpath(save_path) in {os.path.realpath(each.path) for each in shards}:
            raise UsageError(f"--save_path {request.save_path} is a folder or an input. Name a file of its own.")
        if os.path.isfile(bin_path) or bin_path == save_path:
            raise UsageError(f"--bin_path {request.bin_path} is a file. Name a folder.")
        self._script = Script(save_path, bin_path, request.word_len, notes_folder(bin_path))
        self._units = plan_units(shards)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        notes = self._script.notes
        with storage.explained("write", notes):
            os.makedirs(notes, exist_ok=True)
        try:
            with FileLock(os.path.join(notes, "lock"), timeout=0):
                try:
                    yield
                finally:
                    self._script.clear_work()
        except Timeout:
            raise DatasetError(
                f"Another run is writing {self._bin_path}. Wait for it, or give another --bin_path."
            ) from None

    def plan(self, runner: Runner) -> Work:
        script, units = self._script, self._units
        script.clear_work()  # A killed run may have left its failure there.
        size = sum(unit.size for unit in units)
        pieces = max(len(units), size // _PIECE_BYTES)
        return Work(Size(size, pieces), script.stages(units), failure_note=script.failure_note)

    def result(self, ending: Ending) -> ElmoResult:
        return ElmoResult(self._script, self._script.written(), ending.seconds)
