"""Tokenmill's own figures: the engine alone, and the server."""

import asyncio
import os
import statistics
import subprocess
import time
from typing import Literal

import torch

from benchmarks import client, servers
from benchmarks.gpu.ceilings import ceilings
from benchmarks.gpu.loads import HTTP_LOAD, LOADS, QUANTIZED_LOADS, Load
from benchmarks.workloads import Chat, Workload
from model_runner.families import read_architecture
from model_runner.gpu.card import find_card
from model_runner.load import load_runner
from model_runner.runner import ModelRunner
from model_runner.settings import RunnerSettings
from model_runner.weight_budget import BYTES_PER_WEIGHT
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit

SETTLING_SECONDS = 0.3  # the driver averages over a sixth of a second


def alone(folder: str, scheme: Literal["int8", "int4", "fp8"] | None = None) -> None:
    if (scheme == "fp8" and not find_card(torch.device("cuda")).fp8) or _too_large(folder, scheme):
        return
    card, model = ceilings(), read_architecture(folder)
    print(f"{torch.cuda.get_device_name()}: {card['bandwidth'] / 1e12:.2f} TB/s, {card['peak'] / 1e12:.0f} TFLOP/s")
    torch.cuda.empty_cache()
    runner = load_runner(RunnerSettings(folder, load_format="dummy", quantization=scheme))
    for load in QUANTIZED_LOADS if scheme else LOADS:
        if load.read + load.written > runner.info.context:
            print(f"Skipped: the card has no room for a context of {load.read:,} tokens")
            continue
        rate, limit = _output_rate(runner, load), load.limit(model, **card, weight_size=BYTES_PER_WEIGHT[scheme])
        load.show(scheme or "tokenmill", rate, f"{rate / limit:.0%} of the limit of {limit:,.0f}")


def _too_large(folder: str, scheme: str | None) -> bool:
    weights = read_architecture(folder).parameters * BYTES_PER_WEIGHT[scheme]
    if large := weights > 0.75 * torch.cuda.get_device_properties(0).total_memory:
        print(f"Skipped: the card has no room for {weights / 1e9:.0f} GB of weights and their KV cache")
    return bool(large)


def _output_rate(runner: ModelRunner, load: Load) -> float:
    engine, written = Engine(runner), 0
    sampling = Sampling(temperature=0.8, top_k=40, top_p=0.95) if load.sampled else Sampling()
    prompts = load.prompts(runner.info.vocabulary)
    started = time.perf_counter()
    for number, prompt in enumerate(prompts):
        engine.submit(Submit(number, prompt, load.written, sampling))
    if load.decoding_only:
        while not engine.step().outputs:
            pass
        started = time.perf_counter()
    while engine.busy:
        written += sum(len(output.tokens) for output in engine.step().outputs)
    return written / (time.perf_counter() - started)


def over_http(folder: str) -> None:
    """The idle share is the driver's count of time with no kernel running, taken while every stream is decoding."""
    if _too_large(folder, None):
        return
    streams, tokens = HTTP_LOAD.streams, HTTP_LOAD.written
    command = servers.tokenmill_command(folder, "--load-format=dummy")
    chats = [Chat((f"{number:04} " * 25,), tokens) for number in range(streams)]
    started = time.perf_counter()
    with servers.launch(servers.Server("tokenmill", command=command)) as (url, _):
        ready = time.perf_counter() - started
        busy: list[tuple[float, int]] = []
        replies = asyncio.run(_watched(url, folder, Workload(chats, streams, {"ignore_eos": True}), busy))
    first, last = max(reply.arrivals[0] for reply in replies), min(reply.arrivals[-1] for reply in replies)
    idle = 100 - statistics.mean(share for at, share in busy if first + SETTLING_SECONDS < at < last)
    rate = streams * tokens / (max(reply.arrivals[-1] for reply in replies) - replies[0].sent)
    HTTP_LOAD.show("over HTTP", rate, f"the card idle for {idle:.1f}%, ready in {ready:.1f} s")


async def _watched(url: str, model: str, workload: Workload, busy: list[tuple[float, int]]) -> list[client.Reply]:
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={card}", "--loop-ms=100"
    monitor = await asyncio.create_subprocess_exec("nvidia-smi", *query, stdout=subprocess.PIPE)

    async def watch() -> None:
        async for line in monitor.stdout:
            busy.append((time.perf_counter(), int(line)))

    watching = asyncio.create_task(watch())
    try:
        return await client.converse(url, model, workload, None)
    finally:
        monitor.terminate()
        await watching
