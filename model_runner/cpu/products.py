"""Integer products: how floats become int16, how strips are laid out, and how tiles cover a product."""

import math
from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.machine import address_of, call
from model_runner.cpu.simd import LANES, absolute, fma, largest, load, maximum, splat, store, total
from model_runner.cpu.tile import CACHE_LINE, GROUP

INT16_LIMIT = 32767
# A dot product is at most the product of the two lengths, so vectors no longer than this cannot overflow int32.
# Scaling by length instead of by the largest value leaves about 13 bits for a typical value, and 15 for an outlier.
LENGTH_LIMIT = 46300
SMALLEST_SCALE = 1e-30


class Integers(NamedTuple):
    """Rows as int16, with a scale for each GROUP of a row's values."""

    values: Array
    scales: Array


@native
def safe_scale(x: Array) -> np.float32:
    peak = squares = splat(0)
    for i in range(0, len(x), LANES):
        value = load(x, i)
        peak, squares = maximum(peak, absolute(value)), fma(value, value, squares)
    return np.float32(max(largest(peak) / INT16_LIMIT, math.sqrt(total(squares)) / LENGTH_LIMIT, SMALLEST_SCALE))


@native
def round_to(out: Array, x: Array, scale: np.float32) -> None:
    inverse = splat(1 / scale)
    for i in range(0, len(x), LANES):
        store(out, i, load(x, i) * inverse)


@native
def to_integers(out: Integers, row: int, x: Array) -> None:
    for first in range(0, len(x), GROUP):
        out.scales[row, first // GROUP] = scale = safe_scale(x[first : first + GROUP])
        round_to(out.values[row, first:], x[first : first + GROUP], scale)


# Strips are int16 arrays of [strip, pair of inputs, column, 2].


@native
def put_column(strips: Array, column: int, values: Array) -> None:
    strip, lane = strips[column // strips.shape[2]], column % strips.shape[2]
    for pair in range(len(strip)):
        strip[pair, lane, 0], strip[pair, lane, 1] = values[2 * pair], values[2 * pair + 1]


@native
def get_column(strips: Array, column: int, out: Array, scale: np.float32) -> None:
    strip, lane = strips[column // strips.shape[2]], column % strips.shape[2]
    for pair in range(len(strip)):
        out[2 * pair], out[2 * pair + 1] = strip[pair, lane, 0] * scale, strip[pair, lane, 1] * scale


@native
def put_input(strips: Array, index: int, values: Array) -> None:
    width = strips.shape[2]
    for strip in range(len(strips)):
        for lane in range(width):
            strips[strip, index >> 1, lane, index & 1] = values[strip * width + lane]


@native
def multiply(
    tiles: Array, x: Array, scales: Array, strips: Array, inputs: int, out: Array, accumulate: bool, upcoming: int
) -> None:
    """out (+)= x[:, :inputs] @ strips, meanwhile fetching as many bytes as that reads, from `upcoming`."""
    rows, tallest = len(x), len(tiles)
    passes = 1 if rows <= tallest else (rows + tallest - 1) // tallest
    height, taller = (rows, 0) if passes == 1 else divmod(rows, passes)
    for strip in range(len(strips)):
        row = 0
        for turn in range(passes):
            count = height + (turn < taller)
            # The passes over a strip share the fetching, so that memory is busy during all of them.
            step = CACHE_LINE if passes == 1 else CACHE_LINE // passes + 1
            prefetch = upcoming + strip * strips.strides[0] + turn * step * (strips.strides[0] // CACHE_LINE)
            left = (address_of(x[row]), x.strides[0], address_of(scales[row]), scales.strides[0])
            result = (address_of(out[row]) + 4 * strip * strips.shape[2], out.strides[0], int(accumulate))
            call(tiles[count - 1], left + (address_of(strips[strip]), inputs) + result + (prefetch, step))  # noqa: RUF005
            row += count
