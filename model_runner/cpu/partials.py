"""Attention's results for parts of a context, and how they are folded into one."""

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.machine import prefetch_all
from model_runner.cpu.simd import LANES, exp2, fma, load, maximum, sixteen_vectors, splat, store
from model_runner.cpu.store import SPLIT, Heads, Step, copy_head, hadamard

# A partial result is the weighted values, then padding, then the weighted offsets, the top score and the weights' sum.
SHIFT, PEAK, SUM = -3, -2, -1


@native
def clear(result: Array) -> None:
    for i in range(0, len(result), LANES):
        store(result, i, splat(0))
    result[PEAK] = -np.inf


@native
def fold(results: Array, parts: Array) -> None:
    """Both are by query. The rows of `parts` may have room to spare."""
    numbers, width = sixteen_vectors(), results.shape[1]
    kept, added, peaks = numbers[:LANES], numbers[LANES:], numbers[2 * LANES :]
    for first in range(0, len(results), LANES):
        count = min(LANES, len(results) - first)
        for lane in range(count):
            kept[lane], added[lane] = results[first + lane, width + PEAK], parts[first + lane, width + PEAK]
        store(peaks, 0, maximum(load(kept, 0), load(added, 0)))
        store(kept, 0, exp2(load(kept, 0) - load(peaks, 0)))
        store(added, 0, exp2(load(added, 0) - load(peaks, 0)))
        for lane in range(count):
            result, part = results[first + lane], parts[first + lane]
            if part[width + PEAK] != -np.inf:
                for i in range(0, width, LANES):
                    store(result, i, fma(load(result, i), kept[lane], load(part, i) * added[lane]))
                result[PEAK] = peaks[lane]


@native
def join(item: int, thread: int, partials: Array, heads: Heads, step: Step, out: Array) -> None:
    """The kernel for a step whose contexts were cut into parts."""
    block, kv = divmod(item, heads.kv)
    (first_row, last_row), (most, apart) = step.blocks[block], step.partials
    first, last = first_row * heads.per_kv, last_row * heads.per_kv
    results, count = partials[kv, first:last], min(most, step.positions[last_row - 1] // SPLIT + 1)
    for part in range(count):
        prefetch_all(partials[kv, part * apart + first : part * apart + last])
    for part in range(1, count):
        fold(results, partials[kv, part * apart + first :])
    finish(results, heads, kv, out[first_row:])


@native
def finish(results: Array, heads: Heads, kv: int, out: Array) -> None:
    """From the results of one KV head's queries, over their whole contexts, to their rows."""
    for query in range(len(results)):
        result = results[query]
        shift, inverse = result[SHIFT], np.float32(1) / result[SUM]
        for i in range(0, heads.size, LANES):
            store(result, i, (load(result, i) + shift) * inverse)
        hadamard(result[: heads.size], heads.spread)
        row, member = divmod(query, heads.per_kv)
        copy_head(out[row, (kv * heads.per_kv + member) * heads.size :], result[: heads.size])
