"""The one decoder, written against a back end's operations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from model_runner.architecture import Architecture, Attention, Mixture
from model_runner.backend import Backend, Expert, Matrix, Rows, Weights
from model_runner.checkpoint import Checkpoint


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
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
class Decoder(Generic[Rows, Matrix]):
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


def load_decoder(
    model: Architecture, checkpoint: Checkpoint, ops: Backend[Rows, Matrix], progress: Callable[[str], None]
) -> Decoder[Rows, Matrix]:
    hidden, queries, keys = model.hidden, model.heads * model.head_size, model.kv_heads * model.head_size
    layout, mixture = model.layout, model.mixture

    def gain(name: str, size: int = hidden) -> Tensor:
        return checkpoint.read(f"{name}.weight", size).float() + layout.gain_offset

    def linear(name: str, outputs: int, inputs: int = hidden, biased: bool = False) -> Weights:
        bias = checkpoint.read(f"{name}.bias", outputs) if biased else None
        return Weights(checkpoint.read(f"{name}.weight", outputs, inputs), bias)

    def projection(at: str, part: str, outputs: int, inputs: int = hidden) -> Weights:
        return linear(f"{at}.{part}_proj", outputs, inputs, part in layout.biases)

    def qkv(at: str) -> Weights:
        if layout.fused:
            return projection(at, "qkv", queries + 2 * keys)
        return Weights.stack([projection(at, "q", queries), projection(at, "k", keys), projection(at, "v", keys)])

    def gated(at: str, size: int) -> Expert:
        if layout.fused:
            gate, up = map(Weights, projection(at, "gate_up", 2 * size).values.chunk(2))
        else:
            gate, up = projection(at, "gate", size), projection(at, "up", size)
        return Expert(gate, up, projection(at, "down", hidden, size))

    def experts(at: str, mixture: Mixture) -> Iterator[Expert]:
        count, size = mixture.experts, mixture.intermediate
        if f"{at}.gate_up_proj" not in checkpoint:
            return (gated(f"{at}.{index}", size) for index in range(count))
        # As transformers 5 holds them in memory, and as some trainers save them.
        gates, ups = checkpoint.read(f"{at}.gate_up_proj", count, 2 * size, hidden).chunk(2, dim=1)
        downs = checkpoint.read(f"{at}.down_proj", count, hidden, size)
        return (Expert(*map(Weights, parts)) for parts in zip(gates, ups, downs, strict=True))

    def mlp(at: str, index: int) -> Any:
        if mixture and index in mixture.layers:
            return ops.pack_experts(linear(f"{at}.gate", mixture.experts), experts(f"{at}.experts", mixture))
        gate, up, down = gated(at, model.intermediate)
        return Mlp(ops.pack_gated(gate, up), ops.pack(down))

    def layer(index: int, attention: Attention) -> Layer[Matrix]:
        if index % -(-len(model.layers) // 4) == 0:
            progress(f"Loading weights: layer {index + 1} of {len(model.layers)}")
        at, sandwich = f"model.layers.{index}", layout.sandwich_norms
        after_attention = gain(f"{at}.post_attention_layernorm")
        head_gains = (gain(f"{at}.self_attn.{part}_norm", model.head_size) for part in "qk")
        return Layer(
            attention,
            attention_gain=gain(f"{at}.input_layernorm"),
            qkv=ops.pack(qkv(f"{at}.self_attn")),
            head_gains=(next(head_gains), next(head_gains)) if layout.head_norms else None,
            output=ops.pack(projection(f"{at}.self_attn", "o", hidden, queries)),
            output_gain=after_attention if sandwich else None,
            mlp_gain=gain(f"{at}.pre_feedforward_layernorm") if sandwich else after_attention,
            mlp=mlp(f"{at}.mlp", index),
            down_gain=gain(f"{at}.post_feedforward_layernorm") if sandwich else None,
        )

    def tables() -> tuple[Matrix, Matrix]:
        names = ["model.embed_tokens", "lm_head"]
        if model.tied_embeddings:
            # Either table may be stored, or both. If they differ, as after some fine-tuning, each has its own use.
            names = [name for name in names if f"{name}.weight" in checkpoint] or names[:1]
        table, *others = (linear(name, model.vocabulary) for name in names)
        embeddings = ops.pack(table)
        same = not others or torch.equal(table.values, others[0].values)
        return embeddings, embeddings if same else ops.pack(others[0])

    embeddings, head = tables()
    layers = [layer(index, attention) for index, attention in enumerate(model.layers)]
    decoder = Decoder(ops, embeddings, layers, gain("model.norm"), head)
    checkpoint.check_all_read()
    return decoder
