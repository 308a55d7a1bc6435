"""Each format's own library quantises, packs and dequantises a layer.

A packer takes a float32 matrix, and gives its stored tensors by suffix and the library's dequantised weights.
"""

import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn.functional import pad

APART = Path(sys.prefix) / "packers"  # see the Makefile


@contextmanager
def only_modules_of(*packages, absent):
    """Import from packages without running their __init__, which needs a GPU stack. Stand-ins fill in for `absent`."""
    assert APART.exists(), "run `make .venv/packers`"
    added = {name: MagicMock() for name in absent} | {name: ModuleType(name) for name in packages}
    for name in packages:
        added[name].__path__ = [str(APART.joinpath(*name.split(".")))]
    hidden = {name: sys.modules[name] for name in added.keys() & sys.modules.keys()}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]
        sys.modules.update(hidden)


@cache
def autoawq():
    packages = "awq", "awq.utils", "awq.modules", "awq.modules.linear"
    with only_modules_of(*packages, absent=["accelerate", "awq.modules.triton.gemm"]):
        return import_module("awq.modules.linear.gemm")


@cache
def gptqmodel():
    packages = "gptqmodel", "gptqmodel.models", "gptqmodel.looper"
    services = "cpp", "device", "hf", "hub", "importer", "logger", "safe", "threads", "threadx", "vram"
    absent = ["accelerate", "pcre", *(f"gptqmodel.utils.{name}" for name in services)]
    with only_modules_of(*packages, absent=absent):
        return import_module("gptqmodel.nn_modules.qlinear.torch"), import_module("gptqmodel.utils.model")


def extremes(weight, height, width):
    """The least and the greatest in each block."""
    padded = pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def unsigned_grid(weight, bits, group):
    low, high = extremes(weight, 1, group)
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / (2**bits - 3)).half().float()
    return scales, (-low.clamp(max=0) / scales).round() + 1


def as_module(weight):
    module = torch.nn.Linear(*weight.T.shape, bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


def awq(group):
    def pack(weight):
        scales, zeros = unsigned_grid(weight, 4, group)
        layer = autoawq().WQLinear_GEMM.from_linear(as_module(weight), 4, group, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), autoawq().dequantize_gemm(layer.qweight, layer.qzeros, scales.T, 4, group).T

    return pack


def gptq(bits, group, v2=False, act_order=False):
    def pack(weight):
        (linear, conversions), (outputs, inputs) = gptqmodel(), weight.shape
        size = inputs if group == -1 else group
        order = torch.randperm(inputs) if act_order else torch.arange(inputs)
        scales, zeros = unsigned_grid(weight[:, order], bits, size)
        zeros[::5, 0] = 0  # the case that v1 cannot store plainly
        layer = linear.TorchLinear(bits, group, False, act_order, inputs, outputs)
        layer.pack_original(as_module(weight), scales, zeros, (order.argsort() // size).int())
        linear.PackableQuantLinear.post_init(layer)  # its subclass's would compile kernels
        layer.scales = layer.scales.float()
        right = linear.PackableQuantLinear.dequantize_weight(layer).T
        if not v2:
            conversions.convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")}
        return tensors | {"scales": layer.scales.half()}, right

    return pack


def compressed(layout, **options):
    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = QuantizationScheme(targets=["Linear"], weights=options)
        width, strategy = options.get("group_size", weight.shape[1]), options["strategy"]
        block = weight.shape if strategy == "tensor" else options.get("block_structure", (1, width))
        scales, zeros = calculate_qparams(*extremes(weight, *block), scheme.weights)
        if strategy == "tensor":
            scales, zeros = scales.view(1), zeros.view(1)
        compressor, scales = BaseCompressor.get_value_from_registry(layout), scales.bfloat16()
        state = {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": zeros}
        stored = compressor.compress(state, scheme)
        return stored | {"weight_scale": scales}, compressor.decompress(stored, scheme)["weight"]

    return pack


def fp8(block):
    """By transformers. With no block, one scale serves the whole matrix."""

    def pack(weight):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        quantize = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block)))
        values, scales = quantize.convert({"layer.weight": weight}).values()
        return {"weight": values, "weight_scale_inv": scales}, quantize.reverse_op._dequantize_one(values, scales)

    return pack


def fp8_like(strategy, **others):
    """AutoFP8 and FBGEMM store what compressed-tensors does, with float32 scales and some `others`."""

    def pack(weight):
        stored, right = compressed("float-quantized", type="float", strategy=strategy)(weight)
        scales = stored["weight_scale"].float()
        stored["weight_scale"] = scales[0] if strategy == "tensor" else scales
        return stored | {name: torch.tensor(value) for name, value in others.items()}, right

    return pack
