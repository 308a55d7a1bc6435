"""Turns a checkpoint into decoders: one as asked for and perhaps a low-bit copy, from one pass over the files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from model_runner.architecture import Architecture
from model_runner.backend import Backend
from model_runner.decoder import Decoder, Layer, Mlp
from model_runner.importance import Importance, Probe
from model_runner.reading import Reader, Routed
from model_runner.rounding import BITS, quantize
from model_runner.weights import GatedMlp, Weights


def load_decoders(
    model: Architecture,
    reader: Reader,
    ops: Backend[Any, Any],
    schemes: Sequence[str | None],
    threads: int,
    progress: Callable[[str], None],
) -> list[Decoder[Any, Any]]:
    """A decoder for each scheme of quantisation, None leaving the weights as they are. All share the first's table."""
    copies = [_Copy(ops, scheme, threads) for scheme in schemes]
    table, head = reader.tables(model.vocabulary)
    fitted = any(BITS[scheme] == 4 for scheme in schemes if scheme)
    probe = Probe(model, table, 1 if table.values.is_cuda else threads) if fitted else None
    embeddings = None if head is table else ops.pack(copies[0].rounded(table, None))
    del table
    stacks: list[list[Layer[Any]]] = [[] for _ in copies]
    for index in range(len(model.layers)):
        if index % -(-len(model.layers) // 4) == 0:
            progress(f"Loading weights: layer {index + 1} of {len(model.layers)}")
        layer = reader.layer(index)
        importance = probe.through(layer) if probe else Importance()
        for stack, copy in zip(stacks, copies, strict=True):
            stack.append(copy.layer(layer, importance))
    gain = reader.gain("model.norm")
    heads = [ops.pack(copy.rounded(head, probe.at_head(gain) if probe else None)) for copy in copies]
    embeddings = heads[0] if embeddings is None else embeddings
    return [Decoder(ops, embeddings, stack, gain, packed) for stack, packed in zip(stacks, heads, strict=True)]


class _Copy:
    """Rounds and packs the weights in one scheme."""

    def __init__(self, ops: Backend[Any, Any], scheme: str | None, threads: int) -> None:
        self._ops, self._scheme, self._threads = ops, scheme, threads

    def rounded(self, weights: Weights, importance: Tensor | None) -> Weights:
        """What the checkpoint has already quantised stays as it is."""
        if self._scheme is None or weights.scales is not None:
            return weights
        return quantize(weights, self._scheme, importance, self._threads)

    def layer(self, layer: Layer[Weights], importance: Importance) -> Layer[Any]:
        ops = self._ops

        def rounded_mlp(mlp: GatedMlp) -> GatedMlp:
            sizes = importance.gate_up, importance.gate_up, importance.down
            return GatedMlp(*map(self.rounded, mlp, sizes, strict=True))

        mlp: Any
        if isinstance(layer.mlp, GatedMlp):
            gate, up, down = rounded_mlp(layer.mlp)
            mlp = Mlp(ops.pack_gated(gate, up), ops.pack(down))
        else:  # a router is small, and an error in it changes which experts run
            assert isinstance(layer.mlp, Routed)
            mlp = ops.pack_experts(layer.mlp.router, map(rounded_mlp, layer.mlp.read_experts()))
        qkv, output = self.rounded(layer.qkv, importance.qkv), self.rounded(layer.output, importance.output)
        return replace(layer, qkv=ops.pack(qkv), output=ops.pack(output), mlp=mlp)
