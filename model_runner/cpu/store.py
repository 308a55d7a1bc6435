"""The KV cache's layout, and the kernel that fills it. A page's keys and values are strips, as weights are."""

import math
from typing import Any, NamedTuple

import numpy as np

from model_runner.cpu.jit import Array, native
from model_runner.cpu.layout import SPAN
from model_runner.cpu.machine import prefetch_all
from model_runner.cpu.products import (
    SMALLEST_SCALE,
    Strips,
    put_column,
    put_input,
    round_to,
    safe_scale,
    shifted,
)
from model_runner.cpu.rowwise import normalize
from model_runner.cpu.simd import LANES, LOG2_E, absolute, largest, load, maximum, splat, store, total
from model_runner.cpu.winograd import PEAK_LIMIT, crossing
from scheduler.plan import PAGE_TOKENS

SPLIT = SPAN  # positions with a softmax of their own; a query's weights for them are one piece
VALUE_LIMIT = 8191  # leaves room for a weighted sum in int32
KEY, VALUE, OFFSET = 0, 1, 2  # rows of an entry's scales. Narrow formats have offsets too, OFFSET rows further on.
TASK_FIELDS = 7  # in a row of `Step.tasks`


class Cache(NamedTuple):
    """One layer's part of the pool. Entry `page * page_stride + head` is one head of one page."""

    keys: Strips  # of entry 0, with a column for each token, and its crossings as groups
    values: Strips  # of entry 0, with an input for each token
    scales: Array  # [entry, KEY or VALUE, token]
    crossings: Array  # of keys, at [entry, token]; empty unless Winograd's tile can multiply them
    entry_bytes: int
    page_stride: int
    page_table: Array  # [slot, index]
    window: int
    tiles: Array
    crossed_tiles: Array


class Step(NamedTuple):
    slots: Array  # by row
    positions: Array
    blocks: Array  # (first row, last row): neighbouring rows of one chunk, cut so that no two blocks share a word
    tasks: Array  # (first and last row, first and last split, which partial result of each row, first and last KV head)
    partials: Array  # two numbers: how many partial results a query has, and how far apart they lie


class Heads(NamedTuple):
    kv: int
    per_kv: int  # query heads that share a KV head
    size: int
    score_scale: float
    epsilon: float
    spread: int  # the size of the Hadamard transform that evens out a head for a narrow format; otherwise 1
    coverage: float  # the share of a head's range that a narrow format's codes span


@native
def entry_of(cache: Cache, strips: Strips, page: int, kv: int) -> Strips:
    entry = page * cache.page_stride + kv
    return shifted(strips, entry * cache.entry_bytes, entry * cache.crossings.strides[0])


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
    scratch: tuple[Array, Array],
    queries: Array,
) -> None:
    block, kv = divmod(item, heads.kv)
    head, codes = scratch[0][thread, 0], scratch[1][thread]
    first, last = step.blocks[block]
    for row in range(first, last):
        for member in range(heads.per_kv + 2):
            prefetch_all(qkv[row, _head_start(heads, kv, member) :][: heads.size])
    for row in range(first, last):
        position = step.positions[row]
        page, place = cache.page_table[step.slots[row], position // PAGE_TOKENS], position % PAGE_TOKENS
        entry, own = page * cache.page_stride + kv, queries[kv, row * heads.per_kv : (row + 1) * heads.per_kv]
        scales = cache.scales[entry]
        for member in range(heads.per_kv + 2):
            part = member - heads.per_kv  # below zero a query, then KEY and VALUE
            copy_head(head, qkv[row, _head_start(heads, kv, member) :][: heads.size])
            if part != VALUE and len(gains):
                normalize(head, gains[int(part == KEY)], heads.size, heads.epsilon, head)
            if part != VALUE and len(rotations):
                _rotate(head, rotations[position, 0], rotations[position, 1])
            hadamard(head[: heads.size], heads.spread)
            if part < 0:
                _keep_query(head, heads.score_scale, cache, own[member])
            elif cache.keys.bits == 16:
                scales[part, place] = (
                    _round_safely(head, codes[KEY]) if part == KEY else _round_value(head, codes[VALUE])
                )
            else:
                narrowed = _narrow(head[: heads.size], cache.keys.bits, heads.coverage, codes[part])
                scales[part, place], scales[part + OFFSET, place] = narrowed
        put_column(entry_of(cache, cache.keys, page, kv), place, codes[KEY])
        put_input(entry_of(cache, cache.values, page, kv), place, codes[VALUE])
        if cache.crossings.size:  # last, since reading values just after they were written in parts would stall
            cache.crossings[entry, place] = crossing(codes[KEY])
            for query in own:
                query.crossing = crossing(query.values[: len(head)])


@native
def _head_start(heads: Heads, kv: int, member: int) -> int:
    return heads.size * (kv * heads.per_kv + member if member < heads.per_kv else heads.kv * member + kv)


@native
def copy_head(out: Array, head: Array) -> None:
    """LLVM's own vector loops are unrolled so far that a head would run almost wholly in their slow remainder."""
    whole = len(head) // LANES * LANES
    for i in range(0, whole, LANES):
        store(out, i, load(head, i))
    for i in range(whole, len(head)):
        out[i] = head[i]


@native
def _rotate(head: Array, cos: Array, sin: Array) -> None:
    second, whole = head[len(cos) :], len(cos) // LANES * LANES
    for i in range(0, whole, LANES):
        x, y = _turned(load(head, i), load(second, i), load(cos, i), load(sin, i))
        store(head, i, x)
        store(second, i, y)
    for i in range(whole, len(cos)):
        head[i], second[i] = _turned(head[i], second[i], cos[i], sin[i])


@native
def _turned(x: Any, y: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    return x * cos - y * sin, y * cos + x * sin


@native
def hadamard(head: Array, size: int) -> None:
    """Transform each run of `size` values. Doing so twice gives them back."""
    half, factor = 1, np.float32(math.sqrt(0.5))
    while half < size:
        for pair in range(len(head) // 2):
            i = pair + (pair & -half)
            head[i], head[i + half] = (head[i] + head[i + half]) * factor, (head[i] - head[i + half]) * factor
        half *= 2


@native
def _keep_query(head: Array, score_scale: float, cache: Cache, piece: Any) -> None:
    """Its scale gives scores in units of log 2."""
    piece.scale = _round_safely(head, piece.values) * score_scale * LOG2_E
    if cache.keys.bits < 16:
        sums = splat(0)
        for i in range(0, len(head), LANES):
            sums = sums + load(piece.values, i)
        piece.total = piece.scale * total(sums)


@native
def _round_safely(head: Array, codes: Array) -> np.float32:
    scale = safe_scale(head, PEAK_LIMIT)
    round_to(codes, head, scale)
    return scale


@native
def _round_value(head: Array, codes: Array) -> np.float32:
    peak = splat(0)
    for i in range(0, len(head), LANES):
        peak = maximum(peak, absolute(load(head, i)))
    scale = np.float32(max(largest(peak) / VALUE_LIMIT, SMALLEST_SCALE))
    round_to(codes, head, scale)
    return scale


@native
def _narrow(head: Array, bits: int, coverage: float, codes: Array) -> tuple[np.float32, np.float32]:
    """head is about scale * codes + offset. Returns those two."""
    low = high = head[0]
    for i in range(len(head)):
        low, high = min(low, head[i]), max(high, head[i])
    top = np.float32((1 << bits) - 1)
    scale = np.float32(max((high - low) * coverage / top, SMALLEST_SCALE))
    offset = np.float32((high + low - top * scale) / 2)
    for i in range(len(head)):
        codes[i] = np.rint(min(top, max(np.float32(0), (head[i] - offset) / scale)))
    return scale, offset
