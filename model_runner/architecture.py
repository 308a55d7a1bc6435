"""A model's shapes and arithmetic, read from its transformers config."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model_runner.settings import StartupError

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Rotary:
    """Turns the pairs (i, i + len(frequencies)) of a head. Values past twice that length stay as they are."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def table(self, context: int) -> Tensor:
        """float32 [context, 2, pairs]: the cosines, then the sines."""
        # Angles are float32, as in training. Their cosines are taken in float64 so that they round one way anywhere.
        angles = (torch.arange(context).float()[:, None] * torch.tensor(self.frequencies)).double()
        return (torch.stack([angles.cos(), angles.sin()], dim=1) * self.magnitude).float()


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

    @property
    def parameters(self) -> int:
        layer = 2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.intermediate
        rows = len(self.layers) * layer + self.vocabulary * (1 if self.tied_embeddings else 2)
        if mixture := self.mixture:
            rows += len(mixture.layers) * (mixture.experts * (3 * mixture.intermediate + 1) - 3 * self.intermediate)
        return self.hidden * rows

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
        batch, depth = divmod(windows[:index].count(window), size)
        grouped.append(Attention(rotary, window, groups.setdefault((window, batch), len(groups)), depth))
    return tuple(grouped)


def read_architecture(folder: str) -> Architecture:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a config that it cannot read
        raise StartupError(f"cannot read the model's config.json: {str(error).splitlines()[0]}") from error
    if config.model_type != "llama":
        raise StartupError(f"models of type {config.model_type!r} are not supported; only 'llama' is")
    if getattr(config, "quantization_config", None):
        raise StartupError("quantised checkpoints are not supported; use the model's 16-bit checkpoint")
    if config.hidden_act not in ACTIVATIONS:
        raise StartupError(f"the activation {config.hidden_act!r} is not supported")
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        context=config.max_position_embeddings,
        layers=group_layers([(read_rotary(config), None)] * config.num_hidden_layers),
        norm_epsilon=config.rms_norm_eps,
        attention_scale=config.head_dim**-0.5,
        activation=ACTIVATIONS[config.hidden_act],
        tied_embeddings=config.tie_word_embeddings,
    )


def read_rotary(config: Any) -> Rotary:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        frequencies, magnitude = 1 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    elif kind in ("linear", "llama3", "yarn"):
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise StartupError(f"rotary scaling of type {kind!r} is not supported")
    return Rotary(tuple(frequencies.tolist()), magnitude)
