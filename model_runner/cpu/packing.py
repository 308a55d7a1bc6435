"""Lays weights out as strips, once, in the order that the tile reads them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import Array, standalone
from model_runner.cpu.layout import SPAN, STREAMS, Format
from model_runner.cpu.linear import PANEL, Matrix
from model_runner.cpu.machine import half_bits
from model_runner.cpu.memory import Arena, padded
from model_runner.cpu.products import put_column, round_to, safe_scale, strips_of
from model_runner.cpu.tile import tile_addresses
from model_runner.parallel import in_parallel
from model_runner.weights import Weights

NARROW_FORMATS = {8: Format(8, group=64), 4: Format(4, group=32)}
SCALE_BOOST = 256  # keeps small scales out of float16's subnormal range
PART_WEIGHTS = 1 << 18  # that a thread widens to float32 at a time, and that stay in its cache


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
        form, width = _format_for(sides[0]), self._instructions.columns
        columns, inputs = copies * _columns(sides), padded(sides[0].values.shape[1], PANEL)
        words = self._arena.zeros(STREAMS, columns // width, inputs // form.inputs_per_turn, width, dtype=np.int32)
        groups = self._arena.zeros(
            columns // width, inputs // form.group if form.group else 0, 2, width, dtype=np.int16
        )
        scales, bias = self._arena.zeros(2, columns, dtype=np.float32)
        return Matrix(
            strips_of(words, form.bits, groups), groups, scales, bias, inputs, tile_addresses(self._instructions, form)
        )

    def fill(self, matrix: Matrix, copy: int, *sides: Weights) -> None:
        outputs, share = np.arange(len(sides[0].values)), PANEL // len(sides)
        rows = padded(PART_WEIGHTS // matrix.inputs + 1, share)
        for side, weights in enumerate(sides):
            columns = copy * _columns(sides) + outputs // share * PANEL + side * share + outputs % share
            if weights.bias is not None:
                matrix.bias[columns] = weights.bias.float()
            parts = [(matrix, columns[i : i + rows], weights.rows(i, i + rows)) for i in outputs[::rows]]
            in_parallel(_fill_part, parts, self._threads)


def _columns(sides: tuple[Weights, ...]) -> int:
    return len(sides) * padded(len(sides[0].values), PANEL)


def _format_for(weights: Weights) -> Format:
    """Quantised weights that no narrow format can hold are widened."""
    form = NARROW_FORMATS.get(weights.bits) if weights.zeros is not None else None
    whole_row = weights.group >= weights.values.shape[1]
    return form if form and form.group and (whole_row or weights.group % form.group == 0) else Format(16)


def _fill_part(matrix: Matrix, columns: Array, part: Weights) -> None:
    def padded_array(values: Tensor) -> Array:
        extra = matrix.inputs - values.shape[1]
        return (pad(values, (0, extra)) if extra else values).contiguous().numpy()

    if matrix.strips.bits == 16:
        _pack_floats(matrix, columns, padded_array(part.widened().float()), np.empty(matrix.inputs, np.int16))
    else:
        assert part.scales is not None and part.zeros is not None
        groups = torch.stack([part.scales, part.zeros]).numpy()
        _pack_codes(matrix, columns, padded_array(part.values), groups, part.group)


@standalone
def _pack_floats(matrix: Matrix, columns: Array, weights: Array, rounded: Array) -> None:
    for row, column in enumerate(columns):
        scale = np.float32(0)
        for start in range(0, matrix.inputs, SPAN):
            scale = max(scale, safe_scale(weights[row, start : start + SPAN]))
        matrix.scales[column] = scale
        round_to(rounded, weights[row], scale)
        put_column(matrix.strips, column, rounded)


@standalone
def _pack_codes(matrix: Matrix, columns: Array, codes: Array, groups: Array, their_group: int) -> None:
    """`groups` is [scale or zero, row, group]. One of them may span several of ours."""
    count = matrix.groups.shape[1]
    for group in range(count):
        theirs = min(group * matrix.inputs // count // their_group, groups.shape[2] - 1)
        for row, column in enumerate(columns):
            strip, lane = divmod(np.uint32(column), np.uint32(matrix.strips.width))
            matrix.groups[strip, group, 0, lane] = half_bits(groups[0, row, theirs] * SCALE_BOOST)
            matrix.groups[strip, group, 1, lane] = half_bits(groups[1, row, theirs])
    for row, column in enumerate(columns):
        matrix.scales[column] = 1 / SCALE_BOOST
        put_column(matrix.strips, column, codes[row])
