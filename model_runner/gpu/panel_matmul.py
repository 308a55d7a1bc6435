"""Products with quantised matrices and with experts.

The weights are the left operand, which tensor cores take from registers: so they are widened on their way in, and a
tile can have few rows. They are rounded to 16 bits there, as the checkpoint's own library would round them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.architecture import Activation
from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch, await_inputs, power_of_2, release_next
from model_runner.gpu.matmul import Matrix, activate, place_tile
from model_runner.gpu.panels import PADDING, Panels, read_tile
from model_runner.gpu.tiles import Tile, choose_panel_tile

SPLIT_OUTPUTS = 24576  # a product with fewer outputs has too few tiles to keep a large card's memory busy
MOST_SPLITS = 4


@dataclass(frozen=True)
class Routes:
    """Which rows of the result each expert computes. Row r of a step has the rows r * chosen + rank."""

    members: Tensor  # [place, expert]
    shares: Tensor | None  # by row of the result: what to multiply it by


def count_splits(matrix: Matrix | Panels) -> int:
    """Into how many terms a product is cut along its inputs, if the next kernel will add them. The batch has no say."""
    if isinstance(matrix, Matrix):
        return 1
    return max(1, min(MOST_SPLITS, SPLIT_OUTPUTS // matrix.outputs, triton.cdiv(matrix.inputs, PADDING.value)))


def multiply_panels(
    card: Card,
    x: Tensor,
    counts: Tensor,
    matrix: Panels,
    out: Tensor,
    activation: Activation | None = None,
    routes: Routes | None = None,
    tile: Tile | None = None,
) -> Launch:
    """`counts` holds the number of rows, or each expert's. An `out` wider than the product gets it in terms."""
    rows, experts = len(out), routes.members.shape[1] if routes else 1
    outputs = matrix.outputs // experts
    splits = max(1, out.shape[1] // outputs)
    tile = tile or choose_panel_tile(card, triton.cdiv(rows, experts), splits * matrix.outputs, matrix.bits)
    programs = min(rows, triton.cdiv(rows, tile.rows) + experts - 1) * triton.cdiv(outputs, tile.columns) * splits
    return Launch(
        _multiply_panels,
        min(programs, 8 * card.multiprocessors) if routes else programs,
        *(x, matrix.values, matrix.scales, matrix.bias, out, counts, outputs, matrix.inputs, matrix.group),
        *((routes.members, routes.shares) if routes else (None, None)),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        BITS=matrix.bits,
        SPLITS=splits,
        EXPERTS=experts,
        REPEATS=rows // len(x),
        ACTIVATION=activation,
        OVERLAP=card.overlaps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _multiply_panels(
    x: tensor,
    values: tensor,
    scales: tensor,
    bias: tensor,
    out: tensor,
    counts: tensor,
    outputs: tensor,
    inputs: tensor,
    GROUP: constexpr,
    members: tensor,
    shares: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    BITS: constexpr,
    SPLITS: constexpr,
    EXPERTS: constexpr,
    REPEATS: constexpr,
    ACTIVATION: constexpr,
    OVERLAP: constexpr,
) -> None:
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    experts = tl.arange(0, power_of_2(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    row_tiles, column_tiles = tl.sum(tiles), (outputs + COLUMNS - 1) // COLUMNS * SPLITS
    parts, across = (inputs + PADDING - 1) // PADDING, tl.arange(0, DEPTH)[None, :]
    for tile in range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0)):
        row_tile, column_tile = place_tile(tile, row_tiles, column_tiles)
        split, column = column_tile % SPLITS, column_tile // SPLITS * COLUMNS
        columns, rows = column + tl.arange(0, COLUMNS), row_tile * ROWS + tl.arange(0, ROWS)
        owned = tl.minimum(columns, outputs - 1)
        if members is None:
            used = rows < tl.load(counts)
        else:
            earlier = tl.cumsum(tiles, 0) <= row_tile
            expert = tl.sum(earlier.to(tl.int32))
            places = rows - tl.sum(tl.where(earlier, tiles, 0)) * ROWS
            used, owned = places < tl.load(counts + expert), expert * outputs + owned
            rows = tl.load(members + places * EXPERTS + expert, used, 0)
        sources = x + (rows // REPEATS).to(tl.int64)[:, None] * inputs + across

        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for turn in range(
            split * parts // SPLITS * (PADDING // DEPTH), (split + 1) * parts // SPLITS * (PADDING // DEPTH)
        ):
            right = tl.load(sources + turn * DEPTH, used[:, None] & (across < inputs - turn * DEPTH), 0.0)
            left = read_tile(values, scales, EXPERTS * outputs, owned, turn * DEPTH, DEPTH, BITS, GROUP)
            total = tl.dot(left.to(right.dtype), right.T, total)

        if bias is not None:
            total += tl.where(split == 0, tl.load(bias + owned), 0.0)[:, None]
        if shares is not None:
            total *= tl.load(shares + rows, used, 0.0)[None, :]
        if ACTIVATION is None:
            result, width = total.T, outputs
        else:
            result, width, column = activate(total.T, ACTIVATION), outputs // 2, column // 2
        written = column + tl.arange(0, result.shape[1])[None, :]
        starts = out + (rows.to(tl.int64) * SPLITS + split)[:, None] * width
        tl.store(starts + written, result, used[:, None] & (written < width))
