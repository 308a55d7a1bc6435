"""Sixteen float32 lanes as a Numba type. LLVM maps them to the host's registers; the bits are the same on all."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from model_runner.cpu.emitter import F32, I16, I32, I64, emit_stack_room
from model_runner.cpu.jit import instruction, native

LANES = 16
LOG2_E = float(np.log2(np.e))
FLOATS, WORDS, HALVES = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))

Vector = Any  # in annotations; compiled code sees VECTOR


class VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `emit(builder, *vectors)`, with any number among the arguments copied to every lane."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value if kind == VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return lower


def _lanewise(emit: Callable[..., Any], result: Any = VECTOR) -> Callable[..., Any]:
    def name(*arguments: Any) -> Any:
        raise TypeError("vectors exist only in compiled code")

    arity = emit.__code__.co_argcount - 1
    typers = [lambda a: result, lambda a, b: result, lambda a, b, c: result]
    type_callable(name)(lambda context: typers[arity - 1])
    lower_builtin(name, *[types.Any] * arity)(_lowering(emit))
    return name


def _define_operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda context: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for operands in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(symbol, *operands)(_lowering(emit))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _reduce(builder: Any, combine: Callable[..., Any], vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        picks = (ir.VectorType(I32, half)(list(range(start, start + half))) for start in (0, half))
        vector = combine(builder, *(builder.shuffle_vector(vector, vector, pick) for pick in picks))
    return builder.extract_element(vector, I32(0))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

splat = _lanewise(lambda b, x: x)
absolute = _lanewise(lambda b, x: call_llvm(b, "llvm.fabs.v16f32", FLOATS, x))
maximum = _lanewise(_larger)
minimum = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
fma = _lanewise(lambda b, x, y, z: call_llvm(b, "llvm.fma.v16f32", FLOATS, x, y, z))
lane_numbers = _lanewise(lambda b, first: b.fadd(first, FLOATS([float(lane) for lane in range(LANES)])))
# (x, floor, value): the value where x reaches the floor, and zero elsewhere
where_at_least = _lanewise(lambda b, x, floor, value: b.select(b.fcmp_ordered(">=", x, floor), value, FLOATS(None)))
any_at_least = _lanewise(
    lambda b, x, floor: b.icmp_unsigned(
        "!=", b.bitcast(b.fcmp_ordered(">=", x, floor), ir.IntType(LANES)), ir.IntType(LANES)(0)
    ),
    types.boolean,
)
total = _lanewise(lambda b, x: _reduce(b, ir.IRBuilder.fadd, x), types.float32)
largest = _lanewise(lambda b, x: _reduce(b, _larger, x), types.float32)
_low_bits_as_exponent = _lanewise(lambda b, x: b.bitcast(b.shl(b.bitcast(x, WORDS), WORDS([23] * LANES)), FLOATS))

ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which is then its low bits


@native
def exp2(x: Vector) -> Vector:
    """Within 2e-7. Exactly 1 at 0, and exactly 0 from -127 down. The caller keeps x under 128."""
    x = maximum(x, -127.0)
    biased = x + (ROUNDER + 127)
    f = x - (biased - (ROUNDER + 127))
    tail = fma(fma(fma(f, 0.00132647, 0.00967151), f, 0.05550734), f, 0.24022242)
    return fma(fma(tail, f, 0.69314698), f, 1.0) * _low_bits_as_exponent(biased)


def _lanes_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    assert kind.ndim == 1 and kind.layout == "C"
    first = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(kind.dtype), LANES).as_pointer())


@instruction
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = builder.load(_lanes_at(context, builder, array, *values), align=1)
        if not isinstance(array.dtype, types.Integer):
            return lanes
        return (builder.sitofp if array.dtype.signed else builder.uitofp)(lanes, FLOATS)

    return VECTOR(array, types.int64), emit


def _sixteen_at_once(combine: Callable[..., Any]) -> Callable[..., Any]:
    """Lane i is vector i of an array, reduced. That takes a third of the instructions that one at a time would."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _lanes_at(context, builder, signature.args[0], values[0], I32(0))
        vectors = [builder.load(builder.gep(first, [I32(index)]), align=1) for index in range(LANES)]
        while (half := len(vectors) // 2) > 0:
            picks = [WORDS([lane for lane in range(2 * LANES) if lane & half == side]) for side in (0, half)]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [combine(builder, *(builder.shuffle_vector(*two, pick) for pick in picks)) for two in pairs]
        return vectors[0]

    return instruction(lambda typing, array: (VECTOR(array), emit))


total_of_each, largest_of_each = _sixteen_at_once(ir.IRBuilder.fadd), _sixteen_at_once(_larger)


@instruction
def sixteen_vectors(typing: Any) -> Any:
    """An array of that size on the stack, as `total_of_each` and `largest_of_each` take."""
    kind = types.float32[::1]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, room = context.make_array(kind)(context, builder), emit_stack_room(builder, 4 * LANES * LANES)
        data = builder.inttoptr(room, FLOATS.element.as_pointer())
        context.populate_array(array, data=data, shape=[I64(LANES**2)], strides=[I64(4)], itemsize=4, meminfo=None)
        return array._getvalue()

    return kind(), emit


@instruction
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Into an array of integers, rounds to the nearest integer, which must fit it and be within 2**22."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes = values[2]
        if isinstance(array.dtype, types.Integer):
            rounder = FLOATS([ROUNDER] * LANES)
            rounded = builder.sub(*(builder.bitcast(v, WORDS) for v in (builder.fadd(lanes, rounder), rounder)))
            lanes = builder.trunc(rounded, ir.VectorType(ir.IntType(array.dtype.bitwidth), LANES))
        builder.store(lanes, _lanes_at(context, builder, array, *values[:2]), align=1)

    return types.void(array, types.int64, VECTOR), emit
