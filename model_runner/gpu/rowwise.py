"""Kernels in which one program takes whole rows, and so sums each the same way in any batch."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch, await_inputs, power_of_2, release_next
from model_runner.gpu.panels import look_up
from model_runner.gpu.step import Rows


def by_row(card: Card, kernel: Any, out: Rows, *arguments: Any, **constants: Any) -> Launch:
    (rows, size), together = out.values.shape, 64 if card.interpreted else 1  # the interpreter pays by the program
    warps = min(16, triton.next_power_of_2(triton.cdiv(size, 512)))
    constants |= {"ROWS": together, "SIZE": size, "num_warps": warps}
    return Launch(kernel, triton.cdiv(rows, together), out.values, out.count, *arguments, **constants)


@triton.jit(do_not_specialize=["token_stride"])
def embed(
    out: tensor,
    count: tensor,
    table: tensor,
    scales: tensor,
    vocabulary: tensor,
    tokens: tensor,
    token_stride: tensor,
    slots: tensor,
    positions: tensor,
    scale: tensor,
    BITS: constexpr,
    GROUP: constexpr,
    ROWS: constexpr,
    SIZE: constexpr,
) -> None:
    rows, columns, used = cells(count, ROWS, SIZE)
    places = tl.load(slots + rows, used, 0).to(tl.int64) * token_stride + tl.load(positions + rows, used, 0)
    token, inside = tl.load(tokens + places, used, 0), used & (columns < SIZE)
    if BITS == 16:
        values = tl.load(table + token.to(tl.int64) * SIZE + columns, inside)
    else:
        values = look_up(table, scales, vocabulary, token, tl.minimum(columns, SIZE - 1), BITS, GROUP)
    tl.store(out + rows * SIZE + columns, values.to(tl.float32) * scale, inside)


@triton.jit
def gather(
    out: tensor, count: tensor, source: tensor, chosen: tensor, ROWS: constexpr, SIZE: constexpr, OVERLAP: constexpr
) -> None:
    rows, columns, used = cells(count, ROWS, SIZE)
    sources, inside = tl.load(chosen + rows, used, 0), used & (columns < SIZE)
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    tl.store(out + rows * SIZE + columns, tl.load(source + sources * SIZE + columns, inside), inside)


@triton.jit
def add_and_norm(
    out: tensor,
    count: tensor,
    residual: tensor,
    gain: tensor,
    addend: tensor,
    addend_gain: tensor,
    epsilon: tensor,
    TERMS: constexpr,
    ROWS: constexpr,
    SIZE: constexpr,
    OVERLAP: constexpr,
) -> None:
    rows, columns, used = cells(count, ROWS, SIZE)
    places, inside = rows * SIZE + columns, used & (columns < SIZE)
    gains = tl.load(gain + columns, columns < SIZE, 0.0)
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    x = tl.load(residual + places, inside, 0.0)
    if addend is not None:
        more = add_terms(addend + rows * (TERMS * SIZE) + columns, inside, TERMS, SIZE)
        if addend_gain is not None:
            more *= inverse_rms(more, epsilon, SIZE) * tl.load(addend_gain + columns, columns < SIZE, 0.0)
        x += more
        tl.store(residual + places, x, inside)
    tl.store(out + places, x * inverse_rms(x, epsilon, SIZE) * gains, inside)


@triton.jit
def cells(count: tensor, ROWS: constexpr, SIZE: constexpr) -> tensor:
    """This program's rows, columns enough for SIZE, and which of the rows the step uses."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, tl.arange(0, power_of_2(SIZE))[None, :], rows < tl.load(count)


@triton.jit
def add_terms(first: tensor, mask: tensor, TERMS: constexpr, STRIDE: constexpr) -> tensor:
    total = tl.load(first, mask, 0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(first + term * STRIDE, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def inverse_rms(x: tensor, epsilon: tensor, SIZE: constexpr) -> tensor:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + epsilon)
