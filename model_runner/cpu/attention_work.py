"""Attention's buffers, and how a step's attention is divided among threads."""

from functools import cache
from itertools import pairwise

import numpy as np

from model_runner.architecture import Architecture
from model_runner.batch import Batch
from model_runner.cpu.attention import SPLIT, AttentionScratch
from model_runner.cpu.layout import PIECE, RESULT_WIDTH
from model_runner.cpu.memory import by_thread, padded, zeros
from model_runner.cpu.simd import LANES
from model_runner.cpu.store import TASK_FIELDS, Heads, Step
from model_runner.cpu.workers import Items
from model_runner.kv_rounding import KV_COVERAGE, hadamard_size
from scheduler.plan import Capacity

BLOCK_QUERIES = 48  # about how many queries share one read of a page
MAX_PARTIAL_ROWS = 4096
TASKS_A_THREAD = 4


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
        self.head_scratch = by_thread(threads, 1, size), by_thread(threads, 1, size, dtype=np.int16)
        self.scratch = AttentionScratch(
            scores=by_thread(threads, queries, RESULT_WIDTH),
            weights=by_thread(threads, queries, dtype=PIECE),
            results=by_thread(threads, queries, RESULT_WIDTH),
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
