"""The options that say what is done to records before they are tokenized."""

import json
import reprlib
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec.structs import force_setattr

from tokcore.core.errors import UsageError
from tokcore.core.options import Count, Group, Name, Options, Positive, build, option, options_of
from tokcore.steps import BUILT_IN

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Ratio = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Number = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]  # A manifest cannot hold NaN.


def require_order(options: Options, low: str, high: str) -> None:
    least, most = getattr(options, low), getattr(options, high)
    if least is not None and most is not None and least > most:
        raise UsageError(f"{low}={least} is above {high}={most}: nothing would pass.")


@dataclass(frozen=True)
class StepCall:
    """A step as the user asked for it. Nothing has been loaded yet."""

    use: str | Callable[..., Any]
    options: Mapping[str, Any]
    folder: str  # What its relative paths start from.
    untyped: bool = False  # Whether the options come from a command line, where every value is a string.


def read_step(given: Any, folder: str) -> StepCall:
    """Takes 'NAME key=value ...', a table with `use`, or a function."""
    if isinstance(given, StepCall):
        return given
    if isinstance(given, str):
        return _parse(given, folder)
    options = dict(given) if isinstance(given, Mapping) else {"use": given}
    use = options.pop("use", None)
    if not callable(use) and not (isinstance(use, str) and use):
        raise UsageError(f'The step {reprlib.repr(given)} names nothing to run. Give it a key such as use = "words".')
    return StepCall(use, options, folder)


def _parse(text: str, folder: str) -> StepCall:
    cure = "Write it as 'NAME key=value key=\"two words\"'."
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # A pattern keeps its backslashes and #.
    try:
        use, *words = lexer
    except ValueError:
        raise UsageError(f"The step {text!r} is empty, or has a quote that is not closed. {cure}") from None
    options: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals or key in options:
            raise UsageError(f"In the step {text!r}, {word!r} is no key=value, or repeats a key. {cure}")
        options[key] = value
    return StepCall(use, options, folder, untyped=True)


def built(group: type[Group], given: Mapping[str, Any]) -> Group:
    """A built-in step's options. On a command line, a list has commas between its items."""
    options = {key.replace("-", "_"): value for key, value in given.items()}
    for each in options_of(group):
        if each.is_list and isinstance(listed := options.get(each.name), str):
            options[each.name] = [item.strip() for item in listed.split(",")]
    return build(group, options, spell=str)


Listed = tuple[Name | bool | int | float, ...]


class Condition(Options, frozen=True, kw_only=True):
    field: Annotated[Name, option("the field to look at; a.b is b inside a", "F")]
    min: Annotated[Number | None, option("the lowest number to keep", "NUMBER")] = None
    max: Annotated[Number | None, option("the highest number to keep", "NUMBER")] = None
    equals: Annotated[Listed, option("the values to keep", "A,B")] = ()
    not_equals: Annotated[Listed, option("the values to drop", "A,B")] = ()
    keep_missing: Annotated[bool, option("keep the records that have no value")] = False

    def __post_init__(self) -> None:
        require_order(self, "min", "max")
        if not self.has_bounds and not self.equals and not self.not_equals:
            raise UsageError("Give a condition: min, max, equals or not_equals, as in field=score min=0.5.")
        for name in ("equals", "not_equals"):  # So that a job file and a command line define the same dataset.
            texts = {each if isinstance(each, str) else json.dumps(each) for each in getattr(self, name)}
            force_setattr(self, name, tuple(sorted(texts)))

    @property
    def has_bounds(self) -> bool:
        return self.min is not None or self.max is not None


def read_condition(given: Any, folder: str = "") -> Condition:
    """Takes 'field=F min=0.5', or a table with those keys."""
    if isinstance(given, Condition):
        return given
    try:
        if not isinstance(given, str | Mapping):
            raise UsageError("Write it as 'field=score min=0.5'.")
        options = read_step(f"where {given}" if isinstance(given, str) else {**given, "use": "where"}, folder).options
        return built(Condition, options)
    except UsageError as error:
        raise UsageError(f"--where cannot be {given!r}. {error}") from None


class StepOptions(Options, frozen=True, kw_only=True):
    """Steps (they run after reading, in the order given)"""

    steps: Annotated[
        tuple[StepCall, ...],
        option(
            "a built-in step, FILE.py:function or module:function; repeat it for more",
            "'NAME key=value ...'",
            each=("step", read_step),
        ),
    ] = ()

    @property
    def has_users_code(self) -> bool:
        return any(call.use not in list(BUILT_IN) for call in self.steps)


class WordLimits(Options, frozen=True, kw_only=True):
    """Filtering (white space divides words; in Chinese, Thai and the like, a syllable counts as a word)"""

    min_words: Annotated[Count | None, option("drop records with fewer words, as too_few_words", "N")] = None
    max_words: Annotated[Positive | None, option("drop records with more words, as too_many_words", "N")] = None
    max_word_chars: Annotated[
        Positive | None, option("drop records that have a word of more characters, as word_too_long", "N")
    ] = None

    def __post_init__(self) -> None:
        force_setattr(self, "min_words", self.min_words or None)  # 0 is no limit, so it defines the same dataset.
        if self.min_words and self.max_words and self.min_words > self.max_words:
            raise UsageError(f"--min-words {self.min_words} is above --max-words {self.max_words}: nothing would pass.")
