"""The KV pool, and how a step's attention is divided among threads."""

import numpy as np

from model_runner.architecture import Architecture, Attention
from model_runner.batch import Batch
from model_runner.cpu.attention import SPLIT, Cache, Heads, Scratch, Step
from model_runner.cpu.jit import Array
from model_runner.cpu.memory import padded, zeros
from model_runner.cpu.products import Integers, Strips
from model_runner.cpu.simd import LANES
from model_runner.cpu.tile import STREAMS, UNROLL, InstructionSet, tile_addresses
from model_runner.cpu.workers import Items
from scheduler.plan import PAGE_TOKENS, Capacity

BLOCK_QUERIES = 48  # about how many queries share one read of a page
MAX_PARTIAL_ROWS = 4096


def page_bytes(model: Architecture, instructions: InstructionSet) -> int:
    head = 2 * padded(model.head_size, instructions.columns) + 4  # int16 values and a float32 scale
    return model.page_depth * model.kv_heads * PAGE_TOKENS * 2 * head


class Pool:
    def __init__(
        self, model: Architecture, instructions: InstructionSet, capacity: Capacity, page_tables: Array
    ) -> None:
        width, size = instructions.columns, padded(model.head_size, instructions.columns)
        self._model, self._page_tables, self._tiles = model, page_tables, tile_addresses(instructions)
        self._page_stride = model.page_depth * model.kv_heads
        entries = capacity.pages * self._page_stride
        keys = zeros(STREAMS, entries, PAGE_TOKENS // width, size // UNROLL, width, dtype=np.int32, huge_pages=True)
        values = zeros(STREAMS, entries, size // width, PAGE_TOKENS // UNROLL, width, dtype=np.int32, huge_pages=True)
        self._words, self._scales = (keys, values), zeros(entries, 2, PAGE_TOKENS, huge_pages=True)
        self._arrays = [*keys, *values, self._scales]

    def cache(self, layer: Attention) -> Cache:
        first = layer.depth * self._model.kv_heads
        keys, values = (
            Strips(w[0, first].ctypes.data, w.shape[-1], *w.strides[2:4], w.strides[0]) for w in self._words
        )
        table, window = self._page_tables[layer.group], layer.window or self._model.context
        entry_bytes = self._words[0].strides[1]
        return Cache(keys, values, self._scales[first:], entry_bytes, self._page_stride, table, window, self._tiles)

    def copy(self, copies: list[tuple[int, int]]) -> None:
        sources, destinations = np.array(copies).T
        for array in self._arrays:
            by_page = array.reshape(len(array) // self._page_stride, -1)
            by_page[destinations] = by_page[sources]


class AttentionWork:
    """The buffers that the attention kernels share, and the lists of work that `divide` fills for each step."""

    def __init__(self, model: Architecture, instructions: InstructionSet, capacity: Capacity, threads: int) -> None:
        per_kv, size = model.heads // model.kv_heads, padded(model.head_size, instructions.columns)
        rows, partial_rows = capacity.step_tokens, max(capacity.step_tokens, MAX_PARTIAL_ROWS)
        self._threads, self._block_rows = threads, padded(-(-BLOCK_QUERIES // per_kv), 8)
        queries = self._block_rows * per_kv
        self.heads = Heads(model.kv_heads, per_kv, model.head_size, model.attention_scale, model.norm_epsilon)
        self.queries = Integers(
            zeros(model.kv_heads, rows * per_kv, size, dtype=np.int16), zeros(model.kv_heads, rows * per_kv, 1)
        )
        self.partials = zeros(model.kv_heads, partial_rows * per_kv, size + LANES)
        self.scratch = Scratch(
            head=zeros(threads, size),
            rounded=zeros(threads, size, dtype=np.int16),
            scores=zeros(threads, queries, SPLIT + LANES),  # padded, so that rows fall in different cache sets
            weights=zeros(threads, queries, SPLIT + 2 * LANES, dtype=np.int16),
            weight_scales=zeros(threads, padded(queries, LANES), 1),
            split=zeros(threads, queries, size + LANES),
        )
        self.step = Step(
            *(zeros(*shape, dtype=np.int64) for shape in ([rows], [rows], [rows, 2], [partial_rows, 5], [1]))
        )
        self.blocks, self.tasks = (Items(np.zeros(1, np.int64), times=model.kv_heads) for _ in range(2))

    def divide(self, batch: Batch) -> None:
        step, rows = self.step, len(batch.slots)
        step.slots[:rows], step.positions[:rows] = batch.slots, batch.positions
        starts_block = batch.positions % self._block_rows == 0
        starts_block[batch.first_rows] = True
        firsts = [*np.flatnonzero(starts_block).tolist(), rows]
        blocks = list(zip(firsts, firsts[1:], strict=False))
        splits = int(batch.positions.max()) // SPLIT + 1
        if len(blocks) < 4 * self._threads and rows * splits <= MAX_PARTIAL_ROWS:  # too few to keep all threads busy
            tasks = [(*block, split, split + 1, split) for block in blocks for split in range(splits)]
        else:
            tasks = [(*block, 0, splits, 0) for block in blocks]
        step.blocks[: len(blocks)], step.tasks[: len(tasks)] = blocks, tasks
        step.partials_per_row[0] = len(tasks) // len(blocks)
        self.blocks.count[0], self.tasks.count[0] = len(blocks), len(tasks)
