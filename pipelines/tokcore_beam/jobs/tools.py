"""The jobs whose output is no dataset, and so has no lease or commit: `tokcore vocab` and `tokcore elmo`."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock, Timeout

from tokcore import storage
from tokcore.core.errors import DatasetError, UsageError
from tokcore.core.stage import Stage
from tokcore.sources.extraction import extras_of
from tokcore.sources.files import find_files
from tokcore.sources.reader import plan_reading, plan_units
from tokcore.tools.elmo import Script, WrittenFiles, find_shards, notes_folder
from tokcore.tools.options import ElmoRequest, VocabRequest
from tokcore.tools.vocab import Best, Summary, WordCounts, count_unit, keep_commonest, write_vocabulary
from tokcore_beam.jobs.lifecycle import Ending, Job
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import Size, Supervision, Work

_HEADER = b"### TokenTextEncoder"  # How a vocabulary file begins.
_PIECE_BYTES = 1 << 12  # Each kept line becomes a file, so even this little input keeps a worker busy.


class VocabResult(NamedTuple):
    ending: Ending
    files: int
    summary: Summary | None  # None while a cluster still has the job.


class VocabJob(Job[VocabResult]):
    """One stage that counts words, and whose finish writes the vocabulary."""

    def __init__(self, request: VocabRequest) -> None:
        self.request = request
        # The finish may run on a cluster, so it leaves its summary, or its error, in a file beside the vocabulary.
        stem = f"{request.path.replace(os.sep, '/').rpartition('/')[0]}/.tokcore-{uuid.uuid4().hex}"
        self._notes: tuple[str, ...] = (f"{stem}.json", f"{stem}-failure.json")

    def paths(self) -> Sequence[str]:
        return [*self.request.input, self.request.output]

    def check(self, runner: Runner) -> None:
        output, path = self.request.output, self.request.path
        if output.endswith(("/", os.sep)) or os.path.isdir(path):
            raise UsageError(f"--output {output} is a folder. Give a prefix, such as {output.rstrip('/')}/words.")
        # Corpora such as WikiText have files called .tokens too.
        if storage.stat(path) and storage.read_bytes(path, 0, len(_HEADER)) != _HEADER:
            raise UsageError(f"{path} exists and is no vocabulary. Give another --output.")
        self._files = [file for file in find_files(self.request.input).files if file.path != path]
        if not self._files:
            raise UsageError(f"The only input is the output, {path}. Check --input.")
        if runner.no_wait:
            self._notes = ()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        try:
            yield
        finally:
            for note in filter(storage.stat, self._notes):
                storage.remove(note)

    def plan(self, runner: Runner) -> Work:
        request = msgspec.structs.replace(self.request, input=(), output=self.request.path)
        units, reading = plan_units(self._files), plan_reading(self._files, request.reading, {})
        runner.require(extras_of(reading.options.extractor))
        summary_note, failure_note = self._notes or (None, None)
        count, write = partial(count_unit, request, reading), partial(_write, request, summary_note)
        stage = Stage("CountWords", count, write, partial(zip, units), through=partial(_add_up, request.size))
        return Work(Size(sum(unit.size for unit in units), len(units)), [stage], failure_note=failure_note)

    def result(self, ending: Ending) -> VocabResult:
        is_written = ending.status == "committed"
        summary = msgspec.json.decode(storage.read_bytes(self._notes[0]), type=Summary) if is_written else None
        return VocabResult(ending, len(self._files), summary)


def _add_up(size: int, counts: Any, supervision: Supervision) -> Any:
    from tokcore_beam.transforms import add_up_by_key  # It imports Beam.

    return add_up_by_key(WordCounts, partial(keep_commonest, size), counts, supervision)


def _write(request: VocabRequest, summary_note: str | None, shares: Iterable[Best]) -> None:
    summary = write_vocabulary(request, shares)
    if summary_note:
        storage.write_file(summary_note, msgspec.json.encode(summary))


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
