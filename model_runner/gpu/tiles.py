"""Which tile a matrix product uses. The choice changes its speed and never its bits."""

from dataclasses import dataclass, replace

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


def choose_tile(card: Card, rows: int, outputs: int) -> Tile:
    if card.interpreted:
        return Tile(64, 256, 128, 4, 1, copy_engine=True)
    if rows <= 32:
        return Tile(rows, 32 if outputs < 8192 else 64, 256 if outputs < 8192 else 128, 4, 4)
    if rows <= 64:
        return Tile(64, 32 if outputs < 5000 else 64, 128, 4, 5, True)
    if rows <= 128:
        return Tile(64, 64, 128, 4, 5, True) if outputs < 5000 else Tile(128, 64, 64, 4, 4, True)
    if rows <= 256:
        return Tile(128, 64, 64, 4, 6, True) if outputs < 5000 else Tile(128, 128, 64, 4, 5, True, True)
    if rows <= 512:
        return Tile(128, 128, 64, 4, 5, True, True)
    return Tile(128, 256, 64, 8, 3, True, True)
