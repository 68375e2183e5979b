"""Runs a job on this machine's cores, with Beam's in-memory runner: no download and no socket.

Usually that is one pipeline, with a thread for each worker. Threads wait for the GIL, so large jobs get processes.
Blocks cannot pass between processes cheaply, so each process of a `run` has a pipeline of its own, and they draw units
from one counter. Any other job keeps its one pipeline, whose threads hand each task to a process.
"""

import contextlib
import ctypes
import math
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

from tokcore.core.errors import TokcoreError, UsageError
from tokcore.core.runtime import EngineThreads, PerProcess
from tokcore.core.stage import Stage
from tokcore_beam import process
from tokcore_beam.runners.base import Progress, Runner
from tokcore_beam.runners.beam_private import import_beam_for_a_local_run
from tokcore_beam.work import Size, Supervision, Work

THREADS_A_PROCESS = 2  # More would wait for the GIL on short records.
WORTH_A_PROCESS = 16 << 20  # Bytes of input: about what one gets through in the time that it takes to start.
WORTH_A_PROCESS_FOR_TASKS = 128 << 20  # Likewise for an export, which only moves ids about.
_FOR_MODELS = 0.5  # The share of the memory that the processes' copies of a step's model may take.
_PATIENCE_SECONDS = 5  # With a step that is still busy with one record when the run has to stop.
_POLL_SECONDS = 0.1
_ORPHAN_CHECK_SECONDS = 0.05


class LocalRunner(Runner):
    """It finishes the last stage in the launcher, once every worker has ended. That finish is the commit."""

    def __init__(self, workers: int, beam_arguments: Sequence[str], progress: Progress) -> None:
        for argument in beam_arguments:
            if argument.startswith(("--direct_running_mode", "--direct_num_workers")):
                raise UsageError(f"tokcore sets {argument.partition('=')[0]} itself. Use --workers.")
        self._workers, self._beam_arguments, self._progress = workers, list(beam_arguments), progress
        self._background = ThreadPoolExecutor(1)
        self._importing: Future[None] | None = None

    def expect(self, size: Size | None = None) -> None:
        """Beam is imported on one core while the job is planned, and its tokenizer loads, on another."""
        if not self._importing and (size is None or len(self._lanes(size)) == 1):
            self._importing = self._background.submit(import_beam_for_a_local_run)

    def close(self) -> None:
        self._background.shutdown()

    def _lanes(self, size: Size) -> list[int]:
        """The number of threads in each pipeline."""
        threads = max(1, min(self._workers, size.pieces))
        most = -(-threads // (1 if size.holds_gil else THREADS_A_PROCESS)) if size.divisible else 1
        most = min(most, int(_FOR_MODELS * usable_memory()) // max(size.loaded_bytes, 1))
        count = max(1, min(most, size.bytes // WORTH_A_PROCESS))
        return [(threads + index) // count for index in range(count)]

    def execute(self, work: Work) -> None:
        lanes = self._lanes(work.size)
        cores = self._workers // sum(lanes)  # With fewer pieces than workers, an engine's own threads use the rest.
        if len(lanes) > 1:
            results = self._in_several_pipelines(work, lanes, cores)
        else:
            results = self._in_one_pipeline(work, lanes[0], cores)
        if finish := work.stages[-1].finish:
            finish(results)

    def _in_several_pipelines(self, work: Work, lanes: Sequence[int], cores: int) -> list[Any]:
        stages = [stage._replace(finish=None) for stage in work.stages]
        with contextlib.closing(_Processes(len(lanes))) as processes:
            supervision = _LocalSupervision(processes.counters)
            run = partial(processes.run_pipelines, stages, lanes, cores, self._beam_arguments, supervision)
            return self._follow(run, supervision, work.size)

    def _in_one_pipeline(self, work: Work, threads: int, cores: int) -> list[Any]:
        stages, counters = work.stages, _Counters.for_threads()
        is_large = threads > 1 and work.size.bytes >= WORTH_A_PROCESS_FOR_TASKS * threads
        with contextlib.ExitStack() as stack:
            if is_large and not any(stage.through for stage in stages):
                processes = stack.enter_context(contextlib.closing(_Processes(threads)))
                stages, counters = processes.taking_tasks_of(stages), processes.counters
            self.expect()
            if work.warm_up:  # In a user's process, a limit would outlast the job.
                work.warm_up(EngineThreads(cores, self._workers) if process.is_ours() else None)
            assert self._importing
            self._importing.result()
            process.settle()
            supervision = _LocalSupervision(counters, threads, cores)
            run = partial(run_pipeline, stages, supervision, self._beam_arguments)
            return self._follow(run, supervision, work.size)

    def _follow(self, run: Callable[[], list[Any]], supervision: "_LocalSupervision", size: Size) -> list[Any]:
        """Returns or raises only when no worker can write any more."""
        results: list[Any] = []
        ended, done = threading.Event(), supervision.counters.done

        def run_to_the_end() -> None:
            with supervision.watching():
                results.extend(run())
            ended.set()

        # Beam gets a thread of its own, since it would turn Ctrl-C into a RuntimeError.
        threading.Thread(target=run_to_the_end, daemon=True).start()
        try:
            with self._progress(size.bytes) as report:
                while not ended.wait(_POLL_SECONDS):
                    report(done.value)
                report(done.value)
        except BaseException as interruption:
            supervision.fail(interruption)
            # A step that returns later finds the run stopped. Only a process that is about to end leaves it behind.
            ended.wait(_PATIENCE_SECONDS if process.is_ours() else None)
        supervision.raise_first_error()
        return results


def run_pipeline(stages: Sequence[Stage], supervision: Supervision, beam_arguments: list[str]) -> list[Any]:
    """On threads of this process. Gives the results of the last stage, unfinished, once every thread has ended."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from tokcore_beam import graph

    # Beam's DirectRunner would download Prism, and its other modes listen on every interface.
    threads = supervision.lanes.count if supervision.lanes else 1
    options = PipelineOptions(beam_arguments, direct_running_mode="in_memory", direct_num_workers=threads)
    pipeline, results = beam.Pipeline(FnApiRunner(), options), PerProcess[list[Any]].holding([])
    graph.build(pipeline, stages, supervision, collect=lambda result: results.get().append(result))
    pipeline.run().wait_until_finish()
    return results.get()


def usable_memory() -> int:
    """In bytes, within a container's limit."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize
    try:
        with open("/sys/fs/cgroup/memory.max") as file:
            return min(installed, int(file.read()))
    except (OSError, ValueError):
        return installed


# What the workers share, be they threads or processes: a few counters, and the first error.


class _Counter:
    """A 64-bit integer and its lock, which may both be of the kind that processes share. Pickles share them too."""

    def __init__(self, number: Any = None, lock: Any = None) -> None:
        self._cell = PerProcess.holding((number, lock) if lock else (ctypes.c_int64(), threading.Lock()))

    @property
    def value(self) -> int:
        return self._cell.get()[0].value

    def add(self, amount: int) -> int:
        """Gives the sum."""
        number, lock = self._cell.get()
        with lock:
            number.value += amount
            return number.value

    def raise_flag(self) -> None:
        """Takes no lock, which a killed process may have left locked."""
        self._cell.get()[0].value = 1


class _Counters(NamedTuple):
    stop: _Counter
    done: _Counter
    rejects: _Counter
    tickets: _Counter  # For the tasks of the last stage. So several pipelines can share only a job of one stage.

    @classmethod
    def for_threads(cls) -> "_Counters":
        return cls(*(_Counter() for _ in cls._fields))

    @classmethod
    def mapped(cls, path: str, locks: Sequence[Any]) -> "_Counters":
        """The numbers live in a small file that every process maps into its memory."""
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        return cls(*(_Counter(ctypes.c_int64.from_buffer(memory, 8 * n), lock) for n, lock in enumerate(locks)))


class _Stopped(BaseException):
    """Ends a worker whose run has failed elsewhere. It is no Exception, so that nothing on its way catches it."""


class _LocalSupervision(Supervision):
    """Keeps the first error, and has every worker wind down.

    No error reaches Beam, which would return at once while its other threads went on writing.
    """

    def __init__(
        self, counters: _Counters, threads: int = 1, cores: int = 1, engine_threads: EngineThreads | None = None
    ) -> None:
        self.counters, self.cores, self.engine_threads = counters, cores, engine_threads
        self.lanes, self.add_rejects = _Lanes(threads, counters.tickets), counters.rejects.add
        self._errors = PerProcess[list[BaseException]].holding([])

    @property
    def stopped(self) -> bool:
        return bool(self.counters.stop.value)

    def check(self) -> None:
        if self.stopped:
            raise _Stopped

    def advance(self, amount: int) -> None:
        self.counters.done.add(amount)

    def fail(self, error: BaseException) -> None:
        self._errors.get().append(error)
        self.counters.stop.raise_flag()

    def raise_first_error(self) -> None:
        if errors := self._errors.get():
            raise errors[0]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except _Stopped:
            pass
        except GeneratorExit:
            raise
        except BaseException as error:
            self.fail(error)


class _Lanes:
    def __init__(self, count: int, last_tickets: _Counter) -> None:
        self.count, self._last_tickets = count, last_tickets
        self._meetings = PerProcess[dict[str, _Meeting]].holding({})

    def perform(self, stage: Stage, supervision: Supervision) -> None:
        self._meetings.get().setdefault(stage.name, _Meeting()).attend(stage, supervision)

    def share_of(self, last: Stage, supervision: Supervision) -> Iterator[Any]:
        return _share_of(last, self._last_tickets, supervision)


def _share_of(stage: Stage, tickets: _Counter, supervision: Supervision) -> Iterator[Any]:
    """Every lane goes through the same list of tasks. It draws a number, and skips to the task with that number."""
    wanted = tickets.add(1)
    for number, task in enumerate(stage.tasks(), 1):
        if number == wanted:
            yield from supervision.do_task(stage.do, task)
            wanted = tickets.add(1)


class _Meeting:
    """Where the lanes do one stage, and wait for each other."""

    def __init__(self) -> None:
        self._tickets, self._changed = _Counter(), threading.Condition()
        self._busy, self._is_finished = 0, False
        self._results: list[Any] = []

    def attend(self, stage: Stage, supervision: Supervision) -> None:
        """A lane's share ends only when every task is taken, so it need not wait for lanes that have yet to start."""
        with self._changed:
            self._busy += 1
        with supervision.watching():  # A failure must be known before the other lanes go on.
            self._results.extend(list(_share_of(stage, self._tickets, supervision)))
        with self._changed:
            self._busy -= 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._busy)
            if stage.finish and not self._is_finished and not supervision.stopped:
                self._is_finished = True
                with supervision.watching():
                    stage.finish(self._results)


# Worker processes, as the launcher sees them.


class _Processes:
    """loky starts them afresh, and unlike multiprocessing it does not run the caller's main module again."""

    def __init__(self, count: int) -> None:
        import loky

        context = loky.backend.get_context("loky")
        locks = [context.Lock() for _ in _Counters._fields]
        self._file = tempfile.NamedTemporaryFile(prefix="tokcore-", suffix=".tmp")  # noqa: SIM115
        self._file.truncate(8 * len(locks))
        self.counters, self._count = _Counters.mapped(self._file.name, locks), count
        # PYTHONSAFEPATH keeps a file such as random.py in the current folder from hiding Python's own at start-up.
        pool = loky.ProcessPoolExecutor(
            count,
            context=context,
            initializer=_start,
            initargs=(self._file.name, locks, os.getpid()),
            env={"PYTHONSAFEPATH": "1"},
        )
        self._pool = PerProcess.holding(pool)

    def run_pipelines(
        self, stages: Sequence[Stage], lanes: Sequence[int], cores: int, arguments: list[str], supervision: Supervision
    ) -> list[Any]:
        """`lanes` has the number of threads for each process. Gives the results of all, once all have ended."""
        results, pool = [], self._pool.get()
        for share in as_completed([pool.submit(_run_share, stages, threads, cores, arguments) for threads in lanes]):
            with supervision.watching(), _explaining_a_dead_worker():
                results += share.result()
        return results

    def taking_tasks_of(self, stages: Sequence[Stage]) -> list[Stage]:
        """The same stages, but a thread that gets a task has one of these processes do it."""
        for _ in range(self._count):  # They start now, and import the stages' code while the launcher imports Beam.
            self._pool.get().submit(len, [stage.do for stage in stages])
        return [stage._replace(do=partial(_hand_over, self._pool, stage.do)) for stage in stages]

    def close(self) -> None:
        with self._file:
            self._pool.get().shutdown()


def _hand_over(pool: PerProcess[Any], do: Callable[..., Any], *task_and_tick: Any) -> list[Any]:
    with _explaining_a_dead_worker():
        return pool.get().submit(_do_task, do, task_and_tick[:-1]).result()


@contextlib.contextmanager
def _explaining_a_dead_worker() -> Iterator[None]:
    from loky import BrokenProcessPool

    try:
        yield
    except BrokenProcessPool as error:
        raise TokcoreError(
            "A worker process was killed, or crashed. If memory ran out, use fewer --workers. Run again to go on."
        ) from error


# Inside a worker process.

_counters: _Counters  # Locks can be handed over only when a process starts.


def _start(path: str, locks: Sequence[Any], launcher: int) -> None:
    global _counters  # noqa: PLW0603
    _counters = _Counters.mapped(path, locks)
    process.take_over()
    process.show_only_steps()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which has us stop.
    os.dup2(2, 1)  # The launcher's stdout is for its result.
    sys.stdout = sys.stderr
    threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()


def _end_with(launcher: int) -> None:
    """Ends this worker if its launcher is killed, which frees the output at once, or if it is too slow to stop."""
    told_to_stop = math.inf
    while os.getppid() == launcher and time.monotonic() - told_to_stop < _PATIENCE_SECONDS:
        time.sleep(_ORPHAN_CHECK_SECONDS)
        if _counters.stop.value:
            told_to_stop = min(told_to_stop, time.monotonic())
    os.kill(os.getpid(), signal.SIGTERM)


def _run_share(stages: Sequence[Stage], threads: int, cores: int, beam_arguments: list[str]) -> list[Any]:
    import_beam_for_a_local_run()
    supervision = _LocalSupervision(_counters, threads, cores, EngineThreads(cores, cores * threads))
    results = run_pipeline(stages, supervision, beam_arguments)
    supervision.raise_first_error()
    return results


def _do_task(do: Callable[..., Iterable[Any] | None], task: tuple[Any, ...]) -> list[Any]:
    supervision, results = _LocalSupervision(_counters), list[Any]()
    # Such tasks run no code of a user's, and Arrow would take a third of a second to import pandas.
    with supervision.watching(), process.not_importing("pandas"):
        results += supervision.do_task(do, task)
    supervision.raise_first_error()
    return results
