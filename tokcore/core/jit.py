"""Kernels: loops over bytes that are written in Python and run as machine code.

`compiler.py` has numba compile a kernel on its first use on a machine. The code is kept on disk, and later processes
load it without numba, which would take most of a second to start.

A kernel allocates nothing: its caller hands it arrays that are large enough for any text. Its arguments are arrays,
numbers and tuples of those, and it returns a whole number or nothing. It holds no GIL.
"""

import contextlib
import ctypes
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

u: Any = np.uint64  # With an unsigned index, as in `text[u(at)]`, numba skips its test for a negative one.
SUFFIX = ".kernel"
_SUCCESS = (0, -2)  # numba's codes for returning a value, and for returning None.
_loading = threading.Lock()


class Kernel:
    """Safe to call from several threads."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._by_types: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> int:
        types: list[Any] = []
        result, error = ctypes.c_int64(), ctypes.c_void_p()
        words: list[Any] = [ctypes.addressof(result), ctypes.addressof(error)]
        _flatten(arguments, types, words)
        code = self._by_types.get(tuple(types)) or self._load(arguments, tuple(types))
        if code(*words) not in _SUCCESS:
            raise IndexError(f"The kernel {self.function.__name__} went beyond an array.")
        return result.value

    def _load(self, arguments: tuple[Any, ...], types: tuple[Any, ...]) -> Any:
        with _loading:
            if types not in self._by_types:
                parameters = [np.ctypeslib.as_ctypes_type(each) for each in _parameters(types)]
                name = f"{self.function.__name__}-{_stamp(self.function, types)}{SUFFIX}"
                paths = [folder / name for folder in _folders(self.function)]
                if not (compiled := _read(paths)):
                    from tokcore.core.compiler import machine_code

                    _write(paths, compiled := machine_code(self.function, arguments, len(parameters)))
                self._by_types[types] = _linked(compiled, parameters)
        return self._by_types[types]


def kernel(function: Callable[..., Any]) -> Any:
    """For a function that Python calls."""
    return Kernel(function)


def inlined(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call. It is compiled into each of them."""
    return function


def is_in_use() -> bool:
    """Whether this process has run a kernel."""
    return bool(_linker.cache_info().currsize)


# numba's way to pass arguments.


def _flatten(arguments: tuple[Any, ...], types: list[Any], words: list[Any]) -> None:
    for each in arguments:
        if isinstance(each, np.ndarray):
            types.append((each.dtype, each.ndim, each.flags.c_contiguous, each.flags.aligned))
            words += (0, 0, each.size, each.itemsize, each.ctypes.data, *each.shape, *each.strides)
        elif isinstance(each, tuple):
            types.append(f"{getattr(each, '_fields', len(each))}")
            _flatten(each, types, words)
        else:
            types.append(type(each))
            words.append(each.item() if isinstance(each, np.generic) else each)


def _parameters(types: tuple[Any, ...]) -> Iterator[np.dtype]:
    """The type of each word. The first two are the addresses for the result and for an error."""
    yield from [np.dtype(np.intp)] * 2
    for each in types:
        if not isinstance(each, str):
            yield from [np.dtype(np.intp)] * (5 + 2 * each[1]) if isinstance(each, tuple) else [np.dtype(each)]


@cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


def _linked(compiled: bytes, parameters: list[Any]) -> Any:
    from llvmlite import binding

    symbol, _, image = compiled.partition(b"\n")
    builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(symbol.decode())
    library = builder.link(_linker(), uuid.uuid4().hex)
    code: Any = ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(library[symbol.decode()])
    code.library = library  # It owns the code's memory.
    return code


# The code on disk. A lost or damaged file costs only the time to compile it again.


@cache
def _digest(function: FunctionType) -> bytes:
    """Of its code, and of the functions and constants that get compiled into it."""
    code = function.__code__
    digest = hashlib.sha256(repr((code.co_name, code.co_code, code.co_consts, code.co_names)).encode())
    used = (function.__globals__.get(name) for name in code.co_names)
    for each in (each for each in used if not isinstance(each, ModuleType)):
        if isinstance(each, np.ndarray):
            each = each.dtype, each.shape, each.tobytes()
        digest.update(_digest(each) if isinstance(each, FunctionType) else repr(each).encode())
    return digest.digest()


@cache
def _setting() -> bytes:
    from llvmlite import __version__, binding

    switches = sorted(each for each in os.environ.items() if each[0].startswith("NUMBA_") and "CACHE" not in each[0])
    machine = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return repr((__version__, switches, machine)).encode() + Path(__file__).with_name("compiler.py").read_bytes()


def _stamp(function: FunctionType, types: tuple[Any, ...]) -> str:
    """A hash of all that the machine code depends on."""
    return hashlib.sha256(_digest(function) + repr(types).encode() + _setting()).hexdigest()[:24]


def _folders(function: FunctionType) -> list[Path]:
    """In the order in which they are tried."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = [Path(function.__code__.co_filename).with_name("__pycache__"), Path(home, "tokcore/kernels")]
    return [Path(given), *usual] if (given := os.environ.get("NUMBA_CACHE_DIR")) else usual


def _read(paths: list[Path]) -> bytes | None:
    for path in paths:
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
    return None


def _write(paths: list[Path], compiled: bytes) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(compiled).digest() + compiled)
            return


# Machine instructions that Python cannot express. `compiler.py` has their code, under the same names.


def instruction(function: Callable[..., Any]) -> Any:
    vars(function)["is_instruction"] = True
    return function


@instruction
def load8(array: np.ndarray, at: int) -> Any:
    """The eight bytes that start at `array[at]`, as one number."""


@instruction
def store8(array: np.ndarray, at: int, value: int) -> None:
    """The opposite of `load8`."""


@instruction
def load64(array: np.ndarray, at: int) -> Any:
    """The 64 bytes that start at `array[at]`, as a vector. Those beyond the array's end are 0."""


@instruction
def store64(array: np.ndarray, at: int, vector: Any) -> None:
    """The opposite of `load64`, but the array must have room for all."""


@instruction
def bits_between(vector: Any, low: int, high: int) -> Any:
    """A bit for each byte of the vector, which is set if the byte is from `low` to `high`. The lowest is the first."""


@instruction
def store_five(array: np.ndarray, at: int, low: int, high: int) -> None:
    """Writes the five 24-bit numbers in these 16 bytes as int32, and three zeros after them."""


@instruction
def least_of_64(array: np.ndarray, at: int) -> Any:
    """The least of `array[at : at + 64]`, which are int32."""


@instruction
def lowest_bit(bits: int) -> Any:
    """How many bits come before the first that is set. It is 64 if none is."""


@instruction
def count_bits(bits: int) -> Any:
    """How many of 64 are set."""


@instruction
def prefetch(array: np.ndarray, at: int) -> None:
    """Has the processor start to fetch `array[at]` from memory, and goes on."""


@inlined
def bits_at(vector: Any, byte: int) -> int:
    return bits_between(vector, byte, byte)
