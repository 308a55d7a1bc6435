"""What is done to each head between the products and attention: norm, rotary, and the spreading for narrow KV."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from model_runner.gpu.launch import await_inputs, power_of_2, release_next
from model_runner.gpu.pool import KEYS, PAGE, VALUES, write_token
from model_runner.gpu.rowwise import add_terms, cells, inverse_rms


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
    TERMS: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    PAIRS: constexpr,
    BITS: constexpr,
    ROWS: constexpr,
    SIZE: constexpr,
    OVERLAP: constexpr,
) -> None:
    rows, columns, used = cells(count, ROWS, HEAD)
    rows, columns, used = rows[:, None, :], columns[:, None, :], used[:, None, :]  # [row, head, column]
    position, slot = tl.load(positions + rows, used, 0), tl.load(slots + rows, used, 0)
    page = tl.load(pages + slot.to(tl.int64) * table_stride + position // PAGE, used, 0)
    cos, sin = 1.0, 0.0  # of the values that do not turn
    if PAIRS > 0:
        angles = rotations + position * 2 * PAIRS + columns % PAIRS
        cos, sin = tl.load(angles, columns < 2 * PAIRS, 1.0), tl.load(angles + PAIRS, columns < 2 * PAIRS, 0.0)
        sin = tl.where(columns < PAIRS, -sin, sin)
    await_inputs(OVERLAP)
    release_next(OVERLAP)

    WIDTH: constexpr = SIZE + 2 * KV_HEADS * HEAD
    source = qkv + rows * (TERMS * WIDTH)
    query = _read_heads(source, used, query_gain, epsilon, cos, sin, SIZE // HEAD, HEAD, PAIRS, BITS, TERMS, WIDTH)
    key = _read_heads(source + SIZE, used, key_gain, epsilon, cos, sin, KV_HEADS, HEAD, PAIRS, BITS, TERMS, WIDTH)
    value = _read_heads(
        source + SIZE + KV_HEADS * HEAD, used, None, epsilon, cos, sin, KV_HEADS, HEAD, 0, BITS, TERMS, WIDTH
    )
    places, inside = _head_cells(used, SIZE // HEAD, HEAD)
    tl.store(queries + rows * SIZE + places, query, inside)
    write_token(layer, page, position, key, used, KEYS, KV_HEADS, HEAD, BITS)
    write_token(layer, page, position, value, used, VALUES, KV_HEADS, HEAD, BITS)


@triton.jit
def spread_heads(
    out: tensor, count: tensor, source: tensor, HEAD: constexpr, ROWS: constexpr, SIZE: constexpr, OVERLAP: constexpr
) -> None:
    """Undoes, on attention's result, what was done to the values."""
    rows, _, used = cells(count, ROWS, 1)
    places, inside = _head_cells(used[:, None, :], SIZE // HEAD, HEAD)
    places += rows[:, None, :] * SIZE
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    tl.store(out + places, _spread(tl.load(source + places, inside, 0.0).to(tl.float32), HEAD), inside)


@triton.jit
def _head_cells(used: tensor, HEADS: constexpr, HEAD: constexpr) -> tensor:
    heads, columns = tl.arange(0, power_of_2(HEADS))[None, :, None], tl.arange(0, power_of_2(HEAD))[None, None, :]
    return heads * HEAD + columns, used & (heads < HEADS) & (columns < HEAD)


@triton.jit
def _read_heads(
    source: tensor,
    used: tensor,
    gain: tensor,
    epsilon: tensor,
    cos: tensor,
    sin: tensor,
    HEADS: constexpr,
    HEAD: constexpr,
    PAIRS: constexpr,
    BITS: constexpr,
    TERMS: constexpr,
    WIDTH: constexpr,
) -> tensor:
    places, inside = _head_cells(used, HEADS, HEAD)
    columns = tl.arange(0, power_of_2(HEAD))[None, None, :]
    heads = add_terms(source + places, inside, TERMS, WIDTH)
    if gain is not None:
        scale = inverse_rms(heads, epsilon, HEAD)
        heads = heads * scale * tl.load(gain + columns, columns < HEAD, 0.0)
    if PAIRS > 0:
        apart, turns = tl.where(columns < PAIRS, PAIRS, -PAIRS), columns < 2 * PAIRS
        partners = add_terms(source + (places + apart), inside & turns, TERMS, WIDTH)
        if gain is not None:
            partners = partners * scale * tl.load(gain + (columns + apart), turns, 0.0)
        heads = heads * cos + partners * sin
    if BITS < 16:
        heads = _spread(heads, HEAD)
    return heads


@triton.constexpr_function
def _rounds(head: int) -> int:
    return (head & -head).bit_length() - 1


@triton.jit
def _spread(heads: tensor, HEAD: constexpr) -> tensor:
    """`kv_rounding.hadamard`, as sums and differences of values that are 1, 2, 4 and so on apart."""
    first = (tl.arange(0, 2) == 0)[None, :, None]
    for level in tl.static_range(_rounds(HEAD)):
        pairs = heads.reshape(heads.numel >> (level + 1), 2, 1 << level)
        plus, minus = tl.sum(pairs, 1, keep_dims=True), tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
        heads = tl.where(first, plus, minus).reshape(heads.shape)
    return heads * 0.5 ** (_rounds(HEAD) / 2)
