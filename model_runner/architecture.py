"""A model's shapes and arithmetic."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Rotary:
    """Turns the pairs (i, i + len(frequencies)) of a head. Values past twice that length stay as they are."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def table(self, context: int) -> Tensor:
        """float32 [context, 2, pairs]: the cosines, then the sines."""
        table = torch.empty(context, 2, len(self.frequencies))
        for positions in torch.split(torch.arange(context), 4096):  # all at once would borrow six times the table
            # Angles are float32, as in training. Their cosines are float64, so that they round one way anywhere.
            angles = (positions.float()[:, None] * torch.tensor(self.frequencies)).double()
            table[positions] = (torch.stack([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()
        return table


@dataclass(frozen=True)
class Attention:
    """One layer's attention, and where its keys and values live."""

    rotary: Rotary | None
    window: int | None  # how many of the latest positions a token reads, its own among them; None for all
    group: int  # which of a slot's page tables
    depth: int  # which of a page's layers


@dataclass(frozen=True)
class Mixture:
    """Gated MLPs, of which a router chooses a few for each token."""

    experts: int
    chosen: int
    intermediate: int  # of one expert
    renormalize: bool  # whether the chosen experts' weights are scaled to sum to one
    layers: tuple[int, ...]  # the others have one dense MLP


@dataclass(frozen=True)
class Layout:
    """Which tensors a checkpoint has, where they differ from Llama's."""

    biases: tuple[str, ...] = ()  # of the projections q, k, v, o, gate, up and down
    fused: bool = False  # qkv_proj and gate_up_proj stand for their parts
    head_norms: bool = False  # on each query and key head
    sandwich_norms: bool = False  # after attention and after the MLP, as well as before them
    gain_offset: float = 0.0  # added to each norm's stored weight
    renames: tuple[tuple[str, str], ...] = ()  # patterns in stored names, and what replaces them
    unused: tuple[str, ...] = ()  # patterns in the names of tensors that text does not need


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    layers: tuple[Attention, ...]
    norm_epsilon: float
    attention_scale: float
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    tied_embeddings: bool = False
    mixture: Mixture | None = None
    layout: Layout = Layout()

    @property
    def parameters(self) -> int:
        layer = 2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.intermediate
        rows = len(self.layers) * layer + self.vocabulary * (1 if self.tied_embeddings else 2)
        if mixture := self.mixture:
            rows += len(mixture.layers) * (mixture.experts * (3 * mixture.intermediate + 1) - 3 * self.intermediate)
        return self.hidden * rows

    @property
    def active_parameters(self) -> int:
        """Those that one token uses: not the embeddings, unless they are also the head, nor the experts passed by."""
        unused = 0 if self.tied_embeddings else self.vocabulary
        if mixture := self.mixture:
            unused += len(mixture.layers) * (mixture.experts - mixture.chosen) * 3 * mixture.intermediate
        return self.parameters - unused * self.hidden

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The window of each group of layers."""
        by_group = {layer.group: layer.window for layer in self.layers}
        return tuple(by_group[group] for group in sorted(by_group))

    @property
    def page_depth(self) -> int:
        """How many layers' keys and values a page holds."""
        return 1 + max(layer.depth for layer in self.layers)


def group_layers(layers: list[tuple[Rotary | None, int | None]]) -> tuple[Attention, ...]:
    """Deal (rotary, window) layers into groups of one window and one size, so that any page suits any group."""
    windows = [window for _, window in layers]
    size = min(windows.count(window) for window in windows)
    groups: dict[tuple[int | None, int], int] = {}
    grouped = []
    for index, (rotary, window) in enumerate(layers):
        nth, depth = divmod(windows[:index].count(window), size)
        grouped.append(Attention(rotary, window, groups.setdefault((window, nth), len(groups)), depth))
    return tuple(grouped)
