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
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tokcore.core.errors import TokcoreError, UsageError
from tokcore.core.runtime import EngineThreads, PerProcess
from tokcore.core.stage import Stage
from tokcore_beam import process
from tokcore_beam.runners.base import Progress, Runner
from tokcore_beam.runners.beam_private import import_beam_for_a_local_run
from tokcore_beam.work import Guard, Meeting, Queue, Size, Supervision, Work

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
        # With fewer pieces than workers, the engine's own threads use the cores that are left.
        threads_a_call = self._workers // sum(lanes)
        if len(lanes) > 1:
            results = self._in_several_pipelines(work, lanes, threads_a_call)
        else:
            results = self._in_one_pipeline(work, lanes[0], threads_a_call)
        if finish := work.stages[-1].finish:
            finish(results)

    def _in_several_pipelines(self, work: Work, lanes: Sequence[int], threads_a_call: int) -> list[Any]:
        stages = [stage._replace(finish=None) for stage in work.stages]
        with contextlib.closing(_Processes(len(lanes))) as processes:
            run = partial(processes.run_pipelines, stages, lanes, threads_a_call, self._beam_arguments)
            return self._follow(run, processes.cancellation, processes.counters.done, work.size)

    def _in_one_pipeline(self, work: Work, threads: int, threads_a_call: int) -> list[Any]:
        stages, counters = work.stages, _Counters.for_threads()
        is_large = threads > 1 and work.size.bytes >= WORTH_A_PROCESS_FOR_TASKS * threads
        with contextlib.ExitStack() as stack:
            if is_large and not any(stage.through for stage in stages):
                processes = stack.enter_context(contextlib.closing(_Processes(threads)))
                stages, counters = processes.taking_tasks_of(stages), processes.counters
            self._get_ready(work, EngineThreads(threads_a_call, self._workers))
            cancellation = _Cancellation(counters.stop)
            supervision = counters.supervision(cancellation, threads, threads_a_call)
            run = partial(run_pipeline, stages, supervision, self._beam_arguments)
            return self._follow(run, cancellation, counters.done, work.size)

    def _get_ready(self, work: Work, threads: EngineThreads) -> None:
        self.expect()
        if work.warm_up:
            work.warm_up(threads if process.is_ours() else None)  # A limit would outlast the job.
        assert self._importing
        self._importing.result()
        process.settle()

    def _follow(
        self, run: Callable[[], list[Any]], cancellation: "_Cancellation", done: "_Counter", size: Size
    ) -> list[Any]:
        """Returns or raises only when no worker can write any more."""
        results: list[Any] = []
        ended = threading.Event()

        def run_to_the_end() -> None:
            with cancellation.watching():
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
            cancellation.fail(interruption)
            # A step that returns later finds the run stopped. Only a process that is about to end leaves it behind.
            ended.wait(_PATIENCE_SECONDS if process.is_ours() else None)
        cancellation.raise_first_error()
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
    tickets: _Counter  # For the tasks of the first stage. So several pipelines can share only a job of one stage.

    @classmethod
    def for_threads(cls) -> "_Counters":
        return cls(*(_Counter() for _ in cls._fields))

    @classmethod
    def mapped(cls, path: str, locks: Sequence[Any]) -> "_Counters":
        """The numbers live in a small file that every process maps into its memory."""
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        return cls(*(_Counter(ctypes.c_int64.from_buffer(memory, 8 * n), lock) for n, lock in enumerate(locks)))

    def supervision(
        self, guard: Guard, lanes: int, cores: int = 1, threads: EngineThreads | None = None
    ) -> Supervision:
        return Supervision(
            guard, self.done.add, self.rejects.add, _TicketLanes(lanes, guard, self.tickets), threads, cores
        )


class _Stopped(BaseException):
    """Ends a worker whose run has failed elsewhere. It is no Exception, so that nothing on its way catches it."""


class _Cancellation(Guard):
    """Keeps the first error, and has every worker wind down.

    No error reaches Beam, which would return at once while its other threads went on writing.
    """

    def __init__(self, flag: _Counter) -> None:
        self._flag, self._errors = flag, PerProcess[list[BaseException]].holding([])

    @property
    def stopped(self) -> bool:
        return bool(self._flag.value)

    def check(self) -> None:
        if self._flag.value:
            raise _Stopped

    def fail(self, error: BaseException) -> None:
        self._errors.get().append(error)
        self._flag.raise_flag()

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


@dataclass(frozen=True)
class _TicketLanes:
    """A lane draws a number, and skips to the item with that number."""

    count: int
    guard: Guard
    first_tickets: _Counter
    _kept_alive: list[object] = field(default_factory=list)  # Beam keeps only pickles of a graph.

    def new_queue(self) -> Queue:
        self._kept_alive.append(tickets := _Counter() if self._kept_alive else self.first_tickets)
        return partial(_drawn, tickets)

    def new_meeting(self) -> Meeting:
        self._kept_alive.append(state := PerProcess(_MeetingState))
        return partial(_meet, state, self.guard)


def _drawn(tickets: _Counter, items: Iterable[Any]) -> Iterator[Any]:
    wanted = tickets.add(1)
    for number, item in enumerate(items, 1):
        if number == wanted:
            yield item
            wanted = tickets.add(1)


@dataclass
class _MeetingState:
    busy: int = 0  # Lanes that are still at work.
    is_finished: bool = False
    results: list[Any] = field(default_factory=list)
    changed: threading.Condition = field(default_factory=threading.Condition)


def _meet(
    shared: PerProcess[_MeetingState],
    guard: Guard,
    work: Callable[[], Iterable[Any]],
    finish: Callable[..., None] | None,
) -> None:
    """A lane's work ends only when every task is taken, so it need not wait for lanes that Beam has yet to start."""
    state = shared.get()
    with state.changed:
        state.busy += 1
    with guard.watching():  # A failure must be known before the other lanes go on.
        state.results.extend(list(work()))
    with state.changed:
        state.busy -= 1
        state.changed.notify_all()
        state.changed.wait_for(lambda: not state.busy)
        if finish and not state.is_finished and not guard.stopped:
            state.is_finished = True
            with guard.watching():
                finish(state.results)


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
        self.cancellation = _Cancellation(self.counters.stop)

    def run_pipelines(
        self, stages: Sequence[Stage], lanes: Sequence[int], threads_a_call: int, beam_arguments: list[str]
    ) -> list[Any]:
        """`lanes` has the number of threads for each process. Gives the results of all, once all have ended."""
        results, pool = [], self._pool.get()
        for share in as_completed([pool.submit(_run_share, stages, n, threads_a_call, beam_arguments) for n in lanes]):
            with self.cancellation.watching(), _explaining_a_dead_worker():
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


def _run_share(stages: Sequence[Stage], lanes: int, threads_a_call: int, beam_arguments: list[str]) -> list[Any]:
    import_beam_for_a_local_run()
    cancellation, threads = _Cancellation(_counters.stop), EngineThreads(threads_a_call, threads_a_call * lanes)
    results = run_pipeline(stages, _counters.supervision(cancellation, lanes, threads_a_call, threads), beam_arguments)
    cancellation.raise_first_error()
    return results


def _do_task(do: Callable[..., Iterable[Any] | None], task: tuple[Any, ...]) -> list[Any]:
    cancellation, results = _Cancellation(_counters.stop), list[Any]()
    # Such tasks run no code of a user's, and Arrow would take a third of a second to import pandas.
    with cancellation.watching(), process.not_importing("pandas"):
        results += do(*task, _counters.supervision(cancellation, 1).tick) or ()
    cancellation.raise_first_error()
    return results
