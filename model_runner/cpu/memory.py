"""Zeroed memory that costs nothing until it is touched."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from model_runner.cpu.jit import Array
from model_runner.cpu.machine import CACHE_LINE

ARENA_BYTES = 256 << 20
THREAD_GAP_BYTES = 64 << 10  # a core fetches past the end of what it walks, and would take its neighbour's lines


def padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def zeros(*shape: int, dtype: Any = np.float32, huge_pages: bool = False) -> Array:
    """Aligned, unlike NumPy's own. Huge pages make streaming faster, but the first touch takes 2 MB."""
    count = math.prod(shape)
    region = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
            region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, dtype, count).reshape(shape)


def by_thread(threads: int, rows: int, *row: int, dtype: Any = np.float32) -> Array:
    """Scratch at [thread, row], with spare rows that are never touched."""
    spare = -(-THREAD_GAP_BYTES // (math.prod(row) * np.dtype(dtype).itemsize))
    return zeros(threads, rows + spare, *row, dtype=dtype)


class Arena:
    """Lays arrays end to end on huge pages, and keeps them for as long as it lives."""

    def __init__(self) -> None:
        self._regions: list[Array] = []
        self._free: Array = np.empty(0, np.uint8)

    def zeros(self, *shape: int, dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = zeros(max(size, ARENA_BYTES), dtype=np.uint8, huge_pages=True)
            self._regions.append(self._free)
        taken, self._free = self._free[:size], self._free[padded(size, CACHE_LINE) :]
        return np.ndarray(shape, dtype, taken.data)
