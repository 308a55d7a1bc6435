"""Compiles what models would launch on a card that is not here: python -m tests.gpu.ahead_of_time CARD [MODEL ...]

"tiles" stands for a product with every tile of the tables, in every format. With models named, products that share a
tile and a format are compiled once. With none it takes every variant of every model, and the tiles, which is slow.
A process of its own, since Triton chooses between compiling and interpreting when it is imported.
"""

import json
import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from model_runner.architecture import Architecture, Mixture, Rotary, group_layers
from model_runner.decoder import Decoder, Layer, Mlp
from model_runner.gpu import backend, tiles
from model_runner.gpu.card import Card
from model_runner.gpu.launch import compile_all
from model_runner.gpu.matmul import Matrix, multiply
from model_runner.gpu.panel_matmul import Routes, multiply_panels
from model_runner.gpu.panels import pack_panels
from model_runner.gpu.step import Rows
from model_runner.rounding import BITS, GROUPS
from model_runner.settings import RunnerSettings
from model_runner.slots import SlotTables
from model_runner.weights import GatedMlp, Weights
from scheduler.plan import Capacity

CARDS = {
    "sm_80": Card("A100", 80, 108, 166912),
    "sm_86": Card("A10", 86, 72, 101376),
    "sm_89": Card("L4", 89, 58, 101376),
    "sm_90": Card("H100", 90, 132, 232448),
}


def architecture(hidden, intermediate, heads, kv_heads, head, window=None):
    layers = group_layers([(Rotary((1.0,) * (head // 2)), window)])
    return Architecture(32000, hidden, intermediate, heads, kv_heads, head, 1024, layers, 1e-5, 0.1)


LLAMA, WIDE_HEADS = architecture(4096, 14336, 32, 8, 128), architecture(1152, 6912, 4, 1, 256, 512)
MIXTURE = replace(LLAMA, mixture=Mixture(16, 4, 768, True, (0,)))
# With the rows of the largest step, and flags.
MODELS = {
    "llama-8b": (LLAMA, 4096, {}),
    "small heads": (architecture(960, 2560, 15, 5, 64), 16, {}),
    "wide heads": (WIDE_HEADS, 16, {}),
    "int8": (LLAMA, 4096, {"quantization": "int8", "kv_cache_dtype": "int8"}),
    "int4": (LLAMA, 16, {"quantization": "int4", "kv_cache_dtype": "int4"}),
    "fp8": (LLAMA, 16, {"quantization": "fp8"}),
    "wide heads, int8": (WIDE_HEADS, 16, {"kv_cache_dtype": "int8"}),
    "wide heads, int4": (WIDE_HEADS, 16, {"kv_cache_dtype": "int4"}),
    "experts": (MIXTURE, 16, {}),
    "experts, int4": (MIXTURE, 4096, {"quantization": "int4"}),
}
blank = partial(torch.empty, device="meta")


def weights(outputs, inputs, scheme):
    """With no values, which would only take time to pack."""
    if not scheme:
        return Weights(blank(outputs, inputs, dtype=torch.bfloat16))
    group = GROUPS[BITS[scheme]]
    codes, scales = blank(outputs, inputs, dtype=torch.uint8), blank(outputs, inputs // group)
    if scheme == "fp8":
        return Weights(codes.view(torch.float8_e4m3fn), None, scales, None, 8, group)
    return Weights(codes, None, scales, scales, BITS[scheme], group)


def products_with_every_tile(card):
    size, experts = 4096, MIXTURE.mixture.experts
    x, counts = blank(size, size, dtype=torch.bfloat16), blank(experts, dtype=torch.int32)
    routes = Routes(blank(size, experts, dtype=torch.int32), None)
    # What a product stores decides how many stages fit: a gated half, 16 bits, or float32.
    for out, activation in ((x.new_empty(size, size // 2), "silu"), (x, None), (x.float(), None)):
        for tile in tiles.dense_tiles(card, out.nbytes / x.numel()):
            yield multiply(card, Rows(x, counts), Matrix(x, None), out, activation, tile)
    for scheme in (None, "int8", "int4", *["fp8"] * card.fp8):  # only experts are 16-bit panels
        matrix = pack_panels(weights(size if scheme else size * experts, size, scheme), torch.bfloat16)
        for tile in tiles.panel_tiles(card, matrix.bits):
            yield multiply_panels(card, x, counts, matrix, x, None, None if scheme else routes, tile)


def launches(card, name):
    if name == "tiles":
        return products_with_every_tile(card)
    model, rows, flags = MODELS[name]
    hidden, queries, scheme = model.hidden, model.heads * model.head_size, flags.get("quantization")
    backend.find_card = lambda _: card
    ops = backend.TritonBackend(model, RunnerSettings("", "cpu", **flags), print)

    def matrix(outputs, inputs=hidden):
        return ops.pack(weights(outputs, inputs, scheme))

    if mixture := model.mixture:
        up, down = weights(mixture.intermediate, hidden, scheme), weights(hidden, mixture.intermediate, scheme)
        mlp = ops.pack_experts(weights(mixture.experts, hidden, None), [GatedMlp(up, up, down)])
    else:
        mlp = Mlp(matrix(2 * model.intermediate), matrix(hidden, model.intermediate))
    gain, table, [attention] = torch.empty(hidden), matrix(model.vocabulary), model.layers
    parts = {"qkv": matrix(queries + 2 * model.kv_heads * model.head_size), "output": matrix(hidden, queries)}
    parts |= {"head_gains": (gain, gain), "output_gain": gain} if attention.window else {}
    layer = Layer(attention, attention_gain=gain, mlp_gain=gain, mlp=mlp, **parts)
    decoder = Decoder(ops, table, [replace(layer), layer], gain, table)
    capacity = Capacity(pages=1, slots=16, context=1024, step_tokens=rows, step_outputs=min(rows, 1024))
    ops.allocate(capacity, SlotTables(capacity, ops.device))
    recorded = [launch for _, step in ops.record(decoder.forward) for launch in step]
    return [ops._sampler.idle_launch(), *recorded] if name == "llama-8b" else recorded


def pretend(card):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)


def tile_of(launch):
    return [launch._constants[name] for name in ("ROWS", "COLUMNS", "DEPTH") if "DEPTH" in launch._constants]


def essence(launch):
    """What sets a variant's inner loop and its shared memory."""
    constants = launch._constants
    if not (tile := tile_of(launch)):
        return launch.variant
    options = [constants.get(name) for name in ("num_stages", "PERSISTENT", "ENGINE_WRITES", "BITS", "EXPERTS")]
    return *tile, *options, getattr(launch._arguments[1], "dtype", None)


def main():
    card = CARDS[sys.argv[1]]
    names = sys.argv[2:] or [name for name in ("tiles", *MODELS) if card.fp8 or name != "fp8"]
    pretend(card)
    kind = essence if sys.argv[2:] else lambda launch: launch.variant
    variants = {kind(launch): launch for name in names for launch in launches(card, name)}
    compile_all(variants.values(), 2)
    for launch in variants.values():
        kernel = launch.compile()
        steps = sorted(set(re.findall(r"\b(wgmma\.mma_async|mma\.sync)\b", kernel.asm["ptx"])))
        spare = card.shared_bytes - kernel.metadata.shared
        print(json.dumps({"name": kernel.name, "tile": tile_of(launch), "spare": spare, "steps": steps}))


if __name__ == "__main__":
    main()
