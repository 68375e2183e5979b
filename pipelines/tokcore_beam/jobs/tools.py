"""The jobs whose output is no dataset, and so has no lease or commit: `tokcore vocab`, `train-tokenizer` and `elmo`."""

import abc
import contextlib
import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
from filelock import FileLock, Timeout

from tokcore import storage
from tokcore.core.errors import DatasetError, UsageError, duration, plural, short
from tokcore.core.options import pick
from tokcore.core.stage import Stage
from tokcore.core.summary import Paragraph, Row, Summarised, tally
from tokcore.core.units import InputFile
from tokcore.run.chain import TextChain, open_inputs, require_fields
from tokcore.run.discretion import hides_rejects
from tokcore.run.field_trial import settle_fields
from tokcore.run.options import RunRequest, WriteOptions
from tokcore.run.splits import TRAIN
from tokcore.shards.folder import Folder
from tokcore.sources.extraction import extras_of
from tokcore.sources.options import ReadOptions
from tokcore.sources.reader import plan_units, settle_types
from tokcore.steps.execution import RunnableStep
from tokcore.steps.loader import load_steps
from tokcore.steps.options import StepOptions, WordLimits
from tokcore.steps.words import WordFilter
from tokcore.tools import vocab
from tokcore.tools.elmo import Script, WrittenFiles, find_shards, notes_folder
from tokcore.tools.options import ElmoRequest, TrainRequest, VocabRequest
from tokcore.tools.vocab import Choice, Counting, Summary, WordCounts
from tokcore_beam.jobs.lifecycle import Ending, Job
from tokcore_beam.jobs.results import VocabularyResult
from tokcore_beam.runners.base import Runner
from tokcore_beam.work import Size, Supervision, Work

_HEADER = b"### TokenTextEncoder"  # How a vocabulary file begins.
_PIECE_BYTES = 1 << 12  # Each kept line becomes a file, so even this little input keeps a worker busy.

Request = TypeVar("Request", bound=VocabRequest | TrainRequest)


class CountingJob(Job[VocabularyResult], Generic[Request]):
    """One stage that counts the words that a run would hand to its tokenizer. Its finish writes the result."""

    _files: list[InputFile]

    def __init__(self, request: Request, folder: str) -> None:
        self.request: Request = request
        # The finish may run on a cluster, so it leaves its summary, or its error, in a file in the output's folder.
        self._stem = f"{folder}/.tokcore-{uuid.uuid4().hex}"
        self._notes: tuple[str, ...] = (f"{self._stem}.json", f"{self._stem}-failure.json")

    def paths(self) -> Sequence[str]:
        return [*self.request.input, self.request.output]

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        try:
            yield
        finally:
            for note in filter(storage.stat, self._notes):
                storage.remove(note)
            if self._notes:  # Otherwise a cluster may still need the steps' files.
                _clear(self._stem)

    def _open_inputs(self, output: str | None) -> ReadOptions:
        inputs, reading = open_inputs(self.request.input, output, self.request.reading)
        self._files = [file for file in inputs.files if not file.shard or file.shard.split in (None, TRAIN)]
        if not self._files:
            raise UsageError("The input has only held-out records, which a tokenizer must not learn from.")
        return reading

    def _work(self, runner: Runner, counting: Counting, choose: Choice, write: Callable[..., Summary]) -> Work:
        runner.require(extras_of(counting.reading.options.extractor))
        if runner.no_wait:
            self._notes = ()
        units = plan_units(self._files)
        summary_note, failure_note = self._notes or (None, None)
        count, finish = partial(vocab.count_unit, counting), partial(_write, write, summary_note, self._stem)
        stage = Stage("CountWords", count, finish, partial(zip, units), through=partial(_add_up, choose))
        return Work(Size(sum(unit.size for unit in units), len(units)), [stage], failure_note=failure_note)

    def result(self, ending: Ending) -> VocabularyResult:
        is_written = ending.status == "committed"
        summary = msgspec.json.decode(storage.read_bytes(self._notes[0]), type=Summary) if is_written else None
        status = "written" if is_written else ending.status
        result = VocabularyResult(status, self.request.path, len(self._files), ending.job, ending.seconds, summary)
        return result.summarised_by(partial(self._paragraphs, result))

    def _paragraphs(self, result: VocabularyResult) -> Iterator[Paragraph]:
        if not (found := result.summary):
            yield Paragraph(f"Submitted {result.job}. It will write {result.output} by itself.")
            return
        what, own_rows = self._described(found)
        losses = ("dropped", found.dropped), ("rejected", found.rejected)
        rows: list[Row] = [
            ("read", f"{plural(found.read, 'record')} in {plural(result.files, 'file')}"),
            *((name, tally(lost)) for name, lost in losses if lost),
            ("words", f"{found.words:,}, of which {found.distinct:,} distinct"),
        ]
        yield Paragraph(f"Wrote {short(result.output)}: {what}", [*rows, *own_rows, ("time", duration(result.seconds))])

    @abc.abstractmethod
    def _described(self, found: Summary) -> Paragraph: ...


def _add_up(choose: Choice, counts: Any, supervision: Supervision) -> Any:
    from tokcore_beam.transforms import add_up_by_key  # It imports Beam.

    return add_up_by_key(WordCounts, partial(vocab.keep_best, choose), counts, supervision)


def _write(write: Callable[..., Summary], note: str | None, scratch: str, shares: Iterable[WordCounts]) -> None:
    summary = write(shares)
    if note:
        storage.write_file(note, msgspec.json.encode(summary))
    else:
        _clear(scratch)


def _clear(scratch: str) -> None:
    if storage.is_remote(scratch):
        storage.remove_all(scratch, storage.list_files(scratch))
    else:
        shutil.rmtree(scratch, ignore_errors=True)


class VocabJob(CountingJob[VocabRequest]):
    def __init__(self, request: VocabRequest) -> None:
        super().__init__(request, request.path.replace(os.sep, "/").rpartition("/")[0])

    def check(self, runner: Runner) -> None:
        output, path = self.request.output, self.request.path
        if output.endswith(("/", os.sep)) or os.path.isdir(path):
            raise UsageError(f"--output {output} is a folder. Give a prefix, such as {output.rstrip('/')}/words.")
        # Corpora such as WikiText have files called .tokens too.
        if storage.stat(path) and storage.read_bytes(path, 0, len(_HEADER)) != _HEADER:
            raise UsageError(f"{path} exists and is no vocabulary. Give another --output.")
        self._reading = self._open_inputs(None)
        self._files = [file for file in self._files if file.path != path]
        if not self._files:
            raise UsageError(f"The only input is the output, {path}. Check --input.")

    def plan(self, runner: Runner) -> Work:
        request = msgspec.structs.replace(self.request, input=(), output=self.request.path)
        types = settle_types(self._files, self._reading, {})
        chain = TextChain(self._reading, types, [], WordLimits(), WriteOptions())
        # These put a text together, as from a conversation's messages. No record is dropped for its length.
        steps = [RunnableStep(step) for step in chain.steps if not isinstance(step, WordFilter)]
        count = partial(vocab.count_plain_words, request.lowercase)
        counting = Counting(chain.reading, steps, count, request.max_rejects, hides_rejects=False)
        choose, write = partial(vocab.commonest, request.size), partial(vocab.write_vocabulary, request)
        return self._work(runner, counting, choose, write)

    def _described(self, found: Summary) -> Paragraph:
        covered = f"{found.covered / found.words:.2%} of the words; the rest are unknown"
        ids = f"{found.vocab_size:,}, with 0 for padding and {self.request.oov_buckets:,} for unknown words"
        return Paragraph(plural(found.kept, "word"), [("covered", covered), ("ids", ids)])


class TrainJob(CountingJob[TrainRequest]):
    def __init__(self, request: TrainRequest) -> None:
        super().__init__(request, request.path)
        self.runs_users_code = request.stepping.has_users_code

    def check(self, runner: Runner) -> None:
        from tokcore.tools import training

        request = self.request
        training.require_fit(request)
        reading = self._open_inputs(request.path)
        steps = load_steps(request.stepping.steps)
        runner.require(extra for step in steps for extra in step.extras)
        run = pick(RunRequest, {"input": request.input, "output": request.output, "tokenizer": "bytes"})
        run = msgspec.structs.replace(run, reading=reading, filtering=request.filtering)
        self._chain = TextChain.of(run, self._files, steps, None)
        settle_fields(self._chain, self._files, [], runner.is_cluster)
        require_fields(self._files, run, steps)

    def _described(self, found: Summary) -> Paragraph:
        rows: list[Row] = []
        if left := found.distinct - found.kept:
            share = f"{1 - found.covered / found.words:.2%} of all words"
            rows.append(("left out", f"{left:,} distinct, {share}: very long, or too rare to fit in --table-mib"))
        rows.append(("to use it", f"tokcore run --tokenizer {shlex.quote(short(self.request.path))} --eos ..."))
        return Paragraph(f"a tokenizer with {found.vocab_size:,} ids", rows)

    def plan(self, runner: Runner) -> Work:
        from tokcore.tools import training

        request = msgspec.structs.replace(self.request, input=(), output=self.request.path, stepping=StepOptions())
        chain = self._chain.stored_in(Folder(self._stem)) if runner.is_cluster else self._chain
        steps, count = [*map(RunnableStep, chain.steps)], partial(training.count_words, request.split_pattern)
        hides = hides_rejects([step.record for step in chain.listed])
        counting = Counting(chain.reading, steps, count, request.max_rejects, hides)
        choose, write = partial(training.fitting_share, request), partial(training.write_tokenizer, request)
        return self._work(runner, counting, choose, write)


class ElmoResult(msgspec.Struct, Summarised, frozen=True, dict=True):
    status: str
    save_path: str
    bin_path: str
    counts: dict[str, Any]
    removed: int  # Files of an earlier run.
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
            cure = "Wait for it, or give another --bin_path."
            raise DatasetError(f"Another run is writing {self._bin_path}. {cure}") from None

    def plan(self, runner: Runner) -> Work:
        script, units = self._script, self._units
        script.clear_work()  # A killed run may have left its failure there.
        size = sum(unit.size for unit in units)
        pieces = max(len(units), size // _PIECE_BYTES)
        return Work(Size(size, pieces), script.stages(units), failure_note=script.failure_note)

    def result(self, ending: Ending) -> ElmoResult:
        written = self._script.written()
        counts = {"read": written.read, "written": written.files, "dropped": {"too_many_words": written.dropped}}
        result = ElmoResult("written", self._save_path, self._bin_path, counts, written.removed, ending.seconds)
        return result.summarised_by(partial(self._paragraphs, written, ending.seconds))

    def _paragraphs(self, written: WrittenFiles, seconds: float) -> Iterator[Paragraph]:
        rows: list[Row] = [
            ("read", f"{plural(written.read, 'line')} in {plural(self.request.file_num, 'shard')}"),
            ("written", f"{written.files:,}, each int32 of shape [{self.request.word_len}, 50]"),
            ("dropped", f"{written.dropped:,} with more than {plural(self.request.word_len, 'word')}"),
        ]
        if written.removed:
            rows.append(("removed", f"{plural(written.removed, 'file')} of an earlier run"))
        title = f"Wrote {short(self._save_path)}, and {plural(written.files, 'file')} in {short(self._bin_path)}"
        yield Paragraph(title, [*rows, ("time", duration(seconds))])
