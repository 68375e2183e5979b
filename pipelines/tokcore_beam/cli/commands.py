"""Every command but `versions`. Each imports its work only when it is called, and prints what that gives."""

import contextlib
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

import tokcore
from tokcore.core.errors import UsageError
from tokcore.core.options import Options
from tokcore.export.options import ExportRequest
from tokcore.run.options import RunRequest
from tokcore.tools import options
from tokcore_beam import api
from tokcore_beam.cli.flags import Command
from tokcore_beam.cli.terminal import print_json, print_warnings, progress_for, show
from tokcore_beam.jobs.call import Call


def _quietly(do: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.redirect_stdout(sys.stderr):  # A step's prints must not get into the result.
        return do(*arguments)


def _job(call: Call) -> None:
    result = _quietly(api.carry_out, call, partial(progress_for, call))
    show(result, call, even_if_quiet=result.status == "planned")


def _count(call: Call) -> None:
    result = _quietly(api.carry_out, call, partial(progress_for, call))
    if call.display.json:
        about = msgspec.to_builtins(result)
        figures = about.pop("summary") or {}
        print_json(about | figures)
    else:
        show(result, call)


def _preview(call: Call) -> None:
    show(_quietly(api.carry_out_preview, call), call, even_if_quiet=True)


def _find(call: Call) -> None:
    show(tokcore.find(**msgspec.structs.asdict(call.options)), call, even_if_quiet=True)


def _why(call: Call) -> None:
    show(tokcore.why(**msgspec.structs.asdict(call.options)), call, even_if_quiet=True)


def _inspect(call: Call) -> None:
    from tokcore.tools.dropped import Drops
    from tokcore.tools.overview import carry_out

    if not (isinstance(found := carry_out(call.options), Drops) and call.display.json):
        show(found, call, even_if_quiet=True)
        return
    # One object, a drop at a time, since there may be more of them than memory holds.
    print(json.dumps(msgspec.to_builtins(msgspec.structs.replace(found, dropped=[]))).removesuffix("]}"), end="")
    try:
        for number, drop in enumerate(found.dropped):
            print((", " if number else "") + json.dumps(msgspec.to_builtins(drop)), end="")
        print("]}", end="")
    finally:
        print()  # An error's own object then has a line to itself.


def _verify(call: Call) -> int:
    from tokcore.tools.verify import carry_out

    if result := _quietly(carry_out, call.options):
        show(result, call)
        return 0
    show(result, call._replace(display=msgspec.structs.replace(call.display, quiet=True)))
    print_warnings(paragraph.title for paragraph in result.paragraphs())  # Faults go to stderr.
    return 1


def _elmo(call: Call) -> None:
    from tokcore_beam.jobs.lifecycle import perform
    from tokcore_beam.jobs.tools import ElmoJob

    if call.running.no_wait:
        raise UsageError("tokcore elmo must see its job to the end. Leave out --no-wait.")
    show(perform(ElmoJob(call.options), call, progress_for(call, "Encoding")), call)


def _about_a_dataset(request: type[Options], main: Callable[[Call], int | None], *more: str) -> Command:
    return Command(request, main, ("dataset", *more), runs_a_pipeline=False)


BUILD = Command(options.BuildRequest, _job, ("recipe",))
RUN = Command(RunRequest, _job)
EXPORT = Command(ExportRequest, _job, ("datasets",))
PREVIEW = Command(options.PreviewRequest, _preview)
INSPECT = _about_a_dataset(options.InspectRequest, _inspect)
FIND = _about_a_dataset(options.FindRequest, _find, "phrase")
WHY = _about_a_dataset(options.WhyRequest, _why)
VERIFY = _about_a_dataset(options.VerifyRequest, _verify)
TRAIN_TOKENIZER = Command(options.TrainRequest, _count)
VOCAB = Command(options.VocabRequest, _count)
ELMO = Command(options.ElmoRequest, _elmo)
