"""Integer products: how floats become int16, how strips are laid out, and how tiles cover a product."""

import math
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.machine import address_of, call, int16_pointer
from model_runner.cpu.simd import LANES, absolute, fma, largest, load, maximum, splat, store, total
from model_runner.cpu.tile import GROUP, STREAMS, UNROLL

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


class Strips(NamedTuple):
    """The right-hand side of a product. Input i of a column is at [i // UNROLL, i // 2 % STREAMS, column, i % 2]."""

    address: int
    width: int  # columns in a strip
    strip_stride: int  # bytes
    turn_stride: int
    stream_stride: int


@native
def _pair(strips: Strips, strip: int, turn: int, stream: int) -> Any:
    """Two inputs of each of a strip's columns."""
    at = strips.address + strip * strips.strip_stride + turn * strips.turn_stride + stream * strips.stream_stride
    return int16_pointer(at)


@native
def put_column(strips: Strips, column: int, values: Array) -> None:
    strip, lane = divmod(column, strips.width)
    for turn in range(len(values) // UNROLL):
        for stream in range(STREAMS):
            pair, i = _pair(strips, strip, turn, stream), turn * UNROLL + 2 * stream
            pair[2 * lane], pair[2 * lane + 1] = values[i], values[i + 1]


@native
def get_column(strips: Strips, column: int, out: Array, scale: np.float32) -> None:
    strip, lane = divmod(column, strips.width)
    for i in range(len(out)):
        out[i] = _pair(strips, strip, i // UNROLL, i // 2 % STREAMS)[2 * lane + i % 2] * scale


@native
def put_input(strips: Strips, index: int, values: Array) -> None:
    for strip in range(len(values) // strips.width):
        pair, source = _pair(strips, strip, index // UNROLL, index // 2 % STREAMS), values[strip * strips.width :]
        for lane in range(strips.width):
            pair[2 * lane + index % 2] = source[lane]


@native
def shifted(strips: Strips, offset: int) -> Strips:
    return Strips(strips.address + offset, strips.width, strips.strip_stride, strips.turn_stride, strips.stream_stride)


@native
def multiply(
    tiles: Array,
    x: Array,
    scales: Array,
    strips: Strips,
    inputs: int,
    columns: int,
    out: Array,
    add: bool,
    upcoming: int,
) -> None:
    """out (+)= x[:, :inputs] @ strips[:inputs, :columns], meanwhile fetching strips of that shape at `upcoming`."""
    rows, tallest = len(x), len(tiles)
    passes = 1 if rows <= tallest else (rows + tallest - 1) // tallest
    height, taller = (rows, 0) if passes == 1 else divmod(rows, passes)
    # The passes over a strip share the fetching, so that memory is busy during all of them.
    step = strips.turn_stride if passes == 1 else strips.turn_stride // passes + 1
    column = offset = 0
    while column < columns:
        row = 0
        for index in range(passes):
            count = height + (index < taller)
            left = (address_of(x[row]), x.strides[0], address_of(scales[row]), scales.strides[0])
            right = (strips.address + offset, strips.turn_stride, strips.stream_stride, inputs)
            result = (address_of(out[row]) + 4 * column, out.strides[0], int(add))
            call(
                tiles[count - 1], left + right + result + (upcoming + offset + index * step * (inputs // UNROLL), step)
            )
            row += count
        column, offset = column + strips.width, offset + strips.strip_stride
