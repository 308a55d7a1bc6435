"""Weights between a checkpoint and a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PART_WEIGHTS = {"cpu": 1 << 18, "cuda": 1 << 25}  # widened to float32 at a time: on a CPU, what stays in its cache


@dataclass(frozen=True)
class Weights:
    """A linear layer before a back end packs it. If quantised, a weight is scale * (value - zero)."""

    values: Tensor  # [outputs, inputs]: floats, or uint8 with one code each, or float8_e4m3fn with no zeros
    bias: Tensor | None = None
    scales: Tensor | None = None  # float32 [outputs, groups]; 16 bits are enough to hold them
    zeros: Tensor | None = None  # likewise
    bits: int = 16  # of a quantised value
    group: int = 1  # neighbouring inputs that share a scale; the last group may have fewer
    units: Tensor | None = None  # float32 [outputs]. If given, zeros are integers, and so are scales / units.

    @staticmethod
    def stack(parts: list[Weights], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> Weights:
        """Join the outputs of layers that have one format."""
        fields = ([getattr(part, name) for part in parts] for name in ("values", "bias", "scales", "zeros", "units"))
        values, bias, scales, zeros, units = (None if tensors[0] is None else join(tensors) for tensors in fields)
        assert values is not None
        return Weights(values, bias, scales, zeros, parts[0].bits, parts[0].group, units)

    def rows(self, start: int, stop: int) -> Weights:
        return Weights.stack([self], lambda parts: parts[0][start:stop])

    def widened(self) -> Tensor:
        """The weights as floats."""
        if self.scales is None:
            return self.values
        groups = torch.arange(self.values.shape[1], device=self.values.device) // self.group
        return (self.values.float() - (0 if self.zeros is None else self.zeros[:, groups])) * self.scales[:, groups]


class GatedMlp(NamedTuple):
    """A dense layer's, or one expert's."""

    gate: Weights
    up: Weights
    down: Weights


def row_parts(values: Tensor) -> list[slice]:
    """Each is a multiple of 64 rows, so that no two threads pack one strip."""
    rows = 64 * max(1, PART_WEIGHTS[values.device.type] // values.shape[1] // 64)
    return [slice(first, first + rows) for first in range(0, len(values), rows)]
