"""What compiled code needs of the machine: atomics, calls by address, and a few system calls."""

from typing import Any

from llvmlite import ir
from numba import types

from model_runner.cpu.emitter import I32, I64
from model_runner.cpu.jit import Array, instruction, native
from model_runner.cpu.simd import call_llvm

CACHE_LINE = 64

read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
usleep = types.ExternalFunction("usleep", types.int32(types.int32))
clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@instruction
def address_of(typing: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), emit


@instruction
def int32_pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I32.as_pointer())

    return types.CPointer(types.int32)(types.int64), emit


@instruction
def from_half(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), emit


@instruction
def half_bits(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), emit


def emit_prefetch(builder: Any, line: Any, cache_level: int = 1) -> None:
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(4 - cache_level), I32(1))  # to read, data


@instruction
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(values[0], I64.as_pointer()))

    return types.void(types.int64), emit


@native
def prefetch_all(values: Array) -> None:
    for line in range(0, values.size * values.itemsize, CACHE_LINE):
        prefetch(address_of(values) + line)


@instruction
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a function of int64 arguments that returns nothing."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer())
        builder.call(function, [builder.extract_value(values[1], i) for i in range(len(arguments))])

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit


@instruction
def atomic_load(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@instruction
def atomic_store(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], builder.inttoptr(values[0], I64.as_pointer()), "release", 8)

    return types.void(types.int64, types.int64), emit


@instruction
def atomic_add(typing: Any, address: Any, amount: Any) -> Any:
    """Returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit
