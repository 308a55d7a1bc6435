"""Lays weights out as strips, once, in the order that the tile reads them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.cpu.jit import Array, native
from model_runner.cpu.linear import PANEL, Matrix
from model_runner.cpu.memory import Arena, padded, zeros
from model_runner.cpu.products import put_column, round_to, safe_scale, strips_of
from model_runner.cpu.simd import LANES
from model_runner.cpu.tile import GROUP, STREAMS, Format, InstructionSet, tile_addresses
from model_runner.cpu.workers import Items, Program, Workers
from model_runner.weights import Weights

NARROW_FORMATS = {8: Format(8, group=64), 4: Format(4, group=32)}
SCALE_BOOST = 256  # keeps small scales out of float16's subnormal range
STAGED_COLUMNS = 256  # widened to float32 at a time


class Packer:
    def __init__(self, instructions: InstructionSet, workers: Workers) -> None:
        self._instructions, self._workers, self._arena = instructions, workers, Arena()

    def pack(self, weights: Weights) -> Matrix:
        matrix = self.allocate(weights, copies=1)
        self.fill(matrix, 0, weights)
        return matrix

    def allocate(self, like: Weights, copies: int) -> Matrix:
        """A matrix with room for several sets of weights, side by side."""
        form, width = _format_for(like), self._instructions.columns
        columns, inputs = copies * padded(len(like.values), PANEL), padded(like.values.shape[1], PANEL)
        words = self._arena.zeros(STREAMS, columns // width, inputs // form.inputs_per_turn, width, dtype=np.int32)
        groups = self._arena.zeros(
            columns // width, inputs // form.group if form.group else 0, 2, width, dtype=np.int16
        )
        scales, bias = self._arena.zeros(2, columns, dtype=np.float32)
        return Matrix(
            strips_of(words, form.bits, groups), groups, scales, bias, inputs, tile_addresses(self._instructions, form)
        )

    def fill(self, matrix: Matrix, copy: int, weights: Weights) -> None:
        outputs, inputs = weights.values.shape
        start, narrow = copy * padded(outputs, PANEL), matrix.strips.bits < 16
        if weights.bias is not None:
            matrix.bias[start : start + outputs] = weights.bias.float()
        if narrow:
            self._fill_groups(matrix, start, weights)
        staged, (first, count) = torch.zeros(STAGED_COLUMNS, matrix.inputs), np.array([[start], [0]])
        program, scratch = Program(), zeros(self._workers.threads, matrix.inputs, dtype=np.int16)
        program.add(_pack_columns, Items(count, per=LANES), matrix, first, staged.numpy(), scratch)
        for row in range(0, outputs, STAGED_COLUMNS):
            part = weights.rows(row, row + STAGED_COLUMNS)
            count[0] = len(part.values)
            staged[: count[0], :inputs], staged[count[0] :] = part.values if narrow else part.widened(), 0
            self._workers.run(program)
            first += count

    def _fill_groups(self, matrix: Matrix, start: int, weights: Weights) -> None:
        assert weights.scales is not None and weights.zeros is not None
        _, count, _, width = matrix.groups.shape
        ours = torch.arange(count) * (matrix.inputs // count) // weights.group  # one of theirs may span several
        both = torch.stack([weights.scales * SCALE_BOOST, weights.zeros], dim=-1).half()
        both = _whole_panels(both[:, ours.clamp(max=both.shape[1] - 1)])
        strips = torch.unflatten(both, 0, (-1, width)).permute(0, 2, 3, 1).view(torch.int16)
        torch.from_numpy(matrix.groups)[start // width :][: len(strips)] = strips


def interleave(gate: Weights, up: Weights) -> Weights:
    """Each panel gets half a panel of gate columns, and then the matching up columns."""

    def join(parts: list[Tensor]) -> Tensor:
        return torch.stack(
            [torch.unflatten(_whole_panels(part), 0, (-1, PANEL // 2)) for part in parts], dim=1
        ).flatten(0, 2)

    return Weights.stack([gate, up], join)


def _whole_panels(rows: Tensor) -> Tensor:
    return pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % PANEL)) if len(rows) % PANEL else rows


def _format_for(weights: Weights) -> Format:
    """Quantised weights that no narrow format can hold are widened."""
    form = NARROW_FORMATS.get(weights.bits) if weights.zeros is not None else None
    whole_row = weights.group >= weights.values.shape[1]
    return form if form and form.group and (whole_row or weights.group % form.group == 0) else Format(16)


@native
def _pack_columns(item: int, thread: int, matrix: Matrix, first: Array, staged: Array, scratch: Array) -> None:
    for row in range(item * LANES, (item + 1) * LANES):
        scale = np.float32(1)
        if matrix.strips.bits == 16:
            scale = safe_scale(staged[row, :GROUP])
            for start in range(GROUP, matrix.inputs, GROUP):
                scale = max(scale, safe_scale(staged[row, start : start + GROUP]))
        matrix.scales[first[0] + row] = scale if matrix.strips.bits == 16 else 1 / SCALE_BOOST
        round_to(scratch[thread], staged[row], scale)
        put_column(matrix.strips, first[0] + row, scratch[thread])
