"""Kernels for paged attention. A page's keys and values are strips, so both products use the weights' tile.

A context is cut into splits at fixed positions. Each split gets a softmax of its own, and the splits are folded
together from first to last. One thread may fold them all, or each may be left for `finish`: the bits are the same.
"""

from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.linear import normalize
from model_runner.cpu.machine import address_of, prefetch
from model_runner.cpu.products import (
    INT16_LIMIT,
    SMALLEST_SCALE,
    Integers,
    Strips,
    shifted,
    multiply,
    put_column,
    put_input,
    round_to,
    safe_scale,
)
from model_runner.cpu.simd import (
    LANES,
    LOG2_E,
    absolute,
    exp2,
    fma,
    lane_numbers,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    where_at_least,
)
from model_runner.cpu.tile import CACHE_LINE, UNROLL
from scheduler.plan import PAGE_TOKENS

SPLIT = 4 * PAGE_TOKENS
VALUE_LIMIT = 4095
WEIGHT_SUM_LIMIT = 2**31 // VALUE_LIMIT - SPLIT  # so that a weighted sum of values fits int32
KEY, VALUE = 0, 1
PEAK, SUM = -2, -1  # a partial result is the weighted values, then padding, then these two


class Cache(NamedTuple):
    """One layer's part of the pool. Entry `page * page_stride + head` is one head of one page."""

    keys: Strips  # of entry 0, with a column for each token
    values: Strips  # of entry 0, with an input for each token
    scales: Array  # [entry, KEY or VALUE, token]
    entry_bytes: int
    page_stride: int
    page_table: Array  # [slot, index]
    window: int
    tiles: Array


class Step(NamedTuple):
    slots: Array  # by row
    positions: Array
    blocks: Array  # (first row, last row): a few neighbouring rows of one chunk
    tasks: Array  # (first row, last row, first split, last split, which of each row's partial results)
    partials_per_row: Array  # one number


class Heads(NamedTuple):
    kv: int
    per_kv: int  # query heads that share a KV head
    size: int
    score_scale: float
    epsilon: float


class Scratch(NamedTuple):
    """By thread."""

    head: Array
    rounded: Array
    scores: Array  # [query, position in the split]
    weights: Array
    weight_scales: Array
    split: Array  # [query, partial result]


@native
def rotate_and_store(
    item: int,
    thread: int,
    qkv: Array,
    heads: Heads,
    gains: Array,
    rotations: Array,
    step: Step,
    cache: Cache,
    scratch: Scratch,
    queries: Integers,
) -> None:
    block, kv = divmod(item, heads.kv)
    head, rounded = scratch.head[thread], scratch.rounded[thread]
    for row in range(step.blocks[block, 0], step.blocks[block, 1]):
        position = step.positions[row]
        entry = cache.page_table[step.slots[row], position // PAGE_TOKENS] * cache.page_stride + kv
        for member in range(heads.per_kv + 1):
            is_key = int(member == heads.per_kv)
            _take_head(qkv[row], heads.kv * heads.per_kv + kv if is_key else kv * heads.per_kv + member, heads, head)
            if len(gains):
                normalize(head, gains[is_key], heads.size, heads.epsilon, head)
            if len(rotations):
                _rotate(head, rotations[position, 0], rotations[position, 1])
            scale = safe_scale(head)
            if is_key:
                round_to(rounded, head, scale)
                put_column(shifted(cache.keys, entry * cache.entry_bytes), position % PAGE_TOKENS, rounded)
                cache.scales[entry, KEY, position % PAGE_TOKENS] = scale
            else:
                round_to(queries.values[kv, row * heads.per_kv + member], head, scale)
                queries.scales[kv, row * heads.per_kv + member, 0] = scale * heads.score_scale * LOG2_E

        _take_head(qkv[row], heads.kv * (heads.per_kv + 1) + kv, heads, head)
        peak = splat(0)
        for i in range(0, len(head), LANES):
            peak = maximum(peak, absolute(load(head, i)))
        scale = np.float32(max(largest(peak) / VALUE_LIMIT, SMALLEST_SCALE))
        round_to(rounded, head, scale)
        put_input(shifted(cache.values, entry * cache.entry_bytes), position % PAGE_TOKENS, rounded)
        cache.scales[entry, VALUE, position % PAGE_TOKENS] = scale


@native
def _take_head(row: Array, index: int, heads: Heads, head: Array) -> None:
    source = row[index * heads.size :]
    for i in range(heads.size):
        head[i] = source[i]


@native
def _rotate(head: Array, cos: Array, sin: Array) -> None:
    second = head[len(cos) :]
    for i in range(len(cos)):
        head[i], second[i] = head[i] * cos[i] - second[i] * sin[i], second[i] * cos[i] + head[i] * sin[i]


@native
def attend(
    item: int, thread: int, queries: Integers, heads: Heads, step: Step, cache: Cache, scratch: Scratch, partials: Array
) -> None:
    task, kv = divmod(item, heads.kv)
    first_row, last_row, first_split, last_split, part = step.tasks[task]
    first, last = first_row * heads.per_kv, last_row * heads.per_kv
    results = partials[kv, first * step.partials_per_row[0] + part * (last - first) :]
    for query in range(last - first):
        _clear(results[query])

    x, x_scales = queries.values[kv, first:last], queries.scales[kv, first:last]
    pages, position = cache.page_table[step.slots[first_row]], step.positions[first_row]
    start, end = max(0, position + 1 - cache.window), position + last_row - first_row
    scores, weights, split_results = scratch.scores[thread], scratch.weights[thread], scratch.split[thread]
    weight_scales, size = scratch.weight_scales[thread], x.shape[1]
    start, end = max(start, first_split * SPLIT) // PAGE_TOKENS * PAGE_TOKENS, min(end, last_split * SPLIT)
    for split in range(start // SPLIT, (end + SPLIT - 1) // SPLIT if start < end else 0):
        base, stop = max(split * SPLIT, start), min((split + 1) * SPLIT, end)
        held = pages[base // PAGE_TOKENS : (stop + PAGE_TOKENS - 1) // PAGE_TOKENS]
        for i in range(len(held)):
            for line in range(0, cache.scales.strides[0], CACHE_LINE):
                prefetch(address_of(cache.scales[held[i] * cache.page_stride + kv]) + line)
            keys, tokens = _entry(cache, cache.keys, held[i], kv), min(PAGE_TOKENS, stop - base - i * PAGE_TOKENS)
            upcoming = (
                _entry(cache, cache.values, held[0], kv)
                if i + 1 == len(held)
                else _entry(cache, cache.keys, held[i + 1], kv)
            )
            multiply(
                cache.tiles, x, x_scales, keys, size, tokens, scores[:, i * PAGE_TOKENS :], False, upcoming.address
            )
        for query in range(last - first):
            newest = position + query // heads.per_kv - base
            weight_scales[query, 0] = _softmax(
                scores[query], newest + 1 - cache.window, newest, cache, held, kv, weights[query], split_results[query]
            )
        for i in range(len(held)):
            values, tokens = _entry(cache, cache.values, held[i], kv), min(PAGE_TOKENS, stop - base - i * PAGE_TOKENS)
            if i + 1 < len(held):
                upcoming = _entry(cache, cache.values, held[i + 1], kv)
            else:  # the next split, or else the next head, which is likely to be this thread's next item
                upcoming = _entry(
                    cache, cache.keys, pages[(stop if stop < end else start) // PAGE_TOKENS], kv + (stop == end)
                )
            page_weights, inputs = weights[: last - first, i * PAGE_TOKENS :], (tokens + UNROLL - 1) // UNROLL * UNROLL
            multiply(
                cache.tiles, page_weights, weight_scales, values, inputs, size, split_results, i > 0, upcoming.address
            )
        for query in range(last - first):
            _fold(results[query], split_results[query])


@native
def _entry(cache: Cache, strips: Strips, page: int, kv: int) -> Strips:
    return shifted(strips, (page * cache.page_stride + kv) * cache.entry_bytes)


@native
def _softmax(
    scores: Array, oldest: int, newest: int, cache: Cache, pages: Array, kv: int, weights: Array, result: Array
) -> np.float32:
    """Round exp(score - peak) times each value's scale into `weights`, and return the scale of those."""
    count = len(pages) * PAGE_TOKENS
    peaks = splat(-np.inf)
    for page in range(len(pages)):
        scales, at = cache.scales[pages[page] * cache.page_stride + kv, KEY], page * PAGE_TOKENS
        for i in range(0, PAGE_TOKENS, LANES):
            score = load(scores, at + i) * load(scales, i)
            if at + i < oldest or at + i + LANES > newest + 1:
                margin = (lane_numbers(at + i - oldest) + 0.5) * (newest + 0.5 - lane_numbers(at + i))
                score = where_at_least(margin, 0.0, score) + where_at_least(0.0, margin, -np.inf)
            store(scores, at + i, score)
            peaks = maximum(peaks, score)
    result[PEAK] = peak = largest(peaks)

    sums = heaviest = weight_sums = splat(0)
    for page in range(len(pages)):
        scales, at = cache.scales[pages[page] * cache.page_stride + kv, VALUE], page * PAGE_TOKENS
        for i in range(0, PAGE_TOKENS, LANES):
            share = exp2(load(scores, at + i) - peak)
            # An unused place may hold any scale, and zero times infinity is not zero.
            weight = where_at_least(share, SMALLEST_SCALE, share * load(scales, i))
            store(scores, at + i, weight)
            sums, heaviest, weight_sums = sums + share, maximum(heaviest, weight), weight_sums + weight
    result[SUM] = total(sums)
    scale = np.float32(max(largest(heaviest) / INT16_LIMIT, total(weight_sums) / WEIGHT_SUM_LIMIT, SMALLEST_SCALE))
    round_to(weights, scores[:count], scale)
    return scale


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
    count, parts, result = (last_row - first_row) * heads.per_kv, step.partials_per_row[0], scratch.split[thread, 0]
    for query in range(count):
        _clear(result)
        for part in range(parts):
            _fold(result, partials[kv, first_row * heads.per_kv * parts + part * count + query])
        head = out[first_row + query // heads.per_kv, (kv * heads.per_kv + query % heads.per_kv) * heads.size :]
        inverse = np.float32(1) / result[SUM]
        for i in range(heads.size):
            head[i] = result[i] * inverse
