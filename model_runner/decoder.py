"""The one decoder, written against a back end's operations."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from model_runner.architecture import Attention
from model_runner.backend import Backend


@dataclass(frozen=True)
class Mlp[Matrix]:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer[Matrix]:
    attention: Attention
    attention_gain: Tensor
    qkv: Matrix
    output: Matrix
    mlp_gain: Tensor
    mlp: Mlp[Matrix] | Any  # or packed experts
    head_gains: tuple[Tensor, Tensor] | None = None
    output_gain: Tensor | None = None
    down_gain: Tensor | None = None


@dataclass(frozen=True)
class Decoder[Rows, Matrix]:
    ops: Backend[Rows, Matrix]
    embeddings: Matrix
    layers: list[Layer[Matrix]]
    final_gain: Tensor
    head: Matrix

    def forward(self) -> None:
        ops = self.ops
        residual = ops.embed(self.embeddings)
        for layer in self.layers:
            qkv = ops.linear(ops.norm(residual, layer.attention_gain), layer.qkv)
            attended = ops.attend(ops.rotate_and_store(qkv, layer.attention, layer.head_gains), layer.attention)
            if layer is self.layers[-1]:
                residual, attended = ops.keep_outputs(residual, attended)
            residual = ops.add_linear(residual, attended, layer.output, layer.output_gain)
            x = ops.norm(residual, layer.mlp_gain)
            if isinstance(mlp := layer.mlp, Mlp):
                residual = ops.add_linear(residual, ops.gated_linear(x, mlp.gate_up), mlp.down, layer.down_gain)
            else:
                residual = ops.add_experts(residual, x, mlp)
        ops.logits(ops.norm(residual, self.final_gain), self.head)
