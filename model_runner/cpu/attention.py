"""Paged attention, on the same tile as the weights: its rows are the queries that share a KV head.

A context is cut into splits at fixed positions. Each split gets a softmax of its own, and the splits are folded
together from first to last. One thread may fold them all, or each may be left for `finish`: the bits are the same.
"""

from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import SKIP, SPAN
from model_runner.cpu.machine import prefetch_all
from model_runner.cpu.products import INT16_LIMIT, NO_CROSSER, SMALLEST_SCALE, Strips, multiply, round_to
from model_runner.cpu.simd import LANES, exp2, fma, lane_numbers, largest, load, maximum, splat, store, total
from model_runner.cpu.simd import where_at_least as where
from model_runner.cpu.store import KEY, OFFSET, VALUE, VALUE_LIMIT, Cache, Heads, Step, entry_of, hadamard
from model_runner.cpu.winograd import crossing
from scheduler.plan import PAGE_TOKENS

SPLIT = SPAN  # a query's weights for a split are one piece
CROSSED_QUERIES = 16  # from here on, the tile of winograd.py repays its crossings
WEIGHT_LIMIT = INT16_LIMIT - VALUE_LIMIT  # that tile adds a value to a weight
WEIGHT_SUM_LIMIT = 2**31 // VALUE_LIMIT - PAGE_TOKENS  # so that a weighted sum of a page's values fits int32
# A partial result is the weighted values, then padding, then the weighted offsets, the top score and the weights' sum.
SHIFT, PEAK, SUM = -3, -2, -1


class AttentionScratch(NamedTuple):
    """[thread, query], for the split in hand."""

    scores: Array
    weights: Array
    results: Array


class Split(NamedTuple):
    """What is in hand: some pages, of some neighbouring heads."""

    pages: Array
    tokens: int
    first_kv: int
    last_kv: int


@native
def attend(
    task: int,
    thread: int,
    queries: Array,
    heads: Heads,
    step: Step,
    cache: Cache,
    scratch: AttentionScratch,
    partials: Array,
) -> None:
    first_row, last_row, _, last_split, part, first_kv, last_kv = step.tasks[task]
    first, count = first_row * heads.per_kv, (last_row - first_row) * heads.per_kv
    x, folded = queries[:, first : first + count], first * step.partials_per_row[0] + part * count
    scores, weights, results = scratch.scores[thread], scratch.weights[thread], scratch.results[thread]
    width = partials.shape[2]
    for kv in range(first_kv, last_kv):
        for query in range(count):
            _clear(partials[kv, folded + query])

    table, position = cache.page_table[step.slots[first_row]], step.positions[first_row]
    base, end = _first_position(step, cache, task), min(position + last_row - first_row, last_split * SPLIT)
    while base < end:
        stop = min(base // SPLIT * SPLIT + SPLIT, end)
        pages = table[base // PAGE_TOKENS : (stop + PAGE_TOKENS - 1) // PAGE_TOKENS]
        split = Split(pages, stop - base, first_kv, last_kv)
        _score(x, width - LANES, cache, split, scores)
        # In stages, so that the queries' chains of dependent steps overlap.
        for kv in range(first_kv, last_kv):
            for query in range(count):
                own, newest = (kv - first_kv) * count + query, position + query // heads.per_kv - base
                peak = _scale_and_mask(scores[own], x[kv, query].total, newest, cache, pages, kv)
                results[own, width + PEAK] = peak
        for kv in range(first_kv, last_kv):
            for own in range((kv - first_kv) * count, (kv + 1 - first_kv) * count):
                weights[own].scale = _softmax(scores[own], cache, pages, kv, results[own, :width])
        for own in range((last_kv - first_kv) * count):
            round_to(weights[own].values, scores[own, : len(pages) * PAGE_TOKENS], weights[own].scale)
        if _crossed(cache, count):
            for own in range((last_kv - first_kv) * count):
                for at in range(0, len(pages) * PAGE_TOKENS, PAGE_TOKENS):
                    weights[own].crossings[at // SKIP] = crossing(weights[own].values[at : at + PAGE_TOKENS])
        if stop < end:
            upcoming = entry_of(cache, cache.keys, table[stop // PAGE_TOKENS], first_kv).address
        else:
            upcoming = _first_keys(step, cache, task + 1)
        _weigh_values(weights, count, width - LANES, cache, split, results, upcoming)
        for kv in range(first_kv, last_kv):
            for query in range(count):
                _fold(partials[kv, folded + query], results[(kv - first_kv) * count + query, :width])
        base = stop


@native
def _first_position(step: Step, cache: Cache, task: int) -> int:
    first_row, _, first_split = step.tasks[task, :3]
    return int(max(step.positions[first_row] + 1 - cache.window, first_split * SPLIT) // PAGE_TOKENS * PAGE_TOKENS)


@native
def _first_keys(step: Step, cache: Cache, task: int) -> int:
    """Only to be fetched: past the last task lies one of an earlier step."""
    first_row, _, _, _, _, first_kv, _ = step.tasks[task]
    page = cache.page_table[step.slots[first_row], _first_position(step, cache, task) // PAGE_TOKENS]
    return entry_of(cache, cache.keys, page, first_kv).address


@native
def _after(cache: Cache, strips: Strips, split: Split, page: int, kv: int, at_the_end: int) -> int:
    """A page's heads lie side by side, and memory serves long runs much faster than scattered pieces."""
    if kv + 1 < split.last_kv:
        return entry_of(cache, strips, split.pages[page], kv + 1).address
    if page + 1 < len(split.pages):
        return entry_of(cache, strips, split.pages[page + 1], split.first_kv).address
    return at_the_end


@native
def _crossed(cache: Cache, queries: int) -> bool:
    return queries >= CROSSED_QUERIES and cache.keys.bits == 16 and cache.shared.crosser != NO_CROSSER


@native
def _multiply(
    cache: Cache, x: Array, skipped: int, strips: Strips, inputs: int, columns: int, out: Array, upcoming: int
) -> None:
    tiles, crosser = (
        (cache.shared.tiles, cache.shared.crosser) if _crossed(cache, len(x)) else (cache.tiles, NO_CROSSER)
    )
    multiply(tiles, crosser, x, skipped, strips, inputs, columns, out, upcoming)


@native
def _score(x: Array, size: int, cache: Cache, split: Split, scores: Array) -> None:
    first_values = entry_of(cache, cache.values, split.pages[0], split.first_kv).address
    for i, page in enumerate(split.pages):
        at = i * PAGE_TOKENS
        for kv in range(split.first_kv, split.last_kv):
            prefetch_all(cache.scales[page * cache.page_stride + kv])
            keys, out = entry_of(cache, cache.keys, page, kv), scores[(kv - split.first_kv) * x.shape[1], at:]
            upcoming = _after(cache, cache.keys, split, i, kv, first_values)
            _multiply(cache, x[kv], 0, keys, size, min(PAGE_TOKENS, split.tokens - at), out, upcoming)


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
def _softmax(scores: Array, cache: Cache, pages: Array, kv: int, result: Array) -> np.float32:
    """Turn scores into exp(score - peak) times each value's scale. Returns the scale to round those with."""
    peak = result[PEAK]
    sums = heaviest = weight_sums = shifts = splat(0)
    for page in range(len(pages)):
        scales, at = cache.scales[pages[page] * cache.page_stride + kv], page * PAGE_TOKENS
        of_page = splat(0)
        for i in range(0, PAGE_TOKENS, LANES):
            share = exp2(load(scores, at + i) - peak)
            # An unused place may hold any scale, and zero times infinity is not zero.
            weight = where(share, SMALLEST_SCALE, share * load(scales[VALUE], i))
            if cache.keys.bits < 16:
                shifts = shifts + where(share, SMALLEST_SCALE, share * load(scales[VALUE + OFFSET], i))
            store(scores, at + i, weight)
            sums, heaviest, of_page = sums + share, maximum(heaviest, weight), of_page + weight
        weight_sums = maximum(weight_sums, of_page)  # their total is at least any page's
    result[SHIFT], result[SUM] = total(shifts), total(sums)
    by_heaviest = largest(heaviest) / np.float32(WEIGHT_LIMIT)
    by_sum = total(weight_sums) / np.float32(WEIGHT_SUM_LIMIT)
    return np.float32(max(by_heaviest, by_sum, np.float32(SMALLEST_SCALE)))


@native
def _weigh_values(
    weights: Array, count: int, size: int, cache: Cache, split: Split, results: Array, afterwards: int
) -> None:
    for i, page in enumerate(split.pages):
        at, tokens = i * PAGE_TOKENS, min(PAGE_TOKENS, split.tokens - i * PAGE_TOKENS)
        for kv in range(split.first_kv, split.last_kv):
            values, own = entry_of(cache, cache.values, page, kv), (kv - split.first_kv) * count
            upcoming = _after(cache, cache.values, split, i, kv, afterwards)
            _multiply(cache, weights[own : own + count], at, values, tokens, size, results[own], upcoming)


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
def finish(
    item: int, thread: int, partials: Array, heads: Heads, step: Step, scratch: AttentionScratch, out: Array
) -> None:
    block, kv = divmod(item, heads.kv)
    first_row, last_row = step.blocks[block]
    count, parts = (last_row - first_row) * heads.per_kv, step.partials_per_row[0]
    result = scratch.results[thread, 0, : partials.shape[2]]
    first = first_row * heads.per_kv * parts
    prefetch_all(partials[kv, first : first + parts * count])
    for query in range(count):
        _clear(result)
        for part in range(parts):
            _fold(result, partials[kv, first + part * count + query])
        head = out[first_row + query // heads.per_kv, (kv * heads.per_kv + query % heads.per_kv) * heads.size :]
        shift, inverse = result[SHIFT], np.float32(1) / result[SUM]
        for i in range(heads.size):
            head[i] = (result[i] + shift) * inverse
        hadamard(head[: heads.size], heads.spread)
