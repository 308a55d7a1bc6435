"""Takes memory from the system on several threads at once, just before it is used.

Otherwise one thread often faults in a row of huge pages while the others wait. In a virtual machine whose host
must find the memory too, that can take 5 ms a page.
"""

import mmap

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.machine import atomic_add
from model_runner.cpu.workers import Items, Program, Workers

HUGE_PAGE_BYTES = 2 << 20
SMALL_PAGE_BYTES = mmap.PAGESIZE


class Claimer:
    """For arrays whose rows come into use from the first on."""

    def __init__(self, arrays: list[Array], workers: Workers) -> None:
        self._workers, self._rows = workers, len(arrays[0])
        self._at_once = -(-HUGE_PAGE_BYTES // max(array.strides[0] for array in arrays))
        self._span, self._program = np.zeros(2, np.int64), Program()
        layouts = np.array([(array.ctypes.data, array.strides[0]) for array in arrays], np.int64)
        self._program.add(_touch, Items(np.array([len(arrays)], np.int64)), layouts, self._span)

    def claim_through(self, row: int) -> None:
        if row >= (claimed := self._span[1]):
            self._span[:] = claimed, min(max(row + 1, claimed + self._at_once), self._rows)
            self._workers.run(self._program)


@native
def _touch(item: int, thread: int, layouts: Array, span: Array) -> None:
    address, stride = layouts[item]
    for offset in range(span[0] * stride, span[1] * stride, SMALL_PAGE_BYTES):
        atomic_add(address + offset, 1)  # LLVM would drop the write from adding zero
        atomic_add(address + offset, -1)
