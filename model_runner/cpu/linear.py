"""The kernel for linear layers."""

import math
from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import BLOCK_ROWS, COPY_STREAM_STRIDE, RESULT_WIDTH, STREAMS
from model_runner.cpu.machine import prefetch_all
from model_runner.cpu.memory import by_thread
from model_runner.cpu.products import SharedCode, Strips, multiply, multiply_in_parts, shifted
from model_runner.cpu.simd import LANES, LOG2_E, Vector, exp2, fma, load, minimum, store

PANEL = 64  # the most columns in one item of work; every width is padded with zeros to a multiple
TURNS_AHEAD = 7  # how far fetching runs ahead of a single pass
WRITE, ADD, SILU, GELU_TANH = range(4)  # what is done with a product


class Matrix(NamedTuple):
    strips: Strips
    groups: Array  # what `strips.groups` points to
    crossings: Array  # see `multiply_in_parts`
    scales: Array  # by column
    bias: Array
    inputs: int
    tiles: Array
    stepped: int  # Numba cannot keep a bool in a kernel's record
    shared_from: int  # rows
    shared: SharedCode


class ProductScratch(NamedTuple):
    """By thread."""

    products: Array
    copies: Array

    @staticmethod
    def allocate(threads: int) -> ProductScratch:
        copies = by_thread(threads, STREAMS, COPY_STREAM_STRIDE, dtype=np.uint8)
        return ProductScratch(by_thread(threads, BLOCK_ROWS, RESULT_WIDTH), copies)


class Cut(NamedTuple):
    """How a product is divided into items."""

    rows: Array  # one number, for this step
    blocks: Array  # of rows; likewise
    columns: int  # in an item


@native
def linear(
    item: int, thread: int, x: Array, cut: Cut, matrix: Matrix, finish: int, scratch: ProductScratch, out: Array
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
    scratch: ProductScratch,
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
    start, width = (to, columns) if finish <= ADD else (to // 2, PANEL // 2)
    for row in range(first, last):
        prefetch_all(out[row, start : start + width])
    if last - first >= matrix.shared_from:
        crossings, copy = matrix.crossings[strip : strip + columns // strips.width], scratch.copies[thread]
        multiply_in_parts(matrix.shared, x[first:last], strips, crossings, matrix.inputs, copy, products)
    else:
        # One pass streams the weights. Several passes work on one strip while they fetch the next.
        single_pass = last - first <= len(matrix.tiles)
        upcoming = strips.address + (TURNS_AHEAD * 4 * strips.width if single_pass else strips.strip_stride)
        multiply(matrix.tiles, x[first:last], 0, strips, matrix.inputs, columns, products, upcoming)

    for row in range(first, last):
        sums, result = products[row - first], out[row]
        for i in range(0, width, LANES):
            value = _scaled(matrix, sums, column, i)
            if finish == WRITE:
                store(result, start + i, value)
            elif finish == ADD:
                store(result, start + i, load(result, start + i) + value)
            else:
                up = _scaled(matrix, sums, column, i + PANEL // 2)
                store(result, start + i, _activate(value, finish) * up)


@native
def _scaled(matrix: Matrix, sums: Array, column: int, i: int) -> Vector:
    return fma(load(sums, i), load(matrix.scales, column + i), load(matrix.bias, column + i))


@native
def _activate(x: Vector, kind: int) -> Vector:
    """Both are x times a sigmoid, since 1 + tanh(z) = 2 * sigmoid(2 * z)."""
    z = x if kind == SILU else x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi)
    return x / (exp2(minimum(z * -LOG2_E, 100.0)) + 1.0)
