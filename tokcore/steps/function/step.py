"""A user's function as a step: calls it on each record, batch or block, and applies what it returns."""

import os
import reprlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokcore.core.blocks import Block
from tokcore.core.columns import is_reserved
from tokcore.core.counts import Notes, Read
from tokcore.core.errors import StepError, UsageError, cause_of
from tokcore.core.runtime import PerProcess
from tokcore.core.schema import JSON
from tokcore.steps.added_fields import NAME_RULE, as_python, is_field_name
from tokcore.steps.function.arguments import fit_arguments, may_rewrite
from tokcore.steps.function.source import named_files
from tokcore.steps.function.watcher import MOST_READS, Watcher, as_written, short_name, state_of
from tokcore.steps.options import StepCall
from tokcore.steps.step import Apply, Step, field_column, field_values, place_of, typed_field
from tokcore.steps.user_code import Code, blamed, checkpoint

_CURE = "Mend the step or the record, and run again."
_AS_BATCH = "To get a batch of texts, annotate its first parameter as list[str], or else as str."
_TEXT, _KEEP = "text", "keep"  # The keys of a returned dict that are no fields.


class FunctionStep(Step):
    def __init__(self, code: Code, call: StepCall) -> None:
        self.use, self.name, self.version = code.use, code.name, code.sha256
        self.key, self.folder = f"{code.use} {code.sha256[:8]}", code.folder
        self._watcher = PerProcess(partial(Watcher, self.key, code.folder, code.modules))
        self._function = PerProcess(partial(_load, code.load, self._watcher))
        self._unload, self.can_restart = code.unload, code.unload is not None
        function = self._function.get()
        try:
            self._arguments = given = fit_arguments(function, call)
        except UsageError as error:
            raise UsageError(f"The step {self.use} {error}") from None
        self.settings, self.files, self.fields = given.settings, given.files, list(given.fields.values())
        self.assume_stable, self.reach, self.may_rewrite = given.assume_stable, given.reach, may_rewrite(function)
        self.adds = given.adds or {}
        self.settling = "trial" if given.adds is None else None
        self.holds_gil = given.takes not in ("batch", "block")
        self.named = self._named_by(code, call)

    def _named_by(self, code: Code, call: StepCall) -> tuple[Read, ...]:
        """The files that the strings in its code and in its options name."""
        values = (each if isinstance(each, list) else [each] for each in self.settings.values())
        strings = [*code.strings, *(each for listed in values for each in listed if isinstance(each, str))]
        own = (os.path.dirname(each) for each in code.modules if each.startswith(code.folder))
        paths = named_files(strings, [code.folder, *own, os.getcwd(), os.path.abspath(call.folder)])
        names = [short_name(path, code.folder) for path in paths[:MOST_READS]]
        return tuple(Read(self.key, "named", name, state_of("file", name, code.folder)) for name in names)

    def restart(self) -> None:
        assert self._unload
        self._unload()
        self._function.forget()

    def set_up(self, files: Mapping[str, str]) -> Apply:
        paths = {key: Path(path) for key, path in files.items()}
        function = _first_call_alone(partial(self._function.get(), **self._arguments.options, **paths))
        apply = self._on_block if self._arguments.takes == "block" else self._on_records
        watcher = self._watcher.get()
        watcher.passed.update(files.values())  # A late mask sets the step up again, with other copies.

        def watched(block: Block) -> Block:
            with watcher.watching():
                block = apply(function, block) if block.records else block
            reads = watcher.reads()
            named = (read for read in self.named if as_written(self.key, read.name) not in reads)
            return block.noting(Notes(reads=(*named, *reads)))

        return watched

    def _on_records(self, function: Callable[..., Any], block: Block) -> Block:
        texts = block.texts.to_pylist()
        fields = {keyword: field_values(block, name) for keyword, name in self._arguments.fields.items()}
        call = self._in_batches if self._arguments.takes == "batch" else self._one_by_one
        wanted, changed = np.ones(len(texts), bool), False
        added: dict[Any, list[Any]] = defaultdict(lambda: [None] * len(texts))
        for row, result in enumerate(call(function, block, texts, fields)):
            if isinstance(result, str):
                texts[row], changed = result, True
            elif _is_verdict(result):
                wanted[row] = bool(result)
            else:
                text, wanted[row] = self._text_and_verdict(result, block, row)
                if text is not None:
                    texts[row], changed = text, True
                for name, value in result.items():
                    if name not in (_TEXT, _KEEP):
                        added[name][row] = value
        for name, values in added.items():
            self._require_free(name, block)
            block = block.with_field(name, field_column(self, block, name, values, self.adds.get(name, JSON)))
        return (block.with_texts(texts) if changed else block).drop({self.name: ~wanted})

    def _one_by_one(
        self, function: Callable[..., Any], block: Block, texts: list[str], fields: Mapping[str, list[Any]]
    ) -> Iterator[Any]:
        check = checkpoint.get() or (lambda: None)
        for row, text in enumerate(texts):
            check()
            try:
                result = (
                    function(text, **{key: values[row] for key, values in fields.items()}) if fields else function(text)
                )
            except (Exception, SystemExit) as error:
                raise blamed(StepError, self._at(block, row), error, _CURE) from error
            yield result

    def _in_batches(
        self, function: Callable[..., Any], block: Block, texts: list[str], fields: Mapping[str, list[Any]]
    ) -> Iterator[Any]:
        check, size = checkpoint.get() or (lambda: None), self._arguments.batch_size
        for start in range(0, len(texts), size):
            check()
            rows = slice(start, min(start + size, len(texts)))
            try:
                results = function(texts[rows], **{key: values[rows] for key, values in fields.items()})
            except (Exception, SystemExit) as error:
                raise blamed(StepError, self._across(block, rows), error, _CURE) from error
            yield from self._one_a_record(results, block, rows)

    def _one_a_record(self, results: Any, block: Block, rows: slice) -> Iterable[Any]:
        """A batch gives a list of results, or a dict of columns."""
        is_columns, count = isinstance(results, Mapping), rows.stop - rows.start
        columns = list(map(as_python, results.values() if is_columns else [results]))
        for column in columns:
            if not isinstance(column, list | tuple) or len(column) != count:
                found = f"{len(column):,} results" if isinstance(column, list | tuple) else type(column).__name__
                raise StepError(
                    f"{self._across(block, rows)} returned {found} for a batch of {count:,}. "
                    "Return a list with a result for each text, or a dict of such lists."
                )
        if not is_columns:
            return columns[0]
        return ({name: column[row] for name, column in zip(results, columns, strict=True)} for row in range(count))

    def _text_and_verdict(self, result: Any, block: Block, row: int) -> tuple[str | None, bool]:
        if self._arguments.takes == "doubtful" and isinstance(result, Mapping | list):
            raise StepError(f"{self._at(block, row)} got one text. {_AS_BATCH}")
        if not isinstance(result, Mapping):
            raise StepError(
                f"{self._at(block, row)} returned {reprlib.repr(result)}. Return a string to replace the text, True to "
                "keep it, False or None to drop it, or a dict of fields to store, such as {'score': 0.5}."
            )
        text, keep = result.get(_TEXT), result.get(_KEEP, True)
        if not isinstance(text, str | None) or not _is_verdict(keep) or "drop" in result:
            raise StepError(
                f"{self._at(block, row)} returned a dict with a wrong 'text', 'keep' or 'drop'. Give 'text' a string "
                "to replace the text, and 'keep' the value False to drop the record."
            )
        return text, bool(keep) and (text is not None or _TEXT not in result)

    def _require_free(self, name: Any, block: Block) -> None:
        if not is_field_name(name):  # It is not quoted, since it may be a part of the record.
            raise StepError(f"{self._across(block)} returned a dict with a key that cannot name a field. {NAME_RULE}")
        if is_reserved(name) or name in block.records.schema.names:
            raise StepError(
                f"The step {self.use} adds the field {name!r}, which the records have already, from --keep-field, an "
                "earlier step or tokcore itself. Give its field another name."
            )

    def _on_block(self, function: Callable[..., Any], block: Block) -> Block:
        try:
            fields = {keyword: _field_array(block, name) for keyword, name in self._arguments.fields.items()}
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

    def _across(self, block: Block, rows: slice | None = None) -> str:
        rows = rows or slice(0, len(block.records))
        first, last = place_of(block, rows.start), place_of(block, rows.stop - 1)
        return f"{first}{f' to {last}' if last != first else ''}: the step {self.use}"


def _is_verdict(result: Any) -> bool:
    return result is None or isinstance(result, bool | np.bool_)


def _first_call_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """functools.cache takes no lock, so threads that began together would each load the function's model."""
    waiting, is_loaded = threading.Lock(), False

    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal is_loaded
        if not is_loaded:
            with waiting:
                if not is_loaded:
                    result, is_loaded = function(*arguments, **keywords), True
                    return result
        return function(*arguments, **keywords)

    return call


def _field_array(block: Block, name: str) -> pa.Array:
    typed = typed_field(block, name)
    return pa.array(field_values(block, name)) if typed is None else typed


def _load(load: Callable[[], Callable[..., Any]], watcher: PerProcess[Watcher]) -> Callable[..., Any]:
    with watcher.get().watching():
        return load()
