"""Measures Llama-3.1-8B's shapes on random weights, offline: python -m benchmarks.gpu [SECTION ...]"""

import argparse
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from benchmarks.gpu import engine, peer, shapes, timing
from benchmarks.gpu.loads import LOADS, LONG, QUANTIZED_LOADS, SHORT, SINGLE, Load
from model_runner.copies import BYTES_PER_WEIGHT
from model_runner.families import read_architecture
from model_runner.gpu.card import find_card
from model_runner.load import load_runner
from model_runner.settings import RunnerSettings

PEER_SECONDS = 75  # for each of transformers' ways, which stops at whatever load it has reached


def show(name: str, load: Load, figure: str) -> None:
    print(f"{name:<14}{load!s:<46}{figure}", flush=True)


def engine_section(folder: str, scheme: Literal["int8", "int4", "fp8"] | None = None) -> None:
    if scheme == "fp8" and not find_card(torch.device("cuda")).fp8:
        return
    card, model = timing.ceilings(), read_architecture(folder)
    print(f"{torch.cuda.get_device_name()}: {card['bandwidth'] / 1e12:.2f} TB/s, {card['peak'] / 1e12:.0f} TFLOP/s")
    torch.cuda.empty_cache()
    runner = load_runner(RunnerSettings(folder, load_format="dummy", quantization=scheme))
    for load in QUANTIZED_LOADS if scheme else LOADS:
        rate, limit = engine.output_rate(runner, load), load.limit(model, **card, weight_size=BYTES_PER_WEIGHT[scheme])
        show(scheme or "tokenmill", load, f"{rate:8,.0f} tokens/s, {rate / limit:4.0%} of the limit of {limit:,.0f}")


def http_section(folder: str) -> None:
    figures = engine.over_http(folder, streams=256, tokens=400)
    show("over HTTP", Load(256, 128, 400), ", ".join(f"{value:,.1f} {name}" for name, value in figures.items()))


def generate_section(folder: str) -> None:
    model = peer.random_model(folder, "cuda")
    for load in (SINGLE, SHORT, LONG):
        show("generate", load, f"{peer.generate_rate(model, load):8,.0f} tokens/s")


def batching_section(folder: str) -> None:
    model = peer.random_model(folder, "cuda")
    for load in (SINGLE, SHORT, LONG):
        show("generate_batch", load, f"{peer.batching_rate(model, load):8,.0f} tokens/s")


# In this order the server's start is a second start: the engine has left its kernels in Triton's cache.
SECTIONS = {
    "engine": engine_section,
    "http": http_section,
    **{scheme: partial(engine_section, scheme=scheme) for scheme in ("int8", "fp8", "int4")},
    "generate": generate_section,
    "batching": batching_section,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    names, failed = parser.parse_args().sections or list(SECTIONS), False
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    # Each section has a process, and so the whole card, to itself. They are forked after the slow imports.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        shapes.write_model(Path(folder), shapes.LLAMA_8B)
        for name in names:
            is_peer = name in ("generate", "batching")
            process = context.Process(target=SECTIONS[name], args=(folder,))
            process.start()
            process.join(PEER_SECONDS if is_peer else None)
            if process.exitcode is None:
                print(f"{name}: stopped after {PEER_SECONDS} s", flush=True)
                process.kill()
                process.join()
            failed |= bool(process.exitcode) and not is_peer
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
