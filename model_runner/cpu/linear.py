"""Kernels for weights: packing, embedding, norms and linear layers."""

import math
from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.products import (
    Integers,
    Strips,
    shifted,
    get_column,
    multiply,
    put_column,
    round_to,
    safe_scale,
    to_integers,
)
from model_runner.cpu.simd import LANES, LOG2_E, Vector, exp2, fma, load, minimum, splat, store, total
from model_runner.cpu.tile import GROUP

PANEL = 64  # columns in one item of work; every width is padded with zeros to a multiple
BLOCK_ROWS = 96  # rows in one item of work
STREAM_AHEAD = 512  # bytes, in each stream
WRITE, ADD, SILU, GELU_TANH = range(4)  # what is done with a product


class Matrix(NamedTuple):
    """A gated matrix has, in each panel, half a panel of gate columns and then the matching up columns."""

    strips: Strips
    scales: Array  # by column
    bias: Array
    inputs: int
    tiles: Array


@native
def pack_columns(item: int, thread: int, matrix: Matrix, first: Array, weights: Array, scratch: Array) -> None:
    for row in range(item * LANES, (item + 1) * LANES):
        scale = np.float32(0)
        for start in range(0, weights.shape[1], GROUP):
            scale = max(scale, safe_scale(weights[row, start : start + GROUP]))
        matrix.scales[first[0] + row] = scale
        round_to(scratch[thread], weights[row], scale)
        put_column(matrix.strips, first[0] + row, scratch[thread])


@native
def embed(
    row: int, thread: int, table: Matrix, scale: float, tokens: Array, slots: Array, positions: Array, out: Array
) -> None:
    token = tokens[slots[row], positions[row]]
    get_column(table.strips, token, out[row], np.float32(table.scales[token] * scale))


@native
def normalize(x: Array, gain: Array, size: int, epsilon: float, out: Array) -> None:
    squares = splat(0)
    for i in range(0, len(gain), LANES):
        squares = fma(load(x, i), load(x, i), squares)
    factor = splat(1 / math.sqrt(total(squares) / size + epsilon))
    for i in range(0, len(gain), LANES):
        store(out, i, load(x, i) * factor * load(gain, i))


@native
def norm(
    row: int, thread: int, x: Array, gain: Array, size: int, epsilon: float, scratch: Array, out: Integers
) -> None:
    normalize(x[row], gain, size, epsilon, scratch[thread])
    to_integers(out, row, scratch[thread])


@native
def add_norm(row: int, thread: int, x: Array, gain: Array, size: int, epsilon: float, residual: Array) -> None:
    normalize(x[row], gain, size, epsilon, x[row])
    for i in range(0, len(gain), LANES):
        store(residual[row], i, load(residual[row], i) + load(x[row], i))


@native
def round_rows(row: int, thread: int, x: Array, out: Integers) -> None:
    to_integers(out, row, x[row])


@native
def gather(row: int, thread: int, x: Array, sources: Array, out: Array) -> None:
    for i in range(0, x.shape[1], LANES):
        store(out[row], i, load(x[sources[row]], i))


@native
def linear(
    item: int, thread: int, x: Integers, rows: Array, matrix: Matrix, finish: int, scratch: Array, out: Array
) -> None:
    block, panel = divmod(item, len(matrix.scales) // PANEL)
    blocks = (rows[0] + BLOCK_ROWS - 1) // BLOCK_ROWS
    first, last = rows[0] * block // blocks, rows[0] * (block + 1) // blocks
    column, products = panel * PANEL, scratch[thread]
    strips = shifted(matrix.strips, column // matrix.strips.width * matrix.strips.strip_stride)
    # One pass streams the weights. Several passes work on one strip while they fetch the next.
    upcoming = strips.address + (STREAM_AHEAD if last - first <= len(matrix.tiles) else strips.strip_stride)
    values, scales = x.values[first:last], x.scales[first:]
    multiply(matrix.tiles, values, scales, strips, matrix.inputs, PANEL, products, False, upcoming)

    for row in range(first, last):
        sums, result = products[row - first], out[row]
        for i in range(0, PANEL if finish <= ADD else PANEL // 2, LANES):
            value = _scaled(matrix, sums, column, i)
            if finish == WRITE:
                store(result, column + i, value)
            elif finish == ADD:
                store(result, column + i, load(result, column + i) + value)
            else:
                up = _scaled(matrix, sums, column, i + PANEL // 2)
                store(result, column // 2 + i, _activate(value, finish) * up)


@native
def _scaled(matrix: Matrix, sums: Array, column: int, i: int) -> Vector:
    return fma(load(sums, i), load(matrix.scales, column + i), load(matrix.bias, column + i))


@native
def _activate(x: Vector, kind: int) -> Vector:
    """Both are x times a sigmoid, since 1 + tanh(z) = 2 * sigmoid(2 * z)."""
    z = x if kind == SILU else x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)
    return x / (exp2(minimum(z * -LOG2_E, 100.0)) + 1.0)
