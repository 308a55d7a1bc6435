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

PREFETCH_BYTES = 12 << 20  # about what memory can deliver while the small kernels before a product run
BAND = constexpr(8)  # tiles that run together cover this many tiles of rows, so that they share operands in L2


@dataclass(frozen=True)
class Matrix:
    """In a gated matrix the gate's rows and the other's alternate, so that a pair meets in one thread."""

    values: Tensor  # [outputs, inputs]
    bias: Tensor | None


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
    prefetched = min(inputs, PREFETCH_BYTES // (2 * outputs)) // 64 * 64
    return Launch(
        _multiply,
        min(tiles, card.multiprocessors) if tile.persistent else tiles,
        TensorDescriptor.from_tensor(x.values, [tile.rows, tile.depth]) if engine_reads else x.values,
        TensorDescriptor.from_tensor(matrix.values, [tile.columns, tile.depth]) if engine_reads else matrix.values,
        TensorDescriptor.from_tensor(out, [tile.rows, written]) if engine_writes else out,
        *(matrix.values, matrix.bias, x.count, outputs, inputs, prefetched),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        ACTIVATION=activation,
        ENGINE_READS=engine_reads,
        ENGINE_WRITES=engine_writes,
        PERSISTENT=tile.persistent,
        OVERLAP=card.hopper,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["prefetched"])
def _multiply(
    x: tensor,
    weights: tensor,
    out: tensor,
    weights_address: tensor,
    bias: tensor,
    count: tensor,
    outputs: tensor,
    inputs: tensor,
    prefetched: tensor,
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
    if OVERLAP and not PERSISTENT:
        _prefetch(weights_address, outputs, inputs, prefetched, COLUMNS)
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    row_tiles, column_tiles = tl.cdiv(rows, ROWS), tl.cdiv(outputs, COLUMNS)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=PERSISTENT):
        band, within = tile // (column_tiles * BAND) * BAND, tile % (column_tiles * BAND)
        height = tl.minimum(row_tiles - band, BAND)
        row, column = (band + within % height) * ROWS, within // height * COLUMNS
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
            gate, up = total.reshape(ROWS, COLUMNS // 2, 2).split()
            _write_tile(out, _activate(gate, ACTIVATION) * up, row, column // 2, rows, outputs // 2, ENGINE_WRITES)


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
def _activate(x: tensor, ACTIVATION: constexpr) -> tensor:
    # GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y.
    return x * tl.sigmoid(x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _prefetch(weights: tensor, outputs: tensor, inputs: tensor, columns: tensor, ROWS: constexpr) -> None:
    """Ask for the first columns of the weights, so that memory is busy while this kernel waits for its inputs."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if (columns > 0) & (inputs % 8 == 0) & (tl.program_id(0) * ROWS + ROWS <= outputs):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3;"
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r,r",
            [weights + rows.to(tl.int64) * inputs, 2 * columns, tl.full((ROWS,), ROWS, tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )
