"""Keeps bfloat16 weights in 12 bits, so that a step reads a quarter fewer bytes.

Such a weight has 8 significant bits. If its column's unit is a power of two, the int16 that it rounds to is therefore
exactly a byte, the significand, times one of fourteen factors, which four more bits choose.

A turn takes three words from each stream, for eight inputs: one of factors and two of significands. Each factor lies in
the same byte of its word as its significand does, where x86 can look it up and multiply by it in two instructions.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import FACTORS, FLOAT_BITS, NEGATIVE, STREAMS, Format
from model_runner.cpu.machine import int32_pointer, prefetch
from model_runner.cpu.products import Strips, word_address

WORDS, INPUTS = Format(FLOAT_BITS).words, 2 * Format(FLOAT_BITS).fields
_FACTORS = np.array(FACTORS, np.int32)


@native
def power_of_two(least: np.float32) -> np.float32:
    return np.float32(2.0 ** np.ceil(np.log2(np.float64(least))))


@native
def put_floats(strips: Strips, column: int, weights: Array) -> None:
    for first in range(0, len(weights), INPUTS):
        factors = significands = 0
        for i in range(INPUTS):
            weight, (factor_at, significand_at) = np.int64(weights[first + i]), _shifts(i)
            doublings = 64 - leading_zeros(abs(weight) >> 8)
            factors |= (doublings + 1 + NEGATIVE * (weight < 0)) << factor_at
            significands |= abs(weight) >> doublings << significand_at
        for index, word in enumerate((factors, significands, significands >> 32)):
            int32_pointer(_address(strips, column, first, index))[0] = word


@native
def get_floats(strips: Strips, column: int, out: Array) -> None:
    for first in range(0, len(out), INPUTS):
        for word in range(WORDS):
            prefetch(_address(strips, column, first, word))
    for first in range(0, len(out), INPUTS):
        factors = int32_pointer(_address(strips, column, first, 0))[0]
        for i in range(INPUTS):
            factor_at, significand_at = _shifts(i)
            significands = int32_pointer(_address(strips, column, first, 1 + significand_at // 32))[0]
            out[first + i] = (significands >> significand_at % 32 & 255) * _FACTORS[factors >> factor_at & 15]


@native
def _shifts(index: int) -> tuple[int, int]:
    """The lowest bit of an input's factor, and of its significand in the two words together."""
    word, byte = index // 4, index % 2 * 2 + index // 2 % 2
    return 8 * byte + 4 * word, 8 * byte + 32 * word


@native
def _address(strips: Strips, column: int, index: int, word: int) -> int:
    (strip, lane), (turn, stream) = divmod(column, strips.width), divmod(index // INPUTS, STREAMS)
    return word_address(strips, strip, WORDS * turn + word, stream) + 4 * lane
