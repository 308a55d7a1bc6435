"""Estimates how large each matrix's inputs are, with no text, so that rounding can favour the large ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model_runner.architecture import Architecture
from model_runner.decoder import Layer
from model_runner.parallel import in_parallel
from model_runner.reference.backend import ACTIVATIONS
from model_runner.weights import GatedMlp, Weights

TOKENS = 16


class Importance(NamedTuple):
    """The mean square of each input of a layer's matrices."""

    qkv: Tensor | None = None
    output: Tensor | None = None
    gate_up: Tensor | None = None
    down: Tensor | None = None


class Probe:
    """Carries a few evenly spaced tokens through the layers as they load. Attention is taken as a running mean."""

    def __init__(self, model: Architecture, embeddings: Weights, threads: int) -> None:
        self._model, self._threads = model, threads
        tokens = [(2 * i + 1) * model.vocabulary // (2 * TOKENS) for i in range(TOKENS)]
        rows = torch.cat([embeddings.rows(token, token + 1).widened() for token in tokens])
        self._residual = rows.float() * model.embedding_scale

    def through(self, layer: Layer[Weights]) -> Importance:
        model, total = self._model, len(layer.qkv.values)
        x = self._norm(self._residual, layer.attention_gain)
        values = self._linear(x, layer.qkv.rows(total - model.kv_heads * model.head_size, total))
        means = values.cumsum(0) / torch.arange(1, TOKENS + 1, device=x.device)[:, None]
        attended = means.view(TOKENS, model.kv_heads, -1).repeat_interleave(model.heads // model.kv_heads, 1).flatten(1)
        self._residual += self._norm(self._linear(attended, layer.output), layer.output_gain)
        y = self._norm(self._residual, layer.mlp_gain)
        if not isinstance(layer.mlp, GatedMlp):  # too few tokens would reach each of a mixture's experts
            return Importance(*map(_mean_square, (x, attended, y)))
        activated = ACTIVATIONS[model.activation](self._linear(y, layer.mlp.gate)) * self._linear(y, layer.mlp.up)
        self._residual += self._norm(self._linear(activated, layer.mlp.down), layer.down_gain)
        return Importance(*map(_mean_square, (x, attended, y, activated)))

    def at_head(self, gain: Tensor) -> Tensor:
        return _mean_square(self._norm(self._residual, gain))

    def _norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return x if gain is None else functional.rms_norm(x, gain.shape, gain, self._model.norm_epsilon)

    def _linear(self, x: Tensor, weights: Weights) -> Tensor:
        parts = zip(torch.split(weights.widened(), 256))  # so that the float32 copy stays in the cache
        product = torch.cat(in_parallel(lambda part: part.float() @ x.T, parts, self._threads)).T
        return product if weights.bias is None else product + weights.bias


def _mean_square(x: Tensor) -> Tensor:
    return x.square().mean(0).nan_to_num(1.0, 1.0)
