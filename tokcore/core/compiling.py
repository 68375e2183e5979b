"""Compiles loops over bytes, with numba. Import it only where that pays, since numba is slow to load.

A kernel allocates nothing: its caller hands it arrays that are large enough for any text. It is always called with the
same types, since processes that start together can mix up the files of two signatures in numba's cache.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core.caching import FunctionCache

u: Any = np.uint64  # With an unsigned index, as in `text[u(at)]`, numba skips its test for a negative one.
CHECKS_BOUNDS = bool(vars(numba.config)["BOUNDSCHECK"])

# Without numba's runtime, arrays pass between functions with no reference counting.
_OPTIONS: dict[str, Any] = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}


@cache
def _stamp(folder: Path) -> str:
    """All that the kernels in a folder depend on. numba itself watches only the file that a function is in."""
    shared = [Path(__file__), Path(__file__).with_name("instructions.py")]
    sources = b"".join(path.read_bytes() for path in [*shared, *sorted(folder.glob("*.py"))])
    machine = f"{binding.get_host_cpu_name()} {binding.get_host_cpu_features().flatten()} {CHECKS_BOUNDS}"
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
