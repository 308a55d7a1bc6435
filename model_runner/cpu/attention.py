"""Paged attention, on the same tile as the weights: its rows are the queries that share a KV head.

A context is cut into splits at fixed positions. Each split gets a softmax of its own, and the splits are folded
together from first to last. One thread may fold them all, or each may be left for `finish`: the bits are the same.
"""

from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import SPAN
from model_runner.cpu.machine import CACHE_LINE, address_of, prefetch
from model_runner.cpu.products import INT16_LIMIT, SMALLEST_SCALE, multiply, round_to
from model_runner.cpu.simd import LANES, exp2, fma, lane_numbers, largest, load, maximum, splat, store, total
from model_runner.cpu.simd import where_at_least as where
from model_runner.cpu.store import KEY, OFFSET, VALUE, VALUE_LIMIT, Cache, Heads, Step, entry_of, hadamard
from scheduler.plan import PAGE_TOKENS

SPLIT = SPAN  # a query's weights for a split are one piece
WEIGHT_SUM_LIMIT = 2**31 // VALUE_LIMIT - SPLIT  # so that a weighted sum of values fits int32
# A partial result is the weighted values, then padding, then the weighted offsets, the top score and the weights' sum.
SHIFT, PEAK, SUM = -3, -2, -1


class Scratch(NamedTuple):
    """[thread, query], for the split in hand."""

    scores: Array
    weights: Array
    results: Array


@native
def attend(
    item: int, thread: int, queries: Array, heads: Heads, step: Step, cache: Cache, scratch: Scratch, partials: Array
) -> None:
    task, kv = divmod(item, heads.kv)
    first_row, last_row, first_split, last_split, part = step.tasks[task]
    first, count = first_row * heads.per_kv, (last_row - first_row) * heads.per_kv
    x, weights = queries[kv, first : first + count], scratch.weights[thread, :count]
    scores, results, size = scratch.scores[thread], scratch.results[thread], partials.shape[2] - LANES
    folded = partials[kv, first * step.partials_per_row[0] + part * count :]
    for query in range(count):
        _clear(folded[query])

    table, position = cache.page_table[step.slots[first_row]], step.positions[first_row]
    start = max(position + 1 - cache.window, first_split * SPLIT) // PAGE_TOKENS * PAGE_TOKENS
    end = min(position + last_row - first_row, last_split * SPLIT)
    base = start
    while base < end:
        stop = min(base // SPLIT * SPLIT + SPLIT, end)
        pages = table[base // PAGE_TOKENS : (stop + PAGE_TOKENS - 1) // PAGE_TOKENS]
        _score(x, size, cache, pages, kv, stop - base, scores)
        for query in range(count):
            newest = position + query // heads.per_kv - base
            peak = _scale_and_mask(scores[query], x[query].sums[0], newest, cache, pages, kv)
            _softmax(scores[query], peak, cache, pages, kv, weights[query], results[query, : size + LANES])
        # Next comes the following split or else, most likely, this task's next head.
        upcoming = entry_of(
            cache, cache.keys, table[(stop if stop < end else start) // PAGE_TOKENS], kv + (stop == end)
        )
        _weigh_values(weights, size, cache, pages, kv, stop - base, results, upcoming.address)
        for query in range(count):
            _fold(folded[query], results[query, : size + LANES])
        base = stop


@native
def _score(x: Array, size: int, cache: Cache, pages: Array, kv: int, tokens: int, scores: Array) -> None:
    for i in range(len(pages)):
        for line in range(0, cache.scales.strides[0], CACHE_LINE):
            prefetch(address_of(cache.scales[pages[i] * cache.page_stride + kv]) + line)
        keys, at = entry_of(cache, cache.keys, pages[i], kv), i * PAGE_TOKENS
        following = (i + 1) % len(pages)
        upcoming = entry_of(cache, cache.keys if following else cache.values, pages[following], kv).address
        multiply(cache.tiles, x, 0, keys, size, min(PAGE_TOKENS, tokens - at), scores[0, at:], upcoming)


@native
def _scale_and_mask(scores: Array, query_sum: float, newest: int, cache: Cache, pages: Array, kv: int) -> np.float32:
    """Returns the top score."""
    peaks, oldest = splat(-np.inf), newest + 1 - cache.window
    for page in range(len(pages)):
        scales, at = cache.scales[pages[page] * cache.page_stride + kv], page * PAGE_TOKENS
        whole = oldest <= at and at + PAGE_TOKENS <= newest + 1
        for i in range(0, PAGE_TOKENS, LANES):
            score = load(scores, at + i) * load(scales[KEY], i)
            if cache.keys.bits < 16:
                score = fma(load(scales[KEY + OFFSET], i), query_sum, score)
            if not whole:
                inside = (lane_numbers(at + i - oldest) + 0.5) * (newest + 0.5 - lane_numbers(at + i))
                score = where(inside, 0.0, score) + where(0.0, inside, -np.inf)
            store(scores, at + i, score)
            peaks = maximum(peaks, score)
    return np.float32(largest(peaks))


@native
def _softmax(scores: Array, peak: np.float32, cache: Cache, pages: Array, kv: int, weights: Any, result: Array) -> None:
    """Round exp(score - peak) times each value's scale into `weights`."""
    sums = heaviest = weight_sums = shifts = splat(0)
    for page in range(len(pages)):
        scales, at = cache.scales[pages[page] * cache.page_stride + kv], page * PAGE_TOKENS
        for i in range(0, PAGE_TOKENS, LANES):
            share = exp2(load(scores, at + i) - peak)
            # An unused place may hold any scale, and zero times infinity is not zero.
            weight = where(share, SMALLEST_SCALE, share * load(scales[VALUE], i))
            if cache.keys.bits < 16:
                shifts = shifts + where(share, SMALLEST_SCALE, share * load(scales[VALUE + OFFSET], i))
            store(scores, at + i, weight)
            sums, heaviest, weight_sums = sums + share, maximum(heaviest, weight), weight_sums + weight
    result[SHIFT], result[PEAK], result[SUM] = total(shifts), peak, total(sums)
    scale = np.float32(max(largest(heaviest) / INT16_LIMIT, total(weight_sums) / WEIGHT_SUM_LIMIT, SMALLEST_SCALE))
    round_to(weights.values, scores[: len(pages) * PAGE_TOKENS], scale)
    weights.scale = scale


@native
def _weigh_values(
    weights: Array, size: int, cache: Cache, pages: Array, kv: int, tokens: int, results: Array, afterwards: int
) -> None:
    for i in range(len(pages)):
        values, at = entry_of(cache, cache.values, pages[i], kv), i * PAGE_TOKENS
        upcoming = entry_of(cache, cache.values, pages[i + 1], kv).address if i + 1 < len(pages) else afterwards
        multiply(cache.tiles, weights, at, values, min(PAGE_TOKENS, tokens - at), size, results, upcoming)


@native
def _clear(result: Array) -> None:
    for i in range(0, len(result), LANES):
        store(result, i, splat(0))
    result[PEAK] = -np.inf


@native
def _fold(result: Array, part: Array) -> None:
    if part[PEAK] == -np.inf:
        return
    peak = max(result[PEAK], part[PEAK])
    kept, added = exp2(splat(result[PEAK] - peak)), exp2(splat(part[PEAK] - peak))
    for i in range(0, len(result), LANES):
        store(result, i, fma(load(result, i), kept, load(part, i) * added))
    result[PEAK] = peak


@native
def finish(item: int, thread: int, partials: Array, heads: Heads, step: Step, scratch: Scratch, out: Array) -> None:
    block, kv = divmod(item, heads.kv)
    first_row, last_row = step.blocks[block]
    count, parts = (last_row - first_row) * heads.per_kv, step.partials_per_row[0]
    result = scratch.results[thread, 0, : partials.shape[2]]
    for query in range(count):
        _clear(result)
        for part in range(parts):
            _fold(result, partials[kv, first_row * heads.per_kv * parts + part * count + query])
        head = out[first_row + query // heads.per_kv, (kv * heads.per_kv + query % heads.per_kv) * heads.size :]
        shift, inverse = result[SHIFT], np.float32(1) / result[SUM]
        for i in range(heads.size):
            head[i] = (result[i] + shift) * inverse
        hadamard(head[: heads.size], heads.spread)
