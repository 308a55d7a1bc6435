"""Rounds 16-bit weights to fewer bits as they load."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.parallel import in_parallel
from model_runner.weights import Weights, row_parts
lazy from model_runner.cpu.fitting import fit_groups  # brings Numba, which a GPU needs for nothing else

DRAFTING = "int4 for drafts"  # in longer groups: a tenth fewer bytes gain more than their errors lose
BITS = {"int8": 8, "int4": 4, DRAFTING: 4, "fp8": 8}
GROUPS, LONG_GROUP = {8: 64, 4: 32}, 64
REFITS = {8: 0, 4: 2}
# The share of a group's range that its codes span. Clipping the extremes makes 4-bit steps finer for all the rest.
COVERAGE = {8: 1.0, 4: 0.95}


def quantize(weights: Weights, scheme: str, importance: Tensor | None, threads: int) -> Weights:
    """`importance` is each input's mean square. The result does not depend on `threads`."""
    if scheme == "fp8":
        rounded = Weights.stack([_to_fp8(weights.values[rows]) for rows in row_parts(weights.values)])
    else:
        group = LONG_GROUP if scheme == DRAFTING else GROUPS[BITS[scheme]]
        rounded = _to_integers(weights.values, BITS[scheme], group, importance, threads)
    return replace(rounded, bias=weights.bias)


def _to_fp8(values: Tensor) -> Weights:
    scales = (values.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    return Weights((values / scales).to(torch.float8_e4m3fn), scales=scales, bits=8, group=values.shape[1])


def _to_integers(values: Tensor, bits: int, group: int, importance: Tensor | None, threads: int) -> Weights:
    """A few inputs are far larger than the rest. Weighting by size makes their weights land almost on a code."""
    outputs, inputs = values.shape
    padding = 0, -inputs % group
    shares = pad(torch.ones(inputs) if importance is None else importance.cpu() + 1e-30, padding).view(-1, group)
    shares = shares / shares.sum(1, keepdim=True) + 1e-4  # no input is ever ignored
    shares /= shares.sum(1, keepdim=True)
    codes = torch.empty(outputs, shares.numel(), dtype=torch.uint8)
    scales, zeros = torch.empty(2, outputs, len(shares))
    # The CPU's kernels take scales as whole steps. For 8 bits those are too coarse to round after the codes are chosen.
    units = torch.empty(outputs if bits == 8 else 0)

    def fit(rows: slice) -> None:
        part = (pad(host[rows], padding) if padding[1] else host[rows]).float().contiguous()
        results = (result[rows].numpy() for result in (codes, scales, zeros, units))
        fit_groups(part.numpy(), shares.numpy(), 2**bits - 1, COVERAGE[bits], REFITS[bits], *results)

    host = values.cpu()
    in_parallel(fit, zip(row_parts(host)), threads)
    codes, scales, zeros, units = (result.to(values.device) for result in (codes[:, :inputs], scales, zeros, units))
    return Weights(codes, None, scales, zeros, bits, group, units if len(units) else None)
