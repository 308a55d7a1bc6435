"""A plan's chunks as flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scheduler.plan import Chunk

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """A row is one position of one slot. A chunk's rows lie together, in rising positions."""

    slots: Ints  # by row
    positions: Ints  # by row
    first_rows: Ints  # by chunk
    counts: Ints  # by chunk
    output_rows: Ints  # the rows that need logits, rising; there may be none

    @staticmethod
    def of(chunks: list[Chunk]) -> Batch:
        fields = [n for chunk in chunks for n in (chunk.slot, chunk.start, chunk.count, chunk.outputs)]
        slots, starts, counts, outputs = np.array(fields, np.int32).reshape(-1, 4).T
        ends = counts.cumsum(dtype=np.int32)
        return Batch(slots.repeat(counts), runs(starts, counts), ends - counts, counts, runs(ends - outputs, outputs))


def runs(starts: Ints, lengths: Ints) -> Ints:
    """range(start, start + length) for each pair, joined."""
    shifts: Ints = (starts + lengths - lengths.cumsum(dtype=np.int32)).repeat(lengths)
    shifts += np.arange(len(shifts), dtype=np.int32)
    return shifts
