"""A function that exists only in memory, as in a notebook: a copy that travels, and a hash of what it would do."""

import dis
import functools
import hashlib
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from tokcore.core.errors import UsageError, cause_of
from tokcore.steps.function.source import hash_of, with_imports
from tokcore.steps.user_code import Code, is_library

_Cached = type(functools.cache(len))
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
# Python fills these in, or they say only where a class was written.
_CLASS_NOTES = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__module__", "__firstlineno__"}
_registering = threading.Lock()


def snapshot(function: Callable[..., Any]) -> Code:
    """The job calls a copy, so the caller's variables stay as they are and the next run finds the same hash."""
    inner: Any = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    try:
        hasher = _Hasher()
        sha256 = hasher.digest(function).hex()
        load = functools.partial(pickle.loads, _pickled(function, hasher.own_modules))
        written_in = getattr(inner, "__globals__", {}).get("__file__") or ""
        folder = os.path.abspath("" if is_library(written_in) else os.path.dirname(written_in))
        unload = None if written_in and is_library(written_in) else lambda: None  # Each load makes a copy.
        return Code(name, name, sha256, load, folder, (), hasher.strings, unload)
    except Exception as error:
        raise UsageError(
            f"The step {name} uses something that cannot be copied to a worker ({cause_of(error)}). "
            "Make that inside the function, or put the step in a file and give it as 'FILE.py:FUNCTION'."
        ) from error


def _pickled(function: Callable[..., Any], own_modules: set[ModuleType]) -> bytes:
    """The user's modules are copied too, since a worker does not have them."""
    with _registering, io.BytesIO() as file:
        added = [each for each in own_modules if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        try:
            for module in added:
                cloudpickle.register_pickle_by_value(module)
            _Pickler(file).dump(function)
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Cached) and not _is_from_library(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            # With its tracking id, loading a class here would write the copy's methods over the caller's own.
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_library_module(module: ModuleType) -> bool:
    name, path = module.__name__, getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    is_known = name.partition(".")[0] in (*sys.stdlib_module_names, "tokcore_beam")
    return name != "__main__" and (is_known or is_library(path))


def _is_from_library(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return module is not None and _is_library_module(module) and "<" not in value.__qualname__


class _Hasher:
    """Hashes code by its instructions, with all that it refers to. A library's function counts by its name.

    A pickle would not do: it holds file names and line numbers, and a set's order changes with each process.
    """

    def __init__(self) -> None:
        self.own_modules: set[ModuleType] = set()
        self.strings: set[str] = set()
        self._known: dict[int, tuple[Any, bytes]] = {}  # By id. Holding the value keeps its id from being reused.

    def digest(self, value: Any) -> bytes:
        if isinstance(value, str | PurePath):
            self.strings.add(str(value))
        if type(value) in _PLAIN:
            return hashlib.sha256(b"b" + value if isinstance(value, bytes) else b"r" + ascii(value).encode()).digest()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            parts = [type(value).__name__, *self._parts(value)]
            self._known[id(value)] = value, hashlib.sha256(b"".join(map(self.digest, parts))).digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        if isinstance(value, ModuleType):
            return [value.__name__] if _is_library_module(value) else self._module_parts(value)
        if isinstance(value, FunctionType | type | _Cached):
            return [value.__module__, value.__qualname__] if _is_from_library(value) else self._own_parts(value)
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        return [list(each) if isinstance(each, Iterator) else each for each in reduced]

    def _module_parts(self, module: ModuleType) -> list[Any]:
        self._note(module.__name__)
        return [each for each in vars(module).items() if not each[0].startswith("__")]

    def _own_parts(self, value: Any) -> list[Any]:
        self._note(value.__module__)
        if isinstance(value, _Cached):
            return [value.__wrapped__]
        if isinstance(value, type):
            return [
                value.__name__,
                value.__bases__,
                *(each for each in vars(value).items() if each[0] not in _CLASS_NOTES),
            ]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)]
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
        if is_library(value.__code__.co_filename):  # A decorator's wrapper, whose globals are not the user's.
            return parts
        names = sorted(set(_arguments_of(value.__code__, "LOAD_GLOBAL", "LOAD_NAME")) & value.__globals__.keys())
        imported = with_imports({}, None, _arguments_of(value.__code__, "IMPORT_NAME"))
        return [*parts, {name: value.__globals__[name] for name in names}, hash_of(imported)]

    def _note(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if module and name != "__main__" and not _is_library_module(module):
            self.own_modules.add(module)


def _arguments_of(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _arguments_of(inner, *operations)
