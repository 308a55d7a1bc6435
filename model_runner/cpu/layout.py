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
        ("sums", np.float32, SPAN // RUN),  # of each run, scaled
        ("double_sums", np.float32, SPAN // RUN),  # at an even place, of that run and the next
        ("padding", np.int32, 15),  # to whole cache lines
    ],
    align=True,
)
FIELDS = {name: field[1] for name, field in dict(PIECE.fields or {}).items()}

# The right side is strips of words, at [stream, strip, turn, column]. Each turn of a tile's loop takes a column's next
# word from every stream: memory is faster when it is read at places far apart.
STREAMS = 4

RESULT_WIDTH = SPAN + 16  # floats from one row of a result to the next, which then fall in different cache sets


@dataclass(frozen=True)
class Format:
    """Each half of a word holds one int16, or several unsigned codes for successive pairs, lowest bits first."""

    bits: int
    group: int | None = None  # inputs of a column that share a float16 scale and zero, kept in one more stream

    @property
    def inputs_per_turn(self) -> int:
        return STREAMS * 32 // self.bits
