"""Mixtures of experts: each row chooses a few, and each expert lists the rows that chose it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.gpu.launch import await_inputs, power_of_2, release_next
from model_runner.gpu.matmul import Matrix
from model_runner.gpu.panels import Panels
from model_runner.gpu.rowwise import cells

LARGEST = constexpr(3e38)
LISTED_AT_ONCE = constexpr(1024)


@dataclass(frozen=True)
class Experts:
    router: Matrix
    gate_up: Panels  # one expert's outputs after another's
    down: Panels


def join_experts(router: Matrix, experts: Iterable[tuple[Panels, Panels]]) -> Experts:
    """Only one expert is ever held twice."""
    count = len(router.values)

    def room(part: Tensor) -> Tensor:
        return part.new_empty(len(part), count * part.shape[1], *part.shape[2:])

    joined: list[Panels] = []
    for index, parts in enumerate(experts):
        joined = joined or [
            replace(part, values=room(part.values), scales=None if part.scales is None else room(part.scales))
            for part in parts
        ]
        for whole, part in zip(joined, parts, strict=True):
            whole.values.chunk(count, 1)[index].copy_(part.values)
            if whole.scales is not None and part.scales is not None:
                whole.scales.chunk(count, 1)[index].copy_(part.scales)
    return Experts(router, *joined)


@triton.jit
def choose_experts(
    shares: tensor,
    count: tensor,
    choices: tensor,
    logits: tensor,
    EXPERTS: constexpr,
    RENORMALIZE: constexpr,
    ROWS: constexpr,
    SIZE: constexpr,
    OVERLAP: constexpr,
) -> None:
    rows, experts, used = cells(count, ROWS, EXPERTS)
    ranks = tl.arange(0, power_of_2(SIZE))[None, :]
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    left = tl.load(logits + rows * EXPERTS + experts, used & (experts < EXPERTS), 0.0)
    # Even broken logits must choose distinct, real experts, or their lists would overflow.
    left = tl.where(left == left, tl.minimum(tl.maximum(left, -LARGEST), LARGEST), -LARGEST)
    left = tl.where(experts < EXPERTS, left, float("-inf"))
    peak = tl.max(left, 1, keep_dims=True)
    mass = tl.sum(tl.exp(left - peak), 1, keep_dims=True)
    weights = tl.zeros((ROWS, power_of_2(SIZE)), tl.float32)
    for rank in range(SIZE):
        best = tl.max(left, 1, keep_dims=True)
        expert = tl.min(tl.where(left == best, experts, EXPERTS), 1, keep_dims=True)
        tl.store(choices + rows * SIZE + rank, expert, used)
        weights = tl.where(ranks == rank, tl.exp(best - peak), weights)
        left = tl.where(experts == expert, float("-inf"), left)
    if RENORMALIZE:
        mass = tl.sum(weights, 1, keep_dims=True)
    tl.store(shares + rows * SIZE + ranks, weights / mass, used & (ranks < SIZE))


@triton.jit
def list_members(
    members: tensor, counts: tensor, choices: tensor, count: tensor, CHOSEN: constexpr, OVERLAP: constexpr
) -> None:
    """One program for each expert."""
    expert, end, found = tl.program_id(0), tl.load(count) * CHOSEN, 0
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    for start in range(0, end, LISTED_AT_ONCE):
        index = start + tl.arange(0, LISTED_AT_ONCE)
        mine = tl.load(choices + index, index < end, -1) == expert
        places = found + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + places * tl.num_programs(0) + expert, index, mine)
        found += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, found)
