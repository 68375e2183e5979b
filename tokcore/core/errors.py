"""The errors that users are meant to read, and helpers for their wording."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Iterator


class TokcoreError(Exception):
    """The data or the run failed. The message says what, where, and what to do."""

    exit_code = 1


class UsageError(TokcoreError, ValueError):
    """The call was wrong: an option, an argument or a tokenizer."""

    exit_code = 2


class InputError(TokcoreError):
    """An input file cannot be read as it is."""


class DatasetError(TokcoreError):
    """A dataset is missing, damaged or in use."""


class StorageError(TokcoreError):
    """A disk or an object store refused."""


class StepError(TokcoreError):
    """A user's step failed. The error's note is the user's own traceback."""


@contextlib.contextmanager
def as_tokcore_errors() -> Iterator[None]:
    """For public functions. A full disk or a lack of memory is no bug, so it gets a message with a cure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise StorageError(f"{cause_of(error)}{where}. Mend that and run again.") from error
    except MemoryError as error:
        raise TokcoreError("Out of memory. Use fewer --workers, or a lower --max-record-bytes.") from error


def suggestion(name: str, known: Iterable[str], likeness: float = 0.6, prefix: str = "") -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=likeness)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Escapes whatever a terminal would act on or hide, so that users' text stays text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def cited(text: str) -> str:
    """Marks a part of a message that quotes a record. It is left out where a step, such as redaction, may hide that."""
    return f"\x02{printable(text)}\x03"


def with_citations(message: str) -> str:
    """The message with its cited parts, and without their marks."""
    return re.sub("[\x02\x03]", "", message)


def without_citations(message: str) -> str:
    return re.sub("\x02.*?\x03", "(not shown)", message)


def size(count: float) -> str:
    """Of bytes, for a message."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.0f} {unit}" if unit == "bytes" or count >= 99.95 else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def short(path: str) -> str:
    """Relative to the current folder, if it is below that."""
    return path.removeprefix(os.getcwd() + os.sep)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cause_of(error: BaseException) -> str:
    """A library's error as a short phrase to put inside one of ours."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return (text.strip().splitlines() or [type(error).__name__])[0][:300].rstrip(".")
