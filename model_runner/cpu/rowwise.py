"""Kernels whose item is one row: embedding, norms, rounding and gathering."""

import math

import numpy as np

from model_runner.cpu.floats import get_floats
from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import FLOAT_BITS
from model_runner.cpu.linear import Matrix
from model_runner.cpu.machine import from_half
from model_runner.cpu.products import get_column, to_pieces
from model_runner.cpu.simd import LANES, fma, load, splat, store, total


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
    if table.strips.bits == FLOAT_BITS:
        get_floats(table.strips, token, values)
    else:
        get_column(table.strips, token, values)
    strip, lane = divmod(token, table.strips.width)
    count = table.groups.shape[1]
    for group in range(count):
        step, offset = table.groups[strip, group, 0, lane], table.groups[strip, group, 1, lane]
        for i in range(group * len(values) // count, (group + 1) * len(values) // count):
            values[i] = values[i] * step - offset if table.stepped else (values[i] - offset) * from_half(step)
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
    normalize(x[row], gain, size, epsilon, scratch[thread, 0])
    to_pieces(out, row, scratch[thread, 0])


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
