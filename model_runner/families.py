"""The tuned families: how each differs from Llama. transformers reads the config, but no modelling code is imported."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model_runner.architecture import Activation, Architecture, Layout, Mixture, Rotary, group_layers
from model_runner.config import read_config
from model_runner.settings import NotTuned, StartupError

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# "dynamic" scaling starts only past the model's context, where no sequence goes.
ROTARY_SCALINGS = ("dynamic", "linear", "llama3", "longrope", "yarn")


class Family:
    activation_option = "hidden_act"
    partial_rotary = False
    lacked_options: tuple[str, ...] = ()  # a config that sets one of these takes the slow path

    def __init__(self, config: Any) -> None:
        self.config = config

    def layout(self) -> Layout:
        return Layout()

    def arithmetic(self) -> dict[str, Any]:
        """The fields of `Architecture` that differ from Llama's."""
        return {}

    def window(self, layer: int) -> int | None:
        return None

    def rotary(self, layer: int) -> Rotary | None:
        return self.read_rotary(None)

    @property
    def head_size(self) -> int:
        return int(getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads)

    def read_rotary(self, layer_type: str | None) -> Rotary:
        options = self.config.rope_parameters[layer_type] if layer_type else self.config.rope_parameters
        kind, share = options["rope_type"], options.get("partial_rotary_factor", 1)
        if share != 1 and not self.partial_rotary:  # transformers would ignore it, so the slow path is no answer
            raise StartupError(f"partial_rotary_factor is not supported in models of type {self.config.model_type!r}")
        if kind == "default":
            size = int(self.head_size * share)
            return Rotary(tuple((1 / options["rope_theta"] ** (torch.arange(0, size, 2).float() / size)).tolist()))
        if kind not in ROTARY_SCALINGS:
            raise NotTuned(f"rotary scaling of type {kind!r} has no tuned kernels")
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](self.config, layer_type=layer_type)
        return Rotary(tuple(frequencies.tolist()), magnitude)


def _window_by_layer_type(family: Family, layer: int) -> int | None:
    kind = family.config.layer_types[layer]
    if kind not in ("full_attention", "sliding_attention"):
        raise NotTuned(f"layers of type {kind!r} have no tuned kernels")
    if kind == "sliding_attention" and not family.config.sliding_window:
        raise StartupError("config.json has sliding_attention layers, but no sliding window in use")
    return int(family.config.sliding_window) if kind == "sliding_attention" else None


def _window_in_all_layers(family: Family, layer: int) -> int | None:
    return family.config.sliding_window or None


def _biases(config: Any) -> tuple[str, ...]:
    attention = ("q", "k", "v", "o") if config.attention_bias else ()
    return attention + (("gate", "up", "down") if getattr(config, "mlp_bias", False) else ())


class Llama(Family):
    def layout(self) -> Layout:
        return Layout(biases=_biases(self.config))


class Mistral(Family):
    window = _window_in_all_layers


class Ministral(Family):
    window = _window_by_layer_type


class Qwen2(Family):
    window = _window_by_layer_type

    def layout(self) -> Layout:
        return Layout(biases=("q", "k", "v"))


class Qwen3(Family):
    window = _window_by_layer_type

    def layout(self) -> Layout:
        return Layout(biases=_biases(self.config), head_norms=True)


class Phi3(Family):
    partial_rotary = True
    window = _window_in_all_layers

    def layout(self) -> Layout:
        return Layout(fused=True)


class SmolLM3(Llama):
    window = _window_by_layer_type

    def rotary(self, layer: int) -> Rotary | None:
        return super().rotary(layer) if self.config.no_rope_layers[layer] else None  # despite the name, 1 rotates


class Gemma3(Family):
    activation_option = "hidden_activation"
    lacked_options = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    window = _window_by_layer_type

    def layout(self) -> Layout:
        return Layout(
            biases=_biases(self.config),
            head_norms=True,
            sandwich_norms=True,
            gain_offset=1.0,
            # Each version of transformers has nested the text model of a multimodal checkpoint in its own way.
            renames=((r"^language_model\.lm_head", "lm_head"), (r"^(model\.)?language_model(\.model)?", "model")),
            unused=(r"^(model\.)?(vision_tower|multi_modal_projector)\.",),
        )

    def arithmetic(self) -> dict[str, Any]:
        config = self.config
        return {"attention_scale": config.query_pre_attn_scalar**-0.5, "embedding_scale": config.hidden_size**0.5}

    def rotary(self, layer: int) -> Rotary | None:
        return self.read_rotary(self.config.layer_types[layer])


class Qwen3Moe(Qwen3):
    window = _window_in_all_layers

    def arithmetic(self) -> dict[str, Any]:
        config, step = self.config, self.config.decoder_sparse_step
        layers = tuple(i for i in range(step - 1, config.num_hidden_layers, step) if i not in config.mlp_only_layers)
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return {"mixture": Mixture(*sizes, config.norm_topk_prob, layers)} if layers and config.num_experts else {}


class Mixtral(Mistral):
    def layout(self) -> Layout:
        names = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
        return Layout(renames=tuple(names.items()))

    def arithmetic(self) -> dict[str, Any]:
        config = self.config
        sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        return {"mixture": Mixture(*sizes, renormalize=True, layers=tuple(range(config.num_hidden_layers)))}


FAMILIES: dict[str, type[Family]] = {  # by the config's model_type
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "llama": Llama,
    "ministral": Ministral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "smollm3": SmolLM3,
}


def read_architecture(folder: str, max_model_len: int | None = None) -> Architecture:
    whole, context = read_config(folder, max_model_len)
    if whole.model_type not in FAMILIES:
        raise NotTuned(f"models of type {whole.model_type!r} have no tuned kernels")
    config = whole.get_text_config()
    family = FAMILIES[whole.model_type](config)
    lacked = [option for option in family.lacked_options if getattr(config, option)]
    lacked += ["per_layer_config"] * config.is_heterogeneous + ["is_causal"] * (not getattr(config, "is_causal", True))
    if lacked:
        raise NotTuned(f"the config's {lacked[0]} has no tuned kernels")
    if (activation := getattr(config, family.activation_option)) not in ACTIVATIONS:
        raise NotTuned(f"the activation {activation!r} has no tuned kernels")

    def window(layer: int) -> int | None:
        size = family.window(layer)
        return size if size and size < context else None  # Phi-4-mini's is longer than its context

    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=family.head_size,
        context=context,
        layers=group_layers([(family.rotary(layer), window(layer)) for layer in range(config.num_hidden_layers)]),
        norm_epsilon=config.rms_norm_eps,
        activation=ACTIVATIONS[activation],
        tied_embeddings=bool(whole.tie_word_embeddings),
        layout=family.layout(),
        **{"attention_scale": family.head_size**-0.5} | family.arithmetic(),
    )
