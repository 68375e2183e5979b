"""A user's function as a step: fits options and fields to its parameters, and calls it on each record or block."""

import contextlib
import inspect
import math
import os
import re
import reprlib
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import Block
from tokcore.core.counts import Notes, Read
from tokcore.core.errors import StepError, UsageError, cause_of, suggestion
from tokcore.core.options import that_are_set
from tokcore.core.runtime import PerProcess
from tokcore.steps.function.source import named_files
from tokcore.steps.function.watcher import MOST_READS, Watcher, as_written, short_name, state_of
from tokcore.steps.options import StepCall
from tokcore.steps.step import Apply, Step, StepFile, field_values, place_of, typed_field
from tokcore.steps.user_code import Code, blamed, checkpoint

_CURE = "Mend the step or the record, and run again."
_COLLECTIONS = (list, tuple, set, frozenset)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class _Arguments(NamedTuple):
    takes_block: bool
    options: dict[str, Any]
    files: dict[str, StepFile]
    fields: dict[str, str]  # Each keyword, and the input field that it is given.
    assume_stable: bool  # Whether servers, programs and environment variables never change its results.
    reach: Literal["text", "all"] | None


def _fit_arguments(function: Callable[..., Any], call: StepCall) -> _Arguments:
    """Refuses a misfit before any work. The caller puts the step's name in front of each message."""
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
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in others)
    given = {key if key == "fields" else key.replace("-", "_"): value for key, value in call.options.items()}
    fields = _keywords_of(_field_names(given.pop("fields", ())), named, takes_any)
    is_stable = _converted("assume_stable", given.pop("assume_stable", False), bool, call.untyped)
    reach = None if "reach" in named else given.pop("reach", None)
    if reach not in (None, "text", "all"):
        raise UsageError(f"cannot take reach={reach}. Give reach=text, or reach=all.")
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
    takes_block = re.search(r"\bBlock\b", str(first.annotation)) is not None
    return _Arguments(takes_block, options, files, fields, is_stable, reach)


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
    return int | float if kind in (int, float) else kind if kind in (bool, str, *_COLLECTIONS) else Any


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


class FunctionStep(Step):
    def __init__(self, code: Code, call: StepCall) -> None:
        self.use, self.name, self._sha256 = code.use, code.name, code.sha256
        self.key, self.folder = f"{code.use} {code.sha256[:8]}", code.folder
        self._watcher = PerProcess(partial(Watcher, self.key, code.folder, code.modules))
        self._function = PerProcess(partial(_load, code.load, self._watcher))
        function = self._function.get()
        try:
            arguments = _fit_arguments(function, call)
            self._takes_block, self._options, self.files, self._keywords, self.assume_stable, self.reach = arguments
            self._settings = _as_json(self._options) | that_are_set({"reach": self.reach})
        except UsageError as error:
            raise UsageError(f"The step {self.use} {error}") from None
        self.fields = list(self._keywords.values())
        self.holds_gil = not self._takes_block
        self.named = self._named_by(code, call)

    def _named_by(self, code: Code, call: StepCall) -> tuple[Read, ...]:
        values = (each if isinstance(each, list) else [each] for each in self._settings.values())
        strings = [*code.strings, *(each for listed in values for each in listed if isinstance(each, str))]
        own = (os.path.dirname(each) for each in code.modules if each.startswith(code.folder))
        paths = named_files(strings, [code.folder, *own, os.getcwd(), os.path.abspath(call.folder)])
        names = [short_name(path, code.folder) for path in paths[:MOST_READS]]
        return tuple(Read(self.key, "named", name, state_of("file", name, code.folder)) for name in names)

    def settings(self) -> dict[str, Any]:
        return self._settings

    def fingerprint(self) -> str:
        return self._sha256

    def set_up(self, files: Mapping[str, str]) -> Apply:
        function = partial(self._function.get(), **self._options, **{key: Path(path) for key, path in files.items()})
        apply = self._on_block if self._takes_block else self._on_each_record
        watcher = self._watcher.get()
        watcher.passed = set(files.values())

        def watched(block: Block) -> Block:
            with watcher.watching():
                block = apply(function, block) if block.records else block
            reads = watcher.reads()
            named = (read for read in self.named if as_written(self.key, read.name) not in reads)
            return block.noting(Notes(reads=(*named, *reads)))

        return watched

    def _on_each_record(self, function: Callable[..., Any], block: Block) -> Block:
        texts = block.texts.to_pylist()
        fields = {keyword: field_values(block, name) for keyword, name in self._keywords.items()}
        wanted, changed, check = np.ones(len(texts), bool), False, checkpoint.get() or (lambda: None)
        for row, text in enumerate(texts):
            check()
            try:
                result = (
                    function(text, **{key: values[row] for key, values in fields.items()}) if fields else function(text)
                )
            except (Exception, SystemExit) as error:
                raise blamed(StepError, self._at(block, row), error, _CURE) from error
            if isinstance(result, str):
                texts[row], changed = result, True
            elif result is None or isinstance(result, bool | np.bool_):
                wanted[row] = bool(result)
            else:
                raise StepError(
                    f"{self._at(block, row)} returned {reprlib.repr(result)}. "
                    "Return a string to replace the text, True to keep it, or False or None to drop it."
                )
        return (block.with_texts(texts) if changed else block).drop({self.name: ~wanted})

    def _on_block(self, function: Callable[..., Any], block: Block) -> Block:
        try:
            fields = {keyword: _field_array(block, name) for keyword, name in self._keywords.items()}
        except (pa.ArrowException, OverflowError) as error:
            raise StepError(
                f"{self._across(block)} gets a field whose values have no one type ({cause_of(error)}). "
                "Mend the records, or have the step take one text at a time."
            ) from None
        try:
            result = function(block, **fields)
        except (Exception, SystemExit) as error:
            raise blamed(StepError, self._across(block), error, _CURE) from error
        if not isinstance(result, Block):
            raise StepError(f"{self._across(block)} returned {reprlib.repr(result)}. Return a Block, as keep does.")
        return result

    def _at(self, block: Block, row: int) -> str:
        return f"{place_of(block, row)}: the step {self.use}"

    def _across(self, block: Block) -> str:
        first, last = place_of(block, 0), place_of(block, len(block.records) - 1)
        return f"{first}{f' to {last}' if last != first else ''}: the step {self.use}"


def _field_array(block: Block, name: str) -> pa.Array:
    typed = typed_field(block, name)
    return pa.array(field_values(block, name)) if typed is None else typed


def _load(load: Callable[[], Callable[..., Any]], watcher: PerProcess[Watcher]) -> Callable[..., Any]:
    with watcher.get().watching():
        return load()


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
