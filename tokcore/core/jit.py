"""Compiles loops over bytes, with numba. Import it only where that pays, since numba is slow to load.

A kernel allocates nothing: its caller hands it arrays that are large enough for any text. It is always called with the
same types, since processes that start together can mix up the files of two signatures in numba's cache.

numba compiles the functions that a kernel calls and the constants that it reads into it. The cache notices a change
only in this module and in the kernel's own folder, so a kernel must take them from nowhere else. A test checks that.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending
from numba.core import cgutils
from numba.core.caching import FunctionCache

u: Any = np.uint64  # With an unsigned index, as in `text[u(at)]`, numba skips its test for a negative one.
_CHECKS_BOUNDS = bool(vars(numba.config)["BOUNDSCHECK"])

# Without numba's runtime, arrays pass between functions with no reference counting.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
_intrinsic: Any = extending.intrinsic
_ONES, TOP_BITS = u(0x0101010101010101), u(0x8080808080808080)


@cache
def _stamp(folder: Path) -> str:
    """A hash of all that a folder's kernels depend on. numba itself watches only the file that a function is in."""
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(folder.glob("*.py"))])
    machine = f"{binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()} {_CHECKS_BOUNDS}"
    return hashlib.sha256(sources + machine.encode()).hexdigest()[:12]


class _ExpendableCache(FunctionCache):
    """numba does not sync its files, so a crash or a full disk can leave one cut short. That costs only compiling."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except Exception:  # Unpickling can raise anything.
            with contextlib.suppress(OSError):
                self.flush()  # Saving reads the index too.
            return None

    def save_overload(self, *entry: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*entry)


def kernel(function: Callable[..., Any]) -> Any:
    """For a function that Python calls. It is compiled on first use, and kept on disk if a folder can be written."""
    function.__qualname__ += f"_{_stamp(Path(function.__code__.co_filename).parent)}"  # It names the cache's files.
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder can be written.
        compiled._cache = _ExpendableCache(function)  # As `cache=True` does with numba's own class.
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """For a function that only kernels call."""
    return numba.njit(**_OPTIONS, **_INLINED)(function)


# A few machine instructions that Python cannot express. They too check their bounds under NUMBA_BOUNDSCHECK.


def _address(context: Any, builder: Any, signature: Any, arguments: Any, size: int, kind: Any) -> Any:
    """The address of `array[at]`, from which `size` bytes will be used."""
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, arguments[0])
    at = context.cast(builder, arguments[1], signature.args[1], numba.intp)
    if _CHECKS_BOUNDS:
        for index in (at, builder.add(at, at.type(max(size * 8 // array_type.dtype.bitwidth - 1, 0)))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer())


@_intrinsic
def load8(_: Any, array: Any, at: Any) -> Any:
    """The eight bytes that start at `array[at]`, as one number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, 8, ir.IntType(64)), align=1)

    return numba.uint64(array, at), generate


@_intrinsic
def store8(_: Any, array: Any, at: Any, value: Any) -> Any:
    """The opposite of `load8`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments, 8, ir.IntType(64)), align=1)

    return numba.void(array, at, numba.uint64), generate


@_intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Has the processor start to fetch `array[at]` from memory, and goes on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, number = _address(context, builder, signature, arguments, 1, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, number(0), number(3), number(1)])  # To read, to keep, and as data.

    return numba.void(array, at), generate


@_intrinsic
def bytes_before(_: Any, marks: Any) -> Any:
    """How many of eight bytes come before the first that has a bit set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.lshr(builder.cttz(arguments[0], ir.IntType(1)(0)), ir.IntType(64)(3))

    return numba.int64(numba.uint64), generate


@inlined
def marks_below(eight: int, limit: int) -> int:
    """Sets the top bit of the first of eight bytes that is under `limit`, an ASCII code, and maybe of later ones."""
    return (eight - _ONES * u(limit)) & ~eight & TOP_BITS


@inlined
def marks_at(eight: int, byte: int) -> int:
    """The same for the first that equals `byte`."""
    return marks_below(eight ^ _ONES * u(byte), 1)
