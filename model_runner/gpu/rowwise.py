"""Kernels in which one program takes whole rows, and so sums each the same way in any batch."""

from typing import Any

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from model_runner.gpu.card import Card
from model_runner.gpu.launch import Launch, await_inputs, release_next
from model_runner.gpu.pool import KEYS, PAGE, VALUES, write_token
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
    tokens: tensor,
    token_stride: tensor,
    slots: tensor,
    positions: tensor,
    scale: tensor,
    ROWS: constexpr,
    SIZE: constexpr,
) -> None:
    rows, columns, used = _cells(count, ROWS, SIZE)
    places = tl.load(slots + rows, used, 0).to(tl.int64) * token_stride + tl.load(positions + rows, used, 0)
    token, inside = tl.load(tokens + places, used, 0), used & (columns < SIZE)
    values = tl.load(table + token.to(tl.int64) * SIZE + columns, inside)
    tl.store(out + rows * SIZE + columns, values.to(tl.float32) * scale, inside)


@triton.jit
def gather(
    out: tensor, count: tensor, source: tensor, chosen: tensor, ROWS: constexpr, SIZE: constexpr, OVERLAP: constexpr
) -> None:
    rows, columns, used = _cells(count, ROWS, SIZE)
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
    ROWS: constexpr,
    SIZE: constexpr,
    OVERLAP: constexpr,
) -> None:
    rows, columns, used = _cells(count, ROWS, SIZE)
    places, inside = rows * SIZE + columns, used & (columns < SIZE)
    gains = tl.load(gain + columns, columns < SIZE, 0.0)
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    x = tl.load(residual + places, inside, 0.0)
    if addend is not None:
        more = tl.load(addend + places, inside, 0.0).to(tl.float32)
        if addend_gain is not None:
            more *= _inverse_rms(more * more, epsilon, SIZE) * tl.load(addend_gain + columns, columns < SIZE, 0.0)
        x += more
        tl.store(residual + places, x, inside)
    tl.store(out + places, x * _inverse_rms(x * x, epsilon, SIZE) * gains, inside)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["pages"])
def rotate_and_store(
    queries: tensor,
    count: tensor,
    qkv: tensor,
    layer: tensor,
    pages: tensor,
    table_stride: tensor,
    slots: tensor,
    positions: tensor,
    rotations: tensor,
    query_gain: tensor,
    key_gain: tensor,
    epsilon: tensor,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    PAIRS: constexpr,
    ROWS: constexpr,
    SIZE: constexpr,
    OVERLAP: constexpr,
) -> None:
    HEADS: constexpr = SIZE // HEAD
    rows, pair, used = _cells(count, ROWS, HEAD // 2)
    rows, pair, used = rows[:, None, :], pair[:, None, :], used[:, None, :]  # [row, head, pair]
    # A head is held as two halves. The values that do not turn are paired too, and turned by an angle of 0.
    if PAIRS == 0 or PAIRS == HEAD // 2:
        low, high = pair, pair + HEAD // 2
    else:
        low, high = tl.where(pair < PAIRS, pair, pair + PAIRS), pair + tl.where(pair < PAIRS, PAIRS, HEAD // 2)
    position, slot = tl.load(positions + rows, used, 0), tl.load(slots + rows, used, 0)
    page = tl.load(pages + slot.to(tl.int64) * table_stride + position // PAGE, used, 0)
    cos, sin = 1.0, 0.0
    if PAIRS > 0:
        cos = tl.load(rotations + position * 2 * PAIRS + pair, pair < PAIRS, 1.0)
        sin = tl.load(rotations + position * 2 * PAIRS + PAIRS + pair, pair < PAIRS, 0.0)
    await_inputs(OVERLAP)
    release_next(OVERLAP)

    heads = tl.arange(0, _power_of_2(HEADS))[None, :, None]
    kv_heads, inside = tl.arange(0, _power_of_2(KV_HEADS))[None, :, None], pair < HEAD // 2
    q_used, kv_used = used & (heads < HEADS) & inside, used & (kv_heads < KV_HEADS) & inside
    source = qkv + rows * (SIZE + 2 * KV_HEADS * HEAD)
    q_low, q_high = _halves(source + heads * HEAD, low, high, q_used)
    k_low, k_high = _halves(source + SIZE + kv_heads * HEAD, low, high, kv_used)
    v_low, v_high = _halves(source + SIZE + (KV_HEADS + kv_heads) * HEAD, low, high, kv_used)
    if query_gain is not None:
        q_low, q_high = _norm_heads(q_low, q_high, query_gain, low, high, inside, epsilon, HEAD)
        k_low, k_high = _norm_heads(k_low, k_high, key_gain, low, high, inside, epsilon, HEAD)
    target = queries + rows * SIZE + heads * HEAD
    tl.store(target + low, q_low * cos - q_high * sin, q_used)
    tl.store(target + high, q_high * cos + q_low * sin, q_used)
    write_token(layer, page, position, kv_heads, low, k_low * cos - k_high * sin, kv_used, KEYS, KV_HEADS, HEAD)
    write_token(layer, page, position, kv_heads, high, k_high * cos + k_low * sin, kv_used, KEYS, KV_HEADS, HEAD)
    write_token(layer, page, position, kv_heads, low, v_low, kv_used, VALUES, KV_HEADS, HEAD)
    write_token(layer, page, position, kv_heads, high, v_high, kv_used, VALUES, KV_HEADS, HEAD)


@triton.constexpr_function
def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@triton.jit
def _cells(count: tensor, ROWS: constexpr, SIZE: constexpr) -> tensor:
    """This program's rows, columns enough for SIZE, and which of the rows the step uses."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, tl.arange(0, _power_of_2(SIZE))[None, :], rows < tl.load(count)


@triton.jit
def _inverse_rms(squares: tensor, epsilon: tensor, SIZE: constexpr) -> tensor:
    return tl.rsqrt(tl.sum(squares, -1, keep_dims=True) / SIZE + epsilon)


@triton.jit
def _halves(heads: tensor, low: tensor, high: tensor, used: tensor) -> tensor:
    return tl.load(heads + low, used, 0.0).to(tl.float32), tl.load(heads + high, used, 0.0).to(tl.float32)


@triton.jit
def _norm_heads(
    first: tensor, second: tensor, gain: tensor, low: tensor, high: tensor, used: tensor, eps: tensor, HEAD: constexpr
) -> tensor:
    scale = _inverse_rms(first * first + second * second, eps, HEAD)
    first_gain, second_gain = _halves(gain, low, high, used)
    return first * scale * first_gain, second * scale * second_gain
