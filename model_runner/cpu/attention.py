"""Paged attention, on the same tile as the weights: its rows are the queries that share a KV head.

A context is cut into splits at fixed positions. Each split gets a softmax of its own, and the splits are folded
together from first to last. One thread may fold them all, or leave each to `partials.py`: the bits are the same.
"""

from typing import NamedTuple

from model_runner.cpu.jit import Array, native
from model_runner.cpu.machine import prefetch_all
from model_runner.cpu.partials import clear, finish, fold
from model_runner.cpu.products import Strips, multiply
from model_runner.cpu.simd import LANES
from model_runner.cpu.softmax import Split, softmax
from model_runner.cpu.store import SPLIT, Cache, Heads, Step, entry_of
from scheduler.plan import PAGE_TOKENS


class AttentionScratch(NamedTuple):
    """[thread, query], for the split in hand."""

    scores: Array
    weights: Array
    results: Array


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
    needed_before: Array,
    out: Array,
) -> None:
    """`needed_before` counts the rows before each whose results matter. The others keep whatever they held."""
    first_row, last_row, _, last_split, part, first_kv, last_kv = step.tasks[task]
    if needed_before[first_row] == needed_before[last_row]:
        return
    first, count = first_row * heads.per_kv, (last_row - first_row) * heads.per_kv
    x, folded = queries[:, first : first + count], part * step.partials[1] + first
    room = scratch.scores[thread], scratch.weights[thread], scratch.results[thread]
    width, positions = partials.shape[2], step.positions[first_row:last_row]
    for kv in range(first_kv, last_kv):
        for query in range(count):
            clear(partials[kv, folded + query])

    table = cache.page_table[step.slots[first_row]]
    base, end = _first_position(step, cache, task), min(positions[-1] + 1, last_split * SPLIT)
    while base < end:
        stop = min(base // SPLIT * SPLIT + SPLIT, end)
        pages = table[base // PAGE_TOKENS : (stop + PAGE_TOKENS - 1) // PAGE_TOKENS]
        split = Split(pages, base, stop - base, first_kv, last_kv, *room)
        _score(x, width - LANES, cache, split)
        for own in range(0, (last_kv - first_kv) * count, LANES):
            softmax(split, own, x, positions, cache, width)
        if stop < end:
            upcoming = entry_of(cache, cache.keys, table[stop // PAGE_TOKENS], first_kv).address
        else:
            upcoming = _first_keys(step, cache, task + 1)
        _weigh_values(count, width - LANES, cache, split, upcoming)
        for kv in range(first_kv, last_kv):
            fold(partials[kv, folded : folded + count], split.results[(kv - first_kv) * count :])
        base = stop
    if step.partials[0] == 1:
        for kv in range(first_kv, last_kv):
            finish(partials[kv, first : first + count], heads, kv, out[first_row:])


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
def _score(x: Array, size: int, cache: Cache, split: Split) -> None:
    first_values = entry_of(cache, cache.values, split.pages[0], split.first_kv).address
    crossed = x.shape[1] > len(cache.tiles) and cache.crossings.size > 0
    tiles = cache.crossed_tiles if crossed else cache.tiles
    for i, page in enumerate(split.pages):
        at = i * PAGE_TOKENS
        for kv in range(split.first_kv, split.last_kv):
            entry = page * cache.page_stride + kv
            prefetch_all(cache.scales[entry])
            keys = entry_of(cache, cache.keys, page, kv)
            if crossed:
                prefetch_all(cache.crossings[entry])
            out = split.scores[(kv - split.first_kv) * x.shape[1], at:]
            upcoming = _after(cache, cache.keys, split, i, kv, first_values)
            multiply(tiles, x[kv], 0, keys, size, min(PAGE_TOKENS, split.tokens - at), out, upcoming)


@native
def _weigh_values(count: int, size: int, cache: Cache, split: Split, afterwards: int) -> None:
    for i, page in enumerate(split.pages):
        at, tokens = i * PAGE_TOKENS, min(PAGE_TOKENS, split.tokens - i * PAGE_TOKENS)
        for kv in range(split.first_kv, split.last_kv):
            values, own = entry_of(cache, cache.values, page, kv), (kv - split.first_kv) * count
            upcoming = _after(cache, cache.values, split, i, kv, afterwards)
            weights, results = split.weights[own : own + count], split.results[own]
            multiply(cache.tiles, weights, at, values, tokens, size, results, upcoming)
