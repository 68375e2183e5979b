"""Calls a user's function on each record, or on each block."""

import math
import os
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tokcore.core.blocks import Block
from tokcore.core.columns import step_field
from tokcore.core.errors import StepError, UsageError, cause_of
from tokcore.core.notes import Notes, Read
from tokcore.core.options import that_are_set
from tokcore.core.per_process import PerProcess
from tokcore.sources.values import values_of_any
from tokcore.steps.context import checkpoint
from tokcore.steps.function.arguments import fit_arguments
from tokcore.steps.function.code import Code, blamed
from tokcore.steps.function.named_files import named_files
from tokcore.steps.function.watching import MOST_READS, Watcher, as_written, short_name, state_of
from tokcore.steps.options import StepCall
from tokcore.steps.step import Apply, Step, place_of

_CURE = "Mend the step or the record, and run again."


class FunctionStep(Step):
    def __init__(self, code: Code, call: StepCall) -> None:
        self.use, self.name, self._sha256 = code.use, code.name, code.sha256
        self.key, self.folder = f"{code.use} {code.sha256[:8]}", code.folder
        self._watcher = PerProcess(partial(Watcher, self.key, code.folder, code.modules))
        self._function = PerProcess(partial(_load, code.load, self._watcher))
        function = self._function.get()
        try:
            arguments = fit_arguments(function, call)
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

    def _field_values(self, block: Block) -> dict[str, list[Any]]:
        return {keyword: values_of_any(block.records[step_field(name)]) for keyword, name in self._keywords.items()}

    def _on_each_record(self, function: Callable[..., Any], block: Block) -> Block:
        texts, fields = block.texts.to_pylist(), self._field_values(block)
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
            fields = {keyword: pa.array(values) for keyword, values in self._field_values(block).items()}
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
