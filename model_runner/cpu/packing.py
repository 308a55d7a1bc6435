"""Lays weights out as strips, once, in the order that the tile reads them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.cpu.floats import power_of_two, put_floats
from model_runner.cpu.generated import shared_code, tile_addresses
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import Array, native, standalone
from model_runner.cpu.layout import BLOCK_ROWS, FLOAT_BITS, SPAN, STREAMS, Format
from model_runner.cpu.linear import PANEL, Matrix
from model_runner.cpu.memory import Arena, padded
from model_runner.cpu.products import (
    SMALLEST_SCALE,
    STEP_MARGIN,
    put_column,
    round_to,
    safe_unit,
    strips_of,
)
from model_runner.cpu.simd import (
    LANES,
    absolute,
    any_at_least,
    lane_numbers,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from model_runner.cpu.winograd import PEAK_LIMIT, crossing
from model_runner.parallel import in_parallel
from model_runner.rounding import GROUPS, LONG_GROUP
from model_runner.weights import Weights, row_parts

SCALE_BOOST = 256  # keeps small scales out of float16's subnormal range
# The fewest rows that take a strip in parts. With fewer, one pass does, or widening in each pass was measured faster.
SHARED_FROM = {16: 7, FLOAT_BITS: 10, 8: 14, 4: 7}


class Packer:
    def __init__(self, instructions: InstructionSet, threads: int) -> None:
        self._instructions, self._threads, self._arena = instructions, threads, Arena()

    def pack(self, *sides: Weights) -> Matrix:
        """One layer; or gate and up, of which each panel then gets half a panel each."""
        matrix = self.allocate(*sides, copies=1)
        self.fill(matrix, 0, *sides)
        return matrix

    def allocate(self, *sides: Weights, copies: int) -> Matrix:
        """A matrix with room for several sets of such weights, side by side."""
        form, width = _format_for(*sides), self._instructions.columns
        columns, inputs = copies * _columns(sides), padded(sides[0].values.shape[1], PANEL)
        words = self._arena.zeros(
            STREAMS, columns // width, inputs // form.inputs_per_turn * form.words, width, dtype=np.int32
        )
        groups = self._arena.zeros(
            columns // width, inputs // form.group if form.group else 0, 2, width, dtype=np.int16
        )
        pieces = -(-inputs // SPAN) if self._instructions.winograd_rows else 0
        crossings = self._arena.zeros(columns // width, pieces, width, dtype=np.int32)
        scales, bias = self._arena.zeros(2, columns, dtype=np.float32)
        strips, tiles = strips_of(words, form.bits, groups), tile_addresses(self._instructions, form)
        shared_from, shared = _shared_from(form, len(tiles)), shared_code(self._instructions, form)
        return Matrix(strips, groups, crossings, scales, bias, inputs, tiles, int(form.stepped), shared_from, shared)

    def fill(self, matrix: Matrix, copy: int, *sides: Weights) -> None:
        outputs, share = np.arange(len(sides[0].values)), PANEL // len(sides)
        for side, weights in enumerate(sides):
            columns = copy * _columns(sides) + outputs // share * PANEL + side * share + outputs % share
            if weights.bias is not None:
                matrix.bias[columns] = weights.bias.float()
            parts = [(matrix, columns[rows], weights.rows(rows.start, rows.stop)) for rows in row_parts(weights.values)]
            in_parallel(_fill_part, parts, self._threads)


def _shared_from(form: Format, tallest: int) -> int:
    if not form.whole:
        return BLOCK_ROWS + 1  # never
    if form.bits == FLOAT_BITS and tallest < 6:  # short tiles would widen too often
        return tallest + 1
    return SHARED_FROM[form.bits]


def _columns(sides: tuple[Weights, ...]) -> int:
    return len(sides) * padded(len(sides[0].values), PANEL)


def _format_for(*sides: Weights) -> Format:
    weights = sides[0]
    if weights.zeros is None:
        return Format(FLOAT_BITS if all(side.values.dtype == torch.bfloat16 for side in sides) else 16)
    group = LONG_GROUP if weights.group % LONG_GROUP == 0 else GROUPS[weights.bits]
    # A 4-bit step is some hundreds of units, and loses little by being rounded. An 8-bit one has to be made whole.
    return Format(weights.bits, group, stepped=weights.bits == 4 or weights.units is not None)


def _fill_part(matrix: Matrix, columns: Array, part: Weights) -> None:
    def padded_array(values: Tensor) -> Array:
        extra = matrix.inputs - values.shape[1]
        return (pad(values, (0, extra)) if extra else values).contiguous().numpy()

    rounded = np.empty(matrix.inputs, np.int16)
    if part.zeros is None:
        _pack_unquantised(matrix, columns, padded_array(part.widened().float()), rounded)
        return
    assert part.scales is not None
    # One of their groups may span several of ours.
    theirs = np.minimum(
        np.arange(0, matrix.inputs, matrix.inputs // matrix.groups.shape[1]) // part.group, part.scales.shape[1] - 1
    )
    scales, zeros = (np.take(numbers.numpy(), theirs, axis=1) for numbers in (part.scales, part.zeros))
    codes = padded_array(part.values)
    if _format_for(part).stepped:
        matrix.scales[columns], steps, offsets = _whole_steps(part, codes, scales, zeros)
        _pack_codes(matrix, columns, codes, steps.astype(np.int16), offsets.astype(np.int16), rounded)
    else:
        matrix.scales[columns], halves = 1 / SCALE_BOOST, (scales * SCALE_BOOST).astype(np.float16)
        _pack_codes(matrix, columns, codes, halves.view(np.int16), zeros.astype(np.int16), rounded)


def _whole_steps(part: Weights, codes: Array, scales: Array, zeros: Array) -> tuple[Array, Array, Array]:
    """Each row's unit, and each group's step and offset."""
    units = np.empty(len(codes), np.float32) if part.units is None else part.units.numpy()
    if part.units is None:
        _choose_units(codes, part.values.shape[1], scales, zeros, np.empty(codes.shape[1], np.float32), units)
    exact, middle = scales / units[:, None], (2**part.bits - 1) / 2
    steps = np.rint(exact)
    return units, steps, np.rint(zeros * exact + middle * (steps - exact))  # a step's error counts from the middle code


@standalone
def _choose_units(codes: Array, inputs: int, scales: Array, zeros: Array, widened: Array, units: Array) -> None:
    """Also clears the scale of a group of zeros: a checkpoint may give it a large one, which would coarsen its row."""
    size = codes.shape[1] // scales.shape[1]
    for row in range(len(codes)):
        longest = 0.0
        for group in range(scales.shape[1]):
            scale, zero, peak = scales[row, group], zeros[row, group], splat(0)
            for i in range(group * size, (group + 1) * size, LANES):
                value = where_at_least(inputs - 1, lane_numbers(i), (load(codes[row], i) - zero) * scale)
                store(widened, i, value)
                peak = maximum(peak, absolute(value))
            scales[row, group] = scale = scale if any_at_least(peak, SMALLEST_SCALE) else 0
            longest = max(longest, abs(scale), abs(scale * zero))
        units[row] = max(longest / PEAK_LIMIT, float(safe_unit(widened))) * STEP_MARGIN


@standalone
def _pack_unquantised(matrix: Matrix, columns: Array, weights: Array, rounded: Array) -> None:
    for row, column in enumerate(columns):
        unit = safe_unit(weights[row])
        matrix.scales[column] = unit = unit if matrix.strips.bits == 16 else power_of_two(unit)
        round_to(rounded, weights[row], unit)
        if matrix.strips.bits == 16:
            put_column(matrix.strips, column, rounded)
        else:
            put_floats(matrix.strips, column, rounded)
        _cross(matrix, column, rounded)


@standalone
def _pack_codes(matrix: Matrix, columns: Array, codes: Array, steps: Array, offsets: Array, restored: Array) -> None:
    size = len(restored) // steps.shape[1]
    for row, column in enumerate(columns):
        strip, lane = divmod(column, matrix.strips.width)
        for group in range(steps.shape[1]):
            matrix.groups[strip, group, 0, lane] = steps[row, group]
            matrix.groups[strip, group, 1, lane] = offsets[row, group]
        put_column(matrix.strips, column, codes[row])
        if matrix.stepped and matrix.crossings.size:
            for group in range(steps.shape[1]):
                for i in range(group * size, (group + 1) * size, LANES):
                    store(restored, i, load(codes[row], i) * steps[row, group] - offsets[row, group])
            _cross(matrix, column, restored)


@native
def _cross(matrix: Matrix, column: int, weights: Array) -> None:
    strip, lane = divmod(column, matrix.strips.width)
    for piece in range(matrix.crossings.shape[1]):
        matrix.crossings[strip, piece, lane] = crossing(weights[piece * SPAN : (piece + 1) * SPAN])
