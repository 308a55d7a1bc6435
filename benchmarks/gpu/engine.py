"""Tokenmill's own figures: the engine alone, and the server."""

import asyncio
import statistics
import subprocess
import sys
import time

from benchmarks import client, servers
from benchmarks.gpu.loads import Load
from benchmarks.workloads import Chat, Workload
from model_runner.runner import ModelRunner
from scheduler.engine import Engine
from scheduler.messages import Sampling, Submit

SETTLING_SECONDS = 0.3  # the driver averages over a sixth of a second


def output_rate(runner: ModelRunner, load: Load) -> float:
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


def over_http(folder: str, streams: int, tokens: int) -> dict[str, float]:
    """The idle share is the driver's count of time with no kernel running, taken while every stream is decoding."""
    command = (sys.executable, "-m", "server", "serve", folder, "--load-format", "dummy", "--port")
    chats = [Chat((f"{number:04} " * 25,), tokens) for number in range(streams)]
    started = time.perf_counter()
    with servers.launch(servers.Server("tokenmill", command=command)) as (url, _):
        ready = time.perf_counter() - started
        busy: list[tuple[float, int]] = []
        replies = asyncio.run(_watched(url, folder, Workload(chats, streams, {"ignore_eos": True}), busy))
    first, last = max(reply.arrivals[0] for reply in replies), min(reply.arrivals[-1] for reply in replies)
    return {
        "seconds to ready": ready,
        "idle percent": 100 - statistics.mean(share for at, share in busy if first + SETTLING_SECONDS < at < last),
        "output tokens/s": streams * tokens / (max(reply.arrivals[-1] for reply in replies) - replies[0].sent),
    }


async def _watched(url: str, model: str, workload: Workload, busy: list[tuple[float, int]]) -> list[client.Reply]:
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"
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
