"""Runs a pipeline on this machine's cores, with no download and no socket."""

import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from tokcore.errors import UsageError
from tokcore_beam.process import skip_unused_imports
from tokcore_beam.runners.choosing import Progress, Work
from tokcore_beam.watch import Watch, attach

_POLL_SECONDS = 0.1
_STOP_SECONDS = 2  # For the other workers to finish their block and clean up.


class LocalRunner:
    is_local = True

    def __init__(self, workers: int, beam_arguments: Sequence[str], progress: Progress) -> None:
        for argument in beam_arguments:
            if argument.startswith(("--direct_running_mode", "--direct_num_workers")):
                raise UsageError(f"tokcore sets {argument.partition('=')[0]} itself. Use --workers.")
        skip_unused_imports()
        self.workers, self._beam_arguments, self._progress = workers, beam_arguments, progress

    def check(self, paths: Sequence[str]) -> None:
        pass  # This machine reads whatever the launcher can.

    def execute(self, build: Callable[[Any], None], work: Work) -> None:
        watch = Watch(work.run or uuid.uuid4().hex, lanes=max(1, min(self.workers, work.pieces)), stops=True)
        board = watch.board
        with self._progress(work.size) as report:
            pipeline = self._pipeline(watch)
            build(pipeline)
            # Beam gets a thread of its own, since it would turn Ctrl-C into a RuntimeError and wait for every worker.
            running = threading.Thread(target=_run, args=(pipeline, watch), daemon=True)
            running.start()
            try:
                while running.is_alive() and not board.failure:
                    running.join(_POLL_SECONDS)
                    report(board.done)
            except BaseException as interruption:
                board.fail(interruption)
            running.join(_STOP_SECONDS)
        if board.failure:
            raise board.failure
        watch.forget()

    def _pipeline(self, watch: Watch) -> Any:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        # Beam's DirectRunner would download Prism, and its other modes listen on every interface.
        options = PipelineOptions(
            list(self._beam_arguments), direct_running_mode="in_memory", direct_num_workers=watch.lanes
        )
        pipeline = beam.Pipeline(FnApiRunner(), options)
        attach(pipeline, watch)
        return pipeline


def _run(pipeline: Any, watch: Watch) -> None:
    try:
        pipeline.run().wait_until_finish()
    except BaseException as error:
        watch.board.fail(error)
