"""Finds a model's layers in its checkpoint, by the names that transformers gives them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from model_runner.architecture import Architecture, Mixture
from model_runner.checkpoint import Checkpoint
from model_runner.decoder import Layer
from model_runner.weights import GatedMlp, Weights


class Routed(NamedTuple):
    router: Weights
    read_experts: Callable[[], Iterator[GatedMlp]]  # one at a time, since together they can be gigabytes


class Reader:
    def __init__(self, model: Architecture, checkpoint: Checkpoint) -> None:
        self._model, self._layout, self._checkpoint = model, model.layout, checkpoint

    def tables(self, rows: int) -> tuple[Weights, Weights]:
        """The embeddings and the head, cut or padded to `rows`. One object twice, if they are tied."""

        def read(name: str) -> Weights:
            table, extra = self._linear(name, model.vocabulary, model.hidden), rows - model.vocabulary
            return Weights.stack([table], lambda parts: pad(parts[0], (0, 0, 0, extra))) if extra else table

        model, names = self._model, ["model.embed_tokens", "lm_head"]
        if model.tied_embeddings:
            # Either table may be stored, or both. If they differ, as after some fine-tuning, each has its own use.
            names = [name for name in names if f"{name}.weight" in self._checkpoint] or names[:1]
        table, *others = map(read, names)
        same = not others or (model.tied_embeddings and torch.equal(table.widened(), others[0].widened()))
        return table, table if same else others[0]

    def layer(self, index: int) -> Layer[Weights]:
        """Its `mlp` is a GatedMlp, or Routed."""
        model, at, sandwich = self._model, f"model.layers.{index}", self._layout.sandwich_norms
        after_attention = self.gain(f"{at}.post_attention_layernorm")
        head_gains = (self.gain(f"{at}.self_attn.{part}_norm", model.head_size) for part in "qk")
        return Layer(
            model.layers[index],
            attention_gain=self.gain(f"{at}.input_layernorm"),
            qkv=self._qkv(f"{at}.self_attn"),
            head_gains=(next(head_gains), next(head_gains)) if self._layout.head_norms else None,
            output=self._projection(f"{at}.self_attn", "o", model.hidden, model.heads * model.head_size),
            output_gain=after_attention if sandwich else None,
            mlp_gain=self.gain(f"{at}.pre_feedforward_layernorm") if sandwich else after_attention,
            mlp=self._mlp(f"{at}.mlp", index),
            down_gain=self.gain(f"{at}.post_feedforward_layernorm") if sandwich else None,
        )

    def gain(self, name: str, size: int | None = None) -> Tensor:
        return self._checkpoint.read(f"{name}.weight", size or self._model.hidden).float() + self._layout.gain_offset

    def _qkv(self, at: str) -> Weights:
        model = self._model
        queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
        parts = {"qkv": queries + 2 * keys} if self._layout.fused else {"q": queries, "k": keys, "v": keys}
        return Weights.stack([self._projection(at, part, size, model.hidden) for part, size in parts.items()])

    def _mlp(self, at: str, index: int) -> GatedMlp | Routed:
        mixture = self._model.mixture
        if mixture and index in mixture.layers:
            router = self._linear(f"{at}.gate", mixture.experts, self._model.hidden)
            return Routed(router, lambda: map(self._of_one_format, self._experts(f"{at}.experts", mixture)))
        return self._gated(at, self._model.intermediate)

    def _experts(self, at: str, mixture: Mixture) -> Iterator[GatedMlp]:
        count, size, hidden = mixture.experts, mixture.intermediate, self._model.hidden
        if f"{at}.gate_up_proj" not in self._checkpoint:
            return (self._gated(f"{at}.{index}", size) for index in range(count))
        # As transformers 5 holds them in memory, and as some trainers save them.
        gates, ups = self._checkpoint.read(f"{at}.gate_up_proj", count, 2 * size, hidden).chunk(2, dim=1)
        downs = self._checkpoint.read(f"{at}.down_proj", count, hidden, size)
        return (GatedMlp(*map(Weights, parts)) for parts in zip(gates, ups, downs, strict=True))

    def _of_one_format(self, expert: GatedMlp) -> GatedMlp:
        """A CPU packs bfloat16 in fewer bits, and all of a layer's experts in the format of the first."""

        def widened(part: Weights) -> Weights:
            return replace(part, values=part.values.float()) if part.values.dtype == torch.bfloat16 else part

        return expert if self._checkpoint.all_bfloat16 else GatedMlp(*map(widened, expert))

    def _gated(self, at: str, size: int) -> GatedMlp:
        hidden = self._model.hidden
        if self._layout.fused:
            both = self._projection(at, "gate_up", 2 * size, hidden)
            gate, up = both.rows(0, size), both.rows(size, 2 * size)
        else:
            gate, up = self._projection(at, "gate", size, hidden), self._projection(at, "up", size, hidden)
        return GatedMlp(gate, up, self._projection(at, "down", hidden, size))

    def _projection(self, at: str, part: str, outputs: int, inputs: int) -> Weights:
        return self._linear(f"{at}.{part}_proj", outputs, inputs, part in self._layout.biases)

    def _linear(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Weights:
        bias = self._checkpoint.read(f"{name}.bias", outputs) if biased else None
        return replace(self._checkpoint.matrix(name, outputs, inputs), bias=bias)
