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
    Tile(16, 32, 256, 4, 4),
    Tile(16, 64, 128, 4, 6),
    Tile(32, 32, 256, 4, 4),
    Tile(32, 64, 128, 4, 6, True),
    Tile(64, 32, 128, 4, 8, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(64, 128, 128, 4, 4, True),
    Tile(128, 64, 64, 4, 6, True),
    Tile(128, 128, 64, 8, 5, True, True),
    Tile(128, 256, 64, 8, 4, True, True),
)

# For `panel_matmul`, from the fewest rows up. With 64 columns for every 4 warps, all use one instruction.
PANEL_TILES = (
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(64, 64, 64, 4, 4),
    Tile(128, 128, 64, 8, 3),
    Tile(256, 128, 64, 8, 3),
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

    return min((tile for tile in dense_tiles(card, output_bytes) if tile.rows >= min(rows, 64)), key=cost)


@cache
def choose_panel_tile(card: Card, rows: int, outputs: int, bits: int) -> Tile:
    """Weights are widened again for each tile of rows, so this is the largest that leaves no multiprocessor idle."""
    if card.interpreted:
        return Tile(min(64, max(16, triton.next_power_of_2(rows))), 256, 64, 4, 1)

    def suits(tile: Tile) -> bool:
        count: int = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns)
        return tile.rows < 2 * rows and (tile.rows <= 64 or 4 * count >= 3 * card.multiprocessors)

    smallest, *others = panel_tiles(card, bits)
    return [smallest, *filter(suits, others)][-1]


def dense_tiles(card: Card, output_bytes: float) -> list[Tile]:
    """Those that the card has the shared memory for."""
    fitted = []
    # Under 64 rows a card from Hopper on may use another tensor-core instruction. Hopper's two were seen to round
    # alike. Those of the data-centre Blackwell cards have not been compared.
    for tile in (tile for tile in TILES if tile.rows >= 64 or not 100 <= card.capability < 120):
        # A persistent program stores one tile from shared memory while it loads the next.
        persistent = tile.persistent and card.copy_engine and output_bytes <= 2
        room = card.shared_bytes - 1024 - persistent * int(tile.rows * tile.columns * output_bytes)
        stages = min(tile.stages, room // (2 * (tile.rows + tile.columns) * tile.depth))
        fitted.append(
            replace(tile, stages=stages, copy_engine=tile.copy_engine and card.copy_engine, persistent=persistent)
        )
    return [tile for tile in fitted if tile.stages >= 3]


def panel_tiles(card: Card, bits: int) -> list[Tile]:
    fitted = []
    for tile in PANEL_TILES:
        stage_bytes = tile.depth * (16 * tile.rows + (bits + 1) * tile.columns) // 8  # a bit a weight for the scales
        fitted.append(replace(tile, stages=min(tile.stages, (card.shared_bytes - 1024) // stage_bytes)))
    return [tile for tile in fitted if tile.stages >= 3]
