"""What kernels need and Numba lacks: raw memory, calls by address, counters, float mode."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from rnnlm.kernels.target import IS_X86
from rnnlm.kernels.vectors import INT32, INT64, call


def instructions(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels call.

    Parameters past those listed are 64-bit integers.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        count = len(inspect.signature(emit).parameters) - 1
        signature = result(*parameters, *[types.int64] * (count - len(parameters)))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        @functools.wraps(emit)
        def typer(*_: Any) -> Any:
            return signature, generate

        return extending.intrinsic(typer)

    return decorate


def _pointer_to(element: Any, llvm_element: Any) -> Any:
    @instructions(types.CPointer(element))
    def pointer(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, llvm_element.as_pointer())

    return pointer


floats_at = _pointer_to(types.float32, ir.FloatType())
ids_at = _pointer_to(types.int32, INT32)
words_at = _pointer_to(types.uint32, INT32)
longs_at = _pointer_to(types.int64, INT64)


@extending.intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call a function made by `jit.native` with a tuple of integers."""
    count = len(arguments)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = ir.FunctionType(ir.VoidType(), [INT64] * count).as_pointer()
        builder.call(builder.inttoptr(values[0], pointer), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, count)), generate


# x86's default control word, with flush-to-zero and denormals-are-zero.
NO_DENORMALS = 0x1F80 | 0x8040


@instructions(types.int64)
def swap_float_mode(builder: Any, mode: Any) -> Any:
    """Set this thread's float mode and return the old one. Only x86 is slow on denormals."""
    if not IS_X86:
        return mode
    slot = cgutils.alloca_once(builder, INT32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    previous = builder.load(slot)
    builder.store(builder.trunc(mode, INT32), slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return builder.zext(previous, INT64)


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


@instructions(types.int64)
def acquire(builder: Any, address: Any) -> Any:
    """Read a counter, and see all that was written before it was released."""
    return builder.load_atomic(_counter(builder, address), "acquire", 8)


@instructions(types.void)
def release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _counter(builder, address), "release", 8)


@instructions(types.int64)
def raise_to(builder: Any, address: Any, value: Any) -> Any:
    """Make a counter at least `value` in one step, and return what it was."""
    return builder.atomic_rmw("max", _counter(builder, address), value, "monotonic")


@instructions(types.void)
def pause(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
