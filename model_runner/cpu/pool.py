"""The KV pool, and how a step's attention is divided among threads."""

from functools import cache
from itertools import pairwise

import numpy as np

from model_runner.architecture import Architecture, Attention
from model_runner.batch import Batch
from model_runner.cpu.attention import SPLIT, Scratch
from model_runner.cpu.generated import tile_addresses
from model_runner.cpu.instructions import InstructionSet
from model_runner.cpu.jit import Array
from model_runner.cpu.layout import PIECE, RESULT_WIDTH, STREAMS, Format
from model_runner.cpu.memory import padded, zeros
from model_runner.cpu.products import strips_of
from model_runner.cpu.simd import LANES
from model_runner.cpu.store import TASK_FIELDS, Cache, Heads, Step
from model_runner.cpu.workers import Items
from model_runner.kv_rounding import KV_COVERAGE, hadamard_size
from scheduler.plan import PAGE_TOKENS, Capacity

BLOCK_QUERIES = 48  # about how many queries share one read of a page
MAX_PARTIAL_ROWS = 4096
TASKS_A_THREAD = 4


class Pool:
    def __init__(self, model: Architecture, instructions: InstructionSet, bits: int, pages: int) -> None:
        self._model, self._bits, self._tiles = model, bits, tile_addresses(instructions, Format(bits))
        width, turn = instructions.columns, Format(bits).inputs_per_turn
        self.head_size = size = padded(model.head_size, max(width, turn))
        self._page_stride = model.page_depth * model.kv_heads
        entries = pages * self._page_stride
        self._keys, self._values = (
            zeros(STREAMS, entries, columns // width, inputs // turn, width, dtype=np.int32, huge_pages=True)
            for inputs, columns in ((size, PAGE_TOKENS), (PAGE_TOKENS, size))
        )
        self._scales = zeros(entries, 2 if bits == 16 else 4, PAGE_TOKENS, huge_pages=True)
        self._arrays = [*self._keys, *self._values, self._scales]
        self.bytes = sum(array.nbytes for array in self._arrays)

    def cache(self, layer: Attention, page_tables: Array) -> Cache:
        first = layer.depth * self._model.kv_heads
        keys, values = (strips_of(words[:, first], self._bits) for words in (self._keys, self._values))
        table, window = page_tables[layer.group], layer.window or self._model.context
        entry_bytes = self._keys.strides[1]
        return Cache(keys, values, self._scales[first:], entry_bytes, self._page_stride, table, window, self._tiles)

    def copy(self, copies: list[tuple[int, int]]) -> None:
        sources, destinations = np.array(copies).T
        for array in self._arrays:
            by_page = array.reshape(len(array) // self._page_stride, -1)
            by_page[destinations] = by_page[sources]


class AttentionWork:
    """The buffers that the attention kernels share, and the lists of work that `divide` fills for each step."""

    def __init__(self, model: Architecture, bits: int, size: int, capacity: Capacity, threads: int) -> None:
        kv, per_kv = model.kv_heads, model.heads // model.kv_heads
        rows, partial_rows = capacity.step_tokens, max(capacity.step_tokens, MAX_PARTIAL_ROWS)
        self._threads = threads
        self._block_rows = padded(-(-BLOCK_QUERIES // per_kv), 8)  # a word of 4-bit values holds 8 tokens
        queries = self._block_rows * per_kv
        narrowing = (1, 1.0) if bits == 16 else (hadamard_size(model.head_size), KV_COVERAGE[bits])
        self.heads = Heads(kv, per_kv, model.head_size, model.attention_scale, model.norm_epsilon, *narrowing)
        self.queries = zeros(kv, rows * per_kv, dtype=PIECE)  # a head is one piece
        self.partials = zeros(kv, partial_rows * per_kv, size + LANES)
        self.head_scratch = zeros(threads, size), zeros(threads, size, dtype=np.int16)
        self.scratch = Scratch(
            scores=zeros(threads, queries, RESULT_WIDTH),
            weights=zeros(threads, queries, dtype=PIECE),
            results=zeros(threads, queries, RESULT_WIDTH),
        )
        most_tasks = partial_rows * kv + 1  # each looks at the one after it
        shapes = [rows], [rows], [rows, 2], [most_tasks, TASK_FIELDS], [1]
        self.step = Step(*(zeros(*shape, dtype=np.int64) for shape in shapes))
        self.blocks, self.tasks = Items(np.zeros(1, np.int64), times=kv), Items(np.zeros(1, np.int64))

    def divide(self, batch: Batch) -> None:
        step, rows = self.step, len(batch.slots)
        step.slots[:rows], step.positions[:rows] = batch.slots, batch.positions
        starts_block = batch.positions % self._block_rows == 0
        starts_block[batch.first_rows] = True
        blocks = list(pairwise([*np.flatnonzero(starts_block).tolist(), rows]))
        splits = int(batch.positions.max()) // SPLIT + 1
        wanted = TASKS_A_THREAD * self._threads
        by_split = len(blocks) < wanted and rows * splits <= MAX_PARTIAL_ROWS
        spans = [(split, split + 1, split) for split in range(splits)] if by_split else [(0, splits, 0)]
        least_cuts, tasks = -(-wanted // (len(blocks) * len(spans))), []
        for first, last in blocks:
            head_ranges = _head_ranges(self.heads.kv, self._block_rows // (last - first), least_cuts)
            tasks += [(first, last, *span, *heads) for span in spans for heads in head_ranges]
        step.blocks[: len(blocks)], step.tasks[: len(tasks)] = blocks, tasks
        step.partials_per_row[0] = len(spans)
        self.blocks.units[0], self.tasks.units[0] = len(blocks), len(tasks)


@cache
def _head_ranges(heads: int, longest: int, least_cuts: int) -> list[tuple[int, int]]:
    """A task takes as many neighbouring heads as its scratch holds, unless that would leave threads idle."""
    cuts = min(heads, max(-(-heads // longest), least_cuts))
    return list(pairwise(heads * cut // cuts for cut in range(cuts + 1)))
