"""The one decoder, written against a back end's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from model_runner.architecture import Architecture, Attention
from model_runner.backend import Backend, Matrix, Rows, Weights
from model_runner.checkpoint import Checkpoint


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention: Attention
    attention_gain: Tensor
    qkv: Matrix
    output: Matrix
    mlp_gain: Tensor
    gate_up: Matrix
    down: Matrix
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
            activated = ops.gated_linear(ops.norm(residual, layer.mlp_gain), layer.gate_up)
            residual = ops.add_linear(residual, activated, layer.down, layer.down_gain)
        ops.logits(ops.norm(residual, self.final_gain), self.head)


def load_decoder(
    model: Architecture, checkpoint: Checkpoint, ops: Backend[Rows, Matrix], progress: Callable[[str], None]
) -> Decoder[Rows, Matrix]:
    hidden, queries, keys = model.hidden, model.heads * model.head_size, model.kv_heads * model.head_size

    def gain(name: str) -> Tensor:
        return checkpoint.read(f"{name}.weight", hidden).float()

    def linear(name: str, outputs: int, inputs: int = hidden) -> Weights:
        bias = checkpoint.read(f"{name}.bias", outputs) if f"{name}.bias" in checkpoint else None
        return Weights(checkpoint.read(f"{name}.weight", outputs, inputs), bias)

    def layer(index: int, attention: Attention) -> Layer[Matrix]:
        if index % -(-len(model.layers) // 4) == 0:
            progress(f"Loading weights: layer {index + 1} of {len(model.layers)}")
        at = f"model.layers.{index}"
        sizes = {"q": queries, "k": keys, "v": keys}
        gate, up = (linear(f"{at}.mlp.{part}_proj", model.intermediate) for part in ("gate", "up"))
        return Layer(
            attention,
            attention_gain=gain(f"{at}.input_layernorm"),
            qkv=ops.pack(Weights.stack([linear(f"{at}.self_attn.{part}_proj", size) for part, size in sizes.items()])),
            output=ops.pack(linear(f"{at}.self_attn.o_proj", hidden, queries)),
            mlp_gain=gain(f"{at}.post_attention_layernorm"),
            gate_up=ops.pack_gated(gate, up),
            down=ops.pack(linear(f"{at}.mlp.down_proj", hidden, model.intermediate)),
        )

    embeddings = ops.pack(linear("model.embed_tokens", model.vocabulary))
    head = embeddings if model.tied_embeddings else ops.pack(linear("lm_head", model.vocabulary))
    layers = [layer(index, attention) for index, attention in enumerate(model.layers)]
    return Decoder(ops, embeddings, layers, gain("model.norm"), head)
