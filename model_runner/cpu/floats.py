"""Keeps bfloat16 weights in 12 bits, so that a step reads a quarter fewer bytes.

Such a weight has 8 significant bits. If its column's unit is a power of two, the int16 that it rounds to is therefore
exactly a byte, the significand, times one of fourteen factors, which four more bits choose.

A turn takes three words from each stream, for eight inputs: one of factors and two of significands. Each factor lies in
the same byte of its word as its significand does, where x86 can look it up and multiply by it in two instructions.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from model_runner.cpu.emitter import F32, I16, I32, I64
from model_runner.cpu.jit import Array, instruction, native
from model_runner.cpu.layout import FACTORS, FLOAT_BITS, NEGATIVE, STREAMS, Format
from model_runner.cpu.machine import address_of, int32_pointer, prefetch
from model_runner.cpu.products import Strips, word_address

WORDS, INPUTS = Format(FLOAT_BITS).words, 2 * Format(FLOAT_BITS).fields
_FACTORS = np.array(FACTORS, np.int32)


@native
def power_of_two(least: np.float32) -> np.float32:
    return np.float32(2.0 ** np.ceil(np.log2(np.float64(least))))


@native
def put_floats(strips: Strips, column: int, weights: Array) -> None:
    strip, lane = divmod(column, strips.width)
    for first in range(0, len(weights), INPUTS):
        factors, significands = _to_bytes(address_of(weights) + 2 * first)
        for index, word in enumerate((factors | factors >> 28, significands, significands >> 32)):
            int32_pointer(_address(strips, strip, lane, first, index))[0] = word


@instruction
def _to_bytes(typing: Any, address: Any) -> Any:
    """Eight int16 as two int64, of their factors and their significands: a byte each, in the order of `_shifts`."""
    lanes, order = ir.VectorType(I32, INPUTS), sorted(range(INPUTS), key=lambda index: _shifts(index)[1])

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        weights = b.sext(b.load(b.inttoptr(arguments[0], ir.VectorType(I16, INPUTS).as_pointer()), align=2), lanes)
        weights = b.shuffle_vector(weights, weights, lanes(order))
        negative = b.icmp_signed("<", weights, lanes(0))
        sizes = b.select(negative, b.neg(weights), weights)
        # A float's exponent counts the bits, which few processors can do in a vector.
        exponents = b.lshr(b.bitcast(b.sitofp(b.or_(sizes, lanes(255)), ir.VectorType(F32, INPUTS)), lanes), lanes(23))
        doublings = b.sub(exponents, lanes(127 + 7))
        parts = b.add(doublings, b.select(negative, lanes(1 + NEGATIVE), lanes(1))), b.lshr(sizes, doublings)
        words = [b.bitcast(b.trunc(part, ir.VectorType(ir.IntType(8), INPUTS)), I64) for part in parts]
        return context.make_tuple(b, signature.return_type, words)

    return types.UniTuple(types.int64, 2)(types.int64), emit


@native
def get_floats(strips: Strips, column: int, out: Array) -> None:
    strip, lane = divmod(column, strips.width)
    for first in range(0, len(out), INPUTS):
        for word in range(WORDS):
            prefetch(_address(strips, strip, lane, first, word))
    for first in range(0, len(out), INPUTS):
        factors = int32_pointer(_address(strips, strip, lane, first, 0))[0]
        for i in range(INPUTS):
            factor_at, significand_at = _shifts(i)
            significands = int32_pointer(_address(strips, strip, lane, first, 1 + significand_at // 32))[0]
            out[first + i] = (significands >> significand_at % 32 & 255) * _FACTORS[factors >> factor_at & 15]


@native
def _shifts(index: int) -> tuple[int, int]:
    """The lowest bit of an input's factor, and of its significand in the two words together."""
    word, byte = index // 4, index % 2 * 2 + index // 2 % 2
    return 8 * byte + 4 * word, 8 * byte + 32 * word


@native
def _address(strips: Strips, strip: int, lane: int, index: int, word: int) -> int:
    turn, stream = divmod(index // INPUTS, STREAMS)
    return word_address(strips, strip, WORDS * turn + word, stream) + 4 * lane
