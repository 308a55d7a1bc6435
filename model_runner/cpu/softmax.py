"""Turns one split's scores into the int16 weights that meet its values."""

from typing import NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.partials import PEAK, SHIFT, SUM
from model_runner.cpu.products import INT16_LIMIT, SMALLEST_SCALE, round_to
from model_runner.cpu.simd import (
    LANES,
    Vector,
    exp2,
    fma,
    lane_numbers,
    largest_of_each,
    load,
    maximum,
    sixteen_vectors,
    splat,
    store,
    total_of_each,
)
from model_runner.cpu.simd import where_at_least as where
from model_runner.cpu.store import KEY, OFFSET, VALUE, VALUE_LIMIT, Cache
from scheduler.plan import PAGE_TOKENS

WEIGHT_SUM_LIMIT = 2**31 // VALUE_LIMIT - PAGE_TOKENS  # so that a weighted sum of a page's values fits int32


class Split(NamedTuple):
    """What is in hand: some pages of some neighbouring heads, and room for what each head's queries make of them."""

    pages: Array
    position: int  # of the first token
    tokens: int
    first_kv: int
    last_kv: int
    scores: Array
    weights: Array
    results: Array


@native
def softmax(split: Split, first: int, queries: Array, positions: Array, cache: Cache, width: int) -> None:
    """For the sixteen queries from `first`, in stages, so that they share the slow steps across a vector's lanes.

    `queries` are at [KV head, query], and `positions` are those of their rows.
    """
    per_head, pages = queries.shape[1], split.pages
    count, per_row = min(LANES, (split.last_kv - split.first_kv) * per_head - first), per_head // len(positions)
    scores, weights, results = split.scores[first:], split.weights[first:], split.results[first:]
    peaks = sixteen_vectors()
    for lane in range(count):
        kv, query = divmod(split.first_kv * per_head + first + lane, per_head)
        newest = positions[query // per_row] - split.position
        store(peaks, lane * LANES, _scale_and_mask(scores[lane], queries[kv, query].total, newest, cache, pages, kv))
    store(peaks, 0, largest_of_each(peaks))

    sums, shifts, heaviest, page_sums = sixteen_vectors(), sixteen_vectors(), sixteen_vectors(), sixteen_vectors()
    for lane in range(count):
        kv = split.first_kv + (first + lane) // per_head
        shares, shift, top, page_sum = _exponentiate(scores[lane], peaks[lane], cache, pages, kv)
        store(sums, lane * LANES, shares)
        store(shifts, lane * LANES, shift)
        store(heaviest, lane * LANES, top)
        store(page_sums, lane * LANES, page_sum)
    store(sums, 0, total_of_each(sums))
    store(shifts, 0, total_of_each(shifts) if cache.keys.bits < 16 else splat(0))
    scale = maximum(largest_of_each(heaviest) / INT16_LIMIT, total_of_each(page_sums) / WEIGHT_SUM_LIMIT)
    scales = sixteen_vectors()
    store(scales, 0, maximum(scale, SMALLEST_SCALE))

    for lane in range(count):
        result, piece = results[lane, :width], weights[lane]
        result[SHIFT], result[PEAK], result[SUM], piece.scale = shifts[lane], peaks[lane], sums[lane], scales[lane]
        round_to(piece.values, scores[lane, : len(pages) * PAGE_TOKENS], scales[lane])


@native
def _scale_and_mask(scores: Array, query_sum: float, newest: int, cache: Cache, pages: Array, kv: int) -> Vector:
    """Returns each lane's top score."""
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
    return peaks


@native
def _exponentiate(scores: Array, peak: float, cache: Cache, pages: Array, kv: int) -> tuple[Vector, ...]:
    """Turn scores into weights: exp(score - peak) times each value's scale.

    Returns by lane the sums of exp(score - peak) and of its products with the values' offsets, the heaviest weight,
    and the heaviest page's sum of weights.
    """
    sums = heaviest = page_sums = shifts = splat(0)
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
        page_sums = maximum(page_sums, of_page)  # the total of these lanes is at least any page's
    return sums, shifts, heaviest, page_sums
