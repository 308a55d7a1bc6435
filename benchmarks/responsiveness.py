"""Times how the server answers while it is busy. Run it on a quiet machine.

python -m benchmarks.responsiveness [--only health|gaps]
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import aiohttp

from benchmarks.servers import Server, launch
from benchmarks.tiny import read_metrics, serve_command
from server.cli import allow_many_connections

HEALTH_LIMIT_SECONDS = 0.1
GAP_FACTOR, GAP_SECONDS = 5, 0.25
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True, "seed": 0}


async def stream(session: aiohttp.ClientSession, url: str, arrivals: list[float], **options: int) -> None:
    async with session.post(f"{url}/v1/completions", json=ENDLESS | options) as response:
        async for _ in response.content.iter_any():
            arrivals.append(time.perf_counter())
    raise RuntimeError("a stream ended before the measurement did")


def time_health(url: str) -> list[float]:
    """On an event loop of its own, so that the time spent reading streams is not counted."""

    async def probe() -> float:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            start = time.perf_counter()
            async with session.get(f"{url}/health"):
                return time.perf_counter() - start

    return [time.sleep(0.05) or asyncio.run(probe()) for _ in range(200)]


async def health(session: aiohttp.ClientSession, url: str, tasks: asyncio.TaskGroup, count: int) -> bool:
    arrivals: list[list[float]] = [[] for _ in range(count)]
    streams = [tasks.create_task(stream(session, url, each)) for each in arrivals]
    while not all(arrivals):
        await asyncio.sleep(0.1)
    seconds = await asyncio.to_thread(time_health, url)
    running = (await read_metrics(session, url))["tokenmill_requests_running"]
    for task in streams:
        task.cancel()
    median, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
    print(f"/health beside {running:.0f} running streams: median {median:.1f} ms, worst {worst:.1f} ms of 200")
    return max(seconds) < HEALTH_LIMIT_SECONDS


async def gaps(session: aiohttp.ClientSession, url: str, tasks: asyncio.TaskGroup, length: int) -> bool:
    arrivals: list[float] = []
    # With logprobs every token is sent. Otherwise one that has no text, such as an end token, would look like a stall.
    streaming = tasks.create_task(stream(session, url, arrivals, logprobs=0))
    while len(arrivals) < 100:
        await asyncio.sleep(0.1)
    sent, prompt = len(arrivals), random.Random(0).choices(range(100, 20_000), k=length)
    async with session.post(f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": 1}):
        seconds = time.perf_counter() - arrivals[sent - 1]
    await asyncio.sleep(1)  # for the gap that is still open
    streaming.cancel()
    between = [later - earlier for earlier, later in pairwise(arrivals)]
    usual, worst = statistics.median(between[: sent - 1]), max(between[sent - 1 :])
    print(
        f"gaps: usually {1000 * usual:.0f} ms; worst {1000 * worst:.0f} ms while {length} tokens took {seconds:.1f} s"
    )
    return worst < max(GAP_FACTOR * usual, GAP_SECONDS)


async def measure(name: str, url: str, size: int) -> bool:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session,
        asyncio.TaskGroup() as tasks,
    ):
        return await (health if name == "health" else gaps)(session, url, tasks, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["health", "gaps"])
    parser.add_argument("--streams", type=int, default=1000, help="for health, on a tiny random model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for gaps")
    parser.add_argument("--prompt-tokens", type=int, default=8000, help="for gaps")
    options = parser.parse_args()
    allow_many_connections()
    runs = {
        "health": (None, options.streams, [f"--max-num-seqs={options.streams}"]),
        "gaps": (options.model, options.prompt_tokens, []),
    }
    passed = True
    for name in [options.only] if options.only else runs:
        model, size, flags = runs[name]
        with tempfile.TemporaryDirectory() as folder:
            server = Server("tokenmill", command=serve_command(model, Path(folder), *flags))
            with launch(server) as (url, _):
                passed &= asyncio.run(measure(name, url, size))
    print("Passed" if passed else "Too slow")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
