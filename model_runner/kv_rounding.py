"""How keys and values are rounded to fewer bits. Each back end has kernels that do the same."""

import torch
from torch import Tensor

KV_COVERAGE = {8: 1.0, 4: 0.92}  # the share of a head's range that its codes span


def hadamard_size(head_size: int) -> int:
    return head_size & -head_size


def hadamard(head_size: int) -> Tensor:
    """A rotation that is its own inverse, and spreads a head's few large values over all of them.

    With a quantised KV cache it is applied to queries and keys after rotary, to values, and to attention's result.
    """
    block = torch.ones(1, 1)
    while len(block) < hadamard_size(head_size):
        block = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5, block)
    return torch.kron(torch.eye(head_size // len(block)), block)


def round_heads(heads: Tensor, bits: int) -> Tensor:
    """What a quantised KV cache gives back: codes, with one scale and one offset for each head of each token."""
    low, high, top = heads.amin(-1, keepdim=True), heads.amax(-1, keepdim=True), 2**bits - 1
    scale = ((high - low) * KV_COVERAGE[bits] / top).clamp(min=1e-30)
    offset = (high + low - top * scale) / 2
    return torch.addcmul(offset, ((heads - offset) / scale).round().clamp(0, top), scale)
