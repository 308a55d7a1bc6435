"""Attention's buffers, and how a step's attention is divided among threads."""

from functools import cache
from itertools import pairwise

import numpy as np

from model_runner.architecture import Architecture
from model_runner.batch import Batch
from model_runner.cpu.attention import AttentionScratch
from model_runner.cpu.jit import Array
from model_runner.cpu.layout import PIECE, RESULT_WIDTH
from model_runner.cpu.memory import by_thread, padded, zeros
from model_runner.cpu.simd import LANES
from model_runner.cpu.store import SPLIT, TASK_FIELDS, Heads, Step
from model_runner.cpu.workers import Items
from model_runner.kv_rounding import KV_COVERAGE, hadamard_size
from scheduler.plan import PAGE_TOKENS, Capacity

BLOCK_QUERIES = 48  # about how many queries share one read of a page
MAX_PARTIAL_ROWS = 4096
TASKS_A_THREAD = 4

Span = tuple[int, int, int, int, int]  # a task, but for its heads


class AttentionWork:
    """The buffers that the attention kernels share, and the lists of work that `divide` fills for each step."""

    def __init__(self, model: Architecture, bits: int, size: int, capacity: Capacity, threads: int) -> None:
        kv, per_kv = model.kv_heads, model.heads // model.kv_heads
        rows, partial_rows = capacity.step_tokens, max(capacity.step_tokens, MAX_PARTIAL_ROWS)
        self._threads, self._windowed = threads, any(capacity.windows)
        self._block_rows = padded(-(-BLOCK_QUERIES // per_kv), 8)  # a word of 4-bit values holds 8 tokens
        queries = self._block_rows * per_kv
        narrowing = (1, 1.0) if bits == 16 else (hadamard_size(model.head_size), KV_COVERAGE[bits])
        self.heads = Heads(kv, per_kv, model.head_size, model.attention_scale, model.norm_epsilon, *narrowing)
        self.queries = zeros(kv, rows * per_kv, dtype=PIECE)  # a head is one piece
        self.partials = zeros(kv, partial_rows * per_kv, size + LANES)
        self.head_scratch = by_thread(threads, 1, size), by_thread(threads, 2, size, dtype=np.int16)
        self.scratch = AttentionScratch(
            scores=by_thread(threads, queries, RESULT_WIDTH),
            weights=by_thread(threads, queries, dtype=PIECE),
            results=by_thread(threads, queries, RESULT_WIDTH),
        )
        most_tasks = partial_rows * kv + 1  # each looks at the one after it
        shapes = [rows], [rows], [rows, 2], [most_tasks, TASK_FIELDS], [2]
        self.step = Step(*(zeros(*shape, dtype=np.int64) for shape in shapes))
        self.rows_before, self.outputs_before = np.arange(rows + 1), np.zeros(rows + 1, np.int64)
        self.blocks, self.joins, self.tasks = (Items(np.zeros(1, np.int64), times) for times in (kv, kv, 1))

    def divide(self, batch: Batch, page_tables: Array) -> None:
        step, rows = self.step, len(batch.slots)
        step.slots[:rows], step.positions[:rows] = batch.slots, batch.positions
        self.outputs_before[: rows + 1] = batch.output_rows.searchsorted(self.rows_before[: rows + 1])
        starts_block = batch.positions % self._block_rows == 0
        starts_block[batch.first_rows] = True
        firsts = np.flatnonzero(starts_block)
        blocks = list(pairwise([*firsts.tolist(), rows]))
        splits, wanted = int(batch.positions.max()) // SPLIT + 1, TASKS_A_THREAD * self._threads
        spans, parts = [(*block, 0, splits, 0) for block in blocks], 1
        if splits > 1 and rows * splits <= MAX_PARTIAL_ROWS:
            common = self._common_splits(batch, firsts, page_tables)
            if len(blocks) < wanted or any(common):
                spans, parts = self._by_split(blocks, common, splits), splits
        least_cuts, tasks = -(-wanted // len(spans)), []
        for span in spans:
            head_ranges = _head_ranges(self.heads.kv, self._block_rows // (span[1] - span[0]), least_cuts)
            tasks += [span + heads for heads in head_ranges]
        step.blocks[: len(blocks)], step.tasks[: len(tasks)] = blocks, tasks
        step.partials[:] = parts, rows * self.heads.per_kv
        self.blocks.units[0], self.tasks.units[0] = len(blocks), len(tasks)
        self.joins.units[0] = len(blocks) if parts > 1 else 0

    def _common_splits(self, batch: Batch, firsts: Array, page_tables: Array) -> list[int]:
        """For each block, how many whole splits it has in common with the one before, of another sequence."""
        if self._windowed or len(batch.first_rows) == 1:
            return [0] * len(firsts)
        slots, passed = batch.slots[firsts], batch.positions[firsts] // SPLIT
        tables = page_tables[0, slots, : passed.max() * SPLIT // PAGE_TOKENS]
        common = (tables[1:] == tables[:-1]).cumprod(1).sum(1) * PAGE_TOKENS // SPLIT * (slots[1:] != slots[:-1])
        return [0, *np.min([common, passed[1:], passed[:-1]], 0).tolist()]

    def _by_split(self, blocks: list[tuple[int, int]], common: list[int], splits: int) -> list[Span]:
        """Neighbours that have a split in common, as those behind one system prompt do, read it together."""
        spans: list[Span] = []
        positions = [int(self.step.positions[last - 1]) for _, last in blocks]
        for split in range(splits):
            for (first, last), shared, position in zip(blocks, common, positions, strict=True):
                if split < shared and last - spans[-1][0] <= self._block_rows:
                    first = spans.pop()[0]
                if split * SPLIT <= position:
                    spans.append((first, last, split, split + 1, split))
        return spans


@cache
def _head_ranges(heads: int, longest: int, least_cuts: int) -> list[tuple[int, int]]:
    """A task takes as many neighbouring heads as its scratch holds, unless that would leave threads idle."""
    cuts = min(heads, max(-(-heads // longest), least_cuts))
    return list(pairwise(heads * cut // cuts for cut in range(cuts + 1)))
