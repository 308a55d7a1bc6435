"""How a product is cut into items of work, so that every thread has some. The bits do not depend on it."""

from functools import cache

from model_runner.cpu.linear import PANEL

ITEMS_A_THREAD = 12  # with this many, the odd one out costs little
LEAST_BLOCK_ROWS = 6  # of the tallest tile
READING_ROWS = 8  # reading an item's weights takes about as long as multiplying this many rows by them


def item_columns(columns: int, narrowest: int, threads: int) -> int:
    width = PANEL
    while width > narrowest and columns // width < ITEMS_A_THREAD * threads:
        width //= 2
    return width


@cache
def row_blocks(rows: int, items_a_block: int, threads: int, most_rows: int) -> int:
    """Each further block reads the weights again, so rows are cut only as far as that ends the product sooner."""

    def time(blocks: int) -> float:
        return -(-blocks * items_a_block // threads) * (rows / blocks + READING_ROWS)

    fewest, most = -(-rows // most_rows), -(-rows // LEAST_BLOCK_ROWS)
    return min(range(fewest, min(most, fewest + threads) + 1), key=time) if rows else 0
