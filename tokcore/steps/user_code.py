"""A user's code: how it is told from tokcore's and the libraries', how it travels, and how its errors are shown."""

import os
import sysconfig
import traceback
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tokcore.core.errors import TokcoreError, cause_of

Error = TypeVar("Error", bound=TokcoreError)
TOKCORE_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"

# Set while a step runs on this thread. A slow step calls it now and then; it raises if the run should stop.
checkpoint: ContextVar[Callable[[], None] | None] = ContextVar("checkpoint", default=None)


@cache
def is_library(path: str) -> bool:
    """Whether a file is Python's, tokcore's or an installed package's, and so not the user's own."""
    in_python = path.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return (
        in_python
        or path.startswith(TOKCORE_FOLDER)
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    )


class Code(NamedTuple):
    """A user's function in a form that can travel to a worker."""

    use: str  # The same wherever the user's project lies.
    name: str
    sha256: str
    load: Callable[[], Callable[..., Any]]  # It pickles, and gives the function on any worker.
    folder: str  # Where the files beside it are.
    modules: Collection[str]  # The paths of those that the hash covers.
    strings: Collection[str]  # Those that are written in it. Some may name files.
    # Makes the next `load` give a function that has seen no record. None if it is an installed package's.
    unload: Callable[[], None] | None


def blamed(kind: type[Error], subject: str, error: BaseException, cure: str) -> Error:
    """An error that says what the user's code raised. Its note is the traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((TOKCORE_FOLDER, "<frozen ")):
        frames = frames.tb_next
    own = [frame for frame in traceback.extract_tb(frames) if not is_library(frame.filename)]
    where = f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})" if own else ""
    what = f"{type(error).__name__}: {cause_of(error)}" if str(error) else type(error).__name__
    result = kind(f"{subject} raised {what}{where}. {cure}")
    result.add_note("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    return result
