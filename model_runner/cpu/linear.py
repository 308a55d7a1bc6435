"""Kernels for embedding, norms and linear layers."""

import math
from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import COPY_STREAM_STRIDE, RESULT_WIDTH, STREAMS
from model_runner.cpu.machine import from_half, prefetch_all
from model_runner.cpu.memory import zeros
from model_runner.cpu.products import Strips, get_column, multiply, restore_and_multiply, shifted, to_pieces
from model_runner.cpu.simd import LANES, LOG2_E, Vector, exp2, fma, load, minimum, splat, store, total

PANEL = 64  # the most columns in one item of work; every width is padded with zeros to a multiple
BLOCK_ROWS = 96  # the most rows in one item of work
TURNS_AHEAD = 4  # how far fetching runs ahead of a single pass
RESTORING_ROWS_A_BIT = 1.75  # with fewer rows, widening codes in every pass costs less than restoring them once
WRITE, ADD, SILU, GELU_TANH = range(4)  # what is done with a product


class Matrix(NamedTuple):
    strips: Strips
    groups: Array  # what `strips.groups` points to
    scales: Array  # by column
    bias: Array
    inputs: int
    tiles: Array
    restorer: int  # if its codes can be restored to int16
    restored_tiles: Array


class Scratch(NamedTuple):
    """By thread."""

    products: Array
    copies: Array

    @staticmethod
    def allocate(threads: int) -> "Scratch":
        copies = zeros(threads, STREAMS * COPY_STREAM_STRIDE, dtype=np.uint8)
        return Scratch(zeros(threads, BLOCK_ROWS, RESULT_WIDTH), copies)


@native
def embed(
    row: int,
    thread: int,
    table: Matrix,
    size: int,
    scale: float,
    tokens: Array,
    slots: Array,
    positions: Array,
    out: Array,
) -> None:
    token, values = tokens[slots[row], positions[row]], out[row]
    get_column(table.strips, token, values)
    strip, lane = divmod(token, table.strips.width)
    count = table.groups.shape[1]
    for group in range(count):
        step, offset = table.groups[strip, group, 0, lane], table.groups[strip, group, 1, lane]
        for i in range(group * len(values) // count, (group + 1) * len(values) // count):
            values[i] = values[i] * step - offset if table.restorer else (values[i] - offset) * from_half(step)
    for i in range(len(values)):
        values[i] *= np.float32(table.scales[token] * scale) if i < size else 0


@native
def normalize(x: Array, gain: Array, size: int, epsilon: float, out: Array) -> None:
    squares = splat(0)
    for i in range(0, len(gain), LANES):
        squares = fma(load(x, i), load(x, i), squares)
    factor = splat(1 / math.sqrt(total(squares) / size + epsilon))
    for i in range(0, len(gain), LANES):
        store(out, i, load(x, i) * factor * load(gain, i))


@native
def norm(row: int, thread: int, x: Array, gain: Array, size: int, epsilon: float, scratch: Array, out: Array) -> None:
    normalize(x[row], gain, size, epsilon, scratch[thread])
    to_pieces(out, row, scratch[thread])


@native
def add_norm(row: int, thread: int, x: Array, gain: Array, size: int, epsilon: float, residual: Array) -> None:
    normalize(x[row], gain, size, epsilon, x[row])
    for i in range(0, len(gain), LANES):
        store(residual[row], i, load(residual[row], i) + load(x[row], i))


@native
def round_rows(row: int, thread: int, x: Array, out: Array) -> None:
    to_pieces(out, row, x[row])


@native
def gather(row: int, thread: int, x: Array, sources: Array, out: Array) -> None:
    for i in range(0, x.shape[1], LANES):
        store(out[row], i, load(x[sources[row]], i))


class Cut(NamedTuple):
    """How a product is divided into items."""

    rows: Array  # one number, for this step
    blocks: Array  # of rows; likewise
    columns: int  # in an item


@native
def linear(
    item: int, thread: int, x: Array, cut: Cut, matrix: Matrix, finish: int, scratch: Scratch, out: Array
) -> None:
    block, part = divmod(item, len(matrix.scales) // cut.columns)
    rows = cut.rows[0] * block // cut.blocks[0], cut.rows[0] * (block + 1) // cut.blocks[0]
    column = part * cut.columns
    multiply_block(x, rows, matrix, column, cut.columns, finish, scratch, thread, out, column)


@native
def multiply_block(
    x: Array,
    rows: tuple[int, int],
    matrix: Matrix,
    column: int,
    columns: int,
    finish: int,
    scratch: Scratch,
    thread: int,
    out: Array,
    to: int,
) -> None:
    """An activation needs a whole panel, which holds both the gate's columns and the matching ones of up."""
    first, last = rows
    strip = column // matrix.strips.width
    strips = shifted(matrix.strips, strip * matrix.strips.strip_stride, strip * matrix.strips.groups_stride)
    products = scratch.products[thread]
    prefetch_all(matrix.scales[column : column + columns])
    prefetch_all(matrix.bias[column : column + columns])
    if matrix.restorer and last - first >= RESTORING_ROWS_A_BIT * strips.bits:
        tiles, copy = matrix.restored_tiles, scratch.copies[thread]
        restore_and_multiply(matrix.restorer, tiles, x[first:last], strips, matrix.inputs, columns, copy, products)
    else:
        # One pass streams the weights. Several passes work on one strip while they fetch the next.
        single_pass = last - first <= len(matrix.tiles)
        upcoming = strips.address + (TURNS_AHEAD * 4 * strips.width if single_pass else strips.strip_stride)
        multiply(matrix.tiles, x[first:last], 0, strips, matrix.inputs, columns, products, upcoming)

    for row in range(first, last):
        sums, result = products[row - first], out[row]
        for i in range(0, columns if finish <= ADD else PANEL // 2, LANES):
            value = _scaled(matrix, sums, column, i)
            if finish == WRITE:
                store(result, to + i, value)
            elif finish == ADD:
                store(result, to + i, load(result, to + i) + value)
            else:
                up = _scaled(matrix, sums, column, i + PANEL // 2)
                store(result, to // 2 + i, _activate(value, finish) * up)


@native
def _scaled(matrix: Matrix, sums: Array, column: int, i: int) -> Vector:
    return fma(load(sums, i), load(matrix.scales, column + i), load(matrix.bias, column + i))


@native
def _activate(x: Vector, kind: int) -> Vector:
    """Both are x times a sigmoid, since 1 + tanh(z) = 2 * sigmoid(2 * z)."""
    z = x if kind == SILU else x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)
    return x / (exp2(minimum(z * -LOG2_E, 100.0)) + 1.0)
