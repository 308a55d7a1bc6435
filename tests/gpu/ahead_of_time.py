"""Compiles what a model would launch on a card that is not here: python -m tests.gpu.ahead_of_time CARD MODEL

A process of its own, since Triton chooses between compiling and interpreting when it is imported.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from model_runner.architecture import Architecture, Rotary, group_layers
from model_runner.backend import Weights
from model_runner.decoder import Decoder, Layer, Mlp
from model_runner.gpu import backend
from model_runner.gpu.card import Card
from model_runner.gpu.launch import compile_all
from model_runner.settings import RunnerSettings
from model_runner.slots import SlotTables
from scheduler.plan import Capacity

CARDS = {
    "sm_80": Card("A100", 80, 108, 166912),
    "sm_86": Card("A10", 86, 72, 101376),
    "sm_90": Card("H100", 90, 132, 232448),
}
# Hidden size, intermediate size, heads, KV heads, head size, rotary pairs, window, rows of the largest step.
MODELS = {
    "llama-8b": (4096, 14336, 32, 8, 128, 64, None, 4096),
    "wide heads": (1152, 6912, 4, 1, 256, 64, 512, 16),
}


def launches(card, name):
    hidden, intermediate, heads, kv_heads, head, pairs, window, rows = MODELS[name]
    layers = group_layers([(Rotary((1.0,) * pairs), window)])
    model = Architecture(32000, hidden, intermediate, heads, kv_heads, head, 1024, layers, 1e-5, 0.1)
    backend.find_card = lambda _: card
    ops = backend.TritonBackend(model, RunnerSettings("", "cpu"), print)

    def matrix(outputs, inputs=hidden):  # memory that is never touched
        return ops.pack(Weights(torch.empty(outputs, inputs, dtype=torch.bfloat16)))

    gain = torch.empty(hidden)
    mlp = Mlp(matrix(2 * intermediate), matrix(hidden, intermediate))
    parts = {"qkv": matrix((heads + 2 * kv_heads) * head), "output": matrix(hidden, heads * head), "mlp": mlp}
    parts |= {"head_gains": (gain, gain), "output_gain": gain} if window else {}
    layer = Layer(layers[0], attention_gain=gain, mlp_gain=gain, **parts)
    layers = [Layer(**vars(layer)), layer]
    decoder = Decoder(ops, matrix(32000), layers, gain, matrix(32000))
    capacity = Capacity(pages=1, slots=16, context=1024, step_tokens=rows, step_outputs=min(rows, 1024))
    ops.allocate(capacity, SlotTables(capacity, ops.device))
    recorded = [launch for _, step in ops.record(decoder.forward) for launch in step]
    return recorded if window else [ops._sampler.idle_launch(), *recorded]


def main():
    card = CARDS[sys.argv[1]]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)
    variants = {launch.variant: launch for name in sys.argv[2:] for launch in launches(card, name)}
    compile_all(variants.values(), 2)
    kernels = [launch.compile() for launch in variants.values()]
    print(json.dumps([(kernel.name, kernel.metadata.shared, card.shared_bytes) for kernel in kernels]))


if __name__ == "__main__":
    main()
