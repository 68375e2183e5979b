"""Hands a pipeline to any of Beam's other runners."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from tokcore.errors import TokcoreError, UsageError, cause_of
from tokcore.output import lease
from tokcore_beam.runners.choosing import Progress, RunnerOptions, Work
from tokcore_beam.watch import Watch, attach


class ClusterRunner:
    is_local = False

    def __init__(self, options: RunnerOptions, beam_arguments: Sequence[str], progress: Progress) -> None:
        self._options, self._beam_arguments, self._progress = options, beam_arguments, progress
        self.workers = options.workers or 1

    def check(self, paths: Sequence[str]) -> None:
        pass

    def execute(self, build: Callable[[Any], None], work: Work) -> str | None:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        try:
            pipeline = beam.Pipeline(self._options.runner, PipelineOptions(list(self._beam_arguments)))
        except ValueError as error:
            raise UsageError(f"Cannot use --runner {self._options.runner}: {cause_of(error)}.") from error
        attach(pipeline, Watch(work.run or uuid.uuid4().hex, leased=work.folder))
        build(pipeline)
        if work.folder:
            lease.hand_to_cluster(work.folder, work.run)
        try:
            result = pipeline.run()
            if self._options.no_wait:
                return self._options.runner
            result.wait_until_finish()
        except Exception as error:
            if work.folder:
                lease.release(work.folder, work.run)
            raise TokcoreError(f"The job failed: {cause_of(error)}.") from error
        return None
