"""`tokcore vocab`: one stage that counts words, and whose finish writes the vocabulary."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tokcore import storage
from tokcore.core.errors import UsageError
from tokcore.core.stage import Stage
from tokcore.sources.files import find_files
from tokcore.sources.reader import plan_reading, plan_units
from tokcore.tools.options import VocabRequest
from tokcore.tools.vocab import Best, Summary, WordCounts, count_unit, keep_commonest, write_vocabulary
from tokcore_beam.jobs.lifecycle import Ending, Job
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import Size, Supervision, Work

_HEADER = b"### TokenTextEncoder"


class VocabResult(NamedTuple):
    ending: Ending
    files: int
    summary: Summary | None  # None while a cluster still has the job.


class VocabJob(Job[VocabResult]):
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
