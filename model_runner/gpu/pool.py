"""The KV pool: its layout, and how a kernel writes a token to it and reads a page from it.

A block is one head's keys, or values, for the tokens of a page. If quantised it holds every token's codes and then
every token's word: a 16-bit scale, and the 16-bit middle of the codes' range.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.architecture import Architecture
from model_runner.gpu.panels import split_word
from model_runner.kv_rounding import KV_COVERAGE
from scheduler.plan import PAGE_TOKENS

PAGE = constexpr(PAGE_TOKENS)
KEYS, VALUES = constexpr(0), constexpr(1)
COVERAGE_4, COVERAGE_8 = constexpr(KV_COVERAGE[4]), constexpr(KV_COVERAGE[8])
COPY_BYTES = 64 << 20  # the most memory that copying pages borrows


@triton.constexpr_function
def _block_size(head: int, bits: int) -> int:
    """In 16-bit units."""
    return int(PAGE.value) * (head * bits + (32 if bits < 16 else 0)) // 16


def make_pool(model: Architecture, pages: int, bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = model.page_depth, pages, model.kv_heads, 2, _block_size(model.head_size, bits)
    return torch.empty(shape, dtype=dtype, device=device)


def copy_pages(pool: Tensor, sources: Tensor, destinations: Tensor) -> None:
    width = max(1, COPY_BYTES // (len(pool) * len(sources) * pool.itemsize))
    for part in torch.split(pool.view(torch.int16).flatten(2), width, dim=2):
        part[:, destinations] = part[:, sources]


@triton.jit
def write_token(
    layer: tensor,
    page: tensor,
    position: tensor,
    values: tensor,
    used: tensor,
    KIND: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    BITS: constexpr,
) -> None:
    """`values` is [row, head, column], padded to powers of 2. The other tensors are [row, 1, 1]."""
    heads, columns = tl.arange(0, values.shape[1])[None, :, None], tl.arange(0, values.shape[2])[None, None, :]
    block = layer + ((page.to(tl.int64) * KV_HEADS + heads) * 2 + KIND) * _block_size(HEAD, BITS)
    token, used = position % PAGE, used & (heads < KV_HEADS)
    if BITS == 16:
        tl.store(block + (token * HEAD + columns), values, used & (columns < HEAD))
    else:
        TOP: constexpr = (1 << BITS) - 1
        BYTES: constexpr = HEAD * BITS // 8
        low = tl.min(tl.where(columns < HEAD, values, float("inf")), 2, keep_dims=True)
        high = tl.max(tl.where(columns < HEAD, values, float("-inf")), 2, keep_dims=True)
        scale, middle = (
            tl.maximum((high - low) * ((COVERAGE_4 if BITS == 4 else COVERAGE_8) / TOP), 1e-30),
            (high + low) * 0.5,
        )
        codes = tl.minimum(tl.maximum((values - middle) / scale + (TOP + 1) / 2, 0.0), TOP).to(tl.int32)
        if BITS == 4:
            even, odd = codes.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()
            codes = even | odd << 4
        index = tl.arange(0, codes.shape[2])[None, None, :]
        tl.store(block.to(tl.pointer_type(tl.uint8)) + (token * BYTES + index), codes, used & (index < BYTES))
        tl.store(block + (PAGE * BYTES // 2 + 2 * token), scale, used)
        tl.store(block + (PAGE * BYTES // 2 + 2 * token + 1), middle, used)


@triton.jit
def read_page(
    layer: tensor,
    page: tensor,
    head: tensor,
    written: tensor,
    KIND: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
    WIDTH: constexpr,
    BITS: constexpr,
) -> tensor:
    """[PAGE, WIDTH] of one head, with zeros past the first `written` tokens, since the pool may hold NaN there."""
    block = layer + ((page.to(tl.int64) * KV_HEADS + head) * 2 + KIND) * _block_size(HEAD, BITS)
    tokens = tl.arange(0, PAGE)[:, None]
    if BITS == 16:
        columns = tl.arange(0, WIDTH)[None, :]
        values = tl.load(block + (tokens * HEAD + columns), (tokens < written) & (columns < HEAD), 0.0)
    else:
        BYTES: constexpr = HEAD * BITS // 8
        index = tl.arange(0, WIDTH * BITS // 8)[None, :]
        places = block.to(tl.pointer_type(tl.uint8)) + (tokens * BYTES + index)
        codes = tl.load(places, (tokens < written) & (index < BYTES), 0)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4).reshape(PAGE, WIDTH)
        words = tl.load(block.to(tl.pointer_type(tl.int32)) + (PAGE * BYTES // 4 + tokens), tokens < written, 0)
        scale, middle = split_word(words, layer.dtype.element_ty)
        raised = ((codes.to(tl.int32) << 15) + 0x43800000).to(tl.float32, bitcast=True)  # 256 + code, but faster
        values = tl.fma(raised, scale, middle - (256 + ((1 << BITS) - 1) / 2) * scale).to(layer.dtype.element_ty)
    return values
