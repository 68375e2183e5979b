"""Has numba turn a kernel into machine code. Only `jit.py` imports this, for a kernel that is not on disk yet.

It uses names that numba does not promise to keep. Check this file before raising the bound on numba.
"""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_CHECKS_BOUNDS = bool(vars(numba.config)["BOUNDSCHECK"])
# Without numba's runtime and wrappers, the code needs nothing from numba or from Python when it runs.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_BIT, _BYTE, _INT, _LONG = map(ir.IntType, (1, 8, 32, 64))
_BYTES = ir.VectorType(_BYTE, 64)


def machine_code(function: FunctionType, arguments: tuple[Any, ...], words: int) -> bytes:
    """A line with the entry's name, and then an object file. The entry takes `words` parameters."""
    compiled = _for_numba(function, is_inlined=False)
    compiled.compile(signature := tuple(map(_type_of, arguments)))
    result = compiled.overloads[signature]
    entry = result.library.get_function(result.fndesc.llvm_func_name)
    assert len(list(entry.arguments)) == words, f"numba {numba.__version__} passes arguments in a new way"
    assert types.unliteral(result.signature.return_type) in (types.none, types.boolean, types.int64), result.signature
    _, _, (image, _) = result.library.serialize_using_object_code()
    return entry.name.encode() + b"\n" + image


def _type_of(value: Any) -> Any:
    """As `numba.typeof`, but Arrow's read-only arrays are no type of their own."""
    if isinstance(value, np.ndarray):
        layout: Any = "C" if value.flags.c_contiguous else "A"
        return types.Array(numba.from_dtype(value.dtype), value.ndim, layout, aligned=value.flags.aligned)
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([*map(_type_of, value)], type(value))
    return numba.typeof(value)


@cache
def _for_numba(function: FunctionType, is_inlined: bool = True) -> Any:
    """A copy of the function, which calls such copies of the others."""
    if hasattr(function, "is_instruction"):
        return _INSTRUCTIONS[function.__name__]
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    used = {name: _for_numba(each) for name, each in named.items() if isinstance(each, FunctionType)}
    copy = FunctionType(function.__code__, function.__globals__ | used)
    return numba.njit(**_OPTIONS, forceinline=is_inlined)(copy)


# The instructions that `jit.py` declares. They too check their bounds under NUMBA_BOUNDSCHECK.


class _Vector(types.Type):
    pass


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _BYTES)


_VECTOR = _Vector("64 bytes")
_ARRAY = None  # In a signature, it stands for any array.
_INSTRUCTIONS: dict[str, Any] = {}


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets LLVM's builder and the arguments, and writes the code."""

    def define(write: Callable[..., Any]) -> None:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            arguments = [
                context.cast(builder, value, given, wanted) if wanted else _Array(context, builder, given, value)
                for value, given, wanted in zip(values, signature.args[0], parameters, strict=True)
            ]
            return write(builder, *arguments) or context.get_dummy_value()

        def typed(_: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        _INSTRUCTIONS[write.__name__] = extending.intrinsic(typed)

    return define


class _Array:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._width = context, builder, kind.dtype.bitwidth // 8
        self._parts = context.make_array(kind)(context, builder, value)

    def bytes_from(self, at: Any) -> Any:
        return self._builder.mul(self._builder.sub(self._parts.nitems, at), _LONG(self._width))

    def address(self, at: Any, kind: Any, size: int) -> Any:
        """That of `array[at]`, from which `size` bytes will be used."""
        builder = self._builder
        if _CHECKS_BOUNDS and size:
            for index in (at, builder.add(at, _LONG(max(size // self._width - 1, 0)))):
                cgutils.do_boundscheck(self._context, builder, index, self._parts.nitems)
        return builder.bitcast(builder.gep(self._parts.data, [at]), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _shuffled(builder: Any, vector: Any, places: list[int]) -> Any:
    """A place beyond the vector gives 0."""
    return builder.shuffle_vector(vector, vector.type(None), ir.VectorType(_INT, len(places))(places))


def _repeated(builder: Any, byte: Any) -> Any:
    return _shuffled(builder, builder.insert_element(_BYTES(None), builder.trunc(byte, _BYTE), _INT(0)), [0] * 64)


@_instruction(types.uint64, _ARRAY, types.int64)
def load8(builder: Any, array: _Array, at: Any) -> Any:
    return builder.load(array.address(at, _LONG, 8), align=1)


@_instruction(types.none, _ARRAY, types.int64, types.uint64)
def store8(builder: Any, array: _Array, at: Any, value: Any) -> None:
    builder.store(value, array.address(at, _LONG, 8), align=1)


@_instruction(_VECTOR, _ARRAY, types.int64)
def load64(builder: Any, array: _Array, at: Any) -> Any:
    address, left = array.address(at, _BYTES, 1), array.bytes_from(at)
    before, spare = builder.block, cgutils.alloca_once(builder, _BYTES)
    with builder.if_then(builder.icmp_signed("<", left, _LONG(64)), likely=False):
        builder.store(_BYTES(None), spare)
        cgutils.raw_memcpy(builder, spare, address, left, 1)
        near_the_end = builder.block
    source = builder.phi(address.type)
    source.add_incoming(address, before)
    source.add_incoming(spare, near_the_end)
    return builder.load(source, align=1)


@_instruction(types.none, _ARRAY, types.int64, _VECTOR)
def store64(builder: Any, array: _Array, at: Any, vector: Any) -> None:
    builder.store(vector, array.address(at, _BYTES, 64), align=1)


@_instruction(types.uint64, _VECTOR, types.int64, types.int64)
def bits_between(builder: Any, vector: Any, low: Any, high: Any) -> Any:
    moved, width = builder.sub(vector, _repeated(builder, low)), _repeated(builder, builder.sub(high, low))
    return builder.bitcast(builder.icmp_unsigned("<=", moved, width), _LONG)


@_instruction(types.none, _ARRAY, types.int64, types.uint64, types.uint64)
def store_five(builder: Any, array: _Array, at: Any, low: Any, high: Any) -> None:
    both = builder.insert_element(builder.insert_element(ir.VectorType(_LONG, 2)(None), low, _INT(0)), high, _INT(1))
    places = [3 * number + byte if number < 5 and byte < 3 else 16 for number in range(8) for byte in range(4)]
    spread = _shuffled(builder, builder.bitcast(both, ir.VectorType(_BYTE, 16)), places)
    builder.store(spread, array.address(at, spread.type, 32), align=1)


@_instruction(types.int64, _ARRAY, types.int64)
def least_of_64(builder: Any, array: _Array, at: Any) -> Any:
    numbers = builder.load(array.address(at, ir.VectorType(_INT, 64), 256), align=4)
    return builder.sext(_call(builder, "llvm.vector.reduce.smin.v64i32", _INT, numbers), _LONG)


@_instruction(types.int64, types.uint64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, _BIT(0))


@_instruction(types.int64, types.uint64)
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@_instruction(types.none, _ARRAY, types.int64)
def prefetch(builder: Any, array: _Array, at: Any) -> None:
    # To read, to keep in every cache, and as data.
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), array.address(at, _BYTE, 1), _INT(0), _INT(3), _INT(1))
