"""Reads config.json's quantization_config, and refuses by name what we lack.

Which layers are quantised, and how, is left to their tensors: the config's lists of names and patterns are spelled
differently by every tool, and follow the module names of whichever transformers made the checkpoint.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from model_runner.settings import StartupError

Options = dict[str, Any]
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Scheme(NamedTuple):
    method: str  # a quant_method, or gptq_v2
    blocks: list[tuple[int, int]]  # the outputs and inputs that may share a scale, besides a whole row or matrix
    int4_in_bytes: bool = False  # whether some int8 tensors hold 4-bit values


def read_scheme(folder: str) -> Scheme | None:
    config = json.loads(Path(folder, "config.json").read_bytes())
    places = (config, config.get("text_config") or {})
    found = [place[key] for place in places for key in ("quantization_config", "compression_config") if place.get(key)]
    if not found:
        return None
    try:
        method = _choose(found[0], "quant_method", *METHODS, default="unnamed")
        return METHODS[method](found[0])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read the quantization_config in config.json: {error!r}") from error


def _fp8(options: Options) -> Scheme:
    _choose(options, "fmt", "e4m3")
    _choose(options, "expert_dtype", "fp8")
    return Scheme("fp8", _blocks(options.get("weight_block_size")))


def _compressed_tensors(options: Options) -> Scheme:
    _refuse(options, "transform_config", "moe_sparsity_config")
    _choose(options.get("sparsity_config") or {}, "format", "dense", within="sparsity_config.")
    blocks, int4_in_bytes = [], False
    for group in (options.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            layout = _choose(group if group.get("format") else options, "format", *COMPRESSED_FORMATS)
            kind = _choose(weights, "type", "int", "float")
            bits = _choose(weights, "num_bits", *([8, 4] if kind == "int" else [8]), within=f"{kind} weights of ")
            _choose(weights, "strategy", "tensor", "channel", "group", "block")
            _refuse(weights, "dynamic", "sub_block_structure")
            blocks += _groups(weights) + _blocks(weights.get("block_structure"))
            int4_in_bytes |= bits == 4 and layout != "pack-quantized"
    return Scheme("compressed-tensors", blocks, int4_in_bytes)


def _awq(options: Options) -> Scheme:
    for name in ("version", "format", "checkpoint_format"):
        _choose(options, name, "gemm")
    if str(options.get("backend")).lower() == "llm-awq":
        _refuse(options, "backend")
    _choose(options, "zero_point", True)
    return Scheme("awq", _packed_groups(options, 4))


def _gptq(options: Options) -> Scheme:
    _refuse(options, "is_marlin_format")
    layouts = [_choose(options, name, "gptq", "gptq_v2") for name in ("format", "checkpoint_format")]
    return Scheme("gptq_v2" if "gptq_v2" in layouts else "gptq", _packed_groups(options, 4, 8))


def _packed_groups(options: Options, *bits: int) -> list[tuple[int, int]]:
    """What AWQ and GPTQ share. GPTQModel's `dynamic` gives some layers options of their own."""
    blocks = []
    for layers in filter(None, (options, *(options.get("dynamic") or {}).values())):
        _choose(layers, "bits", *bits)
        _choose(layers, "pack_dtype", "int32")
        _refuse(layers, "adapter", "rotation")
        blocks += _groups(layers)
    return blocks


def _groups(options: Options) -> list[tuple[int, int]]:
    return [(1, size)] if (size := int(options.get("group_size") or -1)) > 0 else []


def _blocks(size: list[int] | None) -> list[tuple[int, int]]:
    if size and (len(size) != 2 or min(size) < 1):
        raise ValueError(f"a block of {size}")
    return [(int(size[0]), int(size[1]))] if size else []


def _choose(options: Options, name: str, *known: Any, default: Any = None, within: str = "") -> Any:
    """The option's value, which is the first known one if there is no other default."""
    value = options.get(name)
    value = (default or known[0]) if value is None else value.lower() if isinstance(value, str) else value
    if value not in known:
        raise StartupError(
            f"quantised checkpoints with {within}{name} {value!r} are not supported, only {', '.join(map(str, known))}"
        )
    return value


def _refuse(options: Options, *names: str) -> None:
    for name in filter(options.get, names):
        value = f" {options[name]!r}" if isinstance(options[name], str) else ""
        raise StartupError(f"quantised checkpoints with {name}{value} are not supported")


METHODS: dict[str, Callable[[Options], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
}
