"""How the two sides of a product, and its result, lie in memory. Fixed strides keep a tile's addressing free."""

from dataclasses import dataclass

import numpy as np

SPAN = 256  # inputs of a row that share a scale; their products are summed in int32
RUN = 32  # inputs in the smallest group of quantised weights

# The left side is an array of these, at [row, piece of the row].
PIECE = np.dtype(
    [
        ("values", np.int16, SPAN),
        ("scale", np.float32),
        ("total", np.float32),  # of a query's values, scaled
        ("outliers", np.int64),  # see winograd.py
        ("crossing", np.int32),  # likewise
        ("padding", np.int32, 11),  # to whole cache lines
        ("sums", np.int32, 2 * SPAN // RUN),  # of each run; then of the two runs that each is one of
    ],
    align=True,
)
FIELDS = {name: field[1] for name, field in dict(PIECE.fields or {}).items()}

# The right side is strips of words, at [stream, strip, turn, column]. Each turn of a tile's loop takes a column's next
# word from every stream: memory is faster when it is read at places far apart.
STREAMS = 4

# Narrow weights that many rows meet are first restored to int16, a part of a strip at a time, in the first cache.
COPY_WEIGHTS = 16384
COPY_STREAM_STRIDE = 2 * COPY_WEIGHTS // STREAMS + 1024  # bytes; the streams then fall in different cache sets

BLOCK_ROWS = 256  # the most rows in one item of a product
RESULT_WIDTH = SPAN + 16  # floats from one row of a result to the next, which then fall in different cache sets

FLOAT_BITS = 12  # of a weight from bfloat16: see floats.py
NEGATIVE = 8  # the sign bit of its factor's code
FACTORS = tuple(sign * (2**code // 2) for sign in (1, -1) for code in range(NEGATIVE))  # zero clears an unwanted byte


@dataclass(frozen=True)
class Format:
    """Each half of a word holds one int16, or several unsigned codes for successive pairs, lowest bits first.

    Floats lie otherwise, as floats.py says.
    """

    bits: int
    group: int | None = None  # inputs of a column that share two 16-bit numbers, which are kept in one more stream
    # If so those are integers, and step * code - offset is an int16 weight. If not, a float scale and an integer zero.
    stepped: bool = False
    crossed: bool = False  # int16, for the tile of winograd.py

    @property
    def whole(self) -> bool:
        """Whether each weight stands for an int16."""
        return self.stepped or not self.group

    @property
    def words(self) -> int:
        """That a turn takes from each stream, for each column."""
        return 3 if self.bits == FLOAT_BITS else 1

    @property
    def fields(self) -> int:
        return 16 * self.words // self.bits

    @property
    def inputs_per_turn(self) -> int:
        return STREAMS * 2 * self.fields
