"""Matrix products. Each output is one chain of tensor-core steps along the inner dimension, whatever the tile."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from model_runner.architecture import Activation
from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch, await_inputs, release_next
from model_runner.gpu.step import Rows
from model_runner.gpu.tiles import Tile, choose_tile

BAND = constexpr(8)  # tiles that run together cover this many tiles of rows, so that they share operands in L2


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [outputs, inputs]
    bias: Tensor | None

    @property
    def outputs(self) -> int:
        return len(self.values)


def multiply(
    card: Card, x: Rows, matrix: Matrix, out: Tensor, activation: Activation | None = None, tile: Tile | None = None
) -> Launch:
    rows, (outputs, inputs) = len(x.values), matrix.values.shape
    tile = tile or choose_tile(card, rows, outputs, out.itemsize / (2 if activation else 1))
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns)
    # The copy engine needs rows that start on 16 bytes, and shared memory for all that it stores.
    engine_reads = tile.copy_engine and inputs % 8 == 0
    engine_writes = engine_reads and tile.persistent and out.itemsize == 2 and out.shape[1] % 8 == 0
    written = tile.columns // 2 if activation else tile.columns
    return Launch(
        _multiply,
        min(tiles, card.multiprocessors) if tile.persistent else tiles,
        TensorDescriptor.from_tensor(x.values, [tile.rows, tile.depth]) if engine_reads else x.values,
        TensorDescriptor.from_tensor(matrix.values, [tile.columns, tile.depth]) if engine_reads else matrix.values,
        TensorDescriptor.from_tensor(out, [tile.rows, written]) if engine_writes else out,
        *(matrix.bias, x.count, outputs, inputs),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        ACTIVATION=activation,
        ENGINE_READS=engine_reads,
        ENGINE_WRITES=engine_writes,
        PERSISTENT=tile.persistent,
        OVERLAP=card.overlaps,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _multiply(
    x: tensor,
    weights: tensor,
    out: tensor,
    bias: tensor,
    count: tensor,
    outputs: tensor,
    inputs: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    ACTIVATION: constexpr,
    ENGINE_READS: constexpr,
    ENGINE_WRITES: constexpr,
    PERSISTENT: constexpr,
    OVERLAP: constexpr,
) -> None:
    rows = tl.load(count)
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLUMNS)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=PERSISTENT):
        row_tile, column_tile = place_tile(tile, row_tiles, column_tiles)
        row, column = row_tile * ROWS, column_tile * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for turn in range(tl.cdiv(inputs, DEPTH)):
            left = _read_tile(x, row, turn * DEPTH, rows, inputs, ROWS, DEPTH, ENGINE_READS)
            right = _read_tile(weights, column, turn * DEPTH, outputs, inputs, COLUMNS, DEPTH, ENGINE_READS)
            total = tl.dot(left, right.T, total)
        if bias is not None:
            columns = column + tl.arange(0, COLUMNS)
            total += tl.load(bias + columns, columns < outputs)[None, :]
        if ACTIVATION is None:
            _write_tile(out, total, row, column, rows, outputs, ENGINE_WRITES)
        else:
            _write_tile(out, activate(total, ACTIVATION), row, column // 2, rows, outputs // 2, ENGINE_WRITES)


@triton.jit
def place_tile(tile: tensor, row_tiles: tensor, column_tiles: tensor) -> tensor:
    band, within = tile // (column_tiles * BAND) * BAND, tile % (column_tiles * BAND)
    height = tl.maximum(tl.minimum(row_tiles - band, BAND), 1)  # a pipelined loop also places tiles past its last
    return band + within % height, within // height


@triton.jit
def _read_tile(
    source: tensor,
    row: tensor,
    column: tensor,
    height: tensor,
    width: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    ENGINE: constexpr,
) -> tensor:
    """A tile of a row-major matrix of 16-bit values, with zeros past its right edge."""
    if ENGINE:
        tile = source.load([row, column])
    else:
        rows, columns = tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        corner = source + row.to(tl.int64) * width
        tile = tl.load(corner + (rows * width + columns), (row + rows < height) & (columns < width), 0.0)
    return tile


@triton.jit
def _write_tile(
    out: tensor, tile: tensor, row: tensor, column: tensor, height: tensor, width: tensor, ENGINE: constexpr
) -> None:
    if ENGINE:
        out.store([row, column], tile.to(out.dtype))
    else:
        rows, columns = tl.arange(0, tile.shape[0])[:, None], column + tl.arange(0, tile.shape[1])[None, :]
        corner = out + row.to(tl.int64) * width
        tl.store(corner + (rows * width + columns), tile, (row + rows < height) & (columns < width))


@triton.jit
def activate(pairs: tensor, ACTIVATION: constexpr) -> tensor:
    x, up = pairs.reshape(pairs.shape[0], pairs.shape[1] // 2, 2).split()
    # GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y.
    return x * tl.sigmoid(x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)) * up
