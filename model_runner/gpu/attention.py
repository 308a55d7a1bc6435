"""Paged attention: one kernel, with one tile, for prompts, decoding and drafts.

A tile's rows are a few tokens times the query heads that share a KV head. Decoding fills little of it, and is bound
by memory all the same. A row's sums are taken split by split and merged from left to right, either in the program
that walks all its pages or, when `plan_attention` spreads the splits over the card, in a second kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.architecture import Architecture
from model_runner.gpu import step
from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch, await_inputs, release_next
from model_runner.gpu.pool import KEYS, PAGE, VALUES, read_page
from scheduler.plan import PAGE_TOKENS

SPLIT_PAGES, PIECE_FIELDS = constexpr(step.SPLIT_PAGES), constexpr(step.PIECE_FIELDS)
NO_PEAK = constexpr(-1e30)  # below any score, but finite, so that the difference of two is 0
MERGE_AHEAD = constexpr(8)  # how many partials a merge loads at once


class PagedAttention:
    def __init__(self, model: Architecture, card: Card, step_tokens: int, bits: int, device: torch.device) -> None:
        self._model, self._card, self._bits = model, card, bits
        group = model.heads // model.kv_heads
        self._width = max(16, triton.next_power_of_2(model.head_size))
        page_bytes = 2 * PAGE_TOKENS * self._width  # of one head's keys, and of a tile of 64 rows
        self._tile = max(64 if 6 * page_bytes < card.shared_bytes else 16, triton.next_power_of_2(group))
        self._stages = 3 if 7 * page_bytes < card.shared_bytes else 2
        lanes = triton.cdiv(2 * card.multiprocessors, model.kv_heads)
        self.shape = step.AttentionShape(
            self._tile // group, lanes, partials=max(step_tokens, 32 * card.multiprocessors)
        )
        self._sums = torch.empty(self.shape.partials, model.heads, model.head_size, device=device)
        self._scales = torch.empty(self.shape.partials, model.heads, 2, device=device)  # peak and mass

    def launches(
        self, queries: Tensor, out: Tensor, layer: Tensor, pages: Tensor, window: int | None, work: step.Pieces
    ) -> list[Launch]:
        model, card, bucket = self._model, self._card, len(queries)
        shared = {"HEADS": model.heads, "HEAD": model.head_size, "WIDTH": self._width, "OVERLAP": card.overlaps}
        # More programs than run at once even out pieces of different lengths, but those with no piece take time too.
        programs = min(max(bucket * model.kv_heads, 2 * card.multiprocessors), 16 * card.multiprocessors)
        attend = Launch(
            _attend,
            programs,
            *(queries, out, layer, pages, pages.stride(0), work.count, work.pieces, self._sums, self._scales),
            model.attention_scale * math.log2(math.e),
            WINDOW=window,
            KV_HEADS=model.kv_heads,
            TILE=self._tile,
            BITS=self._bits,
            **shared,
            num_warps=8 if self._tile * self._width > 64 * 128 else 4,
            num_stages=self._stages,
        )
        programs = min(bucket * model.heads, 4 * card.multiprocessors)
        arguments = out, work.merge_count, work.merges, self._sums, self._scales
        return [attend, Launch(_merge_splits, programs, *arguments, **shared, num_warps=1)]


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["pages"])
def _attend(
    queries: tensor,
    out: tensor,
    layer: tensor,
    pages: tensor,
    table_stride: tensor,
    count: tensor,
    pieces: tensor,
    sums: tensor,
    scales: tensor,
    scale: tensor,
    WINDOW: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    WIDTH: constexpr,
    TILE: constexpr,
    BITS: constexpr,
    OVERLAP: constexpr,
) -> None:
    GROUP: constexpr = HEADS // KV_HEADS
    release_next(OVERLAP)
    tokens, columns = tl.arange(0, TILE) // GROUP, tl.arange(0, WIDTH)[None, :]
    for work in range(tl.program_id(0), tl.load(count) * KV_HEADS, tl.num_programs(0)):
        piece, kv_head = pieces + work // KV_HEADS * PIECE_FIELDS, work % KV_HEADS
        row, rows, slot, position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
        first, end, partial, stride = tl.load(piece + 4), tl.load(piece + 5), tl.load(piece + 6), tl.load(piece + 7)
        table = pages + slot.to(tl.int64) * table_stride
        page = tl.load(table + first)
        await_inputs(OVERLAP)

        heads = kv_head * GROUP + tl.arange(0, TILE) % GROUP
        places = ((row + tokens) * HEADS + heads)[:, None] * HEAD + columns
        used = (tokens < rows)[:, None] & (columns < HEAD)
        query = tl.load(queries + places, used, 0.0)
        peak, mass, total = _nothing(TILE, WIDTH)  # of the split under way
        merged_peak, merged_mass, merged = _nothing(TILE, WIDTH)  # of the splits before it
        for index in range(first, end):
            written = position + rows - index * PAGE
            keys = read_page(layer, page, kv_head, written, KEYS, KV_HEADS, HEAD, WIDTH, BITS)
            values = read_page(layer, page, kv_head, written, VALUES, KV_HEADS, HEAD, WIDTH, BITS)
            page = tl.load(table + index + 1, index + 1 < end, 0)
            if index % SPLIT_PAGES.value == 0:
                merged_peak, merged_mass, merged = _merge(merged_peak, merged_mass, merged, peak, mass, total)
                peak, mass, total = _nothing(TILE, WIDTH)
            latest = (position - index * PAGE + tokens)[:, None]
            visible = tl.arange(0, PAGE)[None, :] <= latest
            if WINDOW is not None:
                visible &= tl.arange(0, PAGE)[None, :] > latest - WINDOW
            scores = tl.where(visible, tl.dot(query, keys.T), float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        if partial < 0:
            peak, mass, total = _merge(merged_peak, merged_mass, merged, peak, mass, total)
            tl.store(out + places, total * (1 / mass)[:, None], used)
        else:
            partials = (partial + tokens * stride) * HEADS + heads
            tl.store(sums + partials[:, None] * HEAD + columns, total, used)
            tl.store(scales + 2 * partials, peak, tokens < rows)
            tl.store(scales + 2 * partials + 1, mass, tokens < rows)
    await_inputs(OVERLAP)


@triton.jit
def _merge_splits(
    out: tensor,
    count: tensor,
    merges: tensor,
    sums: tensor,
    scales: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    WIDTH: constexpr,
    OVERLAP: constexpr,
) -> None:
    release_next(OVERLAP)
    columns = tl.arange(0, WIDTH)[None, :]
    for work in range(tl.program_id(0), tl.load(count) * HEADS, tl.num_programs(0)):
        merge, head = merges + work // HEADS * 4, work % HEADS
        row, first, splits = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        await_inputs(OVERLAP)
        peak, mass, total = _nothing(1, WIDTH)
        for start in range(0, splits, MERGE_AHEAD):
            for ahead in tl.static_range(MERGE_AHEAD):
                split = start + ahead + tl.arange(0, 1)
                partial, there = (first + split) * HEADS + head, split < splits
                next_peak = tl.load(scales + 2 * partial, there, NO_PEAK)
                next_mass = tl.load(scales + 2 * partial + 1, there, 0.0)
                next_total = tl.load(sums + partial[:, None] * HEAD + columns, there[:, None] & (columns < HEAD), 0.0)
                peak, mass, total = _merge(peak, mass, total, next_peak, next_mass, next_total)
        tl.store(out + (row * HEADS + head) * HEAD + columns, total * (1 / mass)[:, None], columns < HEAD)
    await_inputs(OVERLAP)


@triton.jit
def _nothing(ROWS: constexpr, WIDTH: constexpr) -> tensor:
    """The highest score, sum of weights and weighted sum of values of no tokens. Merging it changes no bit."""
    return tl.full((ROWS,), NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def _merge(
    peak: tensor, mass: tensor, total: tensor, next_peak: tensor, next_mass: tensor, next_total: tensor
) -> tensor:
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    return top, tl.fma(mass, old, next_mass * new), tl.fma(total, old[:, None], next_total * new[:, None])
