"""Reads config.json through transformers, for the tuned families and the slow path alike."""

from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from model_runner.settings import StartupError

CONTEXT_OPTIONS = ("max_position_embeddings", "max_seq_len", "context_length")
UNSTATED_CONTEXT = 8192  # for models with no limit of their own, such as Mamba and BLOOM


def read_config(folder: str, max_model_len: int | None) -> tuple[Any, int]:
    """The config, and the longest sequence that the model allows."""
    try:
        _check_type(PreTrainedConfig.get_config_dict(folder)[0])
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a config that it cannot read
        raise StartupError(f"cannot read the model's config.json: {one_line(error)}") from error
    text = config.get_text_config()
    limits = [limit for option in CONTEXT_OPTIONS if (limit := getattr(text, option, None) or 0) > 0]
    context = limits[0] if limits else max_model_len or UNSTATED_CONTEXT
    rotary = getattr(text, "rope_parameters", None) or {}
    if rotary.get("rope_type") == "yarn" and rotary.get("factor"):
        # Qwen's instructions for long texts add YaRN to the config and leave max_position_embeddings as it was.
        context = max(context, int(rotary["factor"] * rotary["original_max_position_embeddings"]))
    for options in (rotary, *rotary.values()):  # some models have a set for each type of layer
        if isinstance(options, dict) and options.get("rope_type") == "longrope":
            _choose_longrope(options, max_model_len or context)
    return config, context


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _check_type(config: dict[str, Any]) -> None:
    kind, code = config.get("model_type"), config.get("auto_map") or {}
    # Many repositories still carry code for a class that transformers has since taken in.
    own_class = str(code.get("AutoModelForCausalLM", "")).rpartition(".")[2].lower()
    if (code and kind not in CONFIG_MAPPING) or (own_class and own_class not in map(str.lower, dir(transformers))):
        raise StartupError("the model needs remote code (auto_map in its config.json), which is never run")
    if kind and kind not in CONFIG_MAPPING:
        raise StartupError(f"transformers {transformers.__version__} does not know models of type {kind!r}")


def _choose_longrope(options: dict[str, Any], context: int) -> None:
    """Make both regimes the one that suits the context. Switching as a sequence grows would spoil its stored keys."""
    chosen = "long" if context > options["original_max_position_embeddings"] else "short"
    for name in ("factor", "mscale"):
        if f"{chosen}_{name}" in options:
            options[f"short_{name}"] = options[f"long_{name}"] = options[f"{chosen}_{name}"]
