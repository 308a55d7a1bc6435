"""The KV pool."""

import numpy as np

from model_runner.architecture import Architecture, Attention
from model_runner.cpu.generated import shared_code, tile_addresses
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import Array
from model_runner.cpu.layout import STREAMS, Format
from model_runner.cpu.memory import padded, zeros
from model_runner.cpu.products import strips_of
from model_runner.cpu.store import Cache
from scheduler.plan import PAGE_TOKENS


class Pool:
    def __init__(self, model: Architecture, instructions: InstructionSet, bits: int, pages: int) -> None:
        self._model, self._bits, self._tiles = model, bits, tile_addresses(instructions, Format(bits))
        self._crossed_tiles = shared_code(instructions, Format(16)).tiles
        width, turn = instructions.columns, Format(bits).inputs_per_turn
        self.head_size = size = padded(model.head_size, max(width, turn))
        self._page_stride = model.page_depth * model.kv_heads
        entries = pages * self._page_stride
        self._keys, self._values = (
            zeros(STREAMS, entries, columns // width, inputs // turn, width, dtype=np.int32, huge_pages=True)
            for inputs, columns in ((size, PAGE_TOKENS), (PAGE_TOKENS, size))
        )
        self._scales = zeros(entries, 2 if bits == 16 else 4, PAGE_TOKENS, huge_pages=True)
        crossed = bits == 16 and instructions.winograd_rows > 0
        self._crossings = zeros(entries, PAGE_TOKENS * crossed, dtype=np.int32, huge_pages=True)
        arrays = [*self._keys, *self._values, self._scales] + [self._crossings] * crossed
        self.by_page = [array.reshape(pages, -1) for array in arrays]
        self.bytes = sum(array.nbytes for array in arrays)

    def cache(self, layer: Attention, page_tables: Array) -> Cache:
        first = layer.depth * self._model.kv_heads
        keys = strips_of(self._keys[:, first], self._bits, self._crossings[first].reshape(-1, self._keys.shape[-1]))
        values = strips_of(self._values[:, first], self._bits)
        table, window = page_tables[layer.group], layer.window or self._model.context
        by_entry = self._scales[first:], self._crossings[first:], self._keys.strides[1]
        return Cache(keys, values, *by_entry, self._page_stride, table, window, self._tiles, self._crossed_tiles)

    def copy(self, copies: list[tuple[int, int]]) -> None:
        overwritten = {source for source, _ in copies} & {destination for _, destination in copies}
        for array in self.by_page:
            saved = {page: array[page].copy() for page in overwritten}
            for source, destination in copies:
                array[destination] = saved.get(source, array[source])
