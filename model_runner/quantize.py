"""How weights, keys and values are rounded to fewer bits."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.backend import Weights

BITS = {"int8": 8, "int4": 4, "fp8": 8}
GROUPS = {8: 64, 4: 32}
REFITS = {8: 0, 4: 2}
# The share of a group's range that its codes span. Clipping the extremes makes 4-bit steps finer for all the rest.
WEIGHT_COVERAGE = {8: 1.0, 4: 0.95}
KV_COVERAGE = {8: 1.0, 4: 0.92}
SMALLEST_HALF = 2.0**-24
PART_WEIGHTS = {"cpu": 1 << 18, "cuda": 1 << 25}  # rounded at a time: on a CPU, what stays in its cache


def quantize(weights: Weights, scheme: str, importance: Tensor | None, threads: int) -> Weights:
    """`importance` is each input's mean square. The result does not depend on `threads`."""
    values = weights.values
    parts = torch.split(values, max(16, PART_WEIGHTS[values.device.type] // values.shape[1]))
    with ThreadPoolExecutor(1 if values.is_cuda else threads) as pool:
        rounded = pool.map(
            lambda part: _to_fp8(part) if scheme == "fp8" else _fit(part, BITS[scheme], importance), parts
        )
        joined = Weights.stack(list(rounded))
    return Weights(joined.values, weights.bias, joined.scales, joined.zeros, joined.bits, joined.group)


def _to_fp8(values: Tensor) -> Weights:
    scales = (values.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    return Weights((values / scales).to(torch.float8_e4m3fn), scales=scales, bits=8, group=values.shape[1])


def _fit(values: Tensor, bits: int, importance: Tensor | None) -> Weights:
    """Alternate between rounding, and fitting each group's scale and zero by weighted least squares.

    A few inputs are far larger than the rest. Weighting by size makes their weights land almost exactly on a code.
    """
    (outputs, inputs), group, top = values.shape, GROUPS[bits], 2**bits - 1
    padding = -inputs % group
    w = pad(values.T, (0, 0, 0, padding)).contiguous().float().view(-1, group, outputs)
    low, high = w.amin(1, keepdim=True).clamp(max=0), w.amax(1, keepdim=True).clamp(min=0)
    scale = _as_half((high - low) * (WEIGHT_COVERAGE[bits] / top)).clamp(min=SMALLEST_HALF)
    zero = _as_half(top / 2 - (high + low) / 2 / scale)

    def codes() -> Tensor:
        return torch.addcmul(zero, w, 1 / scale).round_().clamp_(0, top)

    for _ in range(REFITS[bits]):
        share = pad(torch.ones(inputs, device=w.device) if importance is None else importance + 1e-30, (0, padding))
        share = share.view(-1, 1, group)
        share = share / share.sum(-1, keepdim=True) + 1e-4  # no input is ever ignored
        share /= share.sum(-1, keepdim=True)
        c = codes()
        code_mean, mean = share @ c, share @ w
        covariance, variance = share @ (c * w) - code_mean * mean, share @ (c * c) - code_mean**2
        # The small pull towards the last scale settles a group whose codes are all alike.
        scale = _as_half((covariance + 1e-3 * scale) / (variance + 1e-3)).clamp(min=SMALLEST_HALF)
        zero = _as_half(code_mean - mean / scale)
    packed = codes().short().byte().view(-1, outputs)[:inputs].T
    return Weights(packed, None, scale[:, 0].T, zero[:, 0].T, bits, group)


def _as_half(x: Tensor) -> Tensor:
    return x.half().float()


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
