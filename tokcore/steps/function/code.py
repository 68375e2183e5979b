"""A user's function in a form that travels, and errors that show the user's own lines."""

import os
import traceback
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from tokcore.core.errors import TokcoreError, cause_of
from tokcore.steps.context import TOKCORE_FOLDER, is_library

Error = TypeVar("Error", bound=TokcoreError)


class Code(NamedTuple):
    use: str  # The same wherever the user's project lies.
    name: str
    sha256: str
    load: Callable[[], Callable[..., Any]]  # It pickles, and gives the function on any worker.
    folder: str  # Where the files beside it are.
    modules: Collection[str]  # The paths of those that the hash covers.
    strings: Collection[str]  # Those that are written in it. Some may name files.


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
