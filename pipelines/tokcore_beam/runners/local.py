"""Runs a job on this machine's cores: on threads, or in several processes where threads would wait for the GIL."""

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
from tokcore_beam import process
from tokcore_beam.runners.base import Graph, Progress, Round, Runner, Size, Work
from tokcore_beam.runners.beam_private import import_beam_for_a_local_run
from tokcore_beam.work import Guard, Item, Supervision

# What the workers of a local run share, be they threads or processes: a few counters, and the first error.

PATIENCE_SECONDS = 5  # With a step that is still busy with one record when the run has to stop.


class Cell(NamedTuple):
    """A 64-bit integer and its lock. Both may be of the kind that processes share."""

    number: Any
    lock: Any


class Counter:
    def __init__(self, cell: Cell | None = None) -> None:
        self._cell = PerProcess.holding(cell or Cell(ctypes.c_int64(), threading.Lock()))

    @property
    def value(self) -> int:
        return self._cell.get().number.value

    def add(self, amount: int) -> int:
        """Gives the sum."""
        number, lock = self._cell.get()
        with lock:
            number.value += amount
            return number.value

    def raise_flag(self) -> None:
        """Takes no lock, which a killed process may have left locked."""
        self._cell.get().number.value = 1


class _Stopped(BaseException):
    """Ends a worker whose run has failed elsewhere. It is no Exception, so that nothing on its way catches it."""


class Cancellation(Guard):
    """Keeps the first error, and has every worker wind down.

    No error reaches Beam, which would return at once while its other threads went on writing.
    """

    def __init__(self, flag: Counter) -> None:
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
class TicketLanes:
    """A lane draws a number, and skips to the item with that number."""

    count: int
    across_processes: Counter | None = None  # There is only one, so such a graph may have only one Spread.
    # Beam keeps only pickles of a graph, so the queues' counters are kept alive here.
    _counters: list[Counter] = field(default_factory=list)

    def new_queue(self) -> Callable[[Iterable[Item]], Iterator[Item]]:
        self._counters.append(self.across_processes or Counter())
        return partial(_drawn, self._counters[-1])


def _drawn(tickets: Counter, items: Iterable[Item]) -> Iterator[Item]:
    wanted = tickets.add(1)
    for number, item in enumerate(items, 1):
        if number == wanted:
            yield item
            wanted = tickets.add(1)


# Runs a graph on threads of this process, with no download and no socket.


def run_on_threads(graph: Graph, supervision: Supervision, beam_arguments: list[str]) -> list[Any]:
    """Gives the graph's results, once every thread has ended."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    # Beam's DirectRunner would download Prism, and its other modes listen on every interface.
    threads = supervision.lanes.count if supervision.lanes else 1
    options = PipelineOptions(beam_arguments, direct_running_mode="in_memory", direct_num_workers=threads)
    pipeline, results = beam.Pipeline(FnApiRunner(), options), PerProcess[list[Any]].holding([])
    _ = graph(pipeline, supervision) | "Collect" >> beam.Map(lambda result: results.get().append(result))
    pipeline.run().wait_until_finish()
    return results.get()


# Runs rounds on a pool of threads or processes.
#
# Beam's local runner could not share rounds between processes, and takes longer to start each than a small one lasts.


def run_rounds(rounds: Sequence[Round], submit: Callable[[Round, Any], Future[None]], guard: Guard) -> None:
    """Ends only when every item that was submitted has. The first error goes to `guard`."""
    for each in rounds:
        for item in as_completed([submit(each, item) for item in each.items()]):
            with guard.watching():
                item.result()
        guard.check()
        each.finish()


def do_item(do: Callable[[Supervision, Any], None], supervision: Supervision, item: Any) -> None:
    with supervision.guard.watching():
        supervision.guard.check()
        do(supervision, item)


def run_rounds_on_threads(rounds: Sequence[Round], supervision: Supervision, threads: int) -> list[Any]:
    with ThreadPoolExecutor(threads) as pool:
        run_rounds(rounds, lambda each, item: pool.submit(do_item, each.do, supervision, item), supervision.guard)
    return []


# Several processes. Each runs the same graph and takes its items by one shared count, or does items of rounds.

_ORPHAN_CHECK_SECONDS = 0.05


class _Cells(NamedTuple):
    stop: Cell
    done: Cell
    rejects: Cell
    tickets: Cell

    @classmethod
    def mapped(cls, path: str, locks: Sequence[Any]) -> "_Cells":
        """The numbers live in a small file that every process maps into its memory."""
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        return cls(*(Cell(ctypes.c_int64.from_buffer(memory, 8 * place), lock) for place, lock in enumerate(locks)))


class WorkerProcesses:
    """loky starts them afresh, and unlike multiprocessing it does not run the caller's main module again."""

    def __init__(self, lanes: Sequence[int], threads_a_call: int, beam_arguments: list[str]) -> None:
        """`lanes` has the number of threads for each process."""
        import loky

        context = loky.backend.get_context("loky")
        locks = [context.Lock() for _ in _Cells._fields]
        self._file = tempfile.NamedTemporaryFile(prefix="tokcore-", suffix=".tmp")  # noqa: SIM115
        self._file.truncate(8 * len(locks))
        cells = _Cells.mapped(self._file.name, locks)
        self.cancellation: Cancellation = _PoolCancellation(Counter(cells.stop))
        self.done = Counter(cells.done)
        self._lanes, self._shared = lanes, (threads_a_call, beam_arguments)
        # PYTHONSAFEPATH keeps a file such as random.py in the current folder from hiding Python's own at start-up.
        self._pool = loky.ProcessPoolExecutor(
            len(lanes),
            context=context,
            initializer=_start,
            initargs=(self._file.name, locks, os.getpid()),
            env={"PYTHONSAFEPATH": "1"},
        )

    def run(self, graph: Graph) -> list[Any]:
        """Gives the results of all the processes, once all have ended."""
        results = []
        with self._file, self._pool as pool:
            for share in as_completed([pool.submit(_run_share, graph, n, *self._shared) for n in self._lanes]):
                with self.cancellation.watching():
                    results += share.result()
        return results

    def run_rounds(self, rounds: Sequence[Round]) -> list[Any]:
        with self._file, self._pool as pool:
            run_rounds(rounds, lambda each, item: pool.submit(_do_item, each.do, item), self.cancellation)
        return []


class _PoolCancellation(Cancellation):
    def fail(self, error: BaseException) -> None:
        from loky import BrokenProcessPool

        if isinstance(error, BrokenProcessPool):
            cause = error
            error = TokcoreError(
                "A worker process was killed, or crashed. If memory ran out, use fewer --workers. Run again to go on."
            )
            error.__cause__ = cause
        super().fail(error)


_cells: _Cells  # In a worker. Locks can be handed over only when a process starts.


def _start(path: str, locks: Sequence[Any], launcher: int) -> None:
    global _cells  # noqa: PLW0603
    _cells = _Cells.mapped(path, locks)
    process.take_over()
    process.show_only_steps()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which has us stop.
    os.dup2(2, 1)  # The launcher's stdout is for its result.
    sys.stdout = sys.stderr
    threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()


def _end_with(launcher: int) -> None:
    """Ends this worker if its launcher is killed, which frees the output at once, or if it is too slow to stop."""
    told_to_stop = math.inf
    while os.getppid() == launcher and time.monotonic() - told_to_stop < PATIENCE_SECONDS:
        time.sleep(_ORPHAN_CHECK_SECONDS)
        if _cells.stop.number.value:
            told_to_stop = min(told_to_stop, time.monotonic())
    os.kill(os.getpid(), signal.SIGTERM)


def _run_share(graph: Graph, lanes: int, threads_a_call: int, beam_arguments: list[str]) -> list[Any]:
    import_beam_for_a_local_run()
    cancellation = Cancellation(Counter(_cells.stop))
    supervision = Supervision(
        guard=cancellation,
        advance=Counter(_cells.done).add,
        add_rejects=Counter(_cells.rejects).add,
        lanes=TicketLanes(lanes, Counter(_cells.tickets)),
        engine_threads=EngineThreads(threads_a_call, threads_a_call * lanes),
    )
    results = run_on_threads(graph, supervision, beam_arguments)
    cancellation.raise_first_error()
    return results


def _do_item(do: Callable[[Supervision, Any], None], item: Any) -> None:
    cancellation = Cancellation(Counter(_cells.stop))
    do_item(do, Supervision(cancellation, Counter(_cells.done).add), item)
    cancellation.raise_first_error()


THREADS_A_PROCESS = 2  # More would wait for the GIL on short records.
WORTH_A_PROCESS = 16 << 20  # Bytes of input: about what one gets through in the time that it takes to start.
WORTH_A_PROCESS_FOR_ROUNDS = 128 << 20  # Likewise for an export, which only moves ids about.
_POLL_SECONDS = 0.1


class LocalRunner(Runner):
    def __init__(self, workers: int, beam_arguments: Sequence[str], progress: Progress) -> None:
        for argument in beam_arguments:
            if argument.startswith(("--direct_running_mode", "--direct_num_workers")):
                raise UsageError(f"tokcore sets {argument.partition('=')[0]} itself. Use --workers.")
        self._workers, self._beam_arguments, self._progress = workers, list(beam_arguments), progress
        self._background = ThreadPoolExecutor(1)
        self._importing: Future[None] | None = None

    def expect(self, size: Size) -> None:
        """Beam is imported on one core while the job is planned, and its tokenizer loads, on another."""
        if len(self._lanes(size)) == 1 and not self._importing:
            self._importing = self._background.submit(import_beam_for_a_local_run)

    def close(self) -> None:
        self._background.shutdown()

    def _lanes(self, size: Size) -> list[int]:
        """The number of threads in each process."""
        threads = max(1, min(self._workers, size.pieces))
        most = -(-threads // (1 if size.holds_gil else THREADS_A_PROCESS)) if size.divisible else 1
        count = max(1, min(most, size.bytes // WORTH_A_PROCESS))
        return [(threads + index) // count for index in range(count)]

    def execute(self, work: Work) -> None:
        if work.rounds:
            work.commit(self._do_rounds(work))
            return
        lanes = self._lanes(work.size)
        # With fewer pieces than workers, the engine's own threads use the cores that are left.
        threads_a_call = self._workers // sum(lanes)
        if len(lanes) > 1:
            processes = WorkerProcesses(lanes, threads_a_call, self._beam_arguments)
            run, cancellation, done = partial(processes.run, work.graph), processes.cancellation, processes.done
        else:
            self._get_ready(work, EngineThreads(threads_a_call, self._workers))
            cancellation, done = Cancellation(Counter()), Counter()
            supervision = Supervision(cancellation, done.add, Counter().add, TicketLanes(lanes[0]))
            run = partial(run_on_threads, work.graph, supervision, self._beam_arguments)
        work.commit(self._follow(run, cancellation, done, work.size))

    def _do_rounds(self, work: Work) -> list[Any]:
        workers = min(self._workers, work.size.pieces)
        if workers > 1 and work.size.bytes >= WORTH_A_PROCESS_FOR_ROUNDS * workers:
            processes = WorkerProcesses([1] * workers, 1, self._beam_arguments)
            run, cancellation, done = partial(processes.run_rounds, work.rounds), processes.cancellation, processes.done
        else:
            cancellation, done = Cancellation(Counter()), Counter()
            run = partial(run_rounds_on_threads, work.rounds, Supervision(cancellation, done.add), workers)
        return self._follow(run, cancellation, done, work.size)

    def _get_ready(self, work: Work, threads: EngineThreads) -> None:
        self.expect(work.size)
        if work.warm_up:
            work.warm_up(threads if process.is_ours() else None)  # A limit would outlast the job.
        assert self._importing
        self._importing.result()
        process.settle()

    def _follow(self, run: Callable[[], list[Any]], cancellation: Cancellation, done: Counter, size: Size) -> list[Any]:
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
            ended.wait(PATIENCE_SECONDS if process.is_ours() else None)
        cancellation.raise_first_error()
        return results


def usable_cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return min(cores, -(-quota // period))
