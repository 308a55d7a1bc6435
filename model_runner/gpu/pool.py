"""The KV pool: its layout, and how a kernel writes a token to it and reads a page from it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from model_runner.architecture import Architecture
from scheduler.plan import PAGE_TOKENS

PAGE = constexpr(PAGE_TOKENS)
KEYS, VALUES = constexpr(0), constexpr(1)
COPY_BYTES = 64 << 20  # the most memory that copying pages borrows


def make_pool(model: Architecture, pages: int, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    shape = model.page_depth, pages, model.kv_heads, 2, PAGE_TOKENS, model.head_size
    return torch.empty(shape, dtype=dtype, device=device)


def copy_pages(pool: Tensor, sources: Tensor, destinations: Tensor) -> None:
    width = max(1, COPY_BYTES // (len(pool) * len(sources) * pool.itemsize))
    for part in torch.split(pool.flatten(2), width, dim=2):
        part[:, destinations] = part[:, sources]


@triton.jit
def write_token(
    layer: tensor,
    page: tensor,
    position: tensor,
    heads: tensor,
    columns: tensor,
    values: tensor,
    mask: tensor,
    KIND: constexpr,
    KV_HEADS: constexpr,
    HEAD: constexpr,
) -> None:
    start = layer + page.to(tl.int64) * (KV_HEADS * 2 * PAGE * HEAD) + position % PAGE * HEAD
    tl.store(start + ((heads * 2 + KIND) * (PAGE * HEAD) + columns), values, mask)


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
) -> tensor:
    """[PAGE, WIDTH] of one head, with zeros past the first `written` tokens, since the pool may hold NaN there."""
    start = layer + ((page.to(tl.int64) * KV_HEADS + head) * 2 + KIND) * (PAGE * HEAD)
    tokens, columns = tl.arange(0, PAGE)[:, None], tl.arange(0, WIDTH)[None, :]
    return tl.load(start + (tokens * HEAD + columns), (tokens < written) & (columns < HEAD), 0.0)
