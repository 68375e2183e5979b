"""The arguments of a user's function: how a step's options and fields are fitted to its parameters."""

import contextlib
import dis
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from itertools import pairwise
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import msgspec

from tokcore.core.errors import UsageError, cause_of, suggestion
from tokcore.core.options import Positive, that_are_set
from tokcore.steps.added_fields import read_declaration
from tokcore.steps.options import StepCall
from tokcore.steps.step import StepFile

_USUAL_BATCH = 64
_COLLECTIONS = (list, tuple, set, frozenset)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)

# What the first parameter gets. One that is called `texts` and has no annotation gets one text, perhaps by mistake.
Takes = Literal["text", "doubtful", "batch", "block"]


class Arguments(NamedTuple):
    takes: Takes
    options: dict[str, Any]
    files: dict[str, StepFile]
    fields: dict[str, str]  # Each keyword, and the input field that it is given.
    assume_stable: bool  # Whether servers, programs and environment variables never change its results.
    reach: Literal["text", "all"] | None
    adds: dict[str, str] | None  # None unless the user has declared them.
    batch_size: int
    settings: dict[str, Any]  # What the manifest records of all these, as JSON would hold it.


def fit_arguments(function: Callable[..., Any], call: StepCall) -> Arguments:
    """Refuses a misfit before any work. The caller puts the step's name in front of each message."""
    first, named, takes_any = _parameters_of(function)
    takes = _what_it_takes(first)
    given = {key.replace("-", "_"): value for key, value in call.options.items()}

    # These options are meant for tokcore. The function gets `reach` or `adds` instead if it has such a parameter.
    fields = _keywords_of(_field_names(given.pop("fields", ())), named, takes_any)
    is_stable = _converted("assume_stable", given.pop("assume_stable", False), bool, call.untyped)
    reach = None if "reach" in named else given.pop("reach", None)
    if reach not in (None, "text", "all"):
        raise UsageError(f"cannot take reach={reach}. Give reach=text, or reach=all.")
    adds = None if "adds" in named or "adds" not in given else read_declaration(given.pop("adds"))
    if adds is None and takes != "block" and _cannot_return_fields(function):
        adds = {}
    size = None
    if takes == "batch" and "batch_size" in given:  # A parameter of that name gets it too.
        size = given["batch_size"] if "batch_size" in named else given.pop("batch_size")
        try:
            size = msgspec.convert(size, Positive, strict=False)
        except msgspec.ValidationError:
            raise UsageError(f"cannot take batch_size={size}. Give a whole number of at least 1.") from None

    for key in [*given, *fields]:
        if key == first.name or (key in given and key in fields):
            raise UsageError(f"would get {key} twice. Rename its parameter, or leave one out.")
        if key not in named and not takes_any:
            what = f"the field {fields[key]}" if key in fields else "that option"
            hint = suggestion(key, named) or f" It takes {', '.join(named) or 'only the text'}."
            raise UsageError(f"has no parameter {key} for {what}.{hint}")
    for name, parameter in named.items():
        if parameter.default is Parameter.empty and name not in given and name not in fields:
            raise UsageError(f"needs {name}. Give {name}=VALUE, or fields={name} if it is a field of the records.")

    types = {key: _type_of(named[key], function) if key in named else Any for key in given}
    files = {key: _file(key, given[key], call.folder) for key in given if types[key] in (Path, Path | None)}
    options = {key: _converted(key, given[key], types[key], call.untyped) for key in given if key not in files}
    settings = _as_json(options) | that_are_set({"reach": reach, "batch_size": size, "adds": adds})
    return Arguments(takes, options, files, fields, is_stable, reach, adds, size or _USUAL_BATCH, settings)


def _parameters_of(function: Callable[..., Any]) -> tuple[Parameter, dict[str, Parameter], bool]:
    """The first, the others that can be given by name, and whether it takes any other keyword too."""
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise UsageError("must return its result. Make it a plain function, with no async and no yield.")
    try:
        first, *others = inspect.signature(function).parameters.values()
    except ValueError:  # Also what a built-in function with no signature gives.
        raise UsageError("has no parameter that tokcore can see. Write it as def step(text): ...") from None
    if first.kind not in _POSITIONAL:
        raise UsageError("must take the text as its first argument.")
    if first.name == "block" and first.annotation is Parameter.empty:
        raise UsageError("does not say what `block` is. Annotate it as tokcore.Block, or as str for one text.")
    named = {each.name: each for each in others if each.kind in _NAMED}
    return first, named, any(each.kind is Parameter.VAR_KEYWORD for each in others)


def _what_it_takes(first: Parameter) -> Takes:
    annotation = str(first.annotation)
    if re.search(r"\bBlock\b", annotation):
        return "block"
    if re.fullmatch(r"(<class '|[\w.]+\.)?(list|List|Sequence)(\[str\]|'>)?", annotation):
        return "batch"
    return "doubtful" if first.name in ("texts", "batch") and first.annotation is Parameter.empty else "text"


def _cannot_return_fields(function: Callable[..., Any]) -> bool:
    """As its annotation tells, which spares it a trial."""
    words = re.findall(r"\w+", str(inspect.signature(function).return_annotation))
    return {"class", "typing", "Optional", "list", "str", "bool", "None"}.issuperset(words) and words[-1] != "list"


def may_rewrite(function: Callable[..., Any]) -> bool:
    """Whether its code has the shape of a mask that passes a clean text by, as in `scrub(text) if found else True`."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None or re.fullmatch(r"(<class ')?bool('>)?", str(inspect.signature(function).return_annotation)):
        return False
    returned = list(_returned_by(code))
    passes = any(each.argval is True for each in returned)
    return "with_texts" in code.co_names or (passes and not all(map(_is_verdict, returned)))


def _returned_by(code: CodeType) -> Iterator[dis.Instruction]:
    """The last instruction of each expression that it returns."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("COPY", "TO_BOOL")]
    returns = {each.offset for each in instructions if each.opname == "RETURN_VALUE"}
    yield from (each for each in instructions if each.opname == "RETURN_CONST")
    for each, following in pairwise(instructions):
        if following.offset in returns or (following.opcode in dis.hasjrel and following.argval in returns):
            yield each


def _is_verdict(last: dis.Instruction) -> bool:
    if last.opcode in dis.hasconst:
        return not isinstance(last.argval, str)
    return last.opname in ("COMPARE_OP", "CONTAINS_OP", "IS_OP", "UNARY_NOT", "BUILD_MAP", "BUILD_CONST_KEY_MAP")


def _file(key: str, path: Any, folder: str) -> StepFile:
    try:
        return StepFile.at(str(path), folder)
    except UsageError as error:
        raise UsageError(f"cannot take {key}={path}. {error}") from None


def _field_names(given: Any) -> Sequence[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name.strip() for name in names):
        raise UsageError(f"cannot have the fields {given!r}. Give their names, as in fields=author,year.")
    return list(dict.fromkeys(name.strip() for name in names))


def _keywords_of(fields: Sequence[str], named: Mapping[str, Parameter], takes_any: bool) -> dict[str, str]:
    """The field meta.lang goes to the parameter meta_lang, or else to lang."""
    keywords: dict[str, str] = {}
    for field in fields:
        spellings = [re.sub(r"\W", "_", each) for each in (field, field.rpartition(".")[2])]
        keyword = next((each for each in spellings if each in named), field if takes_any else spellings[0])
        if keywords.setdefault(keyword, field) != field:
            raise UsageError(
                f"would get both {keywords[keyword]} and {field} as {keyword}. Give it a parameter for each."
            )
    return keywords


def _type_of(parameter: Parameter, function: Callable[..., Any]) -> Any:
    """By its annotation, or else by its default."""
    if parameter.annotation is not Parameter.empty:
        scope = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
        with contextlib.suppress(NameError):  # A name that is imported only for a type checker.
            return typing.get_type_hints(SimpleNamespace(__annotations__={"it": parameter.annotation}), scope)["it"]
    kind = type(parameter.default)
    if kind in (int, float):
        return int | float
    return kind if kind in (bool, str, *_COLLECTIONS) else Any


def _converted(key: str, value: Any, kind: Any, untyped: bool) -> Any:
    if untyped and kind is Any:
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(value.lower(), type=bool | int | float)
    if untyped and any(_is_collection(each) for each in (kind, *typing.get_args(kind)[:1])):
        value = value.split(",") if value else []
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, TypeError):
        expected = getattr(kind, "__name__", kind) if not typing.get_args(kind) else kind
        raise UsageError(f"cannot take {key}={value!r}: its parameter is {expected}.") from None


def _is_collection(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    return origin in _COLLECTIONS or origin is Sequence


def _as_json(options: dict[str, Any]) -> dict[str, Any]:
    # JSON would make null of both infinities.
    plain = {key: str(v) if isinstance(v, float) and not math.isfinite(v) else v for key, v in options.items()}
    try:
        # A table's order can matter to a step, and the definition's hash sorts keys, so a table is kept as pairs.
        plain = {key: list(value.items()) if isinstance(value, dict) else value for key, value in plain.items()}
        return msgspec.json.decode(msgspec.json.encode(plain, order="deterministic"))
    except TypeError as error:
        raise UsageError(
            f"has an option that the manifest cannot hold ({cause_of(error)}). Bind it with functools.partial."
        ) from None
