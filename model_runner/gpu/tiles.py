"""Which tile a matrix product uses. The choice changes its speed and never its bits."""

from dataclasses import dataclass, replace
from functools import cache

import triton

from model_runner.gpu.card import Card


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int  # how much of the inner dimension one turn of the loop takes
    warps: int
    stages: int  # how many turns' operands are on their way at once
    copy_engine: bool = False  # whether Hopper's tensor copy engine moves the operands
    persistent: bool = False  # whether one program on each multiprocessor takes tile after tile


TILES = (
    Tile(16, 32, 256, 4, 5),
    Tile(16, 64, 128, 4, 5),
    Tile(32, 32, 256, 4, 4),
    Tile(32, 64, 128, 4, 5),
    Tile(64, 32, 128, 4, 6, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(64, 128, 64, 4, 4, True),
    Tile(128, 64, 64, 4, 6, True),
    Tile(128, 128, 64, 8, 5, True, True),
    Tile(128, 256, 64, 8, 4, True, True),
)


@cache
def choose_tile(card: Card, rows: int, outputs: int, output_bytes: float) -> Tile:
    """`output_bytes` is what the product stores for each row and column."""
    if card.interpreted:  # it pays by the program
        return Tile(min(64, triton.next_power_of_2(rows)), 256, 128, 4, 1, copy_engine=rows > 32)

    def cost(tile: Tile) -> int:
        """A multiprocessor's time goes with the operands that it fetches."""
        count: int = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns)
        return -(-count // card.multiprocessors) * (tile.rows + tile.columns)

    fitted = (_fit(tile, card, output_bytes) for tile in TILES if tile.rows >= min(rows, 64))
    return min((tile for tile in fitted if tile.stages >= 3), key=cost)


def _fit(tile: Tile, card: Card, output_bytes: float) -> Tile:
    # A persistent program stores one tile from shared memory while it loads the next.
    persistent = tile.persistent and card.hopper and output_bytes <= 2
    room = card.shared_bytes - 1024 - persistent * int(tile.rows * tile.columns * output_bytes)
    stages = min(tile.stages, room // (2 * (tile.rows + tile.columns) * tile.depth))
    return replace(tile, stages=stages, copy_engine=tile.copy_engine and card.hopper, persistent=persistent)
